"""These rules find inputs that do not suit what a model has learnt or was told, and statistics
that fine-tuning would spoil. `tests/pretrained/` holds their thresholds against real weights.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import batch_norm
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import LayerRecord
from safelayers.checks.layer_kinds import has_kernel
from safelayers.checks.report import Finding, error, warning
from safelayers.frameworks import internals, keras, to_numpy
from safelayers.guarding import optimizers, snapshots

SCALE_CODES = "double_rescaling", "wrong_normalization", "pretrained_inputs"
# At the first BatchNorm of ResNets, rightly prepared images of any domain have 0.25 to 1.9 times
# the scale of the moving statistics. Those normalised twice have 3 to 8, and raw pixels over 15.
_DOUBTFUL_RATIO, _WRONG_RATIO = 2.8, 12
_SMALL_BATCH = 8
_PREPARE = (
    "Prepare the inputs as in pretraining, and only once: with the model's own preprocess_input or "
    "image converter, or with none if the model begins with its own scaling."
)


def _calls_of(context: CheckContext, kind: type) -> list[LayerRecord]:
    calls = (x for x in context.inference_pass.calls if isinstance(x.layer, kind))
    return [x for x in calls if x.x.size and np.isfinite(x.x).all()]


def _value_range(x: np.ndarray) -> str:
    return f"values from {x.min():.3g} to {x.max():.3g}"


def double_rescaling(context: CheckContext) -> Iterator[Finding]:
    for call in _calls_of(context, keras.layers.Rescaling):
        scale = float(np.abs(np.asarray(call.layer.scale, "float64")).max())
        # These are the scales for pixels: 1 / 255, and 1 / 127.5 for the range from -1 to 1.
        is_for_pixels = 1 / 257 < scale < 1 / 126
        if is_for_pixels and np.abs(call.x).max() < 3 and (call.x % 1 > 0).any():
            yield (error if call.x.ndim > 3 else warning)(
                f"The {describe(call.layer)} divides by {1 / scale:.4g}, as for pixels from 0 to "
                f"255, but gets {_value_range(call.x)}. They are scaled twice, and next to nothing "
                "is left of them.",
                "Give the model pixels from 0 to 255: remove your own x / 255 or Rescaling.",
            )
            return


def _is_stale(layer: keras.layers.Normalization) -> bool:
    """Tell whether the layer uses other statistics than its weights hold."""
    pairs = (layer.mean, layer.adapt_mean), (layer.variance, layer.adapt_variance)
    return not all(
        np.allclose(to_numpy(used).astype("float64").ravel(), snapshots.read(held).ravel(), 1e-2)
        for used, held in pairs
    )


def wrong_normalization(context: CheckContext) -> Iterator[Finding]:
    context.skip_if_found("double_rescaling")
    for call in _calls_of(context, keras.layers.Normalization):
        layer, is_adaptable = call.layer, hasattr(call.layer, "adapt_mean")
        if is_adaptable and _is_stale(layer):
            yield error(
                f"The {describe(layer)} does not use the mean and the variance in its weights, as "
                "after set_weights. Once saved and loaded it will, and predict otherwise.",
                f"After set_weights, call model.get_layer({layer.name!r}).finalize_state().",
            )
        elif not getattr(layer, "invert", False):
            is_blank = is_adaptable and not snapshots.read(layer.adapt_mean).any()
            is_blank = is_blank and (snapshots.read(layer.adapt_variance) == 1).all()
            yield from _unlike_its_statistics(call, is_blank)


def _unlike_its_statistics(call: LayerRecord, is_blank: bool) -> Iterator[Finding]:
    axes = np.ravel(call.layer.axis or ()).astype(int) % call.y.ndim
    others = tuple(axis for axis in range(call.y.ndim) if axis not in axes)
    y = call.y.astype("float64")
    if (mask := call.x_mask) is not None and mask.shape == y.shape[:-1] and y.ndim - 1 in axes:
        y, others = y[mask.astype(bool)], (0,)
    sizes, spreads = np.sqrt(np.mean(y**2, axis=others)), y.std(axis=others)
    has_enough = y.size >= 16 * sizes.size
    is_flat = has_enough and 0 < spreads.max() < 0.02
    if is_blank and (sizes.max() > 2 or is_flat):
        yield warning(
            f"The {describe(call.layer)} was never adapted, so it changes nothing, and passes on "
            f"{_value_range(call.x)}.",
            "Call the layer's adapt(x) on the training data, before compile.",
        )
    elif not is_blank and has_enough and (np.median(sizes) > 3 or is_flat):
        mean, variance = (
            to_numpy(x).astype("float64") for x in (call.layer.mean, call.layer.variance)
        )
        yield warning(
            f"The {describe(call.layer)} expects a mean of about {mean.mean():.3g} and a spread "
            f"of {np.sqrt(variance).mean():.3g}, but gets {_value_range(call.x)}. It gives "
            f"{_value_range(y)}.",
            "Give it inputs on the scale that it was made for, or adapt it to these.",
        )


def pretrained_inputs(context: CheckContext) -> Iterator[Finding]:
    context.skip_if_found("double_rescaling", "wrong_normalization")
    calls = context.typical_pass.calls
    norm = next((x for x in batch_norm.calls_in(context.typical_pass) if x.is_trained), None)
    # A layer that takes the statistics of its batch makes any scale good.
    if norm is None or not norm.uses_moving_statistics or not np.isfinite(norm.x).all():
        return
    before = list(itertools.takewhile(lambda call: call is not norm.call, calls))
    weighted = [call for call in before if has_kernel(call.layer)]
    given = (weighted or [norm.call])[0].x
    x, expected = norm.x.astype("float64"), math.sqrt(norm.moving_variance.mean())
    scale = math.sqrt(np.mean((x - norm.moving_mean) ** 2))
    ratio, spread = scale / expected, math.sqrt(x.var(axis=(0, 1)).mean()) / expected
    # Zeros that pad a convolution give even a blank image some spread, but the same for all.
    between_samples = math.sqrt(x.var(axis=0).mean()) / expected
    is_unit_image = given.ndim > 3 and given.min() >= 0 and given.max() <= 1
    if ratio > _DOUBTFUL_RATIO or ratio < 1 / _WRONG_RATIO:
        severity = error if ratio > _WRONG_RATIO or ratio < 1 / 30 else warning
    elif 0 < between_samples < 0.02:
        severity, scale = warning, between_samples * expected
    elif is_unit_image and given.std() > 0.15 and spread < 0.36:
        severity, scale = warning, spread * expected  # Full contrast is too little for this model.
    else:
        return
    yield severity(
        f"The first trained BatchNorm, {describe(norm.layer)}, has learnt inputs with a scale of "
        f"{expected:.3g}, but gets a scale of {scale:.3g}. The network is given "
        f"{_value_range(given)}. Unless its statistics never settled, it was trained on others.",
        _PREPARE,
    )


def unfrozen_batch_norm(context: CheckContext) -> Iterator[Finding]:
    size = context.config.rows_a_batch(context.data)
    # An optimizer that has made steps has brought about these statistics itself.
    has_run = any(map(internals.steps_made, optimizers.with_own_rates(context.model)))
    if size > _SMALL_BATCH or has_run or not context.uses_batch_statistics:
        return
    calls = batch_norm.calls_in(context.typical_pass)
    if norms := [x.layer for x in calls if x.is_trained and not x.uses_moving_statistics]:
        others = f" (and {len(norms) - 1} more)" if len(norms) > 1 else ""
        yield warning(
            f"The pretrained {describe(norms[0])}{others} is unfrozen, so it will use the "
            f"statistics of batches of {size} samples in place of those that it has learnt. So few "
            "samples can undo what the network knows.",
            "Keep every BatchNormalization frozen, layer.trainable = False, and compile again.",
        )
