"""Reverse-mode derivatives that can themselves be differentiated, on each framework."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras as keras3
from keras.src.backend.common.stateless_scope import get_stateless_scope

from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, ops, tree
from safelayers.frameworks.tensors import primal

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax
else:
    import torch

# From the cotangents of the outputs to the gradients of the inputs: None where nothing connects.
Pullback = Callable[[Sequence[Tensor]], list[Tensor | None]]


class _Scratch(keras3.StatelessScope):
    """Drops the updates and losses made inside it, but for the draws from seed generators."""

    def __init__(self) -> None:
        super().__init__()
        outer = get_stateless_scope()
        self.state_mapping = {} if outer is None else dict(outer.state_mapping)
        self.seeds: dict[int, Any] = {}

    def add_update(self, update: Any) -> None:
        super().add_update(update)
        if update[0].name == "seed_generator_state":
            self.seeds[id(update[0])] = update


@contextlib.contextmanager
def _no_updates() -> Iterator[None]:
    if LEGACY:
        yield
        return
    with _Scratch() as scratch:
        yield
    for variable, value in scratch.seeds.values():
        variable.assign(primal(value))


def vjp(
    function: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Pullback]:
    """The outputs of `function`, and a pullback that may be called any number of times."""
    with _no_updates():
        return _VJP[FRAMEWORK](function, inputs)


def _on_tensorflow(function: Any, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Pullback]:
    # Copies, so that what `function` captures from outside counts as constant.
    copies = [tf.identity(x) for x in inputs]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(copies)
        outputs = function(copies)

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        gradients = tape.gradient(outputs, copies, list(cotangents))
        return [None if g is None else tf.convert_to_tensor(g) for g in gradients]

    return outputs, pullback


def _on_torch(function: Any, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Pullback]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        copies = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        outputs = function(copies)

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
        if not pairs:
            return [None] * len(copies)
        ends, seeds = zip(*pairs, strict=True)
        return list(
            torch.autograd.grad(ends, copies, seeds, True, differentiable, allow_unused=True)
        )

    return outputs, pullback


def _on_jax(function: Any, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Pullback]:
    reached: set[int] = set()

    def marked(index: int, x: Tensor) -> Tensor:
        """`x`, noting whether a gradient reaches it. JAX would give zeros and say nothing."""

        def backward(_: None, cotangent: Any) -> tuple[Any]:
            if not isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
                reached.add(index)
            return (cotangent,)

        mark = jax.custom_vjp(lambda x: x)
        mark.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
        return mark(x)

    outputs, pull = jax.vjp(lambda xs: function([marked(*p) for p in enumerate(xs)]), list(inputs))

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        (gradients,) = pull(list(cotangents))
        return [g if index in reached else None for index, g in enumerate(gradients)]

    return outputs, pullback


_VJP = {"tensorflow": _on_tensorflow, "jax": _on_jax, "torch": _on_torch}


def stacked(function: Callable[[Tensor], Any], count: int) -> Any:
    """`function` of each row of the identity matrix, stacked on a new first axis."""
    rows = ops.eye(count)
    if FRAMEWORK == "jax" and count > 2:  # unrolled, the trace would grow with the count
        return jax.vmap(function)(rows)
    results = [function(rows[index]) for index in range(count)]
    return tree.map_structure(lambda *parts: ops.stack(parts), *results)
