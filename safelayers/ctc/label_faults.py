"""This module reports faults in labels and lengths, which are arrays where their values are at
hand.
"""

from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, native, ops
from safelayers.guarding import dry_runs, faults


def report_first(
    bad: Any, describe: faults.Describe, *values: Any, code: str = "ctc_targets"
) -> Tensor | bool:
    """Report the first `bad` element of `(B,)` or `(B, L)`, as `describe(*index, *values there)`.

    A clean array gives plain False, which costs an eager framework nothing.
    """
    if isinstance(bad, np.ndarray):
        if not bad.any() or dry_runs.in_dry_run():
            return False
        index = tuple(np.argwhere(bad)[0])
        found = [float(x) for x in (*index, *(value[index] for value in values))]
        # In a trace these are constants, so every step would be at fault.
        if native.current_trace() is not None:
            raise SafeLayersError(describe(*found), code)
        return faults.report(True, describe, lambda: found, code=code)

    def evidence(bad: Tensor, *values: Tensor) -> list[Tensor]:
        place = [faults.first_index(bad)]
        if len(bad.shape) == 2:
            width = ops.maximum(ops.shape(bad)[1], 1)
            place = [place[0] // width, place[0] % width]
        return [*place, *(faults.first(bad, value) for value in values)]

    return faults.report(ops.any(bad), describe, evidence, bad, *values, code=code)
