"""The few things that a test needs to run unchanged in all four configurations."""

import functools
import os

import keras as keras3
import numpy as np
import pytest

from safelayers.frameworks import FRAMEWORK, LEGACY, keras, native, ops, to_numpy, to_tensor

CONFIGURATION = "tf_keras" if LEGACY else FRAMEWORK
XLA = FRAMEWORK != "torch"
EVERYWHERE = "SAFELAYERS_EVERYWHERE" in os.environ or "SAFELAYERS_TEST_GPU" in os.environ
# For a slow test of tensors alone, which under tf_keras would run the very same code again.
once_a_framework = pytest.mark.only("tensorflow", "jax", "torch")
# Each case runs on torch, which compiles nothing, and in one other configuration, in turn.
spread = pytest.mark.spread
# For what no backend has a part in. torch is the quickest.
once = pytest.mark.only("torch")

KERAS = tuple(map(int, keras3.__version__.split(".")[:2]))

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
elif FRAMEWORK == "jax":
    import jax

__all__ = [
    "CONFIGURATION",
    "KERAS",
    "XLA",
    "afresh",
    "close",
    "is_on_gpu",
    "jit",
    "keras",
    "once_a_framework",
    "ops",
    "spread",
    "to_numpy",
    "to_tensor",
    "value_and_grad",
]


def close(actual, expected, tolerance=1e-5):
    actual = to_numpy(actual).astype("float64")
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def afresh(model):
    """Keras 3.12's `train_on_batch` and `test_on_batch` return running means."""
    model.reset_metrics()
    return model


def is_on_gpu(tensor):
    if FRAMEWORK == "jax":
        return all(device.platform == "gpu" for device in tensor.devices())
    return "GPU" in tensor.device if FRAMEWORK == "tensorflow" else tensor.is_cuda


def jit(function):
    """`function` of arrays, under XLA where there is one."""

    @functools.cache  # Each choice of `either_platform` needs its own trace.
    def compiled(_by_platform):
        if FRAMEWORK == "tensorflow":
            return tf.function(function, jit_compile=True)
        return jax.jit(lambda *tensors: function(*tensors)) if FRAMEWORK == "jax" else function

    return lambda *arrays: compiled(native.by_platform)(*map(to_tensor, arrays))


def value_and_grad(function):
    """A scalar `function`'s value, and its gradient by the framework's own means."""

    def run(x, *rest):
        x = to_tensor(x)
        if FRAMEWORK == "jax":
            return jax.value_and_grad(function)(x, *rest)
        if FRAMEWORK == "tensorflow":
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = function(x, *rest)
            return value, tf.convert_to_tensor(tape.gradient(value, x))
        x = x.detach().requires_grad_()
        value = function(x, *rest)
        value.backward()
        return value.detach(), x.grad

    return run
