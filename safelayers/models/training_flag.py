"""Whom the phase's training flag reaches: the model's own forward pass, and `compute_step`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    internals,
    introspection,
    keras,
    native,
    patch_attributes,
    setting,
    wrap_method,
)
from safelayers.guarding import dry_runs, faults
from safelayers.guarding.guard_state import Watch
from safelayers.guarding.step import StartAgain, Step

Scope = contextlib.AbstractContextManager[Any]
_SCORES = (keras.losses.Loss, "call"), (keras.metrics.Metric, "update_state")

# Called with each layer, just before that layer runs.
_observer: ContextVar[Callable[[Any], None] | None] = ContextVar("observer", default=None)


def _entering(layer: Any, flag: Any) -> None:
    if flag is not None and not isinstance(flag, (bool, np.bool_)):
        raise SafeLayersError(
            f"Layer '{layer.name}' was called with training={flag!r:.80}, but the flag is True, "
            "False or None. Pass one of those, by keyword, or leave it out."
        )
    if observer := _observer.get():
        observer(layer)


def phase(training: bool | None = None, layer: Any = None) -> Scope:
    """Give this flag to every layer that is called without one. None keeps it, or is inference.

    With `layer`, the scope holds one call of that layer and nothing else.
    """
    flag = bool(internals.current_flag()) if training is None else training
    return internals.phase(flag, _entering, _observer.get() is not None, layer)


@contextlib.contextmanager
def frozen_statistics() -> Iterator[list[Any]]:
    """BatchNorm uses its moving statistics, and `add_loss` stays as it is. Lists the layers run."""
    called: list[Any] = []
    seen: set[int] = set()
    outer = _observer.get()
    with contextlib.ExitStack() as undo:

        def observe(layer: Any) -> None:
            if outer is not None:
                outer(layer)
            # Children too: TimeDistributed and the RNNs run theirs without the usual call.
            for child in () if id(layer) in seen else introspection.layers_in(layer):
                if id(child) in seen:
                    continue
                seen.add(id(child))
                called.append(child)
                if outer is None:
                    undo.enter_context(internals.losses_kept(child))
                    if isinstance(child, keras.layers.BatchNormalization):
                        undo.enter_context(internals.frozen(child))

        with setting(_observer, observe), phase():
            yield called


def hand_written_step(model: Any) -> Step | None:
    """The model's step, while code of the user's own `train_step` or `test_step` is running."""
    step = faults.running.get()
    lends = step is not None and step.model is model and step.lends_flag
    return step if lends and not (step.predicting or dry_runs.in_dry_run()) else None


def own_flag_passed(step: Step) -> None:
    """A step that passes `training=True` itself means inference by no flag, as in Keras."""
    Watch.of(step.model).passes_own_flag = True
    if step.has_lent_flag:
        step.has_lent_flag = False
        raise StartAgain


def lent_flag(step: Step) -> bool:
    """The flag for a call of the model that has none."""
    lends = step.training and not Watch.of(step.model).passes_own_flag
    step.has_lent_flag |= lends
    return lends


def as_in_keras(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a loss or a metric. A network that it calls, a perceptual one say, gets no flag."""
    step = faults.running.get()
    unlent = contextlib.nullcontext() if step is None else patch_attributes(step, lends_flag=False)
    with internals.outside_phase(), unlent:
        return native.with_autograph(method)(*args, **kwargs)


def _scoring(_: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return as_in_keras(method, *args, **kwargs)


@contextlib.contextmanager
def own_scores_exempt(model: Any) -> Iterator[None]:
    """`compute_step` may call the losses and metrics that the model holds, by themselves."""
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
