"""Every part against float64, compiled, in each precision. With `--gpu`, on the GPU."""

import itertools

import numpy as np
import pytest

import safelayers as sl
from tests.guarding.test_distribution import output_of, python
from tests.references import binary_terms, ids, log_softmax, normal, sigmoid, softmax, sparse_terms
from tests.support import (
    XLA,
    close,
    is_on_gpu,
    jit,
    keras,
    once_a_framework,
    ops,
    spread,
    value_and_grad,
)

pytestmark = spread

TOLERANCES = {"float32": 1e-5, "mixed_float16": 4e-3, "mixed_bfloat16": 3e-2}


class Precision:
    def __init__(self, policy, gpu):
        self.tolerance, self.gpu = TOLERANCES[policy], gpu
        self.dtype = policy.removeprefix("mixed_")

    def cast(self, x):
        return ops.cast(x, self.dtype)

    def check(self, actual, expected):
        assert is_on_gpu(actual) or not self.gpu
        close(actual, expected, self.tolerance)


@pytest.fixture(params=TOLERANCES)
def precision(request):
    keras.mixed_precision.set_global_policy(request.param)
    return Precision(request.param, request.config.getoption("gpu"))


def test_crossentropy(precision):
    z, y, flags = normal(8, 100), ids(100, 8), ids(2, 8, 100)
    sparse, multilabel = sl.AutoCrossentropy(), sl.AutoCrossentropy("multilabel")

    def loss(z, y, flags):
        return sparse(y, precision.cast(z)) + multilabel(flags, precision.cast(z))

    value, gradient = jit(value_and_grad(loss))(z, y, flags)
    precision.check(value, sparse_terms(y, z).mean() + binary_terms(flags, z).mean())
    precision.check(gradient * 8, softmax(z) - np.eye(100)[y] + (sigmoid(z) - flags) / 100)


@once_a_framework
@pytest.mark.usefixtures("either_platform")
def test_ctc(precision):
    z, labels = normal(1, 5, 3), np.array([[1, 1, 2]], "int32")
    total, visits, best = 0, np.zeros((5, 3)), 0
    for path in itertools.product(range(3), repeat=5):
        if [k for k, _ in itertools.groupby(path) if k] == [1, 1, 2]:
            p = np.exp(log_softmax(z[0])[range(5), path].sum())
            total, best = total + p, max(best, p)
            visits[range(5), path] += p
    value, gradient = jit(value_and_grad(lambda z, y: sl.CTCLoss()(y, precision.cast(z))))(
        z, labels
    )
    precision.check(value, -np.log(total))
    precision.check(gradient[0], softmax(z[0]) - visits / total)
    precision.check(sl.ctc_decode(precision.cast(z))[1], [log_softmax(z[0]).max(-1).sum()])
    precision.check(sl.ctc_align(labels, precision.cast(z)).log_probability, [np.log(best)])


def test_metrics(precision):
    scores = precision.cast(5 * np.eye(4)[[[1, 0, 3, 2], [2, 2, 0, 1]]] - 1)
    text = np.array([[1, 3, 1], [2, 1, -1]])
    precision.check(sl.AutoAccuracy()([[1, 0, 3, 0], [2, 2, 0, 1]], scores), 7 / 8)
    precision.check(sl.CharacterErrorRate()(text, scores), 1 / 5)
    precision.check(sl.WordErrorRate(3)(text, scores), 1 / 3)


def test_layers(precision):
    x, lengths = np.abs(normal(2, 6, 2, 1)) / 4, np.array([6, 3], "int32")
    tap, augment = sl.ImageTap(), sl.Augment([keras.layers.RandomFlip("horizontal")])
    stack = (
        sl.SequenceMask(),
        sl.SafeReshape((6, 2)),
        sl.KeepMask(keras.layers.AveragePooling1D(2, padding="same")),
    )

    def run(x, lengths):
        x = tap(augment({"image": x}, training=True)["image"], training=True)
        return ops.sum(stack[2](stack[1](stack[0](x, lengths))), -1)

    rows = x.sum((2, 3))
    expected = [rows[0].reshape(3, 2).mean(-1), [rows[1, :2].mean(), rows[1, 2], 0]]
    precision.check(jit(run)(x, lengths), np.array(expected))


def test_input_gradients(precision):
    x, w = normal(4, 2), normal(2, 1, seed=1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "tanh", use_bias=False)])
    model.set_weights([w])
    slope, curvature = jit(lambda x: (sl.gradient(model, x), sl.laplacian(model, x)))(x)
    t = np.tanh(x.astype("float64") @ w)
    precision.check(slope, (1 - t**2) * w.T)
    precision.check(curvature, -2 * t * (1 - t**2) * (w**2).sum())


def test_a_guarded_step(precision):
    x, y, w = normal(8, 4) / 2, ids(3, 8), normal(4, 3, seed=1)
    inputs = keras.Input((4,))
    model = sl.SafeModel(inputs, keras.layers.Dense(3, "softmax", use_bias=False)(inputs))
    model.set_weights([w])
    model.compile(keras.optimizers.SGD(1.0), sl.AutoCrossentropy(), jit_compile=XLA)
    model.train_on_batch(x, y)
    with pytest.raises(sl.SafeLayersError, match="label 3"):
        model.train_on_batch(x, y + 1)
    precision.check(model.weights[0] * 1, w - x.T @ (softmax(x @ w) - np.eye(3)[y]) / 8)


@pytest.mark.only("tensorflow", "jax")
def test_logits_that_xla_fuses_into_the_kernels():
    output_of(python("tests/programs/fused_logits.py"))
