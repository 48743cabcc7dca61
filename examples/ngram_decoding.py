"""Two ways to add an n-gram language model to a CTC model, with flashlight-text's KenLM.

Rank our n best again with it, or hand our log-probabilities to flashlight's own search, which
consults it at every word. Needs `pip install flashlight-text`.
"""

import math
import tempfile
from pathlib import Path

import keras
import numpy as np
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from safelayers import Alphabet, ctc_decode

ALPHABET = Alphabet("abcdefghijklmnopqrstuvwxyz ")
SPACE = ALPHABET.index(" ")
WORDS = ["the", "cat", "sat", "set", "on", "mat", "met"]
WEIGHT = 0.8  # of the language model; tune it on held-out data
# KenLM's `lmplz` makes such a file from a corpus.
ARPA = """\\data\\
ngram 1=10
ngram 2=7

\\1-grams:
-3\t<unk>\t0
-99\t<s>\t-1
-1\t</s>\t0
-0.6\tthe\t-1
-1\tcat\t-1
-1\tsat\t-1
-1\tset\t-1
-1\ton\t-1
-1\tmat\t-1
-1\tmet\t-1

\\2-grams:
-0.1\t<s> the
-0.4\tthe cat
-0.4\tthe mat
-0.1\tcat sat
-0.1\tsat on
-0.1\ton the
-0.1\tmat </s>

\\end\\
"""


def make_logits(text):
    """In place of `model.predict`: frames in which each vowel is a close call."""
    logits = np.zeros((1, 2 * len(text), ALPHABET.num_classes), "float32")
    logits[0, 1::2, 0] = 10
    for frame, symbol in zip(logits[0, ::2], text, strict=True):
        frame[ALPHABET.index(symbol)] = 10
        frame[ALPHABET.index("a")] += 9.5 * (symbol == "e")
    return logits


def load_language_model():
    """The model, and the numbers by which it knows the words."""
    numbers = Dictionary([*WORDS, "<unk>"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "words.arpa").write_text(ARPA)
        return KenLM(str(Path(folder, "words.arpa")), numbers), numbers


def rank_again(logits, model, numbers):
    def log_probability(text):
        state, total = model.start(False), 0.0
        for word in text.split():
            state, score = model.score(state, numbers.get_index(word))
            total += score
        return (total + model.finish(state)[1]) * math.log(10)  # KenLM counts in base 10

    lexicon = ALPHABET.encode(WORDS)
    best = ctc_decode(logits, beam_width=16, top_paths=8, lexicon=lexicon, separator=SPACE)
    scores = keras.ops.convert_to_numpy(best.log_probability)
    return [
        texts[np.argmax(row + WEIGHT * np.array([log_probability(text) for text in texts]))]
        for texts, row in zip(ALPHABET.decode(best), scores, strict=True)
    ]


def search_with(logits, model, numbers):
    trie = flashlight.Trie(ALPHABET.num_classes, SPACE)
    for word in WORDS:
        number, spelling = numbers.get_index(word), ALPHABET.encode([word + " "])[0].tolist()
        trie.insert(spelling, number, model.score(model.start(False), number)[1])
    trie.smear(flashlight.SmearingMode.MAX)
    options = flashlight.LexiconDecoderOptions(
        beam_size=16,
        beam_size_token=ALPHABET.num_classes,
        beam_threshold=50,
        lm_weight=WEIGHT * math.log(10),
        word_score=0,
        unk_score=-math.inf,
        sil_score=0,
        log_add=True,
        criterion_type=flashlight.CriterionType.CTC,
    )
    unknown = numbers.get_index("<unk>")
    search = flashlight.LexiconDecoder(options, trie, model, SPACE, 0, unknown, [], False)
    # There a word ends with its space, so each row gets one more frame that holds a space.
    space = np.where(np.arange(ALPHABET.num_classes) == SPACE, 0, -1e4)
    texts = []
    for row in keras.ops.convert_to_numpy(keras.ops.log_softmax(logits)):
        row = np.ascontiguousarray([*row, space], "float32")  # it reads the memory as it lies
        words = search.decode(row.ctypes.data, *row.shape)[0].words
        texts.append(" ".join(numbers.get_entry(word) for word in words if word >= 0))
    return texts


def main():
    logits, language_model = make_logits("the cat set on the met"), load_language_model()
    print("Alone:", *ALPHABET.decode(ctc_decode(logits, beam_width=16)))
    print("Our n best, ranked again:", *rank_again(logits, *language_model))
    print("flashlight's search:", *search_with(logits, *language_model))


if __name__ == "__main__":
    main()
