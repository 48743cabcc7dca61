"""These derivatives for inputs are per sample, and can be nested and trained through."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    dtype_of,
    get_mask,
    internals,
    native,
    ops,
    restore_weights_on_error,
    set_mask,
    to_float,
    to_tensor,
    tree,
)
from safelayers.guarding import context
from safelayers.models import training_flag
from safelayers.reading.broadcasting import fits

# These scales are tried on a backward pass in float16, where a small gradient would round to 0.
_SCALES = (2.0**7, 2.0**15, 2.0**23)
_FLOAT16_MAX = 65504


def as_tensors(x: Any) -> Any:
    """Return `x` as a structure of tensors. A list of plain numbers becomes one tensor."""
    if not tree.is_nested(x) or (
        isinstance(x, (list, tuple)) and all(isinstance(v, numbers.Number) for v in tree.flatten(x))
    ):
        return x if x is None or ops.is_tensor(x) else to_tensor(x)
    if isinstance(x, dict):
        return {key: as_tensors(value) for key, value in x.items()}
    parts = [as_tensors(part) for part in x]
    return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)


class Linearization:
    """This computes `then(f(x))` once, and can then pull cotangents back to `x` many times."""

    def __init__(
        self, owner: str, f: Callable[[Any], Any], x: Any, then: Callable[[Any], Any] = lambda y: y
    ) -> None:
        self.owner, self.x = owner, as_tensors(x)
        self.leaves = tree.flatten(self.x)
        for leaf in self.leaves:
            if "float" not in dtype_of(leaf):
                raise SafeLayersError(
                    f"{owner} got an input of dtype {dtype_of(leaf)}, and integers have no "
                    'gradient. Cast it, ops.cast(x, "float32"); for token ids, differentiate with '
                    "respect to their embeddings; keep other integer inputs inside the function.",
                    "not_differentiable",
                )
        self.has_inner_derivative = self.half = False
        if (tell_enclosing := context.current().on_inner_derivative) is not None:
            tell_enclosing()

        def on_inner_derivative() -> None:
            self.has_inner_derivative = True

        def run(widened: list[Tensor]) -> tuple[list[Tensor], None]:
            inputs = [ops.cast(a, b.dtype) for a, b in zip(widened, self.leaves, strict=True)]
            for copy, leaf in zip(inputs, self.leaves, strict=True):
                set_mask(copy, get_mask(leaf))
            with (
                context.updated(on_inner_derivative=on_inner_derivative),
                training_flag.for_input_gradients() as layers,
            ):
                y = f(self.pack(inputs))
            dtypes = [layer.compute_dtype for layer in layers] + [*map(dtype_of, inputs)]
            self.half = "float16" in dtypes
            y = then(y)
            self.layout = tree.map_structure(lambda _: 0, y)
            return [self._differentiable(output) for output in tree.flatten(y)], None

        with internals.no_updates() as seeds:
            self.outputs, _, self._pullback = native.vjp(run, list(map(to_float, self.leaves)))
        for variable, value in seeds:
            variable.assign(native.primal(value))

    def _differentiable(self, output: Any) -> Tensor:
        if not ops.is_tensor(output) or "float" not in dtype_of(output):
            what = dtype_of(output) if ops.is_tensor(output) else type(output).__name__
            raise SafeLayersError(
                f"{self.owner} got a function that returns {what}, which does not depend on x in "
                "a way that has a gradient. Return a float tensor, computed with keras.ops.",
                "not_differentiable",
            )
        return output

    def pack(self, leaves: Sequence[Tensor]) -> Any:
        return tree.pack_sequence_as(self.x, list(leaves))

    def sample_size(self, y: Tensor) -> int:
        """Return how many values `y` has for each sample."""
        for leaf in self.leaves:
            if not len(y.shape) or not fits(tuple(y.shape)[:1], tuple(leaf.shape)[:1]):
                raise SafeLayersError(
                    f"{self.owner} works per sample, but an input has shape {tuple(leaf.shape)} "
                    f"and the output {tuple(y.shape)}. Keep the batch axis first in both: return "
                    "one value a sample for gradient, or several for jacobian.",
                    "shape_mismatch",
                )
        if None in tuple(y.shape)[1:]:
            raise SafeLayersError(
                f"{self.owner} needs the size of one sample, but a shape is {tuple(y.shape)}. "
                "Pad to a fixed size, or reduce the output to one value a sample.",
                "shape_mismatch",
            )
        return math.prod(tuple(y.shape)[1:])

    def pull(self, index: int = 0, weights: Tensor | None = None) -> list[Tensor]:
        """Return one output's gradient for each leaf of `x`.

        `weights` weigh the output's values.
        """
        y = self.outputs[index]
        cotangent = ops.ones_like(y)
        if weights is not None:
            cotangent = cotangent * ops.reshape(ops.cast(weights, y.dtype), tuple(y.shape)[1:])

        def scaled(scale: Any) -> list[Tensor]:
            cotangents = [ops.zeros_like(output) for output in self.outputs]
            cotangents[index] = cotangent if scale is None else cotangent * _like(scale, y)
            return self._connected(self._pullback(cotangents))

        if not self.half:
            return scaled(None)
        # Find each sample's largest scale that does not overflow, whatever the other samples need.
        kept = min(len(y.shape), 1)
        scale = ops.ones(tuple(ops.shape(y))[:kept], "float32")
        for trial in (s for s in _SCALES if s < _FLOAT16_MAX or dtype_of(y) != "float16"):
            gradients = scaled(ops.convert_to_tensor(trial, "float32"))
            finite = [ops.all(ops.isfinite(g), tuple(range(kept, len(g.shape)))) for g in gradients]
            scale = ops.where(ops.all(ops.stack(finite), 0), trial, scale)
        return [g / _like(scale, g) for g in scaled(scale)]

    def _connected(self, gradients: list[Tensor | None]) -> list[Tensor]:
        missing = [index for index, g in enumerate(gradients) if g is None]
        # A derivative that is constant, as a linear function's is, has a true derivative of 0.
        if missing and not self.has_inner_derivative:
            path = tree.flatten_with_path(self.x)[missing[0]][0]
            name = "x" + "".join(f"[{key!r}]" for key in path)
            raise SafeLayersError(
                f"{self.owner} got a function whose output does not depend on {name}. Compute it "
                "from the function's own argument, not from a tensor outside, with no "
                "stop_gradient, argmax, integer cast or NumPy on the way.",
                "not_differentiable",
            )
        return [
            ops.zeros_like(to_float(leaf)) if g is None else g
            for g, leaf in zip(gradients, self.leaves, strict=True)
        ]


def _like(scale: Tensor, x: Tensor) -> Tensor:
    """Reshape and cast a scalar, or one value a sample, so that it broadcasts against `x`."""
    if len(scale.shape):
        scale = ops.reshape(scale, (-1,) + (1,) * (len(x.shape) - 1))
    return ops.cast(scale, x.dtype)


@restore_weights_on_error()
def gradient(f: Callable[[Any], Tensor], x: Any) -> Any:
    """The gradient of each sample's output with respect to that sample.

    `x` is a float tensor `(B, ...)` or a nested structure of them, and the result is shaped
    like it. `f(x)` is `(B,)` or `(B, 1)`. Inside `f`, BatchNorm uses its moving statistics.

    Examples:
        >>> slope = gradient(lambda x: ops.sum(x**2, axis=-1), [[1.0, 2.0]])
        >>> ops.convert_to_numpy(slope).tolist()
        [[2.0, 4.0]]
    """
    linear = Linearization("gradient", f, x)
    shapes = [tuple(y.shape) for y in linear.outputs]
    if len(shapes) != 1 or set(shapes[0][1:]) - {1}:
        raise SafeLayersError(
            f"gradient wants one output a sample, but the function gives {shapes}. "
            "Use jacobian for several, or pick one: lambda x: f(x)[:, 0]",
            "shape_mismatch",
        )
    linear.sample_size(linear.outputs[0])
    return linear.pack(linear.pull())


@restore_weights_on_error()
def jacobian(f: Callable[[Any], Any], x: Any) -> Any:
    """Each sample's Jacobian: `(B, *output, *input)` for `x` of shape `(B, *input)`.

    A nested `x` gives a structure like it, for each output. It costs a backward pass for each
    value of one sample's output.

    Examples:
        >>> tuple(jacobian(keras.layers.Dense(3), np.ones((5, 2), "float32")).shape)
        (5, 3, 2)
    """
    return _jacobian(Linearization("jacobian", f, x))


def _jacobian(linear: Linearization) -> Any:
    def of_output(index: int, y: Tensor) -> Any:
        rows = native.stacked(lambda row: linear.pull(index, row), linear.sample_size(y))
        return linear.pack(
            [
                ops.reshape(ops.moveaxis(g, 0, 1), (*ops.shape(y), *tuple(ops.shape(g))[2:]))
                for g in rows
            ]
        )

    return tree.pack_sequence_as(linear.layout, [of_output(*p) for p in enumerate(linear.outputs)])


@restore_weights_on_error()
def laplacian(f: Callable[[Any], Tensor], x: Any) -> Tensor:
    """The sum of each sample's unmixed second derivatives, in the shape of `f(x)`.

    It costs a backward pass for each pair of an input value and an output value of one sample.

    Examples:
        >>> ops.convert_to_numpy(laplacian(lambda x: ops.sum(x**2, axis=-1), [[1.0, 2.0]])).tolist()
        [4.0]
    """
    shapes = []

    def first_derivatives(x: Any) -> list[Tensor]:
        first = Linearization("laplacian", f, x)
        if len(first.outputs) != 1:
            raise SafeLayersError(
                f"laplacian wants one output tensor, but the function gives {len(first.outputs)}. "
                "Pick one, or concatenate them.",
                "shape_mismatch",
            )
        shapes.append(tuple(first.outputs[0].shape)[1:])
        return tree.flatten(_jacobian(first))

    second = Linearization("laplacian", first_derivatives, x)
    outputs = math.prod(shapes[0])

    def of_leaf(index: int, leaf: Tensor) -> Tensor:
        inputs = second.sample_size(leaf)

        def unmixed(row: Tensor) -> Tensor:
            curvature = ops.reshape(second.pull(index, row)[index], (-1, inputs))
            along = ops.cast(ops.sum(ops.reshape(row, (outputs, inputs)), 0), curvature.dtype)
            return ops.sum(curvature * along, -1)

        each = native.stacked(unmixed, outputs * inputs)
        return ops.sum(ops.reshape(each, (outputs, inputs, -1)), 1)

    total = sum(of_leaf(*pair) for pair in enumerate(second.leaves))
    return ops.reshape(ops.transpose(total), (-1, *shapes[0]))
