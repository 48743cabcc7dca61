"""These rules try each loss and metric by the laws in `reading/laws.py`, as a guarded step does."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model
from safelayers.checks.check_context import CheckContext, computed_once
from safelayers.checks.finding_text import cause_and_fix
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules.output_activation import HEAD_CODES, LABEL_CODES
from safelayers.checks.scored_output import ScoredOutput
from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLoss,
    KerasMetric,
    Loss,
    Metric,
    check_support,
    internals,
    introspection,
    to_tensor,
)
from safelayers.models.compile_checks import refuse_unused_losses
from safelayers.reading.laws import Laws
from safelayers.reading.part_trials import Layout
from safelayers.reading.string_metrics import AccuracyOfRowsOrUnits
from safelayers.reading.value_checks import ScoredBatch


def _handed_over(context: CheckContext, scored: ScoredOutput, weighted: bool) -> ScoredBatch:
    if weighted and scored.weights is None and scored.labels is context.batch.y:
        scored = dataclasses.replace(scored, weights=context.config.weighted(context.batch).weights)
    batch = scored.as_batch(weighted)
    labels, output, weights = check_support.as_handed_over(*batch[:3], reads_mask=True)
    return batch._replace(labels=labels, output=output, weights=weights)


def breaches(
    context: CheckContext,
    scored: ScoredOutput,
    part: KerasLoss | KerasMetric,
    weighted: bool = True,
) -> list[Finding]:
    """Return a finding, with the law's own code, if a part that is not ours breaks one."""
    if isinstance(part, Loss | Metric):
        return []
    batch = _handed_over(context, scored, weighted)
    laws = Laws(part, Layout.of(batch), reads_values=True)
    try:
        laws.enforce(batch, getattr(context.model, "check_masks", True))
        pool = [w.ravel() for _, w in scored.label_pool if w is not None and scored.mask is None]
        if weighted and pool:
            laws.refuse_uneven_weights(to_tensor(np.concatenate(pool)))
    except SafeLayersError as refusal:
        cause, fix = cause_and_fix(refusal)
        return [Finding(str(refusal.code), "error", f"On the {scored.name}: {cause}", fix)]
    return []


@computed_once
def _breaches_of_losses(context: CheckContext) -> list[Finding]:
    return [x for scored in context.scored_outputs for x in breaches(context, scored, scored.loss)]


def of_losses(context: CheckContext, code: str) -> Iterator[Finding]:
    return (finding for finding in _breaches_of_losses(context) if finding.code == code)


def weight_shape(context: CheckContext) -> Iterator[Finding]:
    yield from of_losses(context, "weight_shape")


def ignored_weights(context: CheckContext) -> Iterator[Finding]:
    yield from of_losses(context, "ignored_weights")


def scored_padding(context: CheckContext) -> Iterator[Finding]:
    yield from of_losses(context, "scored_padding")


def unused_loss(context: CheckContext) -> Iterator[Finding]:
    context.scored_outputs  # noqa: B018
    try:
        refuse_unused_losses(internals.loss_container(context.model))
    except SafeLayersError as refusal:
        yield error(*cause_and_fix(refusal))


def batch_averaged_metric(context: CheckContext) -> Iterator[Finding]:
    scored_outputs, model = context.scored_outputs, context.model
    if not compiled_model.has_metrics(model) or context.config.steps_an_epoch(context.data) == 1:
        return
    context.skip_if_found(*HEAD_CODES, *LABEL_CODES)
    context.first_step  # noqa: B018
    for scored in scored_outputs:
        for metric, _ in compiled_model.metrics(model, context.typical_pass, scored.index):
            if isinstance(metric, Metric | AccuracyOfRowsOrUnits):
                continue
            layout = Layout.of(_handed_over(context, scored, False))
            if (fix := Laws(metric, layout, reads_values=True).fix_for_batching()) is not None:
                yield warning(
                    f"The metric {introspection.name_of(metric)} of the {scored.name} is worked "
                    "out for each batch and then averaged. That is not its value on all the rows, "
                    "and it changes with the batch size.",
                    fix,
                )
