"""Pure tf.data, so run in one configuration. `test_data_in_fit.py` has what depends on Keras."""

import random

import numpy as np
import pytest
from PIL import Image

import safelayers
from safelayers import SafeLayersError
from tests.support import keras

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("torch")]
OWN = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _imports():
    global tf, pipeline, py_map, split
    import tensorflow as tf

    from safelayers.data import pipeline, py_map, split


def batches(dataset):
    return list(dataset.as_numpy_iterator())


def flat(dataset):
    return np.concatenate(batches(dataset)).tolist()


@pytest.fixture
def files(tmp_path):
    """Twelve images of differing sizes; each is filled with its own number."""
    paths = [tmp_path / f"{i}.png" for i in range(12)]
    for i, path in enumerate(paths):
        Image.new("RGB", (8 + i, 20 - i), (i, i, i)).save(path)
    return paths


def decode(path):
    return tf.io.decode_png(tf.io.read_file(path), 3)


def decode_and_resize(path):
    return tf.image.resize(decode(path), (4, 4))


@pytest.mark.parametrize("cache", [False, True, "file"])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_training_reshuffles_and_redraws_each_epoch_and_loses_nothing(tmp_path, cache, as_dataset):
    keras.utils.set_random_seed(1)
    source = tf.data.Dataset.range(50) if as_dataset else np.arange(50)
    options = {
        "load": lambda n: tf.cast(n, tf.float32),
        "augment": lambda x: x + tf.random.uniform((), 0, 0.9),
        "cache": tmp_path / "cache" if cache == "file" else cache,
    }
    dataset = pipeline(source, 8, True, **options)
    assert len(dataset) == 7
    first, second = np.modf(flat(dataset)), np.modf(flat(dataset))
    assert sorted(first[1]) == sorted(second[1]) == list(range(50))
    assert first[1].tolist() != second[1].tolist()
    assert not np.allclose(np.sort(first[0]), np.sort(second[0]), atol=1e-4)
    assert flat(pipeline(source, 8, False, **{**options, "cache": False})) == list(range(50))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x, seed: x + tf.random.stateless_uniform((), seed),
        lambda: lambda x: x + tf.random.uniform((), seed=7),
        lambda: safelayers.Augment([keras.layers.RandomFlip()]),
        lambda: keras.Sequential([keras.layers.RandomFlip()]),
    ],
)
def test_a_seed_repeats_a_run_whose_epochs_differ(make):
    images = np.tile(np.float32([[[0], [1]]]), (30, 1, 1, 1))

    def run(seed):
        dataset = pipeline(images, 8, True, augment=make(), seed=seed)
        return flat(dataset), flat(dataset)

    first = run(0)
    assert first == run(0)
    assert first != run(1)
    assert first[0] != first[1]


def test_load_may_branch_on_a_tensor_as_in_any_map():
    def load(n):
        if n > 1:
            n *= 10
        return n

    assert flat(pipeline([1, 2, 3], 3, False, load)) == [1, 20, 30]


def test_the_cache_spares_load():
    calls = []

    def load(n):
        return tf.numpy_function(lambda n: calls.append(n) or n, [n], tf.int64)

    dataset = pipeline(np.arange(10), 4, True, load=load, cache=True)
    calls.clear()  # the unknown rank was looked up
    assert sorted(flat(dataset) + flat(dataset)) == sorted(2 * list(range(10)))
    assert len(calls) <= 10


@pytest.mark.parametrize("kind", ["layers", "functions"])
def test_twins_with_one_seed_stay_in_step(kind):
    flips = [keras.layers.RandomFlip(seed=1) for _ in range(2)]
    if kind == "functions":
        flips = [lambda x: tf.image.random_flip_left_right(x, seed=1)] * 2
    images = np.random.default_rng(0).random((200, 4, 4, 1), "float32")

    def augment(image, mask, original):
        return flips[0](image), flips[1](mask), original

    [(image, mask, original)] = batches(pipeline((images,) * 3, 200, True, augment=augment))
    np.testing.assert_array_equal(image, mask)
    assert 50 < (image != original).any(axis=(1, 2, 3)).sum() < 150


def test_files_of_unequal_size_stay_with_their_rows_of_a_table(files):
    def load(x, y):
        return {**x, "image": decode_and_resize(x["image"])}, y

    source = {"image": files, "table": np.arange(12.0)[:, None]}, list(range(12))
    for x, y in batches(pipeline(source, 5, True, load=load)):
        np.testing.assert_allclose(x["image"].mean(axis=(1, 2, 3)), y, atol=1e-5)
        np.testing.assert_array_equal(x["table"][:, 0], y)


X, Y = [[1, 2, 3], [], [4]], [[5], [6, 7], []]


@pytest.mark.parametrize(
    "source",
    [
        lambda: (X, Y),
        lambda: list(zip(X, Y, strict=True)),
        lambda: (np.array(X, object), [np.array(row, "uint8") for row in Y]),
        lambda: (tf.ragged.constant(X), tf.ragged.constant(Y)),
        lambda: tf.data.Dataset.from_tensor_slices((tf.ragged.constant(X), tf.ragged.constant(Y))),
    ],
)
def test_labels_are_padded_with_minus_one_and_inputs_with_zero(source):
    [(x, y)] = batches(pipeline(source(), 3, False))
    assert x.tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert y.tolist() == [[5, -1], [6, 7], [-1, -1]]


def test_weights_and_text_are_padded_with_nothing_and_pad_overrules():
    source = [["a", "b"], ["c"]], [[0.5, 0.5], [1]], [[1, 1], [1]]
    [(x, y, weights)] = batches(pipeline(source, 2, False))
    assert (x[1].tolist(), y[1].tolist(), weights[1].tolist()) == ([b"c", b""], [1, -1], [1, 0])
    [(x, y, weights)] = batches(pipeline(source, 2, False, pad=("_", -100)))
    assert (x[1].tolist(), y[1].tolist(), weights[1].tolist()) == ([b"c", b"_"], [1, -100], [1, 0])


@pytest.mark.parametrize("options", [{}, {"buckets": 2}, {"cache": True}])
def test_inputs_in_a_tuple_of_their_own_stay_inputs(options):
    [((first, second),)] = batches(pipeline(((X, Y),), 3, False, **options))
    assert (first.min(), second.min()) == (0, 0)


def test_rows_within_a_ragged_sample_are_padded_as_labels_too():
    tags = tf.ragged.constant([[[1, 2], [3]], [[4, 5]]], tf.uint8)
    [(_, y)] = batches(pipeline(tf.data.Dataset.from_tensor_slices(([0, 1], tags)), 2, False))
    assert y.tolist() == [[[1, 2], [3, -1]], [[4, 5], [-1, -1]]]


@pytest.mark.parametrize(
    "batched",
    [
        lambda rows: rows.batch(4),
        lambda rows: rows.batch(5, drop_remainder=True).map(lambda x, y: (x, y)).prefetch(1),
        lambda rows: rows.map(lambda x, y: x).padded_batch(4).cache().shuffle(3),
        lambda rows: rows.bucket_by_sequence_length(lambda x, y: 1, [2], [4, 4]),
        lambda rows: py_map(rows.batch(4), lambda x, y: (x, y)),
        lambda rows: pipeline(rows, 4, True),
    ],
)
def test_a_batched_source_is_refused(batched):
    source = batched(tf.data.Dataset.from_tensor_slices((np.ones((10, 2)), np.arange(10))))
    with pytest.raises(SafeLayersError, match=r"already batched.*unbatch"):
        pipeline(source, 2, False)
    assert sum(len(tf.nest.flatten(x)[0]) for x in pipeline(source.unbatch(), 3, False)) == 10


def test_only_rows_that_are_all_one_hot_are_padded_with_zeros(monkeypatch):
    def padding(labels, **options):
        dataset = pipeline(([[1], [1, 1], [1]], labels), 2, False, **options)
        return batches(dataset)[0][1][0, 1].tolist()

    start = [[[1, 0]], [[0, 1], [1, 0]]]
    assert padding([*start, [[0, 1]]]) == [0, 0]
    assert padding([[0], [1, 0], [1]], load=lambda x, y: (x, tf.one_hot(y, 2))) == [0, 0]
    assert padding([*start, [[0, 1]]], pad=(0, -1)) == [-1, -1]
    for other in [1, 1], [0, 0], [2, -1]:
        assert padding([*start, [other]]) == [-1, -1]
    monkeypatch.setattr("safelayers.data.one_hot._SURVEYED", 2)
    with pytest.raises(SafeLayersError, match=r"other rows in a later one.*pad=\(0, -1\)"):
        padding([*start, [[1, 1]]])


def test_load_may_make_one_sample_of_each_batch():
    windows = tf.data.Dataset.from_tensor_slices((np.arange(6), np.arange(6) * 2)).batch(3)
    [(x, y)] = batches(pipeline(windows, 2, False, lambda x, y: (x, y[-1])))
    assert (x.tolist(), y.tolist()) == ([[0, 1, 2], [3, 4, 5]], [4, 10])
    for load in (lambda x, y: (x + 1, y)), (lambda x, y: (tf.ensure_shape(x, ()), y)):
        with pytest.raises(SafeLayersError, match="already batched"):
            pipeline(windows, 2, False, load)


def test_windows_of_a_stream_are_samples():
    stream = tf.data.Dataset.range(6)
    for windows in (
        stream.batch(3, drop_remainder=True),
        stream.window(3).flat_map(lambda window: window.batch(3)),
        stream.window(3).map(lambda window: window.batch(3).get_single_element()),
    ):
        [(x, y)] = batches(pipeline(windows.map(lambda row: (row[:-1], row[1:])), 2, True))
        assert sorted(np.hstack([x, y]).tolist()) == [[0, 1, 1, 2], [3, 4, 4, 5]]


def test_a_list_of_inputs_and_a_list_of_records():
    a, b = np.arange(3), np.ones((3, 2))
    [((first, second), y)] = batches(pipeline(([a, b], a), 3, False))
    assert (first.tolist(), second.shape, y.tolist()) == ([0, 1, 2], (3, 2), [0, 1, 2])
    records = [{"x": [1], "label": [2, 3]}, {"label": [4], "x": [5, 6]}]
    [batch] = batches(pipeline(records, 2, False, pad={"x": 0, "label": -1}))
    assert (batch["x"].tolist(), batch["label"].tolist()) == ([[1, 0], [5, 6]], [[2, 3], [4, -1]])


@pytest.mark.parametrize("training", [False, True])
def test_buckets_bound_the_shapes_and_cut_nothing(training):
    rng = np.random.default_rng(0)
    lines = [np.full((4, rng.integers(5, 90)), i + 1) for i in range(150)]
    labels = [[i] * rng.integers(1, 12) for i in range(150)]
    dataset = pipeline((lines, labels), 8, training, buckets=3)
    epoch = batches(dataset)
    assert len(epoch) == len(dataset)
    shapes = {(x.shape, y.shape) for x, y in epoch + batches(dataset)}
    assert len({(x[1:], y[1:]) for x, y in shapes}) <= 3
    assert len(shapes) <= 6
    rows = [(line, label) for x, y in epoch for line, label in zip(x, y, strict=True)]
    order = [label[0] for _, label in rows]
    assert (sorted(order) if training else order) == list(range(150))
    for line, label in rows:
        assert (line > 0).sum() == lines[label[0]].size
        assert label[label >= 0].tolist() == labels[label[0]]
    if training:
        assert sum(line.size for line, _ in rows) < 1.4 * sum(line.size for line in lines)


def test_buckets_leave_room_for_an_augmentation_that_stretches():
    def stretch(x):
        return tf.pad(x, [[0, tf.random.uniform((), 0, 9, tf.int32)]])

    dataset = pipeline([[1] * n for n in range(1, 41)], 4, True, augment=stretch, buckets=2, seed=0)
    epochs = [batch for _ in range(5) for batch in batches(dataset)]
    assert len({batch.shape[1] for batch in epochs}) == 2
    assert sum(batch.sum() for batch in epochs) == 5 * sum(range(41))


@pytest.mark.parametrize("broken", [0, 7, 11])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_failing_load_names_its_sample_before_any_is_skipped(files, broken, as_dataset):
    files[broken].write_text("no image")
    source = tf.data.Dataset.from_tensor_slices(list(map(str, files))) if as_dataset else files
    seen = []
    with pytest.raises(SafeLayersError, match=rf"sample {broken} \(.*/{broken}.png'\): .*format"):
        seen.extend(
            round(float(x[0, 0, 0, 0])) for x in pipeline(source, 1, False, decode_and_resize)
        )
    assert seen == list(range(broken))
    with pytest.raises(SafeLayersError, match=f"sample {broken} "):
        batches(pipeline(source, 5, True, decode_and_resize))


def test_load_spans_windows_and_an_endless_source():
    assert flat(pipeline(np.arange(2500), 512, False, lambda n: -n)) == list(range(0, -2500, -1))
    endless = pipeline(tf.data.Dataset.range(3).repeat(), 4, False, lambda n: n + 1)
    assert flat(endless.take(2)) == [1, 2, 3, 1, 2, 3, 1, 2]


def test_images_of_unequal_size_are_not_padded_in_silence(files):
    for buckets in (None, 2):
        with pytest.raises(SafeLayersError, match=r"differ in shape.*20,? 8,? 3.*Resize"):
            batches(pipeline(files, 4, False, decode, buckets=buckets))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (
            lambda: pipeline(({"a": [1, 2, 3]}, [1, 2]), 2, True),
            r"\['a'\] has 3, source\[1\] has 2",
        ),
        (lambda: pipeline(([], []), 2, True), "empty"),
        (lambda: pipeline(tf.data.Dataset.range(3).filter(lambda n: n > 5), 2, True), "empty"),
        (lambda: pipeline([np.ones((2, 3)), np.ones((2, 4))], 2, True), r"\(2, 4\) in sample 1"),
        (lambda: pipeline([np.ones((2, 2, 3)), np.ones((2, 2))], 2, True), "one rank"),
        (lambda: pipeline(["a.png", None], 2, True), "Sample 1 of source is None"),
        (lambda: pipeline([[1], [[1], [2, 3]]], 2, True), "rectangular"),
        (lambda: pipeline(iter([1]), 2, True), "from_generator"),
        (lambda: pipeline(np.zeros(2, "datetime64[D]"), 2, True), "dense numbers or text"),
        (lambda: pipeline([1], 1, True, seed="a"), "seed='a'"),
        (lambda: pipeline({"a": X, "b": Y}, 2, True, pad={"c": 0}), r"pad\['c'\] suits no part"),
        (lambda: pipeline((X, Y), 2, True, pad=0.5), "whole number"),
        (lambda: pipeline([1], 1, True, cache="gs://bucket/cache"), "local"),
        (lambda: pipeline([1], 0, True), "batch_size=0"),
        (lambda: pipeline((np.ones((2, 4, 4, 1)),) * 2, 1, True, augment=[]), "which part"),
        (lambda: pipeline([1], 1, "no"), "training='no'"),
        (lambda: pipeline(["a.png"], 1, True, load=Image.open), "py_map"),
        (lambda: pipeline(tf.data.Dataset.range(3).repeat(), 1, True, cache=True), "without end"),
        (lambda: py_map([1], np.ones, shapes=(2,)), r"\(1,\), but \(2,\) is expected"),
        (lambda: py_map([1], lambda n: (n, n), shapes={"a": ()}), "in that structure"),
        (lambda: py_map([1], lambda n: None), "None, not an array"),
        (lambda: batches(py_map([1, 2], lambda n: np.ones((1,) * n))), "sample 1 .*shape"),
        (lambda: batches(py_map([1, 2], lambda n: [1, 0.5][n - 1])), "float32, but it was int32"),
        (lambda: py_map([1], lambda n: ([1, 2], [1]), many=True), "one row for each"),
        (lambda: split([1, 2], 20, 0), "fraction=20"),
        (lambda: split([1, 2], 0.5, None), "seed=None"),
        (lambda: split([np.ones(9), np.ones(9)], 0.5, 0), "pass a tuple"),
        (lambda: split([1], 0.5, 0), "at least 2"),
        (lambda: split(tf.data.Dataset.range(9).repeat(), 0.5, 0), "without end"),
        (lambda: split(tf.data.Dataset.range(99).shuffle(99).batch(3), 0.5, 0), "from one pass"),
    ],
)
def test_mistakes_are_named(run, message):
    with pytest.raises(SafeLayersError, match=message):
        run()


def test_py_map_keeps_dtype_and_rank_so_that_resize_works(files):
    def read(path, label):
        assert isinstance(path, str)
        return {"image": Image.open(path).copy(), "name": path.decode()}, label

    images = py_map((files, np.arange(12, dtype="int16")), read, ({"image": (None, None, 3)}, ()))
    assert images.element_spec == (
        {"image": tf.TensorSpec((None, None, 3), tf.uint8), "name": tf.TensorSpec((), tf.string)},
        tf.TensorSpec((), tf.int16),
    )
    resized = pipeline(images, 12, False, lambda x, y: tf.image.resize(x["image"], (4, 4)))
    np.testing.assert_allclose(batches(resized)[0].mean(axis=(1, 2, 3)), range(12), atol=1e-5)


def test_py_map_names_the_sample_on_which_the_function_fails(files):
    files[5].unlink()
    images = py_map(files, lambda path: np.asarray(Image.open(path).resize((4, 4))))
    with pytest.raises(SafeLayersError, match=r"sample 5 \(.*5.png'\): FileNotFoundError"):
        batches(pipeline(images, 4, True))


@pytest.mark.parametrize(
    "rows",
    [
        lambda n: (np.full((n, 2), n), np.arange(n)),
        lambda n: [(np.full(2, n), np.int64(i)) for i in range(n)],
    ],
)
def test_with_many_each_row_becomes_an_element(rows):
    dataset = py_map([0, 2, 0, 1], rows, shapes=((2,), ()), many=True)
    assert [(x.tolist(), y) for x, y in batches(dataset)] == [([2, 2], 0), ([2, 2], 1), ([1, 1], 0)]


def test_a_reshuffling_dataset_splits_into_the_same_disjoint_parts_on_every_pass():
    source = tf.data.Dataset.range(100).shuffle(100).map(lambda n: {"n": n, "text": "same"})
    rest, part = split(source, 0.2, seed=0)

    def ids(dataset):
        return sorted(element["n"] for element in batches(dataset))

    assert len(part) == len(ids(part)) == 20
    assert ids(part) == ids(part) == ids(split(source, 0.2, seed=0)[1])
    assert sorted(ids(rest) + ids(part)) == list(range(100))
    assert ids(part) != ids(split(source, 0.2, seed=1)[1])


def test_arrays_split_by_row_and_keep_their_types():
    source = {"n": np.arange(10), "row": [[n] * n for n in range(10)]}, tf.range(10)
    (rest, _), (part, y) = split(source, 0.3, seed=0)
    assert len(part["n"]) == 3
    assert sorted([*rest["n"], *part["n"]]) == list(range(10))
    assert [len(row) for row in part["row"]] == part["n"].tolist() == y.numpy().tolist()


def test_a_load_that_fails_after_py_map_names_the_row_of_the_source(files):
    files[7].write_text("no image")
    names = py_map(np.arange(12), lambda n: str(files[n]))
    with pytest.raises(SafeLayersError, match=r"`load` failed on sample 7 \(.*/7.png'\)"):
        batches(pipeline(names, 5, True, decode_and_resize))


def test_bucketed_results_of_py_map_have_a_known_number_of_steps():
    dataset = pipeline(py_map(np.arange(1, 41), np.ones), 8, True, buckets=2)
    assert len(dataset) == len(batches(dataset)) == 5


def test_a_file_cache_serves_only_the_samples_and_the_order_that_filled_it(tmp_path):
    def epoch(rows, training):
        return flat(pipeline(rows, 3, training, lambda n: -n, cache=tmp_path / "new" / "cache"))

    assert sorted(epoch(np.arange(8), True)) == list(range(-7, 1))
    assert epoch(np.arange(8), False) == list(range(0, -8, -1))
    assert epoch(np.arange(8, 16), False) == list(range(-8, -16, -1))


def test_buckets_bound_the_shapes_when_lengths_change_in_each_epoch():
    rows = [[1] * n for n in np.random.default_rng(0).integers(5, 60, 99)]

    def crop(x):
        return x[tf.random.uniform((), 0, 5, tf.int32) :]

    dataset = pipeline(rows, 8, True, augment=crop, buckets=3)
    epochs = [batches(dataset) for _ in range(10)]
    assert len({batch.shape for epoch in epochs for batch in epoch}) <= 6
    assert {sum(map(len, epoch)) for epoch in epochs} == {99}


def test_a_seed_repeats_the_shuffle_whatever_the_global_seed():
    orders = []
    for other in 1, 2:
        tf.random.set_seed(other)
        orders.append(flat(pipeline(np.arange(20), 4, True, seed=3)))
    assert orders[0] == orders[1]


IMAGES, ONE_HOT = np.arange(96.0).reshape(6, 4, 4), np.eye(4)[[0, 1, 2, 3, 0, 1]]


@pytest.mark.parametrize(
    "source",
    [tuple(zip(*zip(IMAGES, ONE_HOT, strict=True), strict=True)), [IMAGES, ONE_HOT]],
    ids=["unzipped", "listed"],
)
def test_columns_in_other_containers_are_read_by_row(source):
    np.testing.assert_equal(batches(pipeline(source, 6, False)), [(IMAGES, ONE_HOT)])
    for ours, plain in zip(split(source, 0.3, 0), split((IMAGES, ONE_HOT), 0.3, 0), strict=True):
        np.testing.assert_equal(tuple(map(np.array, ours)), plain)


def test_pairs_of_plain_numbers_are_samples_with_labels():
    np.testing.assert_equal(
        batches(pipeline([(1.5, 0), (2.5, 1)], 2, False)), [([1.5, 2.5], [0, 1])]
    )
    assert flat(pipeline([(1.5, 0), (2, 1)], 2, False)) == [[1.5, 0], [2, 1]]


@pytest.mark.parametrize("key", ["ner_tags", "y_true", "labels", "target_input_ids"])
@pytest.mark.parametrize("options", [{}, {"load": lambda x: x}, {"buckets": 2}])
def test_no_name_decides_the_padding_of_a_lone_dict(key, options):
    with pytest.raises(SafeLayersError, match=rf"pad=\{{'{key}': -1\}}"):
        batches(pipeline({"id": [0, 1], key: [[1, 2], [3]]}, 2, False, **options))


@pytest.mark.parametrize("buckets", [None, 2])
def test_a_lone_dict_that_needs_no_padding_needs_no_pad(buckets):
    source = py_map([1, 2], lambda n: {"a": np.full(3, n), "b": np.full(n, n)})
    [batch] = batches(pipeline(source, 2, False, buckets=buckets, pad={"b": 7}))
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[1] * 3, [2] * 3], [[1, 7], [2, 2]])


def test_an_empty_first_result_does_not_decide_the_dtype():
    texts = py_map(["", "ab", "c"], lambda text: (len(text), [ord(c) - 97 for c in text]))
    assert batches(pipeline(texts, 3, False))[0][1].tolist() == [[-1, -1], [0, 1], [2, -1]]


def test_with_many_rows_may_differ_in_length():
    def lines(text):
        return [[len(word) for word in line.split()] for line in text.split("/")]

    rows = batches(py_map(["a bb//ccc", "dddd"], lines, many=True))
    assert [row.tolist() for row in rows] == [[1, 2], [], [3], [4]]
    with pytest.raises(SafeLayersError, match="not every row"):
        py_map(["a bb/ccc"], lines, shapes=(2,), many=True)


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random(), OWN.random])
def test_a_draw_that_tracing_would_freeze_is_refused(draw):
    with pytest.raises(SafeLayersError, match="that one draw"):
        pipeline(np.zeros(3), 3, True, augment=lambda x: x + draw())


def test_a_failing_augment_after_load_names_its_sample(files):
    def crop(image):
        return tf.image.random_crop(image, (10, 8, 3))

    with pytest.raises(SafeLayersError, match=r"`augment` failed on sample 11 \(.*/11.png'\)"):
        batches(pipeline(files, 4, True, decode, crop))


def test_as_many_inputs_as_samples_stay_inputs():
    table = np.arange(25).reshape(5, 5)
    [(inputs, _)] = batches(pipeline((tuple(table), np.zeros(5)), 5, False))
    assert isinstance(inputs, tuple)
    np.testing.assert_equal(inputs, tuple(table))
