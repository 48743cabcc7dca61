"""This rule finds Dropout that no layer follows."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, pass_comparison
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import ForwardPass, LayerRecord
from safelayers.checks.layer_kinds import depends_on_training_flag, has_kernel
from safelayers.checks.report import Finding, warning
from safelayers.checks.scored_output import ScoredOutput
from safelayers.frameworks import introspection
from safelayers.reading.head_inference import Kind


def dropped_logits(context: CheckContext) -> Iterator[Finding]:
    scored_outputs = [scored for scored in context.scored_outputs if scored.family is not None]
    if not any(map(depends_on_training_flag, context.layers)) and not compiled_model.has_own_layers(
        context.model
    ):
        return
    # A pass in training is made only if nothing but a layer with weights could be the last to act.
    last = [
        call for call in context.inference_pass.calls if introspection.is_library_layer(call.layer)
    ][-1:]
    is_plain = len(context.inference_pass.outputs) == 1 and not compiled_model.has_own_layers(
        context.model
    )
    if is_plain and last and has_kernel(last[0].layer):
        return
    training = (
        context.typical_pass
        if context.uses_batch_statistics
        else context.forward(context.batch.x, True)
    )
    for scored in scored_outputs:
        if (
            Kind.RELU in (scored.head.kind, scored.head.source())
            or scored.head.kind is Kind.DROPPED
        ):
            continue  # `wrong_head` has reported these heads.
        if (found := _dropped(scored, training, context.inference_pass)) is not None:
            what = "values" if scored.family == "regression" else "logits"
            yield warning(
                f"In training, {found[0]} drops {found[1]:.0%} of the {what} of the "
                f"{scored.name}. No layer follows that could make up for it, so the loss punishes "
                "right answers.",
                "Move the Dropout before the last Dense or convolution.",
            )


def _dropped(
    scored: ScoredOutput, training: ForwardPass, inference: ForwardPass
) -> tuple[str, float] | None:
    output = training.outputs[scored.index]
    for call in training.calls:
        if (
            call.x.shape == call.y.shape
            and call.y.size == output.size
            and not has_kernel(call.layer)
        ):
            share = np.mean((call.y == 0) & (call.x != 0))
            others = [c.y for c in inference.calls if c.layer is call.layer]
            if share and others and all(y.all() for y in others) and _becomes(scored, call, output):
                return describe(call.layer), float(share)
    if scored.units < 3:
        return None
    # No layer shows it, but dropped logits are equal, where others of their row are not.
    ties, usual = (_ties(x.outputs[scored.index], scored.axis) for x in (training, inference))
    return (pass_comparison.describe_call(None), ties) if ties > 0.05 and not usual else None


def _becomes(scored: ScoredOutput, call: LayerRecord, output: np.ndarray) -> bool:
    z = call.y.reshape(output.shape).astype("float64")
    if scored.head.kind is Kind.SIGMOID:
        z = 1 / (1 + np.exp(-z))
    elif scored.head.kind is Kind.SOFTMAX:
        z = np.exp(z - z.max(scored.axis, keepdims=True))
        z /= z.sum(scored.axis, keepdims=True)
    return np.allclose(z, output, rtol=1e-2, atol=1e-4)


def _ties(output: np.ndarray, axis: int) -> float:
    steps = np.diff(np.sort(output, axis), axis=axis)
    is_clear = (output > 1e-6) & (output < 1 - 1e-4) | (output <= 0) | (output > 1)
    rows = steps.any(axis, keepdims=True) & is_clear.all(axis, keepdims=True)
    return float(np.mean((steps == 0) & rows))
