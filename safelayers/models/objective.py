"""This module sums and logs a SafeModel's loss: the terms of `compute_step`, and the penalties.

Penalties are the regularisers and the `add_loss` terms.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasMetric,
    KerasModel,
    KerasVariable,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
    to_numpy,
    tree,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, finite_checks, replicas
from safelayers.guarding.context import ComputeStepCall
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.models import mask_gradients, penalty_reads, training_flag
from safelayers.models.loss_terms import scalar_terms
from safelayers.models.mask_analysis import floats
from safelayers.models.model_spec import ModelSpec


def total_loss(
    model: KerasModel,
    x: Any,
    y: Any,
    sample_weight: Any,
    training: bool,
    anchor: Tensor | None = None,
    tracked: bool = True,
) -> tuple[Tensor, Any]:
    """Run `compute_step`, and return this replica's part of the whole loss, and the predictions.

    Args:
        anchor: A test step is differentiated by this tensor, if it has lost masks to test.
        tracked: Whether to add the loss to its mean in the logs. JAX's own step does that itself.
    """
    own_size = ops.cast(finite_checks.batch_size(x), "float32")
    size = replicas.total(own_size)
    share = None if replicas.count() == 1 else ops.divide_no_nan(own_size, size)
    step = None if dry_runs.in_dry_run() else context.current().step
    if step is not None:
        step.checks_own_loss = True
    if training and (hand_written := training_flag.hand_written_step(model)):
        training_flag.note_own_flag(hand_written)

    internals.clear_losses(model)
    has_stock_step = not introspection.overrides(model, "compute_step")
    call = ComputeStepCall(model, x, sample_weight, training, adds_own_penalties=has_stock_step)
    with (
        mask_gradients.checking(model, training, None if anchor is None else [anchor]),
        training_flag.phase(training),
        contextlib.nullcontext() if has_stock_step else penalty_reads.noting(model),
        context.updated(compute_step=call, replica_share=share, is_compiled_loss=False),
    ):
        result = native.with_autograph(model.compute_step)(x, y, sample_weight, training)
    terms, y_pred = scalar_terms(result, x, sample_weight)
    minimizes = bool(ModelSpec.of(model).minimized or call.used_optimizers)
    y_pred = tree.map_structure(native.primal, y_pred) if minimizes else y_pred
    if training and isinstance(model.optimizer, OptimizerDict):
        _require_all_used(model.optimizer.keys(), call.used_optimizers)
    if y_pred is None and internals.has_compiled_metrics(model):
        raise SafeLayersError(
            "compute_step returned None for the predictions, but the model was compiled with "
            "metrics. Return what they should score, or compile without them.",
            "invalid_step",
        )

    if not (call.adds_own_penalties or minimizes):
        penalty_reads.refuse_repeated(model)

    parts = {name: replicas.part(term, share) for name, term in terms.items()}
    for name, part in parts.items():
        if name is not None:
            _track_term(model, name, replicas.total(ops.stop_gradient(part)), size, training)
            if step is not None:
                finite_checks.check_loss(step, part, f"The loss term {name!r}")
    penalties = [
        replicas.part(ops.sum(ops.cast(penalty, keras.backend.floatx())), share)
        for penalty in ([] if call.adds_own_penalties or minimizes else model.losses)
    ]
    loss = functools.reduce(operator.add, [*parts.values(), *penalties])
    if step is not None:
        finite_checks.check_loss(step, loss)
        if step.choose_loss is not None:
            loss = step.choose_loss(parts, penalties, loss)
    if tracked:
        total = replicas.total(ops.stop_gradient(loss))
        if (tracker := internals.loss_tracker(model)) is None:
            _track_term(model, "loss", total, size, training)
        else:
            tracker.update_state(total, sample_weight=size)
    return loss, y_pred


def _require_all_used(keys: list[str], used: set[str | None]) -> None:
    if unused := [key for key in keys if key not in used]:
        raise SafeLayersError(
            f"The model was compiled with the optimizer {unused[0]!r}, but its step never uses it. "
            f"In compute_step, call self.minimize(loss, weights, {unused[0]!r}); or leave it out.",
            "invalid_step",
        )


def run_compute_loss(
    model: KerasModel, compute_loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Run a SafeModel's `compute_loss`, ours or an override, with the meaning it has in Keras."""
    call = context.compute_step_of(model)
    if call is None or call.in_compute_loss:
        return training_flag.as_in_keras(compute_loss, *args, **kwargs)
    is_stock = not introspection.overrides(model, "compute_loss")
    call.adds_own_penalties |= not is_stock
    hides_penalties = is_stock and introspection.overrides(model, "compute_step")
    with (
        patch_attributes(call, in_compute_loss=True, hides_penalties=hides_penalties),
        context.updated(is_compiled_loss=True),
    ):
        loss = training_flag.as_in_keras(compute_loss, *args, **kwargs)
    if (scored := context.current().scored_tensors) is not None and not is_stock:
        scored += floats([args, kwargs])
    # Keras has divided this among the replicas, but `total_loss` does that for all terms alike.
    return loss if replicas.keras_divisor() == 1 else loss * replicas.keras_divisor()


def require_loss_and_labels(model: KerasModel, y: Any) -> None:
    if model.loss and y is None:
        raise SafeLayersError(
            "The model has a compiled loss, but got no labels. Pass y, or batches of (x, y); "
            "an autoencoder takes fit(x, x).",
            "unreadable_data",
        )
    # With no labels, a step of the user's own may be calling ours only for its predictions.
    if not model.loss and (y is not None or not introspection.overrides(model, "compute_step")):
        raise SafeLayersError(
            "The model has no loss. Pass one to compile, call add_loss, or return a loss of "
            "your own from compute_step.",
            "not_compiled",
        )


def assigned_variables(model: KerasModel, training: bool) -> list[KerasVariable]:
    """Return the model's variables that a `compute_step` of the user's may write to."""
    if not introspection.overrides(model, "compute_step"):
        return []
    phase = ModelSpec.of(model).phases.get(training)
    return list(model.variables) if phase is None or phase.assigned is None else phase.assigned


@contextlib.contextmanager
def losses_and_metrics_scope(model: KerasModel) -> Iterator[None]:
    """Surround a step, for the sake of the losses and the metrics that it calls."""
    with contextlib.ExitStack() as scopes:
        if introspection.overrides(model, "compute_step"):
            scopes.enter_context(training_flag.own_scores_exempt(model))
        if trackers := internals.output_trackers(model):
            scopes.enter_context(wrap_method(trackers, _weighted_by_rows, "update_state"))
        yield


def _weighted_by_rows(
    _: KerasMetric, update: Callable[..., Any], value: Tensor, sample_weight: Any = None
) -> Any:
    """Weigh an output's logged loss by the real batch size. Keras 3's static one may be None."""
    if sample_weight is None and (step := context.current().step) is not None:
        sample_weight = finite_checks.batch_size(step.data)
    return update(value, sample_weight=sample_weight)


def _track_term(model: KerasModel, name: str, value: Tensor, size: Tensor, training: bool) -> None:
    spec = ModelSpec.of(model)
    if name not in spec.term_trackers:
        spec.term_trackers[name] = keras.metrics.Mean(name="term", dtype="float32")
    if not dry_runs.in_dry_run():  # A hand-written step may never compute this term.
        spec.term_names.setdefault(training, set()).add(name)
        spec.term_trackers[name].update_state(value, sample_weight=size)


def with_terms(model: KerasModel, logs: dict[str, Any]) -> dict[str, Any]:
    """Return Keras's logs with the means of the terms that the present phase has."""
    spec = ModelSpec.of(model)
    trackers = spec.term_trackers
    if dry_runs.in_dry_run():
        names = set(trackers)
    elif (step := context.current().step) is not None:
        names = spec.term_names.get(step.training, set())
    else:
        names = {name for name, tracker in trackers.items() if to_numpy(tracker.count * 1)}
    if taken := names & logs.keys() - {"loss"}:
        raise SafeLayersError(
            f"compute_step returned the term {min(taken)!r}, but a metric has that name. "
            "Rename one of them.",
            "invalid_step",
        )
    return logs | {name: tracker.result() for name, tracker in trackers.items() if name in names}
