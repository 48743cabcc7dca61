"""This module holds our uses of Keras 3's private parts. `keras_2.py` overrides what differs."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras as keras3
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.backend.common.masking import set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.backend.common.symbolic_scope import SymbolicScope, in_symbolic_scope
from keras.src.models import functional
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving.object_registration import GLOBAL_CUSTOM_NAMES

from safelayers.frameworks.call_context import Observer, ScopedContext
from safelayers.frameworks.config import (
    FRAMEWORK,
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
from safelayers.frameworks.patching import patch_attributes

Scope = contextlib.AbstractContextManager[Any]
_CONTEXT = "current_call_ctx"


class Keras3:
    Functional: Any = functional.Functional
    registered_names: dict[Any, str] = GLOBAL_CUSTOM_NAMES
    optimizer_bases: tuple[type, ...] = (BaseOptimizer,)
    apply = "apply"  # Every update of variables passes through this method of an optimizer.
    optimizer_arguments: Any = {"learning_rate": 0.0}  # noqa: RUF012 (The base class needs it.)
    takes_python_iterators = True  # This is about `train_function` on TensorFlow.
    # tf_keras divides a mean loss among the replicas after it has returned.
    divides_mean_losses = False
    # Losses, metrics and optimizers keep their functions, arguments and schedules by these names.
    private_settings = "_fn", "_fn_kwargs", "_learning_rate"
    # Inside this scope Keras knows that tensors are placeholders, as when it builds a model.
    symbolic_scope = SymbolicScope
    in_symbolic_scope = staticmethod(in_symbolic_scope)
    in_stateless_scope = staticmethod(in_stateless_scope)

    # The training flag

    def current_flag(self) -> bool | None:
        """Return the flag that a layer called here would get."""
        context = get_global_attribute(_CONTEXT)
        if isinstance(context, ScopedContext):
            return context.current()["training"]
        return None if context is None else context.get_value("training")

    def inside_layer(self) -> bool:
        """Return whether some layer's `call` is running."""
        context = get_global_attribute(_CONTEXT)
        return context is not None and not (
            isinstance(context, ScopedContext) and context.is_idle()
        )

    @contextlib.contextmanager
    def phase(
        self, training: bool, observer: Observer, observe_all: bool, layer: KerasLayer | None
    ) -> Iterator[None]:
        """Give this flag to each layer that is passed none. `layer`, if any, is about to run."""
        outer, outermost = get_global_attribute(_CONTEXT), not self.inside_layer()
        if layer is not None and outermost and not observe_all:
            layer._clear_losses()
        values = (
            outer.current() if isinstance(outer, ScopedContext) else vars(outer) if outer else {}
        )
        context = ScopedContext(
            {**values, "training": training}, outermost and layer is None, observer, observe_all
        )
        with _context_set(context):
            yield
        context.calls.clear()

    def outside_phase(self) -> Scope:
        """Return a scope with no training flag, unless a layer is running, whose flag holds."""
        return contextlib.nullcontext() if self.inside_layer() else _context_set(None)

    def takes_flag(self, model: KerasModel) -> bool:
        return model._call_has_training_arg

    def call_as_keras_does(self, model: KerasModel, x: Any, training: bool) -> Any:
        return model(x, training=training) if self.takes_flag(model) else model(x)

    def frozen(self, layer: KerasLayer) -> Scope:
        """Freeze a BatchNorm's statistics. Setting `trainable` would freeze its weights too."""
        return patch_attributes(layer, _trainable=False)

    def without_cudnn(self, rnn: KerasLayer) -> Scope:
        """Have an RNN run its plain loop. The second name is that of tf_keras."""
        return patch_attributes(rnn, use_cudnn=False, _could_use_gpu_kernel=False)

    def needs_right_padding(self, rnn: KerasLayer) -> bool:
        """Return whether an RNN will hand its mask to cuDNN, which takes no other padding.

        Only Keras 3 on TensorFlow does that unchecked. It gives up XLA for just those layers.
        """
        is_fused = isinstance(rnn, keras3.layers.LSTM | keras3.layers.GRU)
        return FRAMEWORK == "tensorflow" and is_fused and not rnn.supports_jit

    # The state of layers

    def own_variables(self, layer: KerasLayer) -> list[KerasVariable]:
        seeds = [generator.state for generator in layer._seed_generators]
        return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]

    def variable_name(self, variable: KerasVariable) -> str:
        """Return a variable's name for messages, in the form `layer/weight`."""
        return "/".join(variable.path.split("/")[-2:])

    @contextlib.contextmanager
    def no_updates(self) -> Iterator[list[tuple[KerasVariable, Tensor]]]:
        """Drop the updates and losses made inside the block.

        The list that is yielded gets the updates of random seeds, which the caller must apply.
        """
        seeds: list[tuple[KerasVariable, Tensor]] = []
        with _DiscardingScope(seeds):
            yield seeds

    def clear_losses(self, model: KerasModel) -> None:
        """Forget an earlier step's `add_loss` terms, since a step need not call the whole model."""
        model._clear_losses()

    def losses_kept(self, layer: KerasLayer) -> Scope:
        """Protect the `add_loss` terms that a step has yet to add, which a new call would clear."""
        return patch_attributes(layer, _losses=[], _loss_ids=set())

    def added_losses(self, layer: KerasLayer) -> list[Tensor]:
        """Return the layer's own `add_loss` terms and activity losses."""
        return layer._get_own_losses()

    def regularisers(self, model: KerasModel, weights: list[KerasVariable]) -> list[Tensor]:
        """Return the penalties on these weights. tf_keras gives those on all the others too."""
        return [w.regularizer(w.value) for w in weights if w.regularizer is not None]

    def assigned(self, model: KerasModel) -> list[KerasVariable]:
        """Return the model's variables that a dry run may have assigned. Call this at its end."""
        return [v for v in model.variables if id(v) in get_stateless_scope().state_mapping]

    def keep_losses_apart(self, layer: KerasLayer) -> None:
        """Give each thread its own `add_loss` terms.

        Replicas are threads that take turns at each sum, so they would mix their terms up.
        """
        if not isinstance(layer._losses, _PerThread):
            losses = _PerThread()
            losses.extend(layer._losses)
            vars(layer)["_losses"] = losses

    # Functional models

    def graph_operations(self, model: KerasModel) -> list[Any] | None:
        """Return the layers and bare operations of a Sequential or functional model, else None."""
        if isinstance(model, keras.Sequential):
            return list(model.layers)
        return list(model.operations) if isinstance(model, self.Functional) else None

    def become_functional(self, model: KerasModel) -> None:
        """Make one instance functional. Keras would rewrite its class, and break the others."""
        cls: Any = type(model)
        if not isinstance(model, self.Functional):
            object.__setattr__(model, "__class__", _functional_subclass(self, cls))
            if cls in self.registered_names:
                self.registered_names[type(model)] = self.registered_names[cls]

    def functional_subclass_members(self, cls: Any) -> dict[str, Any]:
        """Return the attributes that the functional subclass of `cls` needs."""
        # pickle could not find that subclass by name, so this method must stay bound to `cls`.
        members: dict[str, Any] = {"_unpickle_model": staticmethod(cls._unpickle_model)}
        if hasattr(functional, "operation_fn") and cls.call is keras.Model.call:
            members["call"] = _call_with_recorded_flags
        return members

    def keeps_automatic_config(self, get_config: Any) -> Any:
        """Mark `get_config` as the default, so that Keras still records a subclass's arguments."""
        get_config._is_default = True
        return get_config

    # What `compile` was given

    def compile_token(self, model: KerasModel) -> Any:
        """Return an object that each `compile` makes anew, by which a new `compile` is noticed."""
        return model._loss_tracker

    def loss_container(self, model: KerasModel) -> Any:
        return model._compile_loss

    def metric_container(self, model: KerasModel) -> Any:
        return model._compile_metrics

    def has_compiled_metrics(self, model: KerasModel) -> bool:
        names = "_user_metrics", "_user_weighted_metrics"
        given = [getattr(self.metric_container(model), name, None) for name in names]
        return any(metric is not None for metric in tree.flatten(given))

    def metrics_variables(self, model: KerasModel) -> list[KerasVariable]:
        return model.metrics_variables

    def loss_tracker(self, model: KerasModel) -> KerasMetric | None:
        """Return the mean that Keras logs as "loss", if it keeps one for every compiled model."""
        return model._loss_tracker

    def output_trackers(self, model: KerasModel) -> list[KerasMetric]:
        """Return the means in which each output's loss is logged."""
        return model._compile_loss.metrics if model._compile_loss else []

    def compiled_losses(
        self, model: KerasModel, y: Any, y_pred: Any, weights: Any
    ) -> list[tuple[Any, ...]]:
        """Return `(loss, labels, output, sample weights)` for each compiled loss that has run."""
        container = model._compile_loss
        if container is None:
            return []
        if isinstance(y, dict) and not isinstance(y_pred, dict):
            y = [y.get(name) for name in model.output_names]
        y, y_pred = (_packed(container._y_pred_build_structure, x) for x in (y, y_pred))
        return [
            (bare(row.loss), *(_at(x, row.path) for x in (y, y_pred, weights)))
            for row in container._flat_losses
        ]

    def compiled_loss(self, model: KerasModel, y: Any, y_pred: Any) -> Tensor:
        """Return the compiled loss with no penalties. Outside a stateless scope it is tracked."""
        return model._compile_loss(y, y_pred, None)

    def compute_loss(self, model: KerasModel, *batch: Any, training: bool) -> Tensor:
        """Call the model's `compute_loss`, with the training flag if an override takes it."""
        return model._compute_loss(*batch, training)

    def shards_weights(self) -> bool:
        """Return whether the weights may be spread over several devices."""
        return isinstance(keras3.distribution.distribution(), keras3.distribution.ModelParallel)

    def forget_validation_data(self, model: KerasModel) -> None:
        """Drop what a `fit` has kept after an error. tf_keras would validate on it again."""
        vars(model).pop("_eval_data_handler", None)

    def steps_per_execution(self, model: KerasModel) -> int:
        """Return it as an integer. In tf_keras it is a variable, which may be mirrored."""
        return model.steps_per_execution

    def runs_out_of_data(
        self, model: KerasModel, source: Any, batches: int, steps: int, epochs: int
    ) -> bool:
        """Return whether `fit` leaves an epoch short of its steps, on data of so many batches.

        Each epoch goes on where the last one ended, and the data starts again only between epochs.
        """
        taken = -(-steps // model.steps_per_execution) * model.steps_per_execution
        last_start = min((batches - 1) // taken, epochs - 1) * taken
        return batches - last_start < steps

    # Optimizers

    def steps_made(self, optimizer: KerasOptimizer) -> int:
        """Return the step at which a schedule is read, which counts accumulated steps too."""
        return int(getattr(optimizer, "_iterations", optimizer.iterations).numpy())

    def optimizer_classes(self) -> list[type]:
        """Return every class of optimizer that has been defined, the user's own included."""
        classes = list(self.optimizer_bases)
        for cls in classes:
            classes += cls.__subclasses__()
        return classes

    def read_update(self, optimizer: KerasOptimizer, apply: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the gradients and variables of a call of `apply`, and a function to make it.

        That function takes the gradients to apply in place of the given ones.
        """
        names = "grads", "trainable_variables"
        named = dict(zip(names, args, strict=False))
        named |= {name: kwargs.pop(name) for name in names if name in kwargs}
        variables = list(named.get("trainable_variables") or self.optimized(optimizer))
        return (
            list(named["grads"]),
            variables,
            lambda new: apply(new, variables, *args[2:], **kwargs),
        )

    def optimized(self, optimizer: KerasOptimizer) -> list[KerasVariable]:
        """Return the weights that an optimizer was built for."""
        # The LossScaleOptimizer of Keras 3.10 keeps no weights itself.
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return getattr(inner, "_trainable_variables", [])

    def optimizer_state(self, optimizer: KerasOptimizer) -> list[KerasVariable]:
        """Return every variable that an update may change, except the weights."""
        return list(optimizer.variables)

    def is_built(self, optimizer: KerasOptimizer) -> bool:
        return optimizer.built

    def build_optimizer(self, optimizer: KerasOptimizer, variables: list[KerasVariable]) -> None:
        if not optimizer.built:
            optimizer.build(variables)

    def loss_scale(self, optimizer: KerasOptimizer) -> Tensor | None:
        """Return the loss scale if the optimizer lowers it after an overflow, or else None."""
        if not isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer):
            return None
        scale = optimizer.dynamic_scale if optimizer.built else optimizer.initial_scale
        return keras3.ops.convert_to_tensor(scale)

    def learning_rate(self, optimizer: KerasOptimizer) -> Any:
        return optimizer.learning_rate

    def rate_holder(self, optimizer: KerasOptimizer) -> Any:
        """Return the variable or the schedule behind the learning rate."""
        return optimizer._learning_rate if hasattr(optimizer, "_learning_rate") else optimizer.lr


@contextlib.contextmanager
def _context_set(context: ScopedContext | None) -> Iterator[None]:
    outer = get_global_attribute(_CONTEXT)
    set_global_attribute(_CONTEXT, context)
    try:
        yield
    finally:
        set_global_attribute(_CONTEXT, outer)


class _DiscardingScope(keras3.StatelessScope):
    def __init__(self, seeds: list[tuple[KerasVariable, Tensor]]) -> None:
        super().__init__()
        outer = get_stateless_scope()
        self.state_mapping, self.seeds = {} if outer is None else dict(outer.state_mapping), seeds

    def add_update(self, update: Any) -> None:
        super().add_update(update)
        if update[0].name == "seed_generator_state":
            self.seeds.append(update)


class _PerThread(threading.local, collections.UserList[Tensor]):
    def __init__(self) -> None:
        self.data = []

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


@functools.cache
def _functional_subclass(generation: Keras3, cls: Any) -> type:
    members = {"__module__": cls.__module__, **generation.functional_subclass_members(cls)}
    subclass = type(cls)(cls.__name__, (cls, generation.Functional), members)
    subclass.__qualname__ = cls.__qualname__
    return subclass


def _call_with_recorded_flags(
    self: KerasModel, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Run a functional model so that each layer keeps the training flag it was called with.

    Before 3.16 Keras overrules that flag. It also records each layer's default as if it had been
    passed, so only other values count.
    """

    def with_flag(operation: Any) -> Callable[..., Any]:
        signature = getattr(operation, "_call_signature", None)
        default = getattr(signature and signature.parameters.get("training"), "default", None)

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training", default) == default:
                kwargs.pop("training", None)
            return operation(*args, **kwargs)

        return call

    inputs = self._standardize_inputs(inputs)
    for x, x_mask in zip(inputs, tree.flatten(mask), strict=False):
        if x_mask is not None:
            set_keras_mask(x, x_mask)
    return functional.unpack_singleton(self._run_through_graph(inputs, with_flag))


def _packed(like: Any, x: Any) -> Any:
    flat = tree.flatten(x)
    return tree.pack_sequence_as(like, flat) if len(flat) == len(tree.flatten(like)) else None


def _at(x: Any, path: Any) -> Any:
    for key in path:
        x = x[key] if tree.is_nested(x) else x
    return x
