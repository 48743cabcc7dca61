"""Traces: running code for its structure alone, and what can be done about a value in one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import keras as keras3
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.backend.common.symbolic_scope import SymbolicScope, in_symbolic_scope

from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, ops, tree
from safelayers.frameworks.errors import hand_back_jax_state
from safelayers.frameworks.tensors import dtype_of, in_tensorflow_xla

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

    class _Rehearsal(torch.overrides.TorchFunctionMode):
        """Gives even frozen layers a `grad_fn` to read, and spares torch's own statistics."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = func.__name__
            if name in ("matmul", "linear", "einsum", "embedding") or name.startswith("conv"):
                args = [_tracked(argument) for argument in args]
            elif name == "batch_norm":
                args = [x.clone() if torch.is_tensor(x) else x for x in args]
            elif name in ("add", "to", "reshape"):  # a frozen bias would pass for a plain number
                args = [_tracked(x) if isinstance(x, torch.nn.Parameter) else x for x in args]
            return func(*args, **(kwargs or {}))

    def _tracked(x: Any) -> Any:
        untracked = torch.is_tensor(x) and x.is_floating_point() and not x.requires_grad
        return x.detach().requires_grad_() if untracked else x


T = TypeVar("T")
_rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def rehearsing() -> bool:
    """Whether the code runs on stand-ins, whose values mean nothing."""
    return _rehearsing.get() or in_symbolic_scope()


def unobserved() -> contextlib.AbstractContextManager[bool]:
    """Run code whose faults are of no interest, as in a rehearsal."""
    return setting(_rehearsing, True)


def rehearse(function: Callable[..., T], *data: Any) -> T:
    """Run `function` on stand-ins for `data`. Layers get built; no state changes."""
    results = []

    def run(*stand_ins: Any) -> None:
        with unobserved(), SymbolicScope():
            results.append(function(*stand_ins))

    def each(make: Callable[[Tensor], Any]) -> Any:
        return tree.map_structure(lambda x: None if x is None else make(x), data)

    if FRAMEWORK == "tensorflow":
        specs = each(tf.type_spec_from_value)
        with contextlib.nullcontext() if LEGACY else keras3.StatelessScope():
            tf.function(run, autograph=LEGACY).get_concrete_function(*specs)
    elif FRAMEWORK == "jax":
        hand_back_jax_state()
        specs = each(lambda x: keras3.KerasTensor(tuple(x.shape), dtype_of(x)))
        keras3.src.backend.compute_output_spec(run, *specs)
    else:
        # Keras strips a tensor on the meta device of its history, so these ones are real.
        device = get_global_attribute("torch_device")
        set_global_attribute("torch_device", None if device == "meta" else device)
        try:
            with keras3.StatelessScope(), torch.random.fork_rng(), torch.enable_grad():
                stand_ins = each(
                    lambda x: _tracked(ops.ones([n or 2 for n in x.shape], dtype_of(x)))
                )
                with _Rehearsal():
                    run(*stand_ins)
        finally:
            set_global_attribute("torch_device", device)
    return results[-1]


def with_autograph(function: Callable[..., T]) -> Callable[..., T]:
    """A user's method, converted as tf_keras would convert it if we did not stand between."""
    if not LEGACY:
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """Keep `torch.compile` out of code that reads the call stack and a tensor's history."""
    return torch.compiler.disable(function) if FRAMEWORK == "torch" else function


def trace_of(x: Tensor) -> Any:
    """The graph or trace that `x` belongs to, and must not leave."""
    return x.graph if FRAMEWORK == "tensorflow" else x._trace


def current_trace() -> Any:
    """The graph or trace that is being recorded, or None when operations run at once."""
    if FRAMEWORK == "tensorflow":
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    if FRAMEWORK == "jax" and not jax._src.core.trace_state_clean():
        return jax._src.core.trace_ctx.trace
    return None


def assert_in_graph(
    found: Tensor, describe: Callable[..., str], evidence: Callable[[], Sequence[Tensor]]
) -> Tensor:
    """Make a TensorFlow graph fail where `found` is true. XLA has no way to."""
    if FRAMEWORK != "tensorflow" or in_tensorflow_xla():
        return found

    def fail() -> Tensor:
        values = [ops.cast(value, "float64") for value in evidence()]
        text = tf.numpy_function(lambda *v: describe(*map(float, v)), values, tf.string)
        with tf.control_dependencies([tf.debugging.Assert(~found, [text])]):
            return tf.identity(found)

    return tf.cond(found, fail, lambda: found)
