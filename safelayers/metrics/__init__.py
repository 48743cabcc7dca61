"""Keras metrics."""

from safelayers.metrics.accuracy import AutoAccuracy
from safelayers.metrics.error_rate import CharacterErrorRate, WordErrorRate

__all__ = ["AutoAccuracy", "CharacterErrorRate", "WordErrorRate"]
