"""Tuples, lists and dicts of arrays, in the order in which the user wrote them."""

import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def leaves(structure: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf, with the keys and positions that lead to it."""
    if isinstance(structure, Mapping | tuple | list):
        for key, value in _items(structure):
            yield from leaves(value, (*path, key))
    else:
        yield path, structure


def rebuilt(structure: Any, parts: list[Any]) -> Any:
    """Return a new container of the same kind, with `parts` for its values."""
    if isinstance(structure, Mapping):
        return dict(zip(structure, parts, strict=True))
    if hasattr(structure, "_make"):  # The structure is a named tuple.
        return type(structure)(*parts)
    return tuple(parts) if isinstance(structure, tuple) else parts


def mapped(function: Callable[[Path, Any], Any], structure: Any, path: Path = ()) -> Any:
    """Return a copy with `function(path, leaf)` for each leaf."""
    if not isinstance(structure, Mapping | tuple | list):
        return function(path, structure)
    parts = [mapped(function, value, (*path, key)) for key, value in _items(structure)]
    return rebuilt(structure, parts)


def replaced(structure: Any, new: Mapping[Path, Any]) -> Any:
    """Return a new container with the values at some paths replaced. All else is shared."""
    if () in new or not isinstance(structure, Mapping | tuple | list):
        return new.get((), structure)
    parts = []
    for key, value in _items(structure):
        below = {path[1:]: part for path, part in new.items() if path[0] == key}
        parts.append(replaced(value, below) if below else value)
    return rebuilt(structure, parts)


def at(structure: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, structure)


def named(root: str, path: Path) -> str:
    """Return a path as Python would index it: `source[0]['image']`."""
    return root + "".join(f"[{key!r}]" for key in path)


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def arguments(element: Any) -> tuple[Any, ...]:
    """Return an element as `Dataset.map` passes it: a plain tuple is unpacked."""
    return element if type(element) is tuple else (element,)


def takes_seed(function: Callable[..., Any], positional: int) -> bool:
    """Return whether `function` has a `seed` parameter beyond its first `positional` ones."""
    parameters = list(inspect.signature(function).parameters.values())
    return any(
        parameter.name == "seed"
        and (index >= positional or parameter.kind == parameter.KEYWORD_ONLY)
        for index, parameter in enumerate(parameters)
    )


def lone_image(element: Any) -> Iterator[Path]:
    """Yield the path of the image in `x` or `(x, y, ...)`, unless a mask may lie beside it."""
    if isinstance(element, Mapping):
        return
    if not isinstance(element, tuple):
        yield ()
        return
    first, *rest = element
    if not isinstance(first, Mapping | tuple):
        ranks = [len(getattr(leaf, "shape", ())) for _, leaf in leaves(rest)]
        if max(ranks, default=0) < max(len(getattr(first, "shape", ())) - 1, 2):
            yield (0,)


def paths_to(key: str | None, structure: Any, path: Path = ()) -> Iterator[Path]:
    """Yield the paths of the entries called `key`, or of all.

    Only the outermost positions are keys.
    """
    if isinstance(structure, Mapping):
        names = {step: str(step) for step in structure}
    elif isinstance(structure, tuple | list) and (not path or isinstance(structure, tuple)):
        fields = getattr(structure, "_fields", ["" if path else i for i in range(len(structure))])
        names = dict(enumerate(map(str, fields)))
    else:
        yield from [path] if key is None and path else []
        return
    for step, name in names.items():
        if name == key:
            yield (*path, step)
        else:
            yield from paths_to(key, structure[step], (*path, step))
