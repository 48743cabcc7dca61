"""These checks find an empty batch, and a loss, gradient or update that is not finite."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    KerasVariable,
    Tensor,
    Tensors,
    get_mask,
    internals,
    introspection,
    is_dense,
    native,
    ops,
    to_float,
    to_tensor,
    tree,
)
from safelayers.guarding import faults, replicas
from safelayers.guarding.all_finite import SHRINK, FirstBad, first_bad, screen
from safelayers.guarding.bad_rows import NonFiniteData
from safelayers.guarding.fault_log import Fault, Stage, Unexplained
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.guarding.step import Step

_EMPTY = (
    "The batch is empty, so it has no loss. Look for a filter, a slice or a split that leaves "
    "no rows, or leave such batches out."
)


def batch_size(x: Any) -> Tensor:
    """Return the number of rows, as a Python integer where that is known."""
    for leaf in tree.flatten(x):
        if len(getattr(leaf, "shape", ())):
            if leaf.shape[0] is not None:
                return leaf.shape[0]
            return leaf.nrows() if hasattr(leaf, "nrows") else ops.shape(leaf)[0]
    return 1


def check_batch(step: Step) -> None:
    """Refuse an empty batch, and note which rows of the batch are not finite."""
    x, *rest = step.unpacked()
    size = batch_size(x)
    if not isinstance(size, int) or replicas.count() > 1:
        faults.report(
            ops.equal(replicas.total(ops.cast(size, "float32")), 0),
            lambda: _EMPTY,
            code="unreadable_data",
        )
    elif size == 0:  # Many layers would fail on it, so this fault cannot wait.
        step.log.raised = Fault(_EMPTY, "unreadable_data")
        raise SafeLayersError(_EMPTY, "unreadable_data")
    step.row_sums = _row_sums(x), _row_sums(rest)


def check_inputs(step: Step) -> contextlib.AbstractContextManager[None]:
    """Report NaN or inf from the inputs if it reaches a kernel, behind which a ReLU may hide it.

    In training the kernel's gradient shows the same, unless loss scaling takes it for an overflow.
    A value that is cropped, masked, unused or only added to scores is no fault.
    """
    input_sums = step.row_sums[0]
    is_needed = input_sums and (step.scales_loss or not step.training)
    if not is_needed or not _is_made_of_library_layers(step.model):
        return contextlib.nullcontext()
    calls: list[LayerCall] = []
    lone_input = step.unpacked()[0]

    def on_call(call: LayerCall) -> Any:
        x = next(filter(_is_dense_float, tree.flatten(call.args)), None)
        # A lone input meets the first kernel. One of several may join the network anywhere.
        if x is not None and (len(input_sums) > 1 or not calls) and faults.can_report(x):
            calls.append(call)
            if (mask := get_mask(x)) is not None and len(mask.shape) == len(x.shape) - 1:
                x = ops.where(ops.cast(mask, "bool")[..., None], x, ops.zeros_like(x))
            if x is lone_input:
                _report(step, "loss", _any_not_finite(input_sums[0]), str)
            else:  # An overflow inside the network is for the check of the loss to find.
                in_inputs = faults.either(*map(_any_not_finite, input_sums))
                _report(step, "loss", in_inputs & _any_not_finite(_row_sum(x)), str)
        return call.run()

    layers = filter(introspection.is_library_layer, introspection.user_layers(step.model))
    return record_calls([x for x in layers if any(len(w.shape) > 1 for w in x.weights)], on_call)


def check_loss(step: Step, loss: Tensor, name: str = "The loss") -> None:
    def symptom(value: float) -> str:
        return Unexplained(f"{name} is not finite: it is {value}, though the data is finite.")

    step.has_checked_loss = True
    total = ops.stop_gradient(to_float(to_tensor(loss)))
    total = ops.sum(total) if len(total.shape) else native.snapshot(total)
    _report(step, "loss", _any_not_finite(total), symptom, total)


def check_gradients(
    step: Step, gradients: FirstBad, weights: Sequence[KerasVariable], scale: Tensor | None
) -> Tensor:
    """Return whether any gradient is not finite. Under a loss scale above 1 that is no fault."""
    scaling = " The loss scale has fallen to 1, so scaling cannot help." * (scale is not None)

    def symptom(index: float) -> str:
        name = internals.variable_name(weights[int(index)])
        return Unexplained(f"The gradient of {name} is not finite, though the loss is.{scaling}")

    found = gradients.is_not_finite()
    is_fault = found if scale is None else found & ~(scale > 1)
    _report(step, "gradient", is_fault, symptom, gradients.code)
    return found


def check_statistics(step: Step, before: Tensors, after: Tensors) -> None:
    if changed := _changed(before, after):
        message = Unexplained("A layer's statistics are not finite.")
        _report(step, "loss", _first_bad_change(before, after, changed).is_bad(), lambda _: message)


def check_weights(
    step: Step, weights: Sequence[KerasVariable], before: Tensors, after: Tensors
) -> None:
    """Check weights that a hand-written step may have changed without one of Keras's optimizers."""
    changed = [i for i in _changed(before, after) if id(weights[i]) not in step.checked_weights]

    def symptom(index: float) -> str:
        name = internals.variable_name(weights[changed[int(index)]])
        return (
            f"The train_step has left the weight {name} not finite, though the data is finite. "
            "Look in its loss and its update for a log, root or division that can meet 0, and for "
            "a learning rate that is too high."
        )

    if changed:
        first = _first_bad_change(before, after, changed)
        _report(step, "update", first.is_bad(), symptom, first.code)


def check_update(
    variables: Sequence[KerasVariable], before: Tensors, after: Tensors, rate: Tensor | None
) -> None:
    """Check what an optimizer has made of the weights and of its own slots."""
    if changed := _changed(before, after):
        first = _first_bad_change(before, after, changed)
        report_update(first.is_bad(), first.code, [variables[i] for i in changed], rate)


def report_update(
    found: Tensor, code: Tensor, variables: Sequence[KerasVariable], rate: Tensor | None
) -> None:
    """Report an update that is not finite. `code` is that of a `FirstBad` among the variables."""

    def describe(code: float, *rates: float) -> str:
        name = internals.variable_name(variables[int(code) % len(variables)])
        if not all(map(math.isfinite, rates)):
            fix = "Mend its schedule, whose steps count from 0."
        elif any(abs(rate) > 1e3 for rate in rates):
            fix = "Lower that rate."
        else:
            fix = (
                "Gradients above 1e19 overflow when they are squared, as global_clipnorm and Adam "
                "do: scale the inputs and the targets. Else look at the optimizer's settings for "
                "an epsilon of 0, a NaN or a beta that float32 rounds to 1, and at the weight's "
                "constraint for a division by 0."
            )
        told = "".join(f"The learning rate is {rate:.3g}. " for rate in rates)
        return (
            f"The optimizer's update of {name} is not finite, though the loss and the gradients "
            f"are. {told}{fix}"
        )

    rates = [] if rate is None else [rate]
    faults.report(found, describe, lambda: [code, *rates], stage="update", code="nonfinite_loss")


def _any_not_finite(values: Tensor) -> Tensor:
    finite = ops.isfinite(values)
    return ~(ops.all(finite) if len(values.shape) else finite)


def _report(
    step: Step, stage: Stage, found: Tensor, symptom: Callable[[float], str], *detail: Tensor
) -> None:
    """Report numbers that are not finite, if `found` is true.

    If the batch holds NaN or inf, the message names that. Else it is `symptom(detail)`.
    """

    def describe(row: float, value: float, other_row: float, other: float, at: float = 0) -> str:
        if row < 0 and other_row < 0:
            return symptom(at)
        if row >= 0:
            return NonFiniteData(True, value, int(row))
        return NonFiniteData(False, other, int(other_row))

    def code(row: float, _: float, other_row: float, *rest: float) -> str:
        return "nonfinite_loss" if row < 0 and other_row < 0 else "nonfinite_data"

    row_sums, bad_rows = step.row_sums, step.shared.setdefault("bad rows", {})

    def evidence() -> list[Tensor]:
        trace = native.current_trace()  # A tensor of one branch cannot be used outside it.
        if id(trace) not in bad_rows:
            bad_rows[id(trace)] = trace, [x for sums in row_sums for x in _first_bad_row(sums)]
        return [*bad_rows[id(trace)][1], *detail]

    faults.report(found, describe, evidence, stage=stage, code=code)


def _is_dense_float(x: object) -> bool:
    return is_dense(x) and "float" in str(getattr(x, "dtype", ""))


def _row_sums(data: Any) -> list[Tensor]:
    """Return sums that are finite just when their rows are. This takes one pass over the data."""
    return [_row_sum(ops.convert_to_tensor(x)) for x in tree.flatten(data) if _is_dense_float(x)]


def _row_sum(x: Tensor) -> Tensor:
    """Sum each row, shrunk so that a mask value such as -3.4e38 does not overflow."""
    x, shape = ops.stop_gradient(to_float(x)), tuple(x.shape)[1:]
    if not shape or not all(isinstance(size, int) and size for size in shape):
        return ops.sum(x * SHRINK, tuple(range(1, len(x.shape)))) if shape else x + 0
    size = math.prod(shape)  # A product shrinks and sums in one pass, with no second tensor.
    return ops.matmul(ops.reshape(x, (-1, size)), ops.ones((size,), x.dtype) * SHRINK)


def _first_bad_row(row_sums: Tensors) -> list[Tensor]:
    """Return the first row that is not finite and its sum, or -1 and 0 if there is none."""
    row, value = ops.convert_to_tensor(-1.0, "float32"), ops.zeros((), "float32")
    for sums in reversed(row_sums):
        bad = ~ops.isfinite(sums)
        first = faults.first(bad, sums)
        row = ops.where(ops.isfinite(first), row, ops.cast(faults.first_index(bad), "float32"))
        value = ops.where(ops.isfinite(first), value, ops.cast(first, "float32"))
    return [row, value]


def _changed(before: Tensors, after: Tensors) -> list[int]:
    pairs = enumerate(zip(before, after, strict=True))
    return [i for i, (old, new) in pairs if new is not old and _is_dense_float(new)]


def _first_bad_change(before: Tensors, after: Tensors, changed: list[int]) -> FirstBad:
    """Look for NaN or inf that is new. A bias may have held -inf on purpose all along."""
    old, new = ([values[i] for i in changed] for values in (before, after))
    if native.current_trace() is None:  # With no compiler to fuse it, a choice takes long.
        return FirstBad.among(ops.where(ops.isfinite(screen(old)), screen(new), 0.0))
    pairs = zip(old, new, strict=True)
    return first_bad([ops.where(ops.equal(a, b), 0.0, b) for a, b in pairs])


def _is_made_of_library_layers(layer: KerasLayer) -> bool:
    """Return whether no code of the user's runs in a model. Such code might fill in a NaN."""
    operations = internals.graph_operations(layer)
    if operations is not None:
        return all(map(_is_made_of_library_layers, operations))
    if not hasattr(layer, "trainable") or introspection.runs_user_code(layer):
        return False
    return all(map(_is_made_of_library_layers, introspection.sublayers(layer, recursive=False)))
