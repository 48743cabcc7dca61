"""Logits that XLA may fuse with what follows. The rest of the suite turns that fusion off."""

import os

os.environ["XLA_FLAGS"] = ""

import numpy as np

import safelayers as sl
from tests.ctc_reference import batch_alpha_beta, random_batch
from tests.references import ids, normal, softmax, sparse_terms
from tests.support import close, jit, keras, ops, to_numpy, value_and_grad

layers = keras.layers
# Each ends in a product, a quotient or a mean. The first axis of `z` holds three sets of logits.
ENDINGS = [
    lambda xp, z: z[0] / 0.07,
    lambda xp, z: xp.mean(z, 0),
    lambda xp, z: 30 * xp.tanh(z[0] / 30),
    lambda xp, z: z[0] * 1.4e8,
    lambda xp, z: z[0] * 1.4e11 + z[1] * 1e9,
]


def crossentropy():
    z, y = normal(3, 64, 7), ids(7, 64)
    loss, accuracy = sl.AutoCrossentropy(from_logits=True), sl.AutoAccuracy(from_logits=True)

    def everything(z, y):
        losses = (lambda z, t=t: loss(t, z) for t in (y, ops.one_hot(y, 7)))
        return [[value_and_grad(f)(end(ops, z)) for end in ENDINGS] for f in losses]

    for results in jit(everything)(z, y):
        for end, (value, gradient) in zip(ENDINGS, results, strict=True):
            logits = end(np, z.astype("float64"))
            close(value, sparse_terms(y, logits).mean())
            close(gradient, (softmax(logits) - np.eye(7)[y]) / 64)
    close(accuracy(y, ENDINGS[3](np, z)), np.mean(z[0].argmax(-1) == y))


def pooled_head():
    for activation in "linear", "softmax":
        x, y, inputs = normal(16, 7, 7, 2), ids(10, 16), keras.Input((7, 7, 2))
        logits = layers.GlobalAveragePooling2D()(layers.Conv2D(10, 1)(inputs))
        expected = sparse_terms(y, to_numpy(keras.Model(inputs, logits)(x))).mean()
        model = sl.SafeModel(inputs, layers.Activation(activation)(logits))
        model.compile("sgd", sl.AutoCrossentropy(), jit_compile=True)
        close(model.train_on_batch(x, y), expected)


def ctc():
    labels, z, _ = random_batch(4, 12, 5, 3)
    real = np.ones(z.shape[:2], bool)

    def everything(z, labels, scale):
        def total(logits):
            return ops.sum(sl.ctc_loss(labels, logits, from_logits=True))

        decoded = [sl.ctc_decode(z * scale, beam_width=w, from_logits=True) for w in (1, 3)]
        aligned = sl.ctc_align(labels, z * scale, from_logits=True)
        return value_and_grad(total)(z * scale), decoded, aligned.log_probability

    run, z = jit(everything), z.astype("float32")
    # So far apart, one path is all that counts, and float64 would lose its gradient to rounding.
    loss, gradient = batch_alpha_beta(labels, z.astype("float64") * 1e5, real)
    for scale in np.float32(1.4e8), np.float32(1.4e11):
        (value, slope), decoded, aligned = run(z, labels, scale)
        close(to_numpy(value) / scale, loss.sum() / 1e5)
        close(-to_numpy(aligned) / scale, loss / 1e5)
        close(slope, gradient)
        for read, log_probability in decoded:
            close(log_probability, np.zeros(4))
            for row, path in zip(to_numpy(read), z.argmax(-1), strict=True):
                spelt = path[(path != 0) & (path != np.r_[0, path[:-1]])]
                assert row[row >= 0].tolist() == spelt.tolist()


crossentropy()
pooled_head()
ctc()
