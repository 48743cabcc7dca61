"""This module finds out which framework and which generation of Keras are active."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras as keras3

from safelayers.errors import SafeLayersError

Function = TypeVar("Function", bound=Callable[..., Any])
Tensor: TypeAlias = Any
Tensors: TypeAlias = Sequence[Tensor]
# These are for annotations. Under tf_keras the objects are of its classes of the same names.
KerasModel: TypeAlias = keras3.Model
KerasLayer: TypeAlias = keras3.layers.Layer
KerasVariable: TypeAlias = keras3.Variable
KerasOptimizer: TypeAlias = keras3.optimizers.Optimizer
KerasLoss: TypeAlias = keras3.losses.Loss
KerasMetric: TypeAlias = keras3.metrics.Metric

# TensorFlow itself accepts just these spellings.
LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
FRAMEWORK: str = keras3.backend.backend()

if FRAMEWORK not in ("tensorflow", "jax", "torch"):
    raise SafeLayersError(
        f"safelayers runs on tensorflow, jax and torch, but the Keras backend is {FRAMEWORK}. "
        "Set KERAS_BACKEND to one of those.",
        "keras_version",
    )
if LEGACY and FRAMEWORK != "tensorflow":
    raise SafeLayersError(
        f"TF_USE_LEGACY_KERAS=1 selects tf_keras, which needs TensorFlow, but the Keras backend "
        f"is {FRAMEWORK}. Unset TF_USE_LEGACY_KERAS, or set KERAS_BACKEND=tensorflow.",
        "keras_version",
    )

keras: Any = importlib.import_module("tf_keras") if LEGACY else keras3
tree: Any = keras3.tree


def uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out of code that reads a tensor's history, or that keeps records."""
    if FRAMEWORK != "torch":
        return function
    return importlib.import_module("torch").compiler.disable(function)


@functools.cache
def exempt_from_autograph() -> None:
    """Exempt our code from autograph, which is slow and would find nothing to convert."""
    from tensorflow.python.autograph.core import config as rules

    rules.CONVERSION_RULES = (rules.DoNotConvert("safelayers"), *rules.CONVERSION_RULES)


if FRAMEWORK == "tensorflow":
    exempt_from_autograph()
