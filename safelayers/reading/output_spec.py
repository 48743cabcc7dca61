"""This module decides the task of an output, for losses, metrics, the guard and `check` alike."""

import dataclasses

from safelayers.errors import SafeLayersError
from safelayers.reading.broadcasting import fits
from safelayers.reading.head_inference import Head, Kind

Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """An output spec tells how labels of one shape fit one output, and what task that implies.

    It holds no tensor, so it serves a trace and NumPy arrays alike. A size of None is unknown.
    Except for `task` and `family`, the properties need an output for which `has_axis` is true.
    """

    head: Head
    label_shape: Shape
    output_shape: Shape
    axis: int = -1  # This axis of the output holds the classes. It may count from the end.
    ignore_class: int | None = None
    stated_task: str | None = None  # The user's `task` argument overrules what shapes imply.

    @property
    def has_axis(self) -> bool:
        """Tell whether the output has the axis along which the classes are to be read."""
        return -len(self.output_shape) <= self.axis < len(self.output_shape)

    @property
    def class_axis(self) -> int:
        """Return `axis`, counted from 0."""
        return self.axis % len(self.output_shape)

    @property
    def units(self) -> int | None:
        """Return the number of units. An output of rank 1 has one unit for each sample."""
        return self.output_shape[self.axis] if len(self.output_shape) > 1 else 1

    @property
    def positions(self) -> Shape:
        """Return the output's shape without the class axis."""
        return self.output_shape[: self.class_axis] + self.output_shape[self.class_axis + 1 :]

    @property
    def labels_have_class_axis(self) -> bool:
        """Tell whether the labels have the output's rank, and so its class axis too."""
        return len(self.label_shape) == len(self.output_shape)

    @property
    def labels_are_column(self) -> bool:
        """Tell whether the labels keep the class axis with a size of 1, as `(B, 1)` does."""
        return self.labels_have_class_axis and self.label_shape[self.axis] == 1

    @property
    def has_ids(self) -> bool:
        """Tell whether the labels are class ids: one for each position of several units."""
        return (self.units or 0) > 1 and self._has_one_label_per_position

    @property
    def has_rows(self) -> bool:
        """Tell whether there is one label for each unit. A last axis of size 1 may be missing."""
        labels, output = self.label_shape, self.output_shape
        if self.labels_have_class_axis:
            return fits(labels, output) and (len(labels) == 1 or labels[self.axis] == self.units)
        longer, shorter = sorted((labels, output), key=len, reverse=True)
        return longer[-1] == 1 and fits(longer[:-1], shorter)

    @property
    def _has_one_label_per_position(self) -> bool:
        shape = self.label_shape
        if self.labels_are_column:
            shape = shape[: self.class_axis] + shape[self.class_axis + 1 :]
        return fits(shape, self.positions)

    @property
    def is_single_unit(self) -> bool:
        """Tell whether each position has one unit, which says yes or no.

        A vector is a batch of such units, unless a scalar label or a stated task makes it the
        classes of one sample.
        """
        is_batch = bool(self.label_shape) and self.stated_task in (None, "binary")
        return self.output_shape[self.axis] == 1 or (len(self.output_shape) == 1 and is_batch)

    @property
    def possible_tasks(self) -> list[str]:
        """List the tasks that the shapes allow. The one that the head implies comes first."""
        ids, rows = self._has_one_label_per_position, fits(self.label_shape, self.output_shape)
        if self.is_single_unit and len(self.output_shape) == 1:
            return ["binary"] if rows or fits(self.label_shape, (*self.output_shape, 1)) else []
        if self.is_single_unit:
            return ["binary", "multilabel"] if ids or rows else []
        if ids:
            return ["sparse"]
        if not rows:
            return []
        if self.head.kind is Kind.SIGMOID:
            return ["multilabel", "categorical", "binary"]
        return ["categorical", "multilabel", "binary"]

    @property
    def task(self) -> str | None:
        """Return the stated task, else the implied one, or None if the shapes allow none."""
        if self.stated_task is not None or not self.has_axis:
            return self.stated_task
        return next(iter(self.possible_tasks), None)

    @property
    def family(self) -> str | None:
        """Return the kind of Keras's crossentropy that has this task. Multi-label is binary."""
        task = self.task
        return "binary" if task == "multilabel" else task


def refuse_single_unit_softmax(head: Head, owner: str) -> None:
    """Raise for a head that is always 1. `owner` names the loss or the metric."""
    if head.is_single_unit_softmax:
        raise SafeLayersError(
            f"{owner} got a softmax over one unit, which is always 1, so nothing can be learnt. "
            'For two classes use Dense(1, "sigmoid") or Dense(2, "softmax").',
            "single_softmax_unit",
        )


def refuse_dropped_probabilities(head: Head, owner: str) -> None:
    """Raise for probabilities that Dropout has spoilt. `owner` names the loss or the metric."""
    if head.kind is Kind.DROPPED:
        raise SafeLayersError(
            f"{owner} got probabilities that went through Dropout, which sets some to 0 and "
            "others above 1. Move the Dropout before the last Dense or convolution.",
            "wrong_head",
        )
