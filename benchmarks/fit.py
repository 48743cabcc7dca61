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


def residual():
    x = inputs = keras.Input((8,))
    for _ in range(150):
        x = x + layers.Dense(
            8, "tanh", kernel_initializer=keras.initializers.RandomNormal(0, 0.01)
        )(x)
    return inputs, layers.Dense(10, "softmax")(x)


def deep():
    x = inputs = keras.Input((32,))
    for _ in range(50):
        x = layers.Dense(32, "relu")(x)
    return inputs, layers.Dense(10, "softmax")(x)


NETWORKS = [
    ("784-256-10", dense, 100),
    ("convnet", convnet, 8),
    ("51 layers", deep, 30),
    ("150 blocks", residual, 30),
]


def operations_of_a_step(model, x, y):
    """Count what torch dispatches for one more step of `fit` on this batch."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **(kwargs or {}))

    def operations(steps):
        with Counting() as mode:
            model.fit(np.concatenate([x] * steps), np.concatenate([y] * steps), len(x), verbose=0)
        return mode.count

    operations(1)  # This builds the model.
    return operations(7) - operations(6)


def main(jit_compile, copies=3):
    """Two copies of one model can differ by a tenth in every turn, so there are several."""
    rows, models = [], {}
    for name, network, steps in NETWORKS:
        steps = (
            max(steps // 8, 2)
            if keras.backend.backend() == "torch" and network is residual
            else steps
        )
        rng = np.random.default_rng(0)
        x = rng.random((128 * steps, *network()[0].shape[1:]), "float32")
        y = rng.integers(10, size=len(x)).astype("int32")

        def epoch(cls, loss, metric, network=network, x=x, y=y):
            model = cls(*network())
            model.compile("adam", loss, metrics=[metric], jit_compile=jit_compile)
            models[cls] = model
            return lambda: model.fit(x, y, batch_size=128, verbose=0)

        peers = {}
        for copy in range(copies):
            peers["stock", copy] = epoch(keras.Model, "sparse_categorical_crossentropy", "accuracy")
            peers["ours", copy] = epoch(SafeModel, AutoCrossentropy(), AutoAccuracy())
        seconds = in_turns(peers, rounds=15)
        stock, ours = (
            np.concatenate([seconds[peer, copy] for copy in range(copies)])
            for peer in ("stock", "ours")
        )
        times = [f"{np.median(each) / steps * 1e3:.2f}" for each in (stock, ours)]
        rows.append([name, *times, f"{paired_ratio(ours, stock):.2f}"])
        if keras.backend.backend() == "torch":
            pair = (models[cls] for cls in (keras.Model, SafeModel))
            rows[-1] += [operations_of_a_step(model, x[:128], y[:128]) for model in pair]
    header = ["Network", "Stock, ms a step", "Ours", "Time / stock", "Stock's operations", "Ours"]
    table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-xla", action="store_true")
    main(not parser.parse_args().no_xla and keras.backend.backend() != "torch")
