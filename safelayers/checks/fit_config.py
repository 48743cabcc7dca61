"""`FitConfig` holds the arguments of the planned `fit`, and reads them as `fit` would."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from safelayers.checks import data_sampling, slicing
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras
from safelayers.models.planned_fit import DEFAULT_BATCH_SIZE, PlannedFit


@dataclasses.dataclass
class FitConfig:
    data: Batch
    batch_size: int | None
    epochs: int | None
    callbacks: Any
    validation_split: float | None
    validation_data: Any
    shuffle: Any
    class_weight: Any
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: Any

    def __post_init__(self) -> None:
        x, y, weights = self.data
        data_sampling.check_readable(x)
        if self.validation_data is not None:
            data_sampling.check_readable(self.validation_data)
        if data_sampling.is_stream(x) and (y is not None or weights is not None):
            raise SafeLayersError(
                "check got a dataset and also y or sample_weight. As for fit, the dataset holds "
                "those.",
                "invalid_argument",
            )
        for name in "steps_per_epoch", "validation_steps":
            if getattr(self, name) == -1:  # To tf_keras, -1 means until the data ends.
                setattr(self, name, None)
        for name in "batch_size", "epochs", "steps_per_epoch", "validation_steps", "initial_epoch":
            value, least = getattr(self, name), int(name not in ("epochs", "initial_epoch"))
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise SafeLayersError(
                    f"check got {name}={value!r}. Pass a whole number, {least} or more.",
                    "invalid_argument",
                )
        split = self.validation_split or 0
        if not isinstance(split, Real | np.floating) or not 0 <= split < 1:
            raise SafeLayersError(
                f"check got validation_split={split!r}. Pass the share of the rows that is held "
                "out, such as 0.2.",
                "invalid_argument",
            )

    @property
    def split(self) -> float:
        """Return the share that is held out.

        As in `fit`, `validation_data` overrules `validation_split`.
        """
        return (self.validation_split or 0.0) if self.validation_data is None else 0.0

    @property
    def is_validated(self) -> bool:
        return bool(self.split) or self.validation_data is not None

    def training(self) -> Batch:
        if not self.split or data_sampling.is_stream(self.data.x):
            return self.data
        with user_code():
            return slicing.split(self.data, self.split)[0]

    def validation(self) -> Batch:
        data = self.validation_data
        if data is None and data_sampling.is_stream(self.data.x):
            raise SafeLayersError(
                "validation_split cannot divide a dataset. Pass validation_data, such as the "
                "second part of safelayers.data.split(dataset, 0.2, seed=0).",
                "unreadable_validation",
            )
        if data is None:
            with user_code():
                training, held_out = slicing.split(self.data, self.split)
            if training is self.data:
                raise SafeLayersError(
                    f"validation_split={self.split:g} leaves one side with no row. Pass more data.",
                    "unreadable_validation",
                )
            return held_out
        data = tuple(data) if isinstance(data, list) else data
        with user_code():
            return Batch(*keras.utils.unpack_x_y_sample_weight(data))

    @functools.cached_property
    def plan(self) -> PlannedFit:
        """Return the arguments as the guard reads them."""
        epochs = self.initial_epoch + 1 if self.epochs is None else self.epochs
        return PlannedFit.of(vars(self) | {"x": self.data.x, "epochs": epochs})

    def rows_a_batch(self, sample: data_sampling.DataSample) -> int:
        rows = sample.seen[0].size
        return rows if sample.is_stream else min(self.batch_size or DEFAULT_BATCH_SIZE, rows)

    def steps_an_epoch(self, sample: data_sampling.DataSample) -> int | None:
        if self.steps_per_epoch or sample.is_stream:
            return self.steps_per_epoch or sample.length
        return math.ceil(sample.seen[0].size / (self.batch_size or DEFAULT_BATCH_SIZE))

    def class_weights(self) -> dict[int, float] | None:
        """Return `class_weight` as a dict from class ids to numbers, or None if it is no such
        mapping.
        """
        try:
            pairs = self.class_weight.items() if isinstance(self.class_weight, Mapping) else ()
            return {int(key): float(weight) for key, weight in pairs} or None
        except (TypeError, ValueError):
            return None

    def weighted(self, batch: Batch) -> Batch:
        """Return the batch with `class_weight` as sample weights, which is how `fit` applies it."""
        table, y = self.class_weights(), batch.y
        if not table or batch.weights is not None or not isinstance(y, np.ndarray):
            return batch
        if y.dtype.kind not in "biuf":
            return batch
        if y.ndim > 1:
            y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
        ids, places = np.unique(np.round(y.astype("float64")), return_inverse=True)
        weights = np.array([table.get(label, 1.0) for label in ids], keras.backend.floatx())
        return batch._replace(weights=weights[places].reshape(y.shape))
