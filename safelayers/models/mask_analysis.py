"""This module finds, in a dry run, where padding may reach a result without its mask.

Whether it really does is for `mask_gradients.py` to test, on the real batches.
"""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

from safelayers.frameworks import (
    KerasLayer,
    Tensor,
    get_mask,
    introspection,
    is_dense,
    keras,
    native,
    ops,
    tree,
)
from safelayers.frameworks.history.node import Node, Op
from safelayers.frameworks.tensors import attached_logits
from safelayers.guarding.hook_errors import hook_code
from safelayers.guarding.layer_calls import CallKey, LayerCall
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, head_of
from safelayers.reading.masked_normalization import normalises_steps

_RECURRENT = keras.layers.RNN, keras.layers.Bidirectional
# These take a mask only to hand it on.
_PASS_MASK_ON = keras.layers.TimeDistributed, keras.layers.Lambda
_COUNT = "count"  # On a route, this marks an operation whose result steps of zeros would change.
_MOVE_STEPS = {_COUNT, Op.OPAQUE, Op.POOL, Op.RESHAPE, Op.TRANSPOSE, Op.JOIN, Op.SLICE, Op.LINEAR}


@dataclasses.dataclass(eq=False)
class LostMask:
    """This is a layer's output whose padded steps go on with no mask."""

    layer: KerasLayer
    call_key: CallKey
    mask_call_key: CallKey  # This is the call whose output has the mask.
    lost_at: str
    is_probability: bool  # A loss would bypass a softmax or a sigmoid to read its logits.
    backwards: bool = False
    users: list[str] = dataclasses.field(default_factory=list)
    # This says whether a user counts steps, as a mean does. If none does, padding of 0 is harmless.
    counted: bool = False

    def used_by(self, user: str, counts: bool) -> None:
        self.users += [] if user in self.users else [user]
        self.counted |= counts


# This maps each lost mask behind a tensor to whether the tensor's steps still line up with it.
_Origins = dict[LostMask, bool]


@dataclasses.dataclass
class _Call:
    layer: KerasLayer
    call_key: CallKey
    inputs: list[tuple[Tensor, bool]]  # The flag says whether the input had a mask.
    outputs: list[Tensor]
    origins: _Origins = dataclasses.field(default_factory=dict)


def floats(x: Any) -> list[Tensor]:
    return [
        y for y in tree.flatten(x) if ops.is_tensor(y) and is_dense(y) and "float" in str(y.dtype)
    ]


def may_make_mask(layer: KerasLayer) -> bool:
    if not introspection.is_built_in(layer):
        return True
    makers = keras.layers.Masking, keras.layers.Lambda
    return isinstance(layer, makers) or getattr(layer, "mask_zero", False)


class MaskCache:
    """This remembers the masks of tensors, since Keras's attention takes them off its inputs."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}

    def note(self, arguments: Any) -> None:
        masked = ((x, get_mask(x)) for x in floats(arguments))
        self._seen |= {id(x): (x, mask) for x, mask in masked if mask is not None}

    def of(self, x: Tensor) -> Tensor | None:
        return self._seen[id(x)][1] if id(x) in self._seen else get_mask(x)


class MaskAnalysis:
    def __init__(self) -> None:
        self._masks = MaskCache()
        self._calls: list[_Call] = []
        self._makers: dict[Hashable, tuple[_Call, Tensor]] = {}
        self._candidates: dict[Hashable, LostMask] = {}
        self.outputs: list[Tensor] = []
        self.scored: list[Tensor] = []

    def on_call(self, call: LayerCall) -> Any:
        with hook_code():
            self._masks.note([call.args, call.kwargs])
            inputs = [(x, get_mask(x) is not None) for x in floats([call.args, call.kwargs])]
        outputs = call.run()
        with hook_code():
            self._calls.append(_Call(call.layer, call.key, inputs, floats(outputs)))
        return outputs

    def gap(self) -> str | None:
        """Say where padding went out of sight, if it did. Call this after `lost_masks`.

        A tensor that is computed eagerly on TensorFlow or JAX has no history, so nothing shows what
        a bare operation makes of it.
        """
        seen = [*(x for call in self._calls for x, _ in call.inputs), *self.outputs, *self.scored]
        used = set(map(id, seen))
        for call in self._calls:
            for y in call.outputs[:1]:
                has_padding = call.origins or self._masks.of(y) is not None
                if has_padding and id(y) not in used and native.node_of(y) is None:
                    layer = _describe(call.layer)
                    return f"its code needs real values, which hides what follows {layer}"
        return None

    def lost_masks(self) -> list[LostMask]:
        """Return the places where padding goes on without its mask and is used.

        Call this once the pass is over, since Keras attaches a mask only after a layer's call.
        """
        if all(self._masks.of(y) is None for call in self._calls for y in call.outputs):
            return []
        for call in self._calls:
            if introspection.is_library_layer(call.layer) or not introspection.sublayers(
                call.layer
            ):
                self._pass_through(call)
            elif all(self._masks.of(y) is None for y in call.outputs):
                continue  # The calls of its sublayers and its operations show what happens.
            for y in call.outputs:
                node = native.node_of(y)
                for key in id(y), node and node.key:
                    self._makers.setdefault(key, (call, y))
        for y in self.outputs:
            self._sources(y, False)
        for y in self.scored:
            for candidate, lined_up in self._sources(y, self._masks.of(y) is not None)[1].items():
                candidate.used_by("the loss", lined_up or len(y.shape) >= 3)
        return [candidate for candidate in self._candidates.values() if candidate.users]

    def _candidate(self, at: _Call, mask_call_key: CallKey, lost_at: str) -> LostMask:
        key = at.call_key, lost_at
        if key not in self._candidates:
            is_probability = head_of(at.outputs[0]).kind in SOFTMAX_OR_SIGMOID
            is_probability |= attached_logits(at.outputs[0]) is not None
            backwards = at.call_key != mask_call_key and _runs_backwards(at.layer)
            self._candidates[key] = LostMask(
                at.layer, at.call_key, mask_call_key, lost_at, is_probability, backwards
            )
        return self._candidates[key]

    def _pass_through(self, call: _Call) -> None:
        layer, name = call.layer, _describe(call.layer)
        masked: list[_Call] = []
        origins: _Origins = {}
        for x, has_mask in call.inputs:
            makers, more = self._sources(x, has_mask)
            masked, origins = masked + makers, origins | more
        drops = all(self._masks.of(y) is None for y in call.outputs)
        takes_mask, window = _takes_a_mask(layer), _is_window(layer)
        counts = takes_mask or (introspection.is_built_in(layer) and hasattr(layer, "pool_size"))
        counts = counts or (introspection.is_built_in(layer) and hasattr(layer, "keepdims"))
        if not introspection.is_library_layer(layer) or isinstance(layer, keras.layers.Lambda):
            routes = (route for y in call.outputs for *_, route in self._nearest_outputs(y))
            counts = any(_COUNT in route for route in routes)
        spans = normalises_steps(layer, call.outputs)
        counts |= spans
        if spans or (drops and not takes_mask):
            origins |= {self._candidate(maker, maker.call_key, name): True for maker in masked}
        if spans or takes_mask or not layer.supports_masking or isinstance(layer, _PASS_MASK_ON):
            for candidate in origins:
                candidate.used_by(name, counts)
            in_place = isinstance(layer, _RECURRENT) and not _runs_backwards(layer)
            origins = {s: lined_up and (window or in_place) for s, lined_up in origins.items()}
        if not drops or not any(_has_steps(y, call) for y in call.outputs):
            return
        # A window or an RNN makes new values in the padding, where its input may have had zeros.
        for candidate, lined_up in origins.items():
            renewed = lined_up and window and not candidate.backwards
            successor = (
                self._candidate(call, candidate.mask_call_key, candidate.lost_at)
                if renewed
                else candidate
            )
            call.origins[successor] = lined_up
        if masked and isinstance(layer, _RECURRENT):
            call.origins[self._candidate(call, masked[0].call_key, name)] = True

    def _sources(self, x: Tensor, has_mask: bool) -> tuple[list[_Call], _Origins]:
        """Return the calls whose masked output reaches `x` with its mask, and the lost masks."""
        masked: list[_Call] = []
        origins: _Origins = {}
        for call, y, route in self._nearest_outputs(x):
            if self._masks.of(y) is None:
                found = call.origins
            elif has_mask or route <= {Op.SAME}:
                masked.append(call)
                continue
            else:
                after = f"an operation after {_describe(call.layer)}"
                found = {self._candidate(call, call.call_key, after): True}
            moved = bool(route & _MOVE_STEPS)
            for candidate, lined_up in found.items():
                if moved:
                    candidate.used_by("an operation over the steps", _COUNT in route)
                squeezed = route & _MOVE_STEPS == {Op.RESHAPE} and x.shape[1:2] == y.shape[1:2]
                origins[candidate] = lined_up and (not moved or squeezed)
        return masked, origins

    def _nearest_outputs(self, x: Tensor) -> list[tuple[_Call, Tensor, frozenset[Any]]]:
        """Return the layer outputs that `x` was made from, each with the operations between."""
        if id(x) in self._makers:
            return [(*self._makers[id(x)], frozenset())]
        root = native.node_of(x)
        pending, seen, found = [(root, frozenset[Any]())] if root else [], set(), []
        while pending:
            node, route = pending.pop()
            if node.key is None or node.key in seen:
                continue
            seen.add(node.key)
            if node.key in self._makers:
                found.append((*self._makers[node.key], route))
            else:
                route |= {node.op, _COUNT} if _counts_steps(node) else {node.op}
                pending += [(below, route) for below in node.inputs()]
        return found


def _counts_steps(node: Node) -> bool:
    if node.op is Op.SOFTMAX:
        return len(node.shape) > 1 and 1 in [axis % len(node.shape) for axis in node.axes]
    if not node.counts and node.op is not Op.SLICE:
        return False
    source = node.inputs()[0]
    while node.op is Op.DIVIDE and source.op in (Op.RESHAPE, Op.POOL):
        # JAX computes a mean as a sum and a division.
        reduces, source = source.op is Op.POOL, source.inputs()[0]
        if reduces:
            break
    return len(source.shape) > 2 and source.shape[:2] != node.shape[:2]


def _describe(layer: KerasLayer) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def _has_steps(y: Tensor, call: _Call) -> bool:
    return len(y.shape) >= 3 or any((*y.shape, 1) == tuple(x.shape) for x, _ in call.inputs)


def _takes_a_mask(layer: KerasLayer) -> bool:
    """Return whether this is a library layer that uses a mask to ignore padding."""
    names = inspect.signature(type(layer).call).parameters.keys()
    takes = bool(names & {"mask", "attention_mask"})
    return takes and introspection.is_library_layer(layer) and not isinstance(layer, _PASS_MASK_ON)


def _runs_backwards(layer: KerasLayer) -> bool:
    return isinstance(layer, _RECURRENT) and getattr(layer, "forward_layer", layer).go_backwards


def _is_window(layer: KerasLayer) -> bool:
    """Return whether this is a convolution or pooling that leaves each step where it is."""
    size = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if size is None or not introspection.is_built_in(layer) or isinstance(layer, _RECURRENT):
        return False
    keeps_length = layer.strides[0] == 1 and (layer.padding != "valid" or size[0] == 1)
    return keeps_length and layer.data_format == "channels_last"
