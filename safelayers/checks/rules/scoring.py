"""A loss or a metric that does not measure what it is meant to."""

import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np

from safelayers.checks import probes
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules.endings import HEAD_CODES, LABEL_CODES, refused, run_checks
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject
from safelayers.frameworks import Metric, introspection
from safelayers.models.compile_checks import given_as_string
from safelayers.reading import builtin_specs
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Kind
from safelayers.reading.static_checks import StaticCheck


def inverted_loss(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        if not t.is_custom or (truth := t.perfect()) is None:
            continue
        # Other labels, such as those of a critic or of pairs, need not be what is to be predicted.
        if t.head.kind in SOFTMAX_OR_SIGMOID and np.isin(truth, (0, 1)).all():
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
            yield from found or _on_either_side(subject, t, metric)
            doubtful += [] if found else [(t, metric, weighted)]
    if doubtful:
        subject.require_a_step()
    for t, metric, weighted in doubtful:
        if t.family in (*CROSSENTROPIES, "regression") and (perfect := t.perfect()) is not None:
            yield from _short_of_its_best(t, metric, weighted, perfect)


def _try_stock_metric(t: Target, metric: object, weighted: bool) -> None:
    if (assumed := builtin_specs.builtin_spec(metric)) is not None:
        shapes = t.labels.shape, t.values.shape
        run_checks(t, StaticCheck(assumed, t.head, *shapes, t.loss_spec).checks(), weighted)


def zero_targets(subject: Subject) -> Iterator[Finding]:
    for t in subject.targets:
        yield from _on_either_side(subject, t, t.loss)


def _on_either_side(subject: Subject, t: Target, part: object) -> list[Finding]:
    if t.is_ours or t.family in (*CROSSENTROPIES, "ctc") or not t.spec.has_rows:
        return []
    return [x for each in (t, *subject.in_validation(t)) for x in _divides_by_zeros(each, part)][:1]


def _divides_by_zeros(t: Target, part: object) -> Iterator[Finding]:
    """Whether one error counts for vastly more where the target is 0, and some targets are."""
    sizes = np.abs(t.real_labels)
    zeros = sizes <= 1e-6 * sizes.mean()
    name = getattr(introspection.function_of(part), "__name__", "the score")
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
            f"{zeros.sum()} of {zeros.size} targets are zero for the {t.name}, and {name} divides "
            "by each target or takes its logarithm. Those zeros outweigh all other rows.",
            'Use "mae" in its place, or "msle" for a relative error of positive targets.',
        )


def _short_of_its_best(
    t: Target, metric: object, weighted: bool, perfect: np.ndarray
) -> Iterator[Finding]:
    """The net for what no assumption covers, such as a metric of the user's own."""
    kind, assumed = type(metric).__name__, builtin_specs.builtin_spec(metric)
    if kind == "MeanMetricWrapper":
        kind = getattr(introspection.function_of(metric), "__name__", "")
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
