"""These checks refuse data that runs out before the run does.

Keras only warns. It then makes short or empty epochs, or replays the first batches of a generator.
"""

import inspect
import math

from safelayers.frameworks import KerasModel, internals
from safelayers.guarding import faults
from safelayers.models.planned_fit import PlannedFit

_RESTARTABLE = (
    "Pass data that can start again, such as a keras.utils.PyDataset, or let the generator loop "
    "for ever and pass {}."
)


def check_plan(model: KerasModel, plan: PlannedFit) -> None:
    """Raise if the arguments of `fit` show that the data will run out."""
    steps, epochs = plan.steps_per_epoch, len(plan.epochs)
    if inspect.isgenerator(plan.x) and steps is None and epochs > 1:
        faults.refuse(
            f"fit got a generator for {epochs} epochs, but the first epoch ends only when the "
            f"generator is spent. {_RESTARTABLE.format('steps_per_epoch')}",
            "data_runs_out",
        )
    is_one_pass = inspect.isgenerator(plan.validation_data) and plan.validation_steps is None
    if is_one_pass and plan.validations > 1:
        faults.refuse(
            f"validation_data is a generator, which the first of {plan.validations} validations "
            f"will use up. {_RESTARTABLE.format('validation_steps')}",
            "data_runs_out",
        )
    if steps is not None and epochs > 1 and (batches := plan.batches()) is not None:
        check_batch_count(model, plan, batches)


def check_batch_count(model: KerasModel, plan: PlannedFit, batches: int) -> None:
    """Raise if training data of so many batches leaves an epoch short of `steps_per_epoch`."""
    steps, epochs = plan.steps_per_epoch or batches, len(plan.epochs)
    if inspect.isgenerator(plan.x):
        runs_out, fix = steps * epochs > batches, "Let the generator loop for ever."
    else:
        runs_out = internals.runs_out_of_data(model, plan.x, batches, steps, epochs)
        fix = f"Leave steps_per_epoch out, or pass steps_per_epoch={batches}."
    if runs_out and epochs > 1:
        faults.refuse(
            f"fit got steps_per_epoch={steps} for {epochs} epochs, but the data has {batches} "
            f"batches, so it runs out in the middle of an epoch. {fix}",
            "data_runs_out",
        )


def check_validation_count(plan: PlannedFit, batches: int) -> None:
    """Raise if a generator of so many batches does not last for all the validations."""
    if plan.validations > 1 and (plan.validation_steps or batches) * plan.validations > batches:
        faults.refuse(
            f"validation_data is a generator of {batches} batches, which runs out before the last "
            f"of {plan.validations} validations. {_RESTARTABLE.format('validation_steps')}",
            "data_runs_out",
        )


def check_epoch(plan: PlannedFit, epoch: int, made: int, planned: int | None) -> None:
    """Raise if an epoch has ended after fewer steps than `steps_per_epoch`, or after none.

    In a run of one epoch, `steps_per_epoch` is only an upper limit.
    """
    least = min(plan.steps_per_epoch or 1, planned or math.inf)
    if made < least and len(plan.epochs) > 1:
        of_steps = f" of steps_per_epoch={plan.steps_per_epoch}" if plan.steps_per_epoch else ""
        faults.refuse(
            f"The training data ran out in epoch {epoch}, after {made} steps{of_steps}. Let a "
            "generator loop for ever; let a dataset repeat(), or make it of a function that "
            "returns a new generator each time.",
            "data_runs_out",
        )


def check_validation(plan: PlannedFit, epoch: int | None, made: int, at_first: int) -> None:
    """Raise if a validation has made fewer steps than the first one did, and than were asked."""
    if made < min(at_first, plan.validation_steps or 1):
        faults.refuse(
            f"The validation data ran out in epoch {epoch}, after {made} steps, where the first "
            f"validation made {at_first}. {_RESTARTABLE.format('validation_steps')}",
            "data_runs_out",
        )
