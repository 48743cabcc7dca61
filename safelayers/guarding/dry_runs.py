"""A dry run executes a user's code to learn its structure, without changing the model."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from safelayers.frameworks import KerasModel, internals, introspection, native
from safelayers.frameworks.stack import hand_back_jax_state
from safelayers.guarding import context, snapshots
from safelayers.guarding.hook_errors import HookError

T = TypeVar("T")


def in_dry_run() -> bool:
    """Return whether the code runs for its structure alone, so that its values mean nothing."""
    return context.current().dry_run or internals.in_symbolic_scope()


def as_dry_run() -> contextlib.AbstractContextManager[object]:
    """Run code whose faults are of no interest."""
    return context.updated(dry_run=True)


def dry_run(function: Callable[..., T], *data: Any) -> T:
    """Run `function` on placeholders for `data`. Layers get built, and no variable changes."""
    results = []

    def run(*placeholders: Any) -> None:
        with as_dry_run(), internals.symbolic_scope():
            results.append(function(*placeholders))

    hand_back_jax_state()
    native.run_on_placeholders(run, data)
    return results[-1]


def dry_run_on_values(function: Callable[..., T], model: KerasModel, *data: Any) -> T:
    """Run `function` on `data` itself, for code that reads values. The model does not change."""
    hand_back_jax_state()
    states = introspection.recurrent_states(introspection.layers_in(model))
    variables = [*model.variables, *states, *internals.metrics_variables(model)]
    with as_dry_run(), snapshots.global_generators_kept(), snapshots.stateless(variables):
        return native.run_on_values(function, data, variables)


def failure_of(function: Callable[[], object]) -> Exception | None:
    """Call a user's code, and return what it raises.

    Code that is right may fail in a dry run, since it may need real values or other data. The
    caller must try something else, or say which check is off. If the fault is real, or is ours,
    the step itself will meet it.
    """
    try:
        function()
    except HookError as ours:
        raise ours.failure from None
    except Exception as failure:
        return failure
    return None
