"""Our n best and our log-probabilities feed a library's n-gram model."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.only("torch")
def test_the_language_model_mends_the_reading(capsys):
    pytest.importorskip("flashlight.lib.text", reason="it has no wheel for Python 3.13")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/ngram_decoding.py"), None, "__main__")
    readings = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert readings == ["the cat set on the met", *["the cat sat on the mat"] * 2]
