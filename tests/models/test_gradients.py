"""Input gradients, against closed forms and finite differences."""

from unittest import mock

import numpy as np
import pytest

from safelayers import (
    AutoCrossentropy,
    SafeLayersError,
    SafeModel,
    fgsm,
    gradient,
    jacobian,
    laplacian,
    loss_gradient,
)
from tests.models.test_safe_model import ONE, compiled, stepping, unit
from tests.references import ids, normal, sigmoid, softmax
from tests.support import KERAS, XLA, afresh, close, jit, keras, ops, spread, to_numpy

pytestmark = spread

layers = keras.layers
EITHER_WAY = pytest.mark.parametrize("run", [lambda f: f, jit], ids=["eager", "compiled"])


def wave(x):
    return ops.sin(x[:, 0]) * x[:, 1] ** 3


@EITHER_WAY
def test_closed_forms(run):
    x = normal(4, 2)
    a, b = x.T.astype("float64")

    def third(x):
        return gradient(lambda x: laplacian(wave, x), x)

    results = run(lambda x: (gradient(wave, x), laplacian(wave, x), third(x)))(x)
    close(results[0], np.stack([np.cos(a) * b**3, 3 * np.sin(a) * b**2], -1))
    close(results[1], np.sin(a) * (6 * b - b**3))
    close(results[2], np.stack([np.cos(a) * (6 * b - b**3), np.sin(a) * (6 - 3 * b**2)], -1))


@EITHER_WAY
def test_several_outputs_and_nested_inputs(run):
    p, q = normal(3, 2), normal(3, seed=1)

    def f(x):
        return x["p"][:, :, None] ** 2 * ops.stack([x["q"], x["q"] ** 2], -1)[:, None]

    def both(p, q):
        return jacobian(f, {"p": p, "q": q}), laplacian(f, {"p": p, "q": q})

    slopes, curvature = run(both)(p, q)
    powers = np.stack([q, q**2], -1)
    close(slopes["p"], np.einsum("bi,bj,ik->bijk", 2 * p, powers, np.eye(2)))
    close(slopes["q"], np.einsum("bi,bj->bij", p**2, np.stack([q**0, 2 * q], -1)))
    close(curvature, 2 * powers[:, None] + p[:, :, None] ** 2 * [0, 2])


def test_a_linear_function_has_a_true_zero_for_its_second_derivative():
    x = normal(3, 2)
    close(laplacian(lambda x: 2 * x[:, :1] + x[:, 1:], x), np.zeros((3, 1)))
    close(gradient(lambda x: gradient(lambda x: 2 * x[:, 0], x)[:, 0], x), np.zeros((3, 2)))


def test_a_captured_tensor_counts_as_a_constant():
    x = ops.convert_to_tensor(normal(3))
    close(gradient(lambda z: z * x, x), to_numpy(x))


@pytest.mark.parametrize(
    ("function", "f", "x", "message"),
    [
        (gradient, lambda x: x, np.ones((2, 1), "int32"), "int32"),
        (gradient, lambda x: x, normal(2, 3), "jacobian"),
        (gradient, ops.sum, normal(2, 3), "per sample"),
        (gradient, lambda x: ops.ones((2,)), normal(2), "does not depend on x"),
        (gradient, ops.stop_gradient, normal(2), "does not depend on x"),
        (gradient, lambda x: ops.argmax(x, -1), normal(2, 3), "does not depend on x"),
        (jacobian, lambda x: x["a"], {"a": normal(2), "b": normal(2)}, r"depend on x\['b'\]"),
        (laplacian, ops.stop_gradient, normal(2), "does not depend on x"),
    ],
)
def test_refusals(function, f, x, message):
    with pytest.raises(SafeLayersError, match=message):
        function(f, x)


def test_batch_norm_uses_its_moving_statistics_and_keeps_them():
    def step(self, x, y, sample_weight, training):
        slope = gradient(self, x)
        return {"slope": ops.mean(slope), "output": 0 * ops.mean(self(x))}, slope

    norm = layers.BatchNormalization(momentum=0.5, epsilon=1e-9)
    model = compiled(stepping(step, norm))
    x = np.array([[9.0], [11]], "float32")
    model(x)
    norm.set_weights([[3.0], [0.0], [0.0], [4.0]] * np.ones((4, 1)))
    close(gradient(lambda x: model(x, training=True), x), [[1.5], [1.5]])
    close(model.train_on_batch(x, return_dict=True)["slope"], 1.5)
    close(norm.get_weights()[0], [3 - 0.1 / 2])
    close(norm.get_weights()[2], [5])


def test_dropout_draws_afresh_and_activity_losses_count_once():
    def step(self, x, y, sample_weight, training):
        y_pred = self.stack[0](x)
        return {"slope": ops.mean(gradient(self, 5 * x))}, y_pred

    dense = unit(activity_regularizer=keras.regularizers.L2(1.0))
    model = compiled(stepping(step, dense, layers.Dropout(0.5)), rate=0.0)
    x = np.ones((400, 1), "float32")
    dense(x)
    activity = to_numpy(dense.losses[0])
    logs = [afresh(model).train_on_batch(x, return_dict=True) for _ in range(3)]
    assert len({float(log["slope"]) for log in logs}) > 1
    for log in logs:
        close(log["loss"] - log["slope"], activity)
        close(log["slope"], 1, 0.15)
    close(afresh(model).test_on_batch(x, return_dict=True)["slope"], 1)


def differences(f, x, step=1e-2):
    """The gradient of a scalar function of one array, by central differences."""
    steps = step * np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
    return np.reshape([f(x + d) - f(x - d) for d in steps], x.shape) / (2 * step)


@pytest.mark.parametrize(
    "rnn",
    [
        layers.LSTM,
        pytest.param(
            lambda units: layers.Bidirectional(layers.GRU(units)),
            marks=pytest.mark.only("tensorflow", "jax", "torch"),
        ),
    ],
)
def test_a_penalty_on_a_gradient_through_an_rnn_moves_the_weights(rnn):
    def step(self, x, y, sample_weight, training):
        return ops.sum(gradient(self, x) ** 2, (1, 2)), None

    model, x = compiled(stepping(step, rnn(2), unit()), rate=1.0), normal(1, 3, 1)
    model(x)
    model.set_weights([normal(*w.shape, seed=i) for i, w in enumerate(model.get_weights())])
    slope = differences(lambda x: model.predict_on_batch(x).sum(), x)
    close(afresh(model).test_on_batch(x), (slope**2).sum(), 1e-3)
    kernel, *rest = model.get_weights()

    def penalty(kernel):
        model.set_weights([kernel, *rest])
        return afresh(model).test_on_batch(x)

    expected = differences(penalty, kernel)
    assert np.abs(expected).max() > 1e-2
    model.set_weights([kernel, *rest])
    model.train_on_batch(x)
    close(kernel - model.get_weights()[0], expected, 1e-3)


@EITHER_WAY
@pytest.mark.parametrize("weight", [1e-3, 20.0])
def test_float16_neither_underflows_nor_overflows(run, weight):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((1,)), unit(), unit(), unit()])
    model.set_weights([weight * ONE] * 3)
    close(to_numpy(run(lambda x: gradient(model, x))(ONE)) / weight**3, ONE, 1e-2)


def test_a_penalty_moves_the_weights_in_mixed_precision():
    def step(self, x, y, sample_weight, training):
        return ops.square(gradient(self, x) - 0.5), None

    keras.mixed_precision.set_global_policy("mixed_float16")
    model = compiled(stepping(step, unit()))
    model.fit(ONE, verbose=0)
    close(model.get_weights()[0], [[0.9]], 1e-3)


@EITHER_WAY
@pytest.mark.parametrize("activation", [None, "softmax"])
def test_loss_gradient_and_fgsm_of_a_reloaded_model(run, activation, tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dropout(0.5), layers.Dense(3, activation)])
    model.compile("sgd", AutoCrossentropy())
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    x, y, kernel = normal(4, 2), ids(3, 4), model.get_weights()[0]
    expected = (softmax(x @ kernel) - np.eye(3)[y]) @ kernel.T / 4

    def both(x, y):
        return loss_gradient(model, x, y), fgsm(model, x, y, 0.1, clip=(-0.5, 0.5))

    slope, attacked = run(both)(x, y)
    close(slope, expected)
    close(attacked, np.clip(x + 0.1 * np.sign(expected), -0.5, 0.5))


def test_loss_gradient_of_binary_logits_and_of_several_outputs():
    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, [unit()(inputs[0]), unit()(inputs[1])])
    model.compile(loss=[AutoCrossentropy(), "mse"], loss_weights=[1.0, 2.0])
    slopes = loss_gradient(model, [0.3 * ONE, 3 * ONE], [ONE, ONE])
    close(slopes[0], ONE * (sigmoid(0.3) - 1))
    close(slopes[1], 8 * ONE)


def test_loss_gradient_can_be_trained_through():
    def step(self, x, y, sample_weight, training):
        return loss_gradient(self, x, y)[:, 0], None

    # The loss is log(exp(a x) + exp(b x)) - a x, so its slope is p (b - a), with p = softmax[1].
    dense = layers.Dense(2, "softmax", use_bias=False)
    model = compiled(stepping(step, dense), AutoCrossentropy(), rate=1.0)
    model(ONE)
    model.set_weights([np.array([[0.0, 1.0]])])
    p = sigmoid(1)
    close(model.train_on_batch(ONE, np.array([0])), p)
    change = p + p * (1 - p)
    close(model.get_weights()[0], [[change, 1 - change]])


def test_a_bad_label_gives_no_plausible_attack():
    inputs = keras.Input((1,))
    model = SafeModel(inputs, layers.Dense(2)(inputs))
    with pytest.raises(SafeLayersError, match="no compiled loss"):
        fgsm(model, ONE, [0], 0.1)
    model.compile(loss=AutoCrossentropy())
    with pytest.raises(SafeLayersError, match="label 2"):
        fgsm(model, ONE, [2], 0.1)
    if XLA:
        assert np.isnan(to_numpy(jit(lambda x, y: fgsm(model, x, y, 0.1, (0, 1)))(ONE, [2])))


def test_the_sparse_crossentropy_has_its_true_second_derivative():
    z, y, loss = normal(4, 3), ids(3, 4), AutoCrossentropy(None, True, None, None, 0.1, -1, "none")
    p = softmax(z)
    close(jit(lambda z, y: laplacian(lambda z: loss(y, z), z))(z, y), (p * (1 - p)).sum(-1))


@pytest.mark.only("jax")
@pytest.mark.skipif(KERAS < (3, 16), reason="this Keras has no cuDNN on JAX")
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_jacobian_through_an_lstm_that_would_use_cudnn(bidirectional, monkeypatch):
    rnn = layers.Bidirectional(layers.LSTM(3)) if bidirectional else layers.LSTM(3)
    model, x = keras.Sequential([keras.Input((2, 1)), rnn]), normal(1, 2, 1)
    units = range(model.output_shape[-1])
    expected = [differences(lambda x, n=n: to_numpy(model(x))[0, n], x)[0] for n in units]
    monkeypatch.setattr("keras.src.backend.jax.rnn._is_gpu_available", lambda: True)
    monkeypatch.setattr("jax.experimental.rnn.lstm", mock.Mock(side_effect=OSError("no cuDNN")))
    with pytest.raises(OSError, match="no cuDNN"):  # A plain call now takes cuDNN.
        jit(model)(x)
    close(jit(lambda x: jacobian(model, x))(x)[0], expected, 1e-3)
