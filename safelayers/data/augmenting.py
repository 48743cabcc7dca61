"""Mapping `augment` over samples, each with a seed that is new in every epoch."""

import contextlib
import itertools
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError, datasets, image_layers, keras, streams, traces
from safelayers.data.loading import traced
from safelayers.layers.augment import Augment, flattened


def _as_function(augment: Any, spec: Any) -> Any:
    """Keras's image layers go into an Augment, which seeds them and runs on every backend."""
    if not isinstance(augment, list | tuple):
        is_layer = isinstance(augment, keras.layers.Layer)
        if not is_layer or not all(map(image_layers.is_stock_image_layer, flattened(augment))):
            return augment
        if isinstance(spec, dict) and "images" in spec:  # Keras's own convention
            return augment
    if not list(structures.lone_image(spec)):
        raise SafeLayersError(
            "`augment` is given as Keras layers, but the samples hold more than an image and a "
            "label. Say which part is which: Augment(layers, image=0, mask=1) for a tuple, or "
            'Augment(layers, image="image", mask="mask") for a dict.'
        )
    return Augment(augment)


@contextlib.contextmanager
def _no_draws_in_python(function: Any) -> Iterator[None]:
    """The function runs only once, while it is traced, so such a draw would never change."""
    used = streams.reachable(function)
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
            "safelayers.data.py_map."
        )


class Augmenter:
    """Augments samples of one `spec`, each under a seed from `numbers`."""

    def __init__(self, augment: Any, spec: Any, seed: int | None) -> None:
        self.function = _as_function(augment, spec)
        self.numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)

    def augment(self, sample: Any, number: Any) -> Any:
        function, pair, options = self.function, tf.bitcast(number, tf.int32), {}
        if isinstance(function, keras.layers.Layer):
            options["training"] = True
        elif structures.takes_seed(function, len(structures.arguments(sample))):
            options["seed"] = pair
        seeds = (pair + tf.constant([0, call]) for call in itertools.count(1))
        with (
            datasets.fresh_draws(pair),
            traces.setting(image_layers.sample_seeds, seeds),
            _no_draws_in_python(function),
        ):
            return traced(function, "augment", sample, **options)

    def over(self, samples: Any, calls: int) -> Any:
        seeded = tf.data.Dataset.zip(samples, self.numbers)
        parallel = seeded.map(self.augment, calls)
        # Twin layers, one for the image and one for its mask, agree only one sample at a time.
        return seeded.map(self.augment) if datasets.maps_twin_generators(parallel) else parallel
