"""How the alignment of long recordings grows, and what clips of many lengths cost to decode."""

import resource
import time

import numpy as np

from benchmarks.timing import table
from safelayers import Alphabet, ctc_align, ctc_decode, ctc_words

ALPHABET = Alphabet("abcdefghijklmnopqrstuvwxyz' ")
FRAMES_A_MINUTE = 3000  # This is wav2vec2's rate. Speech has about one symbol in three frames.


def speech(frames, rng):
    """Return a text, and noisy logits that spell it."""
    labels = rng.integers(1, ALPHABET.num_classes - 1, frames // 3)
    labels[5:-1:6] = ALPHABET.index(" ")
    logits = rng.standard_normal((1, frames, ALPHABET.num_classes), "float32")
    path = np.zeros(frames, int)
    path[: 3 * len(labels) : 3] = labels
    logits[0, range(frames), path] += 6
    return ALPHABET.decode([labels]), logits


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return f"{time.perf_counter() - start:.1f}"


def peak_memory():
    """Return the most memory that this process has held so far, in MB."""
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f}"


def growth():
    print(f"Alignment of one recording. The process begins with {peak_memory()} MB.\n")
    rows = []
    for minutes in 2, 10, 30, 60:
        texts, logits = speech(minutes * FRAMES_A_MINUTE, np.random.default_rng(0))
        labels = ALPHABET.encode(texts)
        times = (
            seconds_of(ctc_align, labels, logits),
            seconds_of(ctc_words, logits, ALPHABET, texts),
        )
        rows.append([minutes, f"{logits.shape[1]:,}", f"{labels.size:,}", *times, peak_memory()])
    table(["minutes", "frames", "symbols", "ctc_align, s", "ctc_words, s", "process, MB"], rows)


def clips():
    print("ctc_decode(beam_width=16) on 200 clips of 50 to 1,045 frames, one by one.\n")
    rng, seconds = np.random.default_rng(0), []
    batch = [speech(frames, rng)[1] for frames in range(50, 1050, 5)]
    for _ in range(2):
        start = time.perf_counter()
        for logits in batch:
            ALPHABET.decode(ctc_decode(logits, beam_width=16))
        seconds.append(f"{time.perf_counter() - start:.1f}")
    table(["first pass, with compilations, s", "second pass, s"], [seconds])


if __name__ == "__main__":
    growth()
    clips()
