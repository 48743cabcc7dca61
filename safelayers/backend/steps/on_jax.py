"""Steps on JAX, where the record travels with the state, and a faulty step returns the old one."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safelayers.backend import calls, optimizers
from safelayers.backend.config import Tensor, keras, tree
from safelayers.backend.errors import SafeLayersError, hand_back_jax_state
from safelayers.backend.steps import common
from safelayers.backend.steps.common import RECORD_SIZE, Step, wrap
from safelayers.backend.tensors import get_mask, primal, set_mask
from safelayers.backend.traces import current_trace


class Stepper(common.Stepper):
    test_step = keras.Model.test_step

    def stateless_call(self, *args: Any, training: Any = None, **kwargs: Any) -> Any:
        """Keras goes straight to `call` here, past the place where the flag is settled."""
        with calls.phase(training):
            if self._call_has_training_arg:
                kwargs["training"] = calls.current_flag()
            return super().stateless_call(*args, **kwargs)

    def track_loss(self, loss: Tensor, size: Tensor, training: bool) -> None:
        """Keras's own step does."""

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
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            loss, y_pred = self.total_loss(x, y, sample_weight, training)
            objective = self.optimizer.scale_loss(loss) if scaled else loss
        for output in tree.flatten(y_pred):
            # The metrics get the bare value, to which no mask is attached.
            if (mask := get_mask(output)) is not None:
                set_mask(primal(output), mask)
        updates = ([scope.get_current_value(v) for v in group] for group in groups[:2])
        return objective, (loss, y_pred, *updates)


class Keeper(common.Keeper):
    """The record rides as one more of the metrics' variables, which come last in the state."""

    def __init__(self, model: Any, begin: Callable[[Any, bool], Step]) -> None:
        super().__init__(model, begin)
        self.record: Tensor | None = None
        self.making = False
        wrap(model, "make_train_function", self.make, "train_function")
        wrap(model, "make_test_function", self.make, "test_function")
        wrap(model, "_get_state_sharding_spec", self.shardings)

    def read(self) -> Sequence[float] | None:
        return None if self.record is None else np.asarray(self.record).tolist()

    def reset(self) -> None:
        self.record = None

    def make(self, name: str, method: Callable[..., Any], force: bool = False) -> None:
        # JAX keeps its traces by function, so after a new `compile` it must see a new one.
        step_name = name.replace("function", "step")
        step = getattr(self.model, step_name)
        self.making = True
        try:
            with calls.shadowed(self.model, **{step_name: lambda state, data: step(state, data)}):
                method(force=force)
        finally:
            self.making = False
        wrap(self.model, name, self.carry)

    def shardings(self, method: Callable[[], Any]) -> Any:
        *others, metrics = method()
        return (*others, [*metrics, _replicated()] if self.making else metrics)

    def carry(self, function: Callable[..., Any], state: Any, iterator: Any) -> Any:
        if self.record is None:
            self.record = jnp.zeros(RECORD_SIZE, "float32", device=_replicated())
        try:
            logs, state = function((*state[:-1], [*state[-1], self.record]), iterator)
        except Exception:
            hand_back_jax_state()
            raise
        self.record = state[-1][-1]
        return logs, (*state[:-1], state[-1][:-1])

    def guarded(self, training: bool, method: Callable[..., Any], state: Any, data: Any) -> Any:  # type: ignore[override]
        for optimizer in optimizers.of(self.model):
            wrap(optimizer, "stateless_apply", self.stateless_gate, optimizer)
            wrap(optimizer, "finalize_variable_values", _unless_stopped)
        count = len(self.model.metrics_variables)
        before, records = (*state[:-1], state[-1][:count]), state[-1][count:]
        step = self.begin(data, training)
        self.updates: list[Any] = []

        def checked() -> Any:
            logs, after = method(before, data)
            step.check_logs(logs)
            step.check_statistics(before[1], after[1])
            return logs, after

        logs, after = step.run(checked)
        if current_trace() is not None:
            record = step.advance(records[0] if records else jnp.zeros(RECORD_SIZE, "float32"))
            logs, records = common.marked(logs, record), [record] if records else []
            redone = self.redo_update(record[0] > 0, before)
            kept = (
                [
                    redone[id(new)] if id(new) in redone else _choose(record[0] > 0, old, new)
                    for old, new in zip(*pair, strict=True)
                ]
                for pair in zip(before[:-1], after[:-1], strict=True)
            )
            after = (*kept, after[-1])
        self.updates = []
        return logs, (*after[:-1], [*after[-1], *records])

    def redo_update(self, stop: Tensor, before: Any) -> dict[int, Tensor]:
        """The optimizer's results again, by their ids, with each assignment void if `stop`.

        Choosing afterwards is as right, but makes XLA copy every slot. It drops the first update.
        """
        if len(self.updates) != 1:
            return {}
        optimizer, grads, old, new = self.updates[0]
        plain = type(optimizer).stateless_apply is keras.optimizers.SGD.stateless_apply
        if not plain or not set(map(id, old)) <= set(map(id, tree.flatten(before))):
            return {}
        variables = [*optimizer._trainable_variables, *optimizer.variables]
        with _Voidable(list(zip(variables, old, strict=True)), stop) as scope:
            type(optimizer).apply(optimizer, grads)
        return {id(x): scope.get_current_value(v) for x, v in zip(new, variables, strict=True)}

    @staticmethod
    def stateless_gate(
        optimizer: Any,
        apply: Callable[..., Any],
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        if step := common.running.get():
            with keras.StatelessScope(
                list(zip(optimizer.variables, optimizer_variables, strict=True))
            ):
                scale = optimizers.loss_scale(optimizer)
            step.check_gradients(grads, optimizer._trainable_variables, scale)
        weights, slots = apply(optimizer_variables, grads, trainable_variables)
        if step and current_trace() is step.ledger.trace:
            old = [*trainable_variables, *optimizer_variables]
            step.keeper.updates.append((optimizer, grads, old, [*weights, *slots]))
        return weights, slots


def _choose(stop: Tensor, old: Tensor, new: Tensor) -> Tensor:
    return new if new is old else jnp.where(stop, old, new)


class _Voidable(keras.StatelessScope):
    def __init__(self, mapping: Any, stop: Tensor) -> None:
        super().__init__(mapping)
        self.stop = stop

    def add_update(self, update: Any) -> None:
        variable, value = update
        super().add_update((variable, _choose(self.stop, self.get_current_value(variable), value)))


def _replicated() -> Any:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return jax.sharding.NamedSharding(
        distribution.device_mesh.backend_mesh, jax.sharding.PartitionSpec()
    )


def _unless_stopped(finalize: Callable[..., Any], *args: Any) -> None:
    """On its way out `fit` would put the optimizer's moving average in place of the weights."""
    if not isinstance(sys.exception(), SafeLayersError):
        finalize(*args)
