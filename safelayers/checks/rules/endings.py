"""A head, a loss and metrics that do not suit each other."""

import re
from collections.abc import Iterator

import numpy as np

from safelayers.checks import probes
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject, cause_and_fix
from safelayers.errors import SafeLayersError
from safelayers.frameworks import inventory
from safelayers.metrics.accuracy import AutoAccuracy
from safelayers.reading.proofs import SQUASHED, Kind

HEAD_CODES = ("single_softmax_unit", "double_activation", "logits_mismatch", "wrong_head")
LABEL_CODES = ("label_form", "label_range", "broadcast", "ctc_targets")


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
        if t.stock_family not in (*CROSSENTROPIES, "ctc") or not np.isfinite(t.values).all():
            continue
        plausible = t.in_unit_range if t.family == "binary" else t.sums_to_one and t.units > 1
        squashed = t.head.kind in SQUASHED or (t.head.kind is Kind.PROBABILITIES and plausible)
        if t.gives_logits or t.family == "ctc":
            if squashed or (plausible and t.family != "binary"):
                yield error(
                    f"The {t.name} holds probabilities, but {t.loss_name} takes them for logits, "
                    "so a softmax or sigmoid is applied twice.",
                    "Remove the last layer's activation"
                    + ("." if t.family == "ctc" else ", or remove from_logits=True."),
                )
        elif t.head.kind is not Kind.DROPPED and (
            not t.in_unit_range
            or t.head.kind in (Kind.RELU, Kind.TANH)
            or (t.head.kind is Kind.LOGITS and (t.family == "binary" or not plausible))
        ):
            activation = "sigmoid" if t.family == "binary" else "softmax"
            yield error(
                f"The {t.name} comes from no {activation} (it runs from {t.values.min():.3g} to "
                f"{t.values.max():.3g}), but {t.loss_name} takes it for probabilities, not logits.",
                f'Give the last layer activation="{activation}", or none and the loss '
                "from_logits=True. AutoCrossentropy() reads either.",
            )


def wrong_head(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if t.stock_family in CROSSENTROPIES and not subject.found("single_softmax_unit"):
            yield from _wrong_head(subject, t)
        elif t.loss_name in ("hinge", "squared_hinge") and t.head.kind in SQUASHED:
            yield warning(
                f"The {t.name} is a {t.head.kind.value}, which is never negative, but "
                f"{t.loss_name} wants -1 or less for the negative class.",
                "Remove the last layer's activation.",
            )


def _wrong_head(subject: Subject, t: Target) -> Iterator[Finding]:
    kind, binary = t.head.kind, t.family == "binary"
    logits = kind if t.gives_logits else t.head.source()
    pooled = any("Pooling" in type(call.layer).__name__ for call in subject.typical.calls[-3:])
    if kind is Kind.DROPPED:
        yield error(
            f"The {t.name} went through Dropout after its softmax or sigmoid, so in training some "
            "probabilities are 0 and others above 1.",
            "Move the Dropout before the last Dense or convolution.",
        )
    elif logits is Kind.RELU and (binary or not pooled):
        yield (error if binary else warning)(
            f"The logits of the {t.name} went through a ReLU. They are never negative, so the "
            'model can never say "no" to a class.',
            'Remove activation="relu" from the last Dense or convolution.',
        )
    elif not binary and t.units == 1:
        yield error(
            f"The {t.name} has one unit, but {t.loss_name} chooses among its units.",
            'Use loss="binary_crossentropy", or give the last layer one unit a class.',
        )
    elif not binary and kind is Kind.SOFTMAX and t.head.axis != t.axis:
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
    training = subject.uses_batch_statistics
    for batch in subject.data.batches:
        for t in subject.targets_of(batch, subject.forward(batch.x, training)):
            try:
                if t.is_ours and np.isfinite(t.values).all():
                    t.score(t.values)
            except SafeLayersError as refusal:
                cause, fix = cause_and_fix(refusal)
                yield error(f"On the {t.name}: {cause or fix}", fix)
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
    targets = subject.targets
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES, "refused_by_loss")
    subject.require_a_step()
    for t in targets:
        if t.family not in (*CROSSENTROPIES, "regression") or (perfect := t.perfect()) is None:
            continue
        for metric, weighted in probes.metrics(subject.model, subject.typical, t.index):
            if not isinstance(metric, AutoAccuracy):  # it is right, or has stopped the step
                yield from _wrong_metric(t, metric, weighted, perfect)


def _wrong_metric(
    t: Target, metric: object, weighted: bool, perfect: np.ndarray
) -> Iterator[Finding]:
    kind = type(metric).__name__
    if kind == "MeanMetricWrapper":
        kind = getattr(inventory.function_of(metric), "__name__", "")
    if re.search(r"(accuracy|(^|_)acc|matches|iou)$", kind, re.IGNORECASE):
        best = 1.0
    elif kind in ("Precision", "Recall", "AUC", "F1Score", "FBetaScore") and t.same_shape:
        # With a class absent from the batch these fall short of 1, whatever is predicted.
        best = t.score(t.labels.reshape(perfect.shape).astype("float32"), metric, weighted)
    else:
        return
    got = f"The metric {kind} gives the {t.name} {{:.2f}} for a perfect prediction"
    if (value := t.score(perfect, metric, weighted)) < min(best, 1) - 0.01:
        yield error(
            f"{got.format(value)}, where the best is {best:.2g}: it does not suit these labels.",
            'For a regression use metrics=["mae"].'
            if t.family == "regression"
            else "Use the metric for this form of labels and outputs, such as AutoAccuracy().",
        )
    elif t.family == "binary" and t.gives_logits and _cuts_at_one_half(metric, kind):
        value = t.score(t.perfect(margin=0.3), metric, weighted)  # type: ignore[arg-type]
        if value < best - 0.01:
            yield warning(
                f"{got.format(value)} by logits of 0.3: it cuts at 0.5, but logits turn at 0.",
                "Use AutoAccuracy(), or give the metric a threshold of 0.",
            )


def _cuts_at_one_half(metric: object, kind: str) -> bool:
    cuts = getattr(metric, "thresholds", [inventory.arguments_of(metric).get("threshold", 0.5)])
    return ("binary" in kind.lower() or kind in ("Precision", "Recall")) and list(cuts) == [0.5]
