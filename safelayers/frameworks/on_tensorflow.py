"""This module implements the primitives on TensorFlow. `interface.py` says what each does."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras as keras3
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from safelayers.frameworks.config import KerasModel, KerasVariable, Tensor, Tensors
from safelayers.frameworks.history import of_tensorflow
from safelayers.frameworks.interface import (
    Framework,
    Objective,
    Pullback,
    on_tensors,
    refuse_second_derivative,
)
from safelayers.frameworks.patching import wrap_method


class Native(Framework):
    is_tensorflow = True
    variable_writers = (
        *Framework.variable_writers,
        *(
            (cls, name)
            for cls in (BaseResourceVariable, ResourceVariable)
            for name in vars(cls)
            if name.startswith(("assign", "scatter_", "batch_scatter_"))
        ),
    )
    adds_up_gradients = True
    node_of = staticmethod(of_tensorflow.node_of)

    def has_values(self, x: Any) -> bool:
        return not tf.is_symbolic_tensor(x)

    def row_max(self, x: Tensor) -> Tensor:
        return tf.reduce_max(x, -1, keepdims=True)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(x, indices, batch_dims=len(x.shape) - 1)

    def segment_sum(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        return tf.math.unsorted_segment_sum(values, indices, size)

    def add_to(self, x: Tensor, index: Tensors, values: Tensor) -> Tensor:
        places = tf.stack([tf.broadcast_to(part, tf.shape(values)) for part in index], -1)
        return tf.tensor_scatter_nd_add(x, places, values)

    def likeliest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.in_xla():
            return super().likeliest(x)

        def better(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
            keeps = (a > b) | tf.math.is_nan(a)
            return tf.where(keeps, a, b), tf.where(keeps | (tf.equal(a, b) & (i < j)), i, j)

        # This argmax keeps its maximum, which spares a second pass to look for NaN.
        ids = tf.broadcast_to(tf.range(tf.shape(x)[-1]), tf.shape(x))
        start = [tf.constant(-math.inf, x.dtype), tf.constant(0)]
        reducer = tf.function(better, autograph=False).get_concrete_function(*start, *start)
        best = xla.variadic_reduce([tf.stop_gradient(x), ids], start, [len(x.shape) - 1], reducer)
        values, ids = (tf.ensure_shape(part, x.shape[:-1]) for part in best)
        return ids, tf.math.is_nan(values)

    def scan(
        self, step: Any, state: Tensors, inputs: Tensors, reverse: bool = False
    ) -> tuple[Tensors, Tensors]:
        length = tf.shape(inputs[0])[0]
        # One spare step, which the compiler drops, gives the dtypes and shapes of the outputs.
        _, samples = step(state, [tf.zeros(tf.shape(x)[1:], x.dtype) for x in inputs])
        arrays = [tf.TensorArray(x.dtype, length, element_shape=x.shape) for x in samples]

        def body(count: Tensor, state: Tensors, arrays: list[Any]) -> tuple[Any, ...]:
            index = length - 1 - count if reverse else count
            after, outputs = step(state, [tf.gather(x, index) for x in inputs])
            after = tuple(tf.ensure_shape(x, y.shape) for x, y in zip(after, state, strict=True))
            arrays = [array.write(index, x) for array, x in zip(arrays, outputs, strict=True)]
            return count + 1, after, arrays

        start = 0, tuple(state), arrays
        _, state, arrays = tf.while_loop(
            lambda count, *_: count < length, body, start, maximum_iterations=length
        )
        return state, [array.stack() for array in arrays]

    def pad_for_reuse(self, x: Tensor, axis: int, value: Any) -> Tensor:
        """Outside XLA, pad an axis whose size varies to one of four sizes for each power of 2."""
        if self.in_xla() or (x.shape[axis] is not None and not tf.executing_eagerly()):
            return x
        size = tf.shape(x)[axis]
        octave = tf.floor(self.ops.log2(tf.cast(tf.maximum(size, 32), "float32")))
        unit = 2 ** (tf.cast(octave, "int32") - 2)
        widths = [(0, -size % unit if i == axis else 0) for i in range(len(x.shape))]
        return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))

    def current_trace(self) -> Any:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def trace_of(self, x: Tensor) -> Any:
        return x.graph

    def in_xla(self) -> bool:
        return GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def specialised(**settings: Any) -> Callable[..., Any]:
            return tf.function(
                lambda *tensors: function(*tensors, **settings), jit_compile=True, autograph=False
            )

        @functools.wraps(function)
        def run(*tensors: Tensor, **settings: Any) -> Any:
            if self.in_xla():
                return function(*tensors, **settings)
            return specialised(**settings)(*tensors)

        return run

    def by_platform(self, on_cpu: Any, on_accelerator: Any, *tensors: Tensor) -> Any:
        # A graph's operation names a device only under `tf.device`. Else it goes to the best one.
        kind = tf.DeviceSpec.from_string(tf.identity(tensors[0]).device).device_type
        kinds = {kind} if kind else {x.device_type for x in tf.config.list_logical_devices()}
        return (on_cpu if kinds == {"CPU"} else on_accelerator)(*tensors)

    def assert_in_graph(self, found: Tensor, describe: Any, evidence: Any) -> Tensor:
        def fail() -> Tensor:
            values = [self.ops.cast(value, "float64") for value in evidence()]
            text = tf.numpy_function(lambda *v: describe(*map(float, v)), values, tf.string)
            with tf.control_dependencies([tf.debugging.Assert(~found, [text])]):
                return tf.identity(found)

        return found if self.in_xla() else tf.cond(found, fail, lambda: found)

    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        specs = on_tensors(spec_of, data)
        with keras3.StatelessScope():
            tf.function(function, autograph=False).get_concrete_function(*specs)

    def inlining_functions(self) -> contextlib.AbstractContextManager[None]:
        def inline(function: Function, _: object, /, *args: Any, **kwargs: Any) -> Any:
            return function.python_function(*args, **kwargs)

        return wrap_method([Function], inline, "__call__")

    def vjp(self, function: Any, inputs: Tensors) -> tuple[list[Tensor], Any, Pullback]:
        # The tape watches copies, so that what `function` captures from outside is constant.
        copies = [tf.identity(x) for x in inputs]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(copies)
            outputs, rest = function(copies)

        def pullback(cotangents: Tensors) -> list[Tensor | None]:
            gradients = tape.gradient(outputs, copies, list(cotangents))
            return [None if g is None else tf.convert_to_tensor(g) for g in gradients]

        return outputs, rest, pullback

    def with_gradient(self, forward: Any, backward: Any, x: Tensor, *constants: Tensor) -> Tensor:
        @tf.custom_gradient
        def run(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            value, saved = forward(tf.stop_gradient(x), *constants)

            @tf.custom_gradient
            def gradient(upstream: Tensor, x: Tensor) -> tuple[Tensor, Callable[..., Any]]:
                inputs = map(tf.stop_gradient, (upstream, x))
                return backward(*inputs, *constants, *saved), refuse_second_derivative

            return value, lambda upstream: gradient(tf.convert_to_tensor(upstream), x)

        return run(x)

    def with_gradients(self, function: Any, inputs: Tensors, *constants: Tensor) -> Tensor:
        # Even with no tape, a graph may be differentiated from outside.
        taped = could_possibly_record()

        def evaluate(inputs: Tensors, wanted: bool) -> tuple[Tensor, Tensors]:
            stopped = map(tf.stop_gradient, inputs)
            return function(*stopped, *constants, wanted=(wanted,) * len(inputs))

        @tf.custom_gradient
        def run(*inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensors]]:
            value, gradients = evaluate(inputs, taped)

            @tf.custom_gradient
            def input_gradients(
                upstream: Tensor, *inputs: Tensor
            ) -> tuple[Tensors, Callable[..., Any]]:
                pairs = zip(gradients or evaluate(inputs, True)[1], inputs, strict=True)
                return [tf.cast(upstream * g, x.dtype) for g, x in pairs], refuse_second_derivative

            return value, lambda upstream: input_gradients(upstream, *inputs)

        return run(*map(tf.convert_to_tensor, inputs))  # A variable must be read outside `run`.

    def with_row_gradients(
        self, value: Any, backward: Any, x: Tensor, *constants: Tensor
    ) -> Tensor:
        def run(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            return value(x, *constants), lambda up: backward(
                tf.convert_to_tensor(up), x, *constants
            )

        return tf.custom_gradient(run)(x) if self.in_xla() else value(x, *constants)

    def gradient_hook(
        self, like: Tensor, anchor: Tensor, on_gradient: Callable[[Tensor], None]
    ) -> Tensor:
        zeros = tf.zeros_like(like)

        def backward(gradient: Any) -> list[None]:
            on_gradient(tf.convert_to_tensor(gradient))
            return [None]

        return tf.custom_gradient(lambda _: (tf.identity(zeros), backward))(anchor)

    def gradients(
        self, objective: Objective, weights: Sequence[KerasVariable]
    ) -> tuple[list[Any], Any]:
        watched = [w._value if isinstance(w, keras3.Variable) else w for w in weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            loss, rest = objective()
        return tape.gradient(loss, watched), rest

    def run_once(self, model: KerasModel, function: Callable[..., Any], *args: Any) -> list[Any]:
        if model.run_eagerly:  # This is then one replica's thread, which must not wait for others.
            return [function(*args)] if self.replicas() == 1 else []
        strategy = model.distribute_strategy
        if model.jit_compile:
            function = tf.function(function, jit_compile=True)
        on_each = tf.function(lambda *args: strategy.run(function, args))
        return list(strategy.experimental_local_results(on_each(*args)))

    def descend(self, model: KerasModel, objective: Objective) -> Any:
        """Let the tape watch every variable, since the step may create the weights."""
        with tf.GradientTape() as tape:
            loss, rest = objective()
            if loss is None:
                return rest
            loss = model.optimizer.scale_loss(loss)
        if weights := model.trainable_weights:
            model.optimizer.apply(tape.gradient(loss, weights), weights)
        return rest

    def is_variable(self, x: Any) -> bool:
        return issubclass(type(x), tf.Variable) or super().is_variable(x)

    def local_variable(self, variable: KerasVariable) -> Any:
        if isinstance(variable, keras3.Variable):
            variable = variable._value
        elif hasattr(variable, "_cast_dtype"):  # tf_keras wraps a variable under mixed precision.
            variable = variable._variable
        mirrored = isinstance(variable, tf.distribute.DistributedValues)
        return variable._get() if mirrored else variable

    def read(self, variable: KerasVariable) -> Tensor:
        return self.local_variable(variable).read_value()

    def read_in(self, trace: Any, variable: KerasVariable) -> Tensor:
        with tf.init_scope() if trace is None else trace.as_default():
            return self.read(variable)

    def rollback_if(
        self, stop: Tensor, variables: Sequence[KerasVariable], before: Tensors
    ) -> None:
        """Use `where` under XLA, which fuses it with the update, and else a branch.

        In a plain graph, `where` would copy every variable in every step.
        """

        def assign() -> None:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)

        if self.in_xla() or self.replicas() > 1:  # Replicas cannot write inside a branch.
            super().rollback_if(stop, variables, before)
        elif variables:
            tf.cond(stop, assign, lambda: None)

    def touched(self, variable: KerasVariable, gradient: Any) -> Any:
        sparse = isinstance(gradient, tf.IndexedSlices) and variable.constraint is None
        if not sparse or self.in_xla() or self.replicas() > 1:
            return variable
        return _Rows(self.local_variable(variable), gradient.indices)

    def replicas(self, model: KerasModel | None = None) -> int:
        if tf.distribute.in_cross_replica_context():
            return 1
        return tf.distribute.get_strategy().num_replicas_in_sync

    def replica_sum(self, x: Tensor, model: KerasModel) -> Tensor:
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.stop_gradient(x))

    def in_replica(self) -> bool:
        return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()

    def replica_index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group


def spec_of(x: Any) -> Any:
    if isinstance(x, keras3.KerasTensor):
        return tf.TensorSpec(x.shape, x.dtype)
    return x if isinstance(x, tf.TypeSpec) else tf.type_spec_from_value(x)


class _Rows:
    """This acts as a variable that holds only the rows of a table which a batch has used."""

    def __init__(self, table: KerasVariable, indices: Tensor) -> None:
        self.table, self.indices = table, indices

    def read_value(self) -> Tensor:
        return tf.gather(self.table, self.indices)

    def assign(self, rows: Tensor) -> None:
        self.table.scatter_update(tf.IndexedSlices(rows, self.indices))
