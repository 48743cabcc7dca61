"""The steps of an input pipeline, in their one right order."""

import dataclasses
import hashlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.backend import SafeLayersError, keras
from safelayers.backend.datasets import WithOurErrors, seeded_by_argument, variables_of_map
from safelayers.backend.streams import reachable
from safelayers.data import batching, columns, sources
from safelayers.data.augmenting import Augmenter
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
        cache: keep what `load` gives: True for memory, or a folder or the start of a file's name.
            Shuffling and augmentation come after it.
        seed: repeats the shuffle and the augmentation.

    >>> from safelayers.data import pipeline
    >>> x, y = next(iter(pipeline(([[7, 8], [9]], [[1, 2], [3]]), 2, training=False)))
    >>> x.numpy().tolist(), y.numpy().tolist()
    ([[7, 8], [9, 0]], [[1, 2], [3, -1]])
    """
    _check_arguments(batch_size, training, buckets, load, augment, seed)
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

    @property
    def _calls(self) -> int:
        """How many samples a map works ahead. Autotuning stops at the cores, and runs dry."""
        return max(min(self.batch_size, 64), sources.CORES)

    def build(self, source: Source, cache: Any = False) -> Any:
        with seeded_by_argument(self.seed):
            batches = self._batches(source, cache)
        if batches.cardinality() == tf.data.UNKNOWN_CARDINALITY != source.count:
            steps = source.count if source.count < 0 else -(-source.count // self.batch_size)
            batches = batches.apply(tf.data.experimental.assert_cardinality(steps))  # for `fit`
        batches = batches.prefetch(tf.data.AUTOTUNE)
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
        samples = self._ordered(source, cache)
        if not cache and not source.has_runs and self._can_fuse(samples):
            keys = self._shuffled(source.keys, source.key_buffer)
            samples = batching.paddable(self._loaded(source, keys, self._augmenter(samples)))
        else:
            samples = self._finished(samples)
        shapes = batching.measure(samples) if self.buckets else {}
        if not self.buckets or not shapes:
            return batching.padded(samples, self.batch_size)
        steady = self._lengths_are_steady(source)
        buckets = batching.Buckets(samples, shapes, self.buckets, headroom=1 if steady else 1.25)
        if not self.training:
            return buckets.in_order(samples, self.batch_size)
        return buckets.grouped(samples, self.batch_size, self._calls)

    def _ordered(self, source: Source, cache: Any) -> Any:
        """The loaded samples of an epoch. Keys are lighter to shuffle, but a cache freezes them."""
        if cache is True:  # this shuffle shares the cache's memory
            everything = source.count if source.count > 0 else tf.data.UNKNOWN_CARDINALITY
            return self._shuffled(self._loaded(source, source.keys).cache(), everything)
        samples = self._loaded(source, self._shuffled(source.keys, source.key_buffer))
        if not cache and not source.has_runs:
            return samples
        size = sources.buffer_size(sources.first(samples))
        if cache:
            samples = samples.cache(self._cache_file(os.fspath(cache), source, samples))
        return self._shuffled(samples, size)

    def _cache_file(self, path: str, source: Source, samples: Any) -> str:
        """TensorFlow serves whatever a path holds: another split's samples, or a shuffled order."""
        digest = hashlib.sha256(source.identity() + str(samples.element_spec).encode()).hexdigest()
        path = os.path.join(path, "cache") if tf.io.gfile.isdir(path) else path
        tf.io.gfile.makedirs(os.path.dirname(path) or ".")
        return f"{path}-{'training' if self.training else 'in-order'}-{digest[:12]}"

    def _shuffled(self, dataset: Any, size: int) -> Any:
        return dataset.shuffle(size, self.seed) if self.training else dataset

    def _loaded(self, source: Source, keys: Any, augmenter: Augmenter | None = None) -> Any:
        keys = source.opened(keys)
        if self.load is not None:
            return loaded(source, keys, self.load, self.training, self._calls, augmenter)
        if not isinstance(source, Arrays):
            return keys.map(lambda _, sample: sample)
        if source.uneven:
            return keys.map(source.sample, self._calls)
        return keys.batch(self.batch_size).map(source.sample).unbatch()  # one call for many samples

    def _augmenter(self, samples: Any) -> Augmenter:
        seed = None if self.seed is None else self.seed + 1
        return Augmenter(self.augment, samples.element_spec, seed)

    def _can_fuse(self, samples: Any) -> bool:
        """Whether `augment` is a light function, with no state, of what `load` gives as it is."""
        if self.load is None or not inspect.isfunction(self.augment):
            return False
        has_layers = any(isinstance(x, keras.layers.Layer) for x in reachable(self.augment))
        if has_layers or batching.ranked(samples) is not samples:
            return False
        return not variables_of_map(self._augmenter(samples).over(samples, 1))

    def _finished(self, samples: Any) -> Any:
        if self.augment is not None:
            samples = batching.ranked(samples)
            samples = self._augmenter(samples).over(samples, self._calls)
        return batching.paddable(samples)

    def _lengths_are_steady(self, source: Source) -> bool:
        """Whether the user's functions give the first samples the same shapes twice."""
        if self.load is None and self.augment is None and not isinstance(source, Mapped):
            return True
        trial = self._finished(self._loaded(source, source.keys.take(64).cache()))
        once, twice = batching.measure(trial), batching.measure(trial)
        return all(np.array_equal(once[path], twice[path]) for path in once)


def _check_arguments(
    batch_size: Any, training: Any, buckets: Any, load: Any, augment: Any, seed: Any
) -> None:
    expected = {
        f"batch_size={batch_size!r}": (is_count(batch_size), "a whole number from 1 up"),
        f"training={training!r}": (isinstance(training, bool | np.bool_), "True or False"),
        f"buckets={buckets!r}": (buckets is None or is_count(buckets), "a number of widths"),
        f"seed={seed!r}": (isinstance(seed, int | np.integer | None), "a whole number"),
        f"load={load!r}": (load is None or callable(load), "a function"),
        f"augment={augment!r}": (
            augment is None or callable(augment) or isinstance(augment, list | tuple),
            "a function, a layer or a list of layers",
        ),
    }
    for given, (valid, wanted) in expected.items():
        if not valid:
            raise SafeLayersError(f"pipeline got {given}. Pass {wanted}.")
