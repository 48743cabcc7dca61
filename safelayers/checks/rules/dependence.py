"""Results that depend on what they should not: the phase, chance, the batch, a reload."""

import contextlib
import math
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import compare, passes, probes, slicing
from safelayers.checks.layer_kinds import minds_the_flag
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.subject import Subject, evidence
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.checks.wording import describe, gist
from safelayers.frameworks import check_support, introspection, keras
from safelayers.guarding import dry_runs, snapshots
from safelayers.layers import axes
from safelayers.models.safe_model import SafeModel

_MAX_SAVED_WEIGHTS = 50_000_000


def moved_axes(subject: Subject) -> Iterator[Finding]:
    for call in subject.inference.calls:
        if not isinstance(call.layer, keras.layers.Reshape):
            continue
        before, after = call.x.shape[1:], call.y.shape[1:]
        declared = before
        with contextlib.suppress(AttributeError, ValueError):  # a length may agree by chance
            declared = tuple(call.layer.input.shape[1:])
        solved = axes.solve(declared, tuple(call.layer.target_shape)) or (before, after)
        if order := axes.permutation(*solved):
            yield error(
                f"The {describe(call.layer)} turns {before} into {after}. That looks like moved "
                "axes, but a Reshape keeps the values in their order, and so scrambles them.",
                f"Move the axes first: keras.layers.Permute({order})",
            )


def _training_flags(subject: Subject, layers: list[Any]) -> dict[int, bool]:
    if subject.opening.failure is not None:
        raise NotRun("the training step fails")
    if not isinstance(subject.model, SafeModel):
        return subject.flags
    if probes.has_own_objective(subject.model):
        return {}  # every layer gets the flag, unless the step says otherwise on purpose
    # The layers' calls in a dry run are recorded only if the recording begins inside one.
    with dry_runs.as_dry_run(), probes.flags_seen(layers) as flags, user_code():
        dry_runs.dry_run(lambda x: subject.model(x, training=True), passes.tensors(subject.batch.x))
    return flags


def _kept_in_inference(subject: Subject) -> set[int]:
    """The layers of inner models that are frozen, pretrained, or not trained by this step."""
    trained = {id(subject.tap.variables[place]) for place in subject.tap.connected}
    excused: set[int] = set()
    for part in subject.layers:
        inner = introspection.sublayers(part)
        norms = [x for x in inner if isinstance(x, keras.layers.BatchNormalization) and x.built]
        pretrained = any(not x.trainable or snapshots.read(x.moving_mean).any() for x in norms)
        untrained = part.weights and not any(id(v) in trained for v in part.weights)
        if inner and (pretrained or untrained):
            excused.update(map(id, inner))
    return excused


def off_in_training(subject: Subject) -> Iterator[Finding]:
    layers = [
        x for x in introspection.sublayers(subject.model) if minds_the_flag(x) and x.trainable
    ]
    if not layers:
        return
    flags, excused = _training_flags(subject, layers), _kept_in_inference(subject)
    if off := [x for x in layers if flags.get(id(x)) is False and id(x) not in excused]:
        others = f" (and {len(off) - 1} more)" if len(off) > 1 else ""
        yield error(
            f"In the training step, {describe(off[0])} is called in inference mode{others}. So "
            "Dropout is off, and BatchNormalization learns no statistics.",
            "Declare call(self, x, training=None), and pass the flag on: layer(x, training="
            "training). In a train_step, call self(x, training=True). SafeModel does both.",
        )


@evidence
def _varies(subject: Subject) -> passes.Pass | None:
    """A second pass in inference, if other random numbers make it differ from the first."""
    subject.inference  # noqa: B018
    again = subject.forward(subject.batch.x, reseed=True)
    return again if compare.output_gap(subject.inference, again, 1e-5) else None


def require_repeatable(subject: Subject) -> None:
    if subject.inference and _varies(subject):
        raise NotRun("the model is random in inference")


def random_inference(subject: Subject) -> Iterator[Finding]:
    first = subject.inference
    if (again := _varies(subject)) is None:
        return
    call = compare.parting(first, again, lambda a, b: compare.gap(a, b, 1e-5))
    if call is not None and not call.x.any():
        return  # noise that is drawn for its own sake
    if call is None or not introspection.is_library_layer(call.layer):
        # Sampling, as in a variational model, or a Dropout subclassed for Monte Carlo estimates.
        sampled = first.has_added_losses or probes.has_own_objective(subject.model)
        if sampled or (call is not None and (call.inputs > 1 or minds_the_flag(call.layer))):
            return
    yield warning(
        f"Two predictions for one batch differ by {compare.output_gap(first, again, 0):.2g}: "
        f"{compare.place(call)} is random in inference.",
        "Unless that is meant, as in Monte Carlo dropout, remove training=True. Declare "
        "call(self, x, training=None), and be random only in training.",
    )


def _leading_rows(count: int, size: int, tolerance: float) -> Any:
    def differ(a: np.ndarray, b: np.ndarray) -> float:
        return compare.gap(a[:count], b[:count], tolerance) if a.shape[:1] == (size,) else 0.0

    return differ


def _rows_or_not_run(subject: Subject) -> int:
    batch = subject.batch
    if batch.size < 2 or not slicing.Batch(batch.x).is_aligned:
        raise NotRun("the batch has no rows to vary")
    require_repeatable(subject)
    return batch.size


def _pairs_samples(subject: Subject, size: int) -> bool:
    """Whether an output is a table of every sample against every other, as in retrieval."""
    if not any(y.shape[:2] == (size, size) for y in subject.inference.outputs):
        return False
    fewer = subject.forward(slicing.rows(subject.batch.x, slice(size - 1)))
    return any(y.shape[:2] == (size - 1, size - 1) for y in fewer.outputs)


def mixed_samples(subject: Subject) -> Iterator[Finding]:
    size, first = _rows_or_not_run(subject), subject.inference
    half = size // 2
    second = subject.forward(slicing.rows(subject.batch.x, [*range(half), *[0] * (size - half)]))
    differ = _leading_rows(half, size, compare.tolerance(subject))
    change = max(map(differ, first.outputs, second.outputs))
    if change and not _pairs_samples(subject, size):
        call = compare.parting(first, second, differ)
        norm = call is not None and isinstance(call.layer, keras.layers.BatchNormalization)
        yield error(
            f"A sample's prediction changes by {change:.2g} with the other samples in its batch: "
            f"{compare.place(call)} mixes them.",
            "Remove training=True, so that it uses its moving statistics in inference."
            if norm
            else "Look for a mean, softmax, transpose or reshape that takes in axis 0.",
        )


def batch_size(subject: Subject) -> Iterator[Finding]:
    size, first = _rows_or_not_run(subject), subject.inference
    if subject.data.fixed_size or subject.stateful_layers:
        return
    fix = (
        "Use ops.shape(x)[0] for the batch size, an axis in ops.squeeze, and safelayers.reshape "
        "or safelayers.flatten in place of a reshape."
    )
    try:
        alone = subject.forward(slicing.rows(subject.batch.x, [0]))
    except UserCodeError as stopped:
        reason = gist(stopped.failure)
        yield error(f"The model takes a batch size of {size}, but not of 1. {reason}", fix)
        return
    differ = _leading_rows(1, size, 10 * compare.tolerance(subject))
    change = max(
        differ(a, np.atleast_1d(b)) for a, b in zip(first.outputs, alone.outputs, strict=True)
    )
    if change and not subject.found("mixed_samples") and not _pairs_samples(subject, size):
        how = "has another shape" if math.isinf(change) else f"changes by {change:.2g}"
        where = compare.place(
            compare.parting(first, alone, lambda a, b: differ(a, np.atleast_1d(b)))
        )
        yield error(f"At a batch size of 1, not {size}, a prediction {how}, from {where} on.", fix)
    elif subject.opening.failure is None and (cause := _fails_on_a_short_batch(subject)):
        yield error(
            f"The step needs a fixed batch size, so a short last batch fails. {gist(cause)}", fix
        )


def _fails_on_a_short_batch(subject: Subject) -> Exception | None:
    targets, batch = subject.known_targets, subject.batch
    by_hand = any(t.is_custom for t in targets) or probes.has_own_layers(subject.model)
    if not targets or not by_hand:
        return None
    try:
        probes.trace_open_batch(subject.model, batch.x, batch.y)
        for t in targets:
            if t.is_custom and len(t.values) == batch.size > 3:
                t.first_rows(3).score(t.values[:3])
    except UserCodeError as stopped:
        return stopped.failure
    return None


@user_code()
def _reloaded(model: Any) -> Any:
    classes = {type(x).__name__: type(x) for x in introspection.layers_in(model)}
    own = {name: cls for name, cls in classes.items() if introspection.is_custom(cls)}
    with tempfile.TemporaryDirectory() as folder, check_support.tensorflow_left_alone():
        path = str(pathlib.Path(folder, "model.keras"))
        model.save(path)
        # Not safe_mode, which is for files of others: this one was written a moment ago.
        return keras.models.load_model(path, own, compile=False, safe_mode=False)


def reload(subject: Subject) -> Iterator[Finding]:
    model, x = subject.model, subject.batch.x
    if sum(math.prod(weight.shape) for weight in model.weights) > _MAX_SAVED_WEIGHTS:
        raise NotRun("the model is too large to save in seconds")
    require_repeatable(subject)
    fix = "Return every constructor argument from get_config, and make all state with add_weight."
    can_train = not subject.survey[-1].has_failed and not subject.found("learning_rate")
    with subject.taken_back():
        if can_train:  # so that no weight is as a new model would have it
            subject.step(subject.batch)
        for layer in subject.stateful_layers:  # no file holds their states
            layer.reset_states()
        before = subject.forward(x)
        subject.clock.require_time()
        try:
            twin = _reloaded(model)
            with user_code():  # tf_keras raises if the loaded model is not built.
                loaded = len(twin.weights)
            if loaded < len(model.weights):
                fix = "Build every sublayer in build(), or remove build(): their weights are lost."
            after = passes.Forward(twin)(x)
        except UserCodeError as stopped:
            failure = stopped.failure
            own = [x for x in [model, *subject.layers] if introspection.is_custom(type(x))]
            if not own or any("get_config" not in vars(type(x)) for x in own):
                raise NotRun("the model was not written to be saved and loaded") from failure
            yield warning(f"The model cannot be saved and loaded. {gist(failure)}", fix)
            return
    tolerance = compare.tolerance(subject)
    if change := compare.output_gap(before, after, tolerance):
        call = compare.parting(before, after, lambda a, b: compare.gap(a, b, tolerance))
        yield error(
            f"After saving and reloading, predictions differ by {change:.2g}, from "
            f"{compare.place(call)} on.",
            fix,
        )
