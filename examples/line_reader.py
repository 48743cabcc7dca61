"""Read lines of handwritten numbers, of varying width, with CTC.

Trains a strided convolution and a bidirectional GRU on buckets of similar width. Then saves one
model that goes from columns to labels, exports it for serving, reads held-out lines to text with
each, and draws where each symbol of one line was found.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from safelayers import (
    Alphabet,
    CharacterErrorRate,
    CTCDecoder,
    CTCLoss,
    KeepMask,
    SafeModel,
    SequenceMask,
    WordErrorRate,
    ctc_align,
)
from safelayers.data import pipeline

ALPHABET = Alphabet("0123456789 ")
HEIGHT, STRIDE = 8, 2
OUTPUT = Path("logs/line_reader")


def make_lines(count, images, digits, rng):
    """Lines of unequal width, and their texts. A line is one to three numbers, column by column."""
    lines, texts = [], []
    for _ in range(count):
        pieces, words = [], []
        for _ in range(rng.integers(1, 4)):
            chosen = rng.integers(len(images), size=rng.integers(1, 4))
            pieces += [np.pad(images[i].T, [(0, rng.integers(2)), (0, 0)]) for i in chosen]
            pieces.append(np.zeros((rng.integers(5, 9), HEIGHT)))
            words.append("".join(map(str, digits[chosen])))
        lines.append(np.concatenate(pieces[:-1], dtype="float32"))
        texts.append(" ".join(words))
    return lines, texts


def make_batches(lines, texts, training):
    """Each line comes with its width, since a column of zeros may be a real one."""
    widths = np.array([len(line) for line in lines], "int32")
    labels = [row[row >= 0] for row in ALPHABET.encode(texts)]
    # XLA compiles once for each shape, and buckets keep those few.
    return pipeline(((lines, widths), labels), 32, training, buckets=3, seed=0)


def make_model():
    columns, widths = keras.Input((None, HEIGHT)), keras.Input((), dtype="int32")
    x = SequenceMask()(columns, widths)
    x = KeepMask(keras.layers.Conv1D(96, 7, STRIDE, "same", activation="relu"))(x)
    x = keras.layers.Dropout(0.2)(x)
    x = KeepMask(keras.layers.Bidirectional(keras.layers.GRU(48, return_sequences=True)))(x)
    return SafeModel([columns, widths], keras.layers.Dense(ALPHABET.num_classes)(x))


def draw_alignment(columns, text, logits, path):
    aligned = ctc_align(ALPHABET.encode([text]), logits)
    first, last = (keras.ops.convert_to_numpy(x)[0] for x in (aligned.first, aligned.last))
    figure = Figure(figsize=(9, 2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(columns.T, cmap="gray_r", extent=(0, len(columns), HEIGHT, 0))
    for symbol, start, end in zip(text, first * STRIDE, (last + 1) * STRIDE, strict=True):
        axes.axvspan(start, end, facecolor=("tab:orange", 0.4), edgecolor="tab:red")
        axes.text((start + end) / 2, -0.5, symbol.replace(" ", "␣"), ha="center", size=14)
    axes.set(xlabel="column (shaded: the frames that emit each symbol)", yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps only")
    count, epochs = (32, 1) if parser.parse_args().quick else (3200, 8)
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)

    data = load_digits()
    images, digits = data.images / 16, data.target
    train = make_lines(count, images[:1400], digits[:1400], rng)
    lines, texts = make_lines(max(count // 10, 32), images[1400:], digits[1400:], rng)

    model = make_model()
    model.compile(
        keras.optimizers.Adam(5e-3),
        CTCLoss(),
        metrics=[CharacterErrorRate(name="cer"), WordErrorRate(ALPHABET.index(" "), name="wer")],
        jit_compile=keras.backend.backend() != "torch",
    )
    batches, held_out = make_batches(*train, True), make_batches(lines, texts, False)
    model.fit(batches, epochs=epochs, validation_data=held_out, shuffle=False, verbose=2)

    # One file goes from columns to labels, and holds the alphabet.
    decoder = CTCDecoder(ALPHABET, beam_width=8, name="decoder")
    keras.Model(model.inputs, decoder(model.output)).save(OUTPUT / "reader.keras")
    reader = keras.models.load_model(OUTPUT / "reader.keras")
    alphabet = reader.get_layer("decoder").alphabet

    columns = keras.utils.pad_sequences(lines, padding="post", dtype="float32")
    widths = np.array([len(line) for line in lines], "int32")
    readings = alphabet.decode(reader.predict([columns, widths], verbose=0))
    for text, reading in zip(texts[:5], readings, strict=False):
        print(f"{text!r:15} read as {reading!r}")
    print(f"Lines read without a mistake: {np.mean(np.array(readings) == texts):.1%}")

    if keras.backend.backend() != "torch":  # there Keras needs torch_xla for a SavedModel
        reader.export(str(OUTPUT / "served"), verbose=False)
        served = tf.saved_model.load(OUTPUT / "served")  # needs neither Keras nor safelayers
        wider = np.pad(columns, [(0, 0), (0, 37), (0, 0)], constant_values=1)
        same = alphabet.decode(served.serve([wider, widths])) == readings
        print("The exported model reads the same, with more padding too:", same)

    longest = widths.argmax()
    logits = model([columns[longest, None], widths[longest, None]])
    draw_alignment(columns[longest], texts[longest], logits, OUTPUT / "alignment.png")
    print(f"The alignment of one line is in {OUTPUT / 'alignment.png'}")


if __name__ == "__main__":
    main()
