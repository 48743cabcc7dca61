"""A run that is too short for its statistics, or for its optimizer."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.checks import short_runs
from safelayers.checks.passes import Call
from safelayers.checks.report import Finding, NotRun, warning
from safelayers.checks.short_runs import Setting
from safelayers.checks.subject import Subject
from safelayers.checks.wording import describe
from safelayers.frameworks import keras
from safelayers.guarding import optimizers, snapshots

_FORGOTTEN = 1e-3  # of the statistics that a layer starts with
# A run that learns within the first number of steps is only short. No cure gets over the second.
_PATIENCE, _LONGEST_CURE = 200, 500
_A_RUN = 20  # fewer steps are not expected to show anything
_LEARNING = 0.025  # of the loss, gained over predictions that ignore the input


def _planned(subject: Subject) -> tuple[int, int]:
    """The steps of the run, and of one epoch."""
    plan = subject.plan
    if plan.epochs is None or plan.epochs <= plan.initial_epoch:
        raise NotRun("no epochs were given")
    if (steps := plan.steps_an_epoch(subject.data)) is None:
        raise NotRun("the length of an epoch is not known: pass steps_per_epoch")
    return steps * (plan.epochs - plan.initial_epoch), steps


def stale_statistics(subject: Subject) -> Iterator[Finding]:
    if not subject.uses_batch_statistics:
        return
    (steps, an_epoch), calls = _planned(subject), subject.typical.calls
    stale = {}
    for index, call in enumerate(calls):
        if isinstance(layer := call.layer, keras.layers.BatchNormalization) and layer.trainable:
            left = layer.momentum ** (steps * sum(other.layer is layer for other in calls))
            has_moving_input = any(other.layer.trainable_weights for other in calls[:index])
            if 0.05 < left < 1 and _is_stale(call, left, has_moving_input):
                stale[id(layer)] = layer, left
    if stale:
        layer, left = next(iter(stale.values()))
        others = f" (and {len(stale) - 1} more)" if len(stale) > 1 else ""
        needed = max(math.log(_FORGOTTEN, x.momentum) for x, _ in stale.values())
        suited = math.floor(1e3 * _FORGOTTEN ** (1 / steps)) / 1e3
        epochs = math.ceil(needed / an_epoch) + subject.plan.initial_epoch
        yield warning(
            f"The run has {steps} steps. At momentum={layer.momentum:g}, the moving statistics of "
            f"{describe(layer)}{others} will then still be {left:.0%} what they are now. Inference "
            "uses them, so validation and predictions will be off, however well it trains.",
            f"Pass BatchNormalization momentum={suited:g}, or train for epochs={epochs}.",
        )


def _is_stale(call: Call, left: float, has_moving_input: bool) -> bool:
    """Whether inference would scale this input otherwise than training, with `left` of the old."""
    layer = call.layer
    axes = np.ravel(layer.axis) % call.x.ndim
    old_mean, old_variance = (
        snapshots.read(v).ravel() for v in (layer.moving_mean, layer.moving_variance)
    )
    x, y = (np.moveaxis(v, axes, range(-len(axes), 0)) for v in (call.x, call.y))
    x, y = x.reshape(-1, len(old_mean)), y.reshape(-1, len(old_mean))
    mean, variance = x.mean(axis=0, dtype="float64"), x.var(axis=0, dtype="float64")
    gamma = snapshots.read(layer.gamma).ravel() if layer.scale else 1
    beta = snapshots.read(layer.beta).ravel() if layer.center else 0
    in_inference = (x[:64] - old_mean) / np.sqrt(old_variance + layer.epsilon) * gamma + beta
    if np.any(gamma) and np.allclose(y[:64], in_inference, rtol=2e-3, atol=2e-3):
        return False  # it is called with training=False, and is meant to keep them
    if left > 0.5 and has_moving_input and not old_mean.any():
        return True
    spread = np.sqrt(variance + layer.epsilon)
    used = np.sqrt(variance + left * (old_variance - variance) + layer.epsilon)
    off = np.sqrt(np.mean((left * (old_mean - mean) / used) ** 2 + (spread / used - 1) ** 2))
    return bool(off > 0.15 + 2 * left / math.sqrt(len(call.x)))  # the batch is only a sample


class _Standing(NamedTuple):
    loss: float
    blind: float  # the loss were each sample given another's prediction

    @property
    def gain(self) -> float:
        return (self.blind - self.loss) / max(abs(self.blind), 1e-12)


def _standing(subject: Subject) -> _Standing:
    scores = [
        [(t.score(t.values), t.blind_score(t.values)) for t in targets]
        for batch in subject.data.batches
        if (targets := subject.targets_on(batch))
    ]
    return _Standing(*np.mean(scores, axis=0).sum(axis=0))


def _after(subject: Subject, setting: Setting, steps: int, enough: float = math.inf) -> _Standing:
    """Where training stands after so many steps, or once it has gained `enough`."""
    with short_runs.running(subject, setting):
        for done, batch in enumerate(itertools.islice(subject.data.drawn(), steps), 1):
            if subject.step(batch).has_failed:
                return _Standing(math.nan, math.nan)
            is_due = done >= 8 and done.bit_count() == 1 and enough < math.inf
            if is_due and (standing := _standing(subject)).gain >= enough:
                return standing
        return _standing(subject)


def slow_run(subject: Subject) -> Iterator[Finding]:
    (steps, an_epoch), rate = _planned(subject), short_runs.rate_of(subject)
    subject.targets  # noqa: B018
    subject.unless_explained(*subject.errors, "input_scale", "learning_rate", "linear_model")
    if subject.is_trained or subject.stateful_layers:
        return
    if subject.batch.size < 2:
        raise NotRun("the batch has no rows to vary")
    subject.require_a_step()
    start = _standing(subject)
    tried, enough = _PATIENCE, start.gain + _LEARNING
    planned = _after(subject, Setting(), tried, enough)
    if not planned.gain < enough and _A_RUN <= steps < _PATIENCE:
        # It would learn in the end, but may end on a plateau, or too soon for a low rate.
        is_low = rate is not None and rate < optimizers.default_rate(subject.model.optimizer) / 3
        tried, enough = steps, start.gain + _LEARNING / (1 if is_low else 6)
        planned = _after(subject, Setting(), tried, enough)
    if not planned.gain < enough or (cure := _cure(subject, rate, steps, planned)) is None:
        return
    setting, length, cured = cure
    if steps > tried:
        tried, planned = steps, _after(subject, Setting(), steps, enough)
        if not planned.gain < enough or cured.loss > 0.75 * planned.loss:
            return
    elif length > tried < _PATIENCE:
        return  # it is only short
    epochs = math.ceil(length / an_epoch) + subject.plan.initial_epoch
    longer = f", and train for epochs={epochs}" if length > steps else ""
    yield warning(
        f"The run is too slow for its {steps} steps. In {tried} the loss went from "
        f"{start.loss:.3g} to {planned.loss:.3g}, and predictions that ignore the input give "
        f"{planned.blind:.3g}. With {_spelt(subject, setting)} it was {cured.loss:.3g} after "
        f"{length}.",
        f"Compile with {_spelt(subject, setting)}{longer}.",
    )


def _cure(
    subject: Subject, rate: float | None, steps: int, planned: _Standing
) -> tuple[Setting, int, _Standing] | None:
    """The setting that does best in the planned steps, or else in a small multiple of them."""
    is_adam = type(optimizers.inner(subject.model.optimizer)) is keras.optimizers.Adam
    rates = [0.003, 0.01, 0.03, 0.1]
    if is_adam and rate is not None:
        settings = [Setting(faster) for faster in rates if faster > 2 * rate]
    else:
        own = [] if rate is None else [Setting(float(f"{rate * n:.2g}")) for n in (10, 100)]
        settings = [*own, *short_runs.with_adam(subject, *rates)]
    length = min(steps, _LONGEST_CURE)
    while True:
        results = [(each, length, _after(subject, each, length)) for each in settings]
        cures = [x for x in results if x[2].gain >= 0.25 and x[2].loss <= 0.75 * planned.loss]
        if cures or length >= _PATIENCE / 2:
            return min(cures, key=lambda cure: cure[2].loss, default=None)
        length *= 3


def _spelt(subject: Subject, setting: Setting) -> str:
    optimizer: Any = optimizers.inner(subject.model.optimizer)
    if setting.adam:
        return f"keras.optimizers.Adam(learning_rate={setting.rate:g})"
    return f"learning_rate={setting.rate:g} for {type(optimizer).__name__}"
