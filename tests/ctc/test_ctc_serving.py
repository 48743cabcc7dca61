"""From a model to text: `predict`'s padding, and the decoder in a file and in an export."""

import numpy as np
import pytest

from safelayers import (
    Alphabet,
    CTCDecoder,
    CTCLoss,
    SafeLayersError,
    SafeModel,
    ctc_align,
    ctc_decode,
    ctc_loss,
)
from safelayers.frameworks import to_tensor
from tests.ctc_reference import all_paths, collapse, peak, rows, total
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread, to_numpy

# Padding at the end, at the front, between two equal symbols, and throughout.
REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 1, 0, 1, 1], [0] * 5], bool)
X = peak([2, 1, 1, 1, 2], 4) + np.random.default_rng(0).normal(0, 0.5, (4, 5, 4))
X = (X * REAL[..., None]).astype("float32")
BIAS = np.array([0, 0, 0.5, 0], "float32")  # which reads a symbol into the padding
LOGITS = [row[keep] + BIAS for row, keep in zip(X, REAL, strict=True)]
only_once = pytest.mark.only("torch")


def head(frames, activation=None, name=None):
    dense = keras.layers.Dense(4, activation, name=name)
    outputs = dense(keras.layers.Masking()(frames))
    dense.set_weights([np.eye(4), BIAS])
    return outputs


def best(logits, blank=0, words=None):
    found = all_paths(logits, blank).items()
    return max([(total(p), x) for x, p in found if not words or x in words] or [(-np.inf, ())])


@spread
@pytest.mark.parametrize(
    ("activation", "blank", "policy"),
    [(None, 0, "float32"), ("softmax", -1, "float32"), ("softmax", 0, "mixed_float16")],
)
def test_predictions_decode_as_the_masked_output_does(activation, blank, policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    frames, tolerance = keras.Input((None, 4)), 1e-5 if policy == "float32" else 1e-2
    model = SafeModel(frames, head(frames, activation))
    model.compile("sgd", CTCLoss(blank), jit_compile=XLA)
    model.optimizer.build(model.trainable_variables)
    predicted = model.predict(X, batch_size=1, verbose=0)
    close(predicted[REAL], to_numpy(model(X))[REAL], tolerance)
    close(predicted[~REAL] if activation else np.exp(predicted[~REAL]), np.eye(4)[[blank] * 10])
    expected = [collapse(row.argmax(-1), blank % 4) for row in LOGITS]
    for form in predicted, to_tensor(predicted):
        assert rows(ctc_decode(form, blank).labels) == expected

    model.save(tmp_path / "model.keras")
    for compiled in True, False:
        loaded = keras.models.load_model(tmp_path / "model.keras", compile=compiled)
        close(loaded.predict_on_batch(X), predicted, tolerance)


@only_once
def test_every_reader_of_predictions_skips_their_padding():
    frames = keras.Input((None, 4))
    model = SafeModel(frames, head(frames))
    model.compile(loss=CTCLoss())
    predicted, words = model.predict(X, verbose=0), [(2, 1, 1), (1, 3, 2, 3)]
    labels, scores = ctc_decode(predicted, beam_width=32, lexicon=words)
    assert rows(labels) == [best(row, words=words)[1] for row in LOGITS]
    close(scores, [best(row, words=words)[0] for row in LOGITS])
    assert ((to_numpy(ctc_align([[1]] * 3, predicted[:3]).path) >= 0) == REAL[:3]).all()
    close(ctc_loss([[1]] * 3, predicted[:3]), [-total(all_paths(x)[1,]) for x in LOGITS[:3]])
    # A certain blank that is no padding still parts two symbols.
    assert rows(ctc_decode(np.eye(4)[[[1, 0, 1]]]).labels) == [(1, 1)]


@spread
@pytest.mark.parametrize("form", ["lists", "names", "dicts"])
def test_only_the_outputs_of_a_ctc_loss_change(form):
    frames = keras.Input((None, 4))
    outputs = {"text": head(frames, name="text"), "other": head(frames, name="other")}
    model = SafeModel(frames, outputs if form == "dicts" else [*outputs.values()])
    losses = {"text": CTCLoss(), "other": "mse"}
    model.compile(loss=[*losses.values()] if form == "lists" else losses, run_eagerly=True)
    predicted = model.predict_on_batch(X)
    text, other = map(predicted.get, outputs) if form == "dicts" else predicted
    close(text[~REAL].argmax(-1), 0)
    close(other, X + BIAS)
    model.compile(loss=dict.fromkeys(losses, "mse"), run_eagerly=True)
    close(model.predict_on_batch(X)["text" if form == "dicts" else 0], X + BIAS)


def reader(activation=None, **options):
    frames = keras.Input((None, 4))
    return keras.Model(frames, CTCDecoder(["a", "bb", " "], **options)(head(frames, activation)))


def test_one_file_and_one_export_go_from_frames_to_text(tmp_path):
    options = {"beam_width": 16, "top_paths": 2, "return_log_probability": True}
    reader("softmax", lexicon=["bba", "abb", "a"], **options).save(tmp_path / "reader.keras")
    model = keras.models.load_model(tmp_path / "reader.keras")
    expected = [best(row, words=[(2, 1), (1, 2), (1,)]) for row in LOGITS]
    alphabet = model.layers[-1].alphabet
    assert alphabet == Alphabet(["a", "bb", " "])
    if CONFIGURATION == "jax":  # what `model.export` does before it hands over to TensorFlow
        import jax.export

        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, frames, 4"), "float32")
        labels, scores = jax.export.export(jax.jit(lambda x: model(x)))(spec).call(X)
    elif XLA:
        import tensorflow as tf

        # Keras 3.10 would wrap a reloaded model's lone input in a list.
        specs = (
            {}
            if CONFIGURATION == "tf_keras"
            else {"input_signature": [tf.TensorSpec([None, None, 4])]}
        )
        model.export(str(tmp_path / "served"), **specs)
        served = tf.saved_model.load(tmp_path / "served")
        labels, scores = served.serve(X)
    else:
        labels, scores = model.predict(X, verbose=0)
    assert [texts[0] for texts in alphabet.decode(labels)] == ["bba", "abb", "bba", ""]
    assert rows(labels[:, 0]) == [label for _, label in expected]
    close(scores[:, 0], [score for score, _ in expected])


@pytest.mark.needs_tensorflow
@pytest.mark.only("tensorflow", "tf_keras", "jax")
def test_an_export_serves_what_predict_gives(tmp_path, monkeypatch):
    import tensorflow as tf

    if CONFIGURATION == "jax":  # TensorFlow's own XLA would abort on the flags that JAX has read.
        ops.ones(1)
        monkeypatch.delenv("XLA_FLAGS", raising=False)

    frames = keras.Input((5, 4))
    model = SafeModel(frames, head(frames))
    model.compile(loss=CTCLoss())
    options = {} if CONFIGURATION == "tf_keras" else {"verbose": False}
    model.export(str(tmp_path / "served"), **options)
    served = tf.saved_model.load(tmp_path / "served")
    logits = served.serve(X).numpy()
    assert rows(ctc_decode(logits).labels) == [collapse(row.argmax(-1)) for row in LOGITS]
    close(logits, model.predict(X, verbose=0))
    close(model(X), X + BIAS)


@pytest.mark.only("tensorflow", "tf_keras")
def test_an_exported_decoder_never_calls_python():
    import tensorflow as tf

    specs = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None], "int32")
    decoder = CTCDecoder("abc")
    graph = tf.function(lambda *x: decoder(*x)).get_concrete_function(*specs).graph.as_graph_def()
    assert "PyFunc" not in str(graph)


@only_once
@pytest.mark.parametrize("blank", [0, 2, -1])
def test_the_decoder_gives_the_alphabets_labels_wherever_the_blank_is(blank):
    logits = peak(np.insert([1, 2, 3], blank % 4, 0).argsort()[[1, 3, 2, 0, 1]], 4)
    for options in {}, {"beam_width": 4, "lexicon": [["b", "a"], "a"], "separator": " "}:
        decoder = CTCDecoder("ab ", blank=blank, **options)
        copy = CTCDecoder.from_config(decoder.get_config())
        assert copy.alphabet.decode(copy(logits)) == ["a ba"]
        assert decoder.alphabet.decode(decoder(logits, [1])) == ["a"]


@only_once
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: CTCDecoder("ab")(keras.Input((None, 4))), r"2 symbols.*frames, 3\)"),
        (lambda: CTCDecoder("ab")(peak([1], 4)), r"2 symbols.*frames, 3\)"),
        (lambda: CTCDecoder(37), "the symbols themselves"),
        (lambda: CTCDecoder("ab", lexicon=["abc"]), "symbol 'c'"),
        (lambda: CTCDecoder("ab", lexicon="ab"), "a row of class ids"),
        (lambda: CTCDecoder("ab", lexicon=[[3]]), "label 3 in word 0"),
        (lambda: CTCDecoder("ab", lexicon=["a"], separator=" "), "symbol ' '"),
        (lambda: CTCDecoder("ab", top_paths=2), "top_paths=2"),
    ],
)
def test_the_decoder_names_its_faults(misuse, message):
    with pytest.raises(Exception, match=message) as caught:
        misuse()
    assert isinstance(caught.value, SafeLayersError)
