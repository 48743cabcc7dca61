"""SafeModel names the layer that loses a needed mask, and explains data that is not batched."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, KeepMask, SafeLayersError, SafeModel
from tests.models.test_safe_model import Stack, compiled
from tests.references import ids, normal, sparse_terms
from tests.support import close, keras, ops, spread, to_numpy

pytestmark = spread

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


class AttentionPooling(layers.Layer):
    def call(self, x, mask=None):
        weights = ops.exp(x[..., :1]) * ops.cast(mask, x.dtype)[..., None]
        return ops.sum(x * weights / ops.sum(weights, 1, keepdims=True), 1, keepdims=True)


class Causal(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(1, 2)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


class Residual(Causal):
    def call(self, x):
        return self.attention(x, x)[:, 0] + ops.mean(x, 1)


def rnn(**options):
    """tf_keras and Keras 3.12 carry a mask through an RNN, so there the next layer drops it."""
    return [layers.SimpleRNN(2, return_sequences=True, **options), layers.Conv1D(2, 1)]


def frozen(*stack):
    for layer in stack:
        layer.trainable = False
    return stack


def padded_data(side, per_step):
    tokens = np.array([[1, 2, 0, 0], [2, 1, 1, 0], [2, 0, 0, 0], [1, 0, 0, 0]], "int32")
    tokens = {"right": tokens, "left": tokens[:, ::-1].copy(), "none": tokens % 2 + 1}[side]
    return tokens, tokens if per_step else tokens[:, 0] % 2 + 1


POOL = layers.GlobalAveragePooling1D
# The layers between the embedding and the head, whether each step is scored, and the sides on which
# padding changes no real result.
PROGRAMS = {
    "two forward RNNs": (lambda: [*rnn(), *rnn()], True, {"right"}),
    "causal attention": (lambda: [layers.Conv1D(2, 1), Causal()], True, {"right"}),
    "causal convolutions": (lambda: [layers.Conv1D(2, 2, padding="causal")], True, {"right"}),
    "stepwise": (
        lambda: [layers.Conv1D(2, 1), layers.LayerNormalization()],
        True,
        {"right", "left"},
    ),
    "used up by a mean": (
        lambda: [POOL(keepdims=True), layers.BatchNormalization(), layers.Flatten()],
        False,
        {"right", "left"},
    ),
    "used up by attention": (lambda: [AttentionPooling(), Attend()], False, {"right", "left"}),
    "a window over the end": (lambda: [conv()], True, set()),
    "a maximum": (lambda: [layers.Conv1D(8, 1), layers.GlobalMaxPooling1D()], False, set()),
    "a mean behind frozen layers": (lambda: frozen(layers.Conv1D(2, 1), POOL()), False, set()),
    "flattened": (lambda: [layers.Flatten()], False, set()),
    "a bare mean": (lambda: [layers.Lambda(lambda x: ops.mean(x, 1))], False, set()),
    "a mean beside attention": (lambda: [Residual()], False, set()),
    "batch statistics": (lambda: [layers.Conv1D(2, 1), layers.BatchNormalization()], True, set()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_lost_mask_is_refused_just_when_padding_changes_a_real_result(name):
    middle, per_step, harmless = PROGRAMS[name]
    words = embedded()
    words.trainable = "frozen" not in name
    model = functional(words, *middle(), layers.Dense(3, "softmax"))
    compiled(model, AutoCrossentropy(ignore_class=0))
    for side in "none", "right", "left":
        before, data = model.get_weights(), padded_data(side, per_step)
        if side == "none" or side in harmless:
            assert np.isfinite(model.train_on_batch(*data))
            continue
        with pytest.raises(SafeLayersError, match=r"The mask is lost at .*layer '"):
            model.train_on_batch(*data)
        np.testing.assert_equal(model.get_weights(), before)


def test_evaluate_tries_the_padding_too():
    model = functional(embedded(), *rnn(), *rnn(), layers.Dense(3))
    compiled(model, AutoCrossentropy(ignore_class=0))
    x, y = padded_data("right", True)
    stock = keras.Model(model.inputs[0], model.outputs[0])
    close(model.evaluate(x, y, verbose=0), sparse_terms(y, to_numpy(stock(x)))[y > 0].mean())
    with pytest.raises(SafeLayersError, match=r"(?s)mask is lost.*evaluate stopped"):
        model.evaluate(*padded_data("left", True), verbose=0)


def test_a_loss_that_leaves_the_padding_out_by_hand():
    def masked_error(y, y_pred):
        return ops.square(y_pred[..., 0] - ops.cast(y, "float32")) * ops.cast(y != 0, "float32")

    model = compiled(functional(embedded(), *rnn(), layers.Dense(1)), masked_error)
    assert np.isfinite(model.train_on_batch(*padded_data("right", True)))


@pytest.mark.parametrize("last", ["window", "sum", "mean", "bare mean", "last", "norm"])
def test_padding_of_zeros_is_harmless_unless_it_is_counted(last):
    stack = {
        "window": [layers.Conv1D(1, 3, padding="same", activation="sigmoid")],
        "sum": [layers.Lambda(lambda x: ops.sum(x, 1)), layers.Dense(1)],
        "mean": [layers.Conv1D(1, 1), POOL()],
        "bare mean": [layers.Lambda(lambda x: ops.mean(x, 1)), layers.Dense(1)],
        "last": [layers.Lambda(lambda x: x[:, -1]), layers.Dense(1)],
        "norm": [layers.LayerNormalization([1, 2]), POOL(), layers.Dense(1)],
    }[last]
    model = compiled(Stack(layers.Masking(), *stack), AutoCrossentropy(ignore_class=-1))
    x = normal(2, 4, 2) * (TOKENS > 0)[..., None]
    y = np.where(TOKENS > 0, TAGS, -1) if last == "window" else TAGS[:, 1]
    if last not in ("window", "sum"):
        with pytest.raises(SafeLayersError, match="mask is lost"):
            model.train_on_batch(x, y)
    else:
        assert np.isfinite(model.train_on_batch(x, y))


def test_a_shared_layer_keeps_its_two_masks_apart():
    words, lose, inputs = embedded(), layers.Conv1D(1, 1), [keras.Input((4,)) for _ in range(2)]
    model = SafeModel(inputs, [lose(words(x)) for x in inputs])
    compiled(model, [AutoCrossentropy(ignore_class=-1) for _ in inputs])
    x = [TOKENS, TOKENS[::-1, ::-1].copy()]
    assert np.isfinite(model.train_on_batch(x, [part - 1 for part in x])).all()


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
