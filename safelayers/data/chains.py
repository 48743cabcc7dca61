"""The chain of steps behind a `tf.data.Dataset`. Importing this imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safelayers.frameworks.dataset_steps import argument, data_inputs, functions, inputs, kind
from safelayers.frameworks.datasets import as_traced

_LONGEST_RANGE = 10**7
_MAPS = ("Map", "ParallelMap")
# Steps whose elements are those of their input, all of them.
_PLAIN = ("WithOurErrors", "AssertCardinality", "Prefetch", "Shuffle")


def holds_tensors(step: tf.data.Dataset) -> bool:
    """Return whether the elements are tensors. After `window`, they are datasets."""
    kinds = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec
    return all(isinstance(spec, kinds) for spec in tf.nest.flatten(step.element_spec))


def _regroups(step: tf.data.Dataset) -> bool:
    """Return whether an element after this step need not be what it was before."""
    words = ("Unbatch", "FlatMap", "Interleave", "Window")
    return "Directed" not in kind(step) and any(word in kind(step) for word in words)


@dataclasses.dataclass
class Step:
    """A dataset step that does not depend on the order of elements. One kind of field is set."""

    map: Callable[[Any], Any] | None = None
    calls: int | None = None  # This many calls of `map` run in parallel.
    keep: Callable[[Any], Any] | None = None
    repeats: int | None = None
    options: Any = None


def split_off_steps(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, list[Step]]:
    """Return an earlier dataset, and the order-independent steps that lead from it to this one."""
    steps = []
    while len(sources := inputs(dataset)) == 1 and holds_tensors(sources[0]):
        name = kind(dataset)
        if name in _MAPS:
            calls = int(argument(dataset)) if name == "ParallelMap" else None
            steps.append(Step(as_traced(dataset), calls))
        elif name == "Filter":
            steps.append(Step(keep=as_traced(dataset)))
        elif name == "Repeat":
            steps.append(Step(repeats=int(argument(dataset))))
        elif name == "Options":
            steps.append(Step(options=dataset.options()))
        elif name not in _PLAIN:
            break
        dataset = sources[0]
    return dataset, steps[::-1]


def sliced_tensors(dataset: tf.data.Dataset) -> Any:
    """Return the dense tensors of a plain `from_tensor_slices` dataset, else None."""
    dense = all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))
    if not dense or kind(dataset) != "TensorSlice":
        return None
    return tf.nest.pack_sequence_as(dataset.element_spec, argument(dataset))


def variables_of_map(dataset: tf.data.Dataset) -> list[Any]:
    return [variable for function in functions(dataset) for variable in function.variables]


def is_in_memory(dataset: tf.data.Dataset) -> bool:
    """Return whether the dataset is a range, or a cache in memory that a shuffle can share."""
    if kind(dataset) == "Cache":
        return not argument(dataset).numpy() and not is_endless(dataset)
    return kind(dataset) == "Range" and int(dataset.cardinality()) <= _LONGEST_RANGE


def is_endless(dataset: tf.data.Dataset) -> bool:
    """Return whether the dataset is known to have no end, which TensorFlow forgets at a filter."""
    count, sources = int(dataset.cardinality()), data_inputs(dataset)
    if count != tf.data.UNKNOWN_CARDINALITY or not sources or "Take" in kind(dataset):
        return count == tf.data.INFINITE_CARDINALITY
    if kind(dataset) == "Repeat" and int(argument(dataset)) < 0:
        return True
    stops_early = kind(dataset) == "Zip" or (
        kind(dataset) == "DirectedInterleave" and argument(dataset)
    )
    return (all if stops_early else any)(map(is_endless, sources))


def finite_parts(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset | None]:
    """Yield the finite datasets that an endless one repeats, and None for one of unknown size."""
    if not is_endless(dataset):
        yield dataset
    elif _regroups(dataset):
        yield None
    else:
        for part in data_inputs(dataset):
            yield from finite_parts(part)


def is_shuffled_whole(dataset: tf.data.Dataset) -> bool:
    while kind(dataset) in (*_MAPS, *_PLAIN, "Filter", "Options"):
        if kind(dataset) == "Shuffle":
            size, count = int(argument(dataset)), int(dataset.cardinality())
            if size == tf.data.UNKNOWN_CARDINALITY or 0 <= count <= size:
                return True
        dataset = inputs(dataset)[0]
    return False


def is_batched(dataset: tf.data.Dataset) -> bool:
    """Return whether the elements come from a batching step, and still have its axis.

    Batches of one size that are cut from a stream of single values are windows, as of a text.
    """
    specs = tf.nest.flatten(dataset.element_spec)
    if not holds_tensors(dataset) or any(spec.shape.rank == 0 for spec in specs):
        return False
    name = kind(dataset)
    if name == "GroupByWindow":
        ops = (op for function in functions(dataset) for op in function.graph.get_operations())
        return any("BatchDataset" in op.type for op in ops)
    if "Batch" in name or "Rebatch" in name:
        return len(specs) > 1 or not specs[0].shape[:1].is_fully_defined()
    sources = [] if _regroups(dataset) else data_inputs(dataset)
    return bool(sources) and (any if "Concatenate" in name else all)(map(is_batched, sources))
