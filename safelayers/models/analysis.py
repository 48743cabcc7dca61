"""A SafeModel makes a dry run of each phase, once for each `compile`.

It builds layers, metrics and optimizers, and shows the heads of the outputs, the places where masks
are lost, and the variables that the step writes to.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasModel,
    internals,
    introspection,
    is_concrete,
    is_dense,
    keras,
    native,
    to_tensor,
    tree,
)
from safelayers.guarding import context, dry_runs, replicas, updates
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.guarding.step import Step
from safelayers.models import batch_checks, mask_analysis, minimizing, objective
from safelayers.models.model_spec import ModelSpec, PhaseSpec
from safelayers.reading import outputs
from safelayers.reading.head_inference import Kind


def is_analyzed(model: KerasModel) -> bool:
    return [phase.has_failed for phase in ModelSpec.of(model).phases.values()] == [False, False]


def analyze(model: KerasModel, first_batch: Callable[[], Any]) -> ModelSpec:
    """Analyse both phases unless that has been done, and build the optimizers."""
    if not is_analyzed(model):
        batch = first_batch()
        analyze_phase(model, batch, False, retry=True)
        # A fault of training alone is not for `evaluate` to raise. The training step will meet it.
        with contextlib.suppress(SafeLayersError):
            analyze_phase(model, batch, True, retry=True)
    # After a first step that failed there may be no weights yet for an optimizer.
    if model.built or all(layer.built for layer in introspection.sublayers(model)):
        minimizing.build_optimizers(model)
    return ModelSpec.of(model)


def analyze_phase(model: KerasModel, batch: Any, training: bool, retry: bool = False) -> PhaseSpec:
    """Analyse one phase on placeholders, or on the batch itself if its code needs real values.

    With `retry`, an analysis that has failed is made again, since its batch may have been wrong.
    """
    phases = ModelSpec.of(model).phases
    if training in phases and not (retry and phases[training].has_failed):
        return phases[training]
    is_hand_written = introspection.overrides(model, "train_step")
    batch_checks.check_batch(batch_checks.declared_inputs(model), batch)
    phase, failure = _attempt(model, training, batch, on_values=False)
    # A hand-written step need not suit our objective. Only its forward pass is of interest.
    is_needed = not is_hand_written or (phase.why_masks_are_unknown and training not in phases)
    may_need_values = failure is not None and not isinstance(failure, SafeLayersError)
    if may_need_values and is_needed and _has_values(batch):
        phase, failure = _attempt(model, training, batch, on_values=True)
    if isinstance(failure, SafeLayersError) and not is_hand_written:
        raise failure
    if failure is None and type(model).build is keras.Model.build:
        model.built = True  # This holds even if the step calls only the model's layers.
    phases[training] = phase
    return phase


def _attempt(
    model: KerasModel, training: bool, batch: Any, on_values: bool
) -> tuple[PhaseSpec, Exception | None]:
    """Make the dry run of one phase, and make it again if it has built the model."""

    def dry_run() -> tuple[PhaseSpec, Exception | None]:
        run = functools.partial(_run_phase, model, training, on_values)
        if on_values:
            tensors = tree.map_structure(lambda x: x if x is None else to_tensor(x), batch)
            return dry_runs.dry_run_on_values(run, model, tensors)
        return dry_runs.dry_run(run, batch)

    was_built = all(layer.built for layer in introspection.layers_in(model))
    with warnings.catch_warnings():
        # Layers that `call` does not use, such as a teacher, are built later in this step.
        warnings.filterwarnings("ignore", "(?s).*it looks like it has unbuilt state")
        phase, failure = dry_run()
        may_differ = not was_built and (on_values or _may_differ_once_built(model, phase))
        return dry_run() if failure is None and may_differ else (phase, failure)


def _may_differ_once_built(model: KerasModel, phase: PhaseSpec) -> bool:
    """Return whether a dry run that built the model must be repeated.

    Building calls some layers twice, and has placeholders in the place of the new weights.
    """
    has_unknown_head = any(head.kind is Kind.UNKNOWN for head in phase.heads.values())
    return bool(phase.lost_masks) or has_unknown_head or minimizing.may_minimize(model)


def _has_values(batch: Any) -> bool:
    return all(x is None or (is_dense(x) and is_concrete(x)) for x in tree.flatten(batch))


def _run_phase(
    model: KerasModel, training: bool, on_values: bool, batch: Any
) -> tuple[PhaseSpec, Exception | None]:
    """Run a step with no update, inside a dry run. Return what it showed, and what it raised."""
    phase, masks = PhaseSpec(), mask_analysis.MaskAnalysis()
    finished_passes: list[LayerCall] = []

    def note_pass(call: LayerCall) -> Any:
        result = call.run()
        finished_passes.append(call)
        return result

    def step() -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        with (
            record_calls(introspection.user_layers(model), masks.on_call),
            record_calls([model], note_pass),
            context.updated(scored_tensors=masks.scored),
            objective.losses_and_metrics_scope(model),
        ):
            _, y_pred = objective.total_loss(model, x, y, sample_weight, training)
        masks.outputs = mask_analysis.floats(y_pred)
        model.compute_metrics(x, y, y_pred, sample_weight)

    with (
        outputs.with_known_heads(outputs.HeadsByOutput(phase.heads, recording=True)),
        ModelSpec.of(model).compile_checks.checking(training),
    ):
        failure = dry_runs.failure_of(step)
    phase.lost_masks = masks.lost_masks()
    phase.why_masks_are_unknown = masks.gap() if on_values else None
    if failure is None:
        phase.assigned = internals.assigned(model)
        built_in = list(filter(introspection.is_built_in, introspection.layers_in(model)))
        statistics = set(map(id, updates.statistics(built_in)))
        floats = (v for v in phase.assigned if "float" in str(v.dtype))
        phase.overwritten = [v for v in floats if id(v) not in statistics]
        return phase, None
    phase.heads, phase.has_failed = {}, True
    has_call = type(model).call is not keras.Model.call
    if not introspection.overrides(model, "train_step") or (has_call and not finished_passes):
        reason = f"{type(failure).__name__}: {failure}"
        phase.why_masks_are_unknown = f"a dry run of its step has failed ({reason:.300})"
    return phase, failure


@contextlib.contextmanager
def step_scope(step: Step) -> Iterator[None]:
    """Surround each of a SafeModel's steps of training or testing, a hand-written one too."""
    model, spec = step.model, ModelSpec.of(step.model)
    is_eager = step.log.trace is None
    if is_eager or _must_analyze_in_trace(model):
        analyze_phase(model, step.data, step.training, retry=not is_eager)
    if not is_eager:
        batch_checks.check_batch(batch_checks.declared_inputs(model), step.data)
    phase = spec.phases.get(step.training) or PhaseSpec()
    heads = phase.heads if is_eager else {}
    with contextlib.ExitStack() as scopes:
        enter = scopes.enter_context
        enter(objective.losses_and_metrics_scope(model))
        # A test step's writes are seen as they happen, unless replicas make them in another thread.
        if not native.has_stateless_steps and (step.training or replicas.count() > 1):
            step.backup.keep(objective.assigned_variables(model, step.training))
        if step.training and is_eager and phase.overwritten:
            enter(native.writable(phase.overwritten))
        enter(spec.compile_checks.checking(step.training))
        if not step.is_hand_written:
            enter(outputs.with_known_heads(outputs.HeadsByOutput(heads)))
        if any(head.loose for head in heads.values()):
            enter(outputs.carry_logits())
        if phase.why_masks_are_unknown and model.check_masks and not spec.has_warned_of_masks:
            enter(_warning_if_masked(model, spec, phase.why_masks_are_unknown))
        yield


def _must_analyze_in_trace(model: KerasModel) -> bool:
    """Return whether a traced step must begin with the dry run, which `fit` omits on TensorFlow."""
    if not native.is_tensorflow:
        return False
    is_unbuilt = not all(layer.built for layer in introspection.layers_in(model))
    may_have_masks = any(map(mask_analysis.may_make_mask, introspection.user_layers(model)))
    return is_unbuilt or (model.check_masks and may_have_masks) or minimizing.may_minimize(model)


@contextlib.contextmanager
def _warning_if_masked(model: KerasModel, spec: ModelSpec, reason: str) -> Iterator[None]:
    """Say that the test of lost masks is off, if the step succeeds and turns out to have masks."""
    masks, results = mask_analysis.MaskCache(), []

    def on_call(call: LayerCall) -> Any:
        masks.note([call.args, call.kwargs])
        results.append(call.run())
        return results[-1]

    with record_calls(introspection.user_layers(model), on_call):
        yield
    if any(masks.of(y) is not None for y in mask_analysis.floats(results)):
        warnings.warn(
            f"The test of lost masks is off for the model {model.name!r}, wholly or in part, since "
            f"{reason}. All other checks are on. Pass check_masks=False to accept that.",
            stacklevel=2,
        )
        spec.has_warned_of_masks = True
