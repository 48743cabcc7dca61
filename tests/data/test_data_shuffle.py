"""Sorted sources far larger than the buffer, which is cut down to 128 samples here."""

import tempfile

import numpy as np
import pytest

from safelayers import SafeLayersError

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("tensorflow")]
COUNT = 3000
IDS = np.arange(COUNT)


@pytest.fixture(autouse=True)
def _small_buffer(tmp_path, monkeypatch):
    global tf, Dataset, pipeline, py_map
    import tensorflow as tf

    from safelayers.data import pipeline, py_map

    Dataset = tf.data.Dataset
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("safelayers.data.shuffling._BUFFER_BYTES", 0)


def generated(values=IDS):
    return Dataset.from_generator(lambda: iter(values), output_signature=tf.TensorSpec((), "int64"))


def lines():
    np.savetxt("ids", IDS, "%d")
    return tf.data.TextLineDataset("ids").map(lambda line: tf.strings.to_number(line, tf.int64))


SOURCES = {
    "slices": lambda: Dataset.from_tensor_slices(IDS),
    "maps": lambda: Dataset.from_tensor_slices(-IDS).map(tf.abs, 2).prefetch(1),
    "filter": lambda: Dataset.range(2 * COUNT).filter(lambda n: n < COUNT),
    "a small shuffle": lambda: Dataset.range(COUNT).shuffle(10).with_options(tf.data.Options()),
    "memory": lambda: generated().cache(),
    "concatenated": lambda: Dataset.range(300).concatenate(Dataset.range(300, COUNT)),
    "generator": generated,
    "zipped": lambda: Dataset.zip(lines(), Dataset.range(1).repeat()).map(tf.add),
    "file": lines,
    "py_map": lambda: py_map(py_map(IDS, lambda n: n), lambda n: n),
    "long runs": lambda: py_map(IDS[::300], lambda n: np.arange(n, n + 300), many=True),
}


def assert_mixed(batches):
    """As by a full shuffle: a batch of 32 then misses one of ten classes with the chance 0.9^32."""
    classes = np.mean([len(set(batch // 300)) for batch in batches[: COUNT // 32]])
    assert classes == pytest.approx(10 * (1 - 0.9**32), abs=0.2)
    assert sorted(np.concatenate(batches)[:COUNT]) == list(IDS)


@pytest.mark.parametrize(
    ("kind", "cache"), [*((kind, False) for kind in SOURCES), ("file", "folder"), ("file", True)]
)
def test_each_epoch_is_mixed_whole_and_anew(kind, cache):
    dataset = pipeline(SOURCES[kind](), 32, True, cache=cache, seed=0)
    next(iter(dataset))  # a pass that is given up
    first, second = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert_mixed(first)
    assert_mixed(second)
    assert first[0].tolist() != second[0].tolist()


@pytest.fixture
def temporary_files(monkeypatch):
    files, create = [], tempfile.TemporaryFile

    def recorded(*args, **kwargs):
        files.append(create(*args, **kwargs))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", recorded)
    return files


@pytest.mark.parametrize("source", [generated, lines])
def test_abandoned_iterators_leave_a_running_epoch_alone_and_keep_no_file(source, temporary_files):
    dataset = pipeline(source(), 4, True)
    epoch = iter(dataset)
    seen = [next(epoch)]
    for _ in range(6):
        next(iter(dataset))
        assert sum(not file.closed for file in temporary_files) <= 1
    assert sorted(np.concatenate([*seen, *epoch])) == list(IDS)
    assert len(temporary_files) >= 7
    assert all(file.closed for file in temporary_files)


def test_many_iterators_at_once_each_give_a_whole_epoch():
    dataset = pipeline(lines(), 10, True)
    steps = list(zip(*(iter(dataset) for _ in range(6)), strict=True))
    for epoch in zip(*steps, strict=True):
        assert sorted(np.concatenate(epoch)) == list(IDS)


def test_a_seed_repeats_the_order_of_a_stream():
    runs = [
        next(iter(pipeline(lines(), 32, True, seed=seed))).numpy().tolist() for seed in (0, 0, 1)
    ]
    assert runs[0] == runs[1] != runs[2]


def test_a_stream_is_read_anew_in_each_epoch():
    values = np.arange(200)
    dataset = pipeline(generated(values), 200, True)
    values += 1000
    assert sorted(next(iter(dataset))) == list(values)
    values += 1000
    assert sorted(next(iter(dataset))) == list(values)


def test_a_map_keeps_the_values_that_it_was_traced_with():
    dataset = Dataset.range(5)
    for step in 10, 100:
        dataset = dataset.map(lambda n: n + step)  # noqa: B023
    assert sorted(next(iter(pipeline(dataset, 5, True)))) == list(range(110, 115))


@pytest.mark.parametrize("source", [lambda: Dataset.range(COUNT), lines])
def test_an_endless_repeat_is_mixed_pass_by_pass(source):
    dataset = pipeline(source().repeat().map(tf.abs), 32, True, seed=0)
    assert_mixed(list(dataset.take(COUNT // 32 + 1).as_numpy_iterator()))


def test_what_cannot_be_mixed_is_refused_unless_it_is_said_to_be_mixed(monkeypatch):
    def balanced(part):
        return Dataset.sample_from_datasets([part.repeat(), part.repeat()])

    with pytest.raises(SafeLayersError, match=r"cannot shuffle.*repeat\(\) on the pipeline"):
        pipeline(balanced(Dataset.range(COUNT)), 32, True)
    with pytest.raises(SafeLayersError, match="cannot shuffle"):
        pipeline(Dataset.range(2).repeat().flat_map(lambda _: Dataset.range(COUNT)), 32, True)
    for part in Dataset.range(50), Dataset.range(COUNT).shuffle(COUNT):
        assert len(next(iter(pipeline(balanced(part), 32, True)))) == 32
    monkeypatch.setattr("safelayers.data.shuffling._MAX_DISK_BYTES", 1000)
    with pytest.raises(SafeLayersError, match=r"cannot shuffle.*cache=folder.*shuffle_buffer"):
        next(iter(pipeline(generated(), 32, True)))
    assert max(next(iter(pipeline(generated(), 32, True, shuffle_buffer=50)))) < 50 + 32
