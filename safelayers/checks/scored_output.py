"""`ScoredOutput` joins one output with its loss and labels, so that rules can score other
predictions.
"""

import dataclasses
import functools
from typing import cast

import numpy as np

from safelayers.checks import compiled_model, forward_pass
from safelayers.frameworks import KerasLoss, KerasMetric, containers, introspection, to_tensor
from safelayers.losses.base import SafeLoss
from safelayers.losses.crossentropy import AutoCrossentropy
from safelayers.losses.ctc import CTCLoss
from safelayers.reading import builtin_specs
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Head, Kind
from safelayers.reading.output_spec import OutputSpec
from safelayers.reading.static_checks import StaticCheck
from safelayers.reading.value_checks import ScoredBatch

CROSSENTROPIES = ("sparse", "categorical", "binary")


@dataclasses.dataclass
class ScoredOutput:
    """A compiled loss scores this output against these labels. All arrays are NumPy's."""

    name: str  # Messages call the output by this name.
    index: int
    loss: KerasLoss
    head: Head
    values: np.ndarray  # This is the output on the first batch.
    mask: np.ndarray | None
    labels: np.ndarray  # These are the labels of the first batch.
    weights: np.ndarray | None
    # These are more labels, with their weights.
    label_pool: list[tuple[np.ndarray, np.ndarray | None]]

    @property
    def loss_name(self) -> str:
        return introspection.name_of(self.loss)

    @property
    def is_ours(self) -> bool:
        return isinstance(self.loss, SafeLoss)

    @property
    def is_custom(self) -> bool:
        return introspection.is_custom(introspection.function_of(self.loss))

    @property
    def is_poisson(self) -> bool:
        return self.loss_name == "poisson" and not self.is_custom

    @functools.cached_property
    def loss_spec(self) -> builtin_specs.LossSpec:
        return builtin_specs.loss_spec(self.loss, self.head, self.labels.shape, self.values.shape)

    @functools.cached_property
    def spec(self) -> OutputSpec:
        """Return the output as its loss reads it."""
        shapes, loss = (self.labels.shape, self.values.shape), self.loss_spec
        spec = OutputSpec(self.head, *shapes, loss.axis, loss.ignore_class)
        # The loss fails on an axis that the output lacks, and another rule reports that.
        return spec if spec.has_axis else dataclasses.replace(spec, axis=-1)

    @property
    def family(self) -> str | None:
        """Return "sparse", "categorical", "binary", "regression" or "ctc"; else None."""
        family = self.loss_spec.family
        is_overlap = self.is_ours and not isinstance(self.loss, AutoCrossentropy | CTCLoss)
        return None if family == "hinge" or is_overlap else family

    @functools.cached_property
    def static_check(self) -> StaticCheck | None:
        """Return what a guarded step knows of a loss of Keras's on this output."""
        if (assumed := builtin_specs.builtin_spec(self.loss)) is None:
            return None
        static_check = StaticCheck(assumed, self.head, self.labels.shape, self.values.shape)
        return (
            static_check
            if static_check.is_readable and assumed.takes is not builtin_specs.Takes.ANYTHING
            else None
        )

    def as_batch(self, weighted: bool = True) -> ScoredBatch:
        """Return the batch as a built-in loss or metric is handed it."""
        weights = containers.weights_handed(self.weights if weighted else None, self.mask)
        parts = self.labels, self.values, weights, self.mask
        labels, values, weights, mask = (None if x is None else to_tensor(x) for x in parts)
        return ScoredBatch(labels, values, weights, mask, excused=True)

    @property
    def stock_family(self) -> str | None:
        """Return the family only for a built-in loss, which does not check what it is given."""
        return None if self.is_ours else self.family

    @property
    def axis(self) -> int:
        return self.spec.class_axis

    @property
    def units(self) -> int:
        return cast(int, self.spec.units)  # Every size of an array is known.

    @property
    def in_unit_range(self) -> bool:
        return bool(self.values.min() >= -1e-3 and self.values.max() <= 1 + 1e-3)

    @property
    def sums_to_one(self) -> bool:
        return self.in_unit_range and np.allclose(self.values.sum(self.axis), 1, atol=1e-2)

    @property
    def gives_logits(self) -> bool:
        if not self.is_ours:
            return bool(introspection.arguments_of(self.loss).get("from_logits"))
        return not (self.in_unit_range and self.head.kind is not Kind.LOGITS)

    @functools.cached_property
    def real_labels(self) -> np.ndarray:
        """Return the labels of the positions that count: a vector of ids, else a row a position."""
        found = []
        for labels, weights in (
            [(self.labels, self.weights)] if self.mask is not None else self.label_pool
        ):
            if self.spec.has_ids or self.spec.has_rows:
                if self.spec.labels_have_class_axis and labels.ndim > 1:
                    labels = np.moveaxis(labels, self.axis, -1)
                elif labels.ndim <= self.values.ndim:
                    labels = labels[..., None]
            real = np.ones(labels.shape[:-1], bool)
            for flags in self.mask, weights:
                if flags is not None and flags.size == np.prod(real.shape[: flags.ndim]):
                    flags = flags.reshape(real.shape[: flags.ndim]) != 0
                    real &= flags.reshape(flags.shape + (1,) * (real.ndim - flags.ndim))
            found.append(labels[real].astype("float64" if labels.itemsize > 4 else "float32"))
        labels = np.concatenate(found)
        labels = labels[np.isfinite(labels).all(axis=-1)]
        if (ignored := self.spec.ignore_class) is not None:
            labels = labels[(labels != ignored).all(axis=-1)]
        return labels[:, 0] if self.spec.has_ids else labels

    def first_rows(self, count: int) -> "ScoredOutput":
        parts = {name: getattr(self, name) for name in ("values", "mask", "labels", "weights")}
        cut = {name: part[:count] for name, part in parts.items() if part is not None}
        return dataclasses.replace(self, **cut)

    def score(
        self, values: np.ndarray, part: KerasLoss | KerasMetric | None = None, weighted: bool = True
    ) -> float:
        """Return the loss, or the metric `part`, on the batch's labels if the output held these
        values.
        """
        # In a step the loss would have the logits, which never saturate.
        if self.is_ours and self.head.kind in SOFTMAX_OR_SIGMOID:
            values = values.clip(1e-28, 1 - 2.0**-23)
        y_pred, weights = forward_pass.masked(values, self.mask), self.weights if weighted else None
        part = self.loss if part is None else part
        labels = _without_missing_targets(self.labels, weights)
        return float(np.mean(compiled_model.score(part, labels, y_pred, weights, self.head)))

    def shuffled_score(self, values: np.ndarray) -> float:
        """Return the loss if each sample is given another's prediction."""
        shifts = range(1, min(len(values), 4))
        return float(np.mean([self.score(np.roll(values, n, axis=0)) for n in shifts or [0]]))

    def perfect(self, margin: float = 8.0) -> np.ndarray | None:
        """Return an output of the head's kind that is right everywhere, by logits of about
        `margin`.
        """
        if self.family == "sparse" and self.spec.has_ids:
            ids = self.labels.reshape(np.delete(self.values.shape, self.axis))[..., None]
            truth = np.moveaxis(ids == np.arange(self.units), -1, self.axis)
        elif self.spec.has_rows and self.family != "ctc":
            truth = self.labels.reshape(self.values.shape)
        else:
            return None
        truth = np.nan_to_num(truth.astype("float32"))
        if self.family not in CROSSENTROPIES:
            return truth
        # The margins differ, as a real model's do, since a tie would flatter an argmax.
        margins = margin * np.random.default_rng(0).uniform(0.8, 1.2, truth.shape)
        if self.family == "binary":
            logits = np.where(truth > 0.5, margins, -margins)
            return (logits if self.gives_logits else 1 / (1 + np.exp(-logits))).astype("float32")
        best = truth.argmax(self.axis, keepdims=True) == np.indices(truth.shape)[self.axis]
        logits = np.where(best, margins + np.log(self.units), 0).astype("float32")
        odds = np.exp(logits)
        return logits if self.gives_logits else odds / odds.sum(self.axis, keepdims=True)


def _without_missing_targets(labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Put 0 for each NaN target of weight 0, which a guarded step leaves out."""
    if weights is None or labels.dtype.kind != "f" or labels.shape[: weights.ndim] != weights.shape:
        return labels
    is_left_out = (weights == 0).reshape(weights.shape + (1,) * (labels.ndim - weights.ndim))
    return np.where(is_left_out & np.isnan(labels), 0, labels)
