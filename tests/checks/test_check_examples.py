"""`check` finds nothing in the runs of our own examples."""

import runpy
import sys
from pathlib import Path

import pytest

from safelayers import check
from tests.support import keras

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
TESTED_ELSEWHERE = "two_processes", "ngram_decoding", "fine_tuning", "subtitles"
FITS = {"quickstart": 2, "adversarial_training": 2}


class AllChecked(Exception):
    pass


@pytest.mark.only("torch")
@pytest.mark.needs_tensorflow
@pytest.mark.parametrize(
    "path",
    [p for p in EXAMPLES if p.stem not in TESTED_ELSEWHERE],
    ids=lambda p: p.stem,
)
def test_an_example_has_no_finding(path, tmp_path, monkeypatch):
    reports, fit = [], keras.Model.fit

    def check_first(model, *args, **kwargs):
        reports.append(check(model, *args, **kwargs))
        if len(reports) == FITS.get(path.stem, 1):
            raise AllChecked
        return fit(model, *args, **kwargs)

    monkeypatch.setattr(keras.Model, "fit", check_first)
    monkeypatch.setattr(sys, "argv", [path.name, "--quick"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AllChecked):
        runpy.run_path(str(path), run_name="__main__")
    for report in reports:
        assert not report.findings, report
        assert not any(reason.startswith("it met") for reason in report.not_run.values()), report
