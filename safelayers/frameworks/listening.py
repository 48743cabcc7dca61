"""Hearing the gradient at a tensor in the middle of a step, from the backward pass itself."""

from collections.abc import Callable
from typing import Any

from safelayers.frameworks.config import FRAMEWORK, Tensor, ops
from safelayers.frameworks.errors import SafeLayersError

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

    class _Listener(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, anchor: Tensor, like: Tensor, hear: Any) -> Tensor:
            context.hear = hear
            return torch.zeros_like(like)

        @staticmethod
        def backward(context: Any, slope: Tensor) -> tuple[None, None, None]:
            context.hear(slope.detach())
            return None, None, None


def listener(like: Tensor, anchor: Tensor, hear: Callable[[Tensor], None]) -> Tensor:
    """Zeros to add to `like`. A gradient with respect to `anchor` hands theirs to `hear`.

    They hang on `anchor`, so that this works behind frozen layers too, and leave its gradient be.
    """
    if FRAMEWORK == "torch":
        return _Listener.apply(anchor, like.detach(), hear)
    if FRAMEWORK == "tensorflow":
        zeros = tf.zeros_like(like)

        def backward(slope: Any) -> list[None]:
            hear(tf.convert_to_tensor(slope))
            return [None]

        return tf.custom_gradient(lambda _: (tf.identity(zeros), backward))(anchor)
    shape, dtype = like.shape, like.dtype

    def pull(_: None, slope: Tensor) -> tuple[None]:
        hear(slope)
        return (None,)

    function = jax.custom_vjp(lambda _: ops.zeros(shape, dtype))
    function.defvjp(lambda _: (ops.zeros(shape, dtype), None), pull)
    return function(anchor)


def with_backward_pass(forward: Callable[[Tensor], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
    """`loss, rest = forward(anchor)`, and a backward pass for its listeners alone."""
    anchor = ops.zeros((), "float32")
    if FRAMEWORK == "jax":
        try:
            loss, pull, rest = jax.vjp(forward, anchor, has_aux=True)
        except SafeLayersError:
            raise
        except ValueError:  # a callback to the host, say, has no derivative
            return forward(None)
        _attempt(lambda: pull(ops.ones_like(loss)))
    elif FRAMEWORK == "tensorflow":
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(anchor)
            loss, rest = forward(anchor)
        _attempt(lambda: tape.gradient(loss, anchor))
    else:
        with torch.enable_grad():
            loss, rest = forward(anchor.requires_grad_())
            _attempt(lambda: torch.autograd.grad(loss, anchor, allow_unused=True))
    return loss, rest


def _attempt(backward: Callable[[], Any]) -> None:
    """What a model does only in inference, such as a search, need have no gradient."""
    try:
        backward()
    except SafeLayersError:
        raise
    except (ValueError, LookupError, RuntimeError, NotImplementedError):
        pass
