"""The reference throughout is the stock layer, run on one sample's real steps and nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelayers import KeepMask, SafeLayersError, SafeReshape, SequenceMask
from safelayers.frameworks import get_mask, to_tensor, tree
from tests.references import normal
from tests.support import (
    CONFIGURATION,
    KERAS,
    XLA,
    close,
    jit,
    keras,
    once,
    ops,
    spread,
    to_numpy,
    value_and_grad,
)

layers = keras.layers

MASK = np.array(
    [
        [1, 1, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 1, 1, 1, 1, 1, 0],
        [1, 1, 1, 1, 1, 1, 1, 0, 0],
        [0, 0, 0, 1, 1, 1, 1, 1, 1],
        [0, 1, 1, 0, 1, 0, 1, 1, 0],
        [1, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
    ],
    bool,
)


def batch(*features, mask=MASK):
    x = np.random.default_rng(0).normal(size=(*mask.shape, *features)).astype("float32")
    x[~mask] = np.nan
    return x


def unmasked(layer, x):
    """The stock layer, but for a padded average: there torch's of an older Keras is wrong."""
    if not type(layer).__name__.startswith("AveragePooling") or layer.padding != "same":
        return layer(x)
    for axis, (size, stride) in enumerate(zip(layer.pool_size, layer.strides, strict=True), 1):
        starts = np.arange(0, x.shape[axis], stride)
        starts -= max(starts[-1] + size - x.shape[axis], 0) // 2
        windows = (range(max(i, 0), min(i + size, x.shape[axis])) for i in starts)
        x = np.stack([x.take(window, axis).mean(axis) for window in windows], axis)
    return x


def assert_as_alone(layer, x, mask=MASK, shortest=1):
    wrapper = KeepMask(layer)
    outputs = tree.flatten(wrapper(to_tensor(x), mask=to_tensor(mask)))
    assert all(np.isfinite(to_numpy(y)).all() for y in outputs)
    for row, real in enumerate(mask):
        alone = (
            tree.flatten(unmasked(layer, x[None, row, real])) if real.sum() >= shortest else None
        )
        for i, y in enumerate(outputs):
            kept = ... if get_mask(y) is None else to_numpy(get_mask(y))[row]
            if alone is not None:
                close(to_numpy(y)[row][kept], to_numpy(alone[i])[0])
            elif kept is not ...:
                assert not kept.any()
    return outputs


WINDOWS = {
    "conv": lambda k, s, d, p: layers.Conv1D(2, k, s, p, dilation_rate=d, bias_initializer="ones"),
    "max": lambda k, s, d, p: layers.MaxPooling1D(k, s, p),
    "average": lambda k, s, d, p: layers.AveragePooling1D(k, s, p),
}


@spread
@pytest.mark.parametrize("kind", WINDOWS)
@settings(max_examples=3 if CONFIGURATION == "jax" else 20)  # JAX compiles each new shape
@given(
    size=st.integers(1, 5),
    step=st.sampled_from([(1, 1), (2, 1), (3, 1), (4, 1), (1, 2)]),
    padding=st.sampled_from(["same", "valid", "causal"]),
)
def test_values_do_not_depend_on_the_padding(kind, size, step, padding):
    stride, dilation = step if kind == "conv" else (step[0], 1)
    padding = "same" if padding == "causal" and kind != "conv" else padding
    shortest = (size - 1) * dilation + 1 if padding == "valid" else 1
    assert_as_alone(WINDOWS[kind](size, stride, dilation, padding), batch(3), shortest=shortest)


@spread
@pytest.mark.parametrize(
    ("make", "features"),
    [
        (lambda: layers.Conv2D(2, (4, 3), (3, 2), "same"), (5, 2)),
        (lambda: layers.AveragePooling2D((3, 2), 2, "same"), (5, 2)),
        (lambda: layers.MaxPooling2D(3, 2, "same"), (5, 2)),
        (lambda: layers.SeparableConv1D(2, 3, 2, "same"), (3,)),
        (lambda: layers.DepthwiseConv2D(3, padding="same"), (5, 2)),
        (lambda: layers.Conv1DTranspose(2, 4, 2, "same"), (3,)),
        (lambda: layers.Conv1DTranspose(2, 4, 1, "valid"), (3,)),
        (layers.GlobalAveragePooling1D, (3,)),
        (lambda: layers.GlobalAveragePooling2D(keepdims=True), (5, 2)),
        (layers.GlobalMaxPooling1D, (3,)),
        (lambda: layers.Dense(2), (3,)),
    ],
)
def test_other_layers(make, features):
    assert_as_alone(make(), batch(*features))


@spread
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(2, return_sequences=True, return_state=True, go_backwards=True),
        lambda: layers.GRU(2),
        lambda: layers.RNN([layers.GRUCell(2), layers.SimpleRNNCell(2)]),
        lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True), merge_mode=None),
        lambda: layers.Bidirectional(layers.SimpleRNN(2, return_state=True)),
    ],
)
def test_recurrent_layers(make):
    mask = MASK[[4, 6]]
    assert_as_alone(make(), batch(3, mask=mask), mask)


@spread
@pytest.mark.filterwarnings("error:.*was passed an input with a mask")
def test_a_convolutional_rnn():
    mask = MASK[[2, 4]]
    assert_as_alone(layers.ConvLSTM1D(2, 2, return_sequences=True), batch(3, 1, mask=mask), mask)


@spread
def test_a_layer_that_keeps_the_length_keeps_the_steps_in_place():
    for layer in (layers.Conv1D(2, 3, padding="same"), layers.Conv1D(2, 1)):
        (y,) = assert_as_alone(layer, batch(3))
        close(get_mask(y), MASK)


@spread
def test_initial_state_and_training_reach_the_layer():
    x, state = keras.Input((None, 3)), keras.Input((2,))
    gru = layers.GRU(2, dropout=0.5)
    model = keras.Model([x, state], KeepMask(gru)(layers.Masking()(x), initial_state=state))
    data = [np.nan_to_num(batch(3)[2:3]), np.ones((1, 2), "float32")]
    alone = to_numpy(gru(to_tensor(data[0][:, :7]), initial_state=[to_tensor(data[1])]))
    close(model(data), alone)
    assert any(not np.allclose(to_numpy(model(data, training=True)), alone) for _ in range(3))


def reader():
    images, lengths = keras.Input((None, 4, 1)), keras.Input((), dtype="int32")
    x = SequenceMask()(images, lengths)
    x = KeepMask(layers.Conv2D(2, 3, 2, "same", activation="tanh"))(x)
    x = KeepMask(layers.MaxPooling2D(2, padding="same"))(x)
    x = SafeReshape((-1, 2))(x)
    x = KeepMask(layers.Bidirectional(layers.LSTM(2, return_sequences=True)))(x)
    return keras.Model([images, lengths], layers.GlobalAveragePooling1D()(layers.Dense(1)(x)))


@spread
def test_a_reloaded_model_is_blind_to_padding_and_trains_past_nan(tmp_path):
    lengths = np.array([11, 6, 5], "int32")
    x = batch(4, 1, mask=np.arange(11) < lengths[:, None])
    model = reader()
    alone = [to_numpy(model([x[None, i, :n], lengths[i : i + 1]]))[0] for i, n in [(1, 6), (2, 5)]]
    model.save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    model.compile("sgd", "mse", jit_compile=XLA)
    close(model.predict([x, lengths], verbose=0)[1:], alone)
    before = model.get_weights()
    model.train_on_batch([x, lengths], np.ones((3, 1)))
    assert all(np.isfinite(w).all() for w in model.get_weights())
    assert not np.allclose(model.get_weights()[0], before[0])


@spread
@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("xla", [False, True])
def test_an_unknown_number_of_steps(xla):
    import tensorflow as tf

    stack = [
        KeepMask(layers.Conv1D(2, 4, 3, "same")),
        KeepMask(layers.Conv1D(2, 2, padding="causal", dilation_rate=2)),
        KeepMask(layers.AveragePooling1D(2, padding="same")),
        KeepMask(layers.GRU(2, return_sequences=True, go_backwards=True)),
        KeepMask(layers.GlobalMaxPooling1D()),
    ]

    def run(x, lengths):
        x = SequenceMask()(x, lengths)
        for layer in stack:
            x = layer(x)
        return ops.sum(x)

    x, lengths = batch(3)[:3], np.int32([9, 8, 7])
    value, gradient = value_and_grad(run)(x, lengths)
    specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None,), "int32")]
    traced = tf.function(lambda x, n: value_and_grad(run)(x, n), specs, jit_compile=xla)(x, lengths)
    close(traced[0], to_numpy(value))
    close(traced[1], to_numpy(gradient))


@spread
@pytest.mark.parametrize("kind", WINDOWS)
def test_gradients_are_those_of_the_sample_alone(kind):
    layer = WINDOWS[kind](3, 2, 1, "same")
    wrapper, x = KeepMask(layer), batch(3)
    wrapper.build(x.shape)
    padded = value_and_grad(lambda x, mask: ops.sum(wrapper(x, mask=mask) ** 2))
    gradient = to_numpy(jit(padded)(x, MASK)[1])
    _, alone = value_and_grad(lambda x: ops.sum(layer(x) ** 2))(x[None, 4, MASK[4]])
    close(gradient[4, MASK[4]], to_numpy(alone)[0])
    assert not gradient[~MASK].any()


@spread
def test_a_per_step_accuracy_leaves_the_padding_out():
    head = layers.Dense(2, "softmax", kernel_initializer="zeros", bias_initializer="ones")
    lstm = KeepMask(layers.LSTM(2, return_sequences=True))
    model = keras.Sequential([keras.Input((11, 1)), layers.Masking(), lstm, head])
    model.compile("sgd", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    x, y = np.zeros((1, 11, 1), "float32"), np.zeros((1, 11), "int32")
    x[0, :2], y[0, 1] = 1, 1
    weights = np.ones((1, 11)) if KERAS < (3, 12) else None  # its metrics mask only the weights
    close(model.evaluate(x, y, sample_weight=weights, verbose=0)[1], 0.5)


@spread
def test_a_mask_of_pixels_counts_for_its_whole_step():
    x = np.nan_to_num(batch(4, 1))
    x[:, :, 0] = 0
    close(get_mask(KeepMask(layers.Conv2D(1, 1))(layers.Masking()(x))), MASK)


@spread
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_rounds_no_length(policy):
    keras.mixed_precision.set_global_policy(policy)
    x = SequenceMask()(np.ones((1, 2100, 1), "float32"), np.float32([2049]))
    assert to_numpy(get_mask(x)).sum() == 2049
    y = KeepMask(layers.GlobalAveragePooling1D())(KeepMask(layers.MaxPooling1D(2))(x))
    assert policy.removeprefix("mixed_") in str(y.dtype)
    close(ops.cast(y, "float32"), [[1.0]], 1e-2)


@once
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: layers.Conv1D(1, 1, data_format="channels_first"), "channels_last"),
        (layers.Flatten, "wrap each by itself"),
        (lambda: keras.Sequential([layers.Conv1D(1, 1)]), "wrap each by itself"),
    ],
)
def test_keep_mask_refuses_what_it_cannot_follow(make, text):
    with pytest.raises(SafeLayersError, match=text):
        KeepMask(make())


@spread
@pytest.mark.parametrize("lengths", [[2, 2], np.uint8([[2], [2]]), 2, np.float64([2, 2])])
def test_lengths_in_any_form(lengths):
    for x in (to_tensor(np.ones((2, 3), "int32")), to_tensor(np.ones((2, 3, 2, 1), "float32"))):
        y = SequenceMask()(x, lengths)
        close(y, to_numpy(x))
        close(get_mask(y), [[1, 1, 0]] * 2)
        assert get_mask(x) is None


def test_lengths_add_to_an_earlier_mask():
    x = layers.Masking()(np.float32([[[1], [0], [1], [1]]]))
    close(get_mask(SequenceMask()(x, [3])), [[1, 0, 1, 0]])


@pytest.mark.parametrize("length", [4, -1, 1.5])
def test_an_impossible_length_is_a_fault(length):
    x, lengths = np.ones((2, 3, 1), "float32"), np.float32([1, length])
    with pytest.raises(SafeLayersError, match=f"length {length}, but the input has 3 steps"):
        SequenceMask()(x, lengths)
    if XLA:
        close(jit(SequenceMask())(x, lengths), [x[0], np.nan * x[1]])


@once
def test_lengths_of_the_wrong_shape_raise():
    with pytest.raises(SafeLayersError, match=r"lengths of shape \(3,\)"):
        SequenceMask()(np.ones((2, 3, 1)), [1, 2, 3])


NORMALISERS = {
    "one group": lambda: layers.GroupNormalization(1),
    "two groups": lambda: layers.GroupNormalization(2, beta_initializer="random_normal"),
    "steps": lambda: layers.LayerNormalization(1, center=False, scale=False),
    "steps and channels": lambda: layers.LayerNormalization([1, 2], gamma_initializer="ones"),
    "channels": layers.LayerNormalization,
    "unit length": lambda: layers.UnitNormalization(1),
    "softmax": lambda: layers.Softmax(1),
}
if hasattr(layers, "RMSNormalization"):
    NORMALISERS["root mean square"] = lambda: layers.RMSNormalization([1, 2])


@spread
@pytest.mark.parametrize("name", NORMALISERS)
def test_a_normalisation_over_the_steps_leaves_the_padding_out(name):
    sample, alone, wrapped = normal(1, 7, 4), NORMALISERS[name](), KeepMask(NORMALISERS[name]())
    expected = to_numpy(alone(sample))
    padded = SequenceMask()(np.concatenate([sample, 9 * normal(1, 4, 4)], 1), [7])
    if "group" in name:
        wrapped.build(padded.shape)
        wrapped.layer.set_weights(alone.get_weights())
    y = wrapped(padded)
    close(y[:, :7], expected)
    assert to_numpy(get_mask(y)).sum() == 7


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(("rows", "by_cudnn"), [([0, 2, 5], 2), ([0, 3], 0), ([4], 0), ([1, 6], 0)])
def test_cudnn_gets_only_the_masks_that_it_can_take(rows, by_cudnn, graph, monkeypatch):
    import tensorflow as tf
    from keras.src.backend.tensorflow import rnn

    plain, calls = layers.Bidirectional(layers.LSTM(2, return_sequences=True)), tf.Variable(0)
    x, mask = batch(2)[rows], MASK[rows]
    expected = to_numpy(KeepMask(plain)(to_tensor(x), mask=to_tensor(mask)))

    def as_cudnn(self, sequences, initial_state, mask, training=False):
        rnn._assert_valid_mask(mask)
        calls.assign_add(1)
        return layers.RNN.inner_loop(self, sequences, initial_state, mask, training)

    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(layers.LSTM, "inner_loop", as_cudnn)
    wrapper = KeepMask(layers.Bidirectional(layers.LSTM(2, return_sequences=True)))
    wrapper.build(x.shape)
    wrapper.built = True
    wrapper.set_weights(plain.get_weights())

    def run(x, mask):
        with tf.GradientTape() as tape:
            y = wrapper(x, mask=mask)
        return y, tape.gradient(y, wrapper.trainable_weights)

    y, gradients = (tf.function(run) if graph else run)(to_tensor(x), to_tensor(mask))
    close(y, expected)
    assert all(np.isfinite(to_numpy(g)).all() for g in gradients)
    assert int(calls) == by_cudnn
