"""Running a user's Python code, such as that of a stream that shuffles, and leaving no trace."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import keras, native
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.frameworks.introspection import (
    filled_cells,
    is_custom,
    is_users_function,
    nested_code,
)
from safelayers.guarding import snapshots
from safelayers.inputs import dataset_inspection

_MAX_OBJECTS, _MAX_ORDER = 20_000, 2**24


def _held_by(x: Any) -> Iterable[Any]:
    if inspect.isfunction(x):
        names = names_in(x.__code__) if is_users_function(x) else ()
        cells = filled_cells(x)
        used = [x.__globals__[name] for name in names if name in x.__globals__]
        return [*used, *(cell.cell_contents for cell in cells), *(x.__defaults__ or ())]
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if inspect.isroutine(x):  # `x` is a method.
        return [getattr(x, "__func__", None), getattr(x, "__self__", None)]
    if isinstance(x, list | tuple | dict):
        return [] if len(x) > 64 else list(x.values()) if isinstance(x, dict) else x
    if inspect.ismodule(x) or inspect.isclass(x) or hasattr(type(x), "trainable"):
        return []
    classes = filter(is_custom, type(x).__mro__[:-1])
    methods = (m for cls in classes for m in vars(cls).values() if inspect.isfunction(m))
    return [*getattr(x, "__dict__", {}).values(), *filter(is_users_function, methods)]


def names_in(code: Any) -> Iterator[str]:
    """Yield the globals and attributes that some code names."""
    for each in nested_code(code):
        yield from each.co_names


def reachable(*roots: Any) -> list[Any]:
    """Return what these functions and objects hold or name, the nearest first."""
    found, seen = list(roots), set(map(id, roots))
    for x in found:
        if len(found) < _MAX_OBJECTS:
            new = {id(y): y for y in _held_by(x) if id(y) not in seen}
            seen.update(new)
            found += new.values()
    return found


@contextlib.contextmanager
def part_kept(part: Any, function: Any) -> Iterator[None]:
    """Undo what a user's loss or metric, and the function that it may wrap, do to their state.

    That is their attributes, the names that their functions bind or change in place, and the
    layers, metrics, variables and random generators that they can reach.
    """
    found = reachable(part, function)
    functions = [x for x in found if inspect.isfunction(x) and is_users_function(x)]
    containers = list, dict, set, deque, np.ndarray
    named = [x for each in functions for x in _held_by(each) if issubclass(type(x), containers)]
    kinds = keras.layers.Layer, keras.metrics.Metric
    stateful = (
        x
        for x in found
        if issubclass(type(x), kinds) or native.is_variable(x) or snapshots.keep_generator(x)
    )
    owner = getattr(function, "__self__", function)  # A method or a callable object has attributes.
    roots = [part, *named, *stateful, *[owner] * (not inspect.isclass(owner))]
    with (
        snapshots.global_generators_kept(),
        snapshots.kept(*roots, values=snapshots.StatefulValues(), tensors=True),
        contextlib.ExitStack() as stack,
    ):
        for each in functions:
            stack.callback(_keep_bindings(each))
        yield


def _keep_bindings(function: Any) -> snapshots.Undo:
    """Return a function that undoes this one's assignments to global and nonlocal names."""
    scope = function.__globals__
    named = {name: scope[name] for name in names_in(function.__code__) if name in scope}
    cells = [(cell, cell.cell_contents) for cell in filled_cells(function)]

    def undo() -> None:
        scope.update(named)
        for cell, value in cells:
            cell.cell_contents = value

    return undo


def _keep_order(x: Any) -> snapshots.Undo | None:
    """Return a function that undoes an in-place shuffle of a list or index vector, or None."""
    indices = type(x) is np.ndarray and x.ndim == 1 and x.dtype.kind in "iuUO" and x.flags.writeable
    if not (indices or type(x) is list) or len(x) > _MAX_ORDER:
        return None
    saved = x.copy()

    def undo() -> None:
        if indices or set(map(id, x)) == set(map(id, saved)):
            x[:] = saved

    return undo


def python_code(stream: Any) -> list[Any]:
    """Return what runs in Python when a stream is read. Nothing does for most of `tf.data`."""
    return dataset_inspection.python_functions(stream) if is_dataset(stream) else [stream]


@contextlib.contextmanager
def kept(*roots: Any) -> Iterator[None]:
    """Undo what running these functions, or reading these objects, does to their own state."""
    with snapshots.kept(*roots), contextlib.ExitStack() as stack:
        for x in reachable(*roots):
            if undo := snapshots.keep_generator(x) or _keep_order(x):
                stack.callback(undo)
        yield
