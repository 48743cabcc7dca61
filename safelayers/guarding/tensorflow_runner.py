"""TensorFlow's guarded step, whose record is a variable."""

from collections.abc import Generator
from typing import Any

from safelayers.frameworks import internals, native
from safelayers.guarding import fault_record
from safelayers.guarding.step import Scope, Step, Task
from safelayers.guarding.step_runner import Keeper, Method

tensorflow: Any = native  # for what only this framework has


class GraphKeeper(Keeper):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._records: dict[bool, Any] = {}
        self._taps: dict[Any, Any] = {}
        self._tapped: tuple[Task, Any] | None = None

    @property
    def _record(self) -> Any:
        if self.skipping not in self._records:
            size = len(fault_record.fresh(0 if self.skipping else None))
            self._records[self.skipping] = tensorflow.new_variable(self.model, size)
        return self._records[self.skipping]

    def _copies(self) -> Any:
        return self.model.distribute_strategy.experimental_local_results(self._record)

    def read(self) -> fault_record.Outcome:
        # In `predict` the replicas do not confer, so only one may know of a fault.
        return self.sites.read(max(copy.numpy().tolist() for copy in self._copies()))

    def reset(self, skips: int) -> None:
        for copy in self._copies():
            copy.assign(fault_record.fresh(skips if self.skipping else None))
        self.recent.forget(0)
        self._tapped = None

    def batch_of(self, step: int) -> Any:
        if self._tapped is None:
            return super().batch_of(step)
        task, tap = self._tapped
        return task, tap.last()

    def make_function(self, task: Task, make: Method, *args: Any, **kwargs: Any) -> Any:
        model, name = self.model, f"{task.value}_function"
        earlier, result = getattr(model, name), make(*args, **kwargs)
        function = getattr(model, name)
        if function is earlier or task is Task.PREDICT:
            return result

        strategy = model.distribute_strategy
        parts, spread = strategy.experimental_local_results, strategy.num_replicas_in_sync > 1

        def on_host(batches: Any) -> Any:
            """Also quicker: Keras would fetch the batch in three operations."""
            batch = next(batches)
            logs = function(iter([batch]))
            self.recent.add(task, [batch], parts(batch) if spread else batch, logs)
            return logs

        def in_graph(batches: Any) -> Any:
            if internals.takes_python_iterators and isinstance(batches, Generator):
                return on_host(batches)  # from `train_on_batch`
            if not isinstance(batches, tensorflow.Iterator):  # its batches lie on several devices
                return function(batches)
            key = self.skipping, repr(batches.element_spec)
            if key not in self._taps:
                self._taps[key] = tensorflow.new_tap(batches, self._record)
            self._tapped = task, self._taps[key]
            return function(self._taps[key].on(batches))

        fetches = internals.takes_python_iterators and model.steps_per_execution == 1
        setattr(model, name, on_host if fetches else in_graph)
        return result and getattr(model, name)

    def attempt(self, step: Step, method: Method, *args: Any) -> Any:
        return super().attempt(step, native.with_autograph(method), *args)

    def run(self, task: Task, scope: Scope, method: Method, *args: Any) -> Any:
        if native.current_trace() is None:
            return super().run(task, scope, method, *args)
        before = native.read(self._record)
        step = Step(
            self.model,
            task,
            args[-1],
            fault_record.has_stopped(before),
            fault_record.skips_left(before),
        )
        with self.raising(step), step.running(scope):
            logs = self.attempt(step, method, *args)
            after, void = self.sites.advance(before, step)
            native.local_variable(self._record).assign(after)
            step.rollback_if(void)
            return step.marked(logs, fault_record.has_stopped(after))
