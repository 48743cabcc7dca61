"""Subtitles for a WAV file of English speech, from the pretrained wav2vec2-base-960h.

    python examples/subtitles.py talk.wav                        # writes talk.srt
    python examples/subtitles.py talk.wav --text talk.txt        # times a transcript that you have
    python examples/subtitles.py talk.wav --lexicon words.txt --reference talk.txt

Each word is one subtitle, unless you pass --words-per-cue. It needs `pip install ".[pretrained]"`,
and downloads 380 MB of weights from Hugging Face.
"""

import argparse
import math
import re
from pathlib import Path

import jiwer
import keras
import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
import transformers

from safelayers import Alphabet, CTCDecoder, ctc_decode, ctc_words

MODEL = "facebook/wav2vec2-base-960h"
RATE, HOP = 16_000, 320  # The model takes this many samples a second, and this many a frame.
WINDOW, OVERLAP = 1000, 100  # Long audio goes through it in windows, which are counted in frames.


def read_audio(path):
    """Return the samples of a WAV file as the model expects them: mono, 16 kHz and normalised."""
    rate, samples = scipy.io.wavfile.read(path)
    samples = samples.reshape(len(samples), -1).astype("float64").mean(axis=1)
    samples = scipy.signal.resample_poly(samples - samples.mean(), RATE, rate)
    return (samples / math.sqrt(samples.var() + 1e-7)).astype("float32")


def predict(model, samples):
    """Return `(1, frames, classes)` logits. The edges of each window only serve as context."""
    samples, parts = np.pad(samples, (0, max(2 * HOP - len(samples), 0))), []
    for first in range(0, len(samples) // HOP, WINDOW):
        start = max(first - OVERLAP, 0)
        window = samples[start * HOP : (first + WINDOW + OVERLAP) * HOP]
        with torch.no_grad():
            logits = model(torch.from_numpy(window)[None]).logits.numpy()
        parts.append(logits[:, first - start :][:, :WINDOW])
    return np.concatenate(parts, axis=1)


def as_spelt_by_model(text):
    """The model knows capitals and the apostrophe. A digit stays, so that it is refused by name."""
    return " ".join(
        re.findall(r"[\w']+", text.upper().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    )


def read_with_lexicon(logits, alphabet, words, arpa=None):
    """Return the likeliest text of these words. An n-gram model, if given, ranks the best again."""
    decoder = CTCDecoder(alphabet, 16, top_paths=8, lexicon=words, return_log_probability=True)
    labels, scores = decoder(logits)
    texts, scores = alphabet.decode(labels)[0], keras.ops.convert_to_numpy(scores)[0]
    if arpa is not None:
        scores = scores + 0.5 * np.array(language_model_scores(texts, words, arpa))
    return texts[np.argmax(scores)]


def language_model_scores(texts, words, arpa):
    """Return the log-probability of each text, by KenLM. It needs `pip install flashlight-text`."""
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    numbers = Dictionary([*words, "<unk>"])
    model, totals = KenLM(str(arpa), numbers), []
    for text in texts:
        state, total = model.start(False), 0.0
        for word in text.split():
            state, score = model.score(state, numbers.get_index(word))
            total += score
        totals.append((total + model.finish(state)[1]) * math.log(10))  # KenLM counts in base 10.
    return totals


def as_srt(words, words_per_cue):
    def time(frame):
        seconds, milliseconds = divmod(frame * HOP * 1000 // RATE, 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{milliseconds:03}"

    cues = [words[n : n + words_per_cue] for n in range(0, len(words), words_per_cue)]
    return "".join(
        f"{number}\n{time(cue[0].first)} --> {time(cue[-1].last + 1)}\n"
        f"{' '.join(word.text for word in cue)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("audio", type=Path, help="a WAV file")
    parser.add_argument("output", type=Path, nargs="?", help="the SRT file to write")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", type=Path, help="a file with the transcript, to be aligned")
    source.add_argument("--lexicon", type=Path, help="a file with the words that may occur")
    parser.add_argument("--language-model", type=Path, help="an ARPA file in capitals, for KenLM")
    parser.add_argument("--reference", type=Path, help="a file with the true text, to score by")
    parser.add_argument("--words-per-cue", type=int, default=1)
    options = parser.parse_args()
    if options.language_model and not options.lexicon:
        parser.error("--language-model needs --lexicon")
    if options.words_per_cue < 1:
        parser.error("--words-per-cue must be 1 or more")

    def read(path):
        return as_spelt_by_model(path.read_text("utf-8-sig"))

    samples = read_audio(options.audio)
    alphabet = Alphabet.from_vocab(transformers.AutoTokenizer.from_pretrained(MODEL).get_vocab())
    logits = predict(transformers.AutoModelForCTC.from_pretrained(MODEL), samples)

    texts = None
    if options.text:
        texts = [read(options.text)]
    elif options.lexicon:
        lexicon = sorted(set(read(options.lexicon).split()))
        texts = [read_with_lexicon(logits, alphabet, lexicon, options.language_model)]
    (words,) = ctc_words(logits, alphabet, texts)
    output = options.output or options.audio.with_suffix(".srt")
    output.write_text(as_srt(words, options.words_per_cue), "utf-8")
    print(f"Wrote {len(words)} words to {output}")

    if options.reference:
        (best_path,) = alphabet.decode(ctc_decode(logits, alphabet.blank))
        subtitles, truth = " ".join(word.text for word in words), read(options.reference)
        print(f"Word error rate of the best path: {jiwer.wer(truth, best_path):.3f}")
        print(f"Word error rate of the subtitles: {jiwer.wer(truth, subtitles):.3f}")


if __name__ == "__main__":
    main()
