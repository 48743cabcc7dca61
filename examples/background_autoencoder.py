"""An autoencoder that learns the still background of frames through which a square moves.

Its hand-written loss adds a term to AutoCrossentropy: each output is drawn to the median of its
batch, in which the square does not show.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from safelayers import AutoCrossentropy, SafeModel, SafeReshape, flatten

OUTPUT = Path("logs/background_autoencoder")
SIZE = 16
BACKGROUND = (0.3 + 0.2 * np.sin(np.arange(SIZE)[:, None] / 2 + np.arange(SIZE) / 3))[..., None]
crossentropy = AutoCrossentropy()


@keras.saving.register_keras_serializable("examples")
def background_loss(frames, outputs):
    # The batch size is unknown here, and the last batch is short. `flatten` needs neither.
    median = ops.median(flatten(frames), axis=0)
    return crossentropy(frames, outputs) + 2 * ops.mean(ops.abs(flatten(outputs) - median))


def frames_with_a_square(count, rng):
    frames = np.tile(BACKGROUND, (count, 1, 1, 1)).astype("float32")
    for frame, (top, left) in zip(frames, rng.integers(SIZE - 4, size=(count, 2)), strict=True):
        frame[top : top + 5, left : left + 5] = 1
    return frames


def main(quick):
    keras.utils.set_random_seed(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    frames, new_frames = (
        frames_with_a_square(33 if quick else 1009, rng),
        frames_with_a_square(64, rng),
    )

    inputs = keras.Input((SIZE, SIZE, 1))
    code = layers.Dense(16, "relu")(SafeReshape((-1,))(inputs))
    model = SafeModel(inputs, SafeReshape((SIZE, SIZE, 1))(layers.Dense(SIZE**2, "sigmoid")(code)))
    model.compile("adam", background_loss, jit_compile=keras.backend.backend() != "torch")
    model.fit(frames, frames, batch_size=16, epochs=1 if quick else 10, verbose=2)

    model.save(OUTPUT / "model.keras")
    model = keras.models.load_model(OUTPUT / "model.keras")
    print(f"Loss of the reloaded model: {model.evaluate(new_frames, new_frames, verbose=0):.3f}")
    for name, images in ("frames", new_frames), ("outputs", model.predict(new_frames, verbose=0)):
        distance = np.abs(images - BACKGROUND).mean()
        print(f"Mean distance of the {name} from the background: {distance:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)
