import numpy as np
import pytest

from safelayers import Augment, ImageSummary, ImageTap, SafeLayersError
from tests.events import read_images
from tests.support import CONFIGURATION, XLA, keras, once, ops, spread

layers = keras.layers
rng = np.random.default_rng(0)
PIXELS = rng.integers(0, 256, (16, 6, 5, 3)).astype("uint8")
LABELS = rng.integers(0, 3, (16, 6, 5))
# Without a generator, tf_keras's Dropout ignores its seed under XLA.
REPEATABLE = {"force_generator": True} if CONFIGURATION == "tf_keras" else {}


class Samples:
    """Indexed as a torch Dataset is."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], 0


class Noisy(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.random((4, 6, 5, 3)), np.zeros(4)


def shown(log_dir, data, model=None, **options):
    """What the callback writes at the end of an epoch, with no training in between."""
    callback = ImageSummary(log_dir, data=data, **options)
    callback.set_model(model or keras.Sequential([keras.Input((1,)), layers.Dense(1)]))
    callback.on_train_begin()
    callback.on_epoch_end(0)
    callback.on_train_end()
    return {tag: steps[1] for tag, steps in read_images(log_dir).items()}


def flips(pairs):
    """Which right halves mirror their left. The others must equal it."""
    before, after = np.split(pairs, 2, axis=2)
    mirrored = [np.array_equal(a, b[:, ::-1]) for a, b in zip(after, before, strict=True)]
    np.testing.assert_array_equal(after[np.logical_not(mirrored)], before[np.logical_not(mirrored)])
    assert 0 < sum(mirrored) < len(mirrored)
    return mirrored


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: x,
        lambda x: x.astype("int64"),
        lambda x: x.astype("float16"),
        lambda x: x / 255,
        lambda x: x / 127.5 - 1,
        lambda x: (x - x.mean()) / x.std(),
        lambda x: x - 116.0,
        lambda x: x.astype("uint16") * 257,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: list(x),
        lambda x: x.tolist(),
        lambda x: ops.convert_to_tensor(x),
        lambda x: (x, np.arange(16)),
        lambda x: list(zip(x, range(16), strict=True)),
        lambda x: [{"image": image, "id": 0} for image in x],
        lambda x: np.array([*x, None], object)[:-1],
        lambda x: Samples(x),
    ],
)
def test_every_usual_encoding_looks_the_same(tmp_path, encode):
    np.testing.assert_array_equal(shown(tmp_path, encode(PIXELS))["samples"], PIXELS[:8])


@once
@pytest.mark.parametrize(
    ("values", "value_range", "expected"),
    [
        ([0, 64, 128, 255], None, [0, 64, 128, 255]),
        ([10, 20, 30, 40], None, [10, 20, 30, 40]),
        ([0.2, 0.4, 0.4, 0.6], None, [51, 102, 102, 153]),
        ([-0.05, 0.2, 0.4, 1.1], None, [0, 51, 102, 255]),
        ([np.nan, np.inf, 0.2, 1], None, [0, 255, 51, 255]),
        ([0, 4, 12, 16], (0, 16), [0, 64, 191, 255]),
    ],
)
def test_pixels_are_stored_as_given(tmp_path, values, value_range, expected):
    data = np.float32(values).reshape(1, 2, 2)
    assert shown(tmp_path, data, value_range=value_range)["samples"].ravel().tolist() == expected


@spread
@pytest.mark.parametrize(
    "make", [lambda flip: flip, lambda flip: [flip], lambda flip: Augment([flip])]
)
def test_samples_stand_beside_their_augmented_versions(tmp_path, make):
    augment = make(layers.RandomFlip("horizontal"))
    pairs = shown(tmp_path, (PIXELS, np.arange(16)), augment=augment, max_images=16)["samples"]
    np.testing.assert_array_equal(pairs[:, :, :5], PIXELS)
    flips(pairs)


@once
def test_a_function_may_augment_and_a_change_of_brightness_shows(tmp_path):
    data = (PIXELS - PIXELS.mean()) / PIXELS.std()
    pairs = shown(tmp_path, (data, np.arange(16)), augment=lambda x: x[:, :4] + 1)["samples"]
    assert pairs.shape == (8, 6, 10, 3)
    brighter = pairs[:, :4, 5:].astype(int) - pairs[:, :4, :5]
    np.testing.assert_allclose(brighter, 255 / (255 / PIXELS.std() + 1), atol=1.5)


@spread
@pytest.mark.parametrize("mask", [LABELS, LABELS[..., None].astype("uint8"), np.eye(3)[LABELS]])
def test_masks_are_laid_over_their_images_and_move_with_them(tmp_path, mask):
    augment = Augment([layers.RandomFlip("horizontal")], mask="truth")
    data = {"image": PIXELS, "truth": mask, "id": np.arange(16)}
    written = shown(tmp_path, data, augment=augment, max_images=16)
    assert sorted(written) == ["samples/image", "samples/truth"]
    assert flips(written["samples/truth"]) == flips(written["samples/image"])
    tinted = written["samples/truth"][:, :, :5]
    np.testing.assert_array_equal(tinted[LABELS == 0], PIXELS[LABELS == 0])
    np.testing.assert_allclose(tinted[LABELS == 1], (PIXELS[LABELS == 1] + [255, 0, 0]) / 2, atol=1)


@once
def test_a_target_is_a_mask_if_it_holds_classes_and_else_an_image(tmp_path):
    grey = PIXELS[..., 0]
    assert shown(tmp_path / "a", (grey, LABELS))["samples/1"].shape == (8, 6, 5, 3)
    np.testing.assert_array_equal(shown(tmp_path / "b", (PIXELS, grey))["samples/1"], grey[:8])


def test_the_models_own_layers_run_on_the_input_that_they_get_in_training(tmp_path):
    left, right, table = keras.Input((6, 5, 3)), keras.Input((6, 5, 3)), keras.Input((2,))
    block = keras.Sequential([layers.Rescaling(1 / 255), layers.RandomFlip("horizontal")])
    features = [layers.Flatten()(x) for x in (left, block(right), table)]
    model = keras.Model([left, right, table], layers.Dense(1)(layers.Concatenate()(features)))
    data = ([PIXELS[::-1], PIXELS, np.zeros((16, 2))], np.zeros(16))
    written = shown(tmp_path, data, model, max_images=16)
    np.testing.assert_array_equal(written["samples/0/0"], np.tile(PIXELS[::-1], (1, 1, 2, 1)))
    flips(written["samples/0/1"])


def trained(data, callbacks):
    keras.utils.set_random_seed(3)
    model = keras.Sequential(
        [
            keras.Input((6, 5, 3)),
            layers.BatchNormalization(),
            layers.RandomFlip(),
            Augment([layers.RandomFlip()]),
            ImageTap("seen"),
            layers.Flatten(),
            layers.Dropout(0.5, **REPEATABLE),
            layers.Dense(1),
        ]
    )
    model.compile("adam", "mse", jit_compile=XLA)
    arguments = data()
    model.fit(**arguments, epochs=3, verbose=0, callbacks=callbacks(arguments["x"]))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def test_training_reaches_exactly_the_same_weights(tmp_path):
    def data():
        return {"x": PIXELS.astype("float32"), "y": np.arange(16.0), "batch_size": 4}

    watched = trained(data, lambda x: [ImageSummary(tmp_path, every=3, data=x)])
    np.testing.assert_array_equal(watched, trained(data, lambda x: []))
    written = read_images(tmp_path)
    assert sorted(written["seen"]) == sorted(written["samples"]) == [3, 6, 9, 12]
    assert not np.array_equal(written["samples"][3], written["samples"][6])


@spread
@pytest.mark.needs_tensorflow
def test_showing_the_training_dataset_changes_none_of_its_epochs(tmp_path):
    import tensorflow as tf

    def epochs(watch):
        keras.utils.set_random_seed(3)
        augment = Augment([layers.RandomFlip("horizontal")])
        rows = tf.data.Dataset.from_tensor_slices((PIXELS, np.arange(16)))
        dataset = rows.shuffle(16).map(augment).batch(16)
        seen = []
        for epoch in range(3):
            if watch:
                images = shown(tmp_path / str(epoch), dataset, max_images=16)["samples"]
                assert sorted(images.sum((1, 2, 3))) == sorted(PIXELS.sum((1, 2, 3)))
            seen.append(next(iter(dataset))[0].numpy())
        return seen

    np.testing.assert_array_equal(epochs(watch=True), epochs(watch=False))


@once
@pytest.mark.needs_tensorflow
def test_a_file_cache_that_training_is_filling_is_left_alone(tmp_path):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(PIXELS).cache(str(tmp_path / "cache")).batch(8)
    training = iter(dataset)
    next(training)
    np.testing.assert_array_equal(shown(tmp_path, dataset)["samples"], PIXELS[:8])
    np.testing.assert_array_equal(list(training), [PIXELS[8:]])


@once
@pytest.mark.needs_tensorflow
def test_an_unbatched_dataset_is_read_sample_by_sample(tmp_path):
    import tensorflow as tf

    written = shown(tmp_path, tf.data.Dataset.from_tensor_slices((PIXELS, LABELS)))
    np.testing.assert_array_equal(written["samples/0"], PIXELS[:8])


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.needs_tensorflow)])
def test_a_source_that_draws_in_python_is_left_as_it_was(tmp_path, wrapped):
    source = data = Noisy()
    if wrapped:
        import tensorflow as tf

        spec = tf.TensorSpec((4, 6, 5, 3), tf.float64)
        data = tf.data.Dataset.from_generator(lambda: [source[0][0]], output_signature=spec)
    assert shown(tmp_path, data)["samples"].shape == (4, 6, 5, 3)
    np.testing.assert_array_equal(source[0][0], Noisy()[0][0])


@once
def test_one_image_is_not_taken_for_a_batch_of_strips(tmp_path):
    image = np.tile(PIXELS[0], (3, 4, 1))
    np.testing.assert_array_equal(shown(tmp_path, image)["samples"], [image])


@spread
def test_two_callbacks_see_the_same_tap(tmp_path):
    model = keras.Sequential([keras.Input((6, 5, 3)), ImageTap("seen"), layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [ImageSummary(tmp_path / name) for name in "ab"]
    model.fit(PIXELS / 255, PIXELS[..., :1] / 255, shuffle=False, verbose=0, callbacks=callbacks)
    for name in "ab":
        np.testing.assert_array_equal(read_images(tmp_path / name)["seen"][1], PIXELS[:8])


def test_with_nothing_to_show_fit_stops_before_its_first_update(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(SafeLayersError, match="no ImageTap, and no `data`"):
        model.fit(np.ones((2, 2)), np.ones(2), callbacks=[ImageSummary(tmp_path)], verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 0


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "batch"}, "every='batch'"),
        ({"every": 0}, "every=0"),
        ({"max_images": 0}, "max_images=0"),
        ({"value_range": (1, 0)}, "black and of white"),
        ({"augment": abs}, "no `data`"),
        ({"data": np.zeros((4, 64))}, "found no images"),
        ({"data": ["a.png", "b.png"]}, "found no images"),
        ({"data": iter([PIXELS])}, "use up batches"),
        ({"data": PIXELS, "augment": "flip"}, "augment='flip'"),
        ({"data": {"a": PIXELS}, "augment": lambda batch: batch["a"]}, r"nothing for data\['a'\]"),
    ],
)
def test_bad_arguments_raise_at_once(tmp_path, options, message):
    with pytest.raises(SafeLayersError, match=message):
        ImageSummary(tmp_path, **options)


@spread
@pytest.mark.parametrize("every", ["epoch", 3])
def test_steps_carry_on_after_a_new_compile(tmp_path, every):
    model = keras.Sequential([keras.Input((4, 4, 1)), ImageTap(name="seen"), layers.Dense(1)])
    images = np.ones((4, 4, 4, 1), "float32")
    for start, batch_size in (0, 1), (2, 2), (4, 2):
        if start < 4:
            model.compile("sgd", "mse")
        summary = ImageSummary(tmp_path, every=every)
        model.fit(images, images, batch_size, start + 2, 0, [summary], initial_epoch=start)
    steps = [4, 8, 10, 12, 14, 16] if every == "epoch" else [3, 6, 9, 12, 15]
    assert sorted(read_images(tmp_path)["seen"]) == steps
