"""This rule finds ReLUs that give 0, and so pass no gradient."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import LayerRecord
from safelayers.checks.layer_kinds import is_relu
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.scored_output import CROSSENTROPIES
from safelayers.frameworks import KerasLayer
from safelayers.guarding import snapshots
from safelayers.reading.head_inference import Kind


def dead_shares(context: CheckContext) -> Iterator[tuple[KerasLayer, int, float]]:
    """Yield each ReLU layer, its number of units, and the share of them that never fire."""
    for call in context.typical_pass.calls:
        if is_relu(call.layer) and call.y.ndim > 1:
            first = getattr(call.layer, "data_format", "") == "channels_first"
            others = tuple(np.delete(range(call.y.ndim), 1 if first else -1))
            fires = call.y.any(axis=others)
            yield call.layer, fires.size, 1 - fires.mean()


def dead_units(context: CheckContext) -> Iterator[Finding]:
    outputs, rows = context.typical_pass.outputs, context.batch.size
    ignores_input = all(y.ndim > 0 and len(y) > 1 and (y == y[:1]).all() for y in outputs)
    for layer, units, share in dead_shares(context):
        # A narrow layer beside the main path, as in a gate, may start dead by chance.
        mostly = units >= 16 and rows >= 16 and share >= 0.9 and not context.is_trained
        if layer.trainable and (mostly or (share == 1 and (ignores_input or units >= 8))):
            yield (error if share == 1 else warning)(
                f"{share:.0%} of the {units} units of {describe(layer)} are dead: their ReLU "
                f"gives 0 for all {rows} samples, so they get no gradient.",
                "Use the default kernel_initializer and bias_initializer, centre the inputs, or "
                'use activation="leaky_relu". If training killed them, lower the learning rate.',
            )
            return
    yield from _dead_outputs(context)
    if not context.found("dead_units") and not context.is_trained:
        yield from _dead_bottlenecks(context)


def _dead_outputs(context: CheckContext) -> Iterator[Finding]:
    for scored in context.known_scored_outputs:
        if (
            scored.head.kind is not Kind.RELU
            or scored.family in CROSSENTROPIES
            or not scored.spec.has_rows
        ):
            continue
        wanted = scored.values[scored.labels.reshape(scored.values.shape) > 0]
        if len(wanted) >= 8 and (share := np.mean(wanted == 0)) > 0.6:
            yield warning(
                f"The {scored.name} comes from a ReLU that is dead for {share:.0%} of the positive "
                "targets: it gives them 0, and they give it no gradient.",
                'Remove that activation, or use activation="softplus" to stay positive.',
            )


def _dead_bottlenecks(context: CheckContext) -> Iterator[Finding]:
    """Find a narrow ReLU layer that all of a sample must pass, and that gives 0 for many
    samples.
    """
    calls = context.typical_pass.calls
    for index, (call, inferred) in enumerate(
        zip(calls, context.inference_pass.calls, strict=False)
    ):
        y = call.y
        if y.ndim < 2 or call.layer is not inferred.layer or y.shape[-1] > 64:
            continue
        if not is_relu(call.layer):  # A ReLU that is no layer may follow.
            y, given = np.maximum(y, 0), [other.x for other in calls[index + 1 : index + 2]]
            if (call.y >= 0).all() or not any(np.array_equal(x, y) for x in given):
                continue
        if any(np.array_equal(y, output) for output in context.typical_pass.outputs):
            continue
        if call.x.shape[:-1] != y.shape[:-1] or (y.ndim > 2 and y.shape[-1] > 1):
            continue
        y = y[call.x.any(axis=-1)]  # Zeros give zeros until a bias has moved.
        if len(y) < 16 or not call.layer.trainable:
            continue
        share = np.mean(~y.any(axis=-1))
        is_shut = share >= 0.4 or (y.shape[-1] == 1 and not _is_held_open(calls[: index + 1], y))
        if is_shut and _carries_everything(context, index):
            when = f"as for {share:.0%} of the samples" if share else "as it may be after any step"
            yield warning(
                f"All that the model sees must pass the {y.shape[-1]} ReLU "
                f"unit{'s' * (y.shape[-1] > 1)} of {describe(call.layer)}. Where that is 0, "
                f"{when}, all samples look alike and give it no gradient.",
                'Give it more units, such as 16, or activation="leaky_relu".',
            )
            return


def _is_held_open(calls: list[LayerRecord], y: np.ndarray) -> bool:
    """Tell whether a bias keeps a single unit well above 0.

    A unit without that may die as it learns.
    """
    biases = [getattr(call.layer, "bias", None) for call in calls[-2:]]
    has_bias = any(bias is not None and snapshots.read(bias).any() for bias in biases)
    return has_bias and bool(y.mean() > 3 * y.std())


def _carries_everything(context: CheckContext, index: int) -> bool:
    before = context.inference_pass
    after = context.forward(context.batch.x, perturbations={index: -before.calls[index].y})
    pairs = [pair for pair in zip(before.outputs, after.outputs, strict=True) if pair[0].ndim]
    return any(np.ptp(b, axis=0).max() < 1e-3 * np.ptp(a, axis=0).max() for a, b in pairs)
