"""Looks at a `tf.data.Dataset` without importing TensorFlow."""

from typing import Any

_ROW_SOURCES = ("_TensorSliceDataset", "_TensorDataset")


def is_dataset(x: Any) -> bool:
    return any(cls.__name__ == "DatasetV2" for cls in type(x).__mro__)


def shuffles(dataset: Any) -> bool:
    """Whether a pipeline for training lies anywhere behind a dataset."""
    return getattr(dataset, "shuffles", False) or any(map(shuffles, dataset._inputs()))


def is_never_batched(dataset: Any) -> bool:
    """Whether a dataset starts from tensors, and no step since could have made batches."""
    name = type(dataset).__name__
    if any(word in name for word in ("Batch", "Window", "FlatMap", "Interleave")):
        return False
    sources = dataset._inputs()
    return all(map(is_never_batched, sources)) if sources else name in _ROW_SOURCES
