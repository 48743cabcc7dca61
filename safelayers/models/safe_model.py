"""A Model whose training step cannot be put together wrongly."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from safelayers import finite
from safelayers.backend import (
    SafeLayersError,
    Tensor,
    calls,
    is_symbolic,
    keras,
    models,
    ops,
    outputs,
    register,
    replicas,
    to_numpy,
    traces,
    tree,
)
from safelayers.backend.parts import refuse_other_generation
from safelayers.backend.steps import Stepper
from safelayers.backend.steps.common import running
from safelayers.backend.structure import Head
from safelayers.callbacks.guard import run_guarded
from safelayers.models import batches, building, masks, ragged_labels
from safelayers.models.terms import check_signature, scalar_terms
from safelayers.watch import Watch

# The model whose `compute_step` is running.
_stepping: ContextVar[Any] = ContextVar("stepping", default=None)


@dataclasses.dataclass
class _Plan:
    """What a rehearsal of one phase showed, for steps that run eagerly."""

    heads: list[Head] = dataclasses.field(default_factory=list)
    follow_masks: bool = False
    failed: bool = False


@dataclasses.dataclass
class _Compiled:
    """What belongs to one `compile`. Keras does not look inside, so none of it is saved."""

    token: Any
    plans: dict[bool, _Plan] = dataclasses.field(default_factory=dict)
    trackers: dict[str, Any] = dataclasses.field(default_factory=dict)
    names: dict[bool, set[str]] = dataclasses.field(default_factory=dict)


@register
class SafeModel(Stepper):
    """A `keras.Model` to subclass, or to call as `SafeModel(inputs, outputs)`.

    With nothing overridden it trains as a correct `keras.Model` does. Every layer gets the phase's
    training flag, and a step with a fault changes nothing and raises. To change what is trained,
    override `compute_step`.

    Args:
        check_masks: Raise if a mask is lost before a layer or loss that would have used it.

    >>> inputs = keras.Input((4,))
    >>> model = SafeModel(inputs, keras.layers.Dense(3)(inputs))
    >>> model.compile("adam", AutoCrossentropy(), metrics=[AutoAccuracy()])
    >>> sorted(model.fit(np.ones((2, 4)), np.array([0, 2]), verbose=0).history)
    ['accuracy', 'loss']
    """

    guards_itself = True

    def __init__(self, *args: Any, check_masks: bool = True, **kwargs: Any) -> None:
        if len(args) + ("inputs" in kwargs) + ("outputs" in kwargs) >= 2:
            refuse_other_generation(self, *tree.flatten([args, kwargs.get("inputs")]))
            models.become_functional(self)
        super().__init__(*args, **kwargs)
        check_signature(self.compute_step)
        self.check_masks = check_masks
        Watch.of(self).scope = self._step_scope

    def compute_step(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Any, Any]:
        """The loss and the predictions of one batch, for `fit` and `evaluate` alike.

        The loss is a scalar, a `(B,)` vector, to which the sample weights are applied, or a dict
        of either, which is summed and logged by name. Regularisers and `add_loss` are added to it
        once; in here `compute_loss` leaves them out. The predictions go to the metrics.
        """
        y_pred = self(x)
        return self.loss_in_phase(x, y, y_pred, sample_weight, training), y_pred

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_symbolic, tree.flatten([args, kwargs]))):
            return super().__call__(*args, **kwargs)
        with calls.phase():
            return super().__call__(*args, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        batches.check_source(self._declared_inputs(), kwargs.get("validation_data"))
        if (data := kwargs.get("validation_data")) is not None:
            kwargs["validation_data"] = ragged_labels.padded_data(getattr(self, "loss", None), data)
        if getattr(self, "loss", None) and self._runs_our(
            "compute_step", "compute_loss", "train_step"
        ):
            batches.refuse_mixing(self)
        x, y = ragged_labels.padded(getattr(self, "loss", None), x, y)
        with self._explained(x, y):
            return run_guarded(self, "fit", super().fit, x, y, *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        x, y = ragged_labels.padded(getattr(self, "loss", None), x, y)
        with self._explained(x, y):
            return run_guarded(self, "evaluate", super().evaluate, x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with batches.predicting(self._declared_inputs(), x):
            return super().predict(x, *args, **kwargs)

    @contextlib.contextmanager
    def _explained(self, x: Any, y: Any) -> Iterator[None]:
        batches.check_source(self._declared_inputs(), x)
        try:
            yield
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            ours = isinstance(error, SafeLayersError)
            if explanation := batches.explain(error, x) or (not ours and batches.explain_labels(y)):
                raise explanation from error
            raise

    def _declared_inputs(self) -> Any:
        """The model's inputs, if a batch's `x` is known to go to them as it is."""
        return (
            getattr(self, "inputs", None) if self._runs_our("compute_step", "train_step") else None
        )

    @property
    def losses(self) -> list[Tensor]:
        # Not empty, since Keras refuses to add up nothing.
        return [ops.zeros(())] if _stepping.get() is self else super().losses

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if _stepping.get() is not self:
            return super().compute_loss(x, y, y_pred, sample_weight)
        if self._runs_our("compute_loss") and not super().losses and not traces.rehearsing():
            self._require_loss_and_labels(y)
        rows = finite.batch_size(y_pred)
        with traces.setting(replicas.in_compiled_loss, True), self.weighing_outputs(rows):
            loss = super().compute_loss(x, y, y_pred, sample_weight)
        if trail := masks.trail.get():
            trail.check_losses(self, y, y_pred, sample_weight)
        # Keras has divided it among the replicas; `total_loss` does that for all terms alike.
        return loss if replicas.count() == 1 else loss * replicas.count()

    def _require_loss_and_labels(self, y: Any) -> None:
        if self.loss and y is None:
            raise SafeLayersError(
                "The model has a compiled loss, but got no labels. Pass y, or batches of (x, y); "
                "an autoencoder takes fit(x, x)."
            )
        # With no labels, a step of one's own may be calling ours only for its predictions.
        if not self.loss and (y is not None or self._runs_our("compute_step")):
            raise SafeLayersError(
                "The model has no loss. Pass one to compile, call add_loss, or return a loss of "
                "your own from compute_step."
            )

    def total_loss(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Tensor, Any]:
        """`compute_step`'s terms and the regularisers, as this replica's part of one scalar."""
        size = ops.cast(finite.batch_size(x), "float32")
        share = None if replicas.count() == 1 else ops.divide_no_nan(size, replicas.total(size))
        step = None if traces.rehearsing() else running.get()
        if step is not None:
            step.checks_own_loss = True
        models.clear_losses(self)
        with (
            calls.phase(training),
            traces.setting(replicas.share, share),
            traces.setting(_stepping, self),
        ):
            result = traces.with_autograph(self.compute_step)(x, y, sample_weight, training)
        terms, y_pred = scalar_terms(result, x, sample_weight)
        extras = [ops.sum(ops.cast(extra, keras.backend.floatx())) for extra in self.losses]
        if y_pred is None and models.has_compiled_metrics(self):
            raise SafeLayersError(
                "compute_step returned None for the predictions, but the model was compiled with "
                "metrics. Return what they should score, or compile without them."
            )

        def part(loss: Tensor) -> Tensor:
            # A replica with no rows has a mean of NaN.
            return (
                loss
                if share is None
                else ops.where(share > 0, loss, 0.0) * ops.cast(share, loss.dtype)
            )

        for name, term in terms.items():
            if name is not None:
                self.track_term(name, replicas.total(ops.stop_gradient(part(term))), size, training)
                if step is not None:
                    step.check_loss(part(term), f"The loss term {name!r}")
        loss = part(sum([*terms.values(), *extras][1:], next(iter(terms.values()))))
        if step is not None:
            step.check_loss(loss)
        self.track_loss(replicas.total(ops.stop_gradient(loss)), size, training)
        return loss, y_pred

    def _runs_our(self, *methods: str) -> bool:
        return all(getattr(type(self), name) is getattr(SafeModel, name) for name in methods)

    def _compiled(self) -> _Compiled:
        token, state = models.compile_token(self), vars(self).get("_safelayers_compiled")
        if state is None or state.token is not token:
            state = self.__dict__["_safelayers_compiled"] = _Compiled(token)
        return state

    def is_prepared(self) -> bool:
        return [plan.failed for plan in self._compiled().plans.values()] == [False, False]

    def prepare_step(self, data: Any, training: bool, retry: bool = False) -> _Plan:
        """Rehearse one phase's step, once: it builds layers, metrics and the terms' trackers."""
        plans = self._compiled().plans
        if training in plans and not (retry and plans[training].failed):
            return plans[training]
        plan, trail = _Plan(), masks.MaskTrail()

        def step(data: Any) -> None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            plan.heads.clear()
            with self._following(trail), traces.setting(outputs.script, plan.heads):
                _, y_pred = self.total_loss(x, y, sample_weight, training)
                self.compute_metrics(x, y, y_pred, sample_weight)

        try:
            batches.check_batch(self._declared_inputs(), data)
            with warnings.catch_warnings():
                # Layers that `call` does not use, as a teacher, are built later in this step.
                warnings.filterwarnings("ignore", "(?s).*it looks like it has unbuilt state")
                traces.rehearse(step, data)
        except Exception as error:
            if isinstance(error, SafeLayersError) and self._runs_our("train_step"):
                raise
            # Eager code may need real values, and a hand-written step may not suit ours at all.
            # If the failure is real, the step itself will meet it.
            plan = _Plan(failed=True)
        if not plan.failed and type(self).build is keras.Model.build:
            self.built = True  # also if the step calls only the layers
        plan.follow_masks = trail.needs_values or plan.failed
        plans[training] = plan
        return plan

    def _following(self, trail: masks.MaskTrail) -> contextlib.AbstractContextManager[None]:
        return trail.following(self) if self.check_masks else contextlib.nullcontext()

    @contextlib.contextmanager
    def _step_scope(self, data: Any, training: bool) -> Iterator[None]:
        """Surrounds every step, a hand-written one too."""
        with contextlib.ExitStack() as scopes:
            if traces.current_trace() is None:
                plan = self.prepare_step(data, training)
            else:
                batches.check_batch(self._declared_inputs(), data)
                plan = _Plan(follow_masks=True)
            if self._runs_our("train_step" if training else "test_step"):
                scopes.enter_context(traces.setting(outputs.script, iter(plan.heads)))
            if plan.follow_masks:
                scopes.enter_context(self._following(masks.MaskTrail()))
            if any(head.loose for head in plan.heads):
                scopes.enter_context(outputs.carry_logits())
            with calls.phase(training):
                yield

    def track_term(self, name: str, value: Tensor, size: Tensor, training: bool) -> None:
        state = self._compiled()
        if name not in state.trackers:
            state.trackers[name] = keras.metrics.Mean(name="term", dtype="float32")
        state.names.setdefault(training, set()).add(name)
        state.trackers[name].update_state(value, sample_weight=size)

    def term_trackers(self) -> list[Any]:
        return list(self._compiled().trackers.values())

    def reset_metrics(self) -> None:
        super().reset_metrics()
        for tracker in self.term_trackers():
            tracker.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        logs, state, step = super().get_metrics_result(), self._compiled(), running.get()
        if step is not None or traces.rehearsing():
            names = state.names.get(step is not None and step.training, set())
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

    def get_build_config(self) -> dict[str, Any] | None:
        config, shapes = super().get_build_config(), building.layer_shapes(self)
        return {**(config or {}), "layers": shapes} if shapes and self.built else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        own = {key: value for key, value in config.items() if key != "layers"}
        shapes = config.get("layers", [])
        if type(self).build is keras.Model.build:  # else that method may make or build the layers
            building.build_layers(self, shapes)
        if own:
            super().build_from_config(own)
        if shapes:
            building.build_layers(self, shapes)
            self.built = True

    @models.keeps_automatic_config
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.check_masks else {"check_masks": False})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SafeModel":
        # A subclass's constructor need not take it.
        config = dict(config)
        check_masks = config.pop("check_masks", True)
        model = super().from_config(config, custom_objects)
        model.check_masks = model.check_masks and check_masks
        return model
