"""The training flag that each layer gets under SafeModel."""

import numpy as np
import pytest

from safelayers import SafeLayersError, SafeModel
from tests.models.test_safe_model import ONE, Stack, compiled, stepping, unit
from tests.support import CONFIGURATION, afresh, close, keras, ops, spread, to_numpy

pytestmark = spread

layers = keras.layers


class Flag(layers.Layer):
    """Appends a decimal digit: 1 in training, 2 in inference, 3 if it got no flag."""

    def call(self, x, training=None):
        return 10 * x + {True: 1, False: 2, None: 3}[training]


class Plain(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def seen(model):
    """The digits in a training step, in a test step, in `predict` and in a bare call."""
    compiled(model, "mae", rate=0.0)
    x = 0 * ONE
    results = (
        model.train_on_batch(x, x),
        afresh(model).test_on_batch(x, x),
        model.predict(x, verbose=0),
    )
    return [round(float(to_numpy(value).sum())) for value in (*results, model(x))]


def test_batch_norm_trains_though_call_has_no_flag():
    model = compiled(Stack(layers.BatchNormalization(momentum=0.5)), "mse")
    model.fit(np.array([[9.0], [11]]), np.zeros((2, 1)), verbose=0)
    close(model.stack[0].get_weights()[2], [5])


def test_every_layer_gets_the_phase():
    assert seen(Stack(unit(), Flag(), Plain(Flag()))) == [11, 22, 22, 22]


def test_an_explicit_flag_holds_for_that_call_alone():
    class Mixed(Stack):
        def call(self, x):
            first, base, after, always, unset = self.stack
            x = after(base(first(x), training=False))
            return unset(always(x, training=True), training=None)

    model = Mixed(unit(), Plain(Flag()), Flag(), Flag(), Flag())
    assert seen(model) == [2111, 2212, 2212, 2212]
    close(model(0 * ONE, training=True), [[2111]])


def test_a_frozen_base_in_a_functional_model():
    inputs = keras.Input((1,))
    base = keras.Sequential([keras.Input((1,)), Flag()])
    outputs = Flag()(base(unit()(inputs), training=False))
    assert seen(SafeModel(inputs, outputs)) == [21, 22, 22, 22]


def test_dropout_is_on_after_a_frozen_base():
    inputs = keras.Input((1000,))
    base = keras.Sequential([keras.Input((1000,)), layers.BatchNormalization(epsilon=1e-9)])
    model = compiled(SafeModel(inputs, layers.Dropout(0.5)(base(inputs, training=False))), "mse")
    x = np.ones((2, 1000), "float32")
    close(model.train_on_batch(x, x), 1)  # each unit is 0 or 2
    close(base.get_weights()[2], np.zeros(1000))


def test_layers_called_straight_from_compute_step():
    def step(self, x, y, sample_weight, training):
        return ops.mean(self.stack[2](self.stack[1](self.stack[0](x), training=False))), x

    assert seen(stepping(step, unit(), Flag(), Flag()))[:2] == [21, 22]


def test_augmentation_is_off_in_predict():
    images = np.arange(64, dtype="float32").reshape(16, 2, 2, 1)
    close(Stack(layers.RandomFlip()).predict(images, verbose=0), images)


@pytest.mark.parametrize("passes_its_own", [False, True])
def test_a_hand_written_train_step_gives_the_flag_to_the_models_own_pass_alone(passes_its_own):
    class ByHand(Stack):
        def run(self, state, x, **flag):
            return self.stateless_call(*state[0][:2], x, **flag)[0] if state else self(x, **flag)

        def train_step(self, *arguments):
            *state, (x, *_) = arguments
            passes = {"bare": self.run(state, x), "teacher": self.stack[1](0 * x)}
            if passes_its_own:
                passes |= {"asked": self.run(state, x, training=True), "later": self.run(state, x)}
            logs = {name: ops.stop_gradient(ops.sum(digits)) for name, digits in passes.items()}
            return (logs, *state) if state else logs

    norm = layers.BatchNormalization(momentum=0.5, gamma_initializer="zeros")
    logs = compiled(ByHand(norm, Flag()), "mse").train_on_batch(ONE, ONE, return_dict=True)
    own = {"bare": 2, "asked": 1, "later": 2} if passes_its_own else {"bare": 1}
    assert logs == {"teacher": 3, **own}
    if CONFIGURATION != "jax":  # where this step drops its statistics
        close(norm.get_weights()[2], [0.5])  # moved by one pass


@pytest.mark.parametrize("caller", ["loss", "metric", "compute_loss", "loss in compute_step"])
def test_a_network_called_from_a_loss_or_a_metric_runs_as_in_keras(caller):
    norm = layers.BatchNormalization()
    network = keras.Sequential([keras.Input((8,)), layers.Dropout(0.5), norm])

    def distance(y, y_pred):
        return ops.mean(ops.square(network(y) - network(y_pred)), -1)

    class Perceptual(keras.losses.Loss):
        def call(self, y, y_pred):
            return distance(y, y_pred)

    class Own(Stack):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return ops.mean(distance(y, y_pred))

    def step(self, x, y, sample_weight, training):
        return self.perceptual(y, self(x)), None

    same = layers.Dense(8, kernel_initializer="identity")
    model = stepping(step, same) if "step" in caller else (Own if "_" in caller else Stack)(same)
    model.perceptual = Perceptual()
    loss = {"loss": distance, "metric": "mse"}.get(caller)
    compiled(model, loss, metrics=[distance] if caller == "metric" else None)
    x = np.arange(32, dtype="float32").reshape(4, 8)
    assert not np.any(model.train_on_batch(x, x))
    close(norm.get_weights()[2], np.zeros(8))


@pytest.mark.parametrize("flag", ["False", 0.5])
def test_a_flag_that_is_no_bool(flag):
    class Odd(Stack):
        def call(self, x):
            return self.stack[0](x, training=flag)

    for call in lambda: Stack(Flag())(ONE, training=flag), lambda: Odd(layers.Dropout(0.1))(ONE):
        with pytest.raises(SafeLayersError, match="True, False or None"):
            call()
    close(Stack(Flag())(0 * ONE), [[2]])
