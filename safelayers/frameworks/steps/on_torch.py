"""Steps on torch, which run eagerly, in one process or under `DistributedDataParallel`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safelayers.frameworks import replicas
from safelayers.frameworks.config import keras
from safelayers.frameworks.steps import common
from safelayers.frameworks.steps.common import Step, Task
from safelayers.frameworks.traces import setting


class _WholeStep(functools.partial[Any]):
    """Given to the model in place of its inputs, since DDP sums only what passed through it."""


def _ddp(model: Any) -> Any:
    """The wrapper that Keras makes, from 3.16, once `torch.distributed` is initialised."""
    return getattr(model, "ddp_model", None)


class Stepper(common.Stepper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _WholeStep):
            return args[0]()
        return super().__call__(*args, **kwargs)

    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        forward = _WholeStep(self._safe_total_loss, x, y, sample_weight, True)
        loss, y_pred = forward() if _ddp(self) is None else _ddp(self)(forward)
        self.zero_grad()
        if weights := self.trainable_weights:
            if loss.requires_grad:
                # Each process has its part of the loss, and DDP will average their gradients.
                whole = loss if replicas.count() == 1 else loss * replicas.count()
                self.optimizer.scale_loss(whole).backward()
            with torch.no_grad():
                self.optimizer.apply([w.value.grad for w in weights], weights)
        return self.compute_metrics(x, y, y_pred, sample_weight)


class Keeper(common.Keeper):
    guarded = torch.compiler.disable(common.Keeper.guarded)

    def run(self, step: Step, task: Task, method: Callable[[], Any]) -> Any:
        ddp = None if task is Task.PREDICT else _ddp(self.model)
        # A hand-written step may change state that we cannot put back, so it stops on the spot;
        # unless other processes would then wait for it in vain.
        step.ledger.patient = ddp is not None or common.has_stock_step(self.model, task)
        with setting(replicas.group, None if ddp is None else ddp.process_group):
            return super().run(step, task, method)
