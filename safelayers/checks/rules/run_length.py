"""These rules find a run that is too short for its statistics, or for its optimizer."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from safelayers.checks import data_sampling, trial_runs
from safelayers.checks.batch_norm import BatchNormCall
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.report import Finding, NotRun, warning
from safelayers.checks.rules.pretrained import SCALE_CODES
from safelayers.checks.slicing import Batch
from safelayers.checks.trial_runs import OptimizerSetting
from safelayers.frameworks import keras
from safelayers.guarding import optimizers

_NEGLIGIBLE_SHARE = 1e-3  # So little of a layer's first statistics does no harm.
# A run that learns within the first number of steps is only short. No other setting is tried for
# more than the second.
_PATIENCE, _LONGEST_TRIAL = 200, 500
_FEW_ROWS = 32
_MIN_STEPS = 20  # Fewer steps are not expected to show anything.
_MIN_GAIN = 0.025  # A model learns if it beats shuffled predictions by this share of the loss.


def stale_statistics(context: CheckContext) -> Iterator[Finding]:
    if not context.uses_batch_statistics:
        return
    (steps, an_epoch), calls = context.planned_steps(), context.typical_pass.calls
    stale = {}
    for index, call in enumerate(calls):
        if isinstance(layer := call.layer, keras.layers.BatchNormalization) and layer.trainable:
            left = layer.momentum ** (steps * sum(other.layer is layer for other in calls))
            has_moving_input = any(other.layer.trainable_weights for other in calls[:index])
            if 0.05 < left < 1 and _is_stale(BatchNormCall(call), left, has_moving_input):
                stale[id(layer)] = layer, left
    if stale:
        layer, left = next(iter(stale.values()))
        others = f" (and {len(stale) - 1} more)" if len(stale) > 1 else ""
        needed = max(math.log(_NEGLIGIBLE_SHARE, x.momentum) for x, _ in stale.values())
        suited = math.floor(1e3 * _NEGLIGIBLE_SHARE ** (1 / steps)) / 1e3
        epochs = math.ceil(needed / an_epoch) + context.config.initial_epoch
        yield warning(
            f"The run has {steps} steps. At momentum={layer.momentum:g}, the moving statistics of "
            f"{describe(layer)}{others} will then still be {left:.0%} what they are now. Inference "
            "uses them, so validation and predictions will be off, however well it trains.",
            f"Pass BatchNormalization momentum={suited:g}, or train for epochs={epochs}.",
        )


def _is_stale(call: BatchNormCall, left: float, has_moving_input: bool) -> bool:
    """Tell whether inference would scale this input otherwise than training, with `left` of the
    old.
    """
    if call.uses_moving_statistics:
        return False  # The layer is called with training=False, and is meant to keep them.
    layer, old_mean, old_variance = call.layer, call.moving_mean, call.moving_variance
    mean, variance = call.x.mean((0, 1), "float64"), call.x.var((0, 1), "float64")
    if left > 0.5 and has_moving_input and not old_mean.any():
        return True
    spread = np.sqrt(variance + layer.epsilon)
    used = np.sqrt(variance + left * (old_variance - variance) + layer.epsilon)
    off = np.sqrt(np.mean((left * (old_mean - mean) / used) ** 2 + (spread / used - 1) ** 2))
    # The second term allows for the batch being only a sample.
    return bool(off > 0.15 + 2 * left / math.sqrt(len(call.x)))


class _Progress(NamedTuple):
    loss: float
    shuffled_loss: float  # This is the loss if each sample is given another's prediction.

    @property
    def gain(self) -> float:
        return (self.shuffled_loss - self.loss) / max(abs(self.shuffled_loss), 1e-12)


def _scored_batches(context: CheckContext) -> list[Batch]:
    """Return the batches on which progress is measured. Large samples are slow, so get fewer."""
    is_large = data_sampling.affordable_rows(context.batch) < _FEW_ROWS
    return context.data.batches[: 2 if is_large else None]


def _progress(context: CheckContext) -> _Progress:
    scores = [
        [
            (scored.score(scored.values), scored.shuffled_score(scored.values))
            for scored in scored_outputs
        ]
        for batch in _scored_batches(context)
        if (scored_outputs := context.scored_outputs_on(batch))
    ]
    return _Progress(*np.mean(scores, axis=0).sum(axis=0))


def _progress_after(
    context: CheckContext, setting: OptimizerSetting, steps: int, enough: float = math.inf
) -> _Progress:
    """Return where training stands after so many steps, or once it has gained `enough`."""
    with trial_runs.running(context, setting):
        for done, batch in enumerate(itertools.islice(context.data.training_batches(), steps), 1):
            if context.step(batch).has_failed:
                return _Progress(math.nan, math.nan)
            is_due = done >= 8 and done.bit_count() == 1 and enough < math.inf
            if is_due and (progress := _progress(context)).gain >= enough:
                return progress
        return _progress(context)


def slow_run(context: CheckContext) -> Iterator[Finding]:
    (steps, an_epoch), rate = context.planned_steps(), trial_runs.rate_of(context)
    context.scored_outputs  # noqa: B018
    causes = "input_scale", "learning_rate", "linear_model", "schedule_length", "untracked_weights"
    context.skip_if_found(*context.errors, *causes, *SCALE_CODES)
    if context.is_trained or context.stateful_layers:
        return
    if context.batch.size < 2:
        raise NotRun("the batch has no rows to vary")
    context.require_a_step()
    start = _progress(context)
    tried, enough = _PATIENCE, start.gain + _MIN_GAIN
    began = context.clock.passed
    planned = _progress_after(context, OptimizerSetting(), tried, enough)
    # Other settings are tried for so many steps in all, which take about half of the time left.
    affordable = tried * context.clock.left / 2 / max(context.clock.passed - began, 1e-3)
    if not planned.gain < enough and _MIN_STEPS <= steps < _PATIENCE:
        # The model would learn in the end, but may end on a plateau, or too soon for a low rate.
        optimizer = trial_runs.leading_optimizer(context)
        is_low = rate is not None and rate < optimizers.default_rate(optimizer) / 3
        tried, enough = steps, start.gain + _MIN_GAIN / (1 if is_low else 6)
        planned = _progress_after(context, OptimizerSetting(), tried, enough)
    if (
        not planned.gain < enough
        or (remedy := _best_setting(context, rate, steps, planned, affordable)) is None
    ):
        return
    setting, length, improved = remedy
    if steps > tried:
        tried, planned = steps, _progress_after(context, OptimizerSetting(), steps, enough)
        if not planned.gain < enough or improved.loss > 0.75 * planned.loss:
            return
    elif length > tried < _PATIENCE:
        return  # The run is only short, and not slow.
    epochs = math.ceil(length / an_epoch) + context.config.initial_epoch
    longer = f", and train for epochs={epochs}" if length > steps else ""
    yield warning(
        f"The run is too slow for its {steps} steps. In {tried} the loss went from "
        f"{start.loss:.3g} to {planned.loss:.3g}, and predictions that ignore the input give "
        f"{planned.shuffled_loss:.3g}. With {_as_code(context, setting)} it was "
        f"{improved.loss:.3g} after {length}.",
        f"Compile with {_as_code(context, setting)}{longer}.",
    )


def _best_setting(
    context: CheckContext, rate: float | None, steps: int, planned: _Progress, affordable: float
) -> tuple[OptimizerSetting, int, _Progress] | None:
    """Return the setting that does best in the planned steps, or else in a small multiple
    of them.
    """
    is_adam = type(trial_runs.leading_optimizer(context)) is keras.optimizers.Adam
    rates = [0.003, 0.01, 0.03, 0.1]
    if is_adam and rate is not None:
        settings = [OptimizerSetting(faster) for faster in rates if faster > 2 * rate]
    else:
        own = (
            [] if rate is None else [OptimizerSetting(float(f"{rate * n:.2g}")) for n in (10, 100)]
        )
        settings = [*own, *trial_runs.with_adam(context, *rates)]
    longest = max(affordable / max(len(settings), 1), _MIN_STEPS)
    length = int(min(steps, _LONGEST_TRIAL, longest))
    while True:
        results = [(each, length, _progress_after(context, each, length)) for each in settings]
        remedies = [x for x in results if x[2].gain >= 0.25 and x[2].loss <= 0.75 * planned.loss]
        if remedies or length >= min(_PATIENCE / 2, longest / 3):
            return min(remedies, key=lambda remedy: remedy[2].loss, default=None)
        length *= 3


def _as_code(context: CheckContext, setting: OptimizerSetting) -> str:
    optimizer = trial_runs.leading_optimizer(context)
    if setting.adam:
        return f"keras.optimizers.Adam(learning_rate={setting.rate:g})"
    return f"learning_rate={setting.rate:g} for {type(optimizer).__name__}"
