"""This module reads the learning rate schedules of a model, and refuses one that is spent."""

from typing import Any, NamedTuple

import numpy as np

from safelayers.frameworks import KerasModel, dtype_of, internals, keras, ops, to_numpy
from safelayers.guarding import dry_runs, faults, optimizers

# A schedule that ends at 0 may leave this much through rounding.
_ZERO = 1e-12
_FARTHEST_STEP = 2**30


class Schedule(NamedTuple):
    function: Any
    step: int  # Its optimizer will ask for this step next.
    step_dtype: str

    @property
    def name(self) -> str:
        return type(self.function).__name__

    def rates(self, steps: Any) -> np.ndarray:
        steps = np.clip(np.round(steps), 0, _FARTHEST_STEP)
        each = (self.function(ops.convert_to_tensor(int(step), self.step_dtype)) for step in steps)
        return np.array([float(np.max(to_numpy(ops.convert_to_tensor(x)))) for x in each])


def of_model(model: KerasModel) -> list[Schedule | None]:
    """Return the schedule of each of the model's optimizers, or None for one that has none."""
    found: list[Schedule | None] = []
    for optimizer in optimizers.with_own_rates(model):
        function = internals.rate_holder(optimizer)
        is_schedule = isinstance(function, keras.optimizers.schedules.LearningRateSchedule)
        step, dtype = internals.steps_made(optimizer), dtype_of(optimizer.iterations)
        found.append(Schedule(function, step, dtype) if is_schedule else None)
    return found


def _is_spent(schedule: Schedule) -> bool:
    if not schedule.step or schedule.rates([schedule.step])[0] > _ZERO:
        return False
    # A warm-up or a restart is 0 for a while too.
    later: list[float] = []
    steps = schedule.step + np.geomspace(1, 2**20, 32)
    # A schedule may be a table that ends with the run, and then it shows nothing.
    dry_runs.failure_of(lambda: later.extend(schedule.rates(steps)))
    return max(later, default=1) <= _ZERO


def check_not_spent(model: KerasModel) -> None:
    """Raise if earlier training has left every learning rate at 0 for good."""
    schedules = of_model(model)
    if schedules and all(x is not None and _is_spent(x) for x in schedules):
        spent = next(filter(None, schedules))
        faults.refuse(
            f"The optimizer has made {spent.step} steps already, and its {spent.name} gives a "
            "learning rate of 0 from there on, so no weight would move. Compile with a new "
            "optimizer, or with a schedule whose steps cover all the epochs.",
            "spent_schedule",
        )
