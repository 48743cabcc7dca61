"""Batches of samples that may differ in length."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data.elements import first, map_elements
from safelayers.data.padding import Padding, ambiguous_padding_message
from safelayers.errors import SafeLayersError
from safelayers.inputs import dataset_assertions, structures
from safelayers.inputs.structures import Path

_FIX = (
    "Only one axis is padded: the first, or with `buckets` whichever varies. "
    "Resize or crop the samples to one size in `load`."
)


def _unknown_axes(samples: tf.data.Dataset) -> dict[Path, list[int]]:
    """Return the axes of unknown size, for each part of a sample that has any."""
    shapes = {path: spec.shape for path, spec in structures.leaves(samples.element_spec)}
    axes = {path: [i for i, n in enumerate(shape) if n is None] for path, shape in shapes.items()}
    return {path: found for path, found in axes.items() if found}


def _each_part(samples: tf.data.Dataset, function: Callable[[Path, Any], Any]) -> tf.data.Dataset:
    return map_elements(samples, lambda sample: structures.mapped(function, sample))


def with_known_rank(samples: tf.data.Dataset, padding: Padding) -> tf.data.Dataset:
    """Return samples as dense tensors of known rank.

    An unknown rank is taken from the first sample.
    """
    specs = [spec for _, spec in structures.leaves(samples.element_spec)]
    if all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs):
        return samples
    example = first(samples)

    def to_dense(path: Path, x: Any) -> Any:
        if isinstance(x, tf.RaggedTensor):
            value, x = padding.value(path, example), tf.cast(x, padding.dtype(path, example))
            if value is None:
                is_full = tf.reduce_prod(x.bounding_shape()) == tf.size(x, x.row_splits.dtype)
                dataset_assertions.require(is_full, [ambiguous_padding_message(path, example)])
            return x.to_tensor(None if value is None else np.array(value, x.dtype.as_numpy_dtype))
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        return tf.ensure_shape(x, [None] * structures.at(example, path).shape.rank)

    return _each_part(samples, to_dense)


def paddable(samples: tf.data.Dataset, padding: Padding) -> tf.data.Dataset:
    """Return samples of known rank, in dtypes that can hold their padding if they may need some."""
    padding.check(samples.element_spec)
    samples = with_known_rank(samples, padding)
    spec = samples.element_spec
    dtypes = {path: padding.dtype(path, spec) for path in _unknown_axes(samples)}
    if all(dtype == structures.at(spec, path).dtype for path, dtype in dtypes.items()):
        return samples
    return _each_part(samples, lambda path, x: tf.cast(x, dtypes.get(path, x.dtype)))


def check_shapes(
    shapes: dict[Path, np.ndarray], spec: Any, padding: Padding, any_axis: bool
) -> None:
    """Raise if samples of these shapes, `(samples, rank)` for each part, cannot be padded."""
    for path, found in shapes.items():
        if varying_axis(path, found, any_axis) is not None and padding.value(path, spec) is None:
            raise SafeLayersError(ambiguous_padding_message(path, spec), "unreadable_data")


def varying_axis(path: Path, shapes: np.ndarray, any_axis: bool) -> int | None:
    """Return the one axis along which `shapes`, `(samples, rank)`, differ, if it can be padded."""
    differs = shapes != shapes[0]
    axes = np.flatnonzero(differs.any(axis=0))
    if len(axes) > 1 or (len(axes) == 1 and axes[0] and not any_axis):
        odd = int(differs[:, axes[-1]].argmax())
        raise SafeLayersError(
            f"Samples differ in shape: {structures.named('sample', path)} is "
            f"{tuple(shapes[0].tolist())} in sample 0 and {tuple(shapes[odd].tolist())} in sample "
            f"{odd}. {_FIX}",
            "unreadable_data",
        )
    return int(axes[0]) if len(axes) else None


def _shapes(sample: Any, paths: Any) -> tuple[Any, ...]:
    return tuple(tf.shape(structures.at(sample, path)) for path in paths)


def measure(samples: tf.data.Dataset) -> dict[Path, np.ndarray]:
    """Read one pass, and return the shapes `(samples, rank)` of each part of unknown shape."""
    paths = list(_unknown_axes(samples))
    if not paths:
        return {}
    with dataset_assertions.our_errors():
        chunks = list(map_elements(samples, lambda sample: _shapes(sample, paths)).batch(4096))
    return {path: np.concatenate([chunk[i] for chunk in chunks]) for i, path in enumerate(paths)}


def padded(
    samples: tf.data.Dataset, batch_size: int, padding: Padding, axes: dict[Path, int] | None = None
) -> tf.data.Dataset:
    """Return batches padded to their longest sample along `axes`; by default, along the first."""
    spec, unknown = samples.element_spec, _unknown_axes(samples)
    if not unknown:
        return samples.batch(batch_size)
    values = structures.mapped(lambda path, _: padding.constant(path, spec), spec)
    if axes is None:
        axes = {path: 0 for path in unknown if padding.value(path, spec) is not None}
    rigid = {path: [i for i in found if i != axes.get(path)] for path, found in unknown.items()}
    rigid = {path: found for path, found in rigid.items() if found}
    if not rigid:
        return samples.padded_batch(batch_size, padding_values=values)

    def check(batch: Any, shapes: tuple[Any, ...]) -> Any:
        for (path, found), sizes in zip(rigid.items(), shapes, strict=True):
            differs = tf.reduce_any(tf.gather(sizes != sizes[0], found, axis=1), axis=1)
            start = f"Samples differ in shape: {structures.named('sample', path)} is "
            message = [start, sizes[0], " in one and ", sizes[tf.argmax(differs)], " in another. "]
            if padding.value(path, spec) is None:
                other_axes = tf.reduce_any((sizes != sizes[0])[:, 1:])
                dataset_assertions.require(
                    other_axes | ~tf.reduce_any(differs), [ambiguous_padding_message(path, spec)]
                )
            dataset_assertions.require(~tf.reduce_any(differs), [*message, _FIX])
        return batch

    with_shapes = map_elements(samples, lambda sample: (sample, _shapes(sample, rigid)))
    values = values, (0,) * len(rigid)
    return with_shapes.padded_batch(batch_size, padding_values=values).map(check)


class Buckets:
    """At most `count` sets of widths, each of which holds about as many of the measured samples."""

    def __init__(
        self,
        samples: tf.data.Dataset,
        shapes: dict[Path, np.ndarray],
        padding: Padding,
        count: int,
        headroom: float,
    ) -> None:
        self._axes, self._padding, unknown = {}, padding, _unknown_axes(samples)
        for path, found in shapes.items():
            axis = varying_axis(path, found, any_axis=True)
            self._axes[path] = unknown[path][0] if axis is None else axis
        lengths = np.stack([shapes[path][:, axis] for path, axis in self._axes.items()], 1)
        # The part whose padding would cost the most decides which samples go together.
        costs = [np.ptp(shapes[path].prod(axis=1)) for path in self._axes]
        lead = lengths[:, np.argmax(costs)]
        limits = np.unique(np.quantile(lead, np.linspace(0, 1, count + 1)[1:], method="lower"))
        widths = np.array([lengths[lead <= limit].max(axis=0) for limit in limits])
        widths[-1] = np.ceil(widths[-1] * headroom)
        self._widths = np.maximum(widths, 1).astype("int32")

    def in_order(self, samples: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        batches = padded(samples, batch_size, self._padding, self._axes)
        return map_elements(batches, self._widened, tf.data.AUTOTUNE)

    def grouped(self, samples: tf.data.Dataset, batch_size: int, calls: int) -> tf.data.Dataset:
        """Batch samples of similar length. The buckets' leftovers are batched together at the end.

        So there is one short batch, whose size is the same however an epoch's lengths fall.
        """

        def batched(rows: tf.data.Dataset) -> tf.data.Dataset:
            return padded(rows, batch_size, self._padding, self._axes)

        def is_short(*batch: Any) -> tf.Tensor:
            return tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0] < batch_size, tf.int64)

        def with_bucket(sample: Any) -> Any:
            return self._bucket(self._sizes(sample, 0)), sample

        # In a map of its own, since `group_by_window` finds its keys one sample at a time.
        batches = map_elements(samples, with_bucket, calls).group_by_window(
            lambda bucket, _: bucket,
            lambda _, group: batched(group.map(lambda _, sample: sample)),
            batch_size,
        )
        batches = batches.group_by_window(
            is_short,
            lambda _, group: batched(group.unbatch()),
            window_size_func=lambda short: 1 + short * len(self._widths),
        )
        return map_elements(batches, self._widened, tf.data.AUTOTUNE)

    def _sizes(self, element: Any, batch_axes: int) -> tf.Tensor:
        shapes = zip(_shapes(element, self._axes), self._axes.values(), strict=True)
        return tf.stack([shape[axis + batch_axes] for shape, axis in shapes])

    def _bucket(self, sizes: tf.Tensor) -> tf.Tensor:
        """Return the first bucket that is wide enough, else the last."""
        too_narrow = tf.reduce_any(sizes > self._widths[:-1], axis=1)
        return tf.reduce_sum(tf.cast(too_narrow, tf.int64))

    def _widened(self, batch: Any) -> Any:
        sizes = self._sizes(batch, 1)
        widths = tf.gather(self._widths, self._bucket(sizes))
        # A sample longer than any that was measured gets a multiple of the width; none is cut.
        extra = tf.maximum(-(-sizes // widths), 1) * widths - sizes
        new = {}
        for index, (path, axis) in enumerate(self._axes.items()):
            x = structures.at(batch, path)
            amounts = [[0, extra[index] if i == axis + 1 else 0] for i in range(x.shape.rank)]
            wide = tf.pad(x, amounts, constant_values=self._padding.constant(path, batch))
            new[path] = tf.ensure_shape(wide, x.shape)
        return structures.replaced(batch, new)
