"""Mapping `load` over a source so that a failure names its sample.

A graph cannot catch an error. So failures are dropped, which leaves their window of samples short,
and only such a window is gone through again, in Python, to find the cause and raise it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError, datasets
from safelayers.backend.dataset_graphs import ON_FAILURE
from safelayers.data.sources import Source, as_one
from safelayers.data.storage import describe

_WINDOW = 1024
_FLAKY = "`load` or `augment` failed on a sample, but not when tried again. Make it retry."


def traced(function: Callable[..., Any], role: str, sample: Any, **options: Any) -> Any:
    """Call a user's function as `Dataset.map` would. A list that it returns becomes a tuple."""
    try:
        result = datasets.converted(function)(*structures.arguments(sample), **options)
    except SafeLayersError:
        raise
    except Exception as error:
        given = structures.mapped(lambda _, x: f"{x.dtype.name} {x.shape}", sample)
        raise SafeLayersError(
            f"`{role}` failed on a symbolic sample: {datasets.cause(error)}\nLike a function for "
            f"Dataset.map, it gets tensors, here {given}, with a tuple unpacked. For NumPy, PIL "
            "or OpenCV code, use safelayers.data.py_map."
        ) from error
    if result is None:
        raise SafeLayersError(f"`{role}` returned None. It must return the sample.")
    return tuple(result) if isinstance(result, list) else result


def _until_a_failure(keys: Any, load_key: Callable[[Any], Any], calls: int) -> Any:
    return (
        keys.enumerate()
        .map(lambda place, key: (place, load_key(key)), calls)
        .ignore_errors()
        .enumerate()
        .take_while(lambda expected, numbered: expected == numbered[0])
        .map(lambda _, numbered: numbered[1])
    )


def _without_failures(keys: Any, load_key: Callable[[Any], Any], calls: int) -> Any:
    return keys.map(lambda *key: load_key(as_one(*key)), calls).ignore_errors()


def loaded(
    source: Source,
    keys: Any,
    load: Callable[..., Any],
    shuffled: bool,
    calls: int,
    augmenter: Any = None,
) -> Any:
    """`load` of each opened key's sample, in order, with so many `calls` under way.

    Among `shuffled` samples a failure may wait for the end of its window, which is cheaper. An
    `augmenter` runs in the same call, which spares each sample a change of thread.
    """

    def own(key: Any) -> Any:
        return key if augmenter is None else key[0]

    def load_alone(key: Any) -> Any:
        with datasets.fresh_draws(None):
            return traced(load, "load", source.sample(own(key)))

    def load_key(key: Any) -> Any:
        return load_alone(key) if augmenter is None else augmenter.augment(load_alone(key), key[1])

    if augmenter is not None:
        keys = tf.data.Dataset.zip(keys, augmenter.numbers)
    stages = {"load": load_alone} | ({} if augmenter is None else {"augment": load_key})
    retries = {role: tf.function(stage, autograph=False) for role, stage in stages.items()}

    def explain(*flat: Any) -> str:
        key = tf.nest.pack_sequence_as(keys.element_spec, flat)
        for role, retry in retries.items():
            try:
                retry(key)
            except tf.errors.OpError as error:
                sample = f"sample {int(source.row(own(key)))} ({describe(source.sample(own(key)))})"
                cause = datasets.cause(error)
                return f"`{role}` failed on {sample}: {cause} Mend it, or leave it out."
        return ""

    def complaint(*key: Any) -> Any:
        return tf.reshape(tf.py_function(explain, tf.nest.flatten(key), tf.string, ON_FAILURE), ())

    def raises(message: Any) -> bool:
        datasets.require(tf.equal(message, ""), [message])
        return False

    def load_window(*parts: Any) -> Any:
        window = tf.data.Dataset.zip(as_one(*parts))
        good = (_without_failures if shuffled else _until_a_failure)(window, load_key, calls)
        complaints = window.map(complaint).concatenate(tf.data.Dataset.from_tensors(_FLAKY))
        error = complaints.filter(raises).flat_map(lambda _: good)  # `good` only lends its type
        return good.concatenate(error).take(window.cardinality())

    return keys.window(min(_WINDOW, source.sample_buffer)).flat_map(load_window)
