"""Precision, recall, F1 and IoU are each a line of arithmetic on the same three counts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.frameworks import Tensor, native, ops, register
from safelayers.guarding import context, faults
from safelayers.metrics.totals import ClassMetric, share, sums
from safelayers.reading.correct_predictions import true_classes
from safelayers.reading.label_reader import LabeledLogits

# Up to here one pass fills a whole confusion matrix. Beyond, two passes fill its margins.
_FEW_CLASSES = 64


def _by_scatter(truth: Tensor, predicted: Tensor, reading: LabeledLogits, classes: int) -> Tensor:
    """Return each class's true positives, false positives and false negatives, `(3, classes)`."""
    if reading.task == "multilabel":
        (table,) = sums(truth * 2 + predicted, 4, reading, None)
        tp, fp, fn = table[:, 3], table[:, 1], table[:, 2]
    elif classes <= _FEW_CLASSES:
        (cells,) = sums(truth * classes + predicted, classes**2, reading, None)
        matrix = ops.reshape(cells, (classes, classes))
        right = matrix * ops.eye(classes, dtype="float32")
        tp, fp, fn = ops.sum(right, 0), ops.sum(matrix - right, 0), ops.sum(matrix - right, 1)
    else:
        wrong = ops.cast(ops.not_equal(truth, predicted), "int32") * classes
        by_truth, by_predicted = (
            sums(x + wrong, 2 * classes, reading, None) for x in (truth, predicted)
        )
        tp, fp, fn = by_truth[0][:classes], by_predicted[0][classes:], by_truth[0][classes:]
    return ops.stack([tp, fp, fn])


def _by_reduction(truth: Tensor, predicted: Tensor, reading: LabeledLogits, classes: int) -> Tensor:
    """Do as `_by_scatter` does, by sums over the positions."""
    scored, weights = reading.scored, reading.weights
    if reading.task == "multilabel":
        is_true, is_said = truth > 0, predicted > 0
    else:
        ids = ops.arange(classes, dtype="int32")
        is_true, is_said = ops.equal(truth[..., None], ids), ops.equal(predicted[..., None], ids)
        scored, weights = scored[..., None], None if weights is None else weights[..., None]

    def total(flags: Tensor) -> Tensor:
        # With no weights the count is in integers, since one batch may hold more than 2^24.
        flags = flags & scored
        amounts = ops.cast(flags, "int32") if weights is None else ops.where(flags, weights, 0.0)
        return ops.cast(ops.sum(ops.reshape(amounts, (-1, classes)), 0), "float32")

    return ops.stack(
        [total(x) for x in (is_true & is_said, is_said & ~is_true, is_true & ~is_said)]
    )


class Confusion(ClassMetric):
    """This base counts the true positives, false positives and false negatives of each class."""

    default_name: str

    def __init__(
        self,
        average: str | None = "auto",
        class_id: int | None = None,
        threshold: float = 0.5,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        reading = task, from_logits, ignore_class, axis
        super().__init__(name or self.default_name, average, class_id, *reading)
        if not isinstance(threshold, float | np.floating) or not 0 < np.float32(threshold) < 1:
            raise self.error(
                f"got threshold={threshold!r}. Pass one probability between 0 and 1, also for a "
                "model that gives logits: a logit of 0 is threshold=0.5."
            )
        self.threshold = float(threshold)
        self.order_only = self.threshold == 0.5

    @staticmethod
    def fraction(tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score's numerator and denominator."""
        raise NotImplementedError

    def _logit_threshold(self) -> float:
        """Return the threshold as a logit, raised a little so that a tie counts as negative."""
        p = float(np.float32(self.threshold))
        logit = math.log(p / (1 - p))
        return logit and logit + 4e-7 * (1 + abs(logit))

    def _predicted(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        """Return the predicted class of each position, and whether its output is NaN."""
        logits = reading.logits
        if reading.has_classes and self.threshold == 0.5:
            return native.likeliest(logits)
        if reading.has_classes and classes > 2:
            raise self.error(
                f"got threshold={self.threshold}, but of {classes} classes that exclude each "
                "other the likeliest is predicted. Remove threshold."
            )
        odds = logits[..., 1] - logits[..., 0] if reading.has_classes else logits
        return ops.cast(odds > self._logit_threshold(), "int32"), ops.isnan(odds)

    def batch_totals(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        """Return the batch's counts. In a guarded step, metrics that share a reading share them."""
        step = context.current().step
        if step is None or not faults.can_report(reading.scored):
            return self._counts(reading, classes)
        known, key = step.shared, ("counts", id(reading.scored), self.threshold)
        if key not in known:
            # The reading is kept so that its id is not reused.
            known[key] = self._counts(reading, classes), reading
        return known[key][0]

    def _counts(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        (predicted, unreadable), truth = self._predicted(reading, classes), true_classes(reading)
        weights = [] if reading.weights is None else [reading.weights]

        def counting(count: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def run(truth: Tensor, predicted: Tensor, scored: Tensor, *weights: Tensor) -> Tensor:
                own = reading._replace(scored=scored, weights=weights[0] if weights else None)
                return count(truth, predicted, own, classes)

            return run

        # On a GPU, the pixels of a large background would queue up to add to one cell.
        tensors = truth, predicted, reading.scored, *weights
        counts = native.by_platform(counting(_by_scatter), counting(_by_reduction), *tensors)
        return counts, unreadable

    def scores(self, totals: Tensor, pooled: bool) -> tuple[Tensor, Tensor, Tensor]:
        totals = ops.sum(totals, 1, keepdims=True) if pooled else totals
        tp, fp, fn = totals[0], totals[1], totals[2]
        # As in scikit-learn, every label counts, but a class only if it occurs or is predicted.
        defined = ops.ones_like(tp, "bool") if self.multilabel else ~ops.equal(tp + fp + fn, 0.0)
        return share(*self.fraction(tp, fp, fn)), tp + fn, defined

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "threshold": self.threshold}


@register
class AutoPrecision(Confusion):
    """Of the real positions predicted to be of a class, the share that are.

    Labels and outputs are read as `AutoCrossentropy` reads them. In a compiled model, `task`,
    `from_logits`, `ignore_class` and `axis` are by default those of the same output's loss.

    Args:
        average: `"auto"` is class 1 for one unit or for two classes, else `"macro"`. Also
            `"micro"`, `"weighted"`, or None for a value a class, all as in scikit-learn.
        class_id: The one class to score.
        threshold: The probability above which a unit, or class 1 of two, is predicted.

    Examples:
        >>> float(AutoPrecision()([0, 0, 1, 1], [-2.0, 0.3, 0.3, -1.0]))
        0.5
    """

    default_name = "precision"

    @staticmethod
    def fraction(tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        return tp, tp + fp


@register
class AutoRecall(Confusion):
    """Of the real positions of a class, the share found. It takes `AutoPrecision`'s arguments.

    Examples:
        >>> float(AutoRecall(threshold=0.2)([0, 0, 1, 1], [-2.0, 0.3, 0.3, -1.0]))
        1.0
    """

    default_name = "recall"

    @staticmethod
    def fraction(tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        return tp, tp + fn


@register
class AutoF1(Confusion):
    """The harmonic mean of each class's precision and recall. It takes `AutoPrecision`'s arguments.

    Examples:
        >>> float(AutoF1()([0, 1, 2], [[5.0, 0.0, 0.0], [0.0, 5.0, 0.0], [0.0, 0.0, 5.0]]))
        1.0
    """

    default_name = "f1"

    @staticmethod
    def fraction(tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * tp, 2 * tp + fp + fn


@register
class AutoIoU(Confusion):
    """Each class's intersection over union, or Jaccard index. It takes `AutoPrecision`'s arguments.

    Examples:
        >>> float(AutoIoU(ignore_class=255)([[1, 1, 255]], [[[0.0, 2.0], [2.0, 0.0], [0.0, 2.0]]]))
        0.5
    """

    default_name = "iou"

    @staticmethod
    def fraction(tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        return tp, tp + fp + fn
