"""Short runs of training from the start: as compiled, at another rate, or with Adam."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.checks import isolation
from safelayers.checks.clock import OutOfTime, countdown
from safelayers.checks.report import Finding, NotRun, error
from safelayers.checks.slicing import Batch
from safelayers.checks.subject import Step, Subject, evidence
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.checks.wording import cause_and_fix, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, native, patch_attributes
from safelayers.guarding import optimizers, snapshots
from safelayers.models.guarded import guard

_STEPS, _SECONDS = 20, 3.0
_MOST_WEIGHTS_FOR_ADAM = 2**22  # its slots are memory that the planned run does not need


class Setting(NamedTuple):
    """By default, as compiled."""

    rate: float | None = None
    adam: bool = False  # in place of the model's own optimizer


def rate_of(subject: Subject) -> float | None:
    """The learning rate, or None under a schedule."""
    if len(optimizers.of(subject.model)) != 1:
        raise NotRun("the step does not have one optimizer")
    if subject.plan.has_callback(keras.callbacks.LearningRateScheduler):
        raise NotRun("a callback sets the learning rate")
    variable = optimizers.rate_variable(subject.model.optimizer)
    return None if variable is None else float(variable.numpy())


def with_adam(subject: Subject, *rates: float) -> list[Setting]:
    """None where that would cost too much memory."""
    size = sum(math.prod(variable.shape) for variable in subject.tap.variables)
    if size > _MOST_WEIGHTS_FOR_ADAM:
        return []
    return [Setting(rate, adam=True) for rate in rates]


@evidence
def _adam(subject: Subject) -> dict[str, Any]:
    """The model's attributes while Adam trains it."""
    adam, step = keras.optimizers.Adam(), subject.model.train_step
    if subject.tap.scales_loss:
        adam = keras.mixed_precision.LossScaleOptimizer(adam)
    # JAX keeps its traces by function, and must not take one optimizer's for another's.
    own = {"train_step": lambda *args: step(*args)} if native.steps == "function" else {}
    with patch_attributes(subject.model, optimizer=adam):
        subject.keep_optimizers()
    return {"optimizer": adam, "train_function": None, **own}


@contextlib.contextmanager
def running(subject: Subject, setting: Setting) -> Iterator[None]:
    """Steps made inside use this setting, and are taken back at the end."""
    subject.require_a_step()
    model, attributes = subject.model, _adam(subject) if setting.adam else {}
    with patch_attributes(model, **attributes), subject.taken_back():
        if setting.rate is not None:
            optimizers.rate_variable(model.optimizer).assign(setting.rate)
        yield
        if setting.adam:
            attributes["train_function"] = model.train_function


def train(
    subject: Subject,
    cycle: Iterable[Batch],
    steps: int = _STEPS,
    enough: Callable[[list[Step]], bool] = lambda steps: False,
) -> list[Step]:
    """Some steps, fewer if they are slow."""
    is_late, made = countdown(_SECONDS), []
    for batch in itertools.islice(itertools.cycle(cycle), steps):
        made.append(subject.step(batch))
        if (len(made) >= 3 and is_late()) or made[-1].has_failed or enough(made):
            break
    return made


@evidence
def as_compiled(subject: Subject) -> list[Step]:
    with running(subject, Setting()):
        return train(subject, subject.data.batches)


def largest_move(subject: Subject) -> float:
    """Of any weight, in a step of a trial."""
    with running(subject, Setting()):
        steps, start = train(subject, subject.data.batches), subject.values.of
        moves = (np.abs(snapshots.read(v) - start(v)).max(initial=0) for v in subject.tap.variables)
        return float(max(moves, default=0)) / len(steps)


def with_origin(subject: Subject, symptom: str, cycle: list[Batch], steps: int = 1) -> Finding:
    """The error for a NaN, and where a guarded run of these steps says that it is born."""
    cause = "A loss or a gradient is NaN or inf."
    fix = "Look for a log, root or division that can meet 0, and add an epsilon."
    try:
        subject.clock.require_time()
        with isolation.model_kept(subject.model, subject.values):
            guard(subject.model, stock_parts=False)
            for batch in itertools.islice(itertools.cycle(cycle), steps):
                subject.clock.require_time()
                weighted = subject.plan.weighted(batch)
                with user_code():
                    subject.model.train_on_batch(*weighted)
    except OutOfTime:
        pass  # The finding stands without its origin.
    except UserCodeError as stopped:
        if isinstance(stopped.failure, SafeLayersError):
            cause, fix = cause_and_fix(stopped.failure)
        else:
            cause += f" The search for its origin met {gist(stopped.failure):.200}"
    return error(f"{symptom} {cause}", fix)
