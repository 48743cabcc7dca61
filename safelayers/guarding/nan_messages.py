"""This module finds where a NaN began from the layers' inputs and outputs, and gives advice."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from safelayers.frameworks import (
    KerasLayer,
    KerasModel,
    KerasVariable,
    internals,
    introspection,
    keras,
)
from safelayers.guarding.faults import number

PENALTIES = "the regularisers and add_loss terms"
# No sound network has weights or activations of this size.
_HUGE = 1e6
# `exp` overflows beyond these.
_EXP_LIMIT, _EXP_LIMIT_IN_FLOAT16 = 88.0, 11.0
_LOOK = "Look there for a log, root or division that can meet 0, or for an overflow."
_ALL_MASKED = "Leave out rows whose keys are all masked, or mask with -1e9 in place of -inf."
_AT_ZERO = (
    "a root or a norm has a value but no gradient, and a log or a division has neither; also in a "
    "branch that `where` drops. Add a small epsilon there, as in sqrt(x + 1e-12)."
)


class Rows(NamedTuple):
    """This summarises each row of the batch in a tensor. The range leaves out NaN."""

    low: np.ndarray
    high: np.ndarray
    has_nan: np.ndarray
    has_zero: np.ndarray

    @property
    def bad(self) -> np.ndarray:
        return (self.has_nan > 0) | (self.low == -math.inf) | (self.high == math.inf)

    def at(self, row: int) -> "Rows":
        return Rows(*(field[row : row + 1] for field in self))


@dataclasses.dataclass(eq=False)
class CallSummary:
    """This summarises one call of a layer, or of a functional model's bare operation."""

    layer: KerasLayer
    path: str
    parent: "CallSummary | None"
    order: int = 0  # The calls are numbered as they begin.
    update: int = 0  # So many updates of the step came before this call.
    checks: int = 0  # So many checks had been made when this call ended.
    in_float16: bool = False
    inputs: list[Any] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)
    input_gradients: list[Any] = dataclasses.field(default_factory=list)
    output_gradients: list[Any] = dataclasses.field(default_factory=list)
    # A mask's summary is 0 where its last axis is all false.
    masks: list[Any] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        kind = "layer" if hasattr(self.layer, "trainable") else "operation"
        return f"{kind} '{self.path}' ({type(self.layer).__name__})"

    def is_inside(self, other: "CallSummary") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.is_inside(other))

    def weights(self) -> list[KerasVariable]:
        """Return the layer's own weights, and those of sublayers whose calls are not recorded."""
        if not hasattr(self.layer, "trainable"):
            return []
        whole = introspection.is_library_layer(self.layer)
        return list(self.layer.weights) if whole else internals.own_variables(self.layer)


class Trace(NamedTuple):
    model: KerasModel
    calls: list[CallSummary]  # The calls are in the order in which they ended.
    bad_gradients: set[int]  # These are the ids of the weights whose gradient is not finite.
    terms: list[str]
    failed: bool
    passed: int  # So many checks came before the first that failed.


def _bad(tensors: Iterable[Rows]) -> bool:
    return any(x.bad.any() for x in tensors)


def weight_of_evidence(trace: Trace) -> tuple[int, ...]:
    """Return a key that is greatest for the replica whose trace best shows the cause.

    Replicas share their gradients, so most of them see only the NaN of another.
    """
    forward = any(_bad(call.outputs) for call in trace.calls)
    backward = any(_bad(call.output_gradients + call.input_gradients) for call in trace.calls)
    return trace.failed, -trace.passed, forward, backward


def _first_bad_call(
    calls: list[CallSummary],
    takes_bad: Callable[[CallSummary], bool],
    gives_bad: Callable[[CallSummary], bool],
) -> CallSummary | None:
    """Return the first call that gave NaN or inf which no later call made finite again.

    For example, a mask's -inf is passed over, since a softmax turns it into 0.
    """
    alive: list[CallSummary] = []
    mended: list[CallSummary] = []
    for call in calls:
        inner = [x for x in alive if x.is_inside(call)]
        if not gives_bad(call):
            gone = alive[-1:] if takes_bad(call) else inner
            alive, mended = [x for x in alive if x not in gone], mended + gone
        elif not takes_bad(call):
            alive += [] if inner else [call]
        elif not alive:  # The value has come along another branch, or was made between the layers.
            alive.append(mended.pop() if mended else call)
    return alive[0] if alive else None


def in_forward_pass(trace: Trace) -> str:
    call = _first_bad_call(trace.calls, lambda x: _bad(x.inputs), lambda x: _bad(x.outputs))
    if call is None:
        return _in_the_loss(trace)
    if _bad(call.inputs):
        owner = call.parent or "the model's own code"
        row = _first_row(call.inputs)
        return (
            f"It was born in {owner}, in an operation that feeds {call}: that input is not finite "
            f"in row {row} of the batch. {_divergence(trace) or _LOOK}"
        )
    later = trace.calls[trace.calls.index(call) :]
    turning = next((x for x in later if any(y.has_nan.any() for y in x.outputs)), call)
    output, row = next(x for x in call.outputs if x.bad.any()), _first_row(call.outputs)
    nan_rows = np.concatenate([np.flatnonzero(x.has_nan) for x in turning.outputs])
    row = next((int(n) for n in nan_rows if n < len(output.bad) and output.bad[n]), row)
    value = (
        math.nan if output.has_nan[row] else math.inf if output.high[row] == math.inf else -math.inf
    )
    inputs = _in_row(call.inputs, row, output)
    text = (
        f"It was born in {call}, whose output is {value} in row {row} of the batch{_range(inputs)}."
    )
    if turning is not call and not call.is_inside(turning):
        text += f" It turns into NaN in {turning}."
        if value == -math.inf and _is_softmax(turning.layer):
            return f"{text} That is a softmax over nothing but -inf. {_ALL_MASKED}"
    return f"{text} {_advice(trace, call, row, value, inputs, output)}"


def _is_softmax(part: KerasLayer) -> bool:
    activation = getattr(part, "activation", None)
    return isinstance(part, keras.layers.Softmax) or activation is keras.activations.softmax


def _advice(
    trace: Trace, call: CallSummary, row: int, value: float, inputs: list[Rows], output: Rows
) -> str:
    for weight in call.weights():
        if not np.isfinite(weight.numpy().astype("float64")).all():
            return (
                f"Its weight {internals.variable_name(weight)} was not finite before this step. "
                "Load sound weights, or mend what assigned it."
            )
    if any((x.low <= 0).any() for x in _in_row(call.masks, row, output)):
        return f"Its mask hides every step there, and a softmax of none is 0/0. {_ALL_MASKED}"
    if divergence := _divergence(trace, inputs):
        return divergence
    largest = _largest(inputs)
    linear = bool(call.weights()) and introspection.is_built_in(call.layer)
    hints = []
    if call.in_float16 and (linear or largest > _EXP_LIMIT_IN_FLOAT16):
        hints.append(
            'It computes in float16, which ends at 65504: give it dtype="float32", or use '
            "mixed_bfloat16."
        )
    elif largest > _EXP_LIMIT and value != -math.inf:
        hints.append(
            "An exp overflows beyond 88, and a power soon after: scale or clip that input, or "
            "use ops.softplus, softmax or logsumexp."
        )
    overflowed = bool(hints) and (linear or value == math.inf)
    if not overflowed and any(x.has_zero.any() for x in inputs):
        hints.append(
            "That input holds 0, where a log or a division is not finite: add a small epsilon, "
            "as in log(x + 1e-7)."
        )
    if not overflowed and math.isnan(value) and any((x.low < 0).any() for x in inputs):
        hints.append(
            "That input holds negative values, of which a log or a root is NaN: keep it above 0, "
            "as in log(maximum(x, 1e-7))."
        )
    return " ".join(hints) or _LOOK


def _in_the_loss(trace: Trace) -> str:
    outputs = [x for call in trace.calls[-1:] for x in call.outputs]
    last = f" That of {trace.calls[-1]} runs {_span(outputs)}." if outputs else ""
    advice = _divergence(trace, outputs) or (
        "Look there for a division such as 0/0, for a log or a root of 0 or less, or for an exp "
        "that overflows."
    )
    return f"Every layer's output is finite, so it was born in the loss itself.{last} {advice}"


def in_backward_pass(trace: Trace, faulty_term: Callable[[], str | None]) -> str:
    def gives_bad(call: CallSummary) -> bool:
        return _bad(call.input_gradients) or any(
            id(w) in trace.bad_gradients for w in call.weights()
        )

    calls = sorted(trace.calls, key=lambda x: -x.order)
    hooked = [x for x in calls if x.input_gradients or gives_bad(x)]
    call = _first_bad_call(hooked, lambda x: _bad(x.output_gradients), gives_bad)
    if call is not None and _bad(call.inputs):
        # The forward pass may hide an inf, as when a tanh makes it 1.
        before = trace._replace(
            calls=[x for x in trace.calls if x.order < call.order and not call.is_inside(x)]
        )
        if any(_bad(x.outputs) for x in before.calls):
            birth = in_forward_pass(before)
            return f"The gradient is lost in {call}, whose input is not finite. {birth}"
    after = (
        []
        if call is None
        else [x for x in hooked if x.order > call.order and not x.is_inside(call)]
    )
    if call is not None and _bad(call.output_gradients) and (after or call.parent):
        row = _first_row(call.output_gradients)
        outputs = _in_row(call.outputs, row, call.output_gradients[0])
        owner = call.parent or faulty_term() or "the model's own code"
        return (
            f"The gradient is lost in {owner}, in an operation on the "
            f"output of {call}, in row {row} of the batch{_range(outputs, 'that output')}. "
            f"At 0, {_AT_ZERO}"
        )
    if call is None or _bad(call.output_gradients):
        place = "" if call is None else f", in row {_first_row(call.output_gradients)} of the batch"
        return (
            f"The gradient is lost in {faulty_term() or 'the loss'}"
            f"{place}. {_divergence(trace) or f'At 0, {_AT_ZERO}'}"
        )
    if not _bad(call.input_gradients) and _has_regulariser(call) and faulty_term() == PENALTIES:
        return f"The gradient is lost in a regulariser of {call}. At 0, {_AT_ZERO}"
    text = f"The gradient is lost in {call}"
    if not call.output_gradients and not after:
        # The loss has bypassed the layer's softmax or sigmoid.
        text += f", or in {faulty_term() or 'the loss'} right after it"
    if not _bad(call.input_gradients) and _has_regulariser(call):
        text += ", or in its regulariser"
    inputs = call.inputs
    if _bad(call.input_gradients):
        row = _first_row(call.input_gradients)
        inputs = _in_row(inputs, row, next(x for x in call.input_gradients if x.bad.any()))
        text += f", in row {row} of the batch"
    elif zero := next((x for x in call.outputs if x.has_zero.any()), None):
        # The layer's input has no gradient that could show the row.
        row = int(zero.has_zero.argmax())
        inputs = _in_row(inputs, row, zero)
        text += f", whose output holds 0 in row {row} of the batch"
    zeros = any(x.has_zero.any() for x in (*inputs, *call.outputs))
    advice = _divergence(trace, inputs) or (f"At 0, {_AT_ZERO}" if zeros else _LOOK)
    if call.in_float16 and not zeros:
        advice = 'It computes in float16: give it dtype="float32", or use mixed_bfloat16.'
    return f"{text}{_range(inputs)}. {advice}"


def _has_regulariser(call: CallSummary) -> bool:
    return bool(call.weights()) and bool(internals.regularisers(call.layer, call.weights()))


def _divergence(trace: Trace, values: Iterable[Rows] = ()) -> str | None:
    """Return advice for weights or inputs that have grown too large, or None if none have."""
    sizes = [(_size(w), internals.variable_name(w)) for w in trace.model.trainable_weights]
    size, name = max(sizes, default=(0.0, ""))
    if size > _HUGE:
        return (
            f"The weight {name} has grown to {size:.3g}, so training has diverged. Lower the "
            "learning rate, or clip the gradients with global_clipnorm."
        )
    first = _largest(
        x for call in sorted(trace.calls, key=lambda x: x.order)[:1] for x in call.inputs
    )
    if first > _HUGE and _largest(values) > _HUGE:
        return f"The model's inputs reach {first:.3g}. Scale them."
    return None


def _size(weight: KerasVariable) -> float:
    values = np.abs(weight.numpy().astype("float64"))
    return float(values[np.isfinite(values)].max(initial=0))


def _largest(tensors: Iterable[Rows]) -> float:
    return max((float(max(-x.low.min(), x.high.max())) for x in tensors), default=0.0)


def _first_row(tensors: list[Rows]) -> int:
    return int(next(x for x in tensors if x.bad.any()).bad.argmax())


def _in_row(tensors: list[Rows], row: int, like: Rows) -> list[Rows]:
    return [x.at(row) if len(x.low) == len(like.low) else x for x in tensors]


def _span(tensors: list[Rows]) -> str:
    low, high = min(x.low.min() for x in tensors), max(x.high.max() for x in tensors)
    return f"from {number(float(low))} to {number(float(high))}"


def _range(tensors: list[Rows], what: str = "its input") -> str:
    return f", where {what} runs {_span(tensors)}" if tensors else ""
