"""Keras's random image layers, applied to an image and its masks with one draw for both."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from safelayers import structures
from safelayers.backend import (
    SafeLayersError,
    Tensor,
    dtype_of,
    image_layers,
    is_symbolic,
    keras,
    randomness,
    register,
    to_tensor,
)
from safelayers.backend.image_layers import is_a
from safelayers.images import CHANNELS, checked_range
from safelayers.layers import geometry
from safelayers.layers.pixel_range import PixelRange
from safelayers.structures import Path

Key = str | int

_RESIZING = "CenterCrop Cropping2D RandomCrop Resizing ZeroPadding2D"


@dataclasses.dataclass
class _Untracked:
    """The layers draw from Augment's seed. Kept from Keras, they add no state to the model."""

    layers: list[Any]


@register
class Augment(image_layers.SeededLayer):
    """Applies Keras's random layers to an image and its masks, with one draw a sample for both.

    Masks move by nearest neighbour and gain no new class; colour changes reach the image alone.
    The input is a dict, or any tuple or dict that holds the keys; all else in it comes back
    untouched, in a new container. Dtypes are kept. In inference nothing happens. Called by itself,
    outside any model, it augments unless `training=False`. It runs in `tf.data` on every backend.

    Args:
        layers: Keras's image layers, in order.
        image: the key, or the position in a tuple, of `(H, W, C)` or `(B, H, W, C)` images.
        mask: the key or position of a mask, or a list of them. A mask has the image's height and
            width, and any dtype, with or without a channel axis.
        value_range: the values of black and white. Layers that state another range raise, and the
            result is clipped to it. By default the layers' own range is checked against the images.
        mask_fill: the label of pixels that come from outside the frame, under
            `fill_mode="constant"`. By default, the lowest label in that sample's mask.

    >>> augment = Augment([keras.layers.RandomFlip()], mask="mask")
    >>> mask = np.arange(64).reshape(4, 4, 4)
    >>> out = augment({"image": mask[..., None] / 64, "mask": mask}, training=True)
    >>> image, mask = ops.convert_to_numpy(out["image"]), ops.convert_to_numpy(out["mask"])
    >>> np.array_equal(image[..., 0] * 64, mask)
    True
    """

    def __init__(
        self,
        layers: Sequence[Any],
        image: Key = "image",
        mask: Key | Sequence[Key] | None = None,
        value_range: tuple[float, float] | None = None,
        mask_fill: float | None = None,
        **kwargs: Any,
    ) -> None:
        steps = flattened(layers)
        seeds = [step.seed for step in steps if getattr(step, "seed", None) is not None]
        super().__init__(seed=hash(tuple(seeds)) if seeds else None, **kwargs)
        self.image, self.mask, self.mask_fill = image, mask, mask_fill
        self.value_range = checked_range(value_range, "Augment")
        if len({str(image), *self.masks}) <= len(self.masks):
            raise SafeLayersError(
                f"Augment got image={image!r} and mask={mask!r}. Each needs a key of its own."
            )
        for step in steps:
            _check_layer(step, bool(self.masks))
        self._steps = _Untracked(steps)
        self._range = PixelRange(steps, self.value_range)
        formats = [step.data_format for step in steps if hasattr(step, "data_format")]
        self._channels_first = "channels_first" in formats
        self.supports_jit = all(map(image_layers.compiles, steps))

    @property
    def masks(self) -> list[str]:
        """The keys of the masks."""
        if self.mask is None:
            return []
        return [str(self.mask)] if isinstance(self.mask, Key) else [str(key) for key in self.mask]

    def __call__(self, inputs: Any, *others: Any, training: Any = None, **kwargs: Any) -> Any:
        inputs = (inputs, *others) if others else inputs  # `Dataset.map` unpacks a tuple
        paths = self._locate(inputs)
        parts = {key: structures.at(inputs, path) for key, path in paths.items()}
        images = parts[str(self.image)]
        in_model = is_symbolic(images) or image_layers.inside_a_layer()
        if training is None and not in_model:
            training = True
        if not in_model and not training:
            return structures.replaced(inputs, {})
        in_tf_data = image_layers.in_tf_data(images)
        if not in_tf_data:
            parts = {key: to_tensor(value) for key, value in parts.items()}
        if "batched" not in kwargs:
            kwargs["batched"] = self._is_batch(list(parts.values()), in_model)
        if training is not None:
            kwargs["training"] = training
        # Keras's own `__call__` knows only the tensors of its backend.
        run = self.call if in_tf_data and training is not None else super().__call__
        outputs = run(parts, **kwargs)
        return structures.replaced(inputs, {path: outputs[key] for key, path in paths.items()})

    def build(self, input_shape: Any) -> None:
        self.built = True

    def call(
        self, inputs: Any, training: Any = None, seed: Tensor = None, batched: bool = True
    ) -> Any:
        if not training:
            return dict(inputs)
        original = inputs[str(self.image)]
        xp = image_layers.Operations(original)
        seed = self.next_seed(original) if seed is None else seed
        frame = geometry.Frame(xp, batched, self._channels_first)
        images = frame.to_batch(original)
        masks = {key: frame.mask_to_batch(inputs[key], images, key) for key in self.masks}
        fault = self._range.check(xp, images)
        images = xp.cast(images, "float32")
        moves = masks and any(map(image_layers.moves_pixels, self._steps.layers))
        origins = frame.coordinates(images) if moves else None
        for index, layer in enumerate(self._steps.layers):
            draw = randomness.fold(seed, index)
            images = self._range.around(layer, partial(frame.run, layer, draw), images)
            if origins is not None and image_layers.moves_pixels(layer):
                with image_layers.geometry_only(layer):
                    origins = frame.run(layer, draw, origins)
        images = self._range.restore(xp, images, dtype_of(original), fault)
        outputs = {**inputs, str(self.image): frame.from_batch(images, original)}
        for key, mask in masks.items() if origins is not None else ():
            moved = frame.look_up(mask, origins)
            if any(map(image_layers.reaches_outside, self._steps.layers)):
                moved = frame.filled(moved, mask, origins, self.mask_fill)
            outputs[key] = frame.mask_from_batch(moved, inputs[key])
        return outputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        """A height or width that training changes is unknown, since inference leaves it."""
        if isinstance(input_shape, dict):
            ours = (str(self.image), *self.masks)
            return {
                key: self.compute_output_shape(shape) if key in ours else shape
                for key, shape in input_shape.items()
            }
        shape = list(input_shape)
        if any(is_a(layer, _RESIZING) for layer in self._steps.layers):
            first = 2 if self._channels_first and len(shape) == 4 else 1
            shape[first : first + 2] = None, None
        return tuple(shape)

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        return {
            key: keras.KerasTensor(self.compute_output_shape(x.shape), x.dtype)
            for key, x in inputs.items()
        }

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layers": [keras.layers.serialize(layer) for layer in self._steps.layers],
            "image": self.image,
            "mask": self.mask if isinstance(self.mask, Key | None) else list(self.mask),
            "value_range": self.value_range,
            "mask_fill": self.mask_fill,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Augment":
        layers = [keras.layers.deserialize(layer) for layer in config["layers"]]
        return cls(**{**config, "layers": layers})

    def _locate(self, inputs: Any) -> dict[str, Path]:
        """Where the image and each mask are in `inputs`."""
        paths = {}
        for key in (str(self.image), *self.masks):
            found = list(structures.paths_to(key, inputs))
            if not found and self.image == "image" and not self.masks:
                found = list(structures.lone_image(inputs))
            if len(found) != 1:
                held = ", ".join(
                    structures.named("x", p) for p in structures.paths_to(None, inputs)
                )
                raise SafeLayersError(
                    f"Augment needs one entry with the key {key!r}, but found {len(found)}. Its "
                    f"input x holds {held or 'a single array'}. Set `image` and `mask` to keys of "
                    "a dict, or to positions in a tuple: Augment(layers, image=0, mask=1)."
                )
            paths[key] = found[0]
        return paths

    def _is_batch(self, parts: list[Tensor], in_model: bool) -> bool:
        """Whether the image, which comes first, has a batch axis. Rank 3 can be either."""
        if not all(_has_rank(part) for part in parts):
            raise SafeLayersError(
                "Augment got a tensor of unknown rank. Load it with safelayers.data.py_map, or "
                "with tf.io.decode_image(..., expand_animations=False), which keep the rank."
            )
        shape, *mask_shapes = (tuple(part.shape) for part in parts)
        if len(shape) in (2, 4):
            return len(shape) == 4
        if len(shape) == 3:
            one_sample = image_layers.sample_seeds.get() is not None or 2 in map(len, mask_shapes)
            if one_sample or (shape[0 if self._channels_first else 2] or 1) <= max(CHANNELS):
                return False
            if in_model or shape[0] is None or shape in mask_shapes:
                return True
        raise SafeLayersError(
            f"Augment got images of shape {shape}, and cannot tell their axes. Pass (batch, "
            "height, width, channels): add x[..., None] to grey images, or x[None] to a single one."
        )


def _has_rank(x: Tensor) -> bool:
    return getattr(x.shape, "rank", 0) is not None


def flattened(layers: Any) -> list[Any]:
    """The single layers in lists, Sequentials and Pipelines."""
    if is_a(layers, "Pipeline") or isinstance(layers, keras.Sequential):
        layers = layers.layers
    if isinstance(layers, Sequence) and not isinstance(layers, str):
        return [step for layer in layers for step in flattened(layer)]
    if not isinstance(layers, keras.layers.Layer):
        raise SafeLayersError(
            f"Augment takes Keras layers, but got {layers!r}. Pass instances, as in "
            "Augment([keras.layers.RandomFlip()]), and call a function beside Augment."
        )
    return [layers]


def _check_layer(layer: Any, has_mask: bool) -> None:
    name = type(layer).__name__
    if is_a(layer, "Rescaling Normalization") or layer.weights:
        raise SafeLayersError(
            f"Augment does nothing in inference, so the images would miss its {name} there. "
            "Move that layer into the model, or into `load`."
        )
    if is_a(layer, "MixUp CutMix Mosaic"):
        raise SafeLayersError(
            f"{name} mixes samples, and Augment would leave their labels unmixed. "
            'Map it over the batches instead, on a dict of "images" and "labels".'
        )
    known = image_layers.moves_pixels(layer) or image_layers.changes_colours_only(layer)
    if has_mask and not known:
        raise SafeLayersError(
            f"Augment cannot keep a mask in step with {name}, as it cannot tell where that layer "
            "puts each pixel. If it only changes colours, put it in a second Augment with no mask."
        )
