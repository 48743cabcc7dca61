"""These functions find the layers of a model, and tell the user's code from Keras's and ours."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from safelayers.frameworks.config import (
    KerasLayer,
    KerasLoss,
    KerasMetric,
    KerasModel,
    KerasVariable,
    keras,
    tree,
)


def layers_in(layer: KerasLayer) -> list[KerasLayer]:
    """Return a layer and all the layers inside it."""
    return list(layer._flatten_layers())


def sublayers(layer: KerasLayer, recursive: bool = True) -> list[KerasLayer]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def is_built_in(layer: KerasLayer) -> bool:
    return is_built_in_code(type(layer))


def is_built_in_code(code: Any) -> bool:
    """Return whether a class or a function is Keras's own."""
    return code.__module__.startswith(("keras.src.", "tf_keras.src."))


def is_built_in_function(code: Any) -> bool:
    """Return whether this is a function or class of Keras's, and no wrapper that has its name."""
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    is_original = (
        module is not None and getattr(module, getattr(code, "__name__", ""), None) is code
    )
    return is_original and is_built_in_code(code)


def is_custom(code: Any) -> bool:
    """Return whether a class or a function is neither Keras's nor ours."""
    return not getattr(code, "__module__", "").startswith(("keras.", "tf_keras.", "safelayers."))


def is_users_function(function: Any) -> bool:
    """Return whether a function is the user's, and no library's."""
    return _is_users(function.__globals__.get("__name__", ""), function.__code__.co_filename)


def is_users_module(name: str) -> bool:
    return _is_users(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")


def _is_users(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("keras", "safelayers")
    return not is_library and "-packages" not in file


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from nested_code(inner)


def filled_cells(function: Any) -> list[Any]:
    return [cell for cell in function.__closure__ or () if not repr(cell).endswith(": empty>")]


def overrides(owner: object, *methods: str) -> bool:
    """Return whether the user wrote any of these methods of a model, a callback or their like."""
    return any(is_custom(getattr(type(owner), name, keras.Model)) for name in methods)


def is_library_layer(layer: KerasLayer) -> bool:
    """Return whether a layer is one of Keras's or ours, and no container of others."""
    return not is_custom(type(layer)) and not isinstance(layer, keras.Model)


def user_layers(model: KerasModel) -> list[KerasLayer]:
    """Return the layers that the user put together, without the insides of library layers."""
    found = {}
    for child in sublayers(model, recursive=False):
        inner = [] if is_library_layer(child) else user_layers(child)
        found.update({id(layer): layer for layer in [child, *inner]})
    return list(found.values())


def runs_user_code(layer: KerasLayer) -> bool:
    """Return whether the user wrote this layer's class, or the function of this `Lambda`."""
    return is_custom(type(layer)) or isinstance(layer, keras.layers.Lambda)


def may_use_training_flag(layer: KerasLayer) -> bool:
    """Return False if a layer is sure to compute the same in training and in inference."""
    hands_it_on = isinstance(layer, keras.layers.Dense | keras.Model)
    if hands_it_on and not is_custom(type(layer).call):
        return False
    parameters = inspect.signature(type(layer).call).parameters.values()
    return any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)


def recurrent_states(layers: list[KerasLayer]) -> list[KerasVariable]:
    """Return the states that stateful layers carry between batches. Keras 3 lists none."""
    stateful = (layer for layer in layers if getattr(layer, "stateful", False))
    states = tree.flatten([getattr(layer, "states", None) for layer in stateful])
    return list({id(state): state for state in states if hasattr(state, "assign")}.values())


def function_of(part: Any) -> Any:
    """Return the function inside a loss or a metric that only wraps one, else its class."""
    wrapped = getattr(part, "fn", None) or getattr(part, "_fn", None)
    return type(part) if wrapped is None or is_custom(type(part)) else wrapped


def code_of(given: Any) -> Any:
    """Return the function or the class behind a loss or a metric, as `compile` was given it."""
    return given if inspect.isroutine(given) else function_of(given)


def arguments_of(part: KerasLoss | KerasMetric) -> dict[str, Any]:
    """Return the settings that one of Keras's own losses or metrics passes to its function."""
    return getattr(part, "_fn_kwargs", {})


def name_of(part: KerasLoss | KerasMetric) -> str:
    """Return the name by which the user knows a loss or a metric."""
    function = function_of(part)
    function = getattr(function, "func", function)  # A partial has no name.
    return getattr(function, "__name__", type(function).__name__)
