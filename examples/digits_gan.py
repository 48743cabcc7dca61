"""A small GAN on 8 x 8 digits, written once for every backend.

To see its samples improve, run: tensorboard --logdir logs/digits_gan
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

from safelayers import AutoCrossentropy, ImageSummary, ImageTap, SafeModel, SafeReshape

OUTPUT = Path("logs/digits_gan")
NOISE = 16


@keras.saving.register_keras_serializable("examples")
class GAN(SafeModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.maker = keras.Sequential(
            [
                keras.Input((NOISE,)),
                layers.Dense(128, "leaky_relu"),
                layers.Dense(128, "leaky_relu"),
                layers.Dense(64, "sigmoid"),
                SafeReshape((8, 8)),
                ImageTap(name="samples"),
            ]
        )
        self.critic = keras.Sequential(
            [
                keras.Input((8, 8)),
                layers.Flatten(),
                layers.Dense(128, "leaky_relu"),
                layers.Dropout(0.2),
                layers.Dense(1),
            ]
        )
        self.seeds, self.crossentropy = keras.random.SeedGenerator(0), AutoCrossentropy()

    def call(self, images):
        return self.critic(images)

    def loss_if(self, is_real, images):
        scores = self.critic(images)
        return self.crossentropy(ops.full_like(scores, is_real), scores)

    def compute_step(self, x, y, sample_weight, training):
        def made():
            return self.maker(keras.random.normal((ops.shape(x)[0], NOISE), seed=self.seeds))

        def critic_loss():
            return self.loss_if(1.0, x) + self.loss_if(0.0, made())

        critic = self.minimize(critic_loss, self.critic, "critic")
        maker = self.minimize(lambda: self.loss_if(1.0, made()), self.maker, "maker")
        return {"critic": critic, "maker": maker}, None


def distance_to_nearest(samples, digits):
    return np.abs(samples[:, None] - digits).mean((2, 3)).min(1).mean()


def main(quick):
    keras.utils.set_random_seed(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    digits = load_digits().images.astype("float32")[: 128 if quick else 1792] / 16
    noise = np.random.default_rng(0).normal(size=(64, NOISE))

    gan = GAN()
    before = distance_to_nearest(gan.maker.predict(noise, verbose=0), digits)
    optimizers = {name: keras.optimizers.Adam(1e-3, beta_1=0.5) for name in ("critic", "maker")}
    gan.compile(optimizers, jit_compile=keras.backend.backend() != "torch")
    summary = ImageSummary(OUTPUT, value_range=(0, 1))
    gan.fit(digits, batch_size=64, epochs=1 if quick else 60, callbacks=[summary], verbose=2)

    gan.save(OUTPUT / "gan.keras")
    samples = keras.models.load_model(OUTPUT / "gan.keras").maker.predict(noise, verbose=0)
    after = distance_to_nearest(samples, digits)
    print(f"Mean distance of a sample from the nearest digit: {before:.3f} before, {after:.3f} now")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)
