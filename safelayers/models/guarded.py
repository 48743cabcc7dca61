"""The methods by which a model is guarded: a SafeModel's overrides, and the same for any other."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import internals, introspection, keras, native
from safelayers.frameworks.trainer import Trainer
from safelayers.guarding import dry_runs
from safelayers.guarding.guard_state import Watch
from safelayers.guarding.step import Step, Task, checked_loss, unpacked
from safelayers.models import loops, training_flag
from safelayers.models.compile_checks import Compiled

Method = Callable[..., Any]


class Guarded(Trainer):
    """A subclass's step or loss would be the outermost, so it is enclosed as the class is made."""

    _safe_step_scope: Callable[[Step], Any]
    _safe_score: Method

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for task in Task:
            _enclose(cls, f"{task.value}_step", functools.partial(_own_step, task))
        _enclose(cls, "compute_loss", _own_loss)
        _enclose(
            cls, "compute_metrics", lambda _, *call, **kw: training_flag.as_in_keras(*call, **kw)
        )

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run(self, Task.TRAIN, super().fit, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run(self, Task.TEST, super().evaluate, *args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run(self, Task.PREDICT, super().predict, *args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run_batch(self, Task.TRAIN, super().train_on_batch, *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run_batch(self, Task.TEST, super().test_on_batch, *args, **kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return loops.run_batch(self, Task.PREDICT, super().predict_on_batch, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        return _make_function(self, Task.TRAIN, super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> Any:
        return _make_function(self, Task.TEST, super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> Any:
        return _make_function(self, Task.PREDICT, super().make_predict_function, force)


def _enclose(cls: Any, name: str, around: Method) -> None:
    """Override a method with `around(self, method, ...)`, unless it is such an override."""
    method, inherited = inspect.getattr_static(cls, name), name not in vars(cls)
    if getattr(method, "_safe_enclosure", None) is method:
        return

    @functools.wraps(getattr(cls, name), updated=())
    @native.uncompiled
    def enclosure(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = getattr(super(cls, self), name) if inherited else method.__get__(self, type(self))
        return around(self, bound, *args, **kwargs)

    vars(enclosure)["_safe_enclosure"] = enclosure  # which a decorator's copy of it would not be
    setattr(cls, name, enclosure)


def _make_function(model: Any, task: Task, method: Method, *args: Any, **kwargs: Any) -> Any:
    if task is Task.TRAIN and native.steps == "function":
        _require_same_weights(model)
    if native.steps == "function" and task is not Task.PREDICT and model.compiled:
        Compiled.of(model).settle_metrics()
    return Watch.of(model).keeper.make_function(task, method, *args, **kwargs)


def _require_same_weights(model: Any) -> None:
    known, trained = (
        list(map(id, x)) for x in (internals.optimized(model.optimizer), model.trainable_variables)
    )
    # An optimizer of another model, or one that the step gives a part, is the step's affair.
    own = introspection.overrides(model, "train_step") or getattr(model, "_safe_minimizes", bool)()
    if known != trained and not own and {*known} & {*map(id, model.variables)}:
        raise SafeLayersError(
            f"The optimizer was made for {len(known)} weights, but layers have been frozen or "
            f"unfrozen since, and the model now trains {len(trained)} others. After a change to "
            "`trainable`, compile again with a new optimizer."
        )


def _own_step(task: Task, model: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
    return Watch.of(model).run_step(
        task, model._safe_step_scope, method, *_by_position(method, args, kwargs)
    )


def _own_loss(model: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
    return checked_loss(model._safe_score, method, *args, **kwargs)


def _by_position(method: Method, args: Any, kwargs: Any) -> Any:
    return inspect.signature(method).bind(*args, **kwargs).args if kwargs else args


def guard(model: Any, stock_parts: bool = True) -> None:
    """Guard a model of any other class from now on. Its methods can only be set on the instance.

    Without `stock_parts`, what Keras's own losses and metrics assume is not checked.
    """
    if isinstance(model, Guarded) or hasattr(model.train_step, "_safe_enclosure"):
        return
    arounds: dict[str, Method] = {"compute_loss": checked_loss}
    for task, name in loops.NAMES.items():
        stock = getattr(type(model), name) is getattr(keras.Model, name)
        for key, around in {
            name: loops.run if stock else loops.run_override,
            f"{task.value}_on_batch": loops.run_batch,
            f"make_{task.value}_function": _make_function,
            f"{task.value}_step": functools.partial(_foreign_step, stock_parts),
        }.items():
            arounds[key] = functools.partial(around, model, task)
    for name, around in arounds.items():
        method = getattr(model, name)
        enclosure = functools.update_wrapper(functools.partial(around, method), method, updated=())
        vars(enclosure)["_safe_enclosure"] = True
        vars(model)[name] = enclosure
    Watch.of(model).forget_traces()


@native.uncompiled
def _foreign_step(
    stock_parts: bool, model: Any, task: Task, method: Method, *args: Any, **kwargs: Any
) -> Any:
    scope = _built_first if stock_parts else contextlib.nullcontext
    return Watch.of(model).run_step(task, scope, method, *_by_position(method, args, kwargs))


def _built_first(step: Step) -> contextlib.AbstractContextManager[None]:
    """On TensorFlow the step builds the model, whose statistics could then not be put back."""
    model = step.model
    if native.steps == "graph" and not model.built and type(model).call is not keras.Model.call:
        dry_runs.dry_run(model, unpacked(step.data)[0])
    return Compiled.of(model).watching(step.training)
