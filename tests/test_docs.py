"""The code in docstrings and docs runs, and prints what it says."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import safelayers
from tests.support import keras, ops, spread

pytestmark = spread

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(safelayers, name) for name in safelayers.__all__}


def run_examples(thing):
    names = {**PUBLIC, "np": np, "keras": keras, "ops": ops}
    tests = doctest.DocTestFinder().find(thing, globs=names)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    results = [runner.run(test) for test in tests]
    assert sum(result.attempted for result in results), "the docstring has no example"
    assert not sum(result.failed for result in results)


TENSORFLOW_ONLY = ("dense_to_sparse", "ctc_inputs")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.needs_tensorflow] * (name in TENSORFLOW_ONLY))
        for name in PUBLIC
    ],
)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(PUBLIC[name])


@pytest.mark.needs_tensorflow
@pytest.mark.parametrize("name", ["pipeline", "py_map", "split"])
def test_docstring_in_data(name):
    run_examples(getattr(safelayers.data, name))


@pytest.mark.only("tensorflow")
@pytest.mark.needs_tensorflow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M):
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
