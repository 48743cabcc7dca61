"""AutoCrossentropy and AutoAccuracy, called on their own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelayers import AutoAccuracy, AutoCrossentropy, SafeLayersError
from safelayers.frameworks import set_mask, to_tensor
from tests.references import binary_terms, ids, normal, sigmoid, softmax, sparse_terms
from tests.support import CONFIGURATION, close, jit, keras, ops, spread, to_numpy, value_and_grad

pytestmark = spread


def masked(x, mask):
    x = to_tensor(x)
    set_mask(x, to_tensor(mask))
    return x


@pytest.mark.parametrize(("label", "expected"), [(0, 0.2413), (1, 3.2413)])
def test_logits_need_no_flag(label, expected):
    close(AutoCrossentropy()([label], [[2, -1, 0.5]]), expected, 1e-4)
    close(AutoCrossentropy()(label, [2, -1, 0.5]), expected, 1e-4)


@pytest.mark.parametrize("shape", [(23, 7), (4, 4), (4, 4, 4), (1, 3), (2, 3, 2, 5)])
@pytest.mark.parametrize("form", ["ids", "column", "one-hot"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_every_form_of_class_labels(shape, form, probabilities):
    z, y = normal(*shape) * 3, ids(shape[-1], *shape[:-1])
    labels = {"ids": y, "column": y[..., None], "one-hot": np.eye(shape[-1])[y]}[form]
    output = softmax(z) if probabilities else z
    close(AutoCrossentropy(reduction="none")(labels, output), sparse_terms(y, z))
    close(AutoAccuracy()(labels, output), np.mean(z.argmax(-1) == y))


@pytest.mark.parametrize("labels", [(5,), (5, 1)])
@pytest.mark.parametrize("output", [(5,), (5, 1)])
def test_every_form_of_binary_labels(labels, output):
    y, z = ids(2, 5), normal(5) * 3
    for values in z, sigmoid(z):
        loss = AutoCrossentropy(reduction="none")(y.reshape(labels), values.reshape(output))
        close(loss, binary_terms(y, z))


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "uint16", "uint64", "int64", "float16", "float64", object]
)
def test_labels_of_any_dtype(dtype):
    y, z = np.array([1, 0, 1]), normal(3, 2)
    close(AutoCrossentropy(ignore_class=-1)(y.astype(dtype), z), sparse_terms(y, z).mean())
    close(AutoCrossentropy()(y.astype(dtype), z[:, :1] * 9), binary_terms(y, z[:, 0] * 9).mean())


def test_ragged_rows_of_labels_are_padded():
    z = normal(2, 3, 4)
    expected = np.mean([*sparse_terms([1, 2, 0], z[0]), *sparse_terms([3], z[1, :1])])
    close(AutoCrossentropy()([[1, 2, 0], [3]], z), expected)


@pytest.mark.only("tensorflow", "tf_keras")
def test_ragged_tensor_of_labels():
    import tensorflow as tf

    z = normal(2, 3, 4)
    expected = np.mean([*sparse_terms([1, 2], z[0, :2]), *sparse_terms([3], z[1, :1])])
    close(AutoCrossentropy()(tf.ragged.constant([[1, 2], [3]]), z), expected)


@given(
    task=st.sampled_from(["sparse", "categorical", "multilabel", "binary"]),
    smoothing=st.sampled_from([0.0, 0.2]),
    weights=st.sampled_from([None, (3,), (3, 3)]),
    reduction=st.sampled_from(["sum_over_batch_size", "sum", "none"]),
    seed=st.integers(0, 99),
)
def test_options_together_with_nan_in_the_padding(task, smoothing, weights, reduction, seed):
    table = np.array([0.5, 2.0, 3.0])
    z, mask = normal(3, 3, 3, seed=seed) * 4, ids(3, 3, 3, seed=seed + 1) > 0
    if task == "sparse":
        y = ids(3, 3, 3, seed=seed)
        terms = table[y] * sparse_terms(y, z, smoothing)
    elif task == "categorical":
        y = softmax(normal(3, 3, 3, seed=seed + 2))
        terms = sum(
            y[..., c] * table[c] * sparse_terms(np.full((3, 3), c), z, smoothing) for c in range(3)
        )
    elif task == "multilabel":
        y = sigmoid(normal(3, 3, 3, seed=seed + 2))
        terms = (table * binary_terms(y, z, smoothing)).mean(-1)
    else:
        y, z, table = ids(2, 3, 3, seed=seed), z[..., :1], table[:2]
        terms = table[y] * binary_terms(y, z[..., 0], smoothing)
    if weights:
        weights = np.abs(normal(*weights, seed=seed))
        terms = terms * weights.reshape(3, -1)
    terms = terms * mask
    expected = {"none": terms, "sum": terms.sum()}.get(reduction, terms.sum() / max(mask.sum(), 1))
    y = y.astype("float32")
    y[~mask], z[~mask] = np.nan, np.nan
    loss = AutoCrossentropy(task, True, None, table, smoothing, reduction=reduction)
    close(loss(y, masked(z, mask), weights), expected)
    _, gradient = value_and_grad(lambda z: ops.sum(loss(y, masked(z, mask), weights)))(z)
    assert np.isfinite(to_numpy(gradient)).all()
    assert not to_numpy(gradient)[~mask].any()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [3, 40, 50_000])
def test_gradient_under_xla(classes, smoothing):
    z, y = normal(4, classes) * 5, np.array([classes - 1, 0, -1, 1], "int32")
    z[2] = np.inf
    loss = AutoCrossentropy(ignore_class=-1, label_smoothing=smoothing, from_logits=True)
    value, gradient = jit(value_and_grad(lambda z, y: loss(y, z)))(z, y)
    z[2] = 0
    targets = (np.arange(classes) == y[:, None]) * (1 - smoothing) + smoothing / classes
    log_p = z - np.logaddexp.reduce(z.astype("float64"), -1, keepdims=True)
    close(value, -(targets * log_p)[y >= 0].sum() / 3)
    close(gradient, (np.exp(log_p) - targets) * (y >= 0)[:, None] / 3)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_class_ruled_out_by_minus_infinity(one_hot):
    z = np.array([[1.0, -np.inf, 0.0]], "float32")
    value, gradient = value_and_grad(
        lambda z: AutoCrossentropy()([[1, 0, 0]] if one_hot else [0], z)
    )(z)
    close(value, np.logaddexp(0, -1))
    close(gradient, softmax(z) - [1, 0, 0])


def test_zero_rows_are_padding_in_sequences():
    y, z = ids(7, 77, 100), normal(77, 100, 7)
    real = np.arange(100) < ids(100, 77, seed=1)[:, None]
    one_hot = np.eye(7)[y] * real[..., None]
    close(AutoCrossentropy()(one_hot, z), sparse_terms(y, z)[real].mean())
    close(AutoAccuracy()(one_hot, z), (z.argmax(-1) == y)[real].mean())


@pytest.mark.parametrize(("labels", "expected"), [([0, 0, 0, 1], 3.570), ([0, 2, 0, 0], 1.099)])
@pytest.mark.parametrize("weights", [{0: 1, 1: 10, 2: 1}, {1: 10}, [1, 10, 1]])
def test_class_weights_for_each_step(labels, expected, weights):
    close(AutoCrossentropy(class_weight=weights)([labels], np.zeros((1, 4, 3))), expected, 1e-3)


@pytest.mark.parametrize("one_hot", [False, True])
def test_classes_first(one_hot):
    y, z = ids(3, 2, 3, 3), normal(2, 3, 3, 3)
    labels = np.moveaxis(np.eye(3)[y], -1, 1) if one_hot else y
    for output in z, softmax(z):
        output = np.moveaxis(output, -1, 1)
        close(AutoCrossentropy(axis=1)(labels, output), sparse_terms(y, z).mean())
        close(AutoAccuracy(axis=1)(labels, output), (z.argmax(-1) == y).mean())


def test_ignored_class_in_every_task():
    z = normal(3, 3) * 4
    expected = sparse_terms([1, 2], z[1:]).mean()
    close(AutoCrossentropy(ignore_class=0)([0, 1, 2], z), expected)
    close(AutoCrossentropy(ignore_class=0)(np.eye(3), z), expected)
    close(AutoCrossentropy(ignore_class=-1)([[-1] * 3, [0, 1, 0], [0, 0, 1]], z), expected)
    y = np.array([[1, -1, 0], [-1, -1, -1], [0, 1, 1]])
    close(AutoCrossentropy("multilabel", ignore_class=-1)(y, z), binary_terms(y, z)[y >= 0].mean())


def test_a_weight_of_zero_excuses_a_label():
    z = normal(2, 3)
    expected = sparse_terms([1], z[:1]).sum() / 2
    close(AutoCrossentropy()([[0, 1, 0], [0, 0, 0]], z, [1, 0]), expected)
    close(AutoCrossentropy()([1, -1], z, [1, 0]), expected)


@pytest.mark.parametrize("batch", [0, 2])
def test_nothing_to_score_gives_zero(batch):
    y, z = np.full((batch, 3), -1, "int32"), np.full((batch, 3, 4), np.nan, "float32")
    loss = AutoCrossentropy(ignore_class=-1)
    close(loss(y, z), 0)
    close(jit(loss)(y, z), 0)
    close(AutoAccuracy(ignore_class=-1)(y, z), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    z = ops.cast(normal(3, 5000) * 8, dtype)
    y, exact = np.array([4999, 2049, 257]), to_numpy(ops.cast(z, "float32"))
    expected = np.logaddexp.reduce(exact.astype("float64"), -1) - exact[range(3), y]
    close(AutoCrossentropy()(y, z), expected.mean())
    with pytest.raises(SafeLayersError, match=f"ids in {dtype}, which rounds"):
        AutoCrossentropy()(ops.cast(y, dtype), z)


@pytest.mark.parametrize(
    ("metric", "y", "output", "expected"),
    [
        ({}, [1, 1, 0, 1], [0.2, 0.4, -1, 2], 1.0),
        ({}, [1, 1, 0, 1], [0.2, 0.6, 0.1, 0.9], 0.75),
        ({"task": "multilabel"}, [[1, 1, 0], [0, 1, 1]], [[0.8, 0.9, 0.1], [0.1, 0.8, 0.9]], 1.0),
        ({"task": "multilabel"}, [[1, 1, 0, 0]], [[3, -1, -1, -1]], 0.75),
        ({"ignore_class": 255}, [0, 2, 255, 255], np.eye(3)[[0, 2, 1, 1]], 1.0),
    ],
)
def test_accuracy(metric, y, output, expected):
    close(AutoAccuracy(**metric)(y, output), expected)


def test_accuracy_pools_positions_over_batches_and_resets():
    metric = AutoAccuracy(ignore_class=-1)
    metric.update_state([[0, 0, 0]], np.eye(2)[[[0, 0, 0]]])
    metric.update_state([[0, -1, -1]], np.eye(2)[[[1, 0, 0]]], sample_weight=[2])
    close(metric.result(), 3 / 5)
    metric.reset_state()
    close(metric.result(), 0)


def test_nan_outputs_give_no_plausible_accuracy():
    assert np.isnan(to_numpy(AutoAccuracy(from_logits=True)([0], [[np.nan, 1.0]])))


def test_sigmoid_outside_any_model_makes_it_multilabel():
    z, y = normal(2, 3), [[1, 1, 0], [0, 1, 1]]
    output = keras.activations.sigmoid(to_tensor(z))
    close(AutoCrossentropy()(y, output), binary_terms(y, z).mean())


FAULTS = [
    ([1, 2, 3], (3, 3), r"label 3, but the model has 3 outputs.*1-based.*y = y - 1"),
    ([0, 7, 1], (3, 3), "label 7.*at least 8 units"),
    ([0, -1, 1], (3, 3), "ignore_class=-1"),
    ([0, -100, 1], (3, 3), "ignore_class=-100"),
    ([0, 255, 1], (3, 3), "ignore_class=255"),
    ([0, 2**32, 1], (3, 3), "but the model has 3 outputs"),
    ([0, 1.5, 1], (3, 3), "label 1.5.*whole numbers"),
    ([0, np.nan, 1], (3, 3), "label nan"),
    ([[1, 1, 0]], (1, 3), 'sums to 2.*task="multilabel"'),
    ([[0, 0, 0]], (1, 3), "all zeros.*1-based"),
    ([[2, -1, 0]], (1, 3), r"label 2.*\[0, 1\]"),
    ([1, 2], (2, 1), "label 2.*y = y - 1"),
    ([1, -1], (2,), r"label -1.*\(y \+ 1\) / 2"),
]


@pytest.mark.parametrize(("y", "shape", "message"), FAULTS)
@pytest.mark.parametrize("part", [AutoCrossentropy, AutoAccuracy])
def test_faulty_labels_raise(part, y, shape, message):
    with pytest.raises(SafeLayersError, match=message):
        part(from_logits=True)(y, normal(*shape))


@pytest.mark.only("tensorflow", "jax", "tf_keras")
@pytest.mark.parametrize(("y", "shape"), [fault[:2] for fault in FAULTS[::4]])
def test_faulty_labels_give_nan_and_no_gradient_under_xla(y, shape):
    loss = AutoCrossentropy(from_logits=True)
    value, gradient = jit(value_and_grad(lambda z, y: loss(y, z)))(normal(*shape), y)
    assert np.isnan(to_numpy(value))
    close(gradient, np.zeros(shape))


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_graph_without_xla_raises_tensorflows_error():
    import tensorflow as tf

    unknown = [tf.TensorSpec((None, None), "int32"), tf.TensorSpec((None, None, 3))]
    loss = tf.function(AutoCrossentropy(), input_signature=unknown)
    close(loss([[0, 1]], np.zeros((1, 2, 3), "float32")), np.log(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="got the label 3"):
        loss([[0, 3]], normal(1, 2, 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"1 label values.*needs 2"):
        loss([[0]], normal(1, 2, 3))  # would broadcast


@pytest.mark.parametrize(
    ("arguments", "y", "output", "message"),
    [
        ({}, np.eye(4)[:2], normal(2, 3), r"shape \(2, 4\) for an output of shape \(2, 3\)"),
        ({}, [0, 1], normal(2, 5, 3), "pool over the steps"),
        ({}, [0], normal(2, 3), r"class ids of shape \(2,\)"),
        ({}, np.eye(2), normal(2, 1), "One unit takes one label"),
        ({}, ["cat", "dog"], normal(2, 3), "text"),
        ({}, None, normal(2, 3), "no labels"),
        ({"task": "sparse"}, np.eye(3), normal(3, 3), 'read as "categorical"'),
        ({"axis": 2}, [0], normal(1, 3), "axis 2"),
        ({"class_weight": [1, 2]}, [0], normal(1, 3), "2 weights, but there are 3"),
        ({"class_weight": {3: 2}}, [0], normal(1, 3), "class 3"),
        ({"from_logits": False}, [0], [[2.0, -1.0]], "from -1 to 2 that cannot be probabilities"),
        ({}, [1], [[0.5, 0.89, 0.6]], "from_logits=True or from_logits=False"),
        ({}, [1], "tensor", "from_logits=True or from_logits=False"),
    ],
)
def test_refusals(arguments, y, output, message):
    output = to_tensor([[0.3]]) if isinstance(output, str) else output
    with pytest.raises(SafeLayersError, match=message):
        AutoCrossentropy(**arguments)(y, output)


@pytest.mark.parametrize(
    "arguments",
    [
        {"task": "multiclass"},
        {"from_logits": "yes"},
        {"ignore_class": [0, 1]},
        {"label_smoothing": 2},
        {"class_weight": "balanced"},
        {"class_weight": [1, -1]},
        {"reduction": "max"},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(SafeLayersError, match=next(iter(arguments))):
        AutoCrossentropy(**arguments)


def test_sample_weights_of_the_wrong_shape():
    with pytest.raises(SafeLayersError, match=r"sample_weight has shape \(3,\)"):
        AutoCrossentropy()(ids(2, 2, 3), normal(2, 3, 2), [1, 2, 3])


def test_accuracy_ranks_scores_that_the_loss_would_ask_about():
    close(AutoAccuracy()([1, 0], [[0.5, 0.89, 0.6]] * 2), 0.5)


def test_accuracy_counts_single_positions_beyond_two_to_the_24():
    accuracy, z = AutoAccuracy(), np.array([[2.0, -1]], "float32")
    accuracy.update_state([0], z, sample_weight=[2.0**24])

    def count(y, z):
        accuracy.update_state(y, z)

    update = count if CONFIGURATION == "jax" else jit(count)  # JAX compiles no state
    for _ in range(50):
        update(np.array([1], "int32"), z)
    close(accuracy.result(), 2**24 / (2**24 + 50), 1e-7)


@pytest.mark.usefixtures("either_platform")
@pytest.mark.parametrize("kind", ["logits", "logits after a level sample", "probabilities"])
def test_the_gradient_of_a_bare_tensor_that_is_judged_by_its_values(kind):
    labels, logits, weights = ids(5, 4, 3), normal(4, 3, 5), np.float32([1, 2, 0, 3])
    logits[0] *= kind == "logits"
    given = softmax(logits).astype("float32") if kind == "probabilities" else logits
    loss = AutoCrossentropy(reduction="sum")
    value, gradient = jit(value_and_grad(lambda x, y, w: loss(y, x, w)))(given, labels, weights)
    close(value, weights @ sparse_terms(labels, logits).sum(1))
    by_logits = to_numpy(gradient) * (given if kind == "probabilities" else 1)
    close(by_logits, weights[:, None, None] * (softmax(logits) - np.eye(5)[labels]))
