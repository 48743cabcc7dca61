"""A count that a layer keeps from call to call, and that is none of its weights.

It is the state of a random generator, the one kind of state that every trainer carries along, and
that no weights file holds.
"""

import sys
from typing import Any

import keras as keras3

from safelayers.frameworks import LEGACY, Tensor, keras, ops
from safelayers.images.image_layers import in_tf_data

FULL = 2**20  # a count stops here


def make() -> Any:
    """A new count, to be set as an attribute of its layer."""
    if not LEGACY:
        return keras3.random.SeedGenerator(0)
    holder = keras.__internal__.layers.BaseRandomLayer(0, True)
    holder.build(None)
    return holder


def add(tally: Any, amount: Tensor) -> Tensor:
    """Add an int32 of at most `FULL`, and give the count."""
    if not LEGACY and not in_tf_data(amount):
        count = ops.minimum(ops.cast(tally.state.value, "int32")[1] + amount, FULL)
        tally.state.assign(ops.cast(ops.stack([ops.zeros_like(count), count]), tally.state.dtype))
        return count
    tf = sys.modules["tensorflow"]
    if not in_tf_data(amount):
        generator = tally._random_generator._generator
    elif (generator := vars(tally).get("_in_tf_data")) is None:
        with tf.init_scope():  # unlike Keras's generator, it is safe in a parallel map
            generator = vars(tally)["_in_tf_data"] = tf.random.Generator.from_state(
                [0, 0, 1], "philox"
            )
    before = generator.skip(tf.cast(amount, tf.uint64))[0] // 256  # it skips 256 numbers for each
    return tf.cast(tf.minimum(before, FULL), tf.int32) + amount
