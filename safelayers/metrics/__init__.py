"""This package holds the Keras metrics."""

from safelayers.metrics.accuracy import AutoAccuracy
from safelayers.metrics.auc import AutoAUC
from safelayers.metrics.confusion import AutoF1, AutoIoU, AutoPrecision, AutoRecall
from safelayers.metrics.error_rate import CharacterErrorRate, WordErrorRate
from safelayers.metrics.perplexity import Perplexity

__all__ = [
    "AutoAUC",
    "AutoAccuracy",
    "AutoF1",
    "AutoIoU",
    "AutoPrecision",
    "AutoRecall",
    "CharacterErrorRate",
    "Perplexity",
    "WordErrorRate",
]
