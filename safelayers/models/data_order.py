"""These checks refuse shuffled data where its order matters."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.frameworks import KerasModel, introspection, keras
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.guarding import faults
from safelayers.inputs import dataset_inspection
from safelayers.models.planned_fit import PlannedFit

_RANDOM_SAMPLERS = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
_UNMATCHED = "so no prediction could be matched to its sample"


def _reshuffling(source: Any) -> tuple[str, str] | None:
    """If each pass over a stream has a new order, return what it is and how to stop that."""
    if is_dataset(source):
        if dataset_inspection.is_training_pipeline(source):
            return "a pipeline with training=True, which shuffles", "Make one with training=False."
        if dataset_inspection.reshuffles(source):
            return "a dataset that shuffles anew for each pass", (
                "Leave out shuffle(), or pass shuffle=False to image_dataset_from_directory and "
                "its like."
            )
        return None
    sampler = getattr(getattr(source, "batch_sampler", source), "sampler", None)
    sampler = getattr(source, "sampler", None) if sampler is None else sampler
    # `flow_from_directory` and its like make iterators that keep their `shuffle` argument.
    is_flow = introspection.is_built_in(source) and getattr(source, "shuffle", None) is True
    if is_flow or type(sampler).__name__ in _RANDOM_SAMPLERS:
        return f"a {type(source).__name__} that shuffles", "Make it with shuffle=False."
    return None


def check_predict(source: Any) -> Callable[[], None]:
    """Raise if `predict` got data that shuffles. Call the result once it has read the data.

    Only then does a `PyDataset` show whether it has reordered its samples.
    """
    if found := _reshuffling(source):
        faults.refuse(f"predict got {found[0]}, {_UNMATCHED}. {found[1]}", "shuffled_predict")
    has_hooks = isinstance(source, keras.utils.Sequence) and introspection.overrides(
        source, "on_epoch_begin", "on_epoch_end"
    )
    before = _orders(source) if has_hooks else {}

    def check_order_is_kept() -> None:
        for name, now in _orders(source).items() if before else ():
            old = before.get(name, now)
            if old != now and collections.Counter(old) == collections.Counter(now):
                faults.refuse(
                    f"predict got a {type(source).__name__} that has shuffled its `{name}` "
                    f"meanwhile, {_UNMATCHED}. Shuffle only the one that is for training.",
                    "shuffled_predict",
                )

    return check_order_is_kept


def _orders(source: Any) -> dict[str, list[Any]]:
    """Copy the attributes that list indices, labels or names."""
    found = {}
    for name, value in vars(source).items():
        items = value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value
        if isinstance(items, list):
            found[name] = [x if isinstance(x, int | float | str) else id(x) for x in items]
    return found


def check_stateful(model: KerasModel, plan: PlannedFit) -> None:
    """Raise if a stateful RNN would hand its state on to a batch that does not continue its own."""
    layers = introspection.sublayers(model)
    rnn = next((x for x in layers if isinstance(x, keras.layers.RNN) and x.stateful), None)
    if rnn is None:
        return
    # `fit` shuffles the rows of arrays, and the batches of a PyDataset.
    parts = plan.batches() if isinstance(plan.x, keras.utils.Sequence) else plan.rows
    if plan.shuffle and (parts or 0) > 1:
        cause, fix = "fit shuffles the data, as it does by default", "Pass shuffle=False."
    elif found := _reshuffling(plan.x):
        cause, fix = f"fit got {found[0]}", found[1]
    else:
        return
    faults.refuse(
        f"Layer '{rnn.name}' is stateful, so each row of a batch must continue that row of the "
        f"last batch. But {cause}. {fix}",
        "shuffled_state",
    )
