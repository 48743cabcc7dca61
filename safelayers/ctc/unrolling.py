"""This module makes several steps in each trip of a loop.

On a GPU each trip launches a kernel to count, one to store each output, and often one to copy the
state. Steps that share a trip share those.
"""

from collections.abc import Callable
from typing import Any

from safelayers.frameworks import Tensor, Tensors, native, ops


def rounded_up(size: Any, unit: int) -> Any:
    """Return the least multiple of `unit` that is at least `size`, which may be a tensor."""
    return (size + unit - 1) // unit * unit


def unrolled_scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    state: Tensors,
    inputs: Tensors,
    count: int,
    reverse: bool = False,
) -> tuple[Tensors, Tensors]:
    """Do as `native.scan` does, with `count` steps in a trip. It must divide the inputs' length."""
    order = -1 if reverse else 1

    def trip(state: Tensors, group: Tensors) -> tuple[Tensors, Tensors]:
        rows = []
        for n in range(count)[::order]:
            state, outputs = step(state, [x[n] for x in group])
            rows.append(outputs)
        return state, [ops.stack(list(x)) for x in zip(*rows[::order], strict=True)]

    def grouped(x: Tensor) -> Tensor:
        length, *rest = ops.shape(x)
        return ops.reshape(x, (length // count, count, *rest))

    def joined(x: Tensor) -> Tensor:
        trips, _, *rest = ops.shape(x)
        return ops.reshape(x, (trips * count, *rest))

    state, outputs = native.scan(trip, state, list(map(grouped, inputs)), reverse)
    return state, list(map(joined, outputs))
