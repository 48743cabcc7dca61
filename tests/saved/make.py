"""Writes the files of this Keras generation that are missing: `python -m tests.saved.make`.

A file that was released is never written again. Add a model to `tests/parts.py` instead.
"""

import json

from tests.parts import DATA, MODELS, speller
from tests.support import keras, to_numpy
from tests.test_contract import SAVED

SAVED.mkdir(exist_ok=True)
for name, make in MODELS.items():
    if (SAVED / f"{name}.keras").exists():
        continue
    keras.utils.set_random_seed(0)
    model, (x, y) = make(), DATA[name]
    model.fit(x, y, epochs=3, verbose=0)
    model.save(SAVED / f"{name}.keras")
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    results = {"outputs": to_numpy(model(x)).tolist(), "logs": logs}
    (SAVED / f"{name}.json").write_text(json.dumps(results) + "\n")

if not (SAVED / "speller.keras").exists():
    keras.utils.set_random_seed(0)
    model = speller()
    model.save(SAVED / "speller.keras")
    outputs = [x.tolist() for x in model.predict(DATA["reader"][0], verbose=0)]
    (SAVED / "speller.json").write_text(json.dumps(outputs) + "\n")
