"""This module wraps a model's methods, alike for a SafeModel and for a model under `Guard`.

A SafeModel has them on its class. Any other model gets them on its instance, by `guard`.
"""

import contextlib
import functools
import inspect
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasModel,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    patch_attributes,
)
from safelayers.guarding import context, dry_runs, finite_checks
from safelayers.guarding.model_guard import ModelGuard, Runner
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import Method, StepScope
from safelayers.models import analysis, loops, objective, training_flag
from safelayers.models.model_spec import ModelSpec

# This maps a method's name to the function that runs as `wrapper(model, method, *args, **kwargs)`.
Wrappers = dict[str, Method]


def _loop_wrappers() -> Wrappers:
    """Return the wrappers of the methods that run steps."""
    wrappers = Runner.wrappers()
    for task, name in loops.NAMES.items():
        wrappers[name] = functools.partial(loops.run, task)
        wrappers[f"{task.value}_on_batch"] = functools.partial(loops.run_batch, task)
        wrappers[f"make_{task.value}_function"] = functools.partial(_make_function, task)
    return wrappers


def _step_wrappers(scope: StepScope, compute_loss: Method) -> Wrappers:
    """Return the wrappers of the steps and of `compute_loss`, which must surround any override."""
    wrappers: Wrappers = {
        f"{x.value}_step": native.uncompiled(functools.partial(_step, x, scope)) for x in Task
    }
    return wrappers | {
        "compute_loss": native.uncompiled(functools.partial(_checked_loss, compute_loss))
    }


def _make_function(task: Task, model: KerasModel, make: Method, force: bool = False) -> Any:
    if native.has_stateless_steps and task is not Task.PREDICT and model.compiled:
        if task is Task.TRAIN:
            _require_same_weights(model)
        ModelSpec.of(model).compile_checks.sort_metrics()
    return ModelGuard.of(model).make_function(task, make, force)


def _require_same_weights(model: KerasModel) -> None:
    """Raise if the trainable weights have changed since the optimizer was built.

    On JAX an optimizer takes the weights by their positions, so it would mix them up.
    """
    known = list(map(id, internals.optimized(model.optimizer)))
    trained = list(map(id, model.trainable_variables))
    # A step of the user's may give the optimizer a part of the weights, or another model's.
    is_users_choice = introspection.overrides(model, "train_step") or ModelSpec.of(model).minimized
    if known != trained and not is_users_choice and {*known} & {*map(id, model.variables)}:
        raise SafeLayersError(
            f"The optimizer was made for {len(known)} weights, but layers have been frozen or "
            f"unfrozen since, and the model now trains {len(trained)} others. After a change to "
            "`trainable`, compile again with a new optimizer.",
            "stale_optimizer",
        )


def _step(
    task: Task, scope: StepScope, model: KerasModel, method: Method, /, *args: Any, **kwargs: Any
) -> Any:
    args = inspect.signature(method).bind(*args, **kwargs).args if kwargs else args
    return ModelGuard.of(model).run_step(task, scope, method, *args)


def _checked_loss(
    run: Method, model: KerasModel, compute_loss: Method, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Check what the outermost `compute_loss` of a step returns, unless its caller will."""
    step = context.current().step
    if step is None or step.checks_own_loss or step.predicting or dry_runs.in_dry_run():
        return run(model, compute_loss, *args, **kwargs)
    with patch_attributes(step, checks_own_loss=True):
        loss = run(model, compute_loss, *args, **kwargs)
    if loss is not None:
        finite_checks.check_loss(step, loss)
    return loss


@native.uncompiled
def _as_in_keras(_: KerasModel, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return training_flag.as_in_keras(method, *args, **kwargs)


def _unchanged(_: KerasModel, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return native.with_autograph(method)(*args, **kwargs)


class GuardedClass:
    """This base gives a SafeModel, and each subclass of it, the wrappers as overrides."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrappers = _step_wrappers(analysis.step_scope, objective.run_compute_loss)
        for name, wrapper in (wrappers | {"compute_metrics": _as_in_keras}).items():
            _override(cls, name, wrapper)


def _override(cls: Any, name: str, wrapper: Method) -> None:
    """Give a class a method that runs `wrapper` round its present one, unless that is wrapped."""
    method, is_inherited = inspect.getattr_static(cls, name, None), name not in vars(cls)
    if method is not None and getattr(method, "_safe_wrapper", None) is method:
        return

    @functools.wraps(getattr(cls, name, None) or getattr(keras.Model, name), updated=())
    def wrapped(self: KerasModel, /, *args: Any, **kwargs: Any) -> Any:
        bound = (
            getattr(super(cls, self), name) if is_inherited else method.__get__(self, type(self))
        )
        return wrapper(self, bound, *args, **kwargs)

    vars(wrapped)["_safe_wrapper"] = wrapped  # A decorator's copy of this would point elsewhere.
    setattr(cls, name, wrapped)


# The loops are wrapped next to Keras's own, whose arguments are known, below any override.
for _name, _wrapper in _loop_wrappers().items():
    _override(GuardedClass, _name, _wrapper)


def is_guarded(model: KerasModel) -> bool:
    return isinstance(model, GuardedClass) or hasattr(model.train_step, "_safe_wrapper")


def guard(model: KerasModel, stock_parts: bool = True) -> None:
    """Guard a model of any other class from now on.

    Without `stock_parts`, what Keras's own losses and metrics assume is not checked.
    """
    if is_guarded(model):
        return
    scope: StepScope = _stock_step_scope if stock_parts else contextlib.nullcontext
    wrappers = _loop_wrappers() | _step_wrappers(scope, _unchanged)
    for task, name in loops.NAMES.items():
        if getattr(type(model), name) is not getattr(keras.Model, name):
            wrappers[name] = functools.partial(loops.run_override, task)
    for name, wrapper in wrappers.items():
        method = getattr(model, name)
        wrapped = functools.partial(wrapper, model, method)
        vars(functools.update_wrapper(wrapped, method, updated=()))["_safe_wrapper"] = True
        vars(model)[name] = wrapped
    model.train_function = model.test_function = model.predict_function = None


def _stock_step_scope(step: Step) -> contextlib.AbstractContextManager[None]:
    model = step.model
    if native.is_tensorflow and not model.built and type(model).call is not keras.Model.call:
        # The step itself would build the model, too late for its statistics to be backed up.
        dry_runs.dry_run(lambda x: dry_runs.failure_of(lambda: model(x)), step.unpacked()[0])
    return ModelSpec.of(model).compile_checks.checking(step.training)
