"""This module fuses an output layer and its crossentropy, and never holds all the logits.

The rows go through in chunks. A chunk's gradient, `softmax - target`, is multiplied out while its
logits are at hand, so no logit is stored or computed twice.
"""

import functools
import numbers
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    Tensors,
    dtype_of,
    get_mask,
    is_symbolic,
    native,
    ops,
    restore_weights_on_error,
    to_tensor,
)
from safelayers.guarding import context, faults, replicas
from safelayers.losses import kernels
from safelayers.models import mask_analysis
from safelayers.reading import broadcasting
from safelayers.reading import labels as label_checks

_OWNER = "linear_crossentropy"
_LEAST_ROWS = 128  # A chunk has at least so many rows, to keep the matmuls fast.
# It also has at least so many logits: on a CPU few enough for its cache, and on a GPU enough that
# each kernel takes much longer than its launch.
_LOGITS_ON_CPU, _LOGITS_ON_GPU = 2**17, 2**25


@native.uncompiled
@restore_weights_on_error()
def linear_crossentropy(
    labels: Any,
    hidden: Any,
    kernel: Any,
    bias: Any = None,
    ignore_class: int | None = None,
    label_smoothing: float = 0.0,
    sample_weight: Any = None,
) -> Tensor:
    """The mean sparse crossentropy of `hidden @ kernel + bias` over real positions.

    It equals `AutoCrossentropy` on those logits, and has its faults, but its scratch memory does
    not grow with the number of positions. The maths runs in float32, or in float64 if an input is.

    Args:
        labels: Class ids, `(...)` or `(..., 1)`.
        hidden: `(..., D)`. Positions that its mask leaves out are not counted.
        kernel: `(D, classes)`. For a tied embedding, `ops.transpose(embedding.embeddings)`.
        bias: `(classes,)`, or None.
        ignore_class: A label that marks positions to leave out of the sum and the count.
        label_smoothing: The part of each target that is spread evenly over all classes.
        sample_weight: A weight for each sample or position. What has a weight of 0 is padding, and
            is left out of the count too.

    Examples:
        >>> round(float(linear_crossentropy([0], [[1.0, 2.0]], [[0, -1, 0.5], [1, 0, 0]])), 3)
        0.241
    """
    _check_settings(ignore_class, label_smoothing)
    mask = get_mask(hidden)
    if (scored := context.current().scored_tensors) is not None:
        scored += mask_analysis.floats(hidden)  # A SafeModel must notice if this lost its mask.
    hidden, kernel, bias = _layer(hidden, kernel, bias)
    ids, weights, fault = _read_labels(
        labels, hidden, mask, sample_weight, kernel.shape[1], ignore_class
    )
    total = native.with_gradients(
        functools.partial(_summed, smoothing=float(label_smoothing)),
        [native.pad_for_reuse(ops.reshape(hidden, (-1, kernel.shape[0])), 0, 0), kernel, bias],
        native.pad_for_reuse(ops.reshape(ids, (-1,)), 0, -1),
        native.pad_for_reuse(ops.reshape(weights, (-1,)), 0, 0),
    )
    count = replicas.total(ops.sum(ops.cast(ids >= 0, total.dtype)))
    part = faults.poison(total / ops.maximum(count, 1), fault)
    return replicas.global_loss(part, None)


def _check_settings(ignore_class: Any, smoothing: Any) -> None:
    if ignore_class is not None and not isinstance(ignore_class, numbers.Integral):
        raise SafeLayersError(
            f"{_OWNER} got ignore_class={ignore_class!r}. Pass one integer.", "invalid_argument"
        )
    if not isinstance(smoothing, numbers.Real) or not 0 <= float(smoothing) <= 1:
        raise SafeLayersError(
            f"{_OWNER} got label_smoothing={smoothing!r}. Pass a number from 0 to 1, such as 0.1.",
            "invalid_argument",
        )


def _floats(x: Any, name: str) -> Tensor:
    if is_symbolic(x):
        raise SafeLayersError(
            f"{_OWNER} got a functional model's placeholder, but it needs values. Call it in "
            "compute_step, or inside a layer.",
            "invalid_argument",
        )
    if x is None or hasattr(x, "get_weights"):
        raise SafeLayersError(
            f"{_OWNER} got {x!r} as {name}, but it needs a tensor or a variable. Build the layer, "
            "and pass dense.kernel and dense.bias, or ops.transpose(embedding.embeddings).",
            "invalid_argument",
        )
    x = to_tensor(x)
    return x if "float" in dtype_of(x) else ops.cast(x, "float32")


def _layer(hidden: Any, kernel: Any, bias: Any) -> Tensors:
    hidden, kernel = _floats(hidden, "hidden"), _floats(kernel, "kernel")
    given, shape = broadcasting.known_shape(hidden), broadcasting.known_shape(kernel)
    if len(given) < 2 or len(shape) != 2 or None in shape or given[-1] not in (None, shape[0]):
        turned = len(given) > 1 and len(shape) == 2 and shape[1] == given[-1]
        raise SafeLayersError(
            f"{_OWNER} got hidden states of shape {given} and a kernel of shape {shape}, but it "
            "needs (batch, ..., D) and (D, classes). "
            + (
                "An embedding lies the other way round: pass ops.transpose(embedding.embeddings)."
                if turned
                else "Pass what would go into the last Dense, and that layer's kernel."
            ),
            "shape_mismatch",
        )
    if shape[1] in (0, 1):
        raise SafeLayersError(
            f"{_OWNER} got a kernel of shape {shape}, but it needs a column for each of two or "
            "more classes. For one unit, use AutoCrossentropy.",
            "shape_mismatch",
        )
    bias = ops.zeros(shape[1:], dtype_of(kernel)) if bias is None else _floats(bias, "bias")
    if tuple(bias.shape) != shape[1:]:
        raise SafeLayersError(
            f"{_OWNER} got a bias of shape {tuple(bias.shape)} for a kernel of shape {shape}. "
            f"Give one number a class, {shape[1:]}, or None.",
            "shape_mismatch",
        )
    return hidden, kernel, bias


def _read_labels(
    labels: Any,
    hidden: Tensor,
    mask: Tensor | None,
    sample_weight: Any,
    classes: int,
    ignore_class: int | None,
) -> Tensors:
    """Return class ids, with -1 where nothing is scored; their weights; and the fault flag."""
    if labels is None:
        raise SafeLayersError(
            f"{_OWNER} got no labels. Pass y, or batches of (x, y).", "unreadable_data"
        )
    y, rows = broadcasting.dense_labels(labels, hidden, _OWNER)
    given, positions = broadcasting.known_shape(y), broadcasting.known_shape(hidden)[:-1]
    if not broadcasting.fits(given, positions) and not broadcasting.fits(given, (*positions, 1)):
        raise SafeLayersError(
            f"{_OWNER} got labels of shape {given} for hidden states of shape "
            f"{tuple(hidden.shape)}. It takes one class id a position, shape {positions}. If the "
            "labels are one-hot, take their argmax; to predict the next token, shift the inputs.",
            "label_form",
        )
    real = ops.ones_like(ops.stop_gradient(hidden)[..., 0], dtype="bool")
    y, misfit = broadcasting.fit_labels(y, real, _OWNER)
    for known in mask, rows:
        if known is not None:
            real = real & broadcasting.spread(ops.cast(known, "bool"), real, "The mask of hidden")
    y = label_checks.widen_ids(y, classes, _OWNER)
    if ignore_class is not None:
        real = real & ops.not_equal(y, int(ignore_class))
    weights = broadcasting.sample_weights(sample_weight, real, _OWNER)
    if weights is not None:
        real = real & ops.not_equal(weights, 0)
    bad = real & label_checks.bad_ids(y, classes)
    fault = faults.either(misfit, label_checks.report_ids(bad, y, real, classes, _OWNER))
    scored = real & ~bad
    weights = ops.cast(scored, "float32") if weights is None else ops.where(scored, weights, 0.0)
    return ops.where(scored, ops.cast(y, "int32"), -1), ops.stop_gradient(weights), fault


@native.compiled
def _summed(
    hidden: Tensor,
    kernel: Tensor,
    bias: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    smoothing: float,
    wanted: Any,
) -> tuple[Tensor, Tensors]:
    """Return the sum of the rows' losses, and its `wanted` gradients."""
    on_cpu = functools.partial(_in_chunks, _LOGITS_ON_CPU, smoothing, wanted)
    on_gpu = functools.partial(_in_chunks, _LOGITS_ON_GPU, smoothing, wanted)
    return native.by_platform(on_cpu, on_gpu, hidden, kernel, bias, ids, weights)


def _in_chunks(
    least_logits: int,
    smoothing: float,
    wanted: Any,
    hidden: Tensor,
    kernel: Tensor,
    bias: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensors]:
    dtype = "float64" if "float64" in map(dtype_of, (hidden, kernel, bias)) else "float32"
    kernel, bias = ops.cast(kernel, dtype), ops.cast(bias, dtype)
    (depth, classes), rows = kernel.shape, ops.shape(ids)[0]
    chunks, size = _chunking(rows, depth, least_logits // classes)
    spare = chunks * size - rows
    hidden = ops.reshape(ops.pad(hidden, [(0, spare), (0, 0)]), (chunks, size, depth))
    ids = ops.reshape(ops.pad(ids, [(0, spare)], constant_values=-1), (chunks, size))
    weights = ops.reshape(ops.pad(ops.cast(weights, dtype), [(0, spare)]), (chunks, size))

    def step(sums: Tensors, chunk: Tensors) -> tuple[Tensors, Tensors]:
        scored, ids = chunk[1] >= 0, ops.maximum(chunk[1], 0)
        states = ops.where(scored[:, None], ops.cast(chunk[0], dtype), 0.0)  # Padding may hold NaN.
        losses, gradient = kernels.sparse_with_gradient(
            ops.matmul(states, kernel) + bias, ids, smoothing
        )
        outputs = [ops.sum(ops.where(scored, losses * chunk[2], 0.0))]
        if not any(wanted):
            return sums, outputs
        logit_gradients = gradient(chunk[2])
        if wanted[0]:
            # This is transposed, so that a CPU does not repack the whole kernel for each chunk.
            outputs.append(ops.matmul(kernel, ops.transpose(logit_gradients)))
        parts = [ops.matmul(ops.transpose(states), logit_gradients)] if wanted[1] else []
        parts += [ops.sum(logit_gradients, 0)] if wanted[2] else []
        return tuple(total + part for total, part in zip(sums, parts, strict=True)), outputs

    zeros = tuple(ops.zeros_like(x) for x, w in zip((kernel, bias), wanted[1:], strict=True) if w)
    sums, (losses, *of_hidden) = native.scan(step, zeros, (hidden, ids, weights))
    of_hidden = [ops.reshape(ops.swapaxes(x, 1, 2), (-1, depth))[:rows] for x in of_hidden]
    return ops.sum(losses), [*of_hidden, *sums]


def _chunking(rows: Any, depth: int, least_rows: int) -> tuple[Any, int]:
    """Return the number of chunks and their size.

    Each adds to the kernel's gradient, so few are better.
    """
    most = max(_LEAST_ROWS, depth // 2, least_rows)
    if not isinstance(rows, int):
        return ops.maximum(-(-rows // most), 1), most
    least = max(-(-rows // most), 1)
    # An even split needs no padded copy.
    chunks = next((n for n in range(least, 2 * least) if rows % n == 0), least)
    return chunks, max(-(-rows // chunks), 1)
