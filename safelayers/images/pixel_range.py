"""Keeping the images, Augment's `value_range` and that of each colour layer in agreement."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, dtype_of, preprocessing
from safelayers.guarding import faults
from safelayers.images import image_layers, tallies

Range = tuple[float, float]
_ENOUGH_FRAMES = 4  # so many dark ones at the start of a stream show that it has another range


@dataclasses.dataclass
class Survey:
    """What `pipeline` knows of the dataset for which it traces an `Augment`.

    With `is_dark` at None it is finding out: then every dark frame fails, and a bright one passes.
    """

    is_dark: bool | None = False
    matters: bool = False  # set by a check that would ask


survey: ContextVar[Survey | None] = ContextVar("survey", default=None)


def _text(value_range: Range) -> str:
    return "({:g}, {:g})".format(*value_range)


class PixelRange:
    def __init__(self, layers: list[Any], stated: Range | None) -> None:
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
                    f"images, as in {name}(..., value_range={_text(self._range)})."
                )
        if self._range is None and any(map(image_layers.clips_to_bytes, layers)):
            self._range, self._owner = (0, 255), "RandomContrast"

    @property
    def fears_darkness(self) -> bool:
        """Whether images in 0..1, or standardised ones, would pass for dark ones in this range."""
        return self._range is not None and self._range[1] > 100

    def check(self, xp: Any, images: Tensor, tally: Any, is_all: bool) -> Tensor | None:
        """Report images that cannot be in the range. Gives the flag for `restore`, if any.

        One frame can prove a range too narrow. Only a dataset can show it too wide: `is_all` if
        this batch stands for one, and otherwise `tally` counts the frames until one is bright.
        """
        if self._range is None or (dtype_of(images) == "uint8" and self._range == (0, 255)):
            return None
        low, high = self._range
        values = xp.cast(images, "float32")
        least, most = xp.min(values), xp.max(values)
        margin = (high - low) / 4  # for the overshoot of bicubic resizing, or a little noise
        bad = (least < low - margin) | (most > high + margin)
        if self.fears_darkness and "float" in dtype_of(images):
            dark = (least < 0) & (most < 16)
            if not self._stated:  # only the user can say that such images are merely dark
                dark |= (most > 0) & (most <= 1.25)
            black = (least == 0) & (most == 0)  # which it is in any range
            if (known := survey.get()) is None:
                frames = _ENOUGH_FRAMES if is_all else xp.shape(images)[0]
                amount = xp.cast(dark, "int32") * frames
                count = tallies.add(tally, amount + xp.cast(~dark & ~black, "int32") * tallies.FULL)
                bad |= dark & (count >= _ENOUGH_FRAMES) & (count < tallies.FULL)
            else:
                known.matters = True
                if known.is_dark is None:
                    bad = dark | black
                elif known.is_dark:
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

        return faults.report(bad, describe, lambda: [least, most], assertion=False)

    def around(self, layer: Any, run: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Run a layer, in 0..255 if it knows no other range."""
        if self._range is None or not image_layers.clips_to_bytes(layer):
            return run(images)
        low, high = self._range
        scale = 255 / (high - low)
        return run((images - low) * scale) / scale + low

    def restore(self, xp: Any, images: Tensor, dtype: str, fault: Tensor | None) -> Tensor:
        """The augmented images in their first dtype, and in the stated range."""
        if self._stated and self._range is not None:
            images = xp.clip(images, *self._range)
        if dtype == "bool":
            return images > 0.5
        if "int" in dtype:
            limits = np.iinfo(dtype)
            return xp.cast(xp.clip(xp.round(images), float(limits.min), float(limits.max)), dtype)
        return xp.cast(images if fault is None else faults.poison(images, fault), dtype)
