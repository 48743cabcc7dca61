"""A step that trains on a Laplacian, against the same step written by hand for the backend."""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import SafeModel, laplacian

BACKEND = keras.backend.backend()


def on_tensorflow(f, x):
    import tensorflow as tf

    with tf.GradientTape(persistent=True) as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = f(x)
        slopes = tf.unstack(inner.gradient(u, x), axis=1)
    return sum(outer.gradient(slope, x)[:, i] for i, slope in enumerate(slopes))


def on_jax(f, x):
    import jax

    slope = jax.grad(lambda x: f(x).sum())
    _, pull = jax.vjp(slope, x)
    return sum(pull(ops.zeros_like(x).at[:, i].set(1))[0][:, i] for i in range(x.shape[1]))


def on_torch(f, x):
    from torch import enable_grad
    from torch.autograd import grad

    with enable_grad():  # Keras builds a model with gradients turned off.
        x = x.detach().requires_grad_()
        (slope,) = grad(f(x).sum(), x, create_graph=True)
        rows = (grad(slope[:, i].sum(), x, create_graph=True)[0] for i in range(x.shape[1]))
        return sum(row[:, i] for i, row in enumerate(rows))


class ByHand(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = network()

    def call(self, x):
        return globals()[f"on_{BACKEND}"](self.net, x)[:, None]

    def compute_output_spec(self, x, **_):
        return keras.KerasTensor((x.shape[0], 1))


class Ours(SafeModel):
    def __init__(self):
        super().__init__()
        self.net = network()

    def compute_step(self, x, y, sample_weight, training):
        return ops.square(laplacian(self.net, x) - y), None


def network():
    hidden = [layers.Dense(64, "tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])


def main(steps=30, batch=1024):
    x = np.random.default_rng(0).random((steps * batch, 2), "float32")
    y = x[:, :1]
    by_hand, ours = ByHand(), Ours()
    ours.net.set_weights(by_hand.net.get_weights())
    by_hand(ops.convert_to_tensor(x[:2]))
    by_hand.compile("adam", "mse", jit_compile=BACKEND != "torch")
    ours.compile("adam", jit_compile=BACKEND != "torch")

    def epoch(model):
        return lambda: model.fit(x, y, batch, shuffle=False, verbose=0).history["loss"]

    np.testing.assert_allclose(epoch(ours)(), epoch(by_hand)(), rtol=1e-2)
    seconds = in_turns({"by hand": epoch(by_hand), "ours": epoch(ours)}, rounds=15)
    times = [f"{np.median(seconds[peer]) / steps * 1e3:.2f}" for peer in ("by hand", "ours")]
    ratio = f"{paired_ratio(seconds['ours'], seconds['by hand']):.2f}"
    table(["By hand, ms a step", "Ours", "Time / by hand"], [[*times, ratio]])


if __name__ == "__main__":
    main()
