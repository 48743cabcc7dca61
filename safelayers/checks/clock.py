"""The time that `check` may take."""

import math
import time
from collections.abc import Callable


class OutOfTime(BaseException):
    """No `Exception`: a rule takes those for failures of the program."""


class Clock:
    def __init__(self, seconds: float | None) -> None:
        self.seconds, self._start = math.inf if seconds is None else seconds, time.monotonic()

    @property
    def passed(self) -> float:
        return time.monotonic() - self._start

    def require_time(self) -> None:
        """Before each pass, step or other long piece of work."""
        if self.passed >= self.seconds:
            raise OutOfTime

    def share(self, fraction: float) -> Callable[[], bool]:
        """Tells when that part of the time which is left now has gone."""
        end = self.passed + fraction * (self.seconds - self.passed)
        return lambda: self.passed >= end


def countdown(seconds: float) -> Callable[[], bool]:
    """Tells when so long has been spent working. A busy machine gets ten times as long."""
    wall, work = time.monotonic(), time.process_time()

    def is_over() -> bool:
        passed = time.monotonic() - wall
        return max(min(passed, time.process_time() - work), passed / 10) > seconds

    return is_over
