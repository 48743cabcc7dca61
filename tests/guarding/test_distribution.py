"""Several devices and several processes, each in a fresh interpreter."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.references import softmax, sparse_terms
from tests.support import KERAS, close, keras, spread

pytestmark = [spread, pytest.mark.slow]

ROOT = Path(__file__).parents[2]


def python(*arguments):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, **pipes
    )


def output_of(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


@pytest.mark.only("tensorflow", "tf_keras", "jax")
def test_two_devices(tmp_path):
    output_of(python("tests/programs/two_devices.py", tmp_path))


@pytest.mark.only("jax")
def test_a_sharded_vocabulary():
    output_of(python("tests/programs/sharded_vocabulary.py"))


@pytest.mark.only("jax")
@pytest.mark.skipif(KERAS < (3, 12), reason="this Keras takes only tf.data from several processes")
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [python("examples/two_processes.py", i, "--port", port) for i in range(2)]
    outputs = [output_of(process) for process in processes]

    x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32")
    y, x = (x[:, 0] > x[:, 1]).astype(int), np.c_[x, np.ones(256)]
    weights, losses = np.zeros((3, 2)), []
    for rows in np.tile(np.arange(256), 3).reshape(-1, 32):
        z = x[rows] @ weights
        losses.append(sparse_terms(y[rows], z).mean())
        weights -= 0.5 * x[rows].T @ (softmax(z) - np.eye(2)[y[rows]]) / 32
    for output in outputs:
        close(float(re.search(r"loss ([\d.]+)", output)[1]), np.mean(losses[-8:]), 2e-5)
        assert "got the label 2" in output
        assert "step 3 of epoch 1" in output


@pytest.mark.only("torch")
@pytest.mark.skipif(not hasattr(keras.Model, "_initialize_ddp"), reason="new in Keras 3.16")
def test_two_torch_processes(tmp_path):
    program = "tests/programs/torch_processes.py"
    processes = [python(program, rank, tmp_path / "meeting") for rank in range(2)]
    try:
        for process in processes:
            output_of(process)
    finally:
        for process in processes:
            process.kill()
