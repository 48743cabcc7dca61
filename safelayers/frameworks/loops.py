"""Loops and hand-written gradients that compile on every framework, with sizes unknown too."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from safelayers.frameworks.config import FRAMEWORK, Tensor, ops
from safelayers.frameworks.errors import SafeLayersError
from safelayers.frameworks.tensors import in_tensorflow_xla

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

Tensors = Sequence[Tensor]


def scan(
    step: Callable[[Any, Any], tuple[Tensors, Tensors]],
    state: Tensors,
    inputs: Tensors,
    reverse: bool = False,
) -> tuple[Tensors, Tensors]:
    """Run `state, outputs = step(state, slices)` along axis 0. All three are tuples of tensors.

    `keras.ops.scan` wants outputs that look like the state, and a static length.
    """
    if FRAMEWORK == "jax":
        return jax.lax.scan(step, state, inputs, reverse=reverse)
    if FRAMEWORK == "torch":
        rows = []
        for slices in list(zip(*inputs, strict=True))[:: -1 if reverse else 1]:
            state, outputs = step(state, slices)
            rows.append(outputs)
        return state, [torch.stack(x) for x in zip(*rows[:: -1 if reverse else 1], strict=True)]

    length = tf.shape(inputs[0])[0]
    # One spare step, which the compiler drops, gives the dtypes and shapes of the outputs.
    _, samples = step(state, [tf.zeros(tf.shape(x)[1:], x.dtype) for x in inputs])
    arrays = [tf.TensorArray(x.dtype, length, element_shape=x.shape) for x in samples]

    def body(count: Tensor, state: Tensors, arrays: list[Any]) -> tuple[Any, ...]:
        index = length - 1 - count if reverse else count
        after, outputs = step(state, [tf.gather(x, index) for x in inputs])
        after = tuple(tf.ensure_shape(x, old.shape) for x, old in zip(after, state, strict=True))
        return count + 1, after, [a.write(index, x) for a, x in zip(arrays, outputs, strict=True)]

    _, state, arrays = tf.while_loop(
        lambda count, *_: count < length, body, (0, tuple(state), arrays), maximum_iterations=length
    )
    return state, [array.stack() for array in arrays]


def with_gradient(
    forward: Callable[..., tuple[Tensor, Tensors]],
    backward: Callable[..., Tensor],
    x: Tensor,
    *constants: Tensor,
) -> Tensor:
    """The value of `value, saved = forward(x, *constants)`.

    Its gradient with respect to `x` is `backward(upstream, x, *constants, *saved)`. Only JAX can
    differentiate that again; the others raise, rather than take `saved` for a constant.
    """
    if FRAMEWORK == "torch":
        return _WithGradient.apply(forward, backward, x, *constants)
    if FRAMEWORK == "tensorflow":

        @tf.custom_gradient
        def run(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            value, saved = forward(tf.stop_gradient(x), *constants)

            @tf.custom_gradient
            def slope(upstream: Tensor, x: Tensor) -> tuple[Tensor, Callable[..., Any]]:
                inputs = map(tf.stop_gradient, (upstream, x))
                return backward(*inputs, *constants, *saved), _refuse_second_derivative

            return value, lambda upstream: slope(tf.convert_to_tensor(upstream), x)

        return run(x)

    def save(*inputs: Tensor) -> tuple[Tensor, Tensors]:
        value, saved = forward(*inputs)
        return value, (*inputs, *saved)

    function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    function.defvjp(save, lambda saved, up: (backward(up, *saved), *[None] * len(constants)))
    return function(x, *constants)


def with_row_slopes(
    value: Callable[..., Tensor], slope: Callable[..., Tensor], x: Tensor, *constants: Tensor
) -> Tensor:
    """`value(x, *constants)`, a number for each row of `x`, with a gradient that XLA fuses whole.

    That is `slope(upstream, x, *constants)`, which can itself be differentiated. It works from `x`
    alone, so without XLA to share that work, the framework's own gradient is the faster.
    """
    if in_tensorflow_xla():
        return tf.custom_gradient(
            lambda x: (
                value(x, *constants),
                lambda upstream: slope(tf.convert_to_tensor(upstream), x, *constants),
            )
        )(x)
    if FRAMEWORK != "jax":
        return value(x, *constants)

    def with_tangent(inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
        rows = value(*inputs)
        return rows, ops.sum(slope(ops.ones_like(rows), *inputs) * tangents[0], -1)

    function = jax.custom_jvp(value)
    function.defjvp(with_tangent)
    return function(x, *constants)


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise SafeLayersError(
        f"The gradient of the CTC loss is being differentiated, which {FRAMEWORK} cannot do. "
        "Put ops.stop_gradient round that gradient, or use KERAS_BACKEND=jax."
    )


if FRAMEWORK == "torch":

    class _WithGradient(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *inputs: Tensor) -> Tensor:
            value, saved = forward(*inputs)
            context.rule = backward
            context.save_for_backward(*inputs, *saved)
            return value

        @staticmethod
        def backward(context: Any, upstream: Tensor) -> tuple[Any, ...]:
            gradient = _Slope.apply(context.rule, upstream, *context.saved_tensors)
            return None, None, gradient, *[None] * (len(context.needs_input_grad) - 3)

    class _Slope(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, rule: Any, *inputs: Tensor) -> Tensor:
            return rule(*inputs)

        backward = staticmethod(_refuse_second_derivative)


def pad_for_reuse(x: Tensor, axis: int, value: Any) -> Tensor:
    """Lengthen an axis to one of four sizes an octave, where each size would compile anew.

    That is in TensorFlow without XLA, whose users expect varying lengths to cost nothing.
    """
    if FRAMEWORK != "tensorflow" or in_tensorflow_xla():
        return x
    if x.shape[axis] is not None and not tf.executing_eagerly():
        return x
    size = tf.shape(x)[axis]
    octave = ops.floor(ops.log2(tf.cast(tf.maximum(size, 32), "float32")))
    unit = 2 ** (tf.cast(octave, "int32") - 2)
    widths = [(0, -size % unit if i == axis else 0) for i in range(len(x.shape))]
    return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))
