"""Two parts of a source that share no sample."""

import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from safelayers.data import chains, strata
from safelayers.errors import SafeLayersError
from safelayers.inputs import columns, dataset_assertions


def split(
    source: Any, fraction: float, seed: int, stratify: Any = None, groups: Any = None
) -> tuple[Any, Any]:
    """`(rest, part)`, where `part` is a random `fraction` of the samples. Both keep their order.

    Arrays, lists and structures of them are split by row, and keep their types. A dataset is split
    by the content of its elements, so the parts are disjoint even if it reshuffles, and equal
    elements stay together. It is read twice now, to see that its elements do not change; split
    file names rather than loaded images, where you can.

    Args:
        stratify: a class for each sample. Both parts then have the classes in the same shares.
        groups: an id for each sample, as of a patient or a speaker. No id is then in both parts,
            and the fraction and the shares are as near as whole groups allow.

    Examples:
        >>> from safelayers.data import split
        >>> (x, y), (x_val, y_val) = split((np.zeros((10, 3)), list("abcdefghij")), 0.2, seed=0)
        >>> x.shape, x_val.shape, sorted(y + y_val) == list("abcdefghij")
        ((8, 3), (2, 3), True)
    """
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise SafeLayersError(
            f"split got fraction={fraction!r}. Pass a number between 0 and 1.", "invalid_argument"
        )
    if not isinstance(seed, numbers.Integral):
        raise SafeLayersError(
            f"split got seed={seed!r}. Pass a whole number, so that a resumed run holds out the "
            "same samples.",
            "invalid_argument",
        )
    if isinstance(source, tf.data.Dataset):
        return _split_dataset(source, fraction, int(seed) % 2**63, stratify, groups)
    if columns.lists_columns(source):
        if len({part.shape for part in source}) == 1:
            raise SafeLayersError(
                f"split got a list of {len(source)} arrays of shape {source[0].shape}. If they are "
                "columns such as x and y, pass a tuple; if they are samples, np.stack them.",
                "unreadable_data",
            )
        source = tuple(source)
    source, count = columns.counted(source)
    held = _held_out(count, fraction, int(seed) % 2**63, stratify, groups)
    return columns.select(source, np.flatnonzero(~held)), columns.select(
        source, np.flatnonzero(held)
    )


def _held_out(count: int, fraction: float, seed: int, stratify: Any, groups: Any) -> np.ndarray:
    size, rng = _part_size(count, fraction), np.random.default_rng(seed)
    if stratify is None and groups is None:
        return np.argsort(rng.permutation(count)) < size
    classes = np.zeros(count, "int64")
    if stratify is not None:
        classes = strata.numbered("stratify", stratify, count)
        strata.check_classes(classes, size)
    if groups is None:
        return strata.stratified(classes, size, rng)
    return strata.grouped(strata.numbered("groups", groups, count), classes, float(fraction), rng)


def _part_size(count: int, fraction: float) -> int:
    if count < 2:
        raise SafeLayersError(
            f"split needs at least 2 different samples, but the source has {count}. For a dataset, "
            "split before .batch(), and make it with from_tensor_slices, not from_tensors.",
            "unreadable_data",
        )
    return min(max(round(count * fraction), 1), count - 1)


def _split_dataset(
    dataset: tf.data.Dataset, fraction: float, seed: int, stratify: Any, groups: Any
) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise SafeLayersError(
            "split got a dataset without end. Split before calling .repeat().", "invalid_argument"
        )

    def digest(*element: Any) -> tf.Tensor:
        parts = map(tf.io.serialize_tensor, tf.nest.flatten(element, expand_composites=True))
        return tf.strings.to_hash_bucket_strong(tf.strings.join(list(parts)), 2**62, [seed, 1])

    def digests() -> np.ndarray:
        with dataset_assertions.our_errors():
            chunks = list(dataset.map(digest, tf.data.AUTOTUNE).batch(4096))
        if not chunks:
            raise SafeLayersError(columns.EMPTY, "unreadable_data")
        return np.concatenate(chunks)

    found, again = digests(), digests()
    if not np.array_equal(np.sort(found), np.sort(again)):
        raise SafeLayersError(
            "split cannot keep this dataset's parts apart, since its elements differ from one pass "
            "to the next. Split first; augment, batch or take a random subset afterwards.",
            "unreadable_data",
        )
    if stratify is not None or groups is not None:
        if not np.array_equal(found, again):
            raise SafeLayersError(
                "split cannot match `stratify` or `groups` to this dataset, whose order changes "
                "from one pass to the next. Split first, and shuffle afterwards.",
                "unreadable_data",
            )
        if groups is None and len(np.unique(found)) < len(found):
            groups = found  # Equal elements stay together.
        held = _held_out(len(found), fraction, seed, stratify, groups)
        return _at_rows(dataset, ~held), _at_rows(dataset, held)
    values, counts = np.unique(found, return_counts=True)
    _part_size(len(values), fraction)
    sizes = counts.cumsum()[:-1]
    cut = np.abs(sizes - len(found) * fraction).argmin()

    def side(inside: bool, size: int) -> tf.data.Dataset:
        kept = dataset.filter(lambda *element: (digest(*element) <= values[cut]) == inside)
        return dataset_assertions.WithOurErrors(
            kept.apply(tf.data.experimental.assert_cardinality(size))
        )

    return side(False, len(found) - sizes[cut]), side(True, sizes[cut])


def _at_rows(dataset: tf.data.Dataset, flags: np.ndarray) -> tf.data.Dataset:
    if (tensors := chains.sliced_tensors(dataset)) is not None:
        return tf.data.Dataset.from_tensor_slices(columns.select(tensors, np.flatnonzero(flags)))
    flagged = tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(flags), dataset)
    kept = flagged.filter(lambda flag, _: flag).map(lambda _, element: element)
    return dataset_assertions.WithOurErrors(
        kept.apply(tf.data.experimental.assert_cardinality(flags.sum()))
    )
