"""This module makes changes to an object that last for one `with` block.

The blocks may overlap, end in any order and run in several threads. When the last one has ended,
the object is as it was before the first.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from safelayers.frameworks.config import LEGACY, uncompiled

T = TypeVar("T")
# A wrapper is called as `wrapper(owner, method, *args, **kwargs)`, in place of the method.
Wrapper = Callable[..., Any]

_ABSENT = object()
_lock = threading.RLock()
# For an object's id and an attribute's name, this lists the open patches, the oldest first.
_covered: dict[tuple[int, str], list["_Patch"]] = {}


class setting(Generic[T]):
    """Give a context variable this value inside a `with` block."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> T:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)


def _write(owner: object, name: str, value: object) -> None:
    """Set or delete an attribute without Keras's `__setattr__`, which would track the value."""
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


class _Patch:
    """A patch is one attribute that has been replaced. Its users hold the lock."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.previous = owner, name, vars(owner).get(name, _ABSENT)
        _covered.setdefault((id(owner), name), []).append(self)
        _write(owner, name, value)

    def undo(self) -> None:
        patches = _covered[id(self.owner), self.name]
        index = patches.index(self)
        del patches[index]
        if index < len(patches):  # A later patch is still open, and will restore the value.
            patches[index].previous = self.previous
        else:
            _write(self.owner, self.name, self.previous)
        if not patches:
            del _covered[id(self.owner), self.name]


@contextlib.contextmanager
def patch_attributes(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one object. Every thread sees them."""
    with _lock:
        patches = [_Patch(owner, name, value) for name, value in attributes.items()]
    try:
        yield
    finally:
        with _lock:
            for patch in patches:
                patch.undo()


@dataclasses.dataclass(eq=False)
class _Registration:
    wrapper: Wrapper
    thread: int | None  # With None, the wrapper applies in every thread.


class _WrappedMethod:
    """This replaces a method, and passes each call through the wrappers of the calling thread."""

    def __init__(self, owner: Any, name: str) -> None:
        self.registrations: tuple[_Registration, ...] = ()
        self._name = name
        self._original: Any = vars(owner).get(name)
        if LEGACY and name == "call" and hasattr(owner, "_autographed_call"):
            self._original = owner._autographed_call()  # Autograph would stop at our function.

        def on_instance(*args: Any, **kwargs: Any) -> Any:
            return self._call(owner, False, args, kwargs)

        def on_class(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(instance, True, args, kwargs)

        replacement = on_class if isinstance(owner, type) else on_instance
        vars(replacement)["wrapped_method"] = self
        self.patch = _Patch(owner, name, replacement)

    @uncompiled
    def _call(self, owner: object, is_on_class: bool, args: Any, kwargs: Any) -> Any:
        if is_on_class:
            method = self._original.__get__(owner)
        else:  # The class's method is looked up late, since it may be wrapped too.
            method = self._original or getattr(type(owner), self._name).__get__(owner)
        thread = threading.get_ident()
        for registration in self.registrations:
            if registration.thread in (thread, None):
                method = functools.partial(registration.wrapper, owner, method)
        return method(*args, **kwargs)

    def remove(self, registration: _Registration) -> None:
        self.registrations = tuple(x for x in self.registrations if x is not registration)
        if not self.registrations:
            self.patch.undo()


def is_wrapped(method: object) -> bool:
    """Return whether this attribute was put in place by `wrap_method`."""
    return hasattr(method, "wrapped_method")


@contextlib.contextmanager
def wrap_method(
    owners: Iterable[object], wrapper: Wrapper, name: str, all_threads: bool = False
) -> Iterator[None]:
    """Have `wrapper(owner, method, *args, **kwargs)` run in place of each owner's method.

    An owner is an instance, or a class that defines the method. Calls from other threads go
    straight to the method unless `all_threads` is set. The newest wrapper is the outermost, and
    one that is in place already is not added again.
    """
    registration = _Registration(wrapper, None if all_threads else threading.get_ident())
    methods = []
    try:
        with _lock:
            for owner in owners:
                method = getattr(vars(owner).get(name), "wrapped_method", None)
                method = method or _WrappedMethod(owner, name)
                known = [(x.wrapper, x.thread) for x in method.registrations]
                if (wrapper, registration.thread) not in known:
                    method.registrations += (registration,)
                    methods.append(method)
        yield
    finally:
        with _lock:
            for method in methods:
                method.remove(registration)
