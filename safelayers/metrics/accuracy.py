"""This module defines one accuracy for every task and head."""

from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import native, register, restore_weights_on_error
from safelayers.frameworks.base_classes import HigherIsBetter, refuse_other_generation
from safelayers.inputs.structures import is_count
from safelayers.metrics.ratio import Ratio
from safelayers.reading.correct_predictions import right_and_count
from safelayers.reading.label_reader import LabelReader


@register
class AutoAccuracy(HigherIsBetter, Ratio):
    """Accuracy over real positions, with labels and outputs read as `AutoCrossentropy` reads them.

    It takes the same shapes and arguments. In a compiled model, those left at None are taken from
    the same output's `AutoCrossentropy`. Multi-label accuracy is per label, and a soft target
    counts as its likeliest class. It counts exactly, whatever `dtype` is. With `top_k`, a position
    is right if its class is among the k likeliest.

    Examples:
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
        axis: int | None = None,
        name: str = "accuracy",
        dtype: Any = None,
        top_k: int = 1,
    ) -> None:
        super().__init__(name, ("right", "count"))
        self.reader = LabelReader.of("AutoAccuracy", task, from_logits, ignore_class, axis)
        if not is_count(top_k):
            raise SafeLayersError(
                f"AutoAccuracy got top_k={top_k!r}. Pass a whole number from 1.", "invalid_argument"
            )
        self.top_k = int(top_k)

    @native.uncompiled
    @restore_weights_on_error()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        reading = self.reader.read_for_metric(y_true, y_pred, sample_weight, order_only=True)
        if self.top_k > 1 and not reading.has_classes:
            raise SafeLayersError(
                f"AutoAccuracy got top_k={self.top_k}, but a {reading.task} output says yes or no "
                "for each unit, and ranks no classes. Remove top_k.",
                "wrong_metric",
            )
        self.add(*right_and_count(reading, self.top_k))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self.reader.config(), "top_k": self.top_k}
