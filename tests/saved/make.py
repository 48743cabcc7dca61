"""Writes the files of this Keras generation that are missing: `python -m tests.saved.make`.

A file that was released is never written again. Add a model to `tests/saved/models.py` instead.
"""

import json

from tests import parts
from tests.saved import models
from tests.support import keras, to_numpy
from tests.test_released_files import SAVED

SAVED.mkdir(exist_ok=True)
for name, make in (parts.MODELS | models.MODELS).items():
    if (SAVED / f"{name}.keras").exists():
        continue
    keras.utils.set_random_seed(0)
    model, (x, y) = make(), (parts.DATA | models.DATA)[name]
    model.fit(x, y, epochs=3, verbose=0)
    model.save(SAVED / f"{name}.keras")
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    results = {"outputs": to_numpy(model(x)).tolist(), "logs": logs}
    results["predictions"] = model.predict(x, verbose=0).tolist()
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    results["resumed"] = [weight.tolist() for weight in model.get_weights()]
    (SAVED / f"{name}.json").write_text(json.dumps(results) + "\n")

if not (SAVED / "speller.keras").exists():
    keras.utils.set_random_seed(0)
    model = parts.speller()
    model.save(SAVED / "speller.keras")
    outputs = [x.tolist() for x in model.predict(parts.DATA["reader"][0], verbose=0)]
    (SAVED / "speller.json").write_text(json.dumps(outputs) + "\n")

if not (SAVED / "vocabulary.keras").exists():
    model = models.vocabulary()
    model.save(SAVED / "vocabulary.keras")
    labels = model.predict(models.CLEAR_LOGITS, verbose=0)
    texts = model.get_layer("decoder").alphabet.decode(labels)
    (SAVED / "vocabulary.json").write_text(json.dumps(texts) + "\n")
