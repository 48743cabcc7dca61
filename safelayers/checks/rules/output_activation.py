"""These rules find a head and a loss that do not suit each other."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import cause_and_fix
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored_output import CROSSENTROPIES, ScoredOutput
from safelayers.checks.user_code import UserCodeError, unwrap
from safelayers.errors import SafeLayersError
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Kind
from safelayers.reading.value_checks import Adapt, Check

HEAD_CODES = ("single_softmax_unit", "double_activation", "logits_mismatch", "wrong_head")
LABEL_CODES = (
    "label_form",
    "label_range",
    "soft_label_range",
    "broadcast",
    "ctc_targets",
    "zero_targets",
)


def findings_from_refusal(scored: ScoredOutput, *attempts: Callable[[], object]) -> list[Finding]:
    """Run the attempts, and make a finding of the first refusal, in the words of a guarded step."""
    try:
        for attempt in attempts:
            attempt()
    except (SafeLayersError, UserCodeError) as raised:
        if not isinstance(refusal := unwrap(raised), SafeLayersError):
            raise
        cause, fix = cause_and_fix(refusal)
        finding = error(f"On the {scored.name}: {cause or fix}", fix)
        return [with_code_to_allow(finding, refusal)]
    return []


def with_code_to_allow(finding: Finding, refusal: SafeLayersError) -> Finding:
    """Give a finding its refusal's code if that offers a way out, so that one code lifts both."""
    return dataclasses.replace(finding, code=str(refusal.code)) if refusal.has_way_out else finding


def run_checks(
    scored: ScoredOutput, checks: Iterable[Check], weighted: bool = True, adapt: Adapt | None = None
) -> None:
    if np.isfinite(scored.values).all() and (checks := list(checks)):
        batch = scored.as_batch(weighted)
        batch = batch if adapt is None else adapt(batch)
        for check in checks:
            check(batch)


def single_softmax_unit(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        # Some frameworks turn such a softmax into a constant, so the values count too.
        always_one = (
            scored.units == 1 and scored.family in CROSSENTROPIES and (scored.values == 1).all()
        )
        if scored.head.is_single_unit_softmax or (
            always_one and scored.head.kind is not Kind.SIGMOID
        ):
            yield error(
                f"The {scored.name} is a softmax over one unit, which is always 1.",
                'For two classes use Dense(1, "sigmoid") or Dense(2, "softmax"); for regression, '
                "Dense(1).",
            )


def double_activation(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if scored.head.kind in SOFTMAX_OR_SIGMOID and scored.head.source() in SOFTMAX_OR_SIGMOID:
            yield error(
                f"The {scored.name} is a {scored.head.kind.value} of a "
                f"{scored.head.source().value}. Squashed twice, it can never be confident.",
                "Remove the activation of the layer before it.",
            )


def logits_mismatch(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if (static_check := scored.static_check) is not None and np.isfinite(scored.values).all():
            by_values = functools.partial(run_checks, scored, static_check.output_checks())
            yield from (
                findings_from_refusal(scored, static_check.refuse_scale)
                or [*_unlike_its_loss(scored)]
                or findings_from_refusal(scored, by_values)
            )


def _unlike_its_loss(scored: ScoredOutput) -> Iterator[Finding]:
    """Report values that do not suit the loss.

    A guarded step lets them pass, since one batch may be so by chance.
    """
    kind, binary = scored.head.kind, scored.family == "binary"
    if scored.family not in (*CROSSENTROPIES, "ctc") or kind is Kind.DROPPED:
        return
    plausible = scored.in_unit_range if binary else scored.sums_to_one and scored.units > 1
    if scored.gives_logits or scored.family == "ctc":
        if plausible and (kind is Kind.PROBABILITIES or not binary):
            yield error(
                f"The {scored.name} holds probabilities, but {scored.loss_name} takes them for "
                "logits.",
                "Remove the last activation"
                + ", or from_logits=True" * (scored.family != "ctc")
                + ".",
            )
    elif (
        kind in (Kind.RELU, Kind.TANH)
        or not scored.in_unit_range
        or (kind is Kind.LOGITS and (binary or not plausible))
    ):
        activation = "sigmoid" if binary else "softmax"
        yield error(
            f"The {scored.name} comes from no {activation} (it runs from "
            f"{scored.values.min():.3g} to {scored.values.max():.3g}), but {scored.loss_name} "
            "takes it for probabilities, not logits.",
            f'Give the last layer activation="{activation}", or none and the loss '
            "from_logits=True.",
        )


def wrong_head(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if scored.static_check is not None and not context.found("single_softmax_unit"):
            yield from findings_from_refusal(
                scored, scored.static_check.refuse_head
            ) or _doubtful_head(context, scored)
        elif (
            scored.loss_name in ("hinge", "squared_hinge")
            and scored.head.kind in SOFTMAX_OR_SIGMOID
        ):
            yield warning(
                f"The {scored.name} is a {scored.head.kind.value}, which is never negative, but "
                f"{scored.loss_name} wants -1 or less for the negative class.",
                "Remove the last layer's activation.",
            )


def _doubtful_head(context: CheckContext, scored: ScoredOutput) -> Iterator[Finding]:
    if scored.family not in CROSSENTROPIES:
        return
    kind, binary = scored.head.kind, scored.family == "binary"
    logits = kind if scored.gives_logits else scored.head.source()
    pooled = any("Pooling" in type(call.layer).__name__ for call in context.typical_pass.calls[-3:])
    if logits is Kind.RELU and (binary or not pooled):
        yield (error if binary else warning)(
            f"The logits of the {scored.name} went through a ReLU. They are never negative, so the "
            'model can never say "no" to a class.',
            'Remove activation="relu" from the last Dense or convolution.',
        )
    elif (
        not binary
        and kind is Kind.SOFTMAX
        and np.abs(scored.values.sum(scored.axis) - 1).max() > 0.02
    ):
        yield error(
            f"The softmax of the {scored.name} is not over axis {scored.axis}, where "
            f"{scored.loss_name} reads the classes.",
            "Apply the softmax last, over the classes: keras.layers.Softmax(axis=-1)",
        )
    elif not binary and kind is Kind.SIGMOID:
        yield warning(
            f"The {scored.name} is a sigmoid, which scores each class apart, but "
            f"{scored.loss_name} wants probabilities that sum to 1.",
            'Use activation="softmax"; for several classes a sample, loss="binary_crossentropy".',
        )
    elif binary and kind is Kind.SOFTMAX and scored.units > 2:
        yield warning(
            f"The {scored.name} is a softmax over {scored.units} classes, but {scored.loss_name} "
            "scores each as yes or no.",
            'Use loss="categorical_crossentropy"; for several classes a sample, '
            'activation="sigmoid".',
        )


def refused_by_loss(context: CheckContext) -> Iterator[Finding]:
    """Run our losses eagerly. They know their own faults, but under XLA they can only give NaN."""
    if not any(scored.is_ours for scored in context.scored_outputs):
        return
    context.skip_if_found(*HEAD_CODES, *LABEL_CODES)
    for batch in context.data.batches:
        for scored in (
            context.scored_outputs if batch is context.batch else context.scored_outputs_on(batch)
        ):
            is_judged = scored.is_ours and np.isfinite(scored.values).all()
            if is_judged and (
                found := findings_from_refusal(
                    scored, functools.partial(scored.score, scored.values)
                )
            ):
                yield from found
                return
