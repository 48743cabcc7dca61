"""A fault undoes whatever the step has touched, wherever the user keeps it."""

import types

import numpy as np
import pytest

from safelayers import Guard, SafeModel
from tests.by_hand import descend
from tests.guarding.test_faults import message_of, state
from tests.models.test_minimize import on_a, on_b, two_units
from tests.models.test_safe_model import ONE, Stack, compiled, unit
from tests.references import normal
from tests.support import CONFIGURATION, KERAS, XLA, close, keras, ops, spread, to_numpy

pytestmark = spread
layers = keras.layers
WRITES_TO_VARIABLES = pytest.mark.only("tensorflow", "tf_keras", "torch")
ONE_BY_ONE = {"batch_size": 1, "shuffle": False, "verbose": 0}
LAST_IS_NAN = np.array([[1], [2], [np.nan]], "float32")


def values(variables):
    return [to_numpy(v * 1).copy() for v in variables]


def hide(place, model, optimizer):
    """Keep an optimizer in this place, and return the way to get it back."""
    if place == "list":
        model.kept = [optimizer]
        return lambda: model.kept[0]
    if place == "dict":
        model.kept = {"a": {"b": optimizer}}
        return lambda: model.kept["a"]["b"]
    if place == "sub-model":
        model.part.compile(optimizer)
        return lambda: model.part.optimizer
    return lambda: optimizer


def by_hand(base, place, step=descend):
    class Hidden(base):
        def __init__(self):
            super().__init__()
            self.part = keras.Sequential([keras.Input((1,)), unit()])

        def call(self, x):
            return self.part(x)

        def train_step(self, x):
            weights = self.part.trainable_weights
            return {"score": step(find(), lambda: ops.sum(self.part(x) ** 2), weights)}

    model, adam = Hidden(), keras.optimizers.Adam(0.1)
    find = hide(place, model, adam)
    model.compile(jit_compile=XLA)
    return model, adam


@WRITES_TO_VARIABLES
@pytest.mark.parametrize("place", ["list", "dict", "sub-model", "closure"])
@pytest.mark.parametrize("base", [SafeModel, keras.Model])
def test_an_optimizer_is_guarded_wherever_it_lies(base, place):
    (model, adam), (stock, stock_adam) = by_hand(base, place), by_hand(keras.Model, place)
    text = message_of(model.fit, LAST_IS_NAN, callbacks=[Guard()], **ONE_BY_ONE)
    assert "inputs hold nan" in text
    assert "step 3 of epoch 1" in text
    stock.fit(LAST_IS_NAN[:2], **ONE_BY_ONE)
    for ours, theirs in (
        (model.part.weights, stock.part.weights),
        (adam.variables, stock_adam.variables),
    ):
        for a, b in zip(values(ours), values(theirs), strict=True):
            close(a, b)


@pytest.mark.only("tensorflow", "tf_keras")
def test_an_optimizer_inside_a_tf_function_of_the_users():
    import tensorflow as tf

    traced = {}

    def step(optimizer, loss_of, weights):
        gradient = loss_of() * ONE
        apply = tf.function(lambda g: optimizer.apply_gradients([(g, weights[0])]) is None)
        traced.setdefault(id(optimizer), apply)(gradient)
        return gradient[0, 0]

    (model, adam), (stock, stock_adam) = (
        by_hand(x, "closure", step) for x in (SafeModel, keras.Model)
    )
    assert "inputs hold nan" in message_of(model.fit, LAST_IS_NAN, **ONE_BY_ONE)
    stock.fit(LAST_IS_NAN[:2], **ONE_BY_ONE)
    for a, b in zip(values(adam.variables), values(stock_adam.variables), strict=True):
        close(a, b)


@pytest.mark.only("torch")
def test_one_of_torchs_own_optimizers():
    import torch

    def trained(x, callbacks):
        def step(_, loss_of, weights):
            native.zero_grad()
            (loss := loss_of()).backward()
            native.step()
            return loss.detach()

        model, _ = by_hand(keras.Model, "closure", step)
        native = torch.optim.Adam(model.part.parameters(), 0.1)
        if callbacks:
            assert "inputs hold nan" in message_of(model.fit, x, callbacks=callbacks, **ONE_BY_ONE)
        else:
            model.fit(x, **ONE_BY_ONE)
        return values([*model.part.weights, *next(iter(native.state.values())).values()])

    np.testing.assert_equal(trained(LAST_IS_NAN, [Guard()]), trained(LAST_IS_NAN[:2], None))


def test_an_update_that_is_made_with_no_optimizer():
    class ByHand(Stack):
        def train_step(self, *arguments):
            *states, x = arguments
            if states:
                return {}, ([w - ops.sqrt(x) for w in states[0][0]], *states[0][1:])
            self.stack[0].kernel.assign_sub(ops.sqrt(x))
            return {}

    model = compiled(ByHand(unit()))
    model(ONE)
    text = message_of(model.fit, np.array([[0.25], [-1]], "float32"), **ONE_BY_ONE)
    assert "train_step has left the weight" in text
    close(model.get_weights()[0], [[0.5]])


@WRITES_TO_VARIABLES
def test_a_variable_that_no_layer_owns():
    make = getattr(keras, "Variable", None) or __import__("tensorflow").Variable
    outside = types.SimpleNamespace(total=make(np.zeros((), "float32"), trainable=False))

    class Adding(layers.Layer):
        def call(self, x):
            outside.total.assign_add(ops.sum(x))
            return x

    model = compiled(Stack(Adding(), unit()), "mse")
    model.evaluate(ONE, ONE, verbose=0)
    outside.total.assign(0.0)
    message_of(model.fit, LAST_IS_NAN, np.ones((3, 1)), **ONE_BY_ONE)
    close(outside.total * 1, 3)


@WRITES_TO_VARIABLES
def test_a_step_that_calls_the_step_of_another_guarded_model():
    class Outer(SafeModel):
        def __init__(self):
            super().__init__()
            self.inner = compiled(Stack(unit()), "mse")
            self.inner(ONE)

        def call(self, x):
            return x

        def train_step(self, x):
            return {"score": self.inner.train_step((x, 0 * x))["loss"]}

    model = compiled(Outer())
    assert "step 3" in message_of(model.fit, LAST_IS_NAN, **ONE_BY_ONE)
    close(model.inner.get_weights()[0], [[0.8 * 0.2]])


def running_sum(cls=SafeModel):
    inputs = keras.Input(batch_shape=(1, 1, 1))
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    return cls(inputs, layers.SimpleRNN(1, None, stateful=True, **ones)(inputs))


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 4}])
@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_a_stateful_rnn_carries_its_state_from_batch_to_batch(cls, options):
    model, x = compiled(running_sum(cls), "mse", 0.0, **options), np.arange(1.0, 7).reshape(6, 1, 1)
    Guard().set_model(model)
    rnn, sums = model.layers[-1], np.cumsum(x).reshape(6, 1)
    close(model.predict(x, batch_size=1, verbose=0), sums)
    close(model.predict(x[:1], verbose=0), [[22]])
    rnn.reset_states()
    close(model.evaluate(x, sums, batch_size=1, verbose=0), 0)
    rnn.reset_states()
    close(model.fit(x, sums + 1, **ONE_BY_ONE).history["loss"], [1])
    close(rnn.states[0] * 1, [[21]])


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_a_skipped_batch_leaves_the_state_of_an_rnn_as_it_was(options):
    model = compiled(running_sum(), "mse", 0.0, **options)
    x = np.array([1, np.nan, 2, 3]).reshape(4, 1, 1)
    y = np.array([[1.0], [0], [3], [6]])
    history = model.fit(x, y, callbacks=[Guard(max_skips=3)], **ONE_BY_ONE).history
    assert history == {"loss": [0], "skipped_steps": [1]}


def returning(loss_of):
    class ByHand(Stack):
        def train_step(self, *arguments):
            *states, x = arguments
            return ({"loss": loss_of(x)}, *states) if states else {"loss": loss_of(x)}

    model = ByHand(unit())
    optimizer = keras.optimizers.SGD()
    optimizer.build([])
    model.compile(optimizer, jit_compile=XLA)
    return model


@pytest.mark.parametrize("loss_of", [lambda x: np.inf, lambda x: ops.sum(x) * np.inf])
def test_a_returned_loss_that_is_not_finite(loss_of):
    assert "loss is not finite: it is inf" in message_of(returning(loss_of).fit, ONE, verbose=0)


@pytest.mark.only("tensorflow", "jax", "torch")  # tf_keras logs the last step's, and never 0.
def test_a_returned_loss_is_logged_as_its_mean():
    x = np.array([[1], [2], [6]], "float32")
    history = returning(ops.mean).fit(x, batch_size=2, shuffle=False, verbose=0).history
    close(history["loss"], [3])


def masked_by_value(cls):
    inputs, x = keras.Input((3, 2)), normal(4, 3, 2)
    x[:, 2] = -3.4e38
    hidden = layers.GlobalAveragePooling1D()(layers.Masking(-3.4e38)(inputs))
    return cls(inputs, layers.Dense(2)(hidden)), x


def additive_mask(cls):
    inputs = [keras.Input((2,)), keras.Input((2,))]
    outputs = layers.Softmax()(layers.Add()([layers.Dense(2)(inputs[0]), inputs[1]]))
    return cls(inputs, outputs), [normal(4, 2), np.array([[0, -np.inf], [0, 0]] * 2, "float32")]


def cropped_border(cls):
    inputs, x = keras.Input((3, 2)), normal(4, 3, 2)
    x[:, 0] = np.nan
    return cls(inputs, layers.Dense(2)(layers.Flatten()(layers.Cropping1D((1, 0))(inputs)))), x


def unused_input(cls):
    inputs = [keras.Input((2,)), keras.Input((2,))]
    first = layers.Cropping1D((0, 1))(layers.Reshape((2, 2))(layers.Concatenate()(inputs)))
    x = [normal(4, 2), np.full((4, 2), -np.inf, "float32")]
    return cls(inputs, layers.Dense(2)(layers.Flatten()(first))), x


@pytest.mark.parametrize("make", [masked_by_value, additive_mask, cropped_border, unused_input])
def test_inputs_that_are_not_finite_on_purpose(make):
    def history(cls):
        keras.utils.set_random_seed(0)
        (model, x), y = make(cls), np.eye(2)[[0, 1, 0, 1]]
        return compiled(model, "mse").fit(x, y, validation_data=(x, y), verbose=0).history

    ours, stock = history(SafeModel), history(keras.Model)
    assert np.isfinite(stock["val_loss"]).all()
    close(ours["val_loss"], stock["val_loss"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Adam", {"weight_decay": np.nan}),
        ("Adam", {"beta_1": 0.99999999}),
        ("Adam", {"epsilon": np.nan}),
        ("AdamW", {"weight_decay": np.inf}),
        ("RMSprop", {"epsilon": np.nan}),
    ],
)
def test_settings_with_which_an_update_is_not_finite(kind, settings):
    model = Stack(unit())
    model.compile(getattr(keras.optimizers, kind)(**settings), "mse", jit_compile=XLA)
    assert "optimizer's update" in message_of(model.fit, ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], ONE)
    assert all(np.isfinite(value).all() for value in state(model))


@pytest.mark.only("tensorflow", "jax", "torch")
@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_a_fault_in_validation_leaves_the_trained_weights_and_not_their_average(cls):
    inputs = keras.Input((1,))
    model = cls(inputs, unit()(inputs))
    model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse", jit_compile=XLA)
    callbacks, data = [Guard(), keras.callbacks.SwapEMAWeights()], (np.nan * ONE, ONE)
    x = np.ones((2, 1))
    message_of(model.fit, x, 0 * x, validation_data=data, callbacks=callbacks, **ONE_BY_ONE)
    close(model.get_weights()[0], [[0.64]])


def rates(model):
    return [to_numpy(model.optimizer[key].learning_rate * 1) for key in "ab"]


def test_callbacks_change_the_rate_of_each_optimizer_of_a_dict():
    model = two_units(on_a, on_b)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=1e9, min_lr=0.04)
    model.fit(ONE, epochs=3, verbose=0, callbacks=[plateau])
    close(rates(model), [0.04, 0.05])
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 2 * rate)
    model.fit(ONE, verbose=0, callbacks=[schedule])
    close(rates(model), [0.08, 0.1])


@pytest.mark.skipif(
    CONFIGURATION == "tf_keras" or KERAS < (3, 16), reason="this callback knows of one optimizer"
)
def test_the_averages_of_a_dict_of_optimizers_are_swapped_in_for_validation():
    averaging = keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.5)
    model = two_units(on_a, on_b, {"a": keras.optimizers.SGD(0.0), "b": averaging})
    callbacks = [keras.callbacks.SwapEMAWeights()]
    logs = model.fit(np.ones((2, 1)), validation_data=(ONE,), callbacks=callbacks, **ONE_BY_ONE)
    close(logs.history["val_loss"], [2 * (0.8 + 0.6) / 2])  # The two terms are each the weight b.


@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_a_fault_in_a_first_fit_leaves_the_trained_weights_and_not_their_average(cls):
    inputs = keras.Input((1,))
    model = cls(inputs, unit()(inputs))
    model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse", jit_compile=XLA)
    x = np.array([[1], [1], [np.nan]])
    message_of(model.fit, x, np.zeros((3, 1)), callbacks=[Guard()], **ONE_BY_ONE)
    close(model.get_weights()[0], [[0.64]])


@pytest.mark.only("torch")
def test_a_step_by_hand_raises_after_a_first_fit_has_failed_in_validation():
    model = compiled(keras.Sequential([keras.Input((1,)), unit()]), "mse")
    data = np.nan * ONE, ONE
    message_of(model.fit, ONE, ONE, validation_data=data, verbose=0, callbacks=[Guard()])
    assert "hold nan" in message_of(model.train_step, tuple(map(ops.convert_to_tensor, data)))


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_step_that_the_user_compiles_goes_on_after_a_bad_batch():
    import tensorflow as tf

    model = compiled(Stack(unit()), "mse")
    model(ONE)
    step = tf.function(model.train_step)
    assert np.isnan(step((tf.constant(np.nan * ONE), tf.constant(ONE)))["loss"])
    step((tf.constant(ONE), tf.constant(0 * ONE)))
    close(model.get_weights()[0], [[0.8]])


@pytest.mark.only("torch")
def test_the_train_on_batch_of_a_guarded_part_is_undone_with_the_step():
    class Outer(Stack):
        def train_step(self, x):
            self.stack[0].train_on_batch(ONE, 0 * ONE)
            return {"loss": ops.sum(x)}

    inner = compiled(Stack(unit()), "mse")
    inner(ONE)
    message_of(compiled(Outer(inner)).fit, LAST_IS_NAN, **ONE_BY_ONE)
    close(inner.optimizer.iterations * 1, 2)


def test_the_state_of_an_rnn_may_be_saved_and_put_back():
    model, x = compiled(running_sum(), "mse"), np.ones((1, 1, 1))
    model.predict(x, verbose=0)
    variable = model.layers[-1].states[0]
    saved = variable.value if CONFIGURATION == "jax" else to_numpy(variable * 1)
    model.predict(x, verbose=0)
    variable.assign(saved)
    close(model.predict(x, verbose=0), [[2]])
