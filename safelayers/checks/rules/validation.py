"""Validation data that fails, or that is not like the training data."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import census, differences, probes, slicing
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.scored import CROSSENTROPIES
from safelayers.checks.subject import Subject
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.checks.wording import cause_and_fix, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import introspection
from safelayers.models import fit_arguments

_PREPARE = (
    "Prepare both alike: put the scaling inside the model, as Rescaling(1 / 255) or an adapted "
    "Normalization(), or apply the training data's scaler to the validation data."
)
_STRATIFY = "Give both sides every class: safelayers.data.split((x, y), 0.2, seed=0, stratify=y)"
_FORM = "Give it the form of the training data: validation_data=(x, y), or a dataset of batches."


def _explained(failure: BaseException, fix: str) -> tuple[str, str]:
    """Its cause, and its own fix if it is an error of ours that has one."""
    cause, own = cause_and_fix(failure)
    return (cause, own) if isinstance(failure, SafeLayersError) and cause else (gist(failure), fix)


def unreadable_validation(subject: Subject) -> Iterator[Finding]:
    try:
        subject.held_out  # noqa: B018
    except NotRun as reason:
        if (failure := reason.__cause__) is None:
            raise
        cause, fix = _explained(failure, _FORM)
        yield error(f"Reading the validation data fails. {cause}", fix)


def validation_crash(subject: Subject) -> Iterator[Finding]:
    held_out, model = subject.held_out, subject.model
    batch = held_out.not_finite or held_out.batches[0]
    forms = ([x[1:] for x in each.shapes] for each in (batch, subject.batch))
    is_usual = next(forms) == next(forms) and len(subject.sides) == 2 and not held_out.not_finite
    if is_usual and not introspection.overrides(model, "train_step", "test_step"):
        return  # the training step has shown that it works
    subject.unless_explained(*subject.errors)
    subject.require_a_step()
    try:
        with subject.taken_back(), user_code():
            logs = model.test_on_batch(*batch, return_dict=True)
    except UserCodeError as stopped:
        usual_fix = "Write a test_step that suits your train_step." if is_usual else _FORM
        cause, fix = _explained(stopped.failure, usual_fix)
        yield error(
            f"Validation would fail after the first epoch, on data of the shapes {batch.shapes}, "
            f"where training has {subject.batch.shapes}. {cause}",
            fix,
        )
        return
    loss = probes.loss_in(logs)
    if held_out.not_finite and not math.isfinite(loss):
        yield error(
            "The validation data holds NaN or inf, and so val_loss is not finite.",
            "Drop those rows, or fill them in as those of the training data are.",
        )
    elif loss == 0 and not model.loss and not introspection.overrides(model, "test_step"):
        yield warning(
            "Only train_step computes a loss, so validation has none, or always 0.",
            "Write a test_step that computes the same loss.",
        )


def validation_classes(subject: Subject) -> Iterator[Finding]:
    plan = subject.plan
    subject.held_out  # noqa: B018
    if plan.split:
        try:
            fit_arguments.check_split(subject.model, slicing.arrays(plan.data).y, plan.split)
        except SafeLayersError as refusal:
            cause, _, fix = gist(refusal).partition(" Shuffle")
            yield error(cause, f"Shuffle{fix}")
            return
    labels = list(map(id, slicing.leaves(subject.batch.y)))
    for t in subject.targets:
        if t.family not in CROSSENTROPIES or census.classes_of(t.labels) is None:
            continue
        (trained, gap), (tested, other_gap) = census.classes(subject, labels.index(id(t.labels)))
        if trained is None or tested is None:
            continue
        ids = np.union1d(trained, tested)
        ids = ids[(ids >= 0) & (ids != t.spec.ignore_class)]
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
    sides = [side.some_rows() for side in subject.both_sides]
    amounts = [t.labels for t in subject.known_targets if t.family == "regression"]
    inputs = slicing.leaves(subject.batch.x)
    for place, example in enumerate(slicing.leaves(subject.batch[:2])):
        is_numbers = isinstance(example, np.ndarray) and example.dtype.kind in "biuf"
        if not is_numbers or not (place < len(inputs) or any(example is y for y in amounts)):
            continue
        parts = [[slicing.leaves(batch)[place] for batch in side] for side in sides]
        what = "targets" if place >= len(inputs) else "inputs" if len(inputs) == 1 else None
        if difference := differences.between(parts, bool(subject.plan.split)):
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
