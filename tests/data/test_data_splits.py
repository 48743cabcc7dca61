"""`split` with classes and groups, against scikit-learn."""

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

from safelayers import SafeLayersError

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("tensorflow")]


@pytest.fixture(autouse=True)
def _imports():
    global tf, split
    import tensorflow as tf

    from safelayers.data import split


LABELS = np.repeat([0, 1, 2, 3], [61, 27, 9, 3])
ROWS = np.arange(100)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        list,
        lambda y: y[:, None] * 1.0,
        lambda y: np.eye(4)[y],
        lambda y: list(map(str, y)),
    ],
)
@pytest.mark.parametrize("fraction", [0.2, 0.33])
def test_each_class_gets_the_count_that_scikit_learn_gives_it(form, fraction):
    rest, part = split(ROWS, fraction, 0, stratify=form(LABELS))
    theirs = train_test_split(
        LABELS, test_size=round(100 * fraction), stratify=LABELS, random_state=0
    )
    np.testing.assert_array_equal(np.bincount(LABELS[part]), np.bincount(theirs[1]))
    assert sorted([*rest, *part]) == list(ROWS)
    assert list(part) == sorted(part) != list(split(ROWS, fraction, 1, stratify=LABELS)[1])


@pytest.mark.parametrize("seed", range(6))
def test_groups_stay_whole_and_shares_are_as_good_as_scikit_learn_s(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(60), rng.integers(1, 30, 60))
    usual = rng.choice(3, 60, p=[0.6, 0.25, 0.15])[groups]
    labels = np.where(rng.random(len(groups)) < 0.2 * (seed % 2), 0, usual)
    rows = np.arange(len(groups))

    def miss(part):
        return np.abs(np.bincount(labels[part], minlength=3) / np.bincount(labels) - 0.2).max()

    rest, part = split(rows, 0.2, seed, stratify=labels, groups=[f"p{g}" for g in groups])
    assert not set(groups[rest]) & set(groups[part])
    assert sorted([*rest, *part]) == list(rows)
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(rows, labels, groups)
    assert miss(part) <= max(np.mean([miss(fold) for _, fold in folds]), 0.01)
    rest, part = split(rows, 0.2, seed, groups=groups)
    assert not set(groups[rest]) & set(groups[part])
    assert len(part) / len(rows) == pytest.approx(0.2, abs=0.01)


def test_two_groups_go_to_two_sides_whatever_the_fraction():
    for fraction in 0.01, 0.99:
        assert sorted(map(len, split(ROWS, fraction, 0, groups=ROWS < 40))) == [40, 60]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_dataset_is_split_as_its_arrays_are(mapped):
    dataset = tf.data.Dataset.range(100) if mapped else tf.data.Dataset.from_tensor_slices(ROWS)
    options = {"stratify": LABELS, "groups": ROWS // 2}
    for ours, rows in zip(
        split(dataset, 0.3, 0, **options), split(ROWS, 0.3, 0, **options), strict=True
    ):
        assert list(ours.as_numpy_iterator()) == list(rows)
        assert len(ours) == len(rows)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: split(ROWS, 0.2, 0, stratify=LABELS[1:]), r"shape \(99,\).*100 samples"),
        (lambda: split(ROWS, 0.2, 0, stratify=ROWS / 7), "alone in its class"),
        (lambda: split(ROWS, 0.02, 0, stratify=LABELS), "4 classes"),
        (lambda: split(ROWS, 0.2, 0, groups=np.ones(100)), "2 groups"),
        (lambda: split([1, 2, 3], 0.2, 0, groups=["a", None, "b"]), "no value for sample 1"),
        (lambda: split([1, 2, 3], 0.2, 0, groups=[1, 2, np.nan]), "no value for sample 2"),
        (lambda: split(tf.data.Dataset.range(100).shuffle(99), 0.2, 0, LABELS), "order changes"),
    ],
)
def test_mistakes_are_named(run, message):
    with pytest.raises(SafeLayersError, match=message):
        run()
