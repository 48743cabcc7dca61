"""Two models on handwritten digits, both under XLA: a classifier, and a reader of digit strings."""

import argparse

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from safelayers import (
    Alphabet,
    AutoAccuracy,
    AutoCrossentropy,
    CharacterErrorRate,
    CTCLoss,
    ImageSummary,
    ImageTap,
    KeepMask,
    SafeModel,
    SafeReshape,
    SequenceMask,
    ctc_decode,
)

LOGS = "logs/quickstart"
XLA = keras.backend.backend() != "torch"
ALPHABET = Alphabet("0123456789")  # the blank is class 0, so "0" is an ordinary symbol
MAX_DIGITS = 6


def classify(train, held_out, epochs):
    """Rows of 64 pixels in, one of 10 classes out."""
    pixels = keras.Input((64,))
    x = SafeReshape((8, 8, 1))(pixels)
    # Keras turns XLA off for layers that move pixels; those belong in safelayers.data.pipeline.
    x = layers.RandomContrast(0.3, value_range=(0, 1))(x)
    x = layers.RandomBrightness(0.15, value_range=(0, 1))(x)
    x = ImageTap(name="augmented_digits")(x)
    for filters, padding in (16, "same"), (32, "same"), (64, "valid"):
        x = layers.Conv2D(filters, 3, padding=padding, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Conv2D(10, 1)(layers.Dropout(0.3)(x))
    model = SafeModel(pixels, layers.GlobalAveragePooling2D()(x))

    # No choice between sparse and categorical, and no from_logits: both are read off the model.
    optimizer = keras.optimizers.Adam(2e-3)
    model.compile(optimizer, AutoCrossentropy(), metrics=[AutoAccuracy()], jit_compile=XLA)
    model.fit(*train, epochs=epochs, callbacks=[ImageSummary(LOGS)], verbose=2)
    return model.evaluate(*held_out, return_dict=True, verbose=0)["accuracy"]


def digit_strings(pixels, digits, count, rng):
    """Digits side by side, as `(columns, rows)` padded with zeros; their widths; their texts."""
    images = np.zeros((count, 9 * MAX_DIGITS, 8), "float32")
    widths, texts = np.zeros(count, "int32"), []
    for i in range(count):
        chosen = rng.integers(len(digits), size=rng.integers(1, MAX_DIGITS + 1))
        for glyph in pixels[chosen].reshape(-1, 8, 8):
            images[i, widths[i] : widths[i] + 8] = glyph.T
            widths[i] += 8 + rng.integers(2)
        texts.append("".join(map(str, digits[chosen])))
    return (images, widths), texts


def read(train, held_out, epochs, strings):
    """An image of any width in, its text out."""
    rng = np.random.default_rng(0)
    lines, texts = digit_strings(*train, strings, rng)
    new_lines, new_texts = digit_strings(*held_out, 512, rng)

    columns, width = keras.Input((None, 8)), keras.Input((), dtype="int32")
    x = SequenceMask()(columns, width)
    for strides in 1, 2, 1:
        x = KeepMask(layers.Conv1D(64, 5, strides, padding="same", activation="relu"))(x)
    x = layers.Dropout(0.2)(x)
    model = SafeModel([columns, width], layers.Dense(ALPHABET.num_classes)(x))

    # No lengths to pass: the loss counts each row's frames from the mask, after the stride.
    optimizer = keras.optimizers.Adam(3e-3)
    model.compile(optimizer, CTCLoss(), metrics=[CharacterErrorRate(name="cer")], jit_compile=XLA)
    model.fit(lines, ALPHABET.encode(texts), epochs=epochs, verbose=2)

    labels, _ = ctc_decode(model([part[:8] for part in new_lines]))
    for text, reading in zip(new_texts, ALPHABET.decode(labels), strict=False):
        print(f"  {text:>6} read as {reading}")
    return model.evaluate(new_lines, ALPHABET.encode(new_texts), return_dict=True, verbose=0)["cer"]


def main(quick):
    keras.utils.set_random_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, new_x, y, new_y = train_test_split(
        (pixels / 16).astype("float32"), digits, train_size=1344, stratify=digits, random_state=0
    )
    print("Training the classifier")
    accuracy = classify((x, y), (new_x, new_y), epochs=1 if quick else 15)
    print("\nTraining the reader")
    error_rate = read((x, y), (new_x, new_y), 1 if quick else 8, strings=64 if quick else 4096)

    print(f"\nAccuracy on held-out digits: {accuracy:.1%}")
    print(f"Character error rate on strings of held-out digits: {error_rate:.1%}")
    print(f"To see the augmented images: .venv/bin/tensorboard --logdir {LOGS}")
    print("and open http://localhost:6006/#images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)
