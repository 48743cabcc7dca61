"""This module notes the random numbers of a step that will be the same in every later step."""

import contextlib
import numbers
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.frameworks import KerasLayer, KerasModel, introspection, random_state
from safelayers.guarding import snapshots
from safelayers.guarding.hook_errors import hook_code
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.inputs import stream_state

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Draw(NamedTuple):
    layer: KerasLayer | None  # This is None for a draw outside all layers, as in a loss.
    seed: int | None  # This is None for a draw from a generator of NumPy or Python.


def host_state(model: KerasModel) -> Callable[[], bytes]:
    """Return a function that gives the state of the generators which no trace can follow."""
    layers = filter(introspection.runs_user_code, introspection.layers_in(model))
    held = [x for layer in layers for x in (*vars(layer).values(), type(layer).call)]
    found = stream_state.reachable(*held, model.loss, type(model).train_step)
    own = [x for x in found if issubclass(type(x), _GENERATORS) and snapshots.keep_generator(x)]
    # Keras draws its default seeds from Python's generator, so that counts only if it is named.
    is_named = any(x is random for x in found)
    return lambda: pickle.dumps([np.random.get_state(), own, is_named and random.getstate()])


@contextlib.contextmanager
def recorded(model: KerasModel) -> Iterator[list[Draw]]:
    """Record the draws with a constant seed, and those that are made on the host."""
    draws: list[Draw] = []
    running: list[KerasLayer] = []
    state = host_state(model)

    def on_call(call: LayerCall) -> Any:
        with hook_code():
            before = state()
        running.append(call.layer)
        try:
            result = call.run()
        finally:
            running.pop()
        with hook_code():
            if state() != before:
                draws.append(Draw(call.layer, None))
        return result

    def on_draw(seed: Any) -> None:
        if isinstance(seed, numbers.Integral):
            draws.append(Draw(running[-1] if running else None, int(seed)))

    layers = filter(introspection.runs_user_code, introspection.layers_in(model))
    with (
        record_calls(layers, on_call, all_threads=True, instance_calls=True),
        random_state.reporting_seeds(on_draw),
    ):
        before = state()
        yield draws
        if state() != before:
            draws.append(Draw(None, None))
