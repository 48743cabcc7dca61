"""JAX's guarded step: the record rides at the end of the state, and a void step returns the old."""

import itertools
from collections.abc import Iterator
from typing import Any

from safelayers.frameworks import (
    Tensor,
    keras,
    native,
    ops,
    patch_attributes,
    stack,
    to_numpy,
    trainer,
)
from safelayers.guarding import fault_record
from safelayers.guarding.step import Scope, StartAgain, Step, Task
from safelayers.guarding.step_runner import Keeper, Method

jax: Any = native  # for what only this framework has


class StateKeeper(Keeper):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._made_for: dict[Task, list[int]] = {}
        self._before: Any = None  # the state that the running step began with, if that is eager
        self.reset(0)

    def read(self) -> fault_record.Outcome:
        if self._record is None:
            return fault_record.Outcome()
        return self.sites.read(to_numpy(self._record).tolist())

    def reset(self, skips: int) -> None:
        self._record: Tensor | None = None
        self._skips = skips
        self.recent.forget(0)

    def leave_loop(self) -> None:
        self.model.jax_state_sync()

    def batch_of(self, step: int) -> Any:
        if (found := super().batch_of(step)) is None:
            return None
        self.leave_loop()
        (task, batch), model = found, self.model
        slots = [model.optimizer.variables] if task is Task.TRAIN else []
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            *slots,
            model.metrics_variables,
        )
        return task, tuple([v.value for v in group] for group in groups), batch

    def make_function(self, task: Task, make: Method, force: bool = False) -> None:
        model, name = self.model, f"{task.value}_function"
        # A trace takes the variables by their places, which freezing a layer changes.
        trained = list(map(id, model.trainable_variables))
        if not force and getattr(model, name) and self._made_for.get(task) == trained:
            return
        # JAX keeps its traces by function, so after a new `compile` it must see a new one.
        step = getattr(model, f"{task.value}_step")
        fresh = {f"{task.value}_step": lambda state, data: step(state, data)}
        group, sharding = 1 if task is Task.PREDICT else -1, jax.on_every_device()
        with (
            patch_attributes(model, **fresh),
            trainer.with_one_more_sharding(model, group, sharding),
        ):
            make(force=True)
        function = getattr(model, name)
        setattr(model, name, lambda state, batches: self._carry(task, function, state, batches))
        self._made_for[task] = trained

    def _carry(self, task: Task, function: Method, state: Any, batches: Iterator[Any]) -> Any:
        if self._record is None:
            self._record = jax.new_array(fault_record.fresh(self._skips if self.skipping else None))
        spare, taken, self._before = state, [], None
        try:
            taken.append(next(batches))
            if self.model.steps_per_execution > 1 and not jax.runs_in_one_call(taken[0]):
                spare = jax.copy_state(state)  # the first step consumes it, and the next may fail
            noted = (taken.append(x) or x for x in batches)  # type: ignore[func-returns-value]
            given = (*state[:-1], [*state[-1], self._record])
            logs, state = function(given, itertools.chain(taken[:1], noted))
        except StopIteration:
            raise
        except Exception:  # a trace that fails has consumed nothing
            stack.restore_jax_state(self.model, self._before or spare)
            self._record = None
            raise
        self._record, self._before = state[-1][-1], None
        self.recent.add(
            task, [x for each in taken for x in jax.unstacked(each, self.model)], taken, logs
        )
        return logs, (*state[:-1], state[-1][:-1])

    def attempt(self, step: Step, method: Method, *args: Any) -> Any:
        before = args[0]
        try:
            logs, after = method(*args)
        except StartAgain:
            logs, after = method(*args)
        after = (before[0], after) if step.predicting else after
        step.finish(logs, before[1], lambda: after[1])
        return logs, after

    def failed(self, task: Task, *args: Any) -> Any:
        if self._before is None:  # it was being traced
            return None
        stack.restore_jax_state(self.model, self._before)
        return task, self._before, args[-1]

    def skipped(self, *args: Any) -> Any:
        return self._last_logs, args[0]

    def run(self, task: Task, scope: Scope, method: Method, *args: Any) -> Any:
        (state, data), model, predicting = args, self.model, task is Task.PREDICT
        count = len(model.non_trainable_variables if predicting else model.metrics_variables)
        before, carried = (*state[:-1], state[-1][:count]), state[-1][count:]
        record = carried[0] if carried else ops.zeros((fault_record.SIZE,), "float32")
        step = Step(
            model, task, data, fault_record.has_stopped(record), fault_record.skips_left(record)
        )
        self._before = before if step.trace is None else None
        with self.raising(step), step.running(scope):
            logs, after = self.attempt(step, method, before, data)
            if step.trace is None:
                self._last_logs = logs
            else:
                record, void = self.sites.advance(record, step)
                after = self._chosen(step, void, before, after)
                totals = (
                    []
                    if step.skips is None
                    else zip(model.metrics_variables, after[-1], strict=True)
                )
                with keras.StatelessScope(list(totals)):
                    logs = step.marked(logs, fault_record.has_stopped(record))
        last = [*after[-1], record] if carried else after[-1]
        return logs, last if predicting else (*after[:-1], last)

    def _chosen(self, step: Step, void: Tensor, before: Any, after: Any) -> list[Any]:
        """The old state if `void`. The metrics need it only where the run goes on."""
        groups, final = list(after), set()
        if settled := set(map(id, step.settled())):
            slots = zip(self.model.optimizer.variables, after[2], strict=True)
            final = {id(value) for variable, value in slots if id(variable) in settled}
        for index in range(2 + step.training + (step.skips is not None)):
            pairs = zip(before[index], after[index], strict=True)
            groups[index] = [
                new if new is old or id(new) in final else ops.where(void, old, new)
                for old, new in pairs
            ]
        return groups
