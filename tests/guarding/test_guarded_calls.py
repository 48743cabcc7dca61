"""Updates and predictions are guarded, and no call that fails costs the weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from safelayers import (
    AutoAccuracy,
    AutoCrossentropy,
    Guard,
    SafeLayersError,
    SafeModel,
    SequenceMask,
)
from tests.guarding.test_faults import message_of, state
from tests.models.test_safe_model import ONE, Stack, compiled, unit
from tests.references import normal
from tests.support import KERAS, XLA, close, jit, keras, ops, spread, to_numpy

pytestmark = spread

layers = keras.layers


class InverseRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 / ops.sqrt(ops.cast(step, "float32"))


BAD_UPDATES = {
    "schedule": (lambda: keras.optimizers.Adam(InverseRoot()), 1.0, "learning rate is inf"),
    "clipping": (lambda: keras.optimizers.SGD(global_clipnorm=1.0), 1e12, "overflow"),
    "slot": (lambda: keras.optimizers.Adam(), 1e12, "overflow"),
    "epsilon": (lambda: keras.optimizers.Adam(epsilon=0.0), 0.0, "epsilon of 0"),
}


@pytest.mark.parametrize("xla", sorted({XLA, False}))
@pytest.mark.parametrize("name", BAD_UPDATES)
def test_an_update_that_is_not_finite(name, xla):
    optimizer, x, advice = BAD_UPDATES[name]
    model = keras.Sequential([keras.Input((2,)), unit()])
    model.compile(optimizer(), "mse", jit_compile=xla)
    text = message_of(model.fit, np.full((1, 2), x), 0 * ONE, verbose=0, callbacks=[Guard()])
    assert text.startswith("The optimizer's update of")
    assert advice in text
    close(model.get_weights()[0], np.ones((2, 1)))
    assert all(np.isfinite(value).all() for value in state(model))
    close(model.optimizer.iterations * 1, 0)


def test_huge_gradients_and_infinite_weights_that_stock_keras_trains_on():
    barred = layers.Dense(2, None, True, "ones", keras.initializers.Constant([0.0, -np.inf]))
    model = Stack(barred)
    loss = lambda y, y_pred: y_pred[:, 0] ** 2  # noqa: E731
    model.compile(keras.optimizers.SGD(0.1, clipvalue=1.0), loss, jit_compile=XLA)
    model.train_on_batch(1e12 * ONE, ONE)
    close(model.get_weights()[0], [[0.9, 1]])


def test_a_fault_that_only_a_metric_finds_takes_the_update_back():
    model = compiled(Stack(unit()), "mse", metrics=[AutoAccuracy()], jit_compile=False)
    assert "label 2" in message_of(model.train_on_batch, ONE, 2 * ONE)
    close(model.get_weights()[0], ONE)


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="new in Keras 3.13")
def test_a_token_beyond_a_reversible_embedding():
    tokens, table = keras.Input((2,), dtype="int32"), layers.ReversibleEmbedding(5, 3)
    model = compiled(
        SafeModel(tokens, table(100 * table(tokens), reverse=True)), AutoCrossentropy()
    )
    y = np.array([[1, 4]])
    assert "got the id 5" in message_of(model.train_on_batch, y + 1, y)
    assert np.isfinite(model.train_on_batch(y, y))


def test_a_model_that_overrides_fit_counts_its_steps_afresh():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

        def fit(self, y, **options):
            return super().fit(
                np.ones((len(y), 1)), np.array(y), 1, verbose=0, shuffle=False, **options
            )

    model = compiled(Own(), AutoCrossentropy())
    model.fit([0, 1], epochs=2, callbacks=[Guard()])
    assert "step 1 of epoch 1" in message_of(model.fit, [2, 0], epochs=3)
    assert "step 2 of epoch 5" in message_of(model.fit, [0, 2], epochs=6, initial_epoch=4)


def reader(cls):
    tokens, lengths = keras.Input((3,), dtype="int32"), keras.Input((), dtype="int32")
    x = SequenceMask()(layers.Embedding(5, 2)(tokens), lengths)
    return cls([tokens, lengths], layers.GlobalAveragePooling1D()(x))


def rows(token=4, length=3):
    x = [np.ones((6, 3), "int32"), np.full(6, 2, "int32")]
    x[0][4, 0], x[1][4] = token, length
    return x


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SafeModel, None),
        (SafeModel, {"steps_per_execution": 2}),
        (SafeModel, {"jit_compile": False}),
        (keras.Model, {}),
    ],
)
def test_predict_names_the_faults_that_fit_does(cls, options):
    model = reader(cls)
    if options is not None:
        compiled(model, "mse", **options)
    expected = to_numpy(model(rows()))
    close(model.predict(rows(), 2, 0, callbacks=[Guard()] * (cls is keras.Model)), expected)
    for bad, cause in (rows(token=5), "got the id 5"), (rows(length=4), "got the length 4"):
        text = message_of(model.predict, bad, batch_size=2, verbose=0)
        assert cause in text
        assert "predict stopped at step 3." in text
        if not options:
            assert cause in message_of(model.predict_on_batch, bad)
    close(model.predict(rows(), 2, 0), expected)


def test_predict_leaves_nan_inputs_to_the_caller():
    close(Stack(unit()).predict(np.array([[1], [np.nan]]), verbose=0), [[1], [np.nan]])


@pytest.mark.only("tensorflow", "tf_keras", "jax")
def test_where_nothing_can_raise_only_the_bad_row_is_nan():
    model = reader(SafeModel)
    served, expected = jit(lambda *x: model(list(x))), to_numpy(model(rows())).copy()
    expected[4] = np.nan
    for bad in rows(token=5), rows(length=4):
        close(served(*bad), expected)


@pytest.mark.parametrize("steps", [1, 4])
def test_no_call_that_fails_costs_the_weights(steps):
    if steps > 1 and not XLA and KERAS < (3, 12):
        pytest.skip("this Keras has no steps_per_execution on torch")

    class Pairs(layers.Layer):
        def call(self, x):
            return ops.reshape(x, (2, 3))

    class Failing(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            raise KeyError("in a callback")

        on_predict_batch_end = on_test_batch_end

    model, x = Stack(layers.Dense(3), Pairs()), normal(5, 3)
    optimizer = keras.optimizers.SGD(0.0, use_ema=True)
    model.compile(optimizer, "mse", jit_compile=XLA, steps_per_execution=steps)
    model.evaluate(x[:2], x[:2], verbose=0)
    before = model.get_weights()
    for call in [
        lambda: model.fit(normal(2, 4), x[:2], verbose=0),
        lambda: model.predict(normal(2, 4), verbose=0),
        lambda: model.predict_on_batch(normal(2, 4)),
        lambda: model.predict(x, batch_size=2, verbose=0),  # the last batch is short
        lambda: model.evaluate(x, x, batch_size=2, verbose=0),
        lambda: model.evaluate(x[:2], x[:2], verbose=0, callbacks=[Failing()]),
        lambda: model.predict(x[:2], verbose=0, callbacks=[Failing()]),
    ]:
        with pytest.raises(Exception, match=r"(?i)shape|callback"):
            call()
        np.testing.assert_equal(model.get_weights(), before)


def test_a_second_fit_in_the_handler_ends_on_the_moving_average():
    model = Stack(unit())
    model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse", jit_compile=XLA)
    try:
        model.fit(np.nan * ONE, ONE, verbose=0)
    except SafeLayersError:
        model.fit(np.ones((2, 1)), np.zeros((2, 1)), batch_size=1, verbose=0)
    stock = keras.Sequential([keras.Input((1,)), unit()])
    stock.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
    stock.fit(np.ones((2, 1)), np.zeros((2, 1)), batch_size=1, verbose=0)
    close(model.get_weights()[0], stock.get_weights()[0])


def test_predict_in_a_callback_hides_no_fault_of_training():
    class Sampler(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.predict_on_batch(ONE)

    model, y = compiled(Stack(layers.Dense(2)), AutoCrossentropy()), np.array([0, 1, 0, 1, 2, 0, 1])
    text = message_of(model.fit, np.ones((7, 1)), y, 1, 1, 0, [Sampler()], shuffle=False)
    assert "label 2" in text
    assert "fit stopped at step 5 of epoch 1" in text


def test_the_rows_of_an_embedding_are_taken_back():
    tokens = keras.Input((), dtype="int32")
    model = SafeModel(tokens, layers.Embedding(3, 1, "ones")(tokens))
    compiled(model, "mse", rate=1e37, jit_compile=False)
    x = np.array([2, 0, 2])
    assert "update of" in message_of(model.train_on_batch, x, np.array([0, 1e3, 0]))
    close(model.get_weights()[0], np.ones((3, 1)))
    model.optimizer.learning_rate.assign(0.3)
    model.train_on_batch(x, np.zeros(3))
    close(model.get_weights()[0], [[0.8], [1], [0.6]])


@pytest.mark.only(
    "tensorflow", "tf_keras", "torch"
)  # on JAX, Keras's own predict allows no threads
def test_each_thread_that_predicts_gets_its_own_answer():
    model = reader(SafeModel)
    expected = model.predict_on_batch(rows())

    def serve(is_bad):
        if is_bad:
            assert "got the id 5" in message_of(model.predict_on_batch, rows(token=5))
        else:
            close(model.predict_on_batch(rows()), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, [False, True, False] * 10))


@pytest.mark.only("tensorflow", "jax", "torch")
def test_a_token_beyond_a_quantised_embedding():
    model = reader(SafeModel)
    model.layers[1].quantize("int8")
    assert "got the id 5" in message_of(model.predict_on_batch, rows(token=5))
