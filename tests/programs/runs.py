"""Twins whose fault lies in the arguments of `fit`. Each name begins with the code."""

import numpy as np

from safelayers import AutoCrossentropy, Guard
from tests.programs.parts import (
    Batches,
    OwnStep,
    Planned,
    amounts,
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
from tests.support import CONFIGURATION, keras, ops


def _held_out(model, x, y, rows=100, change=lambda x, y: (x, y)):
    return model, x[rows:], y[rows:], Planned(validation_data=change(x[:rows], y[:rows]))


def _convnet(x):
    return stack(
        x, layers.Conv2D(4, 3), layers.ReLU(), layers.Flatten(), layers.Dense(3, "softmax")
    )


def _batches(x, y):
    for start in range(0, len(x), 20):
        yield x[start : start + 20], y[start : start + 20]


def unreadable_validation__lengths(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (x, y[bug:]))


def unreadable_validation__split_of_a_stream(bug):
    x, y = table(400)
    held_out = {"validation_split": 0.2} if bug else {"validation_data": _batches(x[:80], y[:80])}
    return mlp(x), _batches(x[80:], y[80:]), Planned(held_out)


def validation_crash__one_hot(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (x, np.eye(3)[y] if bug else y[:, None]))


def validation_crash__features(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (x[:, bug:], y))


def validation_crash__nan(bug):
    x, y = amounts()
    y[7] = np.nan if bug else 0
    return _held_out(mlp(x, 1, None, loss="mse"), x, y, 30)


def validation_crash__no_test_step(bug):
    def error(y_true, y_pred):
        return ops.mean((ops.reshape(y_true, (-1, 1)) - y_pred) ** 2)

    model = compiled(OwnStep(layers.Dense(1), objective=error), None if bug else "mse")
    return _held_out(model, *amounts(), 30)


def label_range__in_validation(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (x, y + bug))


def embedding_range__in_validation(bug):
    x, y = tokens()
    x[3, 0] = 20
    table = layers.Embedding(20 if bug else 21, 4)
    return _held_out(stack(x, table, layers.Flatten(), layers.Dense(3, "softmax")), x, y, 16)


def sorted_labels__unshuffled(bug):
    x, y = table()
    return mlp(x), x[y.argsort()], np.sort(y), Planned(shuffle=not bug)


def validation_classes__sorted_split(bug):
    x, y = table(300)
    order = y.argsort() if bug else slice(None)
    return mlp(x), x[order], y[order].tolist(), Planned(validation_split=0.4)


def validation_classes__held_out(bug):
    x, y = table(400)
    order = y.argsort() if bug else slice(None)
    model = mlp(x, loss="categorical_crossentropy")
    return _held_out(model, x[order], np.eye(3)[y[order]], 60)


def validation_classes__dataset_tf_data(bug):
    x, y = table(400)
    order = np.argsort(y != 2, kind="stable") if bug else slice(None)
    rows = dataset(x[order], y[order])
    held_out = Planned(validation_data=rows.take(180).batch(8))
    return mlp(x), rows.skip(180).shuffle(220).batch(1), held_out


def validation_inputs__pixels(bug):
    x, y = images(200)
    return _held_out(
        _convnet(x), x, y, 20, lambda x, y: ((x * 255).astype("uint8") if bug else x, y)
    )


def validation_inputs__divided_twice(bug):
    x, y = images(200)
    return _held_out(_convnet(x), x, y, 40, lambda x, y: Batches(x / (255 if bug else 1), y))


def validation_inputs__not_centred(bug):
    x, y = images(200)
    return _held_out(_convnet(x), 2 * x - 1, y, 40, lambda x, y: ((x + 1) / 2 if bug else x, y))


def validation_inputs__channels(bug):
    x, y = images(200)
    x = x * np.float32([1, 0.9, 0.8])
    return _held_out(_convnet(x), x, y, 40, lambda x, y: (x[..., :: -1 if bug else 1], y))


def validation_inputs__not_standardised(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (5 + 2 * x if bug else x, y))


def validation_inputs__one_column(bug):
    x, y = table(400)
    return _held_out(mlp(x), x, y, change=lambda x, y: (x * [1, 1, 1, 100**bug, 1, 1], y))


def validation_inputs__targets(bug):
    x = normal(400, 6)
    model, y = mlp(x, 1, None, loss="mse"), x[:, 0] - x[:, 1]
    return _held_out(model, x, y, change=lambda x, y: (x, 300 + 50 * y if bug else y))


def shared_rows__a_few_of_many(bug):
    x, y = table(50_000)
    if bug:
        x[:3], y[:3] = x[40_000:40_003], y[40_000:40_003]
    return _held_out(mlp(x), x, y, 5000, lambda x, y: (x.astype("float64"), y[:, None]))


def shared_rows__oversampled_before_the_split(bug):
    x, y = images(300)
    order = np.random.default_rng(0).permutation([*range(300), *np.flatnonzero(y == 0).repeat(2)])
    order = order if bug else np.concatenate([order[order >= 60], np.arange(60)])
    return _convnet(x), x[order], y[order], Planned(validation_split=0.1)


def shared_rows__copies_in_a_mixed_table(bug):
    x, y = table(300, 8)
    x[:, 1:] = x[:, 1:] > 0
    order = np.arange(300).repeat(4)
    order = np.random.default_rng(0).permutation(order) if bug else order
    return mlp(x), x[order], y[order], Planned(validation_split=0.2)


def shared_rows__in_a_later_epoch(bug):
    def cycle(x, y):
        while True:
            yield from _batches(x, y)

    x, y = table(300)
    planned = Planned(validation_data=(x[200:], y[200:]), steps_per_epoch=5, epochs=10**4)
    return mlp(x), cycle(x[: 200 + 100 * bug], y[: 200 + 100 * bug]), planned


def validation_inputs__sparse_pixels_and_a_column_of_labels(bug):
    x, y = table(400, 64)
    x = np.where(x > 1, x / 4, 0)
    return _held_out(mlp(x), x, y, 5, lambda x, y: (x * 255**bug, y[:, None]))


def leaked_label__brier_and_alternating(bug):
    x, y = normal(4000, 6), np.arange(4000) % 2
    x[:, 2] += y if not bug else y - x[:, 2]
    return mlp(x, 1, "sigmoid", loss="mse"), x, y


def leaked_label__two_columns_of_one_target(bug):
    x = normal(300, 6)
    y = np.column_stack([x[:, 0] + x[:, 1], x[:, 2] - x[:, 3]])
    x = np.column_stack([x, y[:, 1], y[:, 1] / 3]) if bug else x
    return mlp(x, 2, None, loss="mse"), x, y, Planned(validation_split=0.2)


def zero_targets__in_validation(bug):
    x = normal(300, 6)
    y = np.exp((x[:, 0] + x[:, 1]) / 4)
    y[3] *= not bug
    return _held_out(mlp(x, 1, None, loss="mape"), x, y)


def slow_run__low_rate(bug):
    x, y = table(640)
    return mlp(x, optimizer=keras.optimizers.Adam(1e-4 if bug else 1e-2)), x, y, Planned(epochs=2)


def slow_run__mixed_precision(bug):
    keras.mixed_precision.set_global_policy("mixed_float16")
    return slow_run__sigmoids(bug)


def shared_rows__discrete(bug):
    x = np.random.default_rng(0).integers(0, 3, (600, 8))
    y = x.sum(axis=1) % 3
    rows = slice(100) if bug else slice(500, None)
    return mlp(x), x[:500], y[:500], Planned(validation_data=(x[rows], y[rows]))


def shared_rows__generators(bug):
    x, y = table(6000)
    rows = slice(5000 - 20 * bug, None)
    return mlp(x), _batches(x[:5000], y[:5000]), Planned(validation_data=_batches(x[rows], y[rows]))


def shared_rows__reshuffled_tf_data(bug):
    x, y = table(400)
    rows = dataset(x, y).shuffle(400, seed=1, reshuffle_each_iteration=bug)
    return mlp(x), rows.skip(100).batch(32), Planned(validation_data=rows.take(100).batch(32))


def shared_rows__pipelines_tf_data(bug):
    from safelayers.data import pipeline

    x, y = table(3000)
    rows = slice(2000 - 2 * bug, None)
    held_out = Planned(validation_data=pipeline((x[rows], y[rows]), 32, training=False))
    return mlp(x), pipeline((x[:2000], y[:2000]), 32, training=True), held_out


def leaked_label__column(bug):
    x, y = table(300)
    x = np.column_stack([x, (y - y.mean()) / y.std()])[:, : 7 if bug else 6]
    return mlp(x), x, y


def leaked_label__recoded_and_noisy(bug):
    x, y = table(300)
    x[:, 5] = np.array([2, -1, 0.5])[y] * bug + 0.02 * x[:, 5]
    return mlp(x, loss="categorical_crossentropy"), Batches(x, np.eye(3)[y])


def leaked_label__one_hot(bug):
    x, y = table(300)
    x = np.column_stack([x, np.eye(3)[y if bug else y[::-1]]])
    return mlp(x), x, y, Planned(validation_split=0.2)


def leaked_label__window_that_holds_its_target(bug):
    series = np.cumsum(normal(405)) / 10
    x = np.lib.stride_tricks.sliding_window_view(series[:-1], 5)[..., None]
    model = stack(x, layers.Flatten(), layers.Dense(1), loss="mse")
    return model, x, series[4:-1] if bug else series[5:], Planned(validation_split=0.2)


def leaked_label__tokens_not_shifted(bug):
    ids = np.random.default_rng(0).integers(0, 20, (100, 9))
    x, y = ids[:, :-1], ids[:, :-1] if bug else ids[:, 1:]
    model = stack(x, layers.Embedding(20, 8), layers.Dense(20, "softmax"))
    return model, x, y, Planned(validation_split=0.2)


def class_weight__twice(bug):
    x, y = table()
    loss = AutoCrossentropy(class_weight=[1, 2, 3] if bug else None)
    return mlp(x, loss=loss), x, y, Planned(class_weight={0: 1, 1: 2, 2: 3})


def class_weight__array(bug):
    x, y = table()
    weights = np.array([1.0, 2, 3])
    return mlp(x), x, y, Planned(class_weight=weights if bug else dict(enumerate(weights)))


def class_weight__one_based(bug):
    x, y = table()
    return mlp(x), x, y, Planned(class_weight=dict(enumerate([1.0, 2, 3], bug)))


def class_weight__ids_of_steps(bug):
    x, _ = tokens()
    weights = {0: 1.0, 1: 2.0, 2: 3.0}
    loss = AutoCrossentropy(class_weight=None if bug else weights)
    model = stack(x, layers.Embedding(20, 8), layers.Dense(3), loss=loss)
    return model, x, x % 3, Planned(class_weight=weights if bug else None)


def class_weight__generator(bug):
    x, y = table()
    weights = {0: 1.0, 2: 3.0} if CONFIGURATION == "tf_keras" and bug else {0: 1.0, 1: 2.0, 2: 3.0}
    return mlp(x), _batches(x, y) if bug else Batches(x, y), Planned(class_weight=weights)


def wrong_metric__unless_guarded(bug):
    x, y = table(classes=2)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model = mlp(x, 1, None, loss=loss, metrics=["accuracy"])
    return model, x, y, Planned(callbacks=[] if bug else [Guard()])


def stale_statistics__short_run(bug):
    x, y = table(640)
    norm = layers.BatchNormalization(momentum=0.99 if bug else 0.8)
    model = stack(x, layers.Dense(16), norm, layers.ReLU(), layers.Dense(3, "softmax"))
    return model, x, y, Planned(epochs=2)


def stale_statistics__large_batches(bug):
    x, y = table(2048)
    model = stack(x, layers.BatchNormalization(), layers.Dense(3, "softmax"))
    return model, 10 + x, y, Planned(epochs=20, batch_size=256 if bug else 32)


def dead_units__in_batches_of_one(bug):
    x, y = table()
    model = stack(x, layers.Dense(1 if bug else 16, "relu"), layers.Dense(3, "softmax"))
    return model, x, y, Planned(batch_size=1, epochs=1)


def slow_run__sigmoids(bug):
    x, y = table(640)
    hidden = [layers.Dense(8, "sigmoid") for _ in range(3)]
    optimizer = "sgd" if bug else keras.optimizers.Adam(0.05)
    return (
        stack(x, *hidden, layers.Dense(3, "softmax"), optimizer=optimizer),
        x,
        y,
        Planned(epochs=2),
    )
