"""This module reads and edits the containers of a compiled model's losses and metrics."""

import itertools
import numbers
from typing import Any

import numpy as np

from safelayers.frameworks.config import LEGACY, KerasLoss, KerasMetric, Tensor, keras, tree


class LossProxy:
    """A proxy takes a loss's place, since `__call__` cannot be wrapped on an instance."""

    def __init__(self, loss: KerasLoss, output: str | None, weight: Any) -> None:
        self.loss, self.output = loss, output  # The output is named only if there are several.
        self.has_no_weight = isinstance(weight, numbers.Real) and weight == 0

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        return self.score(y_true, y_pred, sample_weight)

    def score(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        return self.loss(y_true, y_pred, sample_weight)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loss, name)


def bare(loss: KerasLoss) -> KerasLoss:
    return loss.loss if isinstance(loss, LossProxy) else loss


def with_proxies(container: Any) -> tuple[list[LossProxy], dict[str, list[Any]]]:
    """Return a proxy for each loss of a built container, and the attributes that put them in."""
    if LEGACY:
        names = container._output_names if len(container._losses) > 1 else [None]
        rows = itertools.zip_longest(container._losses, names, container._loss_weights)
        losses = [loss and LossProxy(bare(loss), name, weight) for loss, name, weight in rows]
        return list(filter(None, losses)), {"_losses": losses}

    def name(row: Any) -> str | None:
        if len(container._flat_losses) < 2:
            return None
        return row.name if container.output_names else "/".join(map(str, row.path))

    flat = [
        row._replace(loss=LossProxy(bare(row.loss), name(row), row.loss_weights))
        for row in container._flat_losses
    ]
    return [row.loss for row in flat], {"_flat_losses": flat}


def unused_losses(container: Any) -> list[KerasLoss]:
    """Return the losses that a built container drops, since it has no output left for them."""
    if LEGACY:
        return [bare(x) for x in container._losses[len(container._output_names) :] if x]
    structures = container._y_pred_build_structure, container._y_true_build_structure
    has_one_tensor = not any(map(tree.is_nested, structures))
    return [bare(row.loss) for row in container._flat_losses[1:]] if has_one_tensor else []


def _groups(container: Any) -> list[tuple[Any, bool]]:
    if LEGACY:
        plain, weighted = container._metrics, container._weighted_metrics
    else:
        plain, weighted = container._flat_metrics, container._flat_weighted_metrics
    return [(x, False) for x in plain if x] + [(x, True) for x in weighted if x]


def metrics_in(container: Any) -> list[tuple[KerasMetric, bool]]:
    """Return the metrics of a built container, and whether each gets the sample weights."""
    return [
        (metric, weighted)
        for group, weighted in _groups(container)
        for metric in getattr(group, "metrics", group)
        if metric is not None
    ]


def outputs(container: Any) -> int:
    """Return the number of outputs that a built container of metrics serves."""
    return len(container._metrics if LEGACY else container._flat_metrics)


def replace_metric(container: Any, old: KerasMetric, new: KerasMetric) -> None:
    groups = [group for group, _ in _groups(container)]
    if LEGACY:
        lists = [*groups, container._metrics_in_order]
    else:
        lists = [x for group in groups for x in (group.metrics, group._metrics)]
    for metrics in lists:
        for index, metric in enumerate(metrics):
            if metric is old:
                list.__setitem__(metrics, index, new)


def given_metrics(container: Any) -> list[Any]:
    """Return the metrics as they were passed to `compile`: strings, functions and instances."""
    if container is None:
        return []
    given = tree.flatten([container._user_metrics, container._user_weighted_metrics])
    return [metric for metric in given if metric is not None]


def is_a_string(container: Any, metric: KerasMetric) -> bool:
    """Return whether Keras made this metric from a string that was passed to `compile`."""
    given, name = given_metrics(container), metric.name
    if any(x is metric for x in given):
        return False
    strings = [x for x in given if isinstance(x, str)]
    if not LEGACY:
        return name in strings
    # tf_keras adds prefixes, and copies an instance that was given for all outputs at once.
    if any(type(x) is type(metric) and name.endswith(x.name) for x in given):
        return False
    if type(metric) is not keras.metrics.MeanMetricWrapper:
        return bool(strings)
    prefixes = ["", *(f"{output}_" for output in container._output_names)]
    return any(name in (p + x, f"{p}weighted_{x}") for p in prefixes for x in strings)


def weights_handed(weights: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """Return the weights that tell a metric which positions to leave out.

    If there are no sample weights, tf_keras passes the mask in their place.
    """
    return mask if LEGACY and mask is not None and weights is None else weights


def direction_of(metric: KerasMetric) -> str | None:
    return getattr(metric, "_direction", None)


def states_logits(metric: KerasMetric) -> bool:
    """Return whether a metric was told that it gets logits, as `AUC(from_logits=True)` is."""
    return bool(getattr(metric, "_from_logits", False))


def _guesses_higher(callback: Any) -> bool:
    """Return what an older callback, which keeps no `mode`, makes of "auto" and the key's name."""
    if isinstance(callback, keras.callbacks.EarlyStopping):
        return callback.monitor.endswith(("acc", "accuracy", "auc"))
    return "acc" in callback.monitor or callback.monitor.startswith("fmeasure")


def stated_mode(callback: Any) -> str | None:
    """Return the "min" or "max" that a callback was given, or None if it may have been "auto"."""
    if hasattr(callback, "mode"):
        return callback.mode if callback.mode in ("min", "max") else None
    is_higher = callback.monitor_op is np.greater
    return None if is_higher == _guesses_higher(callback) else "max" if is_higher else "min"


def guessed_mode(callback: Any) -> str | None:
    """Return the mode that an older callback takes from the key's name, if it was given none."""
    asks_the_metric = not LEGACY and hasattr(callback, "_set_monitor_op")
    if asks_the_metric or stated_mode(callback) is not None:
        return None
    return "max" if _guesses_higher(callback) else "min"


def set_direction(callback: Any, up: bool) -> None:
    """Settle the `mode="auto"` of a callback that monitors a metric."""
    if hasattr(callback, "mode"):
        callback.mode = "max" if up else "min"
    elif up != (callback.monitor_op is np.greater):
        callback.monitor_op = np.greater if up else np.less
        if np.isinf(getattr(callback, "best", None) or 0):
            callback.best = -callback.best
        if hasattr(callback, "min_delta"):
            callback.min_delta = -callback.min_delta
