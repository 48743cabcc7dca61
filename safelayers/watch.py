"""Watches a model's steps: takes a faulty one back, and raises its fault on the host.

A compiled step cannot raise, so it carries a record: `[site, steps, *evidence]`. The site is 0, or
numbers the check that failed. From then on the record stays as it is and every step is void, so
the host may look whenever it suits, and need not wait for the device on each step.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from safelayers import faults, finite, lookups
from safelayers.backend import (
    SafeLayersError,
    Tensor,
    keras,
    models,
    ops,
    optimizers,
    replicas,
    traces,
)
from safelayers.backend.errors import dataset_message
from safelayers.backend.steps import Keeper
from safelayers.backend.steps.common import running, wrap

T = TypeVar("T")
_LOOK_EVERY = 32
_ATTRIBUTE = "_safelayers_watch"


class Watch:
    """One model's watch. It stays with that instance, and is never saved."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.sites: list[tuple[faults.Describe, int]] = []
        self.place = "The model stopped at step {}."
        self.faulted = False
        self.steps = self.calls = self.single_batches = 0
        # What a SafeModel adds to each step: it is given the batch and the training flag.
        self.scope: Callable[[Any, bool], Any] = lambda data, training: contextlib.nullcontext()
        self.keeper = Keeper(model, lambda data, training: Step(self, data, training))
        wrap(model, "compute_loss", _checked_loss)
        wrap(model, "train_on_batch", self._one_batch, "train_on_batch")
        wrap(model, "test_on_batch", self._one_batch, "test_on_batch")

    @classmethod
    def of(cls, model: Any) -> "Watch":
        if _ATTRIBUTE not in vars(model):
            vars(model)[_ATTRIBUTE] = cls(model)
        return vars(model)[_ATTRIBUTE]

    def begin(self, place: str) -> None:
        """Count steps from 1 again. `place` says where a step is, with `{}` for its number."""
        self.place, self.steps = place, 0
        self.keeper.reset()

    def glance(self, steps: int) -> None:
        """Look now and then. By count, not by the clock: all processes must stop at one step."""
        self.steps, self.calls = steps, self.calls + 1
        if self.calls % _LOOK_EVERY == 0 or self.calls in (2, 4, 8, 16):
            self.look()

    def look(self) -> None:
        site, steps, *evidence = self.keeper.read() or (0, 0)
        if site:
            self.keeper.reset()
            describe, count = self.sites[int(site) - 1]
            raise self.error(describe(*evidence[:count]), int(steps))

    def error(self, message: str, step: int) -> SafeLayersError:
        self.faulted = True
        return SafeLayersError(f"{message}\n{self.place.format(step)} That step changed no weight.")

    def run_loop(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run `fit` or its like, giving a pipeline's error its own type back.

        After an error it traces afresh: a `tf.function` whose first trace failed may not make the
        variables that it lacks.
        """
        self.faulted = False
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if message := dataset_message(str(getattr(error, "message", ""))):
                raise SafeLayersError(message) from None
            if not self.faulted:
                self.model.train_function = self.model.test_function = None
            raise

    def _one_batch(self, name: str, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.single_batches += 1
        self.begin(f"{name} stopped at step {self.single_batches}.")
        try:
            logs = self.run_loop(method, *args, **kwargs)
            self.look()
        except SafeLayersError:
            self.model.reset_metrics()  # Keras 3.12 would carry the NaN into the next call
            raise
        return logs


def _checked_loss(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = traces.with_autograph(compute_loss)(*args, **kwargs)
    step = running.get()
    if step is not None and loss is not None and not step.checks_own_loss:
        step.check_loss(loss)
    return loss


class Step(finite.Finiteness):
    """One guarded step, or the trace of one."""

    def __init__(self, watch: Watch, data: Any, training: bool) -> None:
        x, y, sample_weight = (
            keras.utils.unpack_x_y_sample_weight(data)
            if models.is_keras_batch(data)
            else (data, None, None)
        )
        super().__init__(x, y, sample_weight)
        self.watch, self.keeper, self.data, self.training = watch, watch.keeper, data, training
        self.ledger = faults.Ledger(traces.current_trace())
        self.checks_own_loss = self.loss_checked = False
        self.scaled = training and any(
            isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
            for optimizer in optimizers.of(watch.model)
        )

    def run(self, step: Callable[[], T]) -> T:
        watch = self.watch
        watch.steps += self.ledger.trace is None
        with traces.setting(faults.ledger, self.ledger), traces.setting(running, self):
            try:
                self._check_batch()
                with lookups.checked(watch.model), watch.scope(self.data, self.training):
                    return step()
            except Exception:
                if self.ledger.raised is None:
                    raise
                raise watch.error(self.ledger.raised, watch.steps) from None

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

    def faulty(self) -> Tensor:
        return ops.any(ops.stack([False, *(entry.found for entry in self.ledger.entries)]))

    def advance(self, record: Tensor) -> Tensor:
        """The record after this step."""
        # A row is the check's distance from the step's end, its site and its evidence.
        row, zero = ops.zeros((2 + faults.MAX_EVIDENCE,), "float32"), ops.zeros((), "float32")
        for distance, entry in enumerate(reversed(self.ledger.entries), 1):
            self.watch.sites.append((entry.describe, len(entry.evidence)))
            padding = [zero] * (faults.MAX_EVIDENCE - len(entry.evidence))
            place = [ops.convert_to_tensor(n, "float32") for n in (distance, len(self.watch.sites))]
            row = ops.where(entry.found, ops.stack([*place, *entry.evidence, *padding]), row)
        if replicas.count() > 1:
            # The earliest check names the cause; the other replicas see only its NaN.
            rows = replicas.gather(row)
            row = rows[ops.argmax(rows[:, 0])]
        fresh = ops.concatenate([row[1:2], record[1:2] + 1, row[2:]])
        return ops.where(record[0] > 0, record, fresh)
