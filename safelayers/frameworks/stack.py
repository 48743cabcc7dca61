"""This module holds every use of the call stack.

Keras calls some of our parts with less than they need. In a model that is neither a SafeModel nor
guarded, none of our code surrounds them, so only Keras's own frames have the rest.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from safelayers.errors import SafeLayersError

_MODEL_CODE = ("engine", "trainers", "models", "layers", "losses", "metrics", "callbacks")


def _frames() -> Iterator[tuple[FrameType, str]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, frame.f_globals.get("__name__") or ""
        frame = frame.f_back


def _keras_frame(*functions: str) -> FrameType | None:
    """Return the innermost running call of one of these functions of Keras's own."""
    for frame, module in _frames():
        if frame.f_code.co_name in functions and module.startswith(("keras.src.", "tf_keras.src.")):
            return frame
    return None


def _locals(*functions: str) -> dict[str, Any]:
    frame = _keras_frame(*functions)
    return {} if frame is None else {**frame.f_locals, "function": frame.f_code.co_name}


def stock_step() -> dict[str, Any]:
    """Return the local variables of Keras's own running step.

    A loss needs the model and its input, since an eager output has no history. On JAX a metric
    needs them too, since it gets the output without its mask.
    """
    return _locals("train_step", "test_step") | {
        "y_pred": _locals("compute_loss_and_updates", "train_step", "test_step").get("y_pred")
    }


def scoring() -> dict[str, Any]:
    """Return the local variables of the running `compute_metrics`.

    A metric is told neither its output's loss nor the sample weights, so it finds them there.
    """
    return _locals("compute_metrics")


def building() -> dict[str, Any]:
    """Return the local variables of the call in which Keras builds a model.

    On torch, only at that time can a loss have the model keep its logits.
    """
    return _locals("_symbolic_build")


def loop() -> dict[str, Any]:
    """Return the local variables of the running `fit`, `evaluate`, `predict` or their like.

    They hold `class_weight`, which Keras turns into sample weights, and on JAX the model's state.
    """
    return _locals(
        "fit", "evaluate", "predict", *(f"{x}_on_batch" for x in ("train", "test", "predict"))
    )


def stepping_model(*steps: str) -> Any:
    """Return the model whose step is running, even a hand-written one, or None.

    No layer or loss is told of its model. For a step that is no method, this returns True.
    """
    found = (frame for frame, _ in _frames() if frame.f_code.co_name.endswith(steps))
    return next((frame.f_locals.get("self", True) for frame in found), None)


def calling_generation() -> str | None:
    """Return "keras" or "tf_keras", whichever is calling us, or None.

    The wrong one would reject our part with a message that names no cause.
    """
    for _, module in _frames():
        package, _, rest = module.partition(".src.")
        if package in ("keras", "tf_keras") and rest.startswith(_MODEL_CODE):
            return package
    return None


def in_dataset_function() -> bool:
    """Return whether `tf.data` is tracing. Its graph looks ordinary, but runs on many threads."""
    return any(
        module == "tensorflow.python.data.ops.structured_function" for _, module in _frames()
    )


def layer_call() -> tuple[Any, dict[str, Any], Any]:
    """Return the layer that asks for its flag, its keyword arguments, and a token for `running`.

    Keras 3 tells its call context neither which layer begins, nor when that call ends.
    """
    resolver: Any = _keras_frame("_resolve_and_populate_arg")
    return resolver.f_locals["self"], resolver.f_locals["kwargs"], resolver.f_back


def running() -> set[FrameType]:
    return {frame for frame, _ in _frames()}


def of_generator(generator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a generator's locals and globals, from which `check` makes a copy to read instead."""
    return dict(generator.gi_frame.f_locals), generator.gi_frame.f_globals


def hand_back_jax_state() -> None:
    """Refill the variables that a loop on JAX has emptied. An error would leave them empty."""
    names = loop()
    if "state" in names and not getattr(names["self"], "_jax_state_synced", True):
        from safelayers.frameworks import jax_trainer

        jax_trainer.lend_state(names["self"], names["state"])


@contextlib.contextmanager
def restore_weights_on_error() -> Iterator[None]:
    """Surround a part that may raise inside the step of a model that has no guard."""
    try:
        yield
    except SafeLayersError:
        hand_back_jax_state()
        raise
