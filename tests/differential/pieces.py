"""Layers such as a user writes, from stock Keras alone."""

import contextlib
import itertools

import numpy as np

from tests.support import CONFIGURATION, keras, ops, to_numpy

layers = keras.layers
KERAS_2 = CONFIGURATION == "tf_keras"


def float64(value):
    return np.array(to_numpy(value), "float64")


@contextlib.contextmanager
def policy(name):
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)


@keras.utils.register_keras_serializable("differential")
class Drawn(keras.initializers.Initializer):
    """The same values whenever the layer is built, and nothing to compile."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, shape, dtype=None, **_):
        shape = tuple(shape)
        spread = np.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.2
        values = np.random.default_rng(self.seed).normal(0, spread, shape)
        return ops.convert_to_tensor(values.astype(getattr(dtype, "name", dtype) or "float32"))

    def get_config(self):
        return {"seed": self.seed}


class Kit:
    """Hands out seeded layers, the same ones in the same order to both sides."""

    def __init__(self, seed, ours):
        self.ours = ours
        self.seeds = itertools.count(seed * 1000 + 1)

    def drawn(self, *names):
        return {f"{name}_initializer": Drawn(next(self.seeds)) for name in names}

    def dense(self, units, activation=None, **options):
        return layers.Dense(units, activation, **self.drawn("kernel", "bias"), **options)

    def convolution(self, kind, *args, **options):
        return kind(*args, **self.drawn("kernel", "bias"), **options)

    def recurrent(self, kind, **options):
        return kind(4, **self.drawn("kernel", "recurrent"), **options)

    def dropout(self, kind=layers.Dropout):
        # By default Keras 2 keeps the state in the kernel, where XLA ignores the seed.
        options = {"rng_type": "stateful"} if KERAS_2 else {}
        return kind(0.25, seed=next(self.seeds), **options)


class WithTrackedStates(layers.Layer):
    """A stateful RNN. If it `tracks`, the states are this layer's weights, which JAX carries."""

    def __init__(self, rnn, tracks):
        super().__init__()
        self.rnn, self.tracks = rnn, tracks

    def build(self, shape):
        self.rnn.build(shape)
        if self.tracks:
            self.carried = list(self.rnn.states)

    def call(self, x):
        return self.rnn(x)


class Apply(layers.Layer):
    """A function of each position."""

    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return self.function(x)


class Block(layers.Layer):
    """`wiring(x, *parts)` as one layer. A functional model takes the parts one by one instead."""

    def __init__(self, wiring, *parts):
        super().__init__()
        self.wiring, self.parts, self.supports_masking = wiring, list(parts), True

    def call(self, x):
        return self.wiring(x, *self.parts)


def merged(x, merge, *branches):
    return merge([branch(x) for branch in branches])


class Gain(layers.Layer):
    """A learned factor, with a term of `add_loss` that depends on it if `penalised`."""

    def __init__(self, penalised=False):
        super().__init__()
        self.penalised, self.supports_masking = penalised, True

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

    def call(self, x):
        if self.penalised:
            self.add_loss(ops.square(ops.cast(self.gain, "float32") + 0.5))
        return x * (1.3 * ops.cast(self.gain, x.dtype))


class ActivityPenalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.square(ops.cast(x, "float32"))))
        return x


class AttentionPooling(layers.Layer):
    """Uses up the mask, and leaves one step."""

    def __init__(self, score):
        super().__init__()
        self.score = score

    def call(self, x, mask=None):
        shares = ops.exp(self.score(x))
        if mask is not None:
            shares = shares * ops.cast(mask, shares.dtype)[..., None]
        return ops.sum(x * shares, 1, keepdims=True) / ops.sum(shares, 1, keepdims=True)

    def compute_mask(self, x, mask=None):
        return None


class Remasked(layers.Layer):
    """What `KeepMask` does, for a layer that keeps the length and padding that has no holes."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.supports_masking = layer, True

    def call(self, x, mask=None):
        if mask is None:
            return self.layer(x)
        if isinstance(self.layer, layers.RNN | layers.Bidirectional):
            return self.layer(x, mask=mask)
        return self.layer(x * ops.cast(mask, x.dtype)[..., None])


class MaxOfRealSteps(layers.Layer):
    def call(self, x, mask=None):
        if mask is not None:
            x = ops.where(mask[..., None], x, ops.full_like(x, -1e4))
        return ops.max(x, axis=1)

    def compute_mask(self, x, mask=None):
        return None


class Critic:
    """A network beside the model, which gives other values if it is run in training mode."""

    def __init__(self, width, frozen):
        kit = Kit(0, ours=False)
        self.dense = kit.dense(4, "tanh", dtype="float32")
        with policy("float32"):
            parts = [self.dense, layers.BatchNormalization(), kit.dropout()]
            self.network = keras.Sequential([keras.Input((width,)), *parts])
        self.network.trainable = not frozen
        self.width = width
        self.kernel, self.bias = float64(self.dense.kernel), float64(self.dense.bias)

    def __call__(self, x, **flag):
        return self.network(ops.reshape(ops.cast(x, "float32"), (-1, self.width)), **flag)

    def in_float64(self, x):
        unit_variance_and_epsilon = 1.001
        features = np.tanh(x.reshape(-1, self.width) @ self.kernel + self.bias)
        return features / np.sqrt(unit_variance_and_epsilon)
