"""What is particular to torch: a step that never waits for the device, and `torch.compile`."""

import contextlib
import itertools
from collections import Counter

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, Guard, SafeModel
from tests.guarding.test_faults import message_of, state
from tests.models.test_flags import Flag, Plain, seen
from tests.models.test_safe_model import Stack, unit
from tests.references import ids, normal
from tests.support import KERAS, close, keras, ops, to_numpy

pytestmark = pytest.mark.only("torch")
layers = keras.layers


@contextlib.contextmanager
def reads_listed():
    """The operations by which the host gets to know a value, or a size that depends on values."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    reads = []

    class InPython(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend({func.__name__} & {"numpy", "tolist", "cpu", "__array__"})
            return func(*args, **(kwargs or {}))

    class InKernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            waits = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
            reads.extend([str(func)] * any(tag in func.tags for tag in waits))
            return func(*args, **(kwargs or {}))

    with InPython(), InKernels():
        yield reads


def reads_in_a_step(model, *data, guard=True, **options):
    """Of a step in the middle of `fit`, between two looks at the record."""
    steps, function = [], None

    def listed(batches):
        with reads_listed() as reads:
            logs = function(batches)
        steps.append(reads)
        return logs

    class Listing(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            nonlocal function
            function, self.model.train_function = self.model.train_function, listed

    model.fit(*data, batch_size=2, verbose=0, callbacks=[Guard()] * guard + [Listing()], **options)
    return steps[-1]


def tagger(cls, optimizer="adam", **options):
    tokens = keras.Input((3,), dtype="int32")
    x = layers.BatchNormalization()(layers.Embedding(5, 4, mask_zero=True)(tokens))
    model = cls(tokens, layers.Dense(3, "softmax")(x))
    model.set_weights([np.abs(normal(*w.shape)) for w in model.get_weights()])
    model.compile(optimizer, AutoCrossentropy(), metrics=[AutoAccuracy()], **options)
    return model


def test_the_listing_sees_reads():
    x = ops.ones((2,))
    for read in float, bool, to_numpy, lambda x: x.tolist(), lambda x: x.nonzero():
        with reads_listed() as reads:
            read(x.sum())
        assert reads


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_an_ordinary_step_reads_no_more_from_the_device_than_stock_keras(cls, weighted):
    data, options = (
        (ids(5, 6, 3), ids(3, 6, 3)),
        {"sample_weight": np.ones(6) if weighted else None},
    )
    stock = tagger(keras.Model)
    stock.compile("adam", "sparse_categorical_crossentropy")
    # The optimizer of an old release reads its own rate.
    old = [] if KERAS >= (3, 16) else reads_in_a_step(stock, *data, guard=False)
    assert Counter(reads_in_a_step(tagger(cls), *data, **options)) <= Counter(old)


@pytest.mark.parametrize("size", [2, 70])  # on either side of what is copied, and how
def test_a_late_look_finds_the_first_fault_and_the_state_before_it(size):
    def trained(x, y):
        inputs = keras.Input((size,))
        model = SafeModel(inputs, layers.Dense(size, kernel_initializer="ones")(inputs))
        model.compile("adam", AutoCrossentropy())
        return model, lambda: model.fit(x, y, size**2 * 4, shuffle=False, verbose=0)

    rows = size**2 * 4
    x, y = normal(7 * rows, size), ids(2, 7 * rows)
    expected, fit = trained(x[: 4 * rows], y[: 4 * rows])
    fit()
    y[4 * rows + 1], y[5 * rows] = 900, 901
    model, fit = trained(x, y)
    assert "label 900" in (text := message_of(fit))
    assert "step 5 of epoch 1" in text
    np.testing.assert_equal(state(model), state(expected))


@pytest.fixture
def compiled_graphs():
    """`torch.compile` traces as ever, but its graphs are listed and run as they are."""
    import torch

    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        yield graphs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # dynamo's, on Keras's code
@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_jit_compile_is_honoured_and_guarded(cls, compiled_graphs):
    x, y = ids(5, 4, 3) + 0, ids(3, 4, 3)
    eager, model = tagger(cls), tagger(cls, jit_compile=True)
    for each in eager, model:
        each.fit(x, y, verbose=0, shuffle=False, callbacks=[Guard()])
    assert any("matmul" in graph.code for graph in compiled_graphs)
    for ours, expected in zip(state(model), state(eager), strict=True):
        close(ours, expected)
    before, x[1] = state(model), 1
    assert "label 7" in message_of(model.fit, x, y + 7 - y, verbose=0)
    assert "id 9" in message_of(model.fit, x + 9 - x, y, verbose=0)
    np.testing.assert_equal(state(model), before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_flags_hold_under_torch_compile(compiled_graphs):
    class Mixed(Stack):
        def call(self, x):
            first, base, after = self.stack
            return after(base(first(x), training=False))

        def compile(self, *args, **kwargs):
            super().compile(*args, **{**kwargs, "jit_compile": True})

    assert seen(Mixed(unit(), Plain(Flag()), Flag())) == [21, 22, 22, 22]
    assert compiled_graphs


def test_each_shortcut_equals_the_operation_of_keras():
    import torch

    values = torch.tensor([[0.0, -1.5, np.inf], [np.nan, 2.0, 2.0]])
    dtypes = torch.float32, torch.float16, torch.float64, torch.int32, torch.int64, torch.bool
    tensors = [(values if x.is_floating_point else values.nan_to_num(1, 3)).to(x) for x in dtypes]
    things, axes = [*tensors, keras.Variable(values), 2.0, 2], [(), (-1,), ((0, 1), True), ((),)]
    unary = "convert_to_tensor exp log isnan isfinite stop_gradient ones_like zeros_like"
    calls = [(name, x) for name in unary.split() for x in things[:-2]]
    calls += [(name, x, *axis) for name in ("all", "any", "sum") for x in tensors for axis in axes]
    calls += [("min", x, *axis) for x in tensors[:2] for axis in axes[:2]]
    calls += [("argmax", x, *axis) for x in tensors[:2] for axis in axes[:2]]
    calls += [("full_like", x, 2.0) for x in tensors[:3]]
    calls += [("cast", x, dtype) for x in things for dtype in ("float32", "int32", torch.bool)]
    for pair in itertools.product(things, repeat=2):
        calls += [("equal", *pair), ("where", tensors[-1], *pair)]
    for name, *arguments in calls:
        try:
            expected = getattr(keras.ops, name)(*arguments)
        except (RuntimeError, TypeError, ValueError):
            continue
        torch.testing.assert_close(getattr(ops, name)(*arguments), expected, equal_nan=True)
