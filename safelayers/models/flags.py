"""Whom the phase's training flag reaches: the model's own forward pass, and `compute_step`."""

import dataclasses
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from safelayers.frameworks import calls, keras, models, traces
from safelayers.frameworks.steps.common import StartAgain, wrap

_SCORES = (keras.losses.Loss, "call"), (keras.metrics.Metric, "update_state")


@dataclasses.dataclass
class HandWritten:
    """A `train_step` or `test_step` of the user's, while it runs."""

    model: Any
    training: bool
    has_lent_flag: bool = False  # to a call of the model that had none


hand_written: ContextVar[HandWritten | None] = ContextVar("hand_written", default=None)


def own_flag_passed(step: HandWritten) -> None:
    """A step that passes `training=True` itself means inference by no flag, as in Keras."""
    vars(step.model)["_safe_passes_own_flag"] = True
    if step.has_lent_flag:
        step.has_lent_flag = False
        raise StartAgain


def lent_flag(step: HandWritten) -> bool:
    """The flag for a call of the model that has none."""
    lends = step.training and "_safe_passes_own_flag" not in vars(step.model)
    step.has_lent_flag |= lends
    return lends


def as_in_keras(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a loss or a metric. A network that it calls, a perceptual one say, gets no flag."""
    with calls.outside_phase(), traces.setting(hand_written, None):
        return traces.with_autograph(method)(*args, **kwargs)


def exempt_own_scores(model: Any) -> None:
    """`compute_step` may call the losses and metrics that the model holds, by themselves."""
    for value in list(vars(model).values()):
        group = value.values() if isinstance(value, Mapping) else value
        for part in group if isinstance(value, (Mapping, list, tuple)) else [value]:
            for kind, method in _SCORES:
                if isinstance(part, kind) and models.is_custom(models.function_of(part)):
                    wrap(part, method, as_in_keras)
