"""Steps with several updates: `minimize`, and the optimizers that it chooses among."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Tensor,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
    tree,
)
from safelayers.guarding import dry_runs, faults, replicas
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.guarding.step import StartAgain
from safelayers.models import mask_gradients
from safelayers.models.loss_terms import as_scalar
from safelayers.models.objective import Objective, Stepping

_EXAMPLE = 'self.minimize(lambda: self.critic_loss(x), self.critic, "critic")'


class Minimizing(Objective):
    optimizer: Any

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        """As in Keras, but `optimizer` may be a dict of optimizers for `minimize`."""
        if isinstance(optimizer, Mapping) and "class_name" not in optimizer:
            optimizer = OptimizerDict(_members(optimizer))
        super().compile(optimizer, *args, **kwargs)
        if isinstance(optimizer, OptimizerDict) and self.optimizer is not optimizer:
            # Keras has given the whole a loss scale. Each needs its own.
            scaler = keras.mixed_precision.LossScaleOptimizer
            members = {k: x if isinstance(x, scaler) else scaler(x) for k, x in optimizer.items()}
            self.optimizer = OptimizerDict(members)

    def get_compile_config(self) -> Any:
        config, updated = super().get_compile_config(), self._safe_compiled().updated
        places = {id(v): place for place, v in enumerate(self.variables)}
        rows = [[key, [places[id(w)] for w in weights]] for key, weights in updated.items()]
        return {**config, "minimized": rows} if rows else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not Minimizing.compile:
            super().compile_from_config(config)  # Keras says that it cannot
            return
        arguments = {key: value for key, value in config.items() if key != "minimized"}
        self.compile(**keras.saving.deserialize_keras_object(arguments))
        if self.built:
            variables = self.variables
            for key, places in config.get("minimized", []):
                self._safe_compiled().updated[key] = [variables[place] for place in places]
            self._safe_build_optimizers()

    def minimize(self, loss: Callable[[], Tensor], weights: Any, optimizer: Any = None) -> Tensor:
        """Inside `compute_step`: update `weights` at once to lower `loss()`, and return its value.

        The update also counts the regularisers of these weights, and the `add_loss` terms made
        inside `loss`. A step that calls this gets no other update. `evaluate` only computes.

        Args:
            loss: A function with no arguments. It gives a scalar, or a value for each sample.
            weights: A layer, or a list of layers or variables.
            optimizer: A key of the dict that `compile` was given, if it was given one.
        """
        stepping = self._safe_own_stepping()
        if stepping is None or stepping.minimizing or not callable(loss) or ops.is_tensor(loss):
            raise SafeLayersError(
                "minimize is called from compute_step itself, with a function that computes the "
                f"loss: {_EXAMPLE}"
            )
        key, chosen = self._safe_optimizer_named(optimizer)
        what = "the loss of minimize" + ("" if key is None else f" for {key!r}")

        def value() -> Tensor:
            with patch_attributes(stepping, minimizing=True):
                return as_scalar(loss(), what, stepping.x, stepping.sample_weight)

        step, state = faults.running.get(), self._safe_compiled()
        stepping.used.add(key)
        if not stepping.training or dry_runs.in_dry_run():
            result = value()
            if stepping.training:
                self._safe_assign(key, _parts(self, weights))
            return result
        if not all(getattr(part, "built", True) for part in _listed(weights)):
            dry_runs.dry_run(value)
        parts = _parts(self, weights)
        self._safe_assign(key, parts)
        if native.steps == "function" and not internals.is_built(chosen):
            raise SafeLayersError(
                "compute_step fails on stand-in data, which on JAX must show each optimizer its "
                "weights before the first step. Read no values in it: no float(), no NumPy."
            )
        if not stepping.minimizes:  # the rehearsal did not come this way
            raise StartAgain
        if native.current_trace() is not step.trace:
            raise SafeLayersError(
                "minimize was called inside a loop or a branch of ops, or inside a gradient, where "
                "it cannot change the weights. Call it from compute_step; a Python loop will do."
            )
        return self._safe_update(value, what, parts, state.updated[key], chosen, stepping)

    def _safe_update(
        self,
        value: Callable[[], Tensor],
        what: str,
        parts: list[tuple[str, list[Any]]],
        weights: list[Any],
        optimizer: Any,
        stepping: Stepping,
    ) -> Tensor:
        share = replicas.weighing.get().share

        def scaled(terms: list[Tensor]) -> Tensor:
            total = sum(ops.sum(ops.cast(term, keras.backend.floatx())) for term in terms)
            return native.scaled(optimizer, replicas.part(total, share))

        def objective() -> tuple[Tensor, Tensor]:
            internals.clear_losses(self)
            stepping.claimed = False
            with mask_gradients.anchored(native.read(weights[-1])):
                result = value()
            layers = [] if stepping.claimed else introspection.layers_in(self)
            terms = [result, *(x for layer in layers for x in internals.added_losses(layer))]
            for name, term in (what, result), (f"an add_loss term in {what}", terms[1:]):
                for each in tree.flatten(term):
                    faults.running.get().check_loss(replicas.part(each, share), _capital(name))
            return scaled(terms), result

        gradients, result = native.gradients(objective, weights)
        reached = {id(w) for w, g in zip(weights, gradients, strict=True) if g is not None}
        for name, own in parts:
            if not reached & set(map(id, own)):
                raise SafeLayersError(
                    f"{_capital(what)} does not depend on {name}. Compute it from those weights "
                    "inside the function, with no stop_gradient or argmax on the way: what is "
                    "computed before minimize is a constant. Or leave them out."
                )
        # Apart from the loss, since a regulariser would make any weight seem connected.
        if not stepping.claimed and internals.regularisers(self, weights):
            more, _ = native.gradients(
                lambda: (scaled(internals.regularisers(self, weights)), None), weights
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

    def _safe_optimizer_named(self, key: Any) -> tuple[str | None, Any]:
        optimizer = self.optimizer
        if not isinstance(optimizer, OptimizerDict):
            if key is None:
                return None, optimizer
            raise SafeLayersError(
                f"minimize got optimizer={key!r}, but the model was compiled with one optimizer. "
                f"Leave that argument out, or compile with a dict: compile({{{key!r}: Adam()}})"
            )
        key = optimizer.keys()[0] if key is None and len(optimizer.keys()) == 1 else key
        if not isinstance(key, str) or key not in optimizer.members:
            raise SafeLayersError(
                f"minimize got optimizer={key!r}, but the model was compiled with the optimizers "
                f"{optimizer.keys()}. Pass one of those keys."
            )
        return key, optimizer.members[key]

    def _safe_assign(self, key: str | None, parts: list[tuple[str, list[Any]]]) -> None:
        """Tie an optimizer to its weights, in the model's order."""
        updated, wanted = self._safe_compiled().updated, {id(w) for _, own in parts for w in own}
        if key not in updated:
            updated[key] = [w for w in self.trainable_variables if id(w) in wanted]
        if {id(w) for w in updated[key]} != wanted:
            raise SafeLayersError(
                f"minimize gave {'the optimizer' if key is None else f'the optimizer {key!r}'} "
                f"another set of weights than before: {', '.join(name for name, _ in parts)}. An "
                "optimizer keeps state for one set. Compile with a dict that has one for each; "
                "after a change to `trainable`, compile again."
            )

    def _safe_build_optimizers(self) -> None:
        updated = self._safe_compiled().updated
        for key, weights in updated.items():
            internals.build_optimizer(self._safe_optimizer_named(key)[1], weights)
        if not updated and self.optimizer is not None:
            internals.build_optimizer(self.optimizer, self.trainable_variables)

    def _safe_finalise(self, optimizer: Any, finalise: Callable[[Any], None], weights: Any) -> None:
        """Keras would hand a moving average all of the model's weights."""
        updated = self._safe_compiled().updated
        if optimizer is not self.optimizer or not updated:
            finalise(weights)
        elif isinstance(optimizer, OptimizerDict):
            for key, own in updated.items():
                with contextlib.suppress(AttributeError):  # tf_keras's older ones have none
                    self._safe_optimizer_named(key)[1].finalize_variable_values(own)
        else:
            finalise(internals.optimized(optimizer) or updated[None])


def _members(given: Mapping[Any, Any]) -> dict[str, Any]:
    members = {key: keras.optimizers.get(value) for key, value in given.items()}
    if not members or not all(isinstance(key, str) for key in members) or None in members.values():
        raise SafeLayersError(
            f"compile got the dict {given!r:.200}. Give each optimizer a name: "
            '{"critic": Adam(1e-4), "maker": Adam(2e-4)}'
        )
    if len(set(map(id, members.values()))) < len(members):
        raise SafeLayersError(
            f"compile got one optimizer under several of the keys {list(members)}, but an "
            "optimizer keeps state for one set of weights. Make one for each key."
        )
    return members


def _listed(weights: Any) -> list[Any]:
    return list(weights) if isinstance(weights, list | tuple) else [weights]


def _parts(model: Any, weights: Any) -> list[tuple[str, list[Any]]]:
    """For each layer, and for the loose variables of each layer, a name and what is trained."""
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
                "variables that are attributes of the model."
            )
    if not any(own for _, own in parts):
        raise SafeLayersError(
            "minimize got no trainable weights. Pass layers that the loss calls, and leave them "
            "trainable: only those that are passed get updated, so there is no need to freeze."
        )
    return [(name, own) for name, own in parts if own]


def _added(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return ops.convert_to_tensor(a, sparse=False) + b


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
