"""Whole programs at the device's own precision. `make test-gpu` runs them again with TF32 on."""

import contextlib

import numpy as np
import pytest

import safelayers as sl
from tests import parts
from tests.references import normal
from tests.support import CONFIGURATION, XLA, keras, spread
from tests.tf32 import tf32

pytestmark = spread


@pytest.fixture(autouse=True)
def _as_on_tensor_cores():
    with tf32() if CONFIGURATION == "torch" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_classifier_passes_check_and_learns(policy):
    keras.mixed_precision.set_global_policy(policy)
    x = normal(256, 32)
    y, inputs = x[:, :4].argmax(1), keras.Input((32,))
    hidden = keras.layers.Dense(64, "relu")(inputs)
    model = sl.SafeModel(inputs, keras.layers.Dense(4, "softmax", dtype="float32")(hidden))
    optimizer = keras.optimizers.Adam(0.01)
    model.compile(optimizer, sl.AutoCrossentropy(), metrics=[sl.AutoAccuracy()], jit_compile=XLA)
    report = sl.check(model, x, y, verbose=False, seconds=None)
    assert not report.findings, report
    model.fit(x, y, 64, 12, 0)
    right = np.mean(model.predict(x, 256, verbose=0).argmax(1) == y)
    assert right > 0.95
    assert model.evaluate(x, y, 256, verbose=0)[1] == pytest.approx(right)


@pytest.mark.parametrize("name", parts.MODELS)
def test_every_part_trains_with_no_false_refusal(name):
    losses = parts.MODELS[name]().fit(*parts.DATA[name], epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
