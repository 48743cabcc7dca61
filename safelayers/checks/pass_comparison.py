"""This module tells whether two forward passes agree, and at which layer they first differ."""

from collections.abc import Callable

import numpy as np

from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import ForwardPass, LayerRecord
from safelayers.frameworks import introspection


def tolerance(context: CheckContext) -> float:
    """Return what rounding may change, relative to the largest value."""
    layers = introspection.layers_in(context.model)
    return 3e-2 if any("float16" in str(x.compute_dtype) for x in layers) else 1e-4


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
