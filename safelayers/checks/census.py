"""A fingerprint and the classes of every row, in time that grows only with the data."""

import contextlib
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.checks import feeds, slicing
from safelayers.checks.report import NotRun
from safelayers.checks.slicing import Batch
from safelayers.checks.subject import Subject, evidence
from safelayers.models.arguments import class_ids


@dataclasses.dataclass
class Census:
    # For each row, hashes of the inputs' even values, of their odd values, and of the labels.
    prints: np.ndarray
    ids: list[np.ndarray | None]  # for each array of labels, if it has one class a row
    gap: str  # why not all rows were read, or empty

    @property
    def keys(self) -> np.ndarray:
        return self.prints.sum(axis=1)

    @property
    def inputs(self) -> np.ndarray:
        return self.prints[:, :2].sum(axis=1)


@functools.lru_cache(8)
def _factors(place: int, count: int) -> np.ndarray:
    """Odd numbers, the first of which are the same whatever the count."""
    return np.random.PCG64(place).random_raw(count) | np.uint64(1)


def _words(x: Any) -> np.ndarray:
    """A row of integers for each row. Equal numbers of any type give the same, and 0 gives 0."""
    x = np.asarray(x.to_tensor() if hasattr(x, "nrows") else x)
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    if x.dtype.kind in "OSU":
        texts = (text if isinstance(text, bytes) else str(text).encode() for text in x.flat)
        sums = (zlib.crc32(text) << 32 | zlib.adler32(text, 0) for text in texts)
        return np.fromiter(sums, "uint64", x.size).reshape(x.shape)
    rounded = x.astype("float32") + np.float32(0)  # which makes 0 of -0
    words = rounded.view("uint32").astype("uint64")
    if x.dtype.kind in "iu" and x.itemsize > 2:  # large ids differ by what float32 has lost
        words += (x.astype("int64") - rounded.astype("int64")).view("uint64") << np.uint64(32)
    return words


def _prints(batch: Batch) -> np.ndarray:
    """Sums of products, so that zeros which pad the end of a row do not count."""
    inputs, parts = len(slicing.leaves(batch.x)), slicing.leaves(batch[:2])
    if any(part.shape[0] != batch.size for part in parts):
        raise NotRun("the inputs do not have one row a sample")
    prints = np.zeros((batch.size, 3), "uint64")
    for place, words in enumerate(map(_words, parts)):
        factors = _factors(place, words.shape[1])
        for half in 0, 1:
            prints[:, half if place < inputs else 2] += words[:, half::2] @ factors[half::2]
    return prints


def _take(sample: feeds.Sample, steps: int | None, is_late: Callable[[], bool]) -> Census:
    prints: list[np.ndarray] = []
    ids, gap = [], ""
    steps = steps if sample.is_stream else None
    if steps is None and sample.is_endless:
        steps, gap = len(sample.seen), "the data has no end, and its steps were not given"
    try:
        with contextlib.closing(batch for batch in sample.walk()) as batches:
            for batch in itertools.islice(batches, steps):
                if prints and is_late():
                    gap = "the time ran out before all rows were read"
                    break
                prints.append(_prints(batch))
                ids.append(list(map(classes_of, slicing.leaves(batch.y))))
    except NotRun as reason:
        if not prints:
            raise
        gap = str(reason)
    columns = [
        None if any(part is None for part in parts) else np.concatenate(parts)
        for parts in zip(*ids, strict=True)
    ]
    return Census(np.concatenate(prints), columns, gap)


def classes_of(labels: Any) -> Any:
    return class_ids(labels) if isinstance(labels, np.ndarray) else None


def classes(subject: Subject, place: int) -> list[tuple[Any, str]]:
    """For each side, the class of every row in one array of labels, and what was not read."""
    if len(subject.sides) < 2:
        raise NotRun("the validation data does not have the form of the training data")
    if any(side.is_stream for side in subject.sides):
        return [(each.ids[place], each.gap) for each in of_both_sides(subject)]
    return [(classes_of(slicing.leaves(side.seen[0].y)[place]), "") for side in subject.sides]


@evidence
def of_both_sides(subject: Subject) -> tuple[Census, Census]:
    """Of training and of validation. Together they get up to half of the time that is left."""
    plan, held_out = subject.plan, subject.held_out
    if held_out.dataset is not None and held_out.dataset is not plan.validation_data:
        # In `fit`, `take` and `skip` of one shuffle never see the same pass of it. Copies would.
        for _ in range(2):
            next(iter(held_out.dataset))
    validation = _take(held_out, plan.validation_steps, subject.clock.share(1 / 6))
    # An epoch that is shorter than the data goes on where the last one ended.
    steps = plan.steps_per_epoch if subject.data.length is None else None
    return _take(subject.data, steps, subject.clock.share(2 / 5)), validation
