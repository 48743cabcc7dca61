"""A runner runs a guarded step. Each backend has a subclass, which adds its way to keep a fault."""

import abc
import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.frameworks import (
    KerasMetric,
    KerasModel,
    KerasVariable,
    Tensor,
    internals,
    interrupts,
    introspection,
    native,
    ops,
    to_tensor,
)
from safelayers.guarding import (
    context,
    embedding_ids,
    faults,
    finite_checks,
    optimizers,
    updates,
)
from safelayers.guarding.context import ForwardPass, StepContext
from safelayers.guarding.fault_log import Fault
from safelayers.guarding.fault_record import CheckSites, Outcome
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.guarding.step import Step, Task

Method = Callable[..., Any]
Scope = contextlib.AbstractContextManager[Any]
# This surrounds each step of training or testing with the checks that `models/` has.
StepScope = Callable[[Step], Scope]


class StepFailed(Exception):
    """A step has found this fault at once, and has been undone."""

    ag_pass_through = True  # Without this, autograph would raise an error of its own.

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class StepRunner(abc.ABC):
    """Each model has one runner. This base runs a step eagerly, so that a fault raises at once."""

    def __init__(self, model: KerasModel) -> None:
        self.model, self.sites = model, CheckSites()
        self.model_scope: StepScope = contextlib.nullcontext
        self.can_skip = False  # A training step pays for skips only if it was made for them.
        self._written_in_inner_traces: dict[Task, dict[int, KerasVariable]] = {}

    # The fault record

    @abc.abstractmethod
    def reset(self, state: GuardState) -> None:
        """Give a call a new record."""

    @abc.abstractmethod
    def read(self, state: GuardState) -> Outcome:
        """Return what the steps since `reset` have found. This waits for the device."""

    def skips_of(self, state: GuardState) -> int | None:
        """Return the number of skips for a new record, or None if its steps cannot skip."""
        return state.skips_left if self.can_skip and state.task is Task.TRAIN else None

    # Keras's loops

    def make_function(self, task: Task, make: Method, force: bool) -> Any:
        """Run `make_train_function` or its like."""
        return make(force=True) if force else make()

    def execute(self, state: GuardState, function: Method, *args: Any) -> Any:
        """Run `train_function` or its like, which makes `steps_per_execution` steps."""
        return function(*args)

    def call_scope(self, task: Task) -> Scope:
        """Return what must surround a whole call of `fit` or its like."""
        return contextlib.nullcontext()

    @staticmethod
    def wrappers() -> dict[str, Method]:
        """Return wrappers for the methods of a model that only this backend's trainer has."""
        return {}

    def restore_model(self) -> None:  # noqa: B027
        """Leave the model whole, since an error is about to end a loop."""

    # One step

    def run(self, state: GuardState, task: Task, method: Method, *args: Any) -> Any:
        """Run `train_step` or its like. After a fault, the step has changed nothing."""
        step = Step(self.model, task, method, args, skips=self.skips_of(state))
        with self.transaction(step):
            state.last_logs = self.call_method(step)
        return state.last_logs

    def run_inside(self, outer: Step, task: Task, method: Method, *args: Any) -> Any:
        """Run a step that another model's step has called. Both are undone, or neither."""
        step = Step(self.model, task, method, args, log=outer.log, backup=outer.backup)
        step.checked_weights = outer.checked_weights
        with self.checking(step):
            return self.call_method(step)

    def skipped_result(self, state: GuardState, *args: Any) -> Any:
        """Return what Keras gets from a step that has failed at once, and is skipped."""
        return state.last_logs

    def arguments_for(self, task: Task, batch: Any) -> tuple[Any, ...]:
        """Return the arguments with which a step runs on this batch and the present weights."""
        return (batch,)

    def has_other_processes(self, task: Task) -> bool:
        """Return whether other processes would wait in vain if this one raised at once."""
        return False

    def agree(self, value: Any) -> Any:
        """Return the greatest of the values that the model's processes have."""
        return value

    @contextlib.contextmanager
    def transaction(self, step: Step) -> Iterator[None]:
        """Surround a step and its verdict. After any error, the step is whole or undone."""
        is_running = True
        with interrupts.deferred(may_abort=lambda: is_running):
            try:
                with self.checking(step):
                    yield
            except BaseException as error:
                is_running = False
                if step.log.trace is None:
                    step.backup.rollback()
                # A deferred step may have tripped over what its own fault left behind.
                found = step.log.first_fault() if step.log.deferred else None
                fault = found[1] if found else step.log.raised
                if fault is None or not isinstance(error, Exception):
                    raise
                raise StepFailed(fault) from None

    @contextlib.contextmanager
    def checking(self, step: Step) -> Iterator[None]:
        """Turn on all the checks of a step."""
        passes: list[ForwardPass] = []
        outer = context.current().step
        if outer is not None and outer.backup is not step.backup:
            step.backup.outer = outer.backup

        def note_pass(call: LayerCall) -> Any:
            outputs = call.run()
            if len(call.args) == 1:
                training = bool(internals.current_flag())
                passes.append(ForwardPass(call.layer, call.args[0], outputs, training))
            return outputs

        with contextlib.ExitStack() as scopes:
            enter = scopes.enter_context
            enter(context.use(StepContext(step, forward_passes=passes)))
            if not step.predicting:  # NaN is the right prediction for an input of NaN.
                finite_checks.check_batch(step)
                step.scales_loss = step.training and optimizers.scales_loss(self.model)
                was_built = all(layer.built for layer in step.layers)
                enter(self.model_scope(step))
                if not was_built:  # Building may have added layers.
                    step.layers = introspection.layers_in(self.model)
                enter(finite_checks.check_inputs(step))
                enter(updates.watch_optimizers(step))
            enter(embedding_ids.checked(step.layers))
            if step.is_hand_written and step.log.trace is None:
                enter(record_calls([self.model], note_pass))
            yield

    def call_method(self, step: Step) -> Any:
        """Call the step's method, which writes to variables, and make the last checks."""
        # Outside training the statistics stay as they are, and another thread may be training them.
        statistics = (updates.statistics if step.training else introspection.recurrent_states)(
            step.layers
        )
        written = self._written_in_inner_traces.setdefault(step.task, {})
        may_not_track = step.is_hand_written and not step.predicting
        tracker = internals.loss_tracker(self.model) if may_not_track else None
        count_before = None if tracker is None else native.snapshot(native.read(tracker.count))
        step.backup.keep([*statistics, *written.values()])
        with updates.watch_variables(step):
            logs = native.with_autograph(step.method)(*step.args)
        written |= {id(v): v for v in step.backup.written_in_inner_traces}
        if step.predicting:
            return logs

        def changes(variables: list[KerasVariable]) -> tuple[list[Tensor], list[Tensor]]:
            return step.backup.values_before(variables), list(map(native.read, variables))

        check_returned_loss(step, logs)
        if step.scales_loss:  # Otherwise the gradients have shown what these would.
            finite_checks.check_statistics(step, *changes(statistics))
        if step.training and step.is_hand_written:
            weights = self.model.trainable_variables
            finite_checks.check_weights(step, weights, *changes(weights))
        if tracker is not None:
            track_returned_loss(step, logs, tracker, count_before)
        return logs


def _loss_in(logs: Any) -> Tensor | None:
    loss = logs.get("loss") if isinstance(logs, dict) else None
    return loss if ops.is_tensor(loss) or isinstance(loss, numbers.Real) else None


def check_returned_loss(step: Step, logs: Any) -> None:
    """Check the loss in the logs. A hand-written step may add to what `compute_loss` gave it."""
    loss = _loss_in(logs)
    if loss is not None and (step.is_hand_written or not step.has_checked_loss):
        finite_checks.check_loss(step, loss)


def track_returned_loss(step: Step, logs: Any, tracker: KerasMetric, count_before: Tensor) -> None:
    """Add a hand-written step's loss to Keras's mean of the loss, unless the step has done so.

    At the end of an epoch Keras logs that mean in place of the step's own value, and it would be 0.
    """
    if (loss := _loss_in(logs)) is not None:
        is_untracked = ops.equal(native.read(tracker.count), count_before)
        rows = ops.cast(finite_checks.batch_size(step.data), "float32")
        loss = ops.stop_gradient(ops.mean(ops.cast(to_tensor(loss), "float32")))
        tracker.update_state(loss, sample_weight=ops.where(is_untracked, rows, 0.0))


def logs_after_verdict(step: Step, logs: Any, stopped: Tensor) -> Any:
    """Return the logs with a loss of NaN if the step stopped, and the old logs if it skipped."""
    if step.skips is not None and isinstance(logs, dict):
        logs = logs | {k: x for k, x in step.model.get_metrics_result().items() if k in logs}
    if step.predicting or not ops.is_tensor(_loss_in(logs)):
        return logs
    return {**logs, "loss": faults.poison(logs["loss"], stopped)}
