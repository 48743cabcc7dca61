"""The layout: who may import whom, and where private names and frames may be touched."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

import safelayers
from tests.support import keras

pytestmark = pytest.mark.only("torch")  # it only reads the source

PACKAGE = Path(safelayers.__file__).parent
# Each may import only those after it.
ORDER = [
    {"__init__"},
    {"checks"},
    {"callbacks"},
    {"data"},
    {"layers", "metrics"},
    {"losses"},
    {"models"},
    {"images"},
    {"ctc"},
    {"reading"},
    {"inputs"},
    {"guarding"},
    {"frameworks"},
    {"errors"},
    {"codes"},
]
PRIVATE_PATH = re.compile(r"keras\.src|\.src\.|tensorflow\.python|\b(jax|torch|numpy)[\w.]*\._")
PRIVATE_ATTRIBUTES = {"src", "__internal__"}
WHICH_FRAMEWORK = {"FRAMEWORK", "LEGACY"}
PYTHONS_OWN = {"_fields", "_make", "_replace", "_asdict", "_abc_impl"}
FRAMES = re.compile(
    r"_getframe|_current_frames|currentframe|get(outer|inner)frames|(walk|extract|format)_stack"
    r"|f_(back|locals|globals|code)|(tb|gi|cr|ag)_frame|get(generator|coroutine)locals"
)


@pytest.fixture(scope="module")
def modules():
    """The syntax of each file, by its dotted path, such as "layers.__init__"."""
    found = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
    }
    assert len(found) > 20
    return found


def is_private(name):
    ours = name.startswith("_safe")  # SafeModel's, which several files share
    return re.fullmatch(r"_[a-zA-Z]\w*", name) and not ours and name not in PYTHONS_OWN


def family(cls):
    return {cls.__name__}.union(*map(family, type.__subclasses__(cls)))


@pytest.fixture(scope="module")
def private_in_keras():
    """The private names that a class inherits from Keras, by the name of its base."""
    parts = {
        keras.layers.Layer: keras.Sequential([keras.layers.Dense(1)]),
        keras.callbacks.Callback: keras.callbacks.Callback(),
        keras.metrics.Metric: keras.metrics.Mean(),
        keras.losses.Loss: keras.losses.MeanSquaredError(),
    }
    private = {name for part in parts.values() for name in dir(part) if is_private(name)}
    return {name: private for cls in parts for name in family(cls)}


def imports(tree):
    """The full name of all that is imported, at the top or in a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Import by the full name."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def names(tree):
    """Attributes, methods, keywords and strings: every way to name a part of an object."""
    methods = (x for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for x in node.body)
    pieces = {x for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for x in node.values}
    yield from (x.name for x in methods if isinstance(x, ast.FunctionDef))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in pieces:
            yield node.value


def own_names(tree, private_in_keras):
    """What a file defines, or sets on `self`. In a subclass, Keras's names stay Keras's."""
    for part in tree.body:
        bases = (ast.unparse(base).split(".")[-1] for base in getattr(part, "bases", ()))
        inherited = (private_in_keras.get(base, ()) for base in bases)
        yield from set(map(defined, ast.walk(part))).difference(*inherited)


def defined(node):
    if isinstance(node, ast.FunctionDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return ast.unparse(node).removeprefix("self.")
    return None


def trespasses(tree, private_in_keras):
    own = set(own_names(tree, private_in_keras))
    for path in imports(tree):
        if PRIVATE_PATH.search(path) or "._" in path or path.split(".")[-1] in WHICH_FRAMEWORK:
            yield path
    for name in names(tree):
        if (is_private(name) and name not in own) or PRIVATE_PATH.search(name):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (
            node.attr in PRIVATE_ATTRIBUTES | WHICH_FRAMEWORK
            or ast.unparse(node).endswith(("backend.backend", "config.backend"))
        ):
            yield ast.unparse(node)


def frame_uses(tree):
    yield from filter(FRAMES.fullmatch, [*names(tree), *(x.split(".")[-1] for x in imports(tree))])
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    yield from {"inspect.stack", "inspect.trace"} & {*attributes, *imports(tree)}


def offenders(modules, rule, exempt):
    found = {name: set(rule(tree)) for name, tree in modules.items() if not name.startswith(exempt)}
    return "\n".join(f"{name}: {sorted(uses)}" for name, uses in found.items() if uses)


def file_of(path, modules):
    """The file of ours that an import leads to, or else the name of the library."""
    library, *parts = path.split(".")
    stems = (parts[:count] for count in range(len(parts), -1, -1))
    options = (".".join(stem + end) for stem in stems for end in ([], ["__init__"]))
    return next(filter(modules.__contains__, options)) if library == "safelayers" else library


@pytest.fixture(scope="module")
def graph(modules):
    """The files of ours from which each one imports."""
    return {
        name: {file_of(path, modules) for path in imports(tree) if path.startswith("safelayers")}
        for name, tree in modules.items()
    }


@pytest.mark.parametrize(
    "source",
    [
        "from keras.src import backend",
        "import jax._src.core",
        "from safelayers.frameworks import FRAMEWORK",
        "x._keras_mask",
        "x._keras_mask = None",
        "getattr(x, '_keras_history')",
        "vars(x)['_keras_history']",
        "shadowed(x, _seed=None)",
        "sys.modules['tensorflow.python.eager.context']",
        "tf.__internal__.autograph",
        "class Mine(Layer):\n def f(self): self._trainable = True",
        "class Mine(Layer):\n def _clear_losses(self): pass",
        "keras.backend.backend()",
    ],
)
def test_the_rule_sees_a_trespass(source, private_in_keras):
    assert list(trespasses(ast.parse(source), private_in_keras))


@pytest.mark.parametrize(
    "source", ["sys._getframe()", "from inspect import currentframe", "inspect.stack()", "x.f_back"]
)
def test_the_rule_sees_a_frame(source):
    assert list(frame_uses(ast.parse(source)))


def test_only_frameworks_touches_private_names_or_asks_which_framework_runs(
    modules, private_in_keras
):
    found = offenders(modules, lambda tree: trespasses(tree, private_in_keras), "frameworks.")
    assert not found, found


def test_frames_are_read_in_one_file(modules):
    found = offenders(modules, frame_uses, "frameworks.stack")
    assert not found, found


def test_packages_import_in_one_direction(graph):
    level = {package: index for index, packages in enumerate(ORDER) for package in packages}
    package = {name: name.split(".")[0] for name in graph}
    upwards = [
        (name, other)
        for name, others in graph.items()
        for other in others
        if package[name] != package[other] and level[package[name]] >= level[package[other]]
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle(graph):
    graphlib.TopologicalSorter(graph).prepare()


def test_only_data_needs_tensorflow(modules):
    """Elsewhere it is imported under a condition, or in a function."""
    loaded = [name for name in modules if name.endswith("__init__") and name != "data.__init__"]
    for name in loaded:
        lines = [x for x in modules[name].body if isinstance(x, ast.Import | ast.ImportFrom)]
        files = {file_of(path, modules) for line in lines for path in imports(line)}
        assert "tensorflow" not in files, name
        loaded += (files & modules.keys()) - set(loaded)


def test_no_two_files_share_a_name(modules):
    counts = Counter(name.split(".")[-1] for name in modules)
    assert [name for name, count in counts.items() if count > 1] == ["__init__"]
