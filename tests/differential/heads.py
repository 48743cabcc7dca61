"""The last operations of an output: a head that gives scores, a tail, and an ending."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tests.differential import pieces, tasks
from tests.differential.pieces import Apply, Block, layers, merged
from tests.support import ops


def pooling(kind):
    return layers.GlobalAveragePooling2D() if kind == "image" else layers.GlobalAveragePooling1D()


def _branches(kit, merge, count, units, activation=None):
    return [Block(merged, merge, *(kit.dense(units, activation) for _ in range(count)))]


def _pooled(kit, units, kind, activation=None):
    if kind == "image":
        return [kit.convolution(layers.Conv2D, units, 1, activation=activation), pooling(kind)]
    return [kit.dense(units, activation), pooling(kind)]


@dataclasses.dataclass(frozen=True)
class Head:
    """`make(kit, units, kind, activation)` gives the layers."""

    make: Callable
    pools: bool = False
    only_for: tuple[str, ...] | None = None  # the activations, if it gives probabilities
    provable: bool = True  # else the program has to state `from_logits`
    odds: float = 1


def _stochastic_matrix(kit, units, kind, activation):
    width = units if activation == "softmax" else 3
    matrix = np.random.default_rng(0).uniform(0.2, 1, (width, units))
    matrix /= matrix.sum(axis=int(activation == "softmax"), keepdims=True)

    def mix(p):
        return ops.matmul(p, ops.cast(ops.convert_to_tensor(matrix.astype("float32")), p.dtype))

    return [kit.dense(width, activation), Apply(mix)]


def _cosine(x):
    """Of each unit with the first axis, moved to [0, 1]."""
    return (x / ops.sqrt(ops.square(x) + 1) + 1) / 2


def _clipped(p):
    return ops.clip(p, 0.05, 0.95)


BOTH = ("softmax", "sigmoid")
HEADS = {
    "dense": Head(lambda kit, units, *_: [kit.dense(units)], odds=6),
    "pooled": Head(lambda kit, units, kind, _: _pooled(kit, units, kind), pools=True, odds=5),
    "average": Head(lambda kit, units, *_: _branches(kit, layers.Average(), 3, units), odds=2),
    "sum": Head(lambda kit, units, *_: _branches(kit, layers.Add(), 2, units)),
    "activated": Head(
        lambda kit, units, _, activation: [kit.dense(units, activation)], only_for=BOTH, odds=3
    ),
    "ensemble": Head(
        lambda kit, units, _, activation: _branches(kit, layers.Average(), 2, units, activation),
        only_for=BOTH,
    ),
    "pooled_probabilities": Head(_pooled, pools=True, only_for=BOTH),
    "stochastic_matrix": Head(_stochastic_matrix, only_for=BOTH, provable=False),
    "product": Head(
        lambda kit, units, *_: _branches(kit, layers.Multiply(), 2, units, "sigmoid"),
        only_for=("sigmoid",),
    ),
    "clipped": Head(
        lambda kit, units, *_: [kit.dense(units, "sigmoid"), Apply(_clipped)], only_for=("sigmoid",)
    ),
    "cosine": Head(
        lambda kit, units, *_: [kit.dense(units), Apply(_cosine)],
        only_for=("sigmoid",),
        provable=False,
    ),
}


@dataclasses.dataclass(frozen=True)
class Tail:
    make: Callable
    saturates: bool = False
    only_for: tuple[str | None, ...] = (*BOTH, None)
    odds: float = 1


def _temperature(z):
    return z / 0.07


def _soft_cap(z):
    return 30 * ops.tanh(z / 30)


def _far_apart(z):
    offsets = np.array([20, -20, 0, 0], "float32")[: z.shape[-1]]
    return z + ops.cast(ops.convert_to_tensor(offsets), z.dtype)


TAILS = {
    "temperature": Tail(lambda kit: Apply(_temperature), saturates=True, odds=2),
    "soft_cap": Tail(lambda kit: Apply(_soft_cap), odds=2),
    "gain": Tail(lambda kit: pieces.Gain()),
    "far_apart": Tail(lambda kit: Apply(_far_apart), saturates=True, only_for=BOTH),
    "log_softmax": Tail(lambda kit: Apply(ops.log_softmax), only_for=("softmax",)),
    "layer_norm": Tail(lambda kit: layers.LayerNormalization(epsilon=0.1), only_for=("softmax",)),
}


def saturates(tail):
    return any(TAILS[name].saturates for name in tail)


def leaves_out_activation(output, ours):
    """A stock loss clips or rounds what is near 0 or 1, so there it is given the logits."""
    inexact = saturates(output.tail) or output.half_precision or output.task == "ctc"
    return output.ending == "activation" and inexact and not (ours and output.our_loss)


def gives_logits(output, ours):
    return output.ending == "logits" or leaves_out_activation(output, ours)


def make(output, kit, kind):
    task = tasks.TASKS[output.task]
    stack = HEADS[output.head].make(kit, task.units, kind, task.activation)
    stack += [TAILS[name].make(kit) for name in output.tail]
    if output.ending == "activation" and not leaves_out_activation(output, kit.ours):
        stack.append(layers.Activation(task.activation))
    return stack
