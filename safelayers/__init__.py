"""Keras parts that give the right number, or an error that names the cause and the fix."""

import importlib
from typing import Any

_HOMES = {
    "backend": "SafeLayersError",
    "losses.crossentropy": "AutoCrossentropy",
    "losses.ctc": "CTCLoss",
    "metrics.accuracy": "AutoAccuracy",
    "metrics.error_rate": "CharacterErrorRate WordErrorRate",
    "shapes": "align flatten reshape",
    "layers.reshape": "SafeReshape",
    "layers.sequence_mask": "SequenceMask",
    "layers.keep_mask": "KeepMask",
    "layers.image_tap": "ImageTap",
    "layers.augment": "Augment",
    "callbacks.guard": "Guard",
    "callbacks.image_summary": "ImageSummary",
    "ctc": "Alphabet ctc_align ctc_decode ctc_inputs ctc_loss dense_to_sparse",
    "models.safe_model": "SafeModel",
    "models.gradients": "gradient jacobian laplacian",
    "models.adversarial": "fgsm loss_gradient",
    "checks": "check",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"safelayers.{home}"), name)
    raise AttributeError(name)
