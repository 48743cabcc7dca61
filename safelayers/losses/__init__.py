"""This package holds the Keras losses."""

from safelayers.losses.crossentropy import AutoCrossentropy
from safelayers.losses.ctc import CTCLoss
from safelayers.losses.linear import linear_crossentropy
from safelayers.losses.overlap import AutoDice

__all__ = ["AutoCrossentropy", "AutoDice", "CTCLoss", "linear_crossentropy"]
