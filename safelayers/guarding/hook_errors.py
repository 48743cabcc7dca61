"""Keeps an error in one of our hooks apart from a failure of the user's code that called it."""

import contextlib
from collections.abc import Iterator


class HookError(BaseException):
    """Our own code raised `failure` while the user's program was calling it.

    This is no `Exception`, so neither Keras nor our own handlers take it for the program's failure.
    """

    def __init__(self, failure: Exception) -> None:
        super().__init__(failure)
        self.failure = failure


@contextlib.contextmanager
def hook_code() -> Iterator[None]:
    """Run our own code inside the user's, as a hook on a layer or on an optimizer does."""
    try:
        yield
    except Exception as failure:
        raise HookError(failure) from failure
