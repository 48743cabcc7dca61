"""Correct programs that look like those of `whole_runs.py`."""

import keras as keras3
import numpy as np

from tests.programs import whole_runs as runs
from tests.programs.parts import Apply, Planned, layers, mlp, stack, table
from tests.programs.run_parts import (
    attention,
    fine_tuned,
    next_tokens,
    noisy,
    normalised,
    pixels,
    scheduled,
    windows,
)
from tests.support import keras, ops

callbacks, schedules = keras.callbacks, keras.optimizers.schedules


def stateful_in_order():
    return runs.shuffled_state__arrays(bug=False)


def key_that_a_callback_adds():
    class Score(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_loss"] = 0.0

    x, y = table()
    return mlp(x), x, y, Planned(callbacks=[Score(), callbacks.EarlyStopping()])


def checkpoint_of_every_epoch():
    x, y = table()
    return mlp(x), x, y, Planned(callbacks=[callbacks.ModelCheckpoint("last.keras")])


def schedule_of_a_second_phase():
    return scheduled(schedules.CosineDecay(0.01, 240), epochs=20, initial_epoch=8)


def schedule_under_early_stopping():
    stop = callbacks.EarlyStopping("loss")
    return scheduled(schedules.CosineDecay(0.01, 400), epochs=1000, callbacks=[stop])


def schedule_with_restarts():
    return scheduled(schedules.CosineDecayRestarts(0.01, 20, t_mul=1.0), 20, epochs=20)


def numpy_noise_in_an_eager_step():
    model, x, y = noisy("numpy")
    model.run_eagerly = True
    return model, x, y


def a_new_seed_in_each_eager_step():
    class Noise(layers.Layer):
        def call(self, x, training=None):
            noise = keras3.random.normal(ops.shape(x), seed=np.random.randint(2**30))
            return x + 0.1 * noise if training else x

    x, y = table()
    return stack(x, Noise(), layers.Dense(3, "softmax"), run_eagerly=True), x, y


def perceptual_loss():
    x, _ = table()
    critic = stack(x, layers.Dense(8, "tanh"))

    def loss(y_true, y_pred):
        return ops.mean(ops.square(critic(y_true) - critic(y_pred)), axis=-1)

    return mlp(x, 6, None, loss=loss), x, x


def frozen_layer_in_a_closure():
    x, y = table()
    projection = layers.Dense(6, trainable=False)
    projection.build((None, 6))
    return stack(x, Apply(lambda x: projection(x)), layers.Dense(3, "softmax")), x, y


def prompt_that_is_seen_both_ways():
    allowed = np.tri(12, dtype=bool) | (np.arange(12) < 5)
    return next_tokens(attention(allowed), np.tile(np.arange(12) >= 4, (64, 1)) * 1.0)


def tagger_that_sees_both_ways():
    model, x, _, _ = runs.future_leak__no_mask(bug=True)
    return model, x, (x + 1) % 9


def windows_of_a_series_with_few_patterns():
    """Each is drawn apart from a chain that mostly counts upwards."""
    steps = np.random.default_rng(0).choice([1, 2], (500, 25), p=[0.8, 0.2])
    ids = steps.cumsum(1) % 5
    model = stack(ids[:, 1:], layers.Embedding(5, 4), layers.Flatten(), layers.Dense(5, "softmax"))
    return model, ids[:, :-1], ids[:, -1], Planned(validation_split=0.2)


def forecast_of_a_periodic_series():
    wave = np.sin(np.arange(300) * np.pi / 10).round(4).astype("float32")
    rows, _ = windows(wave, 64)
    x, y = rows[:, :32, 0], rows[:, 32:, 0]
    return mlp(x, 32, None, loss="mse"), x, y


def schedule_that_is_a_table():
    class Table(schedules.LearningRateSchedule):
        def __call__(self, step):
            return float(np.linspace(0.01, 0.001, 400)[int(ops.convert_to_numpy(step))])

    return scheduled(Table(), epochs=20)


def grey_images_of_low_contrast():
    x, y = pixels()
    grey = 110 + x.mean(-1, keepdims=True).repeat(3, -1) / 5
    return fine_tuned(normalised(grey / 255), y)


def unfrozen_with_large_batches():
    x, y = pixels()
    return fine_tuned(normalised(x / 255), y, frozen=False, batch_size=32)
