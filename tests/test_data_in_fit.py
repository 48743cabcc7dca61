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
from tests.support import XLA, close, keras, to_numpy

pytestmark = pytest.mark.needs_tensorflow
rng = np.random.default_rng(0)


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


@pytest.mark.parametrize("guarded", [False, True])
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
