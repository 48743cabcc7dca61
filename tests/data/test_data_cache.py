"""A cache is right, or it is rebuilt. Pure tf.data, so run in the least busy configuration."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from safelayers import SafeLayersError

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("tf_keras")]


@pytest.fixture(autouse=True)
def _imports(tmp_path, monkeypatch):
    global tf, pipeline, py_map, split
    import tensorflow as tf

    from safelayers.data import pipeline, py_map, split

    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for i in range(4):
        Path(f"data/{i}.txt").write_text(str(i))


NAMES = [f"data/{i}.txt" for i in range(4)]


def served(source, load=None, key="v1", training=False):
    batches = pipeline(source, 3, training, load, cache="cache", cache_key=key)
    return np.concatenate(list(batches)).tolist()


def inodes():
    return {path.name: path.stat().st_ino for path in Path("cache").iterdir()}


def reused(source, load=None, **options):
    """Whether a second pipeline is served from the file that the first one wrote."""
    served(source(), load, **options)
    held = [path.open("rb") for path in Path("cache").iterdir()]  # so that no inode is used again
    before = inodes()
    served(source(), load, **options)
    for file in held:
        file.close()
    return bool(before) and inodes() == before


def number(path):
    return tf.strings.to_number(tf.io.read_file(path))


def read(path):
    return float(Path(path).read_text())


def test_the_key_stands_for_load_and_for_the_function_of_a_py_map():
    for make in (
        lambda k, key: served(range(4), lambda n: n * k, key),
        lambda k, key: served(py_map(range(4), lambda n: n * k), None, f"py_map {key}"),
    ):
        assert make(2, "v1") == [0, 2, 4, 6]
        assert make(3, "v1") == [0, 2, 4, 6]
        assert make(3, "v2") == [0, 3, 6, 9]


def test_with_no_key_the_folder_is_filled_anew_and_keeps_nothing():
    for k in 2, 3:
        assert served(range(4), lambda n, k=k: n * k, None) == [0, k, 2 * k, 3 * k]
    assert not inodes()
    dataset = pipeline(NAMES, 4, False, number, cache="cache")
    Path(NAMES[3]).unlink()
    assert next(iter(dataset)).numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"cache": "cache", "cache_key": key}, "Pass a name") for key in ("", 1, True, b"v1")),
        *(({"cache": cache, "cache_key": "v1"}, "only a folder") for cache in (True, False, "")),
    ],
)
def test_a_key_is_a_name_and_needs_a_folder(options, message):
    with pytest.raises(SafeLayersError, match=message):
        pipeline([1], 1, False, **options)


def test_samples_of_another_spec_are_not_served():
    assert served(range(2), lambda n: n) == [0, 1]
    assert served(range(2), lambda n: tf.cast(n, tf.float32) / 2) == [0, 0.5]
    assert served(range(2), lambda n: tf.stack([n, n])) == [[0, 0], [1, 1]]


def generated(values):
    spec = tf.TensorSpec.from_tensor(tf.constant(values[0]))
    return tf.data.Dataset.from_generator(lambda: iter(values), output_signature=spec)


def frame(**columns):
    return pytest.importorskip("pandas").DataFrame(columns)


def records(values):
    with tf.io.TFRecordWriter("records") as writer:
        for value in values:
            writer.write(str(value))
    return tf.data.TFRecordDataset("records").map(lambda x: tf.strings.to_number(x, tf.int32))


VALUES = {
    "array": np.array,
    "uneven rows": lambda values: [[x] + [0] * i for i, x in enumerate(values)],
    "frame": lambda values: frame(x=values),
    "py_map": lambda values: py_map(values, lambda n: n),
    "a dataset's map": lambda values: tf.data.Dataset.range(3).map(lambda i: tf.gather(values, i)),
    "ragged": lambda values: tf.data.Dataset.from_tensors(
        tf.ragged.constant([[[x]] for x in values])
    ).unbatch(),
    "generator": generated,
    "py_map of a generator": lambda values: py_map(generated(values), lambda n: n),
    "record file": records,
}


@pytest.mark.parametrize("kind", VALUES)
def test_it_is_reused_until_a_value_or_the_order_changes(kind):
    def load(x):
        return tf.reduce_sum(x)

    assert reused(lambda: VALUES[kind]([1, 2, 3]), load)
    for values in [1, 2, 4], [1, 4, 2]:
        assert served(VALUES[kind](values), load) == values


def test_the_halves_of_a_split_get_their_own_samples():
    for part in split(tf.data.Dataset.range(20).map(lambda n: 2 * n), 0.5, seed=0):
        assert served(part, lambda n: -n) == [-n for n in part.as_numpy_iterator()]


FILES = {
    "str": (lambda: NAMES, number),
    "Path": (lambda: list(map(Path, NAMES)), number),
    "bytes": (lambda: [name.encode() for name in NAMES], number),
    "array": (lambda: np.array(NAMES), number),
    "frame": (lambda: frame(path=NAMES, y=range(4)), lambda row: number(row["path"])),
    "uneven rows": (lambda: [[x] * (i + 1) for i, x in enumerate(NAMES)], lambda x: number(x[0])),
    "list_files": (lambda: tf.data.Dataset.list_files("data/*", shuffle=False), number),
    "generator": (lambda: generated(NAMES), number),
    "py_map": (lambda: py_map(NAMES, read), None),
    "names from py_map": (lambda: py_map(range(4), lambda n: NAMES[n]), number),
    "two py_maps": (lambda: py_map(py_map(range(4), lambda n: NAMES[n]), read), None),
    "many": (lambda: py_map(generated(NAMES), lambda name: [read(name)], many=True), None),
}


@pytest.mark.parametrize("kind", FILES)
def test_it_is_reused_until_a_file_changes_even_with_the_same_size_and_time(kind):
    source, load = FILES[kind]
    assert reused(source, load)
    old = os.stat(NAMES[3])
    Path(NAMES[3]).write_text("7")
    os.utime(NAMES[3], ns=(old.st_atime_ns, old.st_mtime_ns))
    assert served(source(), load) == [0, 1, 2, 7]
    assert len(inodes()) == 1


def test_a_file_that_is_gone_is_missed():
    served(NAMES, number)
    Path(NAMES[2]).unlink()
    with pytest.raises(SafeLayersError, match="sample 2"):
        served(NAMES, number)


def test_the_files_in_a_named_folder_count():
    def source():
        return py_map(["data"], lambda folder: sum(map(read, Path(folder).iterdir())))

    assert reused(source)
    for name, total in ("data/3.txt", 13), ("data/4.txt", 23):
        Path(name).write_text("10")
        assert served(source()) == [total]


def test_files_listed_in_a_random_order_are_reused_in_training():
    tf.random.set_seed(None)
    assert reused(lambda: tf.data.Dataset.list_files("data/*"), number, training=True)


def test_a_source_that_differs_in_each_pass_is_stored_under_the_values_that_were_loaded():
    passes = []

    def values():
        passes.append(len(passes))
        return iter([passes[-1]] * 2)

    spec = tf.TensorSpec((), tf.int32)
    served(tf.data.Dataset.from_generator(values, output_signature=spec), lambda n: -n)
    for n in passes:
        assert served(generated([n, n]), lambda n: -n) == [-n, -n]


def test_a_random_subset_is_reused_only_if_it_is_the_same():
    def subset(seed):
        return tf.data.Dataset.range(1000).shuffle(1000, seed).take(5)

    tf.random.set_seed(None)
    assert reused(lambda: subset(1), lambda n: -n)
    assert served(subset(1), lambda n: -n) != served(subset(2), lambda n: -n)
    assert served(subset(None), lambda n: -n) != served(subset(None), lambda n: -n)


def test_texts_that_join_alike_are_told_apart():
    for texts in [b"x", b"a\0", b"b"], [b"x", b"a", b"\0b"]:
        assert served(texts) == texts


@pytest.mark.parametrize(
    ("source", "load", "reason"),
    [
        (lambda: ["store://bucket/a.png"], lambda x: tf.strings.length(x), "no local file"),
        (lambda: tf.data.Dataset.from_tensor_slices(NAMES).map(number), None, "into `load`"),
    ],
)
def test_a_cache_that_cannot_be_reused_says_why(source, load, reason, caplog):
    assert not reused(source, load)
    assert reason in caplog.text


def test_a_failed_pass_leaves_nothing_and_a_damaged_file_is_rebuilt():
    Path(NAMES[2]).write_text("x")
    with pytest.raises(SafeLayersError, match="sample 2"):
        served(NAMES, number)
    assert not inodes()
    Path(NAMES[2]).write_text("2")
    next(iter(pipeline(NAMES, 1, True, number, cache="cache", cache_key="v1")))
    [file] = Path("cache").iterdir()
    for size in file.stat().st_size - 1, 25, 0:
        assert served(NAMES, number) == [0, 1, 2, 3]
        os.truncate(file, size)


def test_stale_files_are_bounded_and_only_ours_are_deleted(monkeypatch):
    monkeypatch.setattr("safelayers.data.cache_files._MAX_FILES_PER_FOLDER", 5)
    Path("cache").mkdir()
    theirs = {"notes.txt", f"safelayers-{'0' * 16}-{'0' * 32}.cache", "cache-training-01.index"}
    for name in theirs:
        Path("cache", name).write_text("mine")
    early = pipeline(range(4), 4, False, lambda n: n + 100, cache="cache", cache_key="early")
    for k in range(4):
        served(range(4), lambda n, k=k: n * k, f"v{k}")
    assert len(inodes().keys() - theirs) == 3
    for k in range(4):
        served([k])
    assert len(inodes().keys() - theirs) == 5
    assert theirs <= inodes().keys()
    assert next(iter(early)).numpy().tolist() == [100, 101, 102, 103]


PROGRAM = """
import numpy as np, tensorflow as tf
from PIL import Image
from safelayers.data import pipeline, py_map

WORDS = {"one", "two", "three", "four"}
table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list("abcdef"), range(6)), 9)

def read(name):
    with open("calls", "a") as log:
        log.write(".")
    with Image.open(name) as file:
        return np.asarray(file)[0, 0] + len(WORDS)

dataset = py_map([f"{i}.png" for i in range(40)], read)
load = lambda x: tf.cast(x, tf.int32) + table.lookup(tf.constant("b"))
batches = pipeline(dataset, 8, True, load, cache="cache", cache_key="v1")
assert sorted(np.concatenate(list(batches))) == [*range(5, 45)]
"""


def test_two_processes_share_a_folder_and_a_third_reuses_it():
    from PIL import Image

    for i in range(40):
        Image.new("L", (2, 2), i).save(f"{i}.png")
    Path("program.py").write_text(PROGRAM)
    root = str(Path(__file__).parents[2])
    environment = {**os.environ, "PYTHONPATH": root, "TF_USE_LEGACY_KERAS": "0"}

    def start():
        return subprocess.Popen([sys.executable, "program.py"], env=environment)

    assert [process.wait() for process in [start(), start()]] == [0, 0]
    assert len(inodes()) == 1
    Path("calls").unlink()
    runpy.run_path("program.py", run_name="__main__")  # this process is the third
    assert len(Path("calls").read_text()) == 1  # py_map looks at the first sample
