"""How each kind of framework runs a guarded step, and keeps its fault until the host looks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    frames,
    intercepted,
    internals,
    inventory,
    native,
    ops,
    shadowed,
    to_numpy,
    trainer,
)
from safelayers.guarding import faults, records, replicas
from safelayers.guarding.records import Outcome
from safelayers.guarding.step import Scope, StartAgain, Step, Task

Method = Callable[..., Any]
# Each keeper also uses what only its own framework has.
own: Any = native


class OnTheSpot(Exception):
    """A step that has raised its fault, and has been put back."""

    ag_pass_through = True  # for autograph


class Keeper:
    """This base runs a step eagerly, so that a fault raises where it is found."""

    def __init__(self, model: Any) -> None:
        self.model, self.sites = model, records.Sites()

    def read(self) -> Outcome:
        """Of the steps since `reset` that could not raise. This waits for the device."""
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError

    def make_function(self, task: Task, make: Method, *args: Any, **kwargs: Any) -> Any:
        """Encloses `make_train_function` and its like."""
        return make(*args, **kwargs)

    def leave_loop(self) -> None:
        """An error is about to leave the running loop. The model must be left whole."""

    def run(self, task: Task, scope: Scope, method: Method, data: Any) -> Any:
        step = Step(self.model, task, data)
        with self._raising(step), step.running(scope):
            return step.attempt(lambda: method(data))

    @contextlib.contextmanager
    def _raising(self, step: Step) -> Iterator[None]:
        try:
            yield
        except Exception:
            if step.trace is None and native.steps != "function":
                step.put_back()
            # A patient step may have tripped over what its fault left behind.
            fault = faults.first_fault(step.entries) if step.patient else None
            if (message := fault[1] if fault else step.raised) is None:
                raise
            raise OnTheSpot(message) from None


class GraphKeeper(Keeper):
    """TensorFlow's: the record is a variable."""

    _record: Any = None

    def _copies(self) -> Any:
        if self._record is None:
            self._record = own.new_variable(self.model, records.SIZE)
        return self.model.distribute_strategy.experimental_local_results(self._record)

    def read(self) -> Outcome:
        # In `predict` the replicas do not confer, so only one may know of a fault.
        return self.sites.read(max(copy.numpy().tolist() for copy in self._copies()))

    def reset(self) -> None:
        for copy in self._copies():
            copy.assign([0.0] * records.SIZE)

    def make_function(self, task: Task, make: Method, *args: Any, **kwargs: Any) -> Any:
        model, name = self.model, f"{task.value}_function"
        earlier, result = getattr(model, name), make(*args, **kwargs)
        function = getattr(model, name)
        if (
            function is not earlier
            and task is not Task.PREDICT
            and internals.takes_any_iterator(model)
        ):
            # Keras would fetch each batch in three operations, which outweigh all of the guard.
            setattr(model, name, lambda batches: function(iter([next(batches)])))
        return result

    def run(self, task: Task, scope: Scope, method: Method, data: Any) -> Any:
        method = native.with_autograph(method)
        if native.current_trace() is None:
            return super().run(task, scope, method, data)
        if self._record is None:  # the step is being traced outside `fit` and its like
            self._copies()
        before = native.read(self._record)
        step = Step(self.model, task, data, records.has_stopped(before))
        with self._raising(step), step.running(scope):
            logs = step.attempt(lambda: method(data))
            after = self.sites.advance(before, step)
            native.own_copy(self._record).assign(after)
            return step.take_back(records.has_stopped(after), logs)


class QueueKeeper(Keeper):
    """torch's: one flag stays on the device, and the host holds on to each step's checks."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.reset()

    def read(self) -> Outcome:
        if self._stopped is False or not to_numpy(self._stopped):
            self._unread.clear()
            return Outcome(self._steps)
        found = ((n, *x) for n, entries in self._unread if (x := faults.first_fault(entries)))
        # The first of all processes' faults is the cause: the others may see only its NaN.
        everyones = own.from_all_processes(next(found, None), self._shared)
        number, _, message = min(filter(None, everyones))
        return Outcome(number, message)

    def reset(self) -> None:
        self._stopped: Tensor = False
        self._steps, self._shared = 0, None
        self._unread: list[tuple[int, list[faults.Entry]]] = []

    def run(self, task: Task, scope: Scope, method: Method, data: Any) -> Any:
        step = Step(self.model, task, data, self._stopped)
        self._shared = None if step.predicting or native.replicas(self.model) == 1 else self.model
        # A hand-written step may change state that we cannot put back, so it stops on the spot;
        # unless other processes would then wait for it in vain.
        step.patient = self._shared is not None or not step.by_hand
        with self._raising(step), step.running(scope), self._compiling():
            logs = step.attempt(lambda: method(data))
            self._stopped = step.verdict()
            if self._shared is not None:
                self._stopped = replicas.total(ops.cast(self._stopped, "float32")) > 0
        self._steps += 1
        self._unread.append((self._steps, step.entries))
        return logs if self._stopped is False else step.take_back(self._stopped, logs)

    def _compiling(self) -> contextlib.AbstractContextManager[None]:
        """`torch.compile` gets the networks, and so the backward pass, but not the guard."""
        model = self.model
        if not model.jit_compile or model.run_eagerly:
            return contextlib.nullcontext()
        goes_round = inventory.overrides(model, "compute_step", "train_step")
        parts = inventory.sublayers(model, recursive=False) if goes_round else [model]
        return intercepted(parts, own.call_compiled)


class StateKeeper(Keeper):
    """JAX's: the record rides at the end of the state, and a void step returns the old values."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._record: Tensor | None = None
        self._made_for: dict[Task, list[int]] = {}

    def read(self) -> Outcome:
        return (
            Outcome() if self._record is None else self.sites.read(to_numpy(self._record).tolist())
        )

    def reset(self) -> None:
        self._record = None

    def leave_loop(self) -> None:
        self.model.jax_state_sync()

    def make_function(self, task: Task, make: Method, force: bool = False) -> None:
        model, name = self.model, f"{task.value}_function"
        # A trace takes the variables by their places, which freezing a layer changes.
        trained = list(map(id, model.trainable_variables))
        if task is Task.TRAIN:
            _require_same_weights(model, trained)
        if not force and getattr(model, name) and self._made_for.get(task) == trained:
            return
        # JAX keeps its traces by function, so after a new `compile` it must see a new one.
        step = getattr(model, f"{task.value}_step")
        fresh = {f"{task.value}_step": lambda state, data: step(state, data)}
        group = 1 if task is Task.PREDICT else -1
        with (
            shadowed(model, **fresh),
            trainer.with_one_more_sharding(model, group, own.on_every_device()),
        ):
            make(force=True)
        function = getattr(model, name)
        setattr(model, name, lambda state, batches: self._carry(function, state, batches))
        self._made_for[task] = trained

    def _carry(self, function: Method, state: Any, batches: Iterator[Any]) -> Any:
        if self._record is None:
            self._record = own.new_array(records.SIZE)
        spare = state
        try:
            if self.model.steps_per_execution > 1:
                first = next(batches)
                batches = itertools.chain([first], batches)
                # Else the first step consumes the state, and a later one may fail to be traced.
                spare = state if own.runs_in_one_call(first) else own.copy_state(state)
            logs, state = function((*state[:-1], [*state[-1], self._record]), batches)
        except StopIteration:
            raise
        except Exception:
            frames.restore_jax_state(self.model, spare)  # a failed trace has consumed nothing
            self._record = None
            raise
        self._record = state[-1][-1]
        return logs, (*state[:-1], state[-1][:-1])

    def run(self, task: Task, scope: Scope, method: Method, state: Any, data: Any) -> Any:  # type: ignore[override]
        model, predicting = self.model, task is Task.PREDICT
        count = len(model.non_trainable_variables if predicting else model.metrics_variables)
        before, carried = (*state[:-1], state[-1][:count]), state[-1][count:]
        record = carried[0] if carried else ops.zeros((records.SIZE,), "float32")
        step = Step(model, task, data, records.has_stopped(record))
        with self._raising(step), step.running(scope):
            try:
                logs, after = method(before, data)
            except StartAgain:
                logs, after = method(before, data)
            after = (before[0], after) if predicting else after
            step.finish(logs, before[1], lambda: after[1])
        if step.trace is not None:
            record = self.sites.advance(record, step)
            stop = records.has_stopped(record)
            logs, after = step.marked(logs, stop), self._chosen(step, stop, before, after)
        last = [*after[-1], record] if carried else after[-1]
        return logs, last if predicting else (*after[:-1], last)

    def _chosen(self, step: Step, stop: Tensor, before: Any, after: Any) -> list[Any]:
        """The old state if `stop`, but for the metrics."""
        groups, final = list(after), set()
        if settled := set(map(id, step.settled())):
            slots = zip(self.model.optimizer.variables, after[2], strict=True)
            final |= {id(value) for variable, value in slots if id(variable) in settled}
        for index in range(3 if step.training else 2):
            pairs = zip(before[index], after[index], strict=True)
            groups[index] = [
                new if new is old or id(new) in final else ops.where(stop, old, new)
                for old, new in pairs
            ]
        return groups


def _require_same_weights(model: Any, trained: list[int]) -> None:
    known = list(map(id, internals.optimized(model.optimizer)))
    # An optimizer of another model, or one that a hand-written step gives a part, is its affair.
    stock = not inventory.overrides(model, "train_step")
    if known != trained and stock and {*known} & {*map(id, model.variables)}:
        raise SafeLayersError(
            f"The optimizer was made for {len(known)} weights, but layers have been frozen or "
            f"unfrozen since, and the model now trains {len(trained)} others. After a change to "
            "`trainable`, compile again with a new optimizer."
        )


ACTIVE: type[Keeper] = {"graph": GraphKeeper, "queue": QueueKeeper, "function": StateKeeper}[
    native.steps
]
