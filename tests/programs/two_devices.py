"""Trains on one CPU device and on two, and compares. Devices are fixed at a process's start."""

import contextlib
import os
import sys

os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
import pytest

from tests.support import CONFIGURATION, close, keras, ops

if CONFIGURATION != "jax":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

from sklearn.metrics import r2_score, root_mean_squared_error
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import safelayers as sl
from tests.programs.pair import Pair, pair
from tests.references import ids, normal

layers = keras.layers


if CONFIGURATION == "jax":
    two_devices = keras.distribution.DataParallel().scope
else:
    two_devices = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope


class Tagger(sl.SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x)
        slope = ops.stop_gradient(sl.loss_gradient(self, x, y))
        terms = {"fit": self.compute_loss(x, y, y_pred, sample_weight)}
        terms["dice"] = sl.AutoDice(ignore_class=-1)(y[0], y_pred[0])
        terms["size"] = ops.mean(y_pred[0] ** 2, (1, 2))
        terms["slope"] = ops.mean(slope**2) * 100
        terms["penalty"] = ops.sum(sl.gradient(lambda x: self(x)[0][:, 0, 0], x) ** 2, (1, 2))
        return terms, y_pred


def tagger():
    inputs = keras.Input((4, 2))
    hidden = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")(inputs)
    model = Tagger(inputs, [layers.Dense(3, name=name)(hidden) for name in ("tags", "text")])
    model.set_weights([normal(*w.shape) / 2 for w in model.get_weights()])
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        [sl.AutoCrossentropy(ignore_class=-1), sl.CTCLoss()],
        metrics=[
            [sl.AutoAccuracy(ignore_class=-1), sl.AutoF1(), sl.AutoAUC()],
            [sl.CharacterErrorRate()],
        ],
    )
    return model


def same_weights_and_logs():
    # JAX needs batches that divide evenly. On TensorFlow the last has one row, for two replicas.
    rows = 10 if CONFIGURATION == "jax" else 9
    x, tags, text = normal(rows, 4, 2), ids(3, rows, 4), ids(2, rows, 2) + 1
    tags[:2], tags[2, 1:], tags[7, 2:], text[3, 1] = -1, -1, -1, -1
    results = []
    for scope in contextlib.nullcontext, two_devices:
        with scope():
            model = tagger()
            logs = model.fit(x, (tags, text), 4, 2, 0, shuffle=False).history
            results.append({**logs, **dict(enumerate(model.get_weights()))})
    assert results[0].keys() == results[1].keys()
    for name, value in results[0].items():
        np.testing.assert_allclose(results[1][name], value, 1e-4, 1e-5, err_msg=str(name))


def a_fault_on_one_replica_stops_all(log_dir):
    with two_devices():
        stack = [sl.ImageTap(name="seen"), layers.BatchNormalization(), layers.Flatten()]
        x = inputs = keras.Input((2, 2, 1))
        for layer in *stack, layers.Dense(3):
            x = layer(x)
        model = sl.SafeModel(inputs, x)
        model.compile("adam", sl.AutoCrossentropy())
        images, labels = np.abs(normal(4, 2, 2, 1)) / 3, ids(3, 4)
        model.fit(images, labels, verbose=0, callbacks=[sl.ImageSummary(log_dir)])
        before = model.get_weights()
        labels[3] = 7
        with pytest.raises(sl.SafeLayersError, match=r"(?s)label 7.*step 1 of epoch 1"):
            model.fit(images, labels, verbose=0, shuffle=False)
        np.testing.assert_equal(model.get_weights(), before)
        close(model.optimizer.iterations * 1, 1)
    events = EventAccumulator(log_dir).Reload().Tags()
    assert any("seen" in tag for tag in events["images"] + events["tensors"])


def several_updates_a_skip_and_an_origin():
    x, results = np.abs(normal(12, 4)), []
    x[7, 0] = 0  # on the second replica
    for scope in contextlib.nullcontext, two_devices:
        with scope():
            model = Pair()
            model.compile(pair())
            logs = model.fit(x, None, 4, 1, 0, [sl.Guard(1)], shuffle=False).history
            results.append([*logs.values(), *model.get_weights()])
            lost = CONFIGURATION == "tf_keras" and scope is two_devices
            with pytest.raises(sl.SafeLayersError, match="repeated" if lost else "in layer 'log'"):
                model.fit(x, batch_size=4, verbose=0)
    for alone, together in zip(*results, strict=True):
        close(together, alone)


def regression_metrics_far_from_0():
    rows = 10 if CONFIGURATION == "jax" else 9
    y = 10_000 + normal(rows, 3, 2)
    x, weights = y + normal(rows, 3, 2)[::-1] / 2, 1.0 * ids(3, rows, 3)
    weights[:2] = 0  # The first replica's first batch is all padding.
    with two_devices():
        inputs = keras.Input((3, 2))
        model = sl.SafeModel(inputs, layers.Dense(2, kernel_initializer="identity")(inputs))
        weighted = [sl.AutoRMSE(), keras.metrics.MeanAbsoluteError("mae")]
        model.compile(
            keras.optimizers.SGD(0.0), "mae", metrics=[sl.AutoR2()], weighted_metrics=weighted
        )
        logs = model.fit(x, y, 4, 2, 0, shuffle=False, sample_weight=weights).history
    real = weights > 0
    y, x = y[real].astype("float64"), x[real].astype("float64")
    close(logs["r2"], [r2_score(y, x)] * 2, 1e-4)
    close(logs["rmse"], [root_mean_squared_error(y, x, sample_weight=weights[real])] * 2, 1e-4)


same_weights_and_logs()
regression_metrics_far_from_0()
several_updates_a_skip_and_an_origin()
a_fault_on_one_replica_stops_all(sys.argv[1])
