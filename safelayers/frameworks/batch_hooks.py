"""What a callback must declare for its batch hooks to cost nothing."""

from typing import Any


def ignore_batch_logs(callback: Any) -> None:
    """Without this, tf_keras waits for every step in order to hand over its logs as numbers."""
    callback._supports_tf_logs = True
