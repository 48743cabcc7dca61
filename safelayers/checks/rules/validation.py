"""These rules find validation data that fails, or that is not like the training data."""

import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, distribution_shift, row_hashes, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import cause_and_fix, summarize_error
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.scored_output import CROSSENTROPIES
from safelayers.checks.user_code import UserCodeError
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
    """Return a failure's cause, with its own fix if it is an error of ours, and else with `fix`."""
    cause, own = cause_and_fix(failure)
    return (
        (cause, own)
        if isinstance(failure, SafeLayersError) and cause
        else (summarize_error(failure), fix)
    )


def unreadable_validation(context: CheckContext) -> Iterator[Finding]:
    try:
        context.held_out  # noqa: B018
    except NotRun as reason:
        if (failure := reason.__cause__) is None:
            raise
        cause, fix = _explained(failure, _FORM)
        yield error(f"Reading the validation data fails. {cause}", fix)


def validation_crash(context: CheckContext) -> Iterator[Finding]:
    held_out, model = context.held_out, context.model
    batch = held_out.not_finite or held_out.batches[0]
    forms = ([x[1:] for x in each.shapes] for each in (batch, context.batch))
    is_usual = next(forms) == next(forms) and len(context.splits) == 2 and not held_out.not_finite
    if is_usual and not introspection.overrides(model, "train_step", "test_step"):
        return  # The training step has shown that the model works on such data.
    context.skip_if_found(*context.errors)
    context.require_a_step()
    try:
        logs = context.validation_logs
    except UserCodeError as stopped:
        usual_fix = "Write a test_step that suits your train_step." if is_usual else _FORM
        cause, fix = _explained(stopped.failure, usual_fix)
        yield error(
            f"Validation would fail after the first epoch, on data of the shapes {batch.shapes}, "
            f"where training has {context.batch.shapes}. {cause}",
            fix,
        )
        return
    loss = compiled_model.loss_in(logs)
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


def validation_classes(context: CheckContext) -> Iterator[Finding]:
    config = context.config
    context.held_out  # noqa: B018
    if config.split:
        try:
            fit_arguments.check_split(context.model, slicing.arrays(config.data).y, config.split)
        except SafeLayersError as refusal:
            cause, _, fix = summarize_error(refusal).partition(" Shuffle")
            yield error(cause, f"Shuffle{fix}")
            return
    labels = list(map(id, slicing.leaves(context.batch.y)))
    for scored in context.scored_outputs:
        if scored.family not in CROSSENTROPIES or row_hashes.classes_of(scored.labels) is None:
            continue
        (trained, unread_reason), (tested, other_unread_reason) = row_hashes.classes(
            context, labels.index(id(scored.labels))
        )
        if trained is None or tested is None:
            continue
        ids = np.union1d(trained, tested)
        ids = ids[(ids >= 0) & (ids != scored.spec.ignore_class)]
        if not unread_reason and len(exclusive := _only_in(tested, trained, ids, always=True)):
            yield warning(
                f"{_describe_classes(exclusive, tested, 'validation')} The {scored.name} is never "
                "trained on that, so those rows will be wrong.",
                _STRATIFY,
            )
        elif not other_unread_reason and len(exclusive := _only_in(trained, tested, ids)):
            yield warning(
                f"{_describe_classes(exclusive, trained, 'training')} The validation score of the "
                f"{scored.name} says nothing about that.",
                _STRATIFY,
            )
        elif unread_reason or other_unread_reason:
            raise NotRun(unread_reason or other_unread_reason)


def _only_in(
    own: np.ndarray, other: np.ndarray, ids: np.ndarray, always: bool = False
) -> np.ndarray:
    """Return the classes that `other` lacks, unless a shuffle could well have put them all on one
    side.
    """
    exclusive, counts = np.unique(own[np.isin(own, ids) & ~np.isin(own, other)], return_counts=True)
    probability = len(ids) * (len(own) / (len(own) + len(other))) ** counts.max(initial=0)
    is_common = counts.sum() >= max(3, 0.05 * len(own)) and len(other) >= 10 * len(ids)
    return exclusive if probability < 1e-3 or (always and is_common) else exclusive[:0]


def _describe_classes(exclusive: np.ndarray, ids: np.ndarray, side: str) -> str:
    named = ", ".join(f"{label:g}" for label in exclusive[:5]) + " and more" * (len(exclusive) > 5)
    occur = f"Class {named} occurs" if len(exclusive) == 1 else f"The classes {named} occur"
    return f"{occur} only in the {side} data, in {np.isin(ids, exclusive).mean():.0%} of its rows."


def validation_inputs(context: CheckContext) -> Iterator[Finding]:
    splits = [side.some_rows() for side in context.both_splits]
    regression_labels = [
        scored.labels for scored in context.known_scored_outputs if scored.family == "regression"
    ]
    inputs = slicing.leaves(context.batch.x)
    for place, example in enumerate(slicing.leaves(context.batch[:2])):
        is_numbers = isinstance(example, np.ndarray) and example.dtype.kind in "biuf"
        if not is_numbers or not (
            place < len(inputs) or any(example is y for y in regression_labels)
        ):
            continue
        parts = [[slicing.leaves(batch)[place] for batch in side] for side in splits]
        what = "targets" if place >= len(inputs) else "inputs" if len(inputs) == 1 else None
        if difference := distribution_shift.between(parts, bool(context.config.split)):
            yield warning(
                f"The validation {what or f'values of input {place}'} seem to be prepared "
                f"differently: {difference}.",
                "Give both sides one order of channels: x = x[..., ::-1]"
                if "channels" in difference
                else "Scale them with the mean and the spread of the training targets."
                if what == "targets"
                else _PREPARE,
            )
            return  # An autoencoder's targets would say the same.
