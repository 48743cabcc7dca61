"""Keras's random image layers, applied to an image, its masks and its boxes with one draw."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    Tensor,
    dtype_of,
    is_symbolic,
    keras,
    preprocessing,
    register,
    to_tensor,
)
from safelayers.images import (
    box_layers,
    geometry,
    image_layers,
    pipeline_samples,
    randomness,
    targets,
)
from safelayers.images.boxes import Boxes, agreed_format, dense
from safelayers.images.formats import CHANNELS, checked_range
from safelayers.images.image_layers import is_a
from safelayers.images.pixel_range import PixelRange
from safelayers.images.targets import Key, as_keys
from safelayers.inputs import structures

_RESIZING = "CenterCrop Cropping2D RandomCrop Resizing ZeroPadding2D"


@dataclasses.dataclass
class _Untracked:
    """A holder that hides layers from Keras.

    They draw from Augment's seed, and need add no state.
    """

    layers: list[KerasLayer]


@register
class Augment(image_layers.AugmentBase):
    """Applies Keras's random layers to an image, its masks and its boxes, with one draw a sample.

    Masks move by nearest neighbour and gain no new class; colour changes reach the image alone.
    The input is a dict, or any tuple or dict that holds the keys; all else in it comes back
    untouched, in a new container, but what looks like a mask or boxes must be named. Dtypes are
    kept. In inference nothing happens. Called by itself, outside any model, it augments unless
    `training=False`. It runs in `tf.data` on every backend.

    Args:
        layers: Keras's image layers, in order.
        image: the key, or the position in a tuple, of `(H, W, C)` or `(B, H, W, C)` images.
        mask: the key or position of a mask, or a list of them. A mask has the image's height and
            width, and any dtype, with or without a channel axis.
        value_range: the values of black and white. Layers that state another range raise, and the
            result is clipped to it. By default the layers' own range is checked against the images.
        mask_fill: the label of pixels that come from outside the frame, under
            `fill_mode="constant"`, or a dict of such labels by the masks' keys.
        boxes: the key or position of `(N, 4)` boxes for each image, or of Keras's dict of "boxes"
            and "labels". Rows of -1 are padding, which a box that leaves the frame becomes too.
        bounding_box_format: one of Keras's, such as "xyxy". By default, the one of the layers.
        keep: keys or positions of parts that look like masks or boxes, but are meant to stay.

    Examples:
        >>> augment = Augment([keras.layers.RandomFlip()], mask="mask")
        >>> mask = np.arange(64).reshape(4, 4, 4)
        >>> out = augment({"image": mask[..., None] / 64, "mask": mask}, training=True)
        >>> image, mask = ops.convert_to_numpy(out["image"]), ops.convert_to_numpy(out["mask"])
        >>> np.array_equal(image[..., 0] * 64, mask)
        True
    """

    def __init__(
        self,
        layers: Sequence[KerasLayer],
        image: Key = "image",
        mask: Key | Sequence[Key] | None = None,
        value_range: tuple[float, float] | None = None,
        mask_fill: float | Mapping[Key, float] | None = None,
        *,
        boxes: Key | None = None,
        bounding_box_format: str | None = None,
        keep: Key | Sequence[Key] | None = None,
        **kwargs: Any,
    ) -> None:
        steps = flattened(layers)
        seeds = [step.seed for step in steps if getattr(step, "seed", None) is not None]
        super().__init__(seed=hash(tuple(seeds)) if seeds else None, **kwargs)
        self.image, self.mask, self.boxes, self.keep = image, mask, boxes, keep
        if isinstance(mask_fill, Mapping):
            mask_fill = {str(key): label for key, label in mask_fill.items()}
        self.mask_fill = mask_fill
        self.value_range = checked_range(value_range, "Augment")
        self.bounding_box_format = agreed_format(steps, bounding_box_format)
        keys = [str(image), *self.masks, *as_keys(boxes), *as_keys(keep)]
        if len(set(keys)) < len(keys):
            raise SafeLayersError(
                f"Augment got image={image!r}, mask={mask!r}, boxes={boxes!r} and keep={keep!r}. "
                "Each needs a key of its own.",
                "invalid_argument",
            )
        if boxes is not None and self.bounding_box_format is None:
            raise SafeLayersError(
                f"Augment got boxes={boxes!r}, but not what their four numbers mean. Pass "
                'bounding_box_format="xyxy", "xywh", "rel_yxyx" or another of Keras\'s formats.',
                "invalid_argument",
            )
        for step in steps:
            _check_layer(step, bool(self.masks), boxes is not None)
        self._steps = _Untracked(steps)
        self._roles = targets.Roles(
            str(image),
            self.masks,
            None if boxes is None else str(boxes),
            as_keys(keep),
            self.bounding_box_format is not None,
        )
        self._range = PixelRange(steps, self.value_range)
        self.counters = self._range.counters
        formats = [step.data_format for step in steps if hasattr(step, "data_format")]
        self._channels_first = "channels_first" in formats
        self.supports_jit = all(map(image_layers.compiles, steps))

    @property
    def masks(self) -> list[str]:
        """The keys of the masks."""
        return as_keys(self.mask)

    @property
    def _box_key(self) -> str:
        return self._roles.boxes or targets.BOXES

    def __call__(self, inputs: Any, *others: Any, training: Any = None, **kwargs: Any) -> Any:
        inputs = (inputs, *others) if others else inputs  # `Dataset.map` unpacks a tuple.
        paths = self._roles.locate(inputs)
        parts = {key: structures.at(inputs, path) for key, path in paths.items()}
        images = parts[str(self.image)]
        in_model = is_symbolic(images) or image_layers.in_a_model()
        if training is None and not in_model:
            training = True
        if not in_model and not training:
            return structures.replaced(inputs, {})
        if self._box_key in parts:
            boxes, path = dense(parts[self._box_key]), paths[self._box_key]
            inputs = structures.replaced(inputs, {path: boxes})
            if isinstance(boxes, Mapping):  # Keras must not see the dict's other entries.
                boxes = {key: boxes[key] for key in ("boxes", "labels") if key in boxes}
            parts[self._box_key] = boxes
        in_tf_data = preprocessing.in_tf_data(images)
        if not in_tf_data:
            parts = {key: _as_tensors(value) for key, value in parts.items()}
        grids = [part for key, part in parts.items() if key != self._box_key]
        if "batched" not in kwargs:
            kwargs["batched"] = self._is_batch(grids, in_model)
        if not all(map(image_layers.changes_colours_only, self._steps.layers)):
            shape = tuple(grids[0].shape)[kwargs["batched"] :]
            size = shape[-2:] if self._channels_first else shape[:2]
            self._roles.refuse_unnamed_targets(inputs, paths, size, kwargs["batched"])
        if training is not None:
            kwargs["training"] = training
        # Keras's own `__call__` knows only the tensors of its backend.
        run = self.call if in_tf_data and training is not None else super().__call__
        if not in_model and not in_tf_data:  # Such a batch may be all the data that there is.
            kwargs["standalone"] = True
        outputs = run(parts, **kwargs)
        new = {(*paths[path[0]], *path[1:]): x for path, x in structures.leaves(dict(outputs))}
        return structures.replaced(inputs, new)

    def build(self, input_shape: Any) -> None:
        self.built = True

    def call(
        self,
        inputs: Any,
        training: Any = None,
        seed: Tensor = None,
        batched: bool = True,
        standalone: bool = False,
    ) -> Any:
        if not training:
            return dict(inputs)
        original, layers = inputs[str(self.image)], self._steps.layers
        xp = image_layers.Operations(original)
        seed = self.next_seed(original) if seed is None else seed
        frame = geometry.Frame(xp, batched, self._channels_first)
        images = frame.to_batch(original)
        keys = [key for key in inputs if key not in (str(self.image), self._box_key)]
        masks = {key: frame.mask_to_batch(inputs[key], images, key) for key in keys}
        for layer in layers:
            _check_layer(layer, bool(masks), self._box_key in inputs)
        fills = {key: self._fill(key) for key in masks}
        fault = self._range.check(xp, images, batched and standalone)
        images = xp.cast(images, "float32")
        moves = any(map(image_layers.moves_pixels, layers))
        origins = frame.coordinates(images, layers) if masks and moves else None
        boxes = None
        if self._box_key in inputs and moves:
            boxes = Boxes(inputs[self._box_key], str(self.bounding_box_format), frame, images)
        for index, layer in enumerate(layers):
            draw, before = randomness.fold(seed, index), images
            with image_layers.one_draw(layer):
                images = self._range.run_layer(layer, partial(frame.run, layer, draw), images)
                if origins is not None and image_layers.moves_pixels(layer):
                    with image_layers.geometry_only(layer):
                        origins = frame.run(layer, draw, origins)
                if boxes is not None and image_layers.moves_pixels(layer):
                    boxes.follow(layer, draw, before, images)
        images = self._range.restore(xp, images, dtype_of(original), fault)
        outputs = {**inputs, str(self.image): frame.from_batch(images, original)}
        for key, mask in masks.items() if origins is not None else ():
            moved, fill = frame.look_up(mask, origins), fills[key]
            moved = moved if fill is None else frame.filled(moved, origins, fill)
            outputs[key] = frame.mask_from_batch(moved, inputs[key])
        if boxes is not None:
            outputs[self._box_key] = boxes.result(images)
        return outputs

    def _fill(self, key: str) -> float | None:
        """Return this mask's label for pixels from outside the frame, if there can be any."""
        layer = next(filter(image_layers.reaches_outside, self._steps.layers), None)
        fill = self.mask_fill.get(key) if isinstance(self.mask_fill, Mapping) else self.mask_fill
        if layer is not None and fill is None:
            raise SafeLayersError(
                f"{type(layer).__name__} brings in pixels from outside the frame, for which the "
                f"mask {key!r} has no label. Give Augment the class that the loss ignores, as in "
                "mask_fill=255, or the background's, as in mask_fill=0.",
                "unsafe_augmentation",
            )
        return None if layer is None else fill

    def compute_output_shape(self, input_shape: Any) -> Any:
        """A height or width that training changes is unknown, since inference leaves it."""
        if isinstance(input_shape, dict):
            ours = (str(self.image), *(self.masks or [targets.MASKS]))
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
        def spec(path: structures.Path, x: Any) -> Any:
            shape = x.shape if path[0] == self._box_key else self.compute_output_shape(x.shape)
            return keras.KerasTensor(shape, x.dtype)

        return structures.mapped(spec, inputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layers": [keras.layers.serialize(layer) for layer in self._steps.layers],
            "image": self.image,
            "mask": self.mask if isinstance(self.mask, Key | None) else list(self.mask),
            "value_range": self.value_range,
            "mask_fill": dict(self.mask_fill)
            if isinstance(self.mask_fill, Mapping)
            else self.mask_fill,
            "boxes": self.boxes,
            "bounding_box_format": self.bounding_box_format,
            "keep": self.keep if isinstance(self.keep, Key | None) else list(self.keep),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Augment":
        layers = [keras.layers.deserialize(layer) for layer in config["layers"]]
        return cls(**{**config, "layers": layers})

    def _is_batch(self, parts: list[Tensor], in_model: bool) -> bool:
        """Return whether the image, which comes first, has a batch axis. Rank 3 can be either."""
        if not all(_has_rank(part) for part in parts):
            raise SafeLayersError(
                "Augment got a tensor of unknown rank. Load it with safelayers.data.py_map, or "
                "with tf.io.decode_image(..., expand_animations=False), which keep the rank.",
                "unknown_rank",
            )
        shape, *mask_shapes = (tuple(part.shape) for part in parts)
        if len(shape) in (2, 4):
            return len(shape) == 4
        if len(shape) == 3:
            in_pipeline = pipeline_samples.sample_of(parts[0]) is not None
            one_sample = in_pipeline or 2 in map(len, mask_shapes)
            if one_sample or (shape[0 if self._channels_first else 2] or 1) <= max(CHANNELS):
                return False
            if in_model or shape[0] is None or shape in mask_shapes:
                return True
        raise SafeLayersError(
            f"Augment got images of shape {shape}, and cannot tell their axes. Pass (batch, "
            "height, width, channels): add x[..., None] to grey images, or x[None] to a single "
            "one.",
            "shape_mismatch",
        )


def _as_tensors(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {key: to_tensor(value) for key, value in part.items()}
    return to_tensor(part)


def _has_rank(x: Tensor) -> bool:
    return getattr(x.shape, "rank", 0) is not None


def flattened(layers: Any) -> list[KerasLayer]:
    """Return the single layers in lists, Sequentials and Pipelines."""
    if is_a(layers, "Pipeline") or isinstance(layers, keras.Sequential):
        layers = layers.layers
    if isinstance(layers, Sequence) and not isinstance(layers, str):
        return [step for layer in layers for step in flattened(layer)]
    if not isinstance(layers, keras.layers.Layer) and not image_layers.mixes(layers):
        raise SafeLayersError(
            f"Augment takes Keras layers, but got {layers!r}. Pass instances, as in "
            "Augment([keras.layers.RandomFlip()]), and call a function beside Augment.",
            "invalid_argument",
        )
    return [layers]


def _check_layer(layer: KerasLayer, has_mask: bool, has_boxes: bool) -> None:
    name = type(layer).__name__
    if is_a(layer, "Rescaling Normalization MaxNumBoundingBoxes") or layer.weights:
        raise SafeLayersError(
            f"Augment does nothing in inference, so the samples would miss its {name} there. "
            "Move that layer into the model, or into `load`.",
            "unsafe_augmentation",
        )
    if image_layers.mixes(layer):
        raise SafeLayersError(
            f"{name} mixes samples, and Augment would leave their labels unmixed. Give it to a "
            f"pipeline beside the Augment: pipeline(..., augment=[augment, {name}()]).",
            "unsafe_augmentation",
        )
    moves = image_layers.moves_pixels(layer)
    if (has_mask or has_boxes) and not moves and not image_layers.changes_colours_only(layer):
        what = "mask" if has_mask else "box"
        raise SafeLayersError(
            f"Augment cannot keep a {what} in step with {name}, as it cannot tell where that layer "
            f"puts each pixel. If it only changes colours, put it in a second Augment, with keep= "
            f"for the {what}.",
            "unsafe_augmentation",
        )
    if has_boxes and moves:
        box_layers.check_layer(layer)
