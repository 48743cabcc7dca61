"""Steps on TensorFlow, for both generations of Keras.

A faulty step runs to its end. Under XLA every variable is then chosen between old and new, which
fuses with the update. In a plain graph that would copy them all again, so a branch puts them back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from safelayers.frameworks import calls, models, optimizers, replicas, traces
from safelayers.frameworks.config import LEGACY, Tensor, keras
from safelayers.frameworks.steps import common
from safelayers.frameworks.steps.common import RECORD_SIZE, Step, Task
from safelayers.frameworks.tensors import in_tensorflow_xla

_WRITES = {"assign": lambda _, new: new, "assign_add": tf.add, "assign_sub": tf.subtract}


class Stepper(common.Stepper):
    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss, y_pred = self._safe_total_loss(x, y, sample_weight, True)
            if not LEGACY:
                loss = self.optimizer.scale_loss(loss)
        if (weights := self.trainable_weights) and LEGACY:
            self.optimizer.minimize(loss, weights, tape=tape)
        elif weights:
            self.optimizer.apply(tape.gradient(loss, weights), weights)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's averages the replicas' batches, and fails if they differ in size."""
        strategy = self._distribute_strategy
        if strategy is None:
            return
        if iterator is not None and not self._safe_is_prepared():
            data_batch = strategy.experimental_local_results(next(next(iter(iterator))[-1]))[0]
        with strategy.scope():
            self._symbolic_build(data_batch=tf.nest.map_structure(_tensor, data_batch))

    if LEGACY:

        def _safe_track_loss(self, loss: Tensor, size: Tensor, training: bool) -> None:
            self._safe_track_term("loss", loss, size, training)

        @property
        def metrics_names(self) -> list[str]:
            names = super().metrics_names
            return names if "loss" in names else ["loss", *names]


def _tensor(x: Any) -> Any:
    return x if x is None or tf.is_tensor(x) else tf.convert_to_tensor(x)


def _local(variable: Any) -> Any:
    """This replica's own copy of a variable."""
    if not LEGACY:
        variable = variable._value if isinstance(variable, keras.Variable) else variable
    elif hasattr(variable, "_cast_dtype"):
        variable = variable._variable
    return variable._get() if isinstance(variable, tf.distribute.DistributedValues) else variable


class _Rows:
    """The rows of a table that a batch has used, in the place of the whole variable."""

    def __init__(self, variable: Any, indices: Tensor) -> None:
        self.table, self.indices = _local(variable), indices
        self.name = self.path = models.variable_name(variable)

    def read_value(self) -> Tensor:
        return tf.gather(self.table, self.indices)

    def assign(self, rows: Tensor) -> None:
        self.table.scatter_update(tf.IndexedSlices(rows, self.indices))


class Keeper(common.Keeper):
    def __init__(self, model: Any, begin: Callable[[Any, Task], Step]) -> None:
        super().__init__(model, begin)
        self.record: Any = None
        self.updates: list[tuple[Any, optimizers.Update]] = []

    def read(self) -> Sequence[float] | None:
        # In `predict` the replicas do not confer, so only one may know of a fault.
        return None if self.record is None else max(x.numpy().tolist() for x in self._copies())

    def reset(self) -> None:
        if self.record is None:
            with self.model.distribute_strategy.scope():
                self.record = tf.Variable(tf.zeros(RECORD_SIZE), trainable=False, name="record")
        for copy in self._copies():
            copy.assign(tf.zeros(RECORD_SIZE))

    def _copies(self) -> Sequence[Any]:
        return self.model.distribute_strategy.experimental_local_results(self.record)

    def guarded(self, task: Task, method: Callable[..., Any], data: Any) -> Any:
        # A rehearsal builds the statistics, which could else not be put back, and finds lost masks.
        built = all(layer.built for layer in calls.layers_in(self.model))
        masked = isinstance(self.model, Stepper) and self.model._safe_may_lose_masks()
        if task is not Task.PREDICT and (masked or not built):
            self.build(data, task is Task.TRAIN)
        return super().guarded(task, traces.with_autograph(method), data)

    def build(self, data: Any, training: bool) -> None:
        model = self.model
        if isinstance(model, Stepper):
            model._safe_prepare_step(data, training, retry=not tf.executing_eagerly())
        elif not model.built and type(model).call is not keras.Model.call:
            traces.rehearse(model, keras.utils.unpack_x_y_sample_weight(data)[0])

    def values(self, variables: list[Any]) -> list[Tensor]:
        return [_local(variable).read_value() for variable in variables]

    def keep(self, step: Step, variables: list[Any]) -> list[Tensor]:
        own = list(map(_local, variables))
        if traces.current_trace() is not step.ledger.trace:  # it could not leave this branch
            return self.values(own)
        step.kept.update({id(v): (v, v.read_value()) for v in own if id(v) not in step.kept})
        return [step.kept[id(v)][1] for v in own]

    def touched(self, optimizer: Any, update: optimizers.Update) -> list[Any]:
        """Plain SGD on an embedding costs only the batch's rows, and so must keeping them."""
        alone = not in_tensorflow_xla() and replicas.count() == 1
        if not (alone and optimizers.is_plain_sgd(optimizer) and common.has_stock_step(self.model)):
            return update.variables
        return [
            _Rows(v, g.indices) if isinstance(g, tf.IndexedSlices) and v.constraint is None else v
            for g, v in zip(update.gradients, update.variables, strict=True)
        ]

    def run(self, step: Step, task: Task, method: Callable[[], Any]) -> Any:
        if tf.executing_eagerly():
            return super().run(step, task, method)
        if self.record is None:  # the step is being traced outside `fit` and its like
            with tf.init_scope():
                self.reset()
        self.updates = []
        logs = step.run(self.checked(step, task, method))
        record = step.advance(_local(self.record).read_value())
        _local(self.record).assign(record)
        stop = record[0] > 0

        # Replicas cannot write to their variables inside a branch.
        if in_tensorflow_xla() or replicas.count() > 1:
            settled = self.redo_update(stop, step.kept)
            for key, (variable, value) in step.kept.items():
                if key not in settled:
                    variable.assign(tf.where(stop, value, variable.read_value()))
        elif step.kept:
            tf.cond(stop, lambda: self.put_back(step), lambda: None)
        return logs if task is Task.PREDICT else common.marked(logs, record)

    def redo_update(self, stop: Tensor, kept: dict[int, tuple[Any, Tensor]]) -> set[int]:
        """Update again from the old state, with each write to a slot void if `stop`.

        Gives the ids of those slots. Choosing them afterwards is as right, but makes XLA copy
        every one. It drops the first update, unless a check reads it.
        """
        updates, self.updates = self.updates, []
        stock = common.has_stock_step(self.model)
        if LEGACY or not stock or len(updates) != 1 or replicas.count() > 1:
            return set()
        optimizer, update = updates[0]
        state = [_local(variable) for variable in optimizers.state(optimizer)]
        slots = {id(variable) for variable in state if len(variable.shape)}
        stock = calls.is_built_in(optimizer) and optimizers.inner(optimizer) is optimizer
        if not slots or not stock:
            return set()
        voided, plain = set(), set()

        def voidable(write: Any, combine: Any, variable: Any, value: Any) -> None:
            own = _local(variable)
            if id(own) not in slots or isinstance(value, tf.IndexedSlices):
                plain.add(id(own))
                write(variable, value)
            else:
                voided.add(id(own))
                old = own.read_value()
                own.assign(tf.where(stop, old, combine(old, tf.cast(value, old.dtype))))

        for variable in *state, *map(_local, update.variables):
            variable.assign(kept[id(variable)][1])
        writes = {
            name: functools.partial(voidable, getattr(optimizer, name), combine)
            for name, combine in _WRITES.items()
        }
        with calls.shadowed(optimizer, **writes):
            update.run(update.gradients)
        return voided - plain

    def admit(self, step: Step, optimizer: Any, update: optimizers.Update) -> Any:
        gradients, variables, _ = update
        scale = optimizers.loss_scale(optimizer)
        values = list(map(optimizers.dense_values, gradients))
        overflow = step.check_gradients(values, variables, scale)
        if scale is not None and replicas.count() > 1:
            # Keras 3 would look at the first replica's gradients alone.
            overflow = replicas.total(tf.cast(overflow, "float32")) > 0
            first = next(i for i, g in enumerate(gradients) if g is not None)
            gradients[first] = tf.where(
                overflow, float("nan"), tf.convert_to_tensor(gradients[first])
            )
        if in_tensorflow_xla():
            self.updates.append((optimizer, update))
        return self.update(step, optimizer, update)
