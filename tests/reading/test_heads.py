"""The loss and the metric behind real heads, in stock `fit` and `evaluate`."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, Guard, SafeLayersError
from tests.references import binary_terms, ids, normal, sigmoid, softmax, sparse_terms
from tests.support import XLA, close, keras, ops, spread

pytestmark = spread

layers = keras.layers


def compiled(*stack, shape=(1,), loss=None, **options):
    model = keras.Sequential([keras.Input(shape), *stack])
    options.setdefault("jit_compile", XLA and not options.get("run_eagerly"))
    loss = loss or AutoCrossentropy()
    model.compile(keras.optimizers.SGD(1.0), loss, metrics=[AutoAccuracy()], **options)
    return model


def biased(activation, bias, **options):
    constant = keras.initializers.Constant(np.array(bias).tolist())
    return layers.Dense(len(bias), activation, True, "zeros", constant, **options)


WRAPPERS = {
    "plain": lambda head, units: [head],
    "reshaped": lambda head, units: [head, layers.Reshape((1, 2, units))],
    "each step": lambda head, units: [layers.TimeDistributed(head)],
    "cast": lambda head, units: [head, layers.Activation("linear", dtype="float32")],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_saturated_head_has_its_true_loss_and_gradient(activation, wrapper):
    bias = [120.0, 0, 0] if activation == "softmax" else [120.0]
    head = biased(activation, bias, dtype="mixed_float16" if wrapper == "cast" else None)
    model = compiled(*WRAPPERS[wrapper](head, len(bias)), shape=(2, 1))
    x = np.zeros((2, 2, 1), "float32")
    y = np.full((2, *model.output_shape[1:-1]), int(activation == "softmax"))
    close(model.evaluate(x, y, verbose=0), [120, 0])
    close(model.train_on_batch(x, y), [120, 0])
    close(head.get_weights()[1], [119, 1, 0][: len(bias)])


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_saturated_head_over_an_unknown_number_of_steps():
    import tensorflow as tf

    head = biased("sigmoid", [120.0])
    model = compiled(layers.TimeDistributed(head), shape=(None, 1))
    specs = tf.TensorSpec((None, None, 1)), tf.TensorSpec((None, None))
    data = tf.data.Dataset.from_generator(
        lambda: [(np.zeros((2, 3, 1)), np.zeros((2, 3)))], output_signature=specs
    )
    close(model.fit(data.repeat(), steps_per_epoch=1, verbose=0).history["loss"], [120])
    close(head.get_weights()[1], [119])


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_binary_outputs_in_the_unit_interval_are_read_by_structure(activation, eagerly):
    model = compiled(biased(activation, [0.3]), layers.Reshape((1,)), run_eagerly=eagerly)
    x, y = np.zeros((2, 1), "float32"), np.array([1, 1])
    expected = [binary_terms(1, 0.3), 1]
    close(model.evaluate(x, y, verbose=0), expected)
    close(model.train_on_batch(x, y), expected)


@pytest.mark.only("jax", "tensorflow", "tf_keras")
def test_lost_logits_are_recovered_or_named():
    x, y = np.zeros((1, 1)), np.array([1])
    model = compiled(biased("softmax", [30.0, 0, 0]), layers.Reshape((3,)), run_eagerly=True)
    close(model.train_on_batch(x, y)[0], 30)
    model = compiled(biased("sigmoid", [30.0]), layers.Reshape((1,)), run_eagerly=True)
    with pytest.raises(SafeLayersError, match="rounded to exactly 0 or 1"):
        model.train_on_batch(x, 1 - y)


def test_a_frozen_model_with_integer_inputs():
    model = compiled(layers.Embedding(3, 2), layers.Flatten(), biased(None, [0.3]))
    model.trainable = False
    close(model.evaluate(np.array([[1]]), np.array([1]), verbose=0), [binary_terms(1, 0.3), 1])


def test_a_sigmoid_head_is_multilabel():
    z = np.log([4, 9, 1 / 9])
    model = compiled(biased("sigmoid", z))
    y = np.array([[1, 1, 0], [1, 0, 0]])
    close(model.evaluate(np.zeros((2, 1)), y, verbose=0), [binary_terms(y, z).mean(), 5 / 6])


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_mean_of_heads_is_probabilities(activation):
    a, b = ([2.0, -1], [0.5, 1]) if activation == "softmax" else ([2.0], [-0.5])
    x = keras.Input((1,))
    model = keras.Model(x, layers.Average()([biased(activation, a)(x), biased(activation, b)(x)]))
    squash = softmax if activation == "softmax" else sigmoid
    data = np.zeros((1, 1)), np.array([1])
    model.compile(loss=AutoCrossentropy(), jit_compile=XLA)
    close(model.evaluate(*data, verbose=0), -np.log((squash(a) + squash(b))[-1] / 2))


@pytest.mark.parametrize(
    ("stack", "loss", "labels", "message"),
    [
        (lambda: [layers.Dense(1, "softmax")], {}, (), "softmax over one unit"),
        (lambda: [layers.Dense(3, "softmax")], {"from_logits": True}, (), "applied twice"),
        (lambda: [layers.Dense(3, "sigmoid")], {}, (), "ends in a sigmoid"),
        (lambda: [layers.Dense(3, "softmax")], {"task": "multilabel"}, (3,), "compete"),
        (lambda: [layers.Dense(3, "softmax"), layers.Dropout(0.1)], {}, (), "Dropout"),
        (lambda: [layers.Dense(1, "sigmoid"), layers.Dropout(0.1)], {}, (), "Dropout"),
        (lambda: [layers.Dense(1, "relu")], {"from_logits": True}, (), 'never say "no"'),
        (lambda: [layers.Dense(1, "relu"), layers.Activation("sigmoid")], {}, (), "never say"),
        (lambda: [layers.Dense(3, "relu")], {}, (), "output of a ReLU"),
        (lambda: [layers.Dense(3, "tanh")], {}, (), "output of a tanh"),
        (lambda: [layers.RepeatVector(3), layers.Dense(3), layers.Softmax(1)], {}, (3,), "axis 1"),
        (lambda: [layers.Dense(6, "softmax"), layers.Reshape((2, 3))], {}, (2,), "another axis"),
    ],
)
def test_faulty_heads_raise_and_leave_the_weights(stack, loss, labels, message):
    model = compiled(*stack(), loss=AutoCrossentropy(**loss))
    before = model.get_weights()
    with pytest.raises(SafeLayersError, match=message):
        model.fit(normal(4, 1), np.zeros((4, *labels), "int32"), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


BLEND = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.1, 0.1, 0.8]])
SHARES, Z = np.array([[0.5], [0.3], [0.2]]), [2.0, -1, 0.5]


def times(matrix, **options):
    constant = keras.initializers.Constant(matrix.tolist())
    return layers.Dense(matrix.shape[1], kernel_initializer=constant, trainable=False, **options)


class Cosine(layers.Layer):
    def call(self, x):
        a, b = (v / ops.sqrt(ops.sum(v * v, -1, keepdims=True)) for v in (x[:, :2], x[:, 1:]))
        return (ops.sum(a * b, -1, keepdims=True) + 1) / 2


# Heads that give probabilities by way of a matmul or a sum, and that of the label 1.
DISGUISED = {
    "blended softmax": (
        lambda: [biased("softmax", Z), times(BLEND, use_bias=False)],
        (softmax(Z) @ BLEND)[1],
    ),
    "with a bias of 0": (lambda: [biased("softmax", Z), times(BLEND)], (softmax(Z) @ BLEND)[1]),
    "weighted sigmoids": (
        lambda: [biased("sigmoid", Z), times(SHARES, use_bias=False)],
        (sigmoid(Z) @ SHARES)[0],
    ),
    "cosine": (lambda: [biased(None, [3.0, 4, 3]), Cosine()], (24 / 25 + 1) / 2),
    "linear": (lambda: [biased(None, [0.3, 0.7])], 0.7),
    "rectified": (lambda: [biased("relu", [0.7])], 0.7),
}


@pytest.mark.parametrize("name", DISGUISED)
def test_from_logits_false_is_honoured(name):
    stack, p = DISGUISED[name]
    model = compiled(*stack(), loss=AutoCrossentropy(from_logits=False))
    close(model.train_on_batch(np.zeros((1, 1)), np.array([1])), [-np.log(p), p > 0.5])


@pytest.mark.parametrize("name", list(DISGUISED)[:4])
def test_probabilities_in_disguise_are_not_taken_for_logits(name):
    stack, p = DISGUISED[name]
    model, data = compiled(*stack()), (np.zeros((1, 1)), np.array([1]))
    Guard().set_model(model)
    if name == "blended softmax":  # its sum tells
        close(model.train_on_batch(*data)[0], -np.log(p))
    else:
        with pytest.raises(SafeLayersError, match="from_logits=True or from_logits=False"):
            model.train_on_batch(*data)


def test_from_logits_is_refuted_by_values_that_cannot_be():
    model = compiled(biased(None, Z), loss=AutoCrossentropy(from_logits=False))
    with pytest.raises(SafeLayersError, match="cannot be probabilities"):
        model.fit(np.zeros((1, 1)), np.array([1]), verbose=0, callbacks=[Guard()])


def test_a_scalar_weight_is_a_bias_and_no_plain_number():
    class Shift(layers.Layer):
        def build(self, shape):
            self.bias = self.add_weight(name="bias", shape=(), initializer="zeros")

        def call(self, x):
            return x + self.bias

    model = compiled(times(np.array([[0.3]]), use_bias=False), Shift())
    close(model.train_on_batch(np.ones((1, 1)), np.array([1]))[0], binary_terms(1, 0.3))


def test_a_stretched_sigmoid_may_be_logits():
    stack = biased("sigmoid", [0.2]), layers.Rescaling(10.0, -5.0)
    model = compiled(*stack, loss=AutoCrossentropy(from_logits=True))
    expected = binary_terms(1, 10 * sigmoid(0.2) - 5)
    close(model.train_on_batch(np.zeros((1, 1)), np.array([1]))[0], expected)


def test_a_tanh_head_is_accepted_when_asked_for():
    model = keras.Sequential([keras.Input((1,)), biased("tanh", [2.0, -1])])
    model.compile(loss=AutoCrossentropy(from_logits=True), jit_compile=XLA)
    expected = sparse_terms(1, np.tanh([2, -1]))
    close(model.evaluate(np.zeros((1, 1)), np.array([1]), verbose=0), expected)


@pytest.mark.parametrize("loss", [AutoCrossentropy, keras.losses.SparseCategoricalCrossentropy])
def test_the_mask_reaches_the_loss_and_the_metric_in_fit(loss):
    z = [1.0, 0.0]
    model = compiled(layers.Masking(), biased("softmax", z), shape=(2, 1), loss=loss())
    x, y = np.array([[[1.0], [1]], [[1], [0]]]), np.array([[0, 1], [1, 0]])
    logs = model.fit(x, y, verbose=0).history
    close(logs["loss"], [sparse_terms([0, 1, 1], z).mean()])
    close(logs["accuracy"], [1 / 3])


def test_a_zero_weight_excuses_a_label_from_the_metric_too():
    model = compiled(biased(None, [1.0, 0.0]))
    y, weights = np.array([[1, 0], [0, 0], [0, 1]]), np.array([1.0, 0, 1])
    close(model.evaluate(np.zeros((3, 1)), y, sample_weight=weights, verbose=0)[1], 0.5)


@pytest.mark.only("tensorflow", "jax", "tf_keras")
def test_a_bad_label_under_xla_gives_nan_and_finite_weights():
    model = compiled(layers.Dense(3, "softmax"))
    logs = model.fit(normal(4, 1), ids(3, 4) + 3, verbose=0).history
    assert np.isnan(logs["loss"][0])
    assert np.isnan(logs["accuracy"][0])
    assert all(np.isfinite(w).all() for w in model.get_weights())
