"""A guard state lasts from step to step within one running `fit`, `evaluate` or `predict`."""

import dataclasses
import threading
from typing import Any

from safelayers.guarding.bad_rows import GivenData
from safelayers.guarding.batch_buffer import BatchBuffer
from safelayers.guarding.step import Task


@dataclasses.dataclass(eq=False)
class GuardState:
    """This is one call's state. Calls in other threads, or from a callback, each have their own."""

    task: Task
    # This sentence tells the user where the call stopped. `{}` stands for the step's number.
    location: str
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    # `Guard` has opened this state in the middle of a call, so nothing closes it after an error.
    is_unwrapped: bool = False
    callback: object = None  # This callback of a `fit` also follows its validation.
    data: GivenData | None = None  # In this a message can find the row of a value that is NaN.
    epoch: int | None = None
    skips_before_epoch: int = 0
    max_skips: int = 0
    skips_left: int = 0
    steps_begun: int = 0
    executions: int = 0  # One execution makes `steps_per_execution` steps.
    # These are the first steps of the latest execution in this pass, and of the latest whole one.
    begun_at_step: int | None = None
    done_at_step: int | None = None
    has_users_callbacks: bool = False  # They may change what the step was traced with.
    is_executing: bool = False  # Keras's step function is running, and not a callback.
    # The step runner keeps here what the steps since the last reset have found.
    record: Any = None
    batches: BatchBuffer = dataclasses.field(default_factory=BatchBuffer)
    last_logs: Any = dataclasses.field(default_factory=dict)  # A skipped step returns these again.
