"""This module reads the private steps of a `tf.data.Dataset`, without importing TensorFlow."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import tensorflow as tf

Dataset: TypeAlias = "tf.data.Dataset"

_ARGUMENTS = {
    "Cache": "_filename",
    "DirectedInterleave": "_stop_on_empty_dataset",
    "ParallelMap": "_num_parallel_calls",
    "Repeat": "_count",
    "Shuffle": "_buffer_size",
    "TensorSlice": "_tensors",
}


def is_dataset(x: Any) -> bool:
    return any(cls.__name__ == "DatasetV2" for cls in type(x).__mro__)


def kind(step: Dataset) -> str:
    """Return the name of a step's class, such as "Map", "ParallelMap" or "TensorSlice"."""
    return type(step).__name__.lstrip("_").removesuffix("Dataset")


def inputs(step: Dataset) -> list[Dataset]:
    return step._inputs()


def data_inputs(step: Dataset) -> list[Dataset]:
    """Return a step's input datasets, except one that only chooses among the others."""
    return step._data_inputs if kind(step) == "DirectedInterleave" else step._inputs()


def argument(step: Dataset) -> Any:
    """Return what a step of one of the kinds above was given."""
    return getattr(step, _ARGUMENTS[kind(step)])


def is_reshuffle(step: Dataset) -> bool:
    is_shuffle = kind(step) == "Shuffle" and int(argument(step)) != 1
    return is_shuffle and step._reshuffle_each_iteration in (True, None)


def functions(step: Dataset) -> list[Any]:
    """Return the concrete functions that a step has traced."""
    return [wrapper.function for wrapper in step._functions()]


def python_functions() -> Any:
    """Return the Python functions that the operations of all graphs call, by their tokens."""
    from tensorflow.python.ops.script_ops import _py_funcs

    return _py_funcs._funcs
