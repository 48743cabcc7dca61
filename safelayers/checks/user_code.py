"""This module tells a failure of the user's program from an error in `check` itself.

Each call into the user's model, loss, metric, optimizer or data stands in a `user_code()` block.
Rules catch only the `UserCodeError` that such a block raises. Any other exception is our own, and
the report lists it as such.
"""

import contextlib
from collections.abc import Iterator

from safelayers.checks.report import NotRun
from safelayers.guarding.hook_errors import HookError


class UserCodeError(Exception):
    """The user's program raised `failure`."""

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


def unwrap(error: BaseException) -> BaseException:
    """Return the exception that was first raised, since a message should quote that one."""
    return error.failure if isinstance(error, UserCodeError | HookError) else error
