"""What a SafeModel minimises: `compute_step`, the penalties, and the logs of its terms."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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
    setting,
    to_numpy,
    tree,
    wrap_method,
)
from safelayers.guarding import dry_runs, faults, finite_checks, replicas
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.models import mask_gradients, training_flag
from safelayers.models.loss_terms import check_signature, scalar_terms
from safelayers.models.mask_analysis import Suspect, floats, trail
from safelayers.models.steps import Stepper
from safelayers.reading.head_inference import Head


@dataclasses.dataclass
class Stepping:
    """One run of `compute_step`, and who adds the penalties: regularisers and `add_loss`."""

    model: Any
    x: Any
    sample_weight: Any
    training: bool
    minimizes: bool  # whether the step leaves all updates to `minimize`
    claimed: bool  # the step has read them, or left them to `compute_loss`, so the base adds none
    scoring: bool = False  # `compute_loss` is running
    hidden: bool = False  # and is to leave them out
    minimizing: bool = False  # the loss of a `minimize` is running
    used: set[str | None] = dataclasses.field(default_factory=set)  # the keys of its optimizers


_stepping: ContextVar[Stepping | None] = ContextVar("stepping", default=None)


@dataclasses.dataclass
class Plan:
    """What a rehearsal of one phase showed."""

    heads: list[Head] = dataclasses.field(default_factory=list)  # for steps that run eagerly
    suspects: list[Suspect] = dataclasses.field(default_factory=list)
    failed: bool = False
    assigned: list[Any] | None = None  # the variables that `compute_step` writes to, if known
    overwritten: list[Any] = dataclasses.field(default_factory=list)  # those a gradient may need


@dataclasses.dataclass
class _Compiled:
    """What belongs to one `compile`. Keras does not look inside, so none of it is saved."""

    token: Any
    plans: dict[bool, Plan] = dataclasses.field(default_factory=dict)
    trackers: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For the key of each optimizer that `minimize` has been given, its weights.
    updated: dict[str | None, list[Any]] = dataclasses.field(default_factory=dict)
    names: dict[bool, set[str]] = dataclasses.field(default_factory=dict)


class Objective(Stepper):
    """Its own names begin with `_safe`, and so leave a subclass free to have a `total_loss`."""

    check_masks: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_signature(self.compute_step)

    def compute_step(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Any, Any]:
        """The loss and the predictions of one batch, for `fit` and `evaluate` alike.

        The loss is a scalar, a `(B,)` vector, to which the sample weights are applied, or a dict
        of either, which is summed and logged by name. Regularisers and `add_loss` are added to it
        once, and in here `compute_loss` leaves them out. If the step reads `self.losses`, or calls
        a `compute_loss` of your own, they are its to add. The predictions go to the metrics.
        """
        y_pred = self(x)
        is_keras_step = self._safe_runs_our("compute_step")
        with self._safe_penalties_as_in_keras() if is_keras_step else contextlib.nullcontext():
            loss = internals.compute_loss(self, x, y, y_pred, sample_weight, training=training)
        if is_keras_step and len(getattr(loss, "shape", ())):  # Keras logs the mean, trains the sum
            loss = ops.sum(loss) + ops.stop_gradient(ops.mean(loss) - ops.sum(loss))
        return loss, y_pred

    @property
    def losses(self) -> list[Tensor]:
        if stepping := self._safe_own_stepping():
            if stepping.hidden:
                return [ops.zeros(())]  # not empty, since Keras refuses to add up nothing
            stepping.claimed |= not internals.inside_layer()  # there, they can only be logged
            if dry_runs.in_dry_run():  # which collects none
                return super().losses or [ops.zeros(())]
        return super().losses

    def _safe_own_stepping(self) -> Stepping | None:
        stepping = _stepping.get()
        return stepping if stepping is not None and stepping.model is self else None

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if self._safe_own_stepping() is None:
            return super().compute_loss(x, y, y_pred, sample_weight)
        if self._safe_runs_our("compute_loss") and not dry_runs.in_dry_run() and not super().losses:
            self._safe_require_loss_and_labels(y)
        loss = super().compute_loss(x, y, y_pred, sample_weight)
        if following := trail.get():
            rows = internals.compiled_losses(self, y, y_pred, sample_weight)
            following.scored += floats([output for _, _, output, _ in rows])
        return loss

    def _safe_score(self, compute_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Run `compute_loss`, ours or an override, which means what it means in Keras."""
        stepping = self._safe_own_stepping()
        if stepping is None or stepping.scoring:
            return training_flag.as_in_keras(compute_loss, *args, **kwargs)
        stock = self._safe_runs_our("compute_loss")
        stepping.claimed |= not stock
        with (
            patch_attributes(
                stepping, scoring=True, hidden=stock and not self._safe_runs_our("compute_step")
            ),
            setting(replicas.weighing, replicas.weighing.get()._replace(compiled=True)),
        ):
            loss = training_flag.as_in_keras(compute_loss, *args, **kwargs)
        if (following := trail.get()) and not stock:
            following.scored += floats([args, kwargs])
        # Keras has divided it among the replicas; `_safe_total_loss` does that for all terms alike.
        return loss if replicas.keras_divisor() == 1 else loss * replicas.keras_divisor()

    def _safe_require_loss_and_labels(self, y: Any) -> None:
        if self.loss and y is None:
            raise SafeLayersError(
                "The model has a compiled loss, but got no labels. Pass y, or batches of (x, y); "
                "an autoencoder takes fit(x, x)."
            )
        # With no labels, a step of one's own may be calling ours only for its predictions.
        if not self.loss and (y is not None or self._safe_runs_our("compute_step")):
            raise SafeLayersError(
                "The model has no loss. Pass one to compile, call add_loss, or return a loss of "
                "your own from compute_step."
            )

    def _safe_total_loss(
        self,
        x: Any,
        y: Any,
        sample_weight: Any,
        training: bool,
        anchor: Tensor | None = None,
        tracked: bool = True,
    ) -> tuple[Tensor, Any]:
        """`compute_step`'s terms and the penalties, as this replica's part of one scalar.

        A test step is differentiated with respect to `anchor`, if at all.
        """
        own_size = ops.cast(finite_checks.batch_size(x), "float32")
        size = replicas.total(own_size)
        share = None if replicas.count() == 1 else ops.divide_no_nan(own_size, size)
        step = None if dry_runs.in_dry_run() else faults.running.get()
        if step is not None:
            step.checks_own_loss = True
        if training and step is not None and training_flag.hand_written_step(self):
            training_flag.own_flag_passed(step)
        internals.clear_losses(self)
        minimizes, claimed = self._safe_minimizes(), self._safe_runs_our("compute_step")
        stepping = Stepping(self, x, sample_weight, training, minimizes, claimed)
        with (
            self._safe_trying_padding(training, None if anchor is None else [anchor]),
            training_flag.phase(training),
            setting(replicas.weighing, replicas.Weighing(share)),
            setting(_stepping, stepping),
        ):
            result = native.with_autograph(self.compute_step)(x, y, sample_weight, training)
        terms, y_pred = scalar_terms(result, x, sample_weight)
        y_pred = tree.map_structure(native.primal, y_pred) if minimizes else y_pred
        if training and isinstance(self.optimizer, OptimizerDict):
            _require_all_used(self.optimizer.keys(), stepping.used)
        penalties = [] if stepping.claimed or minimizes or stepping.used else self.losses
        extras = [ops.sum(ops.cast(extra, keras.backend.floatx())) for extra in penalties]
        if y_pred is None and internals.has_compiled_metrics(self):
            raise SafeLayersError(
                "compute_step returned None for the predictions, but the model was compiled with "
                "metrics. Return what they should score, or compile without them."
            )

        parts = {name: replicas.part(term, share) for name, term in terms.items()}
        for name, part in parts.items():
            if name is not None:
                self._safe_track_term(name, replicas.total(ops.stop_gradient(part)), size, training)
                if step is not None:
                    step.check_loss(part, f"The loss term {name!r}")
        extras = [replicas.part(extra, share) for extra in extras]
        loss = functools.reduce(operator.add, [*parts.values(), *extras])
        if step is not None:
            step.check_loss(loss)
            if step.probe is not None:
                loss = step.probe.objective(parts, extras, loss)
        if tracked:
            self._safe_track_loss(replicas.total(ops.stop_gradient(loss)), size, training)
        return loss, y_pred

    def _safe_minimizes(self) -> bool:
        return bool(self._safe_compiled().updated)

    def _safe_may_minimize(self) -> bool:
        return not self._safe_runs_our("compute_step") and self._safe_runs_our("train_step")

    def _safe_assigned(self, training: bool) -> list[Any]:
        """The variables that a `compute_step` of the user's may write to."""
        plan = self._safe_compiled().plans.get(training)
        if self._safe_runs_our("compute_step"):
            return []
        return list(self.variables) if plan is None or plan.assigned is None else plan.assigned

    def _safe_runs_our(self, *methods: str) -> bool:
        return not introspection.overrides(self, *methods)

    @contextlib.contextmanager
    def _safe_own_parts_seen(self) -> Iterator[None]:
        """Surrounds a step, for the losses and the metrics that it calls."""
        with contextlib.ExitStack() as scopes:
            if not self._safe_runs_our("compute_step"):
                scopes.enter_context(training_flag.own_scores_exempt(self))
            if trackers := internals.output_trackers(self):
                scopes.enter_context(wrap_method(trackers, _by_rows, "update_state"))
            yield

    def _safe_compiled(self) -> _Compiled:
        token, state = internals.compile_token(self), vars(self).get("_safelayers_compiled")
        if state is None or state.token is not token:
            state = self.__dict__["_safelayers_compiled"] = _Compiled(token)
        return state

    def _safe_suspects(self, training: bool) -> list[Suspect]:
        plan = self._safe_compiled().plans.get(training)
        return plan.suspects if plan and self.check_masks and not dry_runs.in_dry_run() else []

    def _safe_trying_padding(
        self, training: bool, anchors: Any
    ) -> contextlib.AbstractContextManager[None]:
        """`anchors` are what the pass is differentiated by; by default the trainable weights."""
        suspects = self._safe_suspects(training)
        if suspects and anchors is None and training:
            anchors = list(map(native.read, self.trainable_weights[-1:]))
        if not suspects or not anchors:
            return contextlib.nullcontext()
        return mask_gradients.tried(self, suspects, anchors[-1])

    def _safe_track_term(self, name: str, value: Tensor, size: Tensor, training: bool) -> None:
        state = self._safe_compiled()
        if name not in state.trackers:
            state.trackers[name] = keras.metrics.Mean(name="term", dtype="float32")
        if not dry_runs.in_dry_run():  # a hand-written step may never do what was rehearsed
            state.names.setdefault(training, set()).add(name)
        state.trackers[name].update_state(value, sample_weight=size)

    def _safe_term_trackers(self) -> list[Any]:
        return list(self._safe_compiled().trackers.values())

    def reset_metrics(self) -> None:
        super().reset_metrics()
        for tracker in self._safe_term_trackers():
            tracker.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        logs, state = super().get_metrics_result(), self._safe_compiled()
        if dry_runs.in_dry_run():
            names = set(state.trackers)
        elif (step := faults.running.get()) is not None:
            names = state.names.get(step.training, set())
        else:
            names = {
                name for name, tracker in state.trackers.items() if to_numpy(tracker.count * 1)
            }
        if taken := names & logs.keys() - {"loss"}:
            raise SafeLayersError(
                f"compute_step returned the term {min(taken)!r}, but a metric has that name. "
                "Rename one of them."
            )
        return logs | {name: m.result() for name, m in state.trackers.items() if name in names}


def _require_all_used(keys: list[str], used: set[str | None]) -> None:
    if unused := [key for key in keys if key not in used]:
        raise SafeLayersError(
            f"The model was compiled with the optimizer {unused[0]!r}, but its step never uses it. "
            f"In compute_step, call self.minimize(loss, weights, {unused[0]!r}); or leave it out."
        )


def _by_rows(_: Any, update: Callable[..., Any], value: Tensor, sample_weight: Any = None) -> Any:
    """Keras 3 weighs each output's logged loss by the static batch size, which may be None."""
    if sample_weight is None and (step := faults.running.get()) is not None:
        sample_weight = finite_checks.batch_size(step.data)
    return update(value, sample_weight=sample_weight)
