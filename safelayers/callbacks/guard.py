"""The `Guard` callback turns a fault inside a compiled step into its error."""

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from safelayers.codes import CODES
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, stack
from safelayers.models.guarded import guard
from safelayers.models.loops import GuardCallback


class Guard(GuardCallback):
    """Stops any model at a fault, with its cause, its step and its fix. That step changes nothing.

    It catches what our losses, metrics and layers find in the values, an empty batch, and a loss,
    gradient or update that is not finite. A `SafeModel` needs no `Guard`. A model stays guarded
    once it has met one, in `predict` too; `Guard().set_model(model)` does only that.

    Args:
        max_skips: So many training steps of one `fit` whose loss, gradient or update is not finite
            are taken back and passed over. The logs count them as `skipped_steps`. A wrong label
            is never skipped.
        allow: The codes of refusals that you mean, as their messages give them. They stay allowed
            for as long as the model is guarded, and `check` leaves them out too.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
        >>> model.compile("sgd", AutoCrossentropy())
        >>> model.fit(np.ones((1, 2)), np.array([3]), callbacks=[Guard()], verbose=0)
        Traceback (most recent call last):
        safelayers.SafeLayersError: AutoCrossentropy got the label 3, ...
        Error code: label_range
        fit stopped at step 1 of epoch 1. That step changed no weight.
    """

    def __init__(self, max_skips: int = 0, allow: str | Iterable[str] | None = ()) -> None:
        super().__init__()
        if isinstance(max_skips, bool) or not isinstance(max_skips, Integral) or max_skips < 0:
            raise SafeLayersError(
                f"Guard got max_skips={max_skips!r}. Pass the number of steps that may be passed "
                "over, or 0 to stop at the first.",
                "invalid_argument",
            )
        self.max_skips = min(int(max_skips), 2**24)  # The fault record counts in float32.
        codes = allow if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        self.allow = frozenset(() if allow is None else map(_checked_code, codes))

    def set_model(self, model: KerasModel) -> None:
        super().set_model(model)
        guard(model)
        names = stack.loop()
        if names.get("function") in ("fit", "evaluate", "predict") and names["self"] is model:
            self.adopt_loop(names)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        # In that first loop, other callbacks may stand before this one, and must not act on an
        # epoch that it has yet to judge. The callbacks after it keep their places.
        callbacks = getattr(stack.loop().get("callbacks"), "callbacks", [])
        if self in callbacks:
            callbacks.insert(0, callbacks.pop(callbacks.index(self)))


def _checked_code(code: object) -> str:
    if not isinstance(code, str) or code not in CODES:
        (nearest,) = difflib.get_close_matches(str(code).lower(), CODES, n=1, cutoff=0)
        raise SafeLayersError(
            f"Guard got {code!r} in allow, which is no code. The nearest is {nearest!r}. Copy the "
            "code from the last line of the error.",
            "invalid_argument",
        )
    if not CODES[code].can_be_allowed:
        raise SafeLayersError(
            f"Guard cannot allow {code!r}, since no right result is possible then. "
            f"{CODES[code].symptom} {CODES[code].fix}",
            "invalid_argument",
        )
    return code
