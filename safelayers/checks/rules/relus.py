"""ReLUs that give 0, and so pass no gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks.layer_kinds import is_relu
from safelayers.checks.passes import Call
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored import CROSSENTROPIES
from safelayers.checks.subject import Subject
from safelayers.checks.wording import describe
from safelayers.guarding import snapshots
from safelayers.reading.head_inference import Kind


def dead_shares(subject: Subject) -> Iterator[tuple[Any, int, float]]:
    """Each ReLU layer, its number of units, and the share of them that never fire."""
    for call in subject.typical.calls:
        if is_relu(call.layer) and call.y.ndim > 1:
            first = getattr(call.layer, "data_format", "") == "channels_first"
            others = tuple(np.delete(range(call.y.ndim), 1 if first else -1))
            fires = call.y.any(axis=others)
            yield call.layer, len(fires), 1 - fires.mean()


def dead_units(subject: Subject) -> Iterator[Finding]:
    outputs, rows = subject.typical.outputs, subject.batch.size
    blind = all(y.ndim > 0 and len(y) > 1 and (y == y[:1]).all() for y in outputs)
    for layer, units, share in dead_shares(subject):
        # A narrow layer beside the main path, as in a gate, may start dead by chance.
        mostly = units >= 16 and rows >= 16 and share >= 0.9 and not subject.is_trained
        if layer.trainable and (mostly or (share == 1 and (blind or units >= 8))):
            yield (error if share == 1 else warning)(
                f"{share:.0%} of the {units} units of {describe(layer)} are dead: their ReLU "
                f"gives 0 for all {rows} samples, so they get no gradient.",
                "Use the default kernel_initializer and bias_initializer, centre the inputs, or "
                'use activation="leaky_relu". If training killed them, lower the learning rate.',
            )
            return
    yield from _dead_outputs(subject)
    if not subject.found("dead_units") and not subject.is_trained:
        yield from _dead_narrows(subject)


def _dead_outputs(subject: Subject) -> Iterator[Finding]:
    for t in subject.known_targets:
        if t.head.kind is not Kind.RELU or t.family in CROSSENTROPIES or not t.spec.has_rows:
            continue
        wanted = t.values[t.labels.reshape(t.values.shape) > 0]
        if len(wanted) >= 8 and (share := np.mean(wanted == 0)) > 0.6:
            yield warning(
                f"The {t.name} comes from a ReLU that is dead for {share:.0%} of the positive "
                "targets: it gives them 0, and they give it no gradient.",
                'Remove that activation, or use activation="softplus" to stay positive.',
            )


def _dead_narrows(subject: Subject) -> Iterator[Finding]:
    """A ReLU that the whole of a sample must pass, and that is shut for many."""
    calls = subject.typical.calls
    for index, (call, inferred) in enumerate(zip(calls, subject.inference.calls, strict=False)):
        y = call.y
        if y.ndim < 2 or call.layer is not inferred.layer or y.shape[-1] > 64:
            continue
        if not is_relu(call.layer):  # a bare one may follow
            y, given = np.maximum(y, 0), [other.x for other in calls[index + 1 : index + 2]]
            if (call.y >= 0).all() or not any(np.array_equal(x, y) for x in given):
                continue
        if any(np.array_equal(y, output) for output in subject.typical.outputs):
            continue
        if call.x.shape[:-1] != y.shape[:-1] or (y.ndim > 2 and y.shape[-1] > 1):
            continue
        y = y[call.x.any(axis=-1)]  # zeros give zeros until a bias has moved
        if len(y) < 16 or not call.layer.trainable:
            continue
        share = np.mean(~y.any(axis=-1))
        is_shut = share >= 0.4 or (y.shape[-1] == 1 and not _is_held_open(calls[: index + 1], y))
        if is_shut and _carries_everything(subject, index):
            when = f"as for {share:.0%} of the samples" if share else "as it may be after any step"
            yield warning(
                f"All that the model sees must pass the {y.shape[-1]} ReLU "
                f"unit{'s' * (y.shape[-1] > 1)} of {describe(call.layer)}. Where that is 0, "
                f"{when}, all samples look alike and give it no gradient.",
                'Give it more units, such as 16, or activation="leaky_relu".',
            )
            return


def _is_held_open(calls: list[Call], y: np.ndarray) -> bool:
    """One unit that is open by a hair, or by the luck of its first kernel, shuts as it learns."""
    biases = [getattr(call.layer, "bias", None) for call in calls[-2:]]
    has_bias = any(bias is not None and snapshots.read(bias).any() for bias in biases)
    return has_bias and bool(y.mean() > 3 * y.std())


def _carries_everything(subject: Subject, index: int) -> bool:
    before = subject.inference
    after = subject.forward(subject.batch.x, nudges={index: -before.calls[index].y})
    pairs = [pair for pair in zip(before.outputs, after.outputs, strict=True) if pair[0].ndim]
    return any(np.ptp(b, axis=0).max() < 1e-3 * np.ptp(a, axis=0).max() for a, b in pairs)
