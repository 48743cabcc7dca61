"""Kernel launches and scratch memory on an H100, beside the peers'. Run it by `make launches`.

Nothing runs, so these are counts and not times. Name cases to count only those.
"""

from benchmarks.gpu_compiler import cost, step_cost  # isort: skip (It must come before JAX.)

import functools
import sys

import jax
import keras
import numpy as np
import optax
from keras import layers

import safelayers as sl
from benchmarks import ctc as ctc_peers
from benchmarks.timing import table

CTC_SHAPE = 32, 400, 80, 60


def ctc_loss():
    losses = {
        "ours": ctc_peers.told_nothing,
        "optax": ctc_peers.optax_loss,
        "Keras": ctc_peers.stock,
    }
    batch = ctc_peers.make_batch(*CTC_SHAPE)
    return {
        name: cost(jax.value_and_grad(lambda *x, loss=loss: loss(*x).sum()), *batch)
        for name, loss in losses.items()
    }


def _update(metric, y_true, y_pred):
    metric.update_state(y_true[:1], y_pred[:1])
    return cost(metric.stateless_update_state, [v.value for v in metric.variables], y_true, y_pred)


def error_rate():
    logits, labels, *_ = ctc_peers.make_batch(*CTC_SHAPE)
    return {"ours": _update(sl.CharacterErrorRate(), labels, logits)}


def beam_search():
    search = functools.partial(sl.ctc_decode, beam_width=8, from_logits=True)
    return {"ours": cost(search, ctc_peers.make_batch(*CTC_SHAPE)[0])}


def _steps(network, x, y, optimizer="adam"):
    stock_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    peers = {
        "ours": (sl.SafeModel, sl.AutoCrossentropy(), sl.AutoAccuracy()),
        "Keras": (keras.Model, stock_loss, "accuracy"),
    }
    costs = {}
    for name, (cls, loss, metric) in peers.items():
        inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
        model = cls(inputs, network(inputs))
        model.compile(optimizer, loss, metrics=[metric])
        costs[name] = step_cost(model, "train", (x, y))
    return costs


def dense_step():
    def network(x):
        return layers.Dense(10)(layers.BatchNormalization()(layers.Dense(256, "relu")(x)))

    return _steps(network, np.zeros((128, 784), "float32"), np.zeros(128, "int32"))


def convnet_step():
    def network(x):
        for filters in 32, 64:
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, 2)(x)))
        return layers.Dense(10)(layers.GlobalAveragePooling2D()(x))

    return _steps(network, np.zeros((64, 32, 32, 3), "float32"), np.zeros(64, "int32"))


def transformer_step(optimizer="adam"):
    def network(x):
        x = layers.Embedding(16000, 512)(x)
        for _ in range(2):
            attended = layers.MultiHeadAttention(8, 64)(x, x, use_causal_mask=True)
            x = layers.LayerNormalization()(x + attended)
            x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "gelu")(x)))
        return layers.Dense(16000)(x)

    tokens = np.zeros((8, 128), "int32")
    return _steps(network, tokens, tokens, optimizer)


def transformer_step_with_lion():
    return transformer_step("lion")


def _metrics(ours, stock, positions, classes):
    y_true, y_pred = np.zeros(positions, "int32"), np.zeros((*positions, classes), "float32")
    stock_labels = y_true[..., None] if classes == 1 else y_true
    return {"ours": _update(ours, y_true, y_pred), "Keras": _update(stock, stock_labels, y_pred)}


def accuracy():
    return _metrics(sl.AutoAccuracy(), keras.metrics.SparseCategoricalAccuracy(), (256,), 1000)


def precision():
    ours = sl.AutoPrecision(from_logits=False)
    return _metrics(ours, keras.metrics.Precision(), (8, 256, 256), 1)


def auc():
    return _metrics(sl.AutoAUC(from_logits=False), keras.metrics.AUC(), (4096,), 1)


def iou():
    stock = keras.metrics.MeanIoU(21, sparse_y_pred=False)
    return _metrics(sl.AutoIoU(), stock, (8, 256, 256), 21)


def linear_crossentropy(rows=8192):
    def peer(labels, hidden, kernel):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()

    arrays = (
        jax.ShapeDtypeStruct((rows,), "int32"),
        jax.ShapeDtypeStruct((rows, 256), "float32"),
        jax.ShapeDtypeStruct((256, 32000), "float32"),
    )
    losses = {"ours": sl.linear_crossentropy, "optax": peer}
    return {name: cost(jax.value_and_grad(x, (1, 2)), *arrays) for name, x in losses.items()}


CASES = [
    *(ctc_loss, error_rate, beam_search),
    *(dense_step, convnet_step, transformer_step, transformer_step_with_lion),
    *(accuracy, precision, auc, iou, linear_crossentropy),
]

if __name__ == "__main__":
    cost(jax.numpy.sum, np.zeros(2, "float32"))  # The first compilation also loads the compiler.
    rows = [
        [
            case.__name__,
            peer,
            x.launches,
            x.waits,
            f"{x.scratch_mb:.1f}",
            f"{x.compile_seconds:.1f}",
        ]
        for case in CASES
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]
        for peer, x in case().items()
    ]
    table(["Case", "Peer", "Launches", "Waits", "Scratch, MB", "Compile, s"], rows)
