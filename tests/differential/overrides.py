"""Mixins for the other methods that Keras lets a subclass override. Both sides get the same."""

import contextlib
import dataclasses

from tests.differential.pieces import KERAS_2
from tests.support import CONFIGURATION, keras, ops

if CONFIGURATION == "jax":
    import jax
elif CONFIGURATION == "torch":
    import torch
else:
    import tensorflow as tf

unpack = keras.utils.unpack_x_y_sample_weight


class CountsRows:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rows = keras.metrics.Sum(name="rows", dtype="float32")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.rows.update_state(ops.cast(ops.shape(x)[0], "float32"))
        return super().compute_metrics(x, y, y_pred, sample_weight) | {"rows": self.rows.result()}


class ListsMetrics:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.input_mean = keras.metrics.Mean(name="input_mean", dtype="float32")

    @property
    def metrics(self):
        others = [metric for metric in super().metrics if metric.name != "input_mean"]
        return [*others, self.input_mean] if hasattr(self, "input_mean") else others

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.input_mean.update_state(ops.mean(ops.cast(x, "float32")))
        return super().compute_metrics(x, y, y_pred, sample_weight)


class AddsResult:
    def get_metrics_result(self):
        logs = super().get_metrics_result()
        return logs | {"twice": 2 * logs["loss"]} if "loss" in logs else logs


class ReversesBatch:
    def train_step(self, *state_and_data):
        *state, data = state_and_data
        return super().train_step(*state, _map(_reversed, data))


def _reversed(x):
    return ops.flip(x, axis=0)


def _map(function, data):
    if isinstance(data, dict):
        return {name: _map(function, part) for name, part in data.items()}
    if isinstance(data, list | tuple):
        return type(data)([_map(function, part) for part in data])
    return None if data is None else function(data)


class AddsTestLog:
    def test_step(self, *state_and_data):
        result = super().test_step(*state_and_data)
        extra = {"largest": ops.max(ops.cast(unpack(state_and_data[-1])[0], "float32"))}
        return (result[0] | extra, result[1]) if CONFIGURATION == "jax" else result | extra


class WrapsPredictions:
    def predict_step(self, *state_and_data):
        result = super().predict_step(*state_and_data)
        if CONFIGURATION == "jax":
            return {"wrapped": result[0]}, result[1]
        return {"wrapped": result}


class FitsTwice:
    def fit(self, *args, rounds=2, **kwargs):
        for _ in range(rounds):
            history = super().fit(*args, **kwargs)
        return history


class EvaluatesQuietly:
    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs | {"verbose": 0})


class CompilesItself:
    def compile(self, optimizer, **kwargs):
        super().compile(optimizer=optimizer, **kwargs)
        self.own_optimizer = self.optimizer


class HandWritten:
    """The steps of Keras's guides. If `taught`, a network called with no flag adds a term."""

    taught = False

    def scored_pass(self, x, y, sample_weight, training):
        y_pred = self(x, training=training)
        loss = self.compute_loss(x, y, y_pred, sample_weight)
        return loss, y_pred

    def lesson(self, y_pred):
        if not self.taught:
            return 0.0
        return ops.mean(ops.square(self.context.critic(self.context.meant(y_pred))))

    def report(self, x, y, y_pred, sample_weight, loss):
        for metric in self.metrics:
            if metric.name == "loss" and not KERAS_2:
                metric.update_state(loss, sample_weight=ops.shape(x)[0])
        return self.compute_metrics(x, y, y_pred, sample_weight)


class TapeStep(HandWritten):
    def train_step(self, data):
        x, y, sample_weight = unpack(data)
        with tf.GradientTape() as tape:
            loss, y_pred = self.scored_pass(x, y, sample_weight, True)
            total = ops.cast(loss, "float32") + self.lesson(y_pred)
            scaled = total if KERAS_2 else self.optimizer.scale_loss(total)
        if KERAS_2:
            self.optimizer.minimize(total, self.trainable_weights, tape=tape)
        else:
            gradients = tape.gradient(scaled, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return self.report(x, y, y_pred, sample_weight, loss)


class TorchStep(HandWritten):
    def train_step(self, data):
        x, y, sample_weight = unpack(data)
        self.zero_grad()
        loss, y_pred = self.scored_pass(x, y, sample_weight, True)
        self.optimizer.scale_loss(loss + self.lesson(y_pred)).backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
            return self.report(x, y, y_pred, sample_weight, loss.detach())


class JaxStep(HandWritten):
    def train_step(self, state, data):
        x, y, sample_weight = unpack(data)
        trainable, fixed, slots, metrics = state

        def total(trainable):
            scaled, (loss, y_pred, *updated) = self.compute_loss_and_updates(
                trainable, fixed, metrics, x, y, sample_weight, True, slots
            )
            with _holding(self.optimizer.variables, slots):
                scaled += self.optimizer.scale_loss(self.lesson(y_pred))
            return scaled, (loss, y_pred, *updated)

        gradients, (loss, y_pred, fixed, metrics) = jax.grad(total, has_aux=True)(trainable)
        trainable, slots = self.optimizer.stateless_apply(slots, gradients, trainable)
        with _holding(self.metrics_variables, metrics) as scope:
            logs = self.report(x, y, y_pred, sample_weight, loss)
        metrics = [scope.get_current_value(variable) for variable in self.metrics_variables]
        return logs, (trainable, fixed, slots, metrics)


def _holding(variables, values):
    return keras.StatelessScope(list(zip(variables, values, strict=True)))


class OwnTestStep(HandWritten):
    def test_step(self, data):
        x, y, sample_weight = unpack(data)
        loss, y_pred = self.scored_pass(x, y, sample_weight, False)
        return self.report(x, y, y_pred, sample_weight, loss)


OwnTrainStep = {"jax": JaxStep, "torch": TorchStep}.get(CONFIGURATION, TapeStep)


class TaughtStep(OwnTrainStep):
    taught = True


class OptimizerInContainer(OwnTrainStep):
    """The step trains the weights with a second optimizer too, which lies in a dict of lists."""

    def compile(self, *args, **kwargs):
        super().compile(*args, **kwargs)
        self.context.others = {"decay": [keras.optimizers.SGD(0.01, momentum=0.5)]}

    def train_step(self, data):
        logs, weights = super().train_step(data), self.trainable_weights
        with torch.no_grad() if CONFIGURATION == "torch" else contextlib.nullcontext():
            gradients = [ops.cast(weight * 1, weight.dtype) for weight in weights]
            self.context.others["decay"][0].apply_gradients(
                list(zip(gradients, weights, strict=True))
            )
        return logs


@dataclasses.dataclass(frozen=True)
class Override:
    method: str  # a program has one override of each
    mixin: type
    replaces_step: bool = False  # so it cannot go with an objective
    reads_output: bool = False
    odds: float = 1


OVERRIDES = {
    "counts_rows": Override("compute_metrics", CountsRows),
    "lists_metrics": Override("metrics", ListsMetrics),
    "adds_result": Override("get_metrics_result", AddsResult, odds=0 if KERAS_2 else 0.5),
    "reverses_batch": Override("train_step", ReversesBatch),
    "own_train_step": Override("train_step", OwnTrainStep, replaces_step=True, odds=1.5),
    "taught_step": Override("train_step", TaughtStep, True, reads_output=True, odds=1.5),
    # A step on JAX has no place for the state of a second optimizer.
    "optimizer_in_container": Override(
        "train_step", OptimizerInContainer, True, odds=CONFIGURATION != "jax"
    ),
    "adds_test_log": Override("test_step", AddsTestLog),
    "own_test_step": Override("test_step", OwnTestStep, True, odds=CONFIGURATION != "jax"),
    "wraps_predictions": Override("predict_step", WrapsPredictions),
    "fits_twice": Override("fit", FitsTwice),
    "evaluates_quietly": Override("evaluate", EvaluatesQuietly, odds=0.5),
    "compiles_itself": Override("compile", CompilesItself, odds=0.5),
}
