"""How a framework runs a guarded step, and keeps its fault until the host looks."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.frameworks import native
from safelayers.guarding import fault_record, faults
from safelayers.guarding.batch_buffer import Recent
from safelayers.guarding.step import Scope, Step, Task

Method = Callable[..., Any]


class OnTheSpot(Exception):
    """A step has raised the fault that this carries, and has been put back."""

    ag_pass_through = True  # for autograph


class Keeper(abc.ABC):
    """This base runs a step eagerly, so that a fault raises where it is found."""

    def __init__(self, model: Any) -> None:
        self.model, self.sites, self.recent = model, fault_record.Sites(), Recent()
        self.skipping = False  # whether the steps are made so that they can be skipped
        self.methods: dict[Task, tuple[Scope, Method]] = {}  # to run a step once more
        self._last_logs: Any = {}

    @abc.abstractmethod
    def read(self) -> fault_record.Outcome:
        """Of the steps since `reset` that could not raise. This waits for the device."""

    @abc.abstractmethod
    def reset(self, skips: int) -> None:
        """Begin a new record, in which so many steps may be skipped."""

    def batch_of(self, step: int) -> Any:
        """The task and the arguments with which that step can be run once more, or None."""
        return self.recent.find(step)

    def make_function(self, task: Task, make: Method, *args: Any, **kwargs: Any) -> Any:
        """Encloses `make_train_function` and its like."""
        return make(*args, **kwargs)

    def leave_loop(self) -> None:  # noqa: B027
        """An error is about to leave the running loop. The model must be left whole."""

    def run(self, task: Task, scope: Scope, method: Method, *args: Any) -> Any:
        step = Step(self.model, task, args[-1], skips=0 if self.skipping else None)
        with self.raising(step), step.running(scope):
            self._last_logs = self.attempt(step, method, *args)
        return self._last_logs

    def attempt(self, step: Step, method: Method, *args: Any) -> Any:
        return step.attempt(lambda: method(*args))

    def failed(self, task: Task, *args: Any) -> Any:
        """`batch_of` a step that has raised on the spot."""
        return task, *args

    def skipped(self, *args: Any) -> Any:
        """What a step gives that has raised on the spot, and is passed over."""
        return self._last_logs

    @contextlib.contextmanager
    def raising(self, step: Step) -> Iterator[None]:
        try:
            yield
        except Exception:
            if step.trace is None and native.steps != "function":
                step.put_back()
            # A patient step may have tripped over what its fault left behind.
            found = faults.first_fault(step.entries) if step.patient else None
            if (fault := found[1] if found else step.raised) is None:
                raise
            raise OnTheSpot(fault) from None
