"""Keras losses."""

from safelayers.losses.crossentropy import AutoCrossentropy
from safelayers.losses.ctc import CTCLoss
from safelayers.losses.linear import linear_crossentropy

__all__ = ["AutoCrossentropy", "CTCLoss", "linear_crossentropy"]
