"""The training flag of nested layer calls, and a look at each call as it happens."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute

from safelayers.frameworks.config import LEGACY, keras
from safelayers.frameworks.errors import SafeLayersError
from safelayers.frameworks.stack import frames
from safelayers.frameworks.traces import setting

if LEGACY:
    from tf_keras.src.engine.base_layer_utils import call_context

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


class _ScopedContext:
    """Stands in for Keras 3's call context, in which a flag leaks to the layers that follow.

    Keras says when a call begins but not when it ends, so each value is tied to its call's frame.
    """

    entry_layer = None  # no layer may reset this context

    def __init__(self, values: dict[str, Any], outermost: bool) -> None:
        self.values, self.outermost = values, outermost
        self.calls: list[tuple[FrameType, dict[str, Any]]] = []

    def current(self) -> dict[str, Any]:
        running = set(frames())
        while self.calls and self.calls[-1][0] not in running:
            self.calls.pop()
        return self.calls[-1][1] if self.calls else self.values

    def is_idle(self) -> bool:
        return self.outermost and self.current() is self.values

    def _values_of_call(self, resolver: FrameType, flag: Any) -> dict[str, Any]:
        values, call = self.current(), resolver.f_back
        if call is not None and (not self.calls or self.calls[-1][0] is not call):
            layer = resolver.f_locals["self"]
            if self.outermost and not self.calls and _observer.get() is None:
                layer._clear_losses()  # as Keras does for the call that opens a context
            values = dict(values)
            self.calls.append((call, values))
            _entering(layer, flag)
        return values

    def get_value(self, name: str, default: Any = None) -> Any:
        return self._values_of_call(sys._getframe(1), None).get(name, default)

    def set_value(self, name: str, value: Any) -> None:
        resolver = sys._getframe(1)
        values = self._values_of_call(resolver, value if name == "training" else None)
        if value is not None:
            values[name] = value
        elif "training" in (kwargs := resolver.f_locals["kwargs"]) and name == "training":
            kwargs[name] = values[name]


def current_flag() -> bool | None:
    """The flag that a layer called here would get."""
    if LEGACY:
        return call_context().training
    context = get_global_attribute("current_call_ctx")
    if isinstance(context, _ScopedContext):
        return context.current()["training"]
    return None if context is None else context.get_value("training")


def inside_layer() -> bool:
    """Whether some layer's `call` is running."""
    if LEGACY:
        return call_context().layer is not None
    context = get_global_attribute("current_call_ctx")
    return context is not None and not (isinstance(context, _ScopedContext) and context.is_idle())


@contextlib.contextmanager
def phase(training: bool | None = None) -> Iterator[None]:
    """Give this flag to every layer that is called without one. None keeps it, or is inference."""
    flag = bool(current_flag()) if training is None else training
    with (_legacy_phase if LEGACY else _keras3_phase)(flag):
        yield


@contextlib.contextmanager
def outside_phase() -> Iterator[None]:
    """Let a network run as in Keras, with no flag. Inside a layer's call, that layer's holds."""
    with contextlib.ExitStack() as undo:
        if LEGACY and call_context().layer is None:
            state = {**call_context()._state, "call_context_args": {}}
            undo.enter_context(shadowed(call_context(), _state=state))
        context = get_global_attribute("current_call_ctx")
        if isinstance(context, _ScopedContext) and context.is_idle():
            set_global_attribute("current_call_ctx", None)
            undo.callback(set_global_attribute, "current_call_ctx", context)
        yield


@contextlib.contextmanager
def _keras3_phase(training: bool) -> Iterator[None]:
    outer = get_global_attribute("current_call_ctx")
    if isinstance(outer, _ScopedContext):
        values, outermost = outer.current(), outer.outermost and not outer.calls
    else:
        values, outermost = ({}, True) if outer is None else (vars(outer), False)
    context = _ScopedContext({**values, "training": training}, outermost)
    set_global_attribute("current_call_ctx", context)
    try:
        yield
    finally:
        context.calls.clear()
        set_global_attribute("current_call_ctx", outer)


@contextlib.contextmanager
def _legacy_phase(training: bool) -> Iterator[None]:
    context = call_context()
    state = context._state

    def enter(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer is not None:
            _entering(layer, kwargs.get("call_context_args", {}).get("training"))
        return type(context).enter(context, layer, *args, **kwargs)

    arguments = {**state["call_context_args"], "training": training}
    with shadowed(context, _state={**state, "call_context_args": arguments}, enter=enter):
        yield


@contextlib.contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on one object for a while, out of sight of Keras's tracking."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def _keep_legacy_losses(layer: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, layer._thread_local, "_eager_losses", list(layer._eager_losses))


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
            for child in () if id(layer) in seen else layers_in(layer):
                if id(child) in seen:
                    continue
                seen.add(id(child))
                called.append(child)
                if outer is not None:
                    continue
                if isinstance(child, keras.layers.BatchNormalization):
                    undo.enter_context(shadowed(child, _trainable=False))
                if LEGACY:
                    _keep_legacy_losses(child, undo)

        with phase(), setting(_observer, observe):
            if LEGACY:  # tf_keras clears the losses on a call that no other encloses
                undo.enter_context(shadowed(call_context(), in_call=True))
            yield called


@contextlib.contextmanager
def added_losses_kept(model: Any) -> Iterator[None]:
    """A second call of a model would clear the `add_loss` terms that its step has yet to add."""
    with contextlib.ExitStack() as undo:
        for layer in layers_in(model):
            if LEGACY:
                _keep_legacy_losses(layer, undo)
            else:
                undo.enter_context(shadowed(layer, _losses=[], _loss_ids=set()))
        yield


@contextlib.contextmanager
def intercepted(layers: Iterable[Any], around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(layer, call, *args, **kwargs)` run in place of each layer's `call`."""

    def replacement(layer: Any, name: str, earlier: list[Any]) -> Callable[..., Any]:
        call = layer._autographed_call() if LEGACY and not earlier else getattr(layer, name)

        def replaced(*args: Any, **kwargs: Any) -> Any:
            return around(layer, call, *args, **kwargs)

        vars(replaced)["arounds"] = [*earlier, around]
        return replaced

    with contextlib.ExitStack() as undo:
        for layer in layers:
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            own = vars(layer).get(name)
            earlier = [] if own is None else getattr(own, "arounds", [around])
            if around not in earlier:  # else it is the user's, or another replica's thread has it
                undo.enter_context(shadowed(layer, **{name: replacement(layer, name, earlier)}))
        yield


def layers_in(layer: Any) -> list[Any]:
    """A layer and all the layers inside it."""
    return list(layer._flatten_layers())


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def is_built_in(layer: Any) -> bool:
    return is_built_in_code(type(layer))


def is_built_in_code(code: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return code.__module__.startswith(("keras.src.", "tf_keras.src."))


def is_ready_made(layer: Any) -> bool:
    """Whether a layer is one of Keras's or ours, and no container of others."""
    ours = type(layer).__module__.startswith("safelayers.")
    return (ours or is_built_in(layer)) and not isinstance(layer, keras.Model)


def visible_layers(model: Any) -> list[Any]:
    """The layers that the user put together: not the insides of ready-made ones."""
    found = {}
    for child in sublayers(model, recursive=False):
        inner = [] if is_ready_made(child) else visible_layers(child)
        found.update({id(layer): layer for layer in [child, *inner]})
    return list(found.values())


def call_as_keras_does(model: Any, x: Any, training: bool) -> Any:
    return model(x, training=training) if LEGACY or model._call_has_training_arg else model(x)
