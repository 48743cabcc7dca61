"""Saved models with the options that those of `tests/parts.py` leave at their defaults."""

import numpy as np

import safelayers as sl
from tests import parts
from tests.references import ids, normal
from tests.support import XLA, keras, ops

layers = keras.layers


@keras.saving.register_keras_serializable("tests")
class Rivals(sl.SafeModel):
    """Two layers, each with an optimizer of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.maker, self.critic = layers.Dense(2), layers.Dense(1)

    def call(self, x):
        return self.maker(x)

    def compute_step(self, x, y, sample_weight, training):
        def critic_loss():
            return ops.softplus(-self.critic(x)) + ops.softplus(self.critic(self.maker(x)))

        def maker_loss():
            return ops.softplus(-self.critic(self.maker(x)))

        critic = self.minimize(critic_loss, self.critic, "critic")
        return {"critic": critic, "maker": self.minimize(maker_loss, self.maker, "maker")}, None


def rivals():
    model = Rivals()
    optimizers = {
        "maker": keras.optimizers.SGD(0.1, momentum=0.9),
        "critic": keras.optimizers.Adam(0.1),
    }
    model.compile(optimizers, jit_compile=XLA)
    return model


def tagger():
    inputs = keras.Input((2,))
    model = sl.SafeModel(inputs, layers.Dense(3)(inputs), check_masks=False)
    loss = sl.AutoCrossentropy("multilabel", True, reduction="sum", focal_gamma=2.0)
    metrics = [
        *(sl.AutoF1("macro", threshold=0.3), sl.AutoAUC(class_id=2)),
        *(sl.AutoIoU("micro", task="multilabel"), "accuracy"),
    ]
    model.compile(keras.optimizers.Adam(0.1), loss, metrics=metrics, jit_compile=XLA)
    return model


def channels_first():
    inputs = keras.Input((3, 2))
    model = sl.SafeModel(inputs, layers.Softmax(1)(layers.Dense(2)(inputs)))
    metrics = [sl.AutoAccuracy(axis=1), sl.AutoRecall("macro", axis=1), sl.Perplexity(axis=1)]
    model.compile("sgd", sl.AutoDice("sparse", False, axis=1), metrics=metrics, jit_compile=XLA)
    return model


def detector():
    images, masks = keras.Input((4, 4, 1)), keras.Input((4, 4, 1))
    boxes, areas = keras.Input((1, 4)), keras.Input((1, 4))
    augment = sl.Augment(
        [layers.RandomFlip("horizontal", seed=1)],
        "photo",
        "regions",
        (0, 1),
        mask_fill=0,
        boxes="boxes",
        bounding_box_format="xyxy",
        keep="areas",
    )
    moved = augment({"photo": images, "regions": masks, "boxes": boxes, "areas": areas})
    flat = sl.SafeReshape((2, 8), check_axes=False)(moved["photo"])
    model = sl.SafeModel([images, masks, boxes, areas], layers.Dense(1)(flat))
    model.compile("sgd", "mse", jit_compile=XLA)
    return model


_BOXES = np.array([[[1, 0, 3, 2]]] * 2, "float32")
_IMAGES = ids(256, 2, 4, 2, 1)[:, :, [0, 1, 1, 0]].astype("float32") / 255  # A flip keeps them.
MODELS = {model.__name__: model for model in (rivals, tagger, channels_first, detector)}
MODELS["transcriber"] = parts.reader  # Unlike the older file, this one holds the CTC blank.
DATA = {
    "transcriber": parts.DATA["reader"],
    "rivals": (normal(4, 2), None),
    "tagger": (normal(4, 2), np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 1, 1]], "float32")),
    "channels_first": (normal(4, 3, 2), ids(3, 4, 2)),
    "detector": ([_IMAGES, _IMAGES.round(), _BOXES, _BOXES], normal(2, 2, 1)),
}


# These spell "ab b", "b ab" and "ab ", where the classes are a, b, the space, one more, the blank.
CLEAR_LOGITS = 9 * np.eye(5, dtype="float32")[[[0, 1, 2, 1, 4], [1, 2, 0, 4, 1], [0, 1, 2, 2, 4]]]
CLEAR_LOGITS[2, 4, 1] = 6


def vocabulary():
    """`padded_alphabet.keras` is like it, but from 0584ebb, with the symbols a, b, " ", <pad>."""
    logits = keras.Input((None, 5))
    alphabet = sl.Alphabet.from_vocab(["a", "b", "|", "<unk>", "<pad>"])
    decoder = sl.CTCDecoder(alphabet, 4, lexicon=["ab", "b"], name="decoder")
    return sl.SafeModel(logits, decoder(logits))
