"""These rules find, from the arguments of `fit`, what a guarded run refuses about its data and its
callbacks.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import cause_and_fix
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.user_code import user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import introspection
from safelayers.guarding import traced_values
from safelayers.guarding.step_references import Reference, StepReferences, summary_of
from safelayers.inputs import callback_code, stream_state
from safelayers.models import data_order, epoch_length, monitors, schedules
from safelayers.models.guarded import is_guarded

# Keras's own callbacks, and `Guard`, add these keys to the logs.
_ADDED_KEYS = "learning_rate", "lr", "skipped_steps"
_BATCH_HOOKS = [f"on_{phase}batch_{end}" for phase in ("", "train_") for end in ("begin", "end")]


def _refusal_of(check: Callable[..., None], *args: Any) -> Iterator[Finding]:
    try:
        check(*args)
    except SafeLayersError as refusal:
        yield error(*cause_and_fix(refusal))


def data_runs_out(context: CheckContext) -> Iterator[Finding]:
    plan, model = context.config.plan, context.model
    yield from (found := list(_refusal_of(epoch_length.check_plan, model, plan)))
    if found or len(plan.epochs) < 2:
        return
    # A stream that does not state its length has one if the sample has read all of it.
    if plan.steps_per_epoch and (batches := context.data.length):
        yield from _refusal_of(epoch_length.check_batch_count, model, plan, batches)
    if inspect.isgenerator(plan.validation_data) and (batches := context.held_out.length):
        yield from _refusal_of(epoch_length.check_validation_count, plan, batches)


def shuffled_state(context: CheckContext) -> Iterator[Finding]:
    yield from _refusal_of(data_order.check_stateful, context.model, context.config.plan)


def spent_schedule(context: CheckContext) -> Iterator[Finding]:
    with user_code():
        found = list(_refusal_of(schedules.check_not_spent, context.model))
    yield from found


def monitor_mode(context: CheckContext) -> Iterator[Finding]:
    for pair in monitors.with_directions(context.model, context.config.plan.callbacks):
        yield from _refusal_of(monitors.check_mode, *pair)
        if not is_guarded(context.model):
            yield from _refusal_of(monitors.check_guessed_mode, *pair)


def _logged_keys(context: CheckContext) -> list[str]:
    context.require_a_step()
    keys = tested = context.first_step.keys
    if not context.config.is_validated:
        return keys
    if introspection.overrides(context.model, "train_step", "test_step", "compute_step"):
        context.skip_if_found("validation_crash")
        tested = list(context.validation_logs)
    return [*keys, *(f"val_{key}" for key in tested)]


def missing_monitor(context: CheckContext) -> Iterator[Finding]:
    plan = context.config.plan
    if not (callbacks := monitors.needing_a_key(plan.callbacks)):
        return
    keys, unknown = _logged_keys(context), []
    for callback in callbacks:
        if callback.monitor in (*monitors.keys_for(callback, keys), *_ADDED_KEYS):
            continue
        has_own_loop = introspection.overrides(context.model, "fit", "evaluate")
        if has_own_loop or monitors.loggers_before(callback, plan):
            unknown.append(callback.monitor)
        else:
            yield from _refusal_of(monitors.refuse_missing, callback, plan, keys)
    if unknown:
        raise NotRun(f"your own code may add {unknown[0]!r} to the logs")


def _changed_by(
    callback: Any, functions: list[Any], plain: list[Reference], variables: list[Any]
) -> Reference | None:
    """Return a value of the step that these functions of a callback are seen to set."""
    held = set(map(id, stream_state.reachable(callback)))
    for function in functions:
        names = summary_of(function.__code__)
        assigned = callback_code.assigned_names(function, callback)
        for place in plain:
            is_own = place.holder is vars(callback) and function.__name__ != "__init__"
            if place.key in (names.written if is_own else assigned):
                return place
            is_named = isinstance(place.holder, list) or place.key in names.strings
            if names.stores_items and is_named and id(place.holder) in held:
                return place
        for variable, place in variables:
            is_reached = id(variable) in held or place.key in names.attributes
            if is_reached and any(
                x.startswith(("assign", "set_weights")) for x in names.attributes
            ):
                return place
    return None


def stale_value(context: CheckContext) -> Iterator[Finding]:
    model, callbacks = context.model, context.config.plan.callbacks
    if not any(map(callback_code.is_users, callbacks)) or not traced_values.is_traced(model):
        return
    context.inference_pass  # noqa: B018
    references = StepReferences(model)
    variables = traced_values.constant_variables(model, references)
    for callback in filter(callback_code.is_users, callbacks):
        functions = callback_code.functions_of(callback)
        if is_guarded(model):  # It traces the step again after a change between two epochs.
            hooks = (getattr(callback, name, None) for name in _BATCH_HOOKS)
            in_batches = [getattr(hook, "__func__", hook) for hook in hooks]
            functions = [x for x in functions if x in in_batches]
        if place := _changed_by(callback, functions, references.plain, variables):
            yield warning(
                f"{type(callback).__name__} sets {place.description}, but the compiled step will "
                "keep the value that it was traced with.",
                traced_values.USE_A_WEIGHT,
            )
