"""What each part of a sample is padded with, so that padding never passes for a label."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.inputs import structures
from safelayers.inputs.structures import Path


class Padding:
    """The padding values of a pipeline.

    `stated` is the user's `pad`, and `labels` are the keys that an `Augment` names as labels.
    """

    def __init__(self, stated: Any, labels: Collection[str] = ()) -> None:
        self.stated, self._labels = stated, labels
        self.one_hot: list[Path] = []  # These labels were found to be sequences of one-hot rows.
        self.pads_labels = False  # Labels of varying length were found that get the default of -1.

    def check(self, spec: Any) -> None:
        """Raise unless `pad` has the structure of these samples, as far down as it goes."""
        paths = [path for path, _ in structures.leaves(spec)]
        for path, value in structures.leaves(self.stated):
            if value is None:
                continue
            parts = [structures.at(spec, full) for full in paths if full[: len(path)] == path]
            texts = {part.dtype == tf.string for part in parts}
            is_text = isinstance(value, str | bytes)
            if is_text not in texts or not (is_text or isinstance(value, numbers.Real | np.bool_)):
                example = structures.mapped(lambda _, x: "" if x.dtype == tf.string else 0, spec)
                raise SafeLayersError(
                    f"pipeline got pad={self.stated!r}, but {structures.named('pad', path)} suits "
                    f"no part of a sample. Pass one value, or values laid out as in {example}.",
                    "invalid_argument",
                )

    def note_labels(self, spec: Any) -> None:
        self.pads_labels = any(
            None in part.shape and self.stated_for(path) is None and self.value(path, spec) == -1
            for path, part in structures.leaves(spec)
        )

    def stated_for(self, path: Path) -> Any:
        stated = self.stated
        for key in path:
            if isinstance(stated, Mapping):
                stated = stated.get(key)
            elif isinstance(stated, tuple | list):
                stated = stated[key] if key < len(stated) else None
        return stated

    def value(self, path: Path, sample: Any) -> Any:
        """Return the padding for this part of a sample or spec, or None if it is not known."""
        is_text, stated = structures.at(sample, path).dtype == tf.string, self.stated_for(path)
        if stated is not None and isinstance(stated, str | bytes) == is_text:
            return stated
        if is_text:
            return ""
        if isinstance(sample, tuple) and len(sample) <= 3:  # Keras's (x, y, sample_weight)
            return -1 if path[0] == 1 and path not in self.one_hot else 0
        named = (found for key in self._labels for found in structures.paths_to(key, sample))
        if any(path[: len(found)] == found for found in named):
            return -1
        return 0 if len(list(structures.leaves(sample))) == 1 else None

    def constant(self, path: Path, sample: Any) -> tf.Tensor:
        """Return the padding as a tensor of the part's dtype.

        An unknown value becomes an unused 0.
        """
        value, dtype = self.value(path, sample), structures.at(sample, path).dtype
        return tf.constant(np.array(0 if value is None else value, dtype.as_numpy_dtype), dtype)

    def dtype(self, path: Path, sample: Any) -> tf.DType:
        """Return the part's own dtype, or a wider one if that cannot hold the padding."""
        value, dtype = self.value(path, sample), structures.at(sample, path).dtype
        if value is None or not (dtype.is_integer or dtype.is_bool):
            return dtype
        if not float(value).is_integer():
            raise SafeLayersError(
                f"pipeline got pad={value} for {structures.named('sample', path)}, which is "
                f"{dtype.name}. Pad it with a whole number, or cast it to float32.",
                "invalid_argument",
            )
        if value in (0, 1) or (dtype.is_integer and dtype.min <= value <= dtype.max):
            return dtype
        return tf.int32 if dtype.size < 4 and abs(value) < 2**31 else tf.int64


def ambiguous_padding_message(path: Path, sample: Any) -> str:
    """Return what to say of a part that needs padding, and may or may not hold labels."""
    example = {path[0]: -1} if isinstance(sample, Mapping) else (0, -1, *[0] * (len(sample) - 2))
    return (
        f"The samples differ in length at {structures.named('sample', path)}, and pipeline cannot "
        "tell whether that is an input, which is padded with 0, or a label, which is padded with "
        f"-1. Give the samples as (x, y), or say it for each such part, as in pad={example}. "
        "If all are inputs, pass pad=0."
    )
