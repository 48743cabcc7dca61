"""Small models that hold every public class between them, with data for each."""

import numpy as np

import safelayers as sl
from tests.references import ids, normal
from tests.support import XLA, keras, ops

layers = keras.layers


def classifier():
    images = keras.Input((4, 4, 1))
    x = sl.Augment([layers.RandomFlip("horizontal", seed=1)], value_range=(0, 1))(
        {"image": images}
    )["image"]
    x = sl.SafeReshape((-1,))(sl.ImageTap(name="tap")(x))
    model = sl.SafeModel(images, layers.Dense(3, "softmax")(x))
    loss = sl.AutoCrossentropy(ignore_class=-1, class_weight={1: 2.0}, label_smoothing=0.1)
    model.compile("sgd", loss, metrics=[sl.AutoAccuracy(ignore_class=-1)], jit_compile=XLA)
    return model


def reader():
    frames, lengths = keras.Input((None, 2)), keras.Input((), dtype="int32")
    x = sl.KeepMask(layers.Conv1D(3, 3, 2, padding="same"))(sl.SequenceMask()(frames, lengths))
    x = sl.KeepMask(layers.SimpleRNN(3, return_sequences=True))(x)
    model = sl.SafeModel([frames, lengths], layers.Dense(4)(x))
    metrics = [sl.CharacterErrorRate(blank=-1), sl.WordErrorRate(2, blank=-1)]
    model.compile("sgd", sl.CTCLoss(blank=-1, infeasible="skip"), metrics=metrics, jit_compile=XLA)
    return model


def speller():
    """It only predicts, and takes the reader's data."""
    frames, lengths = keras.Input((None, 2)), keras.Input((), dtype="int32")
    logits = layers.Dense(4)(sl.SequenceMask()(frames, lengths))
    decoder = sl.CTCDecoder("ab ", 4, 2, ["ab", "b"], " ", return_log_probability=True)
    return sl.SafeModel([frames, lengths], list(decoder(logits)))


def language_loss(table, tokens):
    """A loss with no class of its own, with a tied embedding."""
    hidden = ops.take(table, tokens[:, :-1], axis=0)
    return sl.linear_crossentropy(tokens[:, 1:], hidden, ops.transpose(table), ignore_class=0)


def segmenter():
    pixels = keras.Input((2, 3, 2))
    model = sl.SafeModel(pixels, layers.Dense(3)(pixels))
    metrics = [
        *(sl.AutoPrecision("micro"), sl.AutoRecall(class_id=1), sl.AutoF1("weighted")),
        *(sl.AutoIoU(), sl.AutoAUC("PR"), sl.Perplexity(), sl.AutoAccuracy(top_k=2)),
    ]
    model.compile("sgd", sl.AutoDice(ignore_class=-1), metrics=metrics, jit_compile=XLA)
    return model


def forecaster():
    steps = keras.Input((None, 2))
    model = sl.SafeModel(steps, layers.Dense(2)(layers.Masking()(steps)))
    metrics = [sl.AutoRMSE("pooled"), sl.AutoR2("variance_weighted")]
    model.compile("sgd", "mse", metrics=metrics, jit_compile=XLA)
    return model


# Flipping leaves these as they are, so training and inference have the same loss.
SYMMETRIC = ids(256, 4, 4, 2, 1)[:, :, [0, 1, 1, 0]].astype("float32") / 255
MODELS = {
    "classifier": classifier,
    "reader": reader,
    "segmenter": segmenter,
    "forecaster": forecaster,
}
DATA = {
    "classifier": (SYMMETRIC, np.array([0, 1, -1, 2], "int32")),
    "segmenter": (normal(2, 2, 3, 2), ids(4, 2, 2, 3) - 1),
    "forecaster": (
        normal(2, 3, 2) * np.float32([[1, 1, 0], [1, 1, 1]])[..., None],
        normal(2, 3, 2)[::-1] + 1,
    ),
    "reader": (
        [normal(2, 8, 2), np.array([8, 5], "int32")],
        np.array([[0, 2, 1], [1, -1, -1]], "int32"),
    ),
}
