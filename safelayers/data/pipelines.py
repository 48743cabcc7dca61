"""The steps of an input pipeline, in their one right order."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import batching, caching, mixing, one_hot, sources
from safelayers.data.augmenting import Augmenter, label_keys
from safelayers.data.chains import variables_of_map
from safelayers.data.draws import seeded_by_argument
from safelayers.data.elements import map_elements
from safelayers.data.loading import loaded, loaded_sample
from safelayers.data.padding import Padding
from safelayers.data.shuffling import Shuffler
from safelayers.data.sources import ArraySource, PyMapSource, Source
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras
from safelayers.inputs import columns
from safelayers.inputs.dataset_assertions import WithOurErrors
from safelayers.inputs.stream_state import reachable
from safelayers.inputs.structures import is_count
from safelayers.layers.augment import Augment


def pipeline(
    source: Any,
    batch_size: int,
    training: bool,
    load: Callable[..., Any] | None = None,
    augment: Any = None,
    buckets: int | None = None,
    cache: bool | str | os.PathLike[str] = False,
    seed: int | None = None,
    *,
    cache_key: str | None = None,
    pad: Any = None,
    classes: int | None = None,
    shuffle_buffer: int | None = None,
) -> tf.data.Dataset:
    """A `tf.data.Dataset` of batches: slice, shuffle, load, augment each sample, batch, prefetch.

    Args:
        source: arrays or lists with one row a sample, a tuple or dict of them, or a dataset of
            samples. Rows may differ in length: the `y` of `(x, y)` is padded with -1, and inputs,
            weights and one-hot rows with 0.
        batch_size: samples in a batch. The last batch may be short.
        training: whether to shuffle and augment, anew in each epoch. If not, the order is kept.
        load: a function of one sample, called as `Dataset.map` would call it.
        augment: likewise, or an `Augment`, or Keras's image layers. If it has a `seed` parameter,
            it gets a `(2,)` seed for `tf.random.stateless_*`. `MixUp` and `CutMix` in a list run
            on the batches, and mix the labels too.
        buckets: pad to at most so many sets of widths, so that XLA compiles at most twice as often;
            outside training, to one. The widths are measured now, in one pass over the samples.
        cache: keep what `load` gives: True for memory, or a folder, which is filled now. Shuffling
            and augmentation come after it.
        seed: repeats the shuffle and the augmentation.
        cache_key: your name for what `load` and any `py_map` function do, such as "v1". Change it
            when they change. A later run reuses the folder if the key, the source's values, and
            the sizes and times of the files that they name are the same. With no key, the folder
            is filled anew.
        pad: the value to pad with, or such values in the structure of a sample. The parts of a
            lone dict need it, since nothing tells which of them are labels.
        classes: for mixing, the width of the one-hot rows that class ids become. By default it is
            found in one pass over the labels. With 1, labels are mixed as plain numbers.
        shuffle_buffer: for a stream that already comes in a random order, mix it only among so
            many samples.

    Examples:
        >>> from safelayers.data import pipeline
        >>> x, y = next(iter(pipeline(([[7, 8], [9]], [[1, 2], [3]]), 2, training=False)))
        >>> x.numpy().tolist(), y.numpy().tolist()
        ([[7, 8], [9, 0]], [[1, 2], [3, -1]])
    """
    counts = {"buckets": buckets, "classes": classes, "shuffle_buffer": shuffle_buffer}
    _check_arguments(batch_size, training, load, augment, cache, seed, counts)
    _check_cache_key(cache_key, cache)
    source = sources.source_of(source)
    if pad is None and _gives_batches(source, load):
        raise SafeLayersError(
            "The source is already batched, and pipeline would take each batch for one sample. "
            "Pass dataset.unbatch(), or make it with batch_size=None. If each element really is "
            "one sequence, say how to pad it, as in pad=(0, -1).",
            "unbatched_data",
        )
    padding = Padding(pad, label_keys(augment))
    augment, mixers = mixing.split_off_mixers(augment) if training else (None, [])
    shuffler = Shuffler(seed, shuffle_buffer) if training else None
    recipe = _PipelineBuilder(
        batch_size, shuffler, load, augment, mixers, classes, buckets, padding, seed
    )
    return recipe.build(source, cache, cache_key)


def _gives_batches(source: Source, load: Callable[..., Any] | None) -> bool:
    """Return whether the elements are still batches after `load`.

    One with a scalar part is a sample.
    """
    if not source.is_batched or load is None:
        return source.is_batched
    try:
        samples = map_elements(source.keys(), lambda key: loaded_sample(load, source.sample(key)))
    except SafeLayersError:
        return True
    return all(part.shape.rank != 0 for part in tf.nest.flatten(samples.element_spec))


@dataclasses.dataclass
class _PipelineBuilder:
    batch_size: int
    shuffler: Shuffler | None  # This is None outside training.
    load: Callable[..., Any] | None
    augment: Any
    mixers: list[Any]
    classes: int | None
    buckets: int | None
    padding: Padding
    seed: int | None

    @property
    def _calls(self) -> int:
        """This many samples are mapped in parallel.

        Autotuning stops at the number of cores, and stalls.
        """
        return max(min(self.batch_size, 64), sources.CORES)

    def build(
        self,
        source: Source,
        cache: bool | str | os.PathLike[str] = False,
        cache_key: str | None = None,
    ) -> tf.data.Dataset:
        if source.count == tf.data.INFINITE_CARDINALITY and (cache or self.buckets):
            raise SafeLayersError(
                "`cache` and `buckets` need one whole pass, but the source repeats without end. "
                "Call .repeat() on the pipeline instead.",
                "invalid_argument",
            )
        with seeded_by_argument(self.seed):
            if isinstance(cache, str | os.PathLike) and cache:
                stored = caching.cached(
                    source,
                    lambda source: self._loaded(source, None),
                    os.fspath(cache),
                    cache_key,
                    has_load=self.load is not None,
                    ordered=self.shuffler is None or self.seed is not None,
                )
                return dataclasses.replace(self, load=None).build(stored)
            batches = self._batches(source, bool(cache))
            batches = one_hot.checked(batches, self.padding.one_hot)
            if self.mixers:
                mixer = mixing.Mixer(self.mixers, batches.element_spec)
                self.classes = self.classes or mixer.classes_in(self._unmixed(source))
                batches = mixer.over(batches, self.classes, self._other_seed(2))
        if batches.cardinality() == tf.data.UNKNOWN_CARDINALITY != source.count:
            steps = source.count if source.count < 0 else -(-source.count // self.batch_size)
            # `fit` reads the number of steps from the cardinality.
            batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
        batches, training = batches.prefetch(tf.data.AUTOTUNE), self.shuffler is not None
        facts = training, self.padding.pads_labels
        if not isinstance(source, ArraySource):
            return WithOurErrors(batches, None, *facts)
        stride = max(source.count // 256, 1) if training else 1
        few = columns.select(source.source, np.arange(0, source.count, stride)[:256])
        return WithOurErrors(batches, lambda: self.build(ArraySource(few)), *facts)

    def _batches(self, source: Source, in_memory: bool) -> tf.data.Dataset:
        if self.load is None and self.augment is None:
            if (batches := source.batches(self.shuffler, self.batch_size)) is not None:
                self.padding.check(batches.element_spec)
                return batches
            if isinstance(source, ArraySource):
                spec = self._loaded(source, None).element_spec
                self.padding.check(spec)
                batching.check_shapes(source.uneven, spec, self.padding, self.buckets is not None)
        samples = self._samples(source, in_memory)
        if rows := one_hot.found(
            samples.element_spec,
            self.padding,
            lambda: self._augmented(self._loaded(source, None), source),
        ):
            self.padding.one_hot += rows
            samples = self._samples(source, in_memory)  # Their dtypes no longer need to hold -1.
        self.padding.note_labels(samples.element_spec)
        shapes = batching.measure(samples) if self.buckets else {}
        batching.check_shapes(shapes, samples.element_spec, self.padding, any_axis=True)
        shapes = {
            p: x
            for p, x in shapes.items()
            if self.padding.value(p, samples.element_spec) is not None
        }
        if not self.buckets or not shapes:
            return batching.padded(samples, self.batch_size, self.padding)
        headroom = 1 if self._lengths_are_deterministic(source) else 1.25
        if self.shuffler is None:  # One width lets `predict` join the batches' results.
            buckets = batching.Buckets(samples, shapes, self.padding, 1, headroom)
            return buckets.in_order(samples, self.batch_size)
        buckets = batching.Buckets(samples, shapes, self.padding, self.buckets, headroom)
        return buckets.grouped(samples, self.batch_size, self._calls)

    def _samples(self, source: Source, in_memory: bool) -> tf.data.Dataset:
        """Return an epoch's samples, ready to batch.

        Keys are lighter to shuffle, but a cache would freeze their order.
        """
        if in_memory:
            samples = self._loaded(source, None).cache()
            return self._augmented(
                self.shuffler.whole(samples) if self.shuffler else samples, source
            )
        if self._can_fuse(samples := self._loaded(source, None)):
            samples = self._loaded(source, self.shuffler, self._augmenter())
            return batching.paddable(samples, self.padding)
        return self._augmented(
            self._loaded(source, self.shuffler) if self.shuffler else samples, source
        )

    def _loaded(
        self, source: Source, shuffler: Shuffler | None, augmenter: Augmenter | None = None
    ) -> tf.data.Dataset:
        if self.load is None:
            return source.samples(shuffler, self.batch_size, self._calls)
        keys = source.keys(shuffler)
        return loaded(source, keys, self.load, shuffler is not None, self._calls, augmenter)

    def _other_seed(self, offset: int) -> int | None:
        return None if self.seed is None else self.seed + offset

    def _augmenter(self) -> Augmenter:
        return Augmenter(self.augment, self._other_seed(1))

    def _can_fuse(self, samples: tf.data.Dataset) -> bool:
        """Return whether `augment` is a stateless function that can run in one map with `load`."""
        if self.load is None or not inspect.isfunction(self.augment):
            return False
        has_layers = any(isinstance(x, keras.layers.Layer) for x in reachable(self.augment))
        if has_layers or batching.with_known_rank(samples, self.padding) is not samples:
            return False
        augmenter = self._augmenter()
        return not variables_of_map(augmenter.over(samples, 1)) and not augmenter.reads_ranges

    def _augmented(self, samples: tf.data.Dataset, source: Source) -> tf.data.Dataset:
        def fresh_samples() -> tf.data.Dataset:
            # Not `samples` themselves: a pass over them would use up an epoch's order.
            few = self._loaded(source, Shuffler(0, buffer=1))
            return batching.with_known_rank(few, self.padding)

        if self.augment is not None:
            samples = batching.with_known_rank(samples, self.padding)
            samples = self._augmenter().over(samples, self._calls, fresh_samples)
        return batching.paddable(samples, self.padding)

    def _unmixed(self, source: Source) -> tf.data.Dataset | None:
        """Return the samples in order, with the labels that they will have when they are mixed."""
        if source.count == tf.data.INFINITE_CARDINALITY:
            return None
        samples = self._loaded(source, None)
        if isinstance(self.augment, list | Augment | None):  # These leave the labels alone.
            return batching.with_known_rank(samples, self.padding)
        return self._augmented(samples, source)

    def _lengths_are_deterministic(self, source: Source) -> bool:
        """Return whether the user's functions give the first samples the same shapes twice."""
        if self.load is None and self.augment is None and not isinstance(source, PyMapSource):
            return True
        keys = source.keys().take(64)
        keys = keys if isinstance(source, PyMapSource) else keys.cache()  # A dataset may reshuffle.
        if self.load is None:
            trial = map_elements(keys, source.sample)
        else:
            trial = loaded(source, keys, self.load, False, self._calls)
        trial = self._augmented(trial, source)
        once, twice = batching.measure(trial), batching.measure(trial)
        return all(np.array_equal(once[path], twice[path]) for path in once)


def _check_cache_key(cache_key: object, cache: object) -> None:
    if cache_key is None:
        return
    if not isinstance(cache_key, str) or not cache_key:
        raise SafeLayersError(
            f"pipeline got cache_key={cache_key!r}. Pass a name for what `load` does, such as "
            'cache_key="v1", and change it whenever `load` changes.',
            "invalid_argument",
        )
    if not isinstance(cache, str | os.PathLike) or not cache:
        raise SafeLayersError(
            f"pipeline got cache_key={cache_key!r} with cache={cache!r}, but only a folder can be "
            'reused by a later run. Pass one, as in cache="cache", or leave out cache_key.',
            "invalid_argument",
        )


def _check_arguments(
    batch_size: Any,
    training: Any,
    load: Any,
    augment: Any,
    cache: Any,
    seed: Any,
    counts: dict[str, Any],
) -> None:
    whole = "a whole number from 1 up"
    expected = {
        f"batch_size={batch_size!r}": (is_count(batch_size), whole),
        f"training={training!r}": (isinstance(training, bool | np.bool_), "True or False"),
        f"seed={seed!r}": (isinstance(seed, int | np.integer | None), "a whole number"),
        f"load={load!r}": (load is None or callable(load), "a function"),
        f"augment={augment!r}": (
            augment is None or callable(augment) or isinstance(augment, list | tuple),
            "a function, a layer or a list of layers",
        ),
        f"cache={cache!r}": (
            isinstance(cache, bool | np.bool_ | str | os.PathLike | None),
            "True, False or a folder",
        ),
        **{f"{name}={n!r}": (n is None or is_count(n), whole) for name, n in counts.items()},
    }
    for given, (valid, wanted) in expected.items():
        if not valid:
            raise SafeLayersError(f"pipeline got {given}. Pass {wanted}.", "invalid_argument")
