"""A count that a layer keeps from call to call, and that is none of its weights.

It is the state of a random generator, the one kind of state that every trainer carries along, and
that no weights file holds.
"""

import sys
from typing import Any

from safelayers.frameworks import Tensor, ops, random_state
from safelayers.frameworks.preprocessing import in_tf_data

FULL = 2**20  # a count stops here


def add(tally: Any, amount: Tensor) -> Tensor:
    """Add an int32 of at most `FULL` to a generator that began at seed 0, and give the count."""
    generator = random_state.tensorflows(tally)
    if generator is None and not in_tf_data(amount):
        count = ops.minimum(ops.cast(tally.state.value, "int32")[1] + amount, FULL)
        tally.state.assign(ops.cast(ops.stack([ops.zeros_like(count), count]), tally.state.dtype))
        return count
    tf = sys.modules["tensorflow"]
    if in_tf_data(amount) and (generator := vars(tally).get("in_tf_data")) is None:
        with tf.init_scope():  # unlike Keras's generator, it is safe in a parallel map
            generator = vars(tally)["in_tf_data"] = tf.random.Generator.from_state(
                [0, 0, 1], "philox"
            )
    before = generator.skip(tf.cast(amount, tf.uint64))[0] // 256  # it skips 256 numbers for each
    return tf.cast(tf.minimum(before, FULL), tf.int32) + amount
