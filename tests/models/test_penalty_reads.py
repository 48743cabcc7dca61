"""A step that reads the `losses` of one of its layers does not get them twice."""

import numpy as np
import pytest

import safelayers as sl
from tests.support import XLA, close, keras, ops, spread

ONE = np.ones((1, 1), "float32")


class Penalised(keras.layers.Layer):
    def call(self, x):
        self.add_loss(10 * ops.mean(x))
        return x


def encoder(kind):
    regulariser = keras.regularizers.L2(10.0) if kind == "regulariser" else None
    dense = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer=regulariser)
    return keras.Sequential([keras.Input((1,)), *[Penalised()] * (kind == "add_loss"), dense])


class Weighing(sl.SafeModel):
    def __init__(self, kind, reads):
        super().__init__()
        self.encoder, self.reads = encoder(kind), reads

    def call(self, x):
        return self.encoder(x)

    def compute_step(self, x, y, sample_weight, training):
        def loss():
            fit = ops.mean(self(x))
            return fit + 0.01 * sum((self if "model" in self.reads else self.encoder).losses)

        return (self.minimize(loss, self.encoder) if "minimize" in self.reads else loss()), None


def first_loss(kind, reads, **options):
    model = Weighing(kind, reads)
    model.compile(keras.optimizers.SGD(1e-6), jit_compile=XLA)
    return model.fit(ONE, verbose=0, **options).history["loss"][0]


@spread
@pytest.mark.parametrize("reads", ["layer", "layer in minimize"])
@pytest.mark.parametrize("kind", ["add_loss", "regulariser"])
def test_it_is_refused(kind, reads):
    with pytest.raises(sl.SafeLayersError, match=r"(?s)read self\.losses.*double_penalty"):
        first_loss(kind, reads)


@spread
@pytest.mark.parametrize(
    ("kind", "reads", "allow", "expected"),
    [
        ("add_loss", "model", [], 1.1),
        ("none", "layer", [], 1),
        ("add_loss", "layer", ["double_penalty"], 11.1),
    ],
)
def test_what_is_accepted(kind, reads, allow, expected):
    close(first_loss(kind, reads, callbacks=[sl.Guard(allow=allow)]), expected)
