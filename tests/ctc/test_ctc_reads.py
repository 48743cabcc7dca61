"""On torch, a guarded step with CTC never waits for the device."""

import contextlib
import traceback

import numpy as np
import pytest

from safelayers import CharacterErrorRate, CTCLoss, SafeLayersError, SafeModel, WordErrorRate
from safelayers.guarding import context
from tests.ctc_reference import batch_alpha_beta, random_batch
from tests.support import close, keras

pytestmark = pytest.mark.only("torch")


@contextlib.contextmanager
def reads_in_steps():
    """The names of the operations in a guarded step that would need a value on the host."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    reads = []

    def note(name, waits):
        if waits and context.current().step is not None:
            # Keras 3.10 itself reads the learning rate and the logs.
            files = " ".join(frame.filename for frame in traceback.extract_stack(limit=6))
            reads.extend([] if "torch_sgd" in files or "python_utils" in files else [name])

    class Methods(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            note(name, name in ("tolist", "numpy", "cpu", "__array__"))
            # Lengths that are given as tensors are copied to the host.
            note(name, "ctc_loss" in name and any(map(torch.is_tensor, args[2:])))
            return function(*args, **(kwargs or {}))

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            note(name, name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"))
            if name in ("index", "index_put", "index_put_"):
                note(name, any(i is not None and i.dtype == torch.bool for i in args[1]))
            return function(*args, **(kwargs or {}))

    with Methods(), Kernels():
        yield reads


@pytest.mark.parametrize(("activation", "infeasible"), [(None, "raise"), ("softmax", "skip")])
def test_a_guarded_step_reads_nothing_and_takes_the_true_step(activation, infeasible):
    labels, x, real = random_batch(4, 20, 5, 6)
    labels[3], real[1, :2], real[2, 5:8] = -1, False, False
    x[~real] = 0
    weights = np.array([1.0, 2, 3, 4])
    dense = keras.layers.Dense(5, activation, kernel_initializer="identity")
    model = SafeModel(*(lambda x: (x, dense(keras.layers.Masking()(x))))(keras.Input((None, 5))))
    metrics = [CharacterErrorRate(), WordErrorRate(1)]
    model.compile(keras.optimizers.SGD(0.0), CTCLoss(infeasible=infeasible), metrics=metrics)
    model.train_on_batch(x, labels, weights)
    model.optimizer.learning_rate = 1.0
    with reads_in_steps() as reads:
        history = model.fit(x, labels, sample_weight=weights, verbose=0).history
    assert reads == []
    losses, gradient = batch_alpha_beta(labels, x, real)
    close(history["loss"], [np.mean(weights * losses)])
    close(dense.get_weights()[1], -np.einsum("b,btc->c", weights / 4, gradient), 1e-4)

    labels[2, 1] = 5
    with pytest.raises(SafeLayersError, match="label 5 at position 1 of sample 2"):
        model.fit(x, labels, shuffle=False, verbose=0)


def test_the_count_sees_a_read():
    import torch

    x = torch.ones(2)
    with context.updated(step=object()), reads_in_steps() as reads:
        x.tolist(), x.numpy(), bool(x[0]), x[x > 0]
    assert reads == ["tolist", "numpy", "_local_scalar_dense", "index"]
