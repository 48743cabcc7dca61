"""This module hashes every row and notes its class, in time that is linear in the data."""

import contextlib
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.checks import data_sampling, slicing
from safelayers.checks.check_context import CheckContext, computed_once
from safelayers.checks.report import NotRun
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import user_code
from safelayers.models.fit_arguments import class_ids


@dataclasses.dataclass
class RowHashes:
    inputs: np.ndarray  # Each row's inputs have a hash, which is 0 if they are all zeros.
    keys: np.ndarray  # These hash each row's inputs and labels together.
    # Each array of labels has its classes here, if it has one for each row.
    ids: list[np.ndarray | None]
    unread_reason: str  # This says why not all rows were read, and is empty if they were.


@functools.lru_cache(8)
def _factors(place: int, count: int) -> np.ndarray:
    """Return odd numbers, the first of which are the same whatever the count."""
    return np.random.PCG64(place).random_raw(count) | np.uint64(1)


def _words(x: Any) -> np.ndarray:
    """Return a row of integers for each row.

    Equal numbers of any type give the same, and 0 gives 0.
    """
    x = np.asarray(x.to_tensor() if hasattr(x, "nrows") else x)
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    if x.dtype.kind in "OSU":
        texts = (text if isinstance(text, bytes) else str(text).encode() for text in x.flat)
        sums = (zlib.crc32(text) << 32 | zlib.adler32(text, 0) for text in texts)
        return np.fromiter(sums, "uint64", x.size).reshape(x.shape)
    rounded = x.astype("float32") + np.float32(0)  # The addition turns -0 into 0.
    words = rounded.view("uint32").astype("uint64")
    if x.dtype.kind in "iu" and x.itemsize > 2:  # Large ids differ by what float32 has lost.
        words += (x.astype("int64") - rounded.astype("int64")).view("uint64") << np.uint64(32)
    return words


def hashes(parts: list[Any], first: int = 0) -> np.ndarray:
    """Return a hash for each row.

    The hashes are sums of products, so zeros that pad a row do not count.
    """
    each = enumerate(map(_words, parts), first)
    return np.sum([words @ _factors(place, words.shape[1]) for place, words in each], axis=0)


def of_runs(x: np.ndarray, length: int) -> np.ndarray:
    """Return a hash for each run of `length` steps in each row, wherever in the row it lies."""
    steps = hashes([x.reshape(x.shape[0] * x.shape[1], -1)]).reshape(x.shape[:2])
    steps ^= steps >> np.uint64(29)  # Without this, runs of small integers would share their sums.
    base = int(_factors(0, 1)[0])
    powers, inverses = (
        np.cumprod(np.full(x.shape[1], factor, "uint64")) for factor in (base, pow(base, -1, 2**64))
    )
    sums = np.pad(np.cumsum(steps * powers, axis=1), [(0, 0), (1, 0)])
    return (sums[:, length:] - sums[:, :-length]) * inverses[: x.shape[1] - length + 1]


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in order, and their counts. `np.unique` takes several
    times as long.
    """
    ordered = np.sort(keys)
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))[: len(keys)]
    return ordered[starts], np.diff(starts, append=len(keys))


def _hash_batch(batch: Batch) -> tuple[Any, ...]:
    x, y = slicing.leaves(batch.x), slicing.leaves(batch.y)
    if not Batch(batch.x, batch.y).is_aligned:
        raise NotRun("the inputs do not have one row a sample")
    inputs = hashes(x)
    return inputs, inputs + hashes(y, len(x)) if y else inputs, *map(classes_of, y)


def _only_repeats(hashed: list[tuple[Any, ...]]) -> bool:
    """Tell whether the later half of these batches has no row that the earlier one lacks."""
    keys = [each[1] for each in hashed]
    earlier, all_ = (distinct(np.concatenate(x))[0] for x in (keys[: len(keys) // 2], keys))
    return len(earlier) == len(all_)


def _hash_rows(
    sample: data_sampling.DataSample, an_epoch: int | None, epochs: int, is_late: Callable[[], bool]
) -> RowHashes:
    """Hash all rows of arrays, or as many batches of a stream as the run takes."""
    hashed: list[tuple[Any, ...]] = []
    unread_reason, steps = "", an_epoch * epochs if an_epoch and sample.is_stream else None
    if steps is None and sample.is_endless:
        steps, unread_reason = len(sample.seen), "the data has no end, and its steps were not given"
    try:
        with contextlib.closing(batch for batch in sample.walk()) as batches:
            for done, batch in enumerate(itertools.islice(batches, steps)):
                if done and is_late():
                    unread_reason = "the time ran out before all rows were read"
                    break
                is_due = steps and an_epoch and done > 2 * an_epoch and done.bit_count() == 1
                if is_due and _only_repeats(hashed):
                    break
                hashed.append(_hash_batch(batch))
    except NotRun as reason:
        if not hashed:
            raise
        unread_reason = str(reason)
    inputs, keys, *ids = zip(*hashed, strict=True)
    columns = [None if any(x is None for x in parts) else np.concatenate(parts) for parts in ids]
    return RowHashes(np.concatenate(inputs), np.concatenate(keys), columns, unread_reason)


def classes_of(labels: object) -> np.ndarray | None:
    return class_ids(labels) if isinstance(labels, np.ndarray) else None


def classes(context: CheckContext, place: int) -> list[tuple[np.ndarray | None, str]]:
    """Return, for each split, the class of every row in one array of labels, and why any were not
    read.
    """
    splits = context.both_splits
    if any(side.is_stream for side in splits):
        return [(each.ids[place], each.unread_reason) for each in of_both_splits(context)]
    return [(classes_of(slicing.leaves(side.seen[0].y)[place]), "") for side in splits]


@computed_once
def of_both_splits(context: CheckContext) -> tuple[RowHashes, RowHashes]:
    """Hash the training and the validation rows.

    Reading gets less than half of the time that is left.
    """
    config, held_out = context.config, context.held_out
    if any(side.is_stream for side in (context.data, held_out)):
        context.clock.require_time()
    if held_out.dataset is not None and held_out.dataset is not config.validation_data:
        # In `fit`, `take` and `skip` of one shuffle never see the same pass of it. Copies would.
        for _ in range(2):
            with user_code():
                next(iter(held_out.dataset))
    validation = _hash_rows(held_out, config.validation_steps, 1, context.clock.share(1 / 8))
    # An epoch that is shorter than the data goes on where the last one ended.
    an_epoch = config.steps_per_epoch if context.data.length is None else None
    return _hash_rows(
        context.data, an_epoch, config.epochs or 1, context.clock.share(1 / 3)
    ), validation
