"""This module holds a SafeModel's steps, in the form that each backend's trainer calls."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasModel,
    Tensor,
    Tensors,
    get_mask,
    internals,
    introspection,
    keras,
    native,
    ops,
    set_mask,
    tree,
)
from safelayers.frameworks.trainer import Trainer
from safelayers.guarding import context, embedding_ids
from safelayers.models import ctc_outputs, mask_gradients, objective, training_flag
from safelayers.models.model_spec import ModelSpec

# This takes the tensor that a test step is differentiated by, and gives the loss and other results.
Forward = Callable[[Tensor | None], tuple[Tensor, Any]]


@contextlib.contextmanager
def forward_pass(
    model: KerasModel, training: Any, weights: Tensors | None = None
) -> Iterator[None]:
    """Surround a call of the whole model. On JAX, `weights` are the trainable values."""
    flag = training if isinstance(training, bool) else None
    is_outermost, step = internals.current_flag() is None, training_flag.hand_written_step(model)
    is_export = context.current().step is None and native.current_trace() is not None
    with contextlib.ExitStack() as scopes:
        if is_outermost and step is not None:
            if flag and step.training:
                training_flag.note_own_flag(step)
            flag = training_flag.default_flag(step) if flag is None else flag
            if flag and not introspection.overrides(model, "compute_step"):
                scopes.enter_context(mask_gradients.checking(model, True, weights))
        elif is_outermost and is_export:
            scopes.enter_context(embedding_ids.checked(introspection.layers_in(model)))
        with training_flag.phase(flag, model):
            yield


def _train(model: KerasModel, data: Any) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    total_loss = functools.partial(objective.total_loss, model, x, y, sample_weight, True)
    spec = ModelSpec.of(model)

    def loss_to_descend() -> tuple[Tensor | None, Any]:
        loss, y_pred = _masks_on_values(*total_loss())
        # A branch that the dry run did not take may have called `minimize` for the first time.
        return None if spec.minimized else loss, y_pred

    if spec.minimized:
        with native.without_gradients():
            _, y_pred = total_loss()
    else:
        y_pred = native.descend(model, loss_to_descend)
    return model.compute_metrics(x, y, y_pred, sample_weight)


def _test(model: KerasModel, data: Any) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    forward = functools.partial(objective.total_loss, model, x, y, sample_weight, False)
    return model.compute_metrics(x, y, _tested(model, forward)[1], sample_weight)


def _tested(model: KerasModel, forward: Forward) -> tuple[Tensor, Any]:
    """Run a test step's forward pass, and a backward pass only if it has lost masks to test."""
    has_lost_masks = mask_gradients.lost_masks(model, False)
    return _with_backward_pass(model, forward) if has_lost_masks else forward(None)


class _StepsOnVariables(Trainer):
    """These are the steps on TensorFlow and torch, which write to the variables."""

    def train_step(self, data: Any) -> Any:
        return _train(self, data)

    def test_step(self, data: Any) -> Any:
        return _test(self, data)

    def predict_step(self, data: Any) -> Any:
        return ctc_outputs.with_blank_padding(self, super().predict_step(data))


class _StepsOnValues(Trainer):
    """These are the steps on JAX.

    They are Keras's own, unless the step assigns trainable weights.
    """

    def train_step(self, state: Any, data: Any) -> Any:
        if not ModelSpec.of(self).minimized and not _assigns_weights(self, True):
            return super().train_step(state, data)
        return _on_variables(self, _train, state, data)

    def test_step(self, state: Any, data: Any) -> Any:
        if not _assigns_weights(self, False) or mask_gradients.lost_masks(self, False):
            return super().test_step(state, data)
        return _on_variables(self, _test, state, data)

    def predict_step(self, state: Any, data: Any) -> Any:
        outputs, state = super().predict_step(state, data)
        return ctc_outputs.with_blank_padding(self, outputs), state

    def stateless_call(
        self, trainable_variables: Tensors, *args: Any, training: Any = None, **kwargs: Any
    ) -> Any:
        """Settle the training flag, since Keras goes straight to `call` here, past `__call__`."""
        with forward_pass(self, training, trainable_variables):
            if internals.takes_flag(self):
                kwargs["training"] = internals.current_flag()
            return super().stateless_call(trainable_variables, *args, **kwargs)

    def compute_loss_and_updates(
        self,
        trainable_variables: Tensors,
        non_trainable_variables: Tensors,
        metrics_variables: Tensors,
        x: Any,
        y: Any,
        sample_weight: Any,
        training: bool = False,
        optimizer_variables: Any = None,
    ) -> Any:
        groups = [self.non_trainable_variables, self.metrics_variables, self.trainable_variables]
        values = [*non_trainable_variables, *metrics_variables, *trainable_variables]
        is_scaled = training and self.optimizer is not None
        if is_scaled:
            groups.append(self.optimizer.variables)
            values += optimizer_variables
        mapping = list(zip((v for group in groups for v in group), values, strict=True))

        def forward(anchor: Tensor | None) -> tuple[Tensor, Any]:
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                loss, y_pred = _masks_on_values(
                    *objective.total_loss(
                        self, x, y, sample_weight, training, anchor, tracked=False
                    )
                )
                scaled = self.optimizer.scale_loss(loss) if is_scaled else loss
            updates = ([scope.get_current_value(v) for v in group] for group in groups[:2])
            return scaled, (loss, y_pred, *updates)

        return forward(None) if training else _tested(self, forward)


Steps: Any = _StepsOnValues if native.has_stateless_steps else _StepsOnVariables


def _assigns_weights(model: KerasModel, training: bool) -> bool:
    assigned = set(map(id, objective.assigned_variables(model, training)))
    return not assigned.isdisjoint(map(id, model.trainable_variables))


def _on_variables(
    model: KerasModel, step: Callable[[KerasModel, Any], Any], state: Any, data: Any
) -> Any:
    """Run a step that writes to variables as a pure function of their values."""
    slots = [model.optimizer.variables] if len(state) == 4 else []
    weights = model.trainable_variables, model.non_trainable_variables
    groups = *weights, *slots, model.metrics_variables
    mapping = zip(itertools.chain(*groups), itertools.chain(*state), strict=True)
    with keras.StatelessScope(list(mapping), collect_losses=True) as scope:
        logs = step(model, data)
    return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)


def _masks_on_values(loss: Tensor, y_pred: Any) -> tuple[Tensor, Any]:
    """Copy each output's mask to its bare value, which the metrics get outside JAX's gradient."""
    for output in tree.flatten(y_pred):
        if native.primal(output) is not output and (mask := get_mask(output)) is not None:
            set_mask(native.primal(output), mask)
    return loss, y_pred


def _with_backward_pass(model: KerasModel, forward: Forward) -> tuple[Tensor, Any]:
    """Run `forward` with a backward pass, so that the hooks on lost masks see their gradients.

    The backward pass may fail, since what a model does only in inference, such as a search, need
    have no gradient.
    """

    def listed(anchors: list[Tensor]) -> tuple[list[Tensor], Any]:
        loss, rest = forward(anchors[0])
        return [loss], rest

    try:
        (loss,), rest, pull = native.vjp(listed, [ops.zeros((), "float32")])
    except ValueError as error:
        if isinstance(error, SafeLayersError) or not native.has_stateless_steps:
            raise
        _log_unchecked(model, error)
        return forward(None)  # JAX fails already in the forward pass, as on a callback to the host.
    try:
        pull([ops.ones_like(loss)])
    except (ValueError, LookupError, RuntimeError, NotImplementedError) as error:
        if isinstance(error, SafeLayersError):
            raise
        _log_unchecked(model, error)
    return loss, rest


def _log_unchecked(model: KerasModel, error: Exception) -> None:
    """Say once that `evaluate` cannot test lost masks. It is no warning, since `fit` still does."""
    spec = ModelSpec.of(model)
    if not spec.has_warned_of_masks:
        spec.has_warned_of_masks = True
        logging.getLogger("safelayers").warning(
            "The test of lost masks is off in evaluate for the model %r, which has no gradient in "
            "inference (%.200s). It is still on in training.",
            model.name,
            error,
        )
