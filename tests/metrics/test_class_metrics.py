"""The metrics of classes against scikit-learn, and perplexity against float64."""

import math

import numpy as np
import pytest
from sklearn import metrics as sk

import safelayers as sl
from safelayers.frameworks import to_tensor
from tests.metrics.problems import PROBLEMS, UNITS
from tests.references import ids, normal, sigmoid, softmax
from tests.support import close, jit, once_a_framework, spread, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
COUNTED = {
    sl.AutoPrecision: sk.precision_score,
    sl.AutoRecall: sk.recall_score,
    sl.AutoF1: sk.f1_score,
    sl.AutoIoU: sk.jaccard_score,
}
CURVES = {"ROC": sk.roc_auc_score, "PR": sk.average_precision_score}
sweep = pytest.mark.parametrize("problem", PROBLEMS, ids=str)
on_torch = pytest.mark.only("torch")


def in_two_batches(metric, data):
    for rows in slice(2), slice(2, None):
        metric.update_state(*data.arguments(rows))
    return to_numpy(metric.result())


@on_torch
@sweep
@pytest.mark.usefixtures("either_platform")
def test_the_counted_metrics(problem):
    data, classes = problem.draw(), max(UNITS[problem.kind], 2)
    said = data.p.argmax(-1) if problem.exclusive else (data.p > 0.5).reshape(data.truth.shape)
    auto = "binary" if classes == 2 else "macro"
    averages = ["auto", "macro", "micro", "weighted", None]
    for turn, (metric, reference) in enumerate(COUNTED.items(), len(str(problem))):

        def expected(average, reference=reference):
            labels = range(classes) if average is None else None
            return reference(
                data.truth, said * 1, labels=labels, average=average, sample_weight=data.w
            )

        average = averages[turn % 5]
        result = in_two_batches(metric(average, **problem.settings), data)
        close(result, expected(auto if average == "auto" else average))
    close(in_two_batches(metric(class_id=0, **problem.settings), data), expected(None)[0])


@on_torch
@sweep
def test_the_areas(problem):
    data, turn = problem.draw(), len(str(problem))
    rows, p = data.rows, data.p
    if problem.task == "binary":
        rows, p = np.c_[1 - rows, rows], np.c_[1 - p, p]
    there = rows.any(0)
    for curve, reference in CURVES.items():

        def expected(average, columns=there, reference=reference):
            return reference(rows[:, columns], p[:, columns], average=average, sample_weight=data.w)

        def result(curve=curve, **arguments):
            return in_two_batches(sl.AutoAUC(curve, **arguments, **problem.settings), data)

        turn += 1
        if turn % 4 == 0:
            close(result(average=None)[there], expected(None), 1e-3)
        elif turn % 4 == 1:
            close(result(average="micro"), expected("micro", slice(None)), 1e-3)
        elif turn % 4 == 2:
            close(result(average="weighted"), expected("weighted"), 1e-3)
        else:
            close(result(class_id=there.argmax()), expected(None)[0], 1e-3)
        close(result(), expected(None)[1] if len(there) == 2 else expected("macro"), 1e-3)


@on_torch
@sweep
def test_perplexity_and_top_k(problem):
    data = problem.draw()
    if problem.exclusive:
        surprise = -np.log((data.p * data.rows).sum(-1))
        ranks = (data.p > (data.p * data.rows).sum(-1, keepdims=True)).sum(-1)
        result = in_two_batches(sl.AutoAccuracy(top_k=2, **problem.settings), data)
        close(result, np.average(ranks < 2, weights=data.w))
    else:
        surprise = -np.log(np.where(data.rows, data.p, 1 - data.p)).mean(-1)
    result = in_two_batches(sl.Perplexity(**problem.settings), data)
    close(result, np.exp(np.average(surprise, weights=data.w)))


@on_torch
@pytest.mark.parametrize(
    ("rows", "rate", "centre", "width", "digits"),
    [
        (20_000, 0.01, -7, 0.5, 9),  # rare, and every score is below 0.01
        (50_000, 0.005, -7, 0.2, 9),
        (20_000, 0.02, -16, 1, 9),
        (20_000, 0.9, 14, 1, 9),
        (3_000, 0.3, 0, 30, 9),
        (2_000, 0.5, 0, 0.002, 9),  # as from a model that has hardly been trained
        (3_000, 0.1, -6, 1, 1),  # with ties
        (3_000, 0.1, -3.3, 0, 9),  # with nothing else
    ],
)
def test_areas_where_scores_crowd(rows, rate, centre, width, digits):
    rng = np.random.default_rng(0)
    y = rng.random(rows) < rate
    z = (centre + width * (rng.normal(size=rows) + 1.5 * y)).round(digits).astype("float32")
    for weights in None, rng.uniform(1e-4, 1e-3, rows):
        for curve, reference in CURVES.items():
            result = sl.AutoAUC(curve, from_logits=True)(y, z, weights)
            assert abs(float(result) - reference(y, z, sample_weight=weights)) < 1e-3


@on_torch
def test_a_confident_softmax_keeps_its_order():
    z = np.zeros((4, 3), "float32")
    z[:, 0] = 20, 22, 24, 26  # each probability rounds to 1
    close(sl.AutoAUC(class_id=0)([1, 2, 0, 0], z), 1)


@on_torch
def test_an_area_needs_both_answers():
    assert math.isnan(sl.AutoAUC()([0, 0], [-1.0, 2.0]))
    close(sl.AutoAUC("PR")([0, 0], [-1.0, 2.0]), 0)


@on_torch
@pytest.mark.parametrize("threshold", [0.01, 0.3, 0.5, 0.7, 0.99])
def test_a_threshold_is_a_probability(threshold):
    y, z = ids(2, 200), 4 * normal(200)
    expected = sk.f1_score(y, sigmoid(z) > threshold)
    for output in z, sigmoid(z), np.c_[0 * z, z] + 3, softmax(np.c_[0 * z, z]):
        close(sl.AutoF1(threshold=threshold)(y, output), expected)
    close(sl.AutoRecall(threshold=threshold)([1, 1], [threshold, threshold + 1e-4]), 0.5)


@on_torch
def test_equal_scores_are_no_hits():
    y = np.arange(10) % 5
    close(sl.AutoAccuracy(top_k=2)(y, np.zeros((10, 5))), 0.4)


@on_torch
@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: sl.AutoF1("binary"), "average='binary'"),
        (lambda: sl.AutoF1("micro", class_id=1), "Remove one"),
        (lambda: sl.AutoF1(class_id=-1), "class_id=-1"),
        (lambda: sl.AutoF1(class_id=3)([0], [[1.0, 2.0, 3.0]]), "from 0 to 2"),
        (lambda: sl.AutoF1(threshold=0), "logit of 0 is threshold=0.5"),
        (lambda: sl.AutoF1(threshold=0.3)([0], [[1.0, 2.0, 3.0]]), "Remove threshold"),
        (lambda: sl.AutoAUC("AP"), '"PR"'),
        (lambda: sl.AutoIoU()([3], [[1.0, 2.0, 3.0]]), "AutoIoU got the label 3"),
        (lambda: sl.AutoAccuracy(top_k=0), "top_k=0"),
        (lambda: sl.AutoAccuracy(top_k=2)([0, 1], [-1.0, 2.0]), "Remove top_k"),
        (lambda: [m([0], np.ones((1, n)) * 2) for m in [sl.AutoF1()] for n in (3, 4)], "a new"),
    ],
)
def test_what_is_refused(use, words):
    with pytest.raises(sl.SafeLayersError, match=words):
        use()


@once_a_framework
def test_an_output_of_nan_shows_only_where_it_is_scored():
    z = np.array([[1, np.nan, 0], [3, 0, 0], [0, 0, 3]], "float32")
    for make in sl.AutoIoU, sl.AutoAUC, sl.Perplexity, sl.AutoAccuracy:
        assert math.isnan(make(from_logits=True)([0, 0, 2], z))
        assert math.isfinite(make(from_logits=True, ignore_class=-1)([-1, 0, 2], z))


@on_torch
@pytest.mark.usefixtures("either_platform")
def test_counts_go_on_beyond_float32():
    for make, expected in (
        (sl.AutoPrecision, 2**24 / (2**24 + 50)),
        (sl.AutoAUC, 2**24 / (2**24 + 50)),
    ):
        metric = make(from_logits=True)
        metric.update_state([1], [1.0], [2.0**24])
        if make is sl.AutoAUC:
            metric.update_state([0], [-1.0], [2.0**24])
        for _ in range(50):
            metric.update_state([0], [2.0 if make is sl.AutoAUC else 1.0])
        assert float(metric.result()) == pytest.approx(expected, abs=2e-7)


@spread
@once_a_framework
@pytest.mark.usefixtures("either_platform")
def test_one_large_batch_counts_as_exactly_as_small_ones():
    y, z = ids(2, 4, 2**16), np.sign(normal(4, 2**16) + 2)
    weights = np.full(4, 0.1, "float32")

    def tallies(y, z, weights):
        reading = sl.AutoF1(from_logits=True).reader.read_for_metric(y, z[..., None], weights)
        return metric.batch_totals(reading, 2)[0]

    metric = sl.AutoF1()
    true_positives = np.float64(weights[0]) * ((y == 1) & (z > 0)).sum()
    assert to_numpy(jit(tallies)(y, z, weights))[0, 1] == pytest.approx(true_positives, rel=2e-6)


@on_torch
def test_memory_does_not_grow():
    metric = sl.AutoAUC()
    metric(ids(2, 4), normal(4))
    shapes = [v.shape for v in metric.variables]
    metric(ids(2, 9999), to_tensor(normal(9999)))
    assert [v.shape for v in metric.variables] == shapes
