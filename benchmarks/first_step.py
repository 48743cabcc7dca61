"""The first step of a SafeModel, and the part of it that goes to trying the loss and metrics."""

import time
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

from benchmarks.fit import convnet, dense
from benchmarks.timing import table
from safelayers import SafeModel
from safelayers.reading.part_trials import Trial

ROWS = 32
rng = np.random.default_rng(0)


def regression():
    x = inputs = keras.Input((16,))
    for _ in range(2):
        x = layers.Dense(64, "relu")(x)
    return inputs, layers.Dense(1)(x)


def absolute_error(y_true, y_pred):
    return ops.mean(ops.abs(y_true - y_pred), -1)


IDS, TARGETS, SPARSE = (
    rng.integers(10, size=ROWS),
    rng.random(ROWS),
    "sparse_categorical_crossentropy",
)
PROGRAMS = [
    ("784-256-10, accuracy", dense, SPARSE, ["accuracy"], IDS, None),
    ("convnet, ids in a column, weights", convnet, SPARSE, ["accuracy"], IDS[:, None], TARGETS),
    ("16-64-64-1, mse and mae", regression, "mse", ["mae"], TARGETS, None),
    ("16-64-64-1, own loss, weights", regression, absolute_error, ["mae"], TARGETS, TARGETS),
]


def first_step(network, loss, metrics, y, weights):
    """Return the seconds that the step takes, and those of them that its trials take."""
    model, in_trials, call = SafeModel(*network()), [], Trial.__call__
    model.compile("adam", loss, metrics=metrics, jit_compile=keras.backend.backend() != "torch")
    x = rng.random((ROWS, *model.input_shape[1:]), "float32")

    def timed(*args, **kwargs):
        start, value = time.perf_counter(), call(*args, **kwargs)
        in_trials.append(time.perf_counter() - start)
        return value

    with mock.patch.object(Trial, "__call__", timed):
        start = time.perf_counter()
        model.fit(x, y, sample_weight=weights, verbose=0)
        return time.perf_counter() - start, sum(in_trials)


def main():
    rows = []
    for name, *program in PROGRAMS:
        whole, trials = np.median([first_step(*program) for _ in range(7)], axis=0)
        ratio = whole / (whole - trials)
        rows.append([name, f"{whole * 1e3:.0f}", f"{trials * 1e3:.0f}", f"{ratio:.2f}"])
    table(["Program", "First step, ms", "Trials, ms", "Time / without trials"], rows)


if __name__ == "__main__":
    main()
