"""The fault record is a few floats in which a compiled step leaves a fault that it cannot raise.

It holds `[site, steps, *evidence]`. The site is 0, or the number of the check that failed. From
then on the record stays as it is and every step is undone, so the host may read it whenever that
suits it. Where steps may be skipped, one more number at the end says how many still may be.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from safelayers.frameworks import Tensor, Tensors, native, ops
from safelayers.guarding import replicas
from safelayers.guarding.fault_log import MANY_CHECKS, MAX_EVIDENCE, Coding, Describe, Fault, Stage
from safelayers.guarding.step import Step

SIZE = 2 + MAX_EVIDENCE


class Outcome(NamedTuple):
    """This says how many steps have run, and holds the fault of the last if it had one."""

    steps: int = 0
    fault: Fault | None = None
    skips_left: int | None = None


def fresh(skips: int | None = None) -> list[float]:
    return [0.0] * SIZE + ([] if skips is None else [float(skips)])


def has_stopped(record: Tensor) -> Tensor:
    return record[0] > 0


def skips_left(record: Tensor) -> Tensor | None:
    return record[SIZE] if record.shape[0] > SIZE else None


def _first_row(flags: Tensors, rows: Sequence[Tensors]) -> Tensor:
    """Return the row of the first flag that is true, or zeros."""
    if len(flags) > MANY_CHECKS:
        found = ops.stack(flags)
        is_first = found & (ops.arange(len(flags)) == ops.argmax(ops.cast(found, "int32")))
        table = ops.reshape(ops.stack([x for row in rows for x in row]), (-1, SIZE))
        return ops.sum(ops.where(is_first[:, None], table, 0.0), axis=0)
    first = ops.zeros((SIZE,), "float32")
    for flag, row in zip(flags[::-1], rows[::-1], strict=True):
        first = ops.where(flag, ops.stack(row), first)
    return first


class CheckSites:
    """This numbers the checks of all of a model's traces, and keeps their wording on the host."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._sites: dict[int, tuple[Describe, int, Coding, Stage | None]] = {}

    def advance(self, record: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Return the record after this step, and whether the step must be undone."""
        # A row holds the check's distance from the step's end, its site and its evidence.
        rows, zero = [], ops.zeros((), "float32")
        for index, check in enumerate(step.log.checks):
            site, evidence = next(self._numbers), check.evidence()
            self._sites[site] = check.describe, len(evidence), check.code, check.stage
            padding = [zero] * (MAX_EVIDENCE - len(evidence))
            distance = len(step.log.checks) - index
            place = [ops.convert_to_tensor(n, "float32") for n in (distance, site)]
            rows.append([*place, *evidence, *padding])
        row = _first_row(list(map(step.stops_run, step.log.checks)), rows)
        if replicas.count() > 1 and not step.predicting:
            # The earliest check names the cause. The other replicas see only its NaN.
            is_mine = ops.equal(ops.arange(replicas.count()), native.replica_index())
            of_all = replicas.total(ops.where(is_mine[:, None], row[None], 0.0))
            row = of_all[ops.argmax(of_all[:, 0])]
        skips, undo = record[SIZE:], has_stopped(record) | (row[1] > 0)
        if step.skips is not None:
            is_skipped = (replicas.total(ops.cast(step.has_failed(), "float32")) > 0) & ~undo
            skips, undo = skips - ops.cast(is_skipped, "float32"), undo | is_skipped
        after = ops.concatenate([row[1:2], record[1:2] + 1, row[2:], skips])
        return ops.where(has_stopped(record), record, after), undo

    def read(self, record: Sequence[float]) -> Outcome:
        site, steps, *evidence = record
        skips = int(record[SIZE]) if len(record) > SIZE else None
        if not site:
            return Outcome(int(steps), None, skips)
        describe, count, code, stage = self._sites[int(site)]
        return Outcome(int(steps), Fault.of(describe, code, stage, evidence[:count]), skips)
