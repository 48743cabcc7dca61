"""The steps of an input pipeline, in their one right order."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.backend import SafeLayersError
from safelayers.backend.datasets import WithOurErrors
from safelayers.data import batching, columns, sources
from safelayers.data.augmenting import augmented
from safelayers.data.loading import loaded
from safelayers.data.sources import Arrays, Mapped, Source
from safelayers.structures import is_count


def pipeline(
    source: Any,
    batch_size: int,
    training: bool,
    load: Callable[..., Any] | None = None,
    augment: Any = None,
    buckets: int | None = None,
    cache: bool | str | os.PathLike[str] = False,
    seed: int | None = None,
) -> Any:
    """A `tf.data.Dataset` of batches: slice, shuffle, load, augment each sample, batch, prefetch.

    Args:
        source: arrays or lists with one row a sample, a tuple or dict of them, or a dataset of
            samples. Rows may differ in length: integer labels (the `y` of `(x, y)`) are padded with
            -1, and all else with 0.
        batch_size: samples in a batch. The last batch may be short.
        training: whether to shuffle and augment, anew in each epoch. If not, the order is kept.
        load: a function of one sample, called as `Dataset.map` would call it.
        augment: likewise, or an `Augment`, or Keras's image layers. If it has a `seed` parameter,
            it gets a `(2,)` seed for `tf.random.stateless_*`.
        buckets: pad to at most so many sets of widths, so that XLA compiles at most twice as often.
            The widths are measured now, in one pass over the samples.
        cache: keep what `load` gives: True for memory, or a path. Shuffling and augmentation come
            after it.
        seed: repeats the shuffle and the augmentation.

    >>> from safelayers.data import pipeline
    >>> x, y = next(iter(pipeline(([[7, 8], [9]], [[1, 2], [3]]), 2, training=False)))
    >>> x.numpy().tolist(), y.numpy().tolist()
    ([[7, 8], [9, 0]], [[1, 2], [3, -1]])
    """
    _check_arguments(batch_size, training, buckets, load, augment)
    recipe = _Recipe(batch_size, training, load, augment if training else None, buckets, seed)
    return recipe.build(sources.source_of(source), cache)


@dataclasses.dataclass
class _Recipe:
    batch_size: int
    training: bool
    load: Callable[..., Any] | None
    augment: Any
    buckets: int | None
    seed: int | None

    def build(self, source: Source, cache: Any = False) -> Any:
        batches = self._batches(source, cache).prefetch(tf.data.AUTOTUNE)
        if not isinstance(source, Arrays):
            return WithOurErrors(batches)
        stride = max(source.count // 256, 1) if self.training else 1
        few = columns.select(source.source, np.arange(0, source.count, stride)[:256])
        return WithOurErrors(batches, miniature=lambda: self.build(Arrays(few)))

    def _batches(self, source: Source, cache: Any) -> Any:
        if source.count == tf.data.INFINITE_CARDINALITY and (cache or self.buckets):
            raise SafeLayersError(
                "`cache` and `buckets` need one whole pass, but the source repeats without end. "
                "Call .repeat() on the pipeline instead."
            )
        if isinstance(source, Arrays) and self.load is None and self.augment is None:
            for path, found in source.uneven.items():
                batching.varying_axis(path, found, any_axis=self.buckets is not None)
            if not source.uneven:  # a whole batch can be gathered at once
                keys = self._shuffled(source.keys, source.key_buffer)
                return keys.batch(self.batch_size).map(source.sample)
        samples = self._finished(self._ordered(source, cache))
        shapes = batching.measure(samples) if self.buckets else {}
        if not self.buckets or not shapes:
            return batching.padded(samples, self.batch_size)
        steady = self._lengths_are_steady(source)
        buckets = batching.Buckets(samples, shapes, self.buckets, headroom=1 if steady else 1.25)
        if not self.training:
            return buckets.in_order(samples, self.batch_size)
        batches = buckets.grouped(samples, self.batch_size)
        if steady and source.is_fixed:  # `fit` wants to know the number of steps
            return batches.repeat().take(buckets.steps(self.batch_size))
        return batches

    def _ordered(self, source: Source, cache: Any) -> Any:
        """The loaded samples of an epoch. Keys are lighter to shuffle, but a cache freezes them."""
        if cache is True:  # this shuffle shares the cache's memory
            everything = source.count if source.count > 0 else tf.data.UNKNOWN_CARDINALITY
            return self._shuffled(self._loaded(source, source.keys).cache(), everything)
        samples = self._loaded(source, self._shuffled(source.keys, source.key_buffer))
        if not cache and not source.has_runs:
            return samples
        size = sources.buffer_size(sources.first(samples))
        return self._shuffled(samples.cache(os.fspath(cache)) if cache else samples, size)

    def _shuffled(self, dataset: Any, size: int) -> Any:
        return dataset.shuffle(size, self.seed) if self.training else dataset

    def _loaded(self, source: Source, keys: Any) -> Any:
        keys = source.opened(keys)
        if self.load is not None:
            return loaded(source, keys, self.load, shuffled=self.training)
        if isinstance(source, Arrays) and not source.uneven:  # one call for many samples
            rows = keys.batch(self.batch_size).map(source.sample).unbatch()
            return sources.as_long_as(rows, keys)
        return keys.map(lambda *key: source.sample(sources.as_one(*key)))

    def _finished(self, samples: Any) -> Any:
        if self.augment is not None:
            seed = None if self.seed is None else self.seed + 1
            samples = augmented(batching.ranked(samples), self.augment, seed)
        return batching.paddable(batching.ranked(samples))

    def _lengths_are_steady(self, source: Source) -> bool:
        """Whether the user's functions give the first samples the same shapes twice."""
        if self.load is None and self.augment is None and not isinstance(source, Mapped):
            return True
        trial = self._finished(self._loaded(source, source.keys.take(64).cache()))
        once, twice = batching.measure(trial), batching.measure(trial)
        return all(np.array_equal(once[path], twice[path]) for path in once)


def _check_arguments(batch_size: Any, training: Any, buckets: Any, load: Any, augment: Any) -> None:
    expected = {
        f"batch_size={batch_size!r}": (is_count(batch_size), "a whole number from 1 up"),
        f"training={training!r}": (isinstance(training, bool | np.bool_), "True or False"),
        f"buckets={buckets!r}": (buckets is None or is_count(buckets), "a number of widths"),
        f"load={load!r}": (load is None or callable(load), "a function"),
        f"augment={augment!r}": (
            augment is None or callable(augment) or isinstance(augment, list | tuple),
            "a function, a layer or a list of layers",
        ),
    }
    for given, (valid, wanted) in expected.items():
        if not valid:
            raise SafeLayersError(f"pipeline got {given}. Pass {wanted}.")
