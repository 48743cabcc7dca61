"""A cache in a folder, which is served only if all that its samples came from is unchanged."""

import array
import contextlib
import dataclasses
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safelayers.data import columns, files_read, loading
from safelayers.data.cache_files import Entry, Folder
from safelayers.data.digests import Description, Unknowable, reporting_files, stand_in
from safelayers.data.elements import each, first
from safelayers.data.fingerprints import fingerprint
from safelayers.data.sample_files import Layout, Records, checksum
from safelayers.data.sources import Source, Stored
from safelayers.errors import SafeLayersError
from safelayers.inputs import dataset_assertions

_CHUNK = 16  # samples that go to Python at a time
_log = logging.getLogger("safelayers")


@dataclasses.dataclass
class _Identity:
    """Digests of the data and of all that makes the samples, apart from the files that are read."""

    data: bytes
    recipe: bytes
    reads_files: bool
    runs_python: bool


def _identity(source: Source, load: Callable[..., Any] | None, spec: Any) -> _Identity:
    ingredients = source.ingredients()
    if load is not None:
        given = stand_in(each(source.keys(), source.sample).element_spec)
        ingredients.append(each(given, lambda sample: loading.loaded_sample(load, sample)))
    digests, functions, reads_files = [], [], False
    for ingredient in ingredients:
        if isinstance(ingredient, tf.data.Dataset):
            graph = Description(ingredient)
            digests.append(graph.digest + repr(ingredient.element_spec).encode())
            functions += graph.functions
            reads_files |= graph.reads_files
        elif isinstance(ingredient, bytes):
            digests.append(ingredient)
        else:
            functions.append(ingredient)
    # Python may make a relative name absolute before it opens the file.
    python = [sys.version, os.getcwd(), fingerprint(functions)] if functions else []
    recipe = repr([tf.__version__, digests, spec, python]).encode()
    data = hashlib.sha256(digests[0]).digest()
    return _Identity(data, hashlib.sha256(recipe).digest(), reads_files, bool(functions))


def _first_chunk(source: Source, load: Callable[..., Any] | None, layout: Layout) -> Any:
    """The first sample, made afresh and as it would be stored."""
    key = source.first_key()
    sample = (
        each(key, source.sample) if load is None else loading.loaded(source, key, load, False, 1)
    )
    return [part.numpy() for part in first(layout.encoded(sample, 1))]


def _write(samples: Any, records: Records) -> bytes:
    """Store all the samples, and give their checksums."""
    checksums = array.array("I")
    chunks = records.layout.encoded(samples, _CHUNK)
    with dataset_assertions.our_errors():
        for chunk in chunks.prefetch(1).as_numpy_iterator():
            records.write(chunk)
            checksums.extend(checksum(chunk, row) for row in range(len(chunk[0])))
    if not checksums:
        raise SafeLayersError(columns.EMPTY)
    return checksums.tobytes()


def cached(source: Source, load: Callable[..., Any] | None, samples: Any, path: str) -> Stored:
    """`samples`, which are `load` of the source in order, from a file in the folder at `path`."""
    folder, layout = Folder(path), Layout(samples.element_spec)
    try:
        identity = _identity(source, load, samples.element_spec)
        name = folder.name(identity.data, identity.recipe)
        entry = folder.read(name, layout)
        if (
            entry is not None
            and files_read.unchanged(entry.manifest, folder.prefix)
            # A function that draws from the system's entropy shows only in what it gives.
            and checksum(_first_chunk(source, load, layout), 0) in array.array("I", entry.checksums)
        ):
            return Stored(entry.records)
        del entry
        files = files_read.FilesRead(folder.prefix)
        samples = reporting_files(samples, files.add) if identity.reads_files else samples
    except Unknowable as reason:
        _explain(folder, reason)
        records = Records(tempfile.TemporaryFile(dir=folder.path), layout)  # noqa: SIM115
        _write(samples, records)
        return Stored(records)
    with folder.draft(name) as file:
        records = Records(file, layout)
        with files.by_python() if identity.runs_python else contextlib.nullcontext():
            checksums = _write(samples, records)
        try:
            folder.publish(name, Entry(records, checksums, files.manifest()))
        except Unknowable as reason:
            _explain(folder, reason)
    return Stored(records)


def _explain(folder: Folder, reason: Unknowable) -> None:
    _log.warning("The cache in %s serves this pipeline only, since %s.", folder.path, reason)
