"""Sums across TensorFlow's replicas or torch's processes. JAX's arrays are global already."""

import collections
import threading
from contextvars import ContextVar
from typing import Any

from safelayers.frameworks.calls import layers_in
from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, keras, ops
from safelayers.frameworks.stack import frames
from safelayers.frameworks.traces import rehearsing

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "torch":
    import torch.distributed

# torch's process group, during a guarded step. Elsewhere one process may be calling a loss alone.
group: ContextVar[Any] = ContextVar("group", default=None)
# This replica's part of the global batch, while a SafeModel weighs its losses by that.
share: ContextVar[Tensor | None] = ContextVar("share", default=None)
# Whether the loss is called for `compute_loss`, where Keras expects it divided among replicas.
in_compiled_loss: ContextVar[bool] = ContextVar("in_compiled_loss", default=False)


def count() -> int:
    """How many replicas run this code side by side."""
    if group.get() is not None and not rehearsing():
        return group.get().size()
    if FRAMEWORK != "tensorflow" or rehearsing() or tf.distribute.in_cross_replica_context():
        return 1
    return tf.distribute.get_strategy().num_replicas_in_sync


def keras_divisor() -> int:
    """What Keras divides a loss by: TensorFlow sums the gradients, and torch averages them."""
    return count() if FRAMEWORK == "tensorflow" else 1


class _PerThread(threading.local, collections.UserList[Tensor]):
    def __init__(self) -> None:
        self.data = []

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def _keep_added_losses_apart() -> None:
    """Replicas are threads that take turns at each sum, and in Keras 3 they share `add_loss`."""
    steps = (f for f in frames() if f.f_code.co_name in ("train_step", "test_step"))
    model = next((frame.f_locals.get("self") for frame in steps), None)
    if LEGACY or not isinstance(model, keras.Model):
        return
    for layer in layers_in(model):
        if not isinstance(layer._losses, _PerThread):
            losses = _PerThread()
            losses.extend(layer._losses)
            vars(layer)["_losses"] = losses


def total(x: Tensor) -> Tensor:
    """The sum of `x` over the replicas. With several of them, no gradient passes."""
    if count() == 1:
        return x
    if FRAMEWORK == "torch":
        x = x.detach().clone()
        torch.distributed.all_reduce(x, group=group.get())
        return x
    _keep_added_losses_apart()
    return tf.distribute.get_replica_context().all_reduce("SUM", tf.stop_gradient(x))


def gather(row: Tensor) -> Tensor:
    """Every replica's vector, as the rows of a matrix."""
    mine = tf.distribute.get_replica_context().replica_id_in_sync_group
    return total(ops.where(ops.equal(ops.arange(count()), mine)[:, None], row[None], 0.0))


def earliest(fault: tuple[int, str] | None) -> tuple[int, str] | None:
    """The first of all processes' faults, which is the cause: the others may see only its NaN."""
    if count() == 1 or not total(ops.convert_to_tensor(float(fault is not None))):
        return fault
    faults: list[Any] = [None] * count()
    torch.distributed.all_gather_object(faults, fault, group=group.get())
    return min(filter(None, faults))


def global_loss(part: Tensor, reduction: str | None) -> Tensor:
    """What a Keras loss must return, given this replica's part of the global loss.

    The value is the global loss, so logs agree however Keras averages them. The gradient is the
    part's, scaled to undo the weight that the caller will give to this replica.
    """
    replicas = count()
    if replicas == 1:
        return part
    weight = share.get()
    slope = (
        part * replicas if weight is None else ops.divide_no_nan(part, ops.cast(weight, part.dtype))
    )
    loss = total(part) + (slope - ops.stop_gradient(slope))
    caller_divides = (LEGACY and reduction == "sum_over_batch_size") or (
        weight is not None and not in_compiled_loss.get()
    )
    return loss if caller_divides else loss / keras_divisor()
