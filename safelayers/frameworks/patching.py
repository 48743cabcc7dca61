"""Changes that last for one `with` block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from safelayers.frameworks.config import LEGACY

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on one object, out of sight of Keras's tracking."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def intercepted(
    owners: Iterable[Any], around: Callable[..., Any], method: str = "call", any_call: bool = False
) -> Iterator[None]:
    """Have `around(owner, method, *args, **kwargs)` run in place of each owner's method.

    This is the only way to see into objects that the user made: their layers and optimizers.
    A `call` of the instance's own may be traced already, and is left alone unless `any_call`.
    """

    def replacement(owner: Any, name: str, earlier: list[Any]) -> Callable[..., Any]:
        converts = LEGACY and not earlier and name == "call" and hasattr(owner, "_autographed_call")
        inner = owner._autographed_call() if converts else getattr(owner, name)

        def replaced(*args: Any, **kwargs: Any) -> Any:
            return around(owner, inner, *args, **kwargs)

        vars(replaced)["arounds"] = [*earlier, around]
        return replaced

    with contextlib.ExitStack() as undo:
        for owner in owners:
            quantised = method == "call" and getattr(owner, "quantization_mode", None)
            name = "quantized_call" if quantised else method
            own = vars(owner).get(name)
            earlier = getattr(own, "arounds", [])
            is_open = own is None or earlier or method != "call" or any_call
            if is_open and around not in earlier:  # else another replica's thread has it
                undo.enter_context(shadowed(owner, **{name: replacement(owner, name, earlier)}))
        yield
