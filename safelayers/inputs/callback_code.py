"""This module reads what the code of a user's callback may change, without calling it."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from safelayers.frameworks import introspection, keras
from safelayers.guarding.step_references import names_in
from safelayers.inputs import stream_state


def is_users(callback: Any) -> bool:
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return is_lambda or introspection.is_custom(type(callback))


def functions_of(root: Any) -> list[Any]:
    """Return the user's functions that a callback or a function holds or names."""
    found = filter(inspect.isfunction, stream_state.reachable(root))
    return list(filter(introspection.is_users_function, found))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _with_inner(inner)


def stores_items(function: Any) -> bool:
    """Tell whether a function may change the items of a dict or a list."""
    operations = (x.opname for code in _with_inner(function.__code__) for x in dis.Bytecode(code))
    methods = {"update", "setdefault", "__setitem__"} & names_in(function.__code__).attributes
    return bool(methods) or "STORE_SUBSCR" in operations


def may_add_logs(callback: Any) -> bool:
    """Tell whether a callback may add a key to an epoch's logs. One from a library always may."""
    if not is_users(callback):
        return False
    hook = getattr(callback.on_epoch_end, "__func__", callback.on_epoch_end)
    if not introspection.is_custom(hook):
        return False
    is_readable = inspect.isfunction(hook) and introspection.is_users_function(hook)
    return not is_readable or any(map(stores_items, functions_of(callback)))


def assigned_names(function: Any, callback: Any) -> set[str]:
    """Return the globals that a function sets, and the attributes of others than its callback."""
    found, names = set(), names_in(function.__code__)
    for code in _with_inner(function.__code__):
        if "setattr" in names.globals:
            found |= {x for x in code.co_consts if isinstance(x, str)}
        for before, store in itertools.pairwise(dis.Bytecode(code)):
            if not store.opname.startswith("STORE") or store.argval not in names.written:
                continue
            # Python 3.13 loads two variables at once. After `+=`, a SWAP hides the owner.
            owner = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
            is_own = store.argval in vars(callback) if before.opname == "SWAP" else owner == "self"
            if store.opname != "STORE_ATTR" or not is_own:
                found.add(store.argval)
    return found
