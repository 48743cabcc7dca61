"""A stand-in for Keras 3's call context, in which an explicit flag leaks to later layers."""

from collections.abc import Callable
from typing import Any

from safelayers.frameworks import stack

# Called with a layer that is about to run, and the flag that it was passed.
Observer = Callable[[Any, Any], None]


class ScopedContext:
    """Ties each explicit value to its own call, and those made inside that.

    `outermost` says that no layer's call encloses the context. `observer` hears of each explicit
    flag that changes anything, and of every call if `watchful`.
    """

    entry_layer = None  # so that no layer resets this context

    def __init__(
        self, values: dict[str, Any], outermost: bool, observer: Observer, watchful: bool
    ) -> None:
        self.values, self.outermost = values, outermost
        self.observer, self.watchful = observer, watchful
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
        """Whether a call that changes no value can pass unseen, as `torch.compile` needs."""
        return not (self.calls or self.outermost or self.watchful)

    def _enter(self, flag: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values of the call that is beginning, and its keyword arguments."""
        values, (layer, kwargs, call) = self.current(), stack.layer_call()
        if not self.calls or self.calls[-1][0] is not call:
            if self.outermost and not self.calls and not self.watchful:
                layer._clear_losses()  # as Keras does for the call that opens a context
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
