"""Steps on torch, where a fault raises before the optimizer acts."""

from typing import Any

import torch

from safelayers.backend.config import keras
from safelayers.backend.steps import common


class Stepper(common.Stepper):
    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        loss, y_pred = self.total_loss(x, y, sample_weight, True)
        self.zero_grad()
        if weights := self.trainable_weights:
            if loss.requires_grad:
                self.optimizer.scale_loss(loss).backward()
            with torch.no_grad():
                self.optimizer.apply([w.value.grad for w in weights], weights)
        return self.compute_metrics(x, y, y_pred, sample_weight)


class Keeper(common.Keeper):
    guarded = torch.compiler.disable(common.Keeper.guarded)
