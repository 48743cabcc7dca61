"""Finds, in a rehearsal, the places from which padding may reach a result without its mask.

These are only suspects. Whether it does is for `padding.py` to try, on the real batches.
"""

import contextlib
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from safelayers.frameworks import (
    Tensor,
    get_mask,
    introspection,
    is_dense,
    keras,
    native,
    ops,
    setting,
    tree,
    wrap_method,
)
from safelayers.frameworks.history.node import Node, Op
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, head_of
from safelayers.reading.masked_normalization import normalises_steps

# One call of a layer in a step: the layer's id, and how many of its calls came before.
Turn = tuple[int, int]

_RECURRENT = keras.layers.RNN, keras.layers.Bidirectional
# These take a mask only to hand it on.
_MESSENGERS = keras.layers.TimeDistributed, keras.layers.Lambda
_COUNT = "count"  # stands on a route for an operation to which steps of zeros make a difference
_MOVE_STEPS = {_COUNT, Op.OPAQUE, Op.POOL, Op.RESHAPE, Op.TRANSPOSE, Op.JOIN, Op.SLICE, Op.LINEAR}

trail: ContextVar["MaskTrail | None"] = ContextVar("trail", default=None)


@dataclasses.dataclass(eq=False)
class Suspect:
    """A layer's output, whose padded steps go on with no mask."""

    layer: Any
    turn: Turn
    mask_turn: Turn  # the call whose output has the mask
    loser: str
    squashed: bool  # a softmax or sigmoid, which a loss would go round for its logits
    backwards: bool = False
    users: list[str] = dataclasses.field(default_factory=list)
    # Whether a user counts steps, as a mean does. Elsewhere, padding of 0 is as good as none.
    counted: bool = False

    def used_by(self, user: str, counts: bool) -> None:
        self.users += [] if user in self.users else [user]
        self.counted |= counts


# The suspects that a tensor comes from, and whether its steps still line up with their masks.
_Origins = dict[Suspect, bool]


@dataclasses.dataclass
class _Call:
    layer: Any
    turn: Turn
    inputs: list[tuple[Tensor, bool]]  # and whether each had a mask
    outputs: list[Tensor]
    origins: _Origins = dataclasses.field(default_factory=dict)


def floats(x: Any) -> list[Tensor]:
    return [
        y for y in tree.flatten(x) if ops.is_tensor(y) and is_dense(y) and "float" in str(y.dtype)
    ]


def may_make_mask(layer: Any) -> bool:
    if not introspection.is_built_in(layer):
        return True
    makers = keras.layers.Masking, keras.layers.Lambda
    return isinstance(layer, makers) or getattr(layer, "mask_zero", False)


class Masks:
    """The masks that tensors have had. Keras's attention takes them off its inputs."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}

    def note(self, arguments: Any) -> None:
        masked = ((x, get_mask(x)) for x in floats(arguments))
        self._seen |= {id(x): (x, mask) for x, mask in masked if mask is not None}

    def of(self, x: Tensor) -> Tensor | None:
        return self._seen[id(x)][1] if id(x) in self._seen else get_mask(x)


class MaskTrail:
    def __init__(self) -> None:
        self._masks = Masks()
        self._calls: list[_Call] = []
        self._counts: Counter[int] = Counter()
        self._makers: dict[Hashable, tuple[_Call, Tensor]] = {}
        self._suspects: dict[Hashable, Suspect] = {}
        self.outputs: list[Tensor] = []
        self.scored: list[Tensor] = []

    @contextlib.contextmanager
    def following(self, model: Any) -> Iterator[None]:
        with setting(trail, self), wrap_method(introspection.user_layers(model), _around):
            yield

    def observe(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        turn = id(layer), self._counts[id(layer)]
        self._counts[id(layer)] += 1
        self._masks.note([args, kwargs])
        inputs = [(x, get_mask(x) is not None) for x in floats([args, kwargs])]
        outputs = call(*args, **kwargs)
        self._calls.append(_Call(layer, turn, inputs, floats(outputs)))
        return outputs

    def suspects(self) -> list[Suspect]:
        """Ask once the pass is over, since Keras attaches a mask only after the call."""
        if all(self._masks.of(y) is None for call in self._calls for y in call.outputs):
            return []
        for call in self._calls:
            if introspection.is_library_layer(call.layer) or not introspection.sublayers(
                call.layer
            ):
                self._pass_through(call)
            elif all(self._masks.of(y) is None for y in call.outputs):
                continue  # its own layers and operations tell
            for y in call.outputs:
                node = native.node_of(y)
                for key in id(y), node and node.key:
                    self._makers.setdefault(key, (call, y))
        for y in self.outputs:
            self._sources(y, False)
        for y in self.scored:
            for suspect, lined_up in self._sources(y, self._masks.of(y) is not None)[1].items():
                suspect.used_by("the loss", lined_up or len(y.shape) >= 3)
        return [suspect for suspect in self._suspects.values() if suspect.users]

    def _suspect(self, at: _Call, mask_turn: Turn, loser: str) -> Suspect:
        key = at.turn, loser
        if key not in self._suspects:
            squashed = head_of(at.outputs[0]).kind in SOFTMAX_OR_SIGMOID
            backwards = at.turn != mask_turn and _runs_backwards(at.layer)
            self._suspects[key] = Suspect(at.layer, at.turn, mask_turn, loser, squashed, backwards)
        return self._suspects[key]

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
            origins |= {self._suspect(maker, maker.turn, name): True for maker in masked}
        if spans or takes_mask or not layer.supports_masking or isinstance(layer, _MESSENGERS):
            for suspect in origins:
                suspect.used_by(name, counts)
            in_place = isinstance(layer, _RECURRENT) and not _runs_backwards(layer)
            origins = {s: lined_up and (window or in_place) for s, lined_up in origins.items()}
        if not drops or not any(_has_steps(y, call) for y in call.outputs):
            return
        # A window or an RNN makes new values in the padding, where its input may have had zeros.
        for suspect, lined_up in origins.items():
            renewed = lined_up and window and not suspect.backwards
            heir = self._suspect(call, suspect.mask_turn, suspect.loser) if renewed else suspect
            call.origins[heir] = lined_up
        if masked and isinstance(layer, _RECURRENT):
            call.origins[self._suspect(call, masked[0].turn, name)] = True

    def _sources(self, x: Tensor, has_mask: bool) -> tuple[list[_Call], _Origins]:
        """The calls whose masked output `x` is, but for a cast; and the suspects behind it."""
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
                found = {self._suspect(call, call.turn, after): True}
            moved = bool(route & _MOVE_STEPS)
            for suspect, lined_up in found.items():
                if moved:
                    suspect.used_by("an operation over the steps", _COUNT in route)
                squeezed = route & _MOVE_STEPS == {Op.RESHAPE} and x.shape[1:2] == y.shape[1:2]
                origins[suspect] = lined_up and (not moved or squeezed)
        return masked, origins

    def _nearest_outputs(self, x: Tensor) -> list[tuple[_Call, Tensor, frozenset[Any]]]:
        """The layers' outputs that bare operations made `x` of, and those operations."""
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


def _around(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    current = trail.get()
    return call(*args, **kwargs) if current is None else current.observe(layer, call, args, kwargs)


def _counts_steps(node: Node) -> bool:
    if node.op is Op.SOFTMAX:
        return len(node.shape) > 1 and 1 in [axis % len(node.shape) for axis in node.axes]
    if not node.counts and node.op is not Op.SLICE:
        return False
    source = node.inputs()[0]
    while node.op is Op.DIVIDE and source.op in (Op.RESHAPE, Op.POOL):  # JAX's mean
        reduces, source = source.op is Op.POOL, source.inputs()[0]
        if reduces:
            break
    return len(source.shape) > 2 and source.shape[:2] != node.shape[:2]


def _describe(layer: Any) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def _has_steps(y: Tensor, call: _Call) -> bool:
    return len(y.shape) >= 3 or any((*y.shape, 1) == tuple(x.shape) for x, _ in call.inputs)


def _takes_a_mask(layer: Any) -> bool:
    """Whether this is a ready-made layer that keeps padding out of its results, given a mask."""
    names = inspect.signature(type(layer).call).parameters.keys()
    takes = bool(names & {"mask", "attention_mask"})
    return takes and introspection.is_library_layer(layer) and not isinstance(layer, _MESSENGERS)


def _runs_backwards(layer: Any) -> bool:
    return isinstance(layer, _RECURRENT) and getattr(layer, "forward_layer", layer).go_backwards


def _is_window(layer: Any) -> bool:
    """Whether this is a convolution or pooling that leaves each step where it is."""
    size = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if size is None or not introspection.is_built_in(layer) or isinstance(layer, _RECURRENT):
        return False
    keeps_length = layer.strides[0] == 1 and (layer.padding != "valid" or size[0] == 1)
    return keeps_length and layer.data_format == "channels_last"
