"""This module finds the faults of a built-in loss or metric that only a batch's values show."""

from collections.abc import Callable
from typing import NamedTuple

from safelayers.frameworks import Tensor, dtype_of, native, ops, to_float
from safelayers.guarding import faults
from safelayers.reading import broadcasting, labels
from safelayers.reading.builtin_specs import BuiltinSpec, Form, Holds, LossSpec, Takes
from safelayers.reading.head_inference import Head
from safelayers.reading.output_logits import SUM_TOLERANCE
from safelayers.reading.output_spec import OutputSpec

_TOLERANCE = 1e-2  # Half precision rounds a mean of probabilities past 1.


class ScoredBatch(NamedTuple):
    """A loss or a metric is handed this batch.

    For a metric, `excused` says that the loss has weights or a mask.
    """

    labels: Tensor
    output: Tensor
    weights: Tensor | None
    mask: Tensor | None
    excused: bool = False

    def counted(self, like: Tensor, part: BuiltinSpec) -> Tensor:
        """Flag what neither the mask nor the weights leave out of `like`, whose first axis is the
        batch.
        """
        real: Tensor = True
        for flags in self.mask if part.reads_mask else None, self.weights:
            if flags is None:
                continue
            # The loss or metric lines up such flags in a way of its own.
            if not broadcasting.can_spread(flags, like):
                return ops.zeros_like(like, "bool")
            real = _both(real, broadcasting.spread(ops.cast(flags, "bool"), like, "sample_weight"))
        return real


Check = Callable[[ScoredBatch], None]
Adapt = Callable[[ScoredBatch], ScoredBatch]


def _both(a: Tensor, b: Tensor) -> Tensor:
    """Plain `True` stands for everywhere, and costs nothing."""
    return b if a is True else a if b is True else a & b


def _everywhere(real: Tensor, like: Tensor) -> Tensor:
    return ops.ones_like(like, "bool") if real is True else real


def _fix(part: BuiltinSpec, *others: str) -> str:
    fix = ", or ".join(
        [f"write {part.replacement} in its place"] * bool(part.replacement) + list(others)
    )
    return f"{fix[0].upper()}{fix[1:]}."


def _classes_last(x: Tensor, part: BuiltinSpec) -> Tensor:
    """Move the class axis to the end."""
    is_last = part.axis in (-1, len(x.shape) - 1) or len(x.shape) < 2
    return x if is_last else ops.moveaxis(x, part.axis, -1)


def labels_and_real_positions(batch: ScoredBatch, part: BuiltinSpec) -> tuple[Tensor, Tensor]:
    """Return the labels and which positions count.

    Ids lose their axis of 1, and rows get their classes last.
    """
    y = batch.labels
    if part.form is Form.IDS:
        spec = OutputSpec(Head(), tuple(y.shape), tuple(batch.output.shape), part.axis)
        if len(y.shape) > 1 and spec.labels_are_column:
            y = _classes_last(y, part)[..., 0]
        y = to_float(y) if "float" in dtype_of(y) else labels.widen_ids(y, 0, part.name)
    else:
        y = _classes_last(to_float(y), part)
    real = batch.counted(y[..., 0] if part.form is Form.ROWS else y, part)
    if part.ignore_class is not None and part.form is not Form.ROWS:
        real = _both(real, ops.not_equal(y, part.ignore_class))
    return y, real


def check_ids(part: BuiltinSpec, classes: int, checked_by_loss: bool, batch: ScoredBatch) -> None:
    if checked_by_loss and not batch.excused:
        return
    labels.widen_ids(batch.labels, classes, part.name)  # This refuses a type that rounds the ids.
    y, real = labels_and_real_positions(batch, part)
    bad = _both(real, labels.bad_ids(y, classes))
    if not checked_by_loss:
        labels.report_ids(bad, y, _everywhere(real, y), classes, part.name)
        return

    def describe(label: float) -> str:
        return (
            f"{part.name} got the label {faults.number(label)}, which is no class. The loss leaves "
            f"it out by its weight, but it would count here. {_fix(part, 'use weighted_metrics')}"
        )

    faults.report_first(bad, describe, y, code="wrong_metric")


def check_label_probabilities(part: BuiltinSpec, batch: ScoredBatch) -> None:
    y, real = labels_and_real_positions(batch, part)

    def note(message: str) -> str:
        if not part.replacement or "ignore_class" not in message:
            return message
        return f"{message} (that argument is one of {part.replacement})."

    with faults.noting(note):
        if native.bounds_binary_labels and (part.family, part.takes) == (
            "binary",
            Takes.PROBABILITIES,
        ):
            fix = f"On torch it takes no noise either: write {part.replacement} in its place."
            outside = _both(real, ~((y >= 0) & (y <= 1)))
            labels.report_targets(outside, y, "binary", part.name, for_noise=fix)
            return
        if part.holds is not Holds.DISTRIBUTIONS:
            labels.report_targets(_both(real, labels.bad_targets(y)), y, "binary", part.name)
            return
        if native.surely_none(bad := labels.bad_distributions(y)):
            return
        bad = _both(real, bad & ~labels.are_recipes(y))
        if len(y.shape) > 2:  # In a sequence, a row of zeros adds nothing to the loss.
            bad = bad & ops.any(ops.not_equal(y, 0.0), -1)
        for_several = 'end the model in a sigmoid, with "binary_crossentropy"'
        labels.report_rows(bad, y, part.name, for_several)


def check_binary_labels(part: BuiltinSpec, loss: LossSpec, batch: ScoredBatch) -> None:
    y, real = labels_and_real_positions(batch, part)
    good = ops.equal(y, 0.0) | (y >= 1 if part.holds is Holds.BOOLEANS else ops.equal(y, 1.0))

    def describe(label: float) -> str:
        got = f"{part.name} got the label {faults.number(label)}, but it counts only 0 and 1."
        if loss.family == "regression":
            return f'{got} For a regression write metrics=["mae"].'
        if 0 < label < 1:
            return f"{got} {_fix(part, 'round the labels')}"
        return f"{got} Recode the classes as 0 and 1; for padding, use weighted_metrics."

    faults.report_first(_both(real, ~good), describe, y, code="wrong_metric")


def check_one_hot(part: BuiltinSpec, loss: LossSpec, batch: ScoredBatch) -> None:
    y, real = labels_and_real_positions(batch, part)
    sums = ops.sum(y, -1)
    # A categorical loss has judged all rows but those of padding.
    bad = ~(sums > 0) if loss.family == "categorical" else labels.bad_sums(sums)

    def describe(total: float) -> str:
        return (
            f"{part.name} takes each row of labels for one class, but got a row that sums to "
            f"{faults.number(total)}. {_fix(part, 'weigh padding by 0 in weighted_metrics')}"
        )

    faults.report_first(_both(real, bad), describe, sums, code="wrong_metric")


def check_ignored_class(part: BuiltinSpec, loss: LossSpec, batch: ScoredBatch) -> None:
    y, real = labels_and_real_positions(batch, part)
    ignored: int = loss.ignore_class  # type: ignore[assignment]
    if loss.family != "categorical":
        found = ops.equal(y, ignored)
        found = ops.any(found, -1) if part.form is Form.ROWS else found
    elif 0 <= ignored < y.shape[-1]:
        found = y[..., ignored] > 0.5
        found = found if part.form is Form.ROWS else found[..., None]
    else:
        return  # Such rows are no labels at all, which another check finds.
    message = (
        f"{part.name} would count the positions labelled {ignored}, which {loss.name} leaves out "
        f"by ignore_class. {_fix(part, 'give them a weight of 0 in weighted_metrics')}"
    )
    faults.report(ops.any(_both(real, found)), lambda: message, code="wrong_metric")


def check_mask(part: BuiltinSpec, batch: ScoredBatch) -> None:
    if batch.mask is None:
        return
    y, real = labels_and_real_positions(batch, part)
    like = y[..., 0] if part.form is Form.ROWS else y
    if not broadcasting.can_spread(batch.mask, like):
        return
    padding = ~broadcasting.spread(ops.cast(batch.mask, "bool"), like, "The output's mask")
    message = (
        f"{part.name} does not read the output's mask, so it would count the padding. "
        f"{_fix(part, 'give the padding a weight of 0 in weighted_metrics')}"
    )
    faults.report(ops.any(_both(real, padding)), lambda: message, code="wrong_metric")


def check_output_probabilities(part: BuiltinSpec, fix: str, code: str, batch: ScoredBatch) -> None:
    output = _classes_last(to_float(ops.stop_gradient(batch.output)), part)
    if (real := batch.counted(output, part)) is not True:
        output = ops.where(real, output, 0.0)
    least, most = ops.min(output, initial=0.0), ops.max(output, initial=0.0)
    outside = least < -_TOLERANCE
    # Keras divides rows by their sum, so only other outputs must stay below 1.
    if part.form is not Form.ROWS:
        outside = outside | (most > 1 + _TOLERANCE)

    def describe(least: float, most: float) -> str:
        got = f"but got {least if least < -_TOLERANCE else most:.4g}"
        return f"{part.name} takes the output for probabilities, {got}. {_fix(part, fix)}"

    faults.report(outside, describe, lambda *ends: ends, least, most, code=code)


def check_whole_weights(part: BuiltinSpec, batch: ScoredBatch) -> None:
    if batch.weights is None or "float" not in dtype_of(batch.weights):
        return

    def describe(weight: float) -> str:
        return (
            f"{part.name} counts in integers, so it would round down the weight {weight:.4g}. "
            + _fix(part, 'give it dtype="float32"')
        )

    weights = to_float(batch.weights)
    faults.report_first(
        ops.not_equal(weights, ops.floor(weights)), describe, weights, code="wrong_metric"
    )


def check_logits(part: BuiltinSpec, code: str, batch: ScoredBatch) -> None:
    output = _classes_last(to_float(ops.stop_gradient(batch.output)), part)
    are_probabilities = ops.all(output >= 0) & ops.all(
        ops.abs(ops.sum(output, -1) - 1) < SUM_TOLERANCE
    )
    message = (
        f"{part.name} takes the output for logits, but it is made of softmaxes, and its values are "
        f"probabilities. {_fix(part, 'remove from_logits=True')}"
    )
    faults.report(are_probabilities & (ops.size(output) > 0), lambda: message, code=code)


def check_transcripts(part: BuiltinSpec, classes: int, batch: ScoredBatch) -> None:
    y = labels.widen_ids(batch.labels, classes, part.name)

    def describe(label: float) -> str:
        return (
            f"{part.name} got the label {faults.number(label)}, but the output has {classes} "
            "classes, the blank among them. Number the symbols from 1 and pad with 0, or write "
            "CTCLoss(), which takes -1 as padding too."
        )

    faults.report_first(
        _both(batch.counted(y, part), labels.bad_ids(y, classes)), describe, y, code="ctc_targets"
    )


def replace_invalid_ids(part: BuiltinSpec, classes: int, y: Tensor) -> Tensor:
    """Replace ids that are no class by 0.

    Uncompiled, the framework's own error would come before the fault's, and on a GPU it would end
    the process.
    """
    wide = labels.widen_ids(y, 0, part.name)
    bad = labels.bad_ids(wide, classes)
    if part.ignore_class is not None:
        bad = bad & ops.not_equal(wide, part.ignore_class)
    return ops.where(bad, ops.zeros_like(y), y)


def without_void(part: BuiltinSpec, marks: list[int], batch: ScoredBatch) -> ScoredBatch:
    """Give an IoU's void labels a weight of 0. Only Keras's later releases leave them out."""
    y = labels.widen_ids(batch.labels, 0, part.name)
    void = faults.either(*(ops.equal(y, mark) for mark in marks))
    if batch.weights is None:
        weights = ops.cast(~void, "int32")
    elif broadcasting.can_spread(batch.weights, y):
        weights = broadcasting.spread(batch.weights, y, "sample_weight")
        weights = ops.where(void, ops.zeros_like(weights), weights)
    else:
        return batch
    return batch._replace(labels=ops.where(void, ops.zeros_like(y), y), weights=weights)


def without_missing_targets(
    part: BuiltinSpec, batch: ScoredBatch, step_weights: Tensor
) -> ScoredBatch:
    """Keep from a plain regression metric the NaN targets that the step gives a weight of 0.

    Keras would log NaN. Its result on finite targets does not change.
    """
    y, rank = batch.labels, len(batch.output.shape)
    y = y[..., None] if len(y.shape) < rank else y
    fits = broadcasting.fits(broadcasting.known_shape(y), broadcasting.known_shape(batch.output))
    if not fits or rank < 2 or (part.needs_matrices and rank > 2):
        return batch
    if (missing := labels.excused_nan(y, step_weights)) is None:
        return batch
    weights = ops.cast(~ops.any(missing, -1), "float32")
    if batch.weights is not None:  # On tf_keras this is the mask.
        weights = weights * broadcasting.spread(to_float(batch.weights), weights, "The mask")
    return batch._replace(labels=ops.where(missing, ops.zeros_like(y), y), weights=weights)
