"""Moving masks with their images: the layers run on each pixel's coordinates, with the same draw.

The mask is then read at those coordinates, so that it keeps its dtype and its set of values.
"""

import dataclasses
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, Tensor, dtype_of, preprocessing
from safelayers.images import image_layers, randomness


@dataclasses.dataclass
class Frame:
    """The layout of one call's images. Images become `(B, H, W, C)`, or `(B, C, H, W)` if that is
    the layers' format; masks always become `(B, H, W, C)`."""

    xp: Any
    batched: bool
    channels_first: bool

    def to_batch(self, images: Tensor) -> Tensor:
        images = images if self.batched else images[None]
        return images if len(images.shape) == 4 else self._with_channel(images)

    def from_batch(self, images: Tensor, original: Tensor) -> Tensor:
        if len(original.shape) - self.batched == 2:
            images = self.xp.squeeze(images, 1 if self.channels_first else 3)
        return images if self.batched else self.xp.squeeze(images, 0)

    def mask_to_batch(self, mask: Tensor, images: Tensor, key: str) -> Tensor:
        if len(mask.shape) - self.batched in (2, 3):
            batch = self._last(self.to_batch(mask))
            sizes = zip(batch.shape[:3], self._last(images).shape[:3], strict=True)
            if all(a is None or b is None or a == b for a, b in sizes):
                return self._checked_size(batch, images, key)
        raise SafeLayersError(
            f"Augment got the mask {key!r} of shape {tuple(mask.shape)} for images of shape "
            f"{tuple(images.shape)[1 - self.batched :]}. {_SAME_SIZE}",
            "shape_mismatch",
        )

    def mask_from_batch(self, mask: Tensor, original: Tensor) -> Tensor:
        return self.from_batch(self._native(mask), original)

    def size(self, images: Tensor) -> tuple[Any, Any]:
        """Return the height and width of a batch."""
        shape = self.xp.shape(images)
        return (shape[2], shape[3]) if self.channels_first else (shape[1], shape[2])

    def coordinates(self, images: Tensor, layers: list[KerasLayer]) -> Tensor:
        """Return each pixel's place, from 1 up: 0 is for what comes from outside the frame.

        That is its row and its column; or just its number, which is quicker to move, if float32
        holds it and no layer blends pixels as it enlarges them.
        """
        xp, batch = self.xp, self.xp.shape(images)[0]
        height, width = self.size(images)
        blends = any(image_layers.is_a(layer, "CenterCrop RandomCrop Resizing") for layer in layers)
        if isinstance(height * width, int) and height * width < 2**23 and not blends:
            lines = [xp.reshape(xp.arange(1, height * width + 1), (height, width))]
        else:
            lines = [xp.arange(1, height + 1)[:, None], xp.arange(1, width + 1)]
        grid = [xp.broadcast_to(xp.cast(line, "float32"), (batch, height, width)) for line in lines]
        return self._native(xp.stack(grid, axis=3))

    def look_up(self, mask: Tensor, origins: Tensor) -> Tensor:
        """Return the mask at those coordinates.

        What is outside the frame gets an arbitrary pixel.
        """
        xp = self.xp
        origins = xp.cast(xp.maximum(self._last(origins) - 0.5, 0.0), "int32")
        if origins.shape[3] == 1:
            return self._gather(mask, 0, xp.squeeze(origins, 3))
        return self._gather(mask, *xp.unstack(origins, 2, axis=3))

    def filled(self, moved: Tensor, origins: Tensor, label: float) -> Tensor:
        """Return `moved` with `label` for what is outside the frame."""
        xp, dtype = self.xp, dtype_of(moved)
        outside = xp.full((), _checked_fill(label, dtype), "int32" if "int" in dtype else "float32")
        return xp.where(self._last(origins)[..., :1] > 0.5, moved, xp.cast(outside, dtype))

    def run(self, layer: KerasLayer, seed: Tensor, images: Tensor) -> Tensor:
        """Run `layer` in training, with draws that depend on `seed` alone."""
        if image_layers.is_a(layer, "CenterCrop RandomCrop"):
            return self._native(self._crop(images, layer, seed))
        if preprocessing.in_tf_data(images) and image_layers.is_a(
            layer, "Cropping2D ZeroPadding2D"
        ):
            return self._native(self._reframed(self._last(images), layer))
        if preprocessing.in_tf_data(images) and not preprocessing.runs_in_tf_data(layer):
            raise SafeLayersError(
                f"{type(layer).__name__} cannot run in tf.data on this backend, since it does not "
                "use TensorFlow's operations there. Put it in the model instead.",
                "unsafe_augmentation",
            )
        with randomness.seeded(layer, seed), image_layers.in_float32(layer):
            return image_layers.run(layer, images)

    def _reframed(self, images: Tensor, layer: KerasLayer) -> Tensor:
        """Crop or pad as Cropping2D or ZeroPadding2D would. They cannot run in `tf.data`."""
        if image_layers.is_a(layer, "ZeroPadding2D"):
            return self.xp.pad(images, [(0, 0), *layer.padding, (0, 0)])
        rows, columns = (slice(start, -end or None) for start, end in layer.cropping)
        return images[:, rows, columns]

    def window(
        self, layer: KerasLayer, seed: Tensor, images: Tensor
    ) -> tuple[Tensor, tuple[Any, Any]]:
        """Return a crop's top left corners, `(B, 2)`, and the height and width of its window."""
        xp, batch = self.xp, self.xp.shape(images)[0]
        (height, width), wanted = self.size(images), (layer.height, layer.width)
        least, most = (min, max) if isinstance(height * width, int) else (xp.minimum, xp.maximum)
        # A small image gives its largest window of the same proportions, which is then enlarged.
        rows = most(least(least(height, wanted[0]), width * wanted[0] // wanted[1]), 1)
        columns = most(least(least(width, wanted[1]), height * wanted[1] // wanted[0]), 1)
        room = xp.stack([xp.cast(n, "float32") for n in (height - rows, width - columns)])
        if image_layers.is_a(layer, "CenterCrop"):
            return xp.cast(room / 2, "int32")[None], (rows, columns)
        draws = xp.random.uniform((batch, 2), dtype="float32", seed=image_layers.FixedSeed(seed))
        return xp.cast(xp.minimum(draws * (room + 1), room), "int32"), (rows, columns)

    def _crop(self, images: Tensor, layer: KerasLayer, seed: Tensor) -> Tensor:
        """Crop the images.

        Keras's RandomCrop takes one window for the whole batch, and cannot be compiled. Its
        CenterCrop does not enlarge a small image whose size is known only at run time.
        """
        corners, (rows, columns) = self.window(layer, seed, images)
        xp, images, wanted = self.xp, self._last(images), (layer.height, layer.width)
        channels = xp.shape(images)[3]
        if self.batched:
            top, left = corners[:, :1, None], corners[:, 1:, None]
            window = self._gather(images, top + xp.arange(rows)[:, None], left + xp.arange(columns))
        else:
            window = xp.slice(
                images, (0, corners[0, 0], corners[0, 1], 0), (1, rows, columns, channels)
            )
        if tuple(window.shape[1:3]) == wanted:
            return window
        return xp.image.resize(window, wanted, data_format="channels_last")

    def _gather(self, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        xp = self.xp
        batch, height, width, channels = xp.shape(images)
        if self.batched:
            rows = rows + xp.arange(batch, dtype="int32")[:, None, None] * height
        return xp.gather(xp.reshape(images, (-1, channels)), rows * width + columns)

    def _checked_size(self, mask: Tensor, images: Tensor, key: str) -> Tensor:
        """Check a mask's size against its image's.

        In `tf.data`, sizes may be known only at run time.
        """
        if not preprocessing.in_tf_data(mask):
            return mask
        from safelayers.inputs.dataset_assertions import require

        xp = self.xp
        sizes = [xp.shape(x)[1:3] for x in (mask, self._last(images))]
        if not all(isinstance(n, int) for size in sizes for n in size):
            ours, theirs = map(xp.stack, sizes)
            message = [f"Augment got the mask {key!r} of size ", ours, " for an image of size "]
            require(xp.all(ours == theirs), [*message, theirs, f". {_SAME_SIZE}"])
        return mask

    def _with_channel(self, x: Tensor) -> Tensor:
        return self.xp.expand_dims(x, 1 if self.channels_first else 3)

    def _last(self, x: Tensor) -> Tensor:
        return self.xp.transpose(x, (0, 2, 3, 1)) if self.channels_first else x

    def _native(self, x: Tensor) -> Tensor:
        return self.xp.transpose(x, (0, 3, 1, 2)) if self.channels_first else x


_SAME_SIZE = 'A mask needs the height and width of its image: resize it with method="nearest".'


def _checked_fill(fill: float, dtype: str) -> float:
    if (dtype == "bool" or "int" in dtype) and np.array(fill).astype(dtype) != fill:
        raise SafeLayersError(
            f"Augment got mask_fill={fill}, which a mask of dtype {dtype} cannot hold. "
            "Choose another label, or cast the mask to int32.",
            "invalid_argument",
        )
    return fill
