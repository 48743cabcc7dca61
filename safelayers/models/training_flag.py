"""This module gives the phase's training flag to a model's forward pass and to `compute_step`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    KerasModel,
    internals,
    introspection,
    keras,
    native,
    tree,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, snapshots
from safelayers.guarding.step import Step
from safelayers.inputs import stream_state
from safelayers.models.model_spec import ModelSpec

Scope = contextlib.AbstractContextManager[Any]
_NOT_IN_A_STEP = "__init__", "call", "test_step", "predict_step"
_FRAMEWORKS = "builtins", "jax", "keras", "safelayers", "tensorflow", "tf_keras", "torch"
_SCORES = (keras.losses.Loss, "call"), (keras.metrics.Metric, "update_state")


def _entering(layer: KerasLayer, flag: Any) -> None:
    if flag is not None and not isinstance(flag, (bool, np.bool_)):
        raise SafeLayersError(
            f"Layer '{layer.name}' was called with training={flag!r:.80}, but the flag is True, "
            "False or None. Pass one of those, by keyword, or leave it out.",
            "training_flag",
        )
    if before_layer := context.current().before_layer:
        before_layer(layer)


def phase(training: bool | None = None, layer: KerasLayer | None = None) -> Scope:
    """Give this flag to every layer that is called without one.

    None keeps the present flag, or means inference if there is none. With `layer`, the scope holds
    one call of that layer and nothing else.
    """
    flag = bool(internals.current_flag()) if training is None else training
    return internals.phase(flag, _entering, context.current().before_layer is not None, layer)


@contextlib.contextmanager
def for_input_gradients() -> Iterator[list[KerasLayer]]:
    """Set the layers up for a pass that is differentiated by its inputs.

    BatchNorm uses its moving statistics, and the `add_loss` terms stay as they are. RNNs do without
    cuDNN, whose gradient can be neither batched nor differentiated again. The list that is yielded
    gets the layers that run inside the block.
    """
    called: list[KerasLayer] = []
    seen: set[int] = set()
    outer = context.current().before_layer
    with contextlib.ExitStack() as undo:

        def observe(layer: KerasLayer) -> None:
            if outer is not None:
                outer(layer)
            # Children count too, since TimeDistributed and the RNNs run theirs without `__call__`.
            for child in () if id(layer) in seen else introspection.layers_in(layer):
                if id(child) in seen:
                    continue
                seen.add(id(child))
                called.append(child)
                if outer is None:
                    undo.enter_context(internals.losses_kept(child))
                    if isinstance(child, keras.layers.BatchNormalization):
                        undo.enter_context(internals.frozen(child))
                    elif isinstance(child, keras.layers.RNN):
                        undo.enter_context(internals.without_cudnn(child))

        with context.updated(before_layer=observe), phase():
            yield called


class _FlagFound(BaseException):
    """Ends the dry run of `_look_ahead`. It is no `Exception`, which the step might catch."""


def hand_written_step(model: KerasModel) -> Step | None:
    """Return the model's step, while the user's own `train_step` or `test_step` is running."""
    current = context.current()
    step = current.step
    if step is None or step.model is not model or not step.is_hand_written or step.predicting:
        return None
    is_other_dry_run = dry_runs.in_dry_run() and not current.finding_flag
    return None if current.in_loss_or_metric or is_other_dry_run else step


def note_own_flag(step: Step) -> None:
    """Note that a hand-written `train_step` passes `training=True`, or calls `super().train_step`.

    In such a step a call with no flag means inference, as it does in Keras.
    """
    spec = ModelSpec.of(step.model)
    if spec.passes_own_flag is False and any(map(introspection.may_use_training_flag, step.layers)):
        raise SafeLayersError(
            "This train_step runs the model with training=True, but its first step called self(x) "
            "with no flag and never passed one, so that call was taken for training. Say what each "
            "call means: self(x, training=True) or self(x, training=False).",
            "training_flag",
        )
    spec.passes_own_flag = True
    if context.current().finding_flag:
        raise _FlagFound


def default_flag(step: Step) -> bool:
    """Return the flag for a call of the model that a hand-written step makes without one."""
    if not step.training or context.current().finding_flag:
        return False
    spec = ModelSpec.of(step.model)
    if spec.passes_own_flag is None:
        matters = any(map(introspection.may_use_training_flag, step.layers))
        if matters and _may_pass_flag(step.model):
            _look_ahead(step)
        spec.passes_own_flag = bool(spec.passes_own_flag)
    return not spec.passes_own_flag


def _may_pass_flag(model: KerasModel) -> bool:
    """Return whether the step's code names the flag, or one of our methods that passes it.

    If it does not, the step is spared a dry run, which would repeat its side effects in Python. If
    it passes a flag all the same, `note_own_flag` raises.
    """
    classes = filter(_is_users, type(model).__mro__)
    methods = [x for cls in classes for name, x in vars(cls).items() if name not in _NOT_IN_A_STEP]
    helpers = [x for name, x in vars(model).items() if not name.startswith("_") and _is_users(x)]
    reachable = map(inspect.unwrap, stream_state.reachable(*map(inspect.unwrap, methods), *helpers))
    pending = [x.__code__ for x in reachable if inspect.isfunction(x) and _is_users(x)]
    for code in pending:
        pending += filter(inspect.iscode, code.co_consts)
        words = {x for x in tree.flatten([code.co_consts, code.co_names]) if isinstance(x, str)}
        if words & {"training", "train_step", "compute_loss_and_updates"}:
            return True
    return False


def _is_users(x: object) -> bool:
    """Return whether a class, a function or an object is from none of the frameworks."""
    package = str(getattr(x, "__module__", "builtins")).partition(".")[0]
    return package not in _FRAMEWORKS


def _look_ahead(step: Step) -> None:
    """Make a dry run of the step, up to the point at which it passes `training=True` itself.

    If the dry run fails before that, `note_own_flag` raises in the step itself.
    """

    def run(*args: Any) -> None:
        with contextlib.suppress(_FlagFound), native.inlining_functions():
            dry_runs.failure_of(lambda: native.with_autograph(step.method)(*args))

    with context.updated(finding_flag=True), snapshots.attributes_kept(step.model):
        if step.log.trace is None or native.has_stateless_steps:
            dry_runs.dry_run_on_values(run, step.model, *step.args)
        else:
            dry_runs.dry_run(run, *step.args)


def as_in_keras(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a loss or a metric. A network that it calls, such as a perceptual one, gets no flag."""
    with internals.outside_phase(), context.updated(in_loss_or_metric=True):
        return native.with_autograph(method)(*args, **kwargs)


def _scoring(_: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return as_in_keras(method, *args, **kwargs)


@contextlib.contextmanager
def own_scores_exempt(model: KerasModel) -> Iterator[None]:
    """Keep the training flag from the custom losses and metrics that the model holds.

    `compute_step` may call them directly, and a network inside them must run as it does in Keras.
    """
    parts: list[Any] = []
    for value in vars(model).values():
        group = value.values() if isinstance(value, Mapping) else value
        parts += group if isinstance(value, (Mapping, list, tuple)) else [value]
    with contextlib.ExitStack() as undo:
        for kind, method in _SCORES:
            held = (part for part in parts if isinstance(part, kind))
            custom = [
                part for part in held if introspection.is_custom(introspection.function_of(part))
            ]
            undo.enter_context(wrap_method(custom, _scoring, method))
        yield
