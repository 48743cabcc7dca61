"""What `check` leaves behind, which is nothing, and how its report reads."""

import random

import numpy as np
import pytest

from safelayers import AutoCrossentropy, SafeLayersError, SafeModel, check
from safelayers.checks import Finding, Report
from safelayers.checks.rules import STAGES
from tests.programs import parts, twins
from tests.programs.parts import compiled, layers, mlp, table
from tests.support import KERAS, keras, once, spread

SEVERAL_STEPS = "tf_keras", "jax" if KERAS < (3, 12) else "torch"  # where torch cannot yet
CODES = [rule.__name__ for rules in STAGES.values() for rule in rules]


class OneTooLong(parts.Batches):
    def __len__(self):
        return super().__len__() + 1


def unbuilt_with_arrays():
    class Late(parts.Net):
        def build(self, shape):
            self.shift = self.add_weight(shape=shape[1:])  # its seed is drawn only now
            super().call(keras.Input(shape[1:]))

        def call(self, x, training=None):
            return super().call(x + self.shift, training)

    return compiled(Late()), *table()


def half_trained_with_a_sequence():
    model = compiled(parts.Net())
    model.fit(*table(), verbose=0)
    return model, parts.Batches(*table())


def safe_model_with_a_generator():
    def batches(x, y, *, generator):
        for _ in range(6):
            rows = generator.choice(len(x), 16)
            yield x[rows], y[rows]

    inputs = keras.Input((6,))
    model = SafeModel(inputs, layers.Dense(3, "softmax")(layers.Dropout(0.2)(inputs)))
    compiled(model, AutoCrossentropy())  # XLA would ignore the seeds of tf_keras
    return model, batches(*table(), generator=np.random.default_rng(0))


def shuffled_dataset():
    x, y = table()
    return mlp(x), parts.dataset(x, y).shuffle(96).batch(32)


def dataset_from_a_generator():
    import tensorflow as tf

    x, y = table()
    generator, order = np.random.default_rng(0), list(range(len(x)))

    def samples():
        generator.shuffle(order)
        yield from zip(x[order], y[order], strict=True)

    signature = tf.TensorSpec((6,)), tf.TensorSpec((), tf.int32)
    rows = tf.data.Dataset.from_generator(samples, output_signature=signature)
    return mlp(x), rows.batch(32).apply(tf.data.experimental.assert_cardinality(3))


def several_steps_an_execution():
    x, y = table()
    return mlp(x, steps_per_execution=3), x, y


def traced_methods():
    import tensorflow as tf

    class Traced(parts.OwnStep):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    return compiled(Traced(layers.Dense(3, "softmax"))), *table()


@spread
@pytest.mark.parametrize(
    "program",
    [
        unbuilt_with_arrays,
        half_trained_with_a_sequence,
        safe_model_with_a_generator,
        pytest.param(shuffled_dataset, marks=pytest.mark.needs_tensorflow),
        pytest.param(dataset_from_a_generator, marks=[pytest.mark.needs_tensorflow, once]),
        pytest.param(several_steps_an_execution, marks=pytest.mark.only(*SEVERAL_STEPS)),
        pytest.param(traced_methods, marks=pytest.mark.only("tensorflow", "tf_keras")),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out")  # Keras 3.12, at any generator's end
def test_training_afterwards_reaches_exactly_the_same_weights(program):
    def train(checked):
        keras.utils.set_random_seed(3)
        model, *data = program()
        if checked:
            was_built, report = model.built, parts.checked(model, *data)
            assert not report.findings, report
            assert "learning_rate" in report.passed
            assert model.built == was_built
        history = model.fit(*data, shuffle=len(data) == 2, verbose=0).history
        return model.get_weights(), history, random.random(), np.random.rand()

    np.testing.assert_equal(train(checked=True), train(checked=False))


@once
def test_a_generator_that_has_begun_is_refused_and_not_advanced():
    x, y = table()
    batches = ((x[i : i + 32], y[i : i + 32]) for i in (0, 32, 64))
    next(batches)
    with pytest.raises(SafeLayersError, match="use up batches"):
        check(mlp(x), batches)
    assert len(list(batches)) == 2


@once
def test_a_crash_is_a_finding_and_what_could_not_run_has_not_passed(capsys):
    report = check(*twins.crash__features(bug=True))
    assert not report.ok
    assert [finding.code for finding in report.findings] == ["crash"]
    assert "(32, 5)" in report.findings[0].message
    assert {"dead_units", "learning_rate", "reload"} <= report.not_run.keys()
    assert sorted(["crash", *report.passed, *report.not_run]) == sorted(CODES)
    progress = capsys.readouterr().err
    assert "made a step" in progress
    assert "trained a few steps" not in progress


@once
@pytest.mark.parametrize(
    ("spoil", "code", "words"),
    [
        (lambda x, y: (x,), "crash", "got no labels"),
        (lambda x, y: (x, y.astype(str)), "crash", "labels are text"),
        (lambda x, y: ([[1.0], *x.tolist()[1:]], y), "unreadable_data", "Pad the rows"),
        (lambda x, y: ([[None] * 6, *x.tolist()[1:]], y), "nonfinite_data", "NaN"),
        (lambda x, y: (OneTooLong(x, y),), "unreadable_data", "empty batch"),
    ],
)
def test_data_in_a_wrong_form_is_named(spoil, code, words):
    x, y = table()
    finding = check(mlp(x), *spoil(x, y), verbose=False).findings[0]
    assert finding.code == code
    assert words in finding.message + finding.fix


@once
@pytest.mark.parametrize(
    ("broken", "code"),
    [
        ("data_sampling.affordable_rows", "unreadable_data"),
        ("forward_pass.get_mask", "dead_units"),
        ("compiled_model.optimizers.dense_values", "crash"),
        ("check_context.ScoredOutput", "broadcast"),
        ("rules.dead_relus.is_relu", "dead_units"),
    ],
)
def test_our_own_error_is_reported_as_ours_and_not_as_a_finding(broken, code, monkeypatch):
    def fail(*args):
        raise KeyError("our bug")

    monkeypatch.setattr(f"safelayers.checks.{broken}", fail)
    x, y = table()
    report = parts.checked(mlp(x), x, y)
    assert not report.findings, report
    assert report.not_run[code] == "it met an error in safelayers itself, KeyError: 'our bug'"
    assert code not in report.passed
    assert code in report.raised
    assert not report.ok
    assert "raised" in report.summary
    assert "sorted_labels" in report.passed or code == "unreadable_data"


@once
def test_a_loss_whose_axis_is_not_one_number_is_judged():
    x, y = table()
    model = parts.stack(x, layers.Dense(3, "softmax"))
    model.compile("adam", keras.losses.Dice())
    report = parts.checked(model, x, np.eye(3, dtype="float32")[y] * 255)
    assert [finding.code for finding in report.findings[:1]] == ["label_range"]
    assert not [reason for reason in report.not_run.values() if reason.startswith("it met")]


@once
def test_class_ids_may_be_a_column_along_the_class_axis():
    x = parts.normal(64, 3, 5)
    model = parts.stack(x, layers.Dense(5))
    model.compile("adam", AutoCrossentropy(axis=1))
    report = parts.checked(model, x, x.argmax(axis=1, keepdims=True) + 1)
    assert [finding.code for finding in report.findings[:1]] == ["label_range"]


def test_a_model_that_is_not_compiled():
    report = check(parts.Net(), *table())
    assert [finding.code for finding in report.findings] == ["not_compiled"]
    assert not report.passed


@once
def test_the_report_reads_as_text_and_as_html():
    finding = Finding("dead_units", "warning", "Layer '<b>' is dead.", "Use x < 1.")
    report = Report([finding], ["crash"], {"reload": "it is large"})
    assert report.ok
    assert str(report).splitlines() == [
        "0 errors, 1 warning; 1 rule passed, 1 not run",
        "",
        "WARNING dead_units",
        "  Layer '<b>' is dead.",
        "  Fix: Use x < 1.",
        "",
        "Not run, as it is large: reload",
    ]
    assert "Layer &#x27;&lt;b&gt;&#x27; is dead." in report._repr_html_()


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", [keras.Model, SafeModel])
@pytest.mark.parametrize(
    ("metric", "meant"),
    [(keras.metrics.Precision, "AutoPrecision()"), (lambda: keras.metrics.MeanIoU(2), "AutoIoU()")],
)
def test_the_fix_for_a_metric_names_the_one_that_was_meant(kind, metric, meant):
    x, inputs = np.random.default_rng(0).normal(size=(64, 4)), keras.Input((4,))
    model = kind(inputs, keras.layers.Dense(1)(inputs))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=[metric(), *["accuracy"] * (kind is SafeModel)])
    (finding,) = check(model, x, (x[:, 0] > 0) * 1, verbose=False).findings
    assert finding.code == "wrong_metric"
    assert meant in finding.fix
