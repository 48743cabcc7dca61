"""The files that a pass reads, and whether they still hold what they held."""

import contextlib
import functools
import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any

from safelayers.data.digests import Unknowable

# A file this young can be written again without a change in its times, on some file systems.
_SETTLED_NS = 3 * 10**9
_listeners: list["FilesRead"] = []


def _stamp(path: str) -> list[int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _contents(path: str, stamp: list[int], skipped: str) -> str:
    """A digest of a file, or of the names in a folder apart from the cache's own."""
    if stat.S_ISDIR(stamp[0]):
        names = (
            x for x in os.listdir(path) if not os.path.abspath(f"{path}/{x}").startswith(skipped)
        )
        return hashlib.sha256(repr(sorted(names)).encode()).hexdigest()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event in ("open", "os.listdir", "os.scandir"):
        path = "." if arguments[0] is None else arguments[0]
        if not isinstance(path, int) and not (event == "open" and arguments[2] & os.O_WRONLY):
            for gradient_hook in _listeners:
                gradient_hook.add(path)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # Python has no way to remove one; it is idle between builds


class FilesRead:
    """`skipped` is how the absolute names of the cache's own files begin."""

    def __init__(self, skipped: str) -> None:
        self._stamps: dict[str, list[int] | None] = {}
        self._skipped, self._began = skipped, time.time_ns()

    def add(self, path: Any) -> None:
        name = os.fsdecode(path)
        if name not in self._stamps:
            self._stamps[name] = _stamp(name)

    @contextlib.contextmanager
    def by_python(self) -> Iterator[None]:
        """Note what Python opens or lists, in any thread, since a function may start its own."""
        _listen()
        _listeners.append(self)
        try:
            yield
        finally:
            _listeners.remove(self)

    def manifest(self) -> list[Any]:
        """Each file's name, stamp and digest. Raises `Unknowable`."""
        entries: list[Any] = []
        for path, stamp in self._stamps.items():
            if "__pycache__" in path:  # an import on the way
                continue
            if stamp is None and "://" not in path:
                entries.append([path, None, None])
                continue
            if stamp is None or not (stat.S_ISREG(stamp[0]) or stat.S_ISDIR(stamp[0])):
                raise Unknowable(f"it reads {path}, which is no local file")
            try:
                digest = _contents(path, stamp, self._skipped)
            except OSError as error:
                raise Unknowable(f"{path} cannot be read again") from error
            if _stamp(path) != stamp:
                raise Unknowable(f"{path} changed while it was read")
            settled = stamp[-1] < self._began - _SETTLED_NS and stat.S_ISREG(stamp[0])
            entries.append([path, stamp if settled else None, digest])
        return entries


def unchanged(manifest: list[Any], skipped: str) -> bool:
    for path, old, digest in manifest:
        stamp = _stamp(path)
        if stamp is None or digest is None:
            if (stamp, digest) != (None, None):
                return False
        elif stamp != old:
            try:
                if _contents(path, stamp, skipped) != digest:
                    return False
            except OSError:
                return False
    return True
