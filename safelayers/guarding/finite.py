"""Faults of any step: an empty batch, or a loss, gradient or update that is not finite."""

import math
from collections.abc import Sequence
from typing import Any

from safelayers.frameworks import (
    Tensor,
    calls,
    models,
    ops,
    optimizers,
    replicas,
    screening,
    traces,
    tree,
)
from safelayers.frameworks.tensors import is_dense, to_float
from safelayers.guarding import faults

EMPTY = (
    "The batch is empty, so it has no loss. Look for a filter, a slice or a split that leaves "
    "no rows, or leave such batches out."
)


def batch_size(x: Any) -> Tensor:
    """The number of rows, as a Python integer where that is known."""
    for leaf in tree.flatten(x):
        if len(getattr(leaf, "shape", ())):
            if leaf.shape[0] is not None:
                return leaf.shape[0]
            return leaf.nrows() if hasattr(leaf, "nrows") else ops.shape(leaf)[0]
    return 1


def report_empty(size: Tensor) -> None:
    faults.report(ops.equal(replicas.total(ops.cast(size, "float32")), 0), lambda: EMPTY)


def _is_dense_float(x: Any) -> bool:
    return is_dense(x) and "float" in str(x.dtype)


def _first_bad_row(data: Any) -> list[Tensor]:
    """The first row that is not finite, and its sum; or -1 and 0."""
    row, value = ops.convert_to_tensor(-1.0, "float32"), ops.zeros((), "float32")
    for leaf in filter(_is_dense_float, reversed(tree.flatten(data))):
        rank = len(leaf.shape)
        sums = screening.total(leaf, tuple(range(1, rank))) if rank > 1 else to_float(leaf)
        bad = ~ops.isfinite(sums)
        row = ops.where(ops.any(bad), ops.cast(faults.first_index(bad), "float32"), row)
        value = ops.where(ops.any(bad), ops.cast(faults.first(bad, sums), "float32"), value)
    return [row, value]


class Finiteness:
    """The checks of one batch. Whatever fails, data that is not finite is named as the cause."""

    def __init__(self, x: Any, y: Any, sample_weight: Any) -> None:
        self.x, self.rest = x, (y, sample_weight)
        self._rows: tuple[Any, list[Tensor]] | None = None

    def _bad_rows(self) -> list[Tensor]:
        # Once for each trace: a tensor made inside a branch cannot be used outside it.
        trace = traces.current_trace()
        if self._rows is None or self._rows[0] is not trace:
            self._rows = trace, [*_first_bad_row(self.x), *_first_bad_row(self.rest)]
        return self._rows[1]

    def _report(self, found: Tensor, symptom: faults.Describe, detail: Any) -> None:
        def describe(row: float, value: float, other: float, other_value: float, at: float) -> str:
            if row < 0 and other < 0:
                return symptom(at)
            what, row, value = (
                ("inputs", row, value)
                if row >= 0
                else ("labels or sample weights", other, other_value)
            )
            return (
                f"The {what} hold {value} in row {int(row)} of the batch, so the loss or its "
                "gradient is not finite. Fill in or drop such values before training, as with "
                "np.nan_to_num, and pad with 0."
            )

        faults.report(found, describe, lambda: [*self._bad_rows(), detail()])

    def check_inputs(self) -> None:
        leaves = list(filter(_is_dense_float, tree.flatten(self.x)))
        if leaves:
            message = "The inputs are too large to add up in float32. Scale them."
            self._report(ops.any(screening.not_finite(leaves)), lambda _: message, lambda: 0.0)

    def check_loss(self, loss: Tensor, name: str = "The loss") -> None:
        def symptom(value: float) -> str:
            return (
                f"{name} is not finite: it is {value}, though the data is finite. Lower the "
                "learning rate, scale the inputs, or look for a log, root or division that can "
                "meet 0."
            )

        total = screening.total(loss)
        self._report(~ops.isfinite(total), symptom, lambda: total)

    def check_gradients(self, gradients: Sequence[Any], variables: Any, scale: Any) -> Tensor:
        """Returns whether any is not finite, which under loss scaling may be routine."""
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        if not pairs:
            return ops.zeros((), "bool")
        owners = [variable for _, variable in pairs]
        advice = (
            "Look for a root, norm, log or division at 0, also in a branch that `where` drops."
            if scale is None
            else "The loss scale has fallen to 1, so scaling cannot help. Use mixed_bfloat16, "
            "scale the inputs, or look for a root, norm or log at 0."
        )

        def symptom(index: float) -> str:
            name = models.variable_name(owners[int(index)])
            return f"The gradient of {name} is not finite, though the loss is. {advice}"

        bad = screening.not_finite([gradient for gradient, _ in pairs])
        overflow = ops.any(bad)
        found = overflow if scale is None else overflow & (scale <= 1)
        self._report(found, symptom, lambda: faults.first_index(bad))
        return overflow

    def foresee_update(self, optimizer: Any, gradients: Any, variables: Any, rate: Tensor) -> bool:
        """Check an update by its gradients and its rate alone. False if that cannot be done."""
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        terms = (
            optimizers.largest_terms(optimizer, pairs, rate) if pairs and rate is not None else None
        )
        if terms is None:
            return False
        bad = ~(ops.isfinite(terms) & ops.isfinite(ops.square(rate)))
        _report_update(ops.any(bad), [v for _, v in pairs], lambda: faults.first_index(bad), rate)
        return True

    def check_update(self, variables: Any, before: Any, after: Any, rate: Tensor) -> None:
        """Check what an optimizer has made of the weights and of its own slots."""
        if changed := _changed(before, after):
            bad = screening.spoilt([before[i] for i in changed], [after[i] for i in changed])
            owners = [variables[i] for i in changed]
            _report_update(ops.any(bad), owners, lambda: faults.first_index(bad), rate)

    def check_statistics(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        if changed := _changed(before, after):
            message = (
                "A layer's statistics are not finite: the forward pass overflowed. Scale the "
                "inputs, or use mixed_bfloat16."
            )
            bad = screening.spoilt([before[i] for i in changed], [after[i] for i in changed])
            self._report(ops.any(bad), lambda _: message, lambda: 0.0)


def _report_update(found: Tensor, variables: list[Any], index: Any, rate: Tensor) -> None:
    def describe(index: float, *rates: float) -> str:
        fix = (
            "Gradients above 1e19 overflow when they are squared, as global_clipnorm and Adam "
            "do: scale the inputs and the targets. Else look for a huge learning rate, an epsilon "
            "of 0, or a constraint that divides by 0."
            if all(map(math.isfinite, rates))
            else "Mend its schedule, whose steps count from 0."
        )
        told = "".join(f"The learning rate is {rate:.3g}. " for rate in rates)
        return (
            f"The optimizer's update of {models.variable_name(variables[int(index)])} is not "
            f"finite, though the loss and the gradients are. {told}{fix}"
        )

    faults.report(found, describe, lambda: [index()] if rate is None else [index(), rate])


def _changed(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[int]:
    pairs = enumerate(zip(before, after, strict=True))
    return [i for i, (old, new) in pairs if new is not old and _is_dense_float(new)]


def may_mend_inputs(layer: Any) -> bool:
    """Whether a model could make NaN in its inputs harmless. Keras's own layers never do."""
    operations = models.graph_operations(layer)
    if operations is not None:
        return any(map(may_mend_inputs, operations))
    if not hasattr(layer, "trainable") or "Lambda" in type(layer).__name__:
        return True
    if not calls.is_built_in(layer):
        return type(layer).__name__ not in ("SafeReshape", "ImageTap")
    return any(map(may_mend_inputs, calls.sublayers(layer, recursive=False)))
