"""Mapping `augment` over samples, each with a seed that is new in every epoch."""

import contextlib
import itertools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data.chains import variables_of_map
from safelayers.data.draws import fresh_draws
from safelayers.data.loading import traced
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras
from safelayers.images import image_layers, pipeline_samples
from safelayers.images.targets import as_keys
from safelayers.inputs import stream_state, structures
from safelayers.layers.augment import Augment, flattened

_BRIGHTNESS_SAMPLES = 1024  # The search for a bright image looks at this many samples.


def _as_function(augment: Any) -> Any:
    """Put Keras's image layers into an Augment, which seeds them and runs on every backend."""
    if isinstance(augment, keras.layers.Layer):
        if not all(map(image_layers.is_stock_image_layer, flattened(augment))):
            return augment
    elif not isinstance(augment, list | tuple):
        return augment
    return Augment(augment)


def label_keys(augment: Any) -> list[str]:
    """Return the keys under which `augment` takes masks and boxes."""
    items = augment if isinstance(augment, list | tuple) else [augment]
    named = [[*x.masks, *as_keys(x.boxes)] for x in items if isinstance(x, Augment)]
    return [key for keys in named for key in keys]


@contextlib.contextmanager
def _refuse_python_randomness(function: Any) -> Iterator[None]:
    """Raise if the function draws from NumPy or `random`.

    It is traced once, so that draw is frozen.
    """
    used = stream_state.reachable(function)
    own = [
        x
        for x in used
        if isinstance(x, np.random.Generator | np.random.RandomState | random.Random)
    ]

    def states() -> bytes:
        # Keras draws its layers' seeds from `random`, so that counts only where the user names it.
        python = random.getstate() if any(x is random for x in used) else None
        return pickle.dumps([np.random.get_state(), python, own])

    before = states()
    yield
    if states() != before:
        raise SafeLayersError(
            "`augment` draws from NumPy or Python's random, but it is traced only once, so all "
            "samples would get that one draw in every epoch. Use tf.random, or put the function in "
            "safelayers.data.py_map.",
            "repeated_augmentation",
        )


def _maps_twin_generators(dataset: tf.data.Dataset) -> bool:
    """Return whether a map draws from two generators that are meant to stay in step."""
    variables = variables_of_map(dataset)
    states = [tuple(v.numpy()) for v in variables if v.dtype.is_integer and v.shape.rank == 1]
    return len(set(states)) < len(states)


class Augmenter:
    """Augments samples, each under a seed from `numbers`."""

    def __init__(self, augment: Any, seed: int | None) -> None:
        self.function = _as_function(augment)
        self._brightness = pipeline_samples.DatasetBrightness()
        self.numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)

    def augment(self, sample: Any, number: tf.Tensor) -> Any:
        function, pair, options = self.function, tf.bitcast(number, tf.int32), {}
        if isinstance(function, keras.layers.Layer):
            options["training"] = True
        elif structures.takes_seed(function, len(structures.arguments(sample))):
            options["seed"] = pair
        seeds = (pair + tf.constant([0, call]) for call in itertools.count(1))
        with (
            fresh_draws(pair),
            pipeline_samples.attached_to_graph(
                pipeline_samples.PipelineSample(seeds, self._brightness)
            ),
            _refuse_python_randomness(function),
        ):
            return traced(function, "augment", sample, **options)

    def over(
        self, samples: tf.data.Dataset, calls: int, others: Callable[[], Any] | None = None
    ) -> tf.data.Dataset:
        """Augment the samples.

        `others` gives them once more, in case an Augment needs their range.
        """
        seeded = tf.data.Dataset.zip(samples, self.numbers)
        parallel = seeded.map(self.augment, calls)
        if self._brightness.is_needed and others is not None and self._are_dark(others()):
            parallel = seeded.map(self.augment, calls)
        # Twin layers, one for the image and one for its mask, agree only one sample at a time.
        return seeded.map(self.augment) if _maps_twin_generators(parallel) else parallel

    @property
    def reads_ranges(self) -> bool:
        """Return whether an Augment that was traced needs to know the dataset's range."""
        return self._brightness.is_needed

    def _are_dark(self, samples: tf.data.Dataset) -> bool:
        """Return whether no image is bright as it reaches the Augment.

        A bright one ends the search.
        """
        self._brightness.is_dark = None
        trial = tf.data.Dataset.zip(samples, tf.data.Dataset.range(_BRIGHTNESS_SAMPLES)).map(
            self.augment
        )
        self._brightness.is_dark = not list(trial.ignore_errors().take(1))
        return self._brightness.is_dark
