"""`PlannedFit` holds the arguments that decide how a `fit` will run, for the guard and `check`."""

import inspect
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from safelayers.frameworks import tree
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.inputs import columns, structures

DEFAULT_BATCH_SIZE = 32


def listed(callbacks: Any) -> list[Any]:
    """Return the callbacks of a nested list, of a `CallbackList` or of None, in their order."""
    return [x for x in tree.flatten(getattr(callbacks, "callbacks", callbacks)) if x is not None]


def _positive(count: Any) -> int | None:
    """Return a count, or None for anything else. To tf_keras, -1 means until the data ends."""
    return int(count) if isinstance(count, Integral) and int(count) > 0 else None


class PlannedFit(NamedTuple):
    x: Any
    rows: int | None  # Arrays have so many training rows. A stream has None.
    batch_size: int | None
    epochs: range  # These are the indices of the epochs that will run.
    steps_per_epoch: int | None
    shuffle: bool
    validation_data: Any
    has_validation_data: bool  # This counts a `validation_split` too.
    validation_steps: int | None
    validations: int  # So many epochs end with a validation.
    callbacks: list[Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "PlannedFit":
        """Read the arguments of `fit` by name, or its local variables once it has begun."""
        x, held_out = given.get("x"), given.get("validation_data")
        fraction = given.get("validation_split") if held_out is None else None
        rows = _count_rows(x)
        if rows is not None and fraction:
            rows = math.floor(rows * (1 - fraction))
        last = _positive(given.get("epochs", 1)) or 0
        epochs = range(_positive(given.get("initial_epoch")) or 0, last)
        is_validated = held_out is not None or bool(fraction)
        return cls(
            x,
            rows,
            _positive(given.get("batch_size")),
            epochs,
            _positive(given.get("steps_per_epoch")),
            bool(given.get("shuffle", True)),
            held_out,
            is_validated,
            _positive(given.get("validation_steps")),
            _count_validations(epochs, given.get("validation_freq", 1)) if is_validated else 0,
            listed(given.get("callbacks")),
        )

    def batches(self) -> int | None:
        """Return the number of batches in the training data, or None if that is not known."""
        if self.rows is not None:
            # With `steps_per_epoch` alone, Keras makes the batches as large as that takes.
            by_steps = self.steps_per_epoch and math.ceil(self.rows / self.steps_per_epoch)
            size = self.batch_size or by_steps or DEFAULT_BATCH_SIZE
            return _positive(math.ceil(self.rows / size))
        if is_dataset(self.x):
            return _positive(int(self.x.cardinality()))
        if inspect.isgenerator(self.x):
            return None
        try:
            return _positive(getattr(self.x, "num_batches", None) or len(self.x))
        except (TypeError, NotImplementedError):  # An endless source has no length.
            return None

    def has_callback(self, kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in self.callbacks)


def _count_rows(x: Any) -> int | None:
    if not isinstance(x, dict | list | tuple) and not columns.shape_of(x):
        return None
    path, leaf = next(structures.leaves(x), ((), None))
    if shape := columns.shape_of(leaf):
        return shape[0]
    rows = x[path[0]] if isinstance(x, dict) and path else x
    return len(rows) if isinstance(rows, list | tuple) else 0  # The rows are lists of numbers.


def _count_validations(epochs: range, frequency: Any) -> int:
    if every := _positive(frequency):
        return max(epochs.stop // every - epochs.start // every, 0)
    numbers = set(frequency) if isinstance(frequency, list | tuple | set | range) else ()
    return sum(number - 1 in epochs for number in numbers)
