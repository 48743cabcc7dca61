"""This module reports token ids beyond an Embedding's table, for which XLA gives a row or NaN."""

import contextlib
from typing import Any

from safelayers.frameworks import (
    KerasLayer,
    dtype_of,
    get_mask,
    introspection,
    is_dense,
    keras,
    ops,
    set_mask,
)
from safelayers.guarding import faults
from safelayers.guarding.layer_calls import LayerCall, record_calls


def checked(layers: list[KerasLayer]) -> contextlib.AbstractContextManager[None]:
    """Report ids beyond the table while these layers run.

    An Embedding whose `call` the user wrote is skipped, since it may give such ids a meaning.
    """
    tables = [
        layer
        for layer in layers
        if isinstance(layer, keras.layers.Embedding)
        and introspection.is_built_in_code(type(layer).call)
    ]
    return record_calls(tables, _check_ids) if tables else contextlib.nullcontext()


def _check_ids(call: LayerCall) -> Any:
    layer, kwargs = call.layer, call.kwargs
    name, kind, rows = layer.name, type(layer).__name__, layer.input_dim

    def describe(token: float) -> str:
        return (
            f"Layer '{name}' ({kind}) got the id {faults.number(token)}, but has "
            f"input_dim={rows}, so ids run from 0 to {rows - 1}. Make input_dim the largest id "
            "plus 1; padding and unknown words have ids too."
        )

    given, *rest = call.args or [kwargs.pop("inputs")]
    if not is_dense(given) or any(rest) or kwargs.get("reverse"):
        # With `reverse`, the layer takes vectors and not ids.
        return call.method(given, *rest, **kwargs)
    ids = ops.cast(given, "int64" if dtype_of(given) == "int64" else "int32")
    bad = (ids >= rows) | (ids < -rows)
    faults.report_first(bad, describe, ids, assertion=False, code="embedding_range")
    # A framework's own error would come first, and on a GPU it would end the process.
    vectors = call.method(ops.where(bad, ops.cast(rows - 1, ids.dtype), ids), *rest, **kwargs)
    if faults.can_report(bad):
        return vectors
    # An exported graph cannot raise, so it gives NaN.
    poisoned = faults.poison(vectors, bad[..., None])
    set_mask(poisoned, get_mask(vectors))
    return poisoned
