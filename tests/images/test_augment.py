import numpy as np
import pytest

from safelayers import Augment, SafeLayersError, SafeModel
from safelayers.frameworks import to_tensor
from tests.support import CONFIGURATION, XLA, jit, keras, once, ops, spread, to_numpy

layers = keras.layers
KERAS_3 = ("tensorflow", "jax", "torch")
CLASSES = np.array([3, 40, 200])


def blocks(count=6, height=24, width=32):
    """Masks of large blocks, and grey images that equal them."""
    ids = np.random.default_rng(0).choice(CLASSES, (count, height // 8, width // 8))
    mask = ids.repeat(8, axis=1).repeat(8, axis=2).astype("int32")
    return {"image": mask[..., None].astype("float32"), "mask": mask}


def assert_in_step(batch):
    """Wherever the image has the lowest or highest class, which no blend gives, so has the mask."""
    image, mask = to_numpy(batch["image"])[..., 0], to_numpy(batch["mask"])
    assert set(np.unique(mask)) <= set(CLASSES)
    pure = np.abs(image[..., None] - CLASSES[[0, -1]]).min(axis=-1) < 1e-3
    assert pure.mean() > 0.3
    np.testing.assert_array_equal(mask[pure], image[pure].round())


def on_seed(augment):
    """Compiled on JAX, where that is far quicker than running each operation by itself."""

    def run(image, mask, seed):
        return augment({"image": image, "mask": mask}, training=True, seed=seed)

    run = jit(run) if CONFIGURATION == "jax" and augment.supports_jit else run
    return lambda batch, n: run(batch["image"], batch["mask"], to_tensor(np.int32([n, 0])))


def only_keras_3(make):
    return pytest.param(make, marks=pytest.mark.only(*KERAS_3))


GEOMETRIC = [
    lambda: [layers.RandomFlip()],
    lambda: [layers.RandomRotation(0.3)],
    lambda: [layers.RandomZoom(0.3, 0.3, fill_mode="constant")],
    lambda: [layers.RandomTranslation(0.2, 0.2, fill_mode="wrap")],
    lambda: [layers.RandomCrop(24, 20)],
    lambda: [layers.RandomCrop(30, 30)],
    lambda: [layers.ZeroPadding2D(2), layers.RandomCrop(24, 32)],
    lambda: keras.Sequential(
        [layers.Resizing(48, 48), layers.RandomFlip(), layers.CenterCrop(40, 40)]
    ),
    only_keras_3(lambda: [layers.RandomShear(0.3, 0.3)]),
    only_keras_3(lambda: [layers.RandomPerspective(scale=0.3)]),
    only_keras_3(lambda: [layers.RandomElasticTransform(scale=(1.0, 1.0))]),
]


@spread
@pytest.mark.parametrize("make", GEOMETRIC)
def test_masks_move_with_their_images_and_gain_no_class(make):
    run = on_seed(Augment(make(), mask="mask", mask_fill=3))
    first, second = run(blocks(), 0), run(blocks(), 1)
    assert_in_step(first)
    assert to_numpy(first["mask"]).dtype == "int32"
    assert not np.array_equal(to_numpy(first["mask"]), to_numpy(second["mask"]))


@pytest.mark.only("tensorflow", "torch")  # JAX takes minutes to compile that layer
@pytest.mark.filterwarnings("ignore:(?s).*Tensor.T is deprecated")  # Keras's own, on torch
def test_the_colour_changes_of_rand_augment_leave_the_mask_alone():
    batch = blocks()
    batch["image"] = batch["image"].repeat(3, axis=3)
    out = on_seed(Augment([layers.RandAugment()], mask="mask"))(batch, 0)
    assert set(np.unique(to_numpy(out["mask"]))) <= set(CLASSES)
    assert len(np.unique(to_numpy(out["image"]))) > len(CLASSES)


@spread
def test_each_sample_gets_its_own_crop_and_every_offset_occurs():
    images = np.broadcast_to(np.arange(12.0).reshape(3, 4, 1), (200, 3, 4, 1))
    corners = to_numpy(Augment([layers.RandomCrop(2, 2)])(images))[:, 0, 0, 0]
    assert set(corners) == {0, 1, 2, 4, 5, 6}


def test_colour_reaches_the_image_alone_and_all_else_is_untouched():
    names, weights = ["a"] * 6, np.arange(6.0)
    batch = {**blocks(), "name": names, "weight": weights}
    before = dict(batch)
    out = Augment([layers.RandomBrightness(0.5)], mask="mask")(batch, training=True)
    assert all(batch[key] is before[key] for key in before)
    np.testing.assert_array_equal(batch["image"], blocks()["image"])
    assert list(out) == list(batch)
    assert out["name"] is names
    assert out["weight"] is weights
    np.testing.assert_array_equal(to_numpy(out["mask"]), batch["mask"])
    assert not np.array_equal(to_numpy(out["image"]), batch["image"])


@spread
@pytest.mark.parametrize(
    ("encode", "decode"),
    [
        (lambda m: m.astype("uint8")[..., None], lambda m: m[..., 0]),
        (lambda m: m + 2**30, lambda m: m - 2**30),
        (lambda m: m[..., None] == CLASSES, lambda m: m @ CLASSES),
        (lambda m: (m / 256).astype("float32"), lambda m: m * 256),
    ],
)
def test_a_mask_keeps_its_dtype_and_exact_values_under_mixed_precision(encode, decode):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    batch = blocks()
    mask = encode(batch["mask"])
    image, moved = Augment([layers.RandomRotation(0.3)], image=0, mask=1)((batch["image"], mask))
    assert (to_numpy(moved).dtype, tuple(moved.shape)) == (mask.dtype, mask.shape)
    assert_in_step({"image": image, "mask": decode(to_numpy(moved))})


@spread
def test_single_grey_and_uint8_images_and_several_masks():
    mask = blocks(1)["mask"][0]
    augment = Augment([layers.RandomRotation(0.3)], mask=["a", "b"])
    x, y = augment(({"image": mask.astype("uint8")}, {"a": mask, "b": -mask}))
    assert to_numpy(x["image"]).dtype == "uint8"
    np.testing.assert_array_equal(to_numpy(y["a"]), -to_numpy(y["b"]))
    assert np.mean(to_numpy(x["image"]) == to_numpy(y["a"])) > 0.8


@spread
@pytest.mark.only(*KERAS_3)
def test_channels_first():
    first = {"data_format": "channels_first"}
    steps = [layers.RandomRotation(0.3, **first), layers.RandomCrop(16, 20, **first)]
    batch = blocks()
    out = Augment(steps, mask="mask")({**batch, "image": batch["image"].transpose(0, 3, 1, 2)})
    assert_in_step({**out, "image": ops.transpose(out["image"], (0, 2, 3, 1))})


@spread
def test_pixels_from_outside_the_frame_get_mask_fill():
    shift = layers.RandomTranslation((0.25, 0.25), 0, fill_mode="constant")
    mask = to_numpy(Augment([shift], mask="mask", mask_fill=-1)(blocks())["mask"])
    assert (mask[:, :6] == -1).all()
    np.testing.assert_array_equal(mask[:, 6:], blocks()["mask"][:, :-6])


@spread
def test_in_a_model_it_acts_in_training_only_and_reloads(tmp_path):
    inputs = {
        "image": keras.Input((24, 32, 1), name="image"),
        "mask": keras.Input((24, 32), dtype="int32", name="mask"),
    }
    steps = [layers.RandomFlip(), layers.RandomCrop(16, 16), layers.RandomBrightness(0.0)]
    out = Augment(steps, mask="mask")(inputs)
    pooled = layers.GlobalAveragePooling2D()(out["image"])
    keras.Model(inputs, [layers.Dense(1)(pooled), out["image"], out["mask"]]).save(
        tmp_path / "a.keras"
    )
    model, batch = keras.models.load_model(tmp_path / "a.keras"), blocks()
    for _, image, mask in (model.predict(batch, verbose=0), model(batch)):
        np.testing.assert_array_equal(to_numpy(image), batch["image"])
        np.testing.assert_array_equal(to_numpy(mask), batch["mask"])
    _, image, mask = model(batch, training=True)
    assert tuple(mask.shape) == (6, 16, 16)
    assert_in_step({"image": image, "mask": mask})


def test_a_compiled_step_draws_anew_each_time():
    steps = [layers.RandomFlip(), layers.RandomCrop(16, 16)]
    if CONFIGURATION in ("jax", "torch"):  # TensorFlow's XLA has no affine transform
        steps.append(layers.RandomRotation(0.1))
    pool = layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((24, 32, 1)), Augment(steps), pool, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=XLA)
    history = model.fit(blocks()["image"], np.zeros(6), epochs=3, verbose=0, shuffle=False)
    assert len(set(history.history["loss"])) == 3


def test_the_stated_range_is_kept():
    images = np.random.default_rng(0).uniform(-0.5, 0.5, (32, 4, 4, 3)).astype("float32")
    contrast = {} if CONFIGURATION == "tf_keras" else {"value_range": (-1, 1)}
    steps = [layers.RandomBrightness(0.1, (-1, 1)), layers.RandomContrast(0.1, **contrast)]
    out = to_numpy(Augment(steps, value_range=(-1, 1))(images))
    assert 0.1 < np.abs(out - images).max() < 0.3


@spread
@pytest.mark.parametrize(
    ("value_range", "images"),
    [((0, 255), [0.1, 0.9]), ((0, 255), [-2.0, 2.5]), ((0, 1), [0, 255]), ((0, 1), [-1.0, 1.0])],
)
def test_a_layer_whose_range_disagrees_with_the_images_raises(value_range, images):
    augment = Augment([layers.RandomBrightness(0.2, value_range)])
    with pytest.raises(SafeLayersError, match=r"RandomBrightness has value_range.*images run from"):
        augment(np.reshape(images, (1, 1, 2, 1)))


def frames(bright):
    """Eight images in 0..`bright`, of which the first is nearly black and the second black."""
    images = np.random.default_rng(0).uniform(0, bright, (8, 2, 2, 1)).astype("float32")
    return images * np.float32([0.5 / bright, 0, 1, 1, 1, 0.5 / bright, 1, 1])[:, None, None, None]


def in_a_model(augment, images):
    inputs = keras.Input((2, 2, 1))
    model = SafeModel(inputs, layers.Dense(1)(layers.Flatten()(augment(inputs))))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=XLA)
    model.fit(images, np.zeros(8), batch_size=1, epochs=2, shuffle=False, verbose=0)
    assert len(model.weights) == 2


def in_a_map(augment, images):
    import tensorflow as tf

    from safelayers.inputs.dataset_assertions import WithOurErrors

    list(WithOurErrors(tf.data.Dataset.from_tensor_slices(images).map(augment, 2)))


def in_a_pipeline(augment, images):
    from safelayers.data import pipeline

    images = np.concatenate([images[:1].repeat(40, 0), images])
    list(pipeline(images, 4, True, lambda x: x / 2, lambda x: augment(2 * x)))


@pytest.mark.parametrize(
    "run",
    [
        in_a_model,
        lambda augment, images: [*map(augment, images)],
        *(
            pytest.param(run, marks=[pytest.mark.needs_tensorflow, spread])
            for run in (in_a_map, in_a_pipeline)
        ),
    ],
)
def test_the_range_is_that_of_the_dataset_and_not_of_a_dark_frame(run):
    run(Augment([layers.RandomBrightness(0.1)]), frames(255))
    with pytest.raises(SafeLayersError, match=r"value_range=\(0, 255\), but the images run"):
        run(Augment([layers.RandomBrightness(0.1)]), frames(1))


def refuses(layer, images, in_augment):
    inputs = keras.Input(images.shape[1:])
    pixels = (Augment([layer]) if in_augment else layer)(inputs)
    model = SafeModel(inputs, layers.Dense(1)(layers.Flatten()(pixels)))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    try:
        model.fit(images, np.zeros(len(images)), verbose=0)
    except SafeLayersError as error:
        return "value_range" in str(error)
    return False


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"factor": 0.5}) for name in ("RandomBrightness", "RandomContrast", "RandomHue")),
        *((name, {"factor": 0.9}) for name in ("RandomSaturation", "RandomSharpness")),
        *((name, {"factor": 0.9}) for name in ("RandomColorDegeneration", "RandomGaussianBlur")),
        ("RandomErasing", {}),
        ("RandomErasing", {"fill_value": 0.0}),
        ("RandomColorJitter", {"contrast_factor": 0.3}),
        ("RandomColorJitter", {"brightness_factor": 0.3}),
    ],
)
def test_unit_images_are_refused_just_where_the_wrong_range_changes_the_result(name, options):
    def make(high):
        return getattr(layers, name)(**options, value_range=(0, high), seed=1)

    images = np.random.default_rng(0).uniform(0.3, 0.7, (8, 8, 8, 3)).astype("float32")
    wrong, right = (to_numpy(make(high)(images.copy(), training=True)) for high in (255, 1))
    differs = not np.allclose(wrong, right, atol=1e-3)
    assert [refuses(make(255), images, in_augment) for in_augment in (False, True)] == [differs] * 2


@spread
@pytest.mark.parametrize("in_augment", [False, True])
def test_dark_images_with_overshoot_or_in_a_signed_range_are_accepted(in_augment):
    for value_range, ends in ((0, 255), (-0.1, 10)), ((-128, 127), (-128, -60)):
        images = np.linspace(*ends, 32, dtype="float32").reshape(8, 2, 2, 1)
        assert not refuses(layers.RandomBrightness(0.1, value_range), images, in_augment)


def test_the_count_of_dark_images_is_no_weight_and_no_file_holds_it(tmp_path):
    def make():
        augment = Augment([layers.RandomBrightness(0.1)])
        model = keras.Sequential([keras.Input((2, 2, 1)), augment, layers.Dense(1)])
        return model, augment

    model, augment = make()
    augment(frames(255))
    assert len(model.weights) == 2
    model.save_weights(tmp_path / "a.weights.h5")
    if CONFIGURATION == "tf_keras":  # A SavedModel traces training too, and needs its variables.
        model.save(tmp_path / "saved", save_format="tf")
        assert len(keras.models.load_model(tmp_path / "saved").weights) == 2
    model, augment = make()
    model.load_weights(tmp_path / "a.weights.h5")
    with pytest.raises(SafeLayersError, match="value_range"):
        augment(frames(1))


@spread
@pytest.mark.needs_tensorflow
def test_an_augment_in_a_branch_of_a_function_follows_the_pipeline_s_seed():
    import tensorflow as tf

    from safelayers.data import pipeline

    def run(seed):
        flip = Augment([layers.RandomFlip()])

        def augment(x):
            return tf.cond(tf.reduce_sum(x) > 0, lambda: flip(x + 1), lambda: x)

        images = np.arange(128, dtype="float32").reshape(32, 2, 2, 1)
        return next(iter(pipeline(images, 32, True, augment=augment, seed=seed))).numpy().tolist()

    assert run(0) == run(0)


def test_dark_images_in_a_stated_range_are_accepted():
    augment = Augment([layers.RandomBrightness((0.2, 0.2))], value_range=(0, 255))
    np.testing.assert_allclose(to_numpy(augment(np.full((2, 2, 1), 0.5))), 51.5, rtol=1e-6)


@once
@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: Augment([layers.RandomBrightness(0.2)], value_range=(0, 1)), r"\(0, 255\), but"),
        (lambda: Augment([layers.Rescaling(2)]), "nothing in inference"),
        (lambda: Augment([layers.RandomFlip]), "Pass instances"),
        (lambda: Augment([layers.Lambda(abs)], mask="mask"), "in step with Lambda"),
        (lambda: Augment([layers.ZeroPadding2D()], mask="mask")(blocks()), "mask_fill=255"),
        (lambda: Augment([], mask="image"), "key of its own"),
        (lambda: Augment([], mask="masks")(blocks()), r"'masks'.*x\['image'\], x\['mask'\]"),
        (lambda: Augment([], mask="masks")(blocks(), training=False), "'masks'"),
        (lambda: Augment([])(tuple(blocks().values())), "image=0, mask=1"),
        (lambda: Augment([])(np.zeros((6, 24, 32))), "cannot tell their axes"),
        (lambda: Augment([], mask="mask")({**blocks(), "mask": np.ones((6, 8, 8))}), "height and"),
    ],
)
def test_mistakes_are_named(run, message):
    with pytest.raises(SafeLayersError, match=message):
        run()


@spread
@pytest.mark.needs_tensorflow
@pytest.mark.parametrize("in_pipeline", [False, pytest.param(True, marks=once)])
def test_image_and_mask_stay_in_step_under_a_parallel_map(in_pipeline):
    import tensorflow as tf

    from safelayers.data import pipeline

    steps = [
        layers.RandomFlip(),
        layers.RandomRotation(0.2),
        layers.RandomZoom(0.2),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomCrop(20, 20),
        layers.RandomBrightness(0.0),
    ]
    augment = Augment(steps, mask="mask")
    same = {key: value.repeat(200, axis=0) for key, value in blocks(1).items()}
    if in_pipeline:  # with sizes that vary
        sized = {key: [row[: 24 - i % 6] for i, row in enumerate(same[key])] for key in same}
        dataset = pipeline(sized, 200, training=True, augment=augment)
    else:
        dataset = tf.data.Dataset.from_tensor_slices(same).map(augment, 8).batch(200)
    epochs = [next(dataset.as_numpy_iterator()) for _ in range(2)]
    assert_in_step(epochs[0])
    assert len({image.tobytes() for epoch in epochs for image in epoch["image"]}) == 400
