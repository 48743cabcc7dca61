"""These checks refuse arguments of `fit` that do not suit the labels or what was compiled."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasModel,
    introspection,
    is_dense,
    ops,
    to_numpy,
    tree,
)
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.guarding import faults
from safelayers.guarding.bad_rows import GivenData
from safelayers.guarding.model_guard import ModelGuard
from safelayers.inputs import dataset_inspection, structures
from safelayers.models.compile_checks import stated_losses
from safelayers.models.model_spec import ModelSpec
from safelayers.models.ragged_labels import losses_at
from safelayers.reading.outputs import WEIGHED_TWICE

# An order of rows whose log-probability under a shuffle is below this was not shuffled.
_MIN_LOG_PROBABILITY = math.log(1e-6)
# Both generations of Keras take these positional arguments.
OF_FIT = (
    *("x", "y", "batch_size", "epochs", "verbose", "callbacks"),
    *("validation_split", "validation_data", "shuffle", "class_weight", "sample_weight"),
    *("initial_epoch", "steps_per_epoch", "validation_steps", "validation_batch_size"),
    "validation_freq",
)
OF_EVALUATE = "x", "y", "batch_size", "verbose", "sample_weight"
OF_BATCH = "x", "y", "sample_weight", "class_weight"
ONE_OUTPUT_ONLY = (
    "class_weight was passed to fit, which takes it for one output only. Give each output's loss "
    "its own: loss=[AutoCrossentropy(class_weight=...), ...]"
)


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `fit` by name, however they were passed."""
    return {**dict(zip(OF_FIT, args, strict=False)), **kwargs}


def check_fit(model: KerasModel, given: Mapping[str, Any]) -> None:
    """Check `class_weight` and `validation_split`.

    `given` holds the arguments by name, and `val_y` too if `fit` has made its split already.
    """
    y, fraction = given.get("y"), given.get("validation_split")
    has_split = given.get("validation_data") is None or given.get("val_y") is not None
    with ModelGuard.of(model).allowing():
        check_class_weight(model, given.get("class_weight"))
        if fraction and y is not None and has_split:
            check_split(model, y, fraction, given.get("val_y"))


def pads_labels(*sources: Any) -> bool:
    return any(map(dataset_inspection.pads_labels, filter(is_dataset, sources)))


def read_data(model: KerasModel, given: Mapping[str, Any], is_fit: bool) -> GivenData:
    """Return the data among the arguments of `fit` or `evaluate`, and tell the guard of padding."""
    x, y, fraction = given.get("x"), given.get("y"), given.get("validation_split")
    if pads_labels(x, given.get("validation_data")):
        ModelSpec.of(model).compile_checks.expect_padded_labels()
    data = GivenData(x, y, given.get("sample_weight"), is_fit and bool(given.get("shuffle", True)))
    sizes = (leaf.shape[0] for leaf in tree.flatten(x) if len(getattr(leaf, "shape", ())))
    if fraction and given.get("val_x") is not None:  # `fit` has made its split already.
        data.first_held_out = next(sizes, 0)
    elif fraction and given.get("validation_data") is None:
        data.first_held_out = math.floor(next(sizes, 0) * (1 - fraction))
    return data


def check_class_weight(model: KerasModel, class_weight: Any) -> None:
    if not class_weight:
        return
    ours = (
        x
        for x in tree.flatten(getattr(model, "loss", None))
        if not introspection.is_custom(type(x))
    )
    if any(getattr(loss, "class_weight", None) is not None for loss in ours):
        faults.refuse(WEIGHED_TWICE, "class_weight")


def check_split(model: KerasModel, y: Any, fraction: float, held_out: Any = None) -> None:
    """Raise if `validation_split`, which takes the last rows, meets labels sorted by class.

    `held_out` holds those rows if `fit` has already taken them from `y`.
    """
    for path, labels in structures.leaves(y) if _holds_arrays(y) else ():
        loss_specs = stated_losses(model, losses_at(getattr(model, "loss", None), path))
        # One of ours that names no task is a classifier's too.
        if not loss_specs or not all(x.classifies or x.name.startswith("Auto") for x in loss_specs):
            continue
        if len(labels.shape) > 2 or (ops.is_tensor(labels) and not is_dense(labels)):
            continue
        parts = [labels] if held_out is None else [labels, structures.at(held_out, path)]
        if (ids := class_ids(np.concatenate([to_numpy(x) for x in parts]))) is not None:
            kept = math.floor(len(ids) * (1 - fraction))
            if held_out is None or kept == len(labels):
                # Otherwise the held-out rows are `validation_data`.
                _refuse_sorted(ids, kept, fraction)


def _holds_arrays(y: Any) -> bool:
    return all(len(getattr(leaf, "shape", ())) for leaf in tree.flatten(y))


def class_ids(y: np.ndarray) -> np.ndarray | None:
    """Return the class of each row, or None if the labels are neither class ids nor one-hot."""
    if y.dtype.kind not in "biuf" or not 1 <= y.ndim <= 2 or not y.size:
        return None
    if y.ndim == 2 and y.shape[1] > 1:
        is_one_hot = (y.max(1) == 1).all() and (y.sum(1) == 1).all()
        return y.argmax(1) if is_one_hot else None
    return y.ravel().astype("int64") if np.isfinite(y).all() and (y % 1 == 0).all() else None


def _refuse_sorted(ids: np.ndarray, kept: int, fraction: float) -> None:
    if not 0 < kept < len(ids):
        return
    classes, counts = np.unique(ids, return_counts=True)
    untrained = np.where(np.isin(classes, ids[:kept]), 0, counts)
    # These are the log-probabilities that a shuffle holds a class out, and that it groups all.
    lost = math.log(len(classes)) + untrained.max() * math.log(1 - kept / len(ids))
    grouped = sum(math.lgamma(n + 1) for n in (len(classes), *counts)) - math.lgamma(len(ids) + 1)
    is_grouped = np.count_nonzero(np.diff(ids)) < len(classes) and grouped < _MIN_LOG_PROBABILITY
    if untrained.any() and (is_grouped or lost < _MIN_LOG_PROBABILITY):
        harm = f"Class {classes[untrained.argmax()]} lies only there, so it would never be trained"
    elif is_grouped:
        harm = f"They are sorted by class, so none of class {ids[0]} would be validated"
        if ids[0] in ids[kept:]:
            harm = "They are sorted by class, so training would have only one"
    else:
        return
    faults.refuse(
        f"validation_split={fraction:g} holds out the last {len(ids) - kept} rows, before any "
        f"shuffling. {harm}. Shuffle first: order = np.random.permutation(len(y)), then "
        "fit(x[order], y[order], ...)",
        "validation_classes",
    )
