"""The batches of the steps that the host has not yet looked at, for a search after a fault."""

import dataclasses
import math
from collections import deque
from typing import Any

from safelayers.frameworks import Tensor, to_numpy, tree
from safelayers.guarding.step import Task

_MOST_VALUES = 2**26  # 256 MB of float32


@dataclasses.dataclass
class _Execution:
    task: Task
    batches: list[Any]  # each may be a function that gives it
    values: int
    loss: Tensor  # NaN once a step has failed


class Recent:
    def __init__(self) -> None:
        self._executions: deque[_Execution] = deque()
        self.forget(0)

    def forget(self, steps: int) -> None:
        """So many steps are known to be sound."""
        self._executions.clear()
        self._first, self._values, self._holds_fault = steps + 1, 0, False

    def add(self, task: Task, batches: list[Any], whole: Any, logs: Any) -> None:
        """`whole` is all the data of these batches."""
        if task is Task.PREDICT or self._holds_fault:
            return
        values = sum(
            math.prod(n or 1 for n in getattr(x, "shape", ())) for x in tree.flatten(whole)
        )
        loss = logs.get("loss") if isinstance(logs, dict) else None
        self._executions.append(_Execution(task, batches, values, loss))
        self._values += values
        # The loss of a step that is long over can be read with little or no wait.
        while self._values > _MOST_VALUES and len(self._executions) > 2 and not self._holds_fault:
            oldest = self._executions[0]
            self._holds_fault = oldest.loss is not None and math.isnan(to_numpy(oldest.loss).sum())
            if not self._holds_fault:
                self._executions.popleft()
                self._first, self._values = (
                    self._first + len(oldest.batches),
                    self._values - oldest.values,
                )

    def find(self, step: int) -> tuple[Task, Any] | None:
        batches = [(each.task, batch) for each in self._executions for batch in each.batches]
        if not 0 <= step - self._first < len(batches):
            return None
        task, batch = batches[step - self._first]
        return task, batch() if callable(batch) else batch
