import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelayers import SafeLayersError, SafeReshape, align, flatten, reshape
from safelayers.frameworks import get_mask
from tests.support import XLA, close, jit, keras, once, ops, spread, to_numpy

layers = keras.layers


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def padded(lengths, *shape):
    x = counting(len(lengths), *shape)
    for row, length in zip(x, lengths, strict=True):
        row[length:] = 0
    return x


@once
@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3))
def test_merging_and_splitting_are_always_accepted(groups):
    fine = tuple(size for group in groups for size in group)
    coarse = tuple(int(np.prod(group)) for group in groups)
    close(reshape(counting(2, *fine), coarse), counting(2, *coarse))
    close(reshape(counting(2, *coarse), fine), counting(2, *fine))


@spread
@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ((0, 4, 3), (-1,), (0, 12)),
        ((5,), (-1,), (5, 1)),
        ((2, 1, 6), (-1, 6), (2, 1, 6)),
        ((2, 4, 6), (2, -1), (2, 2, 12)),
        ((3, 5, 1), (1, 5), (3, 1, 5)),
        ((3, 12), np.array([3, 4]), (3, 3, 4)),
        ((3, 2, 6), 12, (3, 12)),
    ],
)
def test_reshape_accepts(shape, target, expected):
    close(reshape(counting(*shape), target), counting(*expected))


@once
@pytest.mark.parametrize(
    ("shape", "target", "text"),
    [
        ((4, 10), (3, -1), "(4, 10) to (3, -1)"),
        ((4, 10), (3, 3), "10 values, and the target 9"),
        ((4, 784), (4, 28, 28), "use (28, 28)"),
        ((4, 784), (-1, 28, 28, 1), "use (28, 28, 1)"),
        ((16, 28, 28), (16, -1), "use (-1,)"),
        ((4, 784), (None, 784), "Leave out the batch axis"),
        ((4, 784), (-1, -1), "at most one -1"),
        ((4, 784), (392.0, 2), "integers"),
        ((1, 2, 3), (3, 2), "Permute((2, 1))"),
        ((1, 4, 6, 3), (6, 12), "Permute((2, 1, 3))"),
        ((1, 4, 6, 3), (3, 4, 6), "Permute((3, 1, 2))"),
        ((1, 5, 5, 3), (3, 5, 5), "Permute((3, 1, 2))"),
        ((1, 25, 3), (3, 5, 5), "Permute((2, 1))"),
    ],
)
def test_reshape_refuses(shape, target, text):
    with pytest.raises(SafeLayersError, match=re.escape(text)):
        reshape(counting(*shape), target)


def test_moved_axes_are_seen_with_an_unknown_width_and_can_be_allowed():
    images = keras.Input((4, None, 3))
    with pytest.raises(SafeLayersError, match=re.escape("Permute((2, 1, 3))")):
        SafeReshape((-1, 12))(images)
    assert tuple(SafeReshape((-1, 12), check_axes=False)(images).shape) == (None, None, 12)
    close(reshape(counting(1, 2, 3), (3, 2), check_axes=False), counting(1, 3, 2))


def test_no_length_of_an_open_axis_is_refused_by_coincidence(tmp_path):
    inputs = keras.Input((None, 4))
    keras.Model(inputs, reshape(inputs, (-1, 8))).save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    for length in (2, 8):  # like a leading -1 for the batch, and like a transposition
        close(model(counting(3, length, 4)), counting(3, length // 2, 8))
    with pytest.raises(SafeLayersError, match=re.escape("(3, 5, 4) to (-1, 8)")):
        model(counting(3, 5, 4))


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("xla", [False, True])
def test_unknown_sizes_in_a_graph(xla):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, None, 2, 3))], jit_compile=xla)
    def run(x):
        x = layers.Masking()(reshape(x, (-1, 6)))
        y, z = reshape(x, (-1, 3)), reshape(x, (ops.shape(x)[1], 3, -1))
        assert tuple(y.shape) == (None, None, 3)
        return y, get_mask(y), z, get_mask(z)

    x = padded([2, 1], 2, 2, 3)
    y, y_mask, z, z_mask = run(x)
    close(y, x.reshape(2, 4, 3))
    close(y_mask, [[1, 1, 1, 1], [1, 1, 0, 0]])
    close(z, x.reshape(2, 2, 3, 2))
    close(z_mask, [[1, 1], [1, 0]])
    with pytest.raises(SafeLayersError, match="unknown rank"):
        tf.function(flatten).get_concrete_function(tf.TensorSpec(None))
    aligned = tf.function(align, input_signature=[tf.TensorSpec((None, None))] * 2, jit_compile=xla)
    with pytest.raises(tf.errors.InvalidArgumentError):
        aligned(counting(2, 1), counting(2, 3))


@spread
def test_a_loss_that_flattens_trains_on_a_short_last_batch():
    def loss(y_true, y_pred):
        return ops.mean((flatten(y_true) - flatten(y_pred)) ** 2, axis=-1)

    x = np.random.rand(33, 4, 4, 1).astype("float32")
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), loss, jit_compile=XLA)
    close(model.evaluate(x, x, batch_size=16, verbose=0), np.mean(x**2))
    assert model.fit(x, x, batch_size=16, verbose=0).history["loss"][0] < np.mean(x**2)


def test_reshaped_steps_are_averaged_without_their_padding(tmp_path):
    inputs = keras.Input((None, 1))
    x = SafeReshape((-1, 1))(SafeReshape((-1, 1, 1))(layers.Masking()(inputs)))
    keras.Model(inputs, layers.GlobalAveragePooling1D()(x)).save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    close(jit(model)(np.float32([[[2], [4], [0], [0]]])), [[3.0]])


@spread
@pytest.mark.parametrize(
    ("features", "target", "expected"),
    [
        (6, (4, 2, 3), [[1, 1, 1, 0]]),
        (6, (8, 3), [[1, 1, 1, 1, 1, 1, 0, 0]]),
        (6, (2, 2, 6), [[[1, 1], [1, 0]]]),
        (1, (-1,), [[1, 1, 1, 0]]),
    ],
)
def test_the_mask_is_carried(features, target, expected):
    x = layers.Masking()(padded([3], 4, features))
    for y in (reshape(x, target), SafeReshape(target)(x)):
        assert to_numpy(get_mask(y)).tolist() == expected


@pytest.mark.parametrize("target", [(-1,), (2, 12), (3, 8)])
def test_a_mask_that_cannot_be_carried_raises(target):
    for x in (keras.Input((4, 6)), padded([3], 4, 6)):
        with pytest.raises(SafeLayersError, match="mix padding with real steps"):
            SafeReshape(target)(layers.Masking()(x))


def test_align_matches_a_column_with_a_vector():
    y = np.array([1, 2, 3])
    for pair in [(y, y[:, None] * 1.0), (y[:, None].tolist(), y.astype("float16"))]:
        y_true, y_pred = align(*pair)
        close(y_true - y_pred, np.zeros((3, 1)))
    _, y_pred = align(np.ones((1, 4)), layers.Masking()(padded([3], 4, 1)))
    close(get_mask(y_pred), [[1, 1, 1, 0]])


@once
@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3, 3)), ((3, 1), (3, 4)), ((1,), (3,)), ((), (3,)), ((3,), (3, 1, 1))]
)
def test_align_refuses_any_other_broadcast(a, b):
    with pytest.raises(SafeLayersError, match=re.escape(f"{a} and predictions of shape {b}")):
        align(np.ones(a), np.ones(b))
