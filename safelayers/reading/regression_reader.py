"""The regression metrics read targets against outputs through this module."""

from typing import Any, NamedTuple

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, ops, to_float, to_tensor
from safelayers.guarding import context, faults
from safelayers.reading import broadcasting, labels
from safelayers.reading.output_spec import Shape
from safelayers.reading.outputs import beside, output_mask


class Targets(NamedTuple):
    """All three tensors are `(positions, columns)`, and are 0 where nothing is scored."""

    labels: Tensor
    output: Tensor
    weights: Tensor
    fault: Tensor
    has_steps: bool  # The output is a matrix whose second axis holds steps, and not columns.


def read_targets(
    y_true: Any, y_pred: Any, sample_weight: Any, owner: str, columns: int, had_steps: bool
) -> Targets:
    """Line targets up with an output.

    `columns` is the width of earlier batches, or 0. `had_steps` is their `Targets.has_steps`.
    """
    if y_true is None:
        raise SafeLayersError(
            f"{owner} got no labels. Pass y, or batches of (x, y).", "unreadable_data"
        )
    mask, (_, step_weights) = output_mask(y_pred), beside(y_pred)
    output = to_float(ops.stop_gradient(to_tensor(y_pred)))
    y, rows = broadcasting.dense_labels(y_true, output, owner)
    weights = None if sample_weight is None else to_tensor(sample_weight)
    given, shape = broadcasting.known_shape(y), broadcasting.known_shape(output)
    _require_same_shape(given, shape, owner)
    flags = [x for x in (mask, rows, weights, step_weights) if x is not None]
    marks_steps = any(len(x.shape) > 1 and x.shape[1] != 1 for x in flags)
    has_steps = len(shape) == 2 and shape[1] != 1 and (had_steps or marks_steps)
    has_columns = len(shape) >= max(len(given), 2) and shape[-1] is not None and not has_steps
    output = output if has_columns else output[..., None]
    y, misfit = broadcasting.fit_labels(to_float(y), output, owner)
    width = output.shape[-1]
    if columns and has_columns and width != columns:
        raise SafeLayersError(
            f"{owner} got an output of {width} columns, after another of {columns}. Make a new "
            f"{owner}() for each output and each model. If that axis holds steps, give the output "
            "a last axis of size 1.",
            "shape_mismatch",
        )

    weights = broadcasting.sample_weights(weights, output, owner)
    scored = ops.ones_like(output, "bool") if weights is None else ops.not_equal(weights, 0)
    for known in mask, rows:
        if known is not None:
            scored &= broadcasting.spread(ops.cast(known, "bool"), output, "The output's mask")
    missing = ~ops.isfinite(y)
    if len(shape) < 3 and not has_steps and step_weights is not None:
        # For such an output, a column of weights has one for each sample, as a vector has.
        step_weights = ops.reshape(step_weights, (-1,))
    if (padding := broadcasting.padding_by_weights(step_weights, output, missing)) is not None:
        scored &= ~padding

    def describe(label: float) -> str:
        return f"{owner} got the label {label}. Drop such rows, or give them a weight of 0."

    fault = faults.report_first(scored & missing, describe, y, code="nonfinite_data")
    if context.current().has_padded_labels and len(y.shape) > 2 and not marks_steps:
        fault = fault | labels.report_padding(owner, y)
    dtype = "float64" if "float64" in (dtype_of(y), dtype_of(output)) else "float32"
    weights = ops.ones_like(output, "float32") if weights is None else ops.cast(weights, "float32")

    def table(x: Tensor) -> Tensor:
        x = ops.reshape(ops.where(scored, x, ops.zeros_like(x)), (-1, width))
        # Steps that only a mask or weights show to be steps go into the first column.
        return ops.pad(x, [[0, 0], [0, columns - width]]) if columns > width else x

    y, output = (table(ops.cast(x, dtype)) for x in (y, output))
    return Targets(y, output, table(weights), faults.either(misfit, fault), has_steps)


def _require_same_shape(given: Shape, shape: Shape, owner: str) -> None:
    forms = (given, shape), ((*given, 1), shape), (given, (*shape, 1))
    if not any(broadcasting.fits(*form) for form in forms):
        raise SafeLayersError(
            f"{owner} got labels of shape {given} for an output of shape {shape}. As for align, "
            "they must be equal but for a last axis of size 1. Give the last layer one unit for "
            "each target.",
            "broadcast",
        )
