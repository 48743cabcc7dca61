"""A head and a loss that do not suit each other."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject
from safelayers.checks.user_code import UserCodeError, unwrap
from safelayers.checks.wording import cause_and_fix
from safelayers.errors import SafeLayersError
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Kind
from safelayers.reading.value_checks import Check

HEAD_CODES = ("single_softmax_unit", "double_activation", "logits_mismatch", "wrong_head")
LABEL_CODES = ("label_form", "label_range", "broadcast", "ctc_targets", "zero_targets")


def refused(t: Target, *attempts: Callable[[], object]) -> list[Finding]:
    """The first error that one of these raises, in the words of a guarded step."""
    try:
        for attempt in attempts:
            attempt()
    except (SafeLayersError, UserCodeError) as raised:
        if not isinstance(refusal := unwrap(raised), SafeLayersError):
            raise
        cause, fix = cause_and_fix(refusal)
        return [error(f"On the {t.name}: {cause or fix}", fix)]
    return []


def run_checks(t: Target, checks: Iterable[Check], weighted: bool = True) -> None:
    if np.isfinite(t.values).all() and (checks := list(checks)):
        batch = t.scored(weighted)
        for check in checks:
            check(batch)


def single_softmax_unit(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        # Some frameworks turn such a softmax into a constant, so the values count too.
        always_one = t.units == 1 and t.family in CROSSENTROPIES and (t.values == 1).all()
        if t.head.is_single_unit_softmax or (always_one and t.head.kind is not Kind.SIGMOID):
            yield error(
                f"The {t.name} is a softmax over one unit, which is always 1.",
                'For two classes use Dense(1, "sigmoid") or Dense(2, "softmax"); for regression, '
                "Dense(1).",
            )


def double_activation(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.head.kind in SOFTMAX_OR_SIGMOID and t.head.source() in SOFTMAX_OR_SIGMOID:
            yield error(
                f"The {t.name} is a {t.head.kind.value} of a {t.head.source().value}. Squashed "
                "twice, it can never be confident.",
                "Remove the activation of the layer before it.",
            )


def logits_mismatch(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if (pairing := t.pairing) is not None and np.isfinite(t.values).all():
            by_values = functools.partial(run_checks, t, pairing.output_checks())
            yield from (
                refused(t, pairing.refuse_scale) or [*_unlike_its_loss(t)] or refused(t, by_values)
            )


def _unlike_its_loss(t: Target) -> Iterator[Finding]:
    """What a step lets pass, since it could be meant for a batch or two."""
    kind, binary = t.head.kind, t.family == "binary"
    if t.family not in (*CROSSENTROPIES, "ctc") or kind is Kind.DROPPED:
        return
    plausible = t.in_unit_range if binary else t.sums_to_one and t.units > 1
    if t.gives_logits or t.family == "ctc":
        if plausible and (kind is Kind.PROBABILITIES or not binary):
            yield error(
                f"The {t.name} holds probabilities, but {t.loss_name} takes them for logits.",
                "Remove the last activation" + ", or from_logits=True" * (t.family != "ctc") + ".",
            )
    elif (
        kind in (Kind.RELU, Kind.TANH)
        or not t.in_unit_range
        or (kind is Kind.LOGITS and (binary or not plausible))
    ):
        activation = "sigmoid" if binary else "softmax"
        yield error(
            f"The {t.name} comes from no {activation} (it runs from {t.values.min():.3g} to "
            f"{t.values.max():.3g}), but {t.loss_name} takes it for probabilities, not logits.",
            f'Give the last layer activation="{activation}", or none and the loss '
            "from_logits=True.",
        )


def wrong_head(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.pairing is not None and not subject.found("single_softmax_unit"):
            yield from refused(t, t.pairing.refuse_head) or _doubtful_head(subject, t)
        elif t.loss_name in ("hinge", "squared_hinge") and t.head.kind in SOFTMAX_OR_SIGMOID:
            yield warning(
                f"The {t.name} is a {t.head.kind.value}, which is never negative, but "
                f"{t.loss_name} wants -1 or less for the negative class.",
                "Remove the last layer's activation.",
            )


def _doubtful_head(subject: Subject, t: Target) -> Iterator[Finding]:
    if t.family not in CROSSENTROPIES:
        return
    kind, binary = t.head.kind, t.family == "binary"
    logits = kind if t.gives_logits else t.head.source()
    pooled = any("Pooling" in type(call.layer).__name__ for call in subject.typical.calls[-3:])
    if logits is Kind.RELU and (binary or not pooled):
        yield (error if binary else warning)(
            f"The logits of the {t.name} went through a ReLU. They are never negative, so the "
            'model can never say "no" to a class.',
            'Remove activation="relu" from the last Dense or convolution.',
        )
    elif not binary and kind is Kind.SOFTMAX and np.abs(t.values.sum(t.axis) - 1).max() > 0.02:
        yield error(
            f"The softmax of the {t.name} is not over axis {t.axis}, where {t.loss_name} reads "
            "the classes.",
            "Apply the softmax last, over the classes: keras.layers.Softmax(axis=-1)",
        )
    elif not binary and kind is Kind.SIGMOID:
        yield warning(
            f"The {t.name} is a sigmoid, which scores each class apart, but {t.loss_name} wants "
            "probabilities that sum to 1.",
            'Use activation="softmax"; for several classes a sample, loss="binary_crossentropy".',
        )
    elif binary and kind is Kind.SOFTMAX and t.units > 2:
        yield warning(
            f"The {t.name} is a softmax over {t.units} classes, but {t.loss_name} scores each as "
            "yes or no.",
            'Use loss="categorical_crossentropy"; for several classes a sample, '
            'activation="sigmoid".',
        )


def refused_by_loss(subject: Subject) -> Iterator[Finding]:
    """Our losses know their own faults, but under XLA they can only give NaN."""
    if not any(t.is_ours for t in subject.targets):
        return
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES)
    for batch in subject.data.batches:
        for t in subject.targets if batch is subject.batch else subject.targets_on(batch):
            is_judged = t.is_ours and np.isfinite(t.values).all()
            if is_judged and (found := refused(t, functools.partial(t.score, t.values))):
                yield from found
                return
