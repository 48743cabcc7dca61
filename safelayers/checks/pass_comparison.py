"""This module tells whether two forward passes agree, and at which layer they first differ."""

from collections.abc import Callable, Iterable

import numpy as np

from safelayers.checks.check_context import CheckContext, computed_once
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import ForwardPass, LayerRecord
from safelayers.frameworks import dtype_of, introspection
from safelayers.guarding import snapshots


def _has_half_precision(context: CheckContext) -> bool:
    return any("float16" in str(x.compute_dtype) for x in introspection.layers_in(context.model))


def tolerance(context: CheckContext) -> float:
    """Return what rounding may change between two runs of the same kernels, relative to the
    largest value.
    """
    return 3e-2 if _has_half_precision(context) else 1e-4


def beyond_rounding(context: CheckContext, changes: Iterable[float]) -> float:
    """Return the largest of the outputs' changes that another kernel's rounding cannot explain.

    A GPU picks its kernels by shape, and by default some of them round float32 to 10 bits (TF32).
    """
    real = (x for n, x in enumerate(changes) if x and x > _rounding_limits(context)[n])
    return max(real, default=0.0)


@computed_once
def _rounding_limits(context: CheckContext) -> list[float]:
    """Return how far rounding may move each output, by moving the kernels as far as it would."""
    error, most = (2.0**-8, 0.3) if _has_half_precision(context) else (2.0**-11, 0.03)
    factors, generator = np.array([1 - error, 1 + error], "float32"), np.random.default_rng(0)
    with context.rolled_back():
        for weight in context.model.weights:
            if len(weight.shape) > 1 and "float" in dtype_of(weight):
                value = snapshots.read(weight)
                signs = generator.integers(2, size=value.shape, dtype="int8")
                weight.assign((value * factors[signs]).astype(value.dtype))
        moved = context.forward(context.batch.x)
    return [
        min(8 * max_difference(a, b, 0), most * max_difference(a, np.zeros_like(a), 0))
        for a, b in zip(context.inference_pass.outputs, moved.outputs, strict=True)
    ]


def max_difference(a: np.ndarray, b: np.ndarray, tolerance: float) -> float:
    """Return the largest difference, or 0 if that may be rounding."""
    if a.shape != b.shape:
        return np.inf
    if not a.size or a.dtype.kind != "f":
        return 0.0
    a, b = np.nan_to_num(a.astype("float64")), np.nan_to_num(b.astype("float64"))
    largest = float(np.abs(a - b).max())
    return largest if largest > tolerance * np.abs(a).max() else 0.0


def max_output_difference(a: ForwardPass, b: ForwardPass, tolerance: float) -> float:
    return max(max_difference(x, y, tolerance) for x, y in zip(a.outputs, b.outputs, strict=True))


def first_divergence(
    a: ForwardPass, b: ForwardPass, differ: Callable[[np.ndarray, np.ndarray], float]
) -> LayerRecord | None:
    """Return the first layer to give another output, unless its input differed already."""
    for one, other in zip(a.calls, b.calls, strict=False):
        if differ(one.y, other.y):
            return None if differ(one.x, other.x) else one
    return None


def describe_call(call: LayerRecord | None) -> str:
    return "an operation outside the layers" if call is None else describe(call.layer)
