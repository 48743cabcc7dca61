"""This module compares what reaches a `BatchNormalization` with its moving statistics."""

import numpy as np

from safelayers.checks.forward_pass import ForwardPass, LayerRecord
from safelayers.frameworks import keras
from safelayers.guarding import snapshots


class BatchNormCall:
    """This is one call of such a layer. Its arrays are (samples, positions, channels)."""

    def __init__(self, call: LayerRecord) -> None:
        self.call, self.layer = call, call.layer
        self.moving_mean, self.moving_variance = (
            snapshots.read(v).ravel() for v in (self.layer.moving_mean, self.layer.moving_variance)
        )

    def _by_channel(self, values: np.ndarray) -> np.ndarray:
        axes = np.ravel(self.layer.axis) % values.ndim
        moved = np.moveaxis(values, axes, range(-len(axes), 0))
        return moved.reshape(1 if 0 in axes else len(values), -1, len(self.moving_mean))

    @property
    def x(self) -> np.ndarray:
        return self._by_channel(self.call.x)

    @property
    def is_trained(self) -> bool:
        """Tell whether the statistics have left the 0 and the 1 that they begin with."""
        return bool(np.abs([self.moving_mean, self.moving_variance - 1]).max(initial=0) > 0.05)

    @property
    def uses_moving_statistics(self) -> bool:
        """Tell whether the layer ran in inference, as it does if frozen or told to."""
        layer = self.layer
        if not layer.trainable:
            return True
        gamma = snapshots.read(layer.gamma).ravel() if layer.scale else 1
        beta = snapshots.read(layer.beta).ravel() if layer.center else 0
        x, y = self.x[:64, :64], self._by_channel(self.call.y)[:64, :64]
        expected = (x - self.moving_mean) / np.sqrt(self.moving_variance + layer.epsilon)
        rounding = 2e-2 if "float16" in str(layer.compute_dtype) else 2e-3
        return bool(np.any(gamma)) and np.allclose(y, expected * gamma + beta, rounding, rounding)


def calls_in(result: ForwardPass) -> list[BatchNormCall]:
    kind = keras.layers.BatchNormalization
    return [BatchNormCall(call) for call in result.calls if isinstance(call.layer, kind)]
