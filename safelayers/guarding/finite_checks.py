"""Faults of any step: an empty batch, or a loss, gradient or update that is not finite."""

import math
from collections.abc import Sequence
from typing import Any

from safelayers.frameworks import (
    Tensor,
    Tensors,
    internals,
    introspection,
    is_dense,
    native,
    ops,
    to_float,
    tree,
)
from safelayers.guarding import faults, replicas
from safelayers.guarding.all_finite import screen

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


def _row_sums(data: Any) -> list[Tensor]:
    """Each is finite just when its row is, for one pass and no second tensor."""
    leaves = (ops.convert_to_tensor(x) for x in tree.flatten(data) if _is_dense_float(x))
    floats = (ops.stop_gradient(to_float(x)) for x in leaves)
    return [
        ops.sum(x, tuple(range(1, len(x.shape)))) if len(x.shape) > 1 else x + 0 for x in floats
    ]


def _first_bad_row(row_sums: Tensors) -> list[Tensor]:
    """The first row that is not finite, and its sum; or -1 and 0."""
    row, value = ops.convert_to_tensor(-1.0, "float32"), ops.zeros((), "float32")
    for sums in reversed(row_sums):
        bad = ~ops.isfinite(sums)
        first = faults.first(bad, sums)
        row = ops.where(ops.isfinite(first), row, ops.cast(faults.first_index(bad), "float32"))
        value = ops.where(ops.isfinite(first), value, ops.cast(first, "float32"))
    return [row, value]


def _first_not_finite(values: Tensor) -> Tensor:
    return faults.first_index(~ops.isfinite(values))


def _any_not_finite(values: Tensor) -> Tensor:
    return ~ops.all(ops.isfinite(values))


class Checks:
    """Those of one batch. Whatever fails, data that is not finite is named as the cause."""

    def __init__(self, x: Any, rest: Any) -> None:
        self._sums = _row_sums(x), _row_sums(rest)
        self._rows: tuple[Any, list[Tensor]] | None = None

    def _bad_rows(self) -> list[Tensor]:
        # Once for each trace: a tensor made inside a branch cannot be used outside it.
        trace = native.current_trace()
        if self._rows is None or self._rows[0] is not trace:
            self._rows = trace, [x for sums in self._sums for x in _first_bad_row(sums)]
        return self._rows[1]

    def _report(
        self, stage: str, values: Tensor, symptom: Any, detail: Any, unless: Tensor = None
    ) -> Tensor:
        """Report `values` that are not finite, as `symptom(detail(values))`, and give that flag."""

        def describe(row: float, value: float, other: float, other_value: float, at: float) -> str:
            if row < 0 and other < 0:
                return faults.Unexplained(symptom(at))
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

        bad = _any_not_finite(values)
        found = bad if unless is None else bad & ~unless
        faults.report(
            found, describe, lambda x: [*self._bad_rows(), detail(x)], values, stage=stage
        )
        return bad

    def inputs(self) -> None:
        if sums := self._sums[0]:
            self._report("loss", screen(sums), str, _first_not_finite)

    def loss(self, loss: Tensor, name: str = "The loss") -> None:
        def symptom(value: float) -> str:
            return f"{name} is not finite: it is {value}, though the data is finite."

        total = ops.stop_gradient(to_float(ops.convert_to_tensor(loss)))
        self._report("loss", ops.sum(total) if len(total.shape) else total, symptom, lambda x: x)

    def gradients(self, screened: Tensor, variables: Sequence[Any], scale: Tensor | None) -> Tensor:
        """Gives whether any is not finite, as may be routine under a loss scale."""
        scaling = " The loss scale has fallen to 1, so scaling cannot help." * (scale is not None)

        def symptom(index: float) -> str:
            name = internals.variable_name(variables[int(index)])
            return f"The gradient of {name} is not finite, though the loss is.{scaling}"

        routine = None if scale is None else scale > 1
        return self._report(
            "gradient",
            ops.where(ops.isnan(screened), screened, 0.0),
            symptom,
            _first_not_finite,
            routine,
        )

    def statistics(self, before: Tensors, after: Tensors) -> None:
        message = "A layer's statistics are not finite."
        if changed := _changed(before, after):
            self._report(
                "loss",
                _screen_changes(before, after, changed),
                lambda _: message,
                _first_not_finite,
            )


def check_update(variables: Sequence[Any], before: Tensors, after: Tensors, rate: Tensor) -> None:
    """Check what an optimizer has made of the weights and of its own slots."""
    if changed := _changed(before, after):
        report_update(
            _screen_changes(before, after, changed), [variables[i] for i in changed], rate
        )


def report_update(terms: Tensor, variables: Sequence[Any], rate: Tensor | None) -> None:
    """`terms` has a number for each variable, which is finite if its update is."""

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
            f"The optimizer's update of {internals.variable_name(variables[int(index)])} is not "
            f"finite, though the loss and the gradients are. {told}{fix}"
        )

    def evidence(terms: Tensor, *rates: Tensor) -> list[Tensor]:
        return [_first_not_finite(terms), *rates]

    faults.report(
        _any_not_finite(terms),
        describe,
        evidence,
        terms,
        *([] if rate is None else [rate]),
        stage="update",
    )


def _changed(before: Tensors, after: Tensors) -> list[int]:
    pairs = enumerate(zip(before, after, strict=True))
    return [i for i, (old, new) in pairs if new is not old and _is_dense_float(new)]


def _screen_changes(before: Tensors, after: Tensors, changed: list[int]) -> Tensor:
    """Not finite where a tensor has come to hold NaN or inf. A mask's -inf was there before."""
    old, new = ([values[i] for i in changed] for values in (before, after))
    if native.current_trace() is None:  # with nothing to fuse it, a choice takes long
        return ops.where(ops.isfinite(screen(old)), screen(new), 0.0)
    pairs = zip(old, new, strict=True)
    return screen([ops.where(ops.equal(a, b), 0.0, b) for a, b in pairs])


def may_mend_inputs(layer: Any) -> bool:
    """Whether a model could make NaN in its inputs harmless. Keras's own layers never do."""
    operations = internals.graph_operations(layer)
    if operations is not None:
        return any(map(may_mend_inputs, operations))
    if not hasattr(layer, "trainable") or "Lambda" in type(layer).__name__:
        return True
    if not introspection.is_built_in(layer):
        return type(layer).__name__ not in ("SafeReshape", "ImageTap")
    return any(map(may_mend_inputs, introspection.sublayers(layer, recursive=False)))
