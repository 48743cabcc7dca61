"""One training step of a model of `keras.applications`, with and without its softmax."""

import numpy as np

from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel
from tests.differential.agreement import StockIsWrong, same_training, same_values
from tests.differential.families import SMALLEST_INPUTS
from tests.differential.pieces import KERAS_2, float64, layers
from tests.references import ids, normal, sparse_terms
from tests.support import XLA, keras, ops

ROWS, CLASSES = 8, 10
# A hundred norms of eight rows each magnify rounding far more than a generated program does.
FOR_VALUES, FOR_MOVES = 1e-3, 5e-2


class KeepsOutput(keras.metrics.Metric):
    """The logits of the training step itself, with its dropout and its batch's statistics."""

    def __init__(self, name="kept", **kwargs):
        super().__init__(name=name, **kwargs)
        self.kept = self.add_weight(name="kept", shape=(ROWS, CLASSES), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.kept.assign(y_pred)

    def result(self):
        return ops.sum(ops.convert_to_tensor(self.kept))


def _build(name, activation):
    keras.utils.set_random_seed(0)
    side = SMALLEST_INPUTS[name]
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(side, side, 3), classes=CLASSES, classifier_activation=activation
    )
    if KERAS_2:  # under XLA its dropout ignores the seed
        for layer in model.layers:
            if isinstance(layer, layers.Dropout):
                layer.rate = 0.0
    return model


def _weights(model):
    return [float64(weight) for weight in model.weights]


def _step(model, loss, metrics, x, y):
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=metrics, jit_compile=XLA)
    history = model.fit(x, y, batch_size=ROWS, shuffle=False, verbose=0).history
    return {name: values[0] for name, values in history.items()}


def _penalties(model):
    """Some families regularise their kernels, all with L2."""
    return sum(
        float(layer.kernel_regularizer.l2) * (float64(layer.kernel) ** 2).sum()
        for layer in model.layers
        if getattr(layer, "kernel_regularizer", None) and hasattr(layer, "kernel")
    )


def _of_kind(weights, model, trainable):
    chosen = {id(weight) for weight in model.trainable_weights}
    pairs = zip(weights, model.weights, strict=True)
    return [value for value, weight in pairs if (id(weight) in chosen) == trainable]


def check(name):
    side = SMALLEST_INPUTS[name]
    x, y = normal(ROWS, side, side, 3), ids(CLASSES, ROWS)
    try:
        stock = _build(name, None)
        start, initial, penalties = stock.get_weights(), _weights(stock), _penalties(stock)
        output, accuracy = KeepsOutput(), keras.metrics.SparseCategoricalAccuracy("accuracy")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        expected = _step(stock, loss, [output, accuracy], x, y)
        logits = float64(output.kept)
        exact = sparse_terms(y, logits).mean() + penalties
        same_values("loss", expected["loss"], exact, 1e-5)
    except Exception as error:
        raise StockIsWrong(f"{type(error).__name__}: {error}") from error
    # Untrained, some families give logits so alike that rounding picks the largest.
    second, first = np.sort(logits)[:, -2:].T
    has_clear_winners = (first - second > FOR_VALUES).all()
    for activation in None, "softmax":
        network = _build(name, activation)
        network.set_weights(start)
        model = SafeModel(network.input, network.output)
        logs = _step(model, AutoCrossentropy(), [AutoAccuracy()], x, y)
        same_values(f"loss behind {activation}", logs["loss"], exact, FOR_VALUES)
        if has_clear_winners:
            same_values(f"accuracy behind {activation}", logs["accuracy"], expected["accuracy"], 0)
        sides = _weights(network), _weights(stock), initial
        for trainable in True, False:  # statistics move much further, and would hide the rest
            same_training(*(_of_kind(each, stock, trainable) for each in sides), FOR_MOVES)
