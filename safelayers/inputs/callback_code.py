"""This module reads what the code of a user's callback may change, without calling it."""

import dis
import inspect
import itertools
from typing import Any

from safelayers.frameworks import introspection, keras
from safelayers.guarding.step_references import summary_of
from safelayers.inputs import stream_state


def is_users(callback: Any) -> bool:
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return is_lambda or introspection.is_custom(type(callback))


def functions_of(root: Any) -> list[Any]:
    """Return the user's functions that a callback or a function holds or names."""
    found = filter(inspect.isfunction, stream_state.reachable(root))
    return list(filter(introspection.is_users_function, found))


def holds_string(callback: Any, text: str) -> bool:
    """Tell whether a callback has this string in an attribute or in its code."""
    in_code = (text in summary_of(x.__code__).strings for x in functions_of(callback))
    return any(type(x) is str and x == text for x in vars(callback).values()) or any(in_code)


def may_add_logs(callback: Any) -> bool:
    """Tell whether a callback may add a key to an epoch's logs. One from a library always may."""
    if not is_users(callback):
        return False
    hook = getattr(callback.on_epoch_end, "__func__", callback.on_epoch_end)
    if not introspection.is_custom(hook):
        return False
    is_readable = inspect.isfunction(hook) and introspection.is_users_function(hook)
    return not is_readable or any(
        summary_of(x.__code__).stores_items for x in functions_of(callback)
    )


def assigned_names(function: Any, callback: Any) -> set[str]:
    """Return the globals that a function sets, and the attributes of others than its callback."""
    names = summary_of(function.__code__)
    found = set(names.strings) if "setattr" in names.globals else set()
    for code in introspection.nested_code(function.__code__):
        for before, store in itertools.pairwise(dis.Bytecode(code)):
            if not store.opname.startswith("STORE") or store.argval not in names.written:
                continue
            # Python 3.13 loads two variables at once. After `+=`, a SWAP hides the owner.
            owner = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
            is_own = store.argval in vars(callback) if before.opname == "SWAP" else owner == "self"
            if store.opname != "STORE_ATTR" or not is_own:
                found.add(store.argval)
    return found
