"""These rules find labels that do not suit the loss or the head."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding, error, warning
from safelayers.checks.rules import loss_laws
from safelayers.checks.rules.output_activation import findings_from_refusal
from safelayers.checks.scored_output import CROSSENTROPIES, ScoredOutput
from safelayers.checks.user_code import user_code
from safelayers.frameworks import introspection, to_numpy, to_tensor
from safelayers.reading import builtin_specs, value_checks
from safelayers.reading.head_inference import Kind

_OUTPUT_RANGES = {
    Kind.SIGMOID: (0, 1),
    Kind.SOFTMAX: (0, 1),
    Kind.TANH: (-1, 1),
    Kind.RELU: (0, math.inf),
}
_FOR_POSITIVES = "poisson", "mean_squared_logarithmic_error"
# Our crossentropy asks the same of its labels as these built-in losses do.
_BUILTIN_EQUIVALENT: dict[str | None, str] = {
    "sparse": "sparsecategoricalcrossentropy",
    "categorical": "categoricalcrossentropy",
    "binary": "binarycrossentropy",
}


def _shapes(scored: ScoredOutput) -> str:
    return (
        f"The labels have shape {scored.labels.shape} and the {scored.name} has shape "
        f"{scored.values.shape}"
    )


def label_form(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        family = scored.stock_family
        # Some backends also take ids with a last axis of size 1, whichever the class axis is.
        may_be_ids = scored.spec.has_ids or (
            scored.units > 1 and scored.labels.shape == (*scored.spec.positions, 1)
        )
        if scored.static_check is not None and (
            found := findings_from_refusal(scored, scored.static_check.refuse_form)
        ):
            yield from found
        elif family in CROSSENTROPIES and not (may_be_ids or scored.spec.has_rows):
            yield error(
                f"{_shapes(scored)}, so they are neither class ids nor one label a unit.",
                f"Change the labels or the model so that the labels are {scored.spec.positions}."
                if family == "sparse"
                else "Give the last layer as many units as the labels have columns.",
            )
        elif scored.family == "categorical" and scored.units > 1 and scored.spec.has_rows:
            yield from _in_any_labels(context, scored)


def label_range(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        is_probability = (
            scored.static_check is not None
            and scored.static_check.part.holds is builtin_specs.Holds.PROBABILITIES
        )
        is_probability = scored.spec.has_rows and (is_probability or scored.family == "binary")
        if is_probability or (scored.family == "sparse" and scored.spec.has_ids):
            yield from _in_any_labels(context, scored)


def _in_any_labels(context: CheckContext, scored: ScoredOutput) -> list[Finding]:
    """Return what a guarded step would say of the labels in any batch that was read."""
    assumed = (
        scored.static_check.part
        if scored.static_check
        else builtin_specs.KNOWN[_BUILTIN_EQUIVALENT[scored.family]]
    )
    name, replacement = (
        (scored.loss_name, None) if scored.is_ours else (assumed.name, assumed.replacement)
    )
    assumed = assumed.but(name=name, replacement=replacement, axis=-1, ignore_class=None)
    if scored.is_ours:
        assumed = assumed.but(takes=builtin_specs.Takes.LOGITS)

    def check_labels(scored: ScoredOutput) -> None:
        labels = scored.real_labels
        if scored.family == "categorical" and scored.values.ndim > 2:
            labels = labels[labels.any(axis=-1)]  # In a sequence or an image, zeros are padding.
        if _are_clearly_valid(scored, labels):
            return  # Returning early spares JAX a compilation of each operation.
        batch = value_checks.ScoredBatch(to_tensor(labels), to_tensor(np.zeros((1, 1))), None, None)
        if scored.family == "sparse":
            value_checks.check_ids(assumed, scored.units, False, batch)
        else:
            value_checks.check_label_probabilities(assumed, batch)

    for each in scored, *context.in_validation(scored):
        if found := findings_from_refusal(each, functools.partial(check_labels, each)):
            return found
    return []


def _are_clearly_valid(scored: ScoredOutput, labels: np.ndarray) -> bool:
    if scored.family == "sparse":
        return bool(((labels >= 0) & (labels < scored.units) & (labels % 1 == 0)).all())
    sums_are_one = scored.family != "categorical" or np.allclose(labels.sum(axis=-1), 1, atol=1e-2)
    return sums_are_one and bool((np.abs(labels - 0.5) <= 0.501).all())


def _output_range(context: CheckContext, scored: ScoredOutput) -> tuple[str, float, float] | None:
    """Return the last activation, and the range of what it gives."""
    if scored.head.kind in _OUTPUT_RANGES:
        return scored.head.kind.value, *_OUTPUT_RANGES[scored.head.kind]
    for call in context.typical_pass.calls[::-1]:
        activation = getattr(call.layer, "activation", None)
        if (
            introspection.is_built_in(call.layer)
            and activation
            and np.array_equal(call.y, scored.values)
        ):
            wide = np.geomspace(1e-2, 1e30, 200, dtype="float32")
            with user_code():
                values = to_numpy(activation(to_tensor(np.concatenate([-wide, wide])[None])))
            ends = np.array([np.nanmin(values), np.nanmax(values)], "float64").round(2) + 0.0
            low, high = np.where(np.abs(ends) < 1e3, ends, [-np.inf, np.inf]).tolist()
            name = getattr(activation, "__name__", "activation")
            if name != "log_softmax" and (low, high) != (-math.inf, math.inf):
                return name, low, high
    return None


def _aims_at_the_labels(scored: ScoredOutput, low: float, high: float) -> bool:
    """Tell whether the loss would rather have the labels than what the head can give of them."""
    if scored.family == "regression" or scored.is_poisson:
        return True
    if not scored.is_custom or (truth := scored.perfect()) is None:
        return False
    best, *others = map(scored.score, (truth, truth.clip(low, high), truth * 0.9, truth * 1.1))
    return all(best < other - 1e-3 * abs(other) for other in others)


def unreachable_targets(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        # Where a regression's labels are broadcast, that is the fault to name.
        is_comparable = scored.spec.has_rows or (scored.spec.has_ids and scored.is_poisson)
        if scored.is_ours or not is_comparable or not scored.real_labels.size:
            continue
        labels, (name, low, high) = (
            scored.real_labels,
            _output_range(context, scored) or ("", -math.inf, math.inf),
        )
        slack = 0.05 * (labels.std() if math.isinf(high - low) else high - low)
        outside = np.mean((labels < low - slack) | (labels > high + slack))
        span = f"they run from {labels.min():.3g} to {labels.max():.3g}"
        needs_positive = scored.loss_name in _FOR_POSITIVES and np.mean(labels < -slack) > 0.02
        if outside > 0.02 and _aims_at_the_labels(scored, low, high):
            fix = "Remove the last layer's activation, or scale the targets to its range."
            if needs_positive:
                fix = 'Remove the last activation, and use "mse", which takes negative targets.'
            elif scored.is_poisson:
                fix = 'Give the last layer activation="softplus".'
            yield error(
                f"The {scored.name} comes from a {name}, which stays in [{low:g}, {high:g}], but "
                f"{outside:.0%} of the targets lie outside: {span}.",
                fix,
            )
        elif needs_positive:
            yield error(
                f"{scored.loss_name} is for targets of 0 or more, but for the {scored.name} "
                f"{span}.",
                'Use "mse", or shift the targets: y = y - y.min()',
            )
        elif (
            scored.head.kind is Kind.SOFTMAX
            and scored.head.axis == scored.axis
            and scored.units > 1
            and scored.stock_family in ("binary", "regression")
            and (share := np.mean(labels.sum(axis=-1) > 1.1)) > 0.02
        ):
            yield error(
                f"The {scored.name} comes from a softmax, whose rows sum to 1, but {share:.0%} of "
                "the targets' rows sum to more.",
                'For several labels a sample use activation="sigmoid".',
            )


def regression_on_classes(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if scored.family != "regression" or not (
            scored.spec.has_ids or (scored.units == 1 and scored.values.ndim <= 2)
        ):
            continue
        ids, counts = np.unique(scored.real_labels, return_counts=True)
        if not np.array_equal(ids, np.arange(len(ids))) or not 2 <= len(ids) <= 1000:
            continue
        # Counts and ratings are whole numbers too, but they start at 1 or thin out.
        balanced = len(ids) >= 3 and counts.mean() >= 8 and counts.min() >= 0.4 * counts.mean()
        if scored.spec.has_ids or balanced:
            yield (error if scored.spec.has_ids else warning)(
                f"The labels for the {scored.name} look like class ids, 0 to {len(ids) - 1}, but "
                f"{scored.loss_name} is a regression loss, which takes them for amounts.",
                f'End in Dense({len(ids)}, "softmax"), with "sparse_categorical_crossentropy".',
            )


def broadcast(context: CheckContext) -> Iterator[Finding]:
    fix = "Give both one shape. In a loss of your own: y_true, y_pred = align(y_true, y_pred)"
    scored_outputs = context.known_scored_outputs
    if scored_outputs and (found := list(loss_laws.of_losses(context, "broadcast"))):
        yield from found
        return
    for scored in scored_outputs:
        if (scored.family == "regression" or scored.is_poisson) and not scored.spec.has_rows:
            yield error(f"{_shapes(scored)}, so {scored.loss_name} fails on them.", fix)
        elif scored.is_custom and _one_a_row(scored.labels) and _one_a_row(scored.values):
            # A guarded step needs another shape in which the loss is right. Here none is needed.
            guess = np.linspace(0.1, 0.9, len(scored.values), dtype="float32").reshape(
                scored.values.shape
            )
            orders = guess, guess[::-1], np.roll(guess, 1, 0), np.roll(guess, 2, 0)
            if _all_equal([scored.score(x) for x in orders]) and scored.score(
                guess
            ) != scored.score(guess / 2):
                yield error(
                    f"{_shapes(scored)}, and the loss {scored.loss_name} is the same in whatever "
                    "order the predictions come: it broadcasts each against every label.",
                    fix,
                )
    if not scored_outputs and compiled_model.has_own_objective(context.model):
        yield from _broadcast_in_step(context, fix)


def _one_a_row(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.size == len(x) >= 4 and len(np.unique(x)) > 1


def _all_equal(losses: list[float]) -> bool:
    return bool(np.ptp(losses) <= 2e-6 * np.abs(losses).max())


def _broadcast_in_step(context: CheckContext, fix: str) -> Iterator[Finding]:
    batch = context.batch
    if not _one_a_row(batch.y) or batch.weights is not None:
        return
    context.require_a_step()
    # Outputs that hardly differ would prove nothing.
    if not any(_one_a_row(y) and y.std() > 1e-3 for y in context.typical_pass.outputs):
        return
    orders = batch.y, batch.y[::-1].copy(), np.roll(batch.y, 1, 0), np.roll(batch.y, 2, 0)
    *shuffled, constant = (
        context.step_from_start(batch._replace(y=y)).loss
        for y in (*orders, slicing.rows(batch.y, [0] * batch.size))
    )
    if _all_equal(shuffled) and not _all_equal([shuffled[0], constant]):
        yield error(
            f"The step's loss is {shuffled[0]:.4g} in whatever order the labels of shape "
            f"{batch.y.shape} come: it broadcasts each prediction against every label.",
            fix,
        )


def ctc_targets(context: CheckContext) -> Iterator[Finding]:
    for scored in context.scored_outputs:
        if scored.family == "ctc" and scored.values.ndim == 3 and scored.labels.ndim == 2:
            yield from _ctc_targets(scored)


def _ctc_targets(scored: ScoredOutput) -> Iterator[Finding]:
    _, frames, classes = scored.values.shape
    blank = getattr(scored.loss, "blank", 0) % classes
    # More labels are of use only if their inputs have as many frames.
    for labels, weights in (
        scored.label_pool if len(scored.label_pool) == 1 else [(scored.labels, scored.weights)]
    ):
        labels = labels if weights is None else labels[weights.reshape(len(labels), -1).any(1)]
        real = (labels != blank) & (labels >= 0)
        needed = real.sum(1) + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
        if labels.max() >= classes or (labels.min() < 0 and not scored.is_ours):
            yield error(
                f"The CTC labels run from {labels.min():g} to {labels.max():g}, but the "
                f"{scored.name} has {classes} classes, the blank among them.",
                "Give the last layer one unit a symbol and one for the blank. Pad with the blank, "
                "or use safelayers.CTCLoss(), which takes -1 too.",
            )
        elif (real[:, 1:] & ~real[:, :-1]).any():
            yield error(
                f"The CTC labels for the {scored.name} use class {blank}, the blank, as a symbol, "
                "or have padding before a real label.",
                "Number the symbols from 1, or use safelayers.CTCLoss(blank=-1) and pad with -1.",
            )
        elif needed.max() > frames and getattr(scored.loss, "infeasible", None) != "skip":
            yield error(
                f"A CTC label needs {needed.max()} frames (its length plus its repeats), but the "
                f"{scored.name} has {frames}. {np.mean(needed > frames):.0%} of the labels do not "
                "fit.",
                'Pool or stride less along time, or use safelayers.CTCLoss(infeasible="skip").',
            )
