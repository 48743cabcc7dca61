"""Watches a model's steps: takes a faulty one back, and raises its fault on the host.

A compiled step cannot raise, so it carries a record: `[site, steps, *evidence]`. The site is 0, or
numbers the check that failed. From then on the record stays as it is and every step is void, so
the host may look whenever it suits, and need not wait for the device on each step.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from safelayers.frameworks import (
    SafeLayersError,
    Tensor,
    keras,
    models,
    ops,
    optimizers,
    outputs,
    replicas,
    traces,
    tree,
)
from safelayers.frameworks.errors import dataset_message, fails_on_text
from safelayers.frameworks.steps import Keeper
from safelayers.frameworks.steps.common import Task, has_stock_step, running, wrap
from safelayers.guarding import faults, finite, lookups
from safelayers.losses.ctc import CTCLoss

T = TypeVar("T")
_LOOK_EVERY = 32
_ENCODE_THEM = (
    "The data holds text or other objects, but CTCLoss needs a row of class ids for each sample. "
    "Alphabet(symbols).encode(texts) makes them."
)
# Not on the watch, which must stay fit to be copied.
_turns: weakref.WeakKeyDictionary["Watch", Any] = weakref.WeakKeyDictionary()
_ATTRIBUTE = "_safelayers_watch"


class Watch:
    """One model's watch. It stays with that instance, and is never saved."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.sites: list[tuple[faults.Describe, int]] = []
        self.place: str | None = None  # while a loop runs
        self.faulted = False
        self.steps = self.earlier_steps = self.calls = 0
        self.single_batches: Counter[str] = Counter()
        # What a SafeModel adds to a step of training or testing.
        self.scope: Callable[[Step], Any] = lambda step: contextlib.nullcontext()
        self.keeper = Keeper(model, lambda data, task: Step(self, data, task))
        wrap(model, "compute_loss", _checked_loss)
        for task in Task:
            wrap(model, f"{task.value}_on_batch", self._one_batch, task)

    @classmethod
    def of(cls, model: Any) -> "Watch":
        if _ATTRIBUTE not in vars(model):
            vars(model)[_ATTRIBUTE] = cls(model)
        return vars(model)[_ATTRIBUTE]

    def begin(self, place: str, predicting: bool = False) -> None:
        """Count steps from 1 again. `place` says where a step is, with `{}` for its number."""
        self.place, self.steps, self.earlier_steps = place, 0, 0
        self.keeper.predicting = predicting
        self.keeper.reset()

    def end(self) -> None:
        self.place, self.keeper.predicting = None, False

    def glance(self, steps: int) -> None:
        """Look now and then. By count, not by the clock: all processes must stop at one step."""
        self.steps, self.calls = steps, self.calls + 1
        if self.calls % _LOOK_EVERY == 0 or self.calls in (2, 4, 8, 16):
            self.look()

    def look(self) -> int:
        """Raise a compiled step's fault, if there is one. Gives the number of such steps so far."""
        site, steps, *evidence = self.keeper.read() or (0, 0)
        steps = self.earlier_steps + int(steps)
        if site:
            self.keeper.reset()
            self.keeper.abandon()
            describe, count = self.sites[int(site) - 1]
            raise self.error(describe(*evidence[:count]), steps)
        return steps

    def error(self, message: str, step: int) -> SafeLayersError:
        place = (self.place or "The model stopped at step {}.").format(step)
        self.faulted = True
        self.end()
        return SafeLayersError(f"{message}\n{place} That step changed no weight.")

    def run_loop(self, name: str, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `fit` or its like, leaving the model whole and giving a pipeline's error its type.

        After an error it traces afresh: a `tf.function` whose first trace failed may not make the
        variables that it lacks.
        """
        # A server's threads take turns, or one would get another's fault from the record.
        turn = _turns.setdefault(self, threading.RLock()) if name.startswith("predict") else None
        with turn or contextlib.nullcontext(), self._outer_loop_paused() as outermost:
            self.faulted = False
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                self.keeper.abandon()
                if message := dataset_message(str(getattr(error, "message", ""))):
                    raise SafeLayersError(message) from None
                if not self.faulted and outermost:
                    self.keeper.forget_traces()
                if _is_about_transcripts(self.model, error):
                    raise SafeLayersError(f"{_ENCODE_THEM} The failure was: {error}") from error
                raise

    @contextlib.contextmanager
    def _outer_loop_paused(self) -> Iterator[bool]:
        """A callback may call `predict` in the middle of an epoch, which has its own record."""
        place, steps, predicting = self.place, self.steps, self.keeper.predicting
        done = 0 if place is None else self.look()
        try:
            yield place is None
        finally:
            if place is None:
                self.end()
                self.keeper.abandoned = False
            else:
                self.begin(place, predicting)
                self.steps, self.earlier_steps = steps, done

    def _one_batch(self, task: Task, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        name = f"{task.value}_on_batch"
        self.single_batches[name] += 1

        def run() -> T:
            self.begin(f"{name} stopped at step {self.single_batches[name]}.", task is Task.PREDICT)
            result = method(*args, **kwargs)
            self.look()
            return result

        try:
            return self.run_loop(name, run)
        except SafeLayersError:
            if task is not Task.PREDICT:
                self.model.reset_metrics()  # Keras 3.12 would carry the NaN into the next call
            raise


def _is_about_transcripts(model: Any, error: BaseException) -> bool:
    """On JAX and torch, Keras fails on text before any loss has seen it."""
    losses = tree.flatten(getattr(model, "loss", None))
    return any(isinstance(loss, CTCLoss) for loss in losses) and fails_on_text(error)


def _checked_loss(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = traces.with_autograph(compute_loss)(*args, **kwargs)
    step = running.get()
    if step is not None and loss is not None and not step.checks_own_loss:
        step.check_loss(loss)
    return loss


class Step(finite.Finiteness):
    """One guarded step, or the trace of one."""

    def __init__(self, watch: Watch, data: Any, task: Task) -> None:
        x, y, sample_weight = (
            keras.utils.unpack_x_y_sample_weight(data)
            if models.is_keras_batch(data)
            else (data, None, None)
        )
        super().__init__(x, y, sample_weight)
        self.watch, self.keeper, self.data, self.task = watch, watch.keeper, data, task
        self.training = task is Task.TRAIN
        self.kept: dict[int, tuple[Any, Tensor]] = {}
        self.ledger = faults.Ledger(traces.current_trace())
        self.checks_own_loss = self.loss_checked = False
        self.scaled = self.training and any(
            isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
            for optimizer in optimizers.of(watch.model)
        )

    def run(self, step: Callable[[], T]) -> T:
        watch = self.watch
        watch.steps += self.ledger.trace is None
        with traces.setting(faults.ledger, self.ledger), traces.setting(running, self):
            try:
                with lookups.checked(watch.model), contextlib.ExitStack() as scopes:
                    if self.task is not Task.PREDICT:  # NaN in, NaN out is a right prediction
                        self._check_batch()
                        scopes.enter_context(watch.scope(self))
                        if self.ledger.trace is None and not has_stock_step(watch.model, self.task):
                            scopes.enter_context(outputs.passes_noted(watch.model))
                    result = step()
            except Exception:
                # A patient step may have tripped over what its fault left behind.
                fault = self.ledger.first_fault()
                if (message := fault[1] if fault else self.ledger.raised) is None:
                    raise
                raise watch.error(message, watch.steps) from None
            if self.ledger.patient and (fault := replicas.earliest(self.ledger.first_fault())):
                raise watch.error(fault[1], watch.steps)
        return result

    def _check_batch(self) -> None:
        size = finite.batch_size(self.x)
        if isinstance(size, int) and replicas.count() == 1:
            if size == 0:  # many layers would fail on it, so it cannot wait
                self.watch.steps += self.ledger.trace is not None
                self.ledger.raised = finite.EMPTY
                raise SafeLayersError(finite.EMPTY)
        else:
            finite.report_empty(size)
        # A ReLU can turn NaN into 0. Only a gradient would show it, and only one that counts.
        if (self.scaled or not self.training) and not finite.may_mend_inputs(self.watch.model):
            self.check_inputs()

    def check_loss(self, loss: Tensor, name: str = "The loss") -> None:
        self.loss_checked = True
        super().check_loss(loss, name)

    def check_logs(self, logs: Any) -> None:
        """For a hand-written step that calls no `compute_loss`."""
        if not self.loss_checked and isinstance(logs, dict) and ops.is_tensor(logs.get("loss")):
            self.check_loss(logs["loss"])

    def check_statistics(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        if self.scaled:  # otherwise the gradient has told
            super().check_statistics(before, after)

    def advance(self, record: Tensor) -> Tensor:
        """The record after this step."""
        # A row is the check's distance from the step's end, its site and its evidence.
        row, zero = ops.zeros((2 + faults.MAX_EVIDENCE,), "float32"), ops.zeros((), "float32")
        for distance, entry in enumerate(reversed(self.ledger.entries), 1):
            evidence = entry.evidence()
            self.watch.sites.append((entry.describe, len(evidence)))
            padding = [zero] * (faults.MAX_EVIDENCE - len(evidence))
            place = [ops.convert_to_tensor(n, "float32") for n in (distance, len(self.watch.sites))]
            row = ops.where(entry.found, ops.stack([*place, *evidence, *padding]), row)
        if replicas.count() > 1 and self.task is not Task.PREDICT:
            # The earliest check names the cause; the other replicas see only its NaN.
            rows = replicas.gather(row)
            row = rows[ops.argmax(rows[:, 0])]
        fresh = ops.concatenate([row[1:2], record[1:2] + 1, row[2:]])
        return ops.where(record[0] > 0, record, fresh)
