"""A step knows only the row of its batch. This module finds a NaN's row in the user's arrays."""

import dataclasses
import math
from typing import Any

import numpy as np

from safelayers.frameworks import is_dense, ops, to_numpy, tree
from safelayers.guarding.fault_log import Fault

_VALUES_AT_ONCE = 2**22  # The arrays may lie on a disk, so they are searched in parts.


class NonFiniteData(str):
    """This message says that the inputs, or else the labels or the weights, hold NaN or inf."""

    in_inputs: bool
    value: float
    row: int

    def __new__(cls, in_inputs: bool, value: float, row: int, place: str = "") -> "NonFiniteData":
        what, fix = "labels or sample weights", "Drop such rows, or give them a weight of 0."
        if in_inputs:
            what, fix = "inputs", "Drop such rows, or fill the values in before training."
        message = super().__new__(
            cls,
            f"The {what} hold {value} in {place or f'row {row} of the batch'}, so the loss or its "
            f"gradient is not finite. {fix}",
        )
        message.in_inputs, message.value, message.row = in_inputs, value, row
        return message


@dataclasses.dataclass
class GivenData:
    """This is the data of one `fit` or `evaluate`. A dataset has no rows to search."""

    x: Any
    y: Any
    sample_weight: Any
    is_shuffled: bool = False
    first_held_out: int | None = None  # `validation_split` holds out the rows from this one on.
    name: str = "data"
    first_row: int = 0  # These arrays begin at this row of those that the user has.

    def of_validation(self, held_out: "GivenData") -> "GivenData":
        """Return the data of this `fit`'s validation, with its rows as the user counts them."""
        if self.first_held_out is None:
            return dataclasses.replace(held_out, name="validation data")
        return dataclasses.replace(held_out, first_row=self.first_held_out)

    def place_of(self, value: float, in_inputs: bool) -> str | None:
        """Name the first row that holds this value. A label of weight 0 is passed over."""
        if in_inputs:
            rows = [_first_row(x, value, None) for x in _arrays(self.x)]
        else:
            labels, weights = _arrays(self.y), _arrays(self.sample_weight)
            own = weights * len(labels) if len(weights) == 1 else weights
            pairs = zip(
                labels, own if len(own) == len(labels) else [None] * len(labels), strict=True
            )
            rows = [_first_row(y, value, w) for y, w in pairs]
            rows += [_first_row(w, value, None) for w in weights]
        found = [row for row in rows if row is not None]
        return f"row {self.first_row + min(found)} of the {self.name}" if found else None


def with_row_of_data(fault: Fault, data: GivenData | None) -> str:
    """Return a fault's message, which names the row in the user's arrays if one can be found."""
    message = fault.message
    if data is None:
        return message
    if isinstance(message, NonFiniteData):
        if (place := data.place_of(message.value, message.in_inputs)) is None:
            return message
        if not data.is_shuffled:
            place = f"row {message.row} of the batch, which is {place}"
        return NonFiniteData(message.in_inputs, message.value, message.row, place)
    if fault.code in ("label_range", "nonfinite_data") and (
        place := data.place_of(math.nan, False)
    ):
        return f"The labels hold nan in {place}. {message}"
    return message


def _arrays(data: Any) -> list[Any]:
    if (
        isinstance(data, list)
        and data
        and all(isinstance(x, float | int) for x in tree.flatten(data))
    ):
        return [data]
    dense = (x for x in tree.flatten(data) if not ops.is_tensor(x) or is_dense(x))
    # A sparse matrix of SciPy's has a shape too, but cannot be read as an array.
    return [x for x in dense if len(getattr(x, "shape", ())) and not hasattr(x, "toarray")]


def _rows(array: Any, part: slice) -> np.ndarray:
    return to_numpy(getattr(array, "iloc", array)[part])


def _first_row(array: Any, value: float, weights: Any) -> int | None:
    size = max(_VALUES_AT_ONCE // max(_rows(array, slice(1)).size, 1), 1)
    for start in range(0, len(array), size):
        part = slice(start, start + size)
        rows = _rows(array, part)
        found = np.asarray(rows != rows if math.isnan(value) else rows == value)
        if weights is not None:
            counts = _rows(weights, part) != 0
            if counts.shape == found.shape[: counts.ndim]:
                found = (found.T & counts.T).T
        if found.any():
            return start + int(found.reshape(len(found), -1).any(axis=1).argmax())
    return None
