"""A few samples of whatever was given as `data`, and which of their parts are images or masks."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, to_numpy
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.images.formats import CHANNELS, is_image_batch
from safelayers.images.pictures import channels_last
from safelayers.inputs import columns, stream_state, structures
from safelayers.inputs.structures import Path

_MASK_WORDS = ("mask", "label", "seg")
_KEPT_BATCHES = 8
_SMALLEST_LONE_IMAGE = 16  # Below this size, (N, H, 3) may well be narrow grey images.


def as_array(values: Any) -> np.ndarray:
    array = to_numpy(values)
    return array.astype("float32") if "float" in array.dtype.name else array


def _head(data: Any, count: int) -> Any:
    """Return the first rows of every array in a batch."""
    # A pandas column of images has this dtype.
    if getattr(data, "dtype", None) == np.dtype(object):
        data = list(itertools.islice(data, count))
    if isinstance(data, list) and not _lists_inputs(data):
        return _collated(data[:count])
    if isinstance(data, Mapping | tuple | list):
        parts = data.values() if isinstance(data, Mapping) else data
        return structures.rebuilt(data, [_head(part, count) for part in parts])
    if data is None or not columns.shape_of(data):
        return data
    return as_array(columns.take_rows(data, slice(count)))


def _collated(rows: list[Any]) -> Any:
    """Stack samples, which may be tuples or dicts, into a batch."""
    if rows and isinstance(rows[0], Mapping | tuple):
        return columns.from_records(rows, lambda _, values: _collated(values))
    return as_array(_stacked(rows))


def _lists_inputs(data: list[Any]) -> bool:
    """Return whether a list holds a model's several inputs, rather than single images."""
    if columns.common_row_count(data) is None:
        return False
    shapes = [columns.shape_of(part) for part in data]
    single = all(len(s) < 3 or (len(s) == 3 and {s[0], s[2]} & set(CHANNELS)) for s in shapes)
    return not single or len({len(shape) for shape in shapes}) > 1


def _stacked(rows: list[Any]) -> np.ndarray:
    """Stack rows, and pad those of unequal size so that they can be shown together."""
    arrays = [as_array(row) for row in rows]
    if not arrays or not arrays[0].ndim:
        return np.array(arrays)
    size = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(a, [(0, n) for n in size - a.shape]) for a in arrays])


def _from_dataset(data: Any, count: int) -> Generator[Any, None, None]:
    shapes = [spec.shape for _, spec in structures.leaves(data.element_spec)]
    batched = all(shape.rank != 0 for shape in shapes) and any(
        shape.rank is None or shape.rank > 3 or (shape.rank == 3 and shape[2] not in CHANNELS)
        for shape in shapes
    )
    elements = iter(data)
    while rows := list(itertools.islice(elements, 1 if batched else count)):
        yield _head(rows[0], count) if batched else _collated(rows)


def _from_loader(data: Any, count: int) -> Generator[Any, None, None]:
    """Yield batches from a PyDataset or a DataLoader, or collate the samples of a torch Dataset."""
    if not hasattr(data, "__getitem__"):
        batches = iter(data)
    else:
        batches = (data[index] for index in range(len(data)))
        if not isinstance(data, keras.utils.Sequence) and len(data) and _is_one_image(data[0]):
            batches = iter([_collated(list(itertools.islice(batches, count)))])
    return (_head(tuple(batch) if isinstance(batch, list) else batch, count) for batch in batches)


def _is_one_image(sample: Any) -> bool:
    shape = np.shape(next(structures.leaves(sample))[1])
    return len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & set(CHANNELS)))


def _taken(batches: Iterator[Any], limit: int) -> list[Any]:
    if taken := list(itertools.islice(batches, limit)):
        return taken
    raise SafeLayersError(
        "ImageSummary got an empty dataset as `data`. Pass one with images.", "unreadable_data"
    )


def reader(data: Any, count: int) -> Callable[[], Any]:
    """Return a function that reads a batch of up to `count` samples without changing `data`."""
    if isinstance(data, Iterator):
        raise SafeLayersError(
            f"ImageSummary got a {type(data).__name__} as `data`, and would use up batches that "
            "training may need. Pass one batch of it instead: data=next(batches).",
            "invalid_argument",
        )
    if isinstance(data, Mapping | tuple | list | str) or hasattr(data, "shape"):
        *sides, last = getattr(data, "shape", None) or (0,)
        single = len(sides) == 2 and last in CHANNELS and min(sides) >= _SMALLEST_LONE_IMAGE
        batches = [_head(data[None] if single else data, count)]
    else:
        code, read = stream_state.python_code(data), _from_loader
        if is_dataset(data):
            from safelayers.inputs.dataset_copies import detached

            data, read = detached(data), _from_dataset
            if not code:
                return lambda: _taken(read(data, count), 1)[0]
        # Python's state cannot be copied, nor put back while training is reading it.
        with stream_state.kept(*code), contextlib.closing(read(data, count)) as stream:
            batches = _taken(stream, _KEPT_BATCHES)
    turns = itertools.cycle(batches)
    return lambda: structures.mapped(
        lambda _, x: x.copy() if hasattr(x, "copy") else x, next(turns)
    )


def class_ids(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray | None:
    """Return `(N, H, W)` labels if `mask` fits images whose `(H, W)` is `size`, else None."""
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
    """Return the paths of the images in a batch, and those of the masks, each with its image's."""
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
            "them first.",
            "unreadable_data",
        )
    return images, masks
