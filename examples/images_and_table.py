"""Image files of differing sizes, read by PIL, beside a table of features.

Each parcel has a photo of a handwritten digit and two measurements. Its fee band depends on both,
so the model can only do well if every photo stays with its own row of the table.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from safelayers import Augment, AutoAccuracy, AutoCrossentropy, ImageSummary, SafeModel
from safelayers.data import pipeline, py_map, split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
quick = parser.parse_args().quick
logs = Path("logs/images_and_table")
keras.utils.set_random_seed(0)


def make_parcels(folder, count):
    """Write photos of differing sizes, modes and formats. Returns ({photo, table}, band)."""
    folder.mkdir(parents=True, exist_ok=True)
    digits, rng = load_digits(), np.random.default_rng(0)
    paths = [folder / f"{i}.{'png' if i % 2 else 'jpg'}" for i in range(count)]
    for path, pixels in zip(paths, digits.images, strict=False):
        photo = Image.fromarray((pixels * 255 / 16).astype("uint8"))
        photo = photo.resize(rng.integers(24, 64, 2).tolist())
        photo.convert(rng.choice(["L", "RGB"])).save(path)
    table = rng.normal(size=(count, 2)).astype("float32")
    heavy = table.sum(axis=1) > 0
    return {"photo": paths, "table": table}, 2 * (digits.target[:count] // 2) + heavy


def read(parcel, band):
    with Image.open(parcel["photo"]) as file:
        photo = np.asarray(file.convert("L").resize((16, 16)))
    return {**parcel, "photo": photo[..., None]}, band


def batches(parcels, training):
    photos = py_map(parcels, read, shapes=({"photo": (16, 16, 1), "table": (2,)}, ()))
    augment = Augment([keras.layers.RandomTranslation(0.06, 0.06)], image="photo")
    return pipeline(photos, 32, training, augment=augment, cache=True)


train, test = split(make_parcels(logs / "photos", 80 if quick else 1797), 0.2, seed=0)
train, test = batches(train, training=True), batches(test, training=False)

photo = keras.Input((16, 16, 1), dtype="uint8", name="photo")
table = keras.Input((2,), name="table")
x = keras.layers.Rescaling(1 / 255)(photo)
for filters in (16, 32):
    x = keras.layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    x = keras.layers.MaxPooling2D()(x)
x = keras.layers.Dense(64, activation="relu")(keras.layers.Flatten()(x))
x = keras.layers.Concatenate()([x, keras.layers.Dense(16, activation="relu")(table)])
model = SafeModel({"photo": photo, "table": table}, keras.layers.Dense(10)(x))
model.compile(keras.optimizers.Adam(3e-3), AutoCrossentropy(), metrics=[AutoAccuracy()])

summary = ImageSummary(logs / "images", data=train)
model.fit(train, epochs=1 if quick else 20, shuffle=False, callbacks=[summary], verbose=2)
accuracy = model.evaluate(test, return_dict=True, verbose=0)["accuracy"]
print(f"Held-out accuracy: {accuracy:.1%} (the photo alone could give about 50%, the table 20%)")
print(f"See the augmented photos with: tensorboard --logdir {logs}")
