"""What ImageTap and ImageSummary, at its default interval, add to the time of `fit`."""

import tempfile

import numpy as np

from benchmarks.timing import interleaved, table
from safelayers import ImageSummary, ImageTap
from safelayers.backend import FRAMEWORK, keras

layers = keras.layers
x = np.random.default_rng(0).random((6400, 28, 28, 1), "float32")
y = np.arange(len(x)) % 10


def convnet(tap):
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            layers.RandomFlip(),
            *([ImageTap()] if tap else []),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=FRAMEWORK != "torch")
    return model


def fit(model, *callbacks):
    return lambda: model.fit(x, y, 32, epochs=2, callbacks=list(callbacks), verbose=0)


def main():
    plain, tapped = convnet(tap=False), convnet(tap=True)
    with tempfile.TemporaryDirectory() as logs:
        peers = {
            "neither": fit(plain),
            "ImageTap alone": fit(tapped),
            "ImageTap and ImageSummary": fit(tapped, ImageSummary(logs)),
            "ImageSummary(data=x), before and after": fit(plain, ImageSummary(logs, data=x)),
        }
        seconds = interleaved(peers, rounds=7)
    base = seconds.pop("neither")
    header = [f"Small convnet, 200 steps an epoch of {base / 2:.2f} s", "Time of fit, relative"]
    table(header, [[name, f"{time / base:.3f}"] for name, time in seconds.items()])


if __name__ == "__main__":
    main()
