"""On the host, a model's guard knows which calls are running, and when to read their faults."""

import contextlib
import importlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, native
from safelayers.guarding import bad_rows, context, dry_runs, nan_trace, traced_values
from safelayers.guarding.batch_buffer import BatchBuffer
from safelayers.guarding.fault_log import Fault, Unexplained
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.step import Task
from safelayers.guarding.step_runner import Method, StepFailed, StepRunner, StepScope

Runner: type[StepRunner] = importlib.import_module(
    f"safelayers.guarding.{native.name}_runner"
).Runner
_ATTRIBUTE = "_safelayers_guard"
_POLL_EVERY = 32


class ModelGuard:
    """This is one model's guard. It stays with that instance, and is never saved."""

    def __init__(self, model: KerasModel) -> None:
        self.model, self.runner = model, Runner(model)
        self.allowed: frozenset[str] = frozenset()  # These codes were given to `Guard(allow=)`.
        self._running: deque[GuardState] = deque()
        self._tasks_done: set[Task] = set()
        self._single_steps: Counter[str] = Counter()
        self._step_methods: dict[Task, Method] = {}
        self._traced: dict[Task, traced_values.TracedValues] = {}

    @classmethod
    def of(cls, model: KerasModel) -> "ModelGuard":
        return vars(model).get(_ATTRIBUTE) or vars(model).setdefault(_ATTRIBUTE, cls(model))

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the model a new guard, since locks and traces cannot be copied."""
        return type(self), (self.model,)

    def allow(self, codes: Iterable[str]) -> None:
        """Accept the faults with these codes from now on."""
        if not self.allowed.issuperset(codes):
            self.allowed = self.allowed.union(codes)
            self.retrace()

    def allowing(self) -> contextlib.AbstractContextManager[object]:
        """Tell the checks inside the block what is allowed."""
        return context.updated(allowed=self.allowed)

    def retrace(self) -> None:
        """Drop the traces of the steps, since their checks have changed. A loop may be running."""
        for task in Task:
            if getattr(self.model, f"{task.value}_function", None) is not None:
                getattr(self.model, f"make_{task.value}_function")(force=True)

    # The running calls

    def open(self, task: Task, location: str) -> GuardState:
        state = GuardState(task, location)
        self.restart(state, location)
        self._running.append(state)
        return state

    def close(self, state: GuardState) -> None:
        if state in tuple(self._running):
            self._running.remove(state)

    def running(self, task: Task) -> GuardState | None:
        """Return this thread's innermost call of that kind, if it has one."""
        thread = threading.get_ident()
        states = [state for state in tuple(self._running) if state.task is task]
        own = [state for state in states if state.thread == thread]
        if not own and states and native.in_replica():  # Each replica has a thread of its own.
            own = [state for state in states if state.is_executing] or states
        return own[-1] if own else None

    @contextlib.contextmanager
    def call(self, task: Task, location: str) -> Iterator[GuardState]:
        """Surround `fit` or its like, so that no error leaves the model less than whole."""
        with self.runner.call_scope(task):
            state = self.open(task, location)
            try:
                yield state
                if state.executions:
                    self._tasks_done.add(task)
            except BaseException:
                self.runner.restore_model()
                raise
            finally:
                self.close(state)

    def run_single(self, task: Task, name: str, function: Callable[[], Any]) -> Any:
        """Run a function that makes one step outside any loop, and raise that step's fault."""
        self._single_steps[name] += 1
        with self.call(task, f"{name} stopped at step {self._single_steps[name]}.") as state:
            result = function()
            if native.current_trace() is None:
                self.raise_if_failed(state)
            return result

    def restart(self, state: GuardState, location: str) -> None:
        """Count a call's steps from 1 again, as at the start of an epoch."""
        state.location, state.steps_begun, state.batches = location, 0, BatchBuffer()
        state.begun_at_step = state.done_at_step = None
        self.runner.reset(state)

    def allow_skips(self, state: GuardState, count: int) -> None:
        """Let a `fit` that is beginning skip so many steps."""
        state.max_skips = state.skips_left = count
        if self.runner.can_skip != bool(count):
            self.runner.can_skip = bool(count)
            self.model.make_train_function(force=True)
        self.restart(state, state.location)

    # Reading faults

    def poll(self, state: GuardState, steps: int) -> None:
        """Read the record now and then. A count decides, since all processes must stop together."""
        state.steps_begun, state.executions = steps, state.executions + 1
        is_first, state.begun_at_step = state.begun_at_step is None, steps
        if is_first or state.has_users_callbacks:
            self._follow_traced_values(state, may_retrace=is_first)
        # Most faults show in a model's first steps. Later calls are spared these waits.
        is_early = state.executions in (2, 4, 8, 16) and state.task not in self._tasks_done
        if is_early or state.executions % _POLL_EVERY == 0:
            self.raise_if_failed(state)

    def _follow_traced_values(self, state: GuardState, may_retrace: bool) -> None:
        if (values := self._traced.get(task := state.task)) is None:
            return
        if state.executions == 1:
            # Keras says that a change between two calls of fit waits for the next compile.
            values.accept_frozen_layers()
        elif task is Task.TRAIN and may_retrace:
            with self.allowing():
                values.refuse_other_frozen_layers()
        if (place := values.changed()) is None:
            return
        if may_retrace:
            getattr(self.model, f"make_{task.value}_function")(force=True)
        else:
            with self.allowing():
                traced_values.refuse_change(place)

    def raise_if_failed(self, state: GuardState) -> None:
        """Raise the fault that a step has left in the record. This waits for the device."""
        steps, fault, skips_left = self.runner.read(state)
        if skips_left is not None:
            state.skips_left = min(state.skips_left, skips_left)
        if fault is not None:
            raise self._error(state, fault, steps, state.batches.find(steps))
        state.batches.forget(steps)

    def _error(self, state: GuardState, fault: Fault, step: int, batch: Any) -> SafeLayersError:
        """End a call after its fault. `batch` is the one that failed, or None if it is lost."""
        message = bad_rows.with_row_of_data(fault, state.data)
        self.close(state)
        if native.current_trace() is None:
            self.runner.restore_model()
            if isinstance(message, Unexplained):
                method = self._step_methods[state.task]
                origin = nan_trace.explain(self.runner, state.task, method, batch, fault.stage)
                message = f"{message} {origin}"
            self.runner.reset(state)
        if fault.stage and state.max_skips and not state.skips_left:
            message += f" Guard has already skipped max_skips={state.max_skips} steps."
        location = f"{state.location.format(step)} That step changed no weight."
        return fault._replace(message=message).error(location)

    # The methods of the model

    def make_function(self, task: Task, make: Method, force: bool) -> Any:
        """Run `make_train_function` or its like, and guard the function that it makes."""
        name = f"{task.value}_function"
        earlier, result = getattr(self.model, name), self.runner.make_function(task, make, force)
        function = getattr(self.model, name)
        if function is earlier or function is None or hasattr(function, "unguarded"):
            return result
        self._traced.pop(task, None)

        def guarded(*args: Any) -> Any:
            if (state := self.running(task)) is None:
                return self.run_single(task, name, lambda: guarded(*args))
            latest = getattr(self.model, name)
            if latest is not guarded and hasattr(latest, "unguarded"):
                return latest(*args)  # tf_keras holds on to a function that was since made anew.
            state.is_executing = True
            try:
                outputs = self.runner.execute(state, function, *args)
                state.done_at_step = state.begun_at_step
                return outputs
            finally:
                state.is_executing = False

        vars(guarded)["unguarded"] = function
        setattr(self.model, name, guarded)
        return result and guarded

    def run_step(self, task: Task, scope: StepScope, method: Method, *args: Any) -> Any:
        """Run `train_step` or its like. `scope` adds the checks of `models/` to it."""
        self.runner.model_scope = scope
        outer, is_eager = context.current().step, native.current_trace() is None
        if dry_runs.in_dry_run() or (outer is not None and outer.model is self.model):
            return method(*args)
        state = self.running(task)
        if state is not None and state.is_unwrapped and not state.is_executing:
            state = None  # Its call may have ended long ago.
        # An export calls `predict_step` too, and its graph must hold nothing of the guard's.
        if task is Task.PREDICT and not (state is not None and state.is_executing):
            return method(*args)
        if state is None and outer is not None and outer.log.trace is native.current_trace():
            return self.runner.run_inside(outer, task, method, *args)
        if state is None:
            return self.run_single(
                task, "The model", lambda: self.run_step(task, scope, method, *args)
            )
        state.steps_begun += is_eager
        self._step_methods[task] = method
        try:
            if is_eager or not state.is_executing:
                return self.runner.run(state, task, method, *args)
            with traced_values.tracing(tuple(self._traced.values())):
                outputs = self.runner.run(state, task, method, *args)
            if task not in self._traced:
                self._traced[task] = traced_values.TracedValues(self.model)
            return outputs
        except StepFailed as failure:
            fault = failure.fault
        if is_eager and native.replicas(self.model) == 1:
            self.raise_if_failed(state)  # The fault of an earlier step comes first.
        if fault.stage and task is Task.TRAIN and state.skips_left:
            state.skips_left -= 1
            return self.runner.skipped_result(state, *args)
        batch = args[-1] if is_eager else None
        raise self._error(state, fault, state.steps_begun + (not is_eager), batch)
