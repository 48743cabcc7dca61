"""Keras parts that give the right number, or an error that names the cause and the fix."""

import importlib
from typing import Any

from safelayers.callbacks import Guard, ImageSummary
from safelayers.checks import check
from safelayers.ctc import (
    Alphabet,
    Word,
    ctc_align,
    ctc_decode,
    ctc_inputs,
    ctc_loss,
    ctc_words,
    dense_to_sparse,
)
from safelayers.errors import SafeLayersError
from safelayers.layers import Augment, CTCDecoder, ImageTap, KeepMask, SafeReshape, SequenceMask
from safelayers.layers.shapes import align, flatten, reshape
from safelayers.losses import AutoCrossentropy, AutoDice, CTCLoss, linear_crossentropy
from safelayers.metrics import (
    AutoAccuracy,
    AutoAUC,
    AutoF1,
    AutoIoU,
    AutoPrecision,
    AutoR2,
    AutoRecall,
    AutoRMSE,
    CharacterErrorRate,
    Perplexity,
    WordErrorRate,
)
from safelayers.models import SafeModel, fgsm, gradient, jacobian, laplacian, loss_gradient

__version__ = "0.3.0"

__all__ = [
    "Alphabet",
    "Augment",
    "AutoAUC",
    "AutoAccuracy",
    "AutoCrossentropy",
    "AutoDice",
    "AutoF1",
    "AutoIoU",
    "AutoPrecision",
    "AutoR2",
    "AutoRMSE",
    "AutoRecall",
    "CTCDecoder",
    "CTCLoss",
    "CharacterErrorRate",
    "Guard",
    "ImageSummary",
    "ImageTap",
    "KeepMask",
    "Perplexity",
    "SafeLayersError",
    "SafeModel",
    "SafeReshape",
    "SequenceMask",
    "Word",
    "WordErrorRate",
    "align",
    "check",
    "ctc_align",
    "ctc_decode",
    "ctc_inputs",
    "ctc_loss",
    "ctc_words",
    "dense_to_sparse",
    "fgsm",
    "flatten",
    "gradient",
    "jacobian",
    "laplacian",
    "linear_crossentropy",
    "loss_gradient",
    "reshape",
]


def __getattr__(name: str) -> Any:
    # `safelayers.data` needs TensorFlow, which the rest does not.
    if name == "data":
        return importlib.import_module("safelayers.data")
    raise AttributeError(f"module 'safelayers' has no attribute {name!r}")
