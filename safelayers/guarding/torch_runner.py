"""In a guarded step on torch, one flag stays on the device, and the host keeps the checks."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safelayers.frameworks import (
    KerasOptimizer,
    KerasVariable,
    Tensor,
    Tensors,
    containers,
    internals,
    interrupts,
    introspection,
    native,
    on_torch,
    ops,
    to_numpy,
    torch_fused_optimizers,
)
from safelayers.guarding import context, replicas
from safelayers.guarding.fault_log import FaultLog, either
from safelayers.guarding.fault_record import Outcome
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import Method, StepRunner, logs_after_verdict


class _UnreadStep(NamedTuple):
    number: int
    log: FaultLog
    stopped: Tensor
    skips_before: Tensor | None


@dataclasses.dataclass
class _Record:
    skips: Tensor | None
    stopped: Tensor = False
    steps: int = 0
    unread: list[_UnreadStep] = dataclasses.field(default_factory=list)


class _PostponedUpdate:
    """This holds a step's update until its verdict, so that no weight or slot needs a copy."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._pending: tuple[KerasOptimizer, Callable[[], object]] | None = None
        if step.training:
            step.postpone_update = self._take

    def _take(
        self,
        optimizer: KerasOptimizer,
        gradients: Tensors,
        weights: list[KerasVariable],
        update: Callable[[], object],
    ) -> bool:
        if self._pending is not None or not self._is_last_use_of_weights(optimizer):
            return False
        if not torch_fused_optimizers.can_void(optimizer, gradients, weights):
            return False
        self._step.backup.keep([optimizer.iterations])
        self._pending = optimizer, update
        return True

    def _is_last_use_of_weights(self, optimizer: KerasOptimizer) -> bool:
        """Return whether the rest of the step runs no code of the user's, which might read them."""
        step, model = self._step, self._step.model
        metrics = containers.given_metrics(internals.metric_container(model))
        return not (
            step.is_hand_written
            or step.has_custom_method
            or step.backup.outer is not None
            or context.current().compute_step is not None  # More follows a call of `minimize`.
            or optimizer is not model.optimizer
            or introspection.overrides(model, "compute_metrics", "get_metrics_result")
            or any(_is_custom_metric(metric) for metric in metrics)
        )

    def make_unless(self, stop: Tensor) -> None:
        # The step refers to this object, and a cycle would keep its tensors alive.
        self._step.postpone_update = None
        if self._pending is not None:
            optimizer, update = self._pending
            with (
                torch.no_grad(),
                context.updated(in_update=True),
                torch_fused_optimizers.voided_if(stop, optimizer),
            ):
                update()


def _is_custom_metric(metric: Any) -> bool:
    return not isinstance(metric, str) and introspection.is_custom(introspection.code_of(metric))


class Runner(StepRunner):
    def reset(self, state: GuardState) -> None:
        skips = self.skips_of(state)
        state.record = _Record(None if skips is None else ops.convert_to_tensor(skips, "int32"))

    def read(self, state: GuardState) -> Outcome:
        record: _Record = state.record
        skips = None if record.skips is None else int(to_numpy(record.skips))
        if record.stopped is False or not to_numpy(record.stopped):
            record.unread.clear()
            return Outcome(record.steps, None, skips)
        failed = next(step for step in record.unread if to_numpy(step.stopped))
        may_skip = failed.skips_before is not None and bool(to_numpy(failed.skips_before) > 0)
        found = [failed.log.first_fault(may_skip)]
        if self.has_other_processes(state.task):
            found = on_torch.from_all_processes(found[0], self.model)
        # The earliest check names the cause. The other processes may see only its NaN.
        return Outcome(failed.number, min(filter(None, found), key=lambda x: x[0])[1], skips)

    def has_other_processes(self, task: Task) -> bool:
        return task is not Task.PREDICT and native.replicas(self.model) > 1

    def agree(self, value: Any) -> Any:
        return max(on_torch.from_all_processes(value, self.model))

    def run(self, state: GuardState, task: Task, method: Method, *args: Any) -> Any:
        record: _Record = state.record
        step = Step(self.model, task, method, args, record.stopped, record.skips)
        # A hand-written step may change state that the device cannot put back, so it stops at once.
        step.log.deferred = self.has_other_processes(task) or not step.is_hand_written
        update = _PostponedUpdate(step)
        with self.transaction(step):
            logs = self.call_method(step)
            undo = stopped = _in_any_process(step.has_failed())
            if step.skips is not None and undo is not False:
                stopped = either(step.stopped, *map(step.stops_run, step.log.checks))
                stopped = _in_any_process(stopped)
                record.skips = step.skips - ops.cast(undo & ~stopped, "int32")
            if undo is not False:
                with interrupts.deferred():  # Not even a second interrupt may cut this short.
                    update.make_unless(undo)
                    step.backup.rollback_if(undo)
                logs = logs_after_verdict(step, logs, stopped)
        record.stopped, record.steps, state.last_logs = stopped, record.steps + 1, logs
        record.unread.append(_UnreadStep(record.steps, step.log, stopped, step.skips))
        if not step.predicting:
            state.batches.add([step.data], step.data, logs)
        return logs

    @contextlib.contextmanager
    def checking(self, step: Step) -> Iterator[None]:
        model = self.model
        with contextlib.ExitStack() as scopes:
            if model.jit_compile and not model.run_eagerly and step.choose_loss is None:
                # `torch.compile` gets the networks, and so the backward pass, but not the guard.
                goes_round = introspection.overrides(model, "compute_step", "train_step")
                parts = introspection.sublayers(model, recursive=False) if goes_round else [model]
                scopes.enter_context(record_calls(parts, _call_compiled))
            if step.is_hand_written:
                hook = functools.partial(_before_torch_update, step)
                scopes.callback(register_optimizer_step_pre_hook(hook).remove)
            scopes.enter_context(super().checking(step))
            yield


def _call_compiled(call: LayerCall) -> Any:
    return on_torch.compiled_call()(call.method, *call.args, **call.kwargs)


def _in_any_process(flag: Tensor) -> Tensor:
    return flag if replicas.count() == 1 else replicas.total(ops.cast(flag, "float32")) > 0


def _before_torch_update(step: Step, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Back up what one of torch's own optimizers is about to change."""
    current = context.current()
    if current.step is not step:  # The hook is global, so this may be another thread's optimizer.
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if current.dry_run:
        for parameter in parameters:
            parameter.grad = None  # An optimizer leaves such a parameter alone.
        return
    values = list(map(native.snapshot, parameters))
    slots = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}

    def undo() -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(slots)

    step.backup.undos.append(undo)
