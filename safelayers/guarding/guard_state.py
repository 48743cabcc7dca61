"""The host's side of a guarded model: where each step stands, and when to look for its fault."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from safelayers.errors import SafeLayersError
from safelayers.frameworks import native
from safelayers.guarding import dry_runs, faults, nan_trace
from safelayers.guarding.jax_runner import StateKeeper
from safelayers.guarding.step import Scope, Task
from safelayers.guarding.step_runner import OnTheSpot
from safelayers.guarding.tensorflow_runner import GraphKeeper
from safelayers.guarding.torch_runner import QueueKeeper

T = TypeVar("T")
_KEEPERS: Any = {"graph": GraphKeeper, "queue": QueueKeeper, "function": StateKeeper}
_LOOK_EVERY = 32
_ATTRIBUTE = "_safelayers_watch"
# Not on the watch, which must stay fit to be copied.
_turns: weakref.WeakKeyDictionary["Watch", Any] = weakref.WeakKeyDictionary()


class Watch:
    """One model's watch. It stays with that instance, and is never saved."""

    def __init__(self, model: Any) -> None:
        self.model, self.keeper = model, _KEEPERS[native.steps](model)
        self.place: str | None = None  # while a loop runs
        self.passes_own_flag = False  # see `models/training_flag.py`
        self.max_skips = self.skips_left = 0
        self._predicting = self._faulted = False
        self._steps = self._earlier_steps = self._glances = 0
        self._single_batches: Counter[str] = Counter()

    @classmethod
    def of(cls, model: Any) -> "Watch":
        if _ATTRIBUTE not in vars(model):
            vars(model)[_ATTRIBUTE] = cls(model)
        return vars(model)[_ATTRIBUTE]

    def allow_skips(self, count: int) -> None:
        """For the `fit` that is beginning. Only a step that was traced for them pays for skips."""
        self.max_skips = self.skips_left = count
        if self.keeper.skipping != bool(count):
            self.keeper.skipping = bool(count)
            self.forget_traces()
            self.model.make_train_function()

    def begin(self, place: str, predicting: bool = False) -> None:
        """Count steps from 1 again. `place` says where a step is, with `{}` for its number."""
        self.place, self._predicting, self._steps, self._earlier_steps = place, predicting, 0, 0
        self.keeper.reset(self.skips_left)

    def end(self) -> None:
        self.place, self._predicting = None, False

    def glance(self, steps: int) -> None:
        """Look now and then. By count, not by the clock: all processes must stop at one step."""
        self._steps, self._glances = steps, self._glances + 1
        if self._glances % _LOOK_EVERY == 0 or self._glances in (2, 4, 8, 16):
            self.look()

    def look(self) -> int:
        """Raise the fault of a step that could not, if any. Gives the number of such steps."""
        steps, fault, skips_left = self.keeper.read()
        if skips_left is not None:
            self.skips_left = min(self.skips_left, skips_left)
        if fault is not None:
            raise self._error(fault, self._earlier_steps + steps, self.keeper.batch_of(steps))
        self.keeper.recent.forget(steps)
        return self._earlier_steps + steps

    def _error(self, fault: faults.Fault, step: int, args: Any) -> SafeLayersError:
        """`args` are those of the step that failed, if they are still at hand."""
        place, message = (self.place or "The model stopped at step {}.").format(step), fault.message
        self._faulted = True
        self.end()
        if native.current_trace() is None:
            self.keeper.leave_loop()
            if isinstance(message, faults.Unexplained):
                message = f"{message} {nan_trace.explain(self.keeper, fault.stage, args)}"
            self.keeper.reset(0)
        if fault.stage and self.max_skips and not self.skips_left:
            message += f" Guard has already skipped max_skips={self.max_skips} steps."
        return SafeLayersError(f"{message}\n{place} That step changed no weight.")

    def run_step(self, task: Task, scope: Scope, method: Callable[..., T], *args: Any) -> T:
        """Encloses `train_step` and its like."""
        running = faults.running.get()
        nested = running is not None and running.model is self.model
        # `predict_step` is also called by hand, as for an export, where no record may be captured.
        if nested or (task is Task.PREDICT and not self._predicting) or dry_runs.in_dry_run():
            return method(*args)
        self._steps += native.current_trace() is None
        self.keeper.methods[task] = scope, method
        try:
            logs = self.keeper.run(task, scope, method, *args)
        except OnTheSpot as raised:
            (fault,), step = raised.args, self._steps + (native.current_trace() is not None)
            if native.steps == "queue" and native.replicas(self.model) == 1:
                self.look()  # an earlier step's comes first
            if fault.stage and task is Task.TRAIN and self.skips_left:
                self.skips_left -= 1
                return self.keeper.skipped(*args)
            raise self._error(fault, step, self.keeper.failed(task, *args)) from None
        if self.place is None and native.steps == "queue":  # nobody else will
            self.look()
        return logs

    def run_batch(self, task: Task, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Encloses `train_on_batch` and its like."""
        name = f"{task.value}_on_batch"
        self._single_batches[name] += 1
        try:
            with self.loop(task):
                self.begin(
                    f"{name} stopped at step {self._single_batches[name]}.", task is Task.PREDICT
                )
                result = method(*args, **kwargs)
                self.look()
                return result
        except SafeLayersError:
            if task is not Task.PREDICT:
                self.model.reset_metrics()  # older Keras would carry the NaN into the next call
            raise

    @contextlib.contextmanager
    def loop(self, task: Task) -> Iterator[None]:
        """Surrounds `fit` or its like, so that no error leaves the model less than whole."""
        # A server's threads take turns, or one would get another's fault from the record.
        turn = _turns.setdefault(self, threading.RLock()) if task is Task.PREDICT else None
        with turn or contextlib.nullcontext(), self._outer_loop_paused() as outermost:
            self._faulted = False
            try:
                yield
            except BaseException:
                self.keeper.leave_loop()
                if outermost and not self._faulted:
                    self.forget_traces()
                raise

    def forget_traces(self) -> None:
        """A `tf.function` whose first trace failed may not make the variables that it lacks."""
        self.model.train_function = self.model.test_function = self.model.predict_function = None

    @contextlib.contextmanager
    def _outer_loop_paused(self) -> Iterator[bool]:
        """A callback may call `predict` in the middle of an epoch, which has its own record."""
        place, steps, predicting = self.place, self._steps, self._predicting
        done = 0 if place is None else self.look()
        skips = (0, 0) if place is None else (self.max_skips, self.skips_left)
        self.max_skips = self.skips_left = 0
        try:
            yield place is None
        finally:
            self.max_skips, self.skips_left = skips
            if place is None:
                self.end()
            else:
                self.begin(place, predicting)
                self._steps, self._earlier_steps = steps, done
