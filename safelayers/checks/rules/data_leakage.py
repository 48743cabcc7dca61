"""These rules find what makes a validation score better than the model is."""

import math
from collections.abc import Iterator

import numpy as np

from safelayers.checks import compiled_model, distribution_shift, row_hashes, slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding, NotRun, warning
from safelayers.checks.scored_output import ScoredOutput
from safelayers.checks.slicing import Batch
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID

_FEW_ROWS = 20


def shared_rows(context: CheckContext) -> Iterator[Finding]:
    context.held_out  # noqa: B018
    training, validation = row_hashes.of_both_splits(context)
    tested, (known, counts) = len(validation.keys), row_hashes.distinct(training.keys)
    # A new row matches by chance about as often as a training row matches another.
    shared, duplicates = _among(validation.keys, known), int(counts[counts > 1].sum())
    is_excess = _exceeds(int(shared.sum()), tested, duplicates, len(training.keys))
    # The training rows may be copies of each other too. Then the inputs must show that they cannot
    # recur.
    is_various = len(known) >= _FEW_ROWS
    if (
        not is_excess
        and is_various
        and (probability := _match_probability(context) * len(known)) < 0.1
    ):
        shared = _among(validation.inputs, row_hashes.distinct(training.inputs)[0])
        shared &= validation.inputs != 0
        least = 4 * probability * tested + (max(2, 0.02 * tested) if duplicates else 0)
        is_excess = len(row_hashes.distinct(validation.inputs[shared])[0]) > least
    if is_excess:
        yield warning(
            f"{shared.sum()} of {tested} validation rows are also training rows, the first of "
            f"them row {shared.argmax()}. The validation score will reward memorising them.",
            "Drop them from one side. Split before any oversampling, and before a shuffle that "
            "changes with each epoch: safelayers.data.split(data, 0.2, seed=0)",
        )
    elif unread_reason := training.unread_reason or validation.unread_reason:
        raise NotRun(unread_reason)


def _exceeds(shared: int, tested: int, duplicates: int, trained: int) -> bool:
    rate = (shared + duplicates) / (tested + trained)
    # Duplicates come in pairs, which doubles the variance.
    variance = 2 * rate * (1 - rate) * (1 / tested + 1 / trained)
    return shared >= 5 and shared / tested - duplicates / trained > 4.5 * math.sqrt(variance) + 1e-9


def _among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered[np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)] == keys


def _match_probability(context: CheckContext) -> float:
    """Bound the probability that two rows agree though neither is a copy, by how seldom parts of
    rows agree.
    """
    rows = slicing.joined(context.data.some_rows())
    firsts = np.unique(row_hashes.hashes(slicing.leaves(rows[:2])), return_index=True)[1]
    if not (inputs := _numeric_inputs(rows)):
        return 1.0
    table = slicing.as_table(inputs, "float32")[firsts]
    if len(table) < _FEW_ROWS or np.count_nonzero(np.ptp(table, axis=0)) < 2:
        return 1.0

    def probability(values: np.ndarray) -> float:
        counts = row_hashes.distinct(values)[1]
        return float((counts @ (counts - 1) + 2) / (len(values) * (len(values) - 1)))

    takes_positive_class = [
        probability(row_hashes.hashes([table[:, start::2]])) for start in (0, 1)
    ]
    fractions = table.T[(table % 1 > 0).any(axis=0)][:64]
    # Halves that often repeat may be two views of one key, and so repeat together.
    both = [math.prod(takes_positive_class)] * (
        max(takes_positive_class) * len(table) < 0.01 + 2.2 / len(table)
    )
    return min([1.0, *both, *map(probability, fractions)])


def _numeric_inputs(rows: Batch) -> list[np.ndarray]:
    inputs = [x for x in slicing.leaves(rows.x) if isinstance(x, np.ndarray)]
    return [x for x in inputs if x.dtype.kind in "biuf" and len(x) == rows.size]


def leaked_label(context: CheckContext) -> Iterator[Finding]:
    context.scored_outputs  # noqa: B018
    rows = slicing.joined(context.data.some_rows())
    if rows.size < _FEW_ROWS or not (inputs := _numeric_inputs(rows)):
        return
    table = slicing.as_table(inputs, "float32")
    for scored in context.scored_outputs_with([rows]):
        labels = scored.label_pool[0][0]
        if labels.dtype.kind not in "biuf":
            continue
        is_an_input = any(x.shape == labels.shape and (x == labels).all() for x in inputs)
        if is_an_input and _is_copied_step_by_step(context, scored):
            yield warning(
                f"The labels for the {scored.name} are its inputs, step for step, so the model "
                "need only copy them.",
                "Shift them, to predict the next step: x, y = tokens[:, :-1], tokens[:, 1:]",
            )
        elif is_an_input and compiled_model.has_own_layers(context.model):
            continue  # A layer may need the labels, as one that adds a margin does.
        elif columns := _leaking_columns(context, scored, table, labels):
            place, remedy = _describe_column(inputs, columns[0]), "."
            if (names := getattr(context.source.x, "columns", None)) is not None:
                place = f"The column {names[columns[0]]!r}"
                remedy = f": x = x.drop(columns={names[columns].tolist()})"
            elif len(inputs) == 1 and inputs[0].ndim == 2:
                remedy = f": x = np.delete(x, {columns}, axis=1)"
            yield warning(
                f"{place} gives away the label of the {scored.name}, in all {rows.size} rows that "
                "were tried. The score will be perfect, and mean nothing.",
                f"Unless it is known before the label is, drop it from the inputs{remedy}",
            )


def _describe_column(inputs: list[np.ndarray], column: int) -> str:
    starts = np.cumsum([0, *(x[0].size for x in inputs)])
    index = int(np.searchsorted(starts, column, "right")) - 1
    x, owner = inputs[index], "the inputs" if len(inputs) == 1 else f"input {index}"
    at = tuple(map(int, np.unravel_index(column - starts[index], x.shape[1:] or (1,))))
    return f"Column {at[0]} of {owner}" if len(at) == 1 else f"The value at {at} of {owner}"


def _is_copied_step_by_step(context: CheckContext, scored: ScoredOutput) -> bool:
    """Tell whether a tagger could copy its inputs.

    An autoencoder's labels are its inputs too, but it has a layer without their steps.
    """
    is_tagger = (
        scored.family == "sparse" and scored.values.ndim == 3 and context.config.is_validated
    )
    return is_tagger and all(
        c.y.shape[:2] == scored.values.shape[:2] for c in context.typical_pass.calls
    )


def _leaking_columns(
    context: CheckContext, scored: ScoredOutput, table: np.ndarray, labels: np.ndarray
) -> list[int]:
    is_continuous = scored.family == "regression" and scored.head.kind not in SOFTMAX_OR_SIGMOID
    if (
        not is_continuous
        and scored.family != "ctc"
        and (ids := row_hashes.classes_of(labels)) is not None
    ):
        return _columns_leaking_classes(table, np.unique(ids, return_inverse=True)[1])
    # A model may be meant to give back one of its inputs. Only its validation would mislead.
    is_comparable = (
        scored.spec.has_rows and labels.ndim <= 2 and scored.units <= 64 and not scored.is_custom
    )
    if not context.config.is_validated or not is_comparable:
        return []
    each = [
        _columns_leaking_targets(table, y)
        for y in labels.reshape(len(labels), -1).T.astype("float64")
    ]
    found = sorted({column for columns in each for column in columns})
    # An autoencoder has most of its targets among its inputs, and so has a shifted window.
    is_meant = len(found) == table.shape[1] or sum(map(bool, each)) > max(len(each) / 2, 1)
    return [] if is_meant else found


def _columns_leaking_classes(table: np.ndarray, ids: np.ndarray) -> list[int]:
    """Find a column with one value for each class, or else a one-hot copy of the labels."""
    counts = np.bincount(ids)
    orders = math.lgamma(len(ids) + 1) - sum(math.lgamma(count + 1) for count in counts)
    if not 2 <= len(counts) <= len(ids) / 4 or orders < math.log(1e6 * table.shape[1]):
        return []
    members = [table[ids == label] for label in range(len(counts))]
    means = np.stack([x.mean(axis=0, dtype="float64") for x in members])
    noise = np.sqrt(sum(len(x) * x.var(axis=0, dtype="float64") for x in members) / len(ids))
    nearest = np.diff(np.sort(means, axis=0), axis=0).min(axis=0)
    separation = nearest / (noise + 1e-6 * np.abs(means).max(axis=0) + 1e-30)
    found, most = np.flatnonzero(separation > 18), 3
    # Classes that simply lie far apart do so in several columns, each a little less than the last.
    if len(found) and separation.max() < min(4 * np.delete(separation, found).max(initial=0), 1e3):
        return []
    if not len(found):
        flags = (noise == 0) & (np.count_nonzero(means, axis=0) == 1)
        found, most = np.flatnonzero(flags & means[:, flags].any(axis=1).all()), len(counts)
    return found.tolist() if len(found) <= most and len(found) < table.shape[1] else []


def _columns_leaking_targets(table: np.ndarray, y: np.ndarray) -> list[int]:
    """Find the columns on a line with the targets: exactly, or nearly where no other one comes
    near.
    """
    known = np.isfinite(y)
    x, y = table[known] - table[known].mean(axis=0, dtype="float64"), y[known] - y[known].mean()
    if table.shape[1] < 2 or np.count_nonzero(y != np.median(y)) < 8:
        return []
    left = np.sqrt(np.abs(1 - np.nan_to_num((y @ x) ** 2 / np.square(x).sum(axis=0) / (y @ y))))
    best, second = np.argsort(left)[:2]
    # In a series the next value is near the last, and that is no leak.
    is_series = distribution_shift.is_series(y)
    is_near = not is_series and left[best] < min(0.012, left[second] / 10)
    return [int(best)] if is_near and left[best] >= 1e-5 else np.flatnonzero(left < 1e-5).tolist()
