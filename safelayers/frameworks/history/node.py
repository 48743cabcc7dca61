"""One operation in the history of a tensor, in terms that every framework can give."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence

from safelayers.frameworks.config import Tensor


class Op(enum.Enum):
    LEAF = enum.auto()  # an input, a weight or a constant
    ZERO = enum.auto()
    OPAQUE = enum.auto()  # nothing is known, as of a loop's result
    OTHER = enum.auto()  # an elementwise function that is none of those below

    LINEAR = enum.auto()  # a matmul or a convolution
    NORMALISE = enum.auto()  # a fused normalisation, or the rsqrt of one
    SQRT = enum.auto()
    LOG_SOFTMAX = enum.auto()
    SOFTMAX = enum.auto()
    SIGMOID = enum.auto()
    RELU = enum.auto()
    TANH = enum.auto()

    # These only move values about.
    SAME = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    JOIN = enum.auto()
    SLICE = enum.auto()

    ADD = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    POOL = enum.auto()  # a reduction, pooling, resizing or padding
    WHERE = enum.auto()
    MAXIMUM = enum.auto()
    CLIP = enum.auto()


MOVES = frozenset({Op.SAME, Op.RESHAPE, Op.TRANSPOSE, Op.JOIN, Op.SLICE})


def vocabulary(**names: str) -> dict[str, Op]:
    """A framework's names for each `Op`, as a table from name to `Op`."""
    return {name: Op[op] for op, group in names.items() for name in group.split()}


@dataclasses.dataclass
class Node:
    op: Op
    key: Hashable
    shape: tuple[int | None, ...]
    inputs: Callable[[], Sequence["Node"]] = tuple  # the float ones
    # The tensor itself, with its gradient intact, or None if that is out of reach.
    tensor: Callable[[], Tensor | None] = lambda: None
    # For a move: the same move, applied to other inputs.
    redo: Callable[[Sequence[Tensor]], Tensor] | None = None
    # A softmax's axis, the axis of a join, or a transposition's order.
    axes: tuple[int, ...] = ()
    literal: bool = False  # of a leaf: written in the code, and so no weight
    counts: bool = False  # of a reduction: a mean or an extreme, which zeros would change
    # For a product: whether its other factor is Dropout's noise.
    drops: Callable[[], bool] = lambda: False
