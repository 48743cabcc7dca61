"""These checks refuse shuffled data where its order matters."""

import collections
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


class PredictionOrder:
    """The constructor refuses data that is known to shuffle. A `PyDataset` is watched instead."""

    def __init__(self, source: Any) -> None:
        if found := _reshuffling(source):
            faults.refuse(f"predict got {found[0]}, {_UNMATCHED}. {found[1]}", "shuffled_predict")
        has_hooks = isinstance(source, keras.utils.Sequence) and introspection.overrides(
            source, "on_epoch_begin", "on_epoch_end"
        )
        self._source, self._before = source, _orders(source) if has_hooks else {}

    def at_first_batch(self) -> None:
        self._refuse_changes()

    def at_end(self) -> None:
        """Raise if the order of this pass is lost. Rising indices are the data's own order."""
        indices = [x for x in self._before.values() if all(type(i) is int for i in x)]
        if not any(x == list(range(len(x))) for x in indices if len(x) > 1):
            self._refuse_changes()

    def _refuse_changes(self) -> None:
        for name, now in _orders(self._source).items() if self._before else ():
            old = self._before.get(name, now)
            if old != now and collections.Counter(old) == collections.Counter(now):
                faults.refuse(
                    f"predict got a {type(self._source).__name__} that shuffles its `{name}` for "
                    f"each pass, {_UNMATCHED}. Shuffle only the one that is for training.",
                    "shuffled_predict",
                )


def _orders(source: Any) -> dict[str, list[Any]]:
    """Copy one value for each item of the attributes that are lists or arrays."""
    found = {}
    for name, value in vars(source).items():
        if isinstance(value, np.ndarray) and value.ndim and value.size:
            value = value[(slice(None), *(n // 2 for n in value.shape[1:]))].tolist()
        if isinstance(value, list):
            found[name] = [x if isinstance(x, int | float | str) else id(x) for x in value]
    return found


def check_stateful(model: KerasModel, plan: PlannedFit) -> None:
    """Raise if a stateful RNN would hand its state on to a batch that does not continue its own."""
    layers = introspection.sublayers(model)
    rnn = next((x for x in layers if isinstance(x, keras.layers.RNN) and x.stateful), None)
    if rnn is None:
        return
    # `fit` shuffles the rows of arrays, and the batches of a PyDataset.
    is_shuffled = plan.rows is not None or isinstance(plan.x, keras.utils.Sequence)
    if plan.shuffle and is_shuffled and plan.batches() != 1:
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
