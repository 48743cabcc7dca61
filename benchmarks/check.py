"""The time of `check` on a small convnet, with little data and with much."""

import time

import keras
import numpy as np

from benchmarks.fit import convnet
from benchmarks.timing import table
from safelayers import check


def main():
    rows = []
    for samples in 1_000, 200_000:
        rng = np.random.default_rng(0)
        x, y = rng.random((samples, 28, 28, 1), "float32"), rng.integers(10, size=samples)
        model = keras.Model(*convnet())
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        start = time.perf_counter()
        report = check(model, x, y, verbose=False)
        rows.append([samples, f"{time.perf_counter() - start:.1f}", report.summary])
    table(["Samples", "Seconds", "Report"], rows)


if __name__ == "__main__":
    main()
