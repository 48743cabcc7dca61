"""A SafeModel's steps of training and testing, in the form that each framework's trainer calls."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, get_mask, internals, keras, native, ops, set_mask, tree
from safelayers.models.guarded import Guarded

# From what the loss is differentiated by in a test step, to the loss and whatever came with it.
Forward = Callable[[Tensor | None], tuple[Tensor, Any]]


class Steps(Guarded):
    _safe_total_loss: Callable[..., tuple[Tensor, Any]]
    _safe_forward_pass: Callable[..., contextlib.AbstractContextManager[None]]
    _safe_suspects: Callable[[bool], list[Any]]
    _safe_minimizes: Callable[[], bool]
    _safe_assigned: Callable[[bool], list[Any]]

    def _safe_train(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        objective = functools.partial(self._safe_total_loss, x, y, sample_weight, True)
        if self._safe_minimizes():
            with native.without_gradients():
                _, y_pred = objective()
        else:
            y_pred = native.descend(self, lambda: _masks_on_values(*objective()))
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _safe_test(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        forward = functools.partial(self._safe_total_loss, x, y, sample_weight, False)
        return self.compute_metrics(x, y, self._safe_tested(forward)[1], sample_weight)

    def _safe_tested(self, forward: Forward) -> tuple[Tensor, Any]:
        """A test step has a backward pass only to try padding that has lost its mask."""
        return _with_backward_pass(forward) if self._safe_suspects(False) else forward(None)


class _OnVariables(Steps):
    def train_step(self, data: Any) -> Any:
        return self._safe_train(data)

    def test_step(self, data: Any) -> Any:
        return self._safe_test(data)


class _OnValues(Steps):
    """Keras's own steps on JAX serve, unless ours changes weights that they take for constants."""

    def train_step(self, state: Any, data: Any) -> Any:
        if not self._safe_minimizes() and not self._safe_assigns_weights(True):
            return super().train_step(state, data)
        return self._safe_on_variables(self._safe_train, state, data)

    def test_step(self, state: Any, data: Any) -> Any:
        if not self._safe_assigns_weights(False) or self._safe_suspects(False):
            return super().test_step(state, data)
        return self._safe_on_variables(self._safe_test, state, data)

    def _safe_assigns_weights(self, training: bool) -> bool:
        return not {*map(id, self._safe_assigned(training))}.isdisjoint(
            map(id, self.trainable_variables)
        )

    def _safe_on_variables(self, step: Callable[[Any], Any], state: Any, data: Any) -> Any:
        slots = [self.optimizer.variables] if len(state) == 4 else []
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            *slots,
            self.metrics_variables,
        )
        mapping = zip(itertools.chain(*groups), itertools.chain(*state), strict=True)
        with keras.StatelessScope(list(mapping), collect_losses=True) as scope:
            logs = step(data)
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)

    def stateless_call(
        self, trainable_variables: Any, *args: Any, training: Any = None, **kwargs: Any
    ) -> Any:
        """Keras goes straight to `call` here, past the place where the flag is settled."""
        with self._safe_forward_pass(training, trainable_variables):
            if internals.takes_flag(self):
                kwargs["training"] = internals.current_flag()
            return super().stateless_call(trainable_variables, *args, **kwargs)

    def compute_loss_and_updates(
        self,
        trainable_variables: Any,
        non_trainable_variables: Any,
        metrics_variables: Any,
        x: Any,
        y: Any,
        sample_weight: Any,
        training: bool = False,
        optimizer_variables: Any = None,
    ) -> Any:
        groups = [self.non_trainable_variables, self.metrics_variables, self.trainable_variables]
        values = [*non_trainable_variables, *metrics_variables, *trainable_variables]
        scaled = training and self.optimizer is not None
        if scaled:
            groups.append(self.optimizer.variables)
            values += optimizer_variables
        mapping = list(zip((v for group in groups for v in group), values, strict=True))

        def forward(anchor: Tensor | None) -> tuple[Tensor, Any]:
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                loss, y_pred = _masks_on_values(
                    *self._safe_total_loss(x, y, sample_weight, training, anchor, tracked=False)
                )
                objective = self.optimizer.scale_loss(loss) if scaled else loss
            updates = ([scope.get_current_value(v) for v in group] for group in groups[:2])
            return objective, (loss, y_pred, *updates)

        return forward(None) if training else self._safe_tested(forward)


Stepper: Any = _OnValues if native.steps == "function" else _OnVariables


def _masks_on_values(loss: Tensor, y_pred: Any) -> tuple[Tensor, Any]:
    """Out of JAX's gradient the metrics get the bare values, to which no mask is attached."""
    for output in tree.flatten(y_pred):
        if native.primal(output) is not output and (mask := get_mask(output)) is not None:
            set_mask(native.primal(output), mask)
    return loss, y_pred


def _with_backward_pass(forward: Forward) -> tuple[Tensor, Any]:
    """What a model does only in inference, such as a search, need have no gradient."""

    def listed(anchors: list[Tensor]) -> tuple[list[Tensor], Any]:
        loss, rest = forward(anchors[0])
        return [loss], rest

    try:
        (loss,), rest, pull = native.vjp(listed, [ops.zeros((), "float32")])
    except ValueError as error:
        if isinstance(error, SafeLayersError) or native.steps != "function":
            raise
        return forward(None)  # JAX finds out at once, as of a callback to the host
    try:
        pull([ops.ones_like(loss)])
    except (ValueError, LookupError, RuntimeError, NotImplementedError) as error:
        if isinstance(error, SafeLayersError):
            raise
    return loss, rest
