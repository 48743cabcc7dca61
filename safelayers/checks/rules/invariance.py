"""These rules find results that depend on what they should not: the training flag, randomness, the
batch or a reload.
"""

import contextlib
import math
import pathlib
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from safelayers.checks import compiled_model, forward_pass, pass_comparison, slicing
from safelayers.checks.check_context import CheckContext, computed_once
from safelayers.checks.finding_text import describe, summarize_error
from safelayers.checks.layer_kinds import depends_on_training_flag
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.frameworks import KerasLayer, KerasModel, check_support, introspection, keras
from safelayers.guarding import dry_runs, snapshots
from safelayers.layers import axes
from safelayers.models.safe_model import SafeModel

_MAX_SAVED_WEIGHTS = 50_000_000


def moved_axes(context: CheckContext) -> Iterator[Finding]:
    for call in context.inference_pass.calls:
        if not isinstance(call.layer, keras.layers.Reshape):
            continue
        before, after = call.x.shape[1:], call.y.shape[1:]
        declared = before
        # The declared shape is better, since an open length may equal another size by chance.
        with contextlib.suppress(AttributeError, ValueError):
            declared = tuple(call.layer.input.shape[1:])
        solved = axes.solve(declared, tuple(call.layer.target_shape)) or (before, after)
        if order := axes.permutation(*solved):
            yield error(
                f"The {describe(call.layer)} turns {before} into {after}. That looks like moved "
                "axes, but a Reshape keeps the values in their order, and so scrambles them.",
                f"Move the axes first: keras.layers.Permute({order})",
            )


def _training_flags(context: CheckContext, layers: list[KerasLayer]) -> dict[int, bool]:
    if context.first_step.failure is not None:
        raise NotRun("the training step fails")
    if not isinstance(context.model, SafeModel):
        return context.training_flags
    if compiled_model.has_own_objective(context.model):
        return {}  # Every layer gets the flag, unless the step says otherwise on purpose.
    # The layers' calls in a dry run are recorded only if the recording begins inside one.
    with dry_runs.as_dry_run(), compiled_model.record_training_flags(layers) as flags, user_code():
        dry_runs.dry_run(
            lambda x: context.model(x, training=True), forward_pass.tensors(context.batch.x)
        )
    return flags


def _kept_in_inference(context: CheckContext) -> set[int]:
    """Return the ids of the layers of inner models that are frozen, pretrained, or not trained by
    this step.
    """
    trained = {id(context.gradients.variables[place]) for place in context.gradients.connected}
    excused: set[int] = set()
    for part in context.layers:
        inner = introspection.sublayers(part)
        norms = [x for x in inner if isinstance(x, keras.layers.BatchNormalization) and x.built]
        pretrained = any(not x.trainable or snapshots.read(x.moving_mean).any() for x in norms)
        untrained = part.weights and not any(id(v) in trained for v in part.weights)
        if inner and (pretrained or untrained):
            excused.update(map(id, inner))
    return excused


def off_in_training(context: CheckContext) -> Iterator[Finding]:
    layers = [
        x
        for x in introspection.sublayers(context.model)
        if depends_on_training_flag(x) and x.trainable
    ]
    if not layers:
        return
    flags, excused = _training_flags(context, layers), _kept_in_inference(context)
    if off := [x for x in layers if flags.get(id(x)) is False and id(x) not in excused]:
        others = f" (and {len(off) - 1} more)" if len(off) > 1 else ""
        yield error(
            f"In the training step, {describe(off[0])} is called in inference mode{others}. So "
            "Dropout is off, and BatchNormalization learns no statistics.",
            "Declare call(self, x, training=None), and pass the flag on: layer(x, training="
            "training). In a train_step, call self(x, training=True). SafeModel does both.",
        )


@computed_once
def _varies(context: CheckContext) -> forward_pass.ForwardPass | None:
    """Return a second pass in inference, if other random numbers make it differ from the first."""
    context.inference_pass  # noqa: B018
    again = context.forward(context.batch.x, reseed=True)
    return (
        again
        if pass_comparison.max_output_difference(context.inference_pass, again, 1e-5)
        else None
    )


def require_repeatable(context: CheckContext) -> None:
    if context.inference_pass and _varies(context):
        raise NotRun("the model is random in inference")


def random_inference(context: CheckContext) -> Iterator[Finding]:
    first = context.inference_pass
    if (again := _varies(context)) is None:
        return
    call = pass_comparison.first_divergence(
        first, again, lambda a, b: pass_comparison.max_difference(a, b, 1e-5)
    )
    if call is not None and not call.x.any():
        return  # A layer that is given zeros draws its noise on purpose.
    if call is None or not introspection.is_library_layer(call.layer):
        # The user's layer may sample on purpose, as in a variational model or in Monte Carlo
        # dropout.
        sampled = first.has_added_losses or compiled_model.has_own_objective(context.model)
        if sampled or (
            call is not None and (call.inputs > 1 or depends_on_training_flag(call.layer))
        ):
            return
    yield warning(
        "Two predictions for one batch differ by "
        f"{pass_comparison.max_output_difference(first, again, 0):.2g}: "
        f"{pass_comparison.describe_call(call)} is random in inference.",
        "Unless that is meant, as in Monte Carlo dropout, remove training=True. Declare "
        "call(self, x, training=None), and be random only in training.",
    )


def _leading_rows(
    count: int, size: int, tolerance: float
) -> Callable[[np.ndarray, np.ndarray], float]:
    def differ(a: np.ndarray, b: np.ndarray) -> float:
        return (
            pass_comparison.max_difference(a[:count], b[:count], tolerance)
            if a.shape[:1] == (size,)
            else 0.0
        )

    return differ


def _rows_or_not_run(context: CheckContext) -> int:
    batch = context.batch
    if batch.size < 2 or not slicing.Batch(batch.x).is_aligned:
        raise NotRun("the batch has no rows to vary")
    require_repeatable(context)
    return batch.size


def _pairs_samples(context: CheckContext, size: int) -> bool:
    """Tell whether an output is a table of every sample against every other, as in retrieval."""
    if not any(y.shape[:2] == (size, size) for y in context.inference_pass.outputs):
        return False
    fewer = context.forward(slicing.rows(context.batch.x, slice(size - 1)))
    return any(y.shape[:2] == (size - 1, size - 1) for y in fewer.outputs)


def mixed_samples(context: CheckContext) -> Iterator[Finding]:
    size, first = _rows_or_not_run(context), context.inference_pass
    half = size // 2
    second = context.forward(slicing.rows(context.batch.x, [*range(half), *[0] * (size - half)]))
    differ = _leading_rows(half, size, pass_comparison.tolerance(context))
    change = max(map(differ, first.outputs, second.outputs))
    if change and not _pairs_samples(context, size):
        call = pass_comparison.first_divergence(first, second, differ)
        norm = call is not None and isinstance(call.layer, keras.layers.BatchNormalization)
        yield error(
            f"A sample's prediction changes by {change:.2g} with the other samples in its batch: "
            f"{pass_comparison.describe_call(call)} mixes them.",
            "Remove training=True, so that it uses its moving statistics in inference."
            if norm
            else "Look for a mean, softmax, transpose or reshape that takes in axis 0.",
        )


def batch_size(context: CheckContext) -> Iterator[Finding]:
    size, first = _rows_or_not_run(context), context.inference_pass
    if context.data.fixed_size or context.stateful_layers:
        return
    fix = (
        "Use ops.shape(x)[0] for the batch size, an axis in ops.squeeze, and safelayers.reshape "
        "or safelayers.flatten in place of a reshape."
    )
    try:
        alone = context.forward(slicing.rows(context.batch.x, [0]))
    except UserCodeError as stopped:
        reason = summarize_error(stopped.failure)
        yield error(f"The model takes a batch size of {size}, but not of 1. {reason}", fix)
        return
    differ = _leading_rows(1, size, 10 * pass_comparison.tolerance(context))
    pairs = zip(first.outputs, alone.outputs, strict=True)
    change = pass_comparison.beyond_rounding(
        context, (differ(a, np.atleast_1d(b)) for a, b in pairs)
    )
    if change and not context.found("mixed_samples") and not _pairs_samples(context, size):
        how = "has another shape" if math.isinf(change) else f"changes by {change:.2g}"
        where = pass_comparison.describe_call(
            pass_comparison.first_divergence(first, alone, lambda a, b: differ(a, np.atleast_1d(b)))
        )
        yield error(f"At a batch size of 1, not {size}, a prediction {how}, from {where} on.", fix)
    elif context.first_step.failure is None and (cause := _fails_on_a_short_batch(context)):
        yield error(
            "The step needs a fixed batch size, so a short last batch fails. "
            f"{summarize_error(cause)}",
            fix,
        )


def _fails_on_a_short_batch(context: CheckContext) -> Exception | None:
    scored_outputs, batch = context.known_scored_outputs, context.batch
    by_hand = any(scored.is_custom for scored in scored_outputs) or compiled_model.has_own_layers(
        context.model
    )
    if not scored_outputs or not by_hand:
        return None
    try:
        compiled_model.trace_open_batch(context.model, batch.x, batch.y)
        for scored in scored_outputs:
            if scored.is_custom and len(scored.values) == batch.size > 3:
                scored.first_rows(3).score(scored.values[:3])
    except UserCodeError as stopped:
        return stopped.failure
    return None


@user_code()
def _reloaded(model: KerasModel) -> KerasModel:
    classes = {type(x).__name__: type(x) for x in introspection.layers_in(model)}
    own = {name: cls for name, cls in classes.items() if introspection.is_custom(cls)}
    with tempfile.TemporaryDirectory() as folder, check_support.tensorflow_left_alone():
        path = str(pathlib.Path(folder, "model.keras"))
        model.save(path)
        # `safe_mode` guards against the files of others, and this one was written a moment ago.
        return keras.models.load_model(path, own, compile=False, safe_mode=False)


def reload(context: CheckContext) -> Iterator[Finding]:
    model, x = context.model, context.batch.x
    if sum(math.prod(weight.shape) for weight in model.weights) > _MAX_SAVED_WEIGHTS:
        raise NotRun("the model is too large to save in seconds")
    require_repeatable(context)
    fix = "Return every constructor argument from get_config, and make all state with add_weight."
    can_train = not context.first_steps[-1].has_failed and not context.found("learning_rate")
    with context.rolled_back():
        if can_train:  # After a step, no weight is as a new model would have it.
            context.step(context.batch)
        for layer in context.stateful_layers:  # No file holds the states of these layers.
            layer.reset_states()
        before = context.forward(x)
        context.clock.require_time()
        try:
            loaded_model = _reloaded(model)
            with user_code():  # tf_keras raises if the loaded model is not built.
                loaded = len(loaded_model.weights)
            if loaded < len(model.weights):
                fix = "Build every sublayer in build(), or remove build(): their weights are lost."
            after = forward_pass.ForwardRunner(loaded_model)(x)
        except UserCodeError as stopped:
            failure = stopped.failure
            own = [x for x in [model, *context.layers] if introspection.is_custom(type(x))]
            if not own or any("get_config" not in vars(type(x)) for x in own):
                raise NotRun("the model was not written to be saved and loaded") from failure
            yield warning(f"The model cannot be saved and loaded. {summarize_error(failure)}", fix)
            return
    tolerance = pass_comparison.tolerance(context)
    if change := pass_comparison.max_output_difference(before, after, tolerance):
        call = pass_comparison.first_divergence(
            before, after, lambda a, b: pass_comparison.max_difference(a, b, tolerance)
        )
        yield error(
            f"After saving and reloading, predictions differ by {change:.2g}, from "
            f"{pass_comparison.describe_call(call)} on.",
            fix,
        )
