"""Faults that only values reveal, and the three ways in which they come out.

With values at hand a fault raises on the spot. In a guarded step it is written to that step's
ledger, to be raised once the step is over. Otherwise the caller gets a flag, and must make its
result NaN.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, is_concrete, native, ops, setting, to_numpy
from safelayers.guarding import dry_runs

MAX_EVIDENCE = 6
# A patient step keeps tensors up to this size, so that only a fault pays for its evidence.
_SMALL = 2**14

Describe = Callable[..., str]
Note = Callable[[str], str]
Evidence = Callable[..., Sequence[Tensor]]


class Fault(NamedTuple):
    message: str
    # Of a number that is not finite: "loss", "gradient" or "update". Only these may be skipped.
    stage: str | None = None


class Unexplained(str):
    """A message that tells what is not finite, but not why. `nan_trace.py` can search for that."""


@dataclasses.dataclass
class Entry:
    found: Tensor
    describe: Describe
    evidence: Evidence
    stage: str | None = None

    def fault(self) -> Fault:
        return Fault(self.describe(*(float(to_numpy(x)) for x in self.evidence())), self.stage)


class Ledger:
    """The checks of one step, in the order in which they ran."""

    def __init__(self, patient: bool) -> None:
        self.trace = native.current_trace()
        # Whether an eager step runs to its end, with no word from the device.
        self.patient = patient
        self.entries: list[Entry] = []
        # The fault that raised on the spot, before Keras added to its message.
        self.raised: Fault | None = None


def first_fault(entries: list[Entry], skipping: bool = False) -> tuple[int, Fault] | None:
    """Of a patient step: the number of the first check that stops it, and the fault."""
    stopping = ((n, x) for n, x in enumerate(entries) if not (skipping and x.stage))
    return next(((n, x.fault()) for n, x in stopping if to_numpy(x.found)), None)


# The guarded step that is running, which is a ledger.
running: ContextVar[Any] = ContextVar("running", default=None)
# False while a layer runs code that it shares with a loss: see `assertion` in `report`.
asserting: ContextVar[bool] = ContextVar("asserting", default=True)
_notes: ContextVar[tuple[Note, ...]] = ContextVar("notes", default=())


def noting(note: Note | None) -> contextlib.AbstractContextManager[Any]:
    """Pass the message of each fault that is reported inside through `note`."""
    return contextlib.nullcontext() if note is None else setting(_notes, (note, *_notes.get()))


def _noted(describe: Describe, notes: tuple[Note, ...], *evidence: float) -> str:
    message = describe(*evidence)
    for note in notes:
        message = note(message)
    return message


@native.uncompiled
def report(
    found: Tensor,
    describe: Describe,
    evidence: Evidence = tuple,
    *of: Any,
    assertion: bool = True,
    stage: str | None = None,
) -> Tensor:
    """Report a fault where the scalar `found` is true, and return `found` for `poison`.

    `evidence(*of)` gives at most `MAX_EVIDENCE` scalars, and `describe` makes the message of them,
    as Python floats. Neither function may hold a tensor of the batch, since both outlast the step.
    A layer passes `assertion=False`: an assertion calls Python, which an exported graph cannot.
    """
    if dry_runs.in_dry_run():
        return ops.zeros((), "bool")
    ledger: Ledger | None = running.get()
    if notes := _notes.get():
        describe = functools.partial(_noted, describe, notes)
    found = native.primal(ops.convert_to_tensor(found))
    entry = Entry(found, describe, functools.partial(evidence, *of), stage)
    if is_concrete(found) and not (ledger is not None and ledger.patient):
        if not to_numpy(found):
            return found
        if ledger is None or ledger.trace is None:
            fault = entry.fault()
            if ledger is not None:
                ledger.raised = fault
            raise SafeLayersError(str(fault.message))
    if ledger is None or not can_report(found):
        assertion &= asserting.get()
        return native.assert_in_graph(found, describe, entry.evidence) if assertion else found
    if ledger.patient and all(math.prod(x.shape) <= _SMALL for x in of):
        entry.evidence = functools.partial(evidence, *map(native.snapshot, of))
    else:  # later, JAX may have left the gradient that they are part of
        values = [ops.stop_gradient(ops.cast(value, "float32")) for value in entry.evidence()]
        entry.evidence = list(map(native.primal, values)).copy
    ledger.entries.append(entry)
    return found


def report_first(bad: Tensor, describe: Describe, values: Tensor, assertion: bool = True) -> Tensor:
    """`report` the first of `values` where `bad` is true."""
    return report(ops.any(bad), describe, lambda *x: [first(*x)], bad, values, assertion=assertion)


def can_report(x: Tensor) -> bool:
    """Whether a fault in `x` would reach a guarded step: not from inside a loop or a branch."""
    ledger = running.get()
    if ledger is None or dry_runs.in_dry_run():
        return False
    return is_concrete(x) or native.trace_of(native.primal(x)) is ledger.trace


def either(*flags: Tensor) -> Tensor:
    """Whether any is true. Plain `False` stands for a fault that cannot be, and costs nothing."""
    possible = [flag for flag in flags if flag is not False]
    return functools.reduce(operator.or_, possible) if possible else False


def poison(value: Tensor, found: Tensor) -> Tensor:
    """NaN in place of `value` after a fault. Unlike a product with NaN, its gradient is 0."""
    return value if found is False else ops.where(found, ops.cast(math.nan, value.dtype), value)


def first_index(bad: Tensor) -> Tensor:
    """The flat index of the first true element, or the size of `bad` if there is none."""
    flags = ops.pad(ops.cast(ops.reshape(bad, (-1,)), "int32"), [[0, 1]], constant_values=1)
    return ops.cast(ops.argmax(flags), "int32")


def first(bad: Tensor, values: Tensor) -> Tensor:
    """The first of `values` where `bad`, of the same shape, is true; else 0."""
    # Not by slicing: TensorFlow's XLA would take the data for a constant, and compile every step.
    flat = ops.pad(ops.reshape(values, (-1,)), [[0, 1]])
    return native.take(flat, first_index(bad)[None])[0]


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
