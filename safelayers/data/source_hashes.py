"""Hashes of a source's values, and of the sizes and times of the files that those values name."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safelayers.data import chains
from safelayers.data.elements import map_elements
from safelayers.data.sample_files import Layout, SampleFile, row_bytes
from safelayers.data.sources import ArraySource, FileSource, PyMapSource, Source
from safelayers.inputs import structures

_LONGEST_PATH = 4096
# A web address counts as plain text. Any other URL, such as gs://..., names a remote file.
_REMOTE_FILE = re.compile(rb"(?!https?:)[a-z][a-z0-9+]*://")


class HashedSource(NamedTuple):
    """A source that gives the same values on every pass, with the hashes that identify it."""

    source: Source
    values: bytes
    files: bytes


class Unhashable(NamedTuple):
    """A source whose samples no later run may reuse. `reason` completes "..., since"."""

    source: Source
    reason: str


def hash_source(
    source: Source, has_load: bool, ordered: bool, folder: str, cleanup: contextlib.ExitStack
) -> HashedSource | Unhashable:
    """Hash a source. The cache must then be filled from the source in the result.

    A dataset may give other values on each pass, as after `shuffle` and `take`. It is therefore
    read once, into a temporary file in `folder` that lasts until `cleanup` closes.

    Args:
        has_load: Whether a function will get the source's values, and may open them as files.
        ordered: Whether a dataset with the same values in another order counts as another one.
    """
    if isinstance(source, ArraySource):
        columns = list(structures.leaves(source.columns))
        values = _hash([repr([(path, column.digest()) for path, column in columns]).encode()])
        texts = [column.values for _, column in columns if column.values.dtype == tf.string]
        return _with_files(source, values, (x for text in texts for x in np.asarray(text).flat))
    samples = source.samples(None, 1, 1)
    parts = tf.nest.flatten(samples.element_spec, expand_composites=True)
    has_text = any(getattr(part, "dtype", None) == tf.string for part in parts)
    # The cache key stands for the function of a `py_map`, so that need not run. The exception is
    # a function whose results may be the names of files that a later function opens.
    if isinstance(source, PyMapSource) and not (has_load and has_text):
        inner = hash_source(source.inner, True, ordered, folder, cleanup)
        return inner._replace(source=source.with_inner(inner.source))
    if not has_load:
        return Unhashable(
            source,
            "a dataset must be read to see whether it has changed, and there is no `load` whose "
            "work could be spared. Move the slow steps from the dataset into `load` or py_map",
        )
    if not chains.holds_tensors(samples):
        return Unhashable(source, "the source's elements are not tensors")
    copy = SampleFile.temporary(Layout(samples.element_spec), folder)
    cleanup.callback(copy.file.close)
    rows = [
        _hash(row_bytes(chunk, row))
        for chunk in copy.write_dataset(samples)
        for row in range(len(chunk[0]))
    ]
    header = repr((samples.element_spec, ordered)).encode()
    values = _hash([header, *(rows if ordered else sorted(rows))])
    stored = FileSource(copy)
    return _with_files(stored, values, _short_texts(stored) if has_text else ())


def _hash(pieces: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.digest()


def _short_texts(source: Source) -> Iterator[bytes]:
    """Yield each string in the source that is short enough to be a path."""

    def texts_of(key: Any) -> tf.Tensor:
        parts = tf.nest.flatten(source.sample(key), expand_composites=True)
        texts = tf.concat([tf.reshape(x, [-1]) for x in parts if x.dtype == tf.string], 0)
        return tf.boolean_mask(texts, tf.strings.length(texts) <= _LONGEST_PATH)

    for chunk in map_elements(source.keys(), texts_of).unbatch().batch(1024).as_numpy_iterator():
        yield from chunk


def _with_files(source: Source, values: bytes, texts: Iterable[bytes]) -> HashedSource | Unhashable:
    """Add the hash of the files that `texts` name. It is taken before `load` reads any."""
    stamps: list[bytes] = []
    for text in {text for text in texts if len(text) <= _LONGEST_PATH}:
        if _REMOTE_FILE.match(text):
            name = text.decode(errors="replace")
            return Unhashable(source, f"the source names {name!r:.200}, which is no local file")
        if text.strip(b"./"):  # In a corpus, "." and "/" are words rather than folders.
            stamps += _file_stamps(text)
    return HashedSource(source, values, _hash(sorted(stamps)))


def _file_stamps(path: bytes, list_folder: bool = True) -> list[bytes]:
    """Describe the file at `path`, or each file directly in that folder, by its size and times."""
    try:
        found = os.stat(path)
        names = os.listdir(path) if list_folder and stat.S_ISDIR(found.st_mode) else []
    except (OSError, ValueError):  # The text names nothing that can be read.
        return []
    if stat.S_ISDIR(found.st_mode):
        return [x for name in names for x in _file_stamps(os.path.join(path, name), False)]
    stamp = path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return [repr(stamp).encode()]
