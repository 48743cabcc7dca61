"""torch's guarded step: one flag stays on the device, and the host holds on to the checks."""

import contextlib
from typing import Any, NamedTuple

from safelayers.frameworks import Tensor, introspection, native, ops, to_numpy, wrap_method
from safelayers.guarding import faults, replicas
from safelayers.guarding.fault_record import Outcome
from safelayers.guarding.step import Scope, Step, Task
from safelayers.guarding.step_runner import Keeper, Method

torch: Any = native  # for what only this framework has


class _Unread(NamedTuple):
    number: int
    entries: list[faults.Entry]
    stopped: Tensor
    skips: Tensor | None  # that were left before it


class QueueKeeper(Keeper):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.reset(0)

    def read(self) -> Outcome:
        left = int(to_numpy(self._skips)) if self.skipping else None
        if self._stopped is False or not to_numpy(self._stopped):
            self._unread.clear()
            return Outcome(self._steps, None, left)
        number, entries, _, skips = next(x for x in self._unread if to_numpy(x.stopped))
        found = faults.first_fault(entries, skips is not None and bool(to_numpy(skips) > 0))
        # The first of all processes' faults is the cause: the others may see only its NaN.
        everyones = torch.from_all_processes(found, self._shared)
        return Outcome(number, min(filter(None, everyones), key=lambda x: x[0])[1], left)

    def reset(self, skips: int) -> None:
        self._stopped: Tensor = False
        self._skips: Tensor = ops.convert_to_tensor(skips, "int32") if self.skipping else None
        self._steps, self._shared = 0, None
        self._unread: list[_Unread] = []
        self.recent.forget(0)

    def run(self, task: Task, scope: Scope, method: Method, *args: Any) -> Any:
        step = Step(self.model, task, args[-1], self._stopped, self._skips)
        self._shared = None if step.predicting or native.replicas(self.model) == 1 else self.model
        # A hand-written step may change state that we cannot put back, so it stops on the spot;
        # unless other processes would then wait for it in vain.
        step.patient = self._shared is not None or not step.by_hand
        with self.raising(step), step.running(scope), self._compiling():
            logs = self.attempt(step, method, *args)
            void = stopped = self._anywhere(step.verdict())
            if step.skips is not None and void is not False:
                stopped = self._anywhere(
                    faults.either(step.stopped, *map(step.stops, step.entries))
                )
                self._skips = step.skips - ops.cast(void & ~stopped, "int32")
            if void is not False:
                step.rollback_if(void)
                logs = step.marked(logs, stopped)
        self._stopped, self._steps, self._last_logs = stopped, self._steps + 1, logs
        self._unread.append(_Unread(self._steps, step.entries, stopped, step.skips))
        self.recent.add(task, [step.data], step.data, logs)
        return logs

    def _anywhere(self, flag: Tensor) -> Tensor:
        return flag if self._shared is None else replicas.total(ops.cast(flag, "float32")) > 0

    def _compiling(self) -> contextlib.AbstractContextManager[None]:
        """`torch.compile` gets the networks, and so the backward pass, but not the guard."""
        model = self.model
        if not model.jit_compile or model.run_eagerly:
            return contextlib.nullcontext()
        goes_round = introspection.overrides(model, "compute_step", "train_step")
        parts = introspection.sublayers(model, recursive=False) if goes_round else [model]
        return wrap_method(parts, torch.call_compiled)
