"""This module infers what kind of numbers a tensor holds, from the operations that made it."""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Sequence

from safelayers.frameworks import Tensor, native, to_float
from safelayers.frameworks.history.node import MOVES, Node, Op

_MAX_DEPTH = 150
# Behind a matmul only probabilities matter, and they are near. The rest is the whole network.
_DEPTH_BEHIND_PRODUCT = 10


class Kind(enum.Enum):
    UNKNOWN = "unknown"
    CONSTANT = "constant"  # This is made of inputs and weights by no layer that tells anything.
    LOGITS = "logits"
    NORMALISED = "normalised"  # These are logits whatever they are then multiplied by.
    PRODUCT = "product"  # A matmul with no bias gives logits, unless a plain number is then added.
    BLEND = "blend"  # Sigmoids times weights are logits only once a bias is added.
    # A softmax times weights is like a blend, but the bias may be 0 and frozen.
    MIXTURE = "mixture"
    BIASED_MIXTURE = "biased mixture"
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    # These are made of softmaxes or sigmoids, but are not one themselves.
    PROBABILITIES = "probabilities"
    DROPPED = "dropped"  # These are probabilities that went through Dropout.
    RELU = "ReLU"
    TANH = "tanh"


SOFTMAX_OR_SIGMOID = (Kind.SOFTMAX, Kind.SIGMOID)
_PROBABILITIES = {*SOFTMAX_OR_SIGMOID, Kind.PROBABILITIES}
_LOGITS = {Kind.LOGITS, Kind.NORMALISED, Kind.PRODUCT, Kind.BIASED_MIXTURE}
# Some kinds serve only the walk. This maps each to the kind that is reported.
_PLAIN = dict.fromkeys(_LOGITS, Kind.LOGITS)
_PLAIN |= dict.fromkeys((Kind.CONSTANT, Kind.BLEND, Kind.MIXTURE), Kind.UNKNOWN)
_DECISIVE = {
    Op.LEAF: Kind.CONSTANT,
    Op.ZERO: Kind.CONSTANT,
    Op.OPAQUE: Kind.UNKNOWN,
    Op.NORMALISE: Kind.NORMALISED,
    Op.LOG_SOFTMAX: Kind.LOGITS,
    Op.RELU: Kind.RELU,
    Op.TANH: Kind.TANH,
}


@dataclasses.dataclass(frozen=True)
class Head:
    kind: Kind = Kind.UNKNOWN
    # A softmax has its axis, from 0 (None once a reshape has split or merged it), and its size.
    axis: int | None = None
    units: int | None = None
    # For a softmax or sigmoid, these give what went into it, and those logits in the output's
    # layout.
    source: Callable[[], Kind] = lambda: Kind.UNKNOWN
    logits: Callable[[], Tensor | None] = lambda: None
    # For logits, this tells whether rows that sum to 1 would be no accident.
    doubtful: bool = False
    # For logits, this tells whether a bias or a logarithm rules out that they are bounded.
    biased: bool = False
    loose: bool = False  # This tells whether an eager step must carry those logits to keep them.

    @property
    def is_single_unit_softmax(self) -> bool:
        return self.kind is Kind.SOFTMAX and self.units == 1


def head_of(x: Tensor) -> Head:
    try:
        node = native.node_of(x)
        return Head() if node is None else _read_all(node)
    except (AttributeError, LookupError, TypeError):
        # A release has moved a private name. The values decide, or ask for `from_logits`.
        return Head()


def _read_all(root: Node) -> Head:
    known: dict[Hashable, Head] = {}

    def head_of(node: Node, depth: int) -> Head:
        if depth == 0:
            return Head()
        depth = min(depth, _DEPTH_BEHIND_PRODUCT) if node.op is Op.LINEAR else depth
        key = node.key, min(depth, _DEPTH_BEHIND_PRODUCT)
        if key not in known:
            known[key] = _read(node, lambda below: head_of(below, depth - 1))
        return known[key]

    head = head_of(root, _MAX_DEPTH)
    if head.kind not in _PLAIN:
        return head
    doubtful, biased = head.kind is Kind.BIASED_MIXTURE, head.kind is Kind.LOGITS
    return Head(_PLAIN[head.kind], doubtful=doubtful, biased=biased)


def _read(node: Node, head_of: Callable[[Node], Head]) -> Head:
    if node.op in _DECISIVE:
        return Head(_DECISIVE[node.op])
    inputs = node.inputs()
    if node.op in (Op.SOFTMAX, Op.SIGMOID):
        return _softmax_or_sigmoid_head(node, inputs[0], head_of)
    if node.op is Op.LINEAR:
        return Head(_linear_kind(inputs, [head_of(x).kind for x in inputs]))
    heads = [head_of(x) for x in inputs]
    if node.op in MOVES and len({head.kind for head in heads}) == 1:
        return _moved_head(node, inputs, heads)
    return Head(_combined_kind(node, inputs, [head.kind for head in heads], head_of))


def _linear_kind(inputs: Sequence[Node], kinds: list[Kind]) -> Kind:
    """Return the kind of a matmul or convolution.

    Weights that sum to 1 would keep probabilities so.
    """
    if set(kinds) <= _PROBABILITIES:
        return Kind.PROBABILITIES
    biased = sum(not x.literal for x in inputs) > 2  # A third input is the bias, which torch fuses.
    if {Kind.SOFTMAX, Kind.MIXTURE} & set(kinds) and not set(kinds) & _LOGITS:
        return Kind.BIASED_MIXTURE if biased else Kind.MIXTURE
    if biased:
        return Kind.LOGITS
    blends = set(kinds) & {*_PROBABILITIES, Kind.BLEND} and Kind.CONSTANT in kinds
    return Kind.BLEND if blends else Kind.PRODUCT


def _is_number(node: Node) -> bool:
    while node.op in (Op.SAME, Op.RESHAPE, Op.POOL) and node.inputs():
        node = node.inputs()[0]
    return node.literal


def _softmax_or_sigmoid_head(node: Node, below: Node, head_of: Callable[[Node], Head]) -> Head:
    # This is lazy, since an eager step would otherwise walk there every time.
    def source() -> Kind:
        kind = head_of(below).kind
        return _PLAIN.get(kind, kind)

    def logits() -> Tensor | None:
        tensor = below.tensor()
        return None if tensor is None else to_float(tensor)

    if node.op is Op.SIGMOID:
        return Head(Kind.SIGMOID, source=source, logits=logits)
    if len(node.axes) != 1:
        return Head(Kind.SOFTMAX, source=source)
    axis = node.axes[0] % len(node.shape)
    return Head(Kind.SOFTMAX, axis, node.shape[axis], source, logits)


def _moved_head(node: Node, inputs: Sequence[Node], heads: Sequence[Head]) -> Head:
    head = heads[0]
    if head.kind not in SOFTMAX_OR_SIGMOID:
        return head

    def logits() -> Tensor | None:
        parts = [part.logits() for part in heads]
        return None if node.redo is None or any(x is None for x in parts) else node.redo(parts)

    if head.axis is None:
        return dataclasses.replace(head, logits=logits)
    axis = _axis_after(node, inputs[0].shape, head.axis)
    if axis is None and node.op is not Op.RESHAPE:
        return Head(Kind.PROBABILITIES)  # This is part of a softmax, or several side by side.
    return dataclasses.replace(head, axis=axis, logits=logits)


def _axis_after(node: Node, before: tuple[int | None, ...], axis: int) -> int | None:
    """Return where a move puts an axis, or None if the axis does not come through whole."""
    after = node.shape
    if node.op is Op.SAME:
        return axis
    if node.op is Op.TRANSPOSE:
        return [a % len(after) for a in node.axes].index(axis) if node.axes else None
    if node.op is Op.JOIN:
        if not node.axes:
            return None
        joint = node.axes[0] % len(after)
        if len(after) > len(before):
            return axis + (joint <= axis)
        return None if joint == axis and len(node.inputs()) > 1 else axis
    if node.op is Op.SLICE:
        moved = axis + len(after) - len(before)
        return moved if moved >= 0 and after[moved:] == before[axis:] else None

    def stride(sizes: Sequence[int | None]) -> tuple[int, bool]:
        return math.prod(size for size in sizes if size is not None), None in sizes

    for moved in reversed(range(len(after))):
        if after[moved] == before[axis] and stride(after[moved + 1 :]) == stride(
            before[axis + 1 :]
        ):
            return moved
    return None


def _combined_kind(
    node: Node, inputs: Sequence[Node], kinds: list[Kind], head_of: Callable[[Node], Head]
) -> Kind:
    """Return the kind of a sum, product, pooling, selection or clipping."""
    informative = set(kinds) - {Kind.CONSTANT}
    if not informative:
        return Kind.CONSTANT
    if node.op is Op.DIVIDE and inputs[-1].op is Op.SQRT:
        return Kind.NORMALISED
    if node.op in (Op.OTHER, Op.SQRT):
        return Kind.UNKNOWN
    if node.op is Op.MULTIPLY and Kind.NORMALISED in informative:
        return Kind.NORMALISED
    if node.op in (Op.MULTIPLY, Op.DIVIDE) and informative == {Kind.TANH} and len(set(kinds)) == 2:
        return Kind.PRODUCT  # These are logits that are capped softly.
    if node.op is Op.ADD and informative & {*_LOGITS, Kind.BLEND, Kind.MIXTURE}:
        return _sum_kind(inputs, kinds)
    if informative <= _PROBABILITIES:
        return Kind.DROPPED if _is_dropout(node, head_of) else Kind.PROBABILITIES
    if node.op is Op.MAXIMUM and informative <= _LOGITS and any(x.op is Op.ZERO for x in inputs):
        return Kind.RELU
    if node.op in (Op.MAXIMUM, Op.CLIP):
        return Kind.UNKNOWN
    if informative <= _LOGITS:
        ratio = node.op is Op.DIVIDE and kinds[-1] is not Kind.CONSTANT
        squared = node.op is Op.MULTIPLY and kinds.count(Kind.PRODUCT) > 1
        if ratio or squared:
            return Kind.UNKNOWN
        if informative == {Kind.BIASED_MIXTURE}:
            return Kind.BIASED_MIXTURE
        return Kind.PRODUCT if informative <= {Kind.PRODUCT, Kind.NORMALISED} else Kind.LOGITS
    if informative == {Kind.RELU} and node.drops():
        return Kind.RELU
    if len(informative) == 1 and node.op in (Op.POOL, Op.WHERE):
        return informative.pop()
    return Kind.UNKNOWN


def _sum_kind(inputs: Sequence[Node], kinds: list[Kind]) -> Kind:
    """Return the kind of a sum.

    A bias makes logits. A plain number may not: `(cosine + 1) / 2` is a probability.
    """
    constants = [x for x, kind in zip(inputs, kinds, strict=True) if kind is Kind.CONSTANT]
    if Kind.LOGITS in kinds or Kind.BIASED_MIXTURE in kinds:
        return Kind.LOGITS
    if not all(map(_is_number, constants)):
        return Kind.BIASED_MIXTURE if Kind.MIXTURE in kinds else Kind.LOGITS
    if len(kinds) == 1:  # A sum of one term is a negation.
        return kinds[0]
    return Kind.UNKNOWN if constants or not set(kinds) & _LOGITS else Kind.LOGITS


def _is_dropout(node: Node, head_of: Callable[[Node], Head]) -> bool:
    """Tell whether this is `where(keep, p / rate, 0)`, with `p` straight from a softmax
    or sigmoid.
    """
    if node.op is not Op.WHERE:
        return node.drops()
    for kept in node.inputs():
        while kept.op is Op.SAME and kept.inputs():
            kept = kept.inputs()[0]
        if kept.op in (Op.DIVIDE, Op.MULTIPLY):
            kinds = [head_of(x).kind for x in kept.inputs()]
            if kinds[0] in SOFTMAX_OR_SIGMOID and set(kinds[1:]) <= {Kind.CONSTANT}:
                return True
    return False
