"""These rules find padding that is taken for data.

`lost_mask` changes the padding and compares predictions, so it works on any model in inference. The
guard looks at the gradient of a training step instead.
"""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import pass_comparison
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.forward_pass import ForwardPass, LayerRecord
from safelayers.checks.report import Finding, error
from safelayers.checks.rules.invariance import require_repeatable
from safelayers.checks.scored_output import ScoredOutput
from safelayers.checks.user_code import UserCodeError
from safelayers.frameworks import keras, tree

_KEEP = (
    "Wrap each recurrent, convolution or pooling layer: KeepMask(layer). Use SafeReshape for "
    "Reshape, a global pooling for Flatten, and Add for +. In a layer of your own, take a mask "
    "argument and set supports_masking = True."
)


def _apparent_padding(x: np.ndarray) -> np.ndarray | None:
    """Return the step that fills one end of many rows, and occurs nowhere else."""
    steps = x.reshape(*x.shape[:2], -1)
    for ends in steps[:, ::-1], steps:
        kinds, counts = np.unique(ends[:, 0], axis=0, return_counts=True)
        same = np.all(ends == kinds[counts.argmax()], axis=-1)
        runs = np.cumprod(same, axis=1).sum(axis=1)
        many = np.count_nonzero(runs >= 2) >= max(len(x) / 4, 2)
        if many and same.sum() - runs.sum() <= 0.02 * same.size:
            return kinds[counts.argmax()]
    return None


def unused_mask(context: CheckContext) -> Iterator[Finding]:
    for call in context.inference_pass.calls:
        layer = call.layer
        if not isinstance(layer, keras.layers.Masking | keras.layers.Embedding):
            continue
        if call.y_mask is None or not call.y_mask.all() or call.x.ndim < 2:
            continue
        if (pad := _apparent_padding(call.x)) is not None:
            shown = f"{pad[0]:.3g}" if np.ptp(pad) == 0 else f"[{pad[0]:.3g}, {pad[1]:.3g}, ...]"
            value = getattr(layer, "mask_value", 0)
            yield error(
                f"The {describe(layer)} masks the value {value}, which never occurs: the padding "
                f"that reaches it is {shown}. So nothing is masked.",
                f"Pad with {value}, and mask before any scaling or other layer; or mask by "
                "lengths: SequenceMask()(x, lengths)",
            )


def _padded_outputs(result: ForwardPass) -> dict[int, np.ndarray]:
    """Return the masks with padding that a call makes or drops, by the index of the call."""
    found: dict[int, np.ndarray] = {}
    for index, call in enumerate(result.calls):
        makes = call.y_mask is not None and call.x_mask is None
        drops = call.y_mask is None and call.x_mask is not None and call.y.ndim >= call.x.ndim
        mask = call.y_mask if makes else call.x_mask
        if mask is None or not (makes or drops):
            continue
        if call.y.dtype.kind == "f" and call.y.ndim >= 3 and mask.ndim >= 2:
            steps = np.asarray(mask.reshape(*mask.shape[:2], -1).any(axis=-1))
            if steps.shape == call.y.shape[:2] and not steps.all():
                found[index] = steps
    return found


def _real_positions(y: np.ndarray, own: np.ndarray | None, masks: list[np.ndarray]) -> np.ndarray:
    """Flag where `y` is no padding: by its own mask, else by those that fit its steps."""
    if own is not None and own.shape == y.shape[: own.ndim]:
        return own.astype(bool)
    fitting = [mask for mask in masks if mask.shape == y.shape[:2] and y.ndim > 2]
    return np.logical_and.reduce(fitting) if fitting else np.count_nonzero(masks[0], axis=1) > 0


def _where_mask_is_lost(calls: list[LayerRecord]) -> str:
    """Describe what dropped the mask on the way to the last of these calls."""
    for call in calls:
        if (
            call.x_mask is not None
            and call.y_mask is None
            and (call.y.ndim > 2 or call is calls[-1])
        ):
            return describe(call.layer)
    return pass_comparison.describe_call(None)


def lost_mask(context: CheckContext) -> Iterator[Finding]:
    first = context.inference_pass
    if not (padded := _padded_outputs(first)):
        return
    require_repeatable(context)
    masks, generator = list(padded.values()), np.random.default_rng(0)
    perturbations = {}
    for index, mask in padded.items():
        y = first.calls[index].y
        noise = generator.normal(0, 1 + np.abs(np.nan_to_num(y)).max(), y.shape).astype("float32")
        noise[mask] = 0
        perturbations[index] = noise
    second, tolerance = (
        context.forward(context.batch.x, perturbations=perturbations),
        pass_comparison.tolerance(context),
    )

    def change(a: np.ndarray, b: np.ndarray, own: np.ndarray | None) -> float:
        if a.shape[:1] != masks[0].shape[:1]:
            return 0.0
        real = _real_positions(a, own, masks)
        return pass_comparison.max_difference(a[real], b[real], tolerance)

    largest = max(map(change, first.outputs, second.outputs, first.masks))
    if largest and not _same_without_padding(context, masks[0], tolerance):
        pairs = enumerate(zip(first.calls, second.calls, strict=False))
        reached = next((i for i, (a, b) in pairs if change(a.y, b.y, a.y_mask)), len(first.calls))
        yield error(
            f"Predictions depend on the padding: changing it moved them by {largest:.2g}. The mask "
            f"is lost at {_where_mask_is_lost(first.calls[: reached + 1])}.",
            _KEEP,
        )
        return
    for scored in context.known_scored_outputs:
        reaches = pass_comparison.max_difference(
            first.outputs[scored.index], second.outputs[scored.index], tolerance
        )
        if reaches and _scores_padding(scored, masks):
            yield error(
                f"The {scored.name} has no mask, so {scored.loss_name} and the metrics score the "
                f"padding ({1 - masks[0].mean():.0%} of the steps). It is lost at "
                f"{_where_mask_is_lost(first.calls)}.",
                _KEEP,
            )


def _same_without_padding(context: CheckContext, mask: np.ndarray, tolerance: float) -> bool:
    """Tell whether a sample gives the same when it is cut short, as in a model that masks
    by hand.
    """
    lengths = mask.sum(axis=1)
    row = int(np.where(lengths > 0, lengths, mask.shape[1]).argmin())

    def cut(x: np.ndarray) -> np.ndarray:
        return x[None, row, mask[row]] if x.shape[:2] == mask.shape else x[None, row]

    inputs, outputs = tree.flatten(context.batch.x), context.inference_pass.outputs
    has_rows = all(
        isinstance(x, np.ndarray) and x.shape[:1] == mask.shape[:1] for x in [*inputs, *outputs]
    )
    if not has_rows or not any(x.shape[:2] == mask.shape for x in inputs):
        return False
    try:
        alone = context.forward(tree.map_structure(cut, context.batch.x))
    except UserCodeError:  # The model may take sequences of one length only.
        return False
    expected = [cut(y) if y.ndim > 2 else y[None, row] for y in outputs]
    if len(expected) != len(alone.outputs):
        return False
    pairs = zip(expected, alone.outputs, strict=True)
    changes = (pass_comparison.max_difference(a, b, tolerance) for a, b in pairs)
    return not pass_comparison.beyond_rounding(context, changes)


def _scores_padding(scored: ScoredOutput, masks: list[np.ndarray]) -> bool:
    if scored.mask is not None or scored.family is None or scored.spec.ignore_class is not None:
        return False
    if scored.weights is not None and scored.weights.ndim > 1:
        return False
    fitting = [mask for mask in masks if mask.shape == scored.values.shape[:2]]
    if scored.family == "categorical" and fitting and scored.spec.has_rows:
        return bool(scored.labels[~fitting[0]].any())  # Rows of zeros have no loss.
    return bool(fitting)
