"""These functions sum across TensorFlow's replicas or torch's processes."""

from safelayers.frameworks import (
    KerasModel,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    ops,
    stack,
)
from safelayers.guarding import context
from safelayers.guarding.dry_runs import in_dry_run


def _model() -> KerasModel | None:
    """Return the model whose step of training or testing is running, or None.

    Outside such a step, one of torch's processes may be calling a loss alone.
    """
    step = context.current().step
    return None if step is None or step.predicting else step.model


def count() -> int:
    """Return how many replicas run this code side by side."""
    replicas = native.replicas(_model())
    return 1 if replicas == 1 or in_dry_run() else replicas


def keras_divisor() -> int:
    """Return the number by which Keras divides a loss to share it among the replicas."""
    return count() if native.adds_up_gradients else 1


def total(x: Tensor) -> Tensor:
    """Return the sum of `x` over the replicas. With several of them, no gradient passes."""
    if count() == 1:
        return x
    model = _model() or stack.stepping_model("train_step", "test_step")
    if native.adds_up_gradients and isinstance(model, keras.Model):
        for layer in introspection.layers_in(model):
            internals.keep_losses_apart(layer)
    return native.replica_sum(x, model)


def part(mean: Tensor, share: Tensor | None) -> Tensor:
    """Return this replica's part of the global mean.

    It is 0, not NaN, if the replica has no rows.
    """
    return mean if share is None else ops.where(share > 0, mean, 0.0) * ops.cast(share, mean.dtype)


def global_loss(part: Tensor, reduction: str | None) -> Tensor:
    """Return the value for a Keras loss to give, from this replica's part of the global loss.

    The value is the global loss, so logs agree however Keras averages them. The gradient is the
    part's, scaled to undo the weight that the caller will give to this replica.
    """
    replicas = count()
    if replicas == 1:
        return part
    share, compiled = context.current().replica_share, context.current().is_compiled_loss
    rescaled = (
        part * replicas if share is None else ops.divide_no_nan(part, ops.cast(share, part.dtype))
    )
    loss = total(part) + (rescaled - ops.stop_gradient(rescaled))
    caller_divides = (internals.divides_mean_losses and reduction == "sum_over_batch_size") or (
        share is not None and not compiled
    )
    return loss if caller_divides else loss / keras_divisor()
