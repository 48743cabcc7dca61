"""The one exception type, and what it takes to get it out of `fit` with nothing lost."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from safelayers.frameworks.stack import keras_frame, module_of

DATASET_MARK = "SafeLayersError: "


class SafeLayersError(ValueError):
    """Every error of safelayers: what was received, what was expected and what to change.

    >>> AutoCrossentropy()([3], [[2.0, -1.0, 0.5]])
    Traceback (most recent call last):
    safelayers.SafeLayersError: AutoCrossentropy got the label 3, but the model has 3 outputs, ...
    """

    __module__ = "safelayers"
    # Without this, autograph turns a ValueError's subclass into a StagingError.
    ag_pass_through = True

    def __str__(self) -> str:
        # Keras 3.16 copies the text of a loss's ValueError into a plain one. Leaving from
        # inside that copy is the only way to reach the user as a SafeLayersError.
        caller = sys._getframe().f_back  # None while the interpreter prints a traceback
        if caller is not None and caller is keras_frame("_call_loss"):
            raise self
        return super().__str__()


def dataset_message(text: str) -> str | None:
    """Our message in the text of an error from `tf.data`, which quotes it with C's escapes."""
    found = re.search(rf"assertion failed: \[{DATASET_MARK}(.*)\]", text)
    if found is None:
        return None
    return found[1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def fails_on_text(error: BaseException) -> bool:
    """Whether Keras or JAX has turned down an array of strings or objects."""
    pattern = r"Invalid dtype: (object|str)|[Dd]type '?(object|<U\d+)'? is not a valid JAX"
    return re.search(pattern, str(error)) is not None


@contextlib.contextmanager
def keeping_weights() -> Iterator[None]:
    """Surrounds a part that may raise inside the step of a model that has no guard."""
    try:
        yield
    except SafeLayersError:
        hand_back_jax_state()
        raise


def hand_back_jax_state() -> None:
    """Put a running JAX loop's arrays back into the model's variables. The loop can go on.

    `fit`, `evaluate` and `predict` empty the variables while they run. An error that leaves
    before the loop's next sync would leave the model with fresh random weights.
    """
    loop = keras_frame("fit", "evaluate", "predict")
    if loop is None or not module_of(loop).endswith("jax.trainer"):
        return
    model, state = loop.f_locals["self"], loop.f_locals.get("state")
    if state is not None and not model._jax_state_synced:
        restore_jax_state(model, state)


def restore_jax_state(model: Any, state: Any) -> None:
    """`state` is that of a training step, which has four groups, a test step or a prediction."""
    groups = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_variables,
    }
    if len(state) == 4:
        groups["optimizer_variables"] = model.optimizer.variables
    if len(state) > 2:
        groups["metrics_variables"] = model.metrics_variables
    model._jax_state = dict(zip(groups, state, strict=True))  # a later sync must find the same
    for variables, values in zip(groups.values(), state, strict=True):
        for variable, value in zip(variables, values, strict=False):
            variable._value = value
