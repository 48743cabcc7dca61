"""The one exception type."""


class SafeLayersError(ValueError):
    """Every error of safelayers: what was received, what was expected and what to change.

    >>> AutoCrossentropy()([3], [[2.0, -1.0, 0.5]])
    Traceback (most recent call last):
    safelayers.SafeLayersError: AutoCrossentropy got the label 3, but the model has 3 outputs, ...
    """

    __module__ = "safelayers"
    # Without this, autograph turns a ValueError's subclass into a StagingError.
    ag_pass_through = True
