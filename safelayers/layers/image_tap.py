"""A layer that lets `ImageSummary` see the images inside a compiled training step."""

import math
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasVariable,
    Layer,
    Tensor,
    dtype_of,
    image_buffers,
    is_concrete,
    keras,
    native,
    ops,
    register,
    stack,
    to_float,
)
from safelayers.guarding import dry_runs
from safelayers.images.formats import channel_axis, is_image_batch

_HEADER = 4  # The images' shape is stored before their pixels, in this many values.


@register
class ImageTap(Layer):
    """Passes its input through, and keeps the first few images of each training batch.

    `ImageSummary` writes them to TensorBoard under this layer's name. They are no weights: no
    saved model, checkpoint or export holds them, however and whenever it is made.

    The input is `(B, H, W)`, `(B, H, W, C)` or `(B, C, H, W)`, with C of 1, 3 or 4 and any
    dtype. The output is the input.

    Examples:
        >>> tap = ImageTap(name="augmented")
        >>> tuple(tap(np.zeros((2, 8, 8, 3), "float32")).shape), tap.weights
        ((2, 8, 8, 3), [])
    """

    def __init__(self, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name, **{**kwargs, "autocast": False})
        self.supports_masking = True
        self._count = 8
        self._values_per_image = 0  # The buffer holds this many values for each image.
        self._store: Any = None
        self._channel_axis: int | None = None
        self._dtype_seen = "float32"
        self._images_by_step: dict[int, np.ndarray]
        self.__dict__["_images_by_step"] = {}  # This keeps the dict from Keras's tracking.

    def build(self, input_shape: Any) -> None:
        shape = self._checked(input_shape)
        self._channel_axis = channel_axis(shape) if len(shape) == 4 else None
        channels = 1 if self._channel_axis is None else shape[self._channel_axis] or 4
        if None in shape[1:]:
            self._values_per_image = 256 * 256 * channels
        elif shape[0] is None:
            self._values_per_image = math.prod(shape[1:])
        else:  # This is the shape of one batch, and later ones may be larger.
            self._values_per_image = max(4 * math.prod(shape[1:]), 64 * 64 * channels)
        self._store = image_buffers.Store()
        self._allocate()

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if _is_training(training):
            self._keep(inputs)
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    @property
    def variables(self) -> list[KerasVariable]:
        return [] if self._store is None else list(self._store.variables)

    def reserve(self, count: int) -> bool:
        """Make room for `count` images. If this gives True, the step must be traced again."""
        if count <= self._count:
            return False
        self._count = count
        if self._store is not None:
            self._allocate()
        return self._store is not None

    def images_at(self, step: int) -> np.ndarray | None:
        """Return the latest images, `(N, H, W, C)`, for every callback that asks at this step."""
        if (images := self._take()) is not None:
            self._images_by_step.clear()
            self._images_by_step[step] = images
        return self._images_by_step.get(step)

    def wipe(self) -> None:
        self._take()
        self._images_by_step.clear()

    def _take(self) -> np.ndarray | None:
        batches = []
        for values in [] if self._store is None else self._store.take():
            shape = values[:_HEADER].astype(int)
            if shape.all():
                self._checked(shape.tolist())  # The channels may have been unknown until now.
                batches.append(values[_HEADER : _HEADER + shape.prod()].reshape(shape))
        if not batches:
            return None
        images = np.concatenate([b for b in batches if b.shape[1:] == batches[0].shape[1:]])
        return images.astype("uint8") if self._dtype_seen == "uint8" else images

    def _allocate(self) -> None:
        self._store.allocate(_HEADER + self._count * self._values_per_image)

    def _checked(self, shape: Any) -> tuple[Any, ...]:
        single = not isinstance(shape, dict) and all(isinstance(n, int | None) for n in shape)
        if not single:
            raise SafeLayersError(
                f"ImageTap {self.name!r} takes one batch of images, but got a structure: {shape}. "
                "Give each batch a tap of its own.",
                "shape_mismatch",
            )
        if not is_image_batch(tuple(shape)):
            raise SafeLayersError(
                f"ImageTap {self.name!r} got the shape {tuple(shape)}, but images are "
                "(batch, height, width), or have 1, 3 or 4 channels first or last. "
                "Put the tap where the images have such a shape, before any Flatten or "
                "convolution.",
                "shape_mismatch",
            )
        return tuple(shape)

    def _keep(self, images: Tensor) -> None:
        self._dtype_seen = dtype_of(images)
        images = ops.stop_gradient(to_float(images[: self._count]))
        if len(images.shape) == 3:
            images = images[..., None]
        elif self._channel_axis == 1:
            images = ops.transpose(images, (0, 2, 3, 1))
        images = _subsampled(ops.cast(images, "float32"), self._values_per_image)
        header = ops.stack([ops.cast(size, "float32") for size in ops.shape(images)])
        self._store.put(ops.concatenate([header, ops.reshape(images, (-1,))]))


def _is_training(training: Any) -> bool:
    """Return whether this call trains, in code that will not be exported.

    The flag alone does not tell: Keras 3 may not pass it, and a SavedModel traces it as True.
    """
    if dry_runs.in_dry_run():
        return False
    if stack.stepping_model("train_step") is not None:
        return True
    return native.current_trace() is None and is_concrete(training) and bool(training)


def _subsampled(images: Tensor, max_values: int) -> Tensor:
    """Take every n-th row and column, so that each image has at most `max_values` values."""
    _, height, width, channels = ops.shape(images)
    pixels = max_values // channels
    if isinstance(height * width * pixels, int):
        step, least, most = math.ceil(math.sqrt(height * width / pixels)) or 1, min, max
    else:
        ratio = ops.cast(height * width, "float32") / ops.cast(pixels, "float32")
        least, most = ops.minimum, ops.maximum
        step = most(ops.cast(ops.ceil(ops.sqrt(ratio)), "int32"), 1)
    rows = least(most(height // step, 1), pixels)
    columns = least(most(width // step, 1), pixels // rows)
    if isinstance(step, int):
        return images[:, : rows * step : step, : columns * step : step]
    images = ops.take(images, ops.arange(rows) * step, axis=1)
    return ops.take(images, ops.arange(columns) * step, axis=2)
