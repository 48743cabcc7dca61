"""The `Guard` callback turns a fault inside a compiled step into its error."""

from numbers import Integral

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, stack
from safelayers.models import fit_arguments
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

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    >>> model.compile("sgd", AutoCrossentropy())
    >>> model.fit(np.ones((1, 2)), np.array([3]), callbacks=[Guard()], verbose=0)
    Traceback (most recent call last):
    safelayers.SafeLayersError: AutoCrossentropy got the label 3, ...
    fit stopped at step 1 of epoch 1. That step changed no weight.
    """

    def __init__(self, max_skips: int = 0) -> None:
        super().__init__()
        if isinstance(max_skips, bool) or not isinstance(max_skips, Integral) or max_skips < 0:
            raise SafeLayersError(
                f"Guard got max_skips={max_skips!r}. Pass the number of steps that may be passed "
                "over, or 0 to stop at the first."
            )
        self.max_skips = min(int(max_skips), 2**24)  # The fault record counts in float32.

    def set_model(self, model: KerasModel) -> None:
        super().set_model(model)
        guard(model)
        # The first `fit` began before the model was guarded, so its arguments are checked here.
        if (names := stack.loop()).get("function") == "fit" and names["self"] is model:
            fit_arguments.check_fit(model, names)
