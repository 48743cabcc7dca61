"""Pipelines that nobody listed: sources, containers, dtypes and options, drawn from a seed."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel
from tests.support import XLA, close, keras, once, spread

pytestmark = pytest.mark.needs_tensorflow
FORMS = ["int32", "int64", "uint8", "float32", "float64", "bool", "one-hot", "bool one-hot"]


class Case:
    """Sample i is a row of i + 1 and a row of labels of its length."""

    def __init__(self, seed, tmp_path):
        self.rng = rng = np.random.default_rng(seed)
        count, self.form = rng.integers(1, 14), FORMS[seed % len(FORMS)]
        lengths = rng.integers(1, 6, count) if rng.random() < 0.8 else np.full(count, 3)
        self.x = [np.full(n, i + 1, "int32") for i, n in enumerate(lengths)]
        self.ids = [rng.integers(0, 2, n) for n in lengths]
        if "one-hot" in self.form:
            self.y = [
                np.eye(2, dtype="bool" if "bool" in self.form else "float32")[y] for y in self.ids
            ]
        else:
            self.y = [y.astype(self.form) for y in self.ids]
        self.options = {
            "batch_size": rng.integers(1, 6),
            "buckets": self.pick(None, None, 1, 3),
            "cache": self.pick(False, False, True, tmp_path),
            "load": self.pick(None, lambda *sample: sample if len(sample) > 1 else sample[0]),
            "seed": self.pick(None, 0),
        }

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def source(self, pack):
        import tensorflow as tf

        from safelayers.data import py_map

        x, y = self.x, self.y
        records = [pack(*pair) for pair in zip(x, y, strict=True)]
        ragged = pack(
            *(tf.RaggedTensor.from_row_lengths(np.concatenate(c), [*map(len, c)]) for c in (x, y))
        )
        spec = pack(*(tf.TensorSpec((None, *c[0].shape[1:]), c[0].dtype) for c in (x, y)))
        return self.pick(
            lambda: pack(x, y),
            lambda: pack(*([row.tolist() for row in column] for column in (x, y))),
            lambda: records,
            lambda: ragged,
            lambda: tf.data.Dataset.from_tensor_slices(ragged),
            lambda: tf.data.Dataset.from_tensor_slices(ragged).map(
                lambda *s: s if len(s) > 1 else s[0]
            ),
            lambda: tf.data.Dataset.from_generator(lambda: iter(records), output_signature=spec),
            lambda: py_map(range(len(x)), lambda i: records[i]),
        )()


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("seed", range(32))
def test_each_epoch_has_every_sample_once_with_its_own_labels(seed, tmp_path):
    from safelayers.data import pipeline

    case = Case(seed, tmp_path)
    pack, unpack, pad = case.pick(
        (lambda x, y: (x, y), lambda batch: batch, None),
        (lambda x, y: ({"a": x}, {"b": y}), lambda batch: (batch[0]["a"], batch[1]["b"]), None),
        (
            lambda x, y: {"labels": x, "a": y},
            lambda b: (b["labels"], b["a"]),
            {"labels": 0, "a": -1},
        ),
    )
    training = case.pick(False, True, True)
    dataset = pipeline(case.source(pack), training=training, pad=pad, **case.options)
    for _ in range(2):
        order = []
        for batch in dataset.as_numpy_iterator():
            for x, y in zip(*unpack(batch), strict=True):
                order.append(i := x[0] - 1)
                length = len(case.x[i])
                np.testing.assert_array_equal(x, np.pad(case.x[i], (0, len(x) - length)))
                np.testing.assert_array_equal(y[:length], case.y[i])
                assert (y[length:] == (0 if "one-hot" in case.form and not pad else -1)).all()
        assert (sorted(order) if training else order) == list(range(len(case.x)))


@spread
@pytest.mark.filterwarnings("ignore:Your input ran out")  # Keras 3.12, on any generator
@pytest.mark.parametrize(
    "seed", [100, 101, 102, *(pytest.param(n, marks=once) for n in range(103, 108))]
)
def test_evaluate_gives_the_mean_over_the_samples_taken_alone(seed, tmp_path):
    """Keras weighs a batch's loss by its rows, so each row's steps are added up, not averaged."""
    from safelayers.data import pipeline

    case = Case(seed, tmp_path)
    tokens = keras.Input((None,), dtype="int32")
    model = SafeModel(tokens, keras.layers.Embedding(15, 2)(tokens))
    table = case.rng.normal(size=(15, 2))
    model.set_weights([table])
    loss = AutoCrossentropy(ignore_class=-1, from_logits=True, reduction="sum")
    model.compile("sgd", loss, metrics=[AutoAccuracy(ignore_class=-1)], jit_compile=XLA)
    size = max(n for n in range(1, case.options["batch_size"] + 1) if len(case.x) % n == 0)
    options = {**case.options, "batch_size": size, "buckets": 1}
    dataset = pipeline(case.source(lambda x, y: (x, y)), training=False, **options)
    pairs = list(zip(case.x, case.ids, strict=True))
    alone = [(np.logaddexp(*table[x].T) - table[x, y]).sum() for x, y in pairs]
    right = np.concatenate([table[x].argmax(1) == y for x, y in pairs])
    close(model.evaluate(dataset, verbose=0), [size * np.mean(alone), right.mean()])
