"""Validation data that fails, or that is not like the training data."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import census, feeds, probes
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.scored import CROSSENTROPIES
from safelayers.checks.subject import Subject, cause_and_fix, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import inventory
from safelayers.models import arguments

_SURE = 4.5  # standard deviations
_PREPARE = (
    "Prepare both alike: put the scaling inside the model, as Rescaling(1 / 255) or an adapted "
    "Normalization(), or apply the training data's scaler to the validation data."
)
_STRATIFY = "Give both sides every class: safelayers.data.split((x, y), 0.2, seed=0, stratify=y)"
_FORM = "Give it the form of the training data: validation_data=(x, y), or a dataset of batches."


def unreadable_validation(subject: Subject) -> Iterator[Finding]:
    try:
        subject.held_out  # noqa: B018
    except NotRun as reason:
        if (failure := reason.__cause__) is None:
            raise
        cause, fix = cause_and_fix(failure)
        if not isinstance(failure, SafeLayersError) or not cause:
            cause, fix = gist(failure), _FORM
        yield error(f"Reading the validation data fails. {cause}", fix)


def validation_crash(subject: Subject) -> Iterator[Finding]:
    held_out, model = subject.held_out, subject.model
    batch = held_out.not_finite or held_out.batches[0]
    forms = ([x[1:] for x in each.shapes] for each in (batch, subject.batch))
    is_usual = next(forms) == next(forms) and len(subject.sides) == 2 and not held_out.not_finite
    if is_usual and not inventory.overrides(model, "train_step", "test_step"):
        return  # the training step has shown that it works
    subject.unless_explained(*subject.errors)
    subject.require_a_step()
    try:
        with subject.taken_back():
            loss = probes.loss_in(model.test_on_batch(*batch, return_dict=True))
    except Exception as failure:
        cause, fix = cause_and_fix(failure)
        if not isinstance(failure, SafeLayersError) or not cause:
            cause, fix = (
                gist(failure),
                "Write a test_step that suits your train_step." if is_usual else _FORM,
            )
        yield error(
            f"Validation would fail after the first epoch, on data of the shapes {batch.shapes}, "
            f"where training has {subject.batch.shapes}. {cause}",
            fix,
        )
        return
    if held_out.not_finite and not math.isfinite(loss):
        yield error(
            "The validation data holds NaN or inf, and so val_loss is not finite.",
            "Drop those rows, or fill them in as those of the training data are.",
        )
    elif loss == 0 and not model.loss and not inventory.overrides(model, "test_step"):
        yield warning(
            "Only train_step computes a loss, so validation has none, or always 0.",
            "Write a test_step that computes the same loss.",
        )


def validation_classes(subject: Subject) -> Iterator[Finding]:
    plan = subject.plan
    subject.held_out  # noqa: B018
    if plan.split:
        try:
            arguments.check_split(subject.model, feeds.arrays(plan.data).y, plan.split)
        except SafeLayersError as refusal:
            cause, _, fix = gist(refusal).partition(" Shuffle")
            yield error(cause, f"Shuffle{fix}")
            return
    labels = list(map(id, feeds.leaves(subject.batch.y)))
    for t in subject.targets:
        if t.family not in CROSSENTROPIES or census.classes_of(t.labels) is None:
            continue
        (trained, gap), (tested, other_gap) = census.classes(subject, labels.index(id(t.labels)))
        if trained is None or tested is None:
            continue
        ids = np.union1d(trained, tested)
        ids = ids[(ids >= 0) & (ids != t.setting("ignore_class"))]
        if not gap and len(lone := _only_in(tested, trained, ids, always=True)):
            yield warning(
                f"{_classes(lone, tested, 'validation')} The {t.name} is never trained on that, so "
                "those rows will be wrong.",
                _STRATIFY,
            )
        elif not other_gap and len(lone := _only_in(trained, tested, ids)):
            yield warning(
                f"{_classes(lone, trained, 'training')} The validation score of the {t.name} says "
                "nothing about that.",
                _STRATIFY,
            )
        elif gap or other_gap:
            raise NotRun(gap or other_gap)


def _only_in(own: np.ndarray, other: np.ndarray, ids: np.ndarray, always: bool = False) -> Any:
    """The classes that `other` lacks, unless a shuffle could well have put them all on one side."""
    lone, counts = np.unique(own[np.isin(own, ids) & ~np.isin(own, other)], return_counts=True)
    chance = len(ids) * (len(own) / (len(own) + len(other))) ** counts.max(initial=0)
    is_felt = counts.sum() >= max(3, 0.05 * len(own)) and len(other) >= 10 * len(ids)
    return lone if chance < 1e-3 or (always and is_felt) else lone[:0]


def _classes(lone: np.ndarray, ids: np.ndarray, side: str) -> str:
    named = ", ".join(f"{label:g}" for label in lone[:5]) + " and more" * (len(lone) > 5)
    occur = f"Class {named} occurs" if len(lone) == 1 else f"The classes {named} occur"
    return f"{occur} only in the {side} data, in {np.isin(ids, lone).mean():.0%} of its rows."


def validation_inputs(subject: Subject) -> Iterator[Finding]:
    subject.held_out  # noqa: B018
    if len(subject.sides) < 2:
        raise NotRun("the validation data does not have the form of the training data")
    sides = [side.some_rows() for side in subject.sides]
    amounts = [t.labels for t in subject.known_targets if t.family == "regression"]
    inputs = feeds.leaves(subject.batch.x)
    for place, example in enumerate(feeds.leaves(subject.batch[:2])):
        is_numbers = isinstance(example, np.ndarray) and example.dtype.kind in "iuf"
        if not is_numbers or not (place < len(inputs) or any(example is y for y in amounts)):
            continue
        parts = [[feeds.leaves(batch)[place] for batch in side] for side in sides]
        what = "targets" if place >= len(inputs) else "inputs" if len(inputs) == 1 else None
        if difference := _difference(parts, bool(subject.plan.split)):
            yield warning(
                f"The validation {what or f'values of input {place}'} seem to be prepared "
                f"differently: {difference}.",
                "Give both sides one order of channels: x = x[..., ::-1]"
                if "channels" in difference
                else "Scale them with the mean and the spread of the training targets."
                if what == "targets"
                else _PREPARE,
            )
            return  # an autoencoder's targets would say the same


def _difference(parts: list[list[np.ndarray]], is_split: bool) -> str | None:
    """`parts` are the batches of one array, in training and in validation."""
    by_column = len({x.shape[-1] for side in parts for x in side}) == 1 and parts[0][0].ndim > 1
    (means, squares), (other_means, other_squares) = (_moments(x, by_column) for x in parts)
    if min(len(means), len(other_means)) < 8:
        return None
    centre, other_centre = np.median(means, axis=0), np.median(other_means, axis=0)
    gaps, other_gaps = (
        _distance(means, squares, centre),
        _distance(other_means, other_squares, other_centre),
    )
    sizes, other_sizes = np.sqrt(squares), np.sqrt(other_squares)
    found = _apart(sizes, other_sizes, 20)
    # The end of a series may drift by itself, and one array that is split has one preparation.
    if not found.any() and not is_split:
        spread = np.quantile(gaps, 0.75, axis=0)
        moved = (np.abs(centre - other_centre) > 1.2 * spread) & (spread > 0)
        found = _apart(gaps, other_gaps, 1.8) | _ranks_differ(means, other_means, moved)
        found &= ~_is_series(other_means)
        found &= found.sum() >= min(2, len(found))
    if found.any():
        column = int(found.argmax())
        is_one = by_column and parts[0][0].ndim == 2 and not found.all()
        (low, high), (other_low, other_high) = (
            _ends([x[:, column] if is_one else x for x in side]) for side in parts
        )
        return (
            f"{f'column {column} runs' if is_one else 'they run'} from {other_low:.3g} to "
            f"{other_high:.3g}, but from {low:.3g} to {high:.3g} in training"
        )
    if parts[0][0].ndim == 4 and means.shape[1] == 3 and _is_reversed(means, other_means):
        return "their channels match those of training only in reverse, as BGR does RGB"
    return None


def _moments(parts: list[np.ndarray], by_column: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each row and column (or channel), the mean and the mean square."""
    rows = [x.reshape(len(x), -1, x.shape[-1] if by_column else 1) for x in parts if x.size]
    means = np.concatenate([x.mean(axis=1, dtype="float64") for x in rows])
    squares = np.concatenate([np.square(x, dtype="float64").mean(axis=1) for x in rows])
    finite = np.isfinite(squares).all(axis=1)
    return means[finite], squares[finite]


def _distance(means: np.ndarray, squares: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(squares - means**2, 0) + (means - centre) ** 2)


def _ends(parts: list[np.ndarray]) -> tuple[float, float]:
    return min(float(np.nanmin(x)) for x in parts), max(float(np.nanmax(x)) for x in parts)


def _apart(a: np.ndarray, b: np.ndarray, factor: float) -> np.ndarray:
    """The columns in which one side's usual size is that many times the other's."""
    less, more = np.sort([np.quantile(x, 0.75, axis=0) for x in (a, b)], axis=0)
    return _ranks_differ(a, b, (more > factor * less) & (less > 0))


def _ranks_differ(a: np.ndarray, b: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Those of these columns that the Mann-Whitney test tells apart. Outliers cannot sway it."""
    found, n, m = np.zeros_like(columns), len(a), len(b)
    for column in np.flatnonzero(columns)[:256]:
        ordered = np.sort(a[:, column])
        wins = sum(np.searchsorted(ordered, b[:, column], side).sum() for side in ("left", "right"))
        found[column] = abs(wins - n * m) / 2 > _SURE * math.sqrt(n * m * (n + m + 1) / 12)
    return found


def _is_series(x: np.ndarray) -> np.ndarray:
    """The columns in which a row is much like the one before."""
    return np.square(np.diff(x, axis=0)).mean(axis=0) <= x.var(axis=0)


def _is_reversed(means: np.ndarray, other_means: np.ndarray) -> bool:
    tint, other = (x[:, :1] - x[:, 2:] for x in (means, other_means))
    mirrored = abs(tint.mean() + other.mean()) < 0.25 * abs(tint.mean() - other.mean())
    return bool(_ranks_differ(tint, other, np.array([mirrored]))[0])
