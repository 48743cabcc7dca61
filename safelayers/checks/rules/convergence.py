"""These rules find training that fails, diverges or gets nowhere."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, slicing, trial_runs
from safelayers.checks.check_context import CheckContext, StepResult
from safelayers.checks.finding_text import cause_and_fix, summarize_error
from safelayers.checks.layer_kinds import has_kernel
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.output_activation import HEAD_CODES, LABEL_CODES, with_code_to_allow
from safelayers.checks.rules.pretrained import SCALE_CODES
from safelayers.checks.scored_output import CROSSENTROPIES, ScoredOutput
from safelayers.checks.slicing import Batch
from safelayers.checks.trial_runs import OptimizerSetting
from safelayers.checks.user_code import UserCodeError
from safelayers.errors import SafeLayersError
from safelayers.frameworks import check_support
from safelayers.guarding import optimizers
from safelayers.models import batch_checks

_FIT_STEPS = 40
# These findings tell why a step fails or is not finite.
_EXPLANATIONS = (
    "unbatched_data",
    "nonfinite_data",
    "embedding_range",
    "label_range",
    "soft_label_range",
    "ctc_targets",
    "zero_targets",
    "refused_by_loss",
)


def crash(context: CheckContext) -> Iterator[Finding]:
    context.data  # noqa: B018
    try:
        failure = next((step.failure for step in context.first_steps if step.failure), None)
    except UserCodeError as unbuilt:
        failure = unbuilt.failure
    ours = isinstance(failure, SafeLayersError)
    if failure is None:
        return
    context.skip_if_found(*_EXPLANATIONS, "label_form", *(HEAD_CODES if ours else ()))
    if isinstance(failure, SafeLayersError):
        context.skip_if_found("wrong_metric", str(failure.code))
    if not ours and (known := batch_checks.explain_labels(context.source.y)):
        failure = known
    cause, fix = cause_and_fix(failure)
    if isinstance(failure, SafeLayersError) and cause:
        yield with_code_to_allow(error(f"The training step stops. {cause}", fix), failure)
    elif context.batch.y is None and context.model.loss:
        yield error(
            f"The model has a compiled loss, but got no labels. {summarize_error(failure)}",
            "Pass them as for fit: check(model, x, y), or a dataset of (x, y).",
        )
    else:
        shapes = [x.shape for x in slicing.leaves(context.batch.x)]
        yield error(
            f"The training step fails on inputs of shape {', '.join(map(str, shapes))}. "
            f"{summarize_error(failure)}",
            "Mend what this names. For its traceback: model.train_on_batch(x[:32], y[:32])",
        )


def nonfinite_loss(context: CheckContext) -> Iterator[Finding]:
    step = context.first_steps[-1]
    if step.failure:
        raise NotRun("the training step fails")
    if step.has_failed:
        context.skip_if_found(
            *_EXPLANATIONS, "unreachable_targets", *{*HEAD_CODES} & {*context.errors}
        )
        yield trial_runs.with_origin(context, "The very first step fails.", [step.batch])


def first_loss(context: CheckContext) -> Iterator[Finding]:
    context.require_a_step()
    context.skip_if_found(*HEAD_CODES, *LABEL_CODES, *SCALE_CODES)
    yield from _dominated_by_regularizers(context)
    for scored in context.scored_outputs:
        if (
            context.is_trained
            or scored.weights is not None
            or scored.loss.reduction in ("sum", "none", None)
        ):
            continue
        if scored.family in CROSSENTROPIES and not getattr(scored.loss, "class_weight", None):
            loss, chance_loss = (
                scored.score(scored.values),
                math.log(2 if scored.family == "binary" else scored.units),
            )
            if loss > chance_loss + max(4, chance_loss) and not _is_scaled_on_purpose(
                context, scored
            ):
                yield warning(
                    f"The first loss of the {scored.name} is {loss:.3g}, where chance gives "
                    f"{chance_loss:.3g}: the model starts out confidently wrong.",
                    "Scale the inputs, and use the default initializer in the last layer.",
                )
        elif scored.family == "regression" and scored.real_labels.size:
            wanted, given = (
                np.sqrt(np.mean(np.square(x, dtype="float64")))
                for x in (scored.real_labels, scored.values)
            )
            if given > 30 * max(wanted, 1) or wanted > 1000 * max(given, 1):
                yield warning(
                    f"The first loss is far from chance: the {scored.name} has a scale of "
                    f"{given:.2g}, but the targets have one of {wanted:.2g}.",
                    "Scale inputs and targets, y = (y - y.mean()) / y.std(), and use the default "
                    "initializers.",
                )


def _is_scaled_on_purpose(context: CheckContext, scored: ScoredOutput) -> bool:
    """Tell whether every kernel gives values of a usual size, and a temperature or the like
    follows.
    """
    made = [call.y for call in context.typical_pass.calls if has_kernel(call.layer)]
    is_usual = all(np.square(y).mean() < 25 and not np.array_equal(y, scored.values) for y in made)
    return bool(made) and is_usual


def _dominated_by_regularizers(context: CheckContext) -> Iterator[Finding]:
    # Class weights are in the step's loss, but not in the outputs' scores.
    if context.config.class_weights():
        return
    if compiled_model.has_own_objective(context.model) or not check_support.count_regularisers(
        context.model
    ):
        return
    total, fit = (
        context.first_step.loss,
        sum(scored.score(scored.values) for scored in context.scored_outputs),
    )
    if (
        total > 20 * max(fit, 1)
        and len(context.scored_outputs) == 1
        and not context.typical_pass.has_added_losses
    ):
        yield warning(
            f"The first loss is {total:.3g}, of which the labels account for {fit:.3g}. The rest "
            "comes from regularizers, which will drive the weights to 0.",
            "Weaken them: kernel_regularizer=keras.regularizers.L2(1e-4)",
        )


def _divergence(context: CheckContext, steps: list[StepResult], rate_ratio: float) -> str | None:
    """Describe what went wrong in a trial, at a rate of `rate_ratio` times the
    optimizer's default.
    """
    losses = [step.loss for step in steps]
    if not math.isfinite(losses[-1]):
        return f"NaN or inf in {len(losses)} steps"
    # A trained model loses ground to any new optimizer. What counts is to end worse than chance.
    levels = [step.loss for step in context.first_steps]
    scored_outputs = context.known_scored_outputs
    if context.is_trained:
        levels.append(sum(scored.shuffled_score(scored.values) for scored in scored_outputs))
    start, scale = max(levels), max(abs(max(levels)), 1e-2)
    end, peak = ((x - start) / scale for x in (np.median(losses[-5:]), max(losses)))
    is_high_rate = rate_ratio > (3 if scored_outputs else 30)
    if (
        end > 1000
        or (is_high_rate and (end > 0.5 or (peak > 10 and end > -0.2)))
        or (rate_ratio > 50 and peak > 30)
    ):
        return f"{max(losses):.3g} within {len(losses)} steps"
    return None


def learning_rate(context: CheckContext) -> Iterator[Finding]:
    context.require_a_step()
    context.skip_if_found("zero_targets")
    rate, trial = trial_runs.rate_of(context), trial_runs.as_compiled(context)
    default = optimizers.default_rate(trial_runs.leading_optimizer(context))
    if divergence := _divergence(context, trial, (rate or default) / default):
        rise = f"The loss goes from {trial[0].loss:.3g} to {divergence}"
        if rate is None:
            yield error(f"{rise}: training diverges.", "Lower the schedule's learning rate.")
            return
        for lower in (rate / 10**power for power in (1, 2, 3, 5, 8)):
            with trial_runs.running(context, OptimizerSetting(lower)):
                steps = trial_runs.train(context, context.data.batches)
            if not _divergence(context, steps, rate / default):
                start, end = abs(trial[0].loss), trial[-1].loss
                worse = not end < 3 * start or max(step.loss for step in trial) > 100 * start
                yield (error if worse else warning)(
                    f"{rise}: training diverges at a learning rate of {rate:.3g}, and does not at "
                    f"{lower:.3g}.",
                    f"Pass the optimizer learning_rate={min(lower, 10 * default):.3g} or less.",
                )
                return
        if trial[-1].has_failed and not context.errors:
            yield trial_runs.with_origin(
                context, f"{rise}, at any learning rate.", context.data.batches, len(trial)
            )
    elif rate is not None and rate < default / 50 and not context.is_trained:
        move = trial_runs.largest_move(context)
        if move < 3e-6 and not context.found("no_gradient"):
            yield (warning if move else error)(
                f"At a learning rate of {rate:.3g}, weights move by at most {move:.1g} a step.",
                f"Pass the optimizer learning_rate={default:.3g}.",
            )


def _small_batch(context: CheckContext) -> Batch | None:
    """Return a few samples whose labels differ, repeated to the shape that the step is compiled
    for.
    """
    batch, scored_outputs = context.batch, context.known_scored_outputs
    if not scored_outputs or any(scored.family is None for scored in scored_outputs):
        return None  # A loss of unknown meaning may compare the samples with each other.
    labels = scored_outputs[0].labels.reshape(batch.size, -1)
    picks = np.sort(np.unique(labels, axis=0, return_index=True)[1])
    features = sum(math.prod(n or 1 for n in x.shape[1:]) for x in slicing.leaves(batch.x))
    picks = picks[: 4 if features >= 4 else 2]
    small = batch.rows(np.resize(picks, batch.size))
    inputs = [x for x in slicing.leaves(small.x) if isinstance(x, np.ndarray)]
    return small if len(picks) > 1 and any((x != x[:1]).any() for x in inputs) else None


def _has_fallen(steps: list[StepResult]) -> bool:
    first, last = steps[0].loss, min(step.loss for step in steps[-3:])
    return abs(first) < 1e-3 or last < first - 0.02 * abs(first)


def _tells_apart(context: CheckContext, batch: Batch) -> bool:
    """Tell whether the predictions now suit their own labels better than each other's."""
    scored_outputs = context.scored_outputs_on(batch)
    return any(
        scored.score(scored.values) < 0.999 * scored.shuffled_score(scored.values)
        for scored in scored_outputs
    )


def _ignores_its_input(context: CheckContext) -> bool:
    with contextlib.suppress(NotRun):
        outputs = map(np.atleast_1d, context.inference_pass.outputs)
        return all(np.allclose(y, y[:1], 1e-4, 1e-6 * (np.abs(y).max() < 1e-3)) for y in outputs)
    return False


def cannot_fit(context: CheckContext) -> Iterator[Finding]:
    context.require_a_step()
    causes = "input_scale", "dead_units", "linear_model", "vanishing_gradients", "learning_rate"
    context.skip_if_found(*context.errors, *causes, *SCALE_CODES, "first_loss", "untracked_weights")
    if context.is_trained or context.stateful_layers:
        return
    rate, small = trial_runs.rate_of(context), _small_batch(context)
    # Only a model that fails with every one of these settings is to blame.
    others = [
        *map(OptimizerSetting, (1e-2, 1e-1, 1e-3, 1.0)),
        *trial_runs.with_adam(context, 1e-2, 1e-1, 1e-3),
    ]
    for setting in [OptimizerSetting(), *([] if rate is None else others)]:
        with trial_runs.running(context, setting):
            if small is None:
                steps = trial_runs.train(context, [context.batch], _FIT_STEPS, _has_fallen)
                fits = _has_fallen(steps)
            else:
                steps = trial_runs.train(
                    context, [small], _FIT_STEPS if setting.rate else _FIT_STEPS // 4
                )
                fits = not steps[-1].has_failed and _tells_apart(context, small)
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
    is_proved = is_flat or _ignores_its_input(context) or any(_dominated_by_regularizers(context))
    yield (error if is_proved else warning)(
        f"The model cannot fit one small batch at any learning rate: the loss "
        f"({first[0].loss:.3g}, then {first[-1].loss:.3g}) {result}.",
        "Look for a layer that wipes out the input, such as a normalisation or softmax over one "
        "unit, for a regulariser that is far too strong, or for a loss that ignores the output.",
    )
