"""`linear_crossentropy` against the full logits in float64."""

import numpy as np
import pytest

from safelayers import AutoCrossentropy, SafeLayersError, SafeModel, linear_crossentropy
from safelayers.frameworks import native, to_tensor
from tests.ctc_reference import log_softmax, masked
from tests.support import XLA, close, jit, keras, ops, spread, to_numpy, value_and_grad

only_once = pytest.mark.only("torch")


def reference(labels, hidden, kernel, bias, real, smoothing=0.0):
    """The loss, and its gradients for the hidden states, the kernel and the bias."""
    hidden = np.where(real[..., None], hidden, 0).astype("float64")
    log_probs, classes = log_softmax(hidden @ kernel + bias), len(bias)
    targets = (1 - smoothing) * (labels[..., None] == np.arange(classes)) + smoothing / classes
    shares = real[..., None] / real.sum()
    slopes = shares * (np.exp(log_probs) - targets)
    flat = slopes.reshape(-1, classes)
    loss = -np.sum(shares * targets * np.where(targets > 0, log_probs, 0))
    return loss, slopes @ kernel.T, hidden.reshape(len(flat), -1).T @ flat, flat.sum(0)


def layer(positions, classes=1100):
    rng = np.random.default_rng(0)
    floats = (
        rng.normal(size=x).astype("float32") for x in [(*positions, 4), (4, classes), classes]
    )
    return rng.integers(classes, size=positions).astype("int32"), *floats


def with_gradients(labels, real, *inputs, scale=1.0, **options):
    def loss(inputs):
        hidden, *rest = inputs
        return [linear_crossentropy(labels, masked(hidden, real), *rest, **options)], None

    (value,), _, pull = native.vjp(loss, inputs)
    return value, *pull([scale * ops.ones_like(value)])


@spread
@pytest.mark.usefixtures("either_platform")
@pytest.mark.parametrize(
    ("positions", "smoothing", "dtype"),
    [((1, 263), 0.1, "float32"), ((3, 100), 0.0, "float16"), ((2, 3, 5), 0.0, "bfloat16")],
)
def test_value_and_gradients(positions, smoothing, dtype):
    labels, hidden, kernel, bias = layer(positions)
    hidden = to_numpy(ops.cast(ops.cast(hidden, dtype), "float32")).copy()
    unmasked = np.random.default_rng(1).random(positions) < 0.8
    labels[..., 1] = -100
    real = unmasked & (labels >= 0)
    bias[np.setdiff1d(np.arange(1100), labels)[0]] = 0 if smoothing else -np.inf
    expected = reference(labels, hidden, kernel, bias, real, smoothing)
    hidden[~real], labels[~unmasked] = np.nan, 9999
    options = {"scale": 1024.0, "ignore_class": -100, "label_smoothing": smoothing}
    step = jit(lambda *x: with_gradients(*x, **options))
    loss, of_hidden, *others = step(labels, unmasked, ops.cast(hidden, dtype), kernel, bias)
    close(loss, expected[0])
    assert dtype in str(of_hidden.dtype)
    close(ops.cast(of_hidden, "float32"), 1024 * expected[1], 1e-4 if dtype == "float32" else 1e-2)
    for actual, exact in zip(others, expected[2:], strict=True):
        close(actual / 1024, exact, 1e-6)


class Tied(SafeModel):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(7, 4, mask_zero=True)

    def call(self, tokens):
        return self.embedding(tokens)

    def compute_step(self, x, y, sample_weight, training):
        hidden = self(x)
        return linear_crossentropy(y, hidden, ops.transpose(self.embedding.embeddings)), None


@spread
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_tied_embedding_takes_the_true_step(policy):
    keras.mixed_precision.set_global_policy(policy)
    x, y = np.array([[1, 2, 3], [4, 0, 0]], "int32"), np.array([[2, 3, 6], [1, 9, 0]], "int32")
    table, model = layer((7,))[1].astype("float16").astype("float32"), Tied()
    model(x)
    model.set_weights([table])
    model.compile(keras.optimizers.SGD(1.0), jit_compile=XLA)
    loss, of_hidden, of_kernel, _ = reference(y, table[x], table.T, np.zeros(7), x > 0)
    close(model.fit(x, y, shuffle=False, verbose=0).history["loss"], [loss])
    np.subtract.at(table, x, of_hidden)
    close(model.get_weights()[0], table - of_kernel.T, 1e-5 if policy == "float32" else 1e-3)
    with pytest.raises(SafeLayersError, match=r"linear_crossentropy got the label 7.*7 outputs"):
        model.fit(x, y + 1, shuffle=False, verbose=0)


def test_a_layers_variables_train_and_a_lost_mask_is_a_fault():
    class Lossy(Tied):
        def call(self, tokens):
            return 2 * self.embedding(tokens)

        def compute_step(self, x, y, sample_weight, training):
            return linear_crossentropy(y, self(x), self.head.kernel, self.head.bias, 0), None

    x, model = np.array([[1, 2, 0]], "int32"), Lossy()
    model.head = keras.layers.Dense(7)
    model.head.build((None, 4))
    model.compile("sgd", jit_compile=XLA)
    model.fit(x, x, verbose=0)  # ignore_class leaves the padding out
    assert model.head.get_weights()[1].all()
    with pytest.raises(SafeLayersError, match="mask"):
        model.fit(x, x + 1, verbose=0)


@pytest.mark.only("jax")
def test_scratch_memory_does_not_grow_with_the_rows(monkeypatch):
    import jax

    # `tests/gpu_compile` has the same test for a GPU's larger chunks.
    monkeypatch.setattr(native, "by_platform", lambda on_cpu, _, *x: on_cpu(*x))

    def scratch(rows):
        step = jax.jit(jax.value_and_grad(linear_crossentropy, (1, 2, 3)))
        return step.lower(*layer((rows,), 4000)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 1.1 * scratch(2048) < 2048 * 4000 * 4 / 3


@pytest.mark.only("tensorflow")
def test_unknown_sizes_in_a_graph_that_is_differentiated_from_outside():
    import tensorflow as tf

    labels, hidden, kernel, bias = layer((2, 3), 5)
    specs = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], "int32")
    loss = tf.function(lambda x, y: linear_crossentropy(y, x, kernel, bias), specs)
    close(loss(hidden[:0], labels[:0]), 0)
    expected = reference(labels, hidden, kernel, bias, labels >= 0)
    for actual, exact in zip(value_and_grad(loss)(hidden, labels), expected, strict=False):
        close(actual, exact)


@only_once
def test_it_is_the_loss_of_the_full_logits_for_labels_as_users_hold_them():
    labels, hidden, kernel, _ = layer((2, 3), 5)
    for y in labels[..., None], labels.astype("uint8"), labels.astype("float16"), [[1, 2], [3]]:
        expected = AutoCrossentropy(from_logits=True)(y, hidden @ kernel)
        close(linear_crossentropy(y, hidden, kernel), to_numpy(expected))
    close(linear_crossentropy(labels[:0], hidden[:0], kernel), 0)
    close(linear_crossentropy(0 * labels, hidden, kernel, ignore_class=0), 0)
    expected = reference(labels, 1e6 * hidden, kernel, np.zeros(5), labels >= 0)
    loss, of_kernel = value_and_grad(lambda x: linear_crossentropy(labels, 1e6 * hidden, x))(kernel)
    close(loss, expected[0])
    close(of_kernel, expected[2])


@only_once
def test_second_derivatives_are_refused_on_torch():
    import torch

    labels, hidden, kernel, _ = layer((2,), 5)
    x = to_tensor(hidden).requires_grad_()
    (slope,) = torch.autograd.grad(linear_crossentropy(labels, x, kernel), x, create_graph=True)
    with pytest.raises(SafeLayersError, match="stop_gradient"):
        (slope**2).sum().backward()


@only_once
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1, 5]}, "label 5.*5 outputs"),
        ({"labels": [1, -100]}, "ignore_class=-100"),
        ({"labels": [1, 0.5]}, "whole numbers"),
        ({"labels": ["a", "b"]}, "text"),
        ({"labels": None}, "no labels"),
        ({"labels": np.eye(5)[:2]}, "one-hot"),
        ({"kernel": np.ones((5, 4))}, r"ops\.transpose"),
        ({"kernel": np.ones((3, 5))}, r"\(D, classes\)"),
        ({"kernel": np.ones((4, 1))}, "two or more classes"),
        ({"kernel": keras.layers.Dense(5)}, r"dense\.kernel"),
        ({"hidden": keras.Input((4,))}, "placeholder"),
        ({"bias": np.ones(4)}, r"bias of shape \(4,\)"),
        ({"ignore_class": [0, 1]}, "one integer"),
        ({"label_smoothing": 2}, "from 0 to 1"),
    ],
)
def test_faults_are_named(change, message):
    arguments = {"labels": [1, 2], "hidden": np.ones((2, 4)), "kernel": np.ones((4, 5))}
    with pytest.raises(SafeLayersError, match=message):
        linear_crossentropy(**arguments | change)


@spread
@pytest.mark.parametrize("shape", [(3,), (3, 50)])
def test_sample_weights(shape):
    labels, hidden, kernel, bias = layer((3, 50), 7)
    given = (np.arange(np.prod(shape)).reshape(shape) % 3 * 0.7).astype("float32")
    weights = np.broadcast_to(given.reshape(3, -1), labels.shape)
    real = np.arange(50) < np.array([[50], [20], [35]])
    # The gradients are linear in the weights, of which there are two besides 0.
    parts = [
        (w * np.sum(real & (weights == w)), real & (weights == w)) for w in np.unique(weights)[1:]
    ]
    terms = [[n * x for x in reference(labels, hidden, kernel, bias, part)] for n, part in parts]
    inputs = map(to_tensor, (hidden, kernel, bias))
    results = with_gradients(np.where(weights > 0, labels, -9), real, *inputs, sample_weight=given)
    for result, *expected in zip(results, *terms, strict=True):
        close(result, sum(expected) / np.sum(real & (weights > 0)))
