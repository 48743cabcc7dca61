"""This module implements the primitives on JAX. `interface.py` says what each does."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras as keras3
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope

from safelayers.frameworks.config import KerasModel, KerasOptimizer, KerasVariable, Tensor, Tensors
from safelayers.frameworks.history import of_jax
from safelayers.frameworks.interface import Framework, Objective, Pullback, on_tensors

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds"}
if "wrap_negative_indices" in inspect.signature(jnp.take_along_axis).parameters:
    _IN_BOUNDS["wrap_negative_indices"] = False


class Native(Framework):
    has_stateless_steps = True
    node_of = staticmethod(of_jax.node_of)

    def from_array(self, array: np.ndarray) -> Tensor:
        # Outside a trace, `jnp.asarray` compiles a program for each new shape.
        return jax.device_put(array) if self.current_trace() is None else jnp.asarray(array)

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

    def add_at(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        """Keep the rows on an axis of their own, along which XLA can shard the work."""
        return jax.vmap(lambda x, i: self.segment_sum(x[None], i[None], size))(values, indices)

    def add_to(self, x: Tensor, index: Tensors, values: Tensor) -> Tensor:
        return x.at[*index].add(values, **_IN_BOUNDS)

    def likeliest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def better(a: Tensors, b: Tensors) -> tuple[Tensor, Tensor]:
            keeps = (a[0] > b[0]) | (a[0] != a[0])
            first = keeps | ((a[0] == b[0]) & (a[1] < b[1]))
            return jax.lax.select(keeps, a[0], b[0]), jax.lax.select(first, a[1], b[1])

        # This argmax keeps its maximum, which spares a second pass to look for NaN.
        axis, x = x.ndim - 1, jax.lax.stop_gradient(x)
        ids = jax.lax.broadcasted_iota("int32", x.shape, axis)
        start = jnp.array(-jnp.inf, x.dtype), jnp.int32(0)
        values, ids = jax.lax.reduce((x, ids), start, better, (axis,))
        return ids, jnp.isnan(values)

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

    def by_platform(self, on_cpu: Any, on_accelerator: Any, *tensors: Tensor) -> Any:
        if all(map(self.has_values, tensors)):
            with jax.ensure_compile_time_eval():
                first = jnp.asarray(self.primal(tensors[0]))  # It may be NumPy's.
            (platform,) = {device.platform for device in first.devices()}
            return (on_cpu if platform == "cpu" else on_accelerator)(*tensors)
        # A trace may be compiled or exported for any device, so both are traced.
        return jax.lax.platform_dependent(*tensors, cpu=on_cpu, default=on_accelerator)

    def branch(self, flag: Tensor, if_true: Any, if_false: Any, *tensors: Tensor) -> Any:
        if self.has_values(flag):
            return (if_true if flag else if_false)(*tensors)
        return self.by_platform(
            lambda flag, *x: jax.lax.cond(flag, if_true, if_false, *x),
            lambda flag, *x: Framework.branch(self, flag, if_true, if_false, *x),
            flag,
            *tensors,
        )

    def rows_after_branch(
        self, flag: Tensor, convert: Any, rows: Any, x: Tensor, *constants: Tensor
    ) -> Tensor:
        ways = (lambda x, *rest: rows(convert(x, *rest), *rest)), rows

        def with_gradient(way: Any, x: Tensor, *constants: Tensor) -> Tensors:
            values, pull = jax.vjp(lambda x: way(x, *constants), x)
            return values, *pull(jnp.ones_like(values))

        def with_tangent(inputs: Tensors, tangents: Tensors) -> Tensors:
            both = (functools.partial(with_gradient, way) for way in ways)
            values, gradient = jax.lax.cond(inputs[0], *both, *inputs[1:])
            return values, jnp.sum(gradient * tangents[1], tuple(range(values.ndim, x.ndim)))

        on_cpu = jax.custom_jvp(lambda flag, *x: jax.lax.cond(flag, *ways, *x))
        on_cpu.defjvp(with_tangent)
        return self.by_platform(
            on_cpu,
            lambda flag, *x: Framework.rows_after_branch(self, flag, convert, rows, *x),
            flag,
            x,
            *constants,
        )

    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        specs = on_tensors(lambda x: keras3.KerasTensor(tuple(x.shape), x.dtype), data)
        keras3.src.backend.compute_output_spec(function, *specs)

    def vjp(self, function: Any, inputs: Tensors) -> tuple[list[Tensor], Any, Pullback]:
        reached: set[int] = set()

        def backward(_: None, cotangents: Any) -> tuple[Any]:
            zero = jax.custom_derivatives.SymbolicZero
            reached.update(i for i, x in enumerate(cotangents) if not isinstance(x, zero))
            return (cotangents,)

        # This identity notes which inputs a gradient reaches. JAX would give zeros and say nothing.
        marked = jax.custom_vjp(lambda xs: xs)
        marked.defvjp(lambda xs: ([x.value for x in xs], None), backward, symbolic_zeros=True)
        outputs, pull, rest = jax.vjp(lambda xs: function(marked(xs)), list(inputs), has_aux=True)

        def pullback(cotangents: Tensors) -> list[Tensor | None]:
            (gradients,) = pull(list(cotangents))
            return [g if index in reached else None for index, g in enumerate(gradients)]

        return outputs, rest, pullback

    def stacked(self, function: Callable[[Tensor], Any], count: int) -> Any:
        if count <= 2:
            return super().stacked(function, count)
        return jax.vmap(function)(self.ops.eye(count))  # A Python loop would make the trace grow.

    def with_gradient(self, forward: Any, backward: Any, x: Tensor, *constants: Tensor) -> Tensor:
        def save(*inputs: Tensor) -> tuple[Tensor, Tensors]:
            value, saved = forward(*inputs)
            return value, (*inputs, *saved)

        function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        function.defvjp(save, lambda saved, up: (backward(up, *saved), *[None] * len(constants)))
        return function(x, *constants)

    def with_gradients(self, function: Any, inputs: Tensors, *constants: Tensor) -> Tensor:
        dtypes, count = [x.dtype for x in inputs], len(inputs)

        def pull(gradients: Tensors, upstream: Tensor) -> tuple[Any, ...]:
            pairs = zip(gradients, dtypes, strict=True)
            return *((upstream * x).astype(dtype) for x, dtype in pairs), *[None] * len(constants)

        run = jax.custom_vjp(lambda *x: function(*x, wanted=(False,) * count)[0])
        # XLA drops the gradients that are not used.
        run.defvjp(lambda *x: function(*x, wanted=(True,) * count), pull)
        return run(*inputs, *constants)

    def with_row_gradients(
        self, value: Any, backward: Any, x: Tensor, *constants: Tensor
    ) -> Tensor:
        def with_tangent(inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
            rows = value(*inputs)
            return rows, jnp.sum(backward(jnp.ones_like(rows), *inputs) * tangents[0], -1)

        function = jax.custom_jvp(value)
        function.defjvp(with_tangent)
        return function(x, *constants)

    def gradient_hook(
        self, like: Tensor, anchor: Tensor, on_gradient: Callable[[Tensor], None]
    ) -> Tensor:
        zeros = functools.partial(jnp.zeros, like.shape, like.dtype)

        def pull(_: None, gradient: Tensor) -> tuple[None]:
            on_gradient(gradient)
            return (None,)

        function = jax.custom_vjp(lambda _: zeros())
        function.defvjp(lambda _: (zeros(), None), pull)
        return function(anchor)

    def gradients(
        self, objective: Objective, weights: Sequence[KerasVariable]
    ) -> tuple[list[Any], Any]:
        outer = get_stateless_scope()

        def run(values: list[Tensor]) -> tuple[list[Tensor], Any]:
            scope = keras3.StatelessScope(collect_losses=True)
            given = outer.state_mapping | dict(zip(map(id, weights), values, strict=True))
            scope.state_mapping = dict(given)
            with scope:
                loss, rest = objective()
            assigned = {k: x for k, x in scope.state_mapping.items() if x is not given.get(k)}
            return [loss], (rest, assigned)

        (loss,), (rest, assigned), pull = self.vjp(run, [w.value for w in weights])
        outer.state_mapping.update(assigned)
        return pull([jnp.ones_like(loss)]), rest

    def apply(
        self, optimizer: KerasOptimizer, gradients: list[Any], weights: list[KerasVariable]
    ) -> None:
        """Use the stateless update, since no other can be traced under loss scaling."""
        known = getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables
        given = dict(zip(map(id, weights), gradients, strict=True))
        state, values = ([v.value for v in group] for group in (optimizer.variables, known))
        new = optimizer.stateless_apply(state, [given.get(id(w)) for w in known], values)
        for variable, value in zip([*known, *optimizer.variables], [*new[0], *new[1]], strict=True):
            variable.assign(value)

    def run_once(self, model: KerasModel, function: Callable[..., Any], *args: Any) -> list[Any]:
        compiles = model.jit_compile and not model.run_eagerly
        return [(jax.jit(function) if compiles else function)(*args)]
