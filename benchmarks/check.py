"""The time and the peak memory of `check`, against one step of `fit`. Each has its own process."""

import argparse
import concurrent.futures
import math
import multiprocessing
import resource
import time

import keras
import numpy as np

from benchmarks.fit import convnet
from benchmarks.timing import table
from safelayers import check

rng = np.random.default_rng(0)


def small_convnet(samples):
    x = rng.random((samples, 28, 28, 1), "float32")
    return keras.Model(*convnet()), x, rng.integers(10, size=samples)


def lstm():
    body = [keras.layers.Embedding(5000, 64), keras.layers.LSTM(128)]
    parts = [keras.Input((1000,), dtype="int32"), *body, keras.layers.Dense(2, "softmax")]
    return keras.Sequential(parts), rng.integers(5000, size=(512, 1000)), rng.integers(2, size=512)


def vgg16():
    x = rng.random((64, 224, 224, 3), "float32")
    return keras.applications.VGG16(weights=None), x, rng.integers(1000, size=64)


PROGRAMS = {
    "convnet": lambda: small_convnet(1_000),
    "convnet_200000": lambda: small_convnet(200_000),
    "lstm": lstm,
    "vgg16": vgg16,
}


def run(name, batch_size, checking):
    """Seconds, peak megabytes, and the report or the megabytes of weights and optimizer."""
    model, x, y = PROGRAMS[name]()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    start = time.perf_counter()
    if checking:
        result = check(model, x, y, batch_size, validation_split=0.2, verbose=False).summary
    else:
        model.fit(x[:batch_size], y[:batch_size], batch_size, verbose=0)
        state = [*model.weights, *model.optimizer.variables]
        result = sum(math.prod(variable.shape) for variable in state) * 4 / 1e6
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--batch-size", type=int, default=8)
    options, rows = parser.parse_args(), []
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in options.programs:
            step, needed, copy = pool.submit(run, name, options.batch_size, False).result()
            seconds, peak, summary = pool.submit(run, name, options.batch_size, True).result()
            figures = f"{seconds:.1f}", f"{step:.1f}", f"{peak:.0f}", f"{needed:.0f} + {copy:.0f}"
            rows.append([name, *figures, f"{peak / (needed + copy):.2f}", summary])
    header = "Seconds", "First step of fit", "Peak MB", "That of fit + one copy", "Ratio", "Report"
    table(["Program", *header], rows)


if __name__ == "__main__":
    main()
