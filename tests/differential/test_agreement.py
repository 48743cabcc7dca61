"""Settings that `compile` and `fit` take in several places, and that must agree."""

import numpy as np
import pytest

from safelayers import (
    AutoAccuracy,
    AutoCrossentropy,
    CharacterErrorRate,
    CTCLoss,
    SafeLayersError,
    SafeModel,
)
from tests.models.test_safe_model import compiled
from tests.support import close, keras, spread

pytestmark = spread

layers = keras.layers


def echo(cls, *shape, outputs=1, activation=None):
    """A model whose outputs are its inputs, by way of a Dense."""
    inputs = keras.Input(shape)
    options = {"activation": activation, "kernel_initializer": "identity"}
    heads = [layers.Dense(shape[-1], name=name, **options)(inputs) for name in "ab"[:outputs]]
    return cls(inputs, heads if outputs > 1 else heads[0])


@pytest.mark.parametrize(
    "cls", [keras.Model, pytest.param(SafeModel, marks=pytest.mark.only("jax", "torch"))]
)
def test_accuracy_leaves_out_what_the_loss_of_its_own_output_ignores(cls):
    losses = [AutoCrossentropy(ignore_class=0), AutoCrossentropy()]
    model = compiled(
        echo(cls, 4, 3, outputs=2), losses, 0.0, metrics=[[AutoAccuracy()] for _ in "ab"]
    )
    x, y = np.eye(3, dtype="float32")[[[1, 2, 1, 1]]], np.array([[1, 2, 0, 0]])
    logs = model.fit(x, (y, y), verbose=0).history
    close([logs["a_accuracy"], logs["b_accuracy"]], [[1], [0.5]])


def test_an_error_rate_with_another_blank_than_the_loss():
    x, y = 9 * np.eye(3, dtype="float32")[[[1, 2]]], np.array([[1]])
    model = compiled(echo(SafeModel, 2, 3), CTCLoss(blank=-1), metrics=[CharacterErrorRate()])
    with pytest.raises(SafeLayersError, match="Pass blank=-1 to the metric"):
        model.evaluate(x, y, verbose=0)
    compiled(model, CTCLoss(blank=-1), metrics=[CharacterErrorRate(blank=2)])
    close(model.evaluate(x, y, verbose=0)[1], 0)


@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_the_class_weight_of_fit_is_refused_for_sequences_of_ids(cls):
    model = compiled(echo(cls, 4, 3), AutoCrossentropy())
    x, y = np.zeros((1, 4, 3), "float32"), np.array([[0, 2, 2, 2]])
    with pytest.raises(SafeLayersError, match=r"AutoCrossentropy\(class_weight="):
        model.fit(x, y, class_weight={0: 1, 1: 100, 2: 5}, verbose=0)


def test_the_class_weight_of_fit_serves_one_class_a_sample():
    x, weights = np.zeros((2, 3), "float32"), {0: 1, 1: 100, 2: 5}
    model = compiled(echo(SafeModel, 3), AutoCrossentropy(), 0.0)
    for y in np.array([0, 2]), np.eye(3)[[0, 2]]:
        close(model.fit(x, y, class_weight=weights, verbose=0).history["loss"], [3 * np.log(3)])
    model = compiled(echo(SafeModel, 3, activation="sigmoid"), AutoCrossentropy(), 0.0)
    close(model.fit(x, y, class_weight=weights, verbose=0).history["loss"], [3 * np.log(2)])
    with pytest.raises(SafeLayersError, match="argmax of its labels"):
        model.fit(x, 1 - y, class_weight=weights, verbose=0)
