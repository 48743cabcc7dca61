"""Bounding boxes on their way through an `Augment`: as pixel corners, `(B, N, 4)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, Tensor, dtype_of
from safelayers.images import box_layers, image_layers
from safelayers.images.geometry import Frame
from safelayers.inputs.ragged import fill_rows

FORMATS = (
    "xyxy", "yxyx", "xywh", "center_xywh", "center_yxhw",
    "rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh",
)  # fmt: skip
PAD = -1


def agreed_format(layers: Sequence[KerasLayer], stated: str | None) -> str | None:
    """Return the one format that `Augment` and its layers state, if any does."""
    given = [stated, *(getattr(layer, "bounding_box_format", None) for layer in layers)]
    formats = sorted({str(name).lower() for name in given if name is not None})
    if len(formats) > 1 or not set(formats) <= set(FORMATS):
        raise SafeLayersError(
            f"Augment and its layers have the bounding_box_format {' and '.join(formats)}. State "
            f"the one that the boxes have, out of {', '.join(FORMATS)}.",
            "invalid_argument",
        )
    return formats[0] if formats else None


def dense(part: Any) -> Any:
    """Return boxes or their labels, with rows of unequal length padded."""
    if isinstance(part, Mapping):
        return {k: dense(v) if k in ("boxes", "labels") else v for k, v in part.items()}
    if not isinstance(part, list | tuple):
        return fill_rows(part, PAD)
    rows = [np.asarray(row) for row in part]
    if len({row.shape for row in rows}) < 2:
        return np.array(rows) if rows else np.zeros((0, 4), "float32")
    longest = max(rows, key=len)
    dtype = np.result_type("int8", *(row for row in rows if row.size))
    padded = np.full((len(rows), *longest.shape), PAD, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row.reshape(-1, *longest.shape[1:])
    return padded


class Boxes:
    """The boxes of one call of an `Augment`.

    `given` is an array, or Keras's dict of "boxes" and "labels".
    """

    def __init__(self, given: Any, name: str, frame: Frame, images: Tensor) -> None:
        self._given, self._format_name, self._frame = given, name, frame
        xp = self._xp = frame.xp
        boxes: Any = given.get("boxes") if isinstance(given, Mapping) else given
        self._boxes = boxes
        shape: tuple[Any, ...] = tuple(getattr(boxes, "shape", ()))
        if len(shape) - frame.batched not in (1, 2) or shape[-1] not in (4, None):
            raise SafeLayersError(
                f"Augment got boxes of shape {shape}, but takes (boxes, 4) for each image, or a "
                'dict with that under "boxes" and their classes under "labels".',
                "shape_mismatch",
            )
        boxes = xp.cast(boxes if frame.batched else boxes[None], "float32")
        boxes = boxes if len(boxes.shape) == 3 else boxes[:, None]
        self._corners = box_layers.converted(boxes, name, "xyxy", frame.size(images))
        self._is_padding = xp.all(boxes == PAD, axis=2) | xp.all(boxes == 0, axis=2)
        self._is_lost = xp.zeros_like(self._is_padding)

    def follow(self, layer: KerasLayer, seed: Tensor, before: Tensor, after: Tensor) -> None:
        """Move the boxes as `layer` moved the images."""
        xp, frame, corners = self._xp, self._frame, self._corners
        height, width = frame.size(after)
        limits = xp.stack([xp.cast(n, "float32") for n in (width, height, width, height)])
        if image_layers.is_a(layer, "CenterCrop RandomCrop"):
            start, sides = frame.window(layer, seed, before)
            start = xp.cast(xp.stack([start[:, 1], start[:, 0]] * 2, axis=1), "float32")[:, None]
            sides = xp.stack([xp.cast(n, "float32") for n in sides[::-1] * 2])
            corners = (corners - start) * limits / sides
        else:
            corners = box_layers.moved(layer, seed, before, corners)
        clipped = xp.minimum(xp.maximum(corners, 0.0), limits)
        had_area = xp.all(self._corners[..., 2:] > self._corners[..., :2], axis=2)
        self._is_lost |= had_area & ~xp.all(clipped[..., 2:] > clipped[..., :2], axis=2)
        self._corners = clipped

    def result(self, images: Tensor) -> Any:
        """Return the boxes in the form in which they came.

        One that has left the frame becomes padding.
        """
        xp, frame, old = self._xp, self._frame, self._boxes
        dtype, lost = dtype_of(old), self._is_lost & ~self._is_padding
        boxes = box_layers.converted(self._corners, "xyxy", self._format_name, frame.size(images))
        boxes = xp.where(lost[..., None], 0.0 if "uint" in dtype else float(PAD), boxes)
        boxes = xp.cast(xp.round(boxes) if "int" in dtype else boxes, dtype)
        kept = self._as_given(self._is_padding)[..., None]
        boxes = xp.where(kept, old, self._as_given(boxes))
        if not isinstance(self._given, Mapping):
            return boxes
        result, labels = {**self._given, "boxes": boxes}, self._given.get("labels")
        if labels is not None and dtype_of(labels).startswith(("int", "float")):
            lost = self._as_given(lost)
            lost = lost if len(labels.shape) == len(lost.shape) else lost[..., None]
            result["labels"] = xp.where(lost, xp.full_like(labels, PAD), labels)
        return result

    def _as_given(self, x: Tensor) -> Tensor:
        x = x[:, 0] if len(self._boxes.shape) - self._frame.batched == 1 else x
        return x if self._frame.batched else x[0]
