"""Samples beside their augmented versions, made without touching the state of training."""

import collections
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, KerasModel, introspection, keras, to_tensor
from safelayers.guarding import snapshots
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.images import pictures, randomness, samples
from safelayers.images.image_layers import AugmentBase, is_random_image_layer
from safelayers.inputs import structures
from safelayers.inputs.structures import Path

Arrays = dict[Path, np.ndarray]


class _StopForwardPass(BaseException):
    """Ends a forward pass after its last augmentation. Keras rewrites a plain Exception."""


class Preview:
    def __init__(
        self, data: Any, augment: Any, count: int, value_range: pictures.Range | None
    ) -> None:
        self._augment = list(augment) if isinstance(augment, list | tuple) else [augment]
        self._augment = [layer for layer in self._augment if layer is not None]
        if not all(map(callable, self._augment)):
            raise SafeLayersError(
                f"ImageSummary got augment={augment!r}. Pass a layer, a list of them or a "
                "function.",
                "invalid_argument",
            )
        self._display_ranges: dict[Any, pictures.DisplayRange] = collections.defaultdict(
            lambda: pictures.DisplayRange(value_range)
        )
        # Bad arguments should show now, not after an epoch.
        with snapshots.global_generators_kept():
            self._read = samples.reader(data, count)
        self.pictures(None, 0)

    def pictures(self, model: KerasModel, step: int) -> dict[str, np.ndarray]:
        """Return the pictures by tag. The draws are a function of `step`."""
        layers = self._augment or ([] if model is None else _augmentations(model))
        mask_keys = [
            key for layer in layers if isinstance(layer, AugmentBase) for key in layer.masks
        ]
        with snapshots.global_generators_kept():
            batch = self._read()
            images, masks = samples.find(batch, mask_keys)
            parts = dict(structures.leaves(batch))
            before = {path: parts[path].copy() for path in (*images, *masks)}
            seed = to_tensor(np.array([step % 10**9, 1], "int32"))
            after = None
            if self._augment:
                after = _run_layers(self._augment, batch, before, seed)
            elif layers:
                after = _run_model(model, layers, batch, before, seed)
        sides = [before] if after is None else [before, after]
        shown = {path: self._to_pictures(path, [side[path] for side in sides]) for path in images}
        for path, image in masks.items():
            shown[path] = [_with_mask(p, s[path]) for p, s in zip(shown[image], sides, strict=True)]
        return {
            "/".join(["samples", *map(str, path if len(shown) > 1 else ())]): (
                halves[0] if after is None else pictures.side_by_side(*halves)
            )
            for path, halves in shown.items()
        }

    def _to_pictures(self, path: Path, sides: list[np.ndarray]) -> list[np.ndarray]:
        """Convert both sides to pictures.

        Unless one is rescaled they share a range, so brightness shows.
        """
        sides = [pictures.channels_last(side) for side in sides]
        ranges = [self._display_ranges[path, i].usual_range(side) for i, side in enumerate(sides)]
        if ranges[0] is None and ranges[-1] != (0, 255):
            ranges = [pictures.extremes(*sides)] * len(sides)
        return [
            pictures.to_picture(side, known or pictures.extremes(side))
            for side, known in zip(sides, ranges, strict=True)
        ]


def _with_mask(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    labels = samples.class_ids(mask, images.shape[1:3])
    return images if labels is None else pictures.overlay(images, labels)


def _call_function(function: Callable[..., Any], batch: Any, seed: Any) -> Any:
    """Call a function as `Dataset.map` would, or on the inputs alone if it takes no targets."""
    given = structures.arguments(batch)
    options = (
        {"seed": np.array(samples.as_array(seed))} if structures.takes_seed(function, 1) else {}
    )
    try:
        inspect.signature(function).bind(*given, **options)
    except TypeError:
        return (function(given[0], **options), *given[1:])
    return function(*given, **options)


def _run_layers(layers: list[KerasLayer], batch: Any, before: Arrays, seed: Any) -> Arrays:
    """Return the images and masks after `layers`. A stock layer gets the first images alone."""
    first = next(iter(before))
    for index, layer in enumerate(layers):
        draw = randomness.fold(seed, index)
        with randomness.variables_kept(layer):
            if isinstance(layer, AugmentBase):
                batch = layer(batch, training=True, seed=draw, batched=True)
            elif isinstance(layer, keras.layers.Layer):
                with randomness.seeded(layer, draw):
                    images = dict(structures.leaves(batch))[first]
                    images = images[..., None] if len(images.shape) == 3 else images
                    images = layer(to_tensor(images), training=True)
                batch = structures.replaced(batch, {first: images})
            else:
                batch = _call_function(layer, batch, draw)
    after = dict(structures.leaves(batch))
    if lost := [path for path in before if path not in after]:
        raise SafeLayersError(
            f"ImageSummary's `augment` returned nothing for {structures.named('data', lost[0])}. "
            "It must return a batch of the structure that it was given.",
            "invalid_argument",
        )
    return {path: samples.as_array(after[path]) for path in before}


def _augmentations(model: KerasModel) -> list[KerasLayer]:
    """Return the model's outermost augmentation layers."""
    found = [
        layer
        for layer in introspection.sublayers(model)
        if isinstance(layer, AugmentBase) or is_random_image_layer(layer)
    ]
    inner = {id(part) for layer in found for part in introspection.sublayers(layer)}
    return [layer for layer in found if id(layer) not in inner]


def _model_inputs(model: KerasModel, batch: Any, images: np.ndarray) -> Any:
    wanted = len(getattr(model, "inputs", None) or ())
    if isinstance(batch, tuple) and len(list(structures.leaves(batch))) != wanted:
        batch = batch[0]
    if wanted == 1 and not isinstance(getattr(model, "input", None), dict):
        batch = images
    return structures.mapped(lambda _, x: x if x.dtype.kind in "OSU" else to_tensor(x), batch)


def _similarity(a: np.ndarray, b: np.ndarray) -> float:
    """Score two batches: highest if `b` is `a`, even rescaled, and next if their channels agree."""
    if a.size != b.size:
        return float(a.shape[3:] == b.shape[3:]) - 2
    a, b = (x.ravel() - x.mean(dtype="float64") for x in (a, b))
    return abs(a @ b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1)


def _run_model(
    model: KerasModel, layers: list[KerasLayer], batch: Any, before: Arrays, seed: Any
) -> Arrays:
    """Return the images and masks as they leave the model's last augmentation in training.

    Running the model itself gives each layer its own input, in the right order and scale.
    """
    after, waiting = dict(before), {id(layer) for layer in layers}

    def on_call(call: LayerCall) -> Any:
        inputs = call.args[0] if call.args else next(iter(call.kwargs.values()))
        given = {path: samples.as_array(x) for path, x in structures.leaves(inputs)}
        outputs = call.run()
        for path, output in structures.leaves(outputs):
            if path in given and len(output.shape) > 2:
                source = max(after, key=lambda key: _similarity(after[key], given[path]))
                after[source] = samples.as_array(output)
        waiting.discard(id(call.layer))
        if not waiting:
            raise _StopForwardPass
        return outputs

    with (
        randomness.variables_kept(model),  # This begins a dry run, so it must come first.
        randomness.seeded(model, randomness.fold(seed, 0)),
        record_calls(layers, on_call, instance_calls=True),
        contextlib.suppress(_StopForwardPass),
    ):
        model(_model_inputs(model, batch, next(iter(before.values()))), training=True)
    return after
