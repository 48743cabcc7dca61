"""Fine-tuning a pretrained ResNet-18 on handwritten digits: freeze, train, unfreeze, and resume.

It needs `pip install ".[pretrained]"`, and downloads 47 MB of weights from Hugging Face.
"""

import argparse
import math
import pathlib
import tempfile

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel, check

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fewer images, to see that it runs")
quick = parser.parse_args().quick
keras.utils.set_random_seed(0)

digits = load_digits()
order = np.random.permutation(len(digits.target))[: 320 if quick else None]
pixels = (digits.images[order] * 255 / 16)[..., None].repeat(3, 3).astype("float32")
pixels = keras.ops.convert_to_numpy(keras.ops.image.resize(pixels, (64, 64)))
labels, held_out = digits.target[order], len(order) // 5
x, y = pixels[held_out:], labels[held_out:]
run = {"batch_size": 32, "validation_data": (pixels[:held_out], labels[:held_out])}

base = keras_hub.models.ResNetBackbone.from_preset("hf://timm/resnet18.a1_in1k")
base.trainable = False


def classifier(*preparation):
    inputs = hidden = keras.Input((64, 64, 3))
    for layer in (*preparation, base, keras.layers.GlobalAveragePooling2D()):
        hidden = layer(hidden)
    model = SafeModel(inputs, keras.layers.Dense(10)(hidden))
    model.compile(keras.optimizers.Adam(3e-3), AutoCrossentropy(), metrics=[AutoAccuracy()])
    return model


print("1. The network was not trained on pixels from 0 to 255, and check says so.")
(finding, *_) = check(classifier(), x, y, verbose=False, seconds=0).findings
print(f"{finding.code}: {finding.message}")

print("2. With ImageNet's preparation, train a new head on the frozen base.")
imagenet = {"mean": [0.485, 0.456, 0.406], "variance": np.square([0.229, 0.224, 0.225]).tolist()}
model = classifier(keras.layers.Rescaling(1 / 255), keras.layers.Normalization(**imagenet))
first = model.fit(x, y, epochs=2, verbose=2, **run).history

print("3. Unfreeze all but the BatchNorms, and compile again. The schedule counts steps.")
base.trainable = True
for layer in base.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.trainable = False
epochs = 2 if quick else 4
schedule = keras.optimizers.schedules.CosineDecay(1e-4, epochs * math.ceil(len(x) / 32))
model.compile(keras.optimizers.Adam(schedule), AutoCrossentropy(), metrics=[AutoAccuracy()])

with tempfile.TemporaryDirectory() as folder:
    last, best = (str(pathlib.Path(folder, name)) for name in ("last.keras", "best.keras"))
    run["callbacks"] = [
        keras.callbacks.ModelCheckpoint(last),
        keras.callbacks.ModelCheckpoint(best, "val_accuracy", save_best_only=True),
    ]
    report = check(model, x, y, epochs=epochs, verbose=False, **run)
    print(report.summary)
    assert report.ok, report
    model.fit(x, y, epochs=epochs // 2, verbose=2, **run)  # The run is cut off halfway.

    print("4. Resume from the whole model, which holds the optimizer and its step.")
    model = keras.models.load_model(last)
    model.fit(x, y, initial_epoch=epochs // 2, epochs=epochs, verbose=2, **run)
    tuned = keras.models.load_model(best).evaluate(*run["validation_data"], verbose=0)[1]

print(f"Accuracy with the base frozen: {first['val_accuracy'][-1]:.3f}")
print(f"Accuracy after fine-tuning: {tuned:.3f}")
