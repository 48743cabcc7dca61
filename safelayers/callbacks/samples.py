"""A few samples of whatever was given as `data`, and which of their parts are images or masks."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from safelayers import structures
from safelayers.backend import SafeLayersError, to_numpy
from safelayers.backend.randomness import global_generators_kept
from safelayers.callbacks.pictures import channels_last
from safelayers.images import CHANNELS, is_image_batch
from safelayers.structures import Path

_MASK_WORDS = ("mask", "label", "seg")


def as_array(values: Any) -> np.ndarray:
    array = to_numpy(values)
    return array.astype("float32") if "float" in array.dtype.name else array


def _head(data: Any, count: int) -> Any:
    """The first rows of every array in a batch."""
    if isinstance(data, list) and not _lists_inputs(data):
        return as_array(_stacked(data[:count]))
    if isinstance(data, Mapping | tuple | list):
        parts = data.values() if isinstance(data, Mapping) else data
        return structures.rebuilt(data, [_head(part, count) for part in parts])
    if data is None or not len(getattr(data, "shape", ())):
        return data
    return as_array(data[:count])


def _lists_inputs(data: list[Any]) -> bool:
    """Whether a list holds a model's several inputs, rather than single images."""
    shapes = [tuple(getattr(part, "shape", ())) for part in data]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        return False
    single = all(len(s) < 3 or (len(s) == 3 and {s[0], s[2]} & set(CHANNELS)) for s in shapes)
    return not single or len({len(shape) for shape in shapes}) > 1


def _stacked(rows: list[Any]) -> np.ndarray:
    """Rows of unequal size are padded, so that they can be shown together."""
    arrays = [as_array(row) for row in rows]
    if not arrays or not arrays[0].ndim:
        return np.array(arrays)
    size = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(a, [(0, n) for n in size - a.shape]) for a in arrays])


def _from_dataset(dataset: Any, count: int) -> Any:
    shapes = [spec.shape for _, spec in structures.leaves(dataset.element_spec)]
    batched = all(shape.rank != 0 for shape in shapes) and any(
        shape.rank is None or shape.rank > 3 or (shape.rank == 3 and shape[2] not in CHANNELS)
        for shape in shapes
    )
    elements = list(itertools.islice(dataset, 1 if batched else count))
    if not elements:
        raise SafeLayersError("ImageSummary got an empty dataset as `data`. Pass one with images.")
    if batched:
        return _head(elements[0], count)
    columns = [dict(structures.leaves(element)) for element in elements]
    return structures.mapped(lambda path, _: _stacked([c[path] for c in columns]), elements[0])


def reader(data: Any, count: int) -> Callable[[], Any]:
    """A function that gives a batch of at most `count` samples, and leaves `data` as it was."""
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(data, tf.data.Dataset):
        from safelayers.backend.datasets import detached

        copy = detached(data)
        return lambda: _from_dataset(copy, count)
    if isinstance(data, Iterator):
        raise SafeLayersError(
            f"ImageSummary got a {type(data).__name__} as `data`, and would use up batches that "
            "training may need. Pass one batch of it instead: data=next(batches)."
        )
    if not isinstance(data, Mapping | tuple | list | str) and not hasattr(data, "shape"):
        with global_generators_kept():  # a PyDataset or a DataLoader
            data = data[0] if hasattr(data, "__getitem__") else next(iter(data))
        data = tuple(data) if isinstance(data, list) else data
    batch = _head(data, count)
    return lambda: structures.mapped(lambda _, x: x.copy() if hasattr(x, "copy") else x, batch)


def class_ids(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray | None:
    """`(N, H, W)` labels, if `mask` can be read as a mask of images whose `(H, W)` is `size`."""
    if mask.ndim == 4 and mask.shape[1:3] != size:
        mask = np.moveaxis(mask, 1, 3)
    if mask.ndim not in (3, 4) or mask.shape[1:3] != size:
        return None
    if mask.ndim == 4 and mask.shape[3] > 1:
        return np.where(mask.any(axis=3), mask.argmax(axis=3), -1)
    return np.nan_to_num(mask.reshape(mask.shape[:3]).astype("float64"), nan=-1).round()


def _could_be_labels(values: np.ndarray, size: tuple[int, ...]) -> bool:
    if values.size == len(values) * size[0] * size[1]:
        classes = np.unique(values).astype("float64")
        return np.array_equal(classes, classes.round()) and len(classes) <= 64
    return bool(np.isin(values, (0, 1)).all())


def find(batch: Any, mask_keys: list[str]) -> tuple[list[Path], dict[Path, Path]]:
    """The paths of the images in a batch, and those of the masks, each with its image's."""
    arrays = {
        path: leaf
        for path, leaf in structures.leaves(batch)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size
    }

    def called_mask(path: Path) -> bool:
        key = str(path[-1]) if path else ""
        return key in mask_keys or any(word in key.lower() for word in _MASK_WORDS)

    def is_mask(path: Path, image: Path) -> bool:
        mask, size = arrays[path], channels_last(arrays[image]).shape[1:3]
        if class_ids(mask, size) is None:
            return False
        target = isinstance(batch, tuple) and path[0] == 1
        whole = mask.dtype.kind != "f" and mask.dtype != arrays[image].dtype
        return called_mask(path) or ((target or whole) and _could_be_labels(mask, size))

    images: list[Path] = []
    masks: dict[Path, Path] = {}
    for path in sorted(arrays, key=lambda path: (called_mask(path), arrays[path].ndim != 4)):
        owner = next((image for image in images if is_mask(path, image)), None)
        if owner is not None:
            masks[path] = owner
        elif is_image_batch(arrays[path].shape):
            images.append(path)
    if not images:
        shapes = structures.mapped(lambda _, leaf: getattr(leaf, "shape", leaf), batch)
        raise SafeLayersError(
            f"ImageSummary found no images in `data`, whose first samples are {shapes}. Images are "
            "(samples, height, width), or have 1, 3 or 4 channels first or last. Load or reshape "
            "them first."
        )
    return images, masks
