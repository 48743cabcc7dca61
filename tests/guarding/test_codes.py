"""Every refusal has a code, and one that a user may mean has a way out."""
# ruff: noqa: E501 - the tables have a case a line

import ast
import pathlib

import numpy as np
import pytest

import safelayers as sl
from safelayers.checks.rules import STAGES
from safelayers.codes import CODES
from tests.metrics.test_stock_parts import BINARY, CATEGORICAL, SPARSE, cases, fit, make, on_torch
from tests.reading.test_laws import COLUMN, IDS, VECTOR, WEIGHTS, WIDE, refusal, scalar_mse
from tests.references import log_softmax, sigmoid
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread

layers, losses, metrics = keras.layers, keras.losses, keras.metrics
ROOT = pathlib.Path(__file__).parents[2]
BITS, ROWS = IDS % 2, np.eye(3, dtype="float32")[IDS]
NOISE = np.random.default_rng(0).random((6, 3), "float32")
TOP_TWO = np.float32(0.7) * ROWS + np.float32(0.2) * np.roll(ROWS, 1, 1)


@on_torch
def test_every_refusal_names_a_code_of_the_catalogue():
    rules = {rule.__name__ for rules in STAGES.values() for rule in rules}
    used = set(rules)
    for path in pathlib.Path(sl.__file__).parent.rglob("*.py"):
        if path.name == "codes.py":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used |= {x.value for x in nodes if isinstance(x, ast.Constant) and x.value in CODES}
        for call in (x for x in nodes if isinstance(x, ast.Call)):
            codes = [x.value for x in call.keywords if x.arg == "code"]
            if ast.unparse(call.func) in ("SafeLayersError", "faults.refuse"):
                assert len(call.args) == 2, f"{path}:{call.lineno}"
                codes.append(call.args[1])
            known = (x.value in CODES for x in codes if isinstance(x, ast.Constant))
            assert all(known), f"{path}:{call.lineno}"
    assert used == set(CODES)
    assert {*rules, "not_compiled"} == {name for name, code in CODES.items() if code.severities}


@on_torch
@pytest.mark.parametrize(
    ("allow", "words"),
    [
        (["brodcast"], "nearest is 'broadcast'"),
        ("Lost_Mask", "'lost_mask'"),
        (3, "no code"),
        (["label_range"], "cannot allow"),
    ],
)
def test_what_allow_does_not_take(allow, words):
    with pytest.raises(sl.SafeLayersError, match=words):
        sl.Guard(allow=allow)


@spread
@pytest.mark.parametrize(
    ("x", "y", "loss", "code"),
    [
        (WIDE, IDS + 1, SPARSE, "label_range"),
        (WIDE * np.nan, IDS, SPARSE, "nonfinite_data"),
        (WIDE, ROWS * np.nan, CATEGORICAL, "label_range"),
        (WIDE, ROWS, SPARSE, "label_form"),
    ],
)
def test_what_can_only_be_wrong_has_no_way_out(x, y, loss, code):
    everything = sl.Guard(allow=[name for name, x in CODES.items() if x.can_be_allowed])
    for callbacks in [], [everything]:
        error = refusal(make(x, "softmax", loss), x, y, callbacks=callbacks)
        assert (error.code, f"Error code: {code}" in str(error)) == (code, True)
        assert "allow" not in str(error)


@spread
def test_an_error_inside_a_layer_keeps_its_code():
    with pytest.raises(sl.SafeLayersError) as caught:
        layers.Lambda(lambda x: sl.reshape(x, (2,)), output_shape=(2,))(ops.ones((4, 3)))
    assert caught.value.code == "shape_mismatch"


def crossentropy(y):
    return -np.mean(np.sum(y * log_softmax(WIDE.astype("float64")), -1))


def binary_crossentropy(y):
    return np.mean(np.logaddexp(0, COLUMN[:, 0]) - y * COLUMN[:, 0])


# The output, the activation, the labels, the loss and the metric, `fit`'s arguments, the code and the loss's value.
# fmt: off
MEANT = {
    "a teacher's top two": (WIDE, "softmax", TOP_TWO, lambda: (CATEGORICAL, "accuracy"), {}, "label_form", crossentropy(TOP_TWO)),
    "several classes under a softmax": (WIDE, "softmax", TOP_TWO > 0, lambda: (sl.AutoCrossentropy(), None), {}, "label_form", crossentropy(TOP_TWO > 0)),
    "a scalar loss": (COLUMN, None, VECTOR, lambda: (scalar_mse, None), {"sample_weight": WEIGHTS}, "ignored_weights", np.mean((COLUMN[:, 0] - VECTOR) ** 2) * WEIGHTS.mean()),
    "a cut on logits": (COLUMN, None, BITS, lambda: (losses.BinaryCrossentropy(True), metrics.Recall()), {}, "wrong_metric", binary_crossentropy(BITS)),
    "loud noise": (COLUMN, None, BITS + 0.45, lambda: (losses.BinaryCrossentropy(True), None), {}, "soft_label_range", binary_crossentropy(BITS + 0.45)),
    "loud noise for ours": (COLUMN, None, BITS + 0.45, lambda: (sl.AutoCrossentropy(), None), {}, "soft_label_range", binary_crossentropy(BITS + 0.45)),
    "counts": (WIDE, "softmax", ROWS * 3 + 1, lambda: (CATEGORICAL, None), {}, "label_form", crossentropy(ROWS * 3 + 1)),
    "rewards of 0 and 1": (WIDE, "softmax", ROWS * BITS[:, None], lambda: (CATEGORICAL, None), {}, "label_form", crossentropy(ROWS * BITS[:, None])),
    "a linear output": (COLUMN, None, BITS, lambda: (BINARY, None), {}, "logits_mismatch", -np.mean(np.log(np.abs(1 - BITS - COLUMN[:, 0])))),
    "class weights twice": (WIDE, None, IDS, lambda: (sl.AutoCrossentropy(class_weight=[2, 2, 2]), None), {"class_weight": {0: 3, 1: 3, 2: 3}}, "class_weight", 6 * crossentropy(ROWS)),
}
# fmt: on


@pytest.mark.parametrize(
    ("x", "activation", "y", "parts", "options", "code", "loss"), cases(MEANT, 4)
)
@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_the_way_out_works(kind, x, activation, y, parts, options, code, loss):
    y, model = y.astype("float32"), make(x, activation, *parts(), kind)
    error = refusal(model, x, y, **options)
    assert error.code == code
    assert f'Guard(allow=["{code}"])' in str(error).splitlines()[-1]
    close(
        fit(model, x, y, callbacks=[sl.Guard(), sl.Guard(allow=[code])], **options)["loss"],
        loss,
        1e-4,
    )
    close(fit(model, x, y, **options)["loss"], loss, 1e-4)  # It lasts as the guard does.


@on_torch
@pytest.mark.parametrize("name", MEANT)
@pytest.mark.parametrize("kind", ["safe", "stock"])
def test_check_gives_the_same_code_and_honours_it(kind, name):
    x, activation, y, parts, options, code, _ = MEANT[name]
    y, model = y.astype("float32"), make(x, activation, *parts(), kind)

    def errors(**more):
        findings = sl.check(model, x, y, verbose=False, seconds=None, **options, **more).findings
        return [x.code for x in findings if x.severity == "error" and x.code != "learning_rate"]

    assert errors(callbacks=[sl.Guard(allow=[code])]) == []
    assert errors() == [code]
    assert refusal(model, x, y, **options).code == code  # `check` has allowed nothing for good.


@spread
@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_a_series_that_ends_in_its_failures(kind):
    y = np.repeat([0, 1], [80, 20])
    x, options = np.float32(y[:, None]), {"validation_split": 0.2, "batch_size": 20}
    assert (
        refusal(make(x, "sigmoid", BINARY, kind=kind), x, y, **options).code == "validation_classes"
    )
    callbacks = [sl.Guard(), sl.Guard(allow=["validation_classes"])]
    logs = fit(make(x, "sigmoid", BINARY, kind=kind), x, y, callbacks=callbacks, **options)
    close(logs["val_loss"], -np.log(sigmoid(1.0)), 1e-4)


# fmt: off
RECIPES = {
    "noise": (COLUMN, None, losses.BinaryCrossentropy(True), BITS + 0.05 * NOISE[:, 0]),
    "rewards": (WIDE, "softmax", CATEGORICAL, ROWS * np.float32([2.5, -1, 0, 1, 0.3, 255])[:, None]),
    "noise on either side": (COLUMN, None, losses.BinaryCrossentropy(True), BITS + 0.6 * NOISE[:, 0] - 0.3),
    "noise for ours": (COLUMN, "sigmoid", sl.AutoCrossentropy(), BITS + 0.05 * NOISE[:, 0]),
    "noisy rows": (WIDE, "softmax", CATEGORICAL, ROWS + 0.05 * NOISE),
    "rows with noise on either side": (WIDE, "softmax", CATEGORICAL, ROWS + 0.1 * NOISE - 0.05),
    "class weights": (WIDE, "softmax", CATEGORICAL, ROWS * np.float32([0.5, 2, 3])),
}
# fmt: on


@pytest.mark.parametrize(("x", "activation", "loss", "y"), cases(RECIPES, 2))
def test_a_common_recipe_is_accepted(x, activation, loss, y):
    expected = crossentropy(y) if y.ndim > 1 else binary_crossentropy(y)
    close(fit(make(x, activation, loss, "accuracy"), x, y)["loss"], expected, 1e-4)
    report = sl.check(make(x, activation, loss, kind="stock"), x, y, verbose=False, seconds=0)
    assert not {"label_form", "label_range", "soft_label_range"} & {x.code for x in report.findings}


def test_noisy_labels_for_a_sigmoid():
    model, y = make(COLUMN, "sigmoid", BINARY), BITS + 0.05 * NOISE[:, 0]
    if CONFIGURATION == "torch":  # Keras's own loss fails there.
        assert "write AutoCrossentropy()" in str(refusal(model, COLUMN, y))
    else:
        close(fit(model, COLUMN, y)["loss"], binary_crossentropy(y))


@spread
@pytest.mark.parametrize("loss", [lambda: CATEGORICAL, lambda: "mse", sl.AutoCrossentropy])
def test_dummy_labels_for_an_output_of_no_weight(loss):
    inputs = keras.Input((3,))
    outputs = [layers.Dense(3, "softmax", kernel_initializer="identity")(inputs) for _ in "ab"]
    model = sl.SafeModel(inputs, outputs)
    model.compile("sgd", [SPARSE, loss()], loss_weights=[1, 0], jit_compile=XLA)
    y = [IDS, np.zeros((6, 1 if loss() == "mse" else 3), "float32")]
    assert sl.check(model, WIDE, y, verbose=False, seconds=0).ok
    close(fit(model, WIDE, y)["loss"], crossentropy(ROWS))


@spread
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # by Keras's own MeanIoU
@pytest.mark.parametrize("void", [255, -1])
def test_void_pixels_beside_a_loss_of_ones_own(void):
    y = np.where(WEIGHTS == 0, void, IDS)
    metric = metrics.MeanIoU(3, "iou", sparse_y_pred=False)
    model = make(ROWS, None, lambda _, p: ops.mean(p, -1), metric)
    close(fit(model, ROWS, y)["iou"], 1)
    assert refusal(model, ROWS, IDS + 1).code == "label_range"


@pytest.mark.only("torch", "jax")
def test_a_correlation_on_a_last_batch_of_one():
    model = make(COLUMN, None, "mse", metrics.PearsonCorrelation(axis=0))
    with pytest.raises(sl.SafeLayersError, match=r"(?s)single row.*allow=\[\"nonfinite_metric"):
        fit(model, COLUMN, VECTOR, batch_size=5)
    fit(model, COLUMN, VECTOR, batch_size=5, callbacks=[sl.Guard(allow="nonfinite_metric")])


@spread
@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_more_losses_than_outputs(kind):
    error = refusal(make(COLUMN, None, ["mse", "mae"], kind=kind), COLUMN, VECTOR)
    assert (error.code, "mean_absolute_error" in str(error)) == ("unused_loss", True)


@on_torch
def test_a_step_of_ones_own_may_keep_several_losses_in_compile():
    class Summing(keras.Model):
        def test_step(self, data):
            return {"sum": sum(loss(data[1], self(data[0])) for loss in self.loss)}

    inputs = keras.Input((1,))
    model = Summing(inputs, layers.Dense(1, kernel_initializer="ones")(inputs))
    model.compile("sgd", [losses.MeanSquaredError(), losses.MeanAbsoluteError()])
    logs = model.evaluate(COLUMN, COLUMN + 2, callbacks=[sl.Guard()], verbose=0, return_dict=True)
    close(logs["sum"], 6)


@spread
@pytest.mark.parametrize(
    ("kind", "loss", "row", "options"),
    [
        ("safe", "mse", 300, {"shuffle": True}),
        ("guard", "mse", 300, {"shuffle": True}),
        ("safe", "mse", 390, {"validation_split": 0.2}),
        ("guard", "mse", 390, {"validation_split": 0.2}),
        ("safe", sl.AutoCrossentropy(), 300, {"shuffle": True}),
    ],
)
def test_a_missing_target_is_named_by_its_row_in_the_data(kind, loss, row, options):
    x, y, weights = np.ones((400, 1), "float32"), np.arange(400.0) % 2, np.ones(400, "float32")
    y[[7, row]], weights[7] = np.nan, 0
    with pytest.raises(sl.SafeLayersError, match=f"row {row} of the data.*weight of 0") as caught:
        fit(make(x, None, loss, kind=kind), x, y, sample_weight=weights, batch_size=40, **options)
    assert "nan_to_num" not in str(caught.value)
