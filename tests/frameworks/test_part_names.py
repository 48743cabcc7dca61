"""The private names behind `check` and the image layers. A release that moves one fails here."""

import contextlib

import numpy as np
import pytest

from safelayers import ImageTap
from safelayers.frameworks import (
    check_support,
    internals,
    patch_attributes,
    preprocessing,
    random_state,
    set_mask,
    to_tensor,
    wrap_method,
)
from safelayers.guarding import snapshots
from tests.support import CONFIGURATION, close, keras, to_numpy

layers = keras.layers
IMAGES = np.arange(16, dtype="float32").reshape(1, 4, 4, 1)


def test_a_stream_gives_new_seeds():
    stream = random_state.new(0)
    first, second = (to_numpy(random_state.next_seed(stream)).tolist() for _ in range(2))
    assert len(first) == 2
    assert first != second


def test_a_layer_draws_from_the_seeds_that_it_is_lent():
    def drawn(number):
        layer, seed = layers.RandomBrightness(0.01), to_tensor(np.int32([number, 0]))
        assert random_state.has_own(layer)
        with contextlib.ExitStack() as stack:
            changes = random_state.drawing_from(layer, lambda **_: random_state.as_seed(seed))
            for target, attributes in changes:
                assert all(hasattr(target, name) for name in attributes)
                stack.enter_context(patch_attributes(target, **attributes))
            return float(to_numpy(layer(IMAGES, training=True)).sum())

    assert drawn(1) == drawn(1) != drawn(2)
    assert not random_state.has_own(layers.Resizing(2, 2))


def test_keras_s_counters_and_global_generator_are_put_back():
    def run():
        if CONFIGURATION == "tf_keras":
            return keras.initializers.RandomNormal()((1,)).numpy().tolist()
        return layers.Dense(1).name, to_numpy(keras.random.normal((1,))).tolist()

    run()
    with random_state.keras_globals() as found, snapshots.kept(*found):
        inside = run()
    assert run() == inside != run()
    if CONFIGURATION in ("tensorflow", "torch"):
        assert [state.name for state in random_state.shared_states()] == ["seed_generator_state"]


@pytest.mark.only("tensorflow", "tf_keras")
def test_tensorflow_s_global_seed():
    import tensorflow as tf

    tf.random.set_seed(1)
    state = random_state.operation_seeds().getstate()
    with random_state.tensorflow_seed(5):
        assert tf.compat.v1.get_seed(None)[0] == 5
    assert random_state.operation_seeds().getstate() == state
    assert tf.compat.v1.get_seed(None)[0] == 1
    assert random_state.operation_seeds().getstate() != state


def test_what_is_read_and_overridden_on_an_image_layer():
    assert preprocessing.comes_from(layers.RandomFlip(), "preprocessing.image_preprocessing")
    assert preprocessing.comes_from(layers.Dropout(0.1), "regularization")
    assert tuple(preprocessing.stated_range(layers.RandomBrightness(0.1, (0, 2)))) == (0, 2)
    layer = layers.Resizing(2, 2, dtype="float16")
    with patch_attributes(layer, **preprocessing.float32_attributes(), **preprocessing.NEAREST):
        close(layer(IMAGES + 2049)[0, ..., 0], [[2054, 2056], [2062, 2064]], 0)


@pytest.mark.needs_tensorflow
@pytest.mark.only("tensorflow", "torch")
def test_an_image_layer_s_backend_is_tensorflow_s_in_a_map():
    import tensorflow as tf

    def negated(x):
        assert preprocessing.in_tf_data(x)
        return preprocessing.backend_for(x).numpy.negative(x)

    assert preprocessing.runs_in_tf_data(layers.RandomFlip())
    assert list(tf.data.Dataset.range(2).map(negated)) == [0, -1]
    assert preprocessing.backend_for(to_tensor(IMAGES)).name == CONFIGURATION


def test_what_is_read_of_a_compiled_model():
    inputs = keras.Input((1,))
    heads = [layers.Dense(1, kernel_regularizer=name)(inputs) for name in ("l2", None)]
    model, x = keras.Model(inputs, heads), np.ones((2, 1), "float32")
    assert not check_support.is_compiled(model)
    plain, weighted = keras.metrics.MeanAbsoluteError(), keras.metrics.MeanSquaredError()
    metrics = {"metrics": [[], [plain]], "weighted_metrics": [[], [weighted]]}
    model.compile("sgd", ["mse", "mse"], loss_weights=[1.0, 0.0], run_eagerly=True, **metrics)
    scored = []

    def note(_, score, *args):
        scored.append(args)
        return score(*args)

    with wrap_method([internals.loss_container(model)], note, check_support.SCORING_METHOD):
        model.test_on_batch(x, [x, x])
    assert scored
    assert check_support.is_compiled(model)
    assert check_support.count_regularisers(model) == 1
    assert check_support.loss_weights(model) == [1.0, 0.0]
    assert check_support.metrics_of(model, [x, -x], 1) == [[plain], [weighted]]


@pytest.mark.only("tf_keras")
def test_tf_keras_matches_the_labels_and_makes_weights_of_the_mask():
    y_pred = to_tensor(np.ones((2, 1), "float32"))
    set_mask(y_pred, to_tensor([True, False]))
    y, _, weights = check_support.as_handed_over(to_tensor([1, 2]), y_pred, None, reads_mask=False)
    assert (y.numpy().tolist(), weights.numpy().tolist()) == ([[1.0], [2.0]], [1.0, 0.0])


def test_the_containers_of_a_layer_are_put_back():
    layer = layers.Layer()
    layer.table, layer.items = {"a": 1}, [1]
    with snapshots.kept([layer]):
        layer.table["b"], layer.other = 2, 2
        layer.items.append(2)
    assert (dict(layer.table), list(layer.items), hasattr(layer, "other")) == ({"a": 1}, [1], False)


@pytest.mark.only("jax")
def test_a_store_sets_aside_what_is_assigned_to_its_variable():
    tap = ImageTap()
    tap(IMAGES, training=True)
    assert not to_numpy(tap.variables[0].value).any()
    close(tap.images_at(0), IMAGES)
