"""Samples in a local file, from which they can be read in any order."""

import array
import math
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf

from safelayers.data.elements import map_elements
from safelayers.errors import SafeLayersError
from safelayers.inputs import dataset_assertions
from safelayers.inputs.columns import EMPTY

_CHUNK = 16  # This many samples go to Python at a time.


class Layout:
    """The way in which samples are stored as arrays.

    Text and parts of no fixed shape become bytes.
    """

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._parts = tf.nest.flatten(spec, expand_composites=True)
        self.fixed = [p.dtype != tf.string and p.shape.is_fully_defined() for p in self._parts]
        self.stored = [
            part if fixed else tf.TensorSpec((), tf.string)
            for part, fixed in zip(self._parts, self.fixed, strict=True)
        ]
        self.dtypes = [part.dtype for part in self.stored]
        self.is_dense = all(self.fixed) and len(self._parts) == len(tf.nest.flatten(spec))

    def encoded(self, samples: tf.data.Dataset, chunk: int) -> tf.data.Dataset:
        def encode(sample: Any) -> tuple[Any, ...]:
            parts = zip(tf.nest.flatten(sample, expand_composites=True), self.fixed, strict=True)
            return tuple(x if fixed else tf.io.serialize_tensor(x) for x, fixed in parts)

        return map_elements(samples, encode).batch(chunk)

    def shaped(self, chunk: Sequence[Any]) -> tuple[Any, ...]:
        """Return arrays that `SampleFile.read` gave, as tensors of known shape."""
        parts = zip(chunk, self.stored, strict=True)
        return tuple(tf.ensure_shape(x, [None, *spec.shape]) for x, spec in parts)

    def decoded(self, stored: Sequence[Any]) -> Any:
        """Return one sample; or a whole batch, if the layout `is_dense`."""
        parts = [
            x if fixed else tf.ensure_shape(tf.io.parse_tensor(x, spec.dtype), spec.shape)
            for x, spec, fixed in zip(stored, self._parts, self.fixed, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._spec, parts, expand_composites=True)


def row_bytes(chunk: Sequence[np.ndarray], row: int) -> list[bytes | memoryview]:
    """Return the bytes of each part of one sample in an encoded chunk."""
    return [x[row] if x.dtype == object else x[row : row + 1].ravel().view("B").data for x in chunk]


class SampleFile:
    """An open file of samples. `offsets` are where each part of each sample starts, and the end.

    While it is open, it does not matter whether the file is replaced or deleted.
    """

    def __init__(self, file: IO[bytes], layout: Layout, offsets: bytes = b"") -> None:
        self.file, self.layout = file, layout
        self.offsets = array.array("q", offsets or [file.tell()])
        self._reading = threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def temporary(cls, layout: Layout, folder: str | None = None) -> "SampleFile":
        """Create a file with no name, whose space is freed when it is closed."""
        return cls(tempfile.TemporaryFile(dir=folder), layout)

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // len(self.layout.stored)

    def write(self, chunk: Sequence[np.ndarray]) -> None:
        for row in range(len(chunk[0])):
            for piece in row_bytes(chunk, row):
                self.offsets.append(self.offsets[-1] + self.file.write(piece))

    def write_dataset(self, samples: tf.data.Dataset) -> Iterator[Sequence[np.ndarray]]:
        """Write all the samples, and yield each encoded chunk once it is written."""
        with dataset_assertions.our_errors():
            for chunk in self.layout.encoded(samples, _CHUNK).prefetch(1).as_numpy_iterator():
                self.write(chunk)
                yield chunk
        if not len(self):
            raise SafeLayersError(EMPTY, "unreadable_data")

    def fill(self, samples: tf.data.Dataset) -> None:
        """Write all the samples."""
        for _ in self.write_dataset(samples):
            pass

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        specs, file = self.layout.stored, self.file
        chunk = [_aligned((len(rows), *spec.shape), spec.dtype.as_numpy_dtype) for spec in specs]
        targets = [x if x.dtype == object else x.reshape(len(rows), -1).view("B") for x in chunk]
        with self._reading:
            for place, row in enumerate(rows.tolist()):
                file.seek(self.offsets[row * len(specs)])
                for part, target in enumerate(targets, row * len(specs)):
                    size = self.offsets[part + 1] - self.offsets[part]
                    if target.ndim == 1:
                        target[place] = file.read(size)
                        got = len(target[place])
                    else:
                        got = file.readinto(target[place])  # type: ignore[attr-defined]
                    if got != size:
                        raise SafeLayersError(
                            "The pipeline's cache file was cut short while it was in use. Make "
                            "the pipeline again.",
                            "unreadable_data",
                        )
        return chunk


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an empty array that TensorFlow can take over without a copy."""
    if np.dtype(dtype).hasobject:
        return np.empty(shape, object)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, "B")
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
