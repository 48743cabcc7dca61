"""Faults in a step: one message everywhere, and nothing lost."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, CTCLoss, Guard, SafeLayersError, SafeModel
from tests.models.test_safe_model import ONE, Stack, compiled, stepping, unit
from tests.references import ids, normal
from tests.support import XLA, close, keras, ops, spread, to_numpy

pytestmark = spread

layers = keras.layers
BAD_LABEL = (
    "AutoCrossentropy got the label -100, but the model has 3 outputs, so labels run from 0 to 2. "
    "-100 often marks padding or a position to leave out. If so, pass ignore_class=-100 to the "
    "loss and the metrics.\nError code: label_range\n{} That step changed no weight."
)
BAD_INPUT = (
    "The inputs hold nan in row 1 of the batch, which is row 13 of the data, so the loss or its "
    "gradient is not finite. Drop such rows, or fill the values in before training.\n"
    "Error code: nonfinite_data\n{} That step changed no weight."
)


def classifier(cls, optimizer=None, **options):
    inputs = keras.Input((4,))
    hidden = layers.BatchNormalization()(layers.Dense(5, "relu")(inputs))
    model = cls(inputs, layers.Dense(3, "softmax", dtype="float32")(hidden))
    model.set_weights([np.abs(normal(*w.shape)) / 2 for w in model.get_weights()])
    options.setdefault("jit_compile", XLA)
    optimizer = optimizer or keras.optimizers.Adam(0.1, weight_decay=0.1)
    model.compile(optimizer, AutoCrossentropy(), metrics=[AutoAccuracy()], **options)
    return model


def state(model):
    return [to_numpy(v * 1).copy() for v in (*model.weights, *model.optimizer.variables)]


def message_of(action, *args, **kwargs):
    with pytest.raises(SafeLayersError) as caught:
        action(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SafeModel, {}),
        (SafeModel, {"steps_per_execution": 3}),
        (SafeModel, {"jit_compile": False}),
        (keras.Model, {}),
        (keras.Model, {"jit_compile": False, "run_eagerly": True}),
    ],
)
def test_a_fault_stops_fit_and_evaluate_and_changes_nothing(cls, options, tmp_path):
    x, y = normal(24, 4), ids(3, 24)
    settings = {"batch_size": 4, "verbose": 0, "callbacks": [] if cls is SafeModel else [Guard()]}
    model = classifier(cls, **options)
    model.fit(x, y, **settings)
    start = state(model)

    def rewind():
        for variable, value in zip(
            (*model.weights, *model.optimizer.variables), start, strict=True
        ):
            variable.assign(value)

    model.fit(x[:12], y[:12], shuffle=False, **settings)
    after_three_steps = state(model)
    bad_x, bad_y = x.copy(), y.copy()
    bad_x[13, 2], bad_y[13] = np.nan, -100
    for data, text in ((x, bad_y), BAD_LABEL), ((bad_x, y), BAD_INPUT):
        rewind()
        expected = text.format("fit stopped at step 4 of epoch 1.")
        assert message_of(model.fit, *data, shuffle=False, epochs=2, **settings) == expected
        np.testing.assert_equal(state(model), after_three_steps)
        expected = text.format("evaluate stopped at step 4.")
        assert message_of(model.evaluate, *data, **settings) == expected
        np.testing.assert_equal(state(model), after_three_steps)

    expected = BAD_LABEL.format("fit stopped at validation step 4 of epoch 1.")
    assert message_of(model.fit, x, y, validation_data=(x, bad_y), **settings) == expected
    model.save(tmp_path / "model.keras")
    assert np.isfinite(model.fit(x, y, **settings).history["loss"]).all()


@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_single_batches(cls):
    model, x = classifier(cls), normal(2, 4)
    Guard().set_model(model)
    model.train_on_batch(x, np.array([0, 1]))
    before = state(model)
    expected = BAD_LABEL.format("train_on_batch stopped at step 2.")
    assert message_of(model.train_on_batch, x, np.array([0, -100])) == expected
    assert "batch is empty" in message_of(model.train_on_batch, x[:0], np.array([0, 1])[:0])
    np.testing.assert_equal(state(model), before)
    assert np.isfinite(model.train_on_batch(x[:1], np.array([0]))).all()


def test_a_fault_in_the_first_step_of_an_unbuilt_model():
    model = Stack(layers.BatchNormalization(), unit())
    model.compile(keras.optimizers.Adam(use_ema=True), AutoCrossentropy(), jit_compile=XLA)
    assert "label 2" in message_of(model.fit, 5 * ONE, 2 * ONE, verbose=0)
    for weight, initial in zip(
        [w for x in model.stack for w in x.get_weights()], [1, 0, 0, 1, 1], strict=True
    ):
        close(weight, np.full(weight.shape, initial))


def test_an_endless_epoch_stops_soon():
    served = []

    def batches():
        while True:
            served.append(None)
            yield normal(2, 4), np.array([0, -100 if len(served) > 50 else 1])

    text = message_of(classifier(SafeModel).fit, batches(), steps_per_epoch=10**6, verbose=0)
    assert "label -100" in text
    assert len(served) < 150


def test_several_outputs_and_an_impossible_ctc_target():
    inputs = keras.Input((2, 4))
    text, kind = layers.Dense(3)(inputs), layers.Dense(2)(layers.Flatten()(inputs))
    model = compiled(SafeModel(inputs, [text, kind]), [CTCLoss(), AutoCrossentropy()])
    x, before = normal(1, 2, 4), model.get_weights()
    good = np.array([[1, 2]]), np.array([1])
    assert "3 frames" in message_of(model.fit, x, (np.array([[1, 1]]), good[1]), verbose=0)
    assert "label 5" in message_of(model.fit, x, (good[0], np.array([5])), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    assert np.isfinite(model.fit(x, good, verbose=0).history["loss"]).all()


def test_a_stock_loss_that_is_not_finite():
    model = compiled(keras.Sequential([keras.Input((1,)), unit()]), "mse")
    text = message_of(model.fit, 1e30 * ONE, ONE, callbacks=[Guard()], verbose=0)
    assert text.startswith("The loss is not finite: it is inf")
    assert "labels or sample weights hold inf" in message_of(
        model.fit, ONE, np.inf * ONE, verbose=0
    )
    close(model.get_weights()[0], ONE)


def root_of_the_output(self, x, y, sample_weight, training):
    y_pred = self(x)
    return {"root": ops.mean(ops.sqrt(y_pred))}, y_pred


def test_a_term_or_a_gradient_that_is_not_finite():
    model = compiled(stepping(root_of_the_output, unit(name="only")))
    assert "The loss term 'root' is not finite" in message_of(model.fit, -ONE, verbose=0)
    assert "gradient of only/kernel is not finite" in message_of(model.fit, 0 * ONE, verbose=0)
    close(model.get_weights()[0], ONE)


@pytest.mark.parametrize("jit", sorted({XLA, False}))
def test_overflow_under_loss_scaling_is_routine_until_the_scale_is_one(jit):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = compiled(stepping(root_of_the_output, unit()), jit_compile=jit)
    model.fit(np.zeros((14, 1), "float32"), batch_size=1, verbose=0)
    text = message_of(model.fit, np.zeros((3, 1), "float32"), batch_size=1, verbose=0)
    assert "fallen to 1" in text
    assert "step 2 " in text
    close(model.get_weights()[0], ONE)
    model.fit(ONE, verbose=0)
    close(model.get_weights()[0], [[0.95]], 1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_bad_inputs_in_half_precision(policy):
    keras.mixed_precision.set_global_policy(policy)
    model, x = classifier(SafeModel), normal(4, 4)
    before = model.get_weights()
    for x[2, 0] in np.nan, np.inf:
        assert f"inputs hold {x[2, 0]} in row 2" in message_of(model.train_on_batch, x, ids(3, 4))
    np.testing.assert_equal(model.get_weights(), before)


def test_a_model_that_fills_in_nan_is_left_to_it():
    class Fill(layers.Layer):
        def call(self, x):
            return ops.where(ops.isnan(x), 2.0, x)

    inputs = keras.Input((1,))
    model = compiled(SafeModel(inputs, unit()(Fill()(inputs))), "mse")
    close(model.evaluate(np.nan * ONE, ONE, verbose=0), 1)
    close(model.train_on_batch(np.nan * ONE, ONE), 1)


def test_fifty_thousand_classes_and_a_short_last_batch():
    model = compiled(Stack(layers.Dense(50_000, "softmax", True, "zeros")), AutoCrossentropy(), 0.0)
    x, y = normal(3, 2), np.array([49_999, 0, 2049])
    close(model.fit(x, y, batch_size=2, verbose=0).history["loss"], [np.log(50_000)])
    assert "label 50000" in message_of(model.fit, x, y + 1, batch_size=2, verbose=0)


def test_a_batch_of_nothing_but_padding():
    model = compiled(Stack(layers.Masking(), layers.Dense(3)), AutoCrossentropy())
    close(model.train_on_batch(np.zeros((2, 3, 1), "float32"), np.full((2, 3), -1)), 0)
    close(model.get_weights()[1], np.zeros(3))


@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_a_token_beyond_the_embedding(cls):
    tokens = keras.Input((2,), dtype="int32")
    model = compiled(cls(tokens, layers.Embedding(5, 3, name="words")(tokens)), "mse")
    Guard().set_model(model)
    y, before = np.zeros((1, 2, 3), "float32"), model.get_weights()
    text = message_of(model.train_on_batch, np.array([[1, 5]]), y)
    assert text.startswith("Layer 'words' (Embedding) got the id 5, but has input_dim=5")
    np.testing.assert_equal(model.get_weights(), before)
    close(model.train_on_batch(np.array([[1, 4]]), y), np.mean(before[0][[1, 4]] ** 2))


OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "use_ema": True, "ema_overwrite_frequency": 2}),
    ("AdamW", {"amsgrad": True, "gradient_accumulation_steps": 2}),
    ("Adafactor", {}),
]


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_each_optimizer_updates_as_stock_and_is_taken_back_after_a_late_fault(name, options):
    def build(cls, jit):
        tokens = keras.Input((), dtype="int32")
        model = cls(tokens, layers.Dense(3)(layers.Embedding(4, 2)(tokens)))
        model.set_weights([normal(*w.shape) for w in model.get_weights()])

        def loss(y, logits):  # only the metric minds a label of -1, and it runs after the update
            return keras.losses.sparse_categorical_crossentropy(y, logits, True, ignore_class=-1)

        optimizer = getattr(keras.optimizers, name)(0.1, **options)
        model.compile(
            optimizer, loss, metrics=[AutoAccuracy()], jit_compile=jit, run_eagerly=not jit
        )
        for _ in range(3):
            model.train_on_batch(np.array([0, 3]), np.array([1, 2]))
        return model

    model = build(SafeModel, True)
    before = state(model)
    for ours, stock in zip(before, state(build(keras.Model, False)), strict=True):
        close(ours, stock)
    assert "label -1" in message_of(model.train_on_batch, np.array([0, 3]), np.array([1, -1]))
    np.testing.assert_equal(state(model), before)
