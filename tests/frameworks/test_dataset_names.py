"""Each private name of `tf.data` that we stand on. A release that moves one fails here."""

import contextlib

import pytest

from safelayers.frameworks import dataset_steps as steps

pytestmark = [pytest.mark.needs_tensorflow, pytest.mark.only("torch")]


@pytest.fixture(autouse=True)
def _imports():
    global tf, Dataset, datasets, rows
    import tensorflow as tf

    from safelayers.frameworks import datasets

    Dataset = tf.data.Dataset
    rows = Dataset.range(4)


def test_the_kinds_that_we_tell_apart():
    made = {
        "AssertCardinality": rows.apply(tf.data.experimental.assert_cardinality(4)),
        "Batch": rows.batch(2),
        "Cache": rows.cache(),
        "Concatenate": rows.concatenate(rows),
        "DirectedInterleave": Dataset.choose_from_datasets([rows, rows], rows),
        "Filter": rows.filter(lambda x: True),
        "FlatMap": rows.flat_map(Dataset.range),
        "GroupByWindow": rows.group_by_window(abs, lambda _, group: group, 2),
        "Interleave": rows.interleave(Dataset.range),
        "Map": rows.map(abs),
        "Options": rows.with_options(tf.data.Options()),
        "ParallelMap": rows.map(abs, 2),
        "Prefetch": rows.prefetch(1),
        "Random": Dataset.random(),
        "Range": rows,
        "Rebatch": rows.batch(2).rebatch(1),
        "Repeat": rows.repeat(),
        "Shuffle": rows.shuffle(2),
        "Take": rows.take(1),
        "Tensor": Dataset.from_tensors(1),
        "TensorSlice": Dataset.from_tensor_slices([1]),
        "Unbatch": rows.batch(2).unbatch(),
        "Variant": tf.data.experimental.from_variant(
            tf.data.experimental.to_variant(rows), rows.element_spec
        ),
        "Window": rows.window(2),
        "Zip": Dataset.zip(rows, rows),
    }
    assert list(map(steps.kind, made.values())) == list(made)
    assert all(map(steps.is_dataset, made.values()))


def test_the_inputs_and_the_argument_of_a_step():
    first, second = Dataset.range(1), Dataset.range(2)
    chosen = Dataset.choose_from_datasets([first, second], rows, stop_on_empty_dataset=True)
    assert steps.inputs(chosen)[1:] == [first, second]
    assert steps.data_inputs(chosen) == [first, second]
    assert steps.argument(chosen) is True
    assert steps.argument(rows.cache("file")) == "file"
    for step in rows.map(abs, 3), rows.repeat(3), rows.shuffle(3):
        assert steps.argument(step) == 3
    assert steps.argument(Dataset.from_tensor_slices(([1], [2]))) == [1, 2]


def test_a_map_is_replayed_as_it_was_traced():
    factor, shift = 2, tf.Variable(1, dtype="int64")
    step = rows.map(lambda x: {"y": x * factor + shift})
    factor = 100
    assert datasets.as_traced(step)(tf.constant(3, "int64")) == {"y": 7}
    assert steps.functions(step)[0].variables[0] is shift


def test_the_python_function_behind_an_operation():
    def own(x=0):
        return x

    def tokens(dataset):
        ops = steps.functions(dataset)[0].graph.get_operations()
        return [op.get_attr("token").decode() for op in ops if "PyFunc" in op.type]

    for wrap in tf.numpy_function, tf.py_function:
        step = rows.map(lambda x, wrap=wrap: wrap(own, [x], tf.int64))
        assert [token in steps.python_functions() for token in tokens(step)] == [True]


def sign(x):
    return 1 if x > 0 else -1


def test_autograph_converts_a_function():
    assert list(rows.take(2).map(lambda x: datasets.converted(sign)(x))) == [-1, 1]


def test_an_iterator_releases_what_it_acquired_when_it_is_destroyed():
    released = tf.Variable(0, dtype="int64")
    repeated = datasets.repeat_while_open(lambda: tf.constant(7, "int64"), released.assign_add)
    iterator = iter(repeated)
    assert [next(iterator), next(iterator), released.numpy()] == [7, 7, 0]
    del iterator
    assert released.numpy() == 7


def test_an_operation_is_replaced():
    @tf.function(autograph=False)
    def run(x):
        with datasets.replacing_operations(lambda op: [x + 5] if op.type == "Neg" else None):
            inside = -x
        return inside, -x

    assert run(tf.constant(1)) == (6, -1)


def test_each_element_is_read_inside_the_scope():
    entered = []

    @contextlib.contextmanager
    def around():
        entered.append(True)
        yield

    iterator = iter(datasets.DatasetWithContext(rows, around))
    assert [next(iterator), next(iterator), len(entered)] == [0, 1, 2]
    assert isinstance(iterator, tf.data.Iterator)
