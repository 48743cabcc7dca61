"""Faults that only values reveal, and the three ways in which they come out.

With values at hand a fault raises on the spot. In a guarded step it is written to that step's
ledger, to be raised once the step is over. Otherwise the caller gets a flag, and must make its
result NaN.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from safelayers.frameworks import SafeLayersError, Tensor, is_concrete, ops, to_numpy, traces
from safelayers.frameworks.tensors import primal

MAX_EVIDENCE = 6

Describe = Callable[..., str]


@dataclasses.dataclass
class Entry:
    found: Tensor
    describe: Describe
    evidence: Callable[[], Sequence[Tensor]]

    def message(self) -> str:
        return self.describe(*(float(to_numpy(value)) for value in self.evidence()))


@dataclasses.dataclass
class Ledger:
    """The checks of one step, in the order in which they ran."""

    trace: Any
    entries: list[Entry] = dataclasses.field(default_factory=list)
    # The message of a fault that raised on the spot, before Keras added to it.
    raised: str | None = None
    # Whether an eager step runs to its end, so that the device is read once, or others can finish.
    patient: bool = False

    def first_fault(self) -> tuple[int, str] | None:
        """Of a patient step: the number of the first check that failed, and its message."""
        if not self.patient or not self.entries:
            return None
        flags = to_numpy(ops.stack([entry.found for entry in self.entries]))
        return (
            (int(flags.argmax()), self.entries[flags.argmax()].message()) if flags.any() else None
        )


ledger: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def report(
    found: Tensor,
    describe: Describe,
    evidence: Callable[[], Sequence[Tensor]] = tuple,
    assertion: bool = True,
) -> Tensor:
    """Report a fault where the scalar `found` is true, and return `found` for `poison`.

    `evidence` gives at most `MAX_EVIDENCE` scalars, and `describe` makes the message of them, as
    Python floats. It must hold no tensor. A layer passes `assertion=False`: an assertion calls
    Python, which an exported graph cannot.
    """
    if traces.rehearsing():
        return ops.zeros((), "bool")
    current = ledger.get()
    found = primal(ops.convert_to_tensor(found))
    entry = Entry(found, describe, evidence)
    if is_concrete(found) and not (current is not None and current.patient):
        if not to_numpy(found):
            return found
        if current is None or current.trace is None:
            message = entry.message()
            if current is not None:
                current.raised = message
            raise SafeLayersError(message)
    if current is None or not can_report(found):
        return traces.assert_in_graph(found, describe, evidence) if assertion else found
    if current.trace is not None:  # later, JAX may have left the gradient that they are part of
        values = [primal(ops.stop_gradient(ops.cast(value, "float32"))) for value in evidence()]
        entry.evidence = lambda: values
    current.entries.append(entry)
    return found


def can_report(x: Tensor) -> bool:
    """Whether a fault in `x` would reach a guarded step: not from inside a loop or a branch."""
    current = ledger.get()
    if current is None or traces.rehearsing():
        return False
    return is_concrete(x) or traces.trace_of(primal(x)) is current.trace


def poison(value: Tensor, found: Tensor) -> Tensor:
    """NaN in place of `value` after a fault. Unlike a product with NaN, its gradient is 0."""
    return ops.where(found, ops.cast(float("nan"), value.dtype), value)


def first_index(bad: Tensor) -> Tensor:
    """The flat index of the first true element, or the size of `bad` if there is none."""
    flat = ops.reshape(bad, (-1,))
    size = ops.cast(ops.shape(flat)[0], "int32")
    indices = ops.where(flat, ops.arange(ops.shape(flat)[0], dtype="int32"), size)
    return ops.min(ops.concatenate([indices, size[None]]))


def first(bad: Tensor, values: Tensor) -> Tensor:
    """The first of `values` where `bad`, of the same shape, is true; else 0."""
    # Not by indexing: TensorFlow's XLA would take the data for a constant, and compile every step.
    flat = ops.reshape(values, (-1,))
    chosen = ops.equal(ops.arange(ops.shape(flat)[0], dtype="int32"), first_index(bad))
    return ops.sum(ops.where(chosen, flat, ops.zeros_like(flat)))


def number(value: float) -> str:
    """Evidence as a user would have written it: 3, not 3.0."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def extremes(values: Tensor, where: Tensor) -> list[Tensor]:
    """The least and the greatest of `values` where `where` is true."""
    values = ops.cast(values, "float32")

    def greatest(x: Tensor) -> Tensor:
        flat = ops.reshape(ops.where(where, x, -math.inf), (-1,))
        return ops.max(ops.pad(flat, [[0, 1]], constant_values=-math.inf))  # never empty

    return [-greatest(-values), greatest(values)]
