"""`linear_crossentropy`, with its three gradients, against the full logits with optax."""

import jax
import keras
import numpy as np
import optax

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import linear_crossentropy

ROWS, DEPTH, CLASSES = 2048, 256, 32000
BACKEND = keras.backend.backend()


def make_layer(rows):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((rows, DEPTH), "float32")
    kernel = rng.standard_normal((DEPTH, CLASSES), "float32") / 16
    return rng.integers(CLASSES, size=rows).astype("int32"), hidden, kernel, 0 * kernel[0]


def full_logits(labels, hidden, kernel, bias):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel + bias, labels).mean()


def compiled(loss, data):
    return jax.jit(jax.value_and_grad(loss, (1, 2, 3))).lower(*data).compile()


def on_jax(loss, data):
    step, arrays = compiled(loss, data), jax.device_put(data)
    return lambda: jax.block_until_ready(step(*arrays))


def on_tensorflow(loss, data):
    import tensorflow as tf

    @tf.function(jit_compile=True)
    def step(labels, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = loss(labels, *inputs)
        return value, tape.gradient(value, inputs)

    tensors = [tf.constant(x) for x in data]
    return lambda: step(*tensors)[0].numpy()


def on_torch(loss, data):
    import torch

    labels, *inputs = map(keras.ops.convert_to_tensor, data)
    inputs = [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(loss(labels, *inputs), inputs)[2][0].item()


def main():
    data = make_layer(ROWS)
    prepare = {"jax": on_jax, "tensorflow": on_tensorflow, "torch": on_torch}[BACKEND]
    runs = {"ours": prepare(linear_crossentropy, data), "optax": on_jax(full_logits, data)}
    seconds = in_turns(runs, 7)
    times = [f"{np.median(x) * 1e3:.0f}" for x in seconds.values()]
    ratio = paired_ratio(seconds["optax"], seconds["ours"])
    row = [f"{ROWS} x {DEPTH} x {CLASSES}", *times, f"{ratio:.2f}"]
    table(["Rows x depth x classes", "Ours, ms", "optax, ms", "Speed / optax"], [row])
    if BACKEND == "jax":
        rows = []
        for count in ROWS, 4 * ROWS, 16 * ROWS:
            steps = (compiled(f, make_layer(count)) for f in (linear_crossentropy, full_logits))
            sizes = (step.memory_analysis().temp_size_in_bytes / 1e6 for step in steps)
            rows.append([count, *(f"{size:.0f}" for size in sizes)])
        table(["Rows", "Our scratch, MB", "optax's, MB"], rows)


if __name__ == "__main__":
    main()
