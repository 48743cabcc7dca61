"""A node is one operation in the history of a tensor, in terms that every framework can give."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence

from safelayers.frameworks.config import Tensor


class Op(enum.Enum):
    LEAF = enum.auto()  # A leaf is an input, a weight or a constant.
    ZERO = enum.auto()
    OPAQUE = enum.auto()  # Nothing is known of such a value, as of a loop's result.
    OTHER = enum.auto()  # This is any elementwise function that is not listed below.

    LINEAR = enum.auto()  # This is a matmul or a convolution.
    NORMALISE = enum.auto()  # This is a fused normalisation, or the rsqrt of one.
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
    POOL = enum.auto()  # This is a reduction, pooling, resizing or padding.
    WHERE = enum.auto()
    MAXIMUM = enum.auto()
    CLIP = enum.auto()


MOVES = frozenset({Op.SAME, Op.RESHAPE, Op.TRANSPOSE, Op.JOIN, Op.SLICE})


def vocabulary(**names: str) -> dict[str, Op]:
    """Return a table from a framework's names to `Op`s, given the names for each `Op`."""
    return {name: Op[op] for op, group in names.items() for name in group.split()}


@dataclasses.dataclass
class Node:
    op: Op
    key: Hashable
    shape: tuple[int | None, ...]
    inputs: Callable[[], Sequence["Node"]] = tuple  # Only the float inputs are listed.
    # This returns the tensor itself, with its gradient intact, or None if that is out of reach.
    tensor: Callable[[], Tensor | None] = lambda: None
    # For an operation that only moves values, this applies the same move to other inputs.
    redo: Callable[[Sequence[Tensor]], Tensor] | None = None
    # This holds a softmax's axis, the axis of a join, or a transposition's order.
    axes: tuple[int, ...] = ()
    literal: bool = False  # A literal leaf is written in the code, and so is no weight.
    # A reduction counts if added zeros would change it, as they change a mean.
    counts: bool = False
    # For a product, this returns whether its other factor is Dropout's noise.
    drops: Callable[[], bool] = lambda: False
