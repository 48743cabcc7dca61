"""The metrics of classes against Keras's: in a step of `fit`, and alone."""

import keras
import numpy as np

import safelayers as sl
from benchmarks import timing

BACKEND = keras.backend.backend()
stock = keras.metrics


def updating(metrics, labels, output):
    """What a step does with its metrics, compiled as a step is: an update, and the results."""
    labels, output = map(keras.ops.convert_to_tensor, (labels, output))
    for metric in metrics:
        metric.update_state(labels[:1], output[:1])

    def step(labels, output):
        for metric in metrics:
            metric.update_state(labels, output)
        return [metric.result() for metric in metrics]

    if BACKEND == "tensorflow":
        import tensorflow as tf

        step = tf.function(step, jit_compile=True)
    if BACKEND != "jax":
        return lambda: keras.ops.convert_to_numpy(step(labels, output)[-1])

    import jax

    variables = [v for metric in metrics for v in metric.variables]
    state = [v.value for v in variables]

    def pure(values, labels, output):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            results = step(labels, output)
        return results, list(map(scope.get_current_value, variables))

    compiled = jax.jit(pure, donate_argnums=0)

    def run():
        results, state[:] = compiled(state, labels, output)
        jax.block_until_ready(results)

    return run


def fitting(metrics, kind, batch, steps):
    """An epoch of a small network, so that the metrics are much of the work."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch * steps, 32), "float32")
    y = (x[:, :1] + rng.standard_normal((len(x), 1)) > 2).astype("float32")
    inputs = keras.Input((32,))
    model = kind(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(64, "relu")(inputs)))
    model.compile("adam", sl.AutoCrossentropy(), metrics=metrics, jit_compile=BACKEND != "torch")
    return lambda: model.fit(x, y, batch, verbose=0, shuffle=False)


def four_stock():
    return [stock.Precision(), stock.Recall(), stock.F1Score(threshold=0.5), stock.AUC()]


def four_of_ours(**settings):
    return [kind(**settings) for kind in (sl.AutoPrecision, sl.AutoRecall, sl.AutoF1, sl.AutoAUC)]


def cases():
    rng = np.random.default_rng(0)
    four = "Precision, recall, F1 and AUC"
    for kind, batch in (keras.Model, 256), (sl.SafeModel, 256), (sl.SafeModel, 4096):
        steps = 20 if BACKEND == "torch" else 100
        peers = [fitting(metrics, kind, batch, steps) for metrics in (four_stock(), four_of_ours())]
        yield four, f"a step of `{kind.__name__}.fit`, {batch} rows", peers, steps, 9
    for rows in 4096, 262144:
        labels = (rng.random((rows, 1)) < 0.1).astype("float32")
        output = rng.random((rows, 1), "float32")
        metrics = four_stock(), four_of_ours(from_logits=False)
        peers = [updating(each, labels, output) for each in metrics]
        yield four, f"alone, {rows} rows", peers, 1, 31
    labels = rng.integers(21, size=(8, 256, 256)).astype("int32")
    logits = rng.standard_normal((*labels.shape, 21), "float32")
    metrics = stock.MeanIoU(21, sparse_y_pred=False), sl.AutoIoU()
    yield (
        "IoU",
        "alone, 8 x 256 x 256 x 21",
        [updating([m], labels, logits) for m in metrics],
        1,
        21,
    )


def main():
    rows = []
    for name, case, peers, steps, rounds in cases():
        seconds = timing.in_turns(dict(enumerate(peers)), rounds)
        times = [f"{np.median(seconds[peer]) / steps * 1e3:.2f}" for peer in seconds]
        rows.append([name, case, *times, f"{timing.paired_ratio(seconds[1], seconds[0]):.2f}"])
    timing.table(["Metrics", "Work", "Stock, ms", "Ours, ms", "Ours / stock"], rows)


if __name__ == "__main__":
    main()
