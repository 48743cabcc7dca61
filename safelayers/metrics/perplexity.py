"""This module computes the perplexity of a model over all real tokens."""

from typing import Any

from safelayers.frameworks import Tensor, native, ops, register, restore_weights_on_error
from safelayers.frameworks.base_classes import LowerIsBetter, refuse_other_generation
from safelayers.guarding import faults
from safelayers.losses.crossentropy import plain_terms
from safelayers.metrics.ratio import Ratio
from safelayers.reading.correct_predictions import weight_of
from safelayers.reading.label_reader import LabelReader


@register
class Perplexity(LowerIsBetter, Ratio):
    """`exp` of the mean crossentropy of all real positions, however they are batched.

    It takes `AutoAccuracy`'s arguments, except `top_k`. The loss's smoothing, class weights and
    focus play no part in it.

    Examples:
        >>> round(float(Perplexity(ignore_class=-1)([[0, 3, -1]], np.zeros((1, 3, 4)))), 4)
        4.0
    """

    def __init__(
        self,
        task: str | None = None,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int | None = None,
        name: str = "perplexity",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, ("surprise", "count"))
        self.reader = LabelReader.of("Perplexity", task, from_logits, ignore_class, axis)

    @native.uncompiled
    @restore_weights_on_error()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        reading = self.reader.read_for_metric(y_true, y_pred, sample_weight)
        values, fault = plain_terms(reading, "Perplexity")
        if reading.weights is not None:
            values = values * ops.cast(reading.weights, values.dtype)
        surprise = ops.cast(ops.sum(ops.where(reading.scored, values, 0.0)), "float32")
        self.add(faults.poison(surprise, fault), weight_of(reading.scored, reading))

    def result(self) -> Tensor:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self.reader.config()}
