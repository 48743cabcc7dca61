"""Keras losses."""

from safelayers.losses.crossentropy import AutoCrossentropy
from safelayers.losses.ctc import CTCLoss

__all__ = ["AutoCrossentropy", "CTCLoss"]
