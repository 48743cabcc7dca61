"""On torch an update is made void, or is undone from one copy of all the variables."""

from unittest import mock

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, Guard, SafeModel
from safelayers.frameworks import native
from tests.guarding.test_faults import message_of, state
from tests.models.test_safe_model import Stack
from tests.references import ids, normal
from tests.support import close, keras, ops, to_numpy

pytestmark = pytest.mark.only("torch")
layers, optimizers = keras.layers, keras.optimizers
X, Y = normal(16, 3), ids(3, 16)
IN_ORDER = {"batch_size": 4, "shuffle": False, "verbose": 0}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
VOIDED = {
    "adam": lambda: optimizers.Adam(0.1, epsilon=1e-2),
    "amsgrad": lambda: optimizers.Adam(0.1, 0.5, 0.6, amsgrad=True, global_clipnorm=0.1),
    "adamw": lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.1, 9), 0.3),
    "sgd": lambda: optimizers.SGD(0.1, weight_decay=0.2, clipvalue=0.1),
    "momentum": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9), 0.9),
    "nesterov": lambda: optimizers.SGD(0.1, 0.9, nesterov=True),
}
COPIED = {
    "rmsprop": lambda: optimizers.RMSprop(0.1),
    "lion": lambda: optimizers.Lion(0.1),
    "averaged": lambda: optimizers.Adam(0.1, use_ema=True),
}


def network(optimizer, cls=SafeModel, depth=1, loss=LOSS, **options):
    x = inputs = keras.Input((3,))
    for _ in range(depth):
        x = layers.Dense(4, "tanh")(x)
    model = cls(inputs, layers.Dense(3)(x))
    model.set_weights([normal(*w.shape, seed=n) for n, w in enumerate(model.get_weights())])
    model.compile(optimizer, loss, **options)
    return model


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the variables that the guard has copied."""
    sizes, copies = [], native.copies

    def noting(variables):
        sizes.extend(np.prod(v.shape, dtype=int) for v in variables)
        return copies(variables)

    monkeypatch.setattr(native, "copies", noting)
    return sizes


@pytest.mark.parametrize("name", VOIDED | COPIED)
def test_updates_equal_those_of_keras_and_a_fault_changes_nothing(name, copied):
    make = (VOIDED | COPIED)[name]
    stock, model = network(make(), keras.Model), network(make())
    for each in stock, model:
        each.fit(X, Y, epochs=2, **IN_ORDER)
    for ours, expected in zip(state(model), state(stock), strict=True):
        close(ours, expected)
    assert (max(copied) == 1) == (name in VOIDED)
    before = state(model)
    assert "hold nan" in message_of(model.fit, np.where(X[0] == X, np.nan, X), Y, **IN_ORDER)
    np.testing.assert_equal(state(model), before)


def test_a_skipped_step_is_void_and_the_next_is_not():
    stock, model, x = network("adam", keras.Model), network("adam"), X.copy()
    x[5] = np.nan
    model.fit(x, Y, callbacks=[Guard(max_skips=1)], **IN_ORDER)
    stock.fit(np.delete(X, range(4, 8), 0), np.delete(Y, range(4, 8)), **IN_ORDER)
    for ours, expected in zip(state(model), state(stock), strict=True):
        close(ours, expected, 1e-6)


def test_a_fault_that_only_a_metric_finds_voids_the_update():
    model = network("adam", loss=lambda y, z: ops.mean(z, -1), metrics=[AutoAccuracy()])
    model.fit(X, Y, **IN_ORDER)
    before = state(model)
    assert "label 7" in message_of(model.fit, X, 0 * Y + 7, **IN_ORDER)
    np.testing.assert_equal(state(model), before)


def test_a_metric_of_ones_own_sees_the_new_weights_as_in_keras():
    def logged(cls):
        model = network(optimizers.SGD(1.0), cls, metrics=[lambda *_: model.weights[-1][0] + 0])
        return model.train_on_batch(X, Y)

    close(logged(SafeModel), logged(keras.Model))


def test_a_weight_that_is_not_contiguous():
    stock, model = network("adam", keras.Model), network("adam")
    kernel = model.weights[0].value
    kernel.data = kernel.data.T.contiguous().T
    for each in stock, model:
        each.fit(X, Y, **IN_ORDER)
    close(model.get_weights()[0], stock.get_weights()[0], 1e-6)


@pytest.mark.parametrize("stop", [False, True])
def test_copies_of_any_dtype_are_put_back_exactly(stop):
    floats = np.array([np.nan, -np.inf, 1e-7, -0.0, 3.0])
    dtypes = "float16", "bfloat16", "float32", "float64"
    olds = [
        *(ops.cast(floats, x) for x in dtypes),
        ops.array([True] * 5),
        ops.array([-(2**31)] * 5),
    ]
    news = [ops.flip(x) for x in olds[:4]] + [ops.array([False] * 5), ops.array([2**31 - 1] * 5)]
    variables = [keras.Variable(x.clone(), dtype=x.dtype, trainable=False) for x in olds]
    before = native.copies(variables)
    for variable, value in zip(variables, news, strict=True):
        variable.assign(value)
    native.rollback_if(ops.array(stop), variables, before)
    for variable, expected in zip(variables, olds if stop else news, strict=True):
        np.testing.assert_equal(to_numpy(variable.value.double()), to_numpy(expected.double()))


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_the_guard_adds_no_operation_for_each_layer(optimizer):
    from benchmarks.fit import operations_of_a_step

    def extra(depth):
        ours = network(optimizer, SafeModel, depth, AutoCrossentropy(), metrics=[AutoAccuracy()])
        stock = network(optimizer, keras.Model, depth, metrics=["accuracy"])
        return [operations_of_a_step(model, X, Y) for model in (ours, stock)]

    (few, few_stock), (many, many_stock) = extra(1), extra(50)
    assert many - many_stock <= few - few_stock
    assert many <= 1.25 * many_stock


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_a_fault_leaves_tied_weights_as_they_were(optimizer):
    import torch

    first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    second.weight = first.weight
    model = Stack(*map(layers.TorchModuleWrapper, (first, second)))
    model.compile(optimizer, LOSS)
    model.fit(X, Y, **IN_ORDER)
    before = state(model)
    assert "hold nan" in message_of(model.fit, np.nan * X, Y, **IN_ORDER)
    np.testing.assert_equal(state(model), before)


def test_to_run_out_of_memory_in_the_update_changes_nothing(monkeypatch):
    model = network(VOIDED["sgd"]())
    model.fit(X, Y, **IN_ORDER)
    before = state(model)
    monkeypatch.setattr("torch._foreach_mul", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        model.fit(X, Y, **IN_ORDER)
    np.testing.assert_equal(state(model), before)
