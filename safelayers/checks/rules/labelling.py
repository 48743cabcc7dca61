"""Labels that the loss, or the head, cannot do justice to."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import feeds, probes
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored import Target
from safelayers.checks.subject import Subject
from safelayers.guarding.faults import number
from safelayers.reading.proofs import Kind

_REACH = {Kind.SIGMOID: (0, 1), Kind.SOFTMAX: (0, 1), Kind.TANH: (-1, 1), Kind.RELU: (0, math.inf)}


def _shapes(t: Target) -> str:
    return f"The labels have shape {t.labels.shape} and the {t.name} has shape {t.values.shape}"


def label_form(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        family = t.stock_family
        if family == "sparse" and t.units > 1 and not t.has_ids:
            yield error(
                f"{_shapes(t)}, but {t.loss_name} wants one class id a position.",
                'For one-hot labels use loss="categorical_crossentropy", or AutoCrossentropy().'
                if t.same_shape
                else f"Change the labels or the model so that the labels are {t.positions}.",
            )
        elif family in ("categorical", "binary") and not t.same_shape:
            yield error(
                f"{_shapes(t)}, but {t.loss_name} wants one label a unit.",
                'For class ids use loss="sparse_categorical_crossentropy", or AutoCrossentropy().'
                if t.has_ids
                else "Give the last layer as many units as the labels have columns.",
            )
        elif t.family == "categorical" and t.units > 1 and t.same_shape:
            sums = t.real_labels.sum(axis=-1)
            # In a sequence or an image, a row of zeros is padding.
            odd = sums[(np.abs(sums - 1) > 1e-2) & ((sums != 0) | (t.values.ndim == 2))]
            if len(odd):
                yield error(
                    f"{len(odd)} of {len(sums)} rows of labels for the {t.name} do not sum to 1 "
                    f"(one sums to {odd[0]:.3g}), but {t.loss_name} wants one class a row.",
                    "One-hot coding of 1-based labels makes rows of zeros: subtract 1 first."
                    if not odd.any()
                    else 'For several classes a sample use a sigmoid and "binary_crossentropy".',
                )


def label_range(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.family == "sparse" and t.has_ids:
            ids = t.real_labels
            bad = ids[(ids < 0) | (ids >= t.units) | (ids != np.floor(ids))]
            if len(bad):
                yield error(
                    f"The labels hold {number(float(bad[0]))}, but the {t.name} has {t.units} "
                    f"units, so they must be whole numbers from 0 to {t.units - 1}.",
                    _mend_ids(ids, float(bad[0]), t.units),
                )
        elif t.family == "binary" and t.same_shape and t.real_labels.size:
            low, high = t.real_labels.min(), t.real_labels.max()
            if low < -1e-3 or high > 1 + 1e-3:
                yield error(
                    f"The labels for the {t.name} run from {low:.4g} to {high:.4g}, but a binary "
                    "crossentropy needs them in the range [0, 1].",
                    "Recode two classes as 0 and 1, give more classes a softmax of one unit each, "
                    "or scale the targets: y = (y - y.min()) / (y.max() - y.min())",
                )


def _mend_ids(ids: np.ndarray, bad: float, units: int) -> str:
    if not bad.is_integer():
        return "Resize a mask with nearest-neighbour interpolation; give soft labels as rows."
    if ids.min() == 1 and ids.max() == units:
        return "They look 1-based. Subtract 1: y = y - 1"
    if bad < 0 or bad == 255:
        return f"If it marks padding, give the loss ignore_class={number(bad)}."
    return (
        f"Give the last layer {number(float(ids.max()) + 1)} units, or number the classes from 0."
    )


def unreachable_targets(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.head.kind not in _REACH or not t.same_shape or not t.real_labels.size:
            continue
        labels, (low, high) = t.real_labels, _REACH[t.head.kind]
        slack = 0.05 * (labels.std() if high == math.inf else high - low)
        outside = np.mean((labels < low - slack) | (labels > high + slack))
        if t.family == "regression" and outside > 0.02:
            yield error(
                f"The {t.name} comes from a {t.head.kind.value}, which stays in [{low}, {high}], "
                f"but {outside:.0%} of the targets lie outside: they run from {labels.min():.3g} "
                f"to {labels.max():.3g}.",
                "Remove the last layer's activation, or scale the targets to its range.",
            )
        elif (
            t.head.kind is Kind.SOFTMAX
            and t.head.axis == t.axis
            and t.units > 1
            and t.stock_family in ("binary", "regression")
            and (share := np.mean(labels.sum(axis=-1) > 1.1)) > 0.02
        ):
            yield error(
                f"The {t.name} comes from a softmax, whose rows sum to 1, but {share:.0%} of the "
                "targets' rows sum to more.",
                'For several labels a sample use activation="sigmoid".',
            )


def regression_on_classes(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.family != "regression" or not (t.has_ids or (t.units == 1 and t.values.ndim <= 2)):
            continue
        ids, counts = np.unique(t.real_labels, return_counts=True)
        if not np.array_equal(ids, np.arange(len(ids))) or not 2 <= len(ids) <= 1000:
            continue
        # Counts and ratings are whole numbers too, but they start at 1 or thin out.
        balanced = len(ids) >= 3 and counts.mean() >= 8 and counts.min() >= 0.4 * counts.mean()
        if t.has_ids or balanced:
            yield (error if t.has_ids else warning)(
                f"The labels for the {t.name} look like class ids, 0 to {len(ids) - 1}, but "
                f"{t.loss_name} is a regression loss, which takes them for amounts.",
                f'End in Dense({len(ids)}, "softmax"), with "sparse_categorical_crossentropy".',
            )


def broadcast(subject: Subject) -> Iterator[Finding]:
    fix = "Give both one shape. In a loss of your own: y_true, y_pred = align(y_true, y_pred)"
    targets = subject.known_targets
    for t in targets:
        if t.family == "regression" and not t.same_shape:
            yield error(f"{_shapes(t)}, so {t.loss_name} broadcasts them, or fails.", fix)
        elif t.is_custom and _one_a_row(t.labels) and _one_a_row(t.values):
            guess = np.linspace(0.1, 0.9, len(t.values), dtype="float32").reshape(t.values.shape)
            orders = guess, guess[::-1], np.roll(guess, 1, 0), np.roll(guess, 2, 0)
            if _all_equal([t.score(x) for x in orders]) and t.score(guess) != t.score(guess / 2):
                yield error(
                    f"{_shapes(t)}, and the loss {t.loss_name} is the same in whatever order the "
                    "predictions come: it broadcasts each against every label.",
                    fix,
                )
    if not targets and probes.has_own_objective(subject.model):
        yield from _broadcast_in_step(subject, fix)


def _one_a_row(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.size == len(x) >= 4 and len(np.unique(x)) > 1


def _all_equal(losses: list[float]) -> bool:
    return bool(np.ptp(losses) <= 2e-6 * np.abs(losses).max())


def _broadcast_in_step(subject: Subject, fix: str) -> Iterator[Finding]:
    batch = subject.batch
    if not _one_a_row(batch.y) or batch.weights is not None:
        return
    subject.require_a_step()
    with contextlib.suppress(Exception):  # outputs that hardly differ would prove nothing
        if not any(_one_a_row(y) and y.std() > 1e-3 for y in subject.typical.outputs):
            return
        orders = batch.y, batch.y[::-1].copy(), np.roll(batch.y, 1, 0), np.roll(batch.y, 2, 0)
        *shuffled, constant = (
            subject.first_step(batch._replace(y=y)).loss
            for y in (*orders, feeds.rows(batch.y, [0] * batch.size))
        )
        if _all_equal(shuffled) and not _all_equal([shuffled[0], constant]):
            yield error(
                f"The step's loss is {shuffled[0]:.4g} in whatever order the labels of shape "
                f"{batch.y.shape} come: it broadcasts each prediction against every label.",
                fix,
            )


def ctc_targets(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.family == "ctc" and t.values.ndim == 3 and t.labels.ndim == 2:
            yield from _ctc_targets(t)


def _ctc_targets(t: Target) -> Iterator[Finding]:
    _, frames, classes = t.values.shape
    blank = getattr(t.loss, "blank", 0) % classes
    # More labels are of use only if their inputs have as many frames.
    for labels, weights in t.pool if len(t.pool) == 1 else [(t.labels, t.weights)]:
        labels = labels if weights is None else labels[weights.reshape(len(labels), -1).any(1)]
        real = (labels != blank) & (labels != -1)
        needed = real.sum(1) + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
        if labels.max() >= classes or (labels.min() < 0 and not t.is_ours):
            yield error(
                f"The CTC labels run from {labels.min():g} to {labels.max():g}, but the {t.name} "
                f"has {classes} classes, the blank among them.",
                "Give the last layer one unit a symbol and one for the blank. Pad with the blank, "
                "or use safelayers.CTCLoss(), which takes -1 too.",
            )
        elif (real[:, 1:] & ~real[:, :-1]).any():
            yield error(
                f"The CTC labels for the {t.name} use class {blank}, the blank, as a symbol.",
                "Number the symbols from 1, or use safelayers.CTCLoss(blank=-1) and pad with -1.",
            )
        elif needed.max() > frames and getattr(t.loss, "infeasible", None) != "skip":
            yield error(
                f"A CTC label needs {needed.max()} frames (its length plus its repeats), but the "
                f"{t.name} has {frames}. {np.mean(needed > frames):.0%} of the labels do not fit.",
                'Pool or stride less along time, or use safelayers.CTCLoss(infeasible="skip").',
            )
