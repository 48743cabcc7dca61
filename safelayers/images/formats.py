"""How the axes and the range of a batch of images are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import keras

CHANNELS = (1, 3, 4)


def channel_axis(shape: Sequence[int | None]) -> int | None:
    """Return where a rank-4 batch has 1, 3 or 4 channels: 1, 3 or nowhere.

    Keras's format breaks ties.
    """
    order = (1, 3) if keras.backend.image_data_format() == "channels_first" else (3, 1)
    known = [axis for axis in order if shape[axis] in CHANNELS]
    return next(iter(known + [axis for axis in order[:1] if shape[axis] is None]), None)


def is_image_batch(shape: Sequence[int | None]) -> bool:
    """Return whether this is a shape of grey, RGB or RGBA images."""
    return len(shape) == 3 or (len(shape) == 4 and channel_axis(shape) is not None)


def checked_range(value_range: Any, owner: str) -> tuple[float, float] | None:
    """Return a `value_range` argument as a pair of floats."""
    if value_range is None:
        return None
    bounds = np.asarray(value_range)
    numeric = bounds.shape == (2,) and bounds.dtype.kind in "iuf" and np.isfinite(bounds).all()
    if not numeric or bounds[0] >= bounds[1]:
        raise SafeLayersError(
            f"{owner} got value_range={value_range!r}, but it takes the values of black and of "
            "white, in that order: (0, 1), (0, 255) or (-1, 1), say.",
            "invalid_argument",
        )
    return float(bounds[0]), float(bounds[1])
