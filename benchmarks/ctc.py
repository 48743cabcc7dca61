"""CTC against its peers: the loss with its gradient, its growth, beam search and a lexicon.

On JAX and torch the peers are those that need no TensorFlow, so this also runs on a GPU machine
without it. Name parts to run only those: `python -m benchmarks.ctc speed growth beam lexicon`.
"""

import functools
import importlib.util
import statistics
import sys
import time

import numpy as np
import torch

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import ctc_decode, ctc_loss
from safelayers.frameworks import FRAMEWORK, ops, to_numpy

SMALL = (32, 50, 37, 8)
LARGE = [
    (32, 320, 80, 60),
    (16, 800, 32, 150),
    (16, 250, 1024, 50),
    (64, 128, 100, 30),
    (8, 1000, 29, 200),
]
LARGE_ALPHABETS = [(16, 200, 2000, 40), (8, 100, 8000, 20)]
SHAPES = [SMALL, *LARGE, *LARGE_ALPHABETS]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
if importlib.util.find_spec("jax"):
    import jax


def make_batch(batch, frames, classes, width):
    """Logits, labels padded with the blank, and both lengths. Only the first row is full."""
    rng = np.random.default_rng(0)
    label_length = np.linspace(width, width // 2, batch).astype("int32")
    input_length = np.linspace(frames, 0.7 * frames, batch).astype("int32")
    labels = rng.integers(1, classes, (batch, width)) * (np.arange(width) < label_length[:, None])
    logits = rng.standard_normal((batch, frames, classes), "float32")
    return logits, labels.astype("int32"), label_length, input_length


def on_jax(loss, data):
    step = jax.jit(jax.value_and_grad(lambda *arrays: loss(*arrays).sum()))
    arrays = jax.device_put(data)
    return lambda: jax.block_until_ready(step(*arrays))[1]


def on_tensorflow(loss, data, xla=True):
    @tf.function(jit_compile=xla)
    def step(logits, *rest):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = tf.reduce_sum(loss(logits, *rest))
        return value, tape.gradient(value, logits)

    tensors = [tf.constant(x) for x in data]

    def run():
        value, gradient = step(*tensors)
        value.numpy()
        return gradient

    return run


def on_torch(loss, data, dtype=torch.float32):
    logits, *rest = (torch.tensor(x, device=DEVICE) for x in data)
    logits = logits.to(dtype).requires_grad_()

    def run():
        (gradient,) = torch.autograd.grad(loss(logits, *rest).sum(), logits)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return gradient

    return run


on_backend = {"jax": on_jax, "tensorflow": on_tensorflow, "torch": on_torch}[FRAMEWORK]


def ours(logits, labels, label_length, input_length):
    # A bare tensor has no Dense behind it to show that it holds logits, as a model's output has.
    return ctc_loss(labels, logits, 0, label_length, input_length, from_logits=True)


def told_nothing(logits, labels, label_length, input_length):
    return ctc_loss(labels, logits, 0, label_length, input_length)


def stock(logits, labels, label_length, input_length):
    return ops.ctc_loss(labels, logits, label_length, input_length)


def optax_loss(logits, labels, label_length, input_length):
    import optax

    def padding(x, length):
        return (jax.numpy.arange(x.shape[1]) >= length[:, None]).astype("float32")

    return optax.ctc_loss(
        logits, padding(logits, input_length), labels, padding(labels, label_length)
    )


def torch_loss(logits, labels, label_length, input_length):
    log_probs = logits.log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(
        log_probs, labels.long(), input_length, label_length, reduction="none"
    )


def sparse_kernel(logits, labels, label_length, input_length):
    return tf.nn.ctc_loss(
        tf.sparse.from_dense(labels), logits, None, input_length, False, blank_index=0
    )


def peers(data):
    found = {"torch": on_torch(torch_loss, data)}
    if FRAMEWORK == "jax":  # on TensorFlow it is thirty times slower, and would take minutes
        found["Keras"] = on_backend(stock, data)
    if FRAMEWORK != "torch":
        found["optax"] = on_jax(optax_loss, data)
    if FRAMEWORK == "tensorflow":
        found["TF sparse"] = on_tensorflow(sparse_kernel, data, xla=False)
    return found


def speed():
    print(f"Loss and gradient on {FRAMEWORK} ({DEVICE}): each peer's time over ours.\n")
    rows, leads = [], []
    for shape in SHAPES:
        data = make_batch(*shape)
        others = peers(data)
        runs = {"ours": on_backend(ours, data), **others}
        runs["ours, told nothing"] = on_backend(told_nothing, data)
        if FRAMEWORK == "tensorflow":
            runs["ours, no jit_compile"] = on_tensorflow(ours, data, xla=False)
        seconds = in_turns(runs, rounds=41 if shape == SMALL else 7)
        own = seconds.pop("ours")
        leads.append(min(paired_ratio(seconds[name], own) for name in others))
        exact = on_torch(torch_loss, data, torch.float64)().cpu().numpy()
        error = np.abs(to_numpy(runs["ours"]()) - exact).max()
        ratios = [
            f"{x:.2f}" for x in [*(paired_ratio(s, own) for s in seconds.values()), leads[-1]]
        ]
        rows.append([shape, f"{np.median(own) * 1e3:.2f}", *ratios, f"{error:.0e}"])
    table(["(B, T, C, L)", "ours, ms", *seconds, "fastest peer", "gradient's error"], rows)
    mean = statistics.geometric_mean(leads[1 : 1 + len(LARGE)])
    print(f"Geometric mean over the fastest peer, {len(LARGE)} large shapes: {mean:.2f}\n")


def scratch_bytes(data):
    """What the step allocates beside its inputs and its gradient."""
    if FRAMEWORK == "jax":
        step = jax.jit(jax.grad(lambda *arrays: ours(*arrays).sum()))
        return step.lower(*data).compile().memory_analysis().temp_size_in_bytes
    return None


def growth():
    print("Growth of the loss and gradient.\n")
    rows = []
    for shape in [(16, 800, 32, 150), (16, 8000, 32, 150), (4, 100, 5000, 20), (4, 100, 50000, 20)]:
        batch, frames, classes, width = shape
        data = make_batch(*shape)
        seconds = np.median(in_turns({"ours": on_backend(ours, data)}, rounds=3)["ours"])
        cells, scratch = batch * frames * (width + classes), scratch_bytes(data)
        memory = [] if scratch is None else [f"{scratch / 1e6:.0f}", f"{scratch / cells:.1f}"]
        rows.append([shape, f"{seconds * 1e3:.1f}", f"{seconds / cells * 1e9:.1f}", *memory])
    header = ["(B, T, C, L)", "ms", "ns per B·T·(L + C)", "scratch, MB", "bytes per B·T·(L + C)"]
    table(header[: len(rows[0])], rows)


def staged(decode, *tensors):
    def run(*tensors):  # tf.function would take a partial's lexicon for 50,000 arguments
        return decode(*tensors)[0]

    if FRAMEWORK != "torch":
        run = (jax.jit if FRAMEWORK == "jax" else tf.function)(run)
    return lambda: to_numpy(run(*tensors))


def beam():
    print("Beam search: the time of keras.ops.ctc_decode over ours.\n")
    rows = []
    for shape, width in [((8, 50, 37, 8), 10), ((2, 50, 37, 8), 30)]:
        logits, _, _, lengths = map(ops.convert_to_tensor, make_batch(*shape))
        logits = 3 * logits
        theirs = functools.partial(ops.ctc_decode, strategy="beam_search", beam_width=width)

        def own(logits, lengths, width=width):
            return ctc_decode(logits, 0, lengths, width, from_logits=True)

        runs = {"ours": staged(own, logits, lengths), "Keras": staged(theirs, logits, lengths)}
        seconds = in_turns(runs, rounds=3)
        ratio, own_seconds = (
            paired_ratio(seconds["Keras"], seconds["ours"]),
            np.median(seconds["ours"]),
        )
        rows.append([shape[:3], width, f"{own_seconds * 1e3:.1f}", f"{ratio:.2f}"])
    table(["(B, T, C)", "beam width", "ours, ms", "Keras"], rows)


def lexicon():
    print("A lexicon of 50,000 words with a separator: its time over the plain beam's.\n")
    rows, rng = [], np.random.default_rng(0)
    for shape, width in [((16, 200, 29, 1), 8), ((16, 200, 29, 1), 32), ((8, 100, 1000, 1), 16)]:
        logits = ops.convert_to_tensor(3 * make_batch(*shape)[0])
        words = [rng.integers(2, shape[2], n).tolist() for n in rng.integers(3, 11, 50000)]
        plain = functools.partial(ctc_decode, beam_width=width, from_logits=True)
        with_words = functools.partial(plain, lexicon=words, separator=1)
        start = time.perf_counter()
        with_words(logits)
        first = time.perf_counter() - start
        runs = {
            "plain": staged(plain, logits),
            "compiled": staged(with_words, logits),
            "eager": lambda decode=with_words, x=logits: to_numpy(decode(x).labels),
        }
        own, *others = in_turns(runs, rounds=3 if FRAMEWORK == "torch" else 7).values()
        ratios = [f"{paired_ratio(seconds, own):.2f}" for seconds in others]
        rows.append([shape[:3], width, f"{np.median(own) * 1e3:.1f}", *ratios, f"{first:.1f}"])
    table(
        ["(B, T, C)", "beam width", "plain, ms", "compiled", "called eagerly", "first call, s"],
        rows,
    )


if __name__ == "__main__":
    parts = {"speed": speed, "growth": growth, "beam": beam, "lexicon": lexicon}
    for name in sys.argv[1:] or parts:
        parts[name]()
