"""The chain of steps behind a `tf.data.Dataset`. Importing this imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure

_LONGEST_RANGE = 10**7
_MAPS = ("_MapDataset", "_ParallelMapDataset")
# Steps whose elements are those of their input, all of them.
_PLAIN = ("WithOurErrors", "_AssertCardinalityDataset", "_PrefetchDataset", "_ShuffleDataset")


def _kind(step: Any) -> str:
    return type(step).__name__


def _holds_tensors(step: Any) -> bool:
    """And not datasets, as after `window`."""
    kinds = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec
    return all(isinstance(spec, kinds) for spec in tf.nest.flatten(step.element_spec))


def _regroups(step: Any) -> bool:
    """Whether an element after this step need not be what it was before."""
    words = ("Unbatch", "FlatMap", "Interleave", "Window")
    return "Directed" not in _kind(step) and any(word in _kind(step) for word in words)


@dataclasses.dataclass
class Step:
    """A step that does not depend on the order of its elements. It has one of these parts."""

    map: Callable[[Any], Any] | None = None
    calls: int | None = None  # of that map, at a time
    keep: Callable[[Any], Any] | None = None
    repeats: int | None = None
    options: Any = None


def _as_traced(wrapper: Any, spec: Any) -> Callable[[Any], Any]:
    """The graph itself: to trace the function again would see later values of its closure."""

    def call(element: Any) -> Any:
        flat = wrapper.function(*structure.to_tensor_list(spec, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, flat)

    return call


def peeled(dataset: Any) -> tuple[Any, list[Step]]:
    """An earlier dataset, and the steps that make this one's elements of it, in any order."""
    steps = []
    while len(inputs := dataset._inputs()) == 1 and _holds_tensors(inputs[0]):
        kind, spec = _kind(dataset), inputs[0].element_spec
        if kind in _MAPS:
            calls = int(dataset._num_parallel_calls) if kind == "_ParallelMapDataset" else None
            steps.append(Step(_as_traced(dataset._map_func, spec), calls))
        elif kind == "_FilterDataset":
            steps.append(Step(keep=_as_traced(dataset._predicate, spec)))
        elif kind == "_RepeatDataset":
            steps.append(Step(repeats=int(dataset._count)))
        elif kind == "_OptionsDataset":
            steps.append(Step(options=dataset.options()))
        elif kind not in _PLAIN:
            break
        dataset = inputs[0]
    return dataset, steps[::-1]


def is_in_memory(dataset: Any) -> bool:
    """Whether its elements are numbers of a range, or lie in a cache that a shuffle can share."""
    if _kind(dataset) == "CacheDataset":
        return not dataset._filename.numpy() and not is_endless(dataset)
    return _kind(dataset) == "_RangeDataset" and int(dataset.cardinality()) <= _LONGEST_RANGE


def _data_inputs(dataset: Any) -> list[Any]:
    """Without the stream that only chooses among the others."""
    return getattr(dataset, "_data_inputs", None) or dataset._inputs()


def is_endless(dataset: Any) -> bool:
    """Whether it is known to have no end. TensorFlow forgets that at a filter or a flat_map."""
    count, inputs = int(dataset.cardinality()), _data_inputs(dataset)
    if count != tf.data.UNKNOWN_CARDINALITY or not inputs or "Take" in _kind(dataset):
        return count == tf.data.INFINITE_CARDINALITY
    if _kind(dataset) == "_RepeatDataset" and int(dataset._count) < 0:
        return True
    stops_early = _kind(dataset) == "_ZipDataset" or getattr(
        dataset, "_stop_on_empty_dataset", False
    )
    return (all if stops_early else any)(map(is_endless, inputs))


def finite_parts(dataset: Any) -> Iterator[Any]:
    """What an endless dataset goes through again and again; None where its size cannot be told."""
    if not is_endless(dataset):
        yield dataset
    elif _regroups(dataset):
        yield None
    else:
        for part in _data_inputs(dataset):
            yield from finite_parts(part)


def is_shuffled_whole(dataset: Any) -> bool:
    while _kind(dataset) in (*_MAPS, *_PLAIN, "_FilterDataset", "_OptionsDataset"):
        if _kind(dataset) == "_ShuffleDataset":
            size, count = int(dataset._buffer_size), int(dataset.cardinality())
            if size == tf.data.UNKNOWN_CARDINALITY or 0 <= count <= size:
                return True
        dataset = dataset._inputs()[0]
    return False


def is_batched(dataset: Any) -> bool:
    """Whether the elements come from a batching step, and still have its axis.

    Batches of one size that are cut from a stream of single values are windows, as of a text.
    """
    specs = tf.nest.flatten(dataset.element_spec)
    if not _holds_tensors(dataset) or any(spec.shape.rank == 0 for spec in specs):
        return False
    kind = _kind(dataset)
    if kind == "_GroupByWindowDataset":
        ops = dataset._reduce_func.function.graph.get_operations()
        return any("BatchDataset" in op.type for op in ops)
    if "Batch" in kind or "Rebatch" in kind:
        return len(specs) > 1 or not specs[0].shape[:1].is_fully_defined()
    inputs = [] if _regroups(dataset) else _data_inputs(dataset)
    return bool(inputs) and (any if "Concatenate" in kind else all)(map(is_batched, inputs))
