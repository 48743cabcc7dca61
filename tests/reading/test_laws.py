"""Any loss or metric in a guarded model gives the right number, or an error with a code."""
# ruff: noqa: E501 - the tables have a case a line

import collections
import functools
import random

import numpy as np
import pytest

import safelayers as sl
from safelayers.frameworks import is_concrete
from safelayers.reading import broadcast_law, builtin_specs
from safelayers.reading.part_trials import Layout, Trial
from safelayers.reading.weight_law import WeightLaw
from tests.metrics.test_stock_parts import cases, fit, make, on_torch
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread, to_numpy

layers, losses, metrics = keras.layers, keras.losses, keras.metrics
rng = np.random.default_rng(0)
COLUMN, WIDE, STEPS = (
    rng.uniform(0.1, 0.9, s).astype("float32") for s in [(6, 1), (6, 3), (6, 5, 1)]
)
VECTOR = rng.uniform(0.1, 0.9, 6).astype("float32")
IDS, WEIGHTS = np.array([0, 1, 2, 0, 1, 2]), np.array([1, 2, 0, 1, 0, 3], "float32")
SQUARE = rng.uniform(0.1, 0.9, (6, 6, 1)).astype("float32")
# tf_keras makes a column of the labels, so that nothing is broadcast.
HAS_VECTORS = CONFIGURATION != "tf_keras"


def rmse(y, p):
    return ops.sqrt(ops.mean(ops.square(y - p)))


def r2(y, p):
    return 1 - ops.sum(ops.square(y - p)) / ops.sum(ops.square(y - ops.mean(y)))


def scalar_mse(y, p):
    return ops.mean(ops.square(y - p))


def pinball(y, p):
    errors, quantiles = y - p, ops.convert_to_tensor([0.1, 0.5, 0.9])
    return ops.mean(ops.maximum(quantiles * errors, (quantiles - 1) * errors), -1)


def gaussian(y, p):
    return ops.log(p[:, 1]) + ops.square((ops.ravel(y) - p[:, 0]) / p[:, 1]) / 2


def ranking(y, p):
    y, p = ops.ravel(y), ops.ravel(p)
    return ops.mean(
        ops.softplus(p[None] - p[:, None]) * ops.cast(y[:, None] > y[None], "float32"), 1
    )


def contrastive(_, p):
    scores = ops.matmul(p, ops.transpose(p))
    return ops.logsumexp(scores, 1) - ops.sum(p * p, 1)


def sorted_distance(y, p):
    return ops.mean(ops.abs(ops.sort(ops.ravel(y)) - ops.sort(ops.ravel(p))))


class Subclass(losses.Loss):
    def __init__(self, function):
        super().__init__(name="subclass")
        self.function = function

    def call(self, y_true, y_pred):
        return self.function(y_true, y_pred)


class Summing(metrics.Metric):
    def __init__(self, name="summing"):
        super().__init__(name=name)
        self.total = self.add_weight(name="total", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(y_true - y_pred)))

    def result(self):
        return self.total * 1


def refusal(model, *data, **options):
    before = model.get_weights()
    with pytest.raises(sl.SafeLayersError) as caught:
        fit(model, *data, **options)
    np.testing.assert_equal(model.get_weights(), before)
    return caught.value


# The output, the labels, the loss and the metric, and words of the error.
# fmt: off
BROADCAST = {
    "steps for one label": (STEPS, COLUMN, lambda: ("mse", None), "pool over the steps"),
    "a squeezed output": (COLUMN, VECTOR, lambda: (lambda y, p: ops.abs(y - p[:, 0]), None), "one side only"),
    "one unit for three": (COLUMN, WIDE, lambda: ("mse", None), "one unit for each target"),
    "three units for one": (WIDE, COLUMN, lambda: (scalar_mse, None), "one unit for each target"),
    "three units for a vector": (WIDE, VECTOR, lambda: ("mae", None), "one unit for each target"),
    "steps against units": (STEPS, STEPS.transpose(0, 2, 1), lambda: ("mse", None), r"reshape\(-1, 5, 1\)"),
    "a sum over the width": (WIDE, COLUMN, lambda: (lambda y, p: ops.sum(ops.abs(y - p), -1), None), "one unit"),
    "a metric over the width": (WIDE, COLUMN, lambda: (pinball, metrics.RootMeanSquaredError()), "RootMeanSquaredError"),
    "a mean and a spread": (WIDE, COLUMN, lambda: (lambda y, p: ops.square(y - p[:, 0]) / p[:, 1], None), r"y\[\.\.\., 0\]"),
    "as many steps as rows": (SQUARE, SQUARE[::-1, :, 0], lambda: (Subclass(scalar_mse), None), "align"),
}
if HAS_VECTORS:
    BROADCAST = {
        "rmse": (COLUMN, VECTOR, lambda: ("mse", rmse), "metric rmse"),
        "poisson": (COLUMN, VECTOR, lambda: ("mse", metrics.Poisson()), "Poisson"),
        **BROADCAST,
        "r2": (COLUMN, VECTOR, lambda: ("mse", r2), "metric r2"),
        "a metric of pixels": (COLUMN, VECTOR, lambda: ("mse", lambda y, p: scalar_mse(y / 255, p / 255)), "Begin"),
        "a share of near misses": (COLUMN, VECTOR, lambda: ("mse", lambda y, p: ops.cast(ops.abs(y - p) < 3, "float32")), "Begin"),
        "hinge": (COLUMN, VECTOR.round(), lambda: ("mse", metrics.Hinge()), "Hinge"),
        "squared hinge": (COLUMN, VECTOR.round(), lambda: ("mse", "squared_hinge"), "(?i)squared_?hinge"),
        "divergence": (COLUMN, VECTOR, lambda: ("mse", metrics.KLDivergence()), "KLDivergence"),
        "a subclass of Loss": (COLUMN, VECTOR, lambda: (Subclass(scalar_mse), None), "loss Subclass"),
        "a subclass of Metric": (COLUMN, VECTOR, lambda: ("mse", Summing()), "metric Summing"),
        "one term of two": (COLUMN, VECTOR, lambda: (Subclass(lambda y, p: ops.mean(losses.mean_absolute_error(y, p)) + scalar_mse(y, p)), None), "Begin"),
        "generalized crossentropy": (WIDE, IDS[:, None], lambda: (losses.CategoricalGeneralizedCrossEntropy(), None), r"y\[\.\.\., 0\]"),
    }
# fmt: on


@pytest.mark.parametrize(("x", "y", "parts", "words"), cases(BROADCAST, 6))
def test_broadcasting_is_refused(x, y, parts, words):
    activation = "softmax" if y.dtype.kind == "i" else "relu"
    error = refusal(make(x, activation, *parts()), x, y, guard=False, batch_size=6)
    assert (error.code, "align" in str(error)) == ("broadcast", True)
    with pytest.raises(sl.SafeLayersError, match=words):
        raise error


@spread
@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_an_ensemble_may_be_allowed_to_aim_at_one_target(kind):
    model = make(WIDE, None, "mse", kind=kind)
    last_line = str(refusal(model, WIDE, COLUMN)).splitlines()[-1]
    assert 'Guard(allow=["broadcast"])' in last_line
    expected = np.mean((WIDE - COLUMN) ** 2)
    close(fit(model, WIDE, COLUMN, callbacks=[sl.Guard(allow=["broadcast"])])["loss"], expected)
    close(model.evaluate(WIDE, COLUMN, verbose=0), expected)


@pytest.mark.only("torch", "tensorflow")
def test_a_single_row_cannot_meet_another():
    def run(model, rows, *arrays):
        if CONFIGURATION == "torch":
            return model.evaluate(*arrays[:2], rows, 0, *arrays[2:])
        import tensorflow as tf  # A dataset leaves the batch size open.

        return model.evaluate(
            tf.data.Dataset.from_tensor_slices(arrays).batch(rows).filter(lambda *_: True).repeat(),
            steps=6 // rows,
            verbose=0,
        )

    by_steps = (np.mean((STEPS - STEPS[::-1]) ** 2, (1, 2)) * WEIGHTS).mean()
    for loss, data, expected in [
        (Subclass(scalar_mse), (COLUMN, VECTOR), np.mean((COLUMN[:, 0] - VECTOR) ** 2)),
        ("mse", (STEPS, STEPS[::-1].copy(), WEIGHTS), by_steps),
    ]:
        model = make(data[0], None, loss)
        close(run(model, 1, *data), expected)
        with pytest.raises(sl.SafeLayersError, match=r"broadcast|weight_shape"):
            run(model, 2, *data)


# fmt: off
WEIGHED_WRONGLY = {
    "a scalar loss": (COLUMN, VECTOR[:, None], WEIGHTS, lambda: (scalar_mse, None), "ignored_weights"),
    "a weight a sample, for steps": (STEPS, STEPS, WEIGHTS, lambda: ("mse", None), "weight_shape"),
    "as many steps as rows": (SQUARE, SQUARE, WEIGHTS, lambda: ("mse", None), "weight_shape"),
    "a sum of our losses": (WIDE, IDS, WEIGHTS, lambda: (lambda y, p: sl.AutoCrossentropy()(y, p) + sl.AutoDice()(y, p), None), "ignored_weights"),
    "a term for the batch": (COLUMN, COLUMN, WEIGHTS, lambda: (lambda y, p: ops.abs(y - p)[:, 0] + scalar_mse(y, p), None), "ignored_weights"),
    "a term for all pixels": (STEPS, STEPS.round(), STEPS[..., 0].round(), lambda: (lambda y, p: ops.abs(y - p)[..., 0] + losses.dice(y, p), None), "ignored_weights"),
    "a metric that drops them": (COLUMN, COLUMN, WEIGHTS, lambda: ("mse", Summing()), "ignored_weights"),
    "a mean over the steps": (STEPS, STEPS, STEPS[..., 0].round(), lambda: (lambda y, p: ops.mean(ops.abs(y - p), 1), None), "ignored_weights"),
    "void pixels": (STEPS, np.where(STEPS > 0.7, 255, STEPS.round()), STEPS[..., 0] <= 0.7, lambda: (losses.Dice(), None), "ignored_weights"),
    "labels with no last axis": (STEPS, STEPS[..., 0], STEPS[..., 0].round(), lambda: ("mse", None), "weight_shape"),
}
# fmt: on


@pytest.mark.parametrize(("x", "y", "weights", "parts", "code"), cases(WEIGHED_WRONGLY, 4))
def test_weights_that_would_not_act_are_refused(x, y, weights, parts, code):
    model = make(x, None if y is IDS else "sigmoid", *parts(), weighted=True)
    if CONFIGURATION == "tf_keras" and (code, weights.ndim) == ("weight_shape", 1):
        # tf_keras gives such weights the axis of the steps by itself.
        errors = (y - 1 / (1 + np.exp(-x)))[..., 0] ** 2
        close(fit(model, x, y, sample_weight=weights)["loss"], np.mean(errors * weights[:, None]))
    else:
        assert refusal(model, x, y, sample_weight=1.0 * weights, guard=False).code == code


@on_torch
def test_the_fixes_for_weights_work():
    y = STEPS[::-1].copy()
    model = make(STEPS, None, "mse")
    assert "w = w[:, None]" in str(refusal(model, STEPS, y, sample_weight=WEIGHTS))
    expected = np.mean((y - STEPS)[..., 0] ** 2 * WEIGHTS[:, None])
    close(fit(model, STEPS, y, sample_weight=WEIGHTS[:, None])["loss"], expected)


def without(label):
    return lambda y, p: ops.sum(ops.where(y == label, 0.0, ops.square(y - p)))


def needs_six_rows(y, p):
    return ops.mean(ops.square(ops.reshape(y, (6, 1)) - p))


# fmt: off
RIGHT = {
    "quantiles": (WIDE, COLUMN, None, lambda: (pinball, None)),
    "a ranking, with weights": (COLUMN, VECTOR, WEIGHTS, lambda: (Subclass(ranking), None)),
    "a scalar, with equal weights": (COLUMN, VECTOR[:, None], np.full(6, 2.0), lambda: (scalar_mse, None)),
    "a mean and a spread": (WIDE, COLUMN, WEIGHTS, lambda: (gaussian, None)),
    "a term for the batch, with no weight of 0": (COLUMN, COLUMN, WEIGHTS + 1, lambda: (lambda y, p: ops.abs(y - p)[:, 0] + scalar_mse(y, p), None)),
    "a penalty on all outputs": (COLUMN, VECTOR, WEIGHTS, lambda: (lambda y, p: ops.abs(y - p)[:, 0] + ops.var(p), None)),
    "a loss that finds its padding": (STEPS, np.where(STEPS > 0.5, -1, 0.5), 1.0 * (STEPS[..., 0] <= 0.5), lambda: (without(-1), None)),
    "the best of three": (WIDE, COLUMN, None, lambda: (lambda y, p: ops.min(ops.abs(y - p), -1), None)),
    "the mean of three": (WIDE, COLUMN, None, lambda: (lambda y, p: ops.abs(y - ops.mean(p, -1, keepdims=True)), None)),
    "the mean of three, for counts": (WIDE, IDS[:, None], None, lambda: (lambda y, p: ops.abs(ops.cast(y, "float32") - ops.mean(p, -1, keepdims=True)), None)),
    "labels that hold more": (COLUMN, WIDE, None, lambda: (lambda y, p: y[:, 1] * ops.abs(y[:, 0] - p[:, 0]), None)),
    "dummy labels": (WIDE, VECTOR, None, lambda: (lambda _, p: ops.mean(p, -1), None)),
    "contrastive": (WIDE, VECTOR, WEIGHTS, lambda: (contrastive, None)),
    "distributions": (COLUMN, VECTOR, None, lambda: (sorted_distance, lambda y, p: ops.mean(p) - ops.mean(y))),
    "dice": (STEPS, STEPS.round(), None, lambda: (losses.Dice(), None)),
    "dice by sample": (STEPS, STEPS.round(), WEIGHTS, lambda: (losses.Dice(axis=(1, 2)), None)),
    "circle": (WIDE, IDS, WEIGHTS, lambda: (losses.Circle(gamma=2.0), None)),
    "written for a vector": (COLUMN, VECTOR, None, lambda: ("mse", lambda y, p: ops.abs(y - p[:, 0]))),
    "a term written for a vector": (COLUMN, VECTOR, None, lambda: ("mse", lambda y, p: ops.mean(losses.mean_absolute_error(y, p)) + scalar_mse(y[:, None], p))),
    "a fixed batch size": (COLUMN, VECTOR, None, lambda: (needs_six_rows, None)),
    "stock metrics": (COLUMN, VECTOR, WEIGHTS, lambda: ("huber", ["mae", metrics.RootMeanSquaredError(), metrics.R2Score()])),
    "a crossentropy by hand": (WIDE, IDS[:, None], WEIGHTS, lambda: (lambda y, p: -ops.log(ops.take_along_axis(p, ops.cast(y, "int32"), 1)), None)),
}
# fmt: on


@pytest.mark.parametrize(("x", "y", "weights", "parts"), cases(RIGHT, 4))
def test_a_correct_part_keeps_its_number(x, y, weights, parts):
    stock, ours = (
        fit(make(x, "relu", *parts(), kind), x, y, guard=False, sample_weight=weights, batch_size=6)
        for kind in ("stock", "safe")
    )
    close(list(ours.values()), list(stock.values()))


@spread
def test_trying_a_part_leaves_no_trace():
    class Counting(Summing):
        def update_state(self, y_true, y_pred, sample_weight=None):
            self.shapes.append(y_pred.shape[0])
            super().update_state(y_true, y_pred)

    rows, generator, critic = (
        [],
        np.random.default_rng(0),
        layers.Dense(2, kernel_initializer="ones"),
    )
    draws = []

    def loss(y, p):
        rows.append(p.shape[0])
        draws.append((generator.random(), random.random()))
        return ops.mean(ops.square(critic(y) - critic(p)), -1)

    metric = Counting()
    vars(metric)["shapes"] = []
    model = make(COLUMN, None, loss, metric)
    random.seed(1)
    logs = fit(model, COLUMN, VECTOR[:, None], guard=False, batch_size=6)
    close(logs["loss"], np.mean((COLUMN[:, 0] - VECTOR) ** 2))
    close(logs["summing"], np.abs(COLUMN[:, 0] - VECTOR).sum())
    assert {*rows, *metric.shapes} <= {6, None, 2}  # A dry run may have 2 rows. A trial has 8.
    close([draw for draw, _ in draws], np.random.default_rng(0).random(len(draws)))


@spread
def test_trying_an_eager_part_leaves_its_python_state():
    class InNumPy(metrics.Metric):
        def __init__(self):
            super().__init__(name="total")
            self.total = np.zeros(1)

        def update_state(self, y_true, y_pred, sample_weight=None):
            if is_concrete(y_pred):
                self.total[:] += np.abs(to_numpy(y_true) - to_numpy(y_pred)).sum()

        def reset_state(self):
            self.total[:] = 0

        def result(self):
            return ops.convert_to_tensor(self.total[0], "float32")

    def loss(y, p):
        nonlocal seen_trial
        seen_trial |= p.shape[0] == 8
        sizes.append(p.shape[0])
        return ops.abs(y - p)[:, 0]

    seen_trial, sizes = False, collections.deque()
    model = make(COLUMN, None, loss, InNumPy(), run_eagerly=True, jit_compile=False)
    close(fit(model, COLUMN, VECTOR[:, None])["total"], np.abs(COLUMN[:, 0] - VECTOR).sum())
    assert (seen_trial, 8 in sizes) == (False, False)


@spread
@pytest.mark.parametrize(
    ("loss", "pad"), [(scalar_mse, 5), (without(0), 0), (without(-1), -1), ("mse", 5)]
)
def test_a_mask_that_a_scalar_loss_cannot_take(loss, pad):
    x = np.float32([[[2], [0], [0]], [[1], [3], [3]]])
    y = np.where(x == 0, pad, x)
    model = make(x, None, loss, masked=True)
    if loss is scalar_mse:
        assert refusal(model, x, y).code == "scored_padding"
        model.check_masks = False
        model.compile("sgd", loss)
    close(fit(model, x, y)["loss"], 50 / 6 * (loss is scalar_mse))


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize(
    ("x", "y", "weights", "is_right"),
    [
        (COLUMN, VECTOR[:, None], WEIGHTS[:, None], True),
        (STEPS, STEPS[::-1], STEPS[..., 0], True),
        (STEPS, STEPS[::-1], WEIGHTS[:, None], True),
        (COLUMN, WIDE, WEIGHTS[:, None], False),
        (WIDE, COLUMN, WEIGHTS[:, None], False),
    ],
)
def test_sizes_that_are_known_only_when_the_step_runs(x, y, weights, is_right):
    import tensorflow as tf

    specs = [
        tf.TensorSpec((None, *x.shape[1:])),
        *(tf.TensorSpec([None] * a.ndim) for a in (y, weights)),
    ]
    dataset = tf.data.Dataset.from_generator(
        lambda: [(x, y, weights)], output_signature=tuple(specs)
    )
    model, options = make(x, None, "mse", "mae"), {"steps": 1, "verbose": 0}
    if is_right:
        errors = np.mean((x - y) ** 2, -1).reshape(6, -1)
        close(model.evaluate(dataset.repeat(), **options)[0], np.mean(errors * weights))
    else:
        with pytest.raises(sl.SafeLayersError, match="broadcast"):
            model.evaluate(dataset.repeat(), **options)


def stock_parts():
    for module, base in (losses, losses.Loss), (metrics, metrics.Metric):
        for name, cls in sorted(vars(module).items()):
            row = builtin_specs.KNOWN.get(name.lower())
            if isinstance(cls, type) and issubclass(cls, base) and row and row.is_per_position:
                yield pytest.param(cls, id=f"{name} {base.__name__}")


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.parametrize("cls", list(stock_parts()))
def test_a_stock_part_that_is_spared_the_trials_would_pass_them(cls):
    part = cls(k=2) if "TopK" in cls.__name__ else cls()
    spec = builtin_specs.builtin_spec(part)
    layouts = [(() if HAS_VECTORS else (1,), (1,)), ((1,), ()), ((5, 3), (5, 3))]
    if spec.form is not builtin_specs.Form.UNITS and spec.family != "regression":
        is_ids = spec.form is builtin_specs.Form.IDS
        layouts = [((1,), (3,)), ((5,), (5, 3))] if is_ids else [((3,), (3,)), ((5, 3), (5, 3))]
    for given, output in layouts[: 2 if spec.needs_matrices else None]:
        trial = Trial(part, Layout(given, output, output[:-1], ("float32",) * 2), False)
        trial.spec = spec.but(is_per_position=False)
        assert broadcast_law.find(trial) is None
        fails_aloud = cls is metrics.BinaryCrossentropy and not given  # It takes no vector.
        assert WeightLaw(trial).is_exact or not output or fails_aloud


@on_torch
def test_each_part_is_tried_once_for_a_compile(monkeypatch):
    calls, call = [], Trial.__call__
    monkeypatch.setattr(Trial, "__call__", lambda *x, **k: calls.append(1) or call(*x, **k))
    model = make(STEPS, None, lambda y, p: ops.abs(y - p)[..., 0], rmse)
    fit(model, STEPS, STEPS, batch_size=2)
    first = len(calls)
    fit(model, STEPS, STEPS, batch_size=4, validation_data=(STEPS, STEPS), epochs=2)
    assert len(calls) == first > 0


@spread
@pytest.mark.parametrize("loss", ["mse", lambda y, p: ops.square(y - p)[:, 0]])
def test_a_missing_target_of_weight_0_changes_nothing(loss):
    y, kept = np.where(WEIGHTS == 0, np.nan, VECTOR), WEIGHTS != 0
    model = make(COLUMN, None, loss, ["mae", sl.AutoRMSE()])
    logs, errors = fit(model, COLUMN, y, sample_weight=WEIGHTS), (VECTOR - COLUMN[:, 0])
    expected = (
        np.mean(errors**2 * WEIGHTS),
        np.abs(errors[kept]).mean(),
        np.sqrt(np.mean(errors[kept] ** 2)),
    )
    close([logs[name] for name in ("loss", "mae", "rmse")], expected)


@pytest.mark.needs_tensorflow
@spread
@pytest.mark.parametrize("case", ["bare", "masked", "weighted", "own mask", "scalar", "ours"])
def test_the_padding_of_a_pipeline_is_not_scored(case):
    rows = [np.full((length, 1), 2, "float32") for length in (1, 4)]
    source = rows, rows, *[[np.ones(len(row), "float32") for row in rows]] * (case == "weighted")
    dataset = sl.data.pipeline(source, 2, training=False).map(lambda *batch: batch)
    inputs = keras.Input((None, 1))
    hidden = layers.Masking()(inputs) if case in ("masked", "scalar") else inputs
    model = sl.SafeModel(inputs, layers.Dense(1, kernel_initializer="ones")(hidden))
    own_mask = without(-1)
    loss = {"own mask": own_mask, "scalar": scalar_mse, "ours": own_mask}.get(case, "mse")
    given = [] if case == "own mask" else [sl.AutoRMSE()]
    model.compile("sgd", loss, metrics=given, jit_compile=XLA)
    if case in ("bare", "scalar", "ours"):
        with pytest.raises(sl.SafeLayersError, match="scored_padding"):
            model.evaluate(dataset, verbose=0)
    else:
        close(model.evaluate(dataset, verbose=0), 0)


@on_torch
@pytest.mark.parametrize(
    ("metric", "y", "fix"),
    [
        (rmse, COLUMN, "AutoRMSE()"),
        (r2, COLUMN, "AutoR2()"),
        (rmse, WIDE, 'AutoRMSE("pooled")'),
        (lambda y, p: ops.max(ops.abs(y - p)), COLUMN, "Make it a Metric"),
        (scalar_mse, COLUMN, None),
    ],
)
def test_check_finds_a_metric_that_depends_on_the_batches(metric, y, fix):
    model = make(y, None, "mse", metric, "stock")
    report = sl.check(model, y[::-1].copy(), y, batch_size=2, verbose=False, seconds=None)
    fixes = [x.fix for x in report.findings if x.code == "batch_averaged_metric"]
    assert [fix in x for x in fixes] == [True] * (fix is not None)


@on_torch
def test_check_finds_a_metric_that_broadcasts():
    model = make(COLUMN, None, "mse", rmse, "stock")
    options = {"verbose": False, "seconds": None}
    assert sl.check(model, COLUMN, VECTOR, **options).findings[0].code == "broadcast"
    report = sl.check(model, COLUMN, VECTOR, callbacks=[sl.Guard(allow="broadcast")], **options)
    assert "broadcast" not in [finding.code for finding in report.findings]


@on_torch
@pytest.mark.parametrize("how", ["partial", "wraps"])
def test_a_wrapper_with_a_stock_name_is_not_the_stock_function(how):
    stock = losses.sparse_categorical_crossentropy
    loss = functools.partial(stock, from_logits=True)
    loss = functools.update_wrapper(
        loss if how == "partial" else lambda y, p: stock(y, p, True), stock
    )
    expected = np.mean(np.log(np.exp(WIDE).sum(1)) - WIDE[range(6), IDS])
    close(fit(make(WIDE, None, loss), WIDE, IDS)["loss"], expected)
    if how == "partial":  # Its arguments are known, so it is still checked.
        assert refusal(make(WIDE, "softmax", loss), WIDE, IDS).code == "logits_mismatch"
