"""The n best and the lexicon, against a search over all paths."""

import collections
import itertools

import numpy as np
import pytest

from safelayers import Alphabet, SafeLayersError, ctc_decode
from safelayers.frameworks import to_tensor
from tests.ctc_reference import log_softmax, masked, peak, rows, tidy_paths, total
from tests.support import close, jit, spread, to_numpy

WORDS = [(1,), (1, 1), (1, 2, 2), (2, 1), (2, 1)]
only_once = pytest.mark.only("torch")  # for what is decided before anything is compiled


def allows(words, separator, label):
    if words is None or separator is None:
        return words is None or label in words
    cuts = [-1, *(n for n, symbol in enumerate(label) if symbol == separator), len(label)]
    return not label or all(label[a + 1 : b] in words for a, b in itertools.pairwise(cuts))


def with_free_separators(label, logits, separator):
    """The log-probability of all paths whose tidied labelling is `label`, by their last class."""
    now = {(0, 0): 0.0}  # The keys are how many symbols have been spelt, and the last class.
    for frame in log_softmax(logits):
        old, now = now, collections.defaultdict(lambda: -np.inf)
        for (spelt, last), score in old.items():
            is_free = spelt in (0, len(label)) or label[spelt - 1] == separator
            moves = {(spelt, 0), (spelt, last), (spelt, separator if is_free else 0)}
            moves |= {(spelt + 1, x) for x in label[spelt : spelt + 1] if x != last}
            for move in moves:
                now[move] = np.logaddexp(now[move], score + frame[move[1]])
    return np.logaddexp.reduce([score for (spelt, _), score in now.items() if spelt == len(label)])


def check_ranking(decoded, logits, real, words, separator, blank=0):
    for labels, scores, row, keep in zip(*map(to_numpy, decoded), logits, real, strict=True):
        found = tidy_paths(row[keep], separator, blank).items()
        ranked = [(total(paths), x) for x, paths in found if allows(words, separator, x)]
        ranked = sorted((pair for pair in ranked if pair[0] > -np.inf), reverse=True)
        ranked = (ranked + [(-np.inf, ())] * len(labels))[: len(labels)]
        assert rows(labels) == [label for _, label in ranked]
        close(scores, [score for score, _ in ranked])


@spread
@pytest.mark.parametrize(("words", "separator"), [(None, None), (WORDS, None), (WORDS, 3)])
@pytest.mark.usefixtures("either_platform")
def test_the_n_best_are_those_of_all_paths(words, separator):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(12, 5, 4)).astype("float32")
    real = rng.random((12, 5)) < np.linspace(0, 1.5, 12)[:, None]
    logits[-1, :, 1] = -np.inf
    options = {"beam_width": 160, "top_paths": 12, "lexicon": words, "separator": separator}
    decode = jit(lambda x, real: ctc_decode(masked(x, real), **options))
    decoded = decode(np.where(real[..., None], logits, np.float32(np.nan)), real)
    check_ranking(decoded, logits, real, words, separator)


@only_once
@pytest.mark.parametrize("seed", range(6))
def test_random_lexicons_with_the_blank_last(seed):
    rng = np.random.default_rng(seed)
    words = [tuple(rng.integers(2, size=rng.integers(5)).tolist()) for _ in range(4)]
    logits, real = rng.normal(size=(3, 5, 4)).astype("float32"), rng.random((3, 5)) < 0.9
    separator = 2 if seed % 2 else None
    decoded = ctc_decode(masked(logits, real), -1, None, 99, True, 9, words, separator)
    check_ranking(decoded, logits, real, [w for w in words if w or not separator], separator, 3)


@spread
@pytest.mark.parametrize(("classes", "width"), [(6, 1), (200, 3)])
@pytest.mark.usefixtures("either_platform")
def test_a_narrow_beam_ends_in_whole_words(classes, width):
    # With 200 classes, the start has more edges than a prefix tries.
    rng = np.random.default_rng(0)
    words = [tuple(rng.integers(2, classes, rng.integers(3, 7)).tolist()) for _ in range(300)]
    logits = rng.normal(size=(8, 16, classes)).astype("float32")
    label = (*words[7], 1, *words[250])
    path = [x for symbol, run in itertools.groupby(label) for x in [symbol, 0] * len([*run])]
    path = [x for n, x in enumerate(path) if x or path[n - 1 : n] == path[n + 1 : n + 2]]
    logits[0] += 20 * np.eye(classes)[path + [0] * (16 - len(path))]
    labels, scores = ctc_decode(logits, beam_width=width, lexicon=words, separator=1)
    assert rows(labels)[0] == label
    for found, score, row in zip(rows(labels), to_numpy(scores), logits, strict=True):
        assert allows(words, 1, found)
        assert -np.inf < score <= 1e-4 + with_free_separators(found, row, 1)


@only_once
@pytest.mark.parametrize(
    "lexicon",
    [
        [[1, 2], [2]],
        {(1, 2), (2,)},
        [np.array([1, 2]), np.array([2])],
        [np.array([1, 9, 2])[::2], to_tensor([2])],
        np.array([[1, 2], [2]], object),
        np.array([[1, 2], [2, 0]], "uint8"),
        to_tensor([[1.0, 2], [2, -1]]),
        Alphabet("ab").encode(["ab", "b"]),
        map(list, [(1, 2), (2,)]),
    ],
)
def test_lexicons_as_users_hold_them(lexicon):
    labels, _ = ctc_decode(peak([1, 2, 1], 3), beam_width=4, top_paths=3, lexicon=lexicon)
    assert Alphabet("ab").decode(labels) == [["ab", "b", ""]]


@only_once
def test_a_lexicon_that_was_edited_is_read_again():
    for lexicon in [[1]], np.array([[1]]):
        assert rows(ctc_decode(peak([1, 2], 3), lexicon=lexicon).labels) == [(1,)]
        lexicon[0][0] = 2
        assert rows(ctc_decode(peak([1, 2], 3), lexicon=lexicon).labels) == [(2,)]


@only_once
def test_no_rows_no_frames_and_nan():
    options = {"beam_width": 2, "top_paths": 2, "lexicon": [[1]], "separator": 2}
    assert tuple(ctc_decode(np.zeros((0, 4, 3)), **options).labels.shape) == (0, 2, 4)
    close(ctc_decode(np.zeros((1, 0, 3)), **options).log_probability, [[0, -np.inf]])
    labels, scores = ctc_decode(np.full((1, 2, 3), np.nan), from_logits=True, **options)
    close(labels, -1)
    close(scores, np.nan)


@only_once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_paths": 2}, "top_paths=2 and beam_width=1"),
        ({"top_paths": 0}, "top_paths=0"),
        ({"top_paths": 1.0}, "needs an integer"),
        ({"separator": 1}, "no lexicon"),
        ({"lexicon": []}, "empty lexicon"),
        ({"lexicon": ["12"]}, r"alphabet\.encode"),
        ({"lexicon": "words.txt"}, r"alphabet\.encode"),
        ({"lexicon": [1, 2]}, "a row of class ids for each word"),
        ({"lexicon": np.array([1, 2])}, "a row of class ids for each word"),
        ({"lexicon": [[1], [3]]}, "label 3 in word 1.*0 to 2"),
        ({"lexicon": [[0, 1]]}, "label 0 in word 0.*blank"),
        ({"lexicon": [[1.5]]}, "label 1.5"),
        ({"lexicon": [[1, 2, 1]], "separator": 2}, "which is the separator"),
        ({"lexicon": [[1]], "separator": 0}, "that class is the blank"),
        ({"lexicon": [[1]], "separator": " "}, r"alphabet\.index"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(SafeLayersError, match=message):
        ctc_decode(peak([1], 3), **options)


@pytest.mark.only("tensorflow", "jax")
def test_a_traced_lexicon_is_refused():
    with pytest.raises(SafeLayersError, match="traced"):
        jit(lambda x, words: ctc_decode(x, lexicon=words))(peak([1], 3), np.array([[1]]))
