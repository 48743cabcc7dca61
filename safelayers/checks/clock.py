"""The clock enforces the time limit of `check`."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator


class OutOfTime(BaseException):
    """The time has run out.

    This is no `Exception`, so that it never passes for the program's failure.
    """


class Clock:
    def __init__(self, seconds: float | None) -> None:
        self.seconds, self._start = math.inf if seconds is None else seconds, time.monotonic()
        self._is_unlimited = False

    @property
    def passed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.passed

    def require_time(self) -> None:
        """Raise `OutOfTime` if none is left.

        Call this before each pass, step or other long piece of work.
        """
        if self.passed >= self.seconds and not self._is_unlimited:
            raise OutOfTime

    @contextlib.contextmanager
    def unlimited(self) -> Iterator[None]:
        """Let the work inside the block be done, however late it is."""
        self._is_unlimited = True
        try:
            yield
        finally:
            self._is_unlimited = False

    def share(self, fraction: float) -> Callable[[], bool]:
        """Return a function that tells when this fraction of the remaining time has gone."""
        end = self.passed + fraction * self.left
        return lambda: self.passed >= end


def countdown(seconds: float) -> Callable[[], bool]:
    """Return a function that tells when so long has been spent working.

    A busy machine gets ten times as long.
    """
    wall, work = time.monotonic(), time.process_time()

    def is_over() -> bool:
        passed = time.monotonic() - wall
        return max(min(passed, time.process_time() - work), passed / 10) > seconds

    return is_over
