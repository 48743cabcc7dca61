"""SafeModel names the layer that loses a needed mask, and explains data that is not batched."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, KeepMask, SafeLayersError, SafeModel
from tests.references import ids, normal
from tests.support import close, keras, ops
from tests.test_safe_model import Stack, compiled

layers = keras.layers
TOKENS = np.array([[1, 2, 0, 0], [2, 1, 1, 0]], "int32")
TAGS = np.array([[1, 0, 0, 0], [1, 1, 0, 0]], "int32")


def embedded():
    return layers.Embedding(3, 2, mask_zero=True, name="words")


def conv():
    return layers.Conv1D(2, 3, padding="same", name="culprit")


def functional(*stack, **options):
    x = inputs = keras.Input((4,), dtype="int32")
    for layer in stack:
        x = layer(x)
    return SafeModel(inputs, x, **options)


class Attend(layers.Layer):
    def __init__(self, **arguments):
        super().__init__()
        self.attention, self.arguments = layers.MultiHeadAttention(1, 2, name="user"), arguments

    def call(self, x):
        return self.attention(x, x, **self.arguments)[:, 0]


@pytest.mark.parametrize(
    ("make", "user"),
    [
        (functional, lambda: layers.GlobalAveragePooling1D(name="user")),
        (Stack, lambda: layers.SimpleRNN(2, name="user")),
        (Stack, Attend),
    ],
)
def test_a_mask_lost_before_a_layer(make, user):
    model = make(embedded(), conv(), layers.Dense(2), user(), layers.Dense(2))
    with pytest.raises(SafeLayersError, match=r"(?s)lost at layer 'culprit'.*'user'.*KeepMask"):
        compiled(model, AutoCrossentropy()).fit(TOKENS, TAGS[:, 0], verbose=0)


def test_a_mask_lost_by_a_bare_operation():
    class Scaled(Stack):
        def call(self, x):
            return self.stack[1](ops.tanh(self.stack[0](x)) * 2)

    model = compiled(Scaled(embedded(), layers.GlobalAveragePooling1D()), "mse")
    with pytest.raises(SafeLayersError, match="an operation after layer 'words'"):
        model.evaluate(TOKENS, normal(2, 2), verbose=0)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (AutoCrossentropy, TAGS),
        (AutoCrossentropy, np.eye(2)[TAGS]),
        (lambda: "mse", np.eye(2)[TAGS]),
    ],
)
def test_a_mask_lost_before_a_loss_for_each_step(loss, labels):
    model = functional(embedded(), keras.Sequential([conv()]), layers.Dense(2))
    with pytest.raises(SafeLayersError, match=r"lost at layer 'culprit'.*the loss.*KeepMask"):
        compiled(model, loss()).fit(TOKENS, labels, verbose=0)


@pytest.mark.parametrize("way", ["ignore_class", "zero rows", "weights", "switch", "KeepMask"])
def test_programs_that_need_no_mask_or_keep_it(way):
    real = TOKENS > 0
    head = layers.Dense(2, kernel_initializer="zeros")
    middle = KeepMask(conv()) if way == "KeepMask" else conv()
    model = functional(embedded(), middle, head, check_masks=way != "switch")
    labels = {
        "ignore_class": np.where(real, TAGS, -1),
        "zero rows": np.eye(2)[TAGS] * real[..., None],
    }.get(way, TAGS)
    compiled(model, AutoCrossentropy(ignore_class=-1 if way == "ignore_class" else None))
    weights = real * 8 / 5 if way == "weights" else None
    close(model.train_on_batch(TOKENS, labels, weights), np.log(2))


def test_masks_that_nothing_needs():
    class TwoInputs(Stack):
        def call(self, x):
            words, lose, pool, other, causal = self.stack
            lost = lose(words(x[0]))
            return pool(lost) + other(x[1]) + causal(lost)

    pools = layers.GlobalMaxPooling1D(), layers.GlobalAveragePooling1D()
    model = compiled(TwoInputs(embedded(), conv(), *pools, Attend(use_causal_mask=True)), "mse")
    assert np.isfinite(model.train_on_batch((TOKENS, normal(2, 4, 2)), normal(2, 2)))


def test_padding_is_not_scored_behind_an_lstm():
    always_zero = layers.Dense(2, None, True, "zeros", keras.initializers.Constant([1.0, 0.0]))
    model = functional(embedded(), KeepMask(layers.LSTM(2, return_sequences=True)), always_zero)
    compiled(model, AutoCrossentropy(), metrics=[AutoAccuracy()])
    close(model.train_on_batch(TOKENS, TAGS)[1], 2 / 5)


@pytest.mark.needs_tensorflow
@pytest.mark.parametrize("style", ["functional", "subclass"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ids", r"not batched.*dataset\.batch"),
        ("rows", r"not batched.*dataset\.batch"),
        ("rank", r"unknown rank.*py_map.*ensure_shape"),
        ("empty", "dataset is empty"),
    ],
)
def test_datasets_that_are_not_batches(style, fault, message):
    import tensorflow as tf

    x, y = normal(6, 5, 3), ids(2, 6)
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    data = {
        "ids": rows,
        "rows": rows.map(lambda x, y: (x, tf.one_hot(y, 2))),
        "rank": rows.map(lambda x, y: (tf.numpy_function(np.abs, [x], tf.float32), y)).batch(2),
        "empty": rows.batch(8, drop_remainder=True),
    }[fault]
    inputs, lstm = keras.Input((5, 3)), layers.LSTM(2)
    model = SafeModel(inputs, lstm(inputs)) if style == "functional" else Stack(lstm)
    with pytest.raises(SafeLayersError, match=message):
        compiled(model, "mse").fit(data, verbose=0)


@pytest.mark.needs_tensorflow
def test_from_tensors_and_then_batch():
    import tensorflow as tf

    inputs = keras.Input((5, 3))
    model = compiled(SafeModel(inputs, layers.Dense(3)(inputs)), "mse")
    whole = tf.data.Dataset.from_tensors((normal(6, 5, 3), normal(6, 5, 3)))
    with pytest.raises(SafeLayersError, match=r"one axis too many.*from_tensor_slices"):
        model.fit(whole.batch(2), verbose=0)
    assert np.isfinite(model.evaluate(whole, verbose=0))


def test_arrays_with_no_rows():
    with pytest.raises(SafeLayersError, match="0 rows"):
        compiled(Stack(layers.Dense(1)), "mse").fit(normal(0, 1), normal(0, 1), verbose=0)
