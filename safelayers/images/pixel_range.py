"""The test of whether images are in a colour layer's `value_range`, and its use in `Augment`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, Tensor, dtype_of, preprocessing
from safelayers.frameworks.counters import Counters
from safelayers.guarding import faults
from safelayers.images import image_layers, pipeline_samples

Range = tuple[float, float]
MIN_DARK_IMAGES = 4  # Fewer images than this may all be dark by chance.
# These layers use their range only to clip, so they treat 0..1 images rightly under (0, 255).
_SCALE_INVARIANT = (
    "RandomColorDegeneration RandomContrast RandomElasticTransform RandomGaussianBlur RandomHue "
    "RandomSaturation RandomSharpness"
)


class RangeComparison(NamedTuple):
    """Scalar tensors that tell how a batch of images lies in a range."""

    least: Tensor
    most: Tensor
    # Some pixel is far outside the range. One such image proves the range wrong.
    outside: Tensor
    # The images look rescaled or standardised, as a few may by chance. None where they cannot.
    too_dark: Tensor | None


def needs_full_scale(layer: KerasLayer) -> bool:
    """Return whether the layer spoils 0..1 images if its range is 0..255, as by adding to them."""
    if image_layers.is_a(layer, "RandomColorJitter"):
        return bool(layer.brightness_factor)
    if image_layers.is_a(layer, "RandomErasing"):
        return layer.fill_value is None  # It then fills with noise that spans the range.
    has_range = image_layers.value_range_of(layer) is not None
    return has_range and not image_layers.is_a(layer, _SCALE_INVARIANT)


def _is_wide(value_range: Range) -> bool:
    """Return whether 0..1 or standardised images would pass for dark ones in this range."""
    return value_range[1] > 100


def compare(xp: Any, images: Tensor, value_range: Range, refuse_unit: bool) -> RangeComparison:
    """Compare images with a range, using the operations `xp`.

    `refuse_unit` says whether images in 0..1 count as too dark, as standardised ones always do.
    """
    low, high = value_range
    values = xp.cast(xp.stop_gradient(images), "float32")
    least, most = xp.min(values, initial=math.inf), xp.max(values, initial=-math.inf)
    margin = (high - low) / 4  # Bicubic resizing overshoots, and so does a little noise.
    outside = (least < low - margin) | (most > high + margin)
    if not _is_wide(value_range) or "float" not in dtype_of(images):
        return RangeComparison(least, most, outside, None)
    too_dark = (least < -0.25) & (most < 16)
    if low < 0:  # Images that are really dark lie near `low`, and standardised ones near 0.
        too_dark &= least > -16
    if refuse_unit:
        too_dark |= (most > 0) & (most <= 1.25) & (least > -16)
    return RangeComparison(least, most, outside, too_dark)


def _text(value_range: Range) -> str:
    return "({:g}, {:g})".format(*value_range)


class PixelRange:
    """The range that an `Augment` and all its colour layers agree on."""

    def __init__(self, layers: list[KerasLayer], stated: Range | None) -> None:
        self._stated = stated is not None
        self._range, self._owner = stated, "Augment"
        for layer in layers:
            own, name = image_layers.value_range_of(layer), type(layer).__name__
            if own is not None and self._range is None:
                self._range, self._owner = own, name
            elif own is not None and self._range is not None and own != self._range:
                raise SafeLayersError(
                    f"{name} has value_range={_text(own)}, but {self._owner} has "
                    f"value_range={_text(self._range)}. Give every colour layer the range of the "
                    f"images, as in {name}(..., value_range={_text(self._range)}).",
                    "value_range",
                )
        if self._range is None and any(map(image_layers.clips_to_bytes, layers)):
            self._range, self._owner = (0, 255), "RandomContrast"
        # Only the user can say that images in 0..1 are merely dark, by stating the range.
        self._refuse_unit = not self._stated and any(map(needs_full_scale, layers))
        # These count the dark images and the bright batches that have been seen.
        self.counters = Counters(2) if self._range and _is_wide(self._range) else None

    def check(self, xp: image_layers.Operations, images: Tensor, is_all: bool) -> Tensor | None:
        """Report images that cannot be in the range, and return the flag for `restore`, if any.

        One image can prove a range too narrow, but only a dataset can show it too wide. `is_all`
        says that this batch stands for the whole dataset.
        """
        if self._range is None or (dtype_of(images) == "uint8" and self._range == (0, 255)):
            return None
        least, most, bad, dark = compare(xp, images, self._range, self._refuse_unit)
        if dark is not None and self.counters is not None:
            black = (least >= 0) & (most <= 0)  # A black image fits every range.
            if (sample := pipeline_samples.sample_of(images)) is None:
                size = MIN_DARK_IMAGES if is_all else xp.shape(images)[0]
                amounts = xp.stack(
                    [xp.cast(dark, "int32") * size, xp.cast(~dark & ~black, "int32")]
                )
                totals = self.counters.add(xp.cast(amounts, "float32"))
                bad |= dark & (totals[0] >= MIN_DARK_IMAGES) & (totals[1] < 1)
            else:
                sample.brightness.is_needed = True
                if sample.brightness.is_dark is None:
                    bad = dark | black
                elif sample.brightness.is_dark:
                    bad |= dark
        words = (
            f"{self._owner} has value_range={_text(self._range)}, but the images run from ",
            " to ",
            ". Give Augment and each colour layer the range that the images have, such as "
            "value_range=(0, 1) or (0, 255), or rescale the images.",
        )
        if preprocessing.in_tf_data(images):
            from safelayers.inputs.dataset_assertions import require

            require(~bad, [words[0], least, words[1], most, words[2]])
            return None

        def describe(least: float, most: float) -> str:
            return f"{words[0]}{least:.3g}{words[1]}{most:.3g}{words[2]}"

        return faults.report(
            bad, describe, lambda: [least, most], assertion=False, code="value_range"
        )

    def run_layer(
        self, layer: KerasLayer, run: Callable[[Tensor], Tensor], images: Tensor
    ) -> Tensor:
        """Run a layer, in 0..255 if it knows no other range."""
        if self._range is None or not image_layers.clips_to_bytes(layer):
            return run(images)
        low, high = self._range
        scale = 255 / (high - low)
        return run((images - low) * scale) / scale + low

    def restore(
        self, xp: image_layers.Operations, images: Tensor, dtype: str, fault: Tensor | None
    ) -> Tensor:
        """Return the augmented images in their first dtype, and in the stated range."""
        if self._stated and self._range is not None:
            images = xp.clip(images, *self._range)
        if dtype == "bool":
            return images > 0.5
        if "int" in dtype:
            limits = np.iinfo(dtype)
            return xp.cast(xp.clip(xp.round(images), float(limits.min), float(limits.max)), dtype)
        return xp.cast(images if fault is None else faults.poison(images, fault), dtype)
