import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from safelayers import Alphabet, CharacterErrorRate, CTCLoss, SafeLayersError, WordErrorRate
from tests.ctc_reference import collapse, edit_distance, masked, peak, random_batch
from tests.support import XLA, close, keras, spread, to_numpy

pytestmark = spread

ALPHABET = Alphabet("ab ")


def true_rates(labels, logits, real, weights):
    truths = ALPHABET.decode(labels)
    paths = [row[keep].argmax(-1) for row, keep in zip(logits, real, strict=True)]
    guesses = ALPHABET.decode([collapse(path) for path in paths])

    def rate(split):
        edits = [edit_distance(split(a), split(b)) for a, b in zip(truths, guesses, strict=True)]
        return np.dot(weights, edits) / np.dot(weights, [len(split(text)) for text in truths])

    return rate(list), rate(str.split)


def both():
    return [CharacterErrorRate(), WordErrorRate(ALPHABET.index(" "))]


@hypothesis.given(st.integers(0, 2**32))
def test_rates_match_an_independent_edit_distance(seed):
    labels, logits, _ = random_batch(8, 20, 4, 10, seed=seed)
    rng = np.random.default_rng(seed)
    real, weights = rng.random((8, 20)) < rng.random((8, 1)), rng.random(8)
    labels[0], logits[~real] = -1, np.nan
    for metric, expected in zip(both(), true_rates(labels, logits, real, weights), strict=True):
        for part in slice(4), slice(4, 8):
            metric.update_state(labels[part], masked(logits[part], real[part]), weights[part])
        close(metric.result(), expected)


@pytest.mark.parametrize(("frames", "width"), [(29, 40), (30, 29), (200, 130)])
def test_long_readings_and_labels_that_nearly_agree(frames, width):
    """The distance keeps 30 tokens in a word, and such rows carry from word to word."""
    rng = np.random.default_rng(frames)
    paths = rng.integers(1, 3, (6, frames)).cumsum(1) % 3 + 1  # No symbol follows itself.
    labels = np.pad(paths, [(0, 0), (0, width)], "wrap")[:, 1 : width + 1]
    labels = np.where(rng.random(labels.shape) < rng.random((6, 1)) ** 2, 1, labels)
    logits, real = 5 * np.eye(4, dtype="float32")[paths], np.ones(paths.shape, bool)
    weights = rng.random(6)
    for metric, expected in zip(both(), true_rates(labels, logits, real, weights), strict=True):
        close(metric(labels, logits, weights), expected)


def test_words_differ_by_the_order_of_their_letters_and_not_by_their_spacing():
    reading = peak([3, 1, 2, 3, 0, 3, 2, 1, 3], 4)
    rates = [both()[1](ALPHABET.encode([text]), reading) for text in ["ab ba", "ba ba", "abba"]]
    close([to_numpy(rate) for rate in rates], [0, 0.5, 2])


def test_rates_inside_fit_and_after_a_reload(tmp_path):
    labels, x, real = random_batch(8, 20, 4, 6)
    x[~real] = 0
    weights = np.arange(8.0)
    # The bias makes padded frames read as a symbol, if they are read.
    bias = keras.initializers.Constant([0, 1e-6, 0, 0])
    dense = keras.layers.Dense(4, kernel_initializer="identity", bias_initializer=bias)
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), dense])
    model.compile(
        keras.optimizers.SGD(0.0),
        CTCLoss(),
        metrics=both(),
        weighted_metrics=[CharacterErrorRate(name="weighted")],
        jit_compile=XLA,
    )
    names = "character_error_rate", "word_error_rate", "weighted"
    expected = *true_rates(labels, x, real, np.ones(8)), true_rates(labels, x, real, weights)[0]
    stop = keras.callbacks.EarlyStopping(names[0])
    history = model.fit(x, labels, 4, sample_weight=weights, callbacks=[stop], verbose=0).history
    close([history[name][0] for name in names], expected)
    assert stop.monitor_op(0.0, 1.0)

    dense.bias_initializer = keras.initializers.Zeros()
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate(x, labels, 4, sample_weight=weights, return_dict=True, verbose=0)
    close([logs[name] for name in names], expected)


def test_nan_is_not_scored_as_a_reading():
    assert np.isnan(to_numpy(CharacterErrorRate()([[1]], np.full((1, 9, 4), np.nan))))


def test_errors():
    with pytest.raises(SafeLayersError, match=r"alphabet\.index\(' '\)"):
        WordErrorRate(" ")
    with pytest.raises(SafeLayersError, match="that class is the blank"):
        WordErrorRate(0)([[1]], peak([1], 3))
    with pytest.raises(SafeLayersError, match=r"separator=3.*3 outputs"):
        WordErrorRate(3)([[1]], peak([1], 3))
    with pytest.raises(SafeLayersError, match="blank=-1"):
        CharacterErrorRate()([[0, 1]], peak([1], 3))
