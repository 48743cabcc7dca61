"""Forecasting carbon dioxide at Mauna Loa from padded years, with two outputs and sample weights.

The weekly series is that of Keeling and Whorf (2004), as statsmodels ships it. It has gaps, and
lies near 350 ppm with a spread of a few. Each year is one sequence, and the years differ in length.
A weight of 0 marks the padding and the missing targets. The logged RMSE and R² leave those out, and
so equal scikit-learn's on the real weeks.
"""

import argparse

import keras
import numpy as np
from sklearn.metrics import r2_score, root_mean_squared_error
from statsmodels.datasets import co2

from safelayers import AutoR2, AutoRMSE, SafeModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
quick = parser.parse_args().quick
keras.utils.set_random_seed(0)

WEEKS_AHEAD = {"week": 1, "quarter": 13}
series = co2.load_pandas().data["co2"]
known = series.ffill()  # The inputs carry the last reading over a gap.
angles = 2 * np.pi * series.index.day_of_year.to_numpy() / 365


def by_year(values, padding):
    """Cut weekly values into years, and pad those to 53 weeks."""
    years = [np.asarray(values)[series.index.year == year] for year in np.unique(series.index.year)]
    return keras.utils.pad_sequences(years, 53, "float32", "post", value=padding)


changes = known.diff().fillna(0)
x = {
    "level": by_year(known, 0)[..., None],
    "features": by_year(np.stack([changes, np.sin(angles), np.cos(angles)], -1), 0),
}
y = {name: by_year(series.shift(-n), np.nan)[..., None] for name, n in WEEKS_AHEAD.items()}
# A week counts for less if its own reading is missing. Its NaN target gets a weight of 0.
trust = by_year(np.where(series.isna(), 0.5, 1), 0)
weights = {name: trust * np.isfinite(targets[..., 0]) for name, targets in y.items()}


def years(part):
    return tuple({name: values[part] for name, values in each.items()} for each in (x, y, weights))


inputs = {
    "level": keras.Input((53, 1), name="level"),
    "features": keras.Input((53, 3), name="features"),
}
hidden = keras.layers.GRU(16, return_sequences=True)(inputs["features"])
outputs = {
    name: keras.layers.Add(name=name)([inputs["level"], keras.layers.Dense(1)(hidden)])
    for name in WEEKS_AHEAD
}
model = SafeModel(inputs, outputs)
model.compile(
    keras.optimizers.Adam(0.01),
    "mse",
    weighted_metrics={name: [AutoRMSE(), AutoR2()] for name in WEEKS_AHEAD},
)
(train_x, train_y, train_weights), validation, test = map(
    years, (slice(32), slice(32, 38), slice(38, None))
)
# It knows that a higher R² is better.
best = keras.callbacks.EarlyStopping("val_quarter_r2", patience=20, restore_best_weights=True)
model.fit(
    train_x,
    train_y,
    sample_weight=train_weights,
    batch_size=8,
    epochs=2 if quick else 200,
    validation_data=validation,
    callbacks=[best],
    verbose=0,
)

test_x, test_y, test_weights = test
logs = model.evaluate(test_x, test_y, 4, 0, test_weights, return_dict=True)
forecasts = model.predict(test_x, verbose=0)
for name in WEEKS_AHEAD:
    real = test_weights[name] > 0
    truth, weight = test_y[name][real].astype("float64"), test_weights[name][real]
    for short, score in ("rmse", root_mean_squared_error), ("r2", r2_score):
        logged = logs[f"{name}_{short}"]
        exact = score(truth, forecasts[name][real], sample_weight=weight)
        unchanged = score(truth, test_x["level"][real], sample_weight=weight)
        print(f"A {name} ahead, {short}: logged {logged:.4f}, scikit-learn {exact:.4f}", end="")
        print(f"; forecasting no change gives {unchanged:.4f}")
        np.testing.assert_allclose(logged, exact, rtol=1e-4)
