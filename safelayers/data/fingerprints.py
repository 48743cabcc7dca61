"""A digest of what Python functions do: their code, and every value that they can reach.

Whatever is not known to be settled by those, and by files that Python itself opens, is refused.
"""

import argparse
import builtins
import dis
import hashlib
import io
import logging
import os
import pickle
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.data.digests import Unknowable
from safelayers.frameworks import keras
from safelayers.frameworks.datasets import is_autographs

# Libraries that compute from their arguments, and open files only through Python.
_LIBRARIES = (
    "PIL abc array ast base64 binascii bisect builtins bz2 cmath codecs collections contextlib "
    "copy copyreg csv dataclasses decimal enum errno fnmatch fractions functools genericpath "
    "glob gzip hashlib heapq io itertools json logging lzma math ml_dtypes nt ntpath numbers "
    "numpy operator os pathlib pickle posix posixpath random re safelayers scipy sre statistics "
    "string struct sys tarfile textwrap threading time types typing unicodedata warnings wave "
    "zipfile zlib"
)
_KERAS = r"(tf_)?keras(\.api)?(\.src)?"
_KERAS_UTILITIES = re.compile(
    rf"{_KERAS}(\.utils(\.(image|numerical|np)_utils)?)?:.*"
    rf"|{_KERAS}\.applications(\.\w+)?:(preprocess_input)?"
)
# Their ways to learn something that no opened file tells, or to reach code by a computed name.
_UNSEEN = re.compile(
    "access|eval|exec|exists|globals|input|is_?(dir|file|link|symlink)|lexists|l?stat|modules|popen"
    "|get([acm]time|size|pid)|readlink|stdin|system|urandom|SystemRandom|__import__"
    "|(time|monotonic|perf_counter|process_time)(_ns)?|(local|gm|strf|c)time"
)
_ASKING_METHODS = ("exists", "is_dir", "is_file", "stat", "lstat", "resolve", "readlink")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PLAIN = (int, float, str, bytes, bool, type(None), list, tuple, dict)
_BOOKKEEPING = ("__dict__", "__weakref__", "__doc__", "__annotations__", "__firstlineno__")
_GENERATED = ("_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__slotnames__")


def _is_library(name: str | None) -> bool:
    package = (name or "builtins").partition(".")[0]
    if package == "safelayers":
        return True
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if file is None or package == "__main__":
        return package in sys.stdlib_module_names
    in_python = file.startswith(sysconfig.get_path("stdlib") + os.sep)
    return in_python or "-packages" in file or (not file.endswith(".py") and os.path.isfile(file))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


class _Digester(pickle.Pickler):
    """Pickles values into a hash. Code, which pickle would only name, is written out."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 4)
        self._seen: dict[int, tuple[int, Any]] = {}
        self._reached: list[types.ModuleType] = []
        self._attributes: set[str] = set()
        self._reflects = False

    def finish(self) -> None:
        """Add the attributes of modules that some code names, which may lead to more code."""
        done: set[tuple[int, str]] = set()
        while pairs := [
            (index, name)
            for index in range(len(self._reached))
            for name in sorted(self._attributes)
            if (index, name) not in done
        ]:
            done.update(pairs)
            for index, name in pairs:
                module = self._reached[index]
                if name in vars(module) or (_is_library(module.__name__) and name in dir(module)):
                    self.dump((index, name, self._attribute(module, name)))
        if self._reflects and not all(_is_library(module.__name__) for module in self._reached):
            raise Unknowable("getattr or vars may read any part of a module")

    @staticmethod
    def _attribute(module: types.ModuleType, name: str) -> Any:
        if _is_library(module.__name__) and _UNSEEN.fullmatch(name):
            raise Unknowable(f"it uses {module.__name__}.{name}")
        return getattr(module, name)

    def persistent_id(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return None
        if id(x) in self._seen:
            return "seen", self._seen[id(x)][0]
        description = self._described(x)
        if description is not None:
            self._seen[id(x)] = len(self._seen), x
        return description

    def _described(self, x: Any) -> Any:
        if x is sys.stdout or x is sys.stderr or isinstance(x, (*_LOCKS, logging.Logger)):
            return "no value"
        if is_autographs(x) or (isinstance(x, io.IOBase) and not x.closed and not x.readable()):
            return "no value"
        if x is os.environ or x is os.getenv:
            return sorted(os.environ.items())
        if type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            digest = hashlib.sha256(np.ascontiguousarray(x).ravel().view("B").data).digest()
            return str(x.dtype), x.shape, digest
        if type(x) in (set, frozenset):  # their order varies by process
            return "set", sorted(x, key=repr)
        if isinstance(x, types.CodeType):
            arguments = x.co_argcount, x.co_kwonlyargcount, x.co_flags, x.co_varnames
            return x.co_code, x.co_consts, x.co_names, x.co_exceptiontable, arguments
        if isinstance(x, types.ModuleType):
            self._reached.append(x)
            return self._library_part(x.__name__, "") if _is_library(x.__name__) else x.__name__
        if isinstance(x, staticmethod | classmethod | property):
            return type(x), x.fget if isinstance(x, property) else x.__func__
        if isinstance(x, types.MethodType):
            return x.__func__, x.__self__
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if isinstance(x, type):
            return self._class(x)
        if hasattr(type(x), "cache_info"):
            raise Unknowable(f"{x.__name__} remembers its earlier results")
        if callable(x) and (isinstance(x, np.ufunc) or hasattr(x, "__qualname__")):
            return self._compiled(x)
        return None

    def _compiled(self, x: Any) -> Any:
        owner = getattr(x, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType):
            return x.__name__, owner
        module = getattr(x, "__module__", None) or getattr(x, "__objclass__", type(x)).__module__
        if not _is_library(module):
            return None
        self._reflects |= x is getattr or x is vars
        return self._library_part(module, x.__name__)

    def _library_part(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if _KERAS_UTILITIES.fullmatch(f"{module}:{name}"):
            name += keras.backend.image_data_format() + keras.backend.floatx()
        elif package.lstrip("_") not in _LIBRARIES.split() or _UNSEEN.fullmatch(name):
            raise Unknowable(f"it uses {module}.{name}".rstrip("."))
        return module, name, str(getattr(sys.modules.get(package), "__version__", ""))

    def _class(self, cls: type) -> Any:
        if cls is argparse.Namespace:  # plain values, unlike the parser that made them
            return "Namespace"
        if _is_library(cls.__module__):
            return self._library_part(cls.__module__, cls.__qualname__)
        members = {
            name: value
            for name, value in vars(cls).items()
            if name not in (*_BOOKKEEPING, *_GENERATED, "__repr__")
            and not isinstance(value, types.MemberDescriptorType)
        }
        return cls.__bases__, members

    def _function(self, function: types.FunctionType) -> Any:
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        module = function.__globals__.get("__name__")
        if module is not None and _is_library(module):  # it may wrap one of the user's
            return self._library_part(module, function.__qualname__), cells
        named: dict[str, Any] = {}
        for step in _instructions(function.__code__):
            name = step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
                named[name] = scope.get(name)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                if name in _ASKING_METHODS:
                    raise Unknowable(f"it asks the file system with .{name}()")
                self._attributes.add(name)
            elif step.opname == "IMPORT_NAME":
                named.update({f"import {x}": _imported(x) for x in (name, name.partition(".")[0])})
        own = {k: v for k, v in vars(function).items() if not k.startswith(("ag_", "autograph_"))}
        return function.__code__, function.__defaults__, function.__kwdefaults__, cells, named, own


def _contents(cell: types.CellType) -> Any:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _imported(name: str) -> types.ModuleType:
    if name not in sys.modules:
        raise Unknowable(f"it imports {name or 'a neighbour'} only when it runs")
    return sys.modules[name]


def fingerprint(functions: list[Any]) -> bytes:
    """The same in every process for the same code and values. Raises `Unknowable`."""
    digester = _Digester()
    try:
        digester.dump(functions)
        digester.finish()
    except Unknowable:
        raise
    except Exception as error:  # an object's own pickling may fail in any way
        raise Unknowable(f"it reaches a value that cannot be compared ({error})") from error
    return digester.hash.digest()
