"""This module reads and replaces the frameworks' random state, which none offers in public."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras as keras3
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute

from safelayers.frameworks.active import ops
from safelayers.frameworks.config import FRAMEWORK, LEGACY, KerasLayer, KerasVariable, Tensor, keras
from safelayers.frameworks.patching import patch_attributes


def new(seed: int) -> Any:
    """Return a stream of seeds. As a layer's attribute it is state that no weights file holds."""
    if not LEGACY:
        return keras3.random.SeedGenerator(seed)
    holder = keras.__internal__.layers.BaseRandomLayer(seed, True)
    holder.build(None)
    return holder


def next_seed(stream: Any) -> Tensor:
    return stream._random_generator.make_seed_for_stateless_op() if LEGACY else stream.next()


def as_seed(pair: Tensor) -> Tensor:
    """Return two integers, in the dtype that the framework's random functions take."""
    return ops.cast(pair, "uint32") if FRAMEWORK == "jax" and ops.is_tensor(pair) else pair


def has_own(layer: KerasLayer) -> bool:
    """Return whether one of Keras's image layers has a random generator."""
    return hasattr(layer, "generator") or hasattr(layer, "_random_generator")


def drawing_from(
    layer: KerasLayer, seeds: Callable[..., Tensor]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield objects, and the attributes with which they make this layer draw from `seeds()`."""
    for generator in getattr(layer, "_seed_generators", ()):
        yield generator, {"next": seeds}
    if hasattr(layer, "generator"):  # In tf.data the layer would make a second one.
        yield layer, {"_get_seed_generator": lambda _=None: layer.generator}
    if hasattr(layer, "_random_generator"):
        stateless = {"_built": True, "_rng_type": "stateless", "make_seed_for_stateless_op": seeds}
        yield layer._random_generator, stateless


def shared_states() -> list[KerasVariable]:
    """Return the state of the generator for unseeded draws, if any.

    JAX cannot trace it, and gets none.
    """
    shared = get_global_attribute("global_seed_generator")
    return [] if shared is None or FRAMEWORK == "jax" else [shared.state]


@contextlib.contextmanager
def keras_globals() -> Iterator[list[Any]]:
    """Yield Keras's global generators and name counters.

    Any that Keras creates inside are dropped.
    """
    found = [keras.src.backend._SEED_GENERATOR, keras.src.backend.OBSERVED_NAMES] if LEGACY else []
    with contextlib.ExitStack() as stack:
        for name in "global_seed_generator", "object_name_uids":
            found.append(get_global_attribute(name))
            stack.callback(set_global_attribute, name, found[-1])
        yield found


@contextlib.contextmanager
def reporting_seeds(on_draw: Callable[[Any], None]) -> Iterator[None]:
    """Tell `on_draw` the seed of each draw that `keras.random` makes inside the block."""
    module = sys.modules[keras3.src.backend.random.normal.__module__]
    draw_seed = module.draw_seed

    def reported(seed: Any) -> Any:
        on_draw(seed)
        return draw_seed(seed)

    with patch_attributes(module, draw_seed=reported):
        yield


def _eager_context() -> Any:
    eager = sys.modules.get("tensorflow.python.eager.context")
    return eager and eager.context()


def operation_seeds() -> random.Random | None:
    """Return what seeds TensorFlow's eager operations, once there is a global seed."""
    return getattr(_eager_context(), "_rng", None)


def tensorflow_seed(seed: int | None) -> contextlib.AbstractContextManager[None]:
    """Set TensorFlow's global seed inside the block.

    `tf.random.set_seed` would restart seeded kernels.
    """
    if (context := _eager_context()) is None:
        return contextlib.nullcontext()
    return patch_attributes(context, _seed=seed, _rng=random.Random(seed))
