"""The one exception type, and what it takes to get it out of `fit` with nothing lost."""

import re
import sys

from safelayers.backend.stack import keras_frame, module_of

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

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        hand_back_jax_state()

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


def hand_back_jax_state() -> None:
    """Put a running JAX loop's arrays back into the model's variables.

    `fit`, `evaluate` and `predict` empty the variables while they run. An error that leaves
    before the loop's next sync would leave the model with fresh random weights.
    """
    loop = keras_frame("fit", "evaluate", "predict")
    if loop is None or not module_of(loop).endswith("jax.trainer"):
        return
    model, state = loop.f_locals["self"], loop.f_locals.get("state")
    if state is None or model._jax_state_synced:
        return
    model._jax_state = None  # a later sync must not bring it back
    groups = [model.trainable_variables, model.non_trainable_variables]
    if loop.f_code.co_name == "fit":
        groups.append(model.optimizer.variables)
    groups.append(model.metrics_variables)
    for variables, values in zip(groups, state, strict=False):
        for variable, value in zip(variables, values, strict=False):
            variable._value = value
