"""The test of many tensors at once, and a step with so many checks that they are reduced."""

import numpy as np
import pytest

from safelayers import AutoCrossentropy, SafeModel
from safelayers.guarding.all_finite import first_bad
from tests.guarding.test_faults import message_of, state
from tests.references import normal
from tests.support import XLA, jit, keras, spread, to_numpy

pytestmark = [spread, pytest.mark.usefixtures("either_platform")]
SHAPES = [(), (3,), (0, 2), (70, 70), *[(2, 2)] * 50]  # One kernel takes 48.
code_of = jit(lambda *tensors: first_bad(tensors, 1.0).code)


def test_the_first_tensor_that_is_not_finite_or_else_too_large():
    count = len(SHAPES)
    for values, expected in [
        ({}, 2 * count),
        ({3: 1.8e19}, 2 * count),
        ({3: -1.9e19, 50: 3e38}, count + 3),
        ({3: 3e38, 51: np.nan}, 51),
        ({1: -np.inf, 3: np.nan}, 1),
        ({0: np.inf}, 0),
    ]:
        tensors = [np.ones(shape, "float32") for shape in SHAPES]
        for index, value in values.items():
            tensors[index].flat[-1] = value
        assert to_numpy(code_of(*tensors)) == expected, values


def test_the_first_of_many_faults_is_named_and_the_step_is_undone():
    inputs = keras.Input((2,))
    model = SafeModel(inputs, [keras.layers.Dense(3, name=f"out{n}")(inputs) for n in range(12)])
    model.compile("adam", [AutoCrossentropy() for _ in range(12)], jit_compile=XLA)
    x, y = normal(4, 2), np.zeros((12, 4), "int32")
    model.fit(x, list(y), verbose=0)
    before, y[7, 1], y[9, 0] = state(model), 70, 90
    assert "'out7': AutoCrossentropy got the label 70" in message_of(
        model.fit, x, list(y), verbose=0
    )
    np.testing.assert_equal(state(model), before)
