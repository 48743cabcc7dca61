"""Which way a metric improves, for the callbacks that monitor it."""


class LowerIsBetter:
    """Spares `EarlyStopping` and `ModelCheckpoint` their `mode="min"`."""

    _direction = "down"
