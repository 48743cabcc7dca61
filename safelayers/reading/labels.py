"""This module finds and reports the faults that class labels can hold."""

import math

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, native, ops, to_float
from safelayers.guarding import faults
from safelayers.reading import broadcasting
from safelayers.reading.output_logits import SUM_TOLERANCE

# This is the largest whole number up to which each half precision has no gaps.
EXACT_UP_TO = {"float16": 2048, "bfloat16": 256}
# Resizing or mixing in float32 can overshoot by a rounding error.
_OVERSHOOT = 1e-5
# GANs are often trained on labels with noise of up to this size, on either side of 0 and 1.
_NOISE = 0.3
PADDING_MARKS = -1, -100, 255


def widen_ids(labels: Tensor, classes: int, owner: str) -> Tensor:
    """Return class ids in a dtype in which they can be compared with any other id."""
    dtype = dtype_of(labels)
    if classes - 1 > EXACT_UP_TO.get(dtype, classes):
        raise SafeLayersError(
            f"{owner} got class ids in {dtype}, which rounds ids above {EXACT_UP_TO[dtype]}, but "
            f'there are {classes} classes. Give the ids as integers: y = y.astype("int32")',
            "label_form",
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
    """Flag yes-or-no labels that are no probability, even with noise."""
    if faults.is_allowed("soft_label_range"):
        return ~ops.isfinite(targets)
    return ~(ops.abs(targets - 0.5) <= 0.5 + _NOISE + _OVERSHOOT)


def bad_distributions(rows: Tensor) -> Tensor:
    """Flag the rows that are no probabilities of classes, unless the user has allowed any."""
    if faults.is_allowed("label_form"):
        return ~ops.all(ops.isfinite(rows), -1) | _is_padding_mark(rows)
    outside = ~(ops.abs(rows - 0.5) <= 0.5 + _OVERSHOOT)
    return ops.any(outside, -1) | bad_sums(ops.sum(rows, -1))


def _is_padding_mark(rows: Tensor) -> Tensor:
    first = rows[..., 0]
    is_mark = faults.either(*(ops.equal(first, mark) for mark in PADDING_MARKS))
    return is_mark & ops.all(ops.equal(rows, rows[..., :1]), -1)


def are_recipes(rows: Tensor) -> Tensor:
    """Flag one-hot rows with noise, or times a reward or a class weight.

    A row of zeros is a reward of 0 only where other rows show that there are rewards. Without
    those, it is what one-hot coding makes of a label that is out of range.
    """
    sizes = ops.abs(rows)
    peak, used = ops.max(sizes, -1), ops.sum(ops.cast(sizes > 0, "int32"), -1)
    is_scaled = ops.equal(used, 1)
    has_rewards = ops.any(is_scaled & ops.not_equal(ops.sum(rows, -1), 1.0))
    has_one_class = ops.equal(ops.sum(ops.cast(sizes > _NOISE, "int32"), -1), 1)
    # A teacher's top-k row has zeros too, but its largest entry is below 1.
    is_noisy = (ops.abs(peak - 1) <= _NOISE) & ((peak >= 1) | ops.equal(used, rows.shape[-1]))
    is_recipe = is_scaled | (has_one_class & is_noisy) | (ops.equal(used, 0) & has_rewards)
    return is_recipe & ops.isfinite(ops.sum(rows, -1))


def bad_sums(sums: Tensor) -> Tensor:
    return ~(ops.abs(sums - 1) <= SUM_TOLERANCE)


def excused_nan(labels: Tensor, weights: Tensor) -> Tensor | None:
    """Flag the labels that are not finite, and have a weight of 0. Keras would make NaN of them."""
    if "float" not in dtype_of(labels) or not broadcasting.can_spread(weights, labels):
        return None
    if native.surely_none(missing := ~ops.isfinite(labels)):
        return None
    return missing & ops.equal(broadcasting.spread(weights, labels, "sample_weight"), 0)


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
        elif label in PADDING_MARKS:
            fix = (
                f"{int(label)} often marks padding or a position to leave out. If so, pass "
                f"ignore_class={int(label)} to the loss and the metrics."
            )
        elif label < 0:
            fix = "Mend the labels, or pass ignore_class to leave these positions out."
        else:
            other = "if they are 1-based, subtract 1: y = y - 1"
            if smallest < 1 or largest > classes:
                other = f"pass ignore_class={int(label)} if it marks what is to be left out."
            fix = f"Give the last layer at least {faults.number(largest + 1)} units, or {other}"
        return (
            f"{got}, but the model has {classes} outputs, so labels run from 0 to "
            f"{classes - 1}. {fix}"
        )

    def evidence(bad: Tensor, labels: Tensor, scored: Tensor) -> list[Tensor]:
        return [faults.first(bad, labels), *faults.extremes(labels, scored)]

    return faults.report(ops.any(bad), describe, evidence, bad, labels, scored, code="label_range")


def _describe_target(target: float, task: str, owner: str, for_noise: str = "") -> str:
    got = f"{owner} got the label {faults.number(target)}"
    if math.isnan(target):
        return f"{got}, so a label is missing. Drop such rows, or give them a weight of 0."
    if target in PADDING_MARKS:
        recode = "(y + 1) / 2" if target == -1 else "y / 255" if target == 255 else "y == 1"
        fix = (
            f"If it marks padding, pass ignore_class={int(target)}; "
            f"if it is a class, recode: y = {recode}"
        )
    elif task == "binary" and target == 2:
        fix = (
            "For two 1-based classes subtract 1: y = y - 1. For more classes give the last layer "
            "one unit a class."
        )
    elif task == "binary" and target > 2 and target.is_integer():
        fix = "Scale pixels to [0, 1]. For more than two classes, give each a unit."
    else:
        is_noise = for_noise and -_NOISE <= target <= 1 + _NOISE
        fix = for_noise if is_noise else "Scale the targets to [0, 1], or use a regression loss."
    return f"{got}, but {task} targets lie in [0, 1]. {fix}"


def report_targets(
    bad: Tensor, targets: Tensor, task: str, owner: str, for_noise: str = ""
) -> Tensor:
    """Report yes-or-no labels. `for_noise` is the fix if the part can take none outside [0, 1]."""

    def describe(target: float) -> str:
        return _describe_target(target, task, owner, for_noise)

    def code(target: float) -> str:
        is_fraction = math.isfinite(target) and not target.is_integer()
        return "soft_label_range" if is_fraction and not for_noise else "label_range"

    return faults.report_first(bad, describe, targets, code=code)


def report_rows(bad: Tensor, rows: Tensor, owner: str, for_several: str) -> Tensor:
    """Report rows of labels, classes last. `for_several` is the fix if they are multi-label."""

    def is_no_label(low: float, high: float, total: float) -> bool:
        return not math.isfinite(total) or (low == high and low in PADDING_MARKS)

    def describe(low: float, high: float, total: float, largest_total: float) -> str:
        if is_no_label(low, high, total) or not -_NOISE <= low <= high <= 1 + _NOISE:
            worst = total if not math.isfinite(total) else high if high > 1 else low
            return _describe_target(worst, "categorical", owner)
        got = f"sums to {faults.number(total)}, but a categorical row sums to 1"
        if total == 0:
            got = "is all zeros, so its sum is 0, not 1"
        if largest_total > 1.5:
            fix = f"If a sample can have several classes, {for_several}."
        elif total == 0:
            fix = (
                "One-hot coding makes such rows of 1-based labels: subtract 1 first. If the row "
                "is padding or a reward of 0, give it a sample weight of 0."
            )
        else:
            fix = "Divide each row by its sum: y = y / y.sum(-1, keepdims=True)"
        if low < 0 or high > 1:
            got = f"runs from {low:.4g} to {high:.4g}, but categorical targets lie in [0, 1]"
        return f"{owner} got a row of labels that {got}. {fix}"

    def code(low: float, high: float, total: float, _: float) -> str:
        return "label_range" if is_no_label(low, high, total) else "label_form"

    def evidence(bad: Tensor, rows: Tensor) -> list[Tensor]:
        sums = ops.sum(rows, -1)
        of_first = (faults.first(bad, x) for x in (ops.min(rows, -1), ops.max(rows, -1), sums))
        return [*of_first, faults.extremes(sums, bad)[1]]

    return faults.report(ops.any(bad), describe, evidence, bad, rows, code=code)


def report_padding(owner: str, labels: Tensor) -> Tensor:
    """Report a sequence whose last step is a pipeline's padding, which nothing hides."""
    last = ops.equal(to_float(labels[:, -1:]), -1.0)
    message = (
        f"{owner} scores the -1 with which pipeline has padded the labels, as if it were a target. "
        "Put a Masking layer first in the model, or give the samples as (x, y, weights) with a "
        "weight of 1 for each step, and use weighted_metrics."
    )
    is_padded = ops.all(last, tuple(range(1, len(labels.shape))))
    return faults.report(ops.any(is_padded), lambda: message, code="scored_padding")
