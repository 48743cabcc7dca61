"""CTC checks its labels and lengths in NumPy where that is free, and else on the device."""

from typing import Any

import numpy as np

from safelayers.frameworks import is_concrete, ops, to_numpy, to_tensor
from safelayers.guarding import context


def may_read() -> bool:
    """Return whether values may be read, which a deferred step forbids since it must not wait."""
    step = context.current().step
    return step is None or not step.log.deferred


def on_host(*tensors: Any) -> tuple[Any, list[Any]]:
    """Return `numpy` and arrays if all values are at hand, or else `ops` and tensors.

    None stays None. This suits checks of small tensors, on which an eager framework would spend
    all its time on dispatch.
    """
    if all(x is None or isinstance(x, np.ndarray) for x in tensors):
        return np, list(tensors)
    if may_read() and all(is_concrete(x) for x in tensors):
        return np, [x if x is None else to_numpy(x) for x in tensors]
    return ops, [x if x is None else to_tensor(x) for x in tensors]


def cast(x: Any, dtype: str) -> Any:
    """Cast an array or a tensor. An array stays on the host."""
    return x.astype(dtype) if isinstance(x, np.ndarray | np.generic) else ops.cast(x, dtype)
