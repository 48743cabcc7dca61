"""Training that fails, diverges or gets nowhere."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import probes, short_runs, slicing
from safelayers.checks.layer_kinds import multiplies
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.endings import HEAD_CODES, LABEL_CODES
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.short_runs import Setting
from safelayers.checks.slicing import Batch
from safelayers.checks.subject import Step, Subject
from safelayers.checks.user_code import UserCodeError
from safelayers.checks.wording import cause_and_fix, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import check_support
from safelayers.guarding import optimizers
from safelayers.models import batch_checks

_FIT_STEPS = 40
# Findings that tell why a step fails or is not finite.
_EXPLANATIONS = (
    "unbatched_data",
    "nonfinite_data",
    "embedding_range",
    "label_range",
    "ctc_targets",
    "zero_targets",
    "refused_by_loss",
)


def crash(subject: Subject) -> Iterator[Finding]:
    subject.data  # noqa: B018
    try:
        failure = next((step.failure for step in subject.survey if step.failure), None)
    except UserCodeError as unbuilt:
        failure = unbuilt.failure
    ours = isinstance(failure, SafeLayersError)
    if failure is None:
        return
    subject.unless_explained(*_EXPLANATIONS, "label_form", *(HEAD_CODES if ours else ()))
    if ours:
        subject.unless_explained("wrong_metric")
    if ours and "mask" in str(failure):
        subject.unless_explained("lost_mask")
    if not ours and (known := batch_checks.explain_labels(subject.source.y)):
        failure, ours = known, True
    cause, fix = cause_and_fix(failure)
    if ours and cause:
        yield error(f"The training step stops. {cause}", fix)
    elif subject.batch.y is None and subject.model.loss:
        yield error(
            f"The model has a compiled loss, but got no labels. {gist(failure)}",
            "Pass them as for fit: check(model, x, y), or a dataset of (x, y).",
        )
    else:
        shapes = [x.shape for x in slicing.leaves(subject.batch.x)]
        yield error(
            f"The training step fails on inputs of shape {', '.join(map(str, shapes))}. "
            f"{gist(failure)}",
            "Mend what this names. For its traceback: model.train_on_batch(x[:32], y[:32])",
        )


def nonfinite_loss(subject: Subject) -> Iterator[Finding]:
    step = subject.survey[-1]
    if step.failure:
        raise NotRun("the training step fails")
    if step.has_failed:
        subject.unless_explained(
            *_EXPLANATIONS, "unreachable_targets", *{*HEAD_CODES} & {*subject.errors}
        )
        yield short_runs.with_origin(subject, "The very first step fails.", [step.batch])


def first_loss(subject: Subject) -> Iterator[Finding]:
    subject.require_a_step()
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES)
    yield from _drowned_by_regularisers(subject)
    for t in subject.targets:
        if subject.is_trained or t.weights is not None or t.loss.reduction in ("sum", "none", None):
            continue
        if t.family in CROSSENTROPIES and not getattr(t.loss, "class_weight", None):
            loss, chance = t.score(t.values), math.log(2 if t.family == "binary" else t.units)
            if loss > chance + max(4, chance) and not _is_scaled_on_purpose(subject, t):
                yield warning(
                    f"The first loss of the {t.name} is {loss:.3g}, where chance gives "
                    f"{chance:.3g}: the model starts out confidently wrong.",
                    "Scale the inputs, and use the default initializer in the last layer.",
                )
        elif t.family == "regression" and t.real_labels.size:
            wanted, given = (
                np.sqrt(np.mean(np.square(x, dtype="float64"))) for x in (t.real_labels, t.values)
            )
            if given > 30 * max(wanted, 1) or wanted > 1000 * max(given, 1):
                yield warning(
                    f"The first loss is far from chance: the {t.name} has a scale of {given:.2g}, "
                    f"but the targets have one of {wanted:.2g}.",
                    "Scale inputs and targets, y = (y - y.mean()) / y.std(), and use the default "
                    "initializers.",
                )


def _is_scaled_on_purpose(subject: Subject, t: Target) -> bool:
    """Whether every kernel gives values of a usual size, and a temperature or the like follows."""
    made = [call.y for call in subject.typical.calls if multiplies(call.layer)]
    is_usual = all(np.square(y).mean() < 25 and not np.array_equal(y, t.values) for y in made)
    return bool(made) and is_usual


def _drowned_by_regularisers(subject: Subject) -> Iterator[Finding]:
    if subject.plan.class_weights():  # they are in the step's loss, and not in the targets'
        return
    if probes.has_own_objective(subject.model) or not check_support.count_regularisers(
        subject.model
    ):
        return
    total, fit = subject.opening.loss, sum(t.score(t.values) for t in subject.targets)
    if (
        total > 20 * max(fit, 1)
        and len(subject.targets) == 1
        and not subject.typical.has_added_losses
    ):
        yield warning(
            f"The first loss is {total:.3g}, of which the labels account for {fit:.3g}. The rest "
            "comes from regularizers, which will drive the weights to 0.",
            "Weaken them: kernel_regularizer=keras.regularizers.L2(1e-4)",
        )


def _trouble(subject: Subject, steps: list[Step], boldness: float) -> str | None:
    """What went wrong in a trial, at a rate of `boldness` times the optimizer's default."""
    losses = [step.loss for step in steps]
    if not math.isfinite(losses[-1]):
        return f"NaN or inf in {len(losses)} steps"
    # A trained model loses ground to any new optimizer. What counts is to end worse than chance.
    levels = [step.loss for step in subject.survey]
    targets = subject.known_targets
    if subject.is_trained:
        levels.append(sum(t.blind_score(t.values) for t in targets))
    start, scale = max(levels), max(abs(max(levels)), 1e-2)
    end, peak = ((x - start) / scale for x in (np.median(losses[-5:]), max(losses)))
    bold = boldness > (3 if targets else 30)
    if (
        end > 1000
        or (bold and (end > 0.5 or (peak > 10 and end > -0.2)))
        or (boldness > 50 and peak > 30)
    ):
        return f"{max(losses):.3g} within {len(losses)} steps"
    return None


def learning_rate(subject: Subject) -> Iterator[Finding]:
    subject.require_a_step()
    subject.unless_explained("zero_targets")
    rate, trial = short_runs.rate_of(subject), short_runs.as_compiled(subject)
    default = optimizers.default_rate(subject.model.optimizer)
    if trouble := _trouble(subject, trial, (rate or default) / default):
        rise = f"The loss goes from {trial[0].loss:.3g} to {trouble}"
        if rate is None:
            yield error(f"{rise}: training diverges.", "Lower the schedule's learning rate.")
            return
        for lower in (rate / 10**power for power in (1, 2, 3, 5, 8)):
            with short_runs.running(subject, Setting(lower)):
                steps = short_runs.train(subject, subject.data.batches)
            if not _trouble(subject, steps, rate / default):
                start, end = abs(trial[0].loss), trial[-1].loss
                worse = not end < 3 * start or max(step.loss for step in trial) > 100 * start
                yield (error if worse else warning)(
                    f"{rise}: training diverges at a learning rate of {rate:.3g}, and does not at "
                    f"{lower:.3g}.",
                    f"Pass the optimizer learning_rate={min(lower, 10 * default):.3g} or less.",
                )
                return
        if trial[-1].has_failed and not subject.errors:
            yield short_runs.with_origin(
                subject, f"{rise}, at any learning rate.", subject.data.batches, len(trial)
            )
    elif rate is not None and rate < default / 50 and not subject.is_trained:
        move = short_runs.largest_move(subject)
        if move < 3e-6 and not subject.found("no_gradient"):
            yield (warning if move else error)(
                f"At a learning rate of {rate:.3g}, weights move by at most {move:.1g} a step.",
                f"Pass the optimizer learning_rate={default:.3g}.",
            )


def _small_batch(subject: Subject) -> Batch | None:
    """A few samples whose labels differ, repeated to the shape that the step is compiled for."""
    batch, targets = subject.batch, subject.known_targets
    if not targets or any(t.family is None for t in targets):
        return None  # a loss of unknown meaning may compare the samples with each other
    labels = targets[0].labels.reshape(batch.size, -1)
    picks = np.sort(np.unique(labels, axis=0, return_index=True)[1])
    features = sum(math.prod(n or 1 for n in x.shape[1:]) for x in slicing.leaves(batch.x))
    picks = picks[: 4 if features >= 4 else 2]
    small = batch.rows(np.resize(picks, batch.size))
    inputs = [x for x in slicing.leaves(small.x) if isinstance(x, np.ndarray)]
    return small if len(picks) > 1 and any((x != x[:1]).any() for x in inputs) else None


def _has_fallen(steps: list[Step]) -> bool:
    first, last = steps[0].loss, min(step.loss for step in steps[-3:])
    return abs(first) < 1e-3 or last < first - 0.02 * abs(first)


def _tells_apart(subject: Subject, batch: Batch) -> bool:
    """Whether the predictions now suit their own labels better than each other's."""
    targets = subject.targets_on(batch)
    return any(t.score(t.values) < 0.999 * t.blind_score(t.values) for t in targets)


def _ignores_its_input(subject: Subject) -> bool:
    with contextlib.suppress(NotRun):
        outputs = map(np.atleast_1d, subject.inference.outputs)
        return all(np.allclose(y, y[:1], 1e-4, 1e-6 * (np.abs(y).max() < 1e-3)) for y in outputs)
    return False


def cannot_fit(subject: Subject) -> Iterator[Finding]:
    subject.require_a_step()
    causes = "input_scale", "dead_units", "linear_model", "vanishing_gradients", "learning_rate"
    subject.unless_explained(*subject.errors, *causes)
    if subject.is_trained or subject.stateful_layers:
        return
    rate, small = short_runs.rate_of(subject), _small_batch(subject)
    # Only a model that fails with every one of these is to blame.
    others = [
        *map(Setting, (1e-2, 1e-1, 1e-3, 1.0)),
        *short_runs.with_adam(subject, 1e-2, 1e-1, 1e-3),
    ]
    for setting in [Setting(), *([] if rate is None else others)]:
        with short_runs.running(subject, setting):
            if small is None:
                steps = short_runs.train(subject, [subject.batch], _FIT_STEPS, _has_fallen)
                fits = _has_fallen(steps)
            else:
                steps = short_runs.train(
                    subject, [small], _FIT_STEPS if setting.rate else _FIT_STEPS // 4
                )
                fits = not steps[-1].has_failed and _tells_apart(subject, small)
        if fits:
            return
        if setting.rate is None:
            first = steps
        elif len(steps) < _FIT_STEPS and not steps[-1].has_failed:
            raise NotRun("the steps are too slow to tell in seconds")
    if rate is None:
        raise NotRun("the learning rate follows a schedule, which starts too slowly to tell")
    result = "does not fall" if small is None else "shows no sign of telling its samples apart"
    is_flat = np.ptp([step.loss for step in first]) <= 1e-5 * abs(first[0].loss)
    is_proved = is_flat or _ignores_its_input(subject) or any(_drowned_by_regularisers(subject))
    yield (error if is_proved else warning)(
        f"The model cannot fit one small batch at any learning rate: the loss "
        f"({first[0].loss:.3g}, then {first[-1].loss:.3g}) {result}.",
        "Look for a layer that wipes out the input, such as a normalisation or softmax over one "
        "unit, for a regulariser that is far too strong, or for a loss that ignores the output.",
    )
