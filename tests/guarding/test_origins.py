"""A number that is not finite says where it was born."""

import re

import numpy as np
import pytest

from safelayers import AutoCrossentropy, Guard, SafeModel
from safelayers.guarding import batch_buffer
from tests.guarding.test_faults import message_of, state
from tests.models.test_safe_model import Stack, compiled, stepping
from tests.support import XLA, keras, ops, spread

pytestmark = spread
layers = keras.layers


class Apply(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def same(**kwargs):
    return layers.Dense(2, None, False, "identity", **kwargs)


def nested(function, cls=SafeModel, after=(), **options):
    """Its layer 'inner/odd' gets the inputs as they are, since the rate is 0."""
    inner = keras.Sequential([keras.Input((2,)), same(), Apply(function, name="odd")], name="inner")
    x = inputs = keras.Input((2,))
    for layer in same(), inner, *after, same(dtype="float32"):
        x = layer(x)
    return compiled(cls(inputs, x), "mse", 0.0, **options)


def data(row, rows=12, at=6):
    x = np.tile(np.float32([1, 2]), (rows, 1))
    x[at] = row
    return x, np.zeros_like(x)


def fit(model, x, y, **options):
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, "callbacks": [Guard()], **options}
    return message_of(model.fit, x, y, **options)


def norm(x):
    return x * ops.sqrt(ops.sum(x * x, -1, keepdims=True))


BORN = "It was born in layer 'inner/odd' (Apply), whose output is {} in row 2 of the batch, where"
LOST = "The gradient is lost in layer 'inner/odd' (Apply), in row 2 of the batch, where"
LAYERS = {
    "log": (ops.log, [0, 3], BORN.format("-inf"), "from 0 to 3", "holds 0"),
    "negative": (ops.sqrt, [-1, 3], BORN.format("nan"), "from -1 to 3", "negative"),
    "exp": (ops.exp, [0, 200], BORN.format("inf"), "from 0 to 200", "exp overflows"),
    "root": (ops.sqrt, [0, 4], LOST, "from 0 to 4", "no gradient"),
    "norm": (norm, [0, 0], LOST, "from 0 to 0", "no gradient"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_the_row_and_the_range_are_named(name):
    function, row, *expected = LAYERS[name]
    model = nested(function, keras.Model if name in ("exp", "norm") else SafeModel)
    text = fit(model, *data(row))
    assert [part for part in expected if part not in text] == [], text
    assert "step 2 of epoch 1" in text
    assert "learning rate" not in text
    assert ("holds 0" in text) == (name == "log")
    np.testing.assert_equal(model.get_weights(), [np.eye(2)] * 3)
    assert to_int(model.optimizer.iterations) == 1


def to_int(variable):
    return int(ops.convert_to_numpy(variable * 1))


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_execution": 4},
        {"jit_compile": False},
        {"jit_compile": False, "run_eagerly": True},
    ],
)
def test_in_a_shuffled_run_however_it_is_executed(options):
    model, (x, y) = nested(ops.log, **options), data([0, 7], rows=70, at=33)
    x[:, 1] = np.where(x[:, 0], x[:, 1], 7)
    text = fit(model, x, y, shuffle=True, batch_size=3)
    assert re.search(r"'inner/odd'.* -inf in row [012] .* from 0 to 7\.", text), text
    assert "from 0 to 7" in message_of(model.evaluate, x, y, batch_size=3, verbose=0)


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_dataset_of_every_kind_of_element():
    import tensorflow as tf

    class Picky(Stack):
        def call(self, parts):
            return super().call(parts["x"])

    x, y = data([0, 3])
    others = {"text": tf.constant(["a"] * 12), "rows": tf.ragged.range(range(12))}
    dataset = tf.data.Dataset.from_tensor_slices(({"x": x, **others}, y)).batch(4)
    model = Picky(same(), Apply(ops.log))
    compiled(model, "mse", 0.0, steps_per_execution=2, jit_compile=False)
    text = message_of(model.fit, dataset.map(lambda x, y: (x, y, None)), verbose=0)
    assert "-inf in row 2" in text


@pytest.mark.only("tensorflow", "jax", "torch")
def test_dropout_draws_the_same_again():
    def run(function):
        keras.utils.set_random_seed(1)
        return compiled(Stack(same(), layers.Dropout(0.15, seed=4), Apply(function)), "mse", 0.0)

    # With one weight for each row, the loss spells out which rows had a unit dropped.
    x, rows = np.ones((16, 2), "float32"), 2.0 ** np.arange(16)
    counter = run(lambda x: ops.cast(ops.min(x, -1, keepdims=True) == 0, "float32") + 0 * x)
    dropped = round(float(counter.train_on_batch(x, 0 * x, rows)) * 16)
    first = (dropped & -dropped).bit_length() - 1
    assert first >= 0
    assert f"-inf in row {first} " in message_of(run(ops.log).train_on_batch, x, 0 * x)


def test_float16_overflow():
    keras.mixed_precision.set_global_policy("mixed_float16")
    wide = layers.Dense(2, None, False, keras.initializers.Constant(300), name="wide")
    text = fit(nested(lambda x: x, after=[wide]), *data([0, 400]))
    assert "layer 'wide' (Dense), whose output is inf in row 2" in text
    assert "float16, which ends at 65504" in text
    assert "epsilon" not in text


class Attention(layers.Layer):
    def call(self, x, mask=None):
        scores = ops.where(mask[:, None], ops.matmul(x, ops.transpose(x, (0, 2, 1))), -np.inf)
        return ops.matmul(ops.softmax(scores), x)


def test_attention_with_every_key_masked():
    model = Stack(layers.Embedding(3, 2, mask_zero=True), Attention(name="look"))
    model.check_masks = False
    x = np.array([[1, 0], [2, 1], [0, 0]])
    text = message_of(compiled(model, "mse").train_on_batch, x, np.zeros((3, 2, 2), "float32"))
    assert "layer 'look' (Attention), whose output is nan in row 2" in text
    assert "mask hides every step" in text


def test_a_softmax_of_masked_scores():
    masker = Apply(lambda x: ops.where(x > 0, x, -np.inf), name="masker")
    x, y = data([0, 0])
    x[4, 0] = 0  # which the softmax mends
    text = fit(compiled(Stack(same(), masker, layers.Softmax(name="soft")), "mse", 0.0), x, y)
    assert "layer 'masker' (Apply), whose output is -inf in row 2" in text
    assert "NaN in layer 'soft' (Softmax). That is a softmax over nothing but -inf" in text


def test_the_activation_of_a_first_layer():
    model = Stack(layers.Dense(2, ops.sqrt, False, "identity", name="first"))
    text = fit(compiled(model, "mse", 0.0), *data([0, 4]))
    assert "lost in layer 'first' (Dense), whose output holds 0 in row 2" in text


def test_values_that_a_later_layer_mends_are_passed_over():
    barred = Apply(lambda x: x + ops.convert_to_tensor([0.0, -np.inf]))
    model = compiled(Stack(same(), barred, layers.Softmax(), Apply(ops.log, name="log")), "mse")
    assert "born in layer 'log'" in fit(model, *data([1, 2]))


def test_an_inf_that_spoils_only_the_gradient():
    model = Stack(Apply(ops.log, name="log"), layers.Dense(2, "tanh", name="next"))
    text = fit(compiled(model, "mse"), *data([0, 3]))
    assert "lost in layer 'next' (Dense), whose input is not finite" in text
    assert "born in layer 'log' (Apply), whose output is -inf in row 2" in text


def test_a_root_that_needs_no_gradient_is_not_blamed():
    model = Stack(Apply(ops.sqrt, name="first"), same(), Apply(ops.sqrt, name="second"))
    assert "lost in layer 'second'" in fit(compiled(model, "mse", 0.0), *data([0, 4]))


def test_a_bare_operation():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.before, self.after = same(), same(name="after")

        def call(self, x):
            return self.after(ops.log(self.before(x)))

    text = fit(compiled(Stack(Block()), "mse", 0.0), *data([0, 3]))
    assert "born in layer 'block' (Block), in an operation that feeds layer 'block/after'" in text


TERMS = {
    "ratio": (lambda y: ops.mean(y / y), "The loss term 'ratio' is not finite: it is nan"),
    "size": (
        lambda y: ops.mean(ops.sqrt(y)),
        "The gradient is lost in the loss term 'size', in row 2",
    ),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_term_of_compute_step(name):
    term, expected = TERMS[name]

    def step(self, x, y, sample_weight, training):
        y_pred = self(x)
        return {"fit": ops.mean(y_pred**2), name: term(y_pred)}, None

    text = fit(compiled(stepping(step, same()), rate=0.0), *data([0, 0]))
    assert expected in text
    assert "born in layer" not in text


def test_a_weight_that_was_not_finite():
    model = nested(lambda x: x, after=[same(name="loaded")])
    model.get_layer("loaded").set_weights([np.array([[1, np.nan], [0, 1]])])
    assert "Its weight loaded/kernel was not finite" in fit(model, *data([1, 2]))


def test_the_learning_rate_is_blamed_only_when_the_weights_have_grown():
    model = compiled(Stack(same(), same()), "mse", 10.0)
    text = fit(model, *data([1, 2], rows=40))
    assert re.search("has grown to .* Lower the learning rate", text), text
    assert all(np.isfinite(value).all() for value in state(model))


def test_a_softmax_head_keeps_its_logits_in_the_search():
    model = Stack(same(), Apply(ops.sqrt, name="root"), layers.Dense(3, "softmax"))
    x, _ = data([0, 4])
    text = fit(compiled(model, AutoCrossentropy(), 0.0), x, np.zeros(len(x), "int32"))
    assert "lost in layer 'root' (Apply), in row 2" in text


def test_only_few_large_batches_are_held(monkeypatch):
    monkeypatch.setattr(batch_buffer, "_MOST_VALUES", 20)
    held, add = [], batch_buffer.BatchBuffer.add

    def counted(self, *args):
        add(self, *args)
        held.append(len(self._executions))

    monkeypatch.setattr(batch_buffer.BatchBuffer, "add", counted)
    model = nested(ops.log, jit_compile=XLA)
    assert "from 0 to 3" in fit(model, *data([0, 3], rows=160, at=82))
    assert max(held, default=0) <= 3
