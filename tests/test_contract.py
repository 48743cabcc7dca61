"""What every public class owes: config, reload, symbolic call, mixed precision and XLA."""

import inspect
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import safelayers as sl
from safelayers.frameworks import LEGACY, tree
from tests.ctc_reference import rows, tidy_paths, total
from tests.parts import DATA, MODELS, speller
from tests.saved import models as pinned
from tests.support import XLA, close, keras, spread, to_numpy

pytestmark = spread

SAVED = Path(__file__).parent / "saved" / ("tf_keras" if LEGACY else "keras3")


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


@pytest.mark.parametrize(("loss", "expected"), [(sl.AutoCrossentropy, 3), (sl.CTCLoss, 9)])
def test_a_loss_called_on_placeholders(loss, expected, tmp_path):
    frames, labels = keras.Input((2, 1)), keras.Input((2,), dtype="int32")
    scores = keras.layers.Dense(3, "softmax", kernel_initializer="zeros")(frames)
    keras.Model([frames, labels], loss()(labels, scores)).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    close(model([np.ones((1, 2, 1), "float32"), np.array([[1, 2]], "int32")]), np.log(expected))


def results_of(name):
    return json.loads((SAVED / f"{name}.json").read_text())


def release(text):
    return tuple(map(int, text.split(".")[:2]))


def saved(name, **options):
    metadata = json.loads(zipfile.Path(SAVED / f"{name}.keras", "metadata.json").read_text())
    if release(keras.__version__) < release(metadata["keras_version"]):
        pytest.skip("Keras does not open the files of its own later releases")
    model = keras.models.load_model(SAVED / f"{name}.keras", **options)
    model.jit_compile = XLA  # as it was saved, but on torch, whose compiler takes long
    return model, results_of(name)


@pytest.mark.parametrize("name", MODELS)
def test_a_released_file_loads_with_the_same_results(name):
    (model, expected), (x, y) = saved(name), DATA[name]
    close(model(x), expected["outputs"])
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert logs == pytest.approx(expected["logs"], rel=1e-5)


@pytest.mark.parametrize("name", pinned.MODELS)
def test_a_released_file_resumes_training_exactly(name):
    (model, expected), (x, y) = saved(name), pinned.DATA[name]
    close(model(x), expected["outputs"])
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert logs == pytest.approx(expected["logs"], rel=1e-5)
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    for weight, wanted in zip(model.get_weights(), expected["resumed"], strict=True):
        close(weight, wanted, 1e-4)


def test_a_released_file_keeps_its_ctc_blank_without_its_loss():
    model, expected = saved("transcriber", compile=False)
    assert expected["predictions"] != expected["outputs"]
    close(model.predict(pinned.DATA["transcriber"][0], verbose=0), expected["predictions"])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_released_decoder_reads_the_same(policy):
    model, (labels, scores) = saved("speller")
    if policy != "float32":
        keras.mixed_precision.set_global_policy(policy)
        weights, model = model.get_weights(), speller()
        model.set_weights(weights)
    decoder, (frames, lengths) = model.layers[-1], DATA["reader"][0]
    assert decoder.alphabet == sl.Alphabet("ab ")
    assert (decoder.beam_width, decoder.top_paths, decoder.separator) == (4, 2, 3)
    assert decoder.alphabet.decode(decoder.lexicon) == ["ab", "b"]
    kernel, bias = model.get_weights()
    found, tolerance = (
        model.predict([frames, lengths], verbose=0),
        1e-4 + 1e-2 * (policy != "float32"),
    )
    for n, length in enumerate(lengths):
        # The release had no free separators, and these random logits hold many. So its reading
        # stays, less the words that it invented beside them, and gains the paths that have them.
        paths = tidy_paths(frames[n, :length] @ kernel + bias, 3)
        (old, _), (new, _) = rows(labels[n]), rows(found[0][n])
        old_words, new_words = (text.split() for text in decoder.alphabet.decode([old, new]))
        assert new_words == old_words[: len(new_words)] != []
        assert total(paths[new]) >= total(paths[old])
        assert scores[n][0] < found[1][n][0] <= total(paths[new]) + tolerance


@pytest.mark.parametrize("name", ["padded_alphabet", "vocabulary"])
def test_a_released_decoder_reads_clear_logits_the_same(name):
    model, released = saved(name)
    alphabet = model.get_layer("decoder").alphabet
    texts = alphabet.decode(model.predict(pinned.CLEAR_LOGITS, verbose=0))
    assert texts == ["ab b", "b ab", "ab"]
    # The last sample ends in a separator, after which 0584ebb invented a word.
    assert released == [*texts[:2], "ab b" if name == "padded_alphabet" else "ab"]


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
