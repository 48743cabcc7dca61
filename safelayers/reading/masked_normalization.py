"""This module computes Keras's normalisations over the steps, with the padding left out of their
statistics.
"""

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, Tensor, introspection, keras, ops, to_float
from safelayers.reading import sequences

_RMS = getattr(keras.layers, "RMSNormalization", ())  # tf_keras has no such layer.
NORMALISERS = keras.layers.GroupNormalization, keras.layers.LayerNormalization, _RMS


def axes_of(layer: KerasLayer, rank: int) -> list[int]:
    axes = layer.axis if isinstance(layer.axis, list | tuple) else [layer.axis]
    return sorted(axis % rank for axis in axes)


def normalises_steps(layer: KerasLayer, outputs: list[Tensor]) -> bool:
    """Tell whether a layer takes statistics over the steps, though it hands a mask on."""
    if not isinstance(layer, NORMALISERS) or not outputs or len(outputs[0].shape) < 3:
        return False
    grouped = isinstance(layer, keras.layers.GroupNormalization)
    return grouped or 1 in axes_of(layer, len(outputs[0].shape))


def normalise(layer: KerasLayer, x: Tensor, mask: Tensor) -> Tensor:
    """Return what `layer` gives each sample alone. `x` holds zeros in its padding."""
    rank = len(x.shape)
    axes, grouped = axes_of(layer, rank), isinstance(layer, keras.layers.GroupNormalization)
    if not normalises_steps(layer, [x]):
        return layer(x)
    if not introspection.is_built_in_code(type(layer).call) or (grouped and axes != [rank - 1]):
        raise SafeLayersError(
            f"KeepMask got {layer.name!r}, which normalises over the steps, and cannot keep the "
            "padding out of that. Use Keras's own layer, with the channels on the last axis.",
            "invalid_argument",
        )
    x = to_float(x)
    if grouped:
        groups = ops.reshape(x, (*ops.shape(x)[:-1], layer.groups, x.shape[-1] // layer.groups))
        y = _standardise(layer, groups, mask, [*range(1, rank - 1), rank])
        y = ops.reshape(y, ops.shape(x))
    else:
        y = _standardise(layer, x, mask, axes)
    shape = [x.shape[axis] if axis in axes else 1 for axis in range(rank)]
    scale = layer.scale if isinstance(layer, _RMS) else layer.gamma
    if scale is not None:
        y = y * ops.reshape(ops.cast(scale, y.dtype), shape)
    if getattr(layer, "beta", None) is not None:
        y = y + ops.reshape(ops.cast(layer.beta, y.dtype), shape)
    return sequences.fill(ops.cast(y, layer.compute_dtype), mask)


def _standardise(layer: KerasLayer, x: Tensor, mask: Tensor, axes: list[int]) -> Tensor:
    count = ops.maximum(ops.sum(sequences.fill(ops.ones_like(x), mask), axes, keepdims=True), 1)

    def mean(values: Tensor) -> Tensor:
        return ops.sum(sequences.fill(values, mask), axes, keepdims=True) / count

    centred = x if isinstance(layer, _RMS) else x - mean(x)
    kept = x if getattr(layer, "rms_scaling", False) else centred
    return kept * ops.rsqrt(mean(centred**2) + layer.epsilon)
