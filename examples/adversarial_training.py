"""Trains a digit classifier with and without FGSM examples, and attacks both."""

import argparse
from pathlib import Path

import keras
from keras import layers, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel, fgsm

OUTPUT = Path("logs/adversarial_training")
EPSILON = 0.1


@keras.saving.register_keras_serializable("examples")
class Adversarial(SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        # The attack leaves BatchNorm's statistics alone, and clean and attacked images then share
        # one pass. So the statistics update once a step.
        attacked = fgsm(self, x, y, EPSILON, clip=(0, 1))
        both = self(ops.concatenate([x, attacked]))
        clean, fooled = both[: ops.shape(x)[0]], both[ops.shape(x)[0] :]
        return {
            "clean": self.compute_loss(x, y, clean, sample_weight),
            "attacked": self.compute_loss(attacked, y, fooled, sample_weight),
        }, clean


def network():
    x = pixels = keras.Input((64,))
    for _ in range(2):
        x = layers.Dense(128, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return pixels, layers.Dense(10)(x)


def main(quick):
    keras.utils.set_random_seed(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    pixels, digits = load_digits(return_X_y=True)
    x, new_x, y, new_y = train_test_split((pixels / 16).astype("float32"), digits, random_state=0)

    for name, cls in ("plain", SafeModel), ("adversarial", Adversarial):
        model = cls(*network())
        xla = keras.backend.backend() != "torch"
        model.compile("adam", AutoCrossentropy(), metrics=[AutoAccuracy()], jit_compile=xla)
        print(f"Training the {name} model")
        model.fit(x, y, epochs=1 if quick else 20, verbose=0)
        model.save(OUTPUT / f"{name}.keras")

        model = keras.models.load_model(OUTPUT / f"{name}.keras")
        for kind, images in (
            ("clean", new_x),
            ("under attack", fgsm(model, new_x, new_y, EPSILON, (0, 1))),
        ):
            print(f"  accuracy {kind}: {float(AutoAccuracy()(new_y, model(images))):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)
