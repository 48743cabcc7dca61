"""A snapshot lets us run a model, or read a data source, and then put everything back.

Not only values are put back but attributes too, so what was unbuilt or untraced is so again.
"""

import contextlib
import functools
import itertools
import operator
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras as keras3
import numpy as np

from safelayers.frameworks import (
    KerasModel,
    KerasVariable,
    check_support,
    keras,
    native,
    ops,
    random_state,
)

Undo = Callable[[], Any]

_MAX_ITEMS = 100_000  # A longer container holds data, not objects with state.


def _is(x: Any, module: str, name: str) -> bool:
    """Return whether `x` is of this class, without importing its library or reading `x`."""
    return issubclass(type(x), getattr(sys.modules.get(module), name, ()))


def read(variable: KerasVariable) -> np.ndarray:
    return np.array(variable.numpy())


class Values:
    """This holds one copy of each variable, as it was when it was first kept."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[KerasVariable, np.ndarray]] = {}

    def of(self, variable: KerasVariable) -> np.ndarray:
        if id(variable) not in self._saved:
            value = read(variable)
            if value.dtype == "float32" and not value.any():
                # Zeros, as in a new optimizer's slots, need no memory.
                value = np.broadcast_to(np.zeros((), value.dtype), value.shape)
            self._saved[id(variable)] = variable, value
        return self._saved[id(variable)][1]

    def keep(self, variables: Iterable[KerasVariable]) -> Undo:
        saved = [(variable, self.of(variable)) for variable in variables]

        def undo() -> None:
            for variable, value in saved:
                variable.assign(_to_assign(value))

        return undo


class StatefulValues(Values):
    """This copies only the variables that a `StatelessScope` does not protect."""

    def keep(self, variables: Iterable[KerasVariable]) -> Undo:
        return super().keep(v for v in variables if not isinstance(v, keras3.Variable))


def _to_assign(value: np.ndarray) -> Any:
    if not value.flags.writeable:
        return ops.zeros(value.shape, value.dtype.name)
    # JAX may share an array's memory and later donate it.
    return value.copy() if native.has_stateless_steps else value


def keep_generator(x: Any) -> Undo | None:
    """Return a function that restores a random generator's state, or None for any other object."""
    if issubclass(type(x), np.random.Generator):
        state = x.bit_generator.state
        return lambda: setattr(x.bit_generator, "state", state)
    if issubclass(type(x), random.Random) and not issubclass(type(x), random.SystemRandom):
        python_state = x.getstate()
        return lambda: x.setstate(python_state)
    if _is(x, "numpy.random", "RandomState") or _is(x, "torch", "Generator"):
        other_state = x.get_state()
        return lambda: x.set_state(other_state)
    return None


def _keep_items(x: Any, kind: Any) -> Undo:
    """Return a function that restores the items of a list, dict or set.

    It bypasses the methods of Keras's tracked subclasses.
    """
    is_dict = kind is dict
    saved = list(kind.items(x)) if is_dict else list(kind.__iter__(x))
    if _is(x, "collections", "OrderedDict"):
        kind = type(x)

    def undo() -> None:
        now = list(kind.items(x)) if is_dict else list(kind.__iter__(x))
        flat = (itertools.chain(*each) if is_dict else each for each in (now, saved))
        if len(now) == len(saved) and all(map(operator.is_, *flat)):
            return  # Another thread may be reading it, and must not find it empty.
        kind.clear(x)
        (kind.extend if kind in (list, deque) else kind.update)(x, saved)

    return undo


def _keep_torch_tensor(x: Any) -> Undo:
    if _is(x, "torch.nn", "Parameter"):  # Its value is restored through its Keras variable.
        gradient = x.grad
        x.grad = None
        return lambda: setattr(x, "grad", gradient)
    value = x.detach().clone()
    return lambda: x.data.copy_(value)


def _keep(roots: list[Any], values: Values, tensors: bool) -> list[Undo]:
    undos: list[Undo] = []
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        x = pending.pop()
        cls = type(x)
        if x is None or cls in (str, int, float, bool) or id(x) in seen:
            continue
        seen[id(x)] = x
        if native.is_variable(x):
            undos.append(values.keep([x]))
        elif undo := keep_generator(x):
            undos.append(undo)
        elif _is(x, "torch", "Tensor"):
            undos += [_keep_torch_tensor(x)] if tensors else []
        elif cls is np.ndarray:
            if tensors and x.flags.writeable and x.size <= _MAX_ITEMS:
                undos.append(functools.partial(np.copyto, x, x.copy()))
        elif check_support.is_dict_proxy(x):
            pending.append(x.__wrapped__)
        else:
            kind = next((k for k in (list, dict, set, deque, tuple) if issubclass(cls, k)), None)
            if kind not in (None, tuple):
                undos.append(_keep_items(x, kind))
            if kind is not None and len(x) <= _MAX_ITEMS:
                pending += dict.values(x) if kind is dict else kind.__iter__(x)
            if hasattr(x, "__dict__") and (_has_state(cls) or any(x is root for root in roots)):
                pending.append(vars(x))
    return undos


def _has_state(cls: type) -> bool:
    """Return whether the attributes of this class's instances are to be restored.

    Other objects may be shared with threads or files, and are left alone.
    """
    return issubclass(cls, threading.local | types.SimpleNamespace) or any(
        base.__module__.startswith(check_support.STATEFUL_MODULES) for base in cls.__mro__
    )


@contextlib.contextmanager
def _undone(undos: list[Undo]) -> Iterator[None]:
    try:
        yield
    finally:
        for undo in undos:
            undo()


def kept(
    *roots: Any, values: Values | None = None, tensors: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Undo what happens to these objects' attributes, variables, lists and random generators."""
    return _undone(_keep(list(roots), values or Values(), tensors))


@contextlib.contextmanager
def attributes_kept(model: KerasModel) -> Iterator[None]:
    """Undo what a user's code does to a model's own attributes, but keep what it has built."""
    # Keras's own state has private names, but for `built`. A private number is the user's.
    before = {
        name: value
        for name, value in vars(model).items()
        if type(value) in (int, float) or not (name.startswith("_") or name == "built")
    }
    kinds = list, dict, set, deque
    with _undone(
        [_keep_items(x, k) for x in before.values() for k in kinds if issubclass(type(x), k)]
    ):
        try:
            yield
        finally:
            for name, value in before.items():
                if not isinstance(vars(model).get(name), keras.layers.Layer):
                    vars(model)[name] = value


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo whatever is drawn from the generators of Python, NumPy, torch and TensorFlow."""
    torch = sys.modules.get("torch")
    with kept(torch and torch.default_generator, random_state.operation_seeds()):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextlib.contextmanager
def stateless(variables: Iterable[KerasVariable], mapping: Any = None) -> Iterator[None]:
    """Open a `StatelessScope`, and restore tf_keras's variables, which that does not protect."""
    undo = StatefulValues().keep(variables)
    with _undone([undo]), keras3.StatelessScope(mapping, collect_losses=True):
        yield
