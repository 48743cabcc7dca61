"""This module computes the root mean squared error and R² of all real positions."""

from typing import Any, ClassVar

from safelayers.frameworks import Tensor, native, ops, register, restore_weights_on_error
from safelayers.frameworks.base_classes import (
    HigherIsBetter,
    LowerIsBetter,
    refuse_other_generation,
)
from safelayers.guarding import faults, replicas
from safelayers.metrics.ratio import accumulate
from safelayers.metrics.totals import LateTotals, share
from safelayers.reading.regression_reader import Targets, read_targets

# A variance below this part of the sum that it is taken from is rounding.
_ROUNDING = 2e-6


class _ByColumn(LateTotals):
    """The first two totals of each column are its weight, and its weighted squared errors."""

    choices: ClassVar[tuple[str, ...]]
    rows: ClassVar[int]  # Each column has so many totals.

    def __init__(self, multioutput: str, name: str) -> None:
        super().__init__(name)
        if multioutput not in self.choices:
            raise self.error(f"got multioutput={multioutput!r}. Choose one of {self.choices}.")
        self.multioutput, self.columns, self.has_steps = multioutput, 0, False

    def more_sums(self, targets: Targets) -> list[Tensor]:
        """Return what a batch adds to the further totals of each column."""
        return []

    def score(self, *totals: Tensor) -> Tensor:
        raise NotImplementedError

    def _make_totals(self, columns: int) -> None:
        self.total, self.rest = self.add_totals((self.rows, columns), "total", "rest")
        self.columns = columns

    @native.uncompiled
    @restore_weights_on_error()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        targets = read_targets(
            y_true, y_pred, sample_weight, self.owner, self.columns, self.has_steps
        )
        self.has_steps = targets.has_steps
        if not self.columns:
            self._make_totals(targets.labels.shape[-1])
        errors = ops.cast(ops.square(targets.labels - targets.output), "float32")
        sums = [ops.sum(x, 0) for x in (targets.weights, targets.weights * errors)]
        addend = ops.stack([*sums, *self.more_sums(targets)])
        accumulate(self.total, self.rest, faults.poison(addend, targets.fault))

    def result(self) -> Tensor:
        if not self.columns:
            return ops.zeros((), "float32")
        totals = ops.convert_to_tensor(self.total) + ops.convert_to_tensor(self.rest)
        return self.score(*ops.unstack(totals))

    def averaged(self, scores: Tensor, weight: Tensor) -> Tensor:
        """Return the mean of the columns that have had a real position, or each column's score."""
        if self.multioutput == "raw_values":
            return scores
        has_rows = ops.not_equal(weight, 0.0)
        return share(
            ops.sum(ops.where(has_rows, scores, 0.0)), ops.sum(ops.cast(has_rows, "float32"))
        )

    def save_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self.variables):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        if not len(store.keys()):
            return self.reset_state()
        if not self.columns:
            self._make_totals(store["0"].shape[-1])
        for index, variable in enumerate(self.variables):
            variable.assign(store[str(index)][:])

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "multioutput": self.multioutput}


@register
class AutoRMSE(LowerIsBetter, _ByColumn):
    """The root mean squared error of all real positions, however they are batched.

    The output's last axis holds the columns. Labels have the output's shape, but a last axis of
    size 1 may be missing. Masked positions, and those with a weight of 0, are left out.

    Args:
        multioutput: `"uniform_average"` is the mean of the columns' scores, as in scikit-learn.
            `"pooled"` is the root of the mean over all columns, as in Keras. `"raw_values"` gives
            a score for each column.

    Examples:
        >>> float(AutoRMSE()([1.0, 2.0], [[4.0], [5.0]]))
        3.0
    """

    choices = "uniform_average", "pooled", "raw_values"
    rows = 2

    def __init__(
        self, multioutput: str = "uniform_average", name: str = "rmse", dtype: Any = None
    ) -> None:
        super().__init__(multioutput, name)

    def score(self, *totals: Tensor) -> Tensor:
        weight, errors = totals
        if self.multioutput == "pooled":
            return ops.sqrt(share(ops.sum(errors), ops.sum(weight)))
        return self.averaged(ops.sqrt(share(errors, weight)), weight)


@register
class AutoR2(HigherIsBetter, _ByColumn):
    """R² of all real positions, however they are batched, and however far from 0 the targets lie.

    It reads labels and outputs as `AutoRMSE` does. As in scikit-learn, a constant column scores 1
    if it is predicted exactly, and else 0.

    Args:
        multioutput: `"uniform_average"`, `"variance_weighted"` or `"raw_values"`, as in
            scikit-learn.

    Examples:
        >>> float(AutoR2()([10_000.0, 10_002.0], [[10_000.5], [10_001.5]]))
        0.75
    """

    choices = "uniform_average", "variance_weighted", "raw_values"
    rows = 4

    def __init__(
        self, multioutput: str = "uniform_average", name: str = "r2", dtype: Any = None
    ) -> None:
        super().__init__(multioutput, name)

    def _make_totals(self, columns: int) -> None:
        super()._make_totals(columns)
        self.origin, self.has_origin = self.add_totals((columns,), "origin", "has_origin")

    def more_sums(self, targets: Targets) -> list[Tensor]:
        """Sum the labels and their squares about an origin, since large squares would cancel.

        A column's origin is the mean of its first real labels. All replicas get the same, so their
        totals can be added up.
        """
        labels, weights = targets.labels, targets.weights
        sums = ops.stack([ops.sum(x, 0) for x in (weights, weights * ops.cast(labels, "float32"))])
        weight, total = ops.unstack(replicas.total(sums))
        has_origin = ops.convert_to_tensor(self.has_origin) > 0
        origin = ops.where(has_origin, ops.convert_to_tensor(self.origin), share(total, weight))
        self.origin.assign(origin)
        self.has_origin.assign(ops.cast(has_origin | ops.not_equal(weight, 0.0), "float32"))
        centred = ops.cast(labels - ops.cast(origin, labels.dtype), "float32")
        return [ops.sum(weights * centred, 0), ops.sum(weights * centred * centred, 0)]

    def score(self, *totals: Tensor) -> Tensor:
        weight, errors, total, squares = totals
        spread = squares - total * share(total, weight)
        is_constant = spread <= _ROUNDING * squares
        of_constant = ops.where(errors > 0, 0.0, 1.0 - errors)  # An error of NaN stays NaN.
        scores = ops.where(
            is_constant, of_constant, 1 - errors / ops.where(is_constant, 1.0, spread)
        )
        mean = self.averaged(scores, weight)
        if self.multioutput != "variance_weighted":
            return mean
        spread = ops.where(is_constant, 0.0, spread)
        return ops.where(
            ops.all(is_constant), mean, share(ops.sum(scores * spread), ops.sum(spread))
        )
