"""Each running call has its own faults, and an interrupt leaves the weights of a whole step."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from safelayers import AutoCrossentropy, Guard, SafeLayersError, SafeModel
from safelayers.frameworks import patch_attributes, wrap_method
from tests.guarding.test_faults import message_of
from tests.models.test_safe_model import ONE, Stack, compiled, unit
from tests.references import ids
from tests.support import XLA, close, keras, ops, to_numpy

layers = keras.layers
# On JAX, Keras moves the weights out of the model while a loop runs.
ALLOWS_THREADS = pytest.mark.only("tensorflow", "tf_keras", "torch")
GOOD, BAD = np.array([[1, 2]], "int32"), np.array([[1, 5]], "int32")
X, Y = ids(5, 64, 2), ids(3, 64)
ONE_BY_ONE = {"batch_size": 1, "shuffle": False, "verbose": 0}


def tagger(cls=SafeModel):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((2,), dtype="int32")
    x = layers.BatchNormalization(epsilon=0.1)(layers.Embedding(5, 2)(tokens))
    model = cls(tokens, layers.Dense(3)(layers.Flatten()(x)))
    return compiled(model, AutoCrossentropy())


def beside(request, action):
    """Run `action` while another thread makes the request again and again. Return both results."""
    done, results = threading.Event(), [request()]

    def serve():
        while not done.is_set():
            results.append(request())

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        try:
            return action(), results
        finally:
            done.set()
            server.result()


@ALLOWS_THREADS
def test_a_bad_label_stops_fit_while_another_thread_predicts():
    model, y = tagger(), Y.copy()
    y[40] = 3
    text, _ = beside(
        lambda: model.predict_on_batch(GOOD), lambda: message_of(model.fit, X, y, **ONE_BY_ONE)
    )
    assert "label 3" in text
    assert "step 41 of epoch 1" in text
    close(model.optimizer.iterations * 1, 40)


@ALLOWS_THREADS
@pytest.mark.parametrize("method", ["predict_on_batch", "test_on_batch"])
def test_a_bad_request_does_not_stop_fit(method):
    model, stock = tagger(), tagger(keras.Model)
    arguments = (BAD,) if method == "predict_on_batch" else (BAD, Y[:1])
    _, texts = beside(
        lambda: message_of(getattr(model, method), *arguments),
        lambda: model.fit(X, Y, **ONE_BY_ONE),
    )
    stock.fit(X, Y, **ONE_BY_ONE)
    assert all("got the id 5" in text for text in texts)
    for ours, theirs in zip(model.get_weights(), stock.get_weights(), strict=True):
        close(ours, theirs, 1e-4)


@ALLOWS_THREADS
@pytest.mark.parametrize("loop", ["predict", "evaluate"])
def test_a_request_is_served_in_the_middle_of_another_threads_loop(loop):
    model, x, texts = tagger(), X[:8].copy(), []
    x[6] = BAD[0]

    def requests():
        if loop == "predict":
            model.predict_on_batch(GOOD)
            return message_of(model.predict_on_batch, BAD)
        model.test_on_batch(GOOD, Y[:1])
        return message_of(model.test_on_batch, BAD, Y[:1])

    class Waiting(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            texts.append(pool.submit(requests).result(timeout=60))

        on_test_batch_end = on_predict_batch_end

    data = (x,) if loop == "predict" else (x, Y[:8])
    with ThreadPoolExecutor(1) as pool:
        text = message_of(
            getattr(model, loop), *data, batch_size=1, verbose=0, callbacks=[Waiting()]
        )
    assert f"{loop} stopped at step 7." in text
    assert len(texts) >= 6


def counter(cls):
    """Each step lowers every weight by 1, so the weights of a whole step are all equal."""
    inputs = keras.Input((1,))
    branches = [layers.Dense(1, use_bias=False, kernel_initializer="zeros") for _ in range(4)]
    model = cls(inputs, layers.Add()([branch(inputs) for branch in branches]))
    model.compile(keras.optimizers.SGD(1.0), lambda y, y_pred: ops.sum(y_pred, -1), jit_compile=XLA)
    Guard().set_model(model)
    return model


@pytest.fixture
def _ctrl_c():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class PressingCtrlC(keras.callbacks.Callback):
    """This presses until `fit` ends, as users do.

    An interrupt is dropped if it lands in a finalizer, or while Keras turns the logs into floats.
    """

    def __init__(self, delay):
        super().__init__()
        self.delay, self.done = delay, threading.Event()

    def on_train_begin(self, logs=None):
        threading.Thread(target=self.press).start()

    # With these two hooks, Keras runs no callback in a pool of threads. An interrupt can leave a
    # lock of Python's pool held for good, and the process would then never exit.
    def on_train_batch_end(self, batch, logs=None):
        pass

    def on_test_batch_end(self, batch, logs=None):
        pass

    def press(self):
        while not self.done.wait(self.delay):
            os.kill(os.getpid(), signal.SIGINT)
            self.delay = 5


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_ctrl_c_at_any_moment_leaves_the_weights_of_a_whole_step(cls):
    model, x = counter(cls), np.ones((50, 1), "float32")
    options = {"validation_data": (x[:5], x[:5]), **ONE_BY_ONE}
    model.fit(x, x, **options)
    for user in map(PressingCtrlC, np.linspace(0.02, 0.12, 16)):
        try:
            with pytest.raises(KeyboardInterrupt):
                model.fit(x, x, epochs=10**6, callbacks=[user], **options)
        finally:
            user.done.set()
        steps = to_numpy(model.optimizer.iterations * 1)
        assert np.ravel(model.get_weights()).tolist() == [-steps] * 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert "hold nan" in message_of(model.fit, np.nan * x, x, verbose=0)


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize(("signals", "weight"), [(1, 0.64), (2, 0.8)])
def test_a_second_ctrl_c_undoes_the_step_that_the_first_would_finish(signals, weight):
    def interrupting(y, y_pred):
        for _ in range(signals * armed):
            signal.raise_signal(signal.SIGINT)
        return ops.sum(y_pred, -1)

    model, armed = compiled(Stack(unit()), "mse", metrics=[interrupting], run_eagerly=True), False
    model.fit(ONE, 0 * ONE, verbose=0)
    armed = True
    with pytest.raises(KeyboardInterrupt):
        model.fit(ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], [[weight]])


class Greeter:
    def greet(self):
        return "hello"


def shout(_, greet):
    return greet().upper()


def ask(_, greet):
    return greet() + "?"


@pytest.mark.only("torch")
@pytest.mark.parametrize("on_class", [False, True])
def test_wrappers_may_end_out_of_order_and_stay_in_their_thread(on_class):
    greeter, original = Greeter(), Greeter.greet
    owner = Greeter if on_class else greeter
    first, second = (wrap_method([owner], wrapper, "greet") for wrapper in (shout, ask))
    first.__enter__(), second.__enter__()
    assert greeter.greet() == "HELLO?"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: greeter.greet()).result() == "hello"
    first.__exit__(None, None, None)
    assert greeter.greet() == "hello?"
    second.__exit__(None, None, None)
    assert (vars(greeter), Greeter.greet) == ({}, original)


@pytest.mark.only("torch")
def test_patches_may_end_out_of_order():
    greeter = Greeter()
    first, second = (patch_attributes(greeter, name=name) for name in "ab")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert greeter.name == "b"
    second.__exit__(None, None, None)
    assert vars(greeter) == {}


def test_a_fault_in_a_callbacks_own_call_does_not_stop_fit():
    class Probing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            with pytest.raises(SafeLayersError, match="got the id 5"):
                self.model.predict(BAD, verbose=0, callbacks=[guard])

    model, guard = tagger(), Guard()
    model.fit(X[:4], Y[:4], callbacks=[guard, Probing()], **ONE_BY_ONE)
    close(model.optimizer.iterations * 1, 4)
