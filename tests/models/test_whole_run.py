"""A guarded `fit` refuses what is wrong round its steps: callbacks, data and schedules."""

import keras as keras3
import numpy as np
import pytest

import safelayers as sl
from safelayers.frameworks import dtype_of
from tests.programs.parts import amounts, dataset, normal, table
from tests.support import XLA, close, keras, once, ops, spread

layers, callbacks, schedules = keras.layers, keras.callbacks, keras.optimizers.schedules
X, Y = table(100)
both_kinds = pytest.mark.parametrize("kind", ["safe", "guard"])
pytestmark = [
    pytest.mark.filterwarnings("ignore:Your input ran out of data"),
    pytest.mark.filterwarnings("ignore:.*which is not available"),
]


def make(kind="safe", optimizer="sgd", metrics=("accuracy",), **options):
    inputs = keras.Input((6,))
    cls = sl.SafeModel if kind == "safe" else keras.Model
    model = cls(inputs, layers.Dense(3, "softmax")(inputs))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=list(metrics), **options)
    return model


def fit(model, *data, callbacks=(), **options):
    guard = [] if isinstance(model, sl.SafeModel) else [sl.Guard()]
    return model.fit(*data, callbacks=[*callbacks, *guard], verbose=0, **options).history


def refused(code, words, *args, **options):
    with pytest.raises(sl.SafeLayersError, match=words) as caught:
        fit(*args, **options)
    assert caught.value.code == code
    assert caught.value.has_way_out


class Logs(callbacks.Callback):
    """It logs the given values, one an epoch, and nothing for None."""

    def __init__(self, key, values):
        super().__init__()
        self.key, self.values = key, values

    def on_epoch_end(self, epoch, logs=None):
        if self.values[epoch] is not None:
            logs[self.key] = self.values[epoch]


class Steps(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.totals = [0]

    def on_epoch_end(self, epoch, logs=None):
        self.totals.append(int(self.model.optimizer.iterations.numpy()))


@spread
@both_kinds
def test_a_key_that_is_never_logged_is_refused_before_the_best_model_is_overwritten(kind, tmp_path):
    model, path = make(kind), tmp_path / "best.keras"
    best = callbacks.ModelCheckpoint(str(path), "val_acc", save_best_only=True)
    given = [Logs("other", [1] * 9), best]
    words = "nearest, monitor='val_accuracy'"
    refused("missing_monitor", words, model, X, Y, validation_split=0.2, epochs=9, callbacks=given)
    assert (model.optimizer.iterations.numpy(), path.exists()) == (3, False)
    assert "on_epoch_end" not in vars(best)


@once
@pytest.mark.parametrize("kind", [callbacks.EarlyStopping, callbacks.ReduceLROnPlateau])
def test_a_validation_key_needs_validation(kind):
    refused("missing_monitor", "Pass validation_data", make(), X, Y, callbacks=[kind()])
    assert fit(make(), X, Y, callbacks=[kind(), sl.Guard(allow="missing_monitor")])["loss"]


@once
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Keras hands NumPy a tensor.
def test_a_key_of_another_callback_is_fine_if_that_comes_first():
    def stop():
        return callbacks.EarlyStopping("map", mode="max", patience=1)

    scores = Logs("map", [None, 3, None, 2, None, 1])
    assert fit(make(), X, Y, epochs=6, callbacks=[scores, stop()])["map"] == [3, 2]
    late = [stop(), Logs("map", [1, 2])]
    refused("missing_monitor", "before this one", make(), X, Y, epochs=2, callbacks=late)
    never = [Logs("other", [1, 2]), stop()]
    refused("missing_monitor", "'map'", make(), X, Y, epochs=2, callbacks=never)
    with pytest.warns(UserWarning, match="No epoch has logged 'map'"):
        fit(make(), X, Y, epochs=2, callbacks=[Logs("map", [None, None]), stop()])


@once
def test_callbacks_can_be_used_again_after_an_error():
    given = [callbacks.EarlyStopping(), callbacks.ReduceLROnPlateau()]
    refused("missing_monitor", "Pass validation_data", make(), X, Y, callbacks=given)
    assert not any("on_epoch_end" in vars(callback) for callback in given)
    options = {"validation_data": (X, Y), "validation_freq": 2, "callbacks": given}
    assert len(fit(make(), X, Y, epochs=2, **options)["val_loss"]) == 1
    refused("missing_monitor", "validation_freq", make(), X, Y, **options)


@once
def test_a_subclass_of_a_metric_may_be_better_the_other_way():
    class Misses(keras.metrics.SparseCategoricalAccuracy):
        def result(self):
            return 1 - super().result()

    stop = callbacks.EarlyStopping("misses", mode="min")
    assert fit(make(metrics=[Misses(name="misses")]), X, Y, callbacks=[stop])["misses"]


@spread
def test_an_epoch_with_no_validation_leaves_the_best_model_alone(tmp_path):
    model, path, seen = make(), str(tmp_path / "best.weights.h5"), []
    best = callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True)
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    fit(model, X, Y, validation_data=(X, Y), validation_freq=2, epochs=3, callbacks=[best, note])
    model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), seen[1])


@once
def test_a_checkpoint_between_batches_sees_no_validation(tmp_path):
    path = str(tmp_path / "best.keras")
    best = callbacks.ModelCheckpoint(path, save_best_only=True, save_freq=100)
    refused("missing_monitor", "save_freq", make(), X, Y, validation_split=0.2, callbacks=[best])


@pytest.mark.parametrize(
    ("metric", "monitor", "mode"),
    [
        ("accuracy", "val_accuracy", "min"),
        ("accuracy", "val_loss", "max"),
        (keras.metrics.sparse_categorical_crossentropy, "sparse_categorical_crossentropy", "max"),
        (keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_acc"), "top_acc", "min"),
    ],
)
def test_a_mode_that_prefers_the_worst_is_refused(metric, monitor, mode):
    stop, model = callbacks.EarlyStopping(monitor, mode=mode), make(metrics=[metric])
    refused("monitor_mode", f"mode='{mode}'", model, X, Y, validation_split=0.2, callbacks=[stop])


@spread
def test_a_mode_that_is_allowed_stays():
    stop = callbacks.EarlyStopping("loss", mode="max", patience=1)
    history = fit(make(), X, Y, epochs=9, callbacks=[stop, sl.Guard(allow="monitor_mode")])
    assert len(history["loss"]) == 2  # The loss fell, which under "max" is no gain.


def batches(passes=1):
    for _ in range(passes):
        yield from zip(np.split(X[:96], 6), np.split(Y[:96], 6), strict=True)


@spread
@both_kinds
def test_a_generator_lasts_for_one_pass(kind):
    refused("data_runs_out", "generator for 3 epochs", make(kind), batches(), epochs=3)
    refused("data_runs_out", "first of 3", make(kind), X, Y, validation_data=batches(), epochs=3)
    assert len(fit(make(kind), batches(), validation_data=batches())["val_loss"]) == 1


@pytest.mark.parametrize("per_execution", [1, pytest.param(2, marks=spread)])
def test_a_generator_that_ends_too_soon_is_refused_in_that_epoch(per_execution):
    model = make(steps_per_execution=per_execution)
    refused("data_runs_out", "epoch 3", model, batches(2), epochs=3, steps_per_epoch=6)
    assert len(fit(model, batches(3), epochs=3, steps_per_epoch=6)["loss"]) == 3


def test_a_validation_generator_that_ends_too_soon_is_refused():
    options = {"validation_steps": 6, "epochs": 3}
    model = make()
    refused("data_runs_out", "validation data", model, X, Y, validation_data=batches(), **options)
    assert len(fit(model, X, Y, validation_data=batches(9), **options)["val_loss"]) == 3


class Rows(keras.utils.Sequence):
    def __init__(self, shuffles=False):
        super().__init__()
        self.order, self.shuffles = np.arange(100), shuffles

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[32 * index : 32 * index + 32]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        if self.shuffles:
            np.random.shuffle(self.order)


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.parametrize(
    "source", ["arrays", "sequence", pytest.param("dataset", marks=pytest.mark.needs_tensorflow)]
)
def test_steps_per_epoch_is_refused_just_where_stock_keras_falls_short(source):
    def data():
        if source == "arrays":
            return X, Y, 32
        return (Rows() if source == "sequence" else dataset(X, Y).batch(32),)

    stock, ours = make("stock"), make()
    for steps, epochs in (1, 6), (2, 2), (2, 3), (3, 2), (3, 4), (4, 3), (5, 2):
        counter, options = Steps(), {"steps_per_epoch": steps, "epochs": epochs}
        stock.optimizer.iterations.assign(0)
        stock.fit(*data(), callbacks=[counter], verbose=0, **options)
        if np.diff(counter.totals).tolist() == [steps] * epochs:
            assert len(fit(ours, *data(), **options)["loss"]) == epochs
        else:
            refused("data_runs_out", "steps_per_epoch=4", ours, *data(), **options)


@once
def test_an_epoch_that_a_callback_ends_has_not_run_out():
    model = make()
    stop = callbacks.LambdaCallback(
        on_train_batch_end=lambda n, logs: setattr(model, "stop_training", True)
    )
    assert len(fit(model, batches(9), epochs=3, steps_per_epoch=6, callbacks=[stop])["loss"]) == 1


@spread
@pytest.mark.needs_tensorflow
@both_kinds
def test_predict_refuses_a_dataset_that_reshuffles(kind):
    model, rows = make(kind), dataset(X, Y)
    with pytest.raises(sl.SafeLayersError, match="shuffle=False") as caught:
        model.predict(rows.shuffle(100).batch(50).prefetch(1), callbacks=[sl.Guard()], verbose=0)
    assert caught.value.code == "shuffled_predict"
    for steady in rows.shuffle(100, 1, False), rows.shuffle(100).cache(), rows.shuffle(1):
        predictions = model.predict(steady.batch(50), verbose=0)
        close(
            predictions,
            model.predict_on_batch(np.stack([x for x, _ in steady.as_numpy_iterator()])),
        )
    allow = [sl.Guard(allow="shuffled_predict")]
    assert len(model.predict(rows.shuffle(100).batch(50), callbacks=allow, verbose=0)) == 100


@spread
@both_kinds
def test_predict_refuses_a_sequence_whose_order_is_lost(kind):
    model, rows = make(kind), Rows(shuffles=True)
    rows.on_epoch_end()
    with pytest.raises(sl.SafeLayersError, match="shuffles its `order`"):
        model.predict(rows, callbacks=[sl.Guard()], verbose=0)
    close(model.predict(Rows(), verbose=0), model.predict(X, verbose=0))


@pytest.mark.only("torch", "tf_keras")
def test_a_sequence_that_shuffles_only_after_its_first_pass_predicts_in_order():
    model = make()
    close(model.predict(Rows(shuffles=True), verbose=0), model.predict(X, verbose=0))


@pytest.mark.only("torch")
def test_predict_refuses_a_loader_that_shuffles():
    from torch.utils.data import DataLoader

    assert len(make().predict(DataLoader(X, 50), verbose=0)) == 100
    with pytest.raises(sl.SafeLayersError, match="DataLoader that shuffles"):
        make().predict(DataLoader(X, 50, shuffle=True), verbose=0)


@spread
@both_kinds
def test_a_stateful_layer_refuses_shuffled_rows(kind):
    x, inputs = normal(8, 3, 1), keras.Input(batch_shape=(2, 3, 1))
    model = (sl.SafeModel if kind == "safe" else keras.Model)(
        inputs, layers.GRU(1, stateful=True, name="memory")(inputs)
    )
    model.compile("sgd", "mse")
    refused("shuffled_state", "'memory'.*shuffle=False", model, x, x[:, 0], batch_size=2)
    assert fit(model, x, x[:, 0], batch_size=2, shuffle=False)["loss"]


@spread
@both_kinds
def test_a_second_fit_on_a_spent_schedule_is_refused(kind):
    warm_up = {"warmup_target": 0.1, "warmup_steps": 2}
    model = make(kind, keras.optimizers.SGD(schedules.CosineDecay(0.0, 6, **warm_up)))
    fit(model, X, Y)
    fit(model, X, Y, epochs=2)  # It ends in the middle of this run, which is no certain fault.
    refused("spent_schedule", "12 steps already, and its CosineDecay", model, X, Y)


class Penalty(layers.Layer):
    def __init__(self):
        super().__init__()
        self.beta, self.settings, self.calls = 0.0, {"extra": 0.0, "calls": 0, "epoch": -1}, 0

    def call(self, x):
        self.calls += 1
        self.settings["calls"] += 1
        self.add_loss(0 * ops.sum(x) + self.beta + self.settings["extra"])
        return x


def penalised(kind="safe", loss=lambda y, p: 0 * p[:, 0]):
    inputs, penalty = keras.Input((6,)), Penalty()
    cls = sl.SafeModel if kind == "safe" else keras.Model
    model = cls(inputs, penalty(layers.Dense(1)(inputs)))
    model.compile("sgd", loss)
    return model, penalty


@both_kinds
@pytest.mark.parametrize(
    "place",
    [
        "attribute",
        *(pytest.param(x, marks=spread) for x in ("item", "closure", "variable", "class")),
    ],
)
def test_a_value_that_changes_between_epochs_reaches_the_step(kind, place):
    offset, variable = 0.0, keras3.Variable(0.0, trainable=False)
    settings = type("Settings", (), {"shift": 0.0})
    model, penalty = penalised(
        kind, lambda y, p: 0 * p[:, 0] + offset + variable.value + settings.shift
    )

    def change(epoch, logs):
        nonlocal offset
        if place == "attribute":
            penalty.beta = float(epoch)
        elif place == "item":
            penalty.settings["extra"] = float(epoch)
        elif place == "class":
            settings.shift = float(epoch)
        elif place == "closure":
            offset = float(epoch)
        else:
            variable.assign(epoch)

    x, y = amounts()
    given = [callbacks.LambdaCallback(on_epoch_begin=change)]
    history = fit(model, x, y, validation_data=(x, y), epochs=3, callbacks=given)
    close([history["loss"], history["val_loss"]], [[0, 1, 2]] * 2)
    change(7, None)
    close(model.evaluate(x, y, verbose=0), 7)


@pytest.mark.only("jax", "tensorflow", "tf_keras")
def test_what_the_step_does_not_read_costs_no_trace():
    (model, penalty), calls = penalised(), []

    def note(epoch, logs):
        model.epoch = penalty.unread = penalty.settings["epoch"] = epoch
        calls.append(penalty.calls)

    given = [
        callbacks.LambdaCallback(
            on_epoch_end=note, on_train_batch_end=lambda n, logs: setattr(penalty, "unread", n)
        )
    ]
    fit(model, X, X[:, 0], validation_split=0.3, epochs=3, callbacks=given)
    assert calls == calls[:1] * 3


def test_a_value_that_changes_in_every_batch_is_right_or_refused():
    model, penalty = penalised()
    change = callbacks.LambdaCallback(
        on_train_batch_end=lambda n, logs: setattr(penalty, "beta", n + 1.0)
    )
    if XLA:
        refused("stale_value", "`beta` of Penalty", model, *amounts(), callbacks=[change])
    else:
        close(fit(model, *amounts(), callbacks=[change])["loss"], [1])


@pytest.mark.only("jax", "tensorflow", "tf_keras")
def test_a_schedule_gets_the_type_of_step_that_the_optimizer_gives_it():
    optimizer = keras.optimizers.SGD()

    class Halving(schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / ops.cast(1 + step // ten, "float32")

    ten = ops.convert_to_tensor(10, dtype_of(optimizer.iterations))
    model = make(optimizer=keras.optimizers.SGD(Halving()))
    assert fit(model, X, Y)["loss"] > fit(model, X, Y)["loss"]


@pytest.mark.only("jax", "tensorflow", "tf_keras")
def test_a_callback_cannot_freeze_a_layer_of_a_compiled_step():
    model = make()
    freeze = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model.layers[-1], "trainable", False)
    )
    refused("stale_value", "`trainable`", model, X, Y, epochs=2, callbacks=[freeze])
