"""The metrics in a compiled model: what they take from the loss, their state, their direction."""

import numpy as np
import pytest
from sklearn import metrics as sk

import safelayers as sl
from tests.references import ids, normal, sigmoid, softmax
from tests.support import XLA, close, keras, spread

layers = keras.layers


def passing_on(shape, kind=sl.SafeModel, activation=None):
    """Its logits are its inputs, and rows of zeros are masked."""
    inputs = keras.Input(shape)
    dense = layers.Dense(shape[-1], activation, kernel_initializer="identity")
    return kind(inputs, dense(layers.Masking()(inputs)))


@pytest.mark.parametrize("kind", [sl.SafeModel, pytest.param(keras.Model, marks=spread)])
def test_a_tagger_with_a_mask_void_labels_and_weights(kind):
    y, weights = ids(3, 12, 5), np.linspace(0.1, 2, 12, dtype="float32")
    z = normal(12, 5, 3) + np.eye(3, dtype="float32")[y]
    z[::2, 3:], y[::3, 0] = 0, 255
    real = z.any(-1) & (y != 255)
    true, p, w = y[real], softmax(z[real]), np.repeat(weights, 5)[real.ravel()]
    expected = {
        "precision": sk.precision_score(true, p.argmax(1), average="macro"),
        "iou": sk.jaccard_score(true, p.argmax(1), average=None),
        "accuracy": sk.top_k_accuracy_score(true, p, k=2),
        "auc": sk.roc_auc_score(true, p, multi_class="ovr"),
        "f1": sk.f1_score(true, p.argmax(1), average="macro", sample_weight=w),
        "ap": sk.average_precision_score(true, p, sample_weight=w),
        "perplexity": np.exp(sk.log_loss(true, p, sample_weight=w)),
    }
    model = passing_on((5, 3), kind, "softmax")
    model.compile(
        keras.optimizers.SGD(1e-9),
        sl.AutoCrossentropy(ignore_class=255, label_smoothing=0.1, focal_gamma=2),
        metrics=[sl.AutoPrecision(), sl.AutoIoU(None), sl.AutoAccuracy(top_k=2), sl.AutoAUC()],
        weighted_metrics=[sl.AutoF1(), sl.AutoAUC("PR", name="ap"), sl.Perplexity()],
        jit_compile=XLA,
    )
    history = model.fit(z, y, 4, 2, 0, sample_weight=weights).history
    for name, value in expected.items():
        close(history[name][1], value, 1e-3 if name in ("auc", "ap") else 1e-5)


@pytest.mark.only("torch")
def test_the_batch_size_changes_nothing():
    y = (ids(8, 512, 1) == 0).astype("float32")
    z = normal(512, 1) + 1.5 * y - 1
    model = passing_on((1,))
    model.compile("sgd", sl.AutoCrossentropy(), metrics=[sl.AutoRecall(), sl.AutoAUC()])
    results = [model.evaluate(z, y, size, verbose=0)[1:] for size in (7, 512)]
    assert results[0] == results[1]
    close(results[0], [sk.recall_score(y, z > 0), sk.roc_auc_score(y, sigmoid(z))], 1e-4)


@pytest.mark.only("torch")
def test_what_is_taken_from_a_stock_loss_and_from_an_axis():
    y, z = np.array([[0, 1, 255]]), np.array([[[2, -1, 0], [-1, 2, 0], [3, 0, 1]]], "float32")
    for loss, x in [
        (keras.losses.SparseCategoricalCrossentropy(True, 255), z - 9 * np.eye(3)[2]),
        (sl.AutoCrossentropy(ignore_class=255, axis=1), z * [[1], [1], [0.1]]),
    ]:
        model = passing_on((3, 3))
        model.compile("sgd", loss, metrics=[sl.AutoIoU()])
        close(model.evaluate(x, y, verbose=0)[1], 1)


@pytest.mark.only("torch")
def test_the_totals_are_stored_and_restored():
    metric, store = sl.AutoF1(task="multilabel", from_logits=True), {}
    expected = float(metric(ids(2, 9, 2), normal(9, 2)))
    metric.save_own_variables(store)
    copy = sl.AutoF1.from_config(metric.get_config())
    copy.load_own_variables(store)
    close(copy.result(), expected)


@pytest.mark.only("jax")
def test_a_first_batch_inside_a_trace_is_refused():
    import jax

    with pytest.raises(sl.SafeLayersError, match="call it once before fit"):
        jax.jit(sl.AutoF1(from_logits=True).update_state)(ids(2, 4), normal(4))


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.parametrize("outputs", [1, 2])
def test_callbacks_know_which_way_is_better(outputs, tmp_path):
    inputs = keras.Input((1,))
    heads = [layers.Dense(1, use_bias=True, name=name)(inputs) for name in "ab"[:outputs]]
    model = sl.SafeModel(inputs, heads if outputs > 1 else heads[0])
    for layer in model.layers[1:]:
        layer.set_weights([np.ones((1, 1)), np.array([-3.0])])
    given = [[sl.AutoF1(), sl.AutoAUC(), sl.Perplexity()] for _ in heads]
    given = given if outputs > 1 else given[0]
    model.compile(keras.optimizers.SGD(1.0), sl.AutoCrossentropy(), metrics=given, run_eagerly=True)
    x = np.linspace(-2, 2, 16, dtype="float32")[:, None]
    prefix, y = "a_" * (outputs > 1), (x > 0) * 1
    stoppers = [
        keras.callbacks.EarlyStopping(prefix + name, patience=9) for name in ("f1", "perplexity")
    ]
    keeper = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "m.weights.h5"), prefix + "f1", save_best_only=True, save_weights_only=True
    )
    y = (y, y) if outputs > 1 else y
    history = model.fit(x, y, epochs=3, verbose=0, callbacks=[*stoppers, keeper]).history
    scores, perplexities = history[prefix + "f1"], history[prefix + "perplexity"]
    assert scores[-1] > scores[0]
    close(
        [stoppers[0].best, keeper.best, stoppers[1].best], [max(scores)] * 2 + [min(perplexities)]
    )
    model.load_weights(str(tmp_path / "m.weights.h5"))


@pytest.mark.parametrize("units", [2, 3])
@pytest.mark.parametrize("told_by", ["head", "loss"])
def test_several_labels_a_sample_in_a_stock_model_with_two_outputs(told_by, units):
    x = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
    y = (np.random.default_rng(1).random((24, units)) < 0.5).astype("float32")
    inputs = keras.Input((4,))
    tags = keras.layers.Dense(units, "sigmoid" if told_by == "head" else None, name="tags")(inputs)
    model = keras.Model(inputs, [keras.layers.Dense(1, name="amount")(inputs), tags])
    loss = sl.AutoCrossentropy("multilabel" if told_by == "loss" else None)
    metrics = [[], [sl.AutoPrecision("macro"), sl.AutoAUC(average="macro")]]
    model.compile("sgd", ["mse", loss], metrics=metrics, jit_compile=XLA)
    logs = model.evaluate(x, [x[:, :1], y], verbose=0, return_dict=True)
    scores = model.predict(x, verbose=0)[1]
    said = scores > (0.5 if told_by == "head" else 0)
    close(logs["tags_precision"], sk.precision_score(y, said, average="macro"))
    close(logs["tags_auc"], sk.roc_auc_score(y, scores), 1e-3)
