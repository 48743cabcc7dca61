"""The cache in a folder: when it is filled, and when a later run may reuse it."""

import contextlib
import hashlib
import logging
from collections.abc import Callable

import tensorflow as tf

from safelayers.data.cache_files import CacheFolder
from safelayers.data.sample_files import Layout, SampleFile
from safelayers.data.source_hashes import Unhashable, hash_source
from safelayers.data.sources import FileSource, Source

_log = logging.getLogger("safelayers")


def cached(
    source: Source,
    samples_of: Callable[[Source], tf.data.Dataset],
    path: str,
    key: str | None,
    *,
    has_load: bool,
    ordered: bool,
) -> FileSource:
    """Return `samples_of(source)` as a source that reads them from a file in the folder `path`.

    A file of an earlier run is reused if the key, the samples' spec, the source's values and the
    files that they name are all the same. `hash_source` explains `has_load` and `ordered`.
    """
    folder = CacheFolder(path)
    if key is None:
        return _for_one_pipeline(samples_of(source), folder)
    with contextlib.ExitStack() as cleanup:
        hashed = hash_source(source, has_load, ordered, folder.path, cleanup)
        samples = samples_of(hashed.source)
        if isinstance(hashed, Unhashable):
            _log.warning("The cache in %s is filled anew, since %s.", folder.path, hashed.reason)
            return _for_one_pipeline(samples, folder)
        layout = Layout(samples.element_spec)
        recipe = hashlib.sha256(repr((key, samples.element_spec)).encode()).digest()
        name = folder.name(hashed.values, recipe)
        if (reused := folder.read(name, layout, hashed.files)) is not None:
            return FileSource(reused)
        with folder.draft(name) as file:
            filled = SampleFile(file, layout)
            filled.fill(samples)
            folder.publish(name, filled, hashed.files)
        return FileSource(filled)


def _for_one_pipeline(samples: tf.data.Dataset, folder: CacheFolder) -> FileSource:
    """Store the samples in a file with no name, which therefore cannot outlast the process."""
    file = SampleFile.temporary(Layout(samples.element_spec), folder.path)
    file.fill(samples)
    return FileSource(file)
