"""The focal crossentropy and the Dice loss, against float64 and stock Keras."""

import numpy as np
import pytest

import safelayers as sl
from tests.metrics.problems import PROBLEMS, Problem
from tests.references import ids, normal, sigmoid, softmax
from tests.support import close, jit, keras, once_a_framework, ops, spread, value_and_grad

on_torch = pytest.mark.only("torch")


def probabilities(data, logits):
    return (softmax if data.problem.exclusive else sigmoid)(logits[data.real])


def focal(data, logits, gamma=2.0, smoothing=0.0):
    p, rows = probabilities(data, logits), data.rows
    if data.problem.exclusive:
        t = rows * (1 - smoothing) + smoothing / rows.shape[-1]
        terms = -(t * (1 - p) ** gamma * np.log(p)).sum(-1)
    else:
        t = rows * (1 - smoothing) + smoothing / 2
        miss = t * (1 - p) + (1 - t) * p
        terms = -(miss**gamma * (t * np.log(p) + (1 - t) * np.log1p(-p))).mean(-1)
    # A weight of 0 stays in the count.
    return (terms * data.w).sum() / (
        data.real.size if data.problem.padding == "weights" else len(p)
    )


def dice(data, logits):
    p, w = probabilities(data, logits), data.w[:, None]
    return 1 - np.mean(2 * (w * p * data.rows).sum(0) / (w * (p + data.rows)).sum(0))


@on_torch
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_values(problem):
    data = problem.draw()
    close(sl.AutoDice(**problem.settings)(*data.arguments()), dice(data, data.logits))
    for gamma, smoothing in (2.0, 0.0), (0.5, 0.1):
        loss = sl.AutoCrossentropy(**problem.settings, focal_gamma=gamma, label_smoothing=smoothing)
        close(loss(*data.arguments()), focal(data, data.logits, gamma, smoothing))


@spread
@once_a_framework
@pytest.mark.parametrize("kind", ["sparse", "categorical", "binary", "multilabel"])
def test_the_gradients(kind):
    data = Problem(kind, "activation", (3, 4), "ignore_class", "positions").draw()
    settings = data.problem.settings
    losses = sl.AutoDice(**settings), sl.AutoCrossentropy(**settings, focal_gamma=2)

    def both(logits):
        return sum(loss(*data.arguments(logits=logits)) for loss in losses)

    def exact(logits):
        return dice(data, logits) + focal(data, logits)

    value, gradient = jit(value_and_grad(both))(data.logits)
    steps = 1e-5 * np.eye(data.logits.size).reshape(-1, *data.logits.shape)
    slopes = [(exact(data.logits + h) - exact(data.logits - h)) / 2e-5 for h in steps]
    close(value, exact(data.logits))
    close(ops.reshape(gradient, (-1,)), slopes)


@on_torch
def test_focal_is_keras_s_with_class_weights_for_alpha():
    z, rows = normal(9, 3), np.eye(3, dtype="float32")[ids(3, 9)]
    stock = keras.losses.CategoricalFocalCrossentropy([0.2, 0.3, 0.5], from_logits=True)
    ours = sl.AutoCrossentropy(focal_gamma=2, class_weight=[0.2, 0.3, 0.5])
    ours = sl.AutoCrossentropy.from_config(ours.get_config())
    for labels in rows, rows.argmax(-1):
        close(ours(labels, z), float(stock(rows, z)))
    stock = keras.losses.BinaryFocalCrossentropy(True, 0.25, from_logits=True)
    ours = sl.AutoCrossentropy("binary", focal_gamma=2, class_weight=[0.75, 0.25])
    close(ours(rows, z), float(stock(rows, z)))


@on_torch
@pytest.mark.parametrize("gamma", [0.1, 2])
def test_saturated_logits_keep_their_loss_and_a_finite_gradient(gamma):
    loss = sl.AutoCrossentropy(from_logits=True, focal_gamma=gamma)
    z = np.array([[200, 0], [200, 0]], "float32")
    for labels, logits in ([0, 1], z), (np.eye(2), z), ([1, 0], z[:, :1]):
        value, gradient = value_and_grad(lambda z, y=labels: loss(y, z))(logits)
        close(value, 100)
        close(gradient[:, 0], [0, 0.5])


@on_torch
def test_dice_of_padding_and_of_a_perfect_prediction_is_zero():
    loss = sl.AutoDice(from_logits=True, ignore_class=-1)
    value, gradient = value_and_grad(lambda z: loss([-1, -1], z))(np.full((2, 3), np.nan, "f"))
    close(value, 0)
    close(gradient, 0)
    close(loss([0, 1], 60.0 * np.eye(3)[:2]), 0)


@on_torch
def test_what_is_refused():
    with pytest.raises(sl.SafeLayersError, match="focal_gamma=-1"):
        sl.AutoCrossentropy(focal_gamma=-1)
    with pytest.raises(sl.SafeLayersError, match=r"AutoDice got the label 255.*y / 255"):
        sl.AutoDice()([0, 255], [-1.0, 2.0])
