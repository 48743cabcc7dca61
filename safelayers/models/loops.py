"""This module runs `fit`, `evaluate` and `predict` for a guarded model, a SafeModel or not."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Callback,
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    interrupts,
    keras,
    native,
    ops,
    tree,
    wrap_method,
)
from safelayers.guarding import optimizers
from safelayers.guarding.bad_rows import GivenData
from safelayers.guarding.guard_state import GuardState
from safelayers.guarding.model_guard import ModelGuard
from safelayers.guarding.step import Task
from safelayers.inputs.dataset_errors import dataset_message
from safelayers.models import (
    builtin_callbacks,
    data_order,
    fit_arguments,
    metric_totals,
    minimizing,
    ragged_labels,
)
from safelayers.models.fit_run import FitRun
from safelayers.models.model_spec import ModelSpec
from safelayers.models.planned_fit import PlannedFit, listed

Method = Callable[..., Any]

NAMES = {Task.TRAIN: "fit", Task.TEST: "evaluate", Task.PREDICT: "predict"}
# In both generations of Keras, `callbacks` has this index among the positional arguments.
_CALLBACKS_AT = {Task.TRAIN: 5, Task.TEST: 6, Task.PREDICT: 4}
# With these words Keras or JAX turns down an array of strings or objects.
_ON_TEXT = re.compile(r"Invalid dtype: (object|str)|[Dd]type '?(object|<U\d+)'? is not a valid JAX")
_ON_CLASS_WEIGHT = re.compile(r"`class_weight` is only supported for Models with a single")


def _location(task: Task) -> str:
    return f"{NAMES[task]} stopped at step {{}}."


class GuardCallback(Callback):
    """This callback tells the guard where the loop stands, and has it read the fault record."""

    max_skips = 0
    allow: frozenset[str] = frozenset()
    # This holds the data of a loop that began before the callback had guarded the model.
    _early_data: GivenData | None = None
    _fit_run: FitRun | None = None
    _prediction_order: data_order.PredictionOrder | None = None

    def set_model(self, model: KerasModel) -> None:
        super().set_model(model)
        self._guard = ModelGuard.of(model)
        self._guard.allow(self.allow)

    def adopt_loop(self, names: dict[str, Any]) -> None:
        """Read the arguments of a loop that may have begun before the model was guarded."""
        model, is_fit = self._guard.model, names["function"] == "fit"
        self._guard.allow(allowed_by(names.get("callbacks")))
        if names["function"] == "predict":
            self.plan_predict(model, names.get("x"))
            return
        if self._guard.running(Task.TRAIN if is_fit else Task.TEST) is None:
            self._early_data = fit_arguments.read_data(model, names, is_fit)
        if is_fit:
            self.plan_fit(model, names)

    def plan_fit(self, model: KerasModel, given: dict[str, Any]) -> None:
        """Check the arguments of a `fit` that this callback is about to follow."""
        fit_arguments.check_fit(model, given)
        self._fit_run = FitRun(model, PlannedFit.of(given))

    def plan_predict(self, model: KerasModel, source: Any) -> None:
        with ModelGuard.of(model).allowing():
            self._prediction_order = data_order.PredictionOrder(source)

    def _state(self, task: Task) -> GuardState:
        state = self._guard.running(task)
        if state is None:  # This loop began before the callback had guarded the model.
            state = self._guard.open(task, _location(task))
            state.is_unwrapped, state.data, self._early_data = True, self._early_data, None
        return state

    def _end(self, task: Task) -> None:
        state = self._state(task)
        self._guard.raise_if_failed(state)
        if state.is_unwrapped:
            self._guard.close(state)

    def _read_totals(self, state: GuardState, prefix: str | None) -> None:
        """Judge the metrics at the end of a pass. In a `fit`, its logs have this prefix."""
        model = self._guard.model
        checked = ModelSpec.of(model).compile_checks.checked or {}
        metrics = [metric for metric, _ in checked.values()]
        with self._guard.allowing():
            metric_totals.refuse_rounded_r2(metrics, state.steps_begun + 1)
        if prefix is not None:
            self._accuracies.read(model, metrics, prefix)

    def _validated_fit(self) -> GuardState | None:
        fit = self._guard.running(Task.TRAIN)
        return fit if fit is not None and fit.callback is self else None

    def on_train_begin(self, logs: Any = None) -> None:
        state, self._accuracies = self._state(Task.TRAIN), metric_totals.AccuracyDefinitions()
        self._guard.allow_skips(state, self.max_skips)
        state.has_users_callbacks = bool(self._fit_run and self._fit_run.has_users_callbacks)
        if state.is_unwrapped and native.has_stateless_steps:
            # On JAX, `fit` always ends by finalizing the optimizer, which can then end this block.
            scopes = contextlib.ExitStack()
            scopes.enter_context(_finalizing(self._guard.model, then=scopes.close))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        state = self._state(Task.TRAIN)
        state.epoch, state.skips_before_epoch = epoch + 1, state.skips_left
        self._guard.restart(state, f"fit stopped at step {{}} of epoch {state.epoch}.")
        state.callback = self

    def on_test_begin(self, logs: Any = None) -> None:
        state = self._state(Task.TEST)
        if (fit := self._validated_fit()) is not None:
            self._guard.raise_if_failed(fit)
            self._read_totals(fit, "")
            if state.data is not None and fit.data is not None:
                state.data = fit.data.of_validation(state.data)
            state.location = f"fit stopped at validation step {{}} of epoch {fit.epoch}."

    def on_predict_begin(self, logs: Any = None) -> None:
        self._state(Task.PREDICT)

    # A hook at the end of a batch would make Keras fetch the logs before the next step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        state = self._state(Task.TRAIN)
        if state.begun_at_step is None and self._fit_run:
            self._fit_run.begin_steps()
        self._guard.poll(state, batch)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._guard.poll(self._state(Task.TEST), batch)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not batch and self._prediction_order:
            with self._guard.allowing():
                self._prediction_order.at_first_batch()
        self._guard.poll(self._state(Task.PREDICT), batch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        state = self._state(Task.TRAIN)
        self._guard.raise_if_failed(state)
        if not self._accuracies.has_validation:
            self._read_totals(state, "")
        self._accuracies.write(logs or {})
        if self.max_skips and logs is not None:
            logs["skipped_steps"] = state.skips_before_epoch - state.skips_left
        if self._fit_run:
            self._fit_run.end_epoch(state, epoch + 1, logs, (self.params or {}).get("steps"))

    def on_train_end(self, logs: Any = None) -> None:
        self._end(Task.TRAIN)
        run, self._fit_run = self._fit_run, None  # It holds the data.
        if run is not None:
            run.end()

    def on_test_end(self, logs: Any = None) -> None:
        state = self._state(Task.TEST)
        self._end(Task.TEST)
        fit = self._validated_fit()
        self._read_totals(state, None if fit is None else "val_")
        if fit is not None and self._fit_run:
            self._fit_run.end_validation(state, fit.epoch)

    def on_predict_end(self, logs: Any = None) -> None:
        self._end(Task.PREDICT)
        order, self._prediction_order = self._prediction_order, None
        if order is not None:
            with self._guard.allowing():
                order.at_end()


def allowed_by(callbacks: Any) -> frozenset[str]:
    """Return the codes that the `Guard`s among these callbacks allow."""
    return frozenset().union(*(x.allow for x in listed(callbacks) if isinstance(x, GuardCallback)))


def run(task: Task, model: KerasModel, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run Keras's own `fit`, `evaluate` or `predict` with a GuardCallback among its callbacks."""
    arguments, loss = list(args), getattr(model, "loss", None)

    def replace(name: str, position: int, change: Callable[[Any], Any]) -> Any:
        if position < len(arguments):
            value = arguments[position] = change(arguments[position])
        else:
            value = kwargs[name] = change(kwargs.get(name))
        return value

    ModelGuard.of(model).allow(allowed_by(replace("callbacks", _CALLBACKS_AT[task], lambda x: x)))
    with_guard = functools.partial(_with_guard_callback, model)
    callbacks = replace("callbacks", _CALLBACKS_AT[task], with_guard)
    follower = next(x for x in listed(callbacks) if isinstance(x, GuardCallback))
    if task is Task.PREDICT:
        follower.plan_predict(model, arguments[0] if arguments else kwargs.get("x"))
    else:
        arguments, kwargs = _with_padded_labels(loss, *arguments, **kwargs)
    if task is Task.TRAIN:
        position = fit_arguments.OF_FIT.index("validation_data")
        replace("validation_data", position, functools.partial(ragged_labels.padded_data, loss))
        follower.plan_fit(model, fit_arguments.by_name(arguments, kwargs))
    with builtin_callbacks.adapted(model, callbacks), _looping(model, task) as state:
        if task is not Task.PREDICT:
            names = fit_arguments.OF_FIT if task is Task.TRAIN else fit_arguments.OF_EVALUATE
            given = dict(zip(names, arguments, strict=False)) | kwargs
            state.data = fit_arguments.read_data(model, given, task is Task.TRAIN)
        return method(*arguments, **kwargs)


def run_batch(task: Task, model: KerasModel, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run `train_on_batch` or its like."""
    guard, name = ModelGuard.of(model), f"{task.value}_on_batch"
    if task is Task.TRAIN:
        given = dict(zip(fit_arguments.OF_BATCH, args, strict=False)) | kwargs
        with guard.allowing():
            fit_arguments.check_class_weight(model, given.get("class_weight"))
    with _named_errors(model):
        try:
            return guard.run_single(task, name, lambda: method(*args, **kwargs))
        except SafeLayersError:
            if task is not Task.PREDICT:
                model.reset_metrics()  # An older Keras would carry the NaN into the next call.
            raise


def run_override(
    task: Task, model: KerasModel, method: Method, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a `fit` or its like that a subclass has overridden, and that may take no callbacks."""
    guard, locations = ModelGuard.of(model), [_location(task)]
    epochs = itertools.count(kwargs.get("initial_epoch", 0) + 1)

    def begin_epoch(_: KerasModel, reset_metrics: Callable[[], None]) -> None:
        # Keras resets the metrics before each epoch, and before the validation that follows it.
        has_callback = state.location != locations[-1]
        if not has_callback:
            guard.raise_if_failed(state)
            if guard.running(Task.TEST) is None:
                locations.append(f"fit stopped at step {{}} of epoch {next(epochs)}.")
                guard.restart(state, locations[-1])
        reset_metrics()

    with (
        builtin_callbacks.adapted(model, kwargs.get("callbacks")),
        _looping(model, task) as state,
        wrap_method([model] if task is Task.TRAIN else [], begin_epoch, "reset_metrics"),
    ):
        result = method(*args, **kwargs)
        guard.raise_if_failed(state)
        return result


@contextlib.contextmanager
def _looping(model: KerasModel, task: Task) -> Iterator[GuardState]:
    with (
        _named_errors(model),
        ModelGuard.of(model).call(task, _location(task)) as state,
        _finalizing(model) if task is Task.TRAIN else contextlib.nullcontext(),
    ):
        yield state


def _finalizing(
    model: KerasModel, then: Callable[[], None] = lambda: None
) -> contextlib.AbstractContextManager[None]:
    """Let `fit` put the weights' moving average in their place only if it ends with no error."""
    handled = sys.exception()

    def finalize(_: KerasOptimizer, method: Method, weights: list[KerasVariable]) -> None:
        then()
        if sys.exception() is handled:
            with interrupts.deferred():
                minimizing.finalize_averages(model, method, weights)
                if native.has_stateless_steps and optimizers.has_averages(model.optimizer):
                    # A weight now shares its average's array, which JAX cannot donate twice.
                    for weight in weights:
                        weight.assign(ops.copy(weight.value))

    name, optimizer = "finalize_variable_values", getattr(model, "optimizer", None)
    return wrap_method([optimizer] if hasattr(optimizer, name) else [], finalize, name)


def _with_guard_callback(model: KerasModel, callbacks: Any) -> Any:
    """Put the guard's callback first, so that no other acts on an epoch that has failed."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        given = tree.flatten(callbacks or [])
        guards = [x for x in given if isinstance(x, GuardCallback)]
        first = max(guards or [GuardCallback()], key=lambda x: x.max_skips)
        return [first, *(x for x in given if not isinstance(x, GuardCallback))]
    if not any(isinstance(callback, GuardCallback) for callback in callbacks.callbacks):
        callbacks.callbacks.insert(0, GuardCallback())
        callbacks.callbacks[0].set_model(model)
    return callbacks


def _with_padded_labels(
    loss: Any, /, x: Any = None, y: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return [*ragged_labels.padded(loss, x, y), *args], kwargs


@contextlib.contextmanager
def _named_errors(model: KerasModel) -> Iterator[None]:
    """Turn the errors whose cause we know into a `SafeLayersError` that names it.

    These are a pipeline's error, which has lost its type, `class_weight` for several outputs, and
    text that failed before CTCLoss could see it.
    """
    try:
        yield
    except Exception as error:
        if message := dataset_message(str(getattr(error, "message", ""))):
            raise SafeLayersError(message, "unreadable_data") from None
        if _ON_CLASS_WEIGHT.search(str(error)):
            raise SafeLayersError(fit_arguments.ONE_OUTPUT_ONLY, "class_weight") from error
        losses = tree.flatten(getattr(model, "loss", None))
        if any(map(ragged_labels.takes_transcripts, losses)) and _ON_TEXT.search(str(error)):
            raise SafeLayersError(
                "The data holds text or other objects, but CTCLoss needs a row of class ids for "
                f"each sample. Alphabet(symbols).encode(texts) makes them. The failure was: "
                f"{error}",
                "ctc_targets",
            ) from error
        raise
