"""Rows of unequal length in the forms that the frameworks have."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from safelayers.frameworks import Tensor, native, ops, to_numpy


def _is(x: Any, module: str, name: str) -> bool:
    """Test `isinstance` without an import, since no object is of a class that was never loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def fill_rows(x: Any, pad: int) -> Any:
    """Return a ragged or sparse `x` with `pad` where it holds nothing.

    Anything else is left as it is.
    """
    if _is(x, "tensorflow", "RaggedTensor") or _is(x, "tensorflow", "SparseTensor"):
        import tensorflow as tf

        # The dtype must hold -1.
        x = tf.cast(x, "int64") if x.dtype.is_integer or x.dtype.is_bool else x
        if isinstance(x, tf.RaggedTensor):
            return x.to_tensor(tf.cast(pad, x.dtype))
        return tf.sparse.to_dense(tf.sparse.reorder(x), tf.cast(pad, x.dtype))
    if _is(x, "jax.experimental.sparse", "BCOO"):
        values = ops.cast(x.data, "float32")
        return ops.full(x.shape, pad, "float32").at[tuple(x.indices.T)].set(values, mode="drop")
    if _is(x, "scipy.sparse", "spmatrix") or _is(x, "scipy.sparse", "sparray"):
        entries, dense = x.tocoo(), np.full(x.shape, pad, "float64")
        dense[entries.coords] = entries.data
        return dense
    if _is(x, "torch", "Tensor") and x.is_nested:
        return sys.modules["torch"].nested.to_padded_tensor(x.float(), pad)
    if _is(x, "torch", "Tensor") and x.is_sparse:
        entries = x.coalesce().float()
        dense = entries.values().new_full(x.shape, pad)
        return dense.index_put(tuple(entries.indices()), entries.values())
    return x


def has_gaps(x: Any) -> bool:
    """Return whether this is a ragged or sparse tensor, or the spec of one."""
    names = ("RaggedTensor", "RaggedTensorSpec", "SparseTensor", "SparseTensorSpec")
    in_scipy = _is(x, "scipy.sparse", "spmatrix") or _is(x, "scipy.sparse", "sparray")
    return in_scipy or any(_is(x, "tensorflow", name) for name in names)


def loses_its_lengths(x: Any) -> bool:
    """Return whether Keras pads this ragged tensor, or those of this spec, before the step."""
    ragged = _is(x, "tensorflow", "RaggedTensor") or _is(x, "tensorflow", "RaggedTensorSpec")
    return ragged and not native.is_tensorflow


def in_foreign_graph(x: Any) -> bool:
    """Return whether `x` belongs to a TensorFlow graph, such as `tf.data`'s, on another backend."""
    tf = sys.modules.get("tensorflow")
    return not native.is_tensorflow and tf is not None and tf.is_symbolic_tensor(x)


def to_tensorflow(x: Any) -> Tensor:
    import tensorflow as tf

    return x if tf.is_tensor(x) else tf.convert_to_tensor(to_numpy(x))


def call_from_graph(function: Callable[..., np.ndarray], *inputs: Any) -> Tensor:
    """Add a call of `function`, which makes an int32 vector of `inputs`, to the graph."""
    import tensorflow as tf

    return tf.ensure_shape(tf.numpy_function(function, inputs, "int32", stateful=False), [None])
