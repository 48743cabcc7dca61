"""Twins whose fault lies round the step, or in fine-tuning. Each name begins with the code."""

import types

import keras as keras3
import numpy as np

from safelayers import Guard
from tests.programs.parts import (
    Planned,
    amounts,
    dataset,
    layers,
    mlp,
    normal,
    stack,
    table,
)
from tests.programs.run_parts import (
    MEAN,
    SPREAD,
    attention,
    fine_tuned,
    next_tokens,
    noisy,
    normalised,
    pixels,
    scheduled,
    series,
    windows,
)
from tests.support import CONFIGURATION, keras, ops, to_tensor

callbacks, schedules = keras.callbacks, keras.optimizers.schedules


def _generator(x, y, passes):
    for _ in range(passes):
        yield from zip(np.split(x, 6), np.split(y, 6), strict=True)


def data_runs_out__generator(bug):
    x, y = table()
    return mlp(x), _generator(x, y, 1 if bug else 3), Planned(epochs=3, steps_per_epoch=6)


def data_runs_out__validation_generator(bug):
    x, y = table(192)
    held_out = _generator(x[96:], y[96:], 1 if bug else 3)
    return mlp(x), x[:96], y[:96], Planned(epochs=3, validation_data=held_out, validation_steps=6)


def data_runs_out__dataset_tf_data(bug):
    x, y = table(100)
    return mlp(x), dataset(x, y).batch(32), Planned(epochs=4, steps_per_epoch=3 if bug else 4)


def shuffled_state__arrays(bug):
    x = normal(32, 4, 2)
    inputs = keras.Input(batch_shape=(8, 4, 2))
    model = keras.Sequential([inputs, layers.GRU(4, stateful=True), layers.Dense(1)])
    model.compile("adam", "mse")
    return model, x, x.sum((1, 2)) / 3, Planned(batch_size=8, shuffle=bug)


def _monitored(*given, **planned):
    x, y = table(200)
    model = mlp(x, metrics=["accuracy"])
    return model, x, y, Planned({"validation_split": 0.2, "callbacks": list(given)} | planned)


def monitor_mode__stated(bug):
    return _monitored(callbacks.EarlyStopping("val_accuracy", mode="min" if bug else "max"))


def missing_monitor__short_name(bug):
    monitor = "val_acc" if bug else "val_accuracy"
    printer = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(logs))
    return _monitored(printer, callbacks.ModelCheckpoint("best.keras", monitor, 0, True))


def missing_monitor__no_validation(bug):
    return _monitored(callbacks.EarlyStopping(), validation_split=0 if bug else 0.2)


def spent_schedule__second_fit(bug):
    return scheduled(schedules.CosineDecay(0.01, 100 if bug else 200), 100, epochs=5)


def schedule_length__epochs_for_steps(bug):
    return scheduled(schedules.CosineDecay(0.01, 20 if bug else 400), epochs=20)


def schedule_length__to_a_floor(bug):
    ends = [5, 10] if bug else [100, 200]
    return scheduled(schedules.PiecewiseConstantDecay(ends, [1e-2, 3e-3, 1e-3]), epochs=15)


def schedule_length__warm_up(bug):
    warm_up = {"warmup_target": 0.01, "warmup_steps": 1000 if bug else 10}
    return scheduled(schedules.CosineDecay(0.0, 90, **warm_up), epochs=5)


def restarted_schedule__load_weights(bug):
    schedule = schedules.CosineDecay(0.01, 400)
    return scheduled(schedule, 0 if bug else 160, epochs=20, initial_epoch=8)


class Scaled(layers.Layer):
    def __init__(self, as_weight):
        super().__init__()
        self.beta = (
            self.add_weight(shape=(), initializer="ones", trainable=False) if as_weight else 1.0
        )

    def call(self, x):
        return self.beta * x


def stale_value__attribute_xla(bug):
    class Anneal(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[0].beta = epoch / 10

    class Assign(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.beta = epoch / 10
            self.model.layers[0].beta.assign(self.beta)

    x, y = table()
    model = stack(x, Scaled(not bug), layers.Dense(3, "softmax"))
    return model, x, y, Planned(callbacks=[Anneal() if bug else Assign()])


def stale_value__each_batch_under_a_guard_xla(bug):
    x, y = table()
    model = stack(x, layers.Dropout(0.1), layers.Dense(3, "softmax"))
    hook = {
        "on_batch_end" if bug else "on_epoch_end": lambda n, logs: setattr(
            model.layers[0], "rate", n
        )
    }
    return model, x, y, Planned(callbacks=[Guard(), callbacks.LambdaCallback(**hook)])


def repeated_noise__seed(bug):
    return noisy("seed" if bug else "generator")


def repeated_noise__numpy_xla(bug):
    return noisy("numpy" if bug else "generator")


def untracked_weights__plain_object(bug):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = types.SimpleNamespace(dense=layers.Dense(6))
            self.parts.dense.build((None, 6))
            self.owned = None if bug else self.parts.dense

        def call(self, x):
            return ops.tanh(self.parts.dense(x))

    x, y = table()
    return stack(x, Block(), layers.Dense(3, "softmax")), x, y


def untracked_weights__of_the_framework(bug):
    class Gain(layers.Layer):
        def __init__(self):
            super().__init__()
            if bug and CONFIGURATION == "torch":
                import torch

                self.gain = torch.nn.Parameter(to_tensor(np.ones(6, "float32")))
            elif bug and CONFIGURATION == "tensorflow":
                import tensorflow as tf

                self.gain = tf.Variable(np.ones(6, "float32"))
            elif bug:
                self.held = types.SimpleNamespace(gain=keras3.Variable(np.ones(6, "float32")))
            else:
                self.gain = self.add_weight(shape=(6,), initializer="ones")

        def call(self, x):
            return x * getattr(self, "held", self).gain

    x, y = table()
    return stack(x, Gain(), layers.Dense(3, "softmax")), x, y


def untracked_weights__in_the_loss(bug):
    log_variance = keras3.Variable(0.0, trainable=bug)

    def loss(y_true, y_pred):
        errors = ops.square(ops.reshape(y_true, (-1,)) - y_pred[:, 0])
        return errors * ops.exp(-log_variance) + log_variance

    x, y = amounts()
    return mlp(x, 1, None, loss=loss), x, y


def future_leak__no_mask(bug):
    return next_tokens(lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=not bug))


def future_leak__inverted_mask(bug):
    return next_tokens(attention(np.tri(12, dtype=bool) ^ bug))


def future_leak__forecast(bug):
    x, _ = windows(series(), 15)
    x = np.concatenate([x, np.cos(x)], axis=2)
    hidden = layers.Conv1D(8, 7, padding="same" if bug else "causal", activation="tanh")
    return stack(x[:, :-3], hidden, layers.Dense(1), loss="mse"), x[:, :-3], x[:, 3:, :1]


def _split_windows(bug, stride):
    x, y = windows(series(600 * stride), 16, stride)
    order = np.random.default_rng(0).permutation(len(x)) if bug else slice(None)
    model = stack(x, layers.Flatten(), layers.Dense(1), loss="mse")
    return model, x[order], y[order], Planned(validation_split=0.2)


def overlapping_windows__shuffled_first(bug):
    return _split_windows(bug, 1)


def overlapping_windows__a_quarter_shared(bug):
    return _split_windows(bug, 12)


def overlapping_windows__text(bug):
    x, y = windows(np.random.default_rng(0).integers(0, 9, 600), 24)
    x, order = x[..., 0], np.random.default_rng(0).permutation(576) if bug else np.arange(576)
    model = stack(x, layers.Embedding(9, 4), layers.Flatten(), layers.Dense(9, "softmax"))
    held_out = x[order[480:]], y[order[480:]]
    return model, x[order[:480]], y[order[:480]], Planned(validation_data=held_out)


def pretrained_inputs__raw_pixels(bug):
    x, y = pixels()
    return fine_tuned(x if bug else normalised(x / 255), y)


def pretrained_inputs__normalised_twice(bug):
    x, y = pixels()
    return fine_tuned(normalised(normalised(x / 255)) if bug else normalised(x / 255), y)


def pretrained_inputs__divided_twice(bug):
    x, y = pixels()
    return fine_tuned(normalised(x / 255 ** (1 + bug)), y)


def pretrained_inputs__not_normalised(bug):
    x, y = pixels()
    return fine_tuned(x / 255 if bug else normalised(x / 255), y)


def _own_scaling():
    return layers.Rescaling(1 / 255), layers.Normalization(None, MEAN, SPREAD**2)


def double_rescaling__in_the_base(bug):
    x, y = pixels()
    return fine_tuned(x / 255 if bug else x, y, *_own_scaling())


def wrong_normalization__normalised_before(bug):
    x, y = pixels()
    return fine_tuned(normalised(x / 255) if bug else x / 255, y, _own_scaling()[1])


def wrong_normalization__never_adapted(bug):
    x, y = table()
    x, norm = 5 + 3 * x, layers.Normalization()
    if not bug:
        norm.adapt(x)
    return stack(x, norm, layers.Dense(3, "softmax")), x, y


def wrong_normalization__set_weights_xla(bug):
    """tf_keras refreshes the statistics itself, and on torch they share the weights' memory."""
    x, y = table()
    x, adapted, copy = 5 + 3 * x, layers.Normalization(), layers.Normalization()
    adapted.adapt(x)
    model = stack(x, copy, layers.Dense(3, "softmax"))
    copy.set_weights(adapted.get_weights())
    if not bug:
        copy.finalize_state()
    return model, x, y


def unfrozen_batch_norm__batches_of_four(bug):
    x, y = pixels()
    return fine_tuned(normalised(x / 255), y, frozen=not bug, batch_size=4)


def learning_rate__one_of_several(bug):
    x, y = table()
    fast = keras.optimizers.Adam(30.0 if bug else 3e-3)
    if hasattr(keras.optimizers, "MultiOptimizer"):
        rest = keras.optimizers.SGD()
        fast = keras.optimizers.MultiOptimizer(lambda v, a=fast: a if len(v.shape) > 1 else rest)
    return mlp(x, optimizer=fast), x, y


def shared_rows__few_rows_drawn_often(bug):
    x, y = table(60 if bug else 2000)
    order = np.random.default_rng(0).integers(60, size=2000) if bug else slice(None)
    return mlp(x), x[order], y[order], Planned(validation_split=0.2)
