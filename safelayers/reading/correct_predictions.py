"""This module finds which positions are predicted rightly."""

from safelayers.frameworks import Tensor, native, ops
from safelayers.guarding import faults
from safelayers.reading.label_reader import LabeledLogits


def true_classes(reading: LabeledLogits) -> Tensor:
    """Return each position's true class as int32. A soft target counts as its likeliest class."""
    targets = reading.targets
    if reading.task == "sparse":
        return targets
    return native.likeliest(targets)[0] if reading.has_classes else ops.cast(targets > 0.5, "int32")


def weight_of(positions: Tensor, reading: LabeledLogits) -> Tensor:
    # The count is in integers, since one batch may hold more than 2^24.
    if reading.weights is None:
        return ops.cast(ops.sum(ops.cast(positions, "int32")), "float32")
    return ops.cast(ops.sum(ops.where(positions, reading.weights, 0.0)), "float32")


def right_and_count(reading: LabeledLogits, top_k: int = 1) -> tuple[Tensor, Tensor]:
    """Return the weight of the hits, which is NaN after a fault, and that of all scored
    positions.
    """
    logits = reading.logits
    if not reading.has_classes:
        hits, unreadable = ops.equal(logits > 0, reading.targets > 0.5), ops.isnan(logits)
    elif top_k == 1:
        predicted, unreadable = native.likeliest(logits)
        hits = ops.equal(predicted, true_classes(reading))
    else:
        hits = _classes_ahead(logits, true_classes(reading)[..., None]) < top_k
        unreadable = ops.any(ops.isnan(logits), -1)
    fault = faults.either(reading.fault, ops.any(unreadable & reading.scored))
    right = weight_of(hits & reading.scored, reading)
    return faults.poison(right, fault), weight_of(reading.scored, reading)


def _classes_ahead(logits: Tensor, truth: Tensor) -> Tensor:
    """Count how many classes beat the true one. Of equals the first wins, as in an argmax."""
    own, classes = native.take(logits, truth), ops.arange(logits.shape[-1], dtype="int32")
    beats = ((classes < truth) & (logits >= own)) | ((classes > truth) & (logits > own))
    return ops.sum(ops.cast(beats, "int32"), -1)
