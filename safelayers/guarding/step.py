"""This module holds the state of one guarded step of training, testing or prediction."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any

from safelayers.frameworks import KerasModel, KerasVariable, Tensor, introspection, keras
from safelayers.guarding.backup import Backup
from safelayers.guarding.fault_log import Check, FaultLog, either


class Task(enum.Enum):
    """Each value is the word in the names of Keras's methods, such as `train_step`."""

    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


@dataclasses.dataclass(eq=False)
class Step:
    """This is one run of `train_step`, `test_step` or `predict_step`. Under XLA it is one trace."""

    model: KerasModel
    task: Task
    method: Callable[..., Any]
    args: tuple[Any, ...]  # These are the batch, and on JAX the model's state before it.
    stopped: Tensor = False  # After an earlier step has failed, this one must change nothing.
    skips: Tensor | None = None  # So many steps may still be skipped, if `max_skips` was given.
    log: FaultLog = dataclasses.field(default_factory=FaultLog)
    backup: Backup = dataclasses.field(default_factory=Backup)

    # The sums of the rows of the inputs, and of the rest of the batch, show where data is NaN.
    row_sums: tuple[list[Tensor], list[Tensor]] = dataclasses.field(
        default_factory=lambda: ([], [])
    )
    checks_own_loss: bool = False  # The caller of `compute_loss` will check the total.
    has_checked_loss: bool = False
    scales_loss: bool = False
    # These are the ids of the weights whose update by an optimizer has been checked.
    checked_weights: set[int] = dataclasses.field(default_factory=set)
    # The update left these slots as they were if one of the first so many checks had failed.
    skipped_slots: tuple[list[KerasVariable], int] = dataclasses.field(
        default_factory=lambda: ([], 0)
    )
    # A runner may offer to make a provably finite update itself, once the step's verdict is known.
    # This takes the optimizer, gradients, weights and the update, and says whether it will.
    postpone_update: Callable[..., bool] | None = None
    # Losses and metrics leave results here, so that the others need not compute them again.
    shared: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    # The search for a NaN sets these two, to see the gradients and to train on one term alone.
    on_gradients: Callable[[list[KerasVariable], Tensor], None] | None = None
    choose_loss: Callable[[dict[str | None, Tensor], list[Tensor], Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        self.training, self.predicting = self.task is Task.TRAIN, self.task is Task.PREDICT
        self.is_hand_written = introspection.overrides(self.model, f"{self.task.value}_step")
        self.layers = introspection.layers_in(self.model)

    @functools.cached_property
    def runs_user_code(self) -> bool:
        """Return whether the user wrote the model's class, or that of one of its layers."""
        return self.has_custom_method or any(map(introspection.runs_user_code, self.layers))

    @property
    def has_custom_method(self) -> bool:
        """Return whether the user wrote the step, on the model's class or on the model itself."""
        return introspection.is_custom(getattr(self.method, "__func__", self.method))

    @property
    def data(self) -> Any:
        return self.args[-1]

    def unpacked(self) -> tuple[Any, Any, Any]:
        """Return `x`, `y` and the weights. A hand-written step's longer tuple is all `x`."""
        if isinstance(self.data, tuple | list) and not 1 <= len(self.data) <= 3:
            return self.data, None, None
        return keras.utils.unpack_x_y_sample_weight(self.data)

    def has_failed(self) -> Tensor:
        """Return whether the step must be undone, by the checks so far on this replica."""
        return either(self.stopped, *(check.found for check in self.log.checks))

    def stops_run(self, check: Check) -> Tensor:
        """Return whether this check ends the whole run, and not only this step."""
        if self.skips is None or not check.stage:
            return check.found
        return check.found & (self.skips < 1)

    def needs_no_rollback(self) -> list[KerasVariable]:
        """Return the optimizer's slots that a failed step has left as they were."""
        slots, checks = self.skipped_slots
        return slots if checks == len(self.log.checks) else []
