"""This module defines one crossentropy for every task and head."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, ops, register
from safelayers.guarding import dry_runs, faults
from safelayers.losses import focal, kernels
from safelayers.losses.base import SafeLoss, Terms
from safelayers.reading.label_reader import LabeledLogits, LabelReader
from safelayers.reading.output_logits import report_saturation
from safelayers.reading.outputs import WEIGHED_TWICE, weighted_by_class


@register
class AutoCrossentropy(SafeLoss):
    """The crossentropy that the labels and the model's head call for.

    | Labels | Output | Task |
    |---|---|---|
    | `(...)` or `(..., 1)` | `(..., C)` | `"sparse"` |
    | `(..., C)` | `(..., C)`, from a softmax or no activation | `"categorical"` |
    | `(..., C)` | `(..., C)`, from a sigmoid | `"multilabel"` |
    | `(...)` or `(..., 1)` | `(..., 1)` or `(B,)` | `"binary"` |

    Args:
        task: One of the four, to overrule the table.
        from_logits: By default, read from the operations that made the output.
        ignore_class: A label that marks positions to leave out of the sum and the count.
        class_weight: A list with a weight for each class, or a dict (1 for the others).
        label_smoothing: The part of each target that is spread evenly over all classes.
        axis: The output's axis of classes.
        reduction: As in Keras. The default is the mean over real positions.
        dtype: The dtype of the result. The maths runs in float32, or in float64 if this is.
        focal_gamma: Above 0, the focal loss: each term is scaled by `(1 - p) ** focal_gamma`.

    Examples:
        >>> round(float(AutoCrossentropy()([0], [[2.0, -1.0, 0.5]])), 3)
        0.241
        >>> round(float(AutoCrossentropy()([[0, 1, 0]], [[0.25, 0.5, 0.25]])), 3)
        0.693
    """

    def __init__(
        self,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        class_weight: Mapping[Any, float] | Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = "auto_crossentropy",
        dtype: Any = None,
        focal_gamma: float = 0.0,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.reader = LabelReader.of(
            "AutoCrossentropy", task, from_logits, ignore_class, -1 if axis is None else axis
        )
        if not 0 <= label_smoothing <= 1:
            raise SafeLayersError(
                f"AutoCrossentropy got label_smoothing={label_smoothing}. Pass a number from 0 "
                "to 1, such as 0.1.",
                "invalid_argument",
            )
        if not 0 <= focal_gamma < math.inf:
            raise SafeLayersError(
                f"AutoCrossentropy got focal_gamma={focal_gamma}. Pass a number that is not "
                "negative, such as 2.",
                "invalid_argument",
            )
        self.label_smoothing, self.focal_gamma = float(label_smoothing), float(focal_gamma)
        self.class_weight = None if class_weight is None else _plain_weights(class_weight)

    def terms(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Terms:
        reading = self.reader.read(y_true, y_pred, sample_weight)
        values, real, weights = self._values(reading), reading.real, reading.weights
        values = ops.where(reading.scored, values, 0.0)
        # Keras scores a multi-label position by the mean of its labels.
        if reading.task == "multilabel" and self.reduction in ("sum", "none"):
            values = (
                values
                if weights is None
                else values * ops.where(real, ops.cast(weights, values.dtype), 0.0)
            )
            counts = ops.maximum(ops.sum(ops.cast(real, values.dtype), -1), 1)
            values, real, weights = ops.sum(values, -1) / counts, ops.any(real, -1), None
        fault = _fault(reading, "AutoCrossentropy")
        if sample_weight is not None and weighted_by_class():
            fault = faults.either(fault, self._misweighted(tuple(y_true.shape), reading))
        return Terms(values, real, weights, fault)

    def _misweighted(self, shape: tuple[Any, ...], reading: LabeledLogits) -> Tensor:
        """Keras's own `class_weight` takes any last axis of the labels for a one-hot row."""
        # Keras builds a model before it meets the `Guard` that may allow this.
        if self.class_weight is not None and not dry_runs.in_dry_run():
            faults.refuse(WEIGHED_TWICE, "class_weight")
        message = (
            "class_weight was passed to fit, which weighs each sample by the argmax of its labels. "
            f"That is wrong for {reading.task} labels of shape {shape}. Give the weights to the "
            "loss instead: AutoCrossentropy(class_weight=...)"
        )
        classes_last = self.reader.axis in (-1, len(shape) - 1)
        if len(shape) < 2 or shape[-1] == 1 or (reading.task == "categorical" and classes_last):
            return False
        if reading.task != "multilabel" or not classes_last:
            raise SafeLayersError(message, "class_weight")
        return faults.report(
            ops.any(ops.sum(reading.targets, -1) > 1.5), lambda: message, code="class_weight"
        )

    def _values(self, reading: LabeledLogits) -> Tensor:
        task, logits, targets = reading.task, self.widened(reading.logits), reading.targets
        targets = targets if task == "sparse" else self.widened(targets)
        table = self._weight_table(2 if task == "binary" else logits.shape[-1], logits)
        smoothing, gamma = self.label_smoothing, self.focal_gamma
        maths: Any = focal if gamma else kernels
        settings = (smoothing, gamma) if gamma else (smoothing,)
        if task == "sparse":

            def sparse(logits: Tensor, ids: Tensor) -> Tensor:
                return maths.sparse(self.widened(logits), ids, *settings)

            undecided = reading.undecided
            values = undecided.rows(sparse, targets) if undecided else sparse(logits, targets)
            return values if table is None else values * ops.take(table, targets)
        if task == "categorical":
            mass = targets if table is None else targets * table
            return maths.categorical(logits, mass, *settings)
        yes, no = targets, 1 - targets
        if table is not None:
            yes = yes * (table[1] if task == "binary" else table)
            no = no * (table[0] if task == "binary" else table)
        values = kernels.binary(logits, yes, no, reading.scored, smoothing)
        if gamma:
            return values * focal.binary_focus(logits, targets, reading.scored, smoothing, gamma)
        return values

    def _weight_table(self, classes: int, like: Tensor) -> Tensor | None:
        weights = self.class_weight
        if weights is None:
            return None
        if isinstance(weights, dict):
            strays = [k for k in weights if not 0 <= k < classes and k != self.reader.ignore_class]
            if strays:
                raise SafeLayersError(
                    f"AutoCrossentropy got a class_weight for class {strays[0]}, but the classes "
                    f"run from 0 to {classes - 1}. Mend its keys.",
                    "class_weight",
                )
            weights = [weights.get(k, 1.0) for k in range(classes)]
        if len(weights) != classes:
            raise SafeLayersError(
                f"AutoCrossentropy got a class_weight of {len(weights)} weights, but there are "
                f"{classes} classes. Give one a class, or a dict.",
                "class_weight",
            )
        return ops.convert_to_tensor(np.array(weights), dtype=like.dtype)

    def get_config(self) -> dict[str, Any]:
        weights: Any = self.class_weight
        if isinstance(weights, dict):
            weights = {str(k): v for k, v in weights.items()}  # JSON has only strings as keys.
        return {
            **super().get_config(),
            **self.reader.config(),
            "class_weight": weights,
            "label_smoothing": self.label_smoothing,
            "focal_gamma": self.focal_gamma,
        }


def plain_terms(reading: LabeledLogits, owner: str) -> tuple[Tensor, Tensor]:
    """Return each position's crossentropy, with no smoothing, weight or focus, and the
    fault flag.
    """
    logits, targets = reading.logits, reading.targets
    if reading.has_classes:
        kernel = kernels.sparse if reading.task == "sparse" else kernels.categorical
        return kernel(logits, targets, 0.0), _fault(reading, owner)
    return kernels.binary(logits, targets, 1 - targets, reading.scored, 0.0), _fault(reading, owner)


def _fault(reading: LabeledLogits, owner: str) -> Tensor:
    if not reading.lost_logits:
        return reading.fault
    logits, targets, scored = reading.logits, reading.targets, reading.scored
    if reading.task == "sparse":
        logits, wanted = ops.take_along_axis(logits, targets[..., None], -1)[..., 0], scored
    else:
        wanted = targets > 0
    unwanted = ops.zeros((), "bool") if reading.has_classes else scored & (targets < 1)
    return faults.either(reading.fault, report_saturation(logits, wanted, unwanted, owner))


def _plain_weights(given: Any) -> dict[int, float] | list[float]:
    error = SafeLayersError(
        f"AutoCrossentropy got class_weight={given!r:.200}. Pass a list with a weight for each "
        "class, or a dict from class id to weight. Weights are finite and not negative.",
        "invalid_argument",
    )
    weights: dict[int, float] | list[float]
    try:
        if hasattr(given, "items"):
            weights = {int(k): float(v) for k, v in given.items()}
        else:
            weights = [float(v) for v in np.ravel(given)]
    except (TypeError, ValueError):
        raise error from None
    if not all(
        0 <= v < math.inf for v in (weights.values() if isinstance(weights, dict) else weights)
    ):
        raise error
    return weights
