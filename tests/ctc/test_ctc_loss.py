import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from safelayers import CTCLoss, SafeLayersError, ctc_loss, loss_gradient
from safelayers.frameworks import to_tensor
from tests.ctc_reference import (
    all_paths,
    batch_alpha_beta,
    log_softmax,
    masked,
    peak,
    random_batch,
    total,
)
from tests.support import (
    XLA,
    close,
    jit,
    keras,
    once_a_framework,
    ops,
    spread,
    to_numpy,
    value_and_grad,
)

pytestmark = [spread, pytest.mark.usefixtures("either_platform")]

PEAK = peak([1, 0, 2, 0], 4)
PEAK_LOSS = -total(all_paths(PEAK[0])[1, 2])


def summed(logits, labels, real, **settings):
    return ops.sum(ctc_loss(labels, masked(logits, real), from_logits=True, **settings))


loss_and_gradient = jit(value_and_grad(summed))


def test_known_values():
    close(PEAK_LOSS, 0.0598, 1e-4)
    close(ctc_loss([[1, 2, -1, -1]], PEAK), [PEAK_LOSS])
    close(ctc_loss([[1, 2]], ops.softmax(PEAK)), [PEAK_LOSS])
    close(ctc_loss([[1, 2]], to_numpy(ops.softmax(PEAK))), [PEAK_LOSS])
    close(ctc_loss([[0, 1]], peak([0, 3, 1, 3], 4), blank=-1), [PEAK_LOSS])
    close(CTCLoss()([[1, 2]], masked(peak([1, 2, 1, 1], 3), [[1, 1, 0, 0]])), 0.0268, 1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        [[1, 2], [2]],
        [[1, 2, 0], [2, 0, -1]],
        (np.array([1, 2]), np.array([2])),
        np.array([[1, 2], [2]], object),
        np.array([[1, 2], [2, -1]], object),
        np.array([[1, 2], [2, 0]], "uint8"),
        np.array([[1, 2], [2, 0]], "uint32"),
        np.array([[1, 2], [2, -1]], "float16"),
        np.array([[[1], [2]], [[2], [-1]]]),
    ],
)
def test_labels_as_users_hold_them(labels):
    expected = [PEAK_LOSS, -total(all_paths(PEAK[0])[2,])]
    close(ctc_loss(labels, np.r_[PEAK, PEAK]), expected)


@pytest.mark.parametrize("length", [3, 3.0, [3, 3], np.array([[3], [3]]), np.uint8(3)])
def test_lengths_as_users_hold_them(length):
    expected = -total(all_paths(PEAK[0, :3])[1, 2])
    labels = [[1, 2, 3], [1, 2, 99]]
    logits = np.r_[PEAK, PEAK]
    close(ctc_loss(labels, logits, 0, np.subtract(length, 1), length), [expected] * 2)


@once_a_framework
@hypothesis.given(st.integers(0, 2**32), st.sampled_from([0.1, 1, 5, 30]), st.sampled_from([0, 2]))
def test_equals_the_sum_over_all_paths(seed, scale, blank):
    rng = np.random.default_rng(seed)
    logits, real = scale * rng.normal(size=(4, 5, 3)).astype("float32"), rng.random((4, 5)) < 0.8
    labels, losses, gradient = np.full((4, 5), -1), [], np.zeros(logits.shape)
    for row, keep in enumerate(real):
        found = all_paths(logits[row, keep], blank)
        label = list(found)[rng.integers(len(found))]
        labels[row, : len(label)] = label
        losses.append(-total(found[label]))
        for sign, paths in (1, [p for ps in found.values() for p in ps]), (-1, found[label]):
            mass = total(paths)
            for score, path in paths:
                gradient[row, np.flatnonzero(keep), list(path)] += sign * np.exp(score - mass)
    close(ctc_loss(labels, masked(logits, real), blank), losses)
    close(value_and_grad(lambda x: summed(x, labels, real, blank=blank))(logits)[1], gradient, 1e-4)


@once_a_framework
@pytest.mark.parametrize(
    "shape", [(32, 50, 37, 8), (4, 320, 80, 60), (3, 800, 32, 150), (2, 250, 1024, 50)]
)
def test_long_sequences_are_exact(shape):
    labels, logits, real = random_batch(*shape)
    losses, expected = batch_alpha_beta(labels, logits, real)
    loss, gradient = loss_and_gradient(logits, labels, real)
    close(loss, losses.sum())
    assert np.abs(to_numpy(gradient) - expected).max() < 1e-4


def extreme(kind, batch=4, classes=5):
    labels, logits, real = random_batch(batch, 20, classes, 6)
    if kind == "huge":
        logits = (1000 * np.sign(logits) + np.roll(logits, 1)).astype("float32")
    elif kind == "empty labels":
        labels[:2] = -1
    elif kind == "ruled-out classes":
        logits[:, 3, 0] = logits[:, 5, 1:] = -np.inf
    return labels, logits, real


@once_a_framework
@pytest.mark.parametrize("kind", ["huge", "empty labels", "ruled-out classes"])
@pytest.mark.parametrize("padding", [np.nan, np.inf])
def test_extreme_values(kind, padding):
    labels, logits, real = extreme(kind)
    losses, expected = batch_alpha_beta(labels, logits, real)
    logits[~real] = padding
    loss, gradient = loss_and_gradient(logits, labels, real)
    close(loss, losses.sum())
    close(gradient, expected, 1e-3 if kind == "huge" else 1e-5)


@once_a_framework
@pytest.mark.parametrize("kind", ["huge", "empty labels", "ruled-out classes"])
def test_extreme_values_and_gaps_in_a_wide_batch_of_many_classes(kind):
    # Each of the two sizes sends the work another way.
    labels, logits, real = extreme(kind, 64, 60)
    real[::2, [0, 7]] = False
    losses, expected = batch_alpha_beta(labels, logits, real)
    logits[~real] = logits[9, 1] = np.nan
    gradient = to_numpy(loss_and_gradient(logits, labels, real)[1])
    close(np.delete(gradient, 9, 0), np.delete(expected, 9, 0), 1e-3 if kind == "huge" else 1e-5)
    assert np.isnan(gradient[9]).any()
    logits[9, 1] = 0
    losses[9] = batch_alpha_beta(labels[9:10], logits[9:10], real[9:10])[0][0]
    close(loss_and_gradient(logits, labels, real)[0], losses.sum())


def test_nan_in_a_real_frame_shows_in_its_row_alone():
    labels, logits, _ = random_batch(4, 20, 5, 6)
    logits[1, 3, 4] = np.nan
    assert np.isnan(to_numpy(jit(ctc_loss)(labels, logits))).tolist() == [False, True, False, False]


def test_a_label_of_probability_zero_costs_infinity_and_has_no_gradient():
    labels, logits, real = random_batch(4, 20, 5, 6)
    logits[0, :, labels[0, 0]] = -np.inf
    loss, gradient = loss_and_gradient(logits, labels, real)
    assert to_numpy(loss) == np.inf
    close(gradient[0], 0)
    close(gradient[1:], batch_alpha_beta(labels[1:], logits[1:], real[1:])[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_logits(dtype):
    labels, logits, real = random_batch(4, 20, 5, 6)
    logits = ops.cast(logits, dtype)
    losses, expected = batch_alpha_beta(labels, to_numpy(ops.cast(logits, "float32")), real)
    loss, gradient = loss_and_gradient(logits, labels, real)
    close(loss, losses.sum())
    close(ops.cast(gradient, "float32"), expected, 1e-2)


def test_smallest_shapes():
    one_frame = np.log([[[0.2, 0.8]], [[0.2, 0.8]]])
    close(ctc_loss([[1], []], one_frame), -np.log([0.8, 0.2]))
    close(ctc_loss([[], []], one_frame), -np.log([0.2, 0.2]))
    close(ctc_loss([1, 1], one_frame), -np.log([0.8, 0.8]))
    close(ctc_loss([[], []], one_frame[:, :0]), [0, 0])
    close(CTCLoss()(np.zeros((0, 3)), one_frame[:0]), 0)
    close(CTCLoss()([[], []], masked(one_frame, [[0], [0]])), 0)
    close(CTCLoss()([[1], []], masked(one_frame, [[1], [0]])), -np.log(0.8))


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([[0, 1]], {}, "label 0 at position 0 of sample 0.*blank=-1"),
        ([[1, -1, 2]], {}, "label -1 at position 1.*blank=-1"),
        ([[3, 1]], {"blank": -1}, "3 is the blank"),
        ([[1, 0]], {"label_length": 2}, "within its label_length"),
        ([[1, 4]], {}, "label 4.*4 outputs.*one more for the blank"),
        ([[-100, 1]], {}, "label -100.*may only end a row"),
        ([[1, 2**32 + 1]], {}, "4 outputs"),
        ([[1.5]], {}, "label 1.5.*whole"),
        ([[np.nan]], {}, "label nan"),
        ([[1, 1]], {"input_length": 2}, "3 frames needed, 2 given"),
        ([[1]], {"input_length": 8}, "input_length of 8.*4 frames.*stride"),
        ([[1]], {"input_length": -1}, "input_length of -1"),
        ([[1]], {"input_length": 0.5}, "input_length of 0.5"),
        ([[1]], {"input_length": [4, 4]}, r"input_length of shape \(2,\)"),
        ([[1]], {"label_length": 2}, "label length of 2.*1 wide"),
        ([1, 2], {}, "labels for 2 samples"),
        (np.eye(4)[[[1, 2]]], {}, "one-hot"),
        (["12"], {}, "Alphabet"),
        ([[1]], {"blank": 4}, "blank=4.*4 outputs"),
        ([[1]], {"blank": None}, "blank=None"),
        ([[1]], {"infeasible": "zero"}, "infeasible='zero'"),
    ],
)
def test_faults_are_named(labels, settings, message):
    with pytest.raises(SafeLayersError, match=message):
        ctc_loss(labels, PEAK, **settings)


def test_faults_in_the_output_are_named():
    with pytest.raises(SafeLayersError, match="return_sequences"):
        ctc_loss([[1]], PEAK[0])
    with pytest.raises(SafeLayersError, match="one for the blank"):
        ctc_loss([[1]], PEAK[..., :1])
    with pytest.raises(SafeLayersError, match="KeepMask"):
        ctc_loss([[1]], masked(PEAK, np.ones((1, 8), bool)))
    with pytest.raises(SafeLayersError, match="inside a layer"):
        ctc_loss([[1]], keras.Input((4, 4)))
    with pytest.raises(SafeLayersError, match="bfloat16, which cannot tell 300 classes"):
        ctc_loss(ops.ones((1, 1), "bfloat16"), np.zeros((1, 2, 300)))


@pytest.mark.only("tensorflow", "jax", "tf_keras")
@pytest.mark.parametrize("row", [[0, 1, 2, 3, 4, 1], [1, 2, 9, -1, -1, -1], [1] * 6])
def test_a_fault_inside_xla_gives_nan_and_no_gradient(row):
    labels, logits, real = random_batch(4, 20, 5, 6)
    labels[1], real[1, 10:] = row, False
    loss, gradient = loss_and_gradient(logits, labels, real)
    assert np.isnan(to_numpy(loss))
    close(gradient, 0)


def test_skipped_rows_leave_the_mean_and_the_gradient():
    labels, logits, real = random_batch(4, 20, 5, 6)
    losses, expected = batch_alpha_beta(labels, logits, real)
    labels[0], real[0, 10:], expected[0] = 1, False, 0
    skipping = CTCLoss(infeasible="skip")
    step = jit(value_and_grad(lambda x, y, real: skipping(y, masked(x, real))))
    loss, gradient = step(logits, labels, real)
    close(loss, losses[1:].mean())
    close(gradient, expected / 3)
    close(ctc_loss(labels, masked(logits, real), infeasible="skip"), [0, *losses[1:]])


def test_weights_belong_to_rows():
    labels, logits, real = random_batch(4, 4, 5, 1)  # as many frames as rows
    losses, _ = batch_alpha_beta(labels, logits, real)
    weights, output = np.array([0.0, 1, 2, 3]), masked(logits, real)
    labels[0] = 77
    for form in weights, weights[:, None], weights[:, None] * real:
        close(CTCLoss()(labels, output, form), np.mean(weights * losses))
    close(CTCLoss(reduction="none")(labels, output, weights), weights * losses)
    with pytest.raises(SafeLayersError, match="one weight a sample"):
        CTCLoss()(labels, output, np.eye(4))


@pytest.mark.parametrize(("activation", "xla"), [(None, XLA), ("softmax", "auto")])
def test_fit_takes_the_true_step(activation, xla, tmp_path):
    labels, x, real = random_batch(4, 20, 5, 6)
    x[~real] = 0
    weights = np.array([1.0, 2, 3, 4])
    dense = keras.layers.Dense(5, activation, kernel_initializer="identity")
    model = keras.Sequential([keras.Input((None, 5)), keras.layers.Masking(), dense])
    model.compile(keras.optimizers.SGD(1.0), CTCLoss(), jit_compile=xla)
    history = model.fit(x, labels, sample_weight=weights, verbose=0).history
    losses, gradient = batch_alpha_beta(labels, x, real)
    close(history["loss"], [np.mean(weights * losses)])
    close(dense.get_weights()[1], -np.einsum("b,btc->c", weights / 4, gradient), 1e-4)

    model.save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras").loss.get_config() == (
        model.loss.get_config()
    )


@pytest.mark.parametrize("frames", [1, 7, 9, 47, 49, 193])  # on either side of a block's size
def test_any_number_of_frames(frames):
    labels, logits, real = random_batch(3, 200, 6, 5)
    labels, logits, real = labels[:, : (frames + 1) // 2], logits[:, :frames], real[:, :frames]
    real[:] = True
    loss, gradient = loss_and_gradient(logits, labels, real)
    losses, expected = batch_alpha_beta(labels, logits, real)
    close(loss, losses.sum())
    close(gradient, expected)


@pytest.mark.parametrize("kind", ["logits", "logits after a level sample", "probabilities"])
def test_a_bare_tensor_is_judged_by_its_values_inside_xla(kind):
    labels, logits, real = random_batch(3, 20, 5, 4)
    logits[0] *= kind == "logits"
    weights = np.float32([1, 2, 0])
    given = np.exp(log_softmax(logits)).astype("float32") if kind == "probabilities" else logits

    def weighted(x, labels, real):
        return ops.sum(ctc_loss(labels, masked(x, real)) * to_tensor(weights))

    loss, gradient = jit(value_and_grad(weighted))(given, labels, real)
    losses, expected = batch_alpha_beta(labels, logits, real)
    close(loss, weights @ losses)
    by_logits = to_numpy(gradient) * (given if kind == "probabilities" else 1)
    close(by_logits, weights[:, None, None] * expected)


def test_tensors_and_arrays_mix():
    step = jit(lambda length: ctc_loss([[1, 2]], PEAK, input_length=length, label_length=2))
    close(step(np.array([4])), [PEAK_LOSS])
    close(ctc_loss(to_tensor([[1, 2]]), PEAK, input_length=to_tensor(4)), [PEAK_LOSS])


def test_a_constant_at_fault_raises_before_any_step():
    with pytest.raises(SafeLayersError, match="input_length of 8"):
        jit(lambda x: ctc_loss([[1, 2]], x, input_length=8))(PEAK)


def test_the_gradient_reaches_the_inputs_of_a_model():
    labels, x, _ = random_batch(4, 20, 5, 6)
    dense = keras.layers.Dense(5, "softmax", kernel_initializer="identity")
    model = keras.Sequential([keras.Input((None, 5)), dense])
    model.compile(loss=CTCLoss(reduction="sum"))
    close(loss_gradient(model, x, labels), batch_alpha_beta(labels, x, np.ones((4, 20), bool))[1])
