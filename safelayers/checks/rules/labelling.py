"""Labels that the loss, or the head, cannot do justice to."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import probes, slicing
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules.endings import refused
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject
from safelayers.checks.user_code import user_code
from safelayers.frameworks import introspection, to_numpy, to_tensor
from safelayers.reading import builtin_specs, value_checks
from safelayers.reading.head_inference import Kind

_REACH = {Kind.SIGMOID: (0, 1), Kind.SOFTMAX: (0, 1), Kind.TANH: (-1, 1), Kind.RELU: (0, math.inf)}
_FOR_POSITIVES = "poisson", "mean_squared_logarithmic_error"
# Our crossentropy asks of labels what these do.
_STOCK_TWIN: dict[str | None, str] = {
    "sparse": "sparsecategoricalcrossentropy",
    "categorical": "categoricalcrossentropy",
    "binary": "binarycrossentropy",
}


def _shapes(t: Target) -> str:
    return f"The labels have shape {t.labels.shape} and the {t.name} has shape {t.values.shape}"


def label_form(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        family = t.stock_family
        # Some backends also take ids with a last axis of size 1, whichever the class axis is.
        may_be_ids = t.spec.has_ids or (t.units > 1 and t.labels.shape == (*t.spec.positions, 1))
        if t.pairing is not None and (found := refused(t, t.pairing.refuse_form)):
            yield from found
        elif family in CROSSENTROPIES and not (may_be_ids or t.spec.has_rows):
            yield error(
                f"{_shapes(t)}, so they are neither class ids nor one label a unit.",
                f"Change the labels or the model so that the labels are {t.spec.positions}."
                if family == "sparse"
                else "Give the last layer as many units as the labels have columns.",
            )
        elif t.family == "categorical" and t.units > 1 and t.spec.has_rows:
            yield from _in_any_labels(subject, t)


def label_range(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        is_shares = t.pairing is not None and t.pairing.part.holds is builtin_specs.Holds.SHARES
        is_shares = t.spec.has_rows and (is_shares or t.family == "binary")
        if is_shares or (t.family == "sparse" and t.spec.has_ids):
            yield from _in_any_labels(subject, t)


def _in_any_labels(subject: Subject, t: Target) -> list[Finding]:
    """What a guarded step would say of the labels, at whichever batch."""
    assumed = t.pairing.part if t.pairing else builtin_specs.KNOWN[_STOCK_TWIN[t.family]]
    name, instead = (t.loss_name, None) if t.is_ours else (assumed.name, assumed.instead)
    assumed = assumed.but(name=name, instead=instead, axis=-1, ignore_class=None)

    def look(t: Target) -> None:
        labels = t.real_labels
        if t.family == "categorical" and t.values.ndim > 2:
            labels = labels[labels.any(axis=-1)]  # in a sequence or an image, zeros are padding
        if _are_plain(t, labels):
            return  # which spares JAX a compilation of each operation
        batch = value_checks.ScoredBatch(to_tensor(labels), to_tensor(np.zeros((1, 1))), None, None)
        if t.family == "sparse":
            value_checks.ids(assumed, t.units, False, batch)
        else:
            value_checks.shares(assumed, batch)

    for each in t, *subject.in_validation(t):
        if found := refused(each, functools.partial(look, each)):
            return found
    return []


def _are_plain(t: Target, labels: np.ndarray) -> bool:
    if t.family == "sparse":
        return bool(((labels >= 0) & (labels < t.units) & (labels % 1 == 0)).all())
    sums_are_one = t.family != "categorical" or np.allclose(labels.sum(axis=-1), 1, atol=1e-2)
    return sums_are_one and bool((np.abs(labels - 0.5) <= 0.501).all())


def _reach(subject: Subject, t: Target) -> tuple[str, float, float] | None:
    """The last activation, and the range of what it gives."""
    if t.head.kind in _REACH:
        return t.head.kind.value, *_REACH[t.head.kind]
    for call in subject.typical.calls[::-1]:
        activation = getattr(call.layer, "activation", None)
        if (
            introspection.is_built_in(call.layer)
            and activation
            and np.array_equal(call.y, t.values)
        ):
            wide = np.geomspace(1e-2, 1e30, 200, dtype="float32")
            with user_code():
                values = to_numpy(activation(to_tensor(np.concatenate([-wide, wide])[None])))
            ends = np.array([np.nanmin(values), np.nanmax(values)], "float64").round(2) + 0.0
            low, high = np.where(np.abs(ends) < 1e3, ends, [-np.inf, np.inf]).tolist()
            name = getattr(activation, "__name__", "activation")
            if name != "log_softmax" and (low, high) != (-math.inf, math.inf):
                return name, low, high
    return None


def _aims_at_the_labels(t: Target, low: float, high: float) -> bool:
    """Whether the loss would rather have the labels than what the head can give of them."""
    if t.family == "regression" or t.is_poisson:
        return True
    if not t.is_custom or (truth := t.perfect()) is None:
        return False
    best, *others = map(t.score, (truth, truth.clip(low, high), truth * 0.9, truth * 1.1))
    return all(best < other - 1e-3 * abs(other) for other in others)


def unreachable_targets(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        # Where a regression's labels are broadcast, that is the fault to name.
        is_comparable = t.spec.has_rows or (t.spec.has_ids and t.is_poisson)
        if t.is_ours or not is_comparable or not t.real_labels.size:
            continue
        labels, (name, low, high) = t.real_labels, _reach(subject, t) or ("", -math.inf, math.inf)
        slack = 0.05 * (labels.std() if math.isinf(high - low) else high - low)
        outside = np.mean((labels < low - slack) | (labels > high + slack))
        span = f"they run from {labels.min():.3g} to {labels.max():.3g}"
        needs_positive = t.loss_name in _FOR_POSITIVES and np.mean(labels < -slack) > 0.02
        if outside > 0.02 and _aims_at_the_labels(t, low, high):
            fix = "Remove the last layer's activation, or scale the targets to its range."
            if needs_positive:
                fix = 'Remove the last activation, and use "mse", which takes negative targets.'
            elif t.is_poisson:
                fix = 'Give the last layer activation="softplus".'
            yield error(
                f"The {t.name} comes from a {name}, which stays in [{low:g}, {high:g}], but "
                f"{outside:.0%} of the targets lie outside: {span}.",
                fix,
            )
        elif needs_positive:
            yield error(
                f"{t.loss_name} is for targets of 0 or more, but for the {t.name} {span}.",
                'Use "mse", or shift the targets: y = y - y.min()',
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
        if t.family != "regression" or not (
            t.spec.has_ids or (t.units == 1 and t.values.ndim <= 2)
        ):
            continue
        ids, counts = np.unique(t.real_labels, return_counts=True)
        if not np.array_equal(ids, np.arange(len(ids))) or not 2 <= len(ids) <= 1000:
            continue
        # Counts and ratings are whole numbers too, but they start at 1 or thin out.
        balanced = len(ids) >= 3 and counts.mean() >= 8 and counts.min() >= 0.4 * counts.mean()
        if t.spec.has_ids or balanced:
            yield (error if t.spec.has_ids else warning)(
                f"The labels for the {t.name} look like class ids, 0 to {len(ids) - 1}, but "
                f"{t.loss_name} is a regression loss, which takes them for amounts.",
                f'End in Dense({len(ids)}, "softmax"), with "sparse_categorical_crossentropy".',
            )


def broadcast(subject: Subject) -> Iterator[Finding]:
    fix = "Give both one shape. In a loss of your own: y_true, y_pred = align(y_true, y_pred)"
    targets = subject.known_targets
    for t in targets:
        if (t.family == "regression" or t.is_poisson) and not t.spec.has_rows:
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
    # Outputs that hardly differ would prove nothing.
    if not any(_one_a_row(y) and y.std() > 1e-3 for y in subject.typical.outputs):
        return
    orders = batch.y, batch.y[::-1].copy(), np.roll(batch.y, 1, 0), np.roll(batch.y, 2, 0)
    *shuffled, constant = (
        subject.first_step(batch._replace(y=y)).loss
        for y in (*orders, slicing.rows(batch.y, [0] * batch.size))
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
