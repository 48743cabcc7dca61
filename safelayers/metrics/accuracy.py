"""One accuracy for every task and head."""

from typing import Any

from safelayers.frameworks import keeping_weights, native, ops, register
from safelayers.frameworks.parts import HigherIsBetter, refuse_other_generation
from safelayers.guarding import faults
from safelayers.metrics.ratio import Ratio
from safelayers.reading.tasks import Reader


@register
class AutoAccuracy(HigherIsBetter, Ratio):
    """Accuracy over real positions, with labels and outputs read as `AutoCrossentropy` reads them.

    It takes the same shapes and arguments. In a compiled model, those left at None are taken from
    the same output's `AutoCrossentropy`. Multi-label accuracy is per label, and a soft target
    counts as its likeliest class. It counts exactly, whatever `dtype` is.

    >>> float(AutoAccuracy()([1, 1, 0, 1], [0.2, 0.4, -1.0, 2.0]))
    1.0
    >>> float(AutoAccuracy(ignore_class=255)([0, 255], [[3.0, 1.0], [3.0, 1.0]]))
    1.0
    """

    def __init__(
        self,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int = -1,
        name: str = "accuracy",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, ("right", "count"))
        self.reader = Reader.of("AutoAccuracy", task, from_logits, ignore_class, axis)

    @native.uncompiled
    @keeping_weights()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        reading = self.reader.read_for_metric(y_true, y_pred, sample_weight, order_only=True)
        logits, targets = reading.logits, reading.targets
        unreadable = ops.isnan(logits)
        if reading.has_classes:
            truth = targets if reading.task == "sparse" else ops.argmax(targets, -1)
            hits = ops.equal(ops.argmax(logits, -1), truth)
            unreadable = ops.any(unreadable, -1)
        else:
            hits = ops.equal(logits > 0, targets > 0.5)
        hits = hits & reading.scored
        if reading.weights is None:  # in integers, since one batch may hold more than 2^24
            right, count = (ops.sum(ops.cast(x, "int32")) for x in (hits, reading.scored))
        else:
            right, count = (
                ops.sum(ops.where(x, reading.weights, 0.0)) for x in (hits, reading.scored)
            )
        fault = faults.either(reading.fault, ops.any(unreadable & reading.scored))
        self.add(faults.poison(ops.cast(right, "float32"), fault), ops.cast(count, "float32"))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self.reader.config()}
