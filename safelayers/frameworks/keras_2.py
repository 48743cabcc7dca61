"""This module overrides what differs in `tf_keras`. `keras_3.py` and `interface.py` document it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tf_keras.src.engine.base_layer_utils import call_context
from tf_keras.src.engine.compile_utils import match_dtype_and_rank
from tf_keras.src.engine.functional import Functional
from tf_keras.src.saving.object_registration import _GLOBAL_CUSTOM_NAMES
from tf_keras.src.utils.losses_utils import scale_loss_for_distribution

from safelayers.frameworks import on_tensorflow
from safelayers.frameworks.call_context import Observer
from safelayers.frameworks.config import (
    KerasLayer,
    KerasMetric,
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    keras,
    tree,
)
from safelayers.frameworks.containers import bare
from safelayers.frameworks.interface import Function, Objective, on_tensors
from safelayers.frameworks.keras_3 import Keras3, Scope
from safelayers.frameworks.patching import patch_attributes


class UnderKeras2(on_tensorflow.Native):
    def with_autograph(self, function: Function) -> Function:
        autograph = tf.__internal__.autograph
        return autograph.tf_convert(function, autograph.control_status_ctx())

    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        tf.function(function).get_concrete_function(*on_tensors(on_tensorflow.spec_of, data))

    def scaled(self, optimizer: KerasOptimizer, loss: Tensor) -> Tensor:
        return optimizer.get_scaled_loss(loss) if hasattr(optimizer, "get_scaled_loss") else loss

    def apply(
        self, optimizer: KerasOptimizer, gradients: list[Any], weights: list[KerasVariable]
    ) -> None:
        if hasattr(optimizer, "get_unscaled_gradients"):
            gradients = optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

    def descend(self, model: KerasModel, objective: Objective) -> Any:
        with tf.GradientTape() as tape:
            loss, rest = objective()
        if loss is not None and (weights := model.trainable_weights):
            model.optimizer.minimize(loss, weights, tape=tape)
        return rest


def _with_flag(state: dict[str, Any], training: bool | None) -> dict[str, Any]:
    """Return a call context's state with this training flag.

    tf_keras keeps the flag by itself up to 2.19, and among other arguments from then on.
    """
    arguments = {**state.get("call_context_args", {}), "training": training}
    return {**state, "training": training, "call_context_args": arguments}


class Keras2(Keras3):
    Functional = Functional
    registered_names = _GLOBAL_CUSTOM_NAMES
    optimizer_bases = keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer
    apply = "apply_gradients"
    optimizer_arguments: Any = {}  # noqa: RUF012
    takes_python_iterators = False
    divides_mean_losses = True

    def current_flag(self) -> bool | None:
        return call_context().training

    def inside_layer(self) -> bool:
        return call_context().layer is not None

    def phase(  # type: ignore[override]
        self, training: bool, observer: Observer, observe_all: bool, layer: KerasLayer | None
    ) -> Scope:
        context = call_context()

        def enter(layer: KerasLayer, *args: Any, **kwargs: Any) -> Any:
            if layer is not None:
                observer(layer, kwargs.get("call_context_args", kwargs).get("training"))
            return type(context).enter(context, layer, *args, **kwargs)

        # tf_keras clears the losses on a call that no other encloses.
        enclosed = {"in_call": True} if observe_all else {}
        state = _with_flag(context._state, training)
        return patch_attributes(context, _state=state, enter=enter, **enclosed)

    def outside_phase(self) -> Scope:
        if self.inside_layer():
            return contextlib.nullcontext()
        return patch_attributes(call_context(), _state=_with_flag(call_context()._state, None))

    def takes_flag(self, model: KerasModel) -> bool:
        return True

    def own_variables(self, layer: KerasLayer) -> list[KerasVariable]:
        return [*layer._trainable_weights, *layer._non_trainable_weights]

    def variable_name(self, variable: KerasVariable) -> str:
        return "/".join(variable.name.partition(":")[0].split("/")[-2:])

    @contextlib.contextmanager
    def no_updates(self) -> Iterator[list[tuple[KerasVariable, Tensor]]]:
        yield []

    @contextlib.contextmanager
    def losses_kept(self, layer: KerasLayer) -> Iterator[None]:
        losses = list(layer._eager_losses)
        try:
            yield
        finally:
            layer._thread_local._eager_losses = losses

    def added_losses(self, layer: KerasLayer) -> list[Tensor]:
        return list(layer._eager_losses)

    def regularisers(self, model: KerasModel, weights: list[KerasVariable]) -> list[Tensor]:
        makers = (make for layer in model._flatten_layers() for make in layer._callable_losses)
        return [term for make in makers if (term := make()) is not None]

    def assigned(self, model: KerasModel) -> list[KerasVariable]:
        return list(model.variables)

    def keep_losses_apart(self, layer: KerasLayer) -> None:
        """Do nothing, since tf_keras already keeps each thread's losses apart."""

    def graph_operations(self, model: KerasModel) -> list[Any] | None:
        return list(model.layers) if isinstance(model, Functional | keras.Sequential) else None

    def functional_subclass_members(self, cls: Any) -> dict[str, Any]:
        # The graph is saved only for a constructor with just these arguments.
        def init(
            self: KerasModel,
            inputs: Any,
            outputs: Any,
            name: Any = None,
            trainable: Any = True,
            **kwargs: Any,
        ) -> None:
            cls.__init__(self, inputs, outputs, name=name, trainable=trainable, **kwargs)

        return {"__init__": init} if inspect.getfullargspec(cls.__init__).varargs else {}

    def compile_token(self, model: KerasModel) -> Any:
        return model.compiled_loss

    loss_container = compile_token

    def metric_container(self, model: KerasModel) -> Any:
        return model.compiled_metrics

    def metrics_variables(self, model: KerasModel) -> list[KerasVariable]:
        terms: Any = getattr(model, "_safe_term_trackers", list)()
        return [v for metric in (*model.metrics, *terms) for v in metric.variables]

    def loss_tracker(self, model: KerasModel) -> None:
        return None

    def output_trackers(self, model: KerasModel) -> list[KerasMetric]:
        return []

    def compiled_losses(
        self, model: KerasModel, y: Any, y_pred: Any, weights: Any
    ) -> list[tuple[Any, ...]]:
        container = model.compiled_loss
        y, weights = (tree.flatten(container._conform_to_outputs(y_pred, x)) for x in (y, weights))
        rows = zip(map(bare, container._losses), y, tree.flatten(y_pred), weights, strict=False)
        return [row for row in rows if row[0] is not None]

    def compiled_loss(self, model: KerasModel, y: Any, y_pred: Any) -> Tensor:
        container = model.compiled_loss
        y = tree.flatten(container._conform_to_outputs(y_pred, y))
        if not container.built:
            container.build(y_pred)
        rows = zip(
            container._losses, container._loss_weights, y, tree.flatten(y_pred), strict=False
        )
        return scale_loss_for_distribution(
            sum(
                tf.cast(loss(*match_dtype_and_rank(labels, output, None)[:2]), "float32")
                * (1.0 if weight is None else weight)
                for loss, weight, labels, output in rows
                if loss is not None
            )
        )

    def compute_loss(self, model: KerasModel, *batch: Any, training: bool) -> Tensor:
        return model.compute_loss(*batch)

    def steps_per_execution(self, model: KerasModel) -> int:
        return int(model.steps_per_execution.numpy())

    def runs_out_of_data(
        self, model: KerasModel, source: Any, batches: int, steps: int, epochs: int
    ) -> bool:
        # A dataset starts again only if an epoch takes all of it. Other data never runs dry sooner.
        is_continued = isinstance(source, tf.data.Dataset) and steps != batches
        return steps * (epochs if is_continued else 1) > batches

    def steps_made(self, optimizer: KerasOptimizer) -> int:
        return int(optimizer.iterations.numpy())

    def read_update(self, optimizer: KerasOptimizer, apply: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
        variables = [variable for _, variable in pairs]
        return (
            [gradient for gradient, _ in pairs],
            variables,
            lambda new: apply(list(zip(new, variables, strict=True)), *args[1:], **kwargs),
        )

    def optimizer_state(self, optimizer: KerasOptimizer) -> list[KerasVariable]:
        own = optimizer.variables
        variables = list(own() if callable(own) else own)
        if getattr(optimizer, "dynamic", False):
            variables += [optimizer._loss_scale._current_loss_scale, optimizer.dynamic_counter]
        return variables

    def build_optimizer(self, optimizer: KerasOptimizer, variables: list[KerasVariable]) -> None:
        with tf.init_scope():
            if hasattr(optimizer, "build"):
                optimizer.build(variables)
            else:
                getattr(optimizer, "inner_optimizer", optimizer)._create_all_weights(variables)

    def optimized(self, optimizer: KerasOptimizer) -> list[KerasVariable]:
        return []

    def is_built(self, optimizer: KerasOptimizer) -> bool:
        return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_built", False)

    def loss_scale(self, optimizer: KerasOptimizer) -> Tensor | None:
        scales = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
        return optimizer.loss_scale if scales and optimizer.dynamic else None

    def learning_rate(self, optimizer: KerasOptimizer) -> Any:
        rate = getattr(optimizer, "_learning_rate", optimizer.learning_rate)
        scheduled = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        return rate(optimizer.iterations) if scheduled else rate
