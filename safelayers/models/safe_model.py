"""A Model whose training step cannot be put together wrongly."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    internals,
    introspection,
    is_symbolic,
    keras,
    native,
    register,
    setting,
    tree,
)
from safelayers.frameworks.base_classes import refuse_other_generation
from safelayers.guarding import dry_runs, embedding_ids, faults
from safelayers.guarding.step import Step, statistics
from safelayers.models import batch_checks, build_configs, mask_analysis, training_flag
from safelayers.models.compile_checks import Compiled
from safelayers.models.ctc_outputs import CertainBlanks
from safelayers.models.minimizing import Minimizing
from safelayers.models.objective import Plan
from safelayers.reading import outputs
from safelayers.reading.head_inference import Kind


@register
class SafeModel(CertainBlanks, Minimizing):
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

    def __init__(self, *args: Any, check_masks: bool = True, **kwargs: Any) -> None:
        if len(args) + ("inputs" in kwargs) + ("outputs" in kwargs) >= 2:
            refuse_other_generation(self, *tree.flatten([args, kwargs.get("inputs")]))
            internals.become_functional(self)
        super().__init__(*args, **kwargs)
        self.check_masks = check_masks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_symbolic, tree.flatten([args, kwargs]))):
            return super().__call__(*args, **kwargs)
        with self._safe_forward_pass(kwargs.get("training")):
            return super().__call__(*args, **kwargs)

    @contextlib.contextmanager
    def _safe_forward_pass(self, training: Any, weights: Any = None) -> Iterator[None]:
        """Surrounds a call of the whole model. `weights` stand in for the trainable ones."""
        flag, step = (
            training if isinstance(training, bool) else None,
            training_flag.hand_written_step(self),
        )
        outermost = internals.current_flag() is None
        with contextlib.ExitStack() as scopes:
            if outermost and step is not None:
                if flag and step.training:
                    training_flag.own_flag_passed(step)
                flag = training_flag.lent_flag(step) if flag is None else flag
                if flag and self._safe_runs_our("compute_step"):
                    scopes.enter_context(self._safe_trying_padding(True, weights))
            elif outermost and faults.running.get() is None and native.current_trace() is not None:
                scopes.enter_context(
                    embedding_ids.checked(introspection.layers_in(self))
                )  # as for an export
            with training_flag.phase(flag, self):
                yield

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        batch_checks.check_source(self._safe_declared_inputs(), kwargs.get("validation_data"))
        if getattr(self, "loss", None) and self._safe_runs_our(
            "compute_step", "compute_loss", "train_step"
        ):
            batch_checks.refuse_mixing(self)
        with self._safe_explained(x, y):
            return super().fit(x, y, *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._safe_explained(x, y):
            return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with batch_checks.predicting(self._safe_declared_inputs(), x):
            return super().predict(x, *args, **kwargs)

    @contextlib.contextmanager
    def _safe_explained(self, x: Any, y: Any) -> Iterator[None]:
        batch_checks.check_source(self._safe_declared_inputs(), x)
        try:
            yield
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            ours = isinstance(error, SafeLayersError)
            if explanation := batch_checks.explain(error, x) or (
                not ours and batch_checks.explain_labels(y)
            ):
                raise explanation from error
            raise

    def _safe_declared_inputs(self) -> Any:
        """The model's inputs, if a batch's `x` is known to go to them as it is."""
        return (
            getattr(self, "inputs", None)
            if self._safe_runs_our("compute_step", "train_step")
            else None
        )

    def _safe_is_prepared(self) -> bool:
        return [plan.failed for plan in self._safe_compiled().plans.values()] == [False, False]

    def _safe_prepare(self, first_batch: Callable[[], Any]) -> None:
        if not self._safe_is_prepared():
            data = first_batch()
            self._safe_prepare_step(data, False, retry=True)
            # A fault of training alone is for `fit` to raise, not for `evaluate`.
            with contextlib.suppress(SafeLayersError):
                self._safe_prepare_step(data, True, retry=True)
        # After a first step that failed, it is too early for the optimizer.
        has_weights = self.built or all(layer.built for layer in introspection.sublayers(self))
        if has_weights:
            self._safe_build_optimizers()

    def _safe_prepare_step(self, data: Any, training: bool, retry: bool = False) -> Plan:
        """Rehearse one phase's step, once: it builds layers, metrics and the terms' trackers."""
        plans = self._safe_compiled().plans
        if training in plans and not (retry and plans[training].failed):
            return plans[training]
        plan, was_built = Plan(), all(layer.built for layer in introspection.layers_in(self))

        def step(data: Any) -> None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            plan.heads.clear()
            trail = mask_analysis.MaskTrail()
            with setting(outputs.script, plan.heads), Compiled.of(self).watching(training):
                try:
                    with trail.following(self), self._safe_own_parts_seen():
                        _, y_pred = self._safe_total_loss(x, y, sample_weight, training)
                    trail.outputs = mask_analysis.floats(y_pred)
                finally:  # a hand-written step needs them, though ours may not suit the model
                    plan.suspects = trail.suspects()
                self.compute_metrics(x, y, y_pred, sample_weight)
            plan.assigned = internals.assigned(self)
            own = statistics(list(filter(introspection.is_built_in, introspection.layers_in(self))))
            others = {id(v): v for v in plan.assigned if "float" in str(v.dtype)}
            plan.overwritten = [others[key] for key in others.keys() - map(id, own)]

        try:
            batch_checks.check_batch(self._safe_declared_inputs(), data)
            with warnings.catch_warnings():
                # Layers that `call` does not use, as a teacher, are built later in this step.
                warnings.filterwarnings("ignore", "(?s).*it looks like it has unbuilt state")
                dry_runs.dry_run(step, data)
            # Building called some layers once more, and ran on stand-ins for the new weights.
            unread = any(head.kind is Kind.UNKNOWN for head in plan.heads)
            if not was_built and (plan.suspects or unread or self._safe_may_minimize()):
                dry_runs.dry_run(step, data)
        except Exception as error:
            if isinstance(error, SafeLayersError) and self._safe_runs_our("train_step"):
                raise
            # Eager code may need real values, and a hand-written step may not suit ours at all.
            # If the failure is real, the step itself will meet it.
            plan = Plan(suspects=plan.suspects, failed=True)
        if not plan.failed and type(self).build is keras.Model.build:
            self.built = True  # also if the step calls only the layers
        plans[training] = plan
        return plan

    def _safe_needs_rehearsal(self) -> bool:
        """TensorFlow's `fit` makes none. One builds the statistics, finds lost masks, and shows
        what a `compute_step` updates."""
        unbuilt = not all(layer.built for layer in introspection.layers_in(self))
        masks = self.check_masks and any(
            map(mask_analysis.may_make_mask, introspection.user_layers(self))
        )
        return native.steps == "graph" and (unbuilt or masks or self._safe_may_minimize())

    @contextlib.contextmanager
    def _safe_step_scope(self, step: Step) -> Iterator[None]:
        """Surrounds every step of training or testing, a hand-written one too."""
        plan, heads = None, []
        if step.trace is None:
            plan = self._safe_prepare_step(step.data, step.training)
            heads = plan.heads
        elif self._safe_needs_rehearsal():
            self._safe_prepare_step(step.data, step.training, retry=True)
        if step.trace is not None:
            batch_checks.check_batch(self._safe_declared_inputs(), step.data)
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(self._safe_own_parts_seen())
            step.may_change += self._safe_assigned(step.training)
            if step.training and plan is not None and plan.overwritten:
                scopes.enter_context(native.writable(plan.overwritten))
            scopes.enter_context(Compiled.of(self).watching(step.training))
            if not step.by_hand:
                scopes.enter_context(setting(outputs.script, iter(heads)))
            if any(head.loose for head in heads):
                scopes.enter_context(outputs.carry_logits())
            yield

    def get_build_config(self) -> dict[str, Any] | None:
        config, shapes = super().get_build_config(), build_configs.layer_shapes(self)
        return {**(config or {}), "layers": shapes} if shapes and self.built else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        own = {key: value for key, value in config.items() if key != "layers"}
        shapes = config.get("layers", [])
        if type(self).build is keras.Model.build:  # else that method may make or build the layers
            build_configs.build_layers(self, shapes)
        if own:
            super().build_from_config(own)
        if shapes:
            build_configs.build_layers(self, shapes)
            self.built = True

    @internals.keeps_automatic_config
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
