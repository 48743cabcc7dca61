"""wav2vec2-base-960h on clips of Debian's asterisk-core-sounds-en-wav, by Allison Smith.

The references are the model's own loss and tokenizer, jiwer, and a float64 Viterbi.
"""

import gzip
import re
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import scipy.io.wavfile
import torch
import transformers

from examples import subtitles
from safelayers import (
    Alphabet,
    CharacterErrorRate,
    CTCDecoder,
    WordErrorRate,
    ctc_align,
    ctc_decode,
    ctc_loss,
    ctc_words,
)
from tests.ctc_reference import viterbi
from tests.support import close, to_numpy

SOUNDS = Path("/usr/share/asterisk/sounds/en")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(subtitles.MODEL)


@pytest.fixture(scope="module")
def alphabet(tokenizer):
    return Alphabet.from_vocab(tokenizer.get_vocab())


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCTC.from_pretrained(subtitles.MODEL)


@pytest.fixture(scope="module")
def texts():
    """The first 20 transcripts of 7 to 20 words with no digits, by the path of their clip."""
    lines = gzip.decompress(TRANSCRIPTS.read_bytes()).decode().splitlines()
    found = [re.fullmatch(r"([\w-]+): ([A-Za-z' ,.]+)", line) for line in lines]
    pairs = [(SOUNDS / f"{x[1]}.wav", subtitles.as_spelt_by_model(x[2])) for x in found if x]
    return dict([(path, text) for path, text in pairs if 7 <= len(text.split()) <= 20][:20])


@pytest.fixture(scope="module")
def clips(model, texts):
    return [(subtitles.predict(model, subtitles.read_audio(path)), texts[path]) for path in texts]


def test_the_loss_is_the_models_own(model, tokenizer, alphabet, texts):
    path, text = next(iter(texts.items()))
    labels = torch.tensor([tokenizer(text).input_ids + [-100] * 3])
    assert alphabet.encode([text]).tolist() == labels[:, :-3].tolist()
    with torch.no_grad():
        own = model(torch.from_numpy(subtitles.read_audio(path))[None], labels=labels)
    close(ctc_loss(labels.numpy(), own.logits.numpy(), alphabet.blank), [own.loss.item()], 1e-4)


def test_text_and_frames_are_the_tokenizers(clips, tokenizer, alphabet):
    for logits, _ in clips:
        own = tokenizer.decode(logits[0].argmax(-1), output_word_offsets=True)
        offsets = [(x["word"], x["start_offset"], x["end_offset"] - 1) for x in own.word_offsets]
        assert alphabet.decode(CTCDecoder(alphabet)(logits)) == [own.text]
        for given in None, [own.text]:
            assert [word[:3] for word in ctc_words(logits, alphabet, given)[0]] == offsets


def test_error_rates_are_jiwers(clips, tokenizer, alphabet):
    by_symbol = CharacterErrorRate(separator=alphabet.separator)
    by_word = WordErrorRate(alphabet.separator)
    for logits, text in clips:
        for metric in by_symbol, by_word:
            metric.update_state(alphabet.encode([text]), logits)
    pairs = [text for _, text in clips], [tokenizer.decode(x[0].argmax(-1)) for x, _ in clips]
    close(by_symbol.result(), jiwer.cer(*pairs))
    close(by_word.result(), jiwer.wer(*pairs))


def test_a_lexicon_lowers_the_word_error_rate(clips, alphabet):
    truths = [text for _, text in clips]
    decoder = CTCDecoder(alphabet, 16, lexicon=sorted(set(" ".join(truths).split())))
    best_path = [alphabet.decode(ctc_decode(logits))[0] for logits, _ in clips]
    with_lexicon = [alphabet.decode(decoder(logits))[0] for logits, _ in clips]
    rates = jiwer.wer(truths, best_path), jiwer.wer(truths, with_lexicon)
    print(rates)
    assert rates[1] < rates[0]
    for truth, plain, found in zip(truths, best_path, with_lexicon, strict=True):
        assert found == truth or plain != truth


def test_ten_minutes_align_as_in_the_textbook(clips, alphabet):
    repeats = -(-30_000 // sum(logits.shape[1] for logits, _ in clips))
    logits = np.concatenate([logits for logits, _ in clips] * repeats, axis=1)
    text = " ".join([text for _, text in clips] * repeats)
    labels = alphabet.encode([text])
    aligned = ctc_align(labels, logits)
    score, path = viterbi(labels[0], logits[0])
    assert to_numpy(aligned.path)[0].tolist() == path.tolist()
    close(aligned.log_probability, [score])
    assert [word.text for word in ctc_words(logits, alphabet, [text])[0]] == text.split()


def test_the_example_writes_subtitles(texts, tmp_path, monkeypatch, capsys):
    samples = np.concatenate([scipy.io.wavfile.read(path)[1] for path in texts])
    scipy.io.wavfile.write(tmp_path / "talk.wav", 8000, np.stack([samples, samples], axis=1))
    words = " ".join(texts.values()).split()
    (tmp_path / "talk.txt").write_text("\n".join(texts.values()).lower())
    unigrams = [f"{np.log10(words.count(x) / len(words))}\t{x}\t0" for x in sorted(set(words))]
    unigrams += ["-9\t<unk>\t0", "-99\t<s>\t0", "-1\t</s>\t0"]
    (tmp_path / "talk.arpa").write_text(
        f"\\data\\\nngram 1={len(unigrams)}\nngram 2=1\n\n\\1-grams:\n"
        + "\n".join(unigrams)
        + f"\n\n\\2-grams:\n-0.1\t<s> {words[0]}\n\n\\end\\\n"
    )
    monkeypatch.chdir(tmp_path)
    options = "--lexicon talk.txt --reference talk.txt --language-model talk.arpa"
    monkeypatch.setattr(sys, "argv", ["subtitles.py", "talk.wav", *options.split()])
    subtitles.main()
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[-1].split()[-1]) < float(lines[-2].split()[-1])

    monkeypatch.setattr(sys, "argv", ["subtitles.py", "talk.wav", "--text", "talk.txt"])
    subtitles.main()
    cues = [cue.split("\n") for cue in (tmp_path / "talk.srt").read_text().strip().split("\n\n")]
    assert [(int(number), text) for number, _, text in cues] == list(enumerate(words, 1))
    fields = np.array([re.findall(r"\d+", times) for _, times, _ in cues], int)
    seconds = fields.reshape(-1, 4) @ [3600, 60, 1, 1e-3]
    assert (np.diff(seconds) > 0).all()
    assert len(samples) / 8000 - 1 < seconds[-1] <= len(samples) / 8000
