"""Correct programs with the arguments of `fit`, many of which look like a fault at first sight."""

import numpy as np

from tests.programs.parts import (
    Batches,
    Planned,
    compiled,
    dataset,
    images,
    layers,
    mlp,
    normal,
    stack,
    table,
    tokens,
)
from tests.support import keras


def _random():
    return np.random.default_rng(0)


def short_run():
    x, y = table(200)
    return mlp(x), x, y, Planned(epochs=1, validation_split=0.2)


def short_run_of_sgd():
    x, y = table(200)
    return mlp(x, optimizer="sgd"), x, y, Planned(epochs=2, batch_size=16)


def small_discrete_table():
    x = _random().integers(0, 3, (600, 4)).astype("float32")
    return mlp(x), x, x.sum(axis=1) % 3, Planned(validation_split=0.25)


def sparse_discrete_table():
    x = _random().integers(0, 4, (500, 7)).astype("float32")
    return mlp(x), x, x.sum(axis=1) % 3, Planned(validation_split=0.25)


def table_joined_on_a_key():
    shop, day = _random().integers(0, [[60], [7]], (2, 500))
    x = np.column_stack([normal(60, 5)[shop], np.eye(7)[day]])
    return mlp(x), x, (shop + day) % 3, Planned(validation_split=0.25)


def blank_rows_on_both_sides():
    x, y = table(500)
    x[::25], y[::25] = 0, 0
    return mlp(x), x[100:], y[100:], Planned(validation_data=(x[:100], y[:100]))


def one_blank_row_on_each_side():
    x, y = table(500)
    x[[5, 105]], y[[5, 105]] = 0, 0
    return mlp(x), x[100:], y[100:], Planned(validation_data=(x[:100], y[:100]))


def next_step_of_a_long_walk():
    walk = np.cumsum(normal(20_001) + 0.05) / 500
    x = np.column_stack([walk[:-1], normal(20_000, 3)])
    return mlp(x, 1, None, loss="mse"), x, walk[1:], Planned(validation_split=0.2)


def rare_class_that_validation_lacks():
    x, y = table(500, classes=2)
    y[[200, 300, 400]] = 2
    return mlp(x), x[100:], y[100:], Planned(validation_data=(x[:100], y[:100]))


def heavy_tails_and_rare_flags():
    x = np.column_stack(
        [_random().standard_cauchy((600, 20)) / 500, _random().random((600, 9)) < 0.03]
    )
    y = (x[:, 0] > 0) * 1
    return mlp(x), x[40:], y[40:], Planned(validation_data=(x[:40], y[:40]))


def end_of_a_rising_series():
    series = np.cumsum(normal(606) + 0.2) / 50
    windows = np.lib.stride_tricks.sliding_window_view(series, 6)
    x, y = windows[:, :5], windows[:, 5]
    held_out = Planned(validation_data=(x[480:], y[480:]), shuffle=False)
    return mlp(x, 1, None, loss="mse"), x[:480], y[:480], held_out


def augmented_for_training_only():
    x, y = images(300)
    changed = np.clip(x * _random().uniform(0.7, 1.3, (300, 1, 1, 1)), 0, 1).astype("float32")
    changed[:, :3, :3] = 0
    model = stack(x, layers.Flatten(), layers.Dense(3, "softmax"))
    return model, changed[100:], y[100:], Planned(validation_data=(x[:100], y[:100]))


def validation_padded_to_another_width():
    x, y = tokens()
    body = [layers.Embedding(20, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), *body, layers.Dense(3, "softmax")]
    )
    wider = np.pad(x[:20], [(0, 0), (0, 4)])
    return compiled(model), x[20:], y[20:], Planned(validation_data=(wider, y[:20]))


def classes_that_lie_apart():
    x, y = table(300)
    x = (x + 8 * normal(3, 6)[y]) / 8
    return mlp(x), x, y, Planned(validation_split=0.2)


def validated_autoencoder():
    x = normal(200, 6)
    return mlp(x, 6, None, loss="mse"), x, x, Planned(validation_split=0.2)


def statistics_that_are_known_already():
    x, y = table(320)
    model = stack(x, layers.BatchNormalization(), layers.Dense(3, "softmax"))
    model.layers[0].set_weights([np.full(6, value) for value in (1.0, 0.0, 5.0, 4.0)])
    return model, 5 + 2 * x, y, Planned(epochs=1)


def statistics_that_are_kept():
    x, y = table(320)
    base = keras.Sequential([layers.Dense(8), layers.BatchNormalization()])
    base(x, training=True)
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(base(3 * inputs, training=False)))
    return compiled(model), x, y, Planned(epochs=1)


def heavy_class_weights_and_a_regulariser():
    x, y = table()
    model = stack(x, layers.Dense(3, "softmax", kernel_regularizer="l2"))
    return model, x, y, Planned(class_weight={0: 100, 1: 50, 2: 80})


def rate_that_a_callback_sets():
    x, y = table()
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-2)
    return (
        mlp(x, optimizer=keras.optimizers.SGD(0.0)),
        x,
        y,
        Planned(epochs=2, callbacks=[schedule]),
    )


def weighted_sequence_with_validation():
    x, y = table(400)
    planned = Planned(validation_data=Batches(x[:96], y[:96]), class_weight={0: 1, 1: 5, 2: 1})
    return mlp(x), Batches(x[96:], y[96:]), planned


def endless_on_both_sides_tf_data():
    x, y = table(400)
    held_out = dataset(x[:96], y[:96]).batch(32).repeat()
    planned = Planned(validation_data=held_out, validation_steps=3, steps_per_epoch=9, epochs=2)
    return mlp(x), dataset(x[96:], y[96:]).shuffle(304).repeat().batch(32), planned
