"""This package holds the Keras metrics."""

from safelayers.metrics.accuracy import AutoAccuracy
from safelayers.metrics.auc import AutoAUC
from safelayers.metrics.confusion import AutoF1, AutoIoU, AutoPrecision, AutoRecall
from safelayers.metrics.error_rate import CharacterErrorRate, WordErrorRate
from safelayers.metrics.perplexity import Perplexity
from safelayers.metrics.regression import AutoR2, AutoRMSE

__all__ = [
    "AutoAUC",
    "AutoAccuracy",
    "AutoF1",
    "AutoIoU",
    "AutoPrecision",
    "AutoR2",
    "AutoRMSE",
    "AutoRecall",
    "CharacterErrorRate",
    "Perplexity",
    "WordErrorRate",
]
