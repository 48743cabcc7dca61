"""This module holds what our losses share: labels left as they are, and a mean over real
positions.
"""

from typing import Any, NamedTuple

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Layer,
    Loss,
    Tensor,
    is_symbolic,
    keras,
    native,
    ops,
    register,
    restore_weights_on_error,
)
from safelayers.frameworks.base_classes import refuse_other_generation
from safelayers.frameworks.tensors import compute_dtype
from safelayers.guarding import faults, replicas

_REDUCTIONS = {
    "sum_over_batch_size": "sum_over_batch_size",
    "mean": "sum_over_batch_size",
    "auto": "sum_over_batch_size",
    "mean_with_sample_weight": "mean_with_sample_weight",
    "sum": "sum",
    "none": "none",
    None: "none",
}


class Terms(NamedTuple):
    """Terms are a loss before its reduction. All but `fault` have one shape."""

    values: Tensor
    real: Tensor  # This is false where a position leaves both the sum and the count.
    weights: Tensor | None
    fault: Tensor  # This is a scalar, from `faults.report`.


class SafeLoss(Loss):
    """This base class replaces Keras's `__call__`, which casts the labels and misapplies
    the mask.
    """

    def __init__(self, reduction: str | None, name: str | None, dtype: Any) -> None:
        if reduction not in _REDUCTIONS:
            raise SafeLayersError(
                f"{type(self).__name__} got reduction={reduction!r}. "
                f"Choose one of {list(_REDUCTIONS)}.",
                "invalid_argument",
            )
        super().__init__(_REDUCTIONS[reduction], name)
        self.result_dtype = None if dtype is None else compute_dtype(dtype)
        if self.result_dtype is not None and "float" not in self.result_dtype:
            raise SafeLayersError(
                f'{type(self).__name__} got dtype={dtype!r}. Pass a float type, such as "float32".',
                "invalid_argument",
            )

    def widened(self, logits: Tensor) -> Tensor:
        """The maths runs in float32, or in float64 if the logits or `dtype` are that."""
        return ops.cast(logits, "float64") if self.result_dtype == "float64" else logits

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"dtype": self.result_dtype} if self.result_dtype else {})

    def terms(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Terms:
        raise NotImplementedError

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        values, real, _, fault = self.terms(y_true, y_pred, None)
        return faults.poison(ops.where(real, values, 0.0), fault)

    @native.uncompiled
    @restore_weights_on_error()
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        refuse_other_generation(self, y_pred)
        if is_symbolic(y_pred):
            optional = () if sample_weight is None else (sample_weight,)
            return LossNode(self)(y_pred, y_true, *optional)
        loss = self._reduced(self.terms(y_true, y_pred, sample_weight))
        return loss if self.result_dtype is None else ops.cast(loss, self.result_dtype)

    def _reduced(self, terms: Terms) -> Tensor:
        values, real, weights, fault = terms
        counts = ops.cast(real, values.dtype)
        values = ops.where(real, values, 0.0)
        if weights is not None:
            weights = ops.where(real, ops.cast(weights, values.dtype), 0.0)
            values = values * weights
            if self.reduction == "mean_with_sample_weight":
                counts = weights
        if self.reduction == "none":
            return faults.poison(values, fault)
        part = ops.sum(values)
        if self.reduction != "sum":
            count = replicas.total(ops.sum(counts))
            part = part / ops.where(count == 0, ops.ones_like(count), count)
        return replicas.global_loss(faults.poison(part, fault), self.reduction)


@register
class LossNode(Layer):
    """This layer holds a loss that was called on a functional model's placeholders, to run when the
    model does.
    """

    def __init__(self, loss: Any, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.loss = keras.losses.get(loss)

    def call(self, y_pred: Tensor, y_true: Tensor, sample_weight: Tensor = None) -> Tensor:
        return self.loss(y_true, y_pred, sample_weight)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.saving.serialize_keras_object(self.loss)}
