"""Gradients that are missing, too small or too large."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import probes, short_runs
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.relus import dead_shares
from safelayers.checks.subject import Subject
from safelayers.checks.wording import describe
from safelayers.frameworks import introspection, keras
from safelayers.guarding import optimizers


def _owners(subject: Subject) -> list[tuple[Any, list[int]]]:
    """Each layer with trainable weights of its own, and their places among the gradients."""
    found, taken = [], set()
    for layer in reversed([subject.model, *subject.layers]):  # children before their parents
        places = [subject.tap.places.get(id(v)) for v in layer.trainable_weights]
        if own := [place for place in places if place is not None and place not in taken]:
            taken.update(own)
            found.append((layer, own))
    return found[::-1]


def _peaks(subject: Subject, first: bool = False) -> np.ndarray:
    """The gradients' peaks, a row a step. A loss scale may overflow at first."""
    subject.require_a_step()
    is_enough = first and not subject.tap.scales_loss
    steps = [subject.opening] if is_enough else short_runs.as_compiled(subject)
    rows = [step.peaks for step in steps if len(step.peaks)]
    rows = [row for row in rows if np.isfinite(row).all() or not subject.tap.scales_loss]
    if not rows or not subject.tap.offered:
        raise NotRun("no gradient was seen to reach a Keras optimizer")
    return np.array(rows)


def _left_out_on_purpose(subject: Subject) -> set[int]:
    """The layers of inner models that a hand-written step does not train, such as a teacher."""
    excused: set[int] = set()
    for part in subject.layers if probes.has_own_objective(subject.model) else ():
        places = {subject.tap.places.get(id(v)) for v in part.trainable_weights}
        if isinstance(part, keras.Model) and not places & subject.tap.offered:
            excused.update(map(id, introspection.layers_in(part)))
    return excused


def no_gradient(subject: Subject) -> Iterator[Finding]:
    tap = subject.tap
    if not tap.variables:
        yield error(
            "The model has no trainable weights.", "Set layer.trainable = True, and compile."
        )
        return
    subject.require_a_step()
    if (
        all(subject.opening.peaks[places].any() for _, places in _owners(subject))
        and not tap.scales_loss
    ):
        return
    trial = short_runs.as_compiled(subject)
    if not tap.offered and not short_runs.largest_move(subject):
        yield error(
            "The training step changes no weight: no gradient reaches the optimizer.",
            "In train_step, call self.optimizer.apply_gradients(zip(gradients, weights)).",
        )
        return
    peaks, excused = (
        np.nan_to_num(_peaks(subject), posinf=1).max(axis=0),
        _left_out_on_purpose(subject),
    )
    if not peaks.any() and (subject.is_trained or trial[0].loss == 0):
        raise NotRun("the loss is at its least already")
    idle = [x for x, places in _owners(subject) if not peaks[places].any() and id(x) not in excused]
    if idle and (targets := subject.known_targets):
        ran = {id(call.layer) for call in subject.typical.calls}
        chance = any(share == 1 for *_, share in dead_shares(subject)) and not subject.found(
            "dead_units"
        )
        if chance or not probes.weighs_every_output(subject.model, subject.typical, len(targets)):
            idle = [x for x in idle if id(x) not in ran]
    if idle:
        names = ", ".join(describe(x) for x in idle[:4]) + (", and more" if len(idle) > 4 else "")
        yield error(
            f"In {len(trial)} steps no gradient reached the weights of {names}.",
            "Look for a layer whose result is not used, a stop_gradient, argmax, round or cast "
            "after it, or weights that start at zero. Or freeze it: layer.trainable = False",
        )


def vanishing_gradients(subject: Subject) -> Iterator[Finding]:
    peaks = _peaks(subject, first=True)[0]
    owners = {id(layer): places for layer, places in _owners(subject)}
    ordered = [call.layer for call in subject.typical.calls if id(call.layer) in owners]
    if len(ordered) < 3 or subject.is_trained or not np.isfinite(peaks).all():
        return
    first, largest = peaks[owners[id(ordered[0])]].max(), peaks.max()
    if 0 < first < 1e-4 * min(largest, 10):
        yield warning(
            f"The gradients vanish: the largest is {first:.1e} at {describe(ordered[0])}, against "
            f"{largest:.1e} further on.",
            'Use "relu" in place of "sigmoid", the default initializers, and normalisation or '
            "residual connections.",
        )


def exploding_gradients(subject: Subject) -> Iterator[Finding]:
    subject.unless_explained("zero_targets")
    peaks = _peaks(subject, first=True)[0]
    optimizer = optimizers.inner(subject.model.optimizer)
    clipped = any(getattr(optimizer, x, None) for x in ("clipnorm", "clipvalue", "global_clipnorm"))
    layer, places = max(_owners(subject), key=lambda owner: peaks[owner[1]].max())
    peak = peaks[places].max()
    labels = [np.nan_to_num(t.labels.astype("float64")) for t in subject.known_targets]
    if np.isinf(peak) and not subject.found("nonfinite_data"):
        symptom = f"The first step spoils the weights of {describe(layer)}."
        steps = 30 if subject.tap.scales_loss else 1  # until the scale has fallen to 1
        yield short_runs.with_origin(subject, symptom, [subject.batch], steps)
    elif (
        np.isfinite(peak)
        and not clipped
        and peak > 1e4 * max([1, *(np.abs(y).max() for y in labels)])
    ):
        yield warning(
            f"The gradients explode: that of {describe(layer)} is {peak:.1e} in the first step.",
            "Use the default initializers, scale the inputs, or give the optimizer clipnorm=1.0.",
        )
