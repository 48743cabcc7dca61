"""This module runs a forward pass that changes nothing, and records what each layer took
and gave.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras as keras3
import numpy as np

from safelayers.checks import isolation
from safelayers.checks.layer_kinds import is_embedding
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.frameworks import (
    KerasLayer,
    KerasModel,
    KerasVariable,
    Tensor,
    check_support,
    dtype_of,
    get_mask,
    internals,
    introspection,
    is_dense,
    native,
    ops,
    random_state,
    set_mask,
    to_numpy,
    to_tensor,
    tree,
)
from safelayers.guarding import dry_runs, snapshots
from safelayers.guarding.hook_errors import hook_code
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.reading import outputs
from safelayers.reading.head_inference import Head

_HEAVY_VALUES = 2**16  # A pass on more inputs than this is worth some time to compile.


@dataclasses.dataclass
class LayerRecord:
    """A layer record holds the first input and the first output of one call, and their masks."""

    layer: KerasLayer
    inputs: int  # The layer was given this many tensors.
    x: np.ndarray
    y: np.ndarray
    x_mask: np.ndarray | None
    y_mask: np.ndarray | None


@dataclasses.dataclass
class ForwardPass:
    """A forward pass holds its results in NumPy. The calls are in the order in which they ended."""

    structure: Any  # These are the outputs, nested as the model gave them.
    masks: list[np.ndarray | None]
    calls: list[LayerRecord]
    has_added_losses: bool

    @property
    def outputs(self) -> list[np.ndarray]:
        return tree.flatten(self.structure)


def tensors(data: Any) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.dtype.kind in "OSU":
            return check_support.text_tensor(x)
        return to_tensor(x) if isinstance(x, np.ndarray) else x

    with user_code():  # The backend may have no tensor for the type of the user's data.
        return tree.map_structure(convert, data)


def masked(values: np.ndarray, mask: np.ndarray | None) -> Tensor:
    tensor = to_tensor(values.copy())
    set_mask(tensor, None if mask is None else to_tensor(mask))
    return tensor


def _array(x: Tensor | None) -> np.ndarray | None:
    if x is None:
        return None
    array = to_numpy(x)
    return array.astype("float32") if array.dtype.name.endswith("float16") else array


def _dense(x: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(x) if ops.is_tensor(leaf) and is_dense(leaf)]


@user_code()
def build(model: KerasModel, x: Any) -> None:
    if native.has_stateless_steps:  # On JAX a real call would compile each operation by itself.
        dry_runs.dry_run(lambda x: internals.call_as_keras_does(model, x, False), tensors(x))
    else:
        internals.call_as_keras_does(model, tensors(x), False)


def keeps_rows(model: KerasModel, x: Any, rows: int) -> bool:
    """Tell whether the model takes so many rows, and gives as many."""

    def sizes(x: Any) -> set[int]:
        return {y.shape[0] for y in _dense(internals.call_as_keras_does(model, x, False))}

    try:
        with user_code():
            return dry_runs.dry_run(sizes, tensors(x)) == {rows}
    except UserCodeError:
        return False


def heads(model: KerasModel, x: Any) -> list[Head]:
    """Return the head of each output in training."""
    return outputs.model_heads(model, tensors(x), True)


class ForwardRunner:
    """The runner calls one built model as `predict` or `fit` would, on its current weights."""

    def __init__(self, model: KerasModel, record: bool = True, eager: bool = False) -> None:
        self.model, self.eager = model, eager or model.run_eagerly
        self.layers = introspection.user_layers(model) if record else []
        self._programs: dict[Any, tuple[Callable[..., Any], list[Any]]] = {}

    def __call__(
        self,
        x: Any,
        training: bool = False,
        reseed: bool = False,
        perturbations: dict[int, np.ndarray] | None = None,
    ) -> ForwardPass:
        """Make one pass.

        `reseed` draws other random numbers, and each of `perturbations` is added to the output of
        the call with that index.
        """
        x, perturbations = tensors(x), tensors(perturbations or {})
        variables, values = self._state(reseed)
        key = training, tuple(perturbations), tuple(tuple(leaf.shape) for leaf in _dense(x))
        if key not in self._programs:
            facts: list[Any] = []

            # A forward pass changes no trainable weight, even if its layer is frozen.
            steady = {id(v) for v in self.model.weights if v.trainable}
            changing = [v for v in isolation.training_state(self.model) if id(v) not in steady]

            def run(values: Any, x: Any, perturbations: Any) -> Any:
                with snapshots.stateless(changing, list(zip(variables, values, strict=True))):
                    return self._record(x, training, perturbations, facts)

            is_heavy = sum(map(math.prod, key[-1])) > _HEAVY_VALUES
            self._programs[key] = check_support.for_few_calls(run, self.eager, is_heavy), facts
        program, facts = self._programs[key]
        with user_code():
            structure, masks, arrays = tree.map_structure(_array, program(values, x, perturbations))
        *callers, has_added_losses = facts
        made = [LayerRecord(layer, count, *map(arrays.get, keys)) for layer, count, keys in callers]
        return ForwardPass(structure, masks, made, has_added_losses)

    def _state(self, reseed: bool) -> tuple[list[KerasVariable], list[Tensor]]:
        """Return Keras 3's variables, and the values that they have in this pass."""
        own = [v for v in self.model.variables if isinstance(v, keras3.Variable)]
        variables = list({id(v): v for v in [*random_state.shared_states(), *own]}.values())
        return variables, [
            snapshots.read(v) + np.uint8(101)
            if reseed and v.name == "seed_generator_state"
            else v.value
            for v in variables
        ]

    def _record(
        self, x: Any, training: bool, perturbations: dict[int, Tensor], facts: list[Any]
    ) -> Any:
        facts.clear()
        trace = native.current_trace()
        seen: list[tuple[KerasLayer, int, Tensor, Tensor, Tensor]] = []

        def on_call(call: LayerCall) -> Any:
            with hook_code():
                given = _dense(
                    [call.args, {k: v for k, v in call.kwargs.items() if "mask" not in k}]
                )
                masks = _dense([call.kwargs.get("mask"), [get_mask(x) for x in given[:1]]])
            if is_embedding(call.layer) and call.args and given:
                # The ids are clipped, or the framework's error would come before our finding.
                ids = ops.clip(ops.cast(call.args[0], "int32"), 0, call.layer.input_dim - 1)
                call.args = ids, *call.args[1:]
            result = call.run()
            with hook_code():
                # A tensor from inside a loop or a gradient cannot be taken out of it.
                if not given or not (made := _dense(result)) or native.current_trace() is not trace:
                    return result
                y = made[0]
                if len(seen) in perturbations:
                    y = y + ops.cast(perturbations[len(seen)], dtype_of(y))
                    set_mask(y, get_mask(made[0]))
                    result = tree.map_structure(lambda leaf: y if leaf is made[0] else leaf, result)
                seen.append((call.layer, len(given), given[0], y, masks[0] if masks else None))
            return result

        # `check_support.step_afresh` sets a plain `call` on a layer in place of a `tf.function`.
        with record_calls(self.layers, on_call, instance_calls=True):
            result = internals.call_as_keras_does(self.model, x, training)
        # One layer's output is the next one's input, and is copied out only once.
        recorded: dict[int, tuple[int, Tensor]] = {}
        with hook_code():
            for layer, count, x, y, mask in seen:
                parts = x, y, mask, get_mask(y)
                keys = [recorded.setdefault(id(part), (len(recorded), part))[0] for part in parts]
                facts.append((layer, count, keys))
        facts.append(len(self.model.losses) > check_support.count_regularisers(self.model))
        return result, [get_mask(y) for y in tree.flatten(result)], dict(recorded.values())
