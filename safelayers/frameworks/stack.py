"""Every use of the call stack. Each is for a part that Keras calls with less than it needs, in a
model that need be neither a SafeModel nor guarded, so that nothing of ours is around it."""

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
    """The innermost running call of one of these functions of Keras's own."""
    for frame, module in _frames():
        if frame.f_code.co_name in functions and module.startswith(("keras.src.", "tf_keras.src.")):
            return frame
    return None


def _locals(*functions: str) -> dict[str, Any]:
    frame = _keras_frame(*functions)
    return {} if frame is None else {**frame.f_locals, "function": frame.f_code.co_name}


def stock_step() -> dict[str, Any]:
    """Keras's own step. A loss gets the output alone, and an eager one does not say what made it.

    Likewise on JAX, where the metrics get it with no mask.
    """
    return _locals("train_step", "test_step") | {
        "y_pred": _locals("compute_loss_and_updates", "train_step", "test_step").get("y_pred")
    }


def scoring() -> dict[str, Any]:
    """`compute_metrics`. A metric is told neither its output's loss, nor the sample weights."""
    return _locals("compute_metrics")


def building() -> dict[str, Any]:
    """Keras's building of a model: on torch, a loss's one chance to have the logits kept."""
    return _locals("_symbolic_build")


def loop() -> dict[str, Any]:
    """`fit` or its like. It turns `class_weight` into sample weights, and on JAX has the state."""
    return _locals(
        "fit", "evaluate", "predict", *(f"{x}_on_batch" for x in ("train", "test", "predict"))
    )


def stepping_model(*steps: str) -> Any:
    """The model whose step is running, be it hand-written. No layer or loss is told of it."""
    found = (frame for frame, _ in _frames() if frame.f_code.co_name.endswith(steps))
    return next((frame.f_locals.get("self", True) for frame in found), None)


def calling_generation() -> str | None:
    """`keras` or `tf_keras`. The wrong one turns a part down with a message that names no cause."""
    for _, module in _frames():
        package, _, rest = module.partition(".src.")
        if package in ("keras", "tf_keras") and rest.startswith(_MODEL_CODE):
            return package
    return None


def in_dataset_function() -> bool:
    """Whether `tf.data` is tracing. Its graph is like any other, but runs on many threads."""
    return any(
        module == "tensorflow.python.data.ops.structured_function" for _, module in _frames()
    )


def layer_call() -> tuple[Any, dict[str, Any], Any]:
    """The layer that is asking for its flag, its keyword arguments, and a token for `running`.

    Keras 3 tells its call context neither which layer begins, nor when that call ends.
    """
    resolver: Any = _keras_frame("_resolve_and_populate_arg")
    return resolver.f_locals["self"], resolver.f_locals["kwargs"], resolver.f_back


def running() -> set[Any]:
    return {frame for frame, _ in _frames()}


def of_generator(generator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its arguments and its globals, from which `check` makes a twin rather than use it up."""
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
