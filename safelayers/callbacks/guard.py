"""The callback that turns a fault inside a compiled step into its error."""

from typing import Any

from safelayers.models.guarded import guard
from safelayers.models.loops import Lookout


class Guard(Lookout):
    """Stops any model at a fault, with its cause, its step and its fix. That step changes nothing.

    It catches what our losses, metrics and layers find in the values, an empty batch, and a loss,
    gradient or update that is not finite. A `SafeModel` needs no `Guard`. A model stays guarded
    once it has met one, in `predict` too; `Guard().set_model(model)` does only that.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    >>> model.compile("sgd", AutoCrossentropy())
    >>> model.fit(np.ones((1, 2)), np.array([3]), callbacks=[Guard()], verbose=0)
    Traceback (most recent call last):
    safelayers.SafeLayersError: AutoCrossentropy got the label 3, ...
    fit stopped at step 1 of epoch 1. That step changed no weight.
    """

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        guard(model)
