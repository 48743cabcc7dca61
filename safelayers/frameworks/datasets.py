"""What we need of `tf.data` and it does not offer in public. Importing this imports TensorFlow."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core.function_wrappers import FunctionScope
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import dataset_ops, iterator_ops
from tensorflow.python.data.util import structure
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.ops.script_ops import EagerFunc, _py_funcs

from safelayers.frameworks.config import exempt_from_autograph

exempt_from_autograph()  # tf.data runs it, whatever the Keras backend is


class Surrounded(dataset_ops.UnaryUnchangedStructureDataset):
    """The same dataset, of which Python gets each element inside the scope that `around` makes.

    A generator would not do, as Keras hands the iterator to a graph.
    """

    def __init__(self, dataset: Any, around: Callable[[], Any]) -> None:
        self._input_dataset, self._around = dataset, around
        super().__init__(dataset, dataset._variant_tensor)

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            iterator = _Iterator(self)
        iterator.around = self._around
        return iterator


class _Iterator(iterator_ops.OwnedIterator):
    def _next_internal(self) -> Any:
        with self.around():
            return super()._next_internal()


def as_traced(step: Any) -> Callable[[Any], Any]:
    """The graph of a map or a filter. To trace it again would see later values of its closure."""
    (wrapper,), spec = step._functions(), step._inputs()[0].element_spec

    def call(element: Any) -> Any:
        flat = wrapper.function(*structure.to_tensor_list(spec, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, flat)

    return call


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function with autograph applied, as `Dataset.map` would apply it."""
    return autograph.convert(recursive=True, user_requested=False)(function)


def is_autographs(x: Any) -> bool:
    """Whether `x` is scaffolding that autograph puts in the closure of a converted function."""
    return isinstance(x, FunctionScope) or (
        inspect.ismodule(x) and vars(x).get("FunctionScope") is FunctionScope
    )


@contextlib.contextmanager
def replacing_operations(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Have `replace(operation)` give other outputs, or None, for each one of the current graph."""
    graph = tf.compat.v1.get_default_graph()

    def callback(_: str, inputs: Any, attrs: Any, outputs: Any, *name: Any, **where: Any) -> Any:
        return replace(outputs[0].op) if where.get("graph") is graph and outputs else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def is_stateless(operation: str) -> bool:
    """A serialized graph does not say which of its operations have state."""
    known = op_def_registry.get(operation)
    return known is not None and not known.is_stateful


def token_for(function: Callable[..., Any]) -> bytes:
    """What a PyFunc in a serialized graph calls this function by. It is held only weakly."""
    return _py_funcs.insert(function).encode()


def users_function(token: str) -> Any:
    """The user's own function or generator behind a Python operation."""
    function = _py_funcs._funcs[token]
    function = function._func if isinstance(function, EagerFunc) else function
    function = _held_by_tensorflow(function, "func", function)
    state = _held_by_tensorflow(function, "generator_state", getattr(function, "__self__", None))
    return state._generator if isinstance(state, tf.data.Dataset._GeneratorState) else function


def _held_by_tensorflow(function: Any, name: str, default: Any) -> Any:
    """What one of TensorFlow's own wrappers has in its closure under this name."""
    if inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith(
        "tensorflow."
    ):
        return inspect.getclosurevars(function).nonlocals.get(name, default)
    return default
