"""What `Augment` must know of Keras's image layers, and of running on `tf.data`'s tensors."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import keras as keras3

from safelayers.frameworks import (
    KerasLayer,
    Tensor,
    internals,
    keras,
    native,
    ops,
    preprocessing,
    random_state,
)
from safelayers.frameworks.counters import LayerWithCounters
from safelayers.frameworks.introspection import layers_in
from safelayers.frameworks.preprocessing import comes_from, in_tf_data
from safelayers.images import pipeline_samples
from safelayers.images.randomness import all_overridden, overridden, seeded

_GEOMETRIC = (
    "CenterCrop Cropping2D RandomCrop RandomElasticTransform RandomFlip RandomHeight "
    "RandomPerspective RandomRotation RandomShear RandomTranslation RandomWidth RandomZoom "
    "Resizing ZeroPadding2D"
)


def is_a(layer: KerasLayer, names: str) -> bool:
    """Return whether `layer` is one of these of Keras's layers, which not every generation has."""
    return isinstance(layer, tuple(getattr(keras.layers, name, ()) for name in names.split()))


def moves_pixels(layer: KerasLayer) -> bool:
    return is_a(layer, f"{_GEOMETRIC} RandAugment")


def reaches_outside(layer: KerasLayer) -> bool:
    """Return whether some pixels of the layer's result may come from no pixel of its input."""
    if is_a(layer, "Resizing"):
        return getattr(layer, "pad_to_aspect_ratio", False)
    constant = getattr(layer, "fill_mode", None) == "constant"
    return constant or is_a(layer, "RandomPerspective ZeroPadding2D")


def changes_colours_only(layer: KerasLayer) -> bool:
    known = comes_from(layer, "preprocessing.image_preprocessing", "regularization")
    return known and not moves_pixels(layer) and not is_a(layer, "AugMix")


def is_layer(x: Any) -> bool:
    """Return whether `x` is a layer of either Keras.

    Those of Keras 3 also serve a `tf_keras` pipeline.
    """
    return isinstance(x, keras.layers.Layer | keras3.layers.Layer)


def mixes(layer: KerasLayer) -> bool:
    """Return whether the layer makes each result of several samples."""
    names = ("CutMix", "MixUp", "Mosaic")
    return isinstance(layer, tuple(getattr(keras3.layers, name, ()) for name in names))


def mixed(layer: KerasLayer, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run a MixUp or CutMix. Return the images, each one's partner, and its own share, `(B, 1)`."""
    xp, grey = Operations(images), len(images.shape) == 3
    axis = 1 if layer.data_format == "channels_first" else 3
    images = xp.expand_dims(images, axis) if grey else images
    with seeded(layer, seed), in_float32(layer), on_backend_of(layer, images):
        draw = layer.get_random_transformation(images, training=True)
        images = layer.transform_images(images, draw, training=True)
    shares = draw["mix_weight"]
    if "batch_masks" in draw:  # CutMix's own weight is that of a patch between the pixels
        shares = 1 - xp.mean(xp.cast(draw["batch_masks"], "float32"), (1, 2, 3))
    shares = xp.reshape(xp.cast(shares, "float32"), (-1, 1))
    return xp.squeeze(images, axis) if grey else images, draw["permutation_order"], shares


def flips(layer: KerasLayer, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether a RandomFlip reverses each image's rows, and whether its columns."""
    xp = Operations(images)
    batch = xp.shape(images)[0]
    shape = (1, 2, 2) if getattr(layer, "data_format", None) == "channels_first" else (2, 2, 1)
    probe = xp.broadcast_to(xp.reshape(xp.cast(xp.arange(4), "float32"), shape), (batch, *shape))
    corner = layer(probe, training=True)[:, 0, 0, 0]
    return corner > 1, corner % 2 > 0


def run(layer: KerasLayer, images: Tensor) -> Tensor:
    """Run `layer` in training.

    A single image is flipped directly, as Keras flips first and then chooses.
    """
    if type(layer) is not keras.layers.RandomFlip or images.shape[0] != 1 or not in_tf_data(images):
        return layer(images, training=True)
    tf = sys.modules["tensorflow"]
    first = 2 if getattr(layer, "data_format", None) == "channels_first" else 1
    axes = tf.where(tf.concat(flips(layer, images), 0))[:, 0] + first
    return tf.ensure_shape(tf.reverse(images, axes), images.shape)


def is_stock_image_layer(layer: KerasLayer) -> bool:
    return comes_from(layer, "preprocessing.image_preprocessing")


def is_random_image_layer(layer: KerasLayer) -> bool:
    named = type(layer).__name__.startswith("Random")  # Users tend to name their own layers so.
    return named or (random_state.has_own(layer) and is_stock_image_layer(layer))


def value_range_of(layer: KerasLayer) -> tuple[float, float] | None:
    found = preprocessing.stated_range(layer)
    return None if found is None else (found[0], found[1])


def clips_to_bytes(layer: KerasLayer) -> bool:
    """Return whether the layer clips to 0..255, with no argument to say otherwise."""
    return is_a(layer, "RandomContrast") and value_range_of(layer) is None


def compiles(layer: KerasLayer) -> bool:
    """Return whether XLA can run the layer."""
    if is_a(layer, "RandomElasticTransform"):  # The size of its kernel is drawn at random.
        return False
    if is_a(layer, "RandomCrop") or (preprocessing.WARPS_COMPILE and moves_pixels(layer)):
        return True
    return all(getattr(part, "supports_jit", True) for part in layers_in(layer))


def in_a_model() -> bool:
    """Return whether a layer's `call` is running, or a step that gives its layers their flag."""
    return internals.inside_layer() or internals.current_flag() is not None


class Operations:
    """Keras's operations for the framework that owns `x`: in `tf.data`, always TensorFlow."""

    def __init__(self, x: Tensor) -> None:
        self._backend = preprocessing.backend_for(x)

    def gather(self, rows: Tensor, index: Tensor) -> Tensor:
        """Take rows whose indices are in range.

        TensorFlow's `take` would first wrap negative ones.
        """
        if self._backend.name == "tensorflow":
            return sys.modules["tensorflow"].gather(rows, index)
        return self.take(rows, index, axis=0)

    def __getattr__(self, name: str) -> Any:
        if name in ("image", "random"):
            return getattr(self._backend, name)
        in_core = name in ("cast", "shape", "slice", "stop_gradient", "unstack")
        return getattr(self._backend.core if in_core else self._backend.numpy, name)


def on_backend_of(layer: KerasLayer, x: Tensor) -> contextlib.AbstractContextManager[None]:
    """Make a layer's methods use the framework of `x`, as Keras does only in `__call__`."""
    return all_overridden(
        (part, {"backend": preprocessing.backend_for(x)}) for part in layers_in(layer)
    )


def in_float32(layer: KerasLayer) -> contextlib.AbstractContextManager[None]:
    """Make a layer compute in float32.

    Half precision holds neither a coordinate nor an exact angle.
    """
    attributes = preprocessing.float32_attributes()
    return all_overridden((part, attributes) for part in layers_in(layer))


def _copied(draw: Any) -> Any:
    """Copy a layer's draw, because Keras 3.10 rearranges an affine transform in place on torch."""
    if isinstance(draw, dict):
        return {name: _copied(part) for name, part in draw.items()}
    return native.snapshot(draw) if ops.is_tensor(draw) else draw


@contextlib.contextmanager
def one_draw(layer: KerasLayer) -> Iterator[None]:
    """Spare a layer's later runs on one seed the work of making the same draw again."""
    draw: Any = getattr(layer, "get_random_transformation", None)
    draws: list[Any] = []

    def first_draw(*args: Any, **kwargs: Any) -> Any:
        if not draws:
            draws.append(draw(*args, **kwargs))
        return _copied(draws[0])

    draws_later = is_a(layer, "RandomElasticTransform")
    with overridden(
        layer, **({"get_random_transformation": first_draw} if draw and not draws_later else {})
    ):
        yield


def geometry_only(layer: KerasLayer) -> contextlib.AbstractContextManager[None]:
    """Make a layer move whole pixels, fill with 0 and change no value."""
    plain = {"antialias": False, "fill_value": 0.0, "value_range": (0.0, 2.0**24)}
    settings = plain | preprocessing.NEAREST

    def changes(part: Any) -> dict[str, Any]:
        if moves_pixels(part):
            return {name: value for name, value in settings.items() if name in vars(part)}
        return {"transform_images": lambda images, *args, **kwargs: images}

    return all_overridden((part, changes(part)) for part in layers_in(layer))


class AugmentBase(LayerWithCounters):
    """A layer with a stream of seeds, in a model and in `tf.data`. It never casts its inputs."""

    autograph_info__ = None  # This keeps autograph off the layer in a map, on every backend.

    def __init__(self, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._first_seed = random.randrange(10**9) if seed is None else seed % 10**9
        self._seeds = random_state.new(self._first_seed)

    @property
    def masks(self) -> list[str]:
        """The keys of the masks."""
        raise NotImplementedError

    def next_seed(self, images: Tensor) -> Tensor:
        if not in_tf_data(images):
            return random_state.next_seed(self._seeds)
        tf = sys.modules["tensorflow"]
        if (sample := pipeline_samples.sample_of(images)) is not None:
            return next(sample.seeds)
        if "_parallel_seeds" not in vars(self):
            with tf.init_scope():  # Unlike Keras's generator, this is safe in a parallel map.
                generator = tf.random.Generator.from_seed(self._first_seed)
            self._parallel_seeds = lambda: generator.uniform((2,), 0, 10**9, tf.int32)
        return self._parallel_seeds()


class FixedSeed(keras3.random.SeedGenerator):
    """A seed of shape `(2,)`, in the form that Keras's random functions accept."""

    def __init__(self, seed: Tensor) -> None:
        self.next = lambda ordered=True: seed
