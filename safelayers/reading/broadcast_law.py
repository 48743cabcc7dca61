"""This module tries whether a loss or a metric broadcasts labels and predictions."""

import enum
import math

import numpy as np

from safelayers.reading.builtin_specs import Form
from safelayers.reading.output_spec import Shape
from safelayers.reading.part_trials import Rows, Sizes, Trial, differ, same

_MOST_ROWS = 256
_POOL = "For one label a sample, pool over the steps, or pass return_sequences=False."


class Broadcast(enum.Enum):
    ROWS = enum.auto()  # Each prediction meets the labels of all rows. One row alone is right.
    WIDTH = enum.auto()  # Within a row, one value meets several.


def find(trial: Trial, keeps_rows_apart: bool = False) -> Broadcast | None:
    """Return the way in which the part is proved to broadcast, or None.

    `keeps_rows_apart` says that a trial has shown a row of weight 0 to change nothing.
    """
    labels, output = trial.layout.labels, trial.layout.output
    if not _may_broadcast(trial) or (keeps_rows_apart and _differ_by_a_column(labels, output)):
        return None
    stand_ins = trial.layout.stand_ins()
    if any(trial(rows) is not None for rows in stand_ins):
        if _is_unpaired(trial, stand_ins) or any(_is_partly_unpaired(trial, x) for x in stand_ins):
            return Broadcast.ROWS
        return Broadcast.WIDTH if _spreads_over_width(trial, stand_ins) else None
    # Such shapes fail for most batch sizes, but broadcast where the size is another axis's.
    sizes = {*stand_ins[0].output.shape[1:], *stand_ins[0].labels.shape[1:]}
    others = (trial.layout.stand_ins(n) for n in sizes if 1 < n <= _MOST_ROWS)
    return Broadcast.WIDTH if any(_is_unpaired(trial, x) for x in others) else None


def _may_broadcast(trial: Trial) -> bool:
    """Tell whether there is anything to try, since each trial costs a compilation on JAX."""
    labels, output = trial.layout.labels, trial.layout.output
    if trial.spec is None:
        return labels != output or not output or output[-1] == 1
    if trial.spec.form in (Form.IDS, Form.TRANSCRIPTS):
        return len(labels) >= len(output) and not trial.spec.is_per_position
    # Keras's losses line up a column with a vector. Its metrics do not all do so.
    lines_up = trial.spec.is_per_position or not trial.is_metric
    return not _differ_by_a_column(labels, output) if lines_up else labels != output


def _reordered(rows: Rows) -> list[Rows]:
    """Return the rows with each prediction given to another sample, in three ways."""
    orders = np.roll(rows.output, 1, 0), rows.output[::-1], np.roll(rows.output, 3, 0)
    return [rows._replace(output=output) for output in orders]


def _is_paired(trial: Trial, rows: Rows) -> bool:
    value = trial(rows, bare=True)
    others = (trial(x, bare=True) for x in _reordered(rows))
    return trial.is_steady(rows, bare=True) and any(differ(value, other) for other in others)


def _is_unpaired(trial: Trial, stand_ins: list[Rows]) -> bool:
    """Tell whether only the shapes keep the part from seeing which label is whose.

    A part that compares distributions, or that ignores its labels, sees it in no shape.
    """
    if any(differ(trial(rows), trial(x)) for rows in stand_ins for x in _reordered(rows)):
        return False
    unpaired = (r for r in stand_ins if all(same(trial(r), trial(x)) for x in _reordered(r)))
    return any(_is_paired(trial, form) for rows in unpaired for form in _forms(rows))


def _forms(rows: Rows) -> list[Rows]:
    """Return the same rows in each shape that a part may have been written for."""
    labels, output = rows[:2]
    forms = [rows, Rows(_toggled(labels), output), _spread(rows)]
    if labels.size == output.size:
        forms += [Rows(labels, _toggled(output)), Rows(labels.reshape(output.shape), output)]
    return [form for form in forms if form is not None]


def _is_partly_unpaired(trial: Trial, rows: Rows) -> bool:
    """Tell whether one term broadcasts a vector against a column, though another does not."""
    labels, output = rows[:2]
    # A stock part has one term, and a function that Keras lines up gets no vector and column.
    if (
        trial.spec
        or trial.is_lined_up
        or labels.size != output.size
        or labels.shape == output.shape
    ):
        return False
    aligned = Rows(labels.reshape(output.shape), output)
    value = trial(aligned)
    if not differ(value, trial(rows)):
        return False
    if not same(value, trial(Rows(labels, output.reshape(labels.shape)))):
        return False
    # Code that is written for these very shapes broadcasts in both aligned forms instead. Its
    # value there is not the mean of its values on each row.
    repeats = ([row] * len(output) for row in range(len(output)))
    alone = [trial(Rows(aligned.labels[x], output[x])) for x in repeats]
    return same(value, np.array(alone, "float64").mean())


def _spreads_over_width(trial: Trial, stand_ins: list[Rows]) -> bool:
    """Tell whether a label is compared with several units alike, or a unit with several labels.

    Quantiles, or a mean and a variance, also have one label for several units. But each unit has a
    role there, so the value changes if each pair is made a row of its own.
    """
    if _spread(stand_ins[0]) is None or (trial.spec is not None and trial.spec.form is Form.IDS):
        return False
    is_proved = False
    for rows in stand_ins:
        value, spread = trial(rows), _spread(rows) or rows
        if trial.spec is not None:
            expected = [trial(spread)]
        else:  # The part may sum over some of the last axes, where it could have averaged.
            pairs, shape = trial(Rows(*(x.reshape(-1, 1) for x in spread[:2]))), spread.output.shape
            counts = [math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)]
            expected = [pairs and count * pairs for count in counts]
        if all(differ(value, x) for x in expected):
            return False
        flipped = rows._replace(labels=(1 - rows.labels).astype(rows.labels.dtype))
        is_proved |= any(same(value, x) for x in expected) and differ(value, trial(flipped))
    return is_proved


def _toggled(x: np.ndarray) -> np.ndarray:
    """Drop a last axis of size 1, or else add one."""
    return x[..., 0] if x.ndim > 1 and x.shape[-1] == 1 else x[..., None]


def _spread(rows: Rows) -> Rows | None:
    """Return labels and predictions of different widths in one shape, if they can take one."""
    rank = max(rows.labels.ndim, rows.output.ndim)
    labels, output = (x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in rows[:2])
    fits = all(len({labels.shape[axis], output.shape[axis]} - {1}) < 2 for axis in range(rank))
    if not fits or labels.shape == output.shape:
        return None
    shape = np.broadcast_shapes(labels.shape, output.shape)
    return Rows(np.broadcast_to(labels, shape).copy(), np.broadcast_to(output, shape).copy())


def describe(trial: Trial, kind: Broadcast, labels: Shape, output: Shape) -> str:
    """Word the refusal of a batch of these shapes."""
    got = f"{trial.name} got labels of shape {labels} for an output of shape {output}"
    few, many = math.prod(trial.layout.labels), math.prod(trial.layout.output)
    align = "y_true, y_pred = align(y_true, y_pred)"
    if kind is Broadcast.WIDTH and few != many:
        fix = "Give the last layer one unit for each target."
        if few < many and "float" not in trial.layout.dtypes[0]:
            fix = "If the labels are class ids, make them one-hot."
        elif few < many and len(output) > 2:
            fix = _POOL
        return f"{got}, and broadcasts one over the other, where align would raise. {fix}"
    if few != many and len(output) > 2 and few == 1:
        fix = f"{_POOL[:-1]}, since align would raise."
    elif few != many:
        change = "y[..., 0]" if len(labels) == len(output) else "y[..., None]"
        fix = f"It needs the labels in their other shape, which align cannot know: y = {change}"
    elif trial.spec is not None or not _differ_by_a_column(
        trial.layout.labels, trial.layout.output
    ):
        shape = -1, *output[1:]
        fix = f"Give the labels the output's shape, as align demands: y = y.reshape{shape}"
    elif trial.layout.labels == trial.layout.output or trial.is_lined_up:
        fix = f"It drops or adds an axis on one side only. Use both as they come from {align}"
    else:
        fix = f"Begin the function with {align}"
    return f"{got}, and broadcasts each prediction against labels that are not its own. {fix}"


def _differ_by_a_column(labels: Sizes, output: Sizes) -> bool:
    """Tell whether two shapes are equal but for a last axis of size 1, if that."""
    return labels in (output, (*output, 1)) or output == (*labels, 1)


def describe_sizes(name: str, axis: int, labels: float, output: float) -> str:
    """Word the refusal of sizes that only the running step has shown to differ."""
    return (
        f"{name} got labels of size {labels:g} on axis {axis}, where the output has {output:g}. It "
        "broadcasts one over the other, where align would raise. Give each prediction one target."
    )
