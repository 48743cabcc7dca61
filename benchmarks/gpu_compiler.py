"""XLA's GPU compiler, run for a described device on a machine that has none. Nothing is executed.

`make build/cuda` installs JAX's CUDA plugin into that folder, which must be on `PYTHONPATH`. Import
this module before JAX or TensorFlow. Autotuning needs a device, so the counts are those of the
compiler's defaults.
"""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import nvidia.cuda_nvcc

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = (
    # The library that sorts asks a real device how much memory it needs.
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false "
    f"--xla_gpu_cuda_data_dir={nvidia.cuda_nvcc.__path__[0]}"
)

import jax
from jax._src import compiler, xla_bridge
from jax.extend.mlir import hlo_to_stablehlo
from jax.interpreters import mlir
from jaxlib import xla_client

jax.config.update("jax_enable_compilation_cache", False)  # With no device, none could be loaded.
xla_bridge._discover_and_register_pjrt_plugins()
_TOPOLOGIES = {
    path.stem: xla_bridge._topology_factories["cuda"](
        "", target_config=path.read_text(), topology="1x1x1"
    )
    for path in sorted(Path(__file__).with_name("gpus").glob("*.txtpb"))
}
DEVICES = {name: x._make_compile_only_devices()[0] for name, x in _TOPOLOGIES.items()}

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_KERNEL = re.compile(r" (fusion|custom-call|copy|sort)\(")
_HOST_CALL = re.compile(r'custom_call_target="[^"]*callback| (infeed|outfeed|send|recv)\(', re.I)


class Cost(NamedTuple):
    launches: int
    waits: int  # The host reads so many conditions of loops and branches from the device.
    host_calls: int
    scratch_mb: float
    compile_seconds: float
    text: str


def cost(function, *args, device="H100", donate=()):
    """Compile a function of JAX arrays, of which only the shapes and dtypes matter."""
    sharding = jax.sharding.SingleDeviceSharding(DEVICES[device])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    start = time.process_time()
    compiled = jax.jit(function, donate_argnums=donate).lower(*shapes).compile()
    return _cost_of(compiled.as_text(), compiled.memory_analysis(), time.process_time() - start)


def step_cost(model, task, batch, device="H100"):
    """Compile a model's step of "train", "test" or "predict", as `fit` or its like would run it."""
    from safelayers import SafeModel
    from safelayers.frameworks import FRAMEWORK, native, to_tensor, tree

    batch = tree.map_structure(lambda x: x if x is None else to_tensor(x), batch)
    method = getattr(model, f"{task}_step")
    if FRAMEWORK == "tensorflow":
        # TensorFlow picks the path while it traces, by the devices that it sees.
        with mock.patch.object(native, "by_platform", lambda _, on_gpu, *x: on_gpu(*x)):
            return cost_in_tensorflow(lambda batch: method(batch), batch, device=device)

    from safelayers.frameworks import jax_trainer
    from safelayers.guarding import fault_record

    if task != "predict":
        model._symbolic_build(data_batch=batch)
    state = [[v.value for v in group] for group in jax_trainer.variable_groups(model, task)]
    if isinstance(model, SafeModel) and task != "predict":
        state[-1].append(jax.numpy.array(fault_record.fresh()))
    donate = () if task == "predict" else 0
    return cost(lambda *x: method(*x), tuple(state), batch, device=device, donate=donate)


def cost_in_tensorflow(function, *args, device="H100"):
    """Compile the HLO that TensorFlow makes of a function. It may read and write variables."""
    import tensorflow as tf

    traced = tf.function(function, jit_compile=True)
    traced.get_concrete_function(*args)
    hlo = traced.experimental_get_compiler_ir(*args)("hlo_serialized")
    target, start = DEVICES[device], time.process_time()
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(hlo_to_stablehlo(hlo))
        module.operation.walk(_without_copy)
        options = compiler.get_compile_options(1, 1, backend=target.client)
        compiled = target.client.compile(module, xla_client.DeviceList((target,)), options)
    text, memory = compiled.hlo_modules()[0].to_string(), compiled.get_compiled_memory_stats()
    return _cost_of(text, memory, time.process_time() - start)


def _without_copy(operation):
    """Drop a copy, which StableHLO has no word for. The compiler adds those that it needs."""
    if operation.name == "mhlo.copy":
        operation.results[0].replace_all_uses_with(operation.operands[0])
        operation.erase()
    return mlir.ir.WalkResult.ADVANCE


def host_calls_in(text):
    return len(_HOST_CALL.findall(text))


def _cost_of(text, memory, seconds):
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def count(name):
        launches = waits = 0
        for line in bodies[name].splitlines():
            if " while(" in line:
                known = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                inner, inner_waits = count(re.search(r"body=%?([\w.-]+)", line)[1])
                trips = int(known[1]) if known else 1  # One trip gives a lower bound.
                launches += trips * inner
                waits += trips * inner_waits + (not known)
            elif " conditional(" in line:
                names = re.search(r"(?:branch_computations=\{|true_computation=)(.*)", line)[1]
                inner, inner_waits = min(map(count, re.findall(r"%([\w.-]+)", names)))
                launches, waits = launches + inner, waits + inner_waits + 1
            elif called := re.search(r" call\(.*to_apply=%?([\w.-]+)", line):
                inner, inner_waits = count(called[1])
                launches, waits = launches + inner, waits + inner_waits
            elif _KERNEL.search(line):
                launches += 1
        return launches, waits

    entry = next(name for is_entry, name, _ in computations if is_entry)
    return Cost(*count(entry), host_calls_in(text), memory.temp_size_in_bytes / 1e6, seconds, text)
