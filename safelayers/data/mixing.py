"""`MixUp` and `CutMix` on whole batches, with the labels mixed as the images are."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data.elements import map_elements
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, keras
from safelayers.images import image_layers, randomness
from safelayers.inputs import dataset_assertions, structures
from safelayers.inputs.structures import Path
from safelayers.layers.augment import flattened

_MAX_CLASSES = 10**6


def split_off_mixers(augment: Any) -> tuple[Any, list[Any]]:
    """Return what `augment` does to each sample, and its layers that mix samples."""
    is_list = isinstance(augment, list | tuple)
    if not is_list and not (isinstance(augment, keras.layers.Layer) or image_layers.mixes(augment)):
        return augment, []
    steps = [
        step
        for item in (augment if is_list else [augment])
        for step in (flattened(item) if isinstance(item, keras.layers.Layer) else [item])
    ]
    mixers = [step for step in steps if image_layers.mixes(step)]
    if not mixers:
        return augment, []
    rest = [step for step in steps if not image_layers.mixes(step)]
    if len(rest) == 1 and not image_layers.is_stock_image_layer(rest[0]):
        return rest[0], mixers  # The one remaining step is an Augment or a function.
    return rest or None, mixers


class Mixer:
    """Mixes batches of `(images, labels)`, with or without weights, or of Keras's dict."""

    def __init__(self, layers: list[KerasLayer], spec: Any) -> None:
        self._mixers, self._kind = layers, type(layers[0]).__name__
        if any(type(layer).__name__ == "Mosaic" for layer in layers):
            raise SafeLayersError(
                "pipeline cannot mix the labels of a Mosaic. Use MixUp or CutMix, or map it over "
                'the batches yourself, on a dict of "images" and "bounding_boxes".',
                "unsafe_augmentation",
            )
        paths = [path for path, _ in structures.leaves(spec)]
        is_keras_dict = isinstance(spec, Mapping) and set(paths) == {("images",), ("labels",)}
        is_tuple = isinstance(spec, tuple) and [path[0] for path in paths] in ([0, 1], [0, 1, 2])
        self._paths: list[Path] = sorted(paths) if is_keras_dict else paths
        ranks = [structures.at(spec, path).shape.rank for path in self._paths]
        if (
            not (is_keras_dict or is_tuple)
            or ranks[0] not in (3, 4)
            or ranks[1] > 2
            or sum(ranks[2:]) > 1
        ):
            found = structures.mapped(lambda _, part: tuple(part.shape[1:]), spec)
            raise SafeLayersError(
                f"{self._kind} mixes samples of (image, label) or (image, label, weight), with one "
                f"class id or one row for a label, but these have the shapes {found}. A mask, a "
                "box or a second input would stay unmixed, so leave the layer out.",
                "unreadable_data",
            )
        size = structures.at(spec, self._paths[0]).shape[1:]
        if not size.is_fully_defined() and any(type(x).__name__ == "CutMix" for x in layers):
            raise SafeLayersError(
                f"CutMix needs images of a known size, but they have the shape {tuple(size)}. "
                "Resize them in `load`, or give py_map their `shapes`.",
                "shape_mismatch",
            )
        self._labels = structures.at(spec, self._paths[1])
        if self._labels.dtype == tf.string or not self._labels.shape[1:].is_fully_defined():
            raise SafeLayersError(
                f"{self._kind} needs class ids or rows of one width for labels, but they are "
                f"{self._labels.dtype.name} of shape {tuple(self._labels.shape[1:])}. Number the "
                "classes from 0, and give py_map the labels' shape.",
                "label_form",
            )
        self._single = self._labels.shape[1:].num_elements() == 1

    def classes_in(self, samples: tf.data.Dataset | None) -> int:
        """Return the width of the labels when they are mixed.

        `samples` is None if they have no end.
        """
        if not self._single or self._labels.dtype == tf.bool:
            return self._labels.shape[1:].num_elements()
        ask = (
            "Pass classes=n to mix them as ids of n classes, or classes=1 to mix them as numbers, "
            "as for one output unit."
        )
        if samples is None:
            raise SafeLayersError(
                f"{self._kind} cannot count the labels of an endless source. {ask}",
                "invalid_argument",
            )
        labels = map_elements(
            samples, lambda sample: tf.reshape(structures.at(sample, self._paths[1]), ())
        )
        with dataset_assertions.our_errors():
            found = np.concatenate(list(labels.batch(4096).as_numpy_iterator()))
        if self._labels.dtype.is_integer and found.max() < _MAX_CLASSES:
            return max(int(found.max()) + 1, 2)
        if found.max() > 1 and found.min() >= 0 and (found % 1 == 0).all():
            raise SafeLayersError(
                f"{self._kind} got {found.dtype} labels that are whole numbers up to "
                f"{found.max():.0f}, which may be class ids or targets. {ask}",
                "label_form",
            )
        return 1

    def over(self, batches: tf.data.Dataset, classes: int, seed: int | None) -> tf.data.Dataset:
        if not self._single and classes != self._labels.shape[1]:
            raise SafeLayersError(
                f"pipeline got classes={classes}, but the labels are rows of "
                f"{self._labels.shape[1]}. Leave `classes` out.",
                "invalid_argument",
            )

        def mix(batch: Any, number: tf.Tensor) -> Any:
            images, labels, *weights = parts = [structures.at(batch, p) for p in self._paths]
            images, labels = tf.cast(images, tf.float32), self._as_rows(labels, classes)
            weights = [tf.cast(weight, tf.float32) for weight in weights]
            if weights:  # A weighted loss is linear in weight times label.
                labels = tf.concat([labels, tf.ones_like(labels[:, :1])], 1) * weights[0][:, None]
            for index, layer in enumerate(self._mixers):
                draw = randomness.fold(tf.bitcast(number, tf.int32), index)
                images, partners, shares = image_layers.mixed(layer, images, draw)
                labels = shares * labels + (1 - shares) * tf.gather(labels, partners)
            if weights:
                total = labels[:, -1:]
                unweighted = self._as_rows(parts[1], classes)
                labels = tf.where(total == 0, unweighted, labels[:, :-1] / total)
                weights = [total[:, 0]]
            if classes == 1:
                labels = tf.reshape(labels, tf.shape(parts[1]))
            images = images if parts[0].dtype.is_floating else tf.round(images)
            images = tf.ensure_shape(tf.cast(images, parts[0].dtype), parts[0].shape)
            mixed = dict(zip(self._paths, [images, labels, *weights], strict=True))
            return structures.replaced(batch, mixed)

        numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
        return tf.data.Dataset.zip(batches, numbers).map(mix, tf.data.AUTOTUNE)

    def _as_rows(self, labels: Any, classes: int) -> tf.Tensor:
        values = tf.cast(labels, tf.float32)
        if not self._single or classes == 1:
            return tf.reshape(values, (-1, classes))
        ids = tf.reshape(values, [-1])
        bad = (ids < 0) | (ids >= classes) | (ids != tf.floor(ids))
        advice = f", but it mixes class ids from 0 to {classes - 1}. Mend the label, or `classes`."
        message = [f"{self._kind} got the label ", ids[tf.argmax(bad)], advice]
        dataset_assertions.require(~tf.reduce_any(bad), message)
        return tf.one_hot(tf.cast(ids, tf.int32), classes)
