"""This module defers Ctrl-C, and other signals whose handlers may raise, until a step is whole."""

# The `signal` module wraps this one in conversions to enums, which would slow a small step by 5%.
import _signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Callable
from types import FrameType

_SIGNALS = [getattr(_signal, x) for x in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, x)]


class deferred:
    """Run the handlers of the signals that arrive inside a `with` block when it ends.

    A second signal ends the wait if `may_abort()` is true, so that a step that hangs can still be
    stopped. Python runs handlers in the main thread only, so in any other this does nothing.
    """

    def __init__(self, may_abort: Callable[[], bool] = lambda: False) -> None:
        self._may_abort = may_abort
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._pending: list[tuple[int, FrameType | None]] = []
        self._is_open = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)
            self._is_open = True

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._receive:  # The block may have set its own.
                    _signal.signal(number, handler)
        finally:
            self._is_open = False
        if self._pending:
            self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending.append((number, frame))
        if not self._is_open or (len(self._pending) > 1 and self._may_abort()):
            self._deliver()

    def _deliver(self) -> None:
        pending, self._pending = self._pending, []
        with contextlib.ExitStack() as handlers:  # Each one runs, even if an earlier one raises.
            for number, frame in reversed(pending):
                handlers.callback(self._handlers[number], number, frame)
