"""Token ids beyond an Embedding's table. XLA gives such an id the last row, or NaN."""

import contextlib
from collections.abc import Callable
from typing import Any

from safelayers import faults
from safelayers.backend import calls, keras, ops, tree
from safelayers.backend.tensors import is_dense


def checked(model: Any) -> contextlib.AbstractContextManager[None]:
    """Report such ids while `model` runs. A subclass's own `call` may mean others by them."""
    plain = keras.layers.Embedding.call
    tables = [layer for layer in calls.sublayers(model) if type(layer).call is plain]
    return calls.intercepted(tables, _check_ids)


def _check_ids(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name, rows = layer.name, layer.input_dim

    def describe(token: float) -> str:
        return (
            f"Layer '{name}' (Embedding) got the id {faults.number(token)}, but has "
            f"input_dim={rows}, so ids run from 0 to {rows - 1}. Make input_dim the largest id "
            "plus 1; padding and unknown words have ids too."
        )

    if is_dense(given := tree.flatten([args, kwargs])[0]):
        ids = ops.cast(given, "int32")
        bad = ids >= rows
        faults.report(ops.any(bad), describe, lambda: [faults.first(bad, ids)], assertion=False)
    return call(*args, **kwargs)
