"""What every public class owes: config, reload, symbolic call, mixed precision and XLA."""

import inspect
import json

import numpy as np
import pytest

import safelayers as sl
from safelayers.frameworks import LEGACY, tree
from tests.parts import DATA, MODELS, speller
from tests.support import XLA, close, keras, spread, to_numpy
from tests.test_released_files import SAVED, results_of

pytestmark = spread


def parts_of(model):
    metrics = tree.flatten(
        keras.saving.deserialize_keras_object(model.get_compile_config()["metrics"])
    )
    return [
        p
        for p in (model, model.loss, *model.layers, *metrics)
        if type(p).__module__.startswith("safelayers")
    ]


def test_the_models_hold_every_class_that_can_be_saved():
    public = {name for name in sl.__all__ if inspect.isclass(getattr(sl, name))}
    held = {type(part).__name__ for make in MODELS.values() for part in parts_of(make())}
    held |= {type(layer).__name__ for layer in speller().layers}
    assert public - held == {"Alphabet", "Guard", "ImageSummary", "SafeLayersError", "Word"}


@pytest.mark.parametrize("name", MODELS)
def test_config_round_trip(name):
    def as_json(part):
        return json.loads(json.dumps(keras.saving.serialize_keras_object(part)))

    for part in parts_of(MODELS[name]())[1:]:
        copy = keras.saving.deserialize_keras_object(as_json(part))
        assert type(copy) is type(part)
        assert as_json(copy)["config"] == as_json(part)["config"]


@pytest.mark.parametrize("name", MODELS)
def test_training_then_reloading(name, tmp_path):
    model, (x, y) = MODELS[name](), DATA[name]
    shapes = {"classifier": (None, 3), "reader": (None, None, 4), "segmenter": (None, 2, 3, 3)}
    shapes["forecaster"] = None, None, 2
    assert model.output_shape == shapes[name]
    history = model.fit(x, y, epochs=5, verbose=0).history["loss"]
    assert history[-1] < history[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, sl.SafeModel)
    assert loaded.evaluate(x, y, verbose=0) == model.evaluate(x, y, verbose=0)


@keras.saving.register_keras_serializable("tests")
class Backbone(keras.layers.Layer):
    """Like one of KerasHub's, it makes its layers anew when it is loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.norm = keras.layers.Dense(3), keras.layers.BatchNormalization()

    def build(self, shape):
        """Keras builds the inner layers when they are called."""

    def call(self, x):
        return self.norm(self.dense(x))


def test_a_layer_that_is_frozen_inside_a_backbone_stays_so(tmp_path):
    inputs, backbone = keras.Input((2,)), Backbone()
    model = sl.SafeModel(inputs, backbone(inputs))
    backbone.norm.trainable = False
    model.compile("adam", "mse", jit_compile=XLA)
    x, y = np.eye(2, dtype="float32"), np.ones((2, 3), "float32")
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for each in model, loaded:
        each.fit(x, y, shuffle=False, verbose=0)
    for found, expected in zip(loaded.get_weights(), model.get_weights(), strict=True):
        close(found, expected)


@pytest.mark.parametrize(("loss", "expected"), [(sl.AutoCrossentropy, 3), (sl.CTCLoss, 9)])
def test_a_loss_called_on_placeholders(loss, expected, tmp_path):
    frames, labels = keras.Input((2, 1)), keras.Input((2,), dtype="int32")
    scores = keras.layers.Dense(3, "softmax", kernel_initializer="zeros")(frames)
    keras.Model([frames, labels], loss()(labels, scores)).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    close(model([np.ones((1, 2, 1), "float32"), np.array([[1, 2]], "int32")]), np.log(expected))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_mixed_precision(name, policy):
    exact, expected, (x, y) = MODELS[name](), results_of(name), DATA[name]
    exact.load_weights(SAVED / f"{name}.keras")
    keras.mixed_precision.set_global_policy(policy)
    model = MODELS[name]()
    model.set_weights(exact.get_weights())
    outputs = model(x)
    assert policy.removeprefix("mixed_") in str(outputs.dtype)
    close(outputs, expected["outputs"], 3e-2)
    close(model.train_on_batch(x, y)[0], expected["logs"]["loss"], 3e-2)
    assert all(np.isfinite(to_numpy(w * 1)).all() for w in model.weights)


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("part", ["loss", "metric", "layer", "stacked layer", "callback", "model"])
def test_the_other_generation_is_refused(part):
    other = __import__("keras" if LEGACY else "tf_keras")

    def use():
        inputs = other.Input((2,))
        outputs = other.layers.Dense(2)(sl.SafeReshape((2,))(inputs) if part == "layer" else inputs)
        if part == "stacked layer":
            other.Sequential([sl.SafeReshape((2,))])
        model = (sl.SafeModel if part == "model" else other.Model)(inputs, outputs)
        metrics = [sl.AutoAccuracy()] * (part == "metric")
        model.compile("sgd", sl.AutoCrossentropy() if part == "loss" else "mse", metrics=metrics)
        model.fit(np.eye(2), np.eye(2), verbose=0, callbacks=[sl.Guard()] * (part == "callback"))

    with pytest.raises(sl.SafeLayersError, match="TF_USE_LEGACY_KERAS"):
        use()
