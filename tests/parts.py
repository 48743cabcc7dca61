"""Small models that hold every public class between them, with data for each."""

import numpy as np

import safelayers as sl
from tests.references import ids, normal
from tests.support import XLA, keras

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


# Flipping leaves these as they are, so training and inference have the same loss.
SYMMETRIC = ids(256, 4, 4, 2, 1)[:, :, [0, 1, 1, 0]].astype("float32") / 255
MODELS = {"classifier": classifier, "reader": reader}
DATA = {
    "classifier": (SYMMETRIC, np.array([0, 1, -1, 2], "int32")),
    "reader": (
        [normal(2, 8, 2), np.array([8, 5], "int32")],
        np.array([[0, 2, 1], [1, -1, -1]], "int32"),
    ),
}
