"""This module judges the metrics that are not ours by their running totals."""

import functools
import math
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasMetric,
    KerasModel,
    Metric,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
    to_numpy,
)
from safelayers.guarding import context, dry_runs, faults, finite_checks
from safelayers.reading.string_metrics import AccuracyOfRowsOrUnits

# These metrics of Keras's assume nothing, but divide by a spread or take a logarithm.
_MAY_BE_NAN = ("pearson", "concordance", "poisson")
_FLOAT32_ROUNDING = 2.0**-24
_R2_TOLERANCE = 1e-2


def may_turn_nan(metric: KerasMetric) -> bool:
    if isinstance(metric, Metric):  # Our metrics report their own faults.
        return False
    code = introspection.function_of(metric)
    name = getattr(code, "__name__", "").lower()
    return introspection.is_custom(code) or name.startswith(_MAY_BE_NAN)


def checked_for_nan(metric: KerasMetric, update: Any, *args: Any, **kwargs: Any) -> Any:
    """Update a metric, and report a fault if one of its totals has become NaN.

    The result is not checked, since it may be 0 / 0 for a while, whereas a total stays NaN.
    """
    if dry_runs.in_dry_run() or (step := context.current().step) is None:
        return update(*args, **kwargs)
    is_mean = type(metric) is keras.metrics.MeanMetricWrapper
    totals = [metric.total] if is_mean else [v for v in metric.variables if "float" in str(v.dtype)]
    before = [] if is_mean else [ops.isnan(native.read(v)) for v in totals]
    result = update(*args, **kwargs)
    after = [ops.isnan(native.read(v)) for v in totals]
    fresh = after if is_mean else [ops.any(a & ~b) for a, b in zip(after, before, strict=True)]
    if fresh and step.skips is not None:  # A skipped step is undone, and its NaN with it.
        skipped = faults.either(*(check.found for check in step.log.checks if check.stage))
        fresh = fresh if skipped is False else [found & ~skipped for found in fresh]
    if fresh:
        rows = finite_checks.batch_size(step.data)
        name, function = metric.name, introspection.name_of(metric).lower()
        faults.report(
            faults.either(*fresh),
            functools.partial(_describe_nan, name, function),
            lambda *sums: [ops.convert_to_tensor(rows), *map(ops.sum, sums[:4])],
            *step.row_sums[1],
            code="nonfinite_metric",
        )
    return result


def _describe_nan(name: str, function: str, rows: float, *label_sums: float) -> str:
    if not all(map(math.isfinite, label_sums)):
        advice = (
            "A label is NaN, and the metric does not get the weight of 0 that excuses it. Move the "
            "metric to weighted_metrics."
        )
    elif rows == 1:
        advice = (
            "The batch has a single row, which has no spread. Choose a batch size that leaves no "
            "last batch of one, or drop that batch."
        )
    elif function.startswith(("pearson", "concordance")):
        advice = (
            "It divides by the spread along its axis, and the labels or the predictions have none. "
            "For one value a row, pass axis=0, or write AutoR2() in its place."
        )
    elif function == "poisson":
        advice = 'It takes the logarithm of the output: give the last layer activation="softplus".'
    else:
        advice = (
            "Look for 0 / 0, as when a class is absent from a batch: use ops.divide_no_nan, or a "
            "metric that counts over all batches, such as AutoIoU() or AutoF1()."
        )
    return f"The metric {name!r} is NaN on this batch, and so for the rest of the epoch. {advice}"


def refuse_rounded_r2(metrics: list[KerasMetric], steps: int) -> None:
    """Raise if rounding has spoilt the result of Keras's R2Score, at the end of a pass.

    Only then is the spread of all the targets known. One batch of a series may have far less.
    """
    for metric in metrics:
        if isinstance(metric, keras.metrics.R2Score) and hasattr(metric, "squared_sum"):
            names = "count", "sum", "squared_sum", "total_mse"
            totals = np.stack([to_numpy(native.read(getattr(metric, name))) for name in names])
            if totals.dtype == "float32":
                refuse_r2_of(totals.astype("float64"), steps)


def refuse_r2_of(totals: np.ndarray, steps: int) -> None:
    """Raise if R2Score cannot work out a variance in float32.

    For each column, `totals` holds the weight and the sums of targets, squares and squared errors.
    """
    count, total, squares, errors = totals
    mean = total / np.maximum(count, 1e-30)
    spread = squares - total * mean
    rounding = _FLOAT32_ROUNDING * math.sqrt(steps) * squares
    # An error in the spread counts for less where the model's errors are small beside it. An R²
    # far below 0 needs only its size to be right. A spread of just 0 is that of exact constants.
    unexplained = errors / np.maximum(spread, rounding + 1e-30)
    tolerance = np.where(unexplained > 2, 0.25, _R2_TOLERANCE / np.maximum(unexplained, 1e-30))
    is_lost = (count > 1) & (spread != 0) & (rounding > tolerance * np.maximum(spread, 0))
    if is_lost.any():
        faults.refuse(
            f"R2Score sums the squares of the targets in float32. These lie near "
            f"{mean[is_lost][0]:.4g} with little spread, so rounding spoils its result. Write "
            "AutoR2() in its place.",
            "wrong_metric",
        )


class AccuracyDefinitions:
    """This gives `"accuracy"` on several yes-or-no units one definition for a whole `fit`.

    It is by unit if the first epoch has a row that is not one class, in training or in validation.
    Otherwise it is Keras's argmax.
    """

    def __init__(self) -> None:
        self._is_by_unit: dict[str, bool] = {}
        self._names: dict[int, str | None] = {}
        # For this epoch's passes, by the metric's name and the prefix in the logs.
        self._results: dict[tuple[str, str], list[float]] = {}
        self.has_validation = False

    def read(self, model: KerasModel, metrics: list[KerasMetric], prefix: str) -> None:
        """Read the totals at the end of a pass, whose logs have this prefix."""
        self.has_validation = bool(prefix)
        for metric in metrics:
            if isinstance(metric, AccuracyOfRowsOrUnits) and (name := self._name(model, metric)):
                self._results[name, prefix] = [float(to_numpy(x)) for x in metric.both_ways()]

    def write(self, logs: dict[str, Any]) -> None:
        """Put each result into an epoch's logs by the run's definition."""
        results, self._results, self.has_validation = self._results, {}, False
        for (name, prefix), (_, by_unit, by_argmax) in results.items():
            has_several = any(x[0] for (other, _), x in results.items() if other == name)
            if prefix + name in logs:
                is_by_unit = self._is_by_unit.setdefault(name, has_several)
                logs[prefix + name] = by_unit if is_by_unit else by_argmax

    def _name(self, model: KerasModel, metric: KerasMetric) -> str | None:
        """Find a metric's name in the logs, to which Keras may add the output's and a number."""
        if id(metric) not in self._names:
            with patch_attributes(metric, result=lambda: ops.convert_to_tensor(-math.inf)):
                logs = model.get_metrics_result().items()
            marked = (name for name, x in logs if np.array_equal(to_numpy(x), -math.inf))
            self._names[id(metric)] = next(marked, None)
        return self._names[id(metric)]
