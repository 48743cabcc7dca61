"""Running Keras's random layers on a seed of our choice, and leaving no mark on any state."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import keras as keras3

from safelayers.frameworks import KerasLayer, Tensor, keras, patch_attributes, random_state
from safelayers.frameworks.introspection import layers_in
from safelayers.guarding import dry_runs, snapshots

# Overrides sit on the user's own layers, which several threads may be running.
_lock = threading.RLock()


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Patch attributes inside the block, which only one thread may be in at a time."""
    with _lock, patch_attributes(target, **attributes):
        yield


@contextlib.contextmanager
def all_overridden(changes: Iterable[tuple[Any, dict[str, Any]]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for target, attributes in changes:
            stack.enter_context(overridden(target, **attributes))
        yield


def fold(seed: Tensor, index: int) -> Tensor:
    """Derive a seed of shape `(2,)` for each index.

    The stride is long because torch sums the pair.
    """
    return random_state.as_seed(seed) + index * 1_000_003


@contextlib.contextmanager
def seeded(layer: KerasLayer, seed: Tensor) -> Iterator[None]:
    """Make a layer's draws a function of `seed` alone. Its own generators do not advance."""
    draws = itertools.count()

    def next_seed(ordered: bool = True) -> Tensor:
        return seed + next(draws) * 7919

    parts, torch = layers_in(layer), sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        elastic = any(isinstance(part, keras3.layers.RandomElasticTransform) for part in parts)
        if elastic and torch and torch.is_tensor(seed):  # On torch, that layer ignores its seed.
            stack.enter_context(torch.random.fork_rng())
            torch.manual_seed(int(seed.sum()))
        for part in parts:
            stack.enter_context(all_overridden(random_state.drawing_from(part, next_seed)))
        yield


@contextlib.contextmanager
def variables_kept(layer: KerasLayer) -> Iterator[None]:
    """Keep the statistics, seeds and taps of `layer` unchanged while it runs in the block."""
    weights = layer.non_trainable_weights if isinstance(layer, keras.layers.Layer) else []
    with dry_runs.as_dry_run(), snapshots.stateless(weights):
        yield
