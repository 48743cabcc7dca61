"""The primitives on JAX. `interface.py` says what each does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras as keras3
from keras.src.trainers.data_adapters import data_adapter_utils

from safelayers.frameworks.config import Tensor, Tensors
from safelayers.frameworks.history import of_jax
from safelayers.frameworks.interface import Framework, Pullback, on_tensors

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds"}
if "wrap_negative_indices" in inspect.signature(jnp.take_along_axis).parameters:
    _IN_BOUNDS["wrap_negative_indices"] = False


class Native(Framework):
    steps = "function"
    node_of = staticmethod(of_jax.node_of)

    def primal(self, x: Tensor) -> Tensor:
        while isinstance(x, jax.core.Tracer) and hasattr(x, "primal"):
            x = x.primal
        return x

    def has_values(self, x: Any) -> bool:
        return not isinstance(self.primal(x), jax.core.Tracer)

    def row_max(self, x: Tensor) -> Tensor:
        return x.max(-1, keepdims=True)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return jnp.take_along_axis(x, indices, -1, **_IN_BOUNDS)

    def segment_sum(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        sums = jnp.zeros((size, *values.shape[2:]), values.dtype)
        return sums.at[indices].add(values, **_IN_BOUNDS)

    def scan(
        self, step: Any, state: Tensors, inputs: Tensors, reverse: bool = False
    ) -> tuple[Tensors, Tensors]:
        return jax.lax.scan(step, state, inputs, reverse=reverse)

    def current_trace(self) -> Any:
        return None if jax._src.core.trace_state_clean() else jax._src.core.trace_ctx.trace

    def trace_of(self, x: Tensor) -> Any:
        return x._trace

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def specialised(**settings: Any) -> Callable[..., Any]:
            return jax.jit(lambda *tensors: function(*tensors, **settings))

        @functools.wraps(function)
        def run(*tensors: Tensor, **settings: Any) -> Any:
            return specialised(**settings)(*tensors)

        return run

    def run_on_stand_ins(self, function: Callable[..., None], data: Any) -> None:
        specs = on_tensors(lambda x: keras3.KerasTensor(tuple(x.shape), x.dtype), data)
        keras3.src.backend.compute_output_spec(function, *specs)

    def vjp(self, function: Any, inputs: Tensors) -> tuple[list[Tensor], Any, Pullback]:
        reached: set[int] = set()

        def marked(index: int, x: Tensor) -> Tensor:
            """`x`, noting whether a gradient reaches it. JAX would give zeros and say nothing."""

            def backward(_: None, cotangent: Any) -> tuple[Any]:
                if not isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
                    reached.add(index)
                return (cotangent,)

            mark = jax.custom_vjp(lambda x: x)
            mark.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
            return mark(x)

        outputs, pull, rest = jax.vjp(
            lambda xs: function([marked(*p) for p in enumerate(xs)]), list(inputs), has_aux=True
        )

        def pullback(cotangents: Tensors) -> list[Tensor | None]:
            (gradients,) = pull(list(cotangents))
            return [g if index in reached else None for index, g in enumerate(gradients)]

        return outputs, rest, pullback

    def stacked(self, function: Callable[[Tensor], Any], count: int) -> Any:
        if count <= 2:
            return super().stacked(function, count)
        return jax.vmap(function)(self.ops.eye(count))  # unrolled, the trace would grow

    def with_gradient(self, forward: Any, backward: Any, x: Tensor, *constants: Tensor) -> Tensor:
        def save(*inputs: Tensor) -> tuple[Tensor, Tensors]:
            value, saved = forward(*inputs)
            return value, (*inputs, *saved)

        function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        function.defvjp(save, lambda saved, up: (backward(up, *saved), *[None] * len(constants)))
        return function(x, *constants)

    def with_row_slopes(self, value: Any, slope: Any, x: Tensor, *constants: Tensor) -> Tensor:
        def with_tangent(inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
            rows = value(*inputs)
            return rows, jnp.sum(slope(jnp.ones_like(rows), *inputs) * tangents[0], -1)

        function = jax.custom_jvp(value)
        function.defjvp(with_tangent)
        return function(x, *constants)

    def listener(self, like: Tensor, anchor: Tensor, hear: Callable[[Tensor], None]) -> Tensor:
        zeros = functools.partial(jnp.zeros, like.shape, like.dtype)

        def pull(_: None, slope: Tensor) -> tuple[None]:
            hear(slope)
            return (None,)

        function = jax.custom_vjp(lambda _: zeros())
        function.defvjp(lambda _: (zeros(), None), pull)
        return function(anchor)

    # Keras's loops, which take the values out of the variables and pass them from step to step.

    copy_state = staticmethod(jax.jit(lambda state: jax.tree.map(jnp.copy, state)))

    @staticmethod
    def on_every_device() -> Any:
        """The sharding of an array that is not split, or None with no distribution."""
        distribution = keras3.distribution.distribution()
        if distribution is None:
            return None
        mesh = distribution.device_mesh.backend_mesh
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())

    def new_array(self, size: int) -> Tensor:
        return jnp.zeros(size, "float32", device=self.on_every_device())

    @staticmethod
    def runs_in_one_call(batches: Any) -> bool:
        """Whether Keras scans over the steps of one execution, as it does from 3.16."""
        return not isinstance(batches, getattr(data_adapter_utils, "PartialBatchList", object))
