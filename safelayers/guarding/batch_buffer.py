"""This module keeps the batches of the steps whose faults the host has not yet read.

To find where a NaN began, the guard runs the failed step again, for which it needs the batch.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from safelayers.frameworks import Tensor, native, to_numpy, tree

_MOST_VALUES = 2**26  # These take 256 MB in float32.


@dataclasses.dataclass
class _Execution:
    batches: list[Any]  # Each is a batch, or a function that cuts it out of a stack of batches.
    values: int
    loss: Callable[[], Tensor] | None  # This gives the loss, which is NaN once a step has failed.


class BatchBuffer:
    def __init__(self) -> None:
        self._executions: deque[_Execution] = deque()
        # Where a graph fetches its own batches, this returns the last one before a fault.
        self.last_in_graph: Callable[[], Any] | None = None
        self.forget(0)

    def forget(self, steps: int) -> None:
        """Drop all batches, since the first so many steps are known to be sound."""
        self._executions.clear()
        self._first, self._values, self._holds_fault = steps + 1, 0, False

    def add(self, batches: list[Any], data: Any, logs: Any) -> None:
        """Keep the batches of one execution. `data` holds all their arrays, to count the size."""
        if self._holds_fault:
            return
        values = sum(math.prod(n or 1 for n in getattr(x, "shape", ())) for x in tree.flatten(data))
        loss = logs.get("loss") if isinstance(logs, dict) else None
        fetch = None if loss is None else native.start_fetch(loss)
        self._executions.append(_Execution(batches, values, fetch))
        self._values += values
        # The loss of a step that is long over can be read with little or no wait.
        while self._values > _MOST_VALUES and len(self._executions) > 2 and not self._holds_fault:
            oldest = self._executions[0]
            self._holds_fault = oldest.loss is not None and math.isnan(
                to_numpy(oldest.loss()).sum()
            )
            if not self._holds_fault:
                self._executions.popleft()
                self._first += len(oldest.batches)
                self._values -= oldest.values

    def find(self, step: int) -> Any:
        """Return the batch of the step that failed, or None if it is no longer held."""
        if self.last_in_graph is not None:
            return self.last_in_graph()
        batches = [batch for execution in self._executions for batch in execution.batches]
        if not 0 <= step - self._first < len(batches):
            return None
        batch = batches[step - self._first]
        return batch() if callable(batch) else batch
