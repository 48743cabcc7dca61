"""The record that a compiled step carries, since it cannot raise: `[site, steps, *evidence]`.

The site is 0, or numbers the check that failed. From then on the record stays as it is and every
step is void, so the host may look whenever it suits, and need not wait for the device. Where steps
may be skipped, one more number at the end says how many still may.
"""

from collections.abc import Sequence
from typing import NamedTuple

from safelayers.frameworks import Tensor, native, ops
from safelayers.guarding import faults, replicas
from safelayers.guarding.step import Step

SIZE = 2 + faults.MAX_EVIDENCE


class Outcome(NamedTuple):
    """How many steps have run, and the fault of the last of them, if it had one."""

    steps: int = 0
    fault: faults.Fault | None = None
    skips_left: int | None = None


def has_stopped(record: Tensor) -> Tensor:
    return record[0] > 0


def fresh(skips: int | None) -> list[float]:
    return [0.0] * SIZE + ([] if skips is None else [float(skips)])


def skips_left(record: Tensor) -> Tensor | None:
    return record[SIZE] if record.shape[0] > SIZE else None


class Sites:
    """The checks of all of a model's traces. The functions that word them stay on the host."""

    def __init__(self) -> None:
        self._sites: list[tuple[faults.Describe, int, str | None]] = []

    def advance(self, record: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The record after this step, and whether the step is void."""
        # A row is the check's distance from the step's end, its site and its evidence.
        row, zero = ops.zeros((SIZE,), "float32"), ops.zeros((), "float32")
        for distance, entry in enumerate(reversed(step.entries), 1):
            evidence = entry.evidence()
            self._sites.append((entry.describe, len(evidence), entry.stage))
            padding = [zero] * (faults.MAX_EVIDENCE - len(evidence))
            place = [ops.convert_to_tensor(n, "float32") for n in (distance, len(self._sites))]
            row = ops.where(step.stops(entry), ops.stack([*place, *evidence, *padding]), row)
        if replicas.count() > 1 and not step.predicting:
            # The earliest check names the cause; the other replicas see only its NaN.
            mine = ops.equal(ops.arange(replicas.count()), native.replica_index())  # type: ignore[attr-defined]
            rows = replicas.total(ops.where(mine[:, None], row[None], 0.0))
            row = rows[ops.argmax(rows[:, 0])]
        left, void = record[SIZE:], has_stopped(record) | (row[1] > 0)
        if step.skips is not None:
            skipped = (replicas.total(ops.cast(step.verdict(), "float32")) > 0) & ~void
            left, void = left - ops.cast(skipped, "float32"), void | skipped
        after = ops.concatenate([row[1:2], record[1:2] + 1, row[2:], left])
        return ops.where(has_stopped(record), record, after), void

    def read(self, record: Sequence[float]) -> Outcome:
        site, steps, *evidence = record
        left = int(record[SIZE]) if len(record) > SIZE else None
        if not site:
            return Outcome(int(steps), None, left)
        describe, count, stage = self._sites[int(site) - 1]
        return Outcome(int(steps), faults.Fault(describe(*evidence[:count]), stage), left)
