"""Trains one SafeModel across two processes on JAX, which meet on the loopback interface.

KERAS_BACKEND=jax python examples/two_processes.py 0 &
KERAS_BACKEND=jax python examples/two_processes.py 1
"""

import argparse

import jax
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("process", type=int, choices=[0, 1])
parser.add_argument("--port", type=int, default=12345)
options = parser.parse_args()

# Before Keras touches a device.
address = f"127.0.0.1:{options.port}"
jax.config.update("jax_cpu_collectives_implementation", "gloo")  # the default only in later JAX
jax.distributed.initialize(address, 2, options.process, coordinator_bind_address=address)

import keras  # noqa: E402

from safelayers import AutoAccuracy, AutoCrossentropy, SafeLayersError, SafeModel  # noqa: E402

# Each process feeds its own half of every batch.
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32")
y = (x[:, 0] > x[:, 1]).astype("int32")
x, y = x[options.process :: 2], y[options.process :: 2]

inputs = keras.Input((2,))
model = SafeModel(inputs, keras.layers.Dense(2, kernel_initializer="zeros")(inputs))
model.compile(keras.optimizers.SGD(0.5), AutoCrossentropy(), metrics=[AutoAccuracy()])
logs = model.fit(x, y, batch_size=16, epochs=3, shuffle=False, verbose=0).history
print(f"loss {logs['loss'][-1]:.5f}, accuracy {logs['accuracy'][-1]:.3f}")

# A bad label in one process stops both, at the same step.
if options.process == 1:
    y[40] = 2
try:
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
except SafeLayersError as error:
    print(error)
