"""`FitRun` makes the checks that concern a whole `fit`, and not one of its steps."""

from typing import Any

from safelayers.frameworks import KerasModel, internals
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.model_guard import ModelGuard
from safelayers.inputs import callback_code
from safelayers.models import data_order, epoch_length, monitors, schedules
from safelayers.models.planned_fit import PlannedFit


class FitRun:
    """The constructor refuses what the arguments show, and `GuardCallback` calls the rest."""

    def __init__(self, model: KerasModel, plan: PlannedFit) -> None:
        self._model, self._plan, self._allowing = model, plan, ModelGuard.of(model).allowing
        self._monitored = monitors.MonitoredKeys(plan, self._allowing)
        self._has_begun = self._was_validated = False
        self._first_validation: int | None = None  # It made so many steps.
        self.has_users_callbacks = any(map(callback_code.is_users, plan.callbacks))
        internals.forget_validation_data(model)
        with self._allowing():
            monitors.settle_modes(model, plan.callbacks)
            epoch_length.check_plan(model, plan)
            data_order.check_stateful(model, plan)

    def begin_steps(self) -> None:
        """Call this before an epoch's first step, when the callbacks have prepared the model."""
        if not self._has_begun:
            with self._allowing():
                schedules.check_not_spent(self._model)
        self._has_begun, self._was_validated = True, False

    def _steps_made(self, state: GuardState) -> int:
        """Return the steps of a pass that has ended. The last execution counts as a full one."""
        if state.done_at_step is None:
            return 0
        return state.done_at_step + internals.steps_per_execution(self._model)

    def end_validation(self, state: GuardState, epoch: int | None) -> None:
        made, self._was_validated = self._steps_made(state), True
        if self._first_validation is None:
            self._first_validation = made
        if not getattr(self._model, "stop_evaluating", False):
            with self._allowing():
                epoch_length.check_validation(self._plan, epoch, made, self._first_validation)

    def end_epoch(
        self, state: GuardState, epoch: int, logs: Any, planned_steps: int | None
    ) -> None:
        if not self._model.stop_training:
            with self._allowing():
                epoch_length.check_epoch(self._plan, epoch, self._steps_made(state), planned_steps)
        self._monitored.before_callbacks(logs, self._was_validated)

    def end(self) -> None:
        with self._allowing():
            self._monitored.at_end()
