"""Sums across TensorFlow's replicas or torch's processes."""

from typing import Any

from safelayers.frameworks import Tensor, internals, introspection, keras, native, ops, stack
from safelayers.guarding import context
from safelayers.guarding.dry_runs import in_dry_run


def _model() -> Any:
    """Outside a step, one of torch's processes may be calling a loss alone."""
    step = context.current().step
    return None if step is None or step.predicting else step.model


def count() -> int:
    """How many replicas run this code side by side."""
    replicas = native.replicas(_model())
    return 1 if replicas == 1 or in_dry_run() else replicas


def keras_divisor() -> int:
    """What Keras divides a loss by."""
    return count() if native.adds_up_gradients else 1


def total(x: Tensor) -> Tensor:
    """The sum of `x` over the replicas. With several of them, no gradient passes."""
    if count() == 1:
        return x
    model = _model() or stack.stepping_model("train_step", "test_step")
    if native.adds_up_gradients and isinstance(model, keras.Model):
        for layer in introspection.layers_in(model):
            internals.keep_losses_apart(layer)
    return native.replica_sum(x, model)


def part(mean: Tensor, share: Tensor | None) -> Tensor:
    """This replica's part of the global mean. One with no rows has a mean of NaN."""
    return mean if share is None else ops.where(share > 0, mean, 0.0) * ops.cast(share, mean.dtype)


def global_loss(part: Tensor, reduction: str | None) -> Tensor:
    """What a Keras loss must return, given this replica's part of the global loss.

    The value is the global loss, so logs agree however Keras averages them. The gradient is the
    part's, scaled to undo the weight that the caller will give to this replica.
    """
    replicas = count()
    if replicas == 1:
        return part
    share, compiled = context.current().replica_share, context.current().is_compiled_loss
    slope = (
        part * replicas if share is None else ops.divide_no_nan(part, ops.cast(share, part.dtype))
    )
    loss = total(part) + (slope - ops.stop_gradient(slope))
    caller_divides = (internals.divides_mean_losses and reduction == "sum_over_batch_size") or (
        share is not None and not compiled
    )
    return loss if caller_divides else loss / keras_divisor()
