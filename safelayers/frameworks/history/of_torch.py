"""This module reads the history of a torch tensor from its `grad_fn`.

That history holds no logits, so `CarryLogits` attaches them to their probabilities.
"""

import functools
import re
from typing import Any

import torch

from safelayers.frameworks.config import Tensor
from safelayers.frameworks.history.node import Node, Op, vocabulary

_OPS = vocabulary(
    LEAF="AccumulateGrad Embedding",
    OTHER="Exp Log Softplus Pow Abs",
    LINEAR="Mm Addmm Bmm Baddbmm Mv Addmv Dot Linear Convolution",
    NORMALISE="Rsqrt NativeBatchNorm NativeBatchNormLegit NativeBatchNormLegitNoTraining "
    "NativeLayerNorm NativeGroupNorm CudnnBatchNorm FusedRmsNorm",
    SQRT="Sqrt",
    LOG_SOFTMAX="LogSoftmax",
    SOFTMAX="Softmax",
    SIGMOID="Sigmoid",
    RELU="Relu Hardtanh",
    TANH="Tanh",
    SAME="ToCopy Clone Alias",
    RESHAPE="View UnsafeView ReshapeAlias Squeeze Unsqueeze",
    TRANSPOSE="Permute Transpose T",
    JOIN="Stack Cat",
    SLICE="Slice Select Index IndexSelect Split SplitWithSizes Unbind Gather",
    ADD="Add Sub Rsub Neg",
    MULTIPLY="Mul NativeDropout",
    DIVIDE="Div",
    POOL="Sum Mean Amax Amin Max Min AvgPool AdaptiveAvgPool MaxPool MaxPoolWithIndices Expand "
    "Repeat UpsampleBilinear UpsampleBilinearAa UpsampleNearest UpsampleNearestExact "
    "UpsampleBicubic UpsampleBicubicAa ConstantPadNd ReplicationPad ReflectionPad Flip Cumsum",
    WHERE="Where MaskedFill",
    CLIP="Clamp ClampMin ClampMax Minimum Maximum",
)


def node_of(x: Tensor) -> Node | None:
    return None if x.grad_fn is None else _node(x.grad_fn, x.output_nr)


def _signed(axis: int) -> int:
    return axis - 2**64 if axis >= 2**63 else axis


@functools.cache
def _name(of_class: str) -> str:
    return re.sub(r"Backward\d*|\dD", "", of_class)


def _node(function: Any, index: int) -> Node:
    if function is None:
        return Node(Op.LEAF, None, (), literal=True)
    name = _name(type(function).__name__)
    # The number in `1 - x` has no edge, so one is added for it.
    edges = [*function.next_functions, *[(None, 0)] * (name == "Rsub")]
    node = Node(
        _OPS.get(name, Op.OPAQUE),
        key=(function, index),
        shape=tuple(function._input_metadata[index].shape),
        inputs=lambda: [_node(*edge) for edge in edges],
        counts=name in ("Mean", "Amax", "Amin", "Max", "Min"),
    )
    if node.op is Op.MULTIPLY:
        node.drops = lambda: name == "NativeDropout" or _scales_by_noise(function, node.shape)
    elif node.op in (Op.SOFTMAX, Op.JOIN):
        node.axes = (_signed(function._saved_dim),)
    elif name == "Permute":
        node.axes = tuple(map(_signed, function._saved_dims))
    elif node.op is Op.TRANSPOSE:
        order = list(range(len(node.shape)))
        a, b = (
            (0, -1) if name == "T" else map(_signed, (function._saved_dim0, function._saved_dim1))
        )
        order[a], order[b] = order[b], order[a]
        node.axes = tuple(order)
    return node


def _scales_by_noise(product: Any, shape: tuple[int | None, ...]) -> bool:
    try:
        noise = product._saved_other
    except RuntimeError:  # The backward pass has freed the saved tensors.
        return False
    if not torch.is_tensor(noise) or noise.requires_grad or tuple(noise.shape) != shape:
        return False
    kept = noise[noise != 0]
    return bool(((kept == kept[:1]) & (kept > 1)).all())


_HEADS = ("softmax", "sigmoid")
_MOVES = vocabulary(
    SAME="contiguous clone detach to",
    RESHAPE="reshape view flatten squeeze unsqueeze",
    TRANSPOSE="permute transpose movedim moveaxis swapaxes",
    JOIN="stack cat concatenate",
    SLICE="__getitem__",
)


class CarryLogits(torch.overrides.TorchFunctionMode):
    """This mode keeps logits attached to their probabilities through reshapes and the like."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in _HEADS and args:
            result._keras_logits = args[0]
        elif func.__name__ in _MOVES and args and result is not args[0]:
            joined = isinstance(args[0], (list, tuple))
            logits = [getattr(x, "_keras_logits", None) for x in (args[0] if joined else args[:1])]
            if all(x is not None for x in logits):
                result._keras_logits = func(
                    logits if joined else logits[0], *args[1:], **(kwargs or {})
                )
        return result


class KeepHistory(torch.overrides.TorchFunctionMode):
    """This mode gives even frozen layers a `grad_fn`, and protects BatchNorm's statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in ("matmul", "linear", "einsum", "embedding") or name.startswith("conv"):
            args = [tracked(argument) for argument in args]
        elif name == "batch_norm":
            args = [x.clone() if torch.is_tensor(x) else x for x in args]
        elif name in ("add", "to", "reshape"):  # A frozen bias would pass for a plain number.
            args = [tracked(x) if isinstance(x, torch.nn.Parameter) else x for x in args]
        return func(*args, **(kwargs or {}))


def tracked(x: Any) -> Any:
    untracked = torch.is_tensor(x) and x.is_floating_point() and not x.requires_grad
    return x.detach().requires_grad_() if untracked else x
