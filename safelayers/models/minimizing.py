"""This module implements `SafeModel.minimize`, for steps with several updates and optimizers."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
)
from safelayers.guarding import context, dry_runs, finite_checks, replicas
from safelayers.guarding.context import ComputeStepCall
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.guarding.step import Step
from safelayers.models import penalty_reads
from safelayers.models.loss_terms import as_scalar
from safelayers.models.model_spec import ModelSpec

_EXAMPLE = 'self.minimize(lambda: self.critic_loss(x), self.critic, "critic")'

# The weights that are passed to `minimize` fall into parts, each with a name for messages.
_Parts = list[tuple[str, list[KerasVariable]]]


def may_minimize(model: KerasModel) -> bool:
    overrides = introspection.overrides
    return overrides(model, "compute_step") and not overrides(model, "train_step")


def minimize(model: KerasModel, loss: Callable[[], Tensor], weights: Any, key: Any) -> Tensor:
    """Do what `SafeModel.minimize` describes."""
    call = context.compute_step_of(model)
    if call is None or call.in_minimize or not callable(loss) or ops.is_tensor(loss):
        raise SafeLayersError(
            "minimize is called from compute_step itself, with a function that computes the "
            f"loss: {_EXAMPLE}",
            "invalid_step",
        )
    key, optimizer = _optimizer_named(model, key)
    what = "the loss of minimize" + ("" if key is None else f" for {key!r}")

    def value() -> Tensor:
        with patch_attributes(call, in_minimize=True):
            return as_scalar(loss(), what, call.x, call.sample_weight)

    step = context.current().step
    call.used_optimizers.add(key)
    if not call.training or dry_runs.in_dry_run() or step is None:
        result = value()
        if call.training:
            _tie_to_optimizer(model, key, _parts(model, weights))
        return result
    if not all(getattr(part, "built", True) for part in _listed(weights)):
        dry_runs.dry_run(value)
    parts = _parts(model, weights)
    tied = _tie_to_optimizer(model, key, parts)
    if native.has_stateless_steps and not internals.is_built(optimizer):
        raise SafeLayersError(
            "compute_step did not call minimize in its dry run, which on JAX must show each "
            "optimizer its weights before the first step. Call it in every step.",
            "invalid_step",
        )
    if native.current_trace() is not step.log.trace:
        raise SafeLayersError(
            "minimize was called inside a loop or a branch of ops, or inside a gradient, where "
            "it cannot change the weights. Call it from compute_step; a Python loop will do.",
            "invalid_step",
        )
    return _update(step, call, value, what, parts, tied, optimizer)


def _update(
    step: Step,
    call: ComputeStepCall,
    value: Callable[[], Tensor],
    what: str,
    parts: _Parts,
    weights: list[KerasVariable],
    optimizer: KerasOptimizer,
) -> Tensor:
    model, share = call.model, context.current().replica_share

    def scaled(terms: list[Tensor]) -> Tensor:
        total = sum(ops.sum(ops.cast(term, keras.backend.floatx())) for term in terms)
        return native.scaled(optimizer, replicas.part(total, share))

    def objective() -> tuple[Tensor, Tensor]:
        internals.clear_losses(model)
        call.adds_own_penalties = False
        with context.updated(gradient_anchor=native.read(weights[-1])):
            result = value()
        finite_checks.check_loss(step, replicas.part(result, share), _capital(what))
        if not call.adds_own_penalties:
            penalty_reads.refuse_repeated(model, weights)
        layers = [] if call.adds_own_penalties else introspection.layers_in(model)
        added = [term for layer in layers for term in internals.added_losses(layer)]
        for term in added:
            finite_checks.check_loss(
                step, replicas.part(term, share), f"An add_loss term in {what}"
            )
        return scaled([result, *added]), result

    gradients, result = native.gradients(objective, weights)
    reached = {id(w) for w, g in zip(weights, gradients, strict=True) if g is not None}
    for name, own in parts:
        if not reached & set(map(id, own)):
            raise SafeLayersError(
                f"{_capital(what)} does not depend on {name}. Compute it from those weights "
                "inside the function, with no stop_gradient or argmax on the way: what is "
                "computed before minimize is a constant. Or leave them out.",
                "invalid_step",
            )
    # The regularisers come apart from the loss, since they would make any weight seem connected.
    if not call.adds_own_penalties and internals.regularisers(model, weights):
        more, _ = native.gradients(
            lambda: (scaled(internals.regularisers(model, weights)), None), weights
        )
        gradients = list(map(_added, gradients, more))
    if not native.adds_up_gradients:
        gradients = [g if g is None else replicas.total(g) for g in gradients]
    internals.build_optimizer(optimizer, weights)
    with warnings.catch_warnings():
        # A part of a layer may well be unused, as a critic's last bias is in a penalty.
        warnings.filterwarnings("ignore", "Gradients do not exist")
        native.apply(optimizer, gradients, weights)
    return ops.stop_gradient(result)


def _optimizer_named(model: KerasModel, key: Any) -> tuple[str | None, KerasOptimizer]:
    optimizer = model.optimizer
    if not isinstance(optimizer, OptimizerDict):
        if key is None:
            return None, optimizer
        raise SafeLayersError(
            f"minimize got optimizer={key!r}, but the model was compiled with one optimizer. "
            f"Leave that argument out, or compile with a dict: compile({{{key!r}: Adam()}})",
            "invalid_step",
        )
    key = optimizer.keys()[0] if key is None and len(optimizer.keys()) == 1 else key
    if not isinstance(key, str) or key not in optimizer.members:
        raise SafeLayersError(
            f"minimize got optimizer={key!r}, but the model was compiled with the optimizers "
            f"{optimizer.keys()}. Pass one of those keys.",
            "invalid_step",
        )
    return key, optimizer.members[key]


def _tie_to_optimizer(model: KerasModel, key: str | None, parts: _Parts) -> list[KerasVariable]:
    """Note that an optimizer trains these weights, and return them in the model's order."""
    minimized, wanted = ModelSpec.of(model).minimized, {id(w) for _, own in parts for w in own}
    if key not in minimized:
        minimized[key] = [w for w in model.trainable_variables if id(w) in wanted]
    if {id(w) for w in minimized[key]} != wanted:
        raise SafeLayersError(
            f"minimize gave {'the optimizer' if key is None else f'the optimizer {key!r}'} "
            f"another set of weights than before: {', '.join(name for name, _ in parts)}. An "
            "optimizer keeps state for one set. Compile with a dict that has one for each; "
            "after a change to `trainable`, compile again.",
            "invalid_step",
        )
    return minimized[key]


def build_optimizers(model: KerasModel) -> None:
    minimized = ModelSpec.of(model).minimized
    for key, weights in minimized.items():
        internals.build_optimizer(_optimizer_named(model, key)[1], weights)
    if not minimized and model.optimizer is not None:
        internals.build_optimizer(model.optimizer, model.trainable_variables)


def finalize_averages(
    model: KerasModel, finalize: Callable[[list[KerasVariable]], None], weights: list[KerasVariable]
) -> None:
    """Put each optimizer's moving average into its own weights. Keras would pass it all of them."""
    minimized = ModelSpec.of(model).minimized
    if not minimized:
        finalize(weights)
    elif not isinstance(model.optimizer, OptimizerDict):
        finalize(internals.optimized(model.optimizer) or minimized[None])
    else:
        for key, own in minimized.items():
            member = _optimizer_named(model, key)[1]
            if hasattr(member, "finalize_variable_values"):  # tf_keras's older ones have none.
                member.finalize_variable_values(own)


def with_loss_scales(optimizers: OptimizerDict) -> OptimizerDict:
    scaler = keras.mixed_precision.LossScaleOptimizer
    return OptimizerDict(
        {k: x if isinstance(x, scaler) else scaler(x) for k, x in optimizers.items()}
    )


def optimizer_dict(given: Mapping[Any, Any]) -> OptimizerDict:
    """Check the dict that `compile` was given, and make one optimizer of it."""
    members = {key: keras.optimizers.get(value) for key, value in given.items()}
    if not members or not all(isinstance(key, str) for key in members) or None in members.values():
        raise SafeLayersError(
            f"compile got the dict {given!r:.200}. Give each optimizer a name: "
            '{"critic": Adam(1e-4), "maker": Adam(2e-4)}',
            "invalid_argument",
        )
    if len(set(map(id, members.values()))) < len(members):
        raise SafeLayersError(
            f"compile got one optimizer under several of the keys {list(members)}, but an "
            "optimizer keeps state for one set of weights. Make one for each key.",
            "invalid_argument",
        )
    return OptimizerDict(members)


def _listed(weights: Any) -> list[Any]:
    return list(weights) if isinstance(weights, list | tuple) else [weights]


def _parts(model: KerasModel, weights: Any) -> _Parts:
    """Group the weights that `minimize` got by layer, and return each group with its name."""
    layers = [x for x in _listed(weights) if isinstance(x, keras.layers.Layer)]
    loose = {id(x): x for x in _listed(weights) if not isinstance(x, keras.layers.Layer)}
    parts = [(f"layer '{layer.name}'", layer.trainable_variables) for layer in layers]
    for layer in introspection.layers_in(model) if loose else ():
        own = [loose.pop(id(v)) for v in internals.own_variables(layer) if id(v) in loose]
        parts += [(f"the variables {', '.join(map(internals.variable_name, own))}", own)] * bool(
            own
        )
    parts += [(f"{x!r:.80}", [x]) for x in loose.values()]
    known = set(map(id, model.trainable_variables))
    for name, own in parts:
        if not known.issuperset(map(id, own)):
            raise SafeLayersError(
                f"minimize got {name}, which the model does not train. Pass layers or trainable "
                "variables that are attributes of the model.",
                "invalid_step",
            )
    if not any(own for _, own in parts):
        raise SafeLayersError(
            "minimize got no trainable weights. Pass layers that the loss calls, and leave them "
            "trainable: only those that are passed get updated, so there is no need to freeze.",
            "invalid_step",
        )
    return [(name, own) for name, own in parts if own]


def _added(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return ops.convert_to_tensor(a, sparse=False) + b


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
