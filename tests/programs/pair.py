"""Two networks with an optimizer each, and a log that fails on a row that holds 0."""

import safelayers as sl
from tests.references import normal
from tests.support import keras, ops


class Pair(sl.SafeModel):
    def __init__(self):
        super().__init__()
        self.log = keras.layers.Lambda(ops.log, name="log")
        self.first, self.second = (
            keras.layers.Dense(4, "tanh", kernel_regularizer="l2") for _ in "ab"
        )
        self(normal(1, 4) ** 2)
        self.set_weights([normal(*w.shape) / 2 for w in self.get_weights()])

    def call(self, x):
        return self.second(self.first(self.log(x)))

    def compute_step(self, x, y, sample_weight, training):
        first = self.minimize(lambda: ops.mean(self(x) ** 2, -1), self.first, "first")
        second = self.minimize(lambda: ops.mean((self(x) - 1) ** 2), self.second, "second")
        return {"first": first, "second": second}, None


def pair():
    return {"first": keras.optimizers.SGD(0.1, 0.9), "second": keras.optimizers.SGD(0.2)}
