"""Only `safelayers/backend/` knows which framework runs, or touches a framework's private names."""

import ast
import re
from pathlib import Path

import pytest

import safelayers

PACKAGE = Path(safelayers.__file__).parent
FILES = [
    path
    for path in PACKAGE.rglob("*.py")
    if path.parent.name != "backend" and path.parent.parent.name != "backend"
]
PRIVATE_MODULE = re.compile(r"(keras|tf_keras)\.src|tensorflow\.python|\._")


def is_private(name):
    return (
        name.startswith("_")
        and not name.endswith("__")
        and not name.startswith("_safe")  # SafeModel's own
        and name not in ("_fields", "_make", "_replace", "_asdict")
    )


def trespasses(source):
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    own -= KERAS_PRIVATE
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
                if PRIVATE_MODULE.search(path) or alias.name in ("FRAMEWORK", "LEGACY"):
                    yield path
        elif isinstance(node, ast.Attribute):
            if (is_private(node.attr) and node.attr not in own) or node.attr in (
                "src",
                "__internal__",
                "FRAMEWORK",
                "LEGACY",
            ):
                yield node.attr
            elif ast.unparse(node).endswith(("backend.backend", "config.backend")):
                yield "backend()"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                yield name.value


def private_names_of_keras():
    from tests.support import keras

    parts = (
        keras.Sequential([keras.layers.Dense(1)]),
        keras.callbacks.Callback(),
        keras.metrics.Mean(),
    )
    return {name for part in parts for name in dir(part) if is_private(name)}


KERAS_PRIVATE = private_names_of_keras()


@pytest.mark.parametrize(
    "source",
    [
        "from keras.src import backend",
        "import jax._src.core",
        "from safelayers.frameworks import FRAMEWORK",
        "x._keras_mask",
        "getattr(x, '_keras_history')",
        "self._trainable = True; self._trainable",
        "keras.backend.backend()",
    ],
)
def test_the_rule_sees_a_trespass(source):
    assert list(trespasses(source))


def test_nothing_outside_the_backend_trespasses():
    assert len(FILES) > 20
    found = {
        str(path.relative_to(PACKAGE)): sorted(set(trespasses(path.read_text()))) for path in FILES
    }
    assert {path: names for path, names in found.items() if names} == {}


def test_the_backend_imports_nothing_above_it():
    for path in (PACKAGE / "backend").rglob("*.py"):
        assert not re.search(
            r"^\s*(from|import) safelayers(?!\.backend)", path.read_text(), re.M
        ), path
