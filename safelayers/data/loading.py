"""Mapping `load` over a source so that a failure names its sample.

A graph cannot catch an error. So failures are dropped, which leaves their window of samples short,
and only such a window is gone through again, in Python, to find the cause and raise it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safelayers.data.draws import fresh_draws
from safelayers.data.elements import map_elements, on_whole_element
from safelayers.data.sources import Source
from safelayers.data.storage import describe
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, datasets
from safelayers.frameworks.introspection import layers_in
from safelayers.images import image_layers, randomness
from safelayers.inputs import dataset_assertions, stream_state, structures
from safelayers.inputs.dataset_inspection import INTERNAL_OP_NAME

_WINDOW = 1024
_FLAKY_MESSAGE = "`load` or `augment` failed on a sample, but not when tried again. Make it retry."


def _layers_of(function: Any) -> list[KerasLayer]:
    found = filter(image_layers.is_layer, stream_state.reachable(function))
    return list({id(part): part for x in found for part in layers_in(x)}.values())


@contextlib.contextmanager
def _build_outside_graph(function: Any) -> Iterator[None]:
    """Build the function's layers outside its graph, since it is traced more than once."""

    def lifted(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def outside(*args: Any, **kwargs: Any) -> Any:
            with tf.init_scope():
                return build(*args, **kwargs)

        return outside

    with contextlib.ExitStack() as stack:
        for layer in _layers_of(function):
            if not layer.built:
                stack.enter_context(randomness.overridden(layer, build=lifted(layer.build)))
        yield


@contextlib.contextmanager
def _refuse_unbatched_mixing(function: Any, role: str) -> Iterator[None]:
    """Raise if the function calls MixUp or CutMix on one image, which Keras would leave unmixed."""
    names = stream_state.names_in(function.__code__) if inspect.isfunction(function) else ()
    # The function may create such a layer itself.
    unbatched_mixers = [name for name in names if name in ("CutMix", "MixUp")]

    def wrapped(layer: KerasLayer) -> Callable[..., Any]:
        draw = layer.get_random_transformation

        def record_draw(data: Any, *args: Any, **kwargs: Any) -> Any:
            shape = (data["images"] if isinstance(data, dict) else data).shape
            if len(shape) < 4 or shape[0] == 1:
                unbatched_mixers.append(type(layer).__name__)
            return draw(data, *args, **kwargs)

        return record_draw

    with contextlib.ExitStack() as stack:
        for layer in filter(image_layers.mixes, _layers_of(function)):
            stack.enter_context(
                randomness.overridden(layer, get_random_transformation=wrapped(layer))
            )
        try:
            yield
        finally:
            if unbatched_mixers:
                name = unbatched_mixers[0]
                raise SafeLayersError(
                    f"`{role}` calls {name} on one sample, where it has nothing to mix. List it "
                    f"beside the function, to run on batches: augment=[function, {name}()].",
                    "unsafe_augmentation",
                )


def traced(function: Callable[..., Any], role: str, sample: Any, **options: Any) -> Any:
    """Call a user's function as `Dataset.map` would. A list that it returns becomes a tuple."""
    converted, arguments = datasets.converted(function), structures.arguments(sample)
    with _refuse_unbatched_mixing(function, role), _build_outside_graph(function):
        try:
            result = converted(*arguments, **options)
        except SafeLayersError:
            raise
        except Exception as error:  # The user's function may raise anything.
            given = structures.mapped(lambda _, x: f"{x.dtype.name} {x.shape}", sample)
            raise SafeLayersError(
                f"`{role}` failed on a symbolic sample: {dataset_assertions.cause(error)}\n"
                f"Like a function for Dataset.map, it gets tensors, here {given}, with a tuple "
                "unpacked. For NumPy, PIL or OpenCV code, use safelayers.data.py_map.",
                "unreadable_data",
            ) from error
    if result is None:
        raise SafeLayersError(
            f"`{role}` returned None. It must return the sample.", "unreadable_data"
        )
    return tuple(result) if isinstance(result, list) else result


def loaded_sample(load: Callable[..., Any], sample: Any) -> Any:
    with fresh_draws(None):
        return traced(load, "load", sample)


def _until_a_failure(
    keys: tf.data.Dataset, load_key: Callable[[Any], Any], calls: int
) -> tf.data.Dataset:
    return (
        keys.enumerate()
        .map(lambda place, key: (place, load_key(key)), calls)
        .ignore_errors()
        .enumerate()
        .take_while(lambda expected, numbered: expected == numbered[0])
        .map(lambda _, numbered: numbered[1])
    )


def _without_failures(
    keys: tf.data.Dataset, load_key: Callable[[Any], Any], calls: int
) -> tf.data.Dataset:
    return map_elements(keys, load_key, calls).ignore_errors()


def loaded(
    source: Source,
    keys: tf.data.Dataset,
    load: Callable[..., Any],
    shuffled: bool,
    calls: int,
    augmenter: Any = None,
) -> tf.data.Dataset:
    """Map `load` over the keys' samples, in order, with `calls` of them running in parallel.

    Among `shuffled` samples a failure may wait for the end of its window, which is cheaper. An
    `augmenter` runs in the same call, which spares each sample a change of thread.
    """

    def own(key: Any) -> Any:
        return key if augmenter is None else key[0]

    def load_alone(key: Any) -> Any:
        return loaded_sample(load, source.sample(own(key)))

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
                cause = dataset_assertions.cause(error)
                return f"`{role}` failed on {sample}: {cause} Mend it, or leave it out."
        return ""

    def failure_message(*key: Any) -> tf.Tensor:
        return tf.reshape(
            tf.py_function(explain, tf.nest.flatten(key), tf.string, INTERNAL_OP_NAME), ()
        )

    def raises(message: Any) -> bool:
        dataset_assertions.require_empty(message)
        return False

    def load_window(parts: Any) -> tf.data.Dataset:
        window = tf.data.Dataset.zip(parts)
        good = (_without_failures if shuffled else _until_a_failure)(window, load_key, calls)
        failure_messages = window.map(failure_message).concatenate(
            tf.data.Dataset.from_tensors(_FLAKY_MESSAGE)
        )
        # The filter raises, so `good` only gives `error` its element spec.
        error = failure_messages.filter(raises).flat_map(lambda _: good)
        return good.concatenate(error).take(window.cardinality())

    windows = keys.window(min(_WINDOW, source.sample_buffer))
    return windows.flat_map(on_whole_element(windows, load_window))
