"""The pieces that the programs of whole runs share."""

import keras as keras3
import numpy as np

from tests.programs.parts import Planned, layers, mlp, normal, stack, table
from tests.support import keras, ops, to_tensor

MEAN, SPREAD = 0.45, 0.225


def scheduled(schedule, steps_made=0, **planned):
    """An epoch has 20 steps."""
    x, y = table(640)
    model = mlp(x, optimizer=keras.optimizers.Adam(schedule))
    model.optimizer.iterations.assign(steps_made)
    return model, x, y, Planned(planned)


class Noise(layers.Layer):
    def __init__(self, source):
        super().__init__()
        self.source, self.seeds = source, keras3.random.SeedGenerator(7)

    def call(self, x, training=None):
        if not training:
            return x
        if self.source == "numpy":
            return x + np.random.normal(0, 0.1, x.shape[1:]).astype("float32")
        seed = 7 if self.source == "seed" else self.seeds
        return x + keras3.random.normal(ops.shape(x), stddev=0.1, seed=seed)


def noisy(source):
    x, y = table()
    return stack(x, Noise(source), layers.Dense(3, "softmax")), x, y


def next_tokens(mix, weights=None):
    ids = np.random.default_rng(0).integers(1, 9, (64, 13))
    inputs = keras.Input((12,), dtype="int32")
    hidden = layers.Embedding(9, 8)(inputs)
    model = keras.Model(inputs, layers.Dense(9, "softmax")(layers.Add()([hidden, mix(hidden)])))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, ids[:, :-1], ids[:, 1:], Planned(sample_weight=weights)


def attention(allowed):
    return lambda x: layers.MultiHeadAttention(2, 4)(x, x, attention_mask=to_tensor(allowed[None]))


def series(length=600):
    return np.sin(np.arange(length) / 7).astype("float32") + normal(length) / 4


def windows(values, steps, stride=1):
    rows = np.lib.stride_tricks.sliding_window_view(values, steps + 1)[::stride]
    return rows[:, :-1, None], rows[:, -1]


def pixels():
    """Smooth images from 0 to 255, and a class for each."""
    generator = np.random.default_rng(0)
    coarse = generator.integers(256, size=(64, 2, 2, 3))
    return coarse.repeat(4, 1).repeat(4, 2).astype("float32"), coarse[:, 0, 0].argmax(1)


def normalised(x):
    return (x - MEAN) / SPREAD


def fine_tuned(x, y, *first, frozen=True, **planned):
    """The base has the statistics of normalised pixels."""
    convolution, norm = layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(momentum=0.0)
    base = keras.Sequential([keras.Input((8, 8, 3)), convolution, norm, layers.ReLU()])
    base(to_tensor(normalised(pixels()[0] / 255)), training=True)
    base.trainable = not frozen
    model = stack(x, *first, base, layers.Flatten(), layers.Dense(3, "softmax"))
    return model, x, y, Planned(planned)
