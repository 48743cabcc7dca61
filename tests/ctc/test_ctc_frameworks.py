"""CTC with what each framework has of its own: sparse tensors, unknown sizes, replicas, export."""

import numpy as np
import pytest

from safelayers import (
    CharacterErrorRate,
    CTCLoss,
    SafeLayersError,
    WordErrorRate,
    ctc_align,
    ctc_decode,
    ctc_inputs,
    ctc_loss,
    dense_to_sparse,
)
from tests.ctc_reference import batch_alpha_beta, masked, peak, random_batch
from tests.support import close, once_a_framework, ops, spread, to_numpy, value_and_grad

pytestmark = [spread, pytest.mark.usefixtures("either_platform")]

on_tensorflow = pytest.mark.only("tensorflow", "tf_keras")
ZERO_FIRST = np.repeat(peak([0, 3, 1, 3], 4), 2, axis=0)
ZERO_FIRST_LOSSES = batch_alpha_beta(
    np.array([[0, 1], [0, -1]]), ZERO_FIRST, np.ones((2, 4), bool), blank=3
)[0]


@pytest.mark.needs_tensorflow
def test_dense_to_sparse_keeps_class_zero():
    import tensorflow as tf

    forms = [
        dense_to_sparse([[0, 1, -1], [0, -1, -1]]),
        dense_to_sparse(ops.convert_to_tensor([[0.0, 1, 9], [0, 9, 9]]), pad=9),
        dense_to_sparse(np.array([[0, 1, 0], [0, 0, 0]], "uint8"), lengths=[[2], [1]]),
        dense_to_sparse(tf.ragged.constant([[0, 1], [0]])),
        next(iter(tf.data.Dataset.from_tensors([[0, 1], [0, -1]]).map(dense_to_sparse))),
    ]
    for sparse in forms:
        assert sparse.dtype == tf.int32
        assert sparse.indices.numpy().tolist() == [[0, 0], [0, 1], [1, 0]]
        assert sparse.values.numpy().tolist() == [0, 1, 0]
    for labels in forms[0], tf.ragged.constant([[0, 1], [0]], "uint8"):
        close(ctc_loss(labels, ZERO_FIRST, blank=-1), ZERO_FIRST_LOSSES)
    with pytest.raises(SafeLayersError, match="label -1 at position 0 of sample 1"):
        dense_to_sparse([[0, 1], [-1, 1]])
    with pytest.raises(SafeLayersError, match="use dense_to_sparse"):
        ctc_loss(tf.sparse.from_dense([[0, 1]] * 2), ZERO_FIRST, blank=-1)


@pytest.mark.needs_tensorflow
@pytest.mark.parametrize(("blank", "time_major"), [(0, False), (-1, True)])
def test_ctc_inputs_feed_tensorflow(blank, time_major):
    import tensorflow as tf

    labels, logits, real = random_batch(4, 25, 5, 7)
    labels[labels > 0] += blank
    expected, _ = batch_alpha_beta(labels, logits, real, blank % 5)
    if time_major:
        logits = logits.swapaxes(0, 1)
        inputs = ctc_inputs(labels, logits, blank, input_length=real.sum(1), time_major=True)
    else:
        inputs = ctc_inputs(labels, masked(logits, real))
    loss = tf.nn.ctc_loss(
        inputs.labels, logits, *inputs[1:], logits_time_major=time_major, blank_index=blank
    )
    close(loss, expected)
    close(inputs.label_length, (labels >= 0).sum(1))


@pytest.mark.needs_tensorflow
def test_ctc_inputs_count_frames_and_not_labels():
    labels, logits = [[1, 2, 2, 3, 1, 2, 3]] * 2, np.zeros((2, 400, 4))
    close(ctc_inputs(labels, logits[:, :25]).sequence_length, [25, 25])
    close(ctc_inputs(labels, logits, input_length=320).sequence_length, [320, 320])
    with pytest.raises(SafeLayersError, match="8 frames needed, 7 given"):
        ctc_inputs(labels, logits, input_length=7)
    with pytest.raises(SafeLayersError, match="masked frame before a real one in sample 0"):
        ctc_inputs(labels, masked(logits, np.tile(np.arange(400) > 0, (2, 1))))


@once_a_framework
@on_tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_unknown_sizes(xla):
    import tensorflow as tf

    metrics = CharacterErrorRate(), WordErrorRate(1)

    def everything(logits, labels, real):
        loss, gradient = value_and_grad(lambda x: CTCLoss()(labels, masked(x, real)))(logits)
        logits = masked(logits, real)
        for metric in metrics:
            metric.reset_state()
            metric.update_state(labels, logits)
        rates = [metric.result() for metric in metrics]
        return loss, gradient, *rates, *ctc_decode(logits, beam_width=2), *ctc_align(labels, logits)

    specs = [([None, None, 5], "float32"), ([None, None], "int32"), ([None, None], "bool")]
    step = tf.function(everything, [tf.TensorSpec(*spec) for spec in specs], jit_compile=xla)
    labels, logits, real = random_batch(4, 20, 5, 6)
    results = step(logits, labels, real)
    losses, gradient = batch_alpha_beta(labels, logits, real)
    close(results[0], losses.mean())
    close(results[1], gradient / 4)
    for actual, eager in zip(results, everything(logits, labels, real), strict=True):
        close(actual, to_numpy(eager))

    if not xla:
        with pytest.raises(tf.errors.InvalidArgumentError, match="11 frames needed, 10 given"):
            step(logits[:, :10], np.ones_like(labels), real[:, :10])
    close(step(logits[:0], labels[:0], real[:0])[0], 0)


@on_tensorflow
def test_ctc_inputs_in_a_graph_of_unknown_sizes():
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None, None]), tf.TensorSpec([None, None, 4])])
    def loss(labels, logits):
        sparse, *lengths = ctc_inputs(labels, logits, blank=-1)
        return tf.nn.ctc_loss(sparse, logits, *lengths, logits_time_major=False, blank_index=-1)

    close(loss([[0.0, 1], [0, -1]], ZERO_FIRST), ZERO_FIRST_LOSSES)


@pytest.mark.only("jax")
def test_jax_sparse_labels_keep_class_zero():
    from jax.experimental import sparse

    indices = np.array([[0, 0], [0, 1], [1, 0]], "int32")
    labels = sparse.BCOO((np.array([0, 1, 0], "int32"), indices), shape=(2, 2))
    close(ctc_loss(labels, ZERO_FIRST, blank=-1), ZERO_FIRST_LOSSES)


@pytest.mark.only("jax")
def test_lowers_for_cuda_with_no_host_call():
    """That no branch is left is for `tests/gpu_compile` to show, which has a GPU's compiler."""
    import jax
    import jax.export

    def step(logits, labels, real):
        loss = jax.value_and_grad(lambda x: CTCLoss()(labels, masked(x, real)))(logits)
        return loss, ctc_decode(logits, beam_width=2), ctc_align(labels, logits)

    labels, logits, real = random_batch(4, 20, 5, 6)
    text = jax.export.export(jax.jit(step), platforms=["cuda"])(logits, labels, real).mlir_module()
    assert "stablehlo.while" in text
    assert "callback" not in text


@pytest.mark.only("jax")
def test_second_derivatives_on_jax():
    import jax

    labels, direction, real = random_batch(2, 8, 4, 3)
    logits = np.zeros_like(direction)  # all ties, where a careless maximum has the wrong slope
    slope = jax.grad(lambda x: ctc_loss(labels, masked(x, real)).sum())
    up, down = (batch_alpha_beta(labels, h * direction, real)[1] for h in (1e-4, -1e-4))
    curvature = jax.jit(jax.grad(lambda x: (slope(x) * direction).sum()))(logits)
    close(curvature, (up - down) / 2e-4, 1e-4)


@on_tensorflow
def test_second_derivatives_are_refused_on_tensorflow():
    slope = value_and_grad(lambda x: ops.sum(ctc_loss([[1, 2]], x)))
    with pytest.raises(SafeLayersError, match="stop_gradient"):
        value_and_grad(lambda x: ops.sum(slope(x)[1] ** 2))(ZERO_FIRST[:1])


@pytest.mark.only("torch")
def test_second_derivatives_are_refused_on_torch():
    import torch

    x = ops.convert_to_tensor(ZERO_FIRST[:1]).requires_grad_()
    (slope,) = torch.autograd.grad(ctc_loss([[1, 2]], x).sum(), x, create_graph=True)
    with pytest.raises(SafeLayersError, match="stop_gradient"):
        (slope**2).sum().backward()


@pytest.mark.only("jax")
def test_jax_differentiates_by_an_array_of_numpy():
    import jax

    labels, logits, real = random_batch(2, 9, 5, 3)
    gradient = jax.grad(lambda x: ctc_loss(labels, x, from_logits=True).sum())(logits)
    close(gradient, batch_alpha_beta(labels, logits, real | True)[1])


@pytest.mark.only("jax")
def test_float64_on_jax():
    import jax

    labels, logits, real = random_batch(2, 9, 5, 3)
    rate = CharacterErrorRate()(labels, logits)
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        loss = jax.jit(CTCLoss(dtype="float64"))(labels, logits)
        close(loss, batch_alpha_beta(labels, logits, real | True)[0].mean(), 1e-7)
        close(loss, jax.jit(CTCLoss(dtype="float64", from_logits=True))(labels, logits), 1e-12)
        close(CharacterErrorRate()(labels, logits), to_numpy(rate))
