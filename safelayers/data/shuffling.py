"""A new random order in each epoch, of all the samples, in bounded memory."""

import dataclasses
import itertools
import shutil
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import chains
from safelayers.data.elements import each, first, size_of
from safelayers.data.sample_files import Layout, Records
from safelayers.errors import SafeLayersError
from safelayers.inputs import dataset_assertions
from safelayers.inputs.dataset_inspection import OUR_OWN, python_functions

# What the samples that wait in a shuffle may take up, unless they are in memory anyway.
_BUFFER_BYTES = 128 * 2**20
_LEAST_SAMPLES = 128  # and so many may wait, whatever their size
_ENOUGH_RUNS = 128  # a buffer that holds so many runs, taken at random, mixes them well
_SPOOL_BYTES, _SPOOL_SAMPLES = 16 * 2**30, 10**7
_SPOOL_SAMPLES_FROM_PYTHON = 10**6  # it is slower, and a generator may well have no end
_OPEN_PASSES = 3
_OR_BUFFER = "If it already comes in a random order, say so: pipeline(..., shuffle_buffer=1000)."


def buffer_size(element: Any) -> int:
    """How many such elements to keep waiting."""
    return max(_BUFFER_BYTES // int(size_of(element)), _LEAST_SAMPLES)


def chunk_size(element: Any) -> int:
    """How many such elements to hand to Python at a time."""
    return min(max(2**22 // int(size_of(element)), 1), 256)


def fits(dataset: Any) -> bool:
    """Whether a buffer can hold all of it. To find out may take as long as to fill the buffer."""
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
        for sizes in each(dataset, size_of).batch(_LEAST_SAMPLES).as_numpy_iterator():
            count, size = count + len(sizes), size + sizes.sum()
            if size > _BUFFER_BYTES and count > _LEAST_SAMPLES:
                return False
    return True


@dataclasses.dataclass
class Shuffler:
    seed: int | None
    buffer: int | None  # the user's word that so many samples are enough to mix a stream

    def whole(self, dataset: Any) -> Any:
        count = int(dataset.cardinality())
        return dataset.shuffle(count if count > 0 else tf.data.UNKNOWN_CARDINALITY, self.seed)

    def stream(self, keys: Any) -> Any:
        """Shuffle `(row, sample)` pairs that can only be read from the start."""
        if self.buffer is not None:
            return keys.shuffle(self.buffer, self.seed)
        if chains.is_endless(keys):
            return self._endless(keys)
        return self.whole(keys) if fits(keys) else _Spool().shuffled(keys, self.seed)

    def runs(self, keys: Any) -> Any:
        """Likewise, if the samples of each row come together, and the rows in a random order."""
        if self.buffer is None:
            size = buffer_size(first(keys))
            with dataset_assertions.our_errors():
                rows = keys.map(lambda row, _: row).take(size)
                found = len(first(rows.unique().take(_ENOUGH_RUNS).batch(_ENOUGH_RUNS)))
            if found == _ENOUGH_RUNS:
                return keys.shuffle(size, self.seed)
        return self.stream(keys)

    def _endless(self, keys: Any) -> Any:
        size = buffer_size(first(keys))
        for part in chains.finite_parts(keys):
            if part is None or not (chains.is_shuffled_whole(part) or _at_most(size, part)):
                raise SafeLayersError(
                    "pipeline cannot shuffle this source: it has no end, and may repeat more than "
                    f"the {size} samples that fit in memory. Call .repeat() on the pipeline "
                    f"instead, or shuffle each part whole before its .repeat(). {_OR_BUFFER}"
                )
        return keys.shuffle(size, self.seed)


def _at_most(count: int, dataset: Any) -> bool:
    with dataset_assertions.our_errors():
        return not list(dataset.skip(count).take(1))


class _Spool:
    """Each pass goes into a temporary file, and comes back out in a random order.

    It is written anew each time, since a stream need not give the same samples twice.
    """

    def __init__(self) -> None:
        self._passes: dict[int, tuple[Records, int]] = {}
        self._tickets = itertools.count()

    def shuffled(self, keys: Any, seed: int | None) -> Any:
        layout = self._layout = Layout(keys.element_spec)
        size = chunk_size(first(keys))
        self._most = _SPOOL_SAMPLES_FROM_PYTHON if python_functions(keys) else _SPOOL_SAMPLES

        def call(function: Any, inputs: Any, dtypes: Any) -> Any:
            message, *outputs = tf.numpy_function(
                function, inputs, [tf.string, *dtypes], name=OUR_OWN
            )
            dataset_assertions.require_empty(message)
            return outputs

        def begin(number: Any) -> Any:
            ticket = tf.reshape(call(self._begin, [], [tf.int64])[0], ())
            return tf.data.Dataset.from_tensors((ticket, number)).repeat()

        def write(state: Any, chunk: Any) -> Any:
            return state[0], tf.reshape(call(self._write, [*state, *chunk], [tf.int64])[0], [-1])

        def serve(ticket: Any, order: Any) -> Any:
            def read(rows: Any) -> Any:
                return layout.shaped(call(self._read, [ticket, rows, order[-1]], layout.dtypes))

            return tf.data.Dataset.from_tensor_slices(order).batch(size).map(read)

        passes = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
        end = tuple(tf.zeros([0, *spec.shape], spec.dtype) for spec in layout.stored)
        chunks = layout.encoded(keys, size).concatenate(tf.data.Dataset.from_tensors(end))
        orders = tf.data.Dataset.zip(passes.flat_map(begin), chunks.prefetch(2)).map(write)
        return each(orders.flat_map(serve).prefetch(2).unbatch(), layout.decoded)

    def _begin(self) -> list[Any]:
        ticket = next(self._tickets)
        self._passes.pop(ticket - _OPEN_PASSES, None)  # one that was given up half way
        room = min(shutil.disk_usage(tempfile.gettempdir()).free // 2, _SPOOL_BYTES)
        self._passes[ticket] = Records(tempfile.TemporaryFile(), self._layout), room  # noqa: SIM115
        return ["", np.int64(ticket)]

    def _write(self, ticket: Any, number: Any, *chunk: np.ndarray) -> list[Any]:
        """No rows, until an empty chunk ends the pass. Then all of them, shuffled."""
        nothing = np.zeros(0, "int64")
        if int(ticket) not in self._passes:
            return [_TOO_MANY, nothing]
        records, room = self._passes[int(ticket)]
        if not len(chunk[0]):
            return ["", np.random.default_rng(int(number) % 2**63).permutation(len(records))]
        records.write(chunk)
        if records.offsets[-1] <= room and len(records) <= self._most:
            return ["", nothing]
        del self._passes[int(ticket)]
        message = (
            f"pipeline cannot shuffle this source: it can only be read from its start, and after "
            f"{len(records)} samples it has outgrown a temporary file ({room / 2**30:.3g} GB, or "
            f"{self._most} samples). Pass its file names with `load`, or cache=folder. "
        )
        return [message + _OR_BUFFER, nothing]

    def _read(self, ticket: Any, rows: np.ndarray, last: Any) -> list[Any]:
        if int(ticket) not in self._passes:
            return [
                _TOO_MANY,
                *(np.zeros(0, dtype.as_numpy_dtype) for dtype in self._layout.dtypes),
            ]
        chunk = self._passes[int(ticket)][0].read(rows)
        if rows[-1] == last:
            del self._passes[int(ticket)]
        return ["", *chunk]


_TOO_MANY = (
    f"This pipeline is shuffled through a temporary file, and serves at most {_OPEN_PASSES} "
    "iterators at a time. Make one pipeline for each, or pass cache=folder."
)
