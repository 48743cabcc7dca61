import gc
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "--gpu" in sys.argv:
    # TensorFloat-32 would round every matmul to 1e-3, and the tests are tighter than that.
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="highest")
else:
    # The models are tiny, so the time goes into LLVM. XLA's own passes still run.
    flags = "--xla_backend_optimization_level=0"
    if os.environ.get("KERAS_BACKEND") == "jax":  # TensorFlow's XLA has no such choice
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    # Two configurations run side by side, on tensors too small for threads to help.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TF_ENABLE_ONEDNN_OPTS="0")

import hypothesis
import pytest

from tests.support import CONFIGURATION, is_on_gpu, keras, ops

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail unless the work runs on a GPU")


def pytest_sessionstart(session):
    if session.config.getoption("gpu") and not is_on_gpu(ops.ones((2,)) * 2):
        pytest.exit(f"--gpu was given, but {CONFIGURATION} sees no GPU.", returncode=1)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(CONFIGURATION in mark.args for mark in item.iter_markers("only"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_runtest_setup():
    # Tracing makes millions of objects, and each collection would walk all of them again.
    gc.disable()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_float32():
    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")
