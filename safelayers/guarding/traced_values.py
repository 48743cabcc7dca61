"""A compiled step keeps the Python values that it was traced with. This module notices a change.

Between two calls or epochs the step is then traced again. A value that changes from batch to batch
is refused, since each change would cost a compilation.
"""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasModel,
    KerasVariable,
    internals,
    introspection,
    native,
    to_numpy,
)
from safelayers.guarding import faults, optimizers
from safelayers.guarding.step_references import Reference, StepReferences

_MAX_COMPARED = 4096  # A larger variable is not copied. Its layer has a smaller one too.
USE_A_WEIGHT = (
    "Keep it in a weight of the model or of a layer, made by add_weight(shape=(), "
    "trainable=False), and change that with assign()."
)


def is_traced(model: KerasModel) -> bool:
    """Tell whether the model's steps run their Python code only once."""
    is_compiled = native.is_tensorflow or (native.has_xla and bool(model.jit_compile))
    return is_compiled and not model.run_eagerly


def constant_variables(
    model: KerasModel, references: StepReferences
) -> list[tuple[KerasVariable, Reference]]:
    """Return the variables that a trace takes for constants, as JAX does all but the model's."""
    if not native.has_stateless_steps:
        return []
    state = [*model.variables, *model.metrics_variables]
    state += [v for optimizer in optimizers.held_by(model) for v in optimizer.variables]
    state += introspection.recurrent_states(introspection.layers_in(model))
    of_layers = [(v, place) for layer, place in references.layers for v in layer.weights]
    owned = set(map(id, state))
    return [
        (variable, place)
        for variable, place in [*references.variables, *of_layers]
        if id(variable) not in owned
        and native.is_variable(variable)
        and np.prod(variable.shape) <= _MAX_COMPARED
    ]


def _copied(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value


def _differs(old: Any, new: Any) -> bool:
    if type(old) is np.ndarray and type(new) is np.ndarray:
        return old.tobytes() != new.tobytes()
    if isinstance(old, numbers.Number | str) and isinstance(new, numbers.Number | str):
        return old != new and not (old != old and new != new)  # NaN differs from itself.
    return old is not new


class TracedValues:
    """These are the values with which one step function was traced."""

    def __init__(self, model: KerasModel) -> None:
        references = StepReferences(model)
        self._plain = [(place, _copied(place.get())) for place in references.plain]
        self._variables = [
            (variable, place, np.array(to_numpy(variable.value)))
            for variable, place in constant_variables(model, references)
        ]
        self._compared: dict[int, Any] = {}  # A variable's array is read only when it is new.
        self._changed: Reference | None = None
        layers = filter(internals.own_variables, introspection.layers_in(model))
        self._trainable = [(layer, layer.trainable) for layer in layers]

    def accept_frozen_layers(self) -> None:
        self._trainable = [(layer, layer.trainable) for layer, _ in self._trainable]

    def refuse_other_frozen_layers(self) -> None:
        for layer, was_trainable in self._trainable:
            if layer.trainable != was_trainable and layer.weights:
                faults.refuse(
                    f"`trainable` of layer '{layer.name}' has changed, but the compiled step goes "
                    "on training the weights that it was traced with. Set `trainable` between two "
                    "calls of fit, and compile again.",
                    "stale_value",
                )

    def changed(self) -> Reference | None:
        """Return a place whose value is not the traced one any more."""
        self._changed = self._changed or next(self._changes(), None)
        return self._changed

    def _changes(self) -> Iterator[Reference]:
        for place, old in self._plain:
            if (new := place.get()) is not old and _differs(old, new):
                yield place
        for variable, place, old in self._variables:
            if native.is_variable(variable) and variable.value is not self._compared.get(id(old)):
                self._compared[id(old)] = variable.value
                if _differs(old, np.array(to_numpy(variable.value))):
                    yield place

    def accept_changes(self) -> None:
        self._plain = [(place, _copied(place.get())) for place, _ in self._plain]


@contextlib.contextmanager
def tracing(earlier: Iterable[TracedValues]) -> Iterator[None]:
    """Surround a trace. What the step's own code changes there makes no other trace stale."""
    current = [values for values in earlier if not values.changed()]
    yield
    for values in current:
        values.accept_changes()


def refuse_change(place: Reference) -> None:
    faults.refuse(
        f"The value of {place.description} has changed in the middle of an epoch, but the "
        f"compiled step keeps the one that it was traced with. {USE_A_WEIGHT}",
        "stale_value",
    )
