"""This module replaces Keras 3's call context, in which an explicit flag leaks to later layers."""

from collections.abc import Callable
from typing import Any

from safelayers.frameworks import stack
from safelayers.frameworks.config import KerasLayer

# An observer is called with a layer that is about to run, and the flag that it was passed.
Observer = Callable[[KerasLayer, Any], None]


class ScopedContext:
    """This call context limits each explicit value to its own call and the calls inside that.

    `outermost` says that no layer's call encloses the context. `observer` is called for each
    explicit flag that changes anything, and for every call if `observe_all` is set.
    """

    entry_layer = None  # With no entry layer, no layer resets this context.

    def __init__(
        self, values: dict[str, Any], outermost: bool, observer: Observer, observe_all: bool
    ) -> None:
        self.values, self.outermost = values, outermost
        self.observer, self.observe_all = observer, observe_all
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def current(self) -> dict[str, Any]:
        if self.calls:
            running = stack.running()
            while self.calls and self.calls[-1][0] not in running:
                self.calls.pop()
        return self.calls[-1][1] if self.calls else self.values

    def is_idle(self) -> bool:
        return self.outermost and self.current() is self.values

    def _is_quiet(self) -> bool:
        """Return whether a call that changes no value can pass unseen, as `torch.compile` needs."""
        return not (self.calls or self.outermost or self.observe_all)

    def _enter(self, flag: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Record the call that is beginning, and return its values and its keyword arguments."""
        values, (layer, kwargs, call) = self.current(), stack.layer_call()
        if not self.calls or self.calls[-1][0] is not call:
            if self.outermost and not self.calls and not self.observe_all:
                layer._clear_losses()  # Keras does the same for the call that opens a context.
            values = dict(values)
            self.calls.append((call, values))
            self.observer(layer, flag)
        return values, kwargs

    def get_value(self, name: str, default: Any = None) -> Any:
        self.current()
        return (self.values if self._is_quiet() else self._enter(None)[0]).get(name, default)

    def set_value(self, name: str, value: Any) -> None:
        if self._is_quiet() and value is self.values.get(name):
            return
        values, kwargs = self._enter(value if name == "training" else None)
        if value is not None:
            values[name] = value
        elif name == "training" and name in kwargs:
            kwargs[name] = values[name]
