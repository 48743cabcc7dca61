"""Running Keras's random layers on a seed of our choice, and leaving no mark on any state."""

import contextlib
import itertools
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import keras as keras3
import numpy as np

from safelayers.frameworks import FRAMEWORK, LEGACY, Tensor, keras, ops, shadowed, traces
from safelayers.frameworks.inventory import layers_in

# Overrides sit on the user's own layers, which several threads may be running.
_lock = threading.RLock()


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """`shadowed`, for one thread at a time."""
    with _lock, shadowed(target, **attributes):
        yield


def fold(seed: Tensor, index: int) -> Tensor:
    """Another seed of shape `(2,)` for each index. The stride is long as torch sums the pair."""
    if FRAMEWORK == "jax" and ops.is_tensor(seed):
        seed = ops.cast(seed, "uint32")
    return seed + index * 1_000_003


@contextlib.contextmanager
def seeded(layer: Any, seed: Tensor) -> Iterator[None]:
    """Make a layer's draws a function of `seed` alone. Its own generators do not advance."""
    draws = itertools.count()

    def next_seed(ordered: bool = True) -> Tensor:
        return seed + next(draws) * 7919

    with contextlib.ExitStack() as stack:
        for part in layers_in(layer):
            elastic = isinstance(part, keras3.layers.RandomElasticTransform)
            if elastic and FRAMEWORK == "torch" and ops.is_tensor(seed):  # it ignores its seed
                torch = sys.modules["torch"]
                stack.enter_context(torch.random.fork_rng())
                torch.manual_seed(int(seed.sum()))
            for generator in getattr(part, "_seed_generators", ()):
                stack.enter_context(overridden(generator, next=next_seed))
            if hasattr(part, "_get_seed_generator") and hasattr(part, "generator"):
                own = part.generator  # in tf.data the layer would make a second one
                stack.enter_context(overridden(part, _get_seed_generator=lambda _=None, g=own: g))
            if hasattr(part, "_random_generator"):
                stateless = {"_rng_type": "stateless", "make_seed_for_stateless_op": next_seed}
                stack.enter_context(overridden(part._random_generator, _built=True, **stateless))
        yield


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo whatever is drawn from the generators of Python, NumPy, torch and TensorFlow."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if eager := sys.modules.get("tensorflow.python.eager.context"):
            op_seeds = getattr(eager.context(), "_rng", None)
            if op_seeds is not None:
                stack.callback(op_seeds.setstate, op_seeds.getstate())
        yield


@contextlib.contextmanager
def variables_kept(layer: Any) -> Iterator[None]:
    """Run `layer` for show: its statistics, seeds and taps stay as they are."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(traces.unobserved())
        if not LEGACY:
            stack.enter_context(keras3.StatelessScope())
        elif isinstance(layer, keras.layers.Layer):
            for weight in layer.non_trainable_weights:
                stack.callback(weight.assign, weight.read_value())
        yield
