"""Metrics whose right value depends on the dtype, the weights or the rest of the run."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import safelayers as sl
from tests.metrics.test_stock_parts import BINARY, CATEGORICAL, SPARSE, fit, make, on_torch
from tests.references import ids, log_softmax, normal
from tests.support import close, keras, spread


@spread
@pytest.mark.parametrize(
    ("loss", "metric"),
    [
        (SPARSE, lambda: "accuracy"),
        (CATEGORICAL, lambda: "accuracy"),
        (SPARSE, lambda: keras.metrics.SparseCategoricalAccuracy("accuracy")),
    ],
)
def test_half_precision_does_not_round_the_classes(loss, metric):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    said, rows = np.array([600, 700, 800, 900]), np.eye(1000, dtype="float32")
    model = make(rows, "softmax", loss, metric())
    y = said + np.array([1, 1, 1, 0])
    close(model.evaluate(9 * rows[said], y if loss == SPARSE else rows[y], verbose=0)[1], 0.25)


@spread
@pytest.mark.parametrize("side", ["training", "validation", None])
@pytest.mark.parametrize("kind", ["safe", "guard"])
def test_accuracy_has_one_definition_in_a_run(kind, side):
    x, one_hot = normal(20, 5), np.eye(5, dtype="float32")[ids(5, 20)]
    several = one_hot.copy()
    several[3] = [1, 1, 0, 0, 0]
    y, held_out = (several if side == name else one_hot for name in ("training", "validation"))
    model = make(x, "sigmoid", BINARY, "accuracy", kind)
    model.optimizer.learning_rate = 0.0
    seen = []
    first = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    history = model.fit(x, y, 10, 2, 0, [first, sl.Guard()], validation_data=(x, held_out)).history
    for name, labels in ("accuracy", y), ("val_accuracy", held_out):
        expected = np.mean((x > 0) == labels if side else x.argmax(1) == labels.argmax(1))
        close([*history[name], seen[0][name]], [expected] * 3)


@spread
@pytest.mark.parametrize("kind", ["safe", "stock"])
def test_a_weight_of_0_for_a_position_is_padding(kind):
    x, y = normal(4, 6, 3), ids(3, 4, 6)
    weights = (np.arange(6) < np.array([[2], [6], [3], [1]])) * np.float32([1, 2, 1, 1, 3, 1])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    given = [sl.Perplexity(), sl.AutoAccuracy(), sl.AutoRecall("micro")]
    logs = fit(make(x, None, loss, given, kind), x, y, False, sample_weight=weights)
    surprise = -np.take_along_axis(log_softmax(x), y[..., None], -1)[weights > 0]
    right = (x.argmax(-1) == y)[weights > 0].mean()
    close([logs[x.name] for x in given], [np.exp(surprise.mean()), right, right], 1e-4)


@on_torch
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_a_plain_metric_counts_a_sample_of_weight_0_as_keras_does(shape):
    x, y = normal(4, 6, 3), ids(3, 4, 6)
    model = make(x, None, sl.AutoCrossentropy(), sl.AutoAccuracy())
    logs = fit(model, x, y, sample_weight=np.float32([0, 1, 1, 0]).reshape(shape))
    close(logs["accuracy"], np.mean(x.argmax(-1) == y))


@on_torch
@pytest.mark.parametrize(
    ("curve", "score"), [("PR", average_precision_score), ("ROC", roc_auc_score)]
)
def test_the_area_of_ten_thousand_classes(curve, score):
    rng = np.random.default_rng(0)
    y = rng.integers(100, size=600)
    logits = rng.normal(size=(600, 10_000)).astype("float32")
    logits[range(600), y] += 3
    metric = sl.AutoAUC(curve, from_logits=True)
    p = log_softmax(logits)
    close(metric(y, logits), np.mean([score(y == k, p[:, k]) for k in np.unique(y)]), 3e-3)
    assert sum(4 * np.prod(v.shape) for v in metric.variables) < 135e6
    with pytest.raises(sl.SafeLayersError, match="too_large"):
        sl.AutoAUC(curve)([0], np.full((1, 20_000), -1.0))
