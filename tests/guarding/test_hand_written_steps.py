"""Steps that users wrote for one backend keep working, and are guarded too."""

import copy

import numpy as np
import pytest

from safelayers import Guard, SafeLayersError, SafeModel
from tests.by_hand import descend
from tests.models.test_safe_model import ONE, Stack, compiled, unit
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread

pytestmark = spread

STATEFUL = pytest.mark.only("tensorflow", "tf_keras", "torch")


@STATEFUL
@pytest.mark.parametrize("jit", sorted({XLA, False}))
@pytest.mark.parametrize("base", [SafeModel, keras.Model])
def test_two_optimizers_are_both_taken_back(base, jit):
    class Pair(base):
        def __init__(self):
            super().__init__()
            self.parts = [keras.Sequential([keras.Input((1,)), unit()]) for _ in range(2)]

        def compile(self):
            super().compile(jit_compile=jit)
            self.first, self.second = keras.optimizers.SGD(0.1, 0.9), keras.optimizers.SGD(0.2, 0.9)

        def call(self, x):
            return self.parts[0](x) + self.parts[1](x)

        def train_step(self, x):
            a, b = self.parts
            descend(self.first, lambda: ops.sum(a(x)), a.trainable_weights)
            return {
                "root": descend(self.second, lambda: ops.sum(ops.sqrt(b(x))), b.trainable_weights)
            }

    model = Pair()
    model.compile()
    with pytest.raises(SafeLayersError, match=r"gradient of .* is not finite"):
        model.fit(-ONE, verbose=0, callbacks=[Guard()])
    model.fit(ONE, verbose=0)
    close(np.ravel(model.get_weights()), [0.9, 0.9])


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("base", [SafeModel, keras.Model])
def test_a_variable_outside_the_model(base, jit):
    import tensorflow as tf

    outside = tf.Variable(1.0)

    class Scaled(base):
        def train_step(self, x):
            weights = [*self.trainable_weights, outside]
            return {"loss": descend(self.optimizer, lambda: ops.sum(self(x) + outside), weights)}

    inputs = keras.Input((1,))
    model = Scaled(inputs, unit()(inputs))
    model.compile(keras.optimizers.SGD(0.1, 0.9), jit_compile=jit)
    with pytest.raises(SafeLayersError, match="inputs hold nan"):
        model.fit(np.nan * ONE, verbose=0, callbacks=[Guard()])
    model.fit(ONE, verbose=0)
    close([model.get_weights()[0].item(), outside.numpy()], [0.9, 0.9])


@STATEFUL
@pytest.mark.parametrize("base", [SafeModel, keras.Model])
def test_a_gan_with_its_own_optimizers_and_no_call(base):
    class GAN(base):
        def __init__(self):
            super().__init__()
            self.maker, self.critic = (keras.Sequential([unit()]) for _ in range(2))
            self.maker(ONE), self.critic(ONE)
            self.tracker = keras.metrics.Mean(name="score")

        def compile(self):
            super().compile(jit_compile=XLA)
            self.first, self.second = keras.optimizers.SGD(0.1, 0.9), keras.optimizers.SGD(0.2, 0.9)

        def train_step(self, x):
            def score():
                return ops.sum(self.critic(self.maker(x)))

            descend(self.first, score, self.critic.trainable_weights)
            self.tracker.update_state(descend(self.second, score, self.maker.trainable_weights))
            return {"score": self.tracker.result()}

    model = GAN()
    model.built = CONFIGURATION == "torch"  # which Keras asks for there
    model.compile()
    close(model.fit(ONE, verbose=0, callbacks=[Guard()]).history["score"], [0.9])
    close([model.maker.get_weights(), model.critic.get_weights()], [[[[0.82]]], [[[0.9]]]])


@pytest.mark.only("jax")
def test_a_stateless_step_that_returns_lists():
    import jax

    class ByHand(Stack):
        def train_step(self, state, data):
            weights, others, slots, metrics = state

            def loss_of(weights):
                return ops.sum(ops.sqrt(self.stateless_call(weights, others, data)[0]))

            loss, gradients = jax.value_and_grad(loss_of)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {"loss": loss}, [weights, others, slots, metrics]

    model = compiled(ByHand(unit()))
    with pytest.raises(SafeLayersError, match="not finite"):
        model.fit(-ONE, verbose=0)
    model.fit(ONE, verbose=0)
    close(model.get_weights()[0], [[0.95]])


@pytest.mark.only("tf_keras")
def test_autograph_and_an_old_optimizer():
    import tensorflow as tf

    class Branching(keras.layers.Layer):
        def call(self, x):
            return x if tf.reduce_sum(x) > 0 else -x

    model = Stack(unit(), Branching())
    model.compile(keras.optimizers.legacy.SGD(0.1, 0.5), "mse", jit_compile=True)
    with pytest.raises(SafeLayersError, match="inputs hold nan"):
        model.fit(np.nan * ONE, ONE, verbose=0)
    model.fit(-ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], [[0.8]])


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_loss_computed_inside_a_branch():
    import tensorflow as tf

    class Branching(Stack):
        def train_step(self, data):
            x, y = data

            def loss_of():
                return tf.cond(x[0, 0] > 0, lambda: self.compute_loss(x, y, self(x)), lambda: 0.0)

            return {"loss": descend(self.optimizer, loss_of, self.trainable_weights)}

    model = compiled(Branching(unit()), "mse", jit_compile=False)
    model.fit(ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], [[0.8]])


def test_a_copy_trains_its_own_weights():
    inputs = keras.Input((1,))
    model = compiled(SafeModel(inputs, unit()(inputs)), "mse")
    model.fit(ONE, 0 * ONE, verbose=0)
    twin = copy.deepcopy(model)
    twin.fit(ONE, 0 * ONE, verbose=0)
    close([model.get_weights()[0], twin.get_weights()[0]], [[[0.8]], [[0.64]]])


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_trained_model_exports(tmp_path):
    import tensorflow as tf

    inputs = keras.Input((1,))
    model = compiled(SafeModel(inputs, keras.layers.Dropout(0.0)(unit()(inputs))), "mse")
    model.fit(ONE, 0 * ONE, verbose=0)
    model.export(str(tmp_path))
    exported = tf.saved_model.load(str(tmp_path))
    close(exported.serve(ONE), [[0.8]])


def test_dict_inputs_and_outputs():
    inputs = {name: keras.Input((1,), name=name) for name in "ba"}
    model = SafeModel(inputs, {"p": unit(name="p")(inputs["a"]), "q": unit(name="q")(inputs["b"])})
    compiled(model, {"p": "mse", "q": "mae"}, loss_weights={"p": 1.0, "q": 2.0})
    logs = model.fit({"a": 3 * ONE, "b": 2 * ONE}, {"q": 0 * ONE, "p": ONE}, verbose=0).history
    close([logs["loss"], logs["p_loss"], logs["q_loss"]], [[8], [4], [2]])
