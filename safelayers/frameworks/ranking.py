"""Which way a metric improves, for the callbacks that monitor it."""


class HigherIsBetter:
    """Spares `EarlyStopping` and `ModelCheckpoint` their `mode="max"`."""

    _direction = "up"


class LowerIsBetter:
    """Spares `EarlyStopping` and `ModelCheckpoint` their `mode="min"`."""

    _direction = "down"
