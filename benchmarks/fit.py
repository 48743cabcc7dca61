"""`fit` with SafeModel, AutoCrossentropy and AutoAccuracy, against stock Keras."""

import argparse

import keras
import numpy as np
from keras import layers

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel


def dense():
    inputs = keras.Input((784,))
    return inputs, layers.Dense(10, "softmax")(layers.Dense(256, "relu")(inputs))


def convnet():
    x = inputs = keras.Input((28, 28, 1))
    for filters in 8, 16:
        x = layers.Conv2D(filters, 3, use_bias=False)(x)
        x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    return inputs, layers.Dense(10, "softmax")(layers.Dropout(0.2)(layers.Flatten()(x)))


def main(jit_compile):
    rows = []
    for name, network, steps in ("784-256-10", dense, 100), ("convnet", convnet, 8):
        stock, ours = keras.Model(*network()), SafeModel(*network())
        options = {"optimizer": "adam", "jit_compile": jit_compile}
        stock.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        ours.compile(loss=AutoCrossentropy(), metrics=[AutoAccuracy()], **options)
        rng = np.random.default_rng(0)
        x = rng.random((128 * steps, *stock.input_shape[1:]), "float32")
        y = rng.integers(10, size=len(x)).astype("int32")

        def epoch(model, x=x, y=y):
            return lambda: model.fit(x, y, batch_size=128, verbose=0)

        seconds = in_turns({"stock": epoch(stock), "ours": epoch(ours)}, rounds=41)
        times = [f"{np.median(seconds[peer]) / steps * 1e3:.2f}" for peer in ("stock", "ours")]
        rows.append([name, *times, f"{paired_ratio(seconds['ours'], seconds['stock']):.2f}"])
    table(["Network", "Stock, ms a step", "Ours", "Time / stock"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-xla", action="store_true")
    main(not parser.parse_args().no_xla and keras.backend.backend() != "torch")
