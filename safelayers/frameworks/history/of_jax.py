"""This module reads the history of a JAX tracer under `jit`.

Under `grad`, a tracer is a value with a tangent, and each has a history of its own. The two are
walked in step, so that the logits behind a softmax come back with their gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from safelayers.frameworks.config import Tensor
from safelayers.frameworks.history.node import MOVES, Node, Op, vocabulary

_OPS = vocabulary(
    OTHER="exp log log1p square integer_pow abs pow",
    LINEAR="dot_general conv_general_dilated",
    NORMALISE="rsqrt",
    SQRT="sqrt",
    SIGMOID="logistic",
    TANH="tanh",
    SAME="convert_element_type copy copy_p stop_gradient sharding_constraint device_put",
    RESHAPE="reshape squeeze broadcast_in_dim",
    TRANSPOSE="transpose",
    JOIN="concatenate stack",
    SLICE="slice dynamic_slice gather split unstack",
    ADD="add add_any sub neg",
    MULTIPLY="mul",
    DIVIDE="div",
    POOL="reduce_sum reduce_max reduce_min reduce_window reduce_window_sum reduce_window_max "
    "pad rev cumsum tile",
    WHERE="select_n",
    MAXIMUM="max",
    CLIP="min clamp",
)
# These functions are read whole, since their insides mislead: a resizing is made of matmuls.
_FUNCTIONS = vocabulary(LOG_SOFTMAX="log_softmax", POOL="_resize", RELU="relu relu6")


@dataclasses.dataclass
class _Value:
    """This pairs a value, a tracer or one inside a nested jaxpr, with the equation that made it."""

    key: Any
    aval: Any
    equation: Any = None
    index: int = 0
    inputs: Any = tuple
    tracer: Any = None
    number: Any = None  # Only a scalar literal has a number.

    @property
    def primitive(self) -> str | None:
        return self.equation and self.equation.primitive.name


def _traced(x: Any) -> _Value:
    if hasattr(x, "recipe"):
        return _by_recipe(x)
    if not hasattr(x, "parent"):
        return _by_frame(x)
    if (equation := x.parent) is None:
        return _Value(id(x), x.aval, tracer=x, number=_scalar(getattr(x.val, "val", None)))
    index = next(i for i, var in enumerate(equation.outvars) if var is x.val)
    return _Value(id(x), x.aval, equation, index, lambda: map(_traced, equation.in_tracers), x)


def _by_recipe(x: Any) -> _Value:
    """Read a tangent of JAX before 0.7, whose recipe keeps even the calls marked as inline."""
    if not hasattr(recipe := x.recipe, "in_tracers"):
        return _Value(id(x), x.aval, tracer=x)
    index = next(i for i, output in enumerate(recipe.out_tracer_refs) if output() is x)
    value = _Value(id(x), x.aval, recipe, index, lambda: map(_traced, recipe.in_tracers), x)
    while value.equation is not None and value.equation.params.get("inline"):
        value = _inside(value, value.equation.params["jaxpr"].jaxpr)
    return dataclasses.replace(value, tracer=x)


def _by_frame(x: Any) -> _Value:
    """Read a tracer of an older JAX, in which only the trace as a whole knows the equations."""
    frame: Any = getattr(getattr(x, "_trace", None), "frame", None)
    if not hasattr(frame, "tracer_to_var"):
        return _Value(id(x), jax.core.get_aval(x), tracer=x)
    makers = {id(var): (e, i) for e in frame.eqns for i, var in enumerate(e.outvars)}
    tracers = {id(frame.tracer_to_var[id(tracer)]): tracer for tracer in frame.tracers}

    def value(var: Any) -> _Value:
        if id(var) in makers:
            equation, index = makers[id(var)]
            inputs = functools.partial(map, value, equation.invars)
            return _Value(id(var), var.aval, equation, index, inputs, tracers.get(id(var)))
        literal = var.val if hasattr(var, "val") else frame.constvar_to_val.get(var)
        number = None if isinstance(literal, jax.core.Tracer) else _scalar(literal)
        return _Value(id(var), var.aval, tracer=tracers.get(id(var), literal), number=number)

    return value(frame.tracer_to_var[id(x)])


def _scalar(literal: Any) -> Any:
    return None if literal is None or np.ndim(literal) else np.asarray(literal).item()


def _inside(call: _Value, jaxpr: Any) -> _Value:
    """Return the result of a nested call, as its body computes it."""
    arguments = dict(zip(jaxpr.invars, call.inputs(), strict=True))
    makers = {var: (e, i) for e in jaxpr.eqns for i, var in enumerate(e.outvars)}

    def value(var: Any) -> _Value:
        key = (call.key, id(var))
        if isinstance(var, jax.extend.core.Literal):
            return _Value(key, var.aval, number=_scalar(var.val))
        if var in arguments:
            return arguments[var]
        if var not in makers:
            return _Value(key, var.aval)
        equation, index = makers[var]
        return _Value(key, var.aval, equation, index, lambda: map(value, equation.invars))

    return value(jaxpr.outvars[call.index])


def _operand(value: _Value | None, *primitives: str) -> _Value | None:
    """Follow first operands back through these primitives. Return None if another is on the way."""
    for primitive in primitives:
        if value is None or value.primitive != primitive:
            return None
        value = next(iter(value.inputs()))
    return value


def _as_softmax(value: _Value) -> tuple[_Value, tuple[int, ...]] | None:
    """Return the logits and axes if `value` is `exp(z - max(z)) / sum(exp(z - max(z)))`."""
    logits = _operand(value, "div", "exp", "sub")
    if logits is None:
        return None
    powers, total = value.inputs()
    while total.primitive in ("broadcast_in_dim", "convert_element_type"):
        (total,) = total.inputs()
    if total.primitive != "reduce_sum":
        return None
    (summed,) = total.inputs()
    if (_operand(summed, "convert_element_type") or summed).key != powers.key:
        return None
    return logits, tuple(total.equation.params["axes"])


def _tangent_behind_softmax(tangent: _Value) -> _Value | None:
    """Return the tangent `dz` of the logits, given the tangent of their softmax.

    From JAX 0.12 the latter is `p (dz - sum(p dz))`. Before, it follows each operation.
    """
    if tangent.primitive == "mul":
        return _operand(list(tangent.inputs())[1], "sub")
    return _operand(tangent, "add_any", "div", "mul")


def _tangent_behind_sigmoid(tangent: _Value) -> _Value | None:
    """Return the tangent of the logits, given the tangent of their sigmoid.

    From JAX 0.12 the call of `sigmoid` stays whole, and takes that tangent last.
    """
    if tangent.primitive == "vjp_node[jit]" and tangent.equation.params.get("name") == "sigmoid":
        return list(tangent.inputs())[-1]
    return _operand(tangent, "mul")


def _is_mean(total: _Value, divisor: _Value) -> bool:
    total = _operand(total, "broadcast_in_dim") or total
    summed = _operand(total, "reduce_sum")
    return summed is not None and divisor.number == summed.aval.size / max(total.aval.size, 1)


# Each enclosing derivative, the innermost first, has its tracer and its tangent at this value.
_Tangents = list[tuple[Any, _Value | None]]


def node_of(x: Tensor) -> Node | None:
    tangents: _Tangents = []
    while isinstance(x, jax.core.Tracer) and hasattr(x, "tangent"):
        tangent = x.tangent
        tangents.append((x, _traced(tangent) if isinstance(tangent, jax.core.Tracer) else None))
        x = x.primal
    return _node(_traced(x), tangents) if isinstance(x, jax.core.Tracer) else None


def _is_float(value: _Value) -> bool:
    return jax.numpy.issubdtype(value.aval.dtype, jax.numpy.floating)


def _node(value: _Value, tangents: _Tangents) -> Node:
    def tensor() -> Tensor | None:
        x = value.tracer
        for outer, tangent in reversed(tangents):
            if x is None or tangent is None or tangent.aval.shape != value.aval.shape:
                return None
            x = type(outer)(outer._trace, x, tangent.tracer)
        return x

    cast = _operand(value, "convert_element_type")
    if cast is not None and cast.number is not None:
        # A literal may be cast, as the 1 in `x + 1` is.
        value = dataclasses.replace(value, equation=None, number=cast.number)
    op = Op.ZERO if value.number == 0 else Op.LEAF
    node = Node(op, value.key, value.aval.shape, tensor=tensor, literal=value.number is not None)
    if value.equation is None:
        return node
    name, params = value.primitive, value.equation.params
    lost: _Tangents = [(outer, None) for outer, _ in tangents]

    body = params.get("jaxpr", params.get("call_jaxpr"))
    if body is not None and name != "scan" and params.get("name") not in _FUNCTIONS:
        result = _inside(value, getattr(body, "jaxpr", body))
        # A softmax has this form from JAX 0.12.
        is_softmax = name == "custom_jvp_call" and _as_softmax(result)
        inner = _node(result, tangents if is_softmax else lost)
        return dataclasses.replace(node, op=Op.SAME, inputs=lambda: [inner], redo=lambda x: x[0])

    def behind(logits: _Value, undo: Callable[[_Value], _Value | None]) -> Sequence[Node]:
        return [_node(logits, [(outer, t and undo(t)) for outer, t in tangents])]

    if softmax := _as_softmax(value):
        node.op, node.axes = Op.SOFTMAX, softmax[1]
        node.inputs = lambda: behind(softmax[0], _tangent_behind_softmax)
        return node
    operands = list(value.inputs())
    node.op = _OPS.get(name or "") or _FUNCTIONS.get(params.get("name", ""), Op.OPAQUE)
    if node.op is Op.SIGMOID:
        node.inputs = lambda: behind(operands[0], _tangent_behind_sigmoid)
        return node
    if name == "broadcast_in_dim" and operands[0].aval.size != value.aval.size:
        node.op = Op.POOL

    def follow(position: int) -> _Tangents:
        if node.op not in MOVES:
            return lost
        # The tangent of a move is the same move of the tangent.
        return [
            (outer, list(t.inputs())[position] if t and t.primitive == name else None)
            for outer, t in tangents
        ]

    def redo(values: Sequence[Tensor]) -> Tensor:
        if name == "convert_element_type":
            return values[0]
        fresh = iter(values)
        arguments = [next(fresh) if _is_float(x) else x.tracer for x in operands]
        result = value.equation.primitive.bind(*arguments, **params)
        return result[value.index] if value.equation.primitive.multiple_results else result

    node.inputs = functools.cache(
        lambda: [_node(x, follow(i)) for i, x in enumerate(operands) if _is_float(x)]
    )
    if all(_is_float(x) or x.tracer is not None for x in operands):
        node.redo = redo
    node.counts = name in ("reduce_max", "reduce_min") or (name == "div" and _is_mean(*operands))
    if node.op is Op.TRANSPOSE:
        node.axes = tuple(params["permutation"])
    elif node.op is Op.JOIN:
        node.axes = (params.get("dimension", params.get("axis")),)
    return node
