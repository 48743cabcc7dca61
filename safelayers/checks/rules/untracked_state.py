"""These rules find what should change from step to step, and never will: noise, and weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import compiled_model, forward_pass, pass_comparison, random_draws
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import describe
from safelayers.checks.report import Finding, warning
from safelayers.frameworks import check_support, dtype_of, keras, patch_attributes
from safelayers.guarding import snapshots, traced_values
from safelayers.guarding.step_references import StepReferences
from safelayers.inputs import stream_state

_USE_A_GENERATOR = (
    "Set self.seeds = keras.random.SeedGenerator() in a layer's __init__, and draw with "
    "keras.random.normal(shape, seed=self.seeds)."
)


def repeated_noise(context: CheckContext) -> Iterator[Finding]:
    context.require_a_step()
    if not (draws := context.draws):
        return
    with random_draws.recorded(context.model) as again:
        context.step_from_start(context.batch)
    if traced_values.is_traced(context.model):
        # The second step is not traced, so whatever it draws comes from a call back to Python.
        draws = [draw for draw in draws if draw.seed is not None or not again]
    else:
        draws = [draw for draw in draws if draw.seed is not None and draw in again]
    if not draws:
        return
    draw, cause = draws[0], f"with seed={draws[0].seed}"
    if draw.seed is None:
        cause = "from NumPy or Python, which run only while the step is traced"
    place = "The step" if draw.layer is None else f"In the step, {describe(draw.layer)}"
    yield warning(
        f"{place} draws random numbers {cause}. So every step gets the very same noise.",
        _USE_A_GENERATOR,
    )


def _candidates(context: CheckContext) -> list[tuple[list[Any], str, bool]]:
    """List the groups of trainable weights that the step names and the model does not own.

    Each has its description, and tells whether it is a whole model.
    """
    model, references = context.model, StepReferences(context.model)
    groups = [([v], f"The variable in {x.description}", False) for v, x in references.variables]
    for layer, place in references.layers:
        description = f"The {describe(layer)} in {place.description}"
        if layer.built:
            groups.append((layer.trainable_weights, description, isinstance(layer, keras.Model)))
    for name, parameter in check_support.bare_parameters(model):
        groups.append(([parameter], f"The torch parameter `{name}`", False))
    # A variable that a callback holds is the callback's to change.
    held = stream_state.reachable(*context.config.plan.callbacks)
    known = set(map(id, [*model.variables, *check_support.inner_variables(model), *held]))

    def is_untracked(variable: Any) -> bool:
        return id(variable) not in known and variable.trainable and "float" in dtype_of(variable)

    filtered = [(list(filter(is_untracked, x)), text, is_model) for x, text, is_model in groups]
    return [group for group in filtered if group[0]]


@contextlib.contextmanager
def _perturbed(context: CheckContext, weights: list[Any]) -> Iterator[None]:
    restore, generator = context.values.keep(weights), np.random.default_rng(0)
    try:
        for weight in weights:
            value = context.values.of(weight)
            weight.assign((value + generator.normal(0.1, 0.1, value.shape)).astype(value.dtype))
        yield
    finally:
        restore()


def _is_used(context: CheckContext, weights: list[Any], by_outputs: bool) -> bool:
    """Tell whether other values of these weights give other outputs, or else another loss."""
    context.clock.require_time()
    with _perturbed(context, weights):
        # A trace may have kept the old values, so each of these is made anew.
        moved = forward_pass.ForwardRunner(context.model, record=False)(context.batch.x)
        if pass_comparison.max_output_difference(context.inference_pass, moved, 1e-5):
            return True
        if by_outputs:
            return False
        with patch_attributes(context.model, **compiled_model.untraced(context.model)):
            loss = context.step_from_start(context.batch).loss
    return abs(loss - context.first_step.loss) > 1e-4 * abs(loss)


def untracked_weights(context: CheckContext) -> Iterator[Finding]:
    context.inference_pass  # noqa: B018
    for weights, description, is_model in _candidates(context):
        context.require_a_step()
        with contextlib.ExitStack() as scopes:
            scopes.callback(context.values.keep(weights))
            before = list(map(snapshots.read, weights))
            context.step_from_start(context.batch)
            is_trained = not all(map(np.array_equal, map(snapshots.read, weights), before))
        # A whole model that only the loss uses is a teacher or a critic, and is meant to stay.
        if not is_trained and _is_used(context, weights, by_outputs=is_model):
            yield warning(
                f"{description} is trainable and changes the result, but is not among the model's "
                "weights. So it will never be trained, nor saved.",
                "Make a weight with self.add_weight, and keep a layer as an attribute of the model "
                "or of a layer. If it is meant to stay as it is, set trainable=False.",
            )
            return
