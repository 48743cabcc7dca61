"""From arrays of any layout and range to pictures: uint8 RGB or RGBA, `(N, H, W, C)`."""

import colorsys

import numpy as np

from safelayers.images.formats import channel_axis

Range = tuple[float, float]

_IGNORED = (128, 128, 128)


def channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    return np.moveaxis(images, 1, 3) if channel_axis(images.shape) == 1 else images


class DisplayRange:
    """Works out the range of one series of images, from all that it has seen of them.

    One batch can mislead: a bright one in -1..1 has no negative value.
    """

    def __init__(self, stated: Range | None) -> None:
        self._stated = stated
        self._low, self._high = np.inf, -np.inf

    def usual_range(self, images: np.ndarray) -> Range | None:
        """Return the stated range, or a customary one that fits with some overshoot, or None."""
        if self._stated is not None or images.dtype == np.uint8:
            return self._stated or (0, 255)
        low, high = extremes(images)
        low, high = self._low, self._high = min(low, self._low), max(high, self._high)
        if low >= -0.2 and high <= 1.5:
            return (0, 1)
        if low >= -1.2 and high <= 1.2:
            return (-1, 1)
        dark = low >= 0 and (high > 8 or np.array_equal(images, np.round(images)))
        return (0, 255) if high <= 383 and (dark or (high > 64 and low >= -high / 4)) else None

    def picture(self, images: np.ndarray) -> np.ndarray:
        return to_picture(images, self.usual_range(images) or extremes(images))


def extremes(*batches: np.ndarray) -> Range:
    values = np.concatenate([batch[np.isfinite(batch)] for batch in batches])
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def to_picture(images: np.ndarray, value_range: Range) -> np.ndarray:
    """Convert images to grey, RGB or RGBA bytes. A NaN becomes black."""
    low, high = value_range
    scaled = (images.astype("float32") - low) * (255 / ((high - low) or 1))
    return np.nan_to_num(scaled).clip(0, 255).round().astype("uint8")


def _coloured(pictures: np.ndarray, channels: int) -> np.ndarray:
    if pictures.shape[3] == 1 and channels > 1:
        pictures = pictures.repeat(3, axis=3)
    missing = channels - pictures.shape[3]
    return np.pad(pictures, [(0, 0)] * 3 + [(0, max(missing, 0))], constant_values=255)


def _colour(label: int) -> tuple[float, ...]:
    if label < 0 or label == 255:
        return _IGNORED
    # Steps of the golden angle keep any few classes far apart in hue.
    return tuple(255 * part for part in colorsys.hsv_to_rgb((label - 1) * 0.618034 % 1, 1, 1))


def overlay(pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tint each pixel by its class in `labels`, `(N, H, W)`. Class 0 stays clear."""
    classes, index = np.unique(labels, return_inverse=True)
    colours = np.array([_colour(int(label)) for label in classes])[index.reshape(labels.shape)]
    result = _coloured(pictures, 3)
    tinted = labels != 0
    result[tinted, :3] = (result[tinted, :3] + colours[tinted]) / 2
    result[tinted, 3:] = 255
    return result


def side_by_side(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    height, channels = max(left.shape[1], right.shape[1]), max(left.shape[3], right.shape[3])
    halves = [
        np.pad(_coloured(half, channels), [(0, 0), (0, height - half.shape[1]), (0, 0), (0, 0)])
        for half in (left, right)
    ]
    return np.concatenate(halves, axis=2)
