"""With no GPU at hand: a whole training step lowers for one, and never calls the host."""

import re

import pytest

from safelayers.frameworks import to_tensor, tree
from tests.parts import DATA, MODELS, language_loss, speller
from tests.support import spread

pytestmark = spread


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", MODELS)
def test_the_step_exports_for_cuda(name):
    import jax
    import jax.export

    model, batch = MODELS[name](), tree.map_structure(to_tensor, DATA[name])
    model.test_on_batch(*batch)
    groups = "trainable_variables", "non_trainable_variables", "metrics_variables"
    trainable, others, metrics = ([v.value for v in getattr(model, group)] for group in groups)
    record = jax.numpy.zeros(8)
    state = trainable, others, [v.value for v in model.optimizer.variables], [*metrics, record]
    module = jax.export.export(jax.jit(model.train_step), platforms=["cuda"])(
        state, batch
    ).mlir_module()
    assert "is_finite" in module  # the guard is part of it
    assert not re.search(r"callback|outfeed|infeed|stablehlo\.(send|recv)", module)


@pytest.mark.only("jax")
def test_the_decoder_and_the_linear_loss_export_for_cuda():
    import jax

    model, tokens = speller(), DATA["reader"][1].clip(0)
    work = jax.jit(lambda x, table: (model(x), jax.value_and_grad(language_loss)(table, tokens)))
    exported = jax.export.export(work, platforms=["cuda"])(DATA["reader"][0], jax.numpy.eye(3))
    assert not re.search(r"callback|outfeed|infeed|stablehlo\.(send|recv)", exported.mlir_module())


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("name", MODELS)
def test_the_step_compiles_whole_under_tensorflows_xla(name):
    import tensorflow as tf

    model, batch = MODELS[name](), tree.map_structure(to_tensor, DATA[name])
    step = tf.function(lambda batch: model.train_step(batch), jit_compile=True)
    graph = step.get_concrete_function(batch).graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert not {node.op for node in nodes} & {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
    module = step.experimental_get_compiler_ir(batch)("hlo")
    assert "is-finite" in module
    assert not re.search(r"callback|outfeed|infeed| (send|recv)\(", module)
