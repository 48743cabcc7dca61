"""A tagger for sequences of differing lengths, with rare tags and one-hot labels padded by zeros.

The task: mark the brackets of a string, and what lies between them.
"""

import argparse

import keras
import numpy as np
from keras import layers

from safelayers import AutoAccuracy, AutoCrossentropy, KeepMask, SafeModel

SYMBOLS = " abc()"  # 0 is padding
TAGS = ".|x"  # outside, bracket, inside
MAX_LENGTH = 24


def sentences(count, rng):
    tokens = np.zeros((count, MAX_LENGTH), "int32")
    tags = np.zeros((count, MAX_LENGTH, len(TAGS)), "float32")
    for i in range(count):
        length = rng.integers(6, MAX_LENGTH + 1)
        start = rng.integers(length - 4)
        end = start + rng.integers(2, 5)
        tokens[i, :length] = rng.integers(1, 4, length)
        tokens[i, [start, end]] = 4, 5
        ids = np.zeros(length, int)
        ids[start:end], ids[[start, end]] = 2, 1
        tags[i, :length] = np.eye(len(TAGS))[ids]
    return tokens, tags


def main(quick):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    (x, y), held_out = sentences(64 if quick else 2048, rng), sentences(256, rng)
    counts = y.sum((0, 1))

    tokens = keras.Input((None,), dtype="int32")
    h = layers.Embedding(len(SYMBOLS), 8, mask_zero=True)(tokens)
    # Without KeepMask these would drop the mask, and SafeModel would say so.
    h = KeepMask(layers.Conv1D(16, 3, padding="same", activation="relu"))(h)
    h = KeepMask(layers.Bidirectional(layers.GRU(16, return_sequences=True)))(h)
    model = SafeModel(tokens, layers.Dense(len(TAGS), "softmax")(h))
    model.compile(
        keras.optimizers.Adam(1e-2),
        AutoCrossentropy(class_weight=counts.mean() / counts),
        metrics=[AutoAccuracy()],
        jit_compile=keras.backend.backend() != "torch",
    )
    model.fit(x, y, epochs=1 if quick else 3, validation_data=held_out, verbose=2)

    samples = held_out[0][:3]
    for row, scores in zip(samples, model.predict(samples, verbose=0), strict=True):
        print("".join(SYMBOLS[token] for token in row[row > 0]))
        print("".join(TAGS[tag] for tag in scores.argmax(-1)[row > 0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)
