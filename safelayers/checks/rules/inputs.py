"""Faults of the data, and of the way in which it is fed."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import feeds, probes
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.subject import Subject, describe
from safelayers.frameworks import keras
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.reading import dataset_kinds

_LARGE, _TINY = 50, 0.01
_NORMALISERS = ("BatchNormalization", "LayerNormalization", "GroupNormalization")


def unknown_rank(subject: Subject) -> Iterator[Finding]:
    if "unknown rank" in subject.data_fault:
        yield error(
            "The dataset's elements have an unknown rank, as after tf.numpy_function or "
            "tf.py_function, so layers and losses cannot be built on them.",
            "State each shape in the map, x = tf.ensure_shape(x, [None, None, 3]), or map with "
            "safelayers.data.py_map.",
        )


def unbatched_data(subject: Subject) -> Iterator[Finding]:
    fault, source = subject.data_fault, subject.source.x
    if not fault and is_dataset(source) and dataset_kinds.is_never_batched(source):
        try:
            failure = subject.survey[0].failure
        except Exception as unbuilt:
            failure = unbuilt
        if failure is not None and "shape" in str(failure):
            fault = f"The dataset is not batched: the model fails on {subject.batch.shapes}."
    if "batched" in fault:
        yield error(fault, "Batch it once: Dataset.from_tensor_slices((x, y)).batch(32)")


def unreadable_data(subject: Subject) -> Iterator[Finding]:
    if subject.data_fault and not subject.found("unknown_rank", "unbatched_data"):
        yield error(
            f"Reading the data fails. {subject.data_fault}",
            "Pad the rows to one length, or feed them through safelayers.data.pipeline."
            if "inhomogeneous" in subject.data_fault
            else "Mend the data until next(iter(dataset)), or x[:32] and y[:32], give one batch.",
        )


def _classes(labels: Any) -> np.ndarray | None:
    """One class id a row, if that is what the labels are."""
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biuf" or labels.ndim > 2:
        return None
    table = labels.reshape(len(labels), -1)
    if not np.array_equal(table, table.astype(int)):
        return None
    if table.shape[1] == 1:
        return table[:, 0].astype(int)
    return table.argmax(1) if (table.sum(1) == 1).all() else None


def _shuffles_between_epochs(source: Any) -> bool:
    hooks = [getattr(type(source), f"on_epoch_{end}", None) for end in ("begin", "end")]
    names = {name for hook in filter(inspect.isfunction, hooks) for name in hook.__code__.co_names}
    return bool(names & {"shuffle", "permutation", "randperm", "sample"})


def sorted_labels(subject: Subject) -> Iterator[Finding]:
    data = subject.data
    if not data.is_stream or subject.stateful_layers:
        return  # fit shuffles arrays, and a stateful model needs its order
    for column in zip(*(feeds.leaves(batch.y) for batch in data.seen), strict=False):
        parts = [part for part in map(_classes, column) if part is not None]
        if len(parts) < max(len(column), 2):
            continue
        ids = np.concatenate(parts)
        shares = np.unique(ids, return_counts=True)[1] / len(ids)
        changes, expected = np.count_nonzero(np.diff(ids)), (len(ids) - 1) * (1 - shares @ shares)
        if (expected >= 10 and changes < 0.2 * expected) or (len(shares) == 1 and len(ids) >= 1000):
            if {t.family for t in subject.known_targets} == {"regression"}:
                return  # a series of whole numbers
            if _shuffles_between_epochs(subject.source.x):
                raise NotRun("the data is shuffled only while fit runs")
            yield warning(
                f"The dataset's labels come sorted: in {len(ids)} samples the class changes "
                f"{changes} times, so a batch holds one class. fit does not shuffle the samples "
                "of a dataset.",
                "Shuffle all of it before batching: dataset.shuffle(number_of_samples).batch(32)",
            )
            return


def _fingerprints(batches: list[feeds.Batch]) -> list[int]:
    inputs = [[x for x in feeds.leaves(b.x) if isinstance(x, np.ndarray)] for b in batches]
    return sorted(
        hash(tuple(part.tobytes() for part in row)) for x in inputs for row in zip(*x, strict=False)
    )


def repeated_augmentation(subject: Subject) -> Iterator[Finding]:
    data, source = subject.data, subject.source.x
    if data.disturbed:
        raise NotRun("the dataset is too large to copy (its shuffle has moved on by one pass)")
    if data.is_stream and data.dataset is None:
        raise NotRun("only a tf.data.Dataset shows whether it augments")
    if data.dataset is None or not dataset_kinds.draws_in_a_map(source):
        return
    if dataset_kinds.caches_its_draws(source):
        yield warning(
            "The dataset caches what a random map gives, so the augmentation is the same in "
            "every epoch.",
            "Cache first: dataset.cache().shuffle(...).map(augment)",
        )
    elif source.cardinality() != -1:  # an endless dataset is never started anew
        again, _ = feeds.first_batches(data.dataset, len(data.seen))
        count = min(len(again), len(data.seen))
        first, second = _fingerprints(data.seen[:count]), _fingerprints(again[:count])
        if len(first) >= 8 and first == second:
            yield warning(
                f"The dataset has a random map, but two passes gave the same {len(first)} samples: "
                "a seed makes the augmentation repeat in every epoch.",
                "Augment with safelayers.data.pipeline(..., augment=...), with Keras's random "
                "layers, or with seeds from Dataset.random(rerandomize_each_iteration=True).",
            )


def recompilation(subject: Subject) -> Iterator[Finding]:
    seen = subject.data.seen
    shapes = {tuple(shape[1:] for shape in batch.shapes) for batch in seen}
    if len({batch.size for batch in seen}) > 0.5 * len(seen):
        shapes = {batch.shapes for batch in seen}
    many = len(shapes) >= max(9, 0.2 * len(seen)) or len(shapes) >= max(6, 0.75 * len(seen))
    if many and probes.compiles_each_shape(subject.model):
        yield warning(
            f"{len(seen)} batches have {len(shapes)} different shapes, and XLA compiles the step "
            "anew for each.",
            "Pad to a few widths: safelayers.data.pipeline(..., buckets=4), or "
            "dataset.padded_batch(32, padded_shapes=...).",
        )


def nonfinite_data(subject: Subject) -> Iterator[Finding]:
    batch = subject.data.not_finite
    if batch is None:
        return
    step = subject.first_step(batch)
    if math.isfinite(step.loss) and (subject.tap.scales_loss or np.isfinite(step.peaks).all()):
        return  # masked, or filled in by the model
    for name, part in zip(("inputs", "labels", "sample weights"), batch, strict=True):
        for x in feeds.leaves(part):
            if len(feeds.bad_rows(feeds.Batch(x))):
                where = np.argwhere(~np.isfinite(x))[0]
                column = f", at {tuple(where[1:].tolist())} of a sample" if x.ndim > 1 else ""
                kind = "NaN" if np.isnan(x[tuple(where)]) else "inf"
                yield error(
                    f"The {name} hold {kind}{column}, and a step on such a batch has a loss or a "
                    "gradient that is not finite.",
                    "Drop those rows, or fill them in: x = np.nan_to_num(x, posinf=0, neginf=0)",
                )


def embedding_range(subject: Subject) -> Iterator[Finding]:
    inputs = feeds.leaves(subject.batch.x)
    for call in subject.inference.calls:
        if type(call.layer).call is not keras.layers.Embedding.call:
            continue
        ids = [call.x]
        for index, x in enumerate(inputs):  # fed directly, so the rest of the data can tell too
            if isinstance(x, np.ndarray) and np.array_equal(x, call.x):
                ids += [feeds.sampled(feeds.leaves(b.x)[index]) for b in subject.data.seen]
        if (largest := int(max(part.max(initial=0) for part in ids))) >= call.layer.input_dim:
            yield error(
                f"The {describe(call.layer)} gets the id {largest}, but has input_dim="
                f"{call.layer.input_dim}. Under XLA such an id gives another row, or NaN.",
                f"Pass input_dim={largest + 1} or more; padding and unknown words have ids too.",
            )


def input_scale(subject: Subject) -> Iterator[Finding]:
    calls = subject.typical.calls
    raw = [x for x in feeds.leaves(subject.batch.x) if getattr(x.dtype, "kind", "O") in "iuf"]
    largest = max((np.abs(np.nan_to_num(x.astype("float32"))).max() for x in raw), default=1.0)
    weighted = [i for i, call in enumerate(calls) if _multiplies(call.layer)]
    for i in weighted:
        layer, x = calls[i].layer, calls[i].x.astype("float64")
        if calls[i].x_mask is not None and calls[i].x_mask.shape == x.shape[: calls[i].x_mask.ndim]:
            x = x[calls[i].x_mask.astype(bool)]
        if not layer.trainable or not x.size or x.ndim < 2:
            continue
        sizes = np.sqrt(np.mean(np.square(x.reshape(-1, x.shape[-1])), axis=0))
        fed_directly = i == weighted[0] or any(_holds(calls[i].x, part) for part in raw)
        large = min(sizes.max(), largest) > _LARGE and fed_directly
        tiny = i == weighted[0] and 0 < np.abs(x).max() < _TINY
        following = [type(call.layer).__name__ for call in calls[i + 1 : i + 2]]
        evened = set(following) & set(_NORMALISERS) and sizes.max() < 100 * np.median(sizes)
        if (tiny or (large and not evened)) and not subject.is_trained:
            yield warning(
                f"The inputs are badly scaled: {describe(layer)} gets values from {x.min():.3g} to "
                f"{x.max():.3g}, but its weights start out made for values of about 1.",
                "Scale them once: Rescaling(1 / 255) for pixels, or norm = Normalization(); "
                "norm.adapt(x) as the first layer.",
            )
            return


def _multiplies(layer: Any) -> bool:
    recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    inner = getattr(layer, "layer", layer)  # of a wrapper
    return recurrent or hasattr(inner, "kernel_initializer") or hasattr(inner, "forward_layer")


def _holds(x: np.ndarray, part: np.ndarray) -> bool:
    """Whether the largest value of an input arrives in `x` unchanged."""
    return bool(np.isclose(np.abs(x).max(), np.abs(part.astype("float32")).max(), rtol=1e-2))
