import gc
import os
import sys
import zlib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "--gpu" in sys.argv or "SAFELAYERS_TEST_GPU" in os.environ:
    os.environ["SAFELAYERS_TEST_GPU"] = "1"  # for pytest-xdist's workers, which get no arguments
    # Otherwise the first process to start JAX takes three quarters of the memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # TensorFloat-32 would round every matmul to 1e-3, and most tests are tighter than that.
    if "SAFELAYERS_DEFAULT_PRECISION" not in os.environ:
        os.environ.update(NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="highest")
else:
    # The models are tiny, so the time goes into LLVM. XLA's own passes still run.
    flags = "--xla_backend_optimization_level=0"
    # Neither TensorFlow's XLA nor that of a later JAX has this choice, and either would abort.
    if os.environ.get("KERAS_BACKEND") == "jax" and version("jax").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    # Two configurations run side by side, on tensors too small for threads to help.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TF_ENABLE_ONEDNN_OPTS="0")

import hypothesis
import pytest

from safelayers.frameworks import native
from tests.support import CONFIGURATION, EVERYWHERE, is_on_gpu, keras, ops

COMPILING = "jax", "tensorflow", "tf_keras"
TURN = int(os.environ.get("SAFELAYERS_TURN", 0))  # 0, 1 and 2 together run every case everywhere

if CONFIGURATION == "torch" and "SAFELAYERS_TEST_GPU" not in os.environ:
    import torch

    torch.compiler.set_stance(force_backend="eager")  # it traces, but needs no C++ compiler

# Many tests compile the same small programs, as does the next run. JAX 0.5 crashes on its cache.
if CONFIGURATION == "jax" and tuple(map(int, version("jax").split(".")[:2])) >= (0, 10):
    import jax

    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache/jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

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
    turns = Counter()

    def applies(item):
        wanted = set.intersection(
            {*COMPILING, "torch"}, *(m.args for m in item.iter_markers("only"))
        )
        compiling = [name for name in COMPILING if name in wanted]
        if compiling and item.get_closest_marker("spread") and not EVERYWHERE:
            # By the test's name and the case's number, which are the same in every configuration.
            test = item.nodeid.partition("[")[0]
            turn = zlib.crc32(test.encode()) + turns[test] + TURN
            turns[test] += 1
            wanted &= {"torch", compiling[turn % len(compiling)]}
        return CONFIGURATION in wanted

    verdicts = {item: applies(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not verdicts[item]])
    items[:] = filter(verdicts.get, items)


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


def as_on_a_gpu(on_cpu, on_accelerator, *tensors):
    return on_accelerator(*tensors)


if "SAFELAYERS_AS_ON_A_GPU" in os.environ:
    native.by_platform = as_on_a_gpu


@pytest.fixture(params=["by platform", "as on a GPU"])
def either_platform(request, monkeypatch):
    """Run a test as it is, and again through the code that a GPU gets."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(native, "by_platform", as_on_a_gpu)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        if "`steps_per_execution` must be 1 with the PyTorch backend" in str(error):
            pytest.skip("this Keras has no steps_per_execution on torch")
        raise
