"""What ImageTap and ImageSummary, at its default interval, add to the time of `fit`."""

import statistics
import tempfile
import time

import numpy as np

from benchmarks.timing import WARM_UPS, in_turns, paired_ratio, table
from safelayers import ImageSummary, ImageTap
from safelayers.frameworks import FRAMEWORK, keras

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


def timed(hook):
    def run(self, *args, **kwargs):
        start = time.perf_counter()
        hook(self, *args, **kwargs)
        self.seconds += time.perf_counter() - start

    return run


class Timed(ImageSummary):
    """Adds up the time in its own hooks, which the noise in a whole `fit` would hide."""

    seconds = 0.0
    on_train_begin = timed(ImageSummary.on_train_begin)
    on_train_batch_begin = timed(ImageSummary.on_train_batch_begin)
    on_epoch_end = timed(ImageSummary.on_epoch_end)
    on_train_end = timed(ImageSummary.on_train_end)


def main(rounds=21):
    plain, tapped = convnet(tap=False), convnet(tap=True)
    with tempfile.TemporaryDirectory() as logs:
        cases = {"With a tap": (tapped, Timed(logs)), "With data=": (plain, Timed(logs, data=x))}
        peers = {"neither": fit(plain)} | {name: fit(*case) for name, case in cases.items()}
        for name, (_, callback) in cases.items():
            peers[name]()
            callback.seconds = 0.0
        seconds = in_turns(peers, rounds)
    base = statistics.median(seconds["neither"])
    rows = [
        [
            name,
            f"{paired_ratio(seconds[name], seconds['neither']):.3f}",
            f"{callback.seconds / (rounds + WARM_UPS) / base:.1%}",
        ]
        for name, (_, callback) in cases.items()
    ]
    title = f"Small convnet, 200 steps an epoch of {base / 2:.2f} s"
    table([title, "Time of fit, relative", "Time in the callback"], rows)


if __name__ == "__main__":
    main()
