"""The files of a cache folder. A file gets its name once it is complete, and then never changes.

It holds `MAGIC`, the samples, their offsets, a hash of the files that they were loaded from, and
the sizes of those parts.
"""

import contextlib
import os
import re
import secrets
import struct
from collections.abc import Iterator
from typing import IO

from safelayers.data.sample_files import Layout, SampleFile
from safelayers.errors import SafeLayersError

MAGIC = b"safelayers cache 1\n"
_SIZES = struct.Struct("<3Q")
_NAME = re.compile(r"safelayers-([0-9a-f]{16})-([0-9a-f]{32})\.(cache|[0-9a-f]{16}\.part)")
_MAX_FILES_PER_SOURCE, _MAX_FILES_PER_FOLDER = 3, 16


class CacheFolder:
    """A folder of cache files, which any number of processes may share."""

    def __init__(self, path: str) -> None:
        if "://" in path:
            raise SafeLayersError(
                f"pipeline got cache={path!r}, but a cache is read in a random order, so it must "
                "be on a local disk. Pass a local folder.",
                "invalid_argument",
            )
        self.path = os.path.abspath(f"{path}-cache" if os.path.isfile(path) else path)
        self.prefix = os.path.join(self.path, "safelayers-")
        os.makedirs(self.path, exist_ok=True)

    def name(self, source: bytes, recipe: bytes) -> str:
        return f"{self.prefix}{source[:8].hex()}-{recipe[:16].hex()}"

    def read(self, name: str, layout: Layout, files_hash: bytes) -> SampleFile | None:
        """Open the file of this name, unless it is missing, damaged or made from other files."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(f"{name}.cache", "rb"))
                magic, end = file.read(len(MAGIC)), file.seek(-_SIZES.size, os.SEEK_END)
            except OSError:
                return None
            start, *sizes = _SIZES.unpack(file.read())
            if magic != MAGIC or start + sum(sizes) != end:
                return None
            file.seek(start)
            offsets, stored_hash = map(file.read, sizes)
            if stored_hash != files_hash:
                return None
            stack.pop_all()
        with contextlib.suppress(OSError):
            os.utime(f"{name}.cache")  # Pruning deletes the least recently used files first.
        return SampleFile(file, layout, offsets)

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[IO[bytes]]:
        """Create a file for this process. It stays open, but loses its name unless published."""
        path = f"{name}.{secrets.token_hex(8)}.part"
        file = open(path, "x+b")  # noqa: SIM115
        try:
            file.write(MAGIC)
            file.flush()
            self._prune(path)
            yield file
        finally:
            with contextlib.suppress(OSError):
                os.remove(path)

    def publish(self, name: str, samples: SampleFile, files_hash: bytes) -> None:
        """Complete a draft and give it the name under which later runs look for it."""
        file, offsets = samples.file, samples.offsets
        parts = offsets.tobytes(), files_hash
        file.writelines([*parts, _SIZES.pack(offsets[-1], *map(len, parts))])
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Another process may have published it, and cleared up.
            os.replace(file.name, f"{name}.cache")
        for _, path, _ in self._cache_files():
            if path.startswith(name) and path.endswith(".part"):
                _remove(path)

    def _cache_files(self) -> list[tuple[int, str, str]]:
        """List the time, path and source of each file that has our name and first bytes."""
        found = []
        for entry in os.scandir(self.path):
            if match := _NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError), open(entry.path, "rb") as file:
                    if file.read(len(MAGIC)) == MAGIC and not entry.is_symlink():
                        found.append((entry.stat().st_mtime_ns, entry.path, match[1]))
        return found

    def _prune(self, draft: str) -> None:
        """Delete the oldest files beyond the limits. A process that has one open carries on."""
        name = draft.rsplit(".", 2)[0]
        kept: list[str] = []
        for _, path, source in sorted(self._cache_files(), key=lambda x: (x[1] != draft, -x[0])):
            full = kept.count(source) >= _MAX_FILES_PER_SOURCE or len(kept) >= _MAX_FILES_PER_FOLDER
            if full or path == f"{name}.cache":
                _remove(path)
            else:
                kept.append(source)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
