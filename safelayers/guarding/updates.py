"""This module checks each optimizer's update in a step, and backs up each variable that it writes.

Nothing lists where a user's optimizers and variables may live. While a step runs, the methods by
which any of them changes are wrapped on their classes, for the step's thread alone.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras as keras3

from safelayers.frameworks import (
    KerasLayer,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    ops,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, finite_checks, optimizers, replicas
from safelayers.guarding.all_finite import first_bad, screen
from safelayers.guarding.backup import Backup
from safelayers.guarding.step import Step

Method = Callable[..., Any]
# A gradient is a tensor, some rows of one for an embedding, or None where nothing connects.
Gradients = list[Any]


@contextlib.contextmanager
def watch_optimizers(step: Step) -> Iterator[None]:
    """Check the update of every optimizer that runs inside the block."""
    wrappers: dict[str, Method] = {internals.apply: _apply}
    if native.has_stateless_steps:
        wrappers["stateless_apply"] = _stateless_apply
    with contextlib.ExitStack() as scopes:
        for name, wrapper in wrappers.items():
            if step.runs_user_code:
                owners = [cls for cls in internals.optimizer_classes() if name in vars(cls)]
            else:  # Only the compiled optimizer can run, and to wrap one instance is quicker.
                owners = [step.model.optimizer] if step.training else []
            scopes.enter_context(wrap_method(owners, wrapper, name))
        yield


def watch_variables(step: Step) -> contextlib.AbstractContextManager[None]:
    """Back up what the step may write to, apart from statistics and the work of optimizers."""
    if step.training and step.is_hand_written:
        # These may change with no call that Python sees: in place, or in a finished graph.
        held = (v for x in optimizers.held_by(step.model) for v in internals.optimizer_state(x))
        step.backup.keep([*step.model.trainable_variables, *held])
    if step.skips is not None or (step.training and step.is_hand_written):
        step.backup.keep(internals.metrics_variables(step.model))
    return watch_assignments(step)


@contextlib.contextmanager
def watch_assignments(step: Step) -> Iterator[None]:
    """Back up each variable just before the step first assigns to it."""
    with contextlib.ExitStack() as scopes:
        # Keras's own layers write only to their statistics, so a model of those pays nothing.
        if step.runs_user_code:
            for cls, name in native.variable_writers:
                scopes.enter_context(wrap_method([cls], _write, name))
        yield


def statistics(layers: list[KerasLayer]) -> list[KerasVariable]:
    """Return the variables that a forward pass of these layers is known to change."""
    moving = (x for x in layers if x.trainable or getattr(x, "stateful", False))
    own = [v for x in moving for v in internals.own_variables(x) if not v.trainable]
    return own + introspection.recurrent_states(layers)


def _write(variable: KerasVariable, write: Method, /, *args: Any, **kwargs: Any) -> Any:
    current = context.current()
    if current.finding_flag and not isinstance(variable, keras3.Variable):
        return variable  # The dry run's `StatelessScope` has no hold on TensorFlow's own variables.
    is_real = not (current.in_update or current.dry_run or internals.in_stateless_scope())
    if current.step is not None and is_real and native.is_variable(variable):
        current.step.backup.keep([variable])
    return write(*args, **kwargs)


def _apply(optimizer: KerasOptimizer, apply: Method, /, *args: Any, **kwargs: Any) -> Any:
    current = context.current()
    if current.step is None or current.in_update:
        return apply(*args, **kwargs)
    if dry_runs.in_dry_run():
        return None
    gradients, weights, run = internals.read_update(optimizer, apply, *args, **kwargs)
    with context.updated(in_update=True):
        return _checked_update(
            current.step, current.step.backup, optimizer, gradients, weights, run
        )


def _stateless_apply(
    optimizer: KerasOptimizer,
    apply: Method,
    optimizer_variables: list[Tensor],
    grads: Gradients,
    trainable_variables: list[Tensor],
) -> Any:
    """Check an update on JAX, for which the values are lent to their variables."""
    current, weights = context.current(), internals.optimized(optimizer)
    variables = [*weights, *optimizer.variables]
    values = [*trainable_variables, *optimizer_variables]
    is_real = not current.in_update and not dry_runs.in_dry_run()
    if current.step is None or not is_real or len(variables) != len(values):
        return apply(optimizer_variables, grads, trainable_variables)

    def run(gradients: Gradients) -> Any:
        new_weights, new_state = apply(optimizer_variables, gradients, trainable_variables)
        for update in zip(variables, [*new_weights, *new_state], strict=True):
            scope.add_update(update)
        return new_weights, new_state

    lent = list(zip(variables, values, strict=True))
    with keras.StatelessScope(lent) as scope, context.updated(in_update=True):
        # No variable is written to, so the step's own backup needs none of these values.
        return _checked_update(current.step, Backup(), optimizer, list(grads), weights, run)


def _checked_update(
    step: Step,
    backup: Backup,
    optimizer: KerasOptimizer,
    gradients: Gradients,
    weights: list[KerasVariable],
    run: Callable[[Gradients], Any],
) -> Any:
    """Check the gradients and the update that `run(gradients)` makes of them."""
    pairs = [(g, w) for g, w in zip(gradients, weights, strict=True) if g is not None]
    if not pairs:
        return run(gradients)  # The optimizer has its own answer to that.
    values, owners = [optimizers.dense_values(g) for g, _ in pairs], [w for _, w in pairs]
    internals.build_optimizer(optimizer, weights)  # Its slots must exist before they are copied.
    state, rate = internals.optimizer_state(optimizer), optimizers.learning_rate(optimizer)
    is_provable = rate is not None and optimizers.is_provably_finite(optimizer, owners)
    is_reachable = native.current_trace() is step.log.trace  # No check can leave an inner trace.

    first = first_bad(values, optimizers.overflow_factor(optimizer, rate) if is_provable else 0.0)
    if step.on_gradients is not None:
        step.on_gradients(owners, screen(values))
    scale = internals.loss_scale(optimizer)
    overflow = finite_checks.check_gradients(step, first, owners, scale)
    if scale is not None:
        step.scales_loss = True
        if native.adds_up_gradients and replicas.count() > 1:
            gradients = _overflow_on_all_replicas(gradients, overflow)

    if is_reachable:
        step.checked_weights.update(map(id, weights))
    if is_provable:
        found, code = optimizers.find_overflow(optimizer, values, first, rate)
        finite_checks.report_update(found, code, owners, rate)
        postpone = step.postpone_update
        if postpone is not None and postpone(optimizer, values, owners, lambda: run(gradients)):
            return None

    is_first_update = not any(variable in backup for variable in state)
    slots, touched = [v for v in state if len(v.shape)], weights
    if optimizers.is_plain_sgd(optimizer) and not step.is_hand_written and is_reachable:
        touched = list(map(native.touched, weights, gradients))
    backup.keep([*touched, *state])
    if not is_provable:
        before = backup.values_before([*touched, *slots])
        result = run(gradients)
        after = list(map(native.read, [*touched, *slots]))
        finite_checks.check_update([*weights, *slots], before, after, rate)
        return result
    is_alone = is_first_update and is_reachable and not step.is_hand_written
    if not (native.in_xla() and is_alone and replicas.count() == 1):
        return run(gradients)
    with optimizers.skip_update_if(step.has_failed(), optimizer) as skipped:
        result = run(gradients)
    step.skipped_slots = skipped, len(step.log.checks)
    return result


def _overflow_on_all_replicas(gradients: Gradients, overflow: Tensor) -> Gradients:
    """Spread one replica's overflow to all, since Keras 3's loss scaling asks only the first."""
    anywhere = replicas.total(ops.cast(overflow, "float32")) > 0
    first = next(i for i, g in enumerate(gradients) if g is not None)
    poisoned = ops.where(anywhere, math.nan, ops.convert_to_tensor(gradients[first], sparse=False))
    return [*gradients[:first], poisoned, *gradients[first + 1 :]]
