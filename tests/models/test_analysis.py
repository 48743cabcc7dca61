"""A model that a dry run cannot follow is tried on real values, and no check goes off unsaid."""

import warnings

import numpy as np
import pytest

from safelayers import AutoCrossentropy, SafeLayersError
from tests.by_hand import descend
from tests.guarding.test_faults import message_of
from tests.models.test_safe_model import ONE, Stack, compiled, unit
from tests.support import CONFIGURATION, close, keras, ops, spread, to_numpy

pytestmark = spread
layers = keras.layers
TOKENS, LABELS = np.array([[3, 2, 0, 0], [2, 4, 3, 0]], "int32"), np.array([0, 1])


def reading_values(between, *stack):
    class Reading(Stack):
        def call(self, x):
            if to_numpy(x).max() < 2:
                raise ValueError("These are no real tokens.")
            x = between(self.stack[0](x))
            for layer in self.stack[1:]:
                x = layer(x)
            return x

    model = Reading(layers.Embedding(5, 3, mask_zero=True), *stack, layers.LSTM(2), layers.Dense(2))
    return compiled(model, AutoCrossentropy(from_logits=True), run_eagerly=True)


def test_a_lost_mask_is_found_in_a_model_that_reads_values():
    model = reading_values(lambda x: x, layers.Conv1D(3, 3, padding="same", name="window"))
    assert "lost at layer 'window'" in message_of(model.fit, TOKENS, LABELS, verbose=0)
    sound = reading_values(lambda x: x)
    assert np.isfinite(sound.fit(TOKENS, LABELS, verbose=0).history["loss"]).all()


def test_where_no_history_shows_a_bare_operation_the_check_says_once_that_it_is_off():
    model = reading_values(lambda x: 2 * x)
    if CONFIGURATION == "torch":  # Its eager tensors do have a history.
        assert "mask is lost" in message_of(model.fit, TOKENS, LABELS, verbose=0)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(TOKENS, LABELS, epochs=2, verbose=0)
    assert sum("test of lost masks is off" in str(warning.message) for warning in caught) == 1
    assert "label 2" in message_of(model.fit, TOKENS, LABELS + 1, verbose=0)


def counting(passes_flag_in):
    class ByHand(Stack):
        def train_step(self, x):
            self.steps += 1
            loss = descend(self.optimizer, lambda: ops.sum(self(x)), self.trainable_weights)
            if self.steps in passes_flag_in:
                self(x, training=True)
            return {"sum": loss}

    model = ByHand(unit(), layers.Dropout(1 - 1e-6))  # In training, this gives 0.
    model.steps = 0
    model(ONE)
    return compiled(model, run_eagerly=True)


@pytest.mark.only("tensorflow", "tf_keras", "torch")
@pytest.mark.parametrize(("passes_flag_in", "weight"), [((), 1), ((1, 2, 3), 0.7)])
def test_looking_ahead_for_the_flag_leaves_no_trace(passes_flag_in, weight):
    model = counting(passes_flag_in)
    model.fit(np.ones((3, 1), "float32"), batch_size=1, verbose=0)
    assert model.steps == 3
    close(model.get_weights()[0], [[weight]])


@pytest.mark.only("tensorflow", "tf_keras", "torch")
def test_a_step_that_later_passes_its_own_flag_is_an_error():
    model = counting([3])
    with pytest.raises(SafeLayersError, match=r"self\(x, training=False\)"):
        model.fit(np.ones((5, 1), "float32"), batch_size=1, verbose=0)
    assert model.steps == 3
    close(model.optimizer.iterations * 1, 2)


@pytest.mark.only("tensorflow", "tf_keras", "torch")
def test_a_step_that_never_names_the_flag_runs_once_a_batch():
    calls = []

    class ByHand(Stack):
        def train_step(self, x):
            calls.append(x)
            return {
                "sum": descend(self.optimizer, lambda: ops.sum(self(x)), self.trainable_weights)
            }

    model = ByHand(unit(), layers.Dropout(1 - 1e-6))
    model(ONE)
    history = compiled(model, run_eagerly=True).fit(ONE, epochs=2, verbose=0).history
    assert (len(calls), history["sum"]) == (2, [0, 0])


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("eagerly", [False, True])
def test_looking_ahead_leaves_no_empty_trace_in_a_tf_function(eagerly):
    import tensorflow as tf

    steps = tf.Variable(0.0)

    class ByHand(Stack):
        @tf.function
        def update(self, gradient):
            self.optimizer.apply_gradients([(gradient, self.trainable_weights[0])])

        def train_step(self, x):
            y = self(x)
            steps.assign_add(1.0)
            self.update(x)
            return {"inference": y[0, 0], "training": self(x, training=True)[0, 0]}

    model = ByHand(unit(), layers.Dropout(1 - 1e-6))
    model(ONE)
    history = compiled(model, run_eagerly=eagerly).fit(ONE, epochs=2, verbose=0).history
    close([history["inference"], history["training"]], [[1, 0.9], [0, 0]])
    close(steps * 1, 2)


def test_an_error_in_the_analysis_itself_comes_out(monkeypatch):
    monkeypatch.setattr("safelayers.models.mask_analysis.MaskCache.note", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):  # Autograph changes the type.
        compiled(Stack(unit()), "mse").fit(ONE, ONE, verbose=0)
