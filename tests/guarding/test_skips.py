"""`Guard(max_skips=n)` passes over a step that is not finite, as if its batch were not there."""

import numpy as np
import pytest

from safelayers import Guard, SafeLayersError, SafeModel
from tests.guarding.test_faults import classifier, message_of, state
from tests.models.test_minimize import GAN, X, pair
from tests.references import ids, normal
from tests.support import XLA, close, keras, spread

pytestmark = spread


def batches(*bad):
    x, y = normal(24, 4), ids(3, 24)
    x[[4 * step + 1 for step in bad]] = np.nan
    return x, y


def fit(model, x, y, skips=None, **options):
    callbacks = [*options.pop("callbacks", []), *([] if skips is None else [Guard(skips)])]
    return model.fit(x, y, 4, shuffle=False, verbose=0, callbacks=callbacks, **options).history


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SafeModel, {}),
        (keras.Model, {"steps_per_execution": 2}),
        (SafeModel, {"jit_compile": False}),
        (keras.Model, {"jit_compile": False, "run_eagerly": True}),
    ],
)
def test_the_run_equals_one_without_those_batches(cls, options):
    (x, y), model, clean = batches(0, 5), classifier(cls, **options), classifier(cls, **options)
    extra = {"epochs": 2, "validation_data": (x[4:8], y[4:8])}
    logs = fit(model, x, y, 4, callbacks=[keras.callbacks.TerminateOnNaN()], **extra)
    expected = fit(clean, x[4:20], y[4:20], 4, **extra)
    assert (logs.pop("skipped_steps"), expected.pop("skipped_steps")) == ([2, 2], [0, 0])
    assert logs == expected
    np.testing.assert_equal(state(model), state(clean))

    text = message_of(fit, model, x, y, 3, epochs=2)
    assert "inputs hold nan in row 1" in text
    assert "already skipped max_skips=3" in text
    assert "step 6 of epoch 2" in text
    y[9] = 7
    assert "label 7" in message_of(fit, model, x, y, 5)
    x[9] = np.nan
    assert "label 7" in message_of(fit, model, x, y, 5)


def test_the_default_still_stops_after_a_fit_that_skipped():
    model, data = classifier(SafeModel), batches(2)
    assert fit(model, *data, 1)["skipped_steps"] == [1]
    assert "step 3 of epoch 1" in message_of(fit, model, *data)
    assert "inputs hold nan" in message_of(model.train_on_batch, *data)


def test_a_skipped_step_of_several_updates():
    def trained(x):
        model = GAN()
        model.compile(pair(), jit_compile=XLA)
        return fit(model, x, None, 1), state(model)

    x = X[:12].copy()
    x[5, 0] = np.inf
    (logs, after), (expected, clean) = trained(x), trained(np.delete(x, slice(4, 8), 0))
    close([logs["critic"], logs["loss"]], [expected["critic"], expected["loss"]])
    np.testing.assert_equal(after, clean)


@pytest.mark.parametrize("count", [-1, 0.5, True, "3"])
def test_a_count_that_is_none(count):
    with pytest.raises(SafeLayersError, match="max_skips"):
        Guard(count)
