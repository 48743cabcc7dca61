"""This rule finds layers with no activation between them, on data that needs one."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import nonlinearity_test, pass_comparison, row_hashes, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import ForwardPass
from safelayers.checks.layer_kinds import activation_of, has_kernel, is_relu
from safelayers.checks.report import Finding, NotRun, warning
from safelayers.checks.rules.output_activation import HEAD_CODES, LABEL_CODES
from safelayers.checks.scored_output import CROSSENTROPIES, ScoredOutput
from safelayers.checks.user_code import UserCodeError
from safelayers.frameworks import introspection, keras, tree
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Kind

_ROWS_TO_FIT = 600
_HEADS = keras.layers.Dense, keras.layers.Activation, keras.layers.ReLU


def linear_model(context: CheckContext) -> Iterator[Finding]:
    scored_outputs, result = context.scored_outputs, context.inference_pass
    stack = [c for c in result.calls if has_kernel(c.layer) and c.layer.trainable_weights]
    hidden = [call.layer for call in result.calls if not _is_an_output(call.y, result)]
    if len(stack) <= len(scored_outputs) or any(
        is_relu(x) or activation_of(x) != "linear" for x in hidden
    ):
        return
    widths = [stack[0].x.shape[-1], *(call.y.shape[-1] for call in stack)]
    if len(stack) == 2 and widths[1] < min(widths[0], widths[2]):
        return  # Two such layers are a matrix of low rank, which is meant.
    context.skip_if_found(*HEAD_CODES, *LABEL_CODES)
    if not _is_affine(context):
        return
    rows = slicing.joined(context.data.some_rows(_ROWS_TO_FIT))
    x = slicing.as_table(slicing.leaves(rows.x), "float64")
    for scored in context.scored_outputs_with([rows]):
        if (columns := _as_columns(scored, scored.label_pool[0][0])) is None:
            continue
        y, classes = columns
        known = np.isfinite(x).all(axis=1) & np.isfinite(y).all(axis=1)
        errors = nonlinearity_test.fit_errors(
            x[known], y[known], classes, monotonic_head=scored.head.kind is not Kind.LOGITS
        )
        if errors is None:
            continue
        measure = "gets {:.0%} of the classes wrong" if classes else "leaves {:.0%} of the variance"
        yield warning(
            f"The model is linear: with no activation between them, its {len(stack)} layers from "
            f"{describe(stack[0].layer)} on do no more than one. The data is not: the best linear "
            f"fit {measure.format(errors[0])}, and a curved one {errors[1]:.0%}.",
            'Give each hidden layer activation="relu".',
        )
        return


def _is_an_output(x: np.ndarray, result: ForwardPass) -> bool:
    return any(x.size == y.size and np.array_equal(x.ravel(), y.ravel()) for y in result.outputs)


def _as_columns(scored: ScoredOutput, labels: np.ndarray) -> tuple[np.ndarray, bool] | None:
    """Return the labels with a column for each class or target, and whether they are classes."""
    may_be_classes = scored.family in CROSSENTROPIES or scored.head.kind in SOFTMAX_OR_SIGMOID
    if may_be_classes and (ids := row_hashes.classes_of(labels)) is not None:
        return 1.0 * (ids[:, None] == np.unique(ids)), True
    if scored.family == "regression" and labels.ndim <= 2:
        return labels.reshape(len(labels), -1).astype("float64"), False
    return None


def _is_affine(context: CheckContext) -> bool:
    """Tell whether a mix of two inputs gives that mix everywhere, up to the head.

    The two are far from the data, on all of which a ReLU may be linear.
    """
    size, generator = context.batch.size, np.random.default_rng(0)
    if size < 3 or not slicing.Batch(context.batch.x).is_aligned:
        raise NotRun("the batch has no rows to vary")
    if any(getattr(x.dtype, "kind", "O") not in "biuf" for x in slicing.leaves(context.batch.x)):
        return False
    count = size // 3

    def mix(x: np.ndarray) -> np.ndarray:
        return 0.3 * x[:count] + 0.7 * x[count : 2 * count]

    def probe(x: np.ndarray) -> np.ndarray:
        scale = 3 * (1 + float(np.abs(np.nan_to_num(x.astype("float64"))).max()))
        x = generator.normal(0, scale, x.shape).astype(
            x.dtype if x.dtype.kind == "f" else "float32"
        )
        x[-count:] = mix(x)
        return x

    try:
        result = context.forward(tree.map_structure(probe, context.batch.x))
    except UserCodeError as stopped:  # An input may hold lengths, for example.
        raise NotRun("the model does not take arbitrary numbers as inputs") from stopped.failure
    tried = [x for call in result.calls for x in (call.x, call.y) if not _is_an_output(x, result)]
    for output, head in zip(result.outputs, context.heads, strict=False):
        # An activation that ends the model is its head. Anything else must be affine too.
        made = (
            c for c in result.calls if c.y.shape == output.shape and np.array_equal(c.y, output)
        )
        is_head = any(
            introspection.is_built_in(c.layer) and isinstance(c.layer, _HEADS) for c in made
        )
        if not is_head and not (head.kind in SOFTMAX_OR_SIGMOID and head.source() is Kind.LOGITS):
            tried.append(output)
    # A GPU's products round to 1e-3 (TF32). On such large numbers any activation bends far more.
    tolerance = max(pass_comparison.tolerance(context), 1e-2)
    return all(
        x.dtype.kind == "f"
        and x.shape[:1] == (size,)
        and not pass_comparison.max_difference(x[-count:], mix(x), tolerance)
        for x in tried
    )
