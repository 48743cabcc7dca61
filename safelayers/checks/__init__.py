"""`check`: finds the silent faults of a Keras program by running it on a few batches."""

import contextlib
import dataclasses
import sys
import time
import warnings
from typing import Any

from safelayers.checks import feeds, isolation
from safelayers.checks.report import Finding, NotRun, Report
from safelayers.checks.rules import STAGES
from safelayers.checks.subject import Subject, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras, probing
from safelayers.frameworks.parts import refuse_other_generation
from safelayers.reading import outputs, streams

__all__ = ["Finding", "Report", "check"]


def check(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    verbose: bool = True,
) -> Report:
    """Run a compiled model on a few batches of its data, and report what is wrong.

    The data is what `fit` would get: arrays, or a dataset of batches as `x`. The model, its
    optimizer, all seeds and the data are left as they were. Progress goes to stderr.

    The report has `ok` (no error), `findings`, each with `code`, `severity`, `message` and `fix`,
    and `not_run`, the rules that could not judge this program. Print it to read it.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
    >>> model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    >>> report = check(model, np.eye(2), np.array([0, 1]), verbose=False)
    >>> report.ok, report.findings[0].code
    (False, 'logits_mismatch')
    """
    refuse_other_generation(check, model)
    if not isinstance(model, keras.Model):
        raise SafeLayersError(f"check got a {type(model).__name__}. Pass a compiled keras.Model.")
    feeds.check_readable(x)
    if feeds.is_stream(x) and (y is not None or sample_weight is not None):
        raise SafeLayersError(
            "check got a dataset and also y or sample_weight. As for fit, the dataset holds those."
        )
    if not probing.is_compiled(model):
        finding = Finding(
            "not_compiled", "error", f"Model '{model.name}' is not compiled.", "Call model.compile."
        )
        codes = [rule.__name__ for rules in STAGES.values() for rule in rules]
        return Report([finding], [], dict.fromkeys(codes, "the model is not compiled"))

    subject = Subject(model, feeds.Batch(x, y, sample_weight), batch_size)
    start = time.monotonic()

    def show(text: str) -> None:
        if verbose:
            print(f"check {time.monotonic() - start:4.1f}s  {text}", file=sys.stderr, flush=True)

    passed, not_run = [], {}
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(warnings.catch_warnings(action="ignore"))
        scopes.enter_context(isolation.own_randomness())
        scopes.enter_context(isolation.model_kept(model, outputs.carrying))
        if feeds.is_stream(x):
            scopes.enter_context(streams.kept(*streams.python_code(x)))
        for stage, rules in STAGES.items():
            show(stage)
            for rule in rules:
                code = rule.__name__
                try:
                    for finding in rule(subject):
                        subject.findings.append(dataclasses.replace(finding, code=code))
                except Exception as failure:
                    reason = str(failure) if isinstance(failure, NotRun) else None
                    not_run[code] = reason or f"it met {gist(failure):.200}"
                if subject.found(code):
                    not_run.pop(code, None)
                elif code not in not_run:
                    passed.append(code)
    report = Report(subject.findings, passed, not_run)
    show(report.summary)
    return report
