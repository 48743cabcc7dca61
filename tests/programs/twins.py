"""Each program is faulty if `bug` is true, and else mended. Its name begins with the code."""

import keras as keras3
import numpy as np

from safelayers import AutoCrossentropy, CTCLoss, KeepMask, SafeModel
from tests.programs.parts import (
    SPARSE,
    Apply,
    Batches,
    Net,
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
from tests.support import XLA, keras, ops

losses = keras.losses


def unknown_rank__tf_data(bug):
    import tensorflow as tf

    def load(row, label):
        row = tf.numpy_function(lambda v: v, [row], "float32")
        return (row if bug else tf.ensure_shape(row, [6])), label

    x, y = table()
    return mlp(x), dataset(x, y).map(load).batch(32)


def unbatched_data__tf_data(bug):
    x, y = table()
    rows = dataset(x, np.eye(3, dtype="float32")[y])
    return mlp(x, loss="categorical_crossentropy"), rows if bug else rows.batch(32)


def unreadable_data__lengths(bug):
    x, y = table()
    return mlp(x), x, y[: -1 if bug else None]


def sorted_labels__tf_data(bug):
    x, y = table()
    rows = dataset(x[y.argsort()], np.sort(y))
    return mlp(x), rows.shuffle(3 if bug else 96).batch(16)


def sorted_labels__sequence(bug):
    x, y = table()
    order = y.argsort() if bug else slice(None)
    return mlp(x), Batches(x[order], y[order])


def sorted_labels__until_an_epoch_begins(bug):
    class Shuffling(Batches):
        def on_epoch_begin(self):
            order = np.random.permutation(len(self.x))
            self.x, self.y = self.x[order], self.y[order]

    x, y = table()
    return mlp(x), (Batches if bug else Shuffling)(x[y.argsort()], np.sort(y))


def sorted_labels__unless_they_are_a_series(bug):
    x, y = table()
    model = mlp(x) if bug else mlp(x, 1, None, loss="mse")
    return model, Batches(x[y.argsort()], np.sort(y) + (0 if bug else 1))


def embedding_range(bug):
    x = np.random.default_rng(0).integers(0, 9, (999, 4))
    x[567, 0] = 9
    table = layers.Embedding(9 if bug else 10, 4)
    return stack(x, table, layers.Flatten(), layers.Dense(3, "softmax")), x, x[:, 0] % 3


def wrong_head__hinge(bug):
    x, y = table()
    return mlp(x, 1, "sigmoid" if bug else None, loss="hinge"), x, 2 * (y > 0) - 1


def repeated_augmentation__cache_tf_data(bug):
    import tensorflow as tf

    def augment(row, label):
        return row + tf.random.normal([6], stddev=0.1), label

    x, y = table()
    rows = dataset(x, y).map(augment).cache() if bug else dataset(x, y).cache()
    return mlp(x), rows.shuffle(96).batch(32)


def repeated_augmentation__seed_tf_data(bug):
    import tensorflow as tf

    def augment(sample, seed):
        return sample[0] + tf.random.stateless_normal([6], [seed, 0], stddev=0.1), sample[1]

    x, y = table()
    seeds = tf.data.Dataset.random(1, rerandomize_each_iteration=not bug)
    return mlp(x), tf.data.Dataset.zip(dataset(x, y), seeds).map(augment).batch(32)


def recompilation__xla(bug):
    def batches():
        for n in range(12):
            yield normal(8, 4 + (n if bug else n % 2), 2) + n % 3, np.arange(8) % 3

    parts = [keras.Input((None, 2)), layers.GlobalMaxPooling1D(), layers.Dense(3, "softmax")]
    return compiled(keras.Sequential(parts), jit_compile=XLA), batches()


def nonfinite_data__one_of_many(bug):
    x, y = table(20_000)
    x[12_345, 4] = np.nan if bug else 0
    return mlp(x), x, y


def nonfinite_data__labels(bug):
    x, y = amounts()
    y[50] = np.inf if bug else 0
    return mlp(x, 1, None, loss="mse"), x, y


def input_scale__pixels(bug):
    x, y = images()
    parts = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3, "softmax")]
    return stack(x, layers.Rescaling(1 if bug else 1 / 255), *parts), x * 255, y


def input_scale__divided_twice(bug):
    x, y = images()
    return stack(x, layers.Flatten(), layers.Dense(3, "softmax")), x / (255 if bug else 1), y


def moved_axes__reshape(bug):
    x, y = normal(64, 4, 6), table(64)[1]
    swap = layers.Reshape((6, 4)) if bug else layers.Permute((2, 1))
    return stack(x, swap, layers.Conv1D(4, 3), layers.Flatten(), layers.Dense(3, "softmax")), x, y


def single_softmax_unit__binary(bug):
    x, y = table(classes=2)
    return mlp(x, 1, "softmax" if bug else "sigmoid", loss="binary_crossentropy"), x, y


def double_activation__softmax(bug):
    x, y = table()
    return stack(x, layers.Dense(3, "softmax" if bug else None), layers.Softmax()), x, y


def logits_mismatch__forgotten(bug):
    x, y = table()
    return mlp(x, 3, None, loss=losses.SparseCategoricalCrossentropy(from_logits=not bug)), x, y


def logits_mismatch__twice(bug):
    x, y = table(classes=2)
    return mlp(x, 1, "sigmoid", loss=losses.BinaryCrossentropy(from_logits=bug)), x, y


def logits_mismatch__own_step(bug):
    x, y = table()
    return compiled(OwnStep(Net()), losses.SparseCategoricalCrossentropy(from_logits=bug)), x, y


def logits_mismatch__second_output(bug):
    x, y = table()
    inputs = keras.Input((6,), name="row")
    outputs = {"size": layers.Dense(1, name="size")(inputs)}
    outputs["kind"] = layers.Dense(3, None if bug else "softmax", name="kind")(inputs)
    model = compiled(keras.Model({"row": inputs}, outputs), {"size": "mse", "kind": SPARSE})
    return model, {"row": x}, {"size": x[:, 0], "kind": y}


def wrong_head__relu_logits(bug):
    x, y = table(classes=2)
    loss = losses.BinaryCrossentropy(from_logits=True)
    return mlp(x, 1, "relu" if bug else None, loss=loss), x, y


def wrong_head__dropout_last(bug):
    x, y = table()
    parts = [layers.Dropout(0.3), layers.Dense(3, "softmax")]
    return stack(x, *parts[:: -1 if bug else 1]), x, y


def wrong_head__sigmoid(bug):
    x, y = table()
    return mlp(x, 3, "sigmoid" if bug else "softmax"), x, y


def label_form__one_hot(bug):
    x, y = table()
    return mlp(x), x, np.eye(3)[y] if bug else y


def label_form__multi_hot(bug):
    x, _ = table()
    head, loss = ("softmax", "categorical") if bug else ("sigmoid", "binary")
    return mlp(x, 3, head, loss=f"{loss}_crossentropy"), x, x[:, :3] > 0


def label_range__one_based(bug):
    x, y = table()
    return mlp(x), x, y + bug


def label_range__rare_with_ours(bug):
    x, y = table(20_000)
    y[777] = 3 if bug else 2
    return mlp(x, loss=AutoCrossentropy(), jit_compile=XLA), x, y


def label_range__signs(bug):
    x, y = table(classes=2)
    return mlp(x, 1, "sigmoid", loss="binary_crossentropy"), x, 2 * y - 1 if bug else y


def unreachable_targets__sigmoid(bug):
    x, y = amounts()
    return mlp(x, 1, "sigmoid" if bug else None, loss="mse"), x, y


def regression_on_classes__ids(bug):
    x, y = table()
    return (mlp(x, 1, None, loss="mse") if bug else mlp(x)), x, y


def broadcast__stock(bug):
    x, y = amounts()
    return mlp(x, 3 if bug else 1, None, loss="mse"), x, y[:, None]


def broadcast__own_loss(bug):
    def error(y_true, y_pred):
        return ops.mean((ops.reshape(y_true, (-1,) if bug else (-1, 1)) - y_pred[:, None]) ** 2)

    x, y = amounts()
    return stack(x, layers.Dense(1), Apply(lambda x: x[:, 0]), loss=error), x, y


def broadcast__own_step(bug):
    def error(y_true, y_pred):
        return ops.mean((ops.reshape(y_true, (-1,) if bug else (-1, 1)) - y_pred) ** 2)

    return compiled(OwnStep(layers.Dense(1), objective=error), None), *amounts()


def broadcast__subclass(bug):
    class Squared(losses.Loss):
        def call(self, y_true, y_pred):
            return ops.square(ops.ravel(y_true) - (y_pred if bug else y_pred[:, 0]))

    x, y = amounts()
    return mlp(x, 1, None, loss=Squared()), x, y


def unused_loss__two_for_one(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss=["mse", "mae"] if bug else ["mse"]), x, y


def weight_shape__sequence(bug):
    x, weights = normal(96, 5, 2), np.linspace(0.5, 1.5, 96)
    planned = Planned(sample_weight=weights if bug else weights[:, None])
    return stack(x, layers.Dense(1), loss="mse"), x, x[..., :1], planned


def ignored_weights__scalar_loss(bug):
    def error(y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred), None if bug else -1)

    x, y = amounts()
    planned = Planned(sample_weight=1.0 * (np.arange(96) < 90))
    return mlp(x, 1, None, loss=error), x, y, planned


def ignored_weights__class_weight(bug):
    def error(y_true, y_pred):
        return ops.mean(ops.square(ops.cast(y_true, "float32") - y_pred), None if bug else -1)

    x, y = table(classes=2)
    return mlp(x, 1, "sigmoid", loss=error), x, y, Planned(class_weight={0: 1.0, 1: 2.0})


def scored_padding__pipeline_tf_data(bug):
    from safelayers.data import pipeline

    rows = [row[: 3 + index % 2] for index, row in enumerate(normal(64, 4, 2))]
    parts = [*[layers.Masking()] * (not bug), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((None, 2)), *parts]), "mse")
    return model, pipeline((rows, [row[:, :1] for row in rows]), 16, training=True, seed=0)


def batch_averaged_metric__root(bug):
    def error(y_true, y_pred):
        squares = ops.mean(ops.square(y_true - y_pred))
        return ops.sqrt(squares) if bug else squares

    x, y = amounts()
    return mlp(x, 1, None, loss="mse", metrics=[error]), x, y[:, None]


def ctc_targets__too_long(bug):
    x, y = normal(16, 8, 3), np.tile([[1, 1, 2, 2], [1, 2, 3, 0]], (8, 1))
    return stack(x, layers.Conv1D(4, 1, strides=2 if bug else 1), loss=CTCLoss()), x, y


def refused_by_loss__head(bug):
    x, y = table()
    return mlp(x, 3, "tanh" if bug else None, loss=AutoCrossentropy()), x, y


def inverted_loss__sign(bug):
    def likelihood(y_true, y_pred):
        return (1 if bug else -1) * ops.sum(y_true * ops.log(y_pred + 1e-7), axis=-1)

    x, y = table()
    return mlp(x, loss=likelihood), x, np.eye(3)[y]


def wrong_metric__equality(bug):
    x, y = table()
    metric = keras.metrics.Accuracy() if bug else "accuracy"
    return mlp(x, loss="categorical_crossentropy", metrics=[metric]), x, np.eye(3)[y]


def wrong_metric__regression(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss="mse", metrics=["accuracy" if bug else "mae"]), x, y


def wrong_metric__threshold(bug):
    x, y = table(classes=2)
    metric = keras.metrics.BinaryAccuracy(threshold=0.5 if bug else 1e-6)
    return mlp(x, 1, None, loss=losses.BinaryCrossentropy(from_logits=True), metrics=[metric]), x, y


def off_in_training__call(bug):
    return compiled(Net(False if bug else "pass")), *table()


def off_in_training__own_step(bug):
    return compiled(OwnStep(Net(), flag=not bug)), *table()


def random_inference__dropout(bug):
    return compiled(Net(True if bug else "pass")), *table()


def unused_mask__other_value(bug):
    ids, y = tokens()
    x = np.where(ids[..., None] > 0, normal(64, 8, 2), -1 if bug else 0).astype("float32")
    parts = [layers.Masking(), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    return stack(x, *parts), x, y


def lost_mask__convolution(bug):
    x, y = tokens()
    conv = layers.Conv1D(8, 3, padding="same")
    parts = [layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
    embedding = layers.Embedding(20, 8, mask_zero=True)
    return stack(x, embedding, conv if bug else KeepMask(conv), *parts), x, y


def lost_mask__before_the_loss(bug):
    x, _ = tokens()
    conv = layers.Conv1D(8, 2, padding="causal")
    embedding = layers.Embedding(20, 8, mask_zero=True)
    return (
        stack(x, embedding, conv if bug else KeepMask(conv), layers.Dense(3, "softmax")),
        x,
        x % 3,
    )


def mixed_samples__mean(bug):
    x, y = table()
    centre = Apply(lambda x: x - ops.mean(x, axis=0 if bug else 1, keepdims=True))
    return stack(x, centre, layers.Dense(3, "softmax")), x, y


def batch_size__constant(bug):
    x, y = table()
    flatten = Apply(lambda x: ops.reshape(x, (32, -1) if bug else (-1, 6)))
    model = compiled(keras.Sequential([flatten, layers.Dense(3, "softmax")]))
    return model, x, y


def batch_size__divisor(bug):
    x, y = table()
    scale = Apply(lambda x: x / ops.cast(ops.shape(x)[0 if bug else 1], "float32"))
    return stack(x, scale, layers.Dense(3, "softmax")), x, y


def crash__features(bug):
    x, y = table()
    return mlp(x), x[:, : 5 if bug else 6], y


def crash__in_compute_step(bug):
    class Model(SafeModel):
        def compute_step(self, x, y, sample_weight, training):
            y_pred = self(x)
            return self.compute_loss(x, {}["y"] if bug else y, y_pred), y_pred

    inputs = keras.Input((6,))
    return compiled(Model(inputs, layers.Dense(3)(inputs)), AutoCrossentropy()), *table()


def nonfinite_loss__log(bug):
    x, y = table()
    log = Apply(lambda x: ops.log(x if bug else 1 + x * x))
    return stack(x, log, layers.Dense(3, "softmax")), x, y


def dead_units__bias(bug):
    x, y = table()
    hidden = layers.Dense(16, "relu", bias_initializer=keras.initializers.Constant(-10 * bug))
    return stack(x, hidden, layers.Dense(3, "softmax")), x, y


def no_gradient__stopped(bug):
    x, y = table()
    stop = Apply(ops.stop_gradient if bug else ops.tanh)
    return stack(x, layers.Dense(8), stop, layers.Dense(3, "softmax")), x, y


def no_gradient__frozen(bug):
    x, y = table()
    return stack(x, layers.Dense(3, "softmax", trainable=not bug)), x, y


def vanishing_gradients__sigmoids(bug):
    x, y = table()
    hidden = [layers.Dense(16, "sigmoid" if bug else "relu") for _ in range(9)]
    return stack(x, *hidden, layers.Dense(3, "softmax"), optimizer="sgd"), x, y


def exploding_gradients__initializer(bug):
    x, y = amounts()
    sizes = [keras.initializers.RandomNormal(stddev=2 if bug else 0.25) for _ in range(4)]
    hidden = [layers.Dense(16, "relu", kernel_initializer=size) for size in sizes]
    return stack(x, *hidden, layers.Dense(1), loss="mse"), x, y


def exploding_gradients__root_of_zero(bug):
    x, y = table()
    root = Apply(lambda x: x + ops.sqrt((x - ops.stop_gradient(x)) ** 2 + (0 if bug else 1e-3)))
    return stack(x, layers.Dense(8), root, layers.Dense(3, "softmax")), x, y


def first_loss__confident(bug):
    x, y = table()
    size = keras.initializers.RandomNormal(stddev=20 if bug else 0.1)
    return stack(x, layers.Dense(3, "softmax", kernel_initializer=size)), x, y


def learning_rate__sgd(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss="mse", optimizer=keras.optimizers.SGD(5.0 if bug else 0.05)), x, y


def learning_rate__adam(bug):
    x, y = table()
    return mlp(x, optimizer=keras.optimizers.Adam(10.0 if bug else 0.03)), x, y


def learning_rate__tiny(bug):
    x, y = table()
    return mlp(x, optimizer=keras.optimizers.Adam(1e-9 if bug else 1e-5)), x, y


def cannot_fit__input_wiped_out(bug):
    x, y = table()
    centre = Apply(lambda x: x - ops.mean(x[..., None] if bug else x[:, None], axis=-1))
    return stack(x, centre, layers.Dense(3, "softmax")), x, y


def first_loss__regulariser(bug):
    x, y = table()
    penalty = keras.regularizers.L2(100.0 if bug else 1e-4)
    hidden = [layers.Dense(8, "tanh", kernel_regularizer=penalty) for _ in range(2)]
    return stack(x, *hidden, layers.Dense(3, "softmax", kernel_regularizer=penalty)), x, y


def embedding_range__fractions(bug):
    ids, y = tokens()
    x = (ids / 10 - 0.95 if bug else ids).astype("float32")
    return stack(x, layers.Embedding(20, 4), layers.Flatten(), layers.Dense(3, "softmax")), x, y


def embedding_range__cut_by_the_input(bug):
    ids, y = tokens()
    model = stack(ids, layers.Embedding(20, 4), layers.Flatten(), layers.Dense(3, "softmax"))
    return model, ids / (20 if bug else 1), y


def embedding_range__in_every_batch(bug):
    ids, y = tokens()
    table = layers.Embedding(10 if bug else 20, 4)
    return stack(ids, table, layers.Flatten(), layers.Dense(3, "softmax")), ids, y


def dropped_logits__softmax(bug):
    x, y = table()
    parts = [layers.Dropout(0.5), layers.Dense(3)]
    return stack(x, *parts[:: -1 if bug else 1], layers.Activation("softmax")), x, y


def dropped_logits__one_unit(bug):
    x, y = table(classes=2)
    parts = [layers.Dropout(0.2), layers.Dense(1)]
    loss = losses.BinaryCrossentropy(from_logits=True)
    return stack(x, *parts[:: -1 if bug else 1], loss=loss), x, y


def dropped_logits__regression(bug):
    x, y = amounts()
    parts = [layers.Dropout(0.2), layers.Dense(1)]
    return stack(x, *parts[:: -1 if bug else 1], loss="mse"), x, y


def dropped_logits__by_hand(bug):
    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.seeds = layers.Dense(5), keras3.random.SeedGenerator(1)

        def call(self, x, training=None):
            def dropped(x):
                return keras3.random.dropout(x, 0.5, seed=self.seeds) if training else x

            return ops.softmax(dropped(self.dense(x)) if bug else self.dense(dropped(x)))

    return compiled(Head()), *table()


def linear_model__curve(bug):
    x = np.linspace(0, 3, 200, dtype="float32")[:, None]
    hidden = [layers.Dense(16, None if bug else "relu") for _ in range(2)]
    return stack(x, *hidden, layers.Dense(1), loss="mse"), x, np.sin(2 * x)


def linear_model__ring(bug):
    x = normal(400, 6)
    hidden = [layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.1)]
    hidden += [] if bug else [layers.ReLU()]
    model = stack(x, *hidden, layers.Dense(1, "sigmoid"), loss="binary_crossentropy")
    return model, x, np.hypot(x[:, 0], x[:, 1]) > 1.2


def linear_model__xor(bug):
    x = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
    hidden = layers.Dense(8, None if bug else "tanh")
    return stack(x, hidden, layers.Dense(1, "sigmoid"), loss="mse"), x, np.array([0, 1, 1, 0])


def dead_units__one_in_the_middle(bug):
    x, y = table()
    narrow = layers.Dense(1, "relu" if bug else "leaky_relu")
    return stack(x, layers.Dense(8, "tanh"), narrow, layers.Dense(3, "softmax")), x, y


def linear_model__behind_a_sigmoid_with_many_columns(bug):
    x = normal(600, 30)
    hidden = layers.Dense(32, None if bug else "relu")
    return stack(x, hidden, layers.Dense(1, "sigmoid"), loss="mse"), x, np.tanh(x[:, 0] ** 2)


def linear_model__two_outputs(bug):
    x, y = table(300)
    inputs = keras.Input((6,))
    hidden = layers.Dense(16, None if bug else "relu")(inputs)
    model = keras.Model(inputs, [layers.Dense(3, "softmax")(hidden), layers.Dense(1)(hidden)])
    return compiled(model, [SPARSE, "mse"]), x, [y, x[:, 0] * x[:, 1]]


def dead_units__one_that_starts_open(bug):
    x, y = table()
    opening = keras.initializers.Constant(0 if bug else 2)
    narrow = layers.Dense(1, "relu", kernel_initializer="ones", bias_initializer=opening)
    return stack(x, narrow, layers.Dense(3, "softmax")), x / 20 + 0.2, y


def unreachable_targets__poisson_on_a_column(bug):
    x, y = amounts()
    model = mlp(x, 4, "softmax", loss="poisson") if bug else mlp(x, 1, None, loss="mse")
    return model, x, 100 * y[:, None]


def dead_units__bare_relu(bug):
    x, y = table()
    inputs = keras.Input((6,))
    hidden = keras.activations.relu(layers.Dense(1 if bug else 16)(inputs))
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(hidden))), x, y


def embedding_range__cast_of_some_columns(bug):
    ids, y = tokens()
    x = (ids / (20 if bug else 1)).astype("float32")
    body = [Apply(lambda x: ops.cast(x[:, :3], "int32")), layers.Embedding(20, 4), layers.Flatten()]
    return stack(x, *body, layers.Dense(3, "softmax")), x, y


def dead_units__output(bug):
    x, y = amounts()
    start = {"kernel_initializer": "ones", "bias_initializer": keras.initializers.Constant(-2)}
    return stack(x, layers.Dense(1, "relu" if bug else "softplus", **start), loss="mse"), x, y + 5


def unreachable_targets__poisson(bug):
    x, _ = table()
    model = mlp(x, 3, "softmax" if bug else None, loss="poisson" if bug else "mse")
    return model, x, 100 * x[:, :3]


def unreachable_targets__negative_counts(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss="msle" if bug else "mse"), x, y


def unreachable_targets__softplus(bug):
    x, y = amounts()
    return mlp(x, 1, "softplus" if bug else None, loss="mae"), x, y


def unreachable_targets__own_loss(bug):
    def root(y_true, y_pred):
        return ops.sqrt(ops.mean((y_true - y_pred) ** 2))

    x, y = amounts()
    return mlp(x, 1, "tanh" if bug else None, loss=root), x, 3 * y[:, None]


def zero_targets__mape(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss="mape" if bug else "mae"), x, np.maximum(y, 0)


def zero_targets__rare_with_own_loss(bug):
    def relative(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred) / (y_true + (0 if bug else 1)))

    x = normal(5000, 6)
    y = np.exp(x[:, :1] / 4)
    y[777] = 0
    return mlp(x, 1, None, loss=relative), x, y


def wrong_metric__mape(bug):
    x, y = amounts()
    return mlp(x, 1, None, loss="mse", metrics=["mape" if bug else "mae"]), x, np.maximum(y, 0)


def logits_mismatch__relu(bug):
    x, y = table()
    return mlp(x, 3, "relu" if bug else "softmax"), x, y


def logits_mismatch__divergence(bug):
    x, y = table()
    return mlp(x, 3, None if bug else "softmax", loss="kl_divergence"), x, np.eye(3)[y]


def wrong_head__one_unit(bug):
    x, y = table(classes=2)
    return mlp(x, 1, "sigmoid", loss=("categorical" if bug else "binary") + "_crossentropy"), x, y


def reload__config(bug):
    class Scale(layers.Layer):
        def __init__(self, factor=1.0, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

        def call(self, x):
            return x * self.factor

        def get_config(self):
            return {"name": self.name} | ({} if bug else {"factor": self.factor})

    x, y = table()
    return stack(x, Scale(0.5), layers.Dense(3, "softmax")), x, y
