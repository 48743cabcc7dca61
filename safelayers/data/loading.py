"""Mapping `load` over a source so that a failure names its sample.

A graph cannot catch an error. So failures are dropped, which leaves their window of samples short,
and only such a window is gone through again, in Python, to find the cause and raise it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers import structures
from safelayers.backend import SafeLayersError, datasets
from safelayers.data.columns import describe
from safelayers.data.sources import Source, as_long_as, as_one

_WINDOW = 1024
_FLAKY = "`load` failed on a sample, but not when tried again. Make `load` retry."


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


def _until_a_failure(keys: Any, load_key: Callable[[Any], Any]) -> Any:
    return (
        keys.enumerate()
        .map(lambda place, key: (place, load_key(key)), tf.data.AUTOTUNE)
        .ignore_errors()
        .enumerate()
        .take_while(lambda expected, numbered: expected == numbered[0])
        .map(lambda _, numbered: numbered[1])
    )


def _without_failures(keys: Any, load_key: Callable[[Any], Any]) -> Any:
    return keys.map(lambda *key: load_key(as_one(*key)), tf.data.AUTOTUNE).ignore_errors()


def loaded(source: Source, keys: Any, load: Callable[..., Any], shuffled: bool) -> Any:
    """`load` of each opened key's sample, in parallel and in order.

    Among `shuffled` samples a failure may wait for the end of its window, which is cheaper.
    """

    def load_key(key: Any) -> Any:
        with datasets.fresh_draws(None):
            return traced(load, "load", source.sample(key))

    retry = tf.function(load_key, autograph=False)

    def explain(*flat: Any) -> str:
        key = tf.nest.pack_sequence_as(keys.element_spec, flat)
        try:
            retry(key)
        except tf.errors.OpError as error:
            sample = f"sample {int(source.row(key))} ({describe(source.sample(key))})"
            return f"`load` failed on {sample}: {datasets.cause(error)} Mend it, or leave it out."
        return ""

    def complaint(*key: Any) -> Any:
        return tf.reshape(tf.py_function(explain, tf.nest.flatten(key), tf.string), ())

    def raises(message: Any) -> bool:
        datasets.require(tf.equal(message, ""), [message])
        return False

    def load_window(*parts: Any) -> Any:
        window = tf.data.Dataset.zip(as_one(*parts))
        good = (_without_failures if shuffled else _until_a_failure)(window, load_key)
        complaints = window.map(complaint).concatenate(tf.data.Dataset.from_tensors(_FLAKY))
        error = complaints.filter(raises).flat_map(lambda _: good)  # `good` only lends its type
        return good.concatenate(error).take(window.cardinality())

    windows = keys.window(min(_WINDOW, source.sample_buffer))
    return as_long_as(windows.flat_map(load_window), keys)
