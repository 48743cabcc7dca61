"""`FitRun` makes the checks that concern a whole `fit`, and not one of its steps."""

from typing import Any

from safelayers.frameworks import KerasModel, internals, introspection
from safelayers.guarding import faults, traced_values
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
        self._trained: tuple[Any, list[bool]] | None = None
        self.has_users_callbacks = any(map(callback_code.is_users, plan.callbacks))
        with self._allowing():
            monitors.settle_modes(model, plan.callbacks)
            epoch_length.check_plan(model, plan)
            data_order.check_stateful(model, plan)

    def begin_steps(self) -> None:
        """Call this before an epoch's first step, when the callbacks have prepared the model."""
        with self._allowing():
            if not self._has_begun:
                schedules.check_not_spent(self._model)
            if self.has_users_callbacks:
                self._require_same_frozen_layers()
        self._has_begun, self._was_validated = True, False

    def _require_same_frozen_layers(self) -> None:
        model = self._model
        layers, token = introspection.layers_in(model), internals.compile_token(model)
        before, self._trained = self._trained, (token, [x.trainable for x in layers])
        if before is None or before[0] is not token or len(before[1]) != len(layers):
            return
        changed = [x for x, was in zip(layers, before[1], strict=True) if x.trainable != was]
        if changed and traced_values.is_traced(model):
            faults.refuse(
                f"A callback has set `trainable` of layer '{changed[0].name}', but the compiled "
                "step goes on training the weights that it was traced with. End this fit, set "
                "`trainable`, compile again, and call fit with initial_epoch.",
                "stale_value",
            )

    def _steps_made(self, state: GuardState) -> int:
        """Return the steps of a pass that has ended. The last execution counts as a full one."""
        if state.execution_done is None:
            return 0
        return state.execution_done + int(self._model.steps_per_execution)

    def end_validation(self, state: GuardState, epoch: int | None) -> None:
        made, self._was_validated = self._steps_made(state), True
        if self._first_validation is None:
            self._first_validation = made
        if not getattr(self._model, "stop_evaluating", False):
            with self._allowing():
                epoch_length.check_validation(self._plan, epoch, made, self._first_validation)

    def end_epoch(self, state: GuardState, epoch: int, planned_steps: int | None) -> None:
        if not self._model.stop_training:
            with self._allowing():
                epoch_length.check_epoch(self._plan, epoch, self._steps_made(state), planned_steps)
        self._monitored.before_callbacks(self._was_validated)

    def end(self) -> None:
        with self._allowing():
            self._monitored.at_end()
