"""What the frameworks' steps have in common."""

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from safelayers.frameworks import calls, listening, optimizers, screening
from safelayers.frameworks.config import LEGACY, Tensor, keras, ops
from safelayers.frameworks.errors import SafeLayersError
from safelayers.frameworks.traces import setting


class Step(Protocol):
    """A guarded step in progress. Its checks raise at once, or add to the verdict."""

    # The variables that it may have changed, with the values that they had before.
    kept: dict[int, tuple[Any, Tensor]]
    ledger: Any

    def run(self, step: Callable[[], Any]) -> Any: ...
    def check_logs(self, logs: Any) -> None: ...
    def check_gradients(self, gradients: Sequence[Any], variables: Any, scale: Any) -> Tensor: ...
    def check_statistics(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None: ...
    def foresee_update(self, optimizer: Any, gradients: Any, variables: Any, rate: Any) -> bool: ...
    def check_update(self, variables: Any, before: Any, after: Any, rate: Any) -> None: ...
    def advance(self, record: Tensor) -> Tensor: ...


class StartAgain(Exception):
    """A hand-written step has shown, part of the way through, that it wanted no flag from us."""

    ag_pass_through = True  # for autograph


class Task(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


# A record is a float vector that a compiled step carries: see `safelayers.watch`.
RECORD_SIZE = 8

running: ContextVar[Any] = ContextVar("running", default=None)
_rows: ContextVar[Tensor] = ContextVar("rows")


def wrap(owner: Any, name: str, around: Callable[..., Any], *context: Any) -> None:
    """From now on, this one object's method is `around(*context, method, ...)`."""
    method = getattr(owner, name)
    if getattr(method, "func", None) != around:
        wrapper = functools.partial(around, *context, method)
        vars(owner)[name] = functools.update_wrapper(wrapper, method, updated=())


def marked(logs: Any, record: Tensor) -> Any:
    """A void step logs a loss of NaN, for a caller that never reads the record."""
    loss: Any = logs.get("loss") if isinstance(logs, dict) else None
    if not ops.is_tensor(loss):
        return logs
    return {**logs, "loss": ops.where(record[0] > 0, ops.cast(float("nan"), loss.dtype), loss)}


def _update_by_rows(update: Callable[..., Any], value: Tensor, sample_weight: Any = None) -> Any:
    return update(value, sample_weight=_rows.get(sample_weight))


def has_its_weights(model: Any) -> bool:
    """False after a first step that failed, when it is too early to build the optimizer."""
    return model.built or all(layer.built for layer in calls.sublayers(model))


def statistics(model: Any) -> list[Any]:
    """The variables that a forward pass may change: those of no frozen layer, and not trained."""
    layers = calls.layers_in(model)
    own = (v for x in layers if x.trainable or getattr(x, "stateful", False) for v in _own(x))
    return list({id(v): v for v in own if not v.trainable}.values())


def _own(layer: Any) -> list[Any]:
    if LEGACY:
        return [*layer._trainable_weights, *layer._non_trainable_weights]
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def trained_state(model: Any) -> list[Any]:
    """The trainable weights, and every variable of every optimizer."""
    slots = (v for optimizer in optimizers.of(model) for v in optimizers.state(optimizer))
    return list({id(v): v for v in (*model.trainable_variables, *slots)}.values())


class Stepper(keras.Model):
    """Runs the framework's steps on `_safe_total_loss`, which SafeModel supplies."""

    _safe_total_loss: Callable[..., tuple[Tensor, Any]]
    _safe_forward_pass: Callable[..., contextlib.AbstractContextManager[None]]
    _safe_suspects: Callable[[bool], list[Any]]
    _safe_prepare_step: Callable[..., Any]
    _safe_may_lose_masks: Callable[[], bool]
    _safe_is_prepared: Callable[[], bool]
    _safe_term_trackers: Callable[[], list[Any]]

    def test_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        _, y_pred = self._safe_tested(
            functools.partial(self._safe_total_loss, x, y, sample_weight, False)
        )
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _safe_tested(
        self, forward: Callable[[Tensor | None], tuple[Tensor, Any]]
    ) -> tuple[Tensor, Any]:
        """A test step has a backward pass only to try padding that has lost its mask."""
        return (
            listening.with_backward_pass(forward) if self._safe_suspects(False) else forward(None)
        )

    def _safe_penalties_as_in_keras(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds `compute_loss`, in a step that is all Keras's."""
        return contextlib.nullcontext()

    def _aggregate_additional_loss(self, loss: Tensor) -> Tensor:
        """Keras fails to add an activity loss in half precision to the others."""
        return super()._aggregate_additional_loss(ops.cast(loss, keras.backend.floatx()))

    def _safe_loss_in_phase(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
    ) -> Tensor:
        """`compute_loss`, with the flag if an override takes it."""
        if LEGACY:
            return self.compute_loss(x, y, y_pred, sample_weight)
        return self._compute_loss(x, y, y_pred, sample_weight, training)

    def _safe_weighing_outputs(self, rows: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Keras 3 weighs each output's logged loss by the static batch size, which may be None."""
        for tracker in () if LEGACY or not self._compile_loss else self._compile_loss.metrics:
            wrap(tracker, "update_state", _update_by_rows)
        return setting(_rows, rows)

    def _safe_track_loss(self, loss: Tensor, size: Tensor, training: bool) -> None:
        self._loss_tracker.update_state(loss, sample_weight=size)

    if not LEGACY:

        @property
        def metrics_variables(self) -> list[Any]:
            return [
                *super().metrics_variables,
                *(v for m in self._safe_term_trackers() for v in m.variables),
            ]

    def _get_unbuilt_components(self) -> tuple[bool, ...]:
        return (not self._safe_is_prepared(), *super()._get_unbuilt_components())

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Build by rehearsing our own step. Keras's rehearsal assumes the stock one."""
        if not self._safe_is_prepared():
            if data_batch is None:
                batches = next(iter(iterator))[-1]
                data_batch = batches[0] if isinstance(batches, (list, tuple)) else next(batches)
            self._safe_prepare_step(data_batch, False, retry=True)
            # A fault of training alone is for `fit` to raise, not for `evaluate`.
            with contextlib.suppress(SafeLayersError):
                self._safe_prepare_step(data_batch, True, retry=True)
        if has_its_weights(self) and self.optimizer is not None and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        self._post_build()


def has_stock_step(model: Any, task: Task = Task.TRAIN) -> bool:
    """Whether the step is Keras's or ours, so that only the optimizer changes weights."""
    step = getattr(type(model), f"{task.value}_step")
    return calls.is_built_in_code(step) or step.__module__.startswith("safelayers.")


class Keeper:
    """Wraps one model's steps so that a faulty one changes nothing. This base runs them eagerly."""

    def __init__(self, model: Any, begin: Callable[[Any, Task], Step]) -> None:
        self.model, self.begin = model, begin
        # `predict_step` is also called by hand, as for an export, where no record may be captured.
        self.predicting = False
        self.abandoned = False
        for task in Task:
            wrap(model, f"{task.value}_step", self.guarded, task)
        self.forget_traces()

    def forget_traces(self) -> None:
        self.model.train_function = self.model.test_function = self.model.predict_function = None

    def read(self) -> Sequence[float] | None:
        """The record, or None if no compiled step has run. This waits for the device."""
        return None

    def reset(self) -> None:
        pass

    def abandon(self) -> None:
        """An error is about to leave the running loop. The model must be left whole."""

    def guarded(self, task: Task, method: Callable[..., Any], data: Any) -> Any:
        if task is Task.PREDICT and not self.predicting:
            return method(data)
        step = self.begin(data, task)
        for optimizer in optimizers.of(self.model):
            wrap(optimizer, optimizers.APPLY, self.gate, optimizer)
        return self.run(step, task, lambda: method(data))

    def run(self, step: Step, task: Task, method: Callable[[], Any]) -> Any:
        try:
            return step.run(self.checked(step, task, method))
        except Exception:
            self.put_back(step)
            raise
        finally:
            step.kept.clear()

    def put_back(self, step: Step) -> None:
        for variable, value in step.kept.values():
            variable.assign(value)

    def checked(self, step: Step, task: Task, method: Callable[[], Any]) -> Callable[[], Any]:
        """Keep what a step may change ahead of the optimizer, and add the last checks to it."""
        moving = statistics(self.model)
        before = self.keep(step, moving)
        if task is Task.TRAIN and not has_stock_step(self.model):
            totals = [v for metric in self.model.metrics for v in metric.variables]
            self.keep(step, trained_state(self.model) + totals)

        def run() -> Any:
            try:
                logs = method()
            except StartAgain:
                self.put_back(step)
                logs = method()
            if task is not Task.PREDICT:
                step.check_logs(logs)
                step.check_statistics(before, self.values(moving))
            return logs

        return run

    def values(self, variables: list[Any]) -> list[Tensor]:
        return list(map(screening.value_of, variables))

    def keep(self, step: Step, variables: list[Any]) -> list[Tensor]:
        """The values that these variables had before the step."""
        new = [v for v in variables if id(v) not in step.kept]
        step.kept.update({id(v): (v, x) for v, x in zip(new, screening.copies(new), strict=True)})
        return [step.kept[id(v)][1] for v in variables]

    @staticmethod
    def gate(optimizer: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands before the optimizer, which several models may share."""
        if (step := running.get()) is None:
            return apply(*args, **kwargs)
        update = optimizers.read_update(optimizer, apply, *args, **kwargs)
        return step.keeper.admit(step, optimizer, update)

    def admit(self, step: Step, optimizer: Any, update: optimizers.Update) -> Any:
        step.check_gradients(update.gradients, update.variables, optimizers.loss_scale(optimizer))
        return self.update(step, optimizer, update)

    def touched(self, optimizer: Any, update: optimizers.Update) -> list[Any]:
        """The weights that an update may change."""
        return update.variables

    def update(self, step: Step, optimizer: Any, update: optimizers.Update) -> Any:
        optimizers.build(optimizer, update.variables)  # its slots must exist, to be kept
        state, rate = optimizers.state(optimizer), optimizers.rate(optimizer)
        self.keep(step, state)
        variables = [*self.touched(optimizer, update), *(v for v in state if len(v.shape))]
        before = self.keep(step, variables)
        foreseen = step.foresee_update(optimizer, update.gradients, update.variables, rate)
        result = update.run(update.gradients)
        if not foreseen:
            step.check_update(variables, before, self.values(variables), rate)
        return result
