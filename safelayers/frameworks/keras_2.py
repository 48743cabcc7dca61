"""Where `tf_keras` differs from Keras 3. `keras_3.py` and `interface.py` say what each does."""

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
from safelayers.frameworks.config import KerasModel, Tensor, keras, tree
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

    def scaled(self, optimizer: Any, loss: Tensor) -> Tensor:
        return optimizer.get_scaled_loss(loss) if hasattr(optimizer, "get_scaled_loss") else loss

    def apply(self, optimizer: Any, gradients: list[Any], weights: list[Any]) -> None:
        if hasattr(optimizer, "get_unscaled_gradients"):
            gradients = optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

    def descend(self, model: Any, objective: Objective) -> Any:
        with tf.GradientTape() as tape:
            loss, rest = objective()
        if loss is not None and (weights := model.trainable_weights):
            model.optimizer.minimize(loss, weights, tape=tape)
        return rest


def _with_flag(state: dict[str, Any], training: bool | None) -> dict[str, Any]:
    """The flag stands by itself up to 2.19, and then among other arguments."""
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

    def phase(self, training: bool, observer: Observer, watchful: bool, layer: Any) -> Scope:  # type: ignore[override]
        context = call_context()

        def enter(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if layer is not None:
                observer(layer, kwargs.get("call_context_args", kwargs).get("training"))
            return type(context).enter(context, layer, *args, **kwargs)

        # It clears the losses on a call that no other encloses.
        enclosed = {"in_call": True} if watchful else {}
        state = _with_flag(context._state, training)
        return patch_attributes(context, _state=state, enter=enter, **enclosed)

    def outside_phase(self) -> Scope:
        if self.inside_layer():
            return contextlib.nullcontext()
        return patch_attributes(call_context(), _state=_with_flag(call_context()._state, None))

    def takes_flag(self, model: Any) -> bool:
        return True

    def own_variables(self, layer: Any) -> list[Any]:
        return [*layer._trainable_weights, *layer._non_trainable_weights]

    def variable_name(self, variable: Any) -> str:
        return "/".join(variable.name.partition(":")[0].split("/")[-2:])

    @contextlib.contextmanager
    def no_updates(self) -> Iterator[list[tuple[Any, Tensor]]]:
        yield []

    @contextlib.contextmanager
    def losses_kept(self, layer: Any) -> Iterator[None]:
        losses = list(layer._eager_losses)
        try:
            yield
        finally:
            layer._thread_local._eager_losses = losses

    def added_losses(self, layer: Any) -> list[Tensor]:
        return list(layer._eager_losses)

    def regularisers(self, model: Any, weights: list[Any]) -> list[Tensor]:
        makers = (make for layer in model._flatten_layers() for make in layer._callable_losses)
        return [term for make in makers if (term := make()) is not None]

    def assigned(self, model: Any) -> list[Any]:
        return list(model.variables)

    def keep_losses_apart(self, layer: Any) -> None:
        """Here each thread has its own."""

    def graph_operations(self, model: Any) -> list[Any] | None:
        return list(model.layers) if isinstance(model, Functional | keras.Sequential) else None

    def twin_members(self, cls: Any) -> dict[str, Any]:
        # The graph is saved only for a constructor with just these arguments.
        def init(
            self: Any,
            inputs: Any,
            outputs: Any,
            name: Any = None,
            trainable: Any = True,
            **kwargs: Any,
        ) -> None:
            cls.__init__(self, inputs, outputs, name=name, trainable=trainable, **kwargs)

        return {"__init__": init} if inspect.getfullargspec(cls.__init__).varargs else {}

    def compile_token(self, model: Any) -> Any:
        return model.compiled_loss

    loss_container = compile_token

    def metric_container(self, model: Any) -> Any:
        return model.compiled_metrics

    def metrics_variables(self, model: Any) -> list[Any]:
        terms: Any = getattr(model, "_safe_term_trackers", list)()
        return [v for metric in (*model.metrics, *terms) for v in metric.variables]

    def loss_tracker(self, model: KerasModel) -> None:
        return None

    def output_trackers(self, model: Any) -> list[Any]:
        return []

    def compiled_losses(
        self, model: Any, y: Any, y_pred: Any, weights: Any
    ) -> list[tuple[Any, ...]]:
        container = model.compiled_loss
        y, weights = (tree.flatten(container._conform_to_outputs(y_pred, x)) for x in (y, weights))
        rows = zip(map(bare, container._losses), y, tree.flatten(y_pred), weights, strict=False)
        return [row for row in rows if row[0] is not None]

    def compiled_loss(self, model: Any, y: Any, y_pred: Any) -> Tensor:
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

    def compute_loss(self, model: Any, *batch: Any, training: bool) -> Tensor:
        return model.compute_loss(*batch)

    def read_update(self, optimizer: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
        variables = [variable for _, variable in pairs]
        return (
            [gradient for gradient, _ in pairs],
            variables,
            lambda new: apply(list(zip(new, variables, strict=True)), *args[1:], **kwargs),
        )

    def optimizer_state(self, optimizer: Any) -> list[Any]:
        own = optimizer.variables
        variables = list(own() if callable(own) else own)
        if getattr(optimizer, "dynamic", False):
            variables += [optimizer._loss_scale._current_loss_scale, optimizer.dynamic_counter]
        return variables

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        with tf.init_scope():
            if hasattr(optimizer, "build"):
                optimizer.build(variables)
            else:
                getattr(optimizer, "inner_optimizer", optimizer)._create_all_weights(variables)

    def optimized(self, optimizer: Any) -> list[Any]:
        return []

    def is_built(self, optimizer: Any) -> bool:
        return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_built", False)

    def loss_scale(self, optimizer: Any) -> Tensor | None:
        scales = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
        return optimizer.loss_scale if scales and optimizer.dynamic else None

    def learning_rate(self, optimizer: Any) -> Any:
        rate = getattr(optimizer, "_learning_rate", optimizer.learning_rate)
        scheduled = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        return rate(optimizer.iterations) if scheduled else rate
