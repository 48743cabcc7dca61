"""A Model whose training step cannot be put together wrongly."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from safelayers import finite, lookups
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
    screening,
    to_numpy,
    traces,
    tree,
)
from safelayers.backend.parts import refuse_other_generation
from safelayers.backend.steps import Stepper
from safelayers.backend.steps.common import running, wrap
from safelayers.backend.structure import Head
from safelayers.callbacks.guard import run_guarded
from safelayers.models import batches, building, flags, masks, padding, ragged_labels
from safelayers.models.terms import check_signature, scalar_terms
from safelayers.watch import Step, Watch


@dataclasses.dataclass
class _Stepping:
    """One run of `compute_step`, and who adds the penalties: regularisers and `add_loss`."""

    model: Any
    claimed: bool  # the step has read them, or left them to `compute_loss`, so the base adds none
    scoring: bool = False  # `compute_loss` is running
    hidden: bool = False  # and is to leave them out


_stepping: ContextVar[_Stepping | None] = ContextVar("stepping", default=None)


@dataclasses.dataclass
class _Plan:
    """What a rehearsal of one phase showed."""

    heads: list[Head] = dataclasses.field(default_factory=list)  # for steps that run eagerly
    suspects: list[masks.Suspect] = dataclasses.field(default_factory=list)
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

    With nothing overridden it trains as a correct `keras.Model` does. Its layers get the phase's
    training flag, and a step with a fault changes nothing and raises. To change what is trained,
    override `compute_step`.

    Args:
        check_masks: Raise if a mask is lost, and padding then changes the loss.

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
        # An override is the outermost, so only from outside can it be seen to begin.
        if not self._runs_our("compute_loss"):
            wrap(self, "compute_loss", self._score)
        if not self._runs_our("compute_metrics"):
            wrap(self, "compute_metrics", flags.as_in_keras)
        Watch.of(self).scope = self._step_scope

    def compute_step(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Any, Any]:
        """The loss and the predictions of one batch, for `fit` and `evaluate` alike.

        The loss is a scalar, a `(B,)` vector, to which the sample weights are applied, or a dict
        of either, which is summed and logged by name. Regularisers and `add_loss` are added to it
        once, and in here `compute_loss` leaves them out. If the step reads `self.losses`, or calls
        a `compute_loss` of your own, they are its to add. The predictions go to the metrics.
        """
        y_pred = self(x)
        is_keras_step = self._runs_our("compute_step")
        with self.penalties_as_in_keras() if is_keras_step else contextlib.nullcontext():
            loss = self._score(self.loss_in_phase, x, y, y_pred, sample_weight, training)
        if is_keras_step and len(getattr(loss, "shape", ())):  # Keras logs the mean, trains the sum
            loss = ops.sum(loss) + ops.stop_gradient(ops.mean(loss) - ops.sum(loss))
        return loss, y_pred

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_symbolic, tree.flatten([args, kwargs]))):
            return super().__call__(*args, **kwargs)
        with self.forward_pass(kwargs.get("training")):
            return super().__call__(*args, **kwargs)

    @contextlib.contextmanager
    def forward_pass(self, training: Any, weights: Any = None) -> Iterator[None]:
        """Surrounds a call of the whole model. `weights` stand in for the trainable ones."""
        flag, step = training if isinstance(training, bool) else None, flags.hand_written.get()
        outermost = calls.current_flag() is None
        with contextlib.ExitStack() as scopes:
            if outermost and step is not None and step.model is self and step.awaits_its_pass:
                step.awaits_its_pass = not flag
                flag = step.training if flag is None else flag
                if flag and self._runs_our("compute_step"):
                    scopes.enter_context(self._trying_padding(True, weights))
            elif outermost and running.get() is None and traces.current_trace() is not None:
                scopes.enter_context(lookups.checked(self))  # as for an export
            with calls.phase(flag):
                yield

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
            return run_guarded(self, "predict", super().predict, x, *args, **kwargs)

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
        if stepping := self._own_stepping():
            if stepping.hidden:
                return [ops.zeros(())]  # not empty, since Keras refuses to add up nothing
            stepping.claimed = True
            if traces.rehearsing():  # which collects none
                return super().losses or [ops.zeros(())]
        return super().losses

    def _own_stepping(self) -> _Stepping | None:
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
        if self._own_stepping() is None:
            return flags.as_in_keras(super().compute_loss, x, y, y_pred, sample_weight)
        if self._runs_our("compute_loss") and not traces.rehearsing() and not super().losses:
            self._require_loss_and_labels(y)
        with self.weighing_outputs(finite.batch_size(y_pred)):
            loss = self._score(super().compute_loss, x, y, y_pred, sample_weight)
        if trail := masks.trail.get():
            rows = models.compiled_losses(self, y, y_pred, sample_weight)
            trail.scored += masks.floats([output for _, _, output, _ in rows])
        return loss

    def _score(self, compute_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Run `compute_loss`, ours or an override, which means what it means in Keras."""
        stepping = self._own_stepping()
        if stepping is None or stepping.scoring:
            return flags.as_in_keras(compute_loss, *args, **kwargs)
        stock = self._runs_our("compute_loss")
        stepping.claimed |= not stock
        with (
            calls.shadowed(
                stepping, scoring=True, hidden=stock and not self._runs_our("compute_step")
            ),
            traces.setting(replicas.in_compiled_loss, True),
        ):
            loss = flags.as_in_keras(compute_loss, *args, **kwargs)
        if (trail := masks.trail.get()) and not stock:
            trail.scored += masks.floats([args, kwargs])
        # Keras has divided it among the replicas; `total_loss` does that for all terms alike.
        return loss if replicas.keras_divisor() == 1 else loss * replicas.keras_divisor()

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

    def total_loss(
        self, x: Any, y: Any, sample_weight: Any, training: bool, anchor: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """`compute_step`'s terms and the penalties, as this replica's part of one scalar.

        A test step is differentiated with respect to `anchor`, if at all.
        """
        own_size = ops.cast(finite.batch_size(x), "float32")
        size = replicas.total(own_size)
        share = None if replicas.count() == 1 else ops.divide_no_nan(own_size, size)
        step = None if traces.rehearsing() else running.get()
        if step is not None:
            step.checks_own_loss = True
        if by_hand := flags.hand_written.get():
            by_hand.awaits_its_pass = False
        if not self._runs_our("compute_step"):
            flags.exempt_own_scores(self)
        models.clear_losses(self)
        stepping = _Stepping(self, claimed=self._runs_our("compute_step"))
        with (
            self._trying_padding(training, None if anchor is None else [anchor]),
            calls.phase(training),
            traces.setting(replicas.share, share),
            traces.setting(_stepping, stepping),
        ):
            result = traces.with_autograph(self.compute_step)(x, y, sample_weight, training)
        terms, y_pred = scalar_terms(result, x, sample_weight)
        penalties = [] if stepping.claimed else self.losses
        extras = [ops.sum(ops.cast(extra, keras.backend.floatx())) for extra in penalties]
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
        plan, was_built = _Plan(), all(layer.built for layer in calls.layers_in(self))

        def step(data: Any) -> None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            plan.heads.clear()
            trail = masks.MaskTrail()
            with traces.setting(outputs.script, plan.heads):
                try:
                    with trail.following(self):
                        _, y_pred = self.total_loss(x, y, sample_weight, training)
                    trail.outputs = masks.floats(y_pred)
                finally:  # a hand-written step needs them, though ours may not suit the model
                    plan.suspects = trail.suspects()
                self.compute_metrics(x, y, y_pred, sample_weight)

        try:
            batches.check_batch(self._declared_inputs(), data)
            with warnings.catch_warnings():
                # Layers that `call` does not use, as a teacher, are built later in this step.
                warnings.filterwarnings("ignore", "(?s).*it looks like it has unbuilt state")
                traces.rehearse(step, data)
            if plan.suspects and not was_built:  # building called some layers once more
                traces.rehearse(step, data)
        except Exception as error:
            if isinstance(error, SafeLayersError) and self._runs_our("train_step"):
                raise
            # Eager code may need real values, and a hand-written step may not suit ours at all.
            # If the failure is real, the step itself will meet it.
            plan = _Plan(suspects=plan.suspects, failed=True)
        if not plan.failed and type(self).build is keras.Model.build:
            self.built = True  # also if the step calls only the layers
        plans[training] = plan
        return plan

    def may_lose_masks(self) -> bool:
        return self.check_masks and any(map(masks.may_make_mask, calls.visible_layers(self)))

    def suspects(self, training: bool) -> list[masks.Suspect]:
        plan = self._compiled().plans.get(training)
        return plan.suspects if plan and self.check_masks and not traces.rehearsing() else []

    def _trying_padding(
        self, training: bool, anchors: Any
    ) -> contextlib.AbstractContextManager[None]:
        """`anchors` are what the pass is differentiated by; by default the trainable weights."""
        suspects = self.suspects(training)
        if suspects and anchors is None and training:
            anchors = list(map(screening.value_of, self.trainable_weights[-1:]))
        if not suspects or not anchors:
            return contextlib.nullcontext()
        return padding.tried(self, suspects, anchors[-1])

    @contextlib.contextmanager
    def _step_scope(self, step: Step) -> Iterator[None]:
        """Surrounds every step of training or testing, a hand-written one too."""
        with contextlib.ExitStack() as scopes:
            heads = []
            if traces.current_trace() is None:
                heads = self.prepare_step(step.data, step.training).heads
            else:
                batches.check_batch(self._declared_inputs(), step.data)
            if self._runs_our("train_step" if step.training else "test_step"):
                scopes.enter_context(traces.setting(outputs.script, iter(heads)))
            else:
                by_hand = flags.HandWritten(self, step.training)
                scopes.enter_context(traces.setting(flags.hand_written, by_hand))
            if any(head.loose for head in heads):
                scopes.enter_context(outputs.carry_logits())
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


# An .h5 file names its model by the bare name of the class.
keras.saving.get_custom_objects()["SafeModel"] = SafeModel
