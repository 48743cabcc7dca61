"""A `Ratio` is a metric that is one running total over another, neither of which loses a small
addend.
"""

from typing import Any

from safelayers.frameworks import KerasVariable, Metric, Tensor, ops


def accumulate(total: KerasVariable, rest: KerasVariable, addend: Tensor) -> None:
    """Add to a total.

    In float32, 2^24 + 1 is 2^24. So `rest` keeps what rounding took (Kahan's sum).
    """
    before, addend = ops.convert_to_tensor(total), addend + ops.convert_to_tensor(rest)
    after = before + addend
    rest.assign(addend - (after - before))
    total.assign(after)


class Ratio(Metric):
    def __init__(self, name: str, totals: tuple[str, str]) -> None:
        super().__init__(name=name, dtype="float32")
        self.top, self.bottom = map(self._zero, totals)
        self.top_rest, self.bottom_rest = (self._zero(f"{total}_rest") for total in totals)

    def _zero(self, name: str) -> KerasVariable:
        return self.add_weight(name=name, shape=(), initializer="zeros")

    def add(self, top: Tensor, bottom: Tensor) -> None:
        accumulate(self.top, self.top_rest, top)
        accumulate(self.bottom, self.bottom_rest, bottom)

    def result(self) -> Tensor:
        top, bottom, top_rest, bottom_rest = map(
            ops.convert_to_tensor, (self.top, self.bottom, self.top_rest, self.bottom_rest)
        )
        bottom = bottom + bottom_rest
        return (top + top_rest) / ops.where(ops.equal(bottom, 0.0), 1.0, bottom)

    def load_own_variables(self, store: Any) -> None:
        """Load the totals. A file may hold the two totals without their rounding errors."""
        self.reset_state()
        for index, variable in enumerate(self.variables[: len(store.keys())]):
            variable.assign(store[str(index)])
