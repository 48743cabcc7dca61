"""Float64 NumPy, for expected values."""

import numpy as np


def log_softmax(z, axis=-1):
    z = np.asarray(z, "float64")
    return z - np.logaddexp.reduce(z, axis, keepdims=True)


def softmax(z, axis=-1):
    return np.exp(log_softmax(z, axis))


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -np.asarray(z, "float64")))


def sparse_terms(labels, z, smoothing=0.0):
    classes = np.shape(z)[-1]
    targets = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
    return -(targets * log_softmax(z)).sum(-1)


def binary_terms(targets, z, smoothing=0.0):
    z = np.asarray(z, "float64")
    targets = np.asarray(targets) * (1 - smoothing) + smoothing / 2
    return targets * np.logaddexp(0, -z) + (1 - targets) * np.logaddexp(0, z)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def ids(classes, *shape, seed=0):
    return np.random.default_rng(seed).integers(classes, size=shape).astype("int32")
