"""The call stack: the only place where Keras lets a loss or a metric see its model."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """The caller's frame, then its callers'."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def keras_frame(*functions: str) -> FrameType | None:
    """The innermost running call of one of these functions of Keras's own."""
    for frame in frames():
        if frame.f_code.co_name in functions and module_of(frame).startswith(
            ("keras.src.", "tf_keras.src.")
        ):
            return frame
    return None
