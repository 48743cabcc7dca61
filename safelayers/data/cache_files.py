"""The files of a cache folder. One gets its name only when it is complete, and then never changes.

A file is `MAGIC`, the samples, their offsets and checksums, a manifest, and those parts' sizes.
"""

import contextlib
import json
import os
import re
import secrets
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from safelayers.data.sample_files import Layout, Records
from safelayers.errors import SafeLayersError

MAGIC = b"safelayers cache 1\n"
_SIZES = struct.Struct("<4Q")
_NAME = re.compile(r"safelayers-([0-9a-f]{16})-([0-9a-f]{32})\.(cache|[0-9a-f]{16}\.part)")
_MOST_A_SOURCE, _MOST_A_FOLDER = 3, 16


class Entry(NamedTuple):
    records: Records
    checksums: bytes
    manifest: list[Any]


class Folder:
    def __init__(self, path: str) -> None:
        if "://" in path:
            raise SafeLayersError(
                f"pipeline got cache={path!r}, but a cache is read in a random order, so it must "
                "be on a local disk. Pass a local folder."
            )
        self.path = os.path.abspath(f"{path}-cache" if os.path.isfile(path) else path)
        self.prefix = os.path.join(self.path, "safelayers-")
        os.makedirs(self.path, exist_ok=True)

    def name(self, source: bytes, recipe: bytes) -> str:
        return f"{self.prefix}{source[:8].hex()}-{recipe[:16].hex()}"

    def read(self, name: str, layout: Layout) -> Entry | None:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError):
            file = stack.enter_context(open(f"{name}.cache", "rb"))
            magic, end = file.read(len(MAGIC)), file.seek(-_SIZES.size, os.SEEK_END)
            start, *sizes = _SIZES.unpack(file.read())
            if magic == MAGIC and start + sum(sizes) == end:
                file.seek(start)
                offsets, checksums, manifest = map(file.read, sizes)
                entry = Entry(Records(file, layout, offsets), checksums, json.loads(manifest))
                stack.pop_all()
                with contextlib.suppress(OSError):
                    os.utime(f"{name}.cache")  # the least recently used goes first
                return entry
        return None

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[IO[bytes]]:
        """A new file of this process's own. It stays open, and nameless unless it is published."""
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

    def publish(self, name: str, entry: Entry) -> None:
        file, offsets = entry.records.file, entry.records.offsets
        parts = offsets.tobytes(), entry.checksums, json.dumps(entry.manifest).encode()
        file.writelines([*parts, _SIZES.pack(offsets[-1], *map(len, parts))])
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # another process has published it, and cleared up
            os.replace(file.name, f"{name}.cache")
        for _, path, _ in self._ours():
            if path.startswith(name) and path.endswith(".part"):
                _remove(path)

    def _ours(self) -> list[tuple[int, str, str]]:
        """The time, path and source of each file whose name and first bytes are both ours."""
        found = []
        for entry in os.scandir(self.path):
            if match := _NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError), open(entry.path, "rb") as file:
                    if file.read(len(MAGIC)) == MAGIC and not entry.is_symlink():
                        found.append((entry.stat().st_mtime_ns, entry.path, match[1]))
        return found

    def _prune(self, draft: str) -> None:
        """Make room. A process that is reading or writing a deleted file carries on unharmed."""
        name = draft.rsplit(".", 2)[0]
        kept: list[str] = []
        for _, path, source in sorted(self._ours(), key=lambda x: (x[1] != draft, -x[0])):
            full = kept.count(source) >= _MOST_A_SOURCE or len(kept) >= _MOST_A_FOLDER
            if full or path == f"{name}.cache":
                _remove(path)
            else:
                kept.append(source)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
