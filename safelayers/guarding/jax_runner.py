"""On JAX a guarded step is a pure function from the model's state to a new state.

The fault record rides at the end of that state, and a step that has failed returns the old state.
The states of stateful RNNs ride there too, since Keras would drop them after each batch.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from safelayers.frameworks import (
    KerasModel,
    KerasVariable,
    Tensor,
    internals,
    interrupts,
    introspection,
    jax_trainer,
    keras,
    native,
    ops,
    patch_attributes,
    to_numpy,
)
from safelayers.frameworks.jax_trainer import State
from safelayers.guarding import fault_record, finite_checks, updates
from safelayers.guarding.fault_record import Outcome
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import (
    Method,
    Scope,
    StepRunner,
    check_returned_loss,
    logs_after_verdict,
    track_returned_loss,
)


class Runner(StepRunner):
    def __init__(self, model: KerasModel) -> None:
        super().__init__(model)
        self._trained_when_made: dict[Task, list[int]] = {}
        self._rnn_states: dict[Task, list[KerasVariable]] = {}
        self._predicting = threading.RLock()

    def reset(self, state: GuardState) -> None:
        state.record = None

    def read(self, state: GuardState) -> Outcome:
        if state.record is None:
            return Outcome()
        return self.sites.read(to_numpy(state.record).tolist())

    def call_scope(self, task: Task) -> Scope:
        """Let threads that predict take turns, since Keras moves the weights out of the model."""
        return self._predicting if task is Task.PREDICT else contextlib.nullcontext()

    @staticmethod
    def wrappers() -> dict[str, Method]:
        return {jax_trainer.TAKES_STATE: jax_trainer.take_state}

    def restore_model(self) -> None:
        with interrupts.deferred():
            jax_trainer.write_back_state(self.model)

    def arguments_for(self, task: Task, batch: Any) -> tuple[Any, ...]:
        groups = jax_trainer.variable_groups(self.model, task.value)
        return tuple([v.value for v in group] for group in groups), batch

    def make_function(self, task: Task, make: Method, force: bool) -> None:
        model, name = self.model, f"{task.value}_step"
        # A trace takes the variables by their positions, which freezing a layer changes.
        trained = list(map(id, model.trainable_variables))
        is_made = getattr(model, f"{task.value}_function") is not None
        if is_made and not force and self._trained_when_made.get(task) == trained:
            return
        jax_trainer.note_new_metric_variables(model)
        states = self._untracked_rnn_states()
        # JAX keeps its traces by function, so after a new `compile` it must see a new one.
        step = getattr(model, name)
        with (
            patch_attributes(model, **{name: lambda state, data: step(state, data)}),
            jax_trainer.with_more_arrays(model, task.value, states),
        ):
            make(force=True)
        self._trained_when_made[task], self._rnn_states[task] = trained, states

    def _untracked_rnn_states(self) -> list[KerasVariable]:
        states = introspection.recurrent_states(introspection.layers_in(self.model))
        tracked = set(map(id, self.model.variables)) if states else set()
        return [variable for variable in states if id(variable) not in tracked]

    def execute(self, state: GuardState, function: Method, *args: Any) -> Any:
        (before, batches), model = args, self.model
        rnn_states, taken = self._rnn_states[state.task], [next(batches)]
        if state.record is None:
            state.record = jax_trainer.new_array(fault_record.fresh(self.skips_of(state)))
        # The step destroys what it is given, and the user may still hold an RNN's state.
        extras = [*(jax_trainer.copy_state(v.value) for v in rnn_states), state.record]
        given = (*before[:-1], [*before[-1], *extras])
        if model.steps_per_execution > 1 and not jax_trainer.runs_in_one_call(taken[0]):
            given = jax_trainer.copy_state(
                given
            )  # The first step uses it up, and the next may fail.
        noted = (taken.append(x) or x for x in batches)  # type: ignore[func-returns-value]
        # A compiled step destroys the old state, so no interrupt may come before the new is stored.
        with interrupts.deferred(may_abort=self._can_stop_without_losing_state):
            logs, after = function(given, itertools.chain(taken[:1], noted))
            *rnn_values, state.record = after[-1][-len(extras) :]
            after = (*after[:-1], after[-1][: -len(extras)])
            self._store(after, rnn_states, rnn_values)
        if state.task is not Task.PREDICT:
            single = [batch for x in taken for batch in jax_trainer.unstacked(x, model)]
            state.batches.add(single, taken, logs)
        return logs, after

    def _store(self, state: State, rnn_states: list[KerasVariable], values: list[Tensor]) -> None:
        jax_trainer.store_state(self.model, state)
        for variable, value in zip(rnn_states, values, strict=True):
            variable.assign(value)

    def _can_stop_without_losing_state(self) -> bool:
        is_compiled = self.model.jit_compile and not self.model.run_eagerly
        return not is_compiled or native.current_trace() is not None

    def skipped_result(self, state: GuardState, *args: Any) -> Any:
        return state.last_logs, args[0]

    def run(self, state: GuardState, task: Task, method: Method, *args: Any) -> Any:
        (given, data), model = args, self.model
        count = len(jax_trainer.variable_groups(model, task.value)[-1])
        before, extras = (*given[:-1], given[-1][:count]), given[-1][count:]
        # A step that the user calls has no extras, and its faults show only as a loss of NaN.
        *rnn_values, record = extras or [ops.zeros((fault_record.SIZE,), "float32")]
        rnn_states = self._rnn_states[task] if rnn_values else []
        stopped, skips = fault_record.has_stopped(record), fault_record.skips_left(record)
        if extras and native.current_trace() is None:  # An error must not undo earlier steps too.
            self._store(before, rnn_states, rnn_values)
        with self._tracking(rnn_states, rnn_values, before) as before:
            step = Step(model, task, method, (before, data), stopped, skips)
            with self.transaction(step):
                logs, after = self._call(step)
                if step.log.trace is None:
                    state.last_logs = logs
                else:
                    record, undo = self.sites.advance(record, step)
                    after = self._old_state_if(undo, step, after)
                    totals = (
                        []
                        if skips is None
                        else zip(model.metrics_variables, after[-1], strict=True)
                    )
                    with keras.StatelessScope(list(totals)):
                        logs = logs_after_verdict(step, logs, fault_record.has_stopped(record))
            variables = model.non_trainable_variables if rnn_states else []
        if rnn_states:
            values = dict(zip(map(id, variables), after[1], strict=True))
            rnn_values = [values.pop(id(v)) for v in rnn_states]
            after = after[0], list(values.values()), *after[2:]
        last = [*after[-1], *rnn_values, record] if extras else after[-1]
        return logs, last if step.predicting else (*after[:-1], last)

    @contextlib.contextmanager
    def _tracking(
        self, rnn_states: list[KerasVariable], rnn_values: list[Tensor], state: State
    ) -> Iterator[State]:
        """Count these variables among the model's inside the block, and give a state with them."""
        if not rnn_states:
            yield state
            return
        variables = [*self.model.non_trainable_variables, *rnn_states]
        values = dict(zip(map(id, variables), [*state[1], *rnn_values], strict=True))
        with jax_trainer.tracking(self.model, rnn_states):
            yield state[0], [values[id(v)] for v in self.model.non_trainable_variables], *state[2:]

    def call_method(self, step: Step) -> Any:
        logs, after = self._call(step)
        return logs, after[1] if step.predicting else after

    def _call(self, step: Step) -> tuple[Any, State]:
        """Call the step's method, make the last checks, and return the logs and the whole state."""
        before, is_eager = step.args[0], step.log.trace is None
        # Only an eager step can write to a variable that is not in its state.
        with updates.watch_assignments(step) if is_eager else contextlib.nullcontext():
            logs, after = step.method(*step.args)
        if step.predicting:
            return logs, (before[0], after)
        check_returned_loss(step, logs)
        if step.scales_loss:  # Otherwise the gradients have shown what these would.
            finite_checks.check_statistics(step, before[1], after[1])
        if step.training and step.is_hand_written:
            finite_checks.check_weights(step, self.model.trainable_variables, before[0], after[0])
        if step.is_hand_written:
            after = (*after[:-1], self._with_loss_tracked(step, logs, before[-1], after[-1]))
        return logs, after

    def _with_loss_tracked(
        self, step: Step, logs: Any, before: list[Tensor], after: list[Tensor]
    ) -> list[Tensor]:
        variables, tracker = self.model.metrics_variables, internals.loss_tracker(self.model)
        places = {id(v): place for place, v in enumerate(variables)}
        # A model that has its own `metrics` may leave Keras's tracker out.
        if tracker is None or id(tracker.count) not in places or len(after) != len(variables):
            return after
        with keras.StatelessScope(list(zip(variables, after, strict=True))) as scope:
            track_returned_loss(step, logs, tracker, before[places[id(tracker.count)]])
        return [scope.get_current_value(v) for v in variables]

    def _old_state_if(self, undo: Tensor, step: Step, after: State) -> State:
        """Choose between the two states. The metrics need that only where the run goes on."""
        before, groups, final = step.args[0], list(after), set()
        if unchanged := set(map(id, step.needs_no_rollback())):
            slots = zip(self.model.optimizer.variables, after[2], strict=True)
            final = {id(value) for variable, value in slots if id(variable) in unchanged}
        for index in range(2 + step.training + (step.skips is not None)):
            pairs = zip(before[index], after[index], strict=True)
            groups[index] = [
                new if new is old or id(new) in final else ops.where(undo, old, new)
                for old, new in pairs
            ]
        return tuple(groups)
