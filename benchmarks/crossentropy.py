"""AutoCrossentropy's value and gradient, with all checks on, against stock Keras and optax."""

import jax
import keras
import numpy as np
import optax

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import AutoCrossentropy

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf


def on_jax(loss, labels, logits):
    labels, logits = jax.device_put((labels, logits))
    step = jax.jit(jax.value_and_grad(loss, 1)).lower(labels, logits).compile()
    memory = step.memory_analysis()
    run = lambda: jax.block_until_ready(step(labels, logits))  # noqa: E731
    return run, memory.temp_size_in_bytes + memory.output_size_in_bytes


def on_tensorflow(loss, labels, logits):
    @tf.function(jit_compile=True)
    def step(labels, logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = loss(labels, logits)
        return value, tape.gradient(value, logits)

    labels, logits = tf.constant(labels), tf.constant(logits)
    return lambda: step(labels, logits)[0].numpy(), None


def main():
    rows = []
    for shape in (2048, 32000), (8192, 1000), (262144, 21), (256, 10):
        rng = np.random.default_rng(0)
        logits = rng.standard_normal(shape, "float32")
        labels = rng.integers(shape[1], size=shape[0]).astype("int32")
        weights = rng.uniform(0.5, 2, shape[1])
        losses = {
            "stock": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            # Behind a model the head says so; bare logits have no history.
            "ours": AutoCrossentropy(from_logits=True),
            "ours, smoothed and weighted": AutoCrossentropy(None, True, None, weights, 0.1),
            "ours, told nothing": AutoCrossentropy(),
        }
        prepare = on_tensorflow if ON_TENSORFLOW else on_jax
        peers = {name: prepare(loss, labels, logits) for name, loss in losses.items()}
        peers["optax"] = on_jax(
            lambda y, z: optax.softmax_cross_entropy_with_integer_labels(z, y).mean(),
            labels,
            logits,
        )
        seconds = in_turns(
            {name: run for name, (run, _) in peers.items()}, 7 if logits.size > 10**7 else 31
        )
        for name, (_, memory) in peers.items():
            rows.append(
                [
                    "{} x {}".format(*shape),
                    name,
                    f"{np.median(seconds[name]) * 1e3:.1f}",
                    f"{paired_ratio(seconds['stock'], seconds[name]):.2f}",
                    f"{paired_ratio(seconds['optax'], seconds[name]):.2f}",
                    "" if memory is None else f"{memory / logits.nbytes:.2f}",
                ]
            )
    header = ["Logits", "Loss", "ms", "Speed / stock", "Speed / optax", "Peak memory / logits"]
    table(header, rows)


if __name__ == "__main__":
    main()
