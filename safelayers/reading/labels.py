"""This module finds and reports the faults that class labels can hold."""

import math

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, ops, to_float
from safelayers.guarding import faults
from safelayers.reading.output_logits import SUM_TOLERANCE

# This is the largest whole number up to which each half precision has no gaps.
EXACT_UP_TO = {"float16": 2048, "bfloat16": 256}
# Resizing or mixing in float32 can overshoot by a rounding error.
_OVERSHOOT = 1e-5


def widen_ids(labels: Tensor, classes: int, owner: str) -> Tensor:
    """Return class ids in a dtype in which they can be compared with any other id."""
    dtype = dtype_of(labels)
    if classes - 1 > EXACT_UP_TO.get(dtype, classes):
        raise SafeLayersError(
            f"{owner} got class ids in {dtype}, which rounds ids above {EXACT_UP_TO[dtype]}, but "
            f'there are {classes} classes. Give the ids as integers: y = y.astype("int32")'
        )
    if "float" in dtype:
        return to_float(labels)
    return ops.cast(labels, "int64" if dtype.endswith("64") else "int32")


def bad_ids(labels: Tensor, classes: int) -> Tensor:
    good = (labels >= 0) & (labels < classes)
    if "float" in dtype_of(labels):
        good = good & ops.equal(labels, ops.floor(labels))
    return ~good


def bad_targets(targets: Tensor) -> Tensor:
    return ~((targets >= -_OVERSHOOT) & (targets <= 1 + _OVERSHOOT))


def bad_sums(sums: Tensor) -> Tensor:
    return ~(ops.abs(sums - 1) <= SUM_TOLERANCE)


def report_ids(bad: Tensor, labels: Tensor, scored: Tensor, classes: int, owner: str) -> Tensor:
    def describe(label: float, smallest: float, largest: float) -> str:
        got = f"{owner} got the label {faults.number(label)}"
        if math.isnan(label):
            return f"{got}, so a label is missing. Drop such rows, or give them a weight of 0."
        if not label.is_integer():
            return (
                f"{got}, but class ids are whole numbers. Give soft targets as one row of "
                f"{classes} a position; resize a mask with nearest-neighbour interpolation."
            )
        if label == classes == largest and smallest >= 1:
            fix = (
                f"The smallest label is {faults.number(smallest)}, so they look 1-based. "
                "Subtract 1: y = y - 1"
            )
        elif label in (-1, -100, 255):
            fix = (
                f"{int(label)} often marks padding or a position to leave out. If so, pass "
                f"ignore_class={int(label)} to the loss and the metrics."
            )
        elif label < 0:
            fix = "Mend the labels, or pass ignore_class to leave these positions out."
        else:
            fix = (
                f"Give the last layer at least {faults.number(largest + 1)} units, or number the "
                "classes from 0 (if they are 1-based: y = y - 1), or pass ignore_class."
            )
        return (
            f"{got}, but the model has {classes} outputs, so labels run from 0 to "
            f"{classes - 1}. {fix}"
        )

    def evidence(bad: Tensor, labels: Tensor, scored: Tensor) -> list[Tensor]:
        return [faults.first(bad, labels), *faults.extremes(labels, scored)]

    return faults.report(ops.any(bad), describe, evidence, bad, labels, scored)


def report_targets(bad: Tensor, targets: Tensor, task: str, owner: str) -> Tensor:
    def describe(target: float) -> str:
        if target in (-1, -100, 255):
            recode = "(y + 1) / 2" if target == -1 else "y / 255" if target == 255 else "y == 1"
            fix = (
                f"If it marks padding, pass ignore_class={int(target)}; "
                f"if it is a class, recode: y = {recode}"
            )
        elif task == "binary" and target > 1 and target.is_integer():
            fix = (
                "For two 1-based classes subtract 1: y = y - 1. For more classes give the last "
                "layer one unit a class. Scale pixels to [0, 1]."
            )
        else:
            fix = "Scale the targets to [0, 1], or use a regression loss."
        got = f"{owner} got the label {faults.number(target)}"
        return f"{got}, but {task} targets lie in [0, 1]. {fix}"

    return faults.report_first(bad, describe, targets)


def report_sums(bad: Tensor, sums: Tensor, owner: str) -> Tensor:
    def describe(total: float) -> str:
        if total == 0:
            return (
                f"{owner} got a row of labels that is all zeros, so its sum is 0, not 1. One-hot "
                "coding makes such rows of 1-based labels: subtract 1 first. If the row is "
                'padding, give it a sample weight of 0; if it means "none", pass task="multilabel".'
            )
        return (
            f"{owner} got a row of labels that sums to {faults.number(total)}, but a categorical "
            'row sums to 1. If a sample can have several classes, pass task="multilabel" or end '
            "the model in a sigmoid."
        )

    return faults.report_first(bad, describe, sums)
