"""The vocabulary of a pretrained model, its padding, and its habit of ending in a separator."""

import collections
import json

import numpy as np
import pytest

from safelayers import (
    Alphabet,
    CharacterErrorRate,
    CTCDecoder,
    CTCLoss,
    SafeLayersError,
    SafeModel,
    check,
    ctc_align,
    ctc_decode,
    ctc_loss,
    dense_to_sparse,
)
from tests.ctc_reference import alpha_beta, collapse, edit_distance, peak, random_batch, rows
from tests.support import XLA, close, jit, keras, once, spread, to_numpy

FIRST = {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5, "B": 6, "'": 7}
LAST = ["A", "|", "B", "'", "[UNK]", "[PAD]"]
INSIDE = ["A", "B", "<pad>", "|", "'"]
VOCABULARIES = [(FIRST, "<pad>"), (LAST, "[PAD]"), (INSIDE, "<pad>")]


def spoken(frames, vocab, blank):
    """Logits with one of these characters in each frame, where "_" is the blank."""
    tokens = list(vocab)
    return peak([tokens.index(blank if x == "_" else x) for x in frames], len(tokens))


@once
@pytest.mark.parametrize(("vocab", "blank"), VOCABULARIES)
def test_a_vocabulary_keeps_its_ids(vocab, blank):
    alphabet, tokens = Alphabet.from_vocab(vocab, blank), list(vocab)
    assert (alphabet.blank, alphabet.separator) == (tokens.index(blank), tokens.index("|"))
    assert (alphabet.num_classes, alphabet.index(" ")) == (len(tokens), tokens.index("|"))
    assert alphabet.encode(["AB A'"]).tolist() == [[*map(tokens.index, "AB|A'")]]
    logits = spoken("|AA_A|B'|_", vocab, blank)
    assert alphabet.decode(ctc_decode(logits, alphabet.blank)) == ["AA B'"]
    copy = Alphabet.from_config(json.loads(json.dumps(alphabet.get_config())))
    assert copy == alphabet == eval(repr(alphabet)) != Alphabet("AB' ")


@once
def test_vocabularies_as_users_hold_them():
    forms = [
        dict(sorted(FIRST.items())),
        {token: np.int64(number) for token, number in FIRST.items()},
        dict(enumerate(FIRST)),
        np.array(list(FIRST)),
        iter(FIRST),
    ]
    assert {Alphabet.from_vocab(form) for form in forms} == {Alphabet.from_vocab(FIRST, 0, 4)}


@once
def test_special_tokens_stay_out_of_the_text():
    labels = [[1, 5, 3, 6, 4, 0, 2, -100]]
    assert Alphabet.from_vocab(FIRST).decode(labels) == ["AB"]
    assert Alphabet.from_vocab(FIRST, special=["<s>", "</s>"]).decode(labels) == ["A<unk>B"]
    assert Alphabet.from_vocab(FIRST, separator=None).decode(labels) == ["AB|"]


@once
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Alphabet(FIRST), r"from_vocab\(vocab, blank='<pad>'\)"),
        (lambda: Alphabet(LAST), r"from_vocab\(vocab, blank='\[PAD\]'\)"),
        (lambda: Alphabet({"a": 0, "b": 1}), "a dict of ids.*from_vocab"),
        (lambda: CTCDecoder(FIRST), "from_vocab"),
        (lambda: Alphabet.from_vocab(LAST), r"blank='<pad>'.*'\[PAD\]'"),
        (lambda: Alphabet.from_vocab(["<pad>", "a"]), "separator=None"),
        (lambda: Alphabet.from_vocab(FIRST, "|"), "both the blank and the separator"),
        (lambda: Alphabet.from_vocab(" ab'", -1, " "), "needs a dict"),
        (lambda: Alphabet.from_vocab([*" ab'"], -1, " "), r"\[\*vocab, "),
        (lambda: Alphabet.from_config(["a", "a"]), "2 times"),
        (lambda: Alphabet.from_vocab(FIRST, 8), "blank=8"),
        (lambda: Alphabet.from_vocab({"<pad>": 0, "|": 2}), "none has the id 1"),
        (lambda: Alphabet.from_vocab({"eng": FIRST}), "each language"),
        (lambda: Alphabet.from_vocab("vocab.json"), "get_vocab"),
        (lambda: Alphabet.from_vocab(set(FIRST)), "in the order of their ids"),
        (lambda: Alphabet.from_vocab([*FIRST, "A"]), "'A' 2 times"),
        (lambda: Alphabet.from_vocab([*FIRST, "|A"]), "word pieces"),
        (lambda: Alphabet.from_vocab(FIRST).encode(["ab"]), r"text\.upper\(\)"),
        (lambda: Alphabet.from_vocab(FIRST).encode([["<pad>"]]), "'<pad>', which is not"),
        (lambda: CTCDecoder(Alphabet.from_vocab(FIRST), blank=-1), "has the blank at 0"),
        (lambda: CTCDecoder(Alphabet.from_vocab(FIRST))(peak([1], 7)), r"frames, 8\)"),
        (lambda: CTCDecoder(Alphabet.from_vocab(FIRST), lexicon=["A B"]), "separator=False"),
        (lambda: CharacterErrorRate(separator="|"), r"alphabet\.index"),
        (lambda: ctc_decode([np.zeros((2, 3)), np.zeros((4, 3))]), "unequal lengths"),
    ],
)
def test_faults_are_named(misuse, message):
    with pytest.raises(SafeLayersError, match=message):
        misuse()


@once
def test_dicts_that_hold_no_other_ids_are_still_symbols():
    assert Alphabet({"a": 1, "b": 2}) == Alphabet(collections.Counter("aab")) == Alphabet("ab")


@spread
@pytest.mark.parametrize(("vocab", "blank"), VOCABULARIES)
def test_a_saved_decoder_takes_the_blank_and_the_separator(vocab, blank, tmp_path):
    alphabet, logits = Alphabet.from_vocab(vocab, blank), keras.Input((None, len(vocab)))
    decoders = [
        CTCDecoder(alphabet),
        CTCDecoder(alphabet, 4, lexicon=["AB", "B", "A'"]),
        CTCDecoder(alphabet, 4, lexicon=["AB B", "B"], separator=False),
    ]
    keras.Model(logits, [x(logits) for x in decoders]).save(tmp_path / "reader.keras")
    model = keras.models.load_model(tmp_path / "reader.keras")
    assert [layer.alphabet for layer in model.layers[1:]] == [alphabet] * 3
    found = model.predict(spoken("_|AB|_|B_|_", vocab, blank), verbose=0)
    assert [alphabet.decode(labels) for labels in found] == [["AB  B"], ["AB B"], ["AB B"]]


@once
def test_a_model_may_lack_the_special_tokens_that_end_its_vocabulary():
    alphabet = Alphabet.from_vocab([*LAST, "<s>", "</s>"], "[PAD]")
    assert alphabet.decode(CTCDecoder(alphabet)(spoken("A|B_", LAST, "[PAD]"))) == ["A B"]


@once
def test_the_n_best_are_distinct_in_the_narrowest_beam():
    decoder = CTCDecoder(Alphabet.from_vocab(FIRST), 2, 2, ["AB", "AA"])
    logits = spoken("A_B__", FIRST, "<pad>")
    logits[0, 3:, FIRST["|"]] = 5
    assert decoder.alphabet.decode(decoder(logits)) == [["AB", "AA"]]


@spread
def test_any_negative_label_is_padding():
    labels, logits, _ = random_batch(4, 12, 5, 4)
    padded = np.where(labels < 0, [-100, -2, -100, -7], labels).astype("int32")
    expected = [alpha_beta(row[row > 0], z)[0] for row, z in zip(labels, logits, strict=True)]
    close(jit(ctc_loss)(padded, logits), expected)
    close(ctc_loss(padded, logits), expected)
    assert rows(ctc_align(padded, logits).first) == rows(ctc_align(labels, logits).first)
    close(CharacterErrorRate()(padded, logits), to_numpy(CharacterErrorRate()(labels, logits)))
    assert Alphabet("abcd").decode(padded) == Alphabet("abcd").decode(labels)
    assert rows(ctc_decode(logits, lexicon=padded)[0]) == rows(
        ctc_decode(logits, lexicon=labels)[0]
    )


@once
def test_check_and_fit_take_negative_padding():
    frames = keras.Input((6, 2))
    model = SafeModel(frames, keras.layers.Dense(3)(frames))
    model.compile("adam", CTCLoss(), jit_compile=XLA)
    x, y = np.random.default_rng(0).normal(size=(8, 6, 2)), np.array([[1, 2, *[-100] * 5]] * 8)
    assert "ctc_targets" not in [finding.code for finding in check(model, x, y).findings]
    assert np.isfinite(model.fit(x, y, verbose=0).history["loss"][0])


@pytest.mark.needs_tensorflow
@pytest.mark.only("tensorflow")
def test_sparse_labels_drop_negative_padding():
    assert dense_to_sparse([[0, 1, -100], [2, -100, -1]]).values.numpy().tolist() == [0, 1, 2]


@spread
def test_the_character_error_rate_strips_separators_at_the_ends():
    alphabet = Alphabet("ab ")
    labels, logits, _ = random_batch(32, 9, 4, 6)
    labels[0], logits[1] = [3, 3, -1, -1, -1, -1], peak([3, 0, 3] * 3, 4)
    readings = alphabet.decode([collapse(row.argmax(-1)) for row in logits])
    truths, readings = ([x.strip() for x in xs] for xs in (alphabet.decode(labels), readings))
    expected = sum(map(edit_distance, truths, readings)) / sum(map(len, truths))
    metric = CharacterErrorRate.from_config(CharacterErrorRate(separator=3).get_config())
    close(metric(labels, logits), expected)
    assert abs(CharacterErrorRate()(labels, logits) - expected) > 0.01
