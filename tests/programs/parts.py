import numpy as np

from safelayers import check
from safelayers.frameworks import FRAMEWORK
from tests.support import CONFIGURATION, keras, ops

layers = keras.layers
SPARSE = "sparse_categorical_crossentropy"


class Planned(dict):
    """The further arguments of `fit`, as the last item of a program."""


def checked(*program, **options):
    """With all the time that it needs, so that a busy machine changes no verdict."""
    *given, last = program
    given, planned = (given, last) if isinstance(last, Planned) else (program, {})
    return check(*given, **({"verbose": False, "seconds": None} | planned | options))


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("float32")


def table(rows=96, features=6, classes=3):
    x = normal(rows, features)
    return x, x[:, :classes].argmax(1)


def amounts():
    x = normal(96, 6)
    return x, x[:, 0] - 0.5 * x[:, 1]


def images(rows=64, size=12):
    generator = np.random.default_rng(0)
    return generator.random((rows, size, size, 1), "float32"), generator.integers(0, 3, rows)


def tokens(pad=0):
    """Rows of ids from 2 to 19, padded at the end, and a class for each."""
    generator = np.random.default_rng(0)
    ids = generator.integers(2, 20, (64, 8))
    return np.where(np.arange(8) < generator.integers(2, 9, (64, 1)), ids, pad), ids[:, 0] % 3


def stack(x, *parts, loss=SPARSE, optimizer="adam", **options):
    inputs = keras.Input(x.shape[1:], dtype="int32" if x.dtype.kind == "i" else "float32")
    return compiled(keras.Sequential([inputs, *parts]), loss, optimizer, **options)


def compiled(model, loss=SPARSE, optimizer="adam", **options):
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def mlp(x, units=3, activation="softmax", **options):
    return stack(x, layers.Dense(16, "relu"), layers.Dense(units, activation), **options)


def dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays)


class Apply(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


class Net(keras.Model):
    def __init__(self, flag="pass", **kwargs):
        super().__init__(**kwargs)
        self.flag = flag
        self.hidden, self.dropout = layers.Dense(16, "relu"), layers.Dropout(0.3)
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(3, "softmax")

    def call(self, x, training=None):
        flag = training if self.flag == "pass" else self.flag
        return self.head(self.dropout(self.norm(self.hidden(x), training=training), training=flag))


class OwnStep(keras.Model):
    """A hand-written step on each framework. `objective` is its loss, by default the compiled."""

    def __init__(self, inner, flag=True, objective=None):
        super().__init__()
        self.inner, self.flag, self.objective = inner, flag, objective

    def call(self, x, training=None):
        return self.inner(x, training=training)

    def _loss(self, y, y_pred):
        if self.objective:
            return self.objective(y, y_pred)
        return self.compute_loss(y=y, y_pred=y_pred)

    def train_step(self, *args):
        x, y = args[-1][:2]
        weights = self.trainable_variables
        if FRAMEWORK == "jax":
            import jax

            trained, others, slots, metrics = args[0]

            def run(trained):
                y_pred, after = self.stateless_call(trained, others, x, training=self.flag)
                return self._loss(y, y_pred), after

            (loss, others), gradients = jax.value_and_grad(run, has_aux=True)(trained)
            trained, slots = self.optimizer.stateless_apply(slots, gradients, trained)
            return {"loss": loss}, (trained, others, slots, metrics)
        if CONFIGURATION == "torch":
            self.zero_grad()
            loss = self._loss(y, self(x, training=self.flag))
            loss.backward()
            gradients, loss = [w.value.grad for w in weights], ops.stop_gradient(loss)
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self._loss(y, self(x, training=self.flag))
            weights = self.trainable_variables
            gradients = tape.gradient(loss, weights)
        self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return {"loss": loss}


class Batches(keras.utils.Sequence):
    """Draws its own noise, and counts its reads."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.generator, self.reads = x, y, np.random.default_rng(0), 0

    def __len__(self):
        return len(self.x) // 16

    def __getitem__(self, index):
        self.reads += 1
        rows = slice(16 * index, 16 * index + 16)
        noise = self.generator.normal(0, 0.01, self.x[rows].shape) + np.random.normal(0, 0.01)
        return (self.x[rows] + noise).astype("float32"), self.y[rows]
