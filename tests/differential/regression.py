"""Regression: losses and metrics written by hand, and our metrics against scikit-learn."""

import dataclasses
from collections.abc import Callable

import numpy as np
from sklearn.metrics import r2_score, root_mean_squared_error

import safelayers as sl
from tests.support import keras, ops

OUR_METRICS = {"auto_rmse": root_mean_squared_error, "auto_r2": r2_score}


@dataclasses.dataclass(frozen=True)
class Loss:
    """`formula(xp, y, p)` serves for float64 too. Both sides of a program use it."""

    formula: Callable
    is_class: bool = False
    has_one_target: bool = False  # for all the units
    is_scalar: bool = False
    odds: float = 1


def _quantiles(xp, y, p):
    low, high = y[..., 0] - p[..., 0], y[..., 0] - p[..., 1]
    return 0.2 * low + 0.8 * high + xp.logaddexp(0 * low, -low) + xp.logaddexp(0 * high, -high)


def _gaussian(xp, y, p):
    variance = 1 + p[..., 1] ** 2
    return xp.log(variance) + (y[..., 0] - p[..., 0]) ** 2 / variance


LOSSES = {
    "smooth_l1": Loss(lambda xp, y, p: xp.mean(xp.sqrt(1 + (y - p) ** 2), -1)),
    "summed_class": Loss(lambda xp, y, p: xp.sum((y - p) ** 2, -1), is_class=True),
    "scalar": Loss(lambda xp, y, p: xp.mean((y - p) ** 2), is_scalar=True),
    "quantiles": Loss(_quantiles, has_one_target=True),
    "gaussian_class": Loss(_gaussian, is_class=True, has_one_target=True),
}


def suits(loss, output):
    if loss.is_scalar and (output.weights or output.padded):
        return False
    return output.task == "regression" or not loss.has_one_target


def has_one_target(output):
    return output.regression_loss is not None and LOSSES[output.regression_loss].has_one_target


def _with_unit_axis(y, p):
    y, p = ops.cast(y, "float32"), ops.cast(p, "float32")
    return y if len(y.shape) == len(p.shape) else y[..., None], p


def loss(output):
    if output.regression_loss is None:
        return keras.losses.MeanSquaredError()
    entry = LOSSES[output.regression_loss]

    def by_hand(y_true, y_pred):
        return entry.formula(ops, *_with_unit_axis(y_true, y_pred))

    class ByHand(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return by_hand(y_true, y_pred)

    return ByHand(name="by_hand") if entry.is_class else by_hand


def in_float64(output, targets, prediction):
    if output.regression_loss is None:
        return ((targets - prediction) ** 2).mean(axis=-1)
    values = LOSSES[output.regression_loss].formula(np, targets, prediction)
    return np.broadcast_to(values, prediction.shape[:-1])


def bias(y_true, y_pred):
    y, p = _with_unit_axis(y_true, y_pred)
    return ops.mean(p - y, -1)


def metrics(output, ours, index):
    """`(metrics, weighted_metrics)`"""
    if output.regression_metrics == "by_hand":
        return [bias, keras.metrics.MeanAbsoluteError("mae")], []
    if output.regression_metrics is None or not ours:
        return [], []
    mine = [sl.AutoRMSE(name=f"auto_rmse{index}"), sl.AutoR2(name=f"auto_r2{index}")]
    return ([], mine) if output.regression_metrics == "ours_weighted" else (mine, [])


def is_ours(log_name):
    return any(name in log_name for name in OUR_METRICS)


def expected(output, labels, prediction, has_position_weights):
    """scikit-learn's scores on the real positions, by the names of our metrics."""
    weights = np.ones(labels.real.shape) if labels.weights is None else labels.weights
    weights = np.broadcast_to(weights, labels.real.shape)
    real = labels.real if output.masked else np.ones_like(labels.real)
    real = real & (weights != 0) if has_position_weights else real
    weights = weights[real] if output.regression_metrics == "ours_weighted" else None
    return {
        name: score(labels.targets[real], prediction[real], sample_weight=weights)
        for name, score in OUR_METRICS.items()
    }
