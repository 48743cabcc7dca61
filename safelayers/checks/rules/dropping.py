"""Dropout that no layer follows."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import compare, probes
from safelayers.checks.layer_kinds import minds_the_flag, multiplies
from safelayers.checks.passes import Call, Pass
from safelayers.checks.report import Finding, warning
from safelayers.checks.scored import Target
from safelayers.checks.subject import Subject
from safelayers.checks.wording import describe
from safelayers.frameworks import introspection
from safelayers.reading.head_inference import Kind


def dropped_logits(subject: Subject) -> Iterator[Finding]:
    targets = [t for t in subject.targets if t.family is not None]
    if not any(map(minds_the_flag, subject.layers)) and not probes.has_own_layers(subject.model):
        return
    # A pass in training is made only if nothing but a layer with weights could be the last to act.
    last = [call for call in subject.inference.calls if introspection.is_library_layer(call.layer)][
        -1:
    ]
    is_plain = len(subject.inference.outputs) == 1 and not probes.has_own_layers(subject.model)
    if is_plain and last and multiplies(last[0].layer):
        return
    training = (
        subject.typical if subject.uses_batch_statistics else subject.forward(subject.batch.x, True)
    )
    for t in targets:
        if Kind.RELU in (t.head.kind, t.head.source()) or t.head.kind is Kind.DROPPED:
            continue  # which `wrong_head` has named
        if (found := _dropped(t, training, subject.inference)) is not None:
            what = "values" if t.family == "regression" else "logits"
            yield warning(
                f"In training, {found[0]} drops {found[1]:.0%} of the {what} of the {t.name}. No "
                "layer follows that could make up for it, so the loss punishes right answers.",
                "Move the Dropout before the last Dense or convolution.",
            )


def _dropped(t: Target, training: Pass, inference: Pass) -> tuple[str, float] | None:
    output = training.outputs[t.index]
    for call in training.calls:
        if (
            call.x.shape == call.y.shape
            and call.y.size == output.size
            and not multiplies(call.layer)
        ):
            share = np.mean((call.y == 0) & (call.x != 0))
            others = [c.y for c in inference.calls if c.layer is call.layer]
            if share and others and all(y.all() for y in others) and _becomes(t, call, output):
                return describe(call.layer), float(share)
    if t.units < 3:
        return None
    # No layer shows it, but dropped logits are equal, where others of their row are not.
    ties, usual = (_ties(x.outputs[t.index], t.axis) for x in (training, inference))
    return (compare.place(None), ties) if ties > 0.05 and not usual else None


def _becomes(t: Target, call: Call, output: np.ndarray) -> bool:
    z = call.y.reshape(output.shape).astype("float64")
    if t.head.kind is Kind.SIGMOID:
        z = 1 / (1 + np.exp(-z))
    elif t.head.kind is Kind.SOFTMAX:
        z = np.exp(z - z.max(t.axis, keepdims=True))
        z /= z.sum(t.axis, keepdims=True)
    return np.allclose(z, output, rtol=1e-2, atol=1e-4)


def _ties(output: np.ndarray, axis: int) -> float:
    steps = np.diff(np.sort(output, axis), axis=axis)
    is_clear = (output > 1e-6) & (output < 1 - 1e-4) | (output <= 0) | (output > 1)
    rows = steps.any(axis, keepdims=True) & is_clear.all(axis, keepdims=True)
    return float(np.mean((steps == 0) & rows))
