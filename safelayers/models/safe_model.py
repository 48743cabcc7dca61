"""A SafeModel is a Model whose training step cannot be put together wrongly."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from safelayers.frameworks import (
    KerasMetric,
    Tensor,
    internals,
    introspection,
    is_symbolic,
    keras,
    ops,
    register,
    tree,
)
from safelayers.frameworks.base_classes import refuse_other_generation
from safelayers.guarding import context, dry_runs
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.models import (
    analysis,
    batch_checks,
    build_configs,
    ctc_outputs,
    fit_arguments,
    minimizing,
    objective,
    steps,
)
from safelayers.models.guarded import GuardedClass
from safelayers.models.loss_terms import check_signature
from safelayers.models.mask_analysis import floats
from safelayers.models.model_spec import ModelSpec


@register
class SafeModel(GuardedClass, steps.Steps):
    """A `keras.Model` to subclass, or to call as `SafeModel(inputs, outputs)`.

    With nothing overridden it trains as a correct `keras.Model` does. Its layers get the phase's
    training flag, and a step with a fault changes nothing and raises. To change what is trained,
    override `compute_step`.

    Args:
        check_masks: Raise if a mask is lost, and padding then changes the loss.

    Examples:
        >>> inputs = keras.Input((4,))
        >>> model = SafeModel(inputs, keras.layers.Dense(3)(inputs))
        >>> model.compile("adam", AutoCrossentropy(), metrics=[AutoAccuracy()])
        >>> sorted(model.fit(np.ones((2, 4)), np.array([0, 2]), verbose=0).history)
        ['accuracy', 'loss']
    """

    # Our own names begin with `_safe`, which leaves a subclass free to use any other.
    _safe_is_analyzed = analysis.is_analyzed
    _safe_analyze = analysis.analyze
    _safe_may_minimize = minimizing.may_minimize

    def __init__(self, *args: Any, check_masks: bool = True, **kwargs: Any) -> None:
        if len(args) + ("inputs" in kwargs) + ("outputs" in kwargs) >= 2:
            refuse_other_generation(self, *tree.flatten([args, kwargs.get("inputs")]))
            internals.become_functional(self)
        super().__init__(*args, **kwargs)
        check_signature(self.compute_step)
        self.check_masks = check_masks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_symbolic, tree.flatten([args, kwargs]))):
            return super().__call__(*args, **kwargs)
        with steps.forward_pass(self, kwargs.get("training")):
            outputs = super().__call__(*args, **kwargs)
        is_exported = context.current().exported_model is self
        return ctc_outputs.with_blank_padding(self, outputs) if is_exported else outputs

    # What is trained

    def compute_step(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Any, Any]:
        """The loss and the predictions of one batch, for `fit` and `evaluate` alike.

        The loss is a scalar, a `(B,)` vector, to which the sample weights are applied, or a dict
        of either, which is summed and logged by name. Regularisers and `add_loss` are added to it
        once, and in here `compute_loss` leaves them out. If the step reads `self.losses`, or calls
        a `compute_loss` of your own, it must add them itself. The predictions go to the metrics.
        """
        y_pred = self(x)
        is_keras_step = not introspection.overrides(self, "compute_step")
        with self._safe_penalties_as_in_keras() if is_keras_step else contextlib.nullcontext():
            loss = internals.compute_loss(self, x, y, y_pred, sample_weight, training=training)
        if is_keras_step and len(getattr(loss, "shape", ())):
            # Keras logs the mean of a loss that is not reduced, but trains on its sum.
            loss = ops.sum(loss) + ops.stop_gradient(ops.mean(loss) - ops.sum(loss))
        return loss, y_pred

    def minimize(self, loss: Callable[[], Tensor], weights: Any, optimizer: Any = None) -> Tensor:
        """Inside `compute_step`: update `weights` at once to lower `loss()`, and return its value.

        The update also counts the regularisers of these weights, and the `add_loss` terms made
        inside `loss`. A step that calls this gets no other update. `evaluate` only computes.

        Args:
            loss: A function with no arguments. It gives a scalar, or a value for each sample.
            weights: A layer, or a list of layers or variables.
            optimizer: A key of the dict that `compile` was given, if it was given one.
        """
        return minimizing.minimize(self, loss, weights, optimizer)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if context.compute_step_of(self) is None:
            return super().compute_loss(x, y, y_pred, sample_weight)
        is_stock = not introspection.overrides(self, "compute_loss")
        if is_stock and not dry_runs.in_dry_run() and not super().losses:
            objective.require_loss_and_labels(self, y)
        loss = super().compute_loss(x, y, y_pred, sample_weight)
        if (scored := context.current().scored_tensors) is not None:
            rows = internals.compiled_losses(self, y, y_pred, sample_weight)
            scored += floats([output for _, _, output, _ in rows])
        return loss

    @property
    def losses(self) -> list[Tensor]:
        if call := context.compute_step_of(self):
            if call.hides_penalties:
                return [ops.zeros(())]  # Keras would refuse to add up an empty list.
            call.adds_own_penalties |= not internals.inside_layer()  # A layer can only log them.
            if dry_runs.in_dry_run():  # A dry run may collect none.
                return super().losses or [ops.zeros(())]
        return super().losses

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        """As in Keras, but `optimizer` may be a dict of optimizers for `minimize`."""
        if isinstance(optimizer, Mapping) and "class_name" not in optimizer:
            optimizer = minimizing.optimizer_dict(optimizer)
        super().compile(optimizer, *args, **kwargs)
        if isinstance(optimizer, OptimizerDict) and self.optimizer is not optimizer:
            # Keras has given the whole dict one loss scale, but each optimizer needs its own.
            self.optimizer: Any = minimizing.with_loss_scales(optimizer)

    # The loops

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        validation_data = fit_arguments.by_name((x, y, *args), kwargs).get("validation_data")
        batch_checks.check_source(batch_checks.declared_inputs(self), validation_data)
        has_own_loss = introspection.overrides(self, "compute_step", "compute_loss", "train_step")
        if getattr(self, "loss", None) and not has_own_loss:
            batch_checks.refuse_mixing(self)
        with batch_checks.explained(self, x, y):
            return super().fit(x, y, *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with batch_checks.explained(self, x, y):
            return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with batch_checks.predicting(batch_checks.declared_inputs(self), x):
            return super().predict(x, *args, **kwargs)

    # The logs

    def _safe_term_trackers(self) -> list[KerasMetric]:
        return list(ModelSpec.of(self).term_trackers.values())

    def reset_metrics(self) -> None:
        super().reset_metrics()
        for tracker in self._safe_term_trackers():
            tracker.reset_state()

    def get_metrics_result(self) -> dict[str, Any]:
        return objective.with_terms(self, super().get_metrics_result())

    # Saving

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. An output with a `CTCLoss` has blanks in its padding, as from `predict`."""
        with context.updated(exported_model=self):
            return super().export(*args, **kwargs)

    def get_compile_config(self) -> Any:
        config, minimized = super().get_compile_config(), ModelSpec.of(self).minimized
        places = {id(v): place for place, v in enumerate(self.variables)}
        rows = [[key, [places[id(w)] for w in weights]] for key, weights in minimized.items()]
        # A model that is rebuilt from its arguments, as KerasHub's are, forgets what was frozen.
        # The optimizer's saved state would then not fit.
        flags = [layer.trainable for layer in introspection.layers_in(self)]
        own: dict[str, Any] = {"minimized": rows} if rows else {}
        own |= {"trainable": flags} if config and not all(flags) else {}
        return {**config, **own} if own else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not SafeModel.compile:
            super().compile_from_config(config)  # Keras warns that it cannot compile such a model.
            return
        layers, flags = introspection.layers_in(self), config.get("trainable", [])
        if len(flags) == len(layers):  # Otherwise none was frozen, or the class has changed.
            for layer, flag in zip(layers, flags, strict=True):
                if layer.trainable != flag:  # This sets its inner layers too, which come later.
                    layer.trainable = flag
        arguments = {k: v for k, v in config.items() if k not in ("minimized", "trainable")}
        self.compile(**keras.saving.deserialize_keras_object(arguments))
        if self.built:
            variables = self.variables
            for key, places in config.get("minimized", []):
                ModelSpec.of(self).minimized[key] = [variables[place] for place in places]
            minimizing.build_optimizers(self)

    def save_assets(self, folder: str) -> None:
        ctc_outputs.save_settings(self, folder)

    def load_assets(self, folder: str | None) -> None:
        ctc_outputs.load_settings(self, folder)

    def get_build_config(self) -> dict[str, Any] | None:
        config, shapes = super().get_build_config(), build_configs.layer_shapes(self)
        return {**(config or {}), "layers": shapes} if shapes and self.built else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        own = {key: value for key, value in config.items() if key != "layers"}
        shapes = config.get("layers", [])
        if type(self).build is keras.Model.build:
            # Otherwise the model's `build` may make or build the layers.
            build_configs.build_layers(self, shapes)
        if own:
            super().build_from_config(own)
        if shapes:
            build_configs.build_layers(self, shapes)
            self.built: bool = True

    @internals.keeps_automatic_config
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.check_masks else {"check_masks": False})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SafeModel":
        # `check_masks` is set afterwards, since a subclass's constructor need not take it.
        config = dict(config)
        check_masks = config.pop("check_masks", True)
        model = super().from_config(config, custom_objects)
        model.check_masks = model.check_masks and check_masks
        return model


# An .h5 file names its model by the bare name of the class.
keras.saving.get_custom_objects()["SafeModel"] = SafeModel
