"""This module recovers logits from a model's output, whatever its head, or says why it cannot."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_concrete, native, ops, to_float, to_tensor
from safelayers.guarding import faults
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Head, Kind
from safelayers.reading.output_spec import refuse_dropped_probabilities, refuse_single_unit_softmax
from safelayers.reading.outputs import output_head

SUM_TOLERANCE = 1e-2
_RANGE_TOLERANCE = 1e-3
_LEVEL = 1e-6
# These stand in for a probability that was rounded to 0, and for 1 minus one that was rounded to 1.
_SMALLEST, _SMALLEST_COMPLEMENT = 1e-30, 2.0**-25


def check_from_logits(from_logits: Any, owner: str) -> bool | None:
    if from_logits not in (None, True, False):
        raise SafeLayersError(
            f"{owner} got from_logits={from_logits!r}. Pass True or False, or leave it out.",
            "invalid_argument",
        )
    return None if from_logits is None else bool(from_logits)


class Undecided(NamedTuple):
    """This is an output of which only the running step will show whether it holds logits."""

    are_probabilities: Tensor
    values: Tensor  # The classes lie along the last axis.
    real: Tensor

    def rows(self, loss: Callable[..., Tensor], *constants: Tensor) -> Tensor:
        """Return `loss(logits, *constants)`, at little cost if the values are the logits."""
        return native.rows_after_branch(
            self.are_probabilities,
            lambda values, real, *_: _logits_of(values, real, -1),
            lambda logits, _, *constants: loss(logits, *constants),
            self.values,
            self.real,
            *constants,
        )


@dataclasses.dataclass
class Output:
    """This holds a model's output, with what is known about the head that made it."""

    values: Tensor
    head: Head
    from_logits: bool | None
    is_array: bool  # The output was a NumPy array or a list, so no model made it.
    owner: str
    lost_logits: bool = False  # This is set if `logits` had to invert a softmax or sigmoid.
    undecided: Undecided | None = None  # `logits` sets this if a trace must judge by the values.

    @classmethod
    def read(cls, y_pred: Any, from_logits: bool | None, owner: str) -> "Output":
        values = to_tensor(y_pred)
        output = cls(values, output_head(values), from_logits, not ops.is_tensor(y_pred), owner)
        output._refuse_contradiction()
        return output

    def _error(self, message: str, code: str = "wrong_head") -> SafeLayersError:
        return SafeLayersError(f"{self.owner} {message}", code)

    def _refuse_contradiction(self) -> None:
        kind = self.head.kind
        refuse_dropped_probabilities(self.head, self.owner)
        refuse_single_unit_softmax(self.head, self.owner)
        if kind in SOFTMAX_OR_SIGMOID and self.from_logits:
            raise self._error(
                f"got from_logits=True, but the model ends in a {kind.value}, which would be "
                f"applied twice. Remove from_logits, or remove the {kind.value}.",
                "logits_mismatch",
            )

    def _refuse_bounded_head(self) -> None:
        kind = self.head.kind
        if kind in (Kind.RELU, Kind.TANH) and self.from_logits is None:
            raise self._error(
                f"got the output of a {kind.value}, which is neither logits nor probabilities. "
                "Remove the last layer's activation, or say which is meant with from_logits."
            )

    def expect_classes(self, axis: int) -> None:
        """Raise unless the head can pick one class along `axis`."""
        self._refuse_bounded_head()
        if self.head.kind is Kind.SIGMOID:
            raise self._error(
                "got labels of one class each, but the model ends in a sigmoid, which scores "
                'each class apart. Use activation="softmax" or none; for several classes a '
                "sample, keep the sigmoid and give rows of 0 and 1."
            )
        axis %= len(self.values.shape)
        if self.head.kind is Kind.SOFTMAX and self.head.axis != axis:
            over = "another axis" if self.head.axis is None else f"axis {self.head.axis}"
            raise self._error(
                f"reads the classes along axis {axis} of an output of shape "
                f"{tuple(self.values.shape)}, but the model's softmax is over {over}. "
                "Give the softmax and the loss the same axis, or remove the softmax."
            )

    def expect_binary(self) -> None:
        """Raise unless the head can say yes or no for each unit."""
        kind = self.head.kind
        rectified = kind is Kind.RELU and self.from_logits is not False
        if rectified or (kind is Kind.SIGMOID and self.head.source() is Kind.RELU):
            raise self._error(
                "got logits that went through a ReLU. They are never negative, so the model can "
                'never say "no". Remove the ReLU from the last Dense or convolution.'
            )
        self._refuse_bounded_head()
        if kind is Kind.SOFTMAX:
            raise self._error(
                "scores each unit as yes or no, but the model ends in a softmax, which makes "
                'its units compete. Use activation="sigmoid" or none.'
            )

    def logits(
        self, real: Tensor, axis: int | None, order_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return float logits in the output's shape, and the fault flag.

        `axis` holds the classes; with None each unit is binary. `real` broadcasts to the output
        and is true where its values count. With `order_only` the caller just ranks the classes,
        which logits and probabilities do alike.
        """
        kind, no_fault = self.head.kind, False
        if kind in SOFTMAX_OR_SIGMOID and (logits := self.head.logits()) is not None:
            return logits, no_fault
        values = to_float(self.values)
        if kind in SOFTMAX_OR_SIGMOID:
            self.lost_logits = True
            return _logits_of(values, real, axis), no_fault
        if self.from_logits and (kind is not Kind.PROBABILITIES or axis is None):
            return values, no_fault
        proven = kind is Kind.LOGITS and not (self.head.doubtful and axis is not None)
        if self.from_logits is None and (proven or (order_only and axis is not None)):
            return values, no_fault
        says_nothing = self.from_logits is None and kind not in (Kind.LOGITS, Kind.PROBABILITIES)
        if says_nothing and axis is not None:
            return self._class_logits_by_values(values, real, axis)
        plausible = _can_be_probabilities(values, real, axis)
        if self.from_logits is None and kind is Kind.LOGITS:
            return values, self._report_undecided(plausible & ops.any(real))
        if self.from_logits:
            return values, self._report_probabilities_as_logits(plausible & ops.any(real))
        if kind is Kind.PROBABILITIES or self.from_logits is False:
            return _logits_of(values, real, axis), self._report_improbable(~plausible, values, real)
        if not self.is_array:
            return values, self._report_undecided(plausible & ops.any(real))
        return _logits_if(plausible, values, real, axis), no_fault

    def _class_logits_by_values(
        self, values: Tensor, real: Tensor, axis: int
    ) -> tuple[Tensor, Tensor]:
        plausible, unnormalized = _judge_by_values(values, real, axis)
        fault = self._report_undecided(unnormalized)
        if not is_concrete(plausible) and axis in (-1, len(values.shape) - 1):
            self.undecided = Undecided(plausible, values, real)
        return _logits_if(plausible, values, real, axis), fault

    def _report_probabilities_as_logits(self, found: Tensor) -> Tensor:
        message = (
            f"{self.owner} got from_logits=True, but the model's output is made of softmaxes or "
            "sigmoids, and its values are probabilities. Remove from_logits."
        )
        return faults.report(found, lambda: message, code="logits_mismatch")

    def _report_improbable(self, found: Tensor, values: Tensor, real: Tensor) -> Tensor:
        owner = self.owner
        why = "from_logits=False says" if self.from_logits is False else "the model's head says"

        def describe(low: float, high: float) -> str:
            return (
                f"{owner} got outputs from {low:.4g} to {high:.4g} that cannot be probabilities, "
                f"as {why} they are: those lie in [0, 1], and sum to 1 over the classes. "
                "If they are logits, pass from_logits=True."
            )

        return faults.report(found, describe, faults.extremes, values, real, code="logits_mismatch")

    def _report_undecided(self, found: Tensor) -> Tensor:
        message = (
            f"{self.owner} cannot tell whether it got logits or probabilities: the operations "
            "that made them prove neither, and all values lie in [0, 1], as both may. Pass "
            "from_logits=True or from_logits=False. Probabilities of classes must sum to 1."
        )
        return faults.report(found, lambda: message, code="unknown_head")


def _judge_by_values(values: Tensor, real: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Tell whether these can be probabilities, and whether only their sums deny it."""

    def in_full(values: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        plausible = _can_be_probabilities(values, real, axis)
        return plausible, ~plausible & _may_be_unnormalized(values, real, axis)

    if axis % len(values.shape) == 0:
        return in_full(values, real)
    # The first sample of logits nearly always proves them to be so, which spares three passes.
    values, no = ops.stop_gradient(values), ops.zeros((), "bool")
    is_proved = ops.any(_outside(values[:1]) & real[:1])
    return native.branch(is_proved, lambda *_: (no, no), in_full, values, real)


def _outside(values: Tensor) -> Tensor:
    return (values < -_RANGE_TOLERANCE) | (values > 1 + _RANGE_TOLERANCE)


def _can_be_probabilities(values: Tensor, real: Tensor, axis: int | None) -> Tensor:
    impossible = _outside(values)
    if axis is not None:
        sums = ops.sum(ops.where(impossible, 2.0, values), axis, keepdims=True)
        impossible = ops.abs(sums - 1) > SUM_TOLERANCE
    return ~ops.any(impossible & real)


def _may_be_unnormalized(values: Tensor, real: Tensor, axis: int) -> Tensor:
    """Tell whether these could be probabilities but for their sums.

    Level rows read alike either way.
    """
    inside = ops.all(((values >= 0) & (values <= 1)) | ~real)
    first = ops.take(values, [0], axis)
    return inside & ops.any((ops.abs(values - first) > _LEVEL) & real)


def _logits_if(are_probabilities: Tensor, values: Tensor, real: Tensor, axis: int | None) -> Tensor:
    if is_concrete(are_probabilities):
        return _logits_of(values, real, axis) if are_probabilities else values
    return ops.where(are_probabilities, _logits_of(values, real, axis), values)


def _logits_of(probabilities: Tensor, real: Tensor, axis: int | None) -> Tensor:
    def log(p: Tensor, floor: float) -> Tensor:
        return ops.log(ops.where(p < floor, ops.cast(floor, p.dtype), p))  # A NaN stays NaN.

    p = ops.where(real, probabilities, 0.5)
    if axis is not None:
        return log(p, _SMALLEST)
    return log(p, _SMALLEST) - log(1 - p, _SMALLEST_COMPLEMENT)


def report_saturation(logits: Tensor, wanted: Tensor, unwanted: Tensor, owner: str) -> Tensor:
    """Report a fault where the logits are lost, and rounding has taken the true loss and its
    gradient.
    """
    floor, ceiling = math.log(_SMALLEST) + 0.5, -math.log(_SMALLEST_COMPLEMENT) - 0.5
    message = (
        f"{owner} got a softmax or sigmoid that was rounded to exactly 0 or 1 against the label, "
        "and its logits are out of reach here, so the loss and gradient are lost. Remove the last "
        "activation, or compile the model: run_eagerly=False, and jit_compile=True on JAX."
    )
    found = (wanted & (logits < floor)) | (unwanted & (logits > ceiling))
    return faults.report(ops.any(found), lambda: message, code="unknown_head")


def class_logits(
    y_pred: Any, from_logits: bool | None, owner: str, real: Tensor, order_only: bool
) -> tuple[Tensor, Tensor, Undecided | None]:
    """Return logits over the last axis, the fault flag, and `Output.undecided`.

    `real` marks the rows that count.
    """
    output = Output.read(y_pred, check_from_logits(from_logits, owner), owner)
    output.expect_classes(-1)
    return *output.logits(real[..., None], -1, order_only), output.undecided


def logits_on_host(
    y_pred: Tensor, values: np.ndarray, real: np.ndarray, from_logits: bool | None, owner: str
) -> np.ndarray | None:
    """Do as `class_logits` does in NumPy, where nothing but the `values` of `y_pred` is known.

    It returns None unless they are plainly logits or probabilities, and `class_logits` decides.
    """
    from_logits = check_from_logits(from_logits, owner)
    if Output.read(y_pred, from_logits, owner).head.kind is not Kind.UNKNOWN:
        return None
    if from_logits:
        return values
    if _outside(values)[real].any():
        return values if from_logits is None else None
    sums = values.sum(axis=-1, where=real[..., None])[real]
    are_probabilities = (abs(sums - 1) <= SUM_TOLERANCE).all()
    return np.log(np.maximum(values, _SMALLEST)) if are_probabilities else None
