"""Words with their frames, and the alignment of long recordings."""

import itertools
import tracemalloc

import numpy as np
import pytest

from safelayers import Alphabet, CTCDecoder, SafeLayersError, ctc_align, ctc_decode, ctc_words
from safelayers.ctc import alignment, decoding
from tests.ctc_reference import (
    collapse,
    log_softmax,
    masked,
    peak,
    random_batch,
    rows,
    tidy_paths,
    viterbi,
)
from tests.support import CONFIGURATION, close, jit, once, ops, spread, to_numpy, to_tensor

TOKENS = ["a", "|", "<pad>", "b"]
ALPHABET = Alphabet.from_vocab(TOKENS)


def words_of(path, logits, frames):
    """The words along a path of ALPHABET's classes, read one frame at a time."""
    probabilities, found = np.exp(log_softmax(logits))[range(len(path)), path], []
    for is_gap, run in itertools.groupby(range(len(path)), lambda t: path[t] == 1):
        run = list(run)
        if spoken := [t for t in run if path[t] != 2 and not is_gap]:
            text = "".join(TOKENS[x] for x in collapse([path[t] for t in run], 2))
            found.append(
                (text, frames[spoken[0]], frames[spoken[-1]], probabilities[spoken].mean())
            )
    return found


def same(found, expected):
    assert [word[:3] for word in found] == [word[:3] for word in expected]
    close([word[3] for word in found], [word[3] for word in expected])


@spread
def test_words_are_those_of_the_best_of_all_paths():
    rng = np.random.default_rng(0)
    logits, real = 2 * rng.normal(size=(12, 7, 4)).astype("float32"), rng.random((12, 7)) < 0.9
    texts = ["a b", "ab", "", "aa", " b  a ", "b\na"] * 2
    real[1], real[2] = [0, 1, 0, 1, 0, 0, 0], False
    given = masked(np.where(real[..., None], logits, np.float32(np.nan)), real)
    results = zip(ctc_words(given, ALPHABET), ctc_words(given, ALPHABET, texts), strict=True)
    for (read, aligned), row, keep, text in zip(results, logits, real, texts, strict=True):
        row, frames = row[keep], np.flatnonzero(keep)
        same(read, words_of(row.argmax(-1), row, frames))
        label = tuple(map(TOKENS.index, "|".join(text.split())))
        same(aligned, words_of(list(max(tidy_paths(row, 1, 2)[label])[1]), row, frames))


@once
def test_the_last_word_does_not_take_the_frames_of_a_final_separator():
    logits = peak([1, 0, 3, 2, 2, 1, 1, 2], 4)
    logits[0, 5:7, 3] = 2
    for texts in None, ["ab"]:
        assert [word[:3] for word in ctc_words(logits, ALPHABET, texts)[0]] == [("ab", 1, 2)]


@spread
def test_outputs_as_users_hold_them():
    logits = peak([0, 0, 1, 3, 2, 0], 4)
    probabilities = np.exp(log_softmax(logits))
    forms = [logits.tolist(), logits.astype("float16"), to_tensor(logits), probabilities]
    for form in *forms, np.log(probabilities), ops.softmax(logits):
        (found,) = ctc_words(form, ALPHABET, np.array(["a b"]), input_length=[[5]])
        same(found, words_of([0, 0, 1, 3, 2], logits[0, :5], range(5)))
        assert [*map(type, found[0])] == [str, int, int, float]
    assert ctc_words(np.zeros((0, 3, 4)), ALPHABET, []) == []
    assert ctc_words(np.zeros((1, 0, 4)), ALPHABET, [""]) == [[]]


@once
def test_special_tokens_and_alphabets_with_no_separator():
    special = Alphabet.from_vocab(["<pad>", "a", "|", "<unk>"])
    (found,) = ctc_words(peak([3, 1, 3, 1, 3, 2, 3], 4), special)
    assert [word[:3] for word in found] == [("aa", 1, 3)]
    for texts in None, ["ab"]:
        assert ctc_words(peak([0, 1, 0, 2], 3), Alphabet("ab"), texts)[0][0][:3] == ("ab", 1, 3)


@once
@pytest.mark.parametrize(
    ("logits", "alphabet", "texts", "message"),
    [
        (peak([0], 4), TOKENS, None, "from_vocab"),
        (peak([0], 3), Alphabet([" the", "s"]), None, "word pieces"),
        (peak([0], 4), Alphabet.from_vocab([*TOKENS, "<s>"]), ["<s>"], "'<s>' in text 0"),
        (peak([0], 5), ALPHABET, None, r"frames, 4\)"),
        (peak([0], 4)[0], ALPHABET, None, r"logits\[None\]"),
        (peak([0], 4), ALPHABET, "a", r"texts=\[text\]"),
        (peak([0], 4), ALPHABET, ["a", "b"], "2 texts for a batch of 1"),
        (peak([0, 0], 4), ALPHABET, ["aa"], "3 frames needed, 2 given"),
        (peak([0], 4), ALPHABET, ["A"], r"text\.lower\(\)"),
        (peak([0, 1], 4) * [[1], [np.nan]], ALPHABET, None, "NaN or inf in frame 1 of sample 0"),
        (peak([0], 4) - [0, 0, 0, np.inf], ALPHABET, ["b"], "probability of exactly 0"),
        (np.full((1, 2, 4), [0.1, 0.2, 0.2, 0.1]), ALPHABET, None, "from_logits"),
        (np.full((1, 400_000, 4), 2.0), ALPHABET, ["ab" * 70_000], "limit is 5e"),
    ],
)
def test_faults_are_named(logits, alphabet, texts, message):
    with pytest.raises(SafeLayersError, match=message):
        ctc_words(logits, alphabet, texts)


@pytest.mark.only("tensorflow", "jax")
def test_what_a_trace_cannot_do_is_refused():
    with pytest.raises(SafeLayersError, match="traced"):
        jit(lambda x: ctc_words(x, ALPHABET))(peak([0], 4))
    with pytest.raises(SafeLayersError, match="Call it on the predictions"):
        jit(ctc_align)(np.ones((1, 9000), "int32"), np.zeros((1, 30_000, 3), "float32"))


@spread
@pytest.mark.parametrize(("frames", "width"), [(5000, 900), (2600, 1700)])
def test_a_long_alignment_is_the_textbooks(frames, width):
    labels, logits, real = random_batch(2, frames, 6, width, scale=3)
    real[1, 100:120] = False
    aligned = ctc_align(labels, masked(logits, real))
    path, first, last, scores = map(to_numpy, aligned)
    for n, keep in enumerate(real):
        label = labels[n][labels[n] >= 0]
        score, classes = viterbi(label, logits[n, keep])
        assert path[n, keep].tolist() == classes.tolist()
        assert (path[n, ~keep] == -1).all()
        close(scores[n], score)
        runs = itertools.groupby(np.flatnonzero(keep), path[n].__getitem__)
        runs = [list(run) for symbol, run in runs if symbol]
        assert rows([first[n], last[n]]) == [tuple(run[end] for run in runs) for end in (0, -1)]


@once
def test_the_host_and_the_device_break_ties_and_fail_alike(monkeypatch):
    labels, logits, real = random_batch(40, 50, 3, 30)
    logits = logits.round()
    logits[0, 3], logits[1, :, 1], labels[2], real[3] = np.nan, -np.inf, -1, False
    # These frames have probabilities whose logarithms add up alike in float32 and in float64.
    logits[4:] = 0
    arguments = {"infeasible": "skip", "from_logits": True}
    on_device = ctc_align(labels, masked(logits, real), **arguments)
    monkeypatch.setattr(alignment, "_HOST_CELLS", 0)
    on_host = ctc_align(labels, masked(logits, real), **arguments)
    assert 0 < np.isfinite(to_numpy(on_host.log_probability)).sum() < 38
    for found, expected in zip(on_host, on_device, strict=True):
        close(found, to_numpy(expected))


@once
def test_memory_is_far_below_a_byte_for_each_frame_and_label():
    labels, logits, _ = random_batch(1, 12_000, 8, 4000)
    tracemalloc.start()
    ctc_align(labels, logits)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12_000 * 4000 / 4


@pytest.mark.only("tensorflow", "jax")
def test_clips_of_many_lengths_share_a_few_compilations(monkeypatch):
    compiled, shifted = [], decoding.shifted
    if CONFIGURATION == "jax":  # It would compile each eager operation too.
        import jax._src.compiler as compiler

        compile_once = compiler.compile_or_get_cached
        counted = lambda *x, **y: compiled.append(1) or compile_once(*x, **y)  # noqa: E731
        monkeypatch.setattr(compiler, "compile_or_get_cached", counted)
    else:
        monkeypatch.setattr(decoding, "shifted", lambda x: compiled.append(1) or shifted(x))
    rng, alphabet = np.random.default_rng(0), Alphabet("ab ")
    decoder = CTCDecoder(alphabet, beam_width=3, blank=2)
    for length in range(40, 240):
        path = rng.integers(4, size=length)
        logits = 3 * peak(path, 4)
        forms = [logits, logits.astype("float64"), to_tensor(logits), np.exp(log_softmax(logits))]
        given = forms[length % 4 if CONFIGURATION == "jax" else 0]
        assert rows(ctc_decode(given, beam_width=3).labels) == [collapse(path)]
        assert rows(decoder(logits)) == [tuple(x + (x < 2) for x in collapse(path, 2))]
        ctc_words(given, alphabet)
    assert 0 < len(compiled) <= 2 * 3  # Each of two searches has 64, 128 and 256 frames.
