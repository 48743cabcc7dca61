"""Finding the one row in fifty that is a fraud: a focal loss, and metrics for a rare class.

The model ends in a logit. The metrics read that from the model, and take thresholds as
probabilities all the same.
"""

import argparse

import keras
from sklearn.datasets import make_classification
from sklearn.metrics import average_precision_score, roc_auc_score

from safelayers import AutoAUC, AutoCrossentropy, AutoF1, AutoPrecision, AutoRecall, SafeModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
quick = parser.parse_args().quick
keras.utils.set_random_seed(0)

rows = 3_000 if quick else 30_000
x, y = make_classification(rows, 16, n_informative=8, weights=[0.98], flip_y=0, random_state=0)
test_x, test_y, x, y = x[: rows // 5], y[: rows // 5], x[rows // 5 :], y[rows // 5 :]

inputs = keras.Input((16,))
hidden = keras.layers.Dense(64, activation="relu")(inputs)
model = SafeModel(inputs, keras.layers.Dense(1)(hidden))
model.compile(
    keras.optimizers.Adam(3e-3),
    AutoCrossentropy(focal_gamma=2),
    metrics=[
        AutoPrecision(),
        AutoRecall(),
        AutoF1(),
        AutoRecall(threshold=0.3, name="eager_recall"),
        AutoAUC(),
        AutoAUC("PR", name="average_precision"),
    ],
)
# It knows that a higher average precision is better.
best = keras.callbacks.EarlyStopping("val_average_precision", patience=5, restore_best_weights=True)
model.fit(x, y, 256, epochs=1 if quick else 40, validation_split=0.2, callbacks=[best], verbose=2)

for name, value in model.evaluate(test_x, test_y, verbose=0, return_dict=True).items():
    print(f"Held-out {name}: {value:.3f}")
logits = model.predict(test_x, verbose=0)
print(f"scikit-learn's auc: {roc_auc_score(test_y, logits):.3f}")
print(f"scikit-learn's average_precision: {average_precision_score(test_y, logits):.3f}")
