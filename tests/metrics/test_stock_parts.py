"""Keras's own losses and metrics in a guarded model: the right number, or a named error."""
# ruff: noqa: E501 - the tables have a case a line

import numpy as np
import pytest

import safelayers as sl
from safelayers.reading import builtin_specs
from tests.references import ids
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread

layers, losses, metrics = keras.layers, keras.losses, keras.metrics
on_torch = pytest.mark.only("torch")
BITS, SMALL = np.array([0, 0, 1, 1]), np.array([[-0.3], [-0.3], [0.3], [0.3]], "float32")
IDS = np.array([0, 1, 2, 1])
ROWS = np.eye(3, dtype="float32")[IDS]
SCORES = 2 * ROWS - 1
PAIRS = np.c_[-SMALL, SMALL]
MANY = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]], "float32")
VOID = np.array([0, 1, 255, 1])
PADDED = np.array([[[-1], [1], [0]], [[1], [0], [0]]], "float32")  # 0 is masked


def on_logits():
    return losses.BinaryCrossentropy(from_logits=True)


def make(x, activation, loss, metric=None, kind="safe", masked=False, weighted=False, **options):
    """A model whose logits are its inputs. `kind` is "safe", "guard" or "stock"."""
    inputs = keras.Input(x.shape[1:])
    hidden = layers.Masking()(inputs) if masked else inputs
    outputs = layers.Dense(x.shape[-1], activation, kernel_initializer="identity")(hidden)
    model = (sl.SafeModel if kind == "safe" else keras.Model)(inputs, outputs)
    given = [] if metric is None else metric if isinstance(metric, list) else [metric]
    options = {"jit_compile": XLA, "weighted_metrics" if weighted else "metrics": given} | options
    model.compile(keras.optimizers.SGD(1e-6), loss, **options)
    return model


def fit(model, x, y, guard=True, **options):
    options = {"verbose": 0, "shuffle": False, "callbacks": [sl.Guard()] * guard} | options
    return {name: values[0] for name, values in model.fit(x, y, **options).history.items()}


def cases(table, compiled):
    """All on torch. The first `compiled` also run, in turn, where there is a compiler."""
    return [
        pytest.param(*case, id=name, marks=spread if index < compiled else on_torch)
        for index, (name, case) in enumerate(table.items())
    ]


AUTO, SPARSE = sl.AutoCrossentropy, "sparse_categorical_crossentropy"
BINARY, CATEGORICAL = "binary_crossentropy", "categorical_crossentropy"
# The inputs, the labels, the activation, the loss and the metric, and words of the error.
# fmt: off
WRONG = {
    "auc on logits": (SMALL, BITS, None, lambda: (AUTO(), metrics.AUC()), r"AutoAUC\(\)"),
    "recall on logits": (SMALL, BITS, None, lambda: (on_logits(), metrics.Recall()), "AutoRecall"),
    "f1 on one unit": (SMALL, BITS[:, None] * 1.0, "sigmoid", lambda: (BINARY, metrics.F1Score()), "AutoF1"),
    "iou of one-hot": (SCORES, ROWS, "softmax", lambda: (AUTO(), metrics.MeanIoU(3)), "AutoIoU"),
    "precision of two": (PAIRS, np.eye(2)[BITS], "softmax", lambda: (CATEGORICAL, metrics.Precision()), "AutoPrecision"),
    "top k of void": (SCORES, VOID, None, lambda: (AUTO(ignore_class=255), metrics.SparseTopKCategoricalAccuracy(2)), r"labelled 255.*AutoAccuracy\(top_k=2\)"),
    "loss on logits": (SCORES, IDS, None, lambda: (SPARSE, None), "from_logits=True"),
    "masks of 255": (SMALL, BITS * 255, "sigmoid", lambda: (BINARY, None), "y / 255"),
    "label 3 of 3": (SCORES, IDS + 1, "softmax", lambda: (SPARSE, None), "label 3.*1-based"),
    "precision on logits": (SMALL, BITS, None, lambda: (AUTO(), metrics.Precision(0.3)), "cuts the output at 0.3"),
    "binary iou on logits": (SMALL, BITS, None, lambda: (AUTO(), metrics.BinaryIoU()), "AutoIoU"),
    "binary accuracy on logits": (SMALL, BITS, None, lambda: (on_logits(), metrics.BinaryAccuracy()), "threshold of 0"),
    "a function on logits": (SMALL, BITS, None, lambda: (on_logits(), metrics.binary_accuracy), "AutoAccuracy"),
    "a count on logits": (SMALL, BITS, None, lambda: (AUTO(), metrics.FalseNegatives()), "threshold of 0"),
    "a curve on logits": (SMALL, BITS, None, lambda: (AUTO(), metrics.RecallAtPrecision(0.5)), '"sigmoid"'),
    "average precision": (SMALL, BITS, None, lambda: (AUTO(), metrics.AUC(curve="PR")), r'AutoAUC\("PR"\)'),
    "auc of a regression": (SMALL, BITS, None, lambda: ("mse", metrics.AUC()), "but got -0.3"),
    "auc squashed twice": (SMALL, BITS, "sigmoid", lambda: (BINARY, metrics.AUC(from_logits=True)), "twice"),
    "auc of a softmax": (SCORES, ROWS, "softmax", lambda: (CATEGORICAL, metrics.AUC()), "AutoAUC"),
    "a cut at 0 of a sigmoid": (SMALL, BITS, "sigmoid", lambda: (BINARY, metrics.BinaryAccuracy(threshold=0)), "one side"),
    "binary accuracy of classes": (SCORES, ROWS, "softmax", lambda: (CATEGORICAL, metrics.BinaryAccuracy()), "exclude each other"),
    "f1 with a cut on logits": (SCORES, MANY, None, lambda: (on_logits(), metrics.F1Score(threshold=0.5)), "AutoF1"),
    "f1 by argmax of several": (SCORES, MANY, "sigmoid", lambda: (BINARY, metrics.F1Score()), "sums to 2.*AutoF1"),
    "iou of ids": (SCORES, IDS, "softmax", lambda: (AUTO(), metrics.MeanIoU(3)), "AutoIoU"),
    "iou of a sigmoid": (SMALL, BITS, "sigmoid", lambda: (BINARY, metrics.MeanIoU(2)), "holds scores"),
    "iou of too few": (SCORES, IDS, None, lambda: (AUTO(), metrics.MeanIoU(2, sparse_y_pred=False)), "num_classes=3"),
    "iou of an ignored class": (SCORES, IDS, None, lambda: (AUTO(ignore_class=0), metrics.MeanIoU(3, sparse_y_pred=False)), "labelled 0"),
    "equality of scores": (SMALL, BITS, "sigmoid", lambda: (BINARY, metrics.Accuracy()), "AutoAccuracy"),
    "rows for ids": (SCORES, IDS, None, lambda: (AUTO(), metrics.CategoricalAccuracy()), "one label a unit"),
    "ids for rows": (SCORES, ROWS, None, lambda: (AUTO(), metrics.SparseCategoricalAccuracy()), "one class id"),
    "precision of ids": (PAIRS, BITS, "softmax", lambda: (SPARSE, metrics.Precision(class_id=1)), r"AutoPrecision\(class_id=1\)"),
    "argmax of one unit": (SMALL, BITS, "sigmoid", lambda: (BINARY, metrics.CategoricalAccuracy()), "only one"),
    "void beside a stock loss": (SCORES, VOID, None, lambda: (losses.SparseCategoricalCrossentropy(True, 255), metrics.SparseCategoricalAccuracy()), "labelled 255"),
    "void in a binary count": (SMALL, VOID, "sigmoid", lambda: (AUTO(ignore_class=255), metrics.Recall()), "labelled 255"),
    "signs as labels": (SMALL, 2 * BITS - 1, None, lambda: ("hinge", metrics.Precision(0)), "label -1"),
    "soft labels": (SMALL, BITS * 0.8 + 0.1, "sigmoid", lambda: (BINARY, metrics.Recall()), "label 0.1"),
    "a margin cut at a half": (SMALL, BITS, None, lambda: ("hinge", metrics.BinaryAccuracy()), "threshold of 0"),
    "accuracy of a regression": (SMALL, BITS + 0.25, None, lambda: ("mse", "accuracy"), '"mae"'),
    "a metric's own from_logits": (SCORES, IDS, None, lambda: (AUTO(), metrics.SparseCategoricalCrossentropy()), "from_logits=True"),
    "binary loss on logits": (SMALL / 3 + 0.5, BITS, None, lambda: (BINARY, None), "it is logits"),
    "focal on logits": (SMALL, BITS, None, lambda: (losses.BinaryFocalCrossentropy(), None), "focal_gamma=2"),
    "dice on logits": (SMALL, BITS, None, lambda: (losses.Dice(), None), "AutoDice"),
    "dice of 255": (SMALL, BITS * 255, "sigmoid", lambda: (losses.Dice(), None), "label 255"),
    "dice of ids": (SCORES, IDS[:, None], "softmax", lambda: (losses.Dice(), None), "AutoDice"),
    "divergence on logits": (SCORES, ROWS, None, lambda: ("kl_divergence", None), "it is logits"),
    "a tanh": (SMALL, BITS, "tanh", lambda: (BINARY, None), "but got -0.29"),
    "a sigmoid twice": (SMALL, BITS, "sigmoid", lambda: (on_logits(), None), "remove from_logits"),
    "a softmax of one": (SMALL, BITS, "softmax", lambda: (BINARY, None), "always 1"),
    "classes of one unit": (SMALL, BITS, "sigmoid", lambda: (CATEGORICAL, None), "only one"),
    "one-hot for a sparse loss": (SCORES, ROWS, "softmax", lambda: (SPARSE, None), "one class id"),
    "ids for a binary loss": (PAIRS, BITS, "softmax", lambda: (BINARY, None), "one label a unit"),
    "several classes a row": (SCORES, MANY, "softmax", lambda: (CATEGORICAL, None), "sums to 2"),
    "ids for a squared error": (SCORES, IDS, "softmax", lambda: ("mse", None), "one-hot"),
    "ids for a hinge": (SCORES, IDS[:, None], None, lambda: ("hinge", None), "one-hot"),
    "a softmax before ctc": (SCORES[None], IDS[None, 1:3], "softmax", lambda: (losses.CTC(), None), "remove the softmax"),
    "a symbol beyond ctc's": (SCORES[None], IDS[None, 1:3] + 1, None, lambda: (losses.CTC(), None), "label 3"),
    "accuracy beside ctc": (SCORES[None], IDS[None, 1:3], None, lambda: (sl.CTCLoss(), "accuracy"), "CharacterErrorRate"),
    "ours beside ctc": (SCORES[None], IDS[None, 1:3], None, lambda: (sl.CTCLoss(), sl.AutoF1()), "CharacterErrorRate"),
}
# fmt: on


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize(("x", "y", "activation", "parts", "words"), cases(WRONG, 9))
def test_a_contradiction_raises_before_any_update(x, y, activation, parts, words):
    model = make(x, activation, *parts())
    before = model.get_weights()
    with pytest.raises(sl.SafeLayersError, match=words):
        fit(model, x, y, guard=False)
    np.testing.assert_equal(model.get_weights(), before)


@spread
@pytest.mark.parametrize("name", ["auc on logits", "top k of void", "label 3 of 3"])
def test_a_callback_protects_a_stock_model(name):
    x, y, activation, parts, words = WRONG[name]
    for loop in ["fit", "evaluate"] if CONFIGURATION == "torch" else ["fit"]:
        model = make(x, activation, *parts(), kind="guard")
        before = model.get_weights()
        with pytest.raises(sl.SafeLayersError, match=words):
            getattr(model, loop)(x, y, callbacks=[sl.Guard()], verbose=0)
        np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_graph_s_own_assertions_do_not_come_first():
    iou = metrics.MeanIoU(3, sparse_y_pred=False)
    model = make(SCORES, "softmax", SPARSE, iou, jit_compile=False)
    with pytest.raises(sl.SafeLayersError, match="label 3"):
        fit(model, SCORES, IDS + 1)


@on_torch
def test_weights_that_an_iou_would_round():
    model = make(SCORES, None, AUTO(), metrics.MeanIoU(3, sparse_y_pred=False), weighted=True)
    with pytest.raises(sl.SafeLayersError, match=r"round down the weight 0.5"):
        fit(model, SCORES, IDS, sample_weight=np.full(4, 0.5))


@pytest.mark.parametrize("ending", ["rescaled", "cosine"])
@spread
def test_probabilities_that_no_sigmoid_made(ending):
    inputs = keras.Input((3,))
    if ending == "rescaled":
        outputs = layers.Rescaling(0.5, 0.5)(layers.Dense(1, "tanh")(inputs))
    else:
        outputs = layers.Dot(1, normalize=True)([layers.Dense(4, "relu")(inputs) for _ in "ab"])
    model = sl.SafeModel(inputs, outputs)
    model.compile("sgd", BINARY, metrics=[metrics.Recall()])
    model.evaluate(SCORES, BITS, verbose=0)


def sparse_on_logits(**settings):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **settings)


TIPPED = np.array([[2, 1, -1], [-1, 1, 2], [-1, -2, 3], [1, 2, -1]], "float32")
# The inputs, the labels, the activation, the loss, the strings and their values.
# fmt: off
SPELT = {
    "logits": (SMALL, BITS, None, AUTO, {"accuracy": 1, "AUC": 1, "Recall": 1}),
    "void": (SCORES, VOID, None, lambda: AUTO(ignore_class=255), {"accuracy": 1, "sparse_categorical_accuracy": 1}),
    "several labels": (TIPPED, MANY, "sigmoid", lambda: BINARY, {"accuracy": 10 / 12}),
    "a stock loss": (SMALL, BITS, None, on_logits, {"acc": 1, "binary_accuracy": 1, "Precision": 1}),
    "far logits": (SMALL * 3 - 3, BITS, None, on_logits, {"AUC": 1, "accuracy": 0.5}),
    "stock void": (SCORES, VOID, None, lambda: sparse_on_logits(ignore_class=255), {"accuracy": 1}),
    "binary void": (SMALL, np.array([0, 255, 1, 255]), None, lambda: AUTO(ignore_class=255), {"accuracy": 1, "Recall": 1}),
    "several logits": (TIPPED, MANY, None, lambda: AUTO("multilabel"), {"accuracy": 10 / 12}),
    "one class a row": (TIPPED, ROWS, "sigmoid", lambda: BINARY, {"accuracy": 0.75}),
    "soft labels": (SMALL, BITS * 0.8 + 0.1, "sigmoid", lambda: BINARY, {"accuracy": 1}),
    "margins": (SMALL, 2 * BITS - 1, None, lambda: "hinge", {"accuracy": 1}),
    "two classes": (PAIRS, np.array([0, 0, 0, 1]), None, AUTO, {"Precision": 0.5, "accuracy": 0.75}),
    "rows of padding": (SCORES[None], ROWS[None] * [[1], [1], [0], [0]], "softmax", lambda: CATEGORICAL, {"accuracy": 1}),
    "classes first": (SCORES.T[None], IDS[None], None, lambda: sparse_on_logits(axis=1), {"accuracy": 1}),
    "a crossentropy": (SMALL, BITS, None, AUTO, {"binary_crossentropy": np.log1p(np.exp(-0.3))}),
}
# fmt: on


@pytest.mark.parametrize(("x", "y", "activation", "loss", "expected"), cases(SPELT, 3))
def test_a_string_gets_the_right_number(x, y, activation, loss, expected):
    for kind in ["safe", "guard"] if CONFIGURATION == "torch" or y is MANY else ["safe"]:
        if kind == "guard" and (x is PAIRS or x.ndim == 3 or "binary_crossentropy" in expected):
            continue  # Keras fails on their shapes as it builds, before a callback is known
        model = make(x, activation, loss(), list(expected), kind)
        runs = [fit(model, x, y, batch_size=2)]
        if CONFIGURATION == "torch":
            runs.append(model.evaluate(x, y, batch_size=1, verbose=0, return_dict=True))
        for logs in runs:
            logs = {name.lower().rstrip("_0123456789"): value for name, value in logs.items()}
            close([logs[name.lower()] for name in expected], list(expected.values()), 1e-4)


@on_torch
def test_accuracy_of_an_output_with_no_axis_of_units():
    inputs = keras.Input((1,))
    model = sl.SafeModel(inputs, layers.Dense(1, kernel_initializer="ones")(inputs)[:, 0])
    for loss in AUTO(), on_logits():
        model.compile("sgd", loss, metrics=["accuracy"])
        close(model.evaluate(SMALL, np.array([0, 0, 0, 1]), verbose=0)[1], 0.75)


@on_torch
def test_accuracy_leaves_out_a_label_that_its_weight_excuses():
    y, weights = np.array([0, 1, -1, 1]), np.array([1, 2, 0, 1], "float32")
    model = make(SCORES, None, AUTO(), "accuracy")
    close(fit(model, SCORES, y, sample_weight=weights)["accuracy"], 1)
    model = make(SCORES, None, AUTO(), metrics.SparseCategoricalAccuracy())
    with pytest.raises(sl.SafeLayersError, match=r"label -1.*weighted_metrics"):
        fit(model, SCORES, y, sample_weight=weights)


@pytest.mark.only("torch", "jax")
def test_padding_under_a_mask():
    y = np.array([[0, 1, 1], [1, 1, 1]])[..., None]
    given = [metrics.BinaryAccuracy(), "Recall"]
    model = make(PADDED, "sigmoid", AUTO(), given, "guard", masked=True)
    close([value for name, value in fit(model, PADDED, y).items() if name != "loss"], 1)
    model = make(PADDED, None, "mse", "mae", "guard", masked=True)
    close(fit(model, PADDED, y)["mae"], 1 / 3)
    model = make(PADDED, "sigmoid", AUTO(), metrics.Recall(), masked=True)
    with pytest.raises(sl.SafeLayersError, match=r"does not read the output's mask.*AutoRecall"):
        fit(model, PADDED, y)


class OwnRecall(metrics.Recall):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(y_true, ops.sigmoid(y_pred), sample_weight)


class OwnCrossentropy(losses.BinaryCrossentropy):
    def call(self, y_true, y_pred):
        return super().call(y_true / 255, ops.sigmoid(y_pred))


class OwnPrecision(metrics.Metric):
    """It is 0 / 0 until something is predicted."""

    def __init__(self):
        super().__init__(name="own")
        self.hits, self.said = (self.add_weight(name=x, initializer="zeros") for x in "ab")

    def update_state(self, y_true, y_pred, sample_weight=None):
        said = ops.cast(y_pred[:, 0] > 0, "float32")
        self.hits.assign_add(ops.sum(said * ops.cast(ops.ravel(y_true), "float32")))
        self.said.assign_add(ops.sum(said))

    def result(self):
        return self.hits / self.said


def own_loss(y_true, y_pred):
    return ops.mean(ops.square(ops.cast(y_true, "float32") - y_pred), -1)


# fmt: off
RIGHT = {
    "told of logits": (SMALL, BITS, None, lambda: (on_logits(), [metrics.AUC(from_logits=True), metrics.BinaryAccuracy(threshold=0), metrics.Precision(0), metrics.BinaryIoU(threshold=0), OwnRecall(), OwnPrecision()])),
    "ranks of logits": (TIPPED, IDS, None, lambda: (sparse_on_logits(), ["accuracy", metrics.SparseTopKCategoricalAccuracy(2), metrics.MeanIoU(3, sparse_y_pred=False)])),
    "a softmax": (TIPPED, ROWS, "softmax", lambda: (CATEGORICAL, ["accuracy", metrics.Precision(class_id=1), metrics.Recall(top_k=1), metrics.F1Score("macro"), metrics.AUC(multi_label=True), metrics.OneHotMeanIoU(3), "mse"])),
    "a sigmoid": (SMALL, BITS, "sigmoid", lambda: (BINARY, ["accuracy", "AUC", metrics.Precision([0.3, 0.7]), metrics.TruePositives(0)])),
    "several labels": (TIPPED, MANY, "sigmoid", lambda: (BINARY, [metrics.AUC(), metrics.Precision(), metrics.F1Score("micro", 0.5), metrics.BinaryAccuracy()])),
    "one-hot logits": (TIPPED, ROWS, None, lambda: (losses.CategoricalCrossentropy(True), [metrics.Precision(top_k=1), metrics.F1Score("micro"), metrics.TopKCategoricalAccuracy(2)])),
    "two units as yes or no": (PAIRS, np.eye(2)[[0, 1, 1, 1]], "softmax", lambda: (BINARY, ["accuracy", metrics.BinaryAccuracy()])),
    "sigmoids as classes": (TIPPED, ROWS, "sigmoid", lambda: (CATEGORICAL, "accuracy")),
    "scores that are not negative": (TIPPED, ROWS, "softplus", lambda: (CATEGORICAL, "accuracy")),
    "a hinge": (SMALL, BITS, None, lambda: ("hinge", metrics.BinaryAccuracy(threshold=0))),
    "margins of classes": (TIPPED, SCORES, None, lambda: ("squared_hinge", "accuracy")),
    "least squares": (SMALL + 0.4, BITS, None, lambda: ("mse", ["accuracy", metrics.Recall(), metrics.AUC()])),
    "a regression": (TIPPED, 9 * SCORES, None, lambda: ("huber", ["mae", metrics.RootMeanSquaredError(), metrics.CategoricalAccuracy()])),
    "a loss of one's own": (SMALL + 0.4, BITS[:, None], None, lambda: (own_loss, ["accuracy", metrics.Precision()])),
    "a subclass": (SMALL, BITS * 255, None, lambda: (OwnCrossentropy(), OwnRecall())),
    "void told twice": (TIPPED, VOID, None, lambda: (sparse_on_logits(ignore_class=255), metrics.MeanIoU(3, ignore_class=255, sparse_y_pred=False))),
    "no void after all": (TIPPED, IDS, None, lambda: (sparse_on_logits(ignore_class=255), metrics.SparseCategoricalAccuracy())),
    "dice": (SMALL, BITS, "sigmoid", lambda: (losses.Dice(), "accuracy")),
    "ctc": (TIPPED[None], IDS[None, 1:3], None, lambda: (losses.CTC(), None)),
}
# fmt: on


@pytest.mark.parametrize(("x", "y", "activation", "parts"), cases(RIGHT, 0))
def test_a_correct_program_keeps_its_numbers(x, y, activation, parts):
    results = []
    for kind in "stock", "safe":
        model = make(x, activation, *parts(), kind)
        logs = fit(model, x, y, guard=False, batch_size=2)
        results.append(np.hstack([np.ravel(value) for value in logs.values()]))
    close(*results)


FORMS = {
    "list": list,
    "tuple": tuple,
    "nested": lambda values: [values],
    "array": np.array,
    "tensor": lambda values: ops.convert_to_tensor(values),
    "tensors": lambda values: [ops.convert_to_tensor(value) for value in values],
}


@spread
@pytest.mark.parametrize("form", FORMS)
def test_a_threshold_for_each_unit(form):
    y = np.eye(2, dtype="float32")[[0, 0, 1, 0]]

    def run(thresholds, *others):
        accuracy = metrics.BinaryAccuracy("right", threshold=FORMS[form](thresholds))
        return fit(make(PAIRS, None, on_logits(), [accuracy, *others]), PAIRS, y)["right"]

    close(run([0.0, 0.0]), np.mean((PAIRS > 0) == y))
    close(run([0.2, 2.0]), np.mean((np.array([0.2, 2.0]) < PAIRS) == y))
    with pytest.raises(sl.SafeLayersError, match=r"BinaryAccuracy cuts the output at 0\.3"):
        run([0.3, 0.6])
    with pytest.raises(sl.SafeLayersError, match="AutoRecall"):
        run([0.0, 0.0], metrics.Recall())


@on_torch
def test_a_threshold_in_a_variable_turns_off_no_other_check():
    def accuracy():
        return metrics.BinaryAccuracy("right", threshold=keras.Variable(0.0, trainable=False))

    assert builtin_specs.builtin_spec(accuracy()).thresholds == ()
    with pytest.raises(sl.SafeLayersError, match="AutoRecall"):
        fit(make(SMALL, None, on_logits(), [accuracy(), metrics.Recall()]), SMALL, BITS)


@on_torch
@pytest.mark.parametrize("form", [np.int64, np.array, ops.convert_to_tensor])
def test_a_setting_need_not_be_a_python_number(form):
    loss = losses.SparseCategoricalCrossentropy(form(True), ignore_class=form(255), axis=form(1))
    spec = builtin_specs.builtin_spec(loss)
    assert (spec.takes, spec.ignore_class, spec.axis) == (builtin_specs.Takes.LOGITS, 255, 1)
    top = builtin_specs.builtin_spec(metrics.SparseTopKCategoricalAccuracy(form(2)))
    assert top.replacement == "AutoAccuracy(top_k=2)"


@on_torch
def test_a_step_is_judged_by_what_it_hands_over():
    class Squashing(sl.SafeModel):
        def compute_step(self, x, y, sample_weight, training):
            logits = self(x)
            return self.compute_loss(x, y / 255, logits), ops.sigmoid(logits)

    class Recoding(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, ops.sigmoid(y_pred), sample_weight)

    inputs = keras.Input((1,))
    outputs = layers.Dense(1, kernel_initializer="ones")(inputs)
    for kind, y in (Squashing, BITS * 255), (Recoding, BITS):
        model = kind(inputs, outputs)
        model.compile("sgd", on_logits(), metrics=[metrics.Recall(name="recall")])
        close(fit(model, SMALL, y)["recall"], 1)


@on_torch
def test_one_of_our_losses_speaks_from_inside_the_user_s():
    parts = AUTO(ignore_class=255), sl.AutoDice(ignore_class=255)
    given = ["accuracy", sl.AutoIoU()]
    model = make(SMALL, None, lambda y, z: parts[0](y, z) + parts[1](y, z), given)
    y = np.array([0, 255, 1, 1])
    for logs in fit(model, SMALL, y), model.evaluate(SMALL, y, verbose=0, return_dict=True):
        close([logs["accuracy"], logs["iou"]], 1)


@spread
def test_a_metric_that_turns_nan_is_named():
    def iou(y_true, y_pred):
        true, said = ops.cast(ops.ravel(y_true), "float32"), ops.cast(y_pred[:, 0] > 0, "float32")
        return ops.sum(true * said) / ops.sum(ops.maximum(true, said))

    model = make(SMALL, None, on_logits(), iou)
    with pytest.raises(sl.SafeLayersError, match=r"(?s)metric 'iou' is NaN.*step 2 of epoch 1"):
        fit(model, SMALL[::-1].copy(), BITS[::-1].copy(), batch_size=2)


@on_torch
def test_a_skipped_step_is_no_fault_of_its_metrics():
    x = np.where(np.arange(4)[:, None] == 1, np.nan, SMALL)
    model = make(x, None, on_logits(), [own_loss, "accuracy", sl.AutoF1()])
    logs = fit(model, x, BITS[:, None], batch_size=1, callbacks=[sl.Guard(max_skips=1)])
    close([logs["skipped_steps"], logs["accuracy"], logs["f1"]], 1)


def two_outputs(loss, given=None):
    inputs = keras.Input((3,))
    heads = [("kind", "softmax"), ("size", None)]
    outputs = [layers.Dense(3, a, kernel_initializer="identity", name=n)(inputs) for n, a in heads]
    model = sl.SafeModel(inputs, outputs)
    model.compile("sgd", loss, metrics=given, jit_compile=XLA)
    return model


@spread
@pytest.mark.parametrize("loss", [AUTO, sparse_on_logits])
def test_the_output_is_named(loss):
    model = two_outputs([AUTO(), loss()])
    with pytest.raises(sl.SafeLayersError, match=r"output 'size'.*label 3"):
        fit(model, SCORES, (IDS, IDS + 1))


@on_torch
def test_each_output_s_metrics_go_by_its_own_loss():
    model = two_outputs([AUTO(), AUTO()], [[metrics.Recall(class_id=1)] for _ in range(2)])
    with pytest.raises(sl.SafeLayersError, match="output 'size': Recall cuts"):
        fit(model, SCORES, (ROWS, ROWS))
    model = two_outputs(
        [AUTO(), AUTO(ignore_class=255)],
        [["accuracy", sl.AutoAUC()]] * 1 + [["accuracy", sl.AutoAUC()]],
    )
    logs = model.evaluate(SCORES, (IDS, VOID), verbose=0, return_dict=True)
    close([value for name, value in logs.items() if "loss" not in name], [1, 1, 1, 1])


@pytest.mark.only("torch", "tf_keras")
def test_class_weight():
    model = make(SCORES, None, AUTO(class_weight=[1, 2, 3]))
    for run in model.fit, model.train_on_batch:
        with pytest.raises(sl.SafeLayersError, match="Remove class_weight from fit"):
            run(SCORES, IDS, class_weight={0: 1, 1: 2, 2: 3})
    with pytest.raises(sl.SafeLayersError, match=r"AutoCrossentropy\(class_weight="):
        fit(two_outputs(AUTO()), SCORES, (IDS, IDS), class_weight={0: 2})


@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_a_split_of_sorted_rows(kind):
    y = np.repeat(range(5), 20)
    with pytest.raises(sl.SafeLayersError, match=r"Class 4.*Shuffle first"):
        fit(make(np.eye(5), "softmax", SPARSE, kind=kind), np.eye(5)[y], y, validation_split=0.2)


@on_torch
def test_which_splits_are_refused():
    def train(y, loss=AUTO, **options):
        x = np.eye(5, dtype="float32")[y if y.ndim == 1 else y.argmax(1)]
        fit(make(x, None, loss()), x, y, validation_split=0.2, batch_size=100, **options)

    for y in np.repeat([0, 1], 50), np.eye(5)[np.repeat(range(5), 20)]:
        with pytest.raises(sl.SafeLayersError, match="Shuffle first"):
            train(y)
    train(np.r_[ids(4, 99), 4])  # a class of one row may land anywhere
    train(np.r_[ids(2, 50), [0] * 50])  # a quiet spell at the end of a series
    train(np.eye(5)[np.repeat(range(5), 20)], lambda: "mse")
    train(np.repeat(range(5), 20), validation_data=(np.eye(5), np.arange(5)))


def brightened(*stack):
    x = inputs = keras.Input((4, 4, 3))
    for layer in *stack, layers.Flatten(), layers.Dense(3):
        x = layer(x)
    model = sl.SafeModel(inputs, x)
    model.compile("sgd", AUTO())
    return model


@spread
def test_a_colour_layer_after_rescaling():
    model = brightened(layers.Rescaling(1 / 255), layers.RandomBrightness(0.2))
    with pytest.raises(sl.SafeLayersError, match=r"RandomBrightness\(..., value_range=\(0, 1\)\)"):
        fit(model, ids(256, 4, 4, 4, 3).astype("float32"), IDS, batch_size=1)


@on_torch
def test_which_ranges_are_refused():
    images = ids(256, 4, 4, 4, 3).astype("float32")
    for x, layer in [
        (images / 255, layers.RandomBrightness(0.2)),
        (images, layers.RandomBrightness(0.2, (0, 1))),
        (images / 127.5 - 1, layers.RandomContrast(0.2)),
    ]:
        model = brightened(layer)
        model.evaluate(x, IDS, verbose=0)  # where it does nothing
        with pytest.raises(sl.SafeLayersError, match="value_range"):
            fit(model, x, IDS)
    fit(brightened(layers.RandomContrast(0.2)), images / 255, IDS)
    fit(brightened(layers.Rescaling(1 / 255), layers.RandomBrightness(0.2, (0, 1))), images, IDS)
    images[0] /= 255  # one dark frame
    fit(
        brightened(layers.RandomBrightness(0.2), layers.Rescaling(1 / 255)),
        images,
        IDS,
        batch_size=1,
    )


@pytest.mark.only("torch", "tf_keras")
def test_every_stock_part_has_its_assumption():
    bases = {"Loss", "Metric", "MeanMetricWrapper", "MeanTensor", "MeanRelativeError", "Reduction"}
    tools = {"get", "serialize", "deserialize"}
    for module in losses, metrics:
        for name in set(dir(module)) - bases - tools:
            if callable(part := getattr(module, name)) and not name.startswith("_"):
                assert part.__name__.replace("_", "").lower() in builtin_specs.KNOWN
