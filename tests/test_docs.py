"""The code in docstrings and docs runs, and prints what it says."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import safelayers
from tests.support import keras, once, ops, spread
from tools import mkdocs_hooks

pytestmark = spread

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ON_TENSORFLOW = "README", "serving", "ctc", "tutorial"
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


@pytest.mark.needs_tensorflow
@pytest.mark.parametrize(
    "page",
    [
        # torch is the quickest. The other pages show XLA, or TensorFlow's own functions.
        pytest.param(
            page,
            id=str(page.relative_to(ROOT)),
            marks=pytest.mark.only("tensorflow" if page.stem in ON_TENSORFLOW else "torch"),
        )
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "page"}, ""
    for kind, block in re.findall(r"^```(.*?)\n(.*?)^```", page.read_text(), re.S | re.M):
        if kind == "python":
            exec(compile(block, str(page), "exec"), names)
            printed = capsys.readouterr().out
        elif 'title="Output"' in kind:
            assert " ".join(block.split()) in " ".join(printed.split())


@once
def test_the_readmes_links():
    """`make docs` checks those of the manual."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


@once
def test_the_api_pages_list_every_public_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(PUBLIC) <= set(re.findall(r"^::: safelayers\.(\w+)$", pages, re.M))


@once
def test_the_page_of_codes_is_up_to_date():
    assert mkdocs_hooks.CODES_PAGE.read_text() == mkdocs_hooks.codes_page(), "Run `make docs`."


@once
def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert versions[0] == safelayers.__version__
