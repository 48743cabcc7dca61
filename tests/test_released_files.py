"""Files that earlier releases have saved. Each case runs in every configuration."""

import json
import zipfile
from pathlib import Path

import pytest

import safelayers as sl
from safelayers.frameworks import LEGACY
from tests.ctc_reference import rows, tidy_paths, total
from tests.parts import DATA, MODELS, speller
from tests.saved import models as pinned
from tests.support import XLA, close, keras

SAVED = Path(__file__).parent / "saved" / ("tf_keras" if LEGACY else "keras3")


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
