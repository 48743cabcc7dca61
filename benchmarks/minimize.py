"""A GAN written once with `minimize`, against the `train_step` that this backend would need."""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import SafeModel

BACKEND, NOISE, BATCH, STEPS = keras.backend.backend(), 32, 128, 20


def network(inputs, outputs):
    hidden = layers.Dense(256), layers.BatchNormalization(), layers.LeakyReLU(), layers.Dropout(0.2)
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)])


class Networks:
    def __init__(self):
        super().__init__()
        self.maker, self.critic = network(NOISE, 784), network(784, 1)
        self.seeds = keras.random.SeedGenerator(0)
        self.built = True

    def score_of_made(self, x):
        noise = keras.random.normal((ops.shape(x)[0], NOISE), seed=self.seeds)
        return self.critic(self.maker(noise, training=True), training=True)

    def critic_loss(self, x):
        real = self.critic(x, training=True)
        return ops.mean(ops.softplus(-real) + ops.softplus(self.score_of_made(x)))

    def maker_loss(self, x):
        return ops.mean(ops.softplus(-self.score_of_made(x)))


class Portable(Networks, SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        critic = self.minimize(lambda: self.critic_loss(x), self.critic, "critic")
        maker = self.minimize(lambda: self.maker_loss(x), self.maker, "maker")
        return {"critic": critic, "maker": maker}, None


class ByHand(Networks, keras.Model):
    def __init__(self):
        super().__init__()
        self.turns = []
        for loss, part in (self.critic_loss, self.critic), (self.maker_loss, self.maker):
            optimizer = keras.optimizers.Adam(1e-4)
            optimizer.build(part.trainable_variables)
            self.turns.append((loss, part, optimizer, keras.metrics.Mean(name=loss.__name__)))
        if BACKEND == "jax":  # so that Keras carries them from step to step
            self.slots = [v for turn in self.turns for v in turn[2].variables]
            for slot in self.slots:
                self._tracker.add_to_store("non_trainable_variables", slot)

    def call(self, x):
        return self.critic(x)

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return self.on_jax(*arguments)
        import tensorflow as tf

        for loss, part, optimizer, tracker in self.turns:
            with tf.GradientTape() as tape:
                value = loss(*arguments)
            optimizer.apply(tape.gradient(value, part.trainable_weights), part.trainable_weights)
            tracker.update_state(value)
        return {turn[3].name: turn[3].result() for turn in self.turns}

    def on_jax(self, state, x):
        import jax

        groups = [self.trainable_variables, self.non_trainable_variables]
        groups += [self.optimizer.variables, self.metrics_variables]
        variables = [v for group in groups for v in group]
        values = [value for group in state for value in group]
        for loss, part, optimizer, tracker in self.turns:
            mapping = list(zip(variables, values, strict=True))

            def pure(weights, loss=loss, part=part, mapping=mapping):
                own = zip(part.trainable_variables, weights, strict=True)
                with keras.StatelessScope([*mapping, *own]) as scope:
                    value = loss(x)
                return value, list(map(scope.get_current_value, variables))

            current = {id(v): value for v, value in mapping}
            weights = [current[id(v)] for v in part.trainable_variables]
            (value, values), gradients = jax.value_and_grad(pure, has_aux=True)(weights)
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                optimizer.apply(gradients)
                tracker.update_state(value)
                logs = {turn[3].name: turn[3].result() for turn in self.turns}
            values = list(map(scope.get_current_value, variables))
        return logs, tuple(list(map(scope.get_current_value, group)) for group in groups)


def main(copies=2):
    x = np.random.default_rng(0).random((BATCH * STEPS, 784), "float32")

    def epoch(model, optimizer):
        model.compile(optimizer, jit_compile=True)
        return lambda: model.fit(x, batch_size=BATCH, verbose=0)

    peers = {}
    for copy in range(copies):
        pair = {name: keras.optimizers.Adam(1e-4) for name in ("critic", "maker")}
        peers["hand", copy], peers["ours", copy] = epoch(ByHand(), "sgd"), epoch(Portable(), pair)
    seconds = in_turns(peers, rounds=15)
    hand, ours = (
        np.concatenate([seconds[peer, copy] for copy in range(copies)]) for peer in ("hand", "ours")
    )
    times = [f"{np.median(each) / STEPS * 1e3:.2f}" for each in (hand, ours)]
    table(
        ["By hand, ms a step", "Ours", "Time / by hand"],
        [[*times, f"{paired_ratio(ours, hand):.2f}"]],
    )


if __name__ == "__main__":
    main()
