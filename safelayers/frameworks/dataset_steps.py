"""The steps behind a `tf.data.Dataset`, which shows none in public. This imports no TensorFlow."""

from typing import Any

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


def kind(step: Any) -> str:
    """Such as "Map", "ParallelMap" or "TensorSlice"."""
    return type(step).__name__.lstrip("_").removesuffix("Dataset")


def inputs(step: Any) -> list[Any]:
    return step._inputs()


def data_inputs(step: Any) -> list[Any]:
    """Without the stream that only chooses among the others."""
    return step._data_inputs if kind(step) == "DirectedInterleave" else step._inputs()


def argument(step: Any) -> Any:
    """What a step of one of the kinds above was given."""
    return getattr(step, _ARGUMENTS[kind(step)])


def functions(step: Any) -> list[Any]:
    """The concrete functions that a step has traced."""
    return [wrapper.function for wrapper in step._functions()]


def python_functions() -> Any:
    """What the Python operations of all graphs call, by their tokens."""
    from tensorflow.python.ops.script_ops import _py_funcs

    return _py_funcs._funcs
