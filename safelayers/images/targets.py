"""Where the image, its masks and its boxes lie in a sample, and what would be left behind."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import dtype_of, is_concrete, is_symbolic, preprocessing, to_numpy
from safelayers.images import image_layers
from safelayers.inputs import structures
from safelayers.inputs.structures import Path

Key = str | int
# The keys that Keras's own image layers read.
IMAGES, MASKS, BOXES = "images", "segmentation_masks", "bounding_boxes"


def as_keys(keys: Key | Sequence[Key] | None) -> list[str]:
    if keys is None:
        return []
    return [str(keys)] if isinstance(keys, Key) else [str(key) for key in keys]


@dataclasses.dataclass
class Roles:
    """The keys that an `Augment` was given.

    `expects_boxes` is true if its layers state a box format.
    """

    image: str
    masks: list[str]
    boxes: str | None
    keep: list[str]
    expects_boxes: bool

    def locate(self, inputs: Any) -> dict[str, Path]:
        """Return each part's path under its key, the image's first."""
        paths = {key: _only(key, inputs) for key in (*self.masks, *as_keys(self.boxes))}
        free = structures.replaced(inputs, dict.fromkeys([*paths.values(), *self._kept(inputs)]))
        if not self.masks and (found := list(structures.paths_to(MASKS, free))):
            paths[MASKS] = found[0]
        if self.boxes is None and self.expects_boxes and (found := _boxes_in(free)):
            paths[BOXES] = found[0]
        found = list(structures.paths_to(self.image, inputs))
        if not found and self.image == "image":
            found = list(structures.paths_to(IMAGES, inputs))
            if not found and not self.masks:
                found = list(
                    structures.lone_image(structures.replaced(free, dict.fromkeys(paths.values())))
                )
        return {self.image: found[0] if len(found) == 1 else _only(self.image, inputs), **paths}

    def _kept(self, inputs: Any) -> list[Path]:
        return [path for key in self.keep for path in structures.paths_to(key, inputs)]

    def refuse_unnamed_targets(
        self, inputs: Any, paths: dict[str, Path], size: Sequence[Any], batched: bool
    ) -> None:
        """Raise for a part that is laid out as a mask or as boxes, beside images of this `size`."""
        rest = structures.replaced(inputs, dict.fromkeys([*paths.values(), *self._kept(inputs)]))
        for path, part in structures.leaves(rest):
            shape, flagged = _shape(part)[batched:], True
            names = [key for key in path if isinstance(key, str)]
            key = BOXES if BOXES in path else names[-1] if names else path[0] if path else 0
            as_boxes = f'If it holds boxes, pass boxes={key!r} and bounding_box_format="xyxy" or so'
            if shape == (4,):
                cure, flagged = as_boxes, _is_no_row_of_classes(part)
            elif (BOXES in path and part is not None) or (
                shape[1:] == (4,) and shape != tuple(size)
            ):
                cure = as_boxes
            elif any(_is_to_scale(shape[i : i + 2], size) for i in range(len(shape) - 1)):
                cure = f"If it is a mask, name it too: mask={key!r}"
            else:
                continue
            message = (
                f"Augment would move the image and leave {structures.named('x', path)}, of shape "
                f"{_shape(part)}, behind. {cure}. If it is meant to stay, say so: "
                f"Augment(layers, keep={key!r})."
            )
            if preprocessing.in_tf_data(flagged):
                from safelayers.inputs.dataset_assertions import require

                require(~flagged, [message])
            elif flagged:
                raise SafeLayersError(message, "invalid_argument")


def _is_no_row_of_classes(part: Any) -> Any:
    """Tell whether four numbers may be a box, rather than a row of class probabilities.

    Inside a compiled step there are no values to tell by, and such rows pass.
    """
    if not dtype_of(part).startswith(("int", "uint", "float")):
        return False
    if preprocessing.in_tf_data(part):
        xp: Any = image_layers.Operations(part)
        rows = xp.cast(part, "float32")
    elif is_concrete(part) and not is_symbolic(part):
        xp, rows = np, to_numpy(part).astype("float32")
    else:
        return False
    is_hot = xp.all((rows == 0) | (rows == 1), axis=-1)
    return ~xp.all(is_hot | (xp.abs(xp.sum(rows, axis=-1) - 1) < 1e-2))


def _shape(part: Any) -> tuple[Any, ...]:
    shape = getattr(part, "shape", ())
    return () if getattr(shape, "rank", 0) is None else tuple(shape)


def _is_to_scale(sides: Sequence[Any], size: Sequence[Any]) -> bool:
    """Return whether a grid may have the image's size, or that size at a stride."""
    if None in (*sides, *size):
        return all(a is None or b is None or a == b for a, b in zip(sides, size, strict=True))
    stride = round(size[0] / max(sides[0], 1))
    at_stride = all(abs(a * stride - b) < stride for a, b in zip(sides, size, strict=True))
    return at_stride and (stride == 1 or min(sides) > 1)


def _only(key: str, inputs: Any) -> Path:
    found = list(structures.paths_to(key, inputs))
    if len(found) != 1:
        held = ", ".join(structures.named("x", p) for p in structures.paths_to(None, inputs))
        raise SafeLayersError(
            f"Augment needs one entry with the key {key!r}, but found {len(found)}. Its input x "
            f"holds {held or 'a single array'}. Say which part is which, by the keys of a dict or "
            "by positions in a tuple: Augment(layers, image=0, mask=1).",
            "invalid_argument",
        )
    return found[0]


def _boxes_in(inputs: Any) -> list[Path]:
    """Return the paths under Keras's key for boxes, or else those of `y` that look like boxes."""
    if found := list(structures.paths_to(BOXES, inputs)):
        return found
    return list(_box_labels(inputs)) if isinstance(inputs, tuple) and len(inputs) > 1 else []


def _box_labels(inputs: tuple[Any, ...]) -> Iterator[Path]:
    labels, rank = inputs[1], len(_shape(inputs[0]))
    if isinstance(labels, Mapping):
        if "boxes" in labels:
            yield (1,)
    elif _shape(labels)[-1:] == (4,) and len(_shape(labels)) < rank:
        yield (1,)
