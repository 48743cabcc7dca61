"""These rules find a loss or a metric that does not measure what it is meant to."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model
from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules import loss_laws
from safelayers.checks.rules.output_activation import (
    HEAD_CODES,
    LABEL_CODES,
    findings_from_refusal,
    run_checks,
)
from safelayers.checks.scored_output import CROSSENTROPIES, ScoredOutput
from safelayers.frameworks import KerasLoss, KerasMetric, Metric, introspection
from safelayers.models import metric_totals
from safelayers.models.model_spec import given_as_string
from safelayers.reading import builtin_specs
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Kind
from safelayers.reading.static_checks import StaticCheck


def inverted_loss(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if not scored.is_custom or (truth := scored.perfect()) is None:
            continue
        # Other labels, such as those of a critic or of pairs, need not be what is to be predicted.
        if scored.head.kind in SOFTMAX_OR_SIGMOID and np.isin(truth, (0, 1)).all():
            truth = truth * 0.98 + (
                0.01 if scored.head.kind is Kind.SIGMOID else 0.02 / scored.units
            )
        elif scored.head.kind is not Kind.LOGITS or len(np.unique(truth)) < max(len(truth) // 2, 8):
            continue
        right, wrong = scored.score(truth), scored.shuffled_score(truth)
        if right > wrong + 0.05 * abs(wrong):
            yield warning(
                f"The loss {scored.loss_name} is {right:.3g} for a perfect prediction and "
                f"{wrong:.3g} for a shuffled one, so training moves away from the labels.",
                "Look for a missing minus sign, or a score such as Dice where 1 - score was meant.",
            )


def wrong_metric(context: CheckContext) -> Iterator[Finding]:
    scored_outputs, model = context.scored_outputs, context.model
    context.skip_if_found(*HEAD_CODES, *LABEL_CODES, "refused_by_loss")
    if not compiled_model.has_metrics(model):
        return
    context.first_step  # noqa: B018
    doubtful = []
    for scored in scored_outputs:
        for metric, weighted in compiled_model.metrics(model, context.typical_pass, scored.index):
            # Our metrics are right or have stopped the step, and so are the strings of a guarded
            # model.
            if isinstance(metric, Metric) or given_as_string(model, metric):
                continue
            found = findings_from_refusal(
                scored, functools.partial(_try_stock_metric, scored, metric, weighted)
            )
            found = found or loss_laws.breaches(context, scored, metric, weighted)
            yield from found or _zero_targets_in_any_split(context, scored, metric)
            doubtful += [] if found else [(scored, metric, weighted)]
    if doubtful:
        context.require_a_step()
    for scored, metric, weighted in doubtful:
        if (
            scored.family in (*CROSSENTROPIES, "regression")
            and (perfect := scored.perfect()) is not None
        ):
            yield from _below_best_score(scored, metric, weighted, perfect)


def _try_stock_metric(scored: ScoredOutput, metric: KerasMetric, weighted: bool) -> None:
    if (assumed := builtin_specs.builtin_spec(metric)) is not None:
        shapes = scored.labels.shape, scored.values.shape
        static_check = StaticCheck(assumed, scored.head, *shapes, scored.loss_spec)
        run_checks(scored, static_check.checks(), weighted, static_check.adaptation())
        if assumed.name == "R2Score" and scored.spec.has_rows:
            # The sums are those of a model whose errors are as large as the targets' spread.
            y = scored.real_labels.astype("float64")
            sums = np.full(y.shape[1], len(y)), y.sum(0), (y * y).sum(0), len(y) * y.var(0)
            metric_totals.refuse_r2_of(np.stack(sums), math.ceil(len(y) / len(scored.values)))


def zero_targets(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        yield from _zero_targets_in_any_split(context, scored, scored.loss)


def _zero_targets_in_any_split(
    context: CheckContext, scored: ScoredOutput, part: KerasLoss | KerasMetric
) -> list[Finding]:
    if scored.is_ours or scored.family in (*CROSSENTROPIES, "ctc") or not scored.spec.has_rows:
        return []
    return [
        x
        for each in (scored, *context.in_validation(scored))
        for x in _divides_by_zeros(each, part)
    ][:1]


def _divides_by_zeros(scored: ScoredOutput, part: KerasLoss | KerasMetric) -> Iterator[Finding]:
    """Tell whether one error counts for vastly more where the target is 0, and some targets are."""
    sizes = np.abs(scored.real_labels)
    zeros = sizes <= 1e-6 * sizes.mean()
    name = getattr(introspection.function_of(part), "__name__", "the score")
    # To any other score, labels of 0 and 1 are classes and not quantities.
    is_continuous = "percentage" in name.lower() or len(np.unique(sizes[~zeros][:1000])) > 1
    if not zeros.any() or zeros.all() or not is_continuous:
        return
    usual = float(np.median(sizes[~zeros]))
    labels = usual * np.random.default_rng(0).uniform(1, 2, scored.labels.shape).astype("float32")
    guess = 1.1 * labels.reshape(scored.values.shape)

    def score(first: float) -> float:
        labels.flat[0] = first
        return abs(dataclasses.replace(scored, labels=labels, mask=None).score(guess, part, False))

    if 0 < (control := score(2 * guess.flat[0])) < np.inf and not score(0) <= 100 * control:
        yield error(
            f"{zeros.sum()} of {zeros.size} targets are zero for the {scored.name}, and {name} "
            "divides by each target or takes its logarithm. Those zeros outweigh all other rows.",
            'Use "mae" in its place, or "msle" for a relative error of positive targets.',
        )


def _below_best_score(
    scored: ScoredOutput, metric: KerasMetric, weighted: bool, perfect: np.ndarray
) -> Iterator[Finding]:
    """Score a perfect prediction.

    This covers metrics with no known assumptions, such as the user's own.
    """
    kind, assumed = type(metric).__name__, builtin_specs.builtin_spec(metric)
    if kind == "MeanMetricWrapper":
        kind = getattr(introspection.function_of(metric), "__name__", "")
    if not re.search(r"(accuracy|(^|_)acc|matches|iou)$", kind, re.IGNORECASE):
        return
    if (value := scored.score(perfect, metric, weighted)) < 0.99:
        meant = "AutoIoU()" if kind.lower().endswith("iou") else "AutoAccuracy()"
        yield error(
            f"The metric {kind} gives the {scored.name} {value:.2f} for a perfect prediction, "
            "where the best is 1: it does not suit these labels.",
            'For a regression use metrics=["mae"].'
            if scored.family == "regression"
            else f"Write {assumed.replacement if assumed else meant} in its place.",
        )
