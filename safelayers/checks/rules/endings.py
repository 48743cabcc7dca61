"""A head, a loss and metrics that do not suit each other."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from safelayers.checks import probes
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject, cause_and_fix
from safelayers.errors import SafeLayersError
from safelayers.frameworks import Metric, inventory
from safelayers.models.compiled import given_as_string
from safelayers.reading import stock
from safelayers.reading.contradictions import Pairing
from safelayers.reading.evidence import Check
from safelayers.reading.proofs import SQUASHED, Kind

HEAD_CODES = ("single_softmax_unit", "double_activation", "logits_mismatch", "wrong_head")
LABEL_CODES = ("label_form", "label_range", "broadcast", "ctc_targets", "zero_targets")


def refused(t: Target, *attempts: Callable[[], object]) -> list[Finding]:
    """The first error that one of these raises, in the words of a guarded step."""
    try:
        for attempt in attempts:
            attempt()
    except SafeLayersError as refusal:
        cause, fix = cause_and_fix(refusal)
        return [error(f"On the {t.name}: {cause or fix}", fix)]
    return []


def _run(t: Target, checks: Iterable[Check], weighted: bool = True) -> None:
    for check in checks if np.isfinite(t.values).all() else ():
        check(t.scored(weighted))


def single_softmax_unit(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        # Some frameworks turn such a softmax into a constant, so the values count too.
        always_one = t.units == 1 and t.family in CROSSENTROPIES and (t.values == 1).all()
        if (t.head.kind is Kind.SOFTMAX and t.head.units == 1) or (
            always_one and t.head.kind is not Kind.SIGMOID
        ):
            yield error(
                f"The {t.name} is a softmax over one unit, which is always 1.",
                'For two classes use Dense(1, "sigmoid") or Dense(2, "softmax"); for regression, '
                "Dense(1).",
            )


def double_activation(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.head.kind in SQUASHED and t.head.source() in SQUASHED:
            yield error(
                f"The {t.name} is a {t.head.kind.value} of a {t.head.source().value}. Squashed "
                "twice, it can never be confident.",
                "Remove the activation of the layer before it.",
            )


def logits_mismatch(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if (pairing := t.pairing) is not None and np.isfinite(t.values).all():
            by_values = functools.partial(_run, t, pairing.output_checks())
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
        elif t.loss_name in ("hinge", "squared_hinge") and t.head.kind in SQUASHED:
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
        is_first = batch is subject.batch
        result = (
            subject.typical if is_first else subject.forward(batch.x, subject.uses_batch_statistics)
        )
        for t in subject.targets_of(batch, result):
            is_judged = t.is_ours and np.isfinite(t.values).all()
            if is_judged and (found := refused(t, functools.partial(t.score, t.values))):
                yield from found
                return


def inverted_loss(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if not t.is_custom or (truth := t.perfect()) is None:
            continue
        # Other labels, such as those of a critic or of pairs, need not be what is to be predicted.
        if t.head.kind in SQUASHED and np.isin(truth, (0, 1)).all():
            truth = truth * 0.98 + (0.01 if t.head.kind is Kind.SIGMOID else 0.02 / t.units)
        elif t.head.kind is not Kind.LOGITS or len(np.unique(truth)) < max(len(truth) // 2, 8):
            continue
        right, wrong = t.score(truth), t.blind_score(truth)
        if right > wrong + 0.05 * abs(wrong):
            yield warning(
                f"The loss {t.loss_name} is {right:.3g} for a perfect prediction and {wrong:.3g} "
                "for a shuffled one, so training moves away from the labels.",
                "Look for a missing minus sign, or a score such as Dice where 1 - score was meant.",
            )


def wrong_metric(subject: Subject) -> Iterator[Finding]:
    targets, model = subject.targets, subject.model
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES, "refused_by_loss")
    if not probes.has_metrics(model):
        return
    subject.opening  # noqa: B018
    doubtful = []
    for t in targets:
        for metric, weighted in probes.metrics(model, subject.typical, t.index):
            # Ours are right or have stopped the step, and so are the strings of a guarded model.
            if isinstance(metric, Metric) or given_as_string(model, metric):
                continue
            found = refused(t, functools.partial(_try_stock_metric, t, metric, weighted))
            yield from found or divides_by_zeros(t, metric)
            doubtful += [] if found else [(t, metric, weighted)]
    if doubtful:
        subject.require_a_step()
    for t, metric, weighted in doubtful:
        if t.family in (*CROSSENTROPIES, "regression") and (perfect := t.perfect()) is not None:
            yield from _short_of_its_best(t, metric, weighted, perfect)


def _try_stock_metric(t: Target, metric: object, weighted: bool) -> None:
    if (assumed := stock.assumption_of(metric)) is not None:
        shapes = t.labels.shape, t.values.shape
        said = stock.statement_of(t.loss, t.head, *shapes)
        _run(t, Pairing(assumed, t.head, *shapes, said).checks(), weighted)


def zero_targets(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        yield from divides_by_zeros(t, t.loss)


def divides_by_zeros(t: Target, part: object) -> Iterator[Finding]:
    """Whether one error counts for vastly more where the target is 0, and some targets are."""
    if t.is_ours or t.family in (*CROSSENTROPIES, "ctc") or not t.same_shape:
        return
    sizes = np.abs(t.real_labels)
    zeros = sizes <= 1e-6 * sizes.mean()
    name = getattr(inventory.function_of(part), "__name__", "the score")
    # To any other score, labels of 0 and 1 are no amounts.
    are_amounts = "percentage" in name.lower() or len(np.unique(sizes[~zeros][:1000])) > 1
    if not zeros.any() or zeros.all() or not are_amounts:
        return
    usual = float(np.median(sizes[~zeros]))
    labels = usual * np.random.default_rng(0).uniform(1, 2, t.labels.shape).astype("float32")
    guess = 1.1 * labels.reshape(t.values.shape)

    def score(first: float) -> float:
        labels.flat[0] = first
        return abs(dataclasses.replace(t, labels=labels, mask=None).score(guess, part, False))

    if 0 < (control := score(2 * guess.flat[0])) < np.inf and not score(0) <= 100 * control:
        yield error(
            f"{zeros.sum()} of {zeros.size} targets for the {t.name} are zero, and {name} divides "
            "by each target or takes its logarithm. Those zeros outweigh all other rows.",
            'Use "mae" in its place, or "msle" for a relative error of positive targets.',
        )


def _short_of_its_best(
    t: Target, metric: object, weighted: bool, perfect: np.ndarray
) -> Iterator[Finding]:
    """The net for what no assumption covers, such as a metric of the user's own."""
    kind, assumed = type(metric).__name__, stock.assumption_of(metric)
    if kind == "MeanMetricWrapper":
        kind = getattr(inventory.function_of(metric), "__name__", "")
    if not re.search(r"(accuracy|(^|_)acc|matches|iou)$", kind, re.IGNORECASE):
        return
    if (value := t.score(perfect, metric, weighted)) < 0.99:
        meant = "AutoIoU()" if kind.lower().endswith("iou") else "AutoAccuracy()"
        yield error(
            f"The metric {kind} gives the {t.name} {value:.2f} for a perfect prediction, where the "
            "best is 1: it does not suit these labels.",
            'For a regression use metrics=["mae"].'
            if t.family == "regression"
            else f"Write {assumed.instead if assumed else meant} in its place.",
        )
