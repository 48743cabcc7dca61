"""This module lists what a step's Python code refers to: numbers, variables and layers.

It begins at the methods that Keras calls in a step, and follows the names in the user's code. So it
also lists what is read only in a branch that the step does not take.
"""

import dataclasses
import dis
import functools
import inspect
import numbers
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.frameworks import (
    KerasModel,
    check_support,
    containers,
    internals,
    introspection,
    is_concrete,
    keras,
    native,
    ops,
    tree,
)
from safelayers.guarding import optimizers

_STEP_METHODS = frozenset(
    (
        *("__call__", "call", "compute_mask", "update_state", "result", "update_step"),
        *("train_step", "test_step", "predict_step", "compute_step", "compute_loss"),
        *("compute_metrics", "compute_loss_and_updates"),
    )
)
# Keras changes these by itself, and no step reads them.
_BOOKKEEPING = frozenset(
    ("built", "compiled", "stop_training", "stop_evaluating", "stop_predicting", "name", "training")
)
_PLAIN = numbers.Number, str, np.bool_
_PARTS = (
    *(keras.layers.Layer, keras.losses.Loss, keras.metrics.Metric, *internals.optimizer_bases),
    *(keras.regularizers.Regularizer, keras.optimizers.schedules.LearningRateSchedule),
)
_MAX_ITEMS, _MAX_OBJECTS = 256, 20_000


class Reference(NamedTuple):
    """A reference is one place from which the step may read a value."""

    holder: Any  # This is a dict of attributes or globals, a list, or the cell of a closure.
    key: Any
    description: str

    def get(self) -> Any:
        if isinstance(self.holder, types.CellType):
            return self.holder.cell_contents
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else None
        return self.holder.get(self.key)


@dataclasses.dataclass
class CodeSummary:
    """This tells what some code reads and writes, by name."""

    attributes: set[str] = dataclasses.field(default_factory=set)  # It reads these.
    globals: set[str] = dataclasses.field(default_factory=set)  # It reads these too.
    strings: set[str] = dataclasses.field(default_factory=set)
    # It assigns to these attributes, globals and closure variables.
    written: set[str] = dataclasses.field(default_factory=set)
    stores_items: bool = False  # It may change the items of a dict or a list.

    def add(self, other: "CodeSummary") -> None:
        self.attributes |= other.attributes
        self.globals |= other.globals
        self.strings |= other.strings
        self.written |= other.written


@functools.lru_cache(1024)
def summary_of(code: types.CodeType) -> CodeSummary:
    summary = CodeSummary()
    for each in introspection.nested_code(code):
        constants = (y for x in each.co_consts for y in (x if type(x) is tuple else [x]))
        summary.strings.update(x for x in constants if isinstance(x, str))
        for instruction in dis.get_instructions(each):
            kind, name = instruction.opname, instruction.argval
            if kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                summary.attributes.add(name)
            elif kind == "LOAD_GLOBAL":
                summary.globals.add(name)
            elif kind in ("STORE_ATTR", "STORE_GLOBAL") or (
                kind == "STORE_DEREF" and name in code.co_freevars
            ):
                summary.written.add(name)
            summary.stores_items |= kind == "STORE_SUBSCR" or instruction.argrepr == "|="
    summary.stores_items |= bool({"update", "setdefault", "__setitem__"} & summary.attributes)
    return summary


def is_plain(value: Any) -> bool:
    """Tell whether a trace would keep this value as a constant, and it is cheap to compare."""
    if type(value) is np.ndarray:
        return value.size <= _MAX_ITEMS and value.dtype.kind in "biuf"
    # A tensor that is not concrete is one that a trace has left behind.
    is_tensor = not native.is_variable(value) and ops.is_tensor(value) and is_concrete(value)
    return value is None or issubclass(type(value), _PLAIN) or is_tensor


def _is_part(x: Any) -> bool:
    """Tell whether this is an object of Keras's kinds whose settings a step reads."""
    return issubclass(type(x), _PARTS)


class StepReferences:
    """The search runs when an instance is made."""

    def __init__(self, model: KerasModel) -> None:
        self.plain: list[Reference] = []  # These hold numbers, strings, tensors and small arrays.
        self.variables: list[tuple[Any, Reference]] = []
        self.layers: list[tuple[Any, Reference]] = []  # The model does not own these.
        self._names = CodeSummary(set(_STEP_METHODS))
        self._owners: list[tuple[Any, set[str]]] = []  # Each has the names that were looked up.
        self._seen: dict[int, Any] = {}

        metrics = containers.given_metrics(internals.metric_container(model))
        parts = [*tree.flatten(getattr(model, "loss", None)), *metrics]
        for layer in introspection.layers_in(model):
            self._add_owner(layer)
        for part in [*parts, *optimizers.with_own_rates(model)]:
            self._follow(part, "the loss")
        while self._look_up_names():
            pass
        # What the step itself assigns, such as a count of its calls, is no setting.
        self.plain = [x for x in self.plain if x.key not in self._names.written]
        self.plain = [x for x in self.plain if not self._is_passed_over(x)]

    def _is_passed_over(self, item: Reference) -> bool:
        """Tell whether the code takes some keys of a dict by name, and this is none of them."""
        names, holder = self._names, self._seen.get(id(item.holder))
        if not isinstance(holder, dict) or {"items", "values"} & names.attributes:
            return False
        return item.key not in names.strings and not names.strings.isdisjoint(holder)

    def _is_new(self, x: Any) -> bool:
        if id(x) in self._seen or len(self._seen) > _MAX_OBJECTS:
            return False
        self._seen[id(x)] = x
        return True

    def _add_owner(self, owner: Any) -> None:
        if self._is_new(owner):
            self._owners.append((owner, set()))

    def _look_up_names(self) -> bool:
        """Look each name up on each object, and tell whether any was new."""
        is_any_new = False
        for owner, done in self._owners:
            wanted = (self._names.attributes | _settings_of(owner.__class__)) - _BOOKKEEPING
            classes = list(filter(introspection.is_custom, type(owner).__mro__[:-1]))
            for name in sorted(wanted - done):
                done.add(name)
                is_any_new = True
                holders = [vars(x) for x in (owner, *classes) if name in vars(x)]
                if holders and name not in vars(owner) and is_plain(holders[0][name]):
                    holders.append(vars(owner))  # An instance may yet override its class's value.
                for holder in holders:
                    self._visit(Reference(holder, name, f"`{name}` of {_describe(owner)}"))
        return is_any_new

    def _visit(self, reference: Reference) -> None:
        value = reference.get()
        if is_plain(value):
            self.plain.append(reference)
        elif native.is_variable(value):
            if self._is_new(value):
                self.variables.append((value, reference))
        elif issubclass(type(value), keras.layers.Layer):
            if id(value) not in self._seen:
                self.layers.append((value, reference))
                for layer in introspection.layers_in(value):
                    self._add_owner(layer)
        else:
            self._follow(value, reference.description)

    def _follow(self, x: Any, description: str) -> None:
        cls = type(x)
        if x is None or issubclass(cls, _PLAIN):
            return
        if issubclass(cls, type | types.ModuleType):  # The user may keep settings in either.
            if introspection.is_users_module(x.__module__ if issubclass(cls, type) else x.__name__):
                self._add_owner(x)
        elif issubclass(cls, dict | list | tuple):
            if len(x) <= _MAX_ITEMS and self._is_new(x):
                holder = list(x) if issubclass(cls, tuple) else x
                for key in list(x) if issubclass(cls, dict) else range(len(x)):
                    self._visit(Reference(holder, key, f"item {key!r} of {description}"))
        elif cls is types.FunctionType:
            if self._is_new(x):
                self._follow(vars(x).get("__wrapped__"), description)
                for reference in self._read_by(x) if introspection.is_users_function(x) else ():
                    self._visit(reference)
        elif (inner := _wrapped_by(x)) is not None:
            for each in inner:
                self._follow(each, description)
        elif hasattr(x, "__dict__") and (_is_part(x) or _is_users_object(x)):
            self._add_owner(x)

    def _read_by(self, function: Any) -> Iterator[Reference]:
        code, scope = function.__code__, function.__globals__
        names = summary_of(code)
        self._names.add(names)
        filled = set(map(id, introspection.filled_cells(function)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) in filled:
                yield Reference(cell, name, f"`{name}` in {function.__name__}")
        for name in sorted(names.globals & scope.keys()):
            yield Reference(scope, name, f"the global `{name}`")
        self._follow(function.__defaults__, f"the defaults of {function.__name__}")


def _wrapped_by(x: Any) -> Iterable[Any] | None:
    """Return what a method, a property, a partial or a `tf.function` holds, and else None."""
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.MethodType):
        return x.__func__, x.__self__
    if isinstance(x, property):
        return [x.fget]
    is_wrapper = isinstance(x, staticmethod | classmethod) or check_support.is_dict_proxy(x)
    is_wrapper = is_wrapper or "__wrapped__" in getattr(x, "__dict__", ())
    return [x.__wrapped__] if is_wrapper else None


def _is_users_object(x: Any) -> bool:
    """Tell whether an object may hold settings or weights, unlike a tensor or a library's data."""
    package = type(x).__module__.partition(".")[0]
    libraries = "numpy", "pandas", "jax", "jaxlib", "torch", "tensorflow", "logging", "threading"
    return package not in libraries and introspection.is_custom(type(x))


@functools.lru_cache(1024)
def _settings_of(cls: Any) -> frozenset[str]:
    """Return the attributes that the code of Keras, or ours, may read from one of its objects.

    Those are named after the arguments of the constructors.
    """
    if not issubclass(cls, _PARTS):
        return frozenset()
    bases = (x for x in cls.__mro__ if not introspection.is_custom(x) and "__init__" in vars(x))
    arguments = (name for x in bases for name in inspect.signature(x.__init__).parameters)
    return frozenset((*arguments, *internals.private_settings))


def _describe(owner: Any) -> str:
    if isinstance(owner, type | types.ModuleType):
        return owner.__name__
    name = getattr(owner, "name", None) if _is_part(owner) else None
    return f"{type(owner).__name__} '{name}'" if name else f"a {type(owner).__name__}"
