"""The first step of a SafeModel, and the part of it that goes to trying the loss and metrics."""

import multiprocessing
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


def in_a_new_process(index):
    """Return the figures of a process's first model, and the medians of five later ones."""
    first, *later = (first_step(*PROGRAMS[index][1:]) for _ in range(6))
    return first, np.median(later, axis=0)


def main():
    rows = []
    for index, (name, *_) in enumerate(PROGRAMS):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            figures = np.median(pool.map(in_a_new_process, [index] * 3, chunksize=1), axis=0)
        cells = [
            f"{whole / (whole - trials):.2f} of {whole * 1e3:.0f} ms" for whole, trials in figures
        ]
        rows.append([name, *cells])
    table(["Program", "The first model: time / without trials", "A later model"], rows)


if __name__ == "__main__":
    main()
