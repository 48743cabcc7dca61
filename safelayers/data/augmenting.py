"""Mapping `augment` over samples, each with a seed that is new in every epoch."""

import itertools
from typing import Any

import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError, datasets, image_layers, keras, traces
from safelayers.data import sources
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


def _seeds(seed: int | None) -> Any:
    """Endless seeds of shape `(2,)`, which differ on each pass."""
    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return numbers.map(
        lambda number: tf.random.stateless_uniform((1024, 2), [number, 0], 0, 10**9, tf.int32)
    ).unbatch()


def augmented(samples: Any, augment: Any, seed: int | None) -> Any:
    function = _as_function(augment, samples.element_spec)

    def augment_sample(sample: Any, pair: Any) -> Any:
        options = {}
        if isinstance(function, keras.layers.Layer):
            options["training"] = True
        elif structures.takes_seed(function, len(structures.arguments(sample))):
            options["seed"] = pair
        seeds = (pair + tf.constant([0, call]) for call in itertools.count(1))
        with datasets.fresh_draws(pair), traces.setting(image_layers.sample_seeds, seeds):
            return traced(function, "augment", sample, **options)

    seeded = sources.as_long_as(tf.data.Dataset.zip(samples, _seeds(seed)), samples)
    parallel = seeded.map(augment_sample, tf.data.AUTOTUNE)
    # Twin layers, one for the image and one for its mask, agree only one sample at a time.
    return seeded.map(augment_sample) if datasets.maps_twin_generators(parallel) else parallel
