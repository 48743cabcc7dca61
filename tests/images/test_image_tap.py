import zipfile

import numpy as np
import pytest

from safelayers import ImageSummary, ImageTap, SafeLayersError
from tests.events import read_images
from tests.support import XLA, keras, ops, spread, to_numpy

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 6, 5, 3)).astype("uint8")
SECRET = np.float32(0.123456)


def tapped(shape=(6, 5, 3), dtype="float32", **options):
    inputs = keras.Input(shape, dtype=dtype)
    x = keras.layers.Rescaling(1 / 255)(ImageTap(name="seen")(inputs))
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling2D()(x)))
    model.compile("sgd", "mse", jit_compile=XLA, **options)
    return model


def fit(model, x, *callbacks, batch_size=7, **options):
    y = np.ones(len(x), "float32")
    model.fit(x, y, batch_size, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


def test_each_epoch_shows_its_last_training_batch_at_the_optimizers_step(tmp_path):
    class Predicts(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.predict(PIXELS[:2] * 0, verbose=0)

    model, validation = tapped(), (PIXELS[:2] * 0, np.ones(2))
    options = {"batch_size": 9, "validation_data": validation}
    fit(model, PIXELS, Predicts(), ImageSummary(tmp_path / "logs"), epochs=2, **options)
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    fit(resumed, PIXELS, ImageSummary(tmp_path / "logs"), batch_size=9)
    written = read_images(tmp_path / "logs")["seen"]
    assert sorted(written) == [3, 6, 9]
    for images in written.values():
        np.testing.assert_array_equal(images, PIXELS[18:])  # a short batch, with no padding


@pytest.mark.parametrize(
    ("per_execution", "steps"),
    [
        pytest.param(1, [2, 4, 6], marks=spread),
        pytest.param(3, [3, 6], marks=pytest.mark.only("tensorflow", "jax", "tf_keras")),
    ],
)
def test_every_few_steps_counts_across_epochs(tmp_path, per_execution, steps):
    model = tapped(steps_per_execution=per_execution)
    fit(model, PIXELS, ImageSummary(tmp_path, every=2, max_images=2), epochs=2)
    written = read_images(tmp_path)["seen"]
    assert sorted(written) == steps
    for step, images in written.items():
        np.testing.assert_array_equal(images, PIXELS[(step - 1) % 3 * 7 :][:2])


@spread
def test_more_images_than_usual_after_an_earlier_fit_and_uint8_stays_dark(tmp_path):
    model, dark = tapped(dtype="uint8"), PIXELS // 128
    fit(model, dark, batch_size=21)
    fit(model, dark, ImageSummary(tmp_path, max_images=12), batch_size=21)
    np.testing.assert_array_equal(read_images(tmp_path)["seen"][2], dark[:12])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.tap, self.dense = ImageTap(name="seen"), keras.layers.Dense(1)

    def call(self, x):  # with no `training`, stock Keras 3 passes no flag
        return self.dense(ops.mean(self.tap(x), axis=(1, 2)))


@spread
@pytest.mark.parametrize("shape", [(6, 5), (3, 6, 5), (6, 5, 4)])
def test_grey_channels_first_and_rgba_in_a_subclassed_model_under_mixed_precision(tmp_path, shape):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    pixels = np.random.default_rng(0).integers(0, 256, (4, *shape))
    model = Subclassed()
    if len(shape) == 2:
        model = keras.Sequential([ImageTap("seen"), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=XLA)
    fit(model, (pixels / 127.5 - 1).astype("float32"), ImageSummary(tmp_path))
    expected = pixels.transpose(0, 2, 3, 1) if shape[0] == 3 else pixels
    np.testing.assert_array_equal(read_images(tmp_path)["seen"][1], expected)


def test_sizes_may_vary_and_very_large_images_are_thinned(tmp_path):
    rng = np.random.default_rng(0)
    batches = [rng.integers(0, 256, (2, *size, 1)) for size in [(4, 9), (20, 300), (300, 400)]]
    model = tapped((None, None, 1))
    data = ((x.astype("float32"), np.ones(2, "float32")) for x in [*batches, *batches])
    model.fit(
        data, steps_per_epoch=3, callbacks=[ImageSummary(tmp_path, 1)], verbose=0, shuffle=False
    )
    written = read_images(tmp_path)["seen"]
    for step, expected in enumerate([*batches[:2], batches[2][:, ::2, ::2]], 1):
        np.testing.assert_array_equal(written[step], expected[..., 0])


def test_the_input_passes_through_in_any_dtype_with_its_mask():
    keras.mixed_precision.set_global_policy("mixed_float16")
    for x in (PIXELS, PIXELS.astype("float32") + SECRET):
        y = to_numpy(ImageTap()(x, training=True))
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(y, x)
    assert ImageTap().compute_mask(PIXELS, "the mask") == "the mask"


@pytest.mark.parametrize("shape", [(10,), (8, 8, 16), (2, 8, 8, 3)])
def test_what_is_no_image_is_refused(shape):
    with pytest.raises(SafeLayersError, match="1, 3 or 4 channels"):
        ImageTap()(keras.Input(shape))


def holds_secret(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    contents = [file.read_bytes() for file in files]
    for file in filter(zipfile.is_zipfile, files):
        with zipfile.ZipFile(file) as archive:
            contents += map(archive.read, archive.namelist())
    assert contents
    return any(SECRET.tobytes() * 4 in content for content in contents)


class Interrupts(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_epoch_end(self, epoch, logs=None):
        self.model.save(self.folder / "during.keras")
        self.model.save_weights(self.folder / "during.weights.h5")
        np.savez(self.folder / "during.npz", *map(to_numpy, self.model.variables))
        raise KeyboardInterrupt


@pytest.mark.parametrize("with_summary", [pytest.param(False, marks=spread), True])
def test_no_file_or_variable_holds_the_images_even_after_an_interrupt(tmp_path, with_summary):
    model, saved = tapped(), tmp_path / "saved"
    saved.mkdir()
    summary = [ImageSummary(tmp_path / "logs")] * with_summary
    with pytest.raises(KeyboardInterrupt):
        fit(model, np.full((7, 6, 5, 3), SECRET), Interrupts(saved), *summary)
    np.savez(saved / "after.npz", *map(to_numpy, model.variables))
    assert not holds_secret(saved)
    assert len(model.get_weights()) == 2
    np.save(saved / "control.npy", model.get_layer("seen").images_at(1))
    assert holds_secret(saved)


@pytest.mark.needs_tensorflow
@pytest.mark.only("tensorflow", "jax", "tf_keras")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_export_is_free_of_the_images_with_no_callback(tmp_path):
    import tensorflow as tf

    model = tapped()
    fit(model, np.full((7, 6, 5, 3), SECRET))
    model.export(str(tmp_path / "export"))
    if isinstance(model, tf.Module):  # tf_keras traces the training pass too
        model.save(tmp_path / "saved_model")
        model.save_weights(tmp_path / "checkpoint")
    assert not holds_secret(tmp_path)


@spread
def test_taps_that_share_a_name_are_both_written(tmp_path):
    def branch(name, scale):
        return keras.Sequential([keras.layers.Rescaling(scale), ImageTap("seen")], name=name)

    inputs = keras.Input((6, 5, 3))
    x = keras.layers.Flatten()(branch("a", 1.0)(inputs) + branch("b", 0.0)(inputs, training=False))
    model = keras.Model(inputs, keras.layers.Dense(1)(x))
    model.compile("sgd", "mse", jit_compile=XLA)
    fit(model, PIXELS[:7], ImageSummary(tmp_path))
    written = read_images(tmp_path)
    assert sorted(written) == ["seen", "seen_1"]
    assert sorted(steps[1].sum() for steps in written.values()) == [0, PIXELS[:7].sum()]
