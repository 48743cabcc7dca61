"""A forward pass that changes nothing and tells what each layer took and gave."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras as keras3
import numpy as np

from safelayers.checks import isolation
from safelayers.checks.layer_kinds import looks_up_ids
from safelayers.checks.user_code import UserCodeError, hook_code, user_code
from safelayers.frameworks import (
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
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.reading import outputs
from safelayers.reading.head_inference import Head


@dataclasses.dataclass
class Call:
    """One call of a layer: its first input and first output, and their masks."""

    layer: Any
    inputs: int  # how many tensors it was given
    x: Any
    y: Any
    x_mask: Any
    y_mask: Any


@dataclasses.dataclass
class Pass:
    """All in NumPy. The calls are in the order in which they ended."""

    structure: Any  # the outputs, nested as the model gave them
    masks: list[Any]
    calls: list[Call]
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


def _array(x: Any) -> Any:
    if x is None:
        return None
    array = to_numpy(x)
    return array.astype("float32") if array.dtype.name.endswith("float16") else array


def _dense(x: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(x) if ops.is_tensor(leaf) and is_dense(leaf)]


@user_code()
def build(model: Any, x: Any) -> None:
    if native.steps == "function":  # there each operation by itself would be compiled
        dry_runs.dry_run(lambda x: internals.call_as_keras_does(model, x, False), tensors(x))
    else:
        internals.call_as_keras_does(model, tensors(x), False)


def keeps_rows(model: Any, x: Any, rows: int) -> bool:
    """Whether the model takes so many rows, and gives as many."""

    def sizes(x: Any) -> set[int]:
        return {y.shape[0] for y in _dense(internals.call_as_keras_does(model, x, False))}

    try:
        with user_code():
            return dry_runs.dry_run(sizes, tensors(x)) == {rows}
    except UserCodeError:
        return False


def heads(model: Any, x: Any) -> list[Head]:
    """What each output is made of in training."""
    return outputs.model_heads(model, tensors(x), True)


class Forward:
    """Runs one built model as `predict` or `fit` would call it, on its current weights."""

    def __init__(self, model: Any, record: bool = True, eager: bool = False) -> None:
        self.model, self.eager = model, eager or model.run_eagerly
        self.layers = introspection.user_layers(model) if record else []
        self._programs: dict[Any, tuple[Callable[..., Any], list[Any]]] = {}

    def __call__(
        self,
        x: Any,
        training: bool = False,
        reseed: bool = False,
        nudges: dict[int, np.ndarray] | None = None,
    ) -> Pass:
        """`reseed` draws other random numbers. `nudges` are added to the outputs of those calls."""
        x, nudges = tensors(x), tensors(nudges or {})
        variables, values = self._state(reseed)
        key = training, tuple(nudges), tuple(tuple(leaf.shape) for leaf in _dense(x))
        if key not in self._programs:
            facts: list[Any] = []

            steady = {id(v) for v in self.model.weights if v.trainable}  # be their layer frozen
            changing = [v for v in isolation.training_state(self.model) if id(v) not in steady]

            def run(values: Any, x: Any, nudges: Any) -> Any:
                with snapshots.stateless(changing, list(zip(variables, values, strict=True))):
                    return self._record(x, training, nudges, facts)

            self._programs[key] = check_support.for_few_calls(run, self.eager), facts
        program, facts = self._programs[key]
        with user_code():
            structure, masks, arrays = tree.map_structure(_array, program(values, x, nudges))
        *callers, has_added_losses = facts
        made = [Call(layer, count, *map(arrays.get, keys)) for layer, count, keys in callers]
        return Pass(structure, masks, made, has_added_losses)

    def _state(self, reseed: bool) -> tuple[list[Any], list[Any]]:
        """Keras 3's variables, and the values that they have in this pass."""
        own = [v for v in self.model.variables if isinstance(v, keras3.Variable)]
        variables = list({id(v): v for v in [*random_state.shared_states(), *own]}.values())
        return variables, [
            snapshots.read(v) + np.uint8(101)
            if reseed and v.name == "seed_generator_state"
            else v.value
            for v in variables
        ]

    def _record(self, x: Any, training: bool, nudges: dict[int, Tensor], facts: list[Any]) -> Any:
        facts.clear()
        trace = native.current_trace()
        seen: list[tuple[Any, int, Tensor, Tensor, Tensor]] = []

        def on_call(call: LayerCall) -> Any:
            with hook_code():
                given = _dense(
                    [call.args, {k: v for k, v in call.kwargs.items() if "mask" not in k}]
                )
                masks = _dense([call.kwargs.get("mask"), [get_mask(x) for x in given[:1]]])
            if looks_up_ids(call.layer) and call.args and given:
                # The ids are clipped, or the framework's error would come before our finding.
                ids = ops.clip(ops.cast(call.args[0], "int32"), 0, call.layer.input_dim - 1)
                call.args = ids, *call.args[1:]
            result = call.run()
            with hook_code():
                # A tensor from inside a loop or a gradient cannot be taken out of it.
                if not given or not (made := _dense(result)) or native.current_trace() is not trace:
                    return result
                y = made[0]
                if len(seen) in nudges:
                    y = y + ops.cast(nudges[len(seen)], dtype_of(y))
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
