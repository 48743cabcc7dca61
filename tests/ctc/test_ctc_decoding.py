import collections

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from safelayers import Alphabet, SafeLayersError, ctc_align, ctc_decode
from tests.ctc_reference import (
    all_paths,
    collapse,
    log_softmax,
    masked,
    peak,
    random_batch,
    rows,
    total,
)
from tests.support import close, jit, keras, once_a_framework, ops, spread, to_numpy

pytestmark = [spread, pytest.mark.usefixtures("either_platform")]


def small_batch(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(4, 5, 3)).astype("float32"), rng.random((4, 5)) < 0.8


def textbook_beam(logits, width):
    beam = {(): (0.0, -np.inf)}
    for frame in log_softmax(logits):
        heirs = collections.defaultdict(lambda: np.full(2, -np.inf))
        for prefix, (closed, running) in beam.items():
            both = np.logaddexp(closed, running)
            stay = both + frame[0], running + frame[prefix[-1]] if prefix else -np.inf
            heirs[prefix] = np.logaddexp(heirs[prefix], stay)
            for symbol in range(1, len(frame)):
                score = (closed if prefix[-1:] == (symbol,) else both) + frame[symbol]
                heirs[*prefix, symbol] = np.logaddexp(heirs[*prefix, symbol], [-np.inf, score])
        beam = dict(sorted(heirs.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    prefix, scores = next(iter(beam.items()))
    return prefix, np.logaddexp(*scores)


@pytest.mark.parametrize("width", [1, 3])
def test_label_zero_survives_when_the_blank_is_last(width):
    logits = peak([0, 0, 2, 0, 1], 3)
    labels, score = ctc_decode(logits, blank=-1, beam_width=width)
    assert to_numpy(labels).tolist() == [[0, 0, 1, -1, -1]]
    close(ctc_decode(ops.softmax(logits), -1, beam_width=width).log_probability, to_numpy(score))
    assert rows(ctc_decode(logits, -1, 3, width).labels) == [(0,)]
    assert rows(ctc_decode(logits, -1, 0, width).labels) == [()]


@once_a_framework
@hypothesis.given(st.integers(0, 2**32))
def test_greedy_takes_the_best_path_and_a_wide_beam_the_best_labelling(seed):
    logits, real = small_batch(seed)
    found = [all_paths(row[keep]) for row, keep in zip(logits, real, strict=True)]
    logits[~real] = np.nan

    labels, score = ctc_decode(masked(logits, real))
    best = [max(path for paths in each.values() for path in paths) for each in found]
    assert rows(labels) == [collapse(path) for _, path in best]
    close(score, [value for value, _ in best])

    labels, score = ctc_decode(masked(logits, real), beam_width=32)
    best = [max((total(paths), label) for label, paths in each.items()) for each in found]
    assert rows(labels) == [label for _, label in best]
    close(score, [value for value, _ in best])


@once_a_framework
@pytest.mark.parametrize(("classes", "width"), [(3, 3), (12, 4)])
def test_a_narrow_beam_is_the_textbook_search(classes, width):
    # With three classes, prefixes often leave the beam and come back.
    _, logits, real = random_batch(8, 60, classes, 1)
    labels, score = jit(lambda x, real: ctc_decode(masked(x, real), beam_width=width))(logits, real)
    expected = [textbook_beam(row[keep], width) for row, keep in zip(logits, real, strict=True)]
    assert rows(labels) == [label for label, _ in expected]
    close(score, [value for _, value in expected])


def test_ties_go_to_the_lowest_class():
    logits = np.zeros((1, 5, 3), "float32")
    logits[0, 1:, 1:] = logits[0, 0, 0] = -np.inf
    for width in 1, 3:
        assert rows(ctc_decode(logits, beam_width=width).labels) == [(1,)]


@pytest.mark.parametrize("width", [1, 32])
def test_nan_gives_no_plausible_reading(width):
    logits, _ = small_batch(0)
    logits[2, 1, 1] = np.nan
    labels, score = ctc_decode(logits, beam_width=width)
    assert np.isnan(to_numpy(score)).tolist() == [False, False, True, False]
    assert rows(labels)[2] == ()


def test_decoding_inside_a_model():
    inputs = keras.Input((None, 3))
    decode = keras.layers.Lambda(lambda x: ctc_decode(x, beam_width=2).labels, (None,))
    model = keras.Model(inputs, decode(inputs))
    assert rows(model.predict(peak([1, 1, 0, 1, 2], 3), verbose=0)) == [(1, 1, 2)]


def test_decoding_refuses_bad_settings_and_takes_an_empty_batch():
    with pytest.raises(SafeLayersError, match="beam_width=0"):
        ctc_decode(peak([1], 3), beam_width=0)
    with pytest.raises(SafeLayersError, match="input_length of 2"):
        ctc_decode(peak([1], 3), input_length=2)
    assert tuple(ctc_decode(np.zeros((0, 4, 3))).labels.shape) == (0, 4)


@once_a_framework
@hypothesis.given(st.integers(0, 2**32))
def test_alignment_is_the_best_path_of_its_label(seed):
    logits, real = small_batch(seed)
    labels, first, last = np.full((3, 4, 5), -1)
    paths, scores = np.full((4, 5), -1), []
    for row, keep in enumerate(real):
        found = all_paths(logits[row, keep], blank=2)
        label = list(found)[(seed + row) % len(found)]
        score, path = max(found[label])
        labels[row, : len(label)], paths[row, keep] = label, path
        scores.append(score)
        for step, frame in enumerate(np.flatnonzero(keep)):
            if path[step] != 2:
                place = len(collapse(path[: step + 1], 2)) - 1
                first[row, place] = frame if first[row, place] < 0 else first[row, place]
                last[row, place] = frame
    for chosen in np.arange(4), np.arange(32) % 4:  # a wide batch lies the other way round
        aligned = ctc_align(labels[chosen], masked(logits[chosen], real[chosen]), blank=-1)
        for actual, expected in zip(aligned, [paths, first, last, np.array(scores)], strict=True):
            close(actual, expected[chosen])


def test_alignment_of_a_label_that_does_not_fit():
    labels, logits = np.array([[1, 1], [1, 2]]), np.zeros((2, 2, 3), "float32")
    with pytest.raises(SafeLayersError, match="3 frames needed, 2 given"):
        ctc_align(labels, logits)
    aligned = jit(lambda y, x: ctc_align(y, x, infeasible="skip"))(labels, logits)
    close(aligned.path, [[-1, -1], [1, 2]])
    close(aligned.first, [[-1, -1], [0, 1]])
    close(aligned.log_probability, [-np.inf, -2 * np.log(3)])


@hypothesis.given(st.lists(st.text("0a é😀")))
def test_alphabet_round_trip(texts):
    alphabet = Alphabet("0a é😀")
    assert alphabet.decode(alphabet.encode(texts)) == texts


def test_alphabet_takes_texts_and_labels_as_users_hold_them():
    alphabet = Alphabet({"b", "a", "ab"})
    assert (alphabet.symbols, alphabet.num_classes) == (("a", "ab", "b"), 4)
    for texts in ["aab", "b"], np.array(["aab", "b"]), [b"aab", b"b"], [["a", "ab"], ["b"]]:
        assert alphabet.encode(texts).tolist() == [[1, 2], [3, -1]]
    assert alphabet.decode([[1, 0, 1], [3]]) == ["aa", "b"]
    assert alphabet.decode(ctc_decode(peak([1, 1, 0, 3], 4))) == ["ab"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Alphabet("aba"), "'a' 2 times"),
        (lambda: Alphabet(["", "a"]), "Leave the blank out"),
        (lambda: Alphabet("ab").encode(["a", "abc"]), "symbol 'c'.*text 1: 'abc'"),
        (lambda: Alphabet("ab").encode("ab"), r"encode\(\[text\]\)"),
        (lambda: Alphabet("ab").encode([np.nan]), "text 0: nan"),
        (lambda: Alphabet("ab").decode([1, 2]), r"decode\(\[row\]\)"),
        (lambda: Alphabet("ab").decode([[3]]), "label 3.*1 to 2"),
    ],
)
def test_alphabet_errors(misuse, message):
    with pytest.raises(SafeLayersError, match=message):
        misuse()


def test_a_beam_beyond_the_limit_is_refused_at_once():
    with pytest.raises(SafeLayersError, match="at most 4096"):
        ctc_decode(np.zeros((1, 5, 3)), beam_width=10**7)
