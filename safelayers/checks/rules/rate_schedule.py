"""These rules compare a learning rate schedule with the length of the run."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding, warning
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.frameworks import keras
from safelayers.models import schedules
from safelayers.models.schedules import Schedule

_POINTS = 48


def _schedules(context: CheckContext) -> list[Schedule]:
    context.skip_if_found("spent_schedule")
    return list(filter(None, schedules.of_model(context.model)))


@user_code()
def _rates(schedule: Schedule, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
    """Return some of these steps, more of the early ones, and the rate at each."""
    span = max(last - first, 1)
    offsets = np.concatenate([np.linspace(0, span, _POINTS), np.geomspace(1, span, _POINTS)])
    steps = first + np.unique(offsets.round().astype("int64"))
    return steps, schedule.rates(steps)


def _start_of_tail(steps: np.ndarray, is_in_tail: np.ndarray) -> float:
    """Return the step from which on a condition always holds."""
    others = np.flatnonzero(~is_in_tail)
    first = others[-1] + 1 if len(others) else 0
    return steps[first] if first < len(steps) else np.inf


def _highest_after(schedule: Schedule, last: int) -> float:
    try:
        return _rates(schedule, last, 100 * last)[1].max()
    except UserCodeError:  # A schedule may be a table that ends with the run.
        return 0.0


def schedule_length(context: CheckContext) -> Iterator[Finding]:
    for schedule in _schedules(context):
        (total, an_epoch), start = context.planned_steps(), schedule.step
        steps, rates = _rates(schedule, start, start + total - 1)
        peak = max(rates.max(), _rates(schedule, 0, start)[1].max() if start else 0)
        dead = _start_of_tail(steps, rates <= 1e-3 * peak) - start
        flat = _start_of_tail(steps, np.isclose(rates, rates[-1], 1e-6, 0)) - start
        # With early stopping, `epochs` is only a limit, and may be far more than the run will take.
        stops_early = context.config.plan.has_callback(keras.callbacks.EarlyStopping)
        too_soon = min(total / 2, 2 * an_epoch) if stops_early else total / 2
        # This is what comes of giving the epochs where steps are meant.
        ends_at_once = 0 < flat <= 1.25 * an_epoch <= total / 3 and rates[-1] <= 0.101 * peak
        counts = f"The run has {total} steps, {an_epoch} an epoch"
        counts += f", after the {start} that the optimizer has made" * bool(start)
        if peak > 0 and (dead < too_soon or ends_at_once):
            end = int(min(dead, flat))
            yield warning(
                f"{counts}. But after about {end} of them its {schedule.name} has fallen from "
                f"{peak:.3g} to {rates[steps == start + end][0]:.3g}, and does not rise again.",
                f"A schedule counts steps, not epochs: let it last {start + total}, as with "
                f"decay_steps={start + total}.",
            )
        elif (later := _highest_after(schedule, start + total)) > 2 * peak:
            yield warning(
                f"{counts}. In those its {schedule.name} reaches only {peak:.3g}, of the "
                f"{later:.3g} that it warms up to.",
                f"Shorten the warm-up, as with warmup_steps={max(total // 10, 1)}.",
            )


def restarted_schedule(context: CheckContext) -> Iterator[Finding]:
    config = context.config
    if not config.initial_epoch or config.plan.has_callback(keras.callbacks.BackupAndRestore):
        return
    for schedule in (x for x in _schedules(context) if not x.step):
        total, an_epoch = context.planned_steps()
        missing = config.initial_epoch * an_epoch
        steps = [0, missing, total - 1, missing + total - 1]
        try:
            with user_code():
                first, resumed, end, planned_end = schedule.rates(steps)
        except UserCodeError:
            continue  # It has no rate beyond this run, so was made for it.
        # A new schedule for a second phase is over, or nearly, when this run ends.
        if abs(end - planned_end) > 0.02 * max(first, resumed, end):
            yield warning(
                f"fit resumes at initial_epoch={config.initial_epoch}, which is step {missing}, "
                f"but the optimizer is at step 0, as after load_weights. So its {schedule.name} "
                f"begins anew, at {first:.3g} in place of {resumed:.3g}.",
                "Resume from a whole model, keras.models.load_model(path), or else call "
                f"model.optimizer.iterations.assign({missing}).",
            )
