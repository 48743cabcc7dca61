"""A new random order in each epoch, of all the samples, in bounded memory."""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import chains
from safelayers.data.elements import first, map_elements, size_of
from safelayers.data.sample_files import Layout, SampleFile
from safelayers.errors import SafeLayersError
from safelayers.frameworks import datasets
from safelayers.inputs import dataset_assertions
from safelayers.inputs.dataset_inspection import INTERNAL_OP_NAME, python_functions

# What the samples that wait in a shuffle may take up, unless they are in memory anyway.
_BUFFER_BYTES = 128 * 2**20
_MIN_BUFFER_SAMPLES = 128  # This many samples may wait, whatever their size.
_ENOUGH_RUNS = 128  # A buffer that holds so many runs, taken at random, mixes them well.
_MAX_DISK_BYTES, _MAX_DISK_SAMPLES = 16 * 2**30, 10**7
_MAX_DISK_SAMPLES_FROM_PYTHON = 10**6  # Python is slower, and a generator may well have no end.
_OR_BUFFER = "If it already comes in a random order, say so: pipeline(..., shuffle_buffer=1000)."


def buffer_size(element: Any) -> int:
    """Return how many such elements to keep waiting."""
    return max(_BUFFER_BYTES // int(size_of(element)), _MIN_BUFFER_SAMPLES)


def chunk_size(element: Any) -> int:
    """Return how many such elements to hand to Python at a time."""
    return min(max(2**22 // int(size_of(element)), 1), 256)


def fits(dataset: tf.data.Dataset) -> bool:
    """Return whether a shuffle buffer can hold the dataset.

    This may read as much as fills the buffer.
    """
    count, specs = int(dataset.cardinality()), tf.nest.flatten(dataset.element_spec)
    if count == tf.data.INFINITE_CARDINALITY:
        return False
    if count >= 0 and all(
        isinstance(spec, tf.TensorSpec)
        and spec.dtype != tf.string
        and spec.shape.is_fully_defined()
        for spec in specs
    ):
        return count <= buffer_size(first(dataset))
    count = size = 0
    with dataset_assertions.our_errors():
        for sizes in map_elements(dataset, size_of).batch(_MIN_BUFFER_SAMPLES).as_numpy_iterator():
            count, size = count + len(sizes), size + sizes.sum()
            if size > _BUFFER_BYTES and count > _MIN_BUFFER_SAMPLES:
                return False
    return True


@dataclasses.dataclass
class Shuffler:
    seed: int | None
    buffer: int | None  # The user says that this many samples are enough to mix a stream.

    def whole(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        count = int(dataset.cardinality())
        return dataset.shuffle(count if count > 0 else tf.data.UNKNOWN_CARDINALITY, self.seed)

    def stream(self, keys: tf.data.Dataset) -> tf.data.Dataset:
        """Shuffle `(row, sample)` pairs that can only be read from the start."""
        if self.buffer is not None:
            return keys.shuffle(self.buffer, self.seed)
        if chains.is_endless(keys):
            return self._endless(keys)
        return self.whole(keys) if fits(keys) else _DiskShuffle().shuffled(keys, self.seed)

    def runs(self, keys: tf.data.Dataset) -> tf.data.Dataset:
        """Shuffle a stream whose rows come in a random order, each with a run of samples."""
        if self.buffer is None:
            size = buffer_size(first(keys))
            with dataset_assertions.our_errors():
                rows = keys.map(lambda row, _: row).take(size)
                found = len(first(rows.unique().take(_ENOUGH_RUNS).batch(_ENOUGH_RUNS)))
            if found == _ENOUGH_RUNS:
                return keys.shuffle(size, self.seed)
        return self.stream(keys)

    def _endless(self, keys: tf.data.Dataset) -> tf.data.Dataset:
        size = buffer_size(first(keys))
        for part in chains.finite_parts(keys):
            if part is None or not (chains.is_shuffled_whole(part) or _at_most(size, part)):
                raise SafeLayersError(
                    "pipeline cannot shuffle this source: it has no end, and may repeat more than "
                    f"the {size} samples that fit in memory. Call .repeat() on the pipeline "
                    f"instead, or shuffle each part whole before its .repeat(). {_OR_BUFFER}",
                    "invalid_argument",
                )
        return keys.shuffle(size, self.seed)


def _at_most(count: int, dataset: tf.data.Dataset) -> bool:
    with dataset_assertions.our_errors():
        return not list(dataset.skip(count).take(1))


@dataclasses.dataclass
class _Pass:
    """The temporary file of one iterator, and the number of bytes to which it may grow."""

    samples: SampleFile
    max_bytes: int


class _DiskShuffle:
    """Writes each pass over a stream to a temporary file, and reads it back in a random order.

    Every iterator has a file of its own, since a stream need not give the same samples twice. The
    file is closed when the pass ends or TensorFlow destroys the iterator, and at no other time.
    """

    def __init__(self) -> None:
        self._passes: dict[int, _Pass] = {}
        self._pass_ids = itertools.count()

    def shuffled(self, keys: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
        layout = self._layout = Layout(keys.element_spec)
        size = chunk_size(first(keys))
        self._max_samples = (
            _MAX_DISK_SAMPLES_FROM_PYTHON if python_functions(keys) else _MAX_DISK_SAMPLES
        )

        def call(function: Callable[..., Any], inputs: list[tf.Tensor], dtypes: Any) -> Any:
            return tf.numpy_function(function, inputs, dtypes, name=INTERNAL_OP_NAME)

        def begin(pass_seed: tf.Tensor) -> tf.data.Dataset:
            pass_ids = datasets.repeat_while_open(
                lambda: tf.reshape(call(self._open, [], tf.int64), ()),
                lambda pass_id: call(self._close, [pass_id], tf.int64),
            )
            return pass_ids.map(lambda pass_id: (pass_id, pass_seed))

        def write(state: tuple[tf.Tensor, ...], chunk: tuple[tf.Tensor, ...]) -> Any:
            message, order = call(self._write, [*state, *chunk], [tf.string, tf.int64])
            dataset_assertions.require_empty(message)
            return state[0], tf.reshape(order, [-1])

        def serve(pass_id: tf.Tensor, order: tf.Tensor) -> tf.data.Dataset:
            def read(rows: tf.Tensor) -> tuple[tf.Tensor, ...]:
                return layout.shaped(call(self._read, [pass_id, rows, order[-1]], layout.dtypes))

            return tf.data.Dataset.from_tensor_slices(order).batch(size).map(read)

        passes = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
        end = tuple(tf.zeros([0, *spec.shape], spec.dtype) for spec in layout.stored)
        chunks = layout.encoded(keys, size).concatenate(tf.data.Dataset.from_tensors(end))
        orders = tf.data.Dataset.zip(passes.flat_map(begin), chunks.prefetch(2)).map(write)
        return map_elements(orders.flat_map(serve).prefetch(2).unbatch(), layout.decoded)

    def _open(self) -> np.int64:
        pass_id = next(self._pass_ids)
        max_bytes = min(shutil.disk_usage(tempfile.gettempdir()).free // 2, _MAX_DISK_BYTES)
        self._passes[pass_id] = _Pass(SampleFile.temporary(self._layout), max_bytes)
        return np.int64(pass_id)

    def _close(self, pass_id: np.int64) -> np.int64:
        if (closed := self._passes.pop(int(pass_id), None)) is not None:
            closed.samples.file.close()
        return pass_id

    def _write(
        self, pass_id: np.int64, seed: np.int64, *chunk: np.ndarray
    ) -> tuple[str, np.ndarray]:
        """Store a chunk, and return an error message or "", and the row numbers to read.

        There are no rows until an empty chunk ends the pass. Then all come, in a random order.
        """
        current, no_rows = self._passes[int(pass_id)], np.zeros(0, "int64")
        samples = current.samples
        if not samples.file.closed:
            if not len(chunk[0]):
                return "", np.random.default_rng(int(seed) % 2**63).permutation(len(samples))
            samples.write(chunk)
            if samples.offsets[-1] <= current.max_bytes and len(samples) <= self._max_samples:
                return "", no_rows
            samples.file.close()
        message = (
            f"pipeline cannot shuffle this source: it can only be read from its start, and after "
            f"{len(samples)} samples it has outgrown a temporary file "
            f"({current.max_bytes / 2**30:.3g} GB, or {self._max_samples} samples). Pass its file "
            "names with `load`, or cache=folder. "
        )
        return message + _OR_BUFFER, no_rows

    def _read(self, pass_id: np.int64, rows: np.ndarray, last_row: np.int64) -> list[np.ndarray]:
        chunk = self._passes[int(pass_id)].samples.read(rows)
        if rows[-1] == last_row:
            self._close(pass_id)
        return chunk
