"""SafeModel's step: parity with stock `fit`, `compute_step` and saving."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, CTCLoss, SafeLayersError, SafeModel
from tests.references import ids, normal
from tests.support import XLA, close, keras, ops, spread

pytestmark = spread

layers = keras.layers
ONE = np.ones((1, 1), "float32")


def unit(**options):
    """`y = w x`, with w = 1."""
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)


def compiled(model, loss=None, rate=0.1, **options):
    options.setdefault("jit_compile", XLA and not options.get("run_eagerly"))
    model.compile(keras.optimizers.SGD(rate), loss, **options)
    return model


class Stack(SafeModel):
    """A subclass whose `call` declares no training flag."""

    def __init__(self, *stack, **kwargs):
        super().__init__(**kwargs)
        self.stack = list(stack)

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def stepping(compute_step, *stack, **options):
    return type("Custom", (Stack,), {"compute_step": compute_step})(*stack, **options)


@pytest.mark.parametrize(
    ("policy", "jit", "tolerance"),
    [("float32", XLA, 1e-5), ("float32", False, 1e-5), ("mixed_float16", XLA, 2e-3)],
)
def test_it_trains_to_the_weights_of_stock_fit(policy, jit, tolerance):
    keras.mixed_precision.set_global_policy(policy)
    x, y, weights = normal(20, 4), ids(3, 20), np.abs(normal(20, seed=1))
    results = []
    for cls, loss, metric in [
        (keras.Model, keras.losses.SparseCategoricalCrossentropy(from_logits=True), "accuracy"),
        (SafeModel, AutoCrossentropy(), AutoAccuracy()),
    ]:
        inputs = keras.Input((4,))
        # Stock Keras cannot add a float16 activity loss to the others.
        penalties = {
            "kernel_regularizer": "l2",
            "activity_regularizer": None if "16" in policy else "l1",
        }
        hidden = layers.BatchNormalization(momentum=0.5)(layers.Dense(5, **penalties)(inputs))
        model = cls(inputs, layers.Dense(3, dtype="float32")(hidden))
        model.set_weights([np.abs(normal(*w.shape)) / 2 for w in model.get_weights()])
        compiled(model, loss, metrics=[metric], weighted_metrics=[], jit_compile=jit)
        logs = model.fit(x, y, 8, 2, 0, sample_weight=weights, shuffle=False).history
        results.append([logs["loss"], logs["accuracy"], *model.get_weights()])
    for stock, ours in zip(*results, strict=True):
        close(ours, stock, tolerance)


def test_loss_scaling_is_supplied():
    def step(self, x, y, sample_weight, training):
        y_pred = self(x)
        return ops.mean(ops.square(y_pred - ops.cast(y, y_pred.dtype))), y_pred

    keras.mixed_precision.set_global_policy("mixed_float16")
    model = compiled(stepping(step, unit()))
    model.fit(ONE, ONE / 2, verbose=0)
    close(model.get_weights()[0], [[0.9]])


@pytest.mark.parametrize("calls", [0, 2])
def test_regularisers_and_add_loss_count_once(calls):
    def step(self, x, y, sample_weight, training):
        self(x)
        y_pred = self(x)
        return sum((3 * self.compute_loss(x, y, y_pred) for _ in range(calls)), 0.0), y_pred

    l2 = keras.regularizers.L2
    model = stepping(step, unit(kernel_regularizer=l2(1.0), activity_regularizer=l2(0.5)))
    logs = compiled(model, "mse").fit(ONE, ONE, verbose=0).history
    close(logs["loss"], [1.5])
    close(model.get_weights()[0], [[0.7]])


def test_a_model_with_add_loss_alone():
    model = compiled(Stack(unit(kernel_regularizer=keras.regularizers.L2(1.0))))
    model.fit(ONE, verbose=0)
    close(model.get_weights()[0], [[0.8]])


def test_terms_are_weighted_summed_and_logged_as_epoch_means(tmp_path):
    def step(self, x, y, sample_weight, training):
        y_pred = self(x)
        terms = {"each": ops.square(y_pred), "all": ops.mean(y_pred)}
        return terms | ({"only_training": 1.0} if training else {}), y_pred

    model = compiled(stepping(step, unit()), rate=0.0, metrics=["mae"], weighted_metrics=[])
    x, y = np.array([[3.0], [3], [1]], "float32"), np.zeros((3, 1), "float32")
    logs = model.fit(
        x, y, 2, 2, 0, sample_weight=np.array([1.0, 2, 3]), validation_data=(x, y), shuffle=False
    ).history
    expected = {"each": 10, "all": 7 / 3, "only_training": 1, "loss": 40 / 3, "mae": 7 / 3}
    expected |= {"val_each": 19 / 3, "val_all": 7 / 3, "val_loss": 26 / 3, "val_mae": 7 / 3}
    assert logs.keys() == expected.keys()
    for name, value in expected.items():
        close(logs[name], [value, value])
    close(model.evaluate(x, y, verbose=0)[:2], [26 / 3, 7 / 3])

    model.save_weights(tmp_path / "a.weights.h5")
    fresh = stepping(step, unit())
    fresh(x)
    fresh.load_weights(tmp_path / "a.weights.h5")


def test_distillation_from_a_frozen_teacher():
    class Distiller(Stack):
        def __init__(self):
            super().__init__(unit())
            self.teacher = keras.Sequential([layers.Dropout(0.5), unit(), layers.Rescaling(3.0)])
            self.teacher.trainable = False

        def compute_step(self, x, y, sample_weight, training):
            y_pred = self(x)
            target = self.teacher(x, training=False)
            fit = self.compute_loss(x, y, y_pred, sample_weight)
            return {"fit": fit, "distil": ops.mean((y_pred - target) ** 2, axis=-1)}, y_pred

    model = compiled(Distiller(), "mse")
    logs = model.train_on_batch(ONE, 0 * ONE, return_dict=True)
    close([logs["fit"], logs["distil"], logs["loss"]], [1, 4, 5])
    close(model.stack[0].get_weights()[0], [[1 - 0.1 * (2 - 4)]])


@pytest.mark.parametrize("eagerly", [False, True])
def test_heads_are_read_in_a_custom_step(eagerly):
    loss = AutoCrossentropy()

    def step(self, x, y, sample_weight, training):
        z = self(x)
        p = ops.reshape(ops.sigmoid(z), (-1,))
        return {"logits": loss(y, z), "sigmoid": loss(y, p)}, z

    model = compiled(stepping(step, unit()), metrics=[AutoAccuracy()], run_eagerly=eagerly)
    logs = model.evaluate(0.3 * ONE, ONE, verbose=0, return_dict=True)
    close([logs["logits"], logs["sigmoid"], logs["accuracy"]], [*[np.logaddexp(0, -0.3)] * 2, 1])


def test_the_head_of_a_model_that_evaluate_builds():
    model = compiled(Stack(layers.Dense(1, kernel_initializer="ones")), AutoCrossentropy())
    close(model.evaluate(0.3 * ONE, ONE, verbose=0), np.logaddexp(0, -0.3))


def test_a_saturated_head_behind_time_distributed():
    model = compiled(Stack(layers.TimeDistributed(unit(activation="sigmoid"))), AutoCrossentropy())
    close(model.train_on_batch(np.full((1, 2, 1), 50, "float32"), np.zeros((1, 2))), 50)
    close(model.get_weights()[0], [[-4]])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: ops.mean(y), "must return a pair"),
        (lambda y: (ops.concatenate([y, y], -1), y), r"shape \(\w+, 2\)"),
        (lambda y: ({"loss": y, "other": y}, y), 'other than "loss"'),
        (lambda y: ({"mae": y}, y), "a metric has that name"),
        (lambda y: (None, y), "NoneType"),
        (lambda y: (y, None), "None for the predictions"),
    ],
)
def test_a_step_that_returns_the_wrong_thing(result, message):
    model = stepping(lambda self, x, y, sample_weight, training: result(self(x)), unit())
    with pytest.raises(SafeLayersError, match=message):
        compiled(model, metrics=["mae"]).fit(ONE, ONE, verbose=0)


def test_overrides_of_fit_and_compute_loss():
    class Own(Stack):
        def fit(self, rows):
            return super().fit(np.ones((rows, 1), "float32"), np.ones((rows, 1)), 1, 1, 0, [])

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean(y_pred) + 1

    close(compiled(Own(unit())).fit(rows=2).history["loss"], [1.95])


def test_a_failed_first_fit_spoils_nothing():
    model = compiled(Stack(layers.Conv1D(1, 1, kernel_initializer="ones", use_bias=False)), "mse")
    with pytest.raises(ValueError, match="ndim"):
        model.fit(ONE, ONE, verbose=0)
    model.fit(ONE[None], 0 * ONE[None], verbose=0)
    close(model.get_weights()[0], [[[0.8]]])


def test_a_model_with_no_loss():
    with pytest.raises(SafeLayersError, match="has no loss"):
        compiled(Stack(unit())).fit(ONE, ONE, verbose=0)


def test_a_step_that_asks_for_a_loss_that_was_not_compiled():
    def step(self, x, y, sample_weight, training):
        y_pred = self(x)
        return self.compute_loss(x, y, y_pred) + ops.mean(y_pred), y_pred

    with pytest.raises(SafeLayersError, match="has no loss"):
        compiled(stepping(step, unit())).fit(ONE, ONE, verbose=0)


@pytest.mark.parametrize(
    ("y", "message"),
    [(None, "got no labels"), (np.array(["a", "b"]), "text"), ([[1, 0], [1]], "rows of 1 to 2")],
)
def test_labels_that_fit_cannot_take(y, message):
    with pytest.raises(SafeLayersError, match=message):
        compiled(Stack(unit()), AutoCrossentropy()).fit(np.ones((2, 1), "float32"), y, verbose=0)


@pytest.mark.parametrize(
    "texts", [np.array(["ab", "b"]), np.array(["ab", "b"], object), ["ab", "b"]]
)
def test_transcripts_that_were_not_encoded(texts):
    model = compiled(Stack(layers.Dense(3)), CTCLoss())
    with pytest.raises(SafeLayersError, match=r"Alphabet.*encode"):
        model.fit(normal(2, 4, 1), texts, verbose=0)
    with pytest.raises(SafeLayersError, match=r"Alphabet.*encode"):
        model.train_on_batch(normal(2, 4, 1), np.asarray(texts))


def test_a_step_with_the_arguments_of_train_step():
    with pytest.raises(SafeLayersError, match=r"compute_step\(self, x, y, sample_weight"):
        stepping(lambda self, data: None, unit())


def test_a_new_compile_trains_on_the_new_loss():
    model = Stack(unit())
    for loss, expected in ("mse", 4), ("mae", 2):
        close(compiled(model, loss, 0.0).fit(ONE, 3 * ONE, verbose=0).history["loss"], [expected])
        close(model.evaluate(ONE, 3 * ONE, verbose=0), expected)


@keras.saving.register_keras_serializable("tests")
class Doubled(SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        loss, y_pred = super().compute_step(x, y, sample_weight, training)
        return {"doubled": 2 * loss}, y_pred


@keras.saving.register_keras_serializable("tests")
class Wide(SafeModel):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(units)

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return {**super().get_config(), "units": self.dense.units}


@keras.saving.register_keras_serializable("tests")
class Assembled(SafeModel):
    def __init__(self, units, **kwargs):
        inputs = keras.Input((1,))
        super().__init__(inputs, layers.Dense(units)(inputs), **kwargs)
        self.units = units

    def get_config(self):
        return {"units": self.units, "check_masks": self.check_masks}


@pytest.mark.parametrize("style", ["functional subclass", "subclass", "assembled"])
def test_subclasses_reload_and_train_on(style, tmp_path):
    inputs = keras.Input((1,))
    model = {
        "functional subclass": lambda: Doubled(inputs, unit()(inputs), check_masks=False),
        "subclass": lambda: Wide(1, check_masks=False),
        "assembled": lambda: Assembled(1, check_masks=False),
    }[style]()
    model.compile("adam", "mse", jit_compile=XLA)
    model.fit(ONE, 3 * ONE, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    assert loaded.check_masks is False
    assert loaded.fit(ONE, 0 * ONE, verbose=0).history == model.fit(ONE, 0 * ONE, verbose=0).history
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(3, 2)

    def call(self, tokens):
        return self.table(tokens)


@keras.saving.register_keras_serializable("tests")
class Autoencoder(SafeModel):
    """Its step never calls the whole model, and `critic` runs in the step alone."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = Encoder(), keras.Sequential([layers.Dense(3)])
        self.critic = layers.Dense(1)

    def call(self, tokens):
        return self.decoder(self.encoder(tokens))

    def compute_step(self, x, y, sample_weight, training):
        decoded = self(x) if y is not None else self.decoder(self.encoder(x))
        return ops.mean(self.critic(decoded) ** 2), None


@pytest.mark.parametrize("calls_itself", [False, True])
def test_layers_that_only_the_step_calls_are_reloaded(calls_itself, tmp_path):
    tokens, model = ids(3, 4, 2), Autoencoder()
    data = (tokens, tokens) if calls_itself else (tokens,)
    model.compile("adam", jit_compile=XLA)
    model.fit(*data, verbose=0)
    for _ in range(2):
        model.save(tmp_path / "model.keras")
        trained, model = model, keras.models.load_model(tmp_path / "model.keras")
        assert len(model.weights) == 5
        np.testing.assert_equal(model.get_weights(), trained.get_weights())
    for each in trained, model:
        each.fit(*data, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), trained.get_weights())


def test_a_functional_instance_leaves_the_classes_alone():
    earlier, bases = Stack(unit()), [cls.__bases__ for cls in Doubled.__mro__]
    inputs = keras.Input((1,))
    assert isinstance(Doubled(inputs, unit()(inputs)), Doubled)
    assert [cls.__bases__ for cls in Doubled.__mro__] == bases
    close(earlier(ONE), ONE)
    close(Stack(unit())(ONE), ONE)
