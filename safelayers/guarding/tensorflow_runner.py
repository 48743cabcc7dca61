"""This module runs a guarded step on TensorFlow.

A graph for training or testing writes its fault record to a variable, so that a fault stops the
later steps too. A graph for prediction returns its record, so that many threads can share it.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Generator
from typing import Any, NamedTuple

import tensorflow as tf

from safelayers.frameworks import KerasModel, Tensor, internals, native, ops
from safelayers.frameworks.batch_tap import BatchTap
from safelayers.guarding import fault_record
from safelayers.guarding.fault_record import Outcome
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import Method, StepRunner, logs_after_verdict


class _Prediction(NamedTuple):
    outputs: Any
    records: Tensor  # Keras joins these as it joins outputs: a row for each step and replica.


@dataclasses.dataclass
class _PredictionRecords:
    rows_read: int = 0
    unread: list[Tensor] = dataclasses.field(default_factory=list)


class _RecordVariable:
    """A graph captures this variable, which holds the fault record of one call at a time."""

    def __init__(self, model: KerasModel, size: int) -> None:
        self._strategy = model.distribute_strategy
        with tf.init_scope(), self._strategy.scope():
            self.variable = tf.Variable(tf.zeros(size), trainable=False)
        self.lock = threading.RLock()
        self.taps: dict[str, BatchTap] = {}
        self._holder: GuardState | None = None

    def read(self, state: GuardState) -> list[float]:
        with self.lock:
            if state is not self._holder:
                return state.record
            return self._strategy.experimental_local_results(self.variable)[0].numpy().tolist()

    def load(self, state: GuardState, force: bool = False) -> None:
        """Put this call's record into the variable, and hand the last call its own."""
        with self.lock:
            if self._holder is state and not force:
                return
            if self._holder not in (None, state):
                self._holder.record = self.read(self._holder)
            for copy in self._strategy.experimental_local_results(self.variable):
                copy.assign(state.record)
            self._holder = state


class Runner(StepRunner):
    def __init__(self, model: KerasModel) -> None:
        super().__init__(model)
        self._variables: dict[tuple[Task, bool], _RecordVariable] = {}
        self._have_run: weakref.WeakSet[Method] = weakref.WeakSet()

    def _variable(self, state: GuardState) -> _RecordVariable:
        skips = self.skips_of(state)
        if (key := (state.task, skips is not None)) not in self._variables:
            new = _RecordVariable(self.model, len(fault_record.fresh(skips)))
            self._variables.setdefault(key, new)
        return self._variables[key]

    def reset(self, state: GuardState) -> None:
        if state.task is Task.PREDICT:
            state.record = _PredictionRecords()
        elif native.current_trace() is None:
            state.record = fault_record.fresh(self.skips_of(state))
            self._variable(state).load(state, force=True)

    def read(self, state: GuardState) -> Outcome:
        if state.task is not Task.PREDICT:
            return self.sites.read(self._variable(state).read(state))
        done, waiting = state.record.rows_read, state.record.unread
        rows = [row for records in waiting for row in records.numpy().tolist()]
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        for index, row in enumerate(rows, done):
            if fault_record.has_stopped(row):
                return self.sites.read(row)._replace(steps=index // replicas + 1)
        state.record = _PredictionRecords(done + len(rows))
        return Outcome((done + len(rows)) // replicas)

    def execute(self, state: GuardState, function: Method, *args: Any) -> Any:
        run = self._predict if state.task is Task.PREDICT else self._train_or_test
        try:
            result = run(state, function, *args)
        except BaseException:
            if function not in self._have_run:
                # A `tf.function` whose first trace has failed cannot make the variables it lacks.
                getattr(self.model, f"make_{state.task.value}_function")(force=True)
            raise
        self._have_run.add(function)
        return result

    def _predict(self, state: GuardState, function: Method, batches: Any) -> Any:
        result = function(batches)
        if not isinstance(result, _Prediction):
            return result
        state.record.unread.append(result.records)
        return result.outputs

    def _train_or_test(self, state: GuardState, function: Method, batches: Any) -> Any:
        record, strategy = self._variable(state), self.model.distribute_strategy
        batch = None
        # In tf_keras `steps_per_execution` is a variable. To compare it would take an operation in
        # each step, and TensorFlow aborts if Ctrl-C arrives while it converts a variable.
        if internals.takes_python_iterators and (
            isinstance(batches, Generator) or self.model.steps_per_execution == 1
        ):
            batch = next(batches)  # This is also quicker than Keras's three operations.
            batches = iter([batch])
        elif isinstance(batches, tf.data.Iterator):  # Any other has batches on several devices.
            if (spec := repr(batches.element_spec)) not in record.taps:
                record.taps[spec] = BatchTap(batches, record.variable)
            state.batches.last_in_graph = record.taps[spec].last
            batches = record.taps[spec].on(batches)
        # An eager step does not use the variable, and its replicas would wait for the lock.
        is_eager = self.model.run_eagerly or tf.config.functions_run_eagerly()
        with contextlib.nullcontext() if is_eager else record.lock:
            record.load(state)
            logs = function(batches)
        if batch is not None:
            is_spread = strategy.num_replicas_in_sync > 1
            data = strategy.experimental_local_results(batch) if is_spread else batch
            state.batches.add([batch], data, logs)
        return logs

    def run(self, state: GuardState, task: Task, method: Method, *args: Any) -> Any:
        if native.current_trace() is None:
            return super().run(state, task, method, *args)
        if task is Task.PREDICT:
            return self._trace_prediction(method, *args)
        # Nobody reads the record of a step that the user compiles, so it must not stop later ones.
        variable = state.record and native.local_variable(self._variable(state).variable)
        before = (
            native.read(variable) if state.record else ops.zeros((fault_record.SIZE,), "float32")
        )
        stopped, skips = fault_record.has_stopped(before), fault_record.skips_left(before)
        step = Step(self.model, task, method, args, stopped, skips)
        with self.transaction(step):
            logs = self.call_method(step)
            after, undo = self.sites.advance(before, step)
            if state.record:
                variable.assign(after)
            step.backup.rollback_if(undo, step.needs_no_rollback())
            return logs_after_verdict(step, logs, fault_record.has_stopped(after))

    def _trace_prediction(self, method: Method, *args: Any) -> Any:
        step = Step(self.model, Task.PREDICT, method, args)
        with self.transaction(step):
            outputs = self.call_method(step)
            if not step.log.checks:
                return outputs
            record, undo = self.sites.advance(ops.zeros((fault_record.SIZE,), "float32"), step)
            step.backup.rollback_if(undo)
            return _Prediction(outputs, record[None])
