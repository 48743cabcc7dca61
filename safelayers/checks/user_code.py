"""This module tells a failure of the user's program from an error in `check` itself.

Each call into the user's model, loss, metric, optimizer or data stands in a `user_code()` block.
Rules catch only the `UserCodeError` that such a block raises. Any other exception is our own, and
the report lists it as such.
"""

import contextlib
from collections.abc import Iterator

from safelayers.checks.report import NotRun


class UserCodeError(Exception):
    """The user's program raised `failure`."""

    def __init__(self, failure: Exception) -> None:
        super().__init__(failure)
        self.failure = failure


class HookError(BaseException):
    """Our own code raised `failure` while the user's program was calling it.

    This is no `Exception`, so neither Keras nor `user_code` takes it for the program's failure.
    """

    def __init__(self, failure: Exception) -> None:
        super().__init__(failure)
        self.failure = failure


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Run a part of the user's program, and raise `UserCodeError` for whatever it raises."""
    try:
        yield
    except (UserCodeError, NotRun):
        raise
    except Exception as failure:
        raise UserCodeError(failure) from failure


@contextlib.contextmanager
def hook_code() -> Iterator[None]:
    """Run our own code inside the user's, as a hook on a layer or on an optimizer does."""
    try:
        yield
    except Exception as failure:
        raise HookError(failure) from failure


def unwrap(error: BaseException) -> BaseException:
    """Return the exception that was first raised, since a message should quote that one."""
    return error.failure if isinstance(error, UserCodeError | HookError) else error
