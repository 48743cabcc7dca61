"""Each image is white in its class's channel alone, so its mean colour is its right label."""

import numpy as np
import pytest

from safelayers import Augment, AutoCrossentropy, SafeLayersError, SafeModel
from tests.support import XLA, keras, once, spread

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("tensorflow", "jax", "torch")]
layers = keras.layers
IDS = np.arange(18) % 3
IMAGES = np.eye(3, dtype="float32")[IDS][:, None, None].repeat(6, 1).repeat(8, 2)


@pytest.fixture(autouse=True)
def _imports():
    global pipeline
    from safelayers.data import pipeline


@spread
@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (lambda: layers.MixUp(1.0), IDS),
        (lambda: [layers.RandomFlip(), layers.CutMix()], np.eye(3)[IDS]),
        (
            lambda: [lambda x, y: (x, y), layers.CutMix(), layers.MixUp()],
            IDS.astype("uint8")[:, None],
        ),
        (lambda: [Augment([layers.RandomFlip()]), layers.MixUp(1.0)], IDS.tolist()),
    ],
)
def test_labels_are_mixed_as_their_images_are(make, labels):
    dataset = pipeline((IMAGES, labels), 8, True, augment=make(), seed=0)
    epochs = [list(dataset.as_numpy_iterator()) for _ in range(2)]
    for images, rows in epochs[0]:
        np.testing.assert_allclose(rows, images.mean(axis=(1, 2)), atol=1e-5)
    first, second = (np.concatenate([rows for _, rows in epoch]).max(1) for epoch in epochs)
    assert (first < 0.99).sum() > 3
    assert sorted(first) != sorted(second)
    images, _ = next(iter(pipeline((IMAGES, labels), 18, False, augment=make())))
    np.testing.assert_array_equal(images, IMAGES)


@once
def test_weights_bytes_and_one_unit():
    weights = np.float32([1, 2, 5])
    source = (IMAGES * 255).astype("uint8"), IDS, weights[IDS]
    dataset = pipeline(source, 18, True, augment=layers.MixUp(1.0), classes=4)
    images, rows, weight = next(dataset.as_numpy_iterator())
    assert (images.dtype, rows.shape) == ("uint8", (18, 4))
    np.testing.assert_allclose(
        rows[:, :3] * weight[:, None], images[:, 0, 0] / 255 * weights, atol=0.01
    )
    dataset = pipeline((IMAGES[..., 0], IDS == 0), 18, True, augment=layers.CutMix())
    images, share = next(dataset.as_numpy_iterator())
    np.testing.assert_allclose(share, images.mean(axis=(1, 2)), atol=1e-5)


@spread
def test_a_model_trains_on_them_and_refuses_the_layer_inside_it():
    def model(*steps):
        inputs = keras.Input((6, 8, 3))
        made = SafeModel(inputs, keras.Sequential([*steps, layers.GlobalMaxPooling2D()])(inputs))
        made.compile("sgd", AutoCrossentropy(from_logits=True), jit_compile=XLA)
        return made

    def dataset():
        return pipeline((IMAGES, IDS), 18, True, augment=[layers.MixUp(1.0)], seed=0)

    rows = next(iter(dataset()))[1].numpy()
    expected = (np.log(np.exp(rows).sum(1)) - (rows * rows).sum(1)).mean()
    assert model().evaluate(dataset().take(1).cache(), verbose=0) == pytest.approx(
        expected, abs=1e-5
    )
    with pytest.raises(SafeLayersError, match=r"cannot reach.*augment=\[MixUp\(\)\]"):
        model(layers.MixUp()).fit(IMAGES, IDS, verbose=0)


@once
def test_mistakes_are_named():
    mix = layers.MixUp()
    for source, options, message in [
        ((IMAGES, IDS), {"augment": lambda x, y: (mix(x), y)}, "nothing to mix"),
        ((IMAGES, IDS), {"augment": lambda x, y: (layers.CutMix()(x), y)}, "nothing to mix"),
        ((IMAGES, IMAGES[..., 0]), {"augment": mix}, "would stay unmixed"),
        (IMAGES, {"augment": mix}, "would stay unmixed"),
        ((IMAGES, IDS * 1.0), {"augment": mix}, "classes=n"),
        ((IMAGES, IDS), {"augment": mix, "classes": 2}, "label 2"),
    ]:
        with pytest.raises(SafeLayersError, match=message):
            list(pipeline(source, 18, True, **options))
