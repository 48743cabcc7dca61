"""These rules find gradients that are missing, too small or too large."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, trial_runs
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.dead_relus import dead_shares
from safelayers.frameworks import KerasLayer, introspection, keras
from safelayers.guarding import optimizers


def _layers_with_weights(context: CheckContext) -> list[tuple[KerasLayer, list[int]]]:
    """List each layer with trainable weights of its own, and their places among the gradients."""
    found, taken = [], set()
    # Children come before their parents, which also list their weights.
    for layer in reversed([context.model, *context.layers]):
        places = [context.gradients.places.get(id(v)) for v in layer.trainable_weights]
        if own := [place for place in places if place is not None and place not in taken]:
            taken.update(own)
            found.append((layer, own))
    return found[::-1]


def _peaks(context: CheckContext, first: bool = False) -> np.ndarray:
    """Return the largest element of each gradient, with a row for each step.

    A loss scale may overflow at first.
    """
    context.require_a_step()
    is_enough = first and not context.gradients.scales_loss
    steps = [context.first_step] if is_enough else trial_runs.as_compiled(context)
    rows = [step.peaks for step in steps if len(step.peaks)]
    rows = [row for row in rows if np.isfinite(row).all() or not context.gradients.scales_loss]
    if not rows or not context.gradients.offered:
        raise NotRun("no gradient was seen to reach a Keras optimizer")
    return np.array(rows)


def _left_out_on_purpose(context: CheckContext) -> set[int]:
    """Return the ids of the layers of inner models that a hand-written step does not train, such as
    a teacher.
    """
    excused: set[int] = set()
    for part in context.layers if compiled_model.has_own_objective(context.model) else ():
        places = {context.gradients.places.get(id(v)) for v in part.trainable_weights}
        if isinstance(part, keras.Model) and not places & context.gradients.offered:
            excused.update(map(id, introspection.layers_in(part)))
    return excused


def no_gradient(context: CheckContext) -> Iterator[Finding]:
    tap = context.gradients
    if not tap.variables:
        yield error(
            "The model has no trainable weights.", "Set layer.trainable = True, and compile."
        )
        return
    context.require_a_step()
    if (
        all(context.first_step.peaks[places].any() for _, places in _layers_with_weights(context))
        and not tap.scales_loss
    ):
        return
    trial = trial_runs.as_compiled(context)
    if not tap.offered and not trial_runs.largest_move(context):
        yield error(
            "The training step changes no weight: no gradient reaches the optimizer.",
            "In train_step, call self.optimizer.apply_gradients(zip(gradients, weights)).",
        )
        return
    peaks, excused = (
        np.nan_to_num(_peaks(context), posinf=1).max(axis=0),
        _left_out_on_purpose(context),
    )
    if not peaks.any() and (context.is_trained or trial[0].loss == 0):
        raise NotRun("the loss is at its least already")
    idle = [
        x
        for x, places in _layers_with_weights(context)
        if not peaks[places].any() and id(x) not in excused
    ]
    if idle and (scored_outputs := context.known_scored_outputs):
        ran = {id(call.layer) for call in context.typical_pass.calls}
        dead_by_chance = any(
            share == 1 for *_, share in dead_shares(context)
        ) and not context.found("dead_units")
        if dead_by_chance or not compiled_model.weighs_every_output(
            context.model, context.typical_pass, len(scored_outputs)
        ):
            idle = [x for x in idle if id(x) not in ran]
    if idle:
        names = ", ".join(describe(x) for x in idle[:4]) + (", and more" if len(idle) > 4 else "")
        yield error(
            f"In {len(trial)} steps no gradient reached the weights of {names}.",
            "Look for a layer whose result is not used, a stop_gradient, argmax, round or cast "
            "after it, or weights that start at zero. Or freeze it: layer.trainable = False",
        )


def vanishing_gradients(context: CheckContext) -> Iterator[Finding]:
    peaks = _peaks(context, first=True)[0]
    owners = {id(layer): places for layer, places in _layers_with_weights(context)}
    ordered = [call.layer for call in context.typical_pass.calls if id(call.layer) in owners]
    if len(ordered) < 3 or context.is_trained or not np.isfinite(peaks).all():
        return
    first, largest = peaks[owners[id(ordered[0])]].max(), peaks.max()
    if 0 < first < 1e-4 * min(largest, 10):
        yield warning(
            f"The gradients vanish: the largest is {first:.1e} at {describe(ordered[0])}, against "
            f"{largest:.1e} further on.",
            'Use "relu" in place of "sigmoid", the default initializers, and normalisation or '
            "residual connections.",
        )


def exploding_gradients(context: CheckContext) -> Iterator[Finding]:
    context.skip_if_found("zero_targets")
    peaks = _peaks(context, first=True)[0]
    optimizer = optimizers.inner(context.model.optimizer)
    clipped = any(getattr(optimizer, x, None) for x in ("clipnorm", "clipvalue", "global_clipnorm"))
    layer, places = max(_layers_with_weights(context), key=lambda owner: peaks[owner[1]].max())
    peak = peaks[places].max()
    labels = [
        np.nan_to_num(scored.labels.astype("float64")) for scored in context.known_scored_outputs
    ]
    if np.isinf(peak) and not context.found("nonfinite_data"):
        symptom = f"The first step spoils the weights of {describe(layer)}."
        # A loss scale needs up to 30 steps to fall to 1.
        steps = 30 if context.gradients.scales_loss else 1
        yield trial_runs.with_origin(context, symptom, [context.batch], steps)
    elif (
        np.isfinite(peak)
        and not clipped
        and peak > 1e4 * max([1, *(np.abs(y).max() for y in labels)])
    ):
        yield warning(
            f"The gradients explode: that of {describe(layer)} is {peak:.1e} in the first step.",
            "Use the default initializers, scale the inputs, or give the optimizer clipnorm=1.0.",
        )
