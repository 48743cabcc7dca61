"""This module checks that Keras's colour layers in a model get images in their `value_range`."""

import contextlib
import functools
from typing import Any

from safelayers.frameworks import KerasLayer, KerasModel, introspection, is_dense, keras, ops
from safelayers.guarding import dry_runs, faults
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.images import image_layers, pixel_range


def layers_of(model: KerasModel) -> list[KerasLayer]:
    """Return the model's colour layers, except those in an `Augment`, which checks its own."""
    stock = filter(introspection.is_built_in, introspection.user_layers(model))
    return [layer for layer in stock if image_layers.value_range_of(layer)]


def checked(model: KerasModel, layers: list[KerasLayer]) -> contextlib.AbstractContextManager[None]:
    """Check the images that these layers get in training, inside the block."""
    return record_calls(layers, functools.partial(_check_call, model), instance_calls=True)


def _scales_down(layer: KerasLayer) -> bool:
    if isinstance(layer, keras.layers.Rescaling):
        return isinstance(layer.scale, float) and layer.scale < 0.01
    return isinstance(layer, keras.layers.Normalization)


def _follows_scaling_down(model: KerasModel, layer: KerasLayer) -> bool:
    layers = introspection.user_layers(model)
    return any(map(_scales_down, layers[: list(map(id, layers)).index(id(layer))]))


def _check_call(model: KerasModel, call: LayerCall) -> Any:
    layer, images = call.layer, call.args[0] if call.args else None
    images = images.get("images") if isinstance(images, dict) else images
    if not is_dense(images) or call.kwargs.get("training") is False or dry_runs.in_dry_run():
        return call.run()
    kind, name = type(layer).__name__, layer.name
    low, high = image_layers.value_range_of(layer)  # type: ignore[misc]
    found = pixel_range.compare(ops, images, (low, high), pixel_range.needs_full_scale(layer))
    bad = found.outside
    if found.too_dark is not None:
        # Keras's layer has no state in which to count dark images, so one batch must decide.
        enough = ops.greater_equal(ops.shape(images)[0], pixel_range.MIN_DARK_IMAGES)
        bad |= found.too_dark if _follows_scaling_down(model, layer) else found.too_dark & enough

    def describe(least: float, most: float) -> str:
        fitting = (0, 255) if most > 16 else (0, 1) if least >= 0 else (-1, 1)
        return (
            f"Layer '{name}' ({kind}) has value_range=({low:g}, {high:g}), but its images run from "
            f"{least:.3g} to {most:.3g}, so it would wipe them out. Give it their range, as in "
            f"{kind}(..., value_range={fitting}), or put it before the rescaling."
        )

    faults.report(
        bad,
        describe,
        lambda *ends: ends,
        found.least,
        found.most,
        assertion=False,
        code="value_range",
    )
    return call.run()
