"""`AutoRMSE` and `AutoR2` against scikit-learn, on the real positions."""

import numpy as np
import pytest
from sklearn.metrics import mean_squared_error, r2_score, root_mean_squared_error

import safelayers as sl
from tests.ctc_reference import masked
from tests.metrics.test_stock_parts import fit, make, on_torch
from tests.support import XLA, close, keras, spread, to_tensor

layers = keras.layers


def problem(*shape, level=0.0):
    rng = np.random.default_rng(0)
    y = (level + rng.normal(size=shape) * np.arange(1, shape[-1] + 1)).astype("float32")
    return y, (y + 0.5 * rng.normal(size=shape)).astype("float32")


def expected(y, p, weights=None):
    y, p = (x.astype("float64") for x in (y, p))
    return [score(y, p, sample_weight=weights) for score in (root_mean_squared_error, r2_score)]


def scores(*batches):
    results = []
    for metric in sl.AutoRMSE(), sl.AutoR2():
        for batch in batches:
            metric.update_state(*batch)
        results.append(float(metric.result()))
    return results


@on_torch
@pytest.mark.parametrize("level", [0, 1e4])
@pytest.mark.parametrize("shape", [(60, 1), (60, 3), (12, 5, 1), (12, 5, 2), (6, 2, 5, 3)])
@pytest.mark.parametrize("size", [1, 5, 60])
def test_any_rank_and_batch_size(shape, level, size):
    y, p = problem(*shape, level=level)
    rng = np.random.default_rng(1)
    weights, real = rng.integers(3, size=shape[:-1]) * 0.7, rng.random(shape[:-1]) < 0.8
    holed = np.where((real & (weights > 0))[..., None], y, np.nan)
    parts = (slice(start, start + size) for start in range(0, len(y), size))
    batches = [(holed[x], masked(to_tensor(p[x]), real[x]), weights[x]) for x in parts]
    close(scores(*batches), expected(y[real], p[real], weights[real]))


@on_torch
def test_data_as_users_hold_it():
    y, p = problem(6, 1)
    for labels, output in (y[:, 0], p), (y, p[:, 0]), (y[:, 0].tolist(), p[:, 0].tolist()):
        close(scores((labels, output)), expected(y, p))
    counts = np.arange(6, dtype="uint8")
    close(scores((counts, p)), expected(counts, p))
    y, p = problem(2, 3, 1)
    real = np.array([[1, 0, 0], [1, 1, 1]], bool)
    wanted = expected(y[real], p[real])
    close(scores(([y[0, :1, 0].tolist(), y[1, :, 0].tolist()], p)), wanted)
    close(scores((y[..., 0], p[..., 0], real)), wanted)
    # Weights have shown that the axis holds steps, so a later batch needs none.
    close(scores((y[:1, :, 0], p[:1, :, 0], real[:1]), (y[1:, :, 0], p[1:, :, 0])), wanted)


@on_torch
def test_the_ways_to_average():
    y, p = problem(40, 3)
    close(sl.AutoRMSE("pooled")(y, p), np.sqrt(mean_squared_error(y, p)))
    close(sl.AutoRMSE("raw_values")(y, p), root_mean_squared_error(y, p, multioutput="raw_values"))
    for way in "variance_weighted", "raw_values":
        close(sl.AutoR2(way)(y, p), r2_score(y, p, multioutput=way))


@on_torch
@pytest.mark.parametrize("way", ["uniform_average", "variance_weighted"])
@pytest.mark.parametrize("error", [0, 0.5])
def test_constant_targets(way, error):
    y = np.full((7, 2), [0.1, 10_000.3], "float32")
    close(sl.AutoR2(way)(y, y + error), float(not error))


@on_torch
def test_a_series_that_drifts_far_from_its_first_batch():
    y = np.linspace(1e4, 1.1e4, 4000, dtype="float32")[:, None]
    p = y + np.float32(100) * problem(4000, 1)[0]
    close(scores(*zip(np.split(y, 2000), np.split(p, 2000), strict=True)), expected(y, p))


@on_torch
@pytest.mark.parametrize("metric", [sl.AutoRMSE, sl.AutoR2])
def test_what_is_refused(metric):
    y, p = problem(4, 3)
    for arguments, code in [
        ((y[:, :1], p), "broadcast"),
        ((y[:, 0], p), "broadcast"),
        ((y * np.nan, p), "nonfinite_data"),
        ((y, p, np.ones(5)), "weight_shape"),
    ]:
        with pytest.raises(sl.SafeLayersError, match=code):
            metric()(*arguments)
    with pytest.raises(sl.SafeLayersError, match="multioutput='mean'"):
        metric("mean")
    used = metric()
    used(y, p)
    with pytest.raises(sl.SafeLayersError, match="2 columns, after another of 3"):
        used(y[:, :2], p[:, :2])
    assert np.isnan(float(metric()(y, p * np.nan)))


@spread
@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("cls", [sl.SafeModel, keras.Model])
def test_two_outputs_whose_weights_mark_the_padding(cls, by_name):
    y, p = problem(8, 5, 2, level=1e4)
    weights = [np.random.default_rng(n).integers(3, size=(8, 5)).astype("float32") for n in (1, 2)]
    inputs = keras.Input((5, 2))
    names = ["north", "east"]  # Sorted, they are in the other order.
    outputs = [layers.Dense(2, kernel_initializer="identity", name=x)(inputs) for x in names]

    def packed(parts):
        return dict(zip(names, parts, strict=True)) if by_name else list(parts)

    model = cls(inputs, packed(outputs))
    model.compile(
        keras.optimizers.SGD(0.0),
        "mae",
        metrics=packed([[sl.AutoR2()], [sl.AutoRMSE()]]),
        weighted_metrics=packed([[sl.AutoRMSE()], [sl.AutoR2()]]),
        jit_compile=XLA,
    )
    data = p, packed([y, y]), packed(weights)
    logs = fit(model, *data[:2], False, sample_weight=data[2], validation_data=data, batch_size=4)
    plain = [expected(y[w > 0], p[w > 0]) for w in weights]
    weighted = [expected(y.reshape(-1, 2), p.reshape(-1, 2), w.ravel()) for w in weights]
    for prefix in "", "val_":
        found = [logs[prefix + x] for x in ("north_r2", "east_rmse", "north_rmse", "east_r2")]
        close(found, [plain[0][1], plain[1][0], weighted[0][0], weighted[1][1]], 1e-4)


@spread
@pytest.mark.parametrize(("monitor", "epochs"), [("r2", 3), ("val_rmse", 3)])
def test_early_stopping_needs_no_mode(monitor, epochs):
    y, p = problem(8, 1)
    model = make(p, None, "mse", [sl.AutoRMSE(), sl.AutoR2()])
    model.optimizer.learning_rate = 0.01
    stopping = keras.callbacks.EarlyStopping(monitor)
    options = {"callbacks": [stopping], "validation_data": (p, 3 * y), "verbose": 0}
    assert len(model.fit(p, 3 * y, epochs=epochs, **options).epoch) == epochs


@spread
@pytest.mark.parametrize("where", ["fit", "evaluate", "validation"])
def test_the_stock_r2_is_refused_where_float32_spoils_it(where):
    y, p = problem(256, 1, level=1e4)
    model = make(p, None, "mse", keras.metrics.R2Score())
    model.optimizer.learning_rate = 0.0
    near = y - 1e4, p - 1e4
    close(model.evaluate(*near[::-1], verbose=0)[1], r2_score(*near), 1e-4)
    loop, data, options = model.fit, near[::-1], {"validation_data": (p, y)}
    if where != "validation":
        loop, data, options = getattr(model, where), (p, y), {}
    with pytest.raises(sl.SafeLayersError, match=r"AutoR2\(\)"):
        loop(*data, verbose=0, **options)


@on_torch
def test_the_stock_r2_of_a_slow_series_and_of_sequences():
    y = np.linspace(100, 200, 2000, dtype="float32")[:, None]
    model = make(y, None, "mse", keras.metrics.R2Score())
    close(model.evaluate(y + 1, y, batch_size=8, verbose=0)[1], r2_score(y, y + 1), 1e-3)
    close(model.evaluate(y, np.ones_like(y), verbose=0)[1], 0)  # Constants add up exactly.
    y, p = problem(256, 1, level=288)
    close(model.evaluate(p - 288, y, verbose=0)[1], r2_score(y, p - 288), 0.05)
    y, p = problem(4, 5, 1)
    with pytest.raises(sl.SafeLayersError, match=r"only matrices.*AutoR2"):
        fit(make(p, None, "mse", keras.metrics.R2Score()), p, y)
    y, p = problem(64, 1, level=1e4)
    model = make(p, None, "mse", keras.metrics.R2Score(), "stock")
    findings = sl.check(model, p, y, verbose=False, seconds=None).findings
    assert any(x.code == "wrong_metric" and "AutoR2" in x.fix for x in findings)
