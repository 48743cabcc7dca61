"""Rehearsals: running code for its structure alone."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from safelayers.frameworks.active import internals, native
from safelayers.frameworks.patching import setting
from safelayers.frameworks.stack import hand_back_jax_state

T = TypeVar("T")
_rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)


def in_dry_run() -> bool:
    """Whether the code runs on stand-ins, whose values mean nothing."""
    return _rehearsing.get() or internals.in_symbolic_scope()


def as_dry_run() -> contextlib.AbstractContextManager[bool]:
    """Run code whose faults are of no interest, as in a rehearsal."""
    return setting(_rehearsing, True)


def dry_run(function: Callable[..., T], *data: Any) -> T:
    """Run `function` on stand-ins for `data`. Layers get built; no state changes."""
    results = []

    def run(*stand_ins: Any) -> None:
        with as_dry_run(), internals.symbolic_scope():
            results.append(function(*stand_ins))

    hand_back_jax_state()
    native.run_on_placeholders(run, data)
    return results[-1]
