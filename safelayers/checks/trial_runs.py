"""This module makes short runs of training from the start: as compiled, at another rate, or with
Adam.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.checks import compiled_model, isolation
from safelayers.checks.check_context import CheckContext, StepResult, computed_once
from safelayers.checks.clock import OutOfTime, countdown
from safelayers.checks.finding_text import cause_and_fix, summarize_error
from safelayers.checks.report import Finding, NotRun, error
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasOptimizer, keras, patch_attributes
from safelayers.guarding import optimizers, snapshots
from safelayers.models.guarded import guard

_STEPS, _SECONDS = 20, 3.0
_MOST_WEIGHTS_FOR_ADAM = 2**22  # Adam's slots are memory that the planned run does not need.


class OptimizerSetting(NamedTuple):
    """A setting says how a trial run is optimized. The default is as the model was compiled."""

    rate: float | None = None
    adam: bool = False  # Adam then takes the place of the model's own optimizer.


def rate_of(context: CheckContext) -> float | None:
    """Return the learning rate, or None under a schedule."""
    if len(optimizers.held_by(context.model)) != 1:
        raise NotRun("the step does not have one optimizer")
    if context.config.plan.has_callback(keras.callbacks.LearningRateScheduler):
        raise NotRun("a callback sets the learning rate")
    return _rate(leading_optimizer(context))


def _rate(optimizer: KerasOptimizer) -> float | None:
    variable = optimizers.rate_variable(optimizer)
    return None if variable is None else float(variable.numpy())


def leading_optimizer(context: CheckContext) -> KerasOptimizer:
    """Return the optimizer, or of a `MultiOptimizer` the one whose rate is highest for its kind."""
    several = optimizers.with_own_rates(context.model)
    return max(several, key=lambda x: (_rate(x) or 0) / optimizers.default_rate(x))


def with_adam(context: CheckContext, *rates: float) -> list[OptimizerSetting]:
    """Return a setting with Adam for each rate, or none if that would cost too much memory."""
    size = sum(math.prod(variable.shape) for variable in context.gradients.variables)
    if size > _MOST_WEIGHTS_FOR_ADAM:
        return []
    return [OptimizerSetting(rate, adam=True) for rate in rates]


@computed_once
def _adam(context: CheckContext) -> dict[str, Any]:
    """Return the model's attributes while Adam trains it."""
    adam = keras.optimizers.Adam()
    if context.gradients.scales_loss:
        adam = keras.mixed_precision.LossScaleOptimizer(adam)
    with patch_attributes(context.model, optimizer=adam):
        context.keep_optimizers()
    return {"optimizer": adam, **compiled_model.untraced(context.model)}


@contextlib.contextmanager
def running(context: CheckContext, setting: OptimizerSetting) -> Iterator[None]:
    """Steps made inside use this setting, and are rolled back at the end."""
    context.require_a_step()
    model, attributes = context.model, _adam(context) if setting.adam else {}
    with patch_attributes(model, **attributes), context.rolled_back():
        if setting.rate is not None:
            leading = leading_optimizer(context)
            for each in optimizers.with_own_rates(model):
                if each is leading or (_rate(each) or 0) > setting.rate:
                    optimizers.rate_variable(each).assign(setting.rate)
        yield
        if setting.adam:
            attributes["train_function"] = model.train_function


def train(
    context: CheckContext,
    cycle: Iterable[Batch],
    steps: int = _STEPS,
    enough: Callable[[list[StepResult]], bool] = lambda steps: False,
) -> list[StepResult]:
    """Train for `steps`, or for fewer if they are slow, one fails, or `enough` says so."""
    is_late, made = countdown(_SECONDS), []
    for batch in itertools.islice(itertools.cycle(cycle), steps):
        made.append(context.step(batch))
        if (len(made) >= 3 and is_late()) or made[-1].has_failed or enough(made):
            break
    return made


@computed_once
def as_compiled(context: CheckContext) -> list[StepResult]:
    with running(context, OptimizerSetting()):
        return train(context, context.data.batches)


def largest_move(context: CheckContext) -> float:
    """Return the largest change of any weight, averaged over the steps of a trial."""
    with running(context, OptimizerSetting()):
        steps, start = train(context, context.data.batches), context.values.of
        moves = (
            np.abs(snapshots.read(v) - start(v)).max(initial=0) for v in context.gradients.variables
        )
        return float(max(moves, default=0)) / len(steps)


def with_origin(context: CheckContext, symptom: str, cycle: list[Batch], steps: int = 1) -> Finding:
    """Return the error for a NaN, with the place where a guarded run of these steps says that it
    begins.
    """
    cause = "A loss or a gradient is NaN or inf."
    fix = "Look for a log, root or division that can meet 0, and add an epsilon."
    try:
        context.clock.require_time()
        with isolation.model_kept(context.model, context.values):
            guard(context.model, stock_parts=False)
            for batch in itertools.islice(itertools.cycle(cycle), steps):
                context.clock.require_time()
                weighted = context.config.weighted(batch)
                with user_code():
                    context.model.train_on_batch(*weighted)
    except OutOfTime:
        pass  # The finding stands without its origin.
    except UserCodeError as stopped:
        if isinstance(stopped.failure, SafeLayersError):
            cause, fix = cause_and_fix(stopped.failure)
        else:
            cause += f" The search for its origin met {summarize_error(stopped.failure):.200}"
    return error(f"{symptom} {cause}", fix)
