"""Keras's colour layers inside a model, on images that are not in their `value_range`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from safelayers.frameworks import dtype_of, introspection, is_dense, keras, ops, wrap_method
from safelayers.guarding import dry_runs, faults
from safelayers.images import image_layers

# These add, subtract or fill in a part of the range. To the others, too wide a range is no harm.
_ABSOLUTE = {
    *("AugMix", "AutoContrast", "Equalization", "RandAugment", "RandomBrightness"),
    *("RandomInvert", "RandomPosterization", "Solarization"),
}
_ENOUGH_FRAMES = 4  # fewer may all be dark by chance


def layers_of(model: Any) -> list[Any]:
    """Those in an `Augment` are its affair."""
    stock = filter(introspection.is_built_in, introspection.user_layers(model))
    return [layer for layer in stock if image_layers.value_range_of(layer)]


def checked(model: Any, layers: list[Any]) -> contextlib.AbstractContextManager[None]:
    return wrap_method(layers, functools.partial(_check_range, model), "call")


def _shrinks(layer: Any) -> bool:
    if isinstance(layer, keras.layers.Rescaling):
        return isinstance(layer.scale, float) and layer.scale < 0.01
    return isinstance(layer, keras.layers.Normalization)


def _follows_shrinking(model: Any, layer: Any) -> bool:
    layers = introspection.user_layers(model)
    return any(map(_shrinks, layers[: list(map(id, layers)).index(id(layer))]))


def _check_range(
    model: Any, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    images = args[0] if args else None
    images = images.get("images") if isinstance(images, dict) else images
    if not is_dense(images) or kwargs.get("training") is False or dry_runs.in_dry_run():
        return call(*args, **kwargs)
    kind, name = type(layer).__name__, layer.name
    low, high = image_layers.value_range_of(layer)  # type: ignore[misc]
    values = ops.cast(ops.stop_gradient(images), "float32")
    least, most = ops.min(values, initial=high), ops.max(values, initial=low)
    margin = (high - low) / 4  # for the overshoot of bicubic resizing, or a little noise
    bad = (least < low - margin) | (most > high + margin)
    if high > 100 and "float" in dtype_of(images):
        dark = (least < -0.25) & (most < 16)
        if kind in _ABSOLUTE or getattr(layer, "brightness_factor", None):
            dark |= (most > 0) & (most <= 1.25)
        if not _follows_shrinking(model, layer):
            dark &= ops.greater_equal(ops.shape(values)[0], _ENOUGH_FRAMES)
        bad |= dark

    def describe(least: float, most: float) -> str:
        fitting = (0, 255) if most > 16 else (0, 1) if least >= 0 else (-1, 1)
        return (
            f"Layer '{name}' ({kind}) has value_range=({low:g}, {high:g}), but its images run from "
            f"{least:.3g} to {most:.3g}, so it would wipe them out. Give it their range, as in "
            f"{kind}(..., value_range={fitting}), or put it before the rescaling."
        )

    faults.report(bad, describe, lambda *ends: ends, least, most, assertion=False)
    return call(*args, **kwargs)
