"""Keras's loops on JAX take the values out of the variables and pass them between steps.

This module keeps that state safe from errors. Importing it imports JAX.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.trainers.data_adapters import data_adapter_utils

from safelayers.frameworks import interrupts
from safelayers.frameworks.config import KerasModel, KerasVariable, Tensor
from safelayers.frameworks.patching import patch_attributes

# A state has a list of values for each of the groups that `variable_groups` gives.
State = tuple[list[Tensor], ...]
Scope = contextlib.AbstractContextManager[None]
# With this method a loop takes the values out of the variables.
TAKES_STATE = "_get_jax_state"

copy_state = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


@functools.cache
def _group_names(count: int) -> list[str]:
    slots, metrics = ["optimizer_variables"] * (count == 4), ["metrics_variables"] * (count > 2)
    return ["trainable_variables", "non_trainable_variables", *slots, *metrics]


def variable_groups(model: KerasModel, task: str) -> list[list[KerasVariable]]:
    """Return the variables whose values a step takes. `task` is "train", "test" or "predict"."""
    names = _group_names({"train": 4, "test": 3, "predict": 2}[task])
    return [
        model.optimizer.variables if name == "optimizer_variables" else getattr(model, name)
        for name in names
    ]


def store_state(model: KerasModel, state: State) -> None:
    """Make this the state that Keras will write back to the variables."""
    # Keras's `__setattr__` would search all the arrays for layers to track, in every step.
    vars(model)["_jax_state"] = dict(zip(_group_names(len(state)), state, strict=True))


def take_state(model: KerasModel, get_state: Callable[..., State], **groups: bool) -> State:
    """Store the state that Keras takes out of the variables, so that no error can lose it."""
    with interrupts.deferred():
        state = get_state(**groups)
        store_state(model, state)
        model._jax_state_synced = False
    return state


def lend_state(model: KerasModel, state: State) -> None:
    """Give the variables these values while a loop goes on, or just before an error ends it."""
    store_state(model, state)
    task = {4: "train", 3: "test", 2: "predict"}[len(state)]
    for variables, values in zip(variable_groups(model, task), state, strict=True):
        for variable, value in zip(variables, values, strict=False):
            variable._value = value


def write_back_state(model: KerasModel) -> None:
    """Give the variables the stored state, and forget it, so that no later loop goes back to it."""
    model.jax_state_sync()
    model._jax_state, model._jax_state_synced = None, True


@contextlib.contextmanager
def tracking(model: KerasModel, variables: list[KerasVariable]) -> Iterator[None]:
    """Count these among the model's non-trainable variables inside the block."""
    # Keras 3.10 keeps a list of their shardings, in which it looks each one up by its position.
    name = "_non_trainable_variable_shardings"
    known = zip(model.non_trainable_variables, getattr(model, name, None) or (), strict=False)
    by_id = {id(v): v.value.sharding for v in variables} | {id(v): x for v, x in known}
    own = [*model._non_trainable_variables, *variables]
    with patch_attributes(model, _non_trainable_variables=own):
        shardings = [by_id.get(id(v)) for v in model.non_trainable_variables]
        with patch_attributes(model, **{name: shardings}):
            yield


def note_new_metric_variables(model: KerasModel) -> None:
    """Keras 3.10 lists the variables' shardings before a `Guard` can give a metric one more."""
    known = getattr(model, "_metrics_variable_shardings", None)
    if known is not None and len(known) != len(model.metrics_variables):
        model._record_training_state_sharding_spec()


def with_more_arrays(model: KerasModel, task: str, variables: list[KerasVariable]) -> Scope:
    """While a step is made, say that its state ends in these variables and one `new_array`."""
    last = 1 if task == "predict" else -1

    def shardings() -> tuple[list[Any], ...]:
        groups = list(type(model)._get_state_sharding_spec(model))
        groups[last] = [*groups[last], *(v.value.sharding for v in variables), _on_every_device()]
        return tuple(groups)

    return patch_attributes(model, _get_state_sharding_spec=shardings)


def _on_every_device() -> jax.sharding.Sharding | None:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    mesh = distribution.device_mesh.backend_mesh
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def new_array(values: list[float]) -> Tensor:
    """Return an array that is the same on every device, also on those of other processes."""
    zeros = jnp.zeros(len(values), "float32", device=_on_every_device())
    return zeros + np.array(values, "float32")


def runs_in_one_call(batches: Any) -> bool:
    """Return whether Keras scans over the steps of one execution, as it does from 3.16."""
    return not isinstance(batches, getattr(data_adapter_utils, "PartialBatchList", object))


def unstacked(batches: Any, model: KerasModel) -> list[Any]:
    """Return the batches in one element of a loop's iterator, or functions that cut them out."""
    if model.steps_per_execution == 1 or not hasattr(data_adapter_utils, "PartialBatchList"):
        return [batches]
    if not runs_in_one_call(batches):
        return list(batches)
    count = len(jax.tree.leaves(batches)[0])
    return [functools.partial(jax.tree.map, operator.itemgetter(i), batches) for i in range(count)]
