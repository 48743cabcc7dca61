"""This module offers `keras.ops` on torch, and sends the commonest cases straight to torch.

With nothing compiled, a step pays for each operation's Python: Keras spends 10 to 50 microseconds
on conversions and dtype rules, where torch needs 3. Each shortcut takes only arguments for which
those rules change nothing, and gives None for all others. None makes a tensor from nothing, since
only Keras knows on which device that belongs.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras as keras3
import torch
from keras.src.backend.common.global_state import get_global_attribute

from safelayers.frameworks.config import Tensor

_DTYPES: dict[Any, Any] = {"float32": torch.float32, "int32": torch.int32, "bool": torch.bool}
_DTYPES |= {dtype: dtype for dtype in _DTYPES.values()}


@functools.cache
def _default_device() -> torch.device:
    """Return the device on which Keras puts tensors. An import must not start CUDA to find it."""
    return keras3.ops.zeros(()).device


def _plain(x: Any, dtype: Any = None) -> bool:
    return type(x) is torch.Tensor and dtype in (None, x.dtype) and x.device == _default_device()


def _float(x: Any) -> bool:
    return _plain(x, torch.float32)


def _alike(a: Any, b: Any) -> bool:
    if type(b) is float:
        return _float(a)
    return _plain(a) and a.dtype in _DTYPES and _plain(b, a.dtype)


def _reduction(name: str, *dtypes: Any) -> Callable[..., Tensor | None]:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor | None:
        if (
            not _plain(x)
            or x.dtype not in dtypes
            or axis in ((), [])
            or (axis is None and keepdims)
        ):
            return None
        result = getattr(x, name)() if axis is None else getattr(x, name)(axis, keepdims)
        return result if result.dtype is x.dtype else result.to(x.dtype)

    return reduce


def _cast(x: Any, dtype: Any) -> Tensor | None:
    return x.to(_DTYPES[dtype]) if dtype in _DTYPES and _plain(x) else None


def _convert(x: Any, dtype: Any = None, sparse: Any = None) -> Tensor | None:
    if isinstance(x, keras3.Variable):
        x = x.value
        return x if dtype is None and x.dtype is torch.float32 else None
    return x if dtype is None and not sparse and _plain(x) and x.dtype in _DTYPES else None


def _where(condition: Any, a: Any = None, b: Any = None) -> Tensor | None:
    fit = _plain(condition, torch.bool) and (_alike(a, b) or _alike(b, a))
    return torch.where(condition, a, b) if fit else None


def _full_like(x: Any, value: Any, dtype: Any = None) -> Tensor | None:
    return torch.full_like(x, value) if type(value) is float and _float(x) and not dtype else None


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def made(x: Any, dtype: Any = None) -> Tensor | None:
        known = _plain(x) and x.dtype in _DTYPES and (dtype is None or dtype in _DTYPES)
        return make(x, dtype=_DTYPES.get(dtype)) if known else None

    return made


_SHORTCUTS: dict[str, Callable[..., Tensor | None]] = {
    "all": _reduction("all", torch.bool),
    "any": _reduction("any", torch.bool),
    "sum": _reduction("sum", torch.float32, torch.int32),
    "min": lambda x, *more, **rest: (
        x.amin() if _float(x) and x.numel() and not more and not rest else None
    ),
    "argmax": lambda x, axis=None, **rest: x.argmax(axis).int() if _float(x) and not rest else None,
    "abs": lambda x: x.abs() if _float(x) else None,
    "reshape": lambda x, shape: x.reshape(shape) if _plain(x) and type(shape) is tuple else None,
    "stack": lambda xs, axis=0: (
        torch.stack(xs, axis) if type(xs) is list and all(map(_float, xs)) else None
    ),
    "matmul": lambda a, b: a @ b if _float(a) and _float(b) else None,
    "cast": _cast,
    "convert_to_tensor": _convert,
    "equal": lambda a, b: a == b if _alike(a, b) else None,
    "exp": lambda x: x.exp() if _float(x) else None,
    "log": lambda x: x.log() if _float(x) else None,
    "isnan": lambda x: x.isnan() if _float(x) else None,
    # torch's own `isfinite` takes four steps.
    "isfinite": lambda x: x.abs() < torch.inf if _float(x) else None,
    "stop_gradient": lambda x: x.detach() if _plain(x) else None,
    "where": _where,
    "full_like": _full_like,
    "ones_like": _like(torch.ones_like),
    "zeros_like": _like(torch.zeros_like),
}


class Operations:
    def __getattr__(self, name: str) -> Any:
        general, shortcut = getattr(keras3.ops, name), _SHORTCUTS.get(name)

        def operation(*args: Any, **kwargs: Any) -> Any:
            # A shortcut would ignore `keras.device`, and would save nothing under a compiler.
            elsewhere = torch.compiler.is_compiling() or get_global_attribute("torch_device")
            result = None if elsewhere else shortcut(*args, **kwargs)  # type: ignore[misc]
            return general(*args, **kwargs) if result is None else result

        vars(self)[name] = general if shortcut is None else operation
        return vars(self)[name]
