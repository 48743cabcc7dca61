"""Labels and lengths are checked in NumPy where that is free, and else on the device."""

from typing import Any

import numpy as np

from safelayers.frameworks import is_concrete, ops, to_numpy, to_tensor
from safelayers.guarding import context


def may_read() -> bool:
    """False in a guarded step that must not wait for the device. Elsewhere a fault waits anyway."""
    step = context.current().step
    return step is None or not step.log.deferred


def on_host(*tensors: Any) -> tuple[Any, list[Any]]:
    """`numpy` and arrays if all the values are at hand, else `ops` and tensors. None stays None.

    For checks of small tensors, where an eager framework spends all its time on dispatch.
    """
    if all(x is None or isinstance(x, np.ndarray) for x in tensors):
        return np, list(tensors)
    if may_read() and all(is_concrete(x) for x in tensors):
        return np, [x if x is None else to_numpy(x) for x in tensors]
    return ops, [x if x is None else to_tensor(x) for x in tensors]


def cast(x: Any, dtype: str) -> Any:
    """A cast that leaves an array on the host."""
    return x.astype(dtype) if isinstance(x, np.ndarray | np.generic) else ops.cast(x, dtype)
