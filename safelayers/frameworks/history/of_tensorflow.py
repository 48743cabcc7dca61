"""This module reads the history of a tensor in a TensorFlow graph. An eager tensor has none."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_constant_value

from safelayers.frameworks.config import Tensor
from safelayers.frameworks.history.node import Node, Op, vocabulary

_OPS = vocabulary(
    LEAF="Placeholder Const ReadVariableOp ResourceGather Fill ZerosLike OnesLike",
    OTHER="Exp Log Softplus Square Abs Pow",
    LINEAR="MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative "
    "Conv2DBackpropInput Conv3DBackpropInputV2 SparseTensorDenseMatMul",
    NORMALISE="Rsqrt FusedBatchNormV3",
    SQRT="Sqrt",
    LOG_SOFTMAX="LogSoftmax",
    SOFTMAX="Softmax",
    SIGMOID="Sigmoid",
    RELU="Relu Relu6",
    TANH="Tanh",
    SAME="Identity Cast StopGradient EnsureShape CheckNumerics",
    RESHAPE="Reshape Squeeze ExpandDims",
    TRANSPOSE="Transpose",
    JOIN="Pack ConcatV2",
    SLICE="StridedSlice Slice Split SplitV Unpack GatherV2",
    ADD="Add AddV2 AddN Sub BiasAdd Neg",
    MULTIPLY="Mul MulNoNan",
    DIVIDE="RealDiv DivNoNan",
    POOL="Sum Mean Max Min AvgPool AvgPool3D MaxPool MaxPool3D ResizeBilinear ResizeBicubic "
    "ResizeNearestNeighbor ResizeArea ScaleAndTranslate Tile BroadcastTo Pad PadV2 MirrorPad "
    "BatchToSpaceND DepthToSpace ReverseV2 Cumsum",
    WHERE="Select SelectV2",
    MAXIMUM="Maximum",
    CLIP="Minimum ClipByValue",
)
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def node_of(x: Tensor) -> Node | None:
    return _node(x, None) if tf.is_symbolic_tensor(x) else None


class _Call:
    """This is a call of a nested function, whose tensors can be made again in the calling graph."""

    def __init__(self, op: Any, caller: "_Call | None") -> None:
        self.op, self.caller = op, caller
        self.body = op.graph._get_function(op.get_attr("f").name).graph
        self.arguments = {x.ref(): y for x, y in zip(self.body.inputs, op.inputs, strict=True)}
        self.made: dict[Any, Tensor] = {}

    def remake(self, x: Tensor) -> Tensor:
        if x.ref() in self.arguments:
            return _reach(self.arguments[x.ref()], self.caller)
        if x.ref() not in self.made:
            if x.op.type != "ReadVariableOp" and x.op.op_def.is_stateful:
                raise LookupError(x.op.type)  # A second run would give other values.
            self.made[x.ref()] = _apply(x, [self.remake(y) for y in x.op.inputs])
        return self.made[x.ref()]


def _reach(x: Tensor, call: _Call | None) -> Tensor:
    return x if call is None else call.remake(x)


def _apply(x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Apply the operation that made `x` to other inputs, in a way that a gradient tape sees."""
    op = x.op
    if op.type == "Const":
        return tf.constant(tf.get_static_value(x), x.dtype)
    remaining, arguments, inferred = list(inputs), {}, set()
    for argument in op.op_def.input_arg:
        inferred |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
        if argument.number_attr:
            size = op.get_attr(argument.number_attr)
            arguments[argument.name], remaining = remaining[:size], remaining[size:]
        else:
            arguments[argument.name] = remaining.pop(0)
    settings = {a.name: op.get_attr(a.name) for a in op.op_def.attr if a.name not in inferred}
    result = getattr(tf.raw_ops, op.type)(**arguments, **settings)
    return result[x.value_index] if isinstance(result, (list, tuple)) else result


def _node(x: Tensor, call: _Call | None) -> Node:
    op = x.op
    if op.type in _CALLS:
        inner = _Call(op, call)
        return _node(inner.body.outputs[x.value_index], inner)
    if call is not None and x.ref() in call.arguments:
        return _node(call.arguments[x.ref()], call.caller)

    def tensor() -> Tensor | None:
        try:
            return _reach(x, call)
        except LookupError:
            return None

    def redo(values: Sequence[Tensor]) -> Tensor:
        if op.type == "Cast":
            return values[0]
        fresh = iter(values)
        return _apply(
            x, [next(fresh) if y.dtype.is_floating else _reach(y, call) for y in op.inputs]
        )

    floats = [y for y in op.inputs if y.dtype.is_floating]
    node = Node(
        _OPS.get(op.type, Op.OPAQUE) if floats or op.type in _OPS else Op.LEAF,
        key=(x.ref(), call and call.op),
        shape=tuple(x.shape) if x.shape.rank is not None else (None,),
        inputs=functools.cache(lambda: [_node(y, call) for y in floats]),
        tensor=tensor,
        redo=redo,
        literal=op.type in ("Const", "Fill", "ZerosLike", "OnesLike"),
        counts=op.type in ("Mean", "Max", "Min"),
    )
    if op.type == "Const" and x.shape.rank == 0 and tf.get_static_value(x) == 0:
        node.op = Op.ZERO
    elif op.type == "Softmax":
        node.axes = (-1,)
    elif op.type == "Pack":
        node.axes = (op.get_attr("axis"),)
    elif op.type in ("Transpose", "ConcatV2"):
        axes = smart_constant_value(op.inputs[-1])
        node.axes = () if axes is None else tuple(map(int, np.ravel(axes)))
    return node
