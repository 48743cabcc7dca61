"""One guarded step: its checks, and what it takes to put back whatever it has changed."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    Tensors,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
    setting,
    wrap_method,
)
from safelayers.guarding import dry_runs, embedding_ids, faults, finite_checks, optimizers, replicas
from safelayers.guarding.all_finite import screen

# What a kind of model does around each of its steps.
Scope = Callable[["Step"], contextlib.AbstractContextManager[Any]]


class Task(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


class StartAgain(Exception):
    """A hand-written step has shown, part of the way through, that it wanted no flag from us."""

    ag_pass_through = True  # for autograph


def unpacked(data: Any) -> tuple[Any, Any, Any]:
    """`x`, `y` and the weights. A hand-written step may take other tuples, which are all `x`."""
    if isinstance(data, tuple | list) and not 1 <= len(data) <= 3:
        return data, None, None
    return keras.utils.unpack_x_y_sample_weight(data)


class Step(faults.Ledger):
    """`stopped` says whether an earlier step has failed, which makes this one void too.

    `skips` is how many steps may still be passed over, or None if there never were any.
    """

    def __init__(
        self,
        model: Any,
        task: Task,
        data: Any,
        stopped: Tensor = False,
        skips: Tensor = None,
        patient: bool = False,
    ) -> None:
        super().__init__(patient)
        self.model, self.data, self.stopped = model, data, stopped
        self.training, self.predicting = task is Task.TRAIN, task is Task.PREDICT
        self.skips = skips if self.training else None
        self.by_hand = introspection.overrides(model, f"{task.value}_step")
        # The variables that it may have changed, with the values that they had before.
        self.kept: dict[int, tuple[Any, Tensor]] = {}
        # The slots whose update was void by the verdict of so many checks.
        self._voided: tuple[set[int], int] = set(), 0
        self.checks_own_loss = self._has_checked_loss = self._scaled = False
        self.lends_flag, self.has_lent_flag = self.by_hand, False
        self.passes: list[tuple[Any, Any, Any, bool]] = []
        self.readings: list[Any] = []
        self.tallies: dict[Any, Any] = {}
        self.probe: Any = None  # in a search, see `nan_trace.py`
        self.may_change: list[Any] = []  # besides statistics, and what the optimizers change

    @contextlib.contextmanager
    def running(self, scope: Scope) -> Iterator[None]:
        """Surrounds the step and its verdict. TensorFlow's replicas must all be past the step
        before one leaves, since they share the objects that are intercepted."""
        with setting(faults.running, self), contextlib.ExitStack() as scopes:
            if not self.predicting:  # NaN in, NaN out is a right prediction
                self._check_batch()
                scopes.enter_context(scope(self))
                gated = "stateless_apply" if native.steps == "function" else internals.apply
                gate = _stateless_gate if native.steps == "function" else _gate
                scopes.enter_context(wrap_method(optimizers.of(self.model), gate, gated))
            self._layers = introspection.layers_in(self.model)
            scopes.enter_context(embedding_ids.checked(self._layers))
            if self.by_hand and self.trace is None:
                scopes.enter_context(wrap_method([self.model], _note_pass))
            yield

    def attempt(self, method: Callable[[], Any]) -> Any:
        """Run a step that writes to variables, having kept those that it may change."""
        moving = statistics(self._layers)
        before = self.keep(moving)
        self.keep(self.may_change)
        if self.training and self.by_hand:
            self.keep(_trained_state(self.model))
        if self.skips is not None or (self.training and self.by_hand):
            self.keep(internals.metrics_variables(self.model))
        try:
            logs = method()
        except StartAgain:
            self.put_back()
            logs = method()
        self.finish(logs, before, lambda: list(map(native.read, moving)))
        return logs

    def finish(self, logs: Any, before: Tensors, after: Callable[[], Tensors]) -> None:
        """The last checks: of a loss that no `compute_loss` made, and of the statistics."""
        if self.predicting:
            return
        if not self._has_checked_loss and ops.is_tensor(_loss_in(logs)):
            self.check_loss(logs["loss"])
        if self._scaled:  # otherwise the gradient has told
            self.checks.statistics(before, after())

    def _check_batch(self) -> None:
        x, *rest = unpacked(self.data)
        size = finite_checks.batch_size(x)
        if not isinstance(size, int) or replicas.count() > 1:
            finite_checks.report_empty(size)
        elif size == 0:  # many layers would fail on it, so it cannot wait
            self.raised = faults.Fault(finite_checks.EMPTY)
            raise SafeLayersError(finite_checks.EMPTY)
        self.checks = finite_checks.Checks(x, rest)
        scaler = keras.mixed_precision.LossScaleOptimizer
        self._scaled = self.training and any(
            isinstance(x, scaler) for x in optimizers.of(self.model)
        )
        # A ReLU can turn NaN into 0. Only a gradient would show it, and only one that counts.
        if (self._scaled or not self.training) and not finite_checks.may_mend_inputs(self.model):
            self.checks.inputs()

    def check_loss(self, loss: Tensor, name: str = "The loss") -> None:
        self._has_checked_loss = True
        self.checks.loss(loss, name)

    def update(
        self, optimizer: Any, gradients: list[Any], weights: list[Any], run: Callable[[Any], Any]
    ) -> Any:
        """Check an optimizer's update, and make it with `run(gradients)`."""
        pairs = [(g, w) for g, w in zip(gradients, weights, strict=True) if g is not None]
        values, owners = [optimizers.dense_values(g) for g, _ in pairs], [w for _, w in pairs]
        internals.build_optimizer(optimizer, weights)  # its slots must exist, to be kept
        state, rate = internals.optimizer_state(optimizer), optimizers.rate(optimizer)
        foreseen = pairs and rate is not None and optimizers.is_foreseeable(optimizer, owners)
        if pairs:
            screened = screen(
                values, optimizers.overflow_factor(optimizer, rate) if foreseen else 0.0
            )
            scale = internals.loss_scale(optimizer)
            if self.probe is not None:
                self.probe.before_update(owners, screened)
            overflow = self.checks.gradients(screened, owners, scale)
            if scale is not None and native.adds_up_gradients and replicas.count() > 1:
                gradients = _overflowing_together(gradients, overflow)
        is_first = not any(id(native.local_variable(v)) in self.kept for v in state)
        slots, touched = [v for v in state if len(v.shape)], weights
        if optimizers.is_plain_sgd(optimizer) and not self.by_hand:
            touched = list(map(native.touched, weights, gradients))
        before = self.keep([*touched, *slots, *state])[: len(touched) + len(slots)]

        if not foreseen:
            result = run(gradients)
            after = list(map(native.read, [*touched, *slots]))
            finite_checks.check_update([*weights, *slots], before, after, rate)
            return result
        finite_checks.report_update(
            optimizers.largest_terms(optimizer, values, screened, rate), owners, rate
        )
        if not (native.in_xla() and is_first and not self.by_hand and replicas.count() == 1):
            return run(gradients)
        self._voided = set(), len(self.entries)
        with optimizers.void_if(self.verdict(), optimizer, self._voided[0]):
            return run(gradients)

    def verdict(self) -> Tensor:
        """Whether this step is void, by the checks so far on this replica."""
        return faults.either(self.stopped, *(entry.found for entry in self.entries))

    def stops(self, entry: faults.Entry) -> Tensor:
        """Whether this check ends the run, and not only the step."""
        return (
            entry.found if self.skips is None or not entry.stage else entry.found & (self.skips < 1)
        )

    def keep(self, variables: Sequence[Any]) -> list[Tensor]:
        """The values that these variables had before the step."""
        own = list(map(native.local_variable, variables))
        if native.current_trace() is not self.trace:  # they could not leave this branch
            return list(map(native.read, own))
        for variable in own:
            if id(variable) not in self.kept:
                self.kept[id(variable)] = variable, native.snapshot(native.read(variable))
        return [self.kept[id(variable)][1] for variable in own]

    def settled(self) -> list[Any]:
        """The variables that a void step has left as they were."""
        ids, checks = self._voided
        if checks < len(self.entries):
            return []
        state = (v for x in optimizers.of(self.model) for v in internals.optimizer_state(x))
        return [v for v in state if id(v) in ids] if ids else []

    def put_back(self) -> None:
        for variable, value in self.kept.values():
            variable.assign(value)

    def rollback_if(self, void: Tensor) -> None:
        """`put_back` where only the device knows whether to."""
        settled = {id(native.local_variable(variable)) for variable in self.settled()}
        pairs = [pair for key, pair in self.kept.items() if key not in settled]
        native.rollback_if(void, [variable for variable, _ in pairs], [value for _, value in pairs])

    def marked(self, logs: Any, stop: Tensor) -> Any:
        """Once taken back: a stopped step logs a loss of NaN, and a skipped one what was before."""
        if self.skips is not None and isinstance(logs, dict):
            logs = logs | {k: x for k, x in self.model.get_metrics_result().items() if k in logs}
        if self.predicting or not ops.is_tensor(_loss_in(logs)):
            return logs
        return {**logs, "loss": faults.poison(logs["loss"], stop)}


def checked_loss(compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Encloses a guarded model's `compute_loss`."""
    step = faults.running.get()
    checks = step is not None and not (step.checks_own_loss or step.predicting)
    try:
        with patch_attributes(step, checks_own_loss=True) if checks else contextlib.nullcontext():
            loss = native.with_autograph(compute_loss)(*args, **kwargs)
    except ValueError as error:
        if type(error) is ValueError and isinstance(error.__cause__, SafeLayersError):
            raise error.__cause__ from None  # Keras 3.16 has made a plain one of it
        raise
    if checks and loss is not None:
        step.check_loss(loss)
    return loss


def _loss_in(logs: Any) -> Any:
    return logs.get("loss") if isinstance(logs, dict) else None


def statistics(layers: list[Any]) -> list[Any]:
    """The variables that a forward pass may change: those of no frozen layer, and not trained."""
    moving = (x for x in layers if x.trainable or getattr(x, "stateful", False))
    return [v for x in moving for v in internals.own_variables(x) if not v.trainable]


def _trained_state(model: Any) -> list[Any]:
    """All that a hand-written step may change without an optimizer's knowing."""
    slots = (v for optimizer in optimizers.of(model) for v in internals.optimizer_state(optimizer))
    return [*model.trainable_variables, *slots]


def _note_pass(model: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    """An eager output has no history, so a loss must be able to look up what made it."""
    outputs = call(*args, **kwargs)
    if len(args) == 1 and not dry_runs.in_dry_run() and (step := faults.running.get()):
        step.passes.append((model, args[0], outputs, bool(internals.current_flag())))
    return outputs


def _overflowing_together(gradients: list[Any], overflow: Tensor) -> list[Any]:
    """Keras 3's loss scaling would look at the first replica's gradients alone."""
    anywhere = replicas.total(ops.cast(overflow, "float32")) > 0
    first = next(i for i, g in enumerate(gradients) if g is not None)
    spoilt = ops.where(anywhere, math.nan, ops.convert_to_tensor(gradients[first], sparse=False))
    return [*gradients[:first], spoilt, *gradients[first + 1 :]]


def _gate(optimizer: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (step := faults.running.get()) is None:  # another thread's model shares the optimizer
        return apply(*args, **kwargs)
    return step.update(optimizer, *internals.read_update(optimizer, apply, *args, **kwargs))


def _stateless_gate(
    optimizer: Any, apply: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    """`_gate`, with the values put into their variables for the while."""
    weights = internals.optimized(optimizer)
    variables, values = (
        [*weights, *optimizer.variables],
        [*trainable_variables, *optimizer_variables],
    )
    if (step := faults.running.get()) is None or len(variables) != len(values):
        return apply(optimizer_variables, grads, trainable_variables)

    def run(gradients: Any) -> Any:
        new_weights, new_state = apply(optimizer_variables, gradients, trainable_variables)
        for update in zip(variables, [*new_weights, *new_state], strict=True):
            scope.add_update(update)
        return new_weights, new_state

    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        return step.update(optimizer, list(grads), weights, run)
