"""Which seeds TensorFlow's random operations use inside a pipeline."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from safelayers.frameworks import Tensor, datasets, random_state

_STATELESS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


def seeded_by_argument(seed: int | None) -> contextlib.AbstractContextManager[None]:
    """Hide TensorFlow's global seed if `seed` is given, since it would be mixed into that seed."""
    return contextlib.nullcontext() if seed is None else random_state.tensorflow_seed(None)


@contextlib.contextmanager
def fresh_draws(seed: Tensor | None) -> Iterator[None]:
    """While tracing a map's function, make `tf.random` differ from epoch to epoch.

    A seeded kernel starts anew with each iterator. So the global seed is hidden, and given the
    sample's `seed`, draws are made from that. Two draws with one explicit seed then still agree.
    """
    tf.compat.v1.get_default_graph().seed = None
    unseeded = itertools.count()

    def stateless(op: Any) -> Any:
        if op.type not in _STATELESS:
            return None
        shape, *bounds = op.inputs
        own = op.get_attr("seed2") if op.get_attr("seed") else -1 - next(unseeded)
        dtype = op.outputs[0].dtype
        options = {"minval": bounds[0], "maxval": bounds[1]} if bounds else {"dtype": dtype}
        key = seed + tf.constant([(own * 2654435761) % 2**30 + 1, 0])
        return [getattr(tf.raw_ops, _STATELESS[op.type])(shape=shape, seed=key, **options)]

    with contextlib.nullcontext() if seed is None else datasets.replacing_operations(stateless):
        yield
