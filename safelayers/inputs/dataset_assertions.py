"""Faults inside `tf.data`, which stop the dataset. Importing this imports TensorFlow."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, datasets
from safelayers.inputs.dataset_errors import DATASET_MARK, dataset_message


def require(condition: Tensor, pieces: Sequence[Any]) -> None:
    """Stop the dataset unless `condition` holds. The message joins strings and small tensors."""

    def text(piece: Any) -> Tensor:
        plain = isinstance(piece, str) or piece.dtype == tf.string
        return piece if plain else tf.strings.format("{}", piece)

    message = tf.strings.join([DATASET_MARK, *map(text, pieces)])
    tf.raw_ops.Assert(condition=condition, data=[message])


def require_empty(message: Tensor) -> None:
    """Stop the dataset with a message that a Python function gave, unless it is empty."""
    message.set_shape(())
    require(tf.equal(message, ""), [message])


def cause(error: Exception) -> str:
    """Return what an exception says, without TensorFlow's node names and tracebacks."""
    text = str(getattr(error, "message", error))
    if ours := dataset_message(text):
        return ours
    if isinstance(error, tf.errors.OpError):
        lines = text.partition("\n\t [[")[0].rpartition("\n\n")[2].partition("\nTraceback")
        return re.sub(r"\{\{.*?\}\} ?|\[Op:.*", "", lines[0]).strip()
    if "in user code" in text:
        return text.strip().rpartition("\n\n")[2].strip()
    return f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """Turn TensorFlow's error for a failed `require` back into ours."""
    try:
        yield
    except tf.errors.OpError as error:
        if ours := dataset_message(error.message):
            raise SafeLayersError(ours, "unreadable_data") from None
        raise


class WithOurErrors(datasets.DatasetWithContext):
    """The same dataset. Iterating over it in Python raises a SafeLayersError for a `require`.

    `miniature` makes a dataset like it from a few of its samples, which is cheap to copy.
    `shuffles` says that it is a pipeline for training, and `pads_labels` that it pads labels with
    -1 unasked.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        miniature: Callable[[], Any] | None = None,
        shuffles: bool = False,
        pads_labels: bool = False,
    ) -> None:
        self.miniature, self.shuffles, self.pads_labels = miniature, shuffles, pads_labels
        super().__init__(dataset, our_errors)
