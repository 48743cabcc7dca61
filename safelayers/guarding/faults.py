"""This module reports the faults that only values reveal.

Where the values are at hand, a fault raises at once. In a guarded step it goes into the step's
log, to be raised once the step is over. Anywhere else the caller gets a flag, and must make its
result NaN. A fault whose code the model's guard allows is not reported.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, is_concrete, native, ops, static_size, to_numpy
from safelayers.guarding import context, dry_runs
from safelayers.guarding.fault_log import Check, Coding, Describe, Fault, Stage
from safelayers.guarding.fault_log import either as either

# A deferred step keeps tensors up to this size, so that only a fault pays for its evidence.
_SMALL = 2**14

Annotation = Callable[[str], str]


def noting(note: Annotation | None) -> contextlib.AbstractContextManager[object]:
    """Pass the message of each fault that is reported inside the block through `note`."""
    if note is None:
        return contextlib.nullcontext()
    return context.updated(annotations=(note, *context.current().annotations))


def _annotated(describe: Describe, notes: tuple[Annotation, ...], *evidence: float) -> str:
    message = describe(*evidence)
    for note in notes:
        message = note(message)
    return message


def is_allowed(code: str) -> bool:
    return context.current().ignores_faults or code in context.current().allowed


def refuse(message: str, code: str) -> None:
    """Raise for what structure has shown, unless the user has allowed it."""
    if not is_allowed(code):
        raise SafeLayersError(message, code, way_out=True)


@native.uncompiled
def report(
    found: Tensor,
    describe: Describe,
    evidence: Callable[..., Sequence[Tensor]] = tuple,
    *of: Tensor,
    code: Coding,
    assertion: bool = True,
    stage: Stage | None = None,
) -> Tensor:
    """Report a fault where the scalar `found` is true, and return `found` for `poison`.

    `evidence(*of)` gives at most `MAX_EVIDENCE` scalars, and `describe` makes the message of them,
    as Python floats. `describe` outlasts the step, so it may hold no tensor. `evidence` may run
    after later steps, so pass in `of` any tensor that could have been overwritten by then.
    Where `code` is a function of the evidence, the caller must leave out what `is_allowed`.
    A layer passes `assertion=False`: an assertion calls Python, which an exported graph cannot.
    """
    current = context.current()
    if dry_runs.in_dry_run() or current.ignores_faults or code in current.allowed:
        return ops.zeros((), "bool")
    log = None if current.step is None else current.step.log
    if current.annotations:
        describe = functools.partial(_annotated, describe, current.annotations)
    found = native.primal(ops.convert_to_tensor(found))
    check = Check(found, describe, functools.partial(evidence, *of), code, stage)

    if is_concrete(found) and not (log is not None and log.deferred):
        if not to_numpy(found):
            return found
        if log is None or log.trace is None:
            fault = check.fault()
            if log is not None:
                log.raised = fault
            raise fault.error()
    if log is None or not can_report(found):
        if not (assertion and current.may_assert):
            return found
        return native.assert_in_graph(
            found, lambda *x: str(Fault.of(describe, code, stage, x).error()), check.evidence
        )

    if log.deferred and all(math.prod(x.shape) <= _SMALL for x in of):
        check.evidence = functools.partial(evidence, *map(native.snapshot, of))
    else:  # Later, JAX may have left the gradient that these tensors are part of.
        values = [ops.stop_gradient(ops.cast(value, "float32")) for value in check.evidence()]
        check.evidence = list(map(native.primal, values)).copy
    log.checks.append(check)
    return found


def report_first(
    bad: Tensor, describe: Describe, values: Tensor, *, code: Coding, assertion: bool = True
) -> Tensor:
    """Report a fault if any of `bad` is true, with the first such of `values` as its evidence."""
    return report(
        ops.any(bad), describe, lambda *x: [first(*x)], bad, values, code=code, assertion=assertion
    )


def can_report(x: Tensor) -> bool:
    """Return whether a fault in `x` would reach a guarded step.

    A fault cannot leave a traced loop or branch.
    """
    step = context.current().step
    if step is None or dry_runs.in_dry_run():
        return False
    return is_concrete(x) or native.trace_of(native.primal(x)) is step.log.trace


def poison(value: Tensor, found: Tensor) -> Tensor:
    """Return NaN where `found` is true, and else `value`.

    Unlike a product with NaN, this has a gradient of 0 there.
    """
    if found is False:
        return value
    nan = math.nan if dtype_of(value) == "float32" else ops.cast(math.nan, value.dtype)
    return ops.where(found, nan, value)


def _flat(x: Tensor, spare: float) -> Tensor:
    """Flatten a tensor. If it may be empty, which no reduction can take, append `spare`.

    XLA can share one kernel among reductions only if they have one shape, so others get nothing.
    """
    flat = ops.reshape(x, (-1,))
    return flat if static_size(x) else ops.pad(flat, [[0, 1]], constant_values=spare)


def first_index(bad: Tensor) -> Tensor:
    """Return the flat index of the first true element, or 0 if there is none."""
    return ops.cast(ops.argmax(_flat(ops.cast(bad, "int32"), 0)), "int32")


def first(bad: Tensor, values: Tensor) -> Tensor:
    """Return the first of `values` where `bad`, of the same shape, is true, or else the first."""
    # With a slice, TensorFlow's XLA would take the data for a constant, and compile every step.
    return native.take(_flat(values, 0), first_index(bad)[None])[0]


def number(value: float) -> str:
    """Format a number as a user would have written it: 3, not 3.0."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def extremes(values: Tensor, where: Tensor) -> list[Tensor]:
    """Return the least and the greatest of `values` where `where` is true."""
    values = ops.cast(values, "float32")

    def greatest(x: Tensor) -> Tensor:
        return ops.max(_flat(ops.where(where, x, -math.inf), -math.inf))

    return [-greatest(-values), greatest(values)]
