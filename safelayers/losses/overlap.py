"""This module defines the soft Dice loss, for every task and head."""

from typing import Any

from safelayers.frameworks import Tensor, ops, register
from safelayers.guarding import replicas
from safelayers.losses.base import SafeLoss, Terms
from safelayers.reading.label_reader import LabelReader
from safelayers.reading.log_softmax import shifted

# With this, a class which is neither there nor predicted scores 1, and padding alone costs nothing.
_EPSILON = 1e-7


@register
class AutoDice(SafeLoss):
    """One minus each class's soft Dice over the batch's real positions, averaged over the classes.

    A class's Dice is `2 sum(p y) / (sum(p) + sum(y))`, with each position counted by its sample
    weight. One unit is one class. The arguments are those of `AutoCrossentropy`.

    Examples:
        >>> round(float(AutoDice()([1, 1, 0, 0], [0.75, 0.75, 0.25, 0.25])), 3)
        0.25
    """

    def __init__(
        self,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int = -1,
        name: str | None = "auto_dice",
        dtype: Any = None,
    ) -> None:
        super().__init__("sum_over_batch_size", name, dtype)
        self.reader = LabelReader.of(
            "AutoDice", task, from_logits, ignore_class, -1 if axis is None else axis
        )

    def terms(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Terms:
        reading = self.reader.read(y_true, y_pred, sample_weight)
        logits, targets, scored = self.widened(reading.logits), reading.targets, reading.scored
        weights = ops.cast(scored, logits.dtype)
        if reading.weights is not None:
            weights = ops.where(scored, ops.cast(reading.weights, logits.dtype), 0.0)
        if reading.task != "multilabel":
            scored, weights = scored[..., None], weights[..., None]
        if reading.task == "binary":
            logits, targets = logits[..., None], targets[..., None]
        logits = ops.where(scored, logits, 0.0)
        if reading.has_classes:
            powers = ops.exp(shifted(logits))
            p = powers / ops.sum(powers, -1, keepdims=True)
        else:
            p = ops.sigmoid(logits)
        if reading.task == "sparse":
            targets = ops.equal(targets[..., None], ops.arange(p.shape[-1], dtype="int32"))
        true = weights * ops.cast(targets, p.dtype)
        both, either = _over_the_batch(true * p), _over_the_batch(true + weights * p)
        loss = 1 - ops.mean((2 * both + _EPSILON) / (either + _EPSILON))
        return Terms(loss, ops.ones_like(loss, "bool"), None, reading.fault)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self.reader.config()}
        del config["reduction"]
        return config


def _over_the_batch(x: Tensor) -> Tensor:
    """Return each class's sum over all replicas.

    The mean of their losses divides the gradient again.
    """
    x = ops.sum(ops.reshape(x, (-1, x.shape[-1])), 0)
    count = replicas.count()
    return x if count == 1 else replicas.total(x) + count * (x - ops.stop_gradient(x))
