"""What the steps of a `tf.data.Dataset` tell about it. This imports no TensorFlow."""

from collections.abc import Iterator
from typing import Any

from safelayers.frameworks import dataset_steps
from safelayers.frameworks.dataset_steps import Dataset, functions, inputs, kind

INTERNAL_OP_NAME = "safelayers_own"  # This names a Python call that changes no state of the user's.
_DRAWS = ("RandomUniform", "RandomStandardNormal", "RandomNormal", "TruncatedNormal", "Gamma")
_ROW_SOURCES = ("TensorSlice", "Tensor")


def _steps(dataset: Dataset) -> Iterator[Dataset]:
    yield dataset
    for source in inputs(dataset):
        yield from _steps(source)


def _nodes(step: Dataset) -> Iterator[Any]:
    for function in functions(step):
        graph = function.graph.as_graph_def()
        yield from graph.node
        yield from (node for inner in graph.library.function for node in inner.node_def)


def is_training_pipeline(dataset: Dataset) -> bool:
    """Return whether a pipeline for training lies anywhere behind a dataset."""
    return any(getattr(step, "shuffles", False) for step in _steps(dataset))


def reshuffles(dataset: Dataset) -> bool:
    """Return whether each pass gives another order. A cache keeps that of the first pass."""
    if "Cache" in kind(dataset):
        return False
    return dataset_steps.is_reshuffle(dataset) or any(map(reshuffles, inputs(dataset)))


def pads_labels(dataset: Dataset) -> bool:
    """Return whether a pipeline anywhere behind a dataset pads labels with its default of -1."""
    return any(getattr(step, "pads_labels", False) for step in _steps(dataset))


def is_never_batched(dataset: Dataset) -> bool:
    """Return whether a dataset starts from tensors, and no step since could have made batches."""
    if any(word in kind(dataset) for word in ("Batch", "Window", "FlatMap", "Interleave")):
        return False
    sources = inputs(dataset)
    return all(map(is_never_batched, sources)) if sources else kind(dataset) in _ROW_SOURCES


def python_functions(dataset: Dataset) -> list[Any]:
    """Return the user's Python functions and generators that the dataset calls."""
    known = dataset_steps.python_functions()
    nodes = (
        node
        for step in _steps(dataset)
        for node in _nodes(step)
        if INTERNAL_OP_NAME not in node.name
    )
    tokens = {node.attr["token"].s.decode() for node in nodes if "PyFunc" in node.op}
    return [known[token] for token in tokens if token in known]


def draws_in_a_map(dataset: Dataset) -> bool:
    """Return whether some `map` draws random numbers, as augmentation does."""
    return any(
        "Map" in kind(step) and any(draw in node.op for node in _nodes(step) for draw in _DRAWS)
        for step in _steps(dataset)
    )


def caches_its_draws(dataset: Dataset) -> bool:
    return any("Cache" in kind(step) and draws_in_a_map(step) for step in _steps(dataset))


def remembers_its_passes(dataset: Dataset) -> bool:
    """Return whether one pass over the dataset can change the next."""
    return any(
        any(word in kind(step) for word in ("Shuffle", "Random", "Variant"))
        or any(function.variables for function in functions(step))
        for step in _steps(dataset)
    )
