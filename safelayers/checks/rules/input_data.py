"""These rules find faults of the data, and of the way in which it is fed."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import compiled_model, data_sampling, row_hashes, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.layer_kinds import has_kernel, is_embedding
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.pretrained import SCALE_CODES
from safelayers.checks.user_code import UserCodeError
from safelayers.frameworks import keras, tree
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.inputs import dataset_inspection

_LARGE, _TINY = 50, 0.01
_NORMALISERS = (
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.GroupNormalization,
)


def unknown_rank(context: CheckContext) -> Iterator[Finding]:
    if "unknown rank" in context.data_error:
        yield error(
            "The dataset's elements have an unknown rank, as after tf.numpy_function or "
            "tf.py_function, so layers and losses cannot be built on them.",
            "State each shape in the map, x = tf.ensure_shape(x, [None, None, 3]), or map with "
            "safelayers.data.py_map.",
        )


def unbatched_data(context: CheckContext) -> Iterator[Finding]:
    fault, source = context.data_error, context.source.x
    if not fault and is_dataset(source) and dataset_inspection.is_never_batched(source):
        try:
            failure = context.first_step.failure
        except UserCodeError as unbuilt:
            failure = unbuilt.failure
        if failure is not None and "shape" in str(failure):
            fault = f"The dataset is not batched: the model fails on {context.batch.shapes}."
    if "batched" in fault:
        yield error(fault, "Batch it once: Dataset.from_tensor_slices((x, y)).batch(32)")


def unreadable_data(context: CheckContext) -> Iterator[Finding]:
    if context.data_error and not context.found("unknown_rank", "unbatched_data"):
        yield error(
            f"Reading the data fails. {context.data_error}",
            "Pad the rows to one length, or feed them through safelayers.data.pipeline."
            if "inhomogeneous" in context.data_error
            else "Mend the data until next(iter(dataset)), or x[:32] and y[:32], give one batch.",
        )


def _shuffles_between_epochs(source: Any) -> bool:
    hooks = [getattr(type(source), f"on_epoch_{end}", None) for end in ("begin", "end")]
    names = {name for hook in filter(inspect.isfunction, hooks) for name in hook.__code__.co_names}
    return bool(names & {"shuffle", "permutation", "randperm", "sample"})


def sorted_labels(context: CheckContext) -> Iterator[Finding]:
    data = context.data
    if (not data.is_stream and context.config.shuffle) or context.stateful_layers:
        return  # `fit` shuffles arrays, and a stateful model needs its order.
    for column in zip(*(slicing.leaves(batch.y) for batch in data.seen), strict=False):
        parts = [part for part in map(row_hashes.classes_of, column) if part is not None]
        if len(parts) < max(len(column), 1 + data.is_stream):
            continue
        ids = np.concatenate(parts)
        shares = np.unique(ids, return_counts=True)[1] / len(ids)
        changes, expected = np.count_nonzero(np.diff(ids)), (len(ids) - 1) * (1 - shares @ shares)
        if (expected >= 10 and changes < 0.2 * expected) or (len(shares) == 1 and len(ids) >= 1000):
            if {scored.family for scored in context.known_scored_outputs} == {"regression"}:
                return  # These labels are a series of whole numbers, and no classes.
            if _shuffles_between_epochs(context.source.x):
                raise NotRun("the data is shuffled only while fit runs")
            order = (
                f"labels come sorted: in {len(ids)} samples the class changes {changes} times, so "
                "a batch holds one class."
            )
            if data.is_stream:
                yield warning(
                    f"The dataset's {order} fit does not shuffle the samples of a dataset.",
                    "Shuffle all of it before batching: "
                    "dataset.shuffle(number_of_samples).batch(32)",
                )
            else:
                yield warning(f"The {order}", "Remove shuffle=False.")
            return


def _fingerprints(batches: list[slicing.Batch]) -> list[int]:
    inputs = [[x for x in slicing.leaves(b.x) if isinstance(x, np.ndarray)] for b in batches]
    return sorted(
        hash(tuple(part.tobytes() for part in row)) for x in inputs for row in zip(*x, strict=False)
    )


def repeated_augmentation(context: CheckContext) -> Iterator[Finding]:
    data, source = context.data, context.source.x
    if data.disturbed:
        raise NotRun("the dataset is too large to copy (its shuffle has moved on by one pass)")
    if data.is_stream and data.dataset is None:
        raise NotRun("only a tf.data.Dataset shows whether it augments")
    if data.dataset is None or not dataset_inspection.draws_in_a_map(source):
        return
    if dataset_inspection.caches_its_draws(source):
        yield warning(
            "The dataset caches what a random map gives, so the augmentation is the same in "
            "every epoch.",
            "Cache first: dataset.cache().shuffle(...).map(augment)",
        )
    elif source.cardinality() != -1:  # An endless dataset is never started anew.
        again, _ = data_sampling.first_batches(
            data.dataset, context.reading_seconds, len(data.seen)
        )
        count = min(len(again), len(data.seen))
        first, second = _fingerprints(data.seen[:count]), _fingerprints(again[:count])
        if len(first) >= 8 and first == second:
            yield warning(
                f"The dataset has a random map, but two passes gave the same {len(first)} samples: "
                "a seed makes the augmentation repeat in every epoch.",
                "Augment with safelayers.data.pipeline(..., augment=...), with Keras's random "
                "layers, or with seeds from Dataset.random(rerandomize_each_iteration=True).",
            )


def recompilation(context: CheckContext) -> Iterator[Finding]:
    seen = context.data.seen
    shapes = {tuple(shape[1:] for shape in batch.shapes) for batch in seen}
    if len({batch.size for batch in seen}) > 0.5 * len(seen):
        shapes = {batch.shapes for batch in seen}
    many = len(shapes) >= max(9, 0.2 * len(seen)) or len(shapes) >= max(6, 0.75 * len(seen))
    if many and compiled_model.compiles_each_shape(context.model):
        yield warning(
            f"{len(seen)} batches have {len(shapes)} different shapes, and XLA compiles the step "
            "anew for each.",
            "Pad to a few widths: safelayers.data.pipeline(..., buckets=4), or "
            "dataset.padded_batch(32, padded_shapes=...).",
        )


_FIXES_FOR_NAN = {
    "inputs": "Drop those rows, or fill them in: x = np.nan_to_num(x, posinf=0, neginf=0)",
    "labels": "Drop those rows. Or give them a sample weight of 0, and use SafeModel or Guard().",
    "sample weights": "Drop those rows, or give them a weight of 0.",
}


def nonfinite_data(context: CheckContext) -> Iterator[Finding]:
    batch = context.data.not_finite
    if batch is None:
        return
    step = context.step_from_start(batch)
    if math.isfinite(step.loss) and (
        context.gradients.scales_loss or np.isfinite(step.peaks).all()
    ):
        return  # The model masks these values, or fills them in.
    for name, part in zip(("inputs", "labels", "sample weights"), batch, strict=True):
        for x in slicing.leaves(part):
            if len(slicing.bad_rows(slicing.Batch(x))):
                where = np.argwhere(~np.isfinite(x))[0]
                column = f", at {tuple(where[1:].tolist())} of a sample" if x.ndim > 1 else ""
                kind = "NaN" if np.isnan(x[tuple(where)]) else "inf"
                yield error(
                    f"The {name} hold {kind}{column}, and a step on such a batch has a loss or a "
                    "gradient that is not finite.",
                    _FIXES_FOR_NAN[name],
                )


def embedding_range(context: CheckContext) -> Iterator[Finding]:
    inputs = slicing.leaves(context.batch.x)
    for place, call in enumerate(context.inference_pass.calls):
        if not is_embedding(layer := call.layer):
            continue
        ids = [call.x]
        # If an input is fed directly to the layer, the rest of the data can be searched too.
        for index, x in enumerate(inputs):
            if _is_fed(x, call.x):
                seen = (batch for side in context.splits for batch in side.seen)
                ids += [slicing.sampled(slicing.leaves(batch.x)[index]) for batch in seen]
        if len(ids) == 1 and call.x.dtype.kind != "f" and not call.x.any():
            ids += _before_the_cast(context, place)
        ids = [x for x in ids if x.size]
        low, high = min(float(np.nanmin(x)) for x in ids), max(float(np.nanmax(x)) for x in ids)
        fractions = any(x.dtype.kind == "f" and (x % 1 > 0).any() for x in ids)
        # Continuous values may be cut to whole numbers on purpose, if that spreads them over the
        # table.
        if fractions and (low < 0 or high < np.clip(layer.input_dim / 4, 1.001, 10)):
            ends = f"{int(low)} to {int(high)}, of {layer.input_dim}"
            yield error(
                f"The {describe(layer)} gets fractions from {low:.3g} to {high:.3g}, and cuts them "
                f"to whole ids: {'every id is 0' if int(low) == int(high) == 0 else ends}.",
                "Give it the token ids as they were before any scaling. For amounts, use a Dense "
                "in its place.",
            )
        elif high >= layer.input_dim or low < -layer.input_dim:
            is_above = high >= layer.input_dim
            yield error(
                f"The {describe(layer)} gets the id {int(high if is_above else low)}, but has "
                f"input_dim={layer.input_dim}. Under XLA such an id gives another row, or NaN.",
                f"Pass input_dim={int(high) + 1} or more; padding and unknown words have ids too."
                if is_above
                else "Number the tokens from 0, padding and unknown words too.",
            )


def _before_the_cast(context: CheckContext, place: int) -> list[np.ndarray]:
    """Return the fractions behind ids that are all 0, if larger inputs give ids in proportion."""

    def ids_at(factor: int) -> np.ndarray:
        def scaled(x: Any) -> Any:
            return x * factor if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x

        calls = context.forward(tree.map_structure(scaled, context.batch.x)).calls
        usual = context.inference_pass.calls[place].x
        # Larger inputs may take another path through the model, which shows nothing.
        return (
            calls[place].x if place < len(calls) and calls[place].x.shape == usual.shape else usual
        )

    with contextlib.suppress(UserCodeError):  # The model may refuse larger inputs.
        if (small := ids_at(64)).any() and np.abs(ids_at(128) - 2 * small).max() <= 1:
            return [small / 64] if np.abs(small).max() > 1 else []
    return []


def _is_fed(x: Any, ids: np.ndarray) -> bool:
    """Tell whether an input arrives as these ids, even if it is cut to whole numbers on the way."""
    is_numbers = isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.size == ids.size
    return is_numbers and np.array_equal(np.trunc(x).ravel(), np.trunc(ids).ravel())


def input_scale(context: CheckContext) -> Iterator[Finding]:
    context.skip_if_found(*SCALE_CODES)
    calls = context.typical_pass.calls
    raw = [x for x in slicing.leaves(context.batch.x) if getattr(x.dtype, "kind", "O") in "iuf"]
    largest = max((np.abs(np.nan_to_num(x.astype("float32"))).max() for x in raw), default=1.0)
    weighted = [i for i, call in enumerate(calls) if has_kernel(call.layer)]
    for i in weighted:
        layer, x = calls[i].layer, calls[i].x
        if i != weighted[0] and not (largest > _LARGE and any(_holds(x, part) for part in raw)):
            continue
        x = x.astype("float64")
        if (mask := calls[i].x_mask) is not None and mask.shape == x.shape[: mask.ndim]:
            x = x[mask.astype(bool)]
        if not layer.trainable or not x.size or x.ndim < 2:
            continue
        sizes = np.sqrt(np.mean(np.square(x.reshape(-1, x.shape[-1])), axis=0))
        large = min(sizes.max(), largest) > _LARGE
        tiny = i == weighted[0] and 0 < np.abs(x).max() < _TINY
        following = any(isinstance(call.layer, _NORMALISERS) for call in calls[i + 1 : i + 2])
        evened = following and sizes.max() < 100 * np.median(sizes)
        if (tiny or (large and not evened)) and not context.is_trained:
            yield warning(
                f"The inputs are badly scaled: {describe(layer)} gets values from {x.min():.3g} to "
                f"{x.max():.3g}, but its weights start out made for values of about 1.",
                "Scale them once: Rescaling(1 / 255) for pixels, or norm = Normalization(); "
                "norm.adapt(x) as the first layer.",
            )
            return


def _holds(x: np.ndarray, part: np.ndarray) -> bool:
    """Tell whether the largest value of an input arrives in `x` unchanged."""
    return bool(np.isclose(np.abs(x).max(), np.abs(part.astype("float32")).max(), rtol=1e-2))
