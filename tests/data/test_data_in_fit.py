import numpy as np
import pytest

from safelayers import (
    Augment,
    AutoCrossentropy,
    CTCLoss,
    ImageSummary,
    SafeLayersError,
    SafeModel,
    ctc_loss,
)
from tests.events import read_images
from tests.support import CONFIGURATION, XLA, close, keras, once, spread, to_numpy

pytestmark = pytest.mark.needs_tensorflow
rng = np.random.default_rng(0)


@spread
def test_bucketed_batches_suit_ctc_as_they_are_and_compile_a_few_times():
    from safelayers.data import pipeline

    frames = [rng.normal(size=(n, 3)).astype("float32") for n in rng.integers(8, 30, 21)]
    labels = [rng.integers(1, 4, rng.integers(1, 4)).tolist() for _ in frames]
    model = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Masking(), keras.layers.Dense(4)]
    )
    model.compile(keras.optimizers.SGD(0.0), CTCLoss(), jit_compile=XLA)
    dataset = pipeline((frames, labels), 32, True, buckets=2)
    history = model.fit(dataset, epochs=2, verbose=0, shuffle=False)
    kernel, bias = model.get_weights()
    logits = np.stack([np.pad(x, [(0, 30 - len(x)), (0, 0)]) for x in frames]) @ kernel + bias
    alone = to_numpy(ctc_loss(labels, logits, input_length=[len(x) for x in frames]))
    close(history.history["loss"], [alone.mean()] * 2, 1e-4)


@spread
@pytest.mark.parametrize("masked", [False, True])
def test_padding_leaves_the_crossentropy_under_a_mask_or_ignore_class(masked):
    from safelayers.data import pipeline

    tokens, tags = [[1, 2, 3, 1], [2], [3, 3]], [[0, 1, 2, 0], [1], [2, 0]]
    embedding = keras.layers.Embedding(4, 5, mask_zero=masked)
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, keras.layers.Dense(3)]
    )
    model.compile("sgd", AutoCrossentropy(ignore_class=None if masked else -1), jit_compile=XLA)
    table, kernel, bias = model.get_weights()
    logits = (table @ kernel + bias)[np.concatenate(tokens)].astype("float64")
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(7), np.concatenate(tags)]
    close(model.evaluate(pipeline((tokens, tags), 3, False), verbose=0), expected.mean())


@pytest.mark.parametrize("guarded", [pytest.param(False, marks=spread), True])
def test_a_failure_inside_the_pipeline_reaches_fit_with_its_cause(guarded):
    from safelayers.data import pipeline

    images = np.full((4, 2, 2, 1), 0.5, "float32")
    dataset = pipeline((images, np.ones(4)), 2, True, augment=keras.layers.RandomBrightness(0.2))
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model = SafeModel(model.inputs[0], model.outputs[0]) if guarded else model
    model.compile("sgd", "mse")
    kind = SafeLayersError if guarded else Exception
    with pytest.raises(kind, match=r"value_range=\(0, 255\), but the images run from 0.5"):
        model.fit(dataset, verbose=0, shuffle=False)


@spread
def test_showing_the_training_pipeline_leaves_training_as_it_is(tmp_path):
    from safelayers.data import pipeline

    images, masks = rng.random((12, 6, 6, 3), "float32"), rng.integers(0, 2, (12, 6, 6))

    def trained(watch):
        keras.utils.set_random_seed(1)
        augment = Augment([keras.layers.RandomRotation(0.2)], image=0, mask=1)
        dataset = pipeline((images, masks), 4, True, augment=augment)
        callbacks = [ImageSummary(tmp_path, every=2, data=dataset)] if watch else []
        model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Dense(2)])
        model.compile("adam", AutoCrossentropy(), jit_compile=XLA)
        model.fit(dataset, epochs=2, verbose=0, shuffle=False, callbacks=callbacks)
        return model.get_weights()[0]

    np.testing.assert_array_equal(trained(watch=True), trained(watch=False))
    written = read_images(tmp_path)["samples/1"]
    assert {step: batch.shape for step, batch in written.items()} == dict.fromkeys(
        [2, 4, 6], (4, 6, 6, 3)
    )
    assert not np.array_equal(written[2], written[4])


def tagger(loss, units=3):
    """A model with no mask, and the logits of each token."""
    tokens = keras.Input((None,), dtype="int32")
    model = SafeModel(tokens, keras.layers.Embedding(5, units)(tokens))
    table = np.random.default_rng(0).normal(size=(5, units))
    model.set_weights([table])
    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=XLA)
    return model, table


@spread
def test_one_hot_rows_of_padding_are_left_out_with_no_ignore_class():
    from safelayers.data import pipeline

    model, table = tagger(AutoCrossentropy(from_logits=True))
    dataset = pipeline(([[1, 2, 3], [4]], [np.eye(3), np.eye(3)[:1]]), 2, False)
    expected = np.log(np.exp(table[1:]).sum(1)) - table[[1, 2, 3, 4], [0, 1, 2, 0]]
    close(model.evaluate(dataset, verbose=0), expected.mean())


@spread
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_padding_of_one_hot_rows_adds_nothing_to_a_stock_loss(smoothing):
    from safelayers.data import pipeline

    model, table = tagger(keras.losses.CategoricalCrossentropy(from_logits=True, reduction="sum"))
    rows = np.eye(3)[[0, 1, 2, 0]] * (1 - smoothing) + smoothing / 3
    dataset = pipeline(([[1, 2, 3], [4]], [rows[:3], rows[3:]]), 2, False)
    expected = np.log(np.exp(table[1:]).sum(1)) - (table[1:] * rows).sum(1)
    close(model.evaluate(dataset, verbose=0), expected.sum())


@spread
@pytest.mark.parametrize("form", ["arrays", "dataset", "validation", "positional validation"])
def test_ragged_labels_are_not_padded_with_class_0(form):
    import tensorflow as tf

    rows, tokens = [[0, 1, 2], [1], [2, 0]], np.random.default_rng(0).integers(0, 5, (3, 6))
    model, table = tagger(CTCLoss(blank=-1, from_logits=True), 4)
    data = tokens, tf.ragged.constant(rows)
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(3)
    if form == "validation":
        history = model.fit(dataset, validation_data=data, verbose=0).history
        found = history["loss"] + history["val_loss"]
    elif form == "positional validation":
        found = model.fit(dataset, None, None, 1, 0, None, 0.0, data).history["val_loss"]
    else:
        found = model.evaluate(*(data if form == "arrays" else [dataset]), verbose=0)
    padded = [row + [-1] * (3 - len(row)) for row in rows]
    close(found, to_numpy(ctc_loss(padded, table[tokens], blank=-1)).mean())


def test_predict_keeps_the_source_s_order_or_says_why_it_cannot():
    from safelayers.data import pipeline

    model, table = tagger("mse")
    rows = [[1], [2, 3], [4] * 7, [3] * 6, [2]]
    stock = keras.Model(model.inputs[0], model.outputs[0])
    found = stock.predict(pipeline(rows, 2, False, buckets=3), verbose=0)
    for row, frames in zip(rows, found, strict=True):
        close(frames[: len(row)], table[row])
    if CONFIGURATION in ("jax", "torch"):  # TensorFlow's `predict` gives a ragged tensor
        with pytest.raises(SafeLayersError, match="buckets=1"):
            model.predict(pipeline(rows, 2, False), verbose=0)
    with pytest.raises(SafeLayersError, match="training=False"):
        model.predict(pipeline(rows, 2, True, buckets=1), verbose=0)


@spread
def test_predict_on_two_inputs_and_no_labels():
    from safelayers.data import pipeline

    inputs = [keras.Input((None,)), keras.Input(())]
    model = SafeModel(inputs, keras.layers.Lambda(lambda x: x[0] * x[1][:, None])(inputs))
    source = [[1.0, 2.0], [3.0]], [2.0, 1.0]
    with pytest.raises(SafeLayersError, match="tuple of their own"):
        model.predict(pipeline(source, 2, False), verbose=0)
    close(model.predict(pipeline((source,), 2, False), verbose=0), [[2, 4], [3, 0]])


@spread
@pytest.mark.only("tensorflow", "tf_keras")  # elsewhere Keras builds no layer in tf.data
@pytest.mark.parametrize("use", ["load", "in load", "in augment", "cached"])
def test_a_layer_may_be_built_by_its_first_sample(use, tmp_path):
    from safelayers.data import pipeline

    layer = keras.layers.Normalization(mean=[1.0, 2.0], variance=[4.0, 16.0])
    options = {
        "load": {"load": layer},
        "in load": {"load": lambda x: layer(x)},
        "in augment": {"load": lambda x: x, "augment": lambda x: layer(x), "buckets": 2},
        "cached": {"load": lambda x: layer(x), "cache": tmp_path},
    }[use]
    [batch] = pipeline(np.full((3, 1, 2), 5, "float32"), 3, True, **options)
    close(batch.numpy(), [[[2, 0.75]]] * 3)


@once
def test_plain_layers_name_a_cure_that_works_for_four_targets():
    from safelayers.data import pipeline

    data, steps = (np.ones((2, 6, 6, 3)), [[3, 1, 4, 1]] * 2), [keras.layers.RandomFlip()]
    with pytest.raises(SafeLayersError, match=r"Augment\(layers, keep=1\)"):
        list(pipeline(data, 2, True, augment=steps))
    [(_, y)] = pipeline(data, 2, True, augment=Augment(steps, keep=1))
    assert y.numpy().tolist() == data[1]
