"""A cache is right, or it is rebuilt. Pure tf.data, so run in the least busy configuration."""

import argparse
import functools
import os
import runpy
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

from safelayers import SafeLayersError
from tests.support import keras

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("tf_keras")]
SCALE = 1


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


def served(source, load=None):
    return np.concatenate(list(pipeline(source, 3, False, load, cache="cache"))).tolist()


def inodes():
    return {path.name: path.stat().st_ino for path in Path("cache").iterdir()}


def reused(source, load=None):
    """Whether a second pipeline is served from the file that the first one wrote."""
    served(source(), load)
    held = [path.open("rb") for path in Path("cache").iterdir()]  # so that no inode is used again
    before = inodes()
    served(source(), load)
    for file in held:
        file.close()
    return bool(before) and inodes() == before


def number(path):
    return tf.strings.to_number(tf.io.read_file(path))


def read(path):
    return float(Path(path).read_text())


def test_the_halves_of_a_split_get_their_own_samples():
    for part in split(tf.data.Dataset.range(20).map(lambda n: 2 * n), 0.5, seed=0):
        assert served(part) == list(part.as_numpy_iterator())


def test_record_files_are_told_apart_and_may_be_rewritten():
    for name, records in ("a", [b"1", b"2"]), ("b", [b"3", b"4"]), ("a", [b"5", b"6"]):
        with tf.io.TFRecordWriter(name) as writer:
            for record in records:
                writer.write(record)
        assert served(tf.data.TFRecordDataset(name)) == records
    assert reused(lambda: tf.data.TFRecordDataset("a"))


def branching(n):
    if n > 1:
        return number(tf.strings.format("data/{}.txt", n))
    return tf.cast(n, tf.float32)


def generated():
    return tf.data.Dataset.from_generator(
        lambda: map(read, sorted(Path("data").glob("*.txt"))), output_signature=tf.TensorSpec(())
    )


READERS = {
    "names": (lambda: NAMES, number),
    "computed names": (lambda: range(4), branching),
    "a dataset's map": (lambda: tf.data.Dataset.from_tensor_slices(NAMES).map(number), None),
    "lines": (lambda: tf.data.TextLineDataset(NAMES), lambda line: tf.strings.to_number(line)),
    "interleaved": (
        lambda: tf.data.Dataset.from_tensor_slices(NAMES).interleave(tf.data.TextLineDataset, 2),
        lambda line: tf.strings.to_number(line),
    ),
    "py_map": (lambda: py_map(range(4), lambda n: float(np.loadtxt(f"data/{n}.txt"))), None),
    "py_map, then map": (lambda: py_map(NAMES, read).map(tf.abs), None),
    "numpy_function": (
        lambda: NAMES,
        lambda path: tf.numpy_function(lambda p: read(p.decode()), [path], tf.float64),
    ),
    "generator": (generated, None),
}


@pytest.mark.parametrize("kind", READERS)
def test_it_is_reused_until_a_file_changes_even_with_the_same_size_and_time(kind):
    source, load = READERS[kind]
    assert reused(source, load)
    old = os.stat(NAMES[3])
    Path(NAMES[3]).write_text("7")
    os.utime(NAMES[3], ns=(old.st_atime_ns, old.st_mtime_ns))
    assert served(source(), load) == [0, 1, 2, 7]
    assert len(inodes()) == 1


def test_old_files_are_judged_by_their_stamps(monkeypatch):
    monkeypatch.setattr("safelayers.data.files_read._SETTLED_NS", -(10**9))
    assert reused(lambda: NAMES, number)
    Path(NAMES[3]).write_text("17")
    assert served(NAMES, number) == [0, 1, 2, 17]
    Path(NAMES[2]).unlink()
    with pytest.raises(SafeLayersError, match="sample 2"):
        served(NAMES, number)


def test_files_listed_in_a_random_order_are_reused_but_a_random_subset_is_not():
    tf.random.set_seed(None)
    assert not reused(lambda: tf.data.Dataset.list_files("data/*").take(2), number)
    assert reused(lambda: tf.data.Dataset.list_files("data/*"), number)


def test_a_new_file_in_a_listed_folder_is_seen():
    served(generated())
    Path("data/4.txt").write_text("4")
    assert served(generated()) == [0, 1, 2, 3, 4]


def scaled(n):
    return n * SCALE


def by_global(k):
    globals()["SCALE"] = k
    return lambda n: scaled(n)


def by_module(k):
    module = types.ModuleType("settings")
    module.scale = k
    return lambda n: n * module.scale


def by_arguments(k):
    arguments = argparse.Namespace(scale=k)
    return lambda n: n * arguments.scale


def by_class(k):
    class Scaler:
        scale = k

        def __call__(self, n):
            return n * self.scale

    return Scaler()


def by_default(k):
    return lambda n, scale=k: n * scale


def by_array(k):
    table = np.arange(4) * k
    return lambda n: n * table[1]


CHANGES = [
    lambda k: lambda n: n * k,
    lambda k: (lambda n: n * 2) if k == 2 else (lambda n: n * 3),
    lambda k: functools.partial(lambda scale, n: n * scale, k),
    by_global,
    by_module,
    by_arguments,
    by_class,
    by_default,
    by_array,
]


# The first sample is 0 in each, so that only the digest can tell.
@pytest.mark.parametrize("make", CHANGES)
@pytest.mark.parametrize("in_python", [False, True])
def test_a_changed_function_gives_the_new_samples(make, in_python):
    def arguments(k):
        return (
            (lambda: py_map(range(4), make(k)), None) if in_python else (lambda: range(4), make(k))
        )

    assert reused(*arguments(2))
    source, load = arguments(3)
    assert served(source(), load) == [0, 3, 6, 9]


def test_keras_helpers_for_arrays_are_reused_and_told_apart():
    def prepared(network):
        def prepare(n):
            return network.preprocess_input(255 * keras.utils.to_categorical(n, 3))

        return py_map(range(3), prepare)

    assert reused(lambda: prepared(keras.applications.mobilenet_v2))
    assert served(prepared(keras.applications.mobilenet_v2)) == (2 * np.eye(3) - 1).tolist()
    assert served(prepared(keras.applications.efficientnet)) == (255 * np.eye(3)).tolist()


def test_variables_and_tables_that_load_reads_count():
    scale = tf.Variable(1)
    for k, values in (1, [0, 1]), (2, [0, 1]), (2, [0, 5]):
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], values), 9
        )
        scale.assign(k)
        assert served(["a", "b"], lambda x, t=table: t.lookup(x) * scale) == [0, k * values[1]]
    assert len(inodes()) == 3


def test_texts_that_join_alike_are_told_apart():
    for texts in [b"x", b"a\0", b"b"], [b"x", b"a", b"\0b"]:
        assert served(texts) == texts


@pytest.mark.parametrize(
    ("source", "load"),
    [
        (lambda: py_map(range(4), lambda n: n * time.time()), None),
        (lambda: py_map(NAMES, os.path.exists), None),
        (lambda: py_map(NAMES, lambda name: Path(name).is_file()), None),
        (lambda: py_map(range(4), lambda n: shutil.disk_usage(".").free), None),
        (lambda: py_map(NAMES, functools.cache(read)), None),
        (lambda: py_map(NAMES, lambda name: tf.io.read_file(name).numpy()), None),
        (lambda: py_map(range(4), lambda n: np.random.default_rng().random()), None),
        (lambda: range(4), lambda n: tf.timestamp()),
        (lambda: range(4), lambda n: tf.size(tf.io.matching_files("data/*"))),
    ],
)
def test_what_cannot_be_established_is_not_reused(source, load):
    assert not reused(source, load)


def test_such_a_cache_says_why_and_still_spares_the_work_within_the_run(caplog):
    dataset = pipeline(py_map(range(4), lambda n: time.time_ns()), 4, False, cache="cache")
    assert list(next(iter(dataset))) == list(next(iter(dataset)))
    assert "it uses time.time_ns" in caplog.text


def test_a_failed_pass_leaves_nothing_and_a_damaged_file_is_rebuilt():
    Path(NAMES[2]).write_text("x")
    with pytest.raises(SafeLayersError, match="sample 2"):
        served(NAMES, number)
    assert not inodes()
    Path(NAMES[2]).write_text("2")
    next(iter(pipeline(NAMES, 1, True, number, cache="cache")))
    [file] = Path("cache").iterdir()
    for size in file.stat().st_size - 1, 25, 0:
        assert served(NAMES, number) == [0, 1, 2, 3]
        os.truncate(file, size)


def test_stale_files_are_bounded_and_only_ours_are_deleted(monkeypatch):
    monkeypatch.setattr("safelayers.data.cache_files._MOST_A_FOLDER", 5)
    Path("cache").mkdir()
    theirs = {"notes.txt", f"safelayers-{'0' * 16}-{'0' * 32}.cache", "cache-training-01.index"}
    for name in theirs:
        Path("cache", name).write_text("mine")
    early = pipeline(range(4), 4, False, lambda n: n + 100, cache="cache")
    for k in range(4):
        served(range(4), lambda n, k=k: n * k)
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
batches = pipeline(dataset, 8, True, load, cache="cache")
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
    assert len(Path("calls").read_text()) <= 2  # py_map's first look, and the cache's
