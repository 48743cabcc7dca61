"""Steps on JAX, where the record travels with the state, and a faulty step returns the old one."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from keras.src.trainers.data_adapters import data_adapter_utils

from safelayers.frameworks import calls, optimizers
from safelayers.frameworks.config import Tensor, keras, tree
from safelayers.frameworks.errors import SafeLayersError, restore_jax_state
from safelayers.frameworks.steps import common
from safelayers.frameworks.steps.common import RECORD_SIZE, Step, Task, wrap
from safelayers.frameworks.tensors import get_mask, primal, set_mask
from safelayers.frameworks.traces import current_trace


class Stepper(common.Stepper):
    test_step = keras.Model.test_step

    def stateless_call(
        self, trainable_variables: Any, *args: Any, training: Any = None, **kwargs: Any
    ) -> Any:
        """Keras goes straight to `call` here, past the place where the flag is settled."""
        with self._safe_forward_pass(training, trainable_variables):
            if self._call_has_training_arg:
                kwargs["training"] = calls.current_flag()
            return super().stateless_call(trainable_variables, *args, **kwargs)

    def _safe_penalties_as_in_keras(self) -> contextlib.AbstractContextManager[Any]:
        """Here they are those of the forward pass, whatever `compute_loss` goes on to call."""
        return calls.shadowed(self, _losses_override=self.losses)

    def _safe_track_loss(self, loss: Tensor, size: Tensor, training: bool) -> None:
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

        def forward(anchor: Tensor | None) -> tuple[Tensor, Any]:
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                loss, y_pred = self._safe_total_loss(x, y, sample_weight, training, anchor)
                objective = self.optimizer.scale_loss(loss) if scaled else loss
            for output in tree.flatten(y_pred):
                # The metrics get the bare value, to which no mask is attached.
                if (mask := get_mask(output)) is not None:
                    set_mask(primal(output), mask)
            updates = ([scope.get_current_value(v) for v in group] for group in groups[:2])
            return objective, (loss, y_pred, *updates)

        return forward(None) if training else self._safe_tested(forward)


class Keeper(common.Keeper):
    """The record rides as one more variable of the state's last group."""

    def __init__(self, model: Any, begin: Callable[[Any, Task], Step]) -> None:
        super().__init__(model, begin)
        self.record: Tensor | None = None
        self.making: Task | None = None
        self.traced_for: dict[Task, list[int]] = {}
        for task in Task:
            wrap(model, f"make_{task.value}_function", self.make, task)
        wrap(model, "_get_state_sharding_spec", self.shardings)

    def read(self) -> Sequence[float] | None:
        return None if self.record is None else np.asarray(self.record).tolist()

    def reset(self) -> None:
        self.record = None

    def abandon(self) -> None:
        self.abandoned = True
        self.model.jax_state_sync()

    def finalize(self, method: Callable[..., Any], *args: Any) -> None:
        """On its way out `fit` would put the optimizer's moving average in place of the weights."""
        if not self.abandoned:
            method(*args)

    def make(self, task: Task, method: Callable[..., Any], force: bool = False) -> None:
        model, self.abandoned = self.model, False
        # A trace takes the variables by their places, which freezing a layer changes.
        trained = list(map(id, model.trainable_variables))
        if task is Task.TRAIN:
            _require_same_weights(model, trained)
            for optimizer in optimizers.of(model):
                wrap(optimizer, "finalize_variable_values", self.finalize)
        force, self.traced_for[task] = force or self.traced_for.get(task) != trained, trained
        # JAX keeps its traces by function, so after a new `compile` it must see a new one.
        step = getattr(model, name := f"{task.value}_step")
        fresh = {} if task is Task.PREDICT else {name: lambda state, data: step(state, data)}
        with calls.shadowed(model, **fresh), calls.shadowed(self, making=task):
            method(force=force)
        wrap(model, f"{task.value}_function", self.carry)

    def shardings(self, method: Callable[[], Any]) -> Any:
        groups = list(method())
        if self.making is not None:
            last = 1 if self.making is Task.PREDICT else -1
            groups[last] = [*groups[last], _replicated()]
        return tuple(groups)

    def carry(self, function: Callable[..., Any], state: Any, iterator: Any) -> Any:
        if self.record is None:
            self.record = jnp.zeros(RECORD_SIZE, "float32", device=_replicated())
        spare = state
        try:
            if self.model.steps_per_execution > 1:
                batch = next(iterator)
                iterator = itertools.chain([batch], iterator)
                spare = state if _runs_in_one_call(batch) else _copy(state)
            logs, state = function((*state[:-1], [*state[-1], self.record]), iterator)
        except StopIteration:
            raise
        except Exception:
            # A trace that fails has not consumed its arguments.
            restore_jax_state(self.model, spare)
            self.record = None
            self.abandon()
            raise
        self.record, self.abandoned = state[-1][-1], False
        return logs, (*state[:-1], state[-1][:-1])

    def guarded(self, task: Task, method: Callable[..., Any], state: Any, data: Any) -> Any:  # type: ignore[override]
        if task is Task.PREDICT:
            return self.predicted(method, state, data)
        for optimizer in optimizers.of(self.model):
            wrap(optimizer, "stateless_apply", self.stateless_gate, optimizer)
        count = len(self.model.metrics_variables)
        before, records = (*state[:-1], state[-1][:count]), state[-1][count:]
        step = self.begin(data, task)
        self.updates: list[Any] = []

        def checked() -> Any:
            try:
                logs, after = method(before, data)
            except common.StartAgain:
                self.updates = []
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

    def predicted(self, method: Callable[..., Any], state: Any, data: Any) -> Any:
        if len(state[1]) == len(self.model.non_trainable_variables):  # called by hand
            return method(state, data)
        *before, record = state[1]
        step = self.begin(data, Task.PREDICT)
        outputs, after = step.run(lambda: method((state[0], before), data))
        if current_trace() is not None:
            record = step.advance(record)
            after = [_choose(record[0] > 0, *pair) for pair in zip(before, after, strict=True)]
        return outputs, [*after, record]

    def redo_update(self, stop: Tensor, before: Any) -> dict[int, Tensor]:
        """The optimizer's results again, by their ids, with each assignment void if `stop`.

        Choosing afterwards is as right, but makes XLA copy every slot. It drops the first update,
        unless a check reads it.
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
        if (step := common.running.get()) is None:
            return apply(optimizer_variables, grads, trainable_variables)
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=True))):
            scale, rate = optimizers.loss_scale(optimizer), optimizers.rate(optimizer)
        step.check_gradients(grads, optimizer._trainable_variables, scale)
        weights, slots = apply(optimizer_variables, grads, trainable_variables)
        variables = [*optimizer._trainable_variables, *optimizer.variables]
        old, new = [*trainable_variables, *optimizer_variables], [*weights, *slots]
        checked = [i for i, v in enumerate(variables) if i < len(weights) or len(v.shape)]
        if not step.foresee_update(optimizer, grads, optimizer._trainable_variables, rate):
            step.check_update(*([x[i] for i in checked] for x in (variables, old, new)), rate)
        if current_trace() is step.ledger.trace:
            step.keeper.updates.append((optimizer, grads, old, new))
        return weights, slots


def _require_same_weights(model: Any, trained: list[int]) -> None:
    known = list(map(id, getattr(model.optimizer, "_trainable_variables", [])))
    # An optimizer of another model, or one that a hand-written step gives a part, is its affair.
    if known != trained and common.has_stock_step(model) and {*known} & {*map(id, model.variables)}:
        raise SafeLayersError(
            f"The optimizer was made for {len(known)} weights, but layers have been frozen or "
            f"unfrozen since, and the model now trains {len(trained)} others. After a change to "
            "`trainable`, compile again with a new optimizer."
        )


def _runs_in_one_call(batch: Any) -> bool:
    """Whether Keras scans over these steps. Else the first consumes the state, and one may fail."""
    return not isinstance(batch, getattr(data_adapter_utils, "PartialBatchList", object))


@jax.jit
def _copy(state: Any) -> Any:
    return jax.tree.map(jnp.copy, state)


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
