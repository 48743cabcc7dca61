"""A fault log holds the checks that one step has made, and the fault that each stands for."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, native, ops, to_numpy

MAX_EVIDENCE = 6
# XLA copies a chain of scalar operations into every kernel that reads its result. That is free for
# a few checks. More are reduced in a kernel of their own, or they would take long to compile.
MANY_CHECKS = 10

# This turns the evidence of a check, as Python floats, into the message of its fault.
Describe = Callable[..., str]
# This is a fault's code, or a function that chooses it by the evidence.
Coding = str | Callable[..., str]
# A stage is the part of a step in which a number was not finite. Only such faults may be skipped.
Stage = Literal["loss", "gradient", "update"]


class Fault(NamedTuple):
    message: str
    code: str
    stage: Stage | None = None

    @classmethod
    def of(
        cls, describe: Describe, code: Coding, stage: Stage | None, evidence: Sequence[float]
    ) -> "Fault":
        return cls(describe(*evidence), code if isinstance(code, str) else code(*evidence), stage)

    def error(self, location: str = "") -> SafeLayersError:
        return SafeLayersError(self.message, self.code, location=location, way_out=True)


class Unexplained(str):
    """This message says what is not finite, but not why. `nan_trace.py` searches for the cause."""


@dataclasses.dataclass
class Check:
    """A check is one test of a batch. `found` is a scalar that is true if the test has failed."""

    found: Tensor
    describe: Describe
    evidence: Callable[[], Sequence[Tensor]]
    code: Coding
    stage: Stage | None = None

    def fault(self) -> Fault:
        evidence = [float(to_numpy(x)) for x in self.evidence()]
        return Fault.of(self.describe, self.code, self.stage, evidence)


@dataclasses.dataclass(eq=False)
class FaultLog:
    """This holds the checks of one step, in the order in which they ran."""

    # A deferred step runs eagerly to its end, without waiting for the device at each check.
    deferred: bool = False
    trace: object = dataclasses.field(default_factory=native.current_trace)
    checks: list[Check] = dataclasses.field(default_factory=list)
    # The fault that was raised at once is kept here, since Keras adds to an error's message.
    raised: Fault | None = None

    def first_fault(self, may_skip: bool = False) -> tuple[int, Fault] | None:
        """Read a deferred step's checks, and return the index and the fault of the first."""
        stopping = ((n, x) for n, x in enumerate(self.checks) if not (may_skip and x.stage))
        return next(((n, x.fault()) for n, x in stopping if to_numpy(x.found)), None)


def either(*flags: Tensor) -> Tensor:
    """Return whether any flag is true. A plain `False` adds no operation to the graph."""
    possible = [flag for flag in flags if flag is not False]
    if len(possible) > MANY_CHECKS:
        # XLA would turn `any` of a stack back into a chain.
        stacked = ops.stack([ops.zeros((), "bool"), *possible])
        return ops.argmax(ops.cast(stacked, "int32")) > 0
    return functools.reduce(operator.or_, possible) if possible else False
