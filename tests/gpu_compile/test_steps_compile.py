"""Every part's steps compile for a GPU, and neither call the host nor make it wait."""

import functools

import numpy as np
import pytest

import safelayers as sl
from benchmarks import gpu_compiler
from tests import parts
from tests.references import ids, normal
from tests.saved import models as saved
from tests.support import CONFIGURATION, keras, ops

layers = keras.layers


class LanguageModel(sl.SafeModel):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(40, 8)

    def call(self, tokens):
        return self.table(tokens)

    def compute_step(self, x, y, sample_weight, training):
        hidden = self(x)
        return sl.linear_crossentropy(y, hidden, ops.transpose(self.table.embeddings)), None


class InputGradients(sl.SafeModel):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(3)

    def call(self, x):
        return self.head(self.hidden(x))

    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(sl.fgsm(self, x, y, 0.1))
        curvature = sl.laplacian(lambda x: self(x)[:, 0], x)
        terms = {"fit": self.compute_loss(x, y, y_pred), "curvature": ops.mean(curvature**2)}
        return terms | {"slope": ops.mean(sl.jacobian(self, x) ** 2)}, y_pred


def compiled(cls, loss=None):
    model = cls()
    model.compile("adam", loss, jit_compile=True)
    return model


MODELS = parts.MODELS | {
    name: make for name, make in saved.MODELS.items() if make is not parts.reader
}
MODELS["language"] = functools.partial(compiled, LanguageModel)
MODELS["gradients"] = lambda: compiled(InputGradients, sl.AutoCrossentropy())
DATA = parts.DATA | saved.DATA
DATA |= {"language": (ids(40, 2, 5), ids(40, 2, 5)), "gradients": (normal(4, 2), ids(3, 4))}
# A T4 has no bfloat16. TensorFlow's steps go through the same compiler, so they take fewer turns.
SETTINGS = [("H100", "float32"), ("T4", "mixed_float16")]
if CONFIGURATION == "jax":
    SETTINGS += [("T4", "float32"), ("H100", "mixed_bfloat16")]


@functools.cache
def waits_of_loss_scaling(device):
    """Keras's own LossScaleOptimizer branches on whether the gradients are finite."""
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    return gpu_compiler.step_cost(model, "train", (normal(4, 2), normal(4, 1)), device).waits


@pytest.mark.parametrize(("device", "policy"), SETTINGS)
@pytest.mark.parametrize("name", MODELS)
def test_training_testing_and_prediction(name, device, policy):
    keras.mixed_precision.set_global_policy(policy)
    model, batch = MODELS[name](), DATA[name]
    model.test_on_batch(*batch)
    optimizers = 2 if name == "rivals" else 1
    scaling = optimizers * waits_of_loss_scaling(device) if policy == "mixed_float16" else 0
    # TensorFlow's own gradient of an RNN is a loop whose length XLA does not see.
    rnns = name == "reader" and CONFIGURATION == "tensorflow"
    for task in "train", "test", "predict":
        cost = gpu_compiler.step_cost(model, task, batch, device)
        assert cost.launches > 0
        assert cost.host_calls == 0, task
        assert cost.waits <= (scaling + rnns if task == "train" else 0), task
        assert ("is-finite" in cost.text) or task == "predict"  # The guard is part of the step.


@pytest.mark.parametrize(("device", "policy"), SETTINGS)
def test_the_decoder(device, policy):
    keras.mixed_precision.set_global_policy(policy)
    cost = gpu_compiler.step_cost(parts.speller(), "predict", parts.DATA["reader"], device)
    assert (cost.host_calls, cost.waits) == (0, 0)


@pytest.mark.only("jax")
def test_the_ctc_functions_have_no_branch():
    import jax

    def step(logits, labels):
        loss = jax.value_and_grad(lambda x: sl.CTCLoss()(labels, x))(logits)
        return loss, sl.ctc_decode(logits, beam_width=2), sl.ctc_align(labels, logits)

    cost = gpu_compiler.cost(step, normal(4, 20, 5), ids(4, 4, 6) + 1)
    assert " while(" in cost.text
    assert " conditional(" not in cost.text
    assert (cost.host_calls, cost.waits) == (0, 0)


@pytest.mark.only("jax")
def test_the_counts_see_launches_waits_and_calls_of_the_host():
    import jax

    x = np.ones((64, 64), "float32")

    def loop(trips):
        return gpu_compiler.cost(lambda x: jax.lax.fori_loop(0, trips, lambda _, x: x @ x, x), x)

    assert loop(30).launches >= loop(10).launches + 20
    assert loop(10).waits == 0
    halving = functools.partial(jax.lax.while_loop, lambda x: x.sum() > 1, lambda x: x / 2)
    assert gpu_compiler.cost(halving, x).waits == 1
    branch = gpu_compiler.cost(
        lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x.T @ x), x
    )
    assert branch.waits == 1
    text = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(x).compile().as_text()
    assert gpu_compiler.host_calls_in(text) == 1
