"""The arguments of `fit`, the time limit, and fixes that are applied as they are written."""

import inspect
import re
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest

from safelayers import Guard, SafeLayersError, SafeModel, check
from safelayers.checks import clock
from safelayers.data import split
from tests.programs import parts, runs, twins, whole_runs
from tests.programs.parts import amounts, checked, compiled, layers, mlp, stack, table
from tests.support import keras, once, spread


def fitted(model, x, y, planned):
    model.fit(x, y, verbose=0, **planned)
    return model


def accuracy(model, x, y):
    return np.mean(model.predict(x, verbose=0).argmax(axis=1) == y)


def number(name, text):
    return float(re.search(rf"{name}=([\d.]+\d|\d)", text)[1])


def test_it_takes_the_arguments_of_fit_in_their_order():
    wanted = list(inspect.signature(keras.Model.fit).parameters)[1:17]
    assert list(inspect.signature(check).parameters)[1:17] == wanted


@once
def test_with_every_argument_every_rule_runs_and_no_callback_does():
    x, y = table(200)
    callback = keras.callbacks.LambdaCallback(on_train_begin=pytest.fail, on_epoch_end=pytest.fail)
    report = check(
        mlp(x), x, y, 16, 3, 0, [callback], 0.2, class_weight={0: 1, 1: 2, 2: 1}, seconds=None
    )
    assert (report.findings, report.not_run) == ([], {})


@once
@pytest.mark.parametrize(
    "wrong",
    [
        {"epochs": 2.5},
        {"batch_size": 0},
        {"validation_split": 20},
        {"seconds": -1},
        {"seconds": "9"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(wrong):
    x, y = table()
    with pytest.raises(SafeLayersError, match=f"check got {next(iter(wrong))}="):
        check(mlp(x), x, y, **wrong)


@once
def test_class_weight_is_in_the_steps():
    x, y = table()
    report = checked(mlp(x), x, y, class_weight={0: 1e9, 1: 1e9, 2: 1e9})
    assert report.findings[0].code == "exploding_gradients"


@spread
@pytest.mark.parametrize("kind", [keras.Model, SafeModel])
def test_the_optimizer_that_a_slow_run_is_told_to_use_cures_it(kind):
    def program():
        keras.utils.set_random_seed(0)
        model, *rest = runs.slow_run__sigmoids(bug=True)
        return compiled(kind(model.inputs[0], model.outputs[0]), optimizer="sgd"), *rest

    model, x, y, planned = program()
    optimizer = model.optimizer
    (finding,) = checked(model, x, y, planned).findings
    assert finding.code == "slow_run"
    assert model.optimizer is optimizer
    after = fitted(model, x, y, planned | {"shuffle": False}).get_weights()
    unchecked = fitted(program()[0], x, y, planned | {"shuffle": False}).get_weights()
    np.testing.assert_equal(after, unchecked)
    assert accuracy(model, x, y) < 0.5

    model = compiled(program()[0], optimizer=eval(finding.fix.removeprefix("Compile with ")[:-1]))
    assert not checked(model, x, y, planned).findings
    assert accuracy(fitted(model, x, y, planned), x, y) > 0.8


@once
def test_a_slow_run_of_a_few_steps_is_told_to_be_longer_too():
    model, x, y, _ = runs.slow_run__sigmoids(bug=True)
    x, y = x[:96], y[:96]
    (finding,) = checked(model, x, y, epochs=1).findings
    compiled(model, optimizer=keras.optimizers.Adam(number("learning_rate", finding.fix)))
    model.fit(x, y, epochs=int(number("epochs", finding.fix)), verbose=0)
    assert accuracy(model, x, y) > 0.6


@once
def test_a_slow_model_is_not_said_to_be_unable_to_fit():
    assert not checked(*runs.slow_run__sigmoids(bug=True)[:3]).findings


@once
@pytest.mark.parametrize("cure", ["momentum", "epochs"])
def test_either_fix_for_stale_statistics_cures_them(cure):
    x, y = table(640)
    x = [9, 3, 0, 0, 0, 0] + x / 2

    def gap(momentum=0.99, epochs=2):
        """Between the accuracy with the batch's statistics and with the moving ones."""
        norm = layers.BatchNormalization(momentum=momentum)
        model = stack(x, norm, layers.Dense(3, "softmax"), optimizer=keras.optimizers.Adam(0.05))
        findings = checked(model, x, y, epochs=int(epochs)).findings
        model.fit(x, y, epochs=int(epochs), verbose=0)
        in_training = keras.ops.convert_to_numpy(model(x, training=True)).argmax(axis=1) == y
        return in_training.mean() - accuracy(model, x, y), findings

    before, (finding,) = gap()
    assert before > 0.1
    after, findings = gap(**{cure: number(cure, finding.fix)})
    assert abs(after) < 0.03
    assert not findings


@once
def test_dropping_the_named_columns_cures_a_leak():
    model, x, y, planned = runs.leaked_label__one_hot(bug=True)
    (finding,) = checked(model, x, y, planned).findings
    x = eval(finding.fix.rpartition("x = ")[2])
    np.testing.assert_array_equal(x, table(300)[0])
    assert not checked(mlp(x), x, y, planned).findings


@once
def test_a_leak_in_a_data_frame_goes_by_its_name():
    import pandas as pd

    x, y = table(300)
    x = pd.DataFrame(x).assign(outcome=y, flag=x[:, 5] > 0)
    (finding,) = checked(mlp(np.zeros((1, 8))), x, pd.Series(y), validation_split=0.2).findings
    assert "'outcome'" in finding.message
    assert list(eval(finding.fix.rpartition("x = ")[2]).columns) == [*range(6), "flag"]


@once
@pytest.mark.needs_tensorflow
def test_a_stratified_split_cures_classes_on_one_side():
    x, y = table(400)
    x, y = x[y.argsort()], np.sort(y)
    (finding,) = checked(mlp(x), x[:240], y[:240], validation_data=(x[240:], y[240:])).findings
    assert "split((x, y), 0.2, seed=0, stratify=y)" in finding.fix
    training, held_out = split((x, y), 0.2, seed=0, stratify=y)
    assert not checked(mlp(x), *training, validation_data=held_out).findings


@spread
@pytest.mark.parametrize(
    ("program", "words"),
    [
        (twins.nonfinite_loss__log, r"born in layer 'apply\w*' \(Apply\).* negative values"),
        (twins.exploding_gradients__root_of_zero, r"lost in layer 'apply\w*' \(Apply\)"),
    ],
)
def test_a_nan_is_traced_to_its_layer_and_the_model_stays_unguarded(program, words):
    model, x, y = program(bug=True)
    finding = checked(model, x, y).findings[0]
    assert re.search(words, f"{finding.message} {finding.fix}")
    model.fit(x, y, verbose=0)
    assert not np.isfinite(model.get_weights()[0]).all()


@pytest.fixture
def ticks(monkeypatch):
    """A clock on which each call of the layer that this gives takes a second."""
    calls = []

    class Slow(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    fake = types.SimpleNamespace(monotonic=lambda: len(calls), process_time=lambda: len(calls))
    monkeypatch.setattr(clock, "time", fake)
    return Slow(), calls


@once
@pytest.mark.parametrize("seconds", [0, 5, 9, 14, 20])
def test_no_work_begins_after_the_time_and_nothing_is_left_changed(ticks, seconds):
    (slow, calls), (x, y) = ticks, table()
    model = stack(x, slow, layers.Dense(8, "relu"), layers.Dense(3, "softmax"), metrics=["acc"])
    before, start = model.get_weights(), len(calls)
    report = check(model, x, y, epochs=3, validation_split=0.3, verbose=False, seconds=seconds)
    assert len(calls) - start <= max(seconds, 1) + 3  # The first pass builds, and a step is made.
    assert not report.findings
    assert f"time ran out (seconds={seconds})" in report.not_run["slow_run"]
    assert "logits_mismatch" in report.passed
    np.testing.assert_equal(model.get_weights(), before)


@once
def test_with_no_time_the_cheap_rules_still_find_a_fault():
    report = checked(*twins.logits_mismatch__forgotten(bug=True), seconds=0)
    assert [finding.code for finding in report.findings] == ["logits_mismatch"]
    assert "time ran out" in report.not_run["reload"]
    assert f"the time ran out before {len(report.timed_out)}" in report.summary


@once
def test_with_no_time_a_step_is_still_made():
    report = checked(*twins.nonfinite_loss__log(bug=True), seconds=0)
    assert "nonfinite_loss" in [finding.code for finding in report.findings]


@once
def test_large_targets_get_one_finding():
    x, y = amounts()
    report = checked(mlp(x, 1, None, loss="mse"), x, 1e7 * (10 + y), epochs=5)
    assert [finding.code for finding in report.findings] == ["first_loss"]


@pytest.mark.only("jax")
def test_a_guarded_stateful_layer_reloads():
    model, x, y, planned = whole_runs.shuffled_state__arrays(bug=False)
    report = checked(model, x, y, **planned, callbacks=[Guard()])
    assert not report.findings, report
    assert "reload" in report.passed


@once
def test_a_search_of_rows_that_is_cut_short_has_not_passed(ticks):
    (_, calls), (x, y) = ticks, table(200)

    def endless():
        while True:
            calls.append(1)
            yield x[:100] + np.random.normal(0, 0.1, (100, 6)), y[:100]

    report = checked(mlp(x), endless(), validation_data=(x[100:], y[100:]), seconds=500)
    assert "before all rows were read" in report.not_run["shared_rows"]


@once
def test_heavy_rows_are_run_a_few_at_a_time_whatever_the_batch_size():
    sizes = set()
    x, y = parts.images(16, 400)
    note = parts.Apply(lambda x: sizes.add(x.shape[0]) or x)
    model = stack(x, note, layers.GlobalMaxPooling2D(), layers.Dense(3, "softmax"))
    sizes.clear()
    checked(model, x, y, batch_size=16)
    assert max(sizes) == 4


@once
def test_the_weights_are_copied_once():
    x, y = table(features=256)
    model = stack(x, *(layers.Dense(256, "relu") for _ in range(24)), layers.Dense(3, "softmax"))
    model.fit(x, y, verbose=0)
    state = sum(4 * np.prod(v.shape) for v in [*model.weights, *model.optimizer.variables])
    tracemalloc.start()  # it sees NumPy's arrays, and not the framework's
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("safelayers.checks.rules.invariance._MAX_SAVED_WEIGHTS", 0)
            assert "learning_rate" in checked(model, x, y).passed
        assert tracemalloc.get_traced_memory()[1] < 1.5 * state
    finally:
        tracemalloc.stop()


@pytest.mark.only("jax")
@pytest.mark.needs_tensorflow
def test_reloading_does_not_import_tensorflow():
    program = """if True:
        import sys, keras, numpy as np, safelayers
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        assert "reload" in safelayers.check(model, np.eye(2), np.arange(2.0), seconds=None).passed
        assert "tensorflow" not in sys.modules
        assert keras.src.utils.module_utils.tensorflow.available
    """
    subprocess.run([sys.executable, "-c", program], check=True)
