"""This module computes areas under curves, from a histogram of the log-odds, which stay apart where
scores crowd.

Each bin holds, for negatives and for positives, their weight and its first two moments about the
bin's middle. Those tell which of the two lie ahead inside the bin, and whether they are tied.
"""

import math
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, native, ops, register
from safelayers.metrics.totals import ClassMetric, share, sums
from safelayers.reading.correct_predictions import true_classes
from safelayers.reading.label_reader import LabeledLogits
from safelayers.reading.log_softmax import shifted

# The bins of all classes together are at most so many, which take 134 MB for "PR". With fewer than
# the least number a class, the area would be too coarse.
_MOST_CELLS, _LEAST_BINS = 2**21, 128
_STEPS = 128  # A bin is divided into this many steps.
_TIED = 0.05  # Only rounding makes a spread as small as this, in squared steps.


def _bins(curve: str, columns: int) -> int:
    """Choose the number of bins, which is a multiple of 16.

    Precision turns on the order of the first few. A mean of many classes evens out errors.
    """
    most = 2048 if curve == "ROC" else 8192
    wanted = most // (1 if columns <= 16 else 2 if columns <= 128 else 4)
    bins = min(wanted, _MOST_CELLS // columns // 16 * 16)
    if bins < _LEAST_BINS:
        raise SafeLayersError(
            f"AutoAUC got {columns} classes, but its histograms have room for "
            f"{_MOST_CELLS // _LEAST_BINS}. Score the classes of interest with class_id, or use "
            "AutoAccuracy(top_k=5).",
            "too_large",
        )
    return bins


def _places(odds: Tensor, count: int) -> Tensor:
    """Place the log-odds from 0 for the likeliest to `count - 1`.

    Steps widen far out, and are finest near 0.
    """
    odds = ops.clip(ops.where(ops.isnan(odds), 0.0, ops.cast(odds, "float32")), -1e5, 1e5)
    size = ops.abs(odds)
    squeezed = odds * (0.9 / (size + 6) + 0.1 / (size + 0.05))
    return ops.cast((1 - squeezed) * (count / 2), "int32")


def _against_the_rest(logits: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` of each class.

    The likeliest's `1 - p` is summed, lest it round to 0.
    """
    logits, classes = shifted(logits), ops.arange(logits.shape[-1], dtype="int32")
    is_best = ops.equal(native.likeliest(logits)[0][..., None], classes)
    others = ops.where(is_best, 0.0, ops.exp(logits))
    rest = ops.sum(others, -1, keepdims=True)
    return logits - ops.log(ops.where(is_best, rest, 1 + (rest - others)))


def _before(weights: Tensor) -> Tensor:
    """Return the sum of all earlier bins. XLA's own running sum is slow along a long axis."""
    if not native.in_xla() or weights.shape[0] > 16:
        return ops.cumsum(weights, -1) - weights
    blocks = ops.reshape(weights, (weights.shape[0], -1, 16))
    inner = ops.sum(blocks[..., None] * np.triu(np.ones((16, 16), "float32"), 1), -2)
    whole = ops.sum(blocks, -1, keepdims=True)
    return ops.reshape(ops.cumsum(whole, 1) - whole + inner, weights.shape)


@register
class AutoAUC(ClassMetric):
    """The area under the ROC curve, or the average precision, of each class against the rest.

    It takes `AutoPrecision`'s arguments, but for `threshold`. Its memory is fixed, and it tells
    apart scores that are all near 0 or 1.

    Args:
        curve: `"ROC"`, or `"PR"` for average precision.

    Examples:
        >>> float(AutoAUC()([0, 0, 1, 1], [-14.0, -13.0, -12.0, -11.0]))
        1.0
    """

    def __init__(
        self,
        curve: str = "ROC",
        average: str | None = "auto",
        class_id: int | None = None,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int | None = None,
        name: str = "auc",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, average, class_id, task, from_logits, ignore_class, axis)
        self.curve = str(curve).upper()
        if self.curve not in ("ROC", "PR"):
            raise self.error(f'got curve={curve!r}. Choose "ROC", or "PR" for average precision.')

    def _columns(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        """Return the log-odds and the truth of each class that is needed, along a last axis."""
        logits, truth, only = reading.logits, true_classes(reading), self.class_id
        if reading.task == "multilabel":
            odds = logits
        elif classes == 2:
            odds = logits[..., 1:] - logits[..., :1] if reading.has_classes else logits[..., None]
            if self.average == "auto" and only != 0:
                return odds, truth[..., None]
            odds = ops.concatenate([-odds, odds], -1)
        else:
            odds = _against_the_rest(logits)
        if reading.task != "multilabel":
            wanted = ops.arange(classes, dtype="int32")
            truth = ops.cast(ops.equal(truth[..., None], wanted), "int32")
        part = slice(None) if only is None else slice(only, only + 1)
        return odds[..., part], truth[..., part]

    def batch_totals(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        odds, truth = self._columns(reading, classes)
        if reading.task == "multilabel" and self.class_id is not None:
            part = slice(self.class_id, self.class_id + 1)
            weights = None if reading.weights is None else reading.weights[..., part]
            reading = reading._replace(scored=reading.scored[..., part], weights=weights)
        columns = odds.shape[-1]
        bins = self.total.shape[-1] if self.classes else _bins(self.curve, columns)
        places = _places(odds, bins * _STEPS)
        cells = truth * bins + places // _STEPS
        offsets = places % _STEPS - _STEPS // 2
        moments = sums(cells, 2 * bins, reading, None, offsets, offsets * offsets)
        if self.curve == "PR" and reading.weights is None:
            moments.append(moments[0])
        # The squared weights tell among how many a bin's weight is shared.
        elif self.curve == "PR":
            squared = reading._replace(weights=ops.square(reading.weights))
            moments += sums(cells, 2 * bins, squared, None)
        unreadable = ops.isnan(odds)
        if reading.task != "multilabel":
            unreadable = ops.any(unreadable, -1)
        totals = ops.reshape(ops.stack(moments), (len(moments), columns, 2, bins))
        return ops.swapaxes(totals, 1, 2), unreadable

    def averaged(self, totals: Tensor) -> Tensor:
        # The totals are then that class's alone.
        return super().averaged(totals) if self.chosen is None else self.scores(totals, False)[0][0]

    def scores(self, totals: Tensor, pooled: bool) -> tuple[Tensor, Tensor, Tensor]:
        totals = ops.sum(totals, 2, keepdims=True) if pooled else totals
        no, yes = totals[0, 0], totals[0, 1]
        means = share(totals[1], totals[0])
        spreads = ops.relu(share(totals[2], totals[0]) - means * means)
        lead, spread = means[1] - means[0], spreads[0] + spreads[1]
        tied = spread + lead * lead < _TIED
        # This is the share of a bin's negatives that lie ahead of its average positive.
        ahead = ops.clip(0.5 + 0.4 * lead * ops.rsqrt(spread + _TIED), 0.0, 1.0)
        ahead = ops.where(tied, 0.5 if self.curve == "ROC" else 1.0, ahead)
        false = _before(no) + ahead * no
        positives, negatives = ops.sum(yes, -1), ops.sum(no, -1)
        if self.curve == "ROC":
            defined = ~(ops.equal(positives, 0.0) | ops.equal(negatives, 0.0))
            missed = share(ops.sum(share(yes, positives[:, None]) * false, -1), negatives)
            return ops.where(defined, 1 - missed, math.nan), positives, defined
        # A positive counts itself, and its bin's others: all if they are tied, else half.
        own = ops.where(spreads[1] < _TIED, yes, (yes + share(totals[3, 1], yes)) / 2)
        true = _before(yes) + own
        area = share(ops.sum(yes * share(true, true + false), -1), positives)
        defined = ops.ones_like(area, "bool") if self.multilabel else ~ops.equal(positives, 0.0)
        return area, positives, defined

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "curve": self.curve}
