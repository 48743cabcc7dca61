"""Segmentation with paired augmentation, an ignored class and class weights.

Noisy pictures hold a disc, a box and a few small dots. Outlines are labelled 255 and left out of
the loss and the metrics, as in Pascal VOC. The dots are rare, so they get a higher weight, and a
Dice loss, to which every class is worth the same.
"""

import argparse

import keras
import numpy as np

from safelayers import Augment, AutoCrossentropy, AutoDice, AutoIoU, ImageSummary, SafeModel
from safelayers.data import pipeline, split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
quick = parser.parse_args().quick
logs = "logs/segmentation"
keras.utils.set_random_seed(0)

CLASSES, IGNORED, SIDE = ["background", "disc", "box", "dot"], 255, 48
COLOURS = np.array([[70, 70, 70], [150, 110, 90], [90, 120, 150], [190, 190, 150]])


def make_scene(rng):
    rows, columns = np.mgrid[:SIDE, :SIDE]
    labels, outline = np.zeros((SIDE, SIDE), "uint8"), np.zeros((SIDE, SIDE), bool)
    for label, radius in [(1, 10), (2, 8), (3, 2.5), (3, 2.5)]:
        down, across = abs(rows - rng.uniform(6, 42)), abs(columns - rng.uniform(6, 42))
        distance = np.maximum(down, across) if label == 2 else np.hypot(down, across)
        labels[distance < radius] = label
        outline = (outline & (distance >= radius)) | (abs(distance - radius) < 0.5)
    image = COLOURS[labels] + rng.normal(0, 25, (SIDE, SIDE, 3))
    return image.clip(0, 255).astype("uint8"), np.where(outline, IGNORED, labels)


rng = np.random.default_rng(0)
scenes = [make_scene(rng) for _ in range(20 if quick else 500)]
images, masks = map(np.stack, zip(*scenes, strict=True))
train, (test_images, test_masks) = split((images, masks), 0.2, seed=0)

augment = Augment(
    [
        keras.layers.RandomFlip(),
        keras.layers.RandomRotation(0.1, fill_mode="constant"),
        keras.layers.RandomBrightness(0.08),
    ],
    image=0,
    mask=1,
    mask_fill=IGNORED,  # the corners that a rotation brings in belong to no class
)

inputs = keras.Input((SIDE, SIDE, 3), dtype="uint8")
x = keras.layers.Rescaling(1 / 127.5, offset=-1)(inputs)
fine = keras.layers.Conv2D(16, 3, padding="same", activation="relu")(x)
coarse = keras.layers.Conv2D(16, 3, strides=2, padding="same", activation="relu")(fine)
x = keras.layers.Concatenate()([fine, keras.layers.UpSampling2D()(coarse)])
model = SafeModel(inputs, keras.layers.Conv2D(len(CLASSES), 1)(x))
crossentropy = AutoCrossentropy(ignore_class=IGNORED, class_weight=[1, 2, 2, 10])
dice = AutoDice(ignore_class=IGNORED)
model.compile(
    keras.optimizers.Adam(5e-3),
    lambda masks, logits: crossentropy(masks, logits) + dice(masks, logits),
    metrics=[AutoIoU()],  # it takes ignore_class from the loss
)
model.fit(
    pipeline(train, 16, training=True, augment=augment),
    epochs=1 if quick else 12,
    shuffle=False,
    callbacks=[ImageSummary(logs, max_images=4, data=train, augment=augment)],
    verbose=2,
)

each_class = AutoIoU(average=None, ignore_class=IGNORED)
scores = each_class(test_masks, model.predict(test_images, verbose=0))
for name, score in zip(CLASSES, scores, strict=True):
    print(f"Held-out IoU of {name}: {float(score):.2f}")
print(f"See the masks on their images with: tensorboard --logdir {logs}")
