"""Keras parts that give the right number, or an error that names the cause and the fix."""

import importlib
from typing import Any

from safelayers.callbacks.guard import Guard
from safelayers.callbacks.image_summary import ImageSummary
from safelayers.checks import check
from safelayers.ctc import Alphabet, ctc_align, ctc_decode, ctc_inputs, ctc_loss, dense_to_sparse
from safelayers.frameworks import SafeLayersError
from safelayers.layers.augment import Augment
from safelayers.layers.image_tap import ImageTap
from safelayers.layers.keep_mask import KeepMask
from safelayers.layers.reshape import SafeReshape
from safelayers.layers.sequence_mask import SequenceMask
from safelayers.layers.shapes import align, flatten, reshape
from safelayers.losses.crossentropy import AutoCrossentropy
from safelayers.losses.ctc import CTCLoss
from safelayers.metrics.accuracy import AutoAccuracy
from safelayers.metrics.error_rate import CharacterErrorRate, WordErrorRate
from safelayers.models.adversarial import fgsm, loss_gradient
from safelayers.models.gradients import gradient, jacobian, laplacian
from safelayers.models.safe_model import SafeModel

__all__ = [
    "Alphabet",
    "Augment",
    "AutoAccuracy",
    "AutoCrossentropy",
    "CTCLoss",
    "CharacterErrorRate",
    "Guard",
    "ImageSummary",
    "ImageTap",
    "KeepMask",
    "SafeLayersError",
    "SafeModel",
    "SafeReshape",
    "SequenceMask",
    "WordErrorRate",
    "align",
    "check",
    "ctc_align",
    "ctc_decode",
    "ctc_inputs",
    "ctc_loss",
    "dense_to_sparse",
    "fgsm",
    "flatten",
    "gradient",
    "jacobian",
    "laplacian",
    "loss_gradient",
    "reshape",
]


def __getattr__(name: str) -> Any:
    # `safelayers.data` needs TensorFlow, which the rest does not.
    if name == "data":
        return importlib.import_module("safelayers.data")
    raise AttributeError(f"module 'safelayers' has no attribute {name!r}")
