"""Bounding boxes through Keras's image layers, on the draw that moved the images."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras as keras3

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, Tensor
from safelayers.images import image_layers, randomness
from safelayers.images.image_layers import is_a

_SHIFTING = "Cropping2D ZeroPadding2D"


def check_layer(layer: KerasLayer) -> None:
    """Raise for a layer that moves pixels, and cannot say where a box goes."""
    name = type(layer).__name__
    if is_a(layer, "RandomElasticTransform"):
        raise SafeLayersError(
            f"Augment cannot move boxes with {name}, which bends them. Leave it out.",
            "unsafe_augmentation",
        )
    ours = is_a(layer, f"CenterCrop RandomCrop RandomFlip {_SHIFTING}")
    if not ours and not hasattr(layer, "transform_bounding_boxes"):
        raise SafeLayersError(
            f"Augment cannot move boxes with tf_keras's {name}, which knows nothing of them. Use "
            "Keras 3, or only flips, crops and padding.",
            "unsafe_augmentation",
        )


def converted(boxes: Tensor, source: str, target: str, size: Sequence[Any]) -> Tensor:
    """Convert boxes between formats.

    Relative ones are scaled here, as Keras 3.12 swaps the sides of one.
    """
    xp = image_layers.Operations(boxes)

    def unit(name: str) -> Any:
        sides = size if name == "rel_yxyx" else size[::-1]
        return (
            xp.stack([xp.cast(n, "float32") for n in sides] * 2) if name.startswith("rel_") else 1.0
        )

    boxes, names = boxes * unit(source), [name.removeprefix("rel_") for name in (source, target)]
    if names[0] != names[1]:
        boxes = keras3.utils.bounding_boxes.convert_format(boxes, *names)
    return boxes / unit(target)


def moved(layer: KerasLayer, seed: Tensor, images: Tensor, corners: Tensor) -> Tensor:
    """Return the pixel `corners`, `(B, N, 4)`, after `layer` has run with this seed."""
    xp = image_layers.Operations(images)
    if is_a(layer, _SHIFTING):
        sign, sides = (-1, layer.cropping) if is_a(layer, "Cropping2D") else (1, layer.padding)
        shift = [float(sign * sides[axis][0]) for axis in (1, 0, 1, 0)]
        return xp.stack([corners[..., i] + shift[i] for i in range(4)], axis=2)
    with randomness.seeded(layer, seed), image_layers.in_float32(layer):
        if is_a(layer, "RandomFlip"):
            return _flipped(xp, layer, images, corners)
        with image_layers.on_backend_of(layer, images):
            draw = layer.get_random_transformation(images, training=True)
        return _by_draw(xp, layer, draw, corners)


def _by_draw(xp: image_layers.Operations, layer: KerasLayer, draw: Any, corners: Tensor) -> Tensor:
    """Move boxes with Keras's code, except for two layers whose boxes would miss their images."""
    if is_a(layer, "RandomShear"):
        return _sheared(xp, draw["shear_factor"], corners)
    if is_a(layer, "RandAugment"):
        for name, inner, chosen in _operations(draw):
            if image_layers.moves_pixels(part := getattr(layer, name)):
                after = _by_draw(xp, part, inner, corners)
                corners = after if chosen is True else xp.where(chosen, after, corners)
        return corners
    if is_a(layer, "RandomZoom"):  # Keras's code treats sizes that vary as floats.
        draw = {**draw, "input_shape": [xp.cast(n, "float32") for n in draw["input_shape"]]}
    boxes = {"boxes": corners, "labels": xp.zeros_like(corners[..., 0])}
    with (
        image_layers.on_backend_of(layer, corners),
        randomness.overridden(layer, bounding_box_format="xyxy"),
    ):
        return xp.cast(
            layer.transform_bounding_boxes(boxes, draw, training=True)["boxes"], "float32"
        )


def _operations(draw: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each operation of a RandAugment: a layer's name, its draw, and whether it applies."""
    if "transforms" not in draw:  # Keras 3.10 has chosen them in Python
        yield from ((name, inner, True) for name, inner in draw.items())
        return
    for turn in range(draw["layer_idxes"].shape[0]):
        for index, (name, inner) in enumerate(draw["transforms"].items()):
            yield name, inner, draw["layer_idxes"][turn] == index


def _sheared(xp: image_layers.Operations, factors: Tensor, corners: Tensor) -> Tensor:
    """Shear boxes.

    The pixel at (x, y) comes from (x + a y, b x + y), measured between pixel centres.
    """
    a, b = factors[:, :1, None], factors[:, 1:, None]
    x, y = (
        xp.stack([corners[..., i] for i in at], axis=2) - 0.5 for at in ([0, 0, 2, 2], [1, 3] * 2)
    )
    x, y = (x - a * y) / (1 - a * b) + 0.5, (y - b * x) / (1 - a * b) + 0.5
    return xp.stack([xp.min(x, 2), xp.min(y, 2), xp.max(x, 2), xp.max(y, 2)], axis=2)


def _flipped(
    xp: image_layers.Operations, layer: KerasLayer, images: Tensor, corners: Tensor
) -> Tensor:
    """Flip boxes exactly, also on tf_keras.

    Keras's own code rounds through fractions of the frame.
    """
    shape = xp.shape(images)
    sides = shape[2:] if getattr(layer, "data_format", None) == "channels_first" else shape[1:3]
    height, width = (xp.cast(n, "float32") for n in sides)
    down, across = (flag[:, None] for flag in image_layers.flips(layer, images))
    left, top, right, bottom = xp.unstack(corners, 4, axis=2)
    parts = [
        xp.where(across, width - right, left),
        xp.where(down, height - bottom, top),
        xp.where(across, width - left, right),
        xp.where(down, height - top, bottom),
    ]
    return xp.stack(parts, axis=2)
