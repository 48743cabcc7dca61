"""Correct programs, many of which look like a fault at first sight."""

import numpy as np

from safelayers import (
    AutoAccuracy,
    AutoCrossentropy,
    CTCLoss,
    Guard,
    KeepMask,
    SafeModel,
    SequenceMask,
    gradient,
)
from tests.programs import parts
from tests.programs.parts import SPARSE, compiled, layers, mlp, normal, stack, table, tokens
from tests.support import CONFIGURATION, XLA, keras, ops


def convnet():
    x, y = parts.images()
    body = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dropout(0.5), layers.Dense(3, "softmax")]
    return stack(x, layers.RandomFlip(), *body, *head, metrics=["accuracy"]), x, y


def frozen_base():
    x, y = parts.images()
    base = keras.Sequential([layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Dropout(0.2)])
    base.trainable = False
    inputs = keras.Input(x.shape[1:])
    features = layers.GlobalAveragePooling2D()(base(inputs, training=False))
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(features)), SPARSE, "sgd"), x, y


def fine_tuned_base():
    x, y = table()
    base = keras.Sequential([layers.Dense(8), layers.BatchNormalization()])
    base(x, training=True)
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(base(inputs, training=False)))
    return compiled(model, optimizer=keras.optimizers.Adam(1e-5)), x, y


def linear_regression_on_noise():
    x = normal(40, 1)
    return stack(x, layers.Dense(1), loss="mse", optimizer="sgd"), x, normal(40)


def wide_regression():
    x, _ = parts.images(size=32)
    body = [layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dense(1)]
    return stack(x, *body, loss="mse", optimizer="rmsprop"), x, x.mean((1, 2, 3))


def counts():
    x = normal(200, 4)
    y = np.random.default_rng(0).poisson(np.exp(0.3 * x[:, 0]))
    return mlp(x, 1, None, loss="mse"), x, y


def prices():
    x, y = parts.amounts()
    norm = layers.Normalization()
    norm.adapt(x * 1000)
    return stack(x, norm, layers.Dense(8, "relu"), layers.Dense(1), loss="mae"), x * 1000, 150 + y


def autoencoder():
    x = parts.images()[0].reshape(64, -1)
    return mlp(x, 144, "sigmoid", loss="binary_crossentropy"), x, x


def multi_label():
    x, _ = table()
    metrics = [keras.metrics.AUC(), keras.metrics.Precision(), "binary_accuracy"]
    return mlp(x, 4, "sigmoid", loss="binary_crossentropy", metrics=metrics), x, x[:, :4] > 0.5


def mixup():
    x, y = table()
    soft = 0.7 * np.eye(3)[y] + 0.3 * np.eye(3)[y[::-1]]
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    return mlp(x, loss=loss, metrics=["accuracy"]), x, soft


def xor_from_lists():
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    return mlp(normal(4, 2), 1, "sigmoid", loss="mse"), x, [0, 1, 1, 0]


def one_sample():
    x, y = table(1)
    return mlp(x), x, y


def sorted_arrays():
    x, y = table()
    return mlp(x), x[y.argsort()].astype("float64"), np.sort(y)[:, None]


def trained():
    x, y = table()
    model = mlp(x, optimizer=keras.optimizers.Adam(0.05))
    model.fit(x, y, epochs=30, batch_size=96, verbose=0)
    return compiled(model, optimizer=keras.optimizers.Adam(0.01)), x, y


def solved():
    x, y = parts.amounts()
    model = stack(x, layers.Dense(1), loss="mse")
    model.set_weights([np.float32([[1], [-0.5], [0], [0], [0], [0]]), np.zeros(1)])
    return model, x, y


def warm_up():
    x, y = table()
    schedule = keras.optimizers.schedules.PolynomialDecay(0.0, 10_000, 1e-3)
    return mlp(x, optimizer=keras.optimizers.Adam(schedule)), x, y


def zero_head():
    x, y = table()
    hidden = [layers.Dense(8, "relu"), layers.Dense(8, "relu")]
    return stack(x, *hidden, layers.Dense(3, "softmax", kernel_initializer="zeros")), x, y


def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = table()
    return stack(x, layers.Dense(16, "relu"), layers.Dense(3, "softmax", dtype="float32")), x, y


def attention():
    x, y = tokens()
    inputs = keras.Input((8,), dtype="int32")
    h = layers.Embedding(20, 8, mask_zero=True)(inputs)
    h = layers.Add()([h, layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h)])
    h = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(h))
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(h))), x, y


def masked_lstm():
    x, y = tokens()
    body = [layers.Embedding(20, 4, mask_zero=True), layers.LSTM(4, dropout=0.1)]
    return stack(x, *body, layers.Dense(3, "softmax")), x[:, ::-1], y


def bag_of_large_ids():
    x, y = tokens()
    body = [layers.Embedding(2000, 8), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    return stack(x, *body), x * 100, y


def tagger_with_ignored_padding():
    x, _ = tokens()
    body = [layers.Embedding(20, 8, mask_zero=True), layers.Conv1D(3, 2, padding="causal")]
    loss, metric = AutoCrossentropy(ignore_class=-1), AutoAccuracy(ignore_class=-1)
    return stack(x, *body, loss=loss, metrics=[metric]), x, np.where(x > 0, x % 3, -1)


def line_reader_with_nan_padding():
    lengths = np.tile([8, 6], 8)
    x = np.where(np.arange(8)[:, None] < lengths[:, None, None], normal(16, 8, 3), np.nan)
    frames, counts = keras.Input((None, 3)), keras.Input((), dtype="int32")
    logits = KeepMask(layers.Conv1D(4, 3, 2, "same"))(SequenceMask()(frames, counts))
    model = compiled(SafeModel([frames, counts], logits), CTCLoss())
    return model, [x, lengths], np.tile([[1, 2, 3], [2, 1, 0]], (8, 1))


def segmentation():
    x, _ = parts.images(16)
    y = np.where(x[..., 0] > 0.95, 255, (x[..., 0] * 3).astype(int))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    return stack(x, layers.Conv2D(8, 3, padding="same"), layers.Conv2D(3, 1), loss=loss), x, y


def several_inputs_and_outputs():
    x, y = table()
    a, b = keras.Input((6,), name="a"), keras.Input((), dtype="int32", name="b")
    h = layers.Concatenate()([a, layers.Embedding(3, 2)(b)])
    outputs = [layers.Dense(3, "softmax", name="kind")(h), layers.Dense(1, name="size")(h)]
    metrics = {"kind": ["accuracy"], "size": ["mae"]}
    model = compiled(keras.Model([a, b], outputs), [SPARSE, "mse"], metrics=metrics)
    return model, {"a": x, "b": y[::-1]}, [y, x[:, 0]]


def siamese():
    def contrastive(y_true, distance):
        return ops.mean(y_true * distance**2 + (1 - y_true) * ops.relu(1 - distance) ** 2)

    x, y = table()
    a, b, tower = keras.Input((6,)), keras.Input((6,)), layers.Dense(4, "tanh")
    norm = parts.Apply(lambda d: ops.sqrt(ops.sum(d * d, axis=1, keepdims=True) + 1e-7))
    model = keras.Model([a, b], norm(layers.Subtract()([tower(a), tower(b)])))
    return compiled(model, contrastive), [x, x[::-1]], (y == y[::-1]).astype("float32")


def variational():
    class Variational(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = layers.Dense(4), layers.Dense(6)
            self.noise = layers.GaussianNoise(1.0)

        def call(self, x):
            mean, spread = ops.split(self.encoder(x), 2, axis=1)
            z = mean + ops.exp(spread / 2) * self.noise(ops.zeros_like(mean), training=True)
            y = self.decoder(z)
            self.add_loss(ops.mean((y - x) ** 2) + ops.mean(mean**2 + ops.exp(spread) - spread))
            return y

    return compiled(Variational(), None), table()[0]


def monte_carlo_dropout():
    class AlwaysOn(layers.Dropout):
        def call(self, x, training=None):
            return super().call(x, training=True)

    x, y = table()
    return stack(x, layers.Dense(16, "relu"), AlwaysOn(0.3), layers.Dense(3, "softmax")), x, y


def stateful():
    inputs = keras.Input((3, 2), batch_size=4)
    model = keras.Model(inputs, layers.Dense(1)(layers.SimpleRNN(4, stateful=True)(inputs)))
    return compiled(model, "mse"), normal(16, 3, 2), normal(16), parts.Planned(shuffle=False)


def distiller():
    class Distiller(SafeModel):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = layers.Dense(3), parts.Net()
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_step(self, x, y, sample_weight, training):
            y_pred = self(x)
            distance = ops.mean((ops.softmax(y_pred) - self.teacher(x, training=False)) ** 2, -1)
            return {"fit": self.compute_loss(x, y, y_pred), "distil": distance}, y_pred

    return compiled(Distiller(), AutoCrossentropy(), jit_compile=XLA), *table()


def physics_informed():
    class Decay(SafeModel):
        def compute_step(self, x, y, sample_weight, training):
            u = self(x)
            return ops.mean((gradient(self, x) + u) ** 2 + (self(0 * x) - 1) ** 2), u

    inputs = keras.Input((1,))
    model = Decay(inputs, layers.Dense(1)(layers.Dense(8, "tanh")(inputs)))
    return compiled(model, None), np.linspace(0, 2, 64)[:, None]


def step_that_recodes_its_labels():
    class OneBased(SafeModel):
        def compute_step(self, x, y, sample_weight, training):
            y_pred = ops.softmax(self(x))
            return self.compute_loss(x, y - 1, y_pred), y_pred

    x, y = table()
    inputs = keras.Input((6,))
    return compiled(OneBased(inputs, layers.Dense(3)(inputs))), x, y + 1


def guarded():
    x, y = table()
    model = mlp(x, loss=AutoCrossentropy(), metrics=[AutoAccuracy()], jit_compile=XLA)
    model.fit(x, y, callbacks=[Guard()], verbose=0)
    return model, x, y


def brier_loss():
    x, y = table()
    return mlp(x, loss="mse", metrics=["accuracy"]), x, np.eye(3)[y]


def brier_loss_by_hand():
    def brier(y_true, y_pred):
        return ops.sum((y_true - y_pred) ** 2, axis=-1)

    x, y = table()
    return mlp(x, loss=brier), x, np.eye(3)[y]


def one_against_the_rest():
    x, y = table()
    return mlp(x, 3, "sigmoid", loss="binary_crossentropy"), x, np.eye(3)[y]


def pair_of_low_rank():
    x = normal(300, 8)
    return stack(x, layers.Dense(2, use_bias=False), layers.Dense(8), loss="mse"), x, np.abs(x)


def linear_layers_on_linear_classes():
    x, y = table(500)
    return stack(x, layers.Dense(16), layers.Dense(8), layers.Dense(3, "softmax")), x, y


def linear_layers_before_the_right_link():
    x = normal(400, 3)
    model = stack(x, layers.Dense(8), layers.Dense(1, "sigmoid"), loss="mse")
    return model, x, 1 / (1 + np.exp(-6 * x[:, 0] + 3 * x[:, 1]))


def several_steps_an_execution():
    x, y = table()
    return mlp(x, steps_per_execution=1 if CONFIGURATION == "torch" else 2), x, y


def one_line_through_a_curve():
    x = normal(200, 1)
    return stack(x, layers.Dense(1), loss="mse"), x, x**2


def relu_that_starts_linear_on_the_data():
    x = np.linspace(0, 3, 200, dtype="float32")[:, None]
    hidden = [layers.Dense(16), parts.Apply(ops.relu)]
    return stack(x, *hidden, layers.Dense(1), loss="mse"), x, np.sin(2 * x)


def gate_of_one_relu():
    x, y = table()
    inputs = keras.Input((6,))
    gated = layers.Add()([inputs, layers.Multiply()([inputs, layers.Dense(1, "relu")(inputs)])])
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(gated))), x, y


def amounts_cut_into_buckets():
    x = np.random.default_rng(0).uniform(0, 10, (96, 2)).astype("float32")
    body = [layers.Embedding(10, 4), layers.Flatten(), layers.Dense(3, "softmax")]
    return stack(x, *body), x, x[:, 0].astype(int) % 3


def directions_of_long_vectors():
    x, _ = table()
    return mlp(x, 3, "tanh", loss="cosine_similarity"), x, 10 * x[:, :3]


def poisson_counts():
    x = normal(200, 4)
    y = np.random.default_rng(0).poisson(np.exp(0.3 * x[:, 0]))
    return mlp(x, 1, "exponential", loss="poisson"), x, y


def dropout_before_the_pooling_of_logits():
    x, y = parts.images()
    head = [layers.Dropout(0.3), layers.GlobalAveragePooling2D(), layers.Softmax()]
    return stack(x, layers.Conv2D(8, 3, activation="relu"), layers.Conv2D(3, 1), *head), x, y


def weighted_tf_data():
    x, y = table()
    rows = parts.dataset(x, y, np.where(y == 0, 5.0, 1.0))
    return mlp(x, weighted_metrics=["accuracy"]), rows.shuffle(96).batch(20).repeat()
