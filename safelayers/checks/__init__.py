"""`check` finds the silent faults of a Keras program by running it on a few batches."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from safelayers.callbacks.guard import Guard
from safelayers.checks import data_sampling, isolation, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.clock import Clock, OutOfTime
from safelayers.checks.finding_text import summarize_error
from safelayers.checks.fit_config import FitConfig
from safelayers.checks.report import Finding, NotRun, Report
from safelayers.checks.rules import STAGES, Rule
from safelayers.checks.user_code import UserCodeError, unwrap
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, check_support, keras
from safelayers.frameworks.base_classes import refuse_other_generation
from safelayers.guarding import faults
from safelayers.guarding.context import updated
from safelayers.guarding.hook_errors import HookError
from safelayers.guarding.model_guard import ModelGuard
from safelayers.inputs import stream_state
from safelayers.models import fit_arguments
from safelayers.models.guarded import guard
from safelayers.models.loops import allowed_by
from safelayers.reading import outputs

__all__ = ["Finding", "Report", "check"]


def check(
    model: KerasModel,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    verbose: bool | int | str = True,
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
    *,
    seconds: float | None = 30,
    max_queue_size: int = 10,  # This and the next two are arguments of tf_keras's `fit`.
    workers: int = 1,
    use_multiprocessing: bool = False,
) -> Report:
    """Try the run that `model.fit` would make with these arguments, and report what is wrong.

    The model, its optimizer, all seeds and the data are left as they were. Arguments of `fit` that
    are not listed here are accepted, and change nothing.

    Args:
        model: Any compiled Keras model.
        x: Arrays, lists or data frames, nested in any way. Or, with no `y`, a `tf.data.Dataset`, a
            `PyDataset`, a `DataLoader` or a generator.
        y: As for `fit`.
        batch_size: As for `fit`.
        epochs: As for `fit`. Without it, the length of the run is not judged.
        verbose: Whether to name each stage on stderr once it is done.
        callbacks: None of them is called, but what they monitor and what their code sets is judged.
            With a `Guard`, the model is checked as a guarded one, and the codes that it allows are
            left out. With a `LearningRateScheduler`, the learning rate is not judged.
        validation_split: As for `fit`.
        validation_data: As for `fit`. Without it or a split, the rules on validation are not run.
        shuffle: As for `fit`.
        class_weight: As for `fit`.
        sample_weight: As for `fit`.
        initial_epoch: As for `fit`.
        steps_per_epoch: As for `fit`.
        validation_steps: As for `fit`.
        validation_freq: As for `fit`.
        seconds: After this time no more work is begun, though one forward pass and one training
            step are always made. None sets no limit.

    Returns:
        A report. Print it, or assert `report.ok`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
        >>> report = check(model, np.eye(2), np.array([0, 1]), verbose=False)
        >>> report.ok, report.findings[0].code
        (False, 'logits_mismatch')
    """
    refuse_other_generation(check, model)
    if not isinstance(model, keras.Model):
        raise SafeLayersError(
            f"check got a {type(model).__name__}. Pass a compiled keras.Model.", "invalid_argument"
        )
    if seconds is not None and not (isinstance(seconds, Real) and seconds >= 0):
        raise SafeLayersError(
            f"check got seconds={seconds!r}. Pass 0 or more, or None for no limit.",
            "invalid_argument",
        )
    clock = Clock(seconds)
    config = FitConfig(
        slicing.Batch(x, y, sample_weight),
        batch_size,
        epochs,
        callbacks,
        validation_split,
        validation_data,
        shuffle,
        class_weight,
        initial_epoch,
        steps_per_epoch,
        validation_steps,
        validation_freq,
    )
    if not check_support.is_compiled(model):
        finding = Finding(
            "not_compiled", "error", f"Model '{model.name}' is not compiled.", "Call model.compile."
        )
        codes = [rule.__name__ for rules in STAGES.values() for rule in rules]
        return Report([finding], [], dict.fromkeys(codes, "the model is not compiled"))

    def show(text: str) -> None:
        if verbose:
            print(f"check {clock.passed:4.1f}s  {text}", file=sys.stderr, flush=True)

    context = CheckContext(model, config, clock)
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(warnings.catch_warnings(action="ignore"))
        scopes.enter_context(isolation.fixed_seeds())
        scopes.enter_context(isolation.model_kept(model, context.values, outputs.carrying))
        for source in x, validation_data:
            if source is not None and data_sampling.is_stream(source):
                scopes.enter_context(stream_state.kept(*stream_state.python_code(source)))
        if config.plan.has_callback(Guard):
            guard(model)
            ModelGuard.of(model).allow(allowed_by(callbacks))
        scopes.enter_context(
            updated(has_padded_labels=fit_arguments.pads_labels(x, validation_data))
        )
        scopes.enter_context(ModelGuard.of(model).allowing())
        report = _run_rules(context, show)
    context.release()
    show(report.summary)
    return report


def _run_rules(context: CheckContext, show: Callable[[str], None]) -> Report:
    report = Report(context.findings, [], {})
    for stage, rules in STAGES.items():
        for rule in rules:
            _run_rule(rule, context, report)
        if any(rule.__name__ not in report.not_run for rule in rules):
            is_cut_short = any(rule.__name__ in report.timed_out for rule in rules)
            show(f"{stage}, in part" if is_cut_short else stage)
    return dataclasses.replace(report, passed=[x for x in report.passed if not context.found(x)])


def _run_rule(rule: Rule, context: CheckContext, report: Report) -> None:
    """Run one rule, and enter its result in the report."""
    code = rule.__name__
    if faults.is_allowed(code):
        report.not_run[code] = "a Guard allows it"
        return
    try:
        for finding in rule(context):
            context.findings.append(dataclasses.replace(finding, code=finding.code or code))
    except OutOfTime:
        if not context.found(code):
            report.timed_out.append(code)
            report.not_run[code] = f"the time ran out (seconds={context.clock.seconds:g})"
    except NotRun as refusal:
        if not context.found(code):
            report.not_run[code] = str(refusal)
    except (Exception, HookError) as error:  # The other rules can still run.
        ours = "" if isinstance(error, UserCodeError) else "an error in safelayers itself, "
        report.raised.append(code)
        report.not_run[code] = f"it met {ours}{summarize_error(unwrap(error)):.200}"
    else:
        report.passed.append(code)
