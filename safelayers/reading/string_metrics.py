"""A metric that was given as a string states no assumption, so it gets what its loss implies."""

from collections.abc import Callable
from typing import Any

from safelayers.frameworks import KerasMetric, Tensor, keras, ops, register, set_mask, to_float
from safelayers.reading import broadcasting, labels, value_checks
from safelayers.reading.builtin_specs import BuiltinSpec, Form, LabelSettings, LossSpec, Takes
from safelayers.reading.correct_predictions import right_and_count, weight_of
from safelayers.reading.head_inference import Head, Kind
from safelayers.reading.label_reader import LabeledLogits
from safelayers.reading.static_checks import StaticCheck
from safelayers.reading.value_checks import Adapt, ScoredBatch

Update = Callable[[KerasMetric, ScoredBatch], None]


@register
class AccuracyOfRowsOrUnits(keras.metrics.CategoricalAccuracy):
    """This is `"accuracy"` for several yes-or-no units, of which Keras would take the argmax.

    That is right if every row of labels is one class, and only all the labels can tell. So this
    counts both ways. In `fit`, `models/metric_totals.py` keeps to one way for the whole run.
    """

    def __init__(self, name: str, dtype: Any = None) -> None:
        super().__init__(name=name)
        # This holds the weight of the units that are right, of all units, and of the rows that are
        # no class.
        self.by_unit = self.add_weight(name="by_unit", shape=(3,), initializer="zeros")

    def both_ways(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return whether some row is not one class, and the results by unit and by argmax."""
        totals = ops.convert_to_tensor(self.by_unit)
        return totals[2] > 0, ops.divide_no_nan(totals[0], totals[1]), super().result()

    def result(self) -> Tensor:
        return ops.where(*self.both_ways())

    def reset_state(self) -> None:
        for variable in self.variables:
            variable.assign(ops.zeros(variable.shape, variable.dtype))

    def load_own_variables(self, store: Any) -> None:
        """Load the totals that the file has. One that Keras's own metric wrote lacks `by_unit`."""
        self.reset_state()
        for index, variable in enumerate(self.variables[: len(store.keys())]):
            variable.assign(store[str(index)])


def accuracy_update(
    static_check: StaticCheck, reader: LabelSettings | None, excused: bool
) -> Update | None:
    """Return a function that updates `"accuracy"`, or None where Keras's own way is right."""
    output_loss = static_check.output_loss or LossSpec()
    if reader is not None:
        return lambda metric, x: _add(
            metric, reader.read_for_metric(x.labels, x.output, x.weights, order_only=True)
        )
    static_check = StaticCheck(
        static_check.part.but(axis=output_loss.axis),
        static_check.head,
        static_check.labels,
        static_check.output,
    )
    if not static_check.is_readable:
        return None
    kind, form = static_check.head.kind, Form.IDS if output_loss.family == "sparse" else Form.ROWS
    if output_loss.has_classes:
        last = static_check.spec.class_axis == len(static_check.output) - 1
        padded = form is Form.ROWS and len(static_check.output) > 2
        if last and output_loss.ignore_class is None and not excused and not padded:
            return None
        if not (static_check.has_ids if form is Form.IDS else static_check.spec.has_rows):
            return None
    else:
        form, single = Form.UNITS, static_check.spec.units == 1
        if not static_check.spec.has_rows or kind is Kind.SOFTMAX:
            return None
        by_head = (
            output_loss.family is None
            and kind is Kind.SIGMOID
            and static_check.part.form is Form.ROWS
        )
        if not (
            output_loss.family == "binary" or (output_loss.family == "hinge" and single) or by_head
        ):
            return None
    part = BuiltinSpec(form=form, axis=output_loss.axis, ignore_class=output_loss.ignore_class)
    return lambda metric, batch: _add(metric, _as_the_loss_reads(batch, part, output_loss))


def _as_the_loss_reads(
    batch: ScoredBatch, part: BuiltinSpec, output_loss: LossSpec
) -> LabeledLogits:
    """Read a batch as its loss does.

    An invalid label is padding here: unless it had no weight, the loss has stopped.
    """
    output = ops.stop_gradient(batch.output)
    if part.form is Form.UNITS:
        if len(output.shape) > 1 and output.shape[-1] == 1:
            output = output[..., 0]
        task = "multilabel" if len(output.shape) == len(batch.output.shape) > 1 else "binary"
        logits = to_float(output) if output_loss.logits else to_float(output) - 0.5
        y = ops.reshape(to_float(batch.labels), ops.shape(output))
        real = batch.counted(y, part)
        good = ~labels.bad_targets(ops.abs(y) if output_loss.family == "hinge" else y)
    else:
        task, logits = str(output_loss.family), ops.moveaxis(to_float(output), output_loss.axis, -1)
        y, real = value_checks.labels_and_real_positions(batch, part)
        if part.form is Form.IDS:
            good = ~labels.bad_ids(y, logits.shape[-1])
            y = ops.cast(y, "int32")
        else:
            good = ops.sum(y, -1) > 0
    scored = good if real is True else good & real
    weights = broadcasting.sample_weights(batch.weights, scored, "accuracy")
    return LabeledLogits(task, logits, y, scored, scored, weights, False, False, None)


def _add(metric: KerasMetric, reading: LabeledLogits) -> None:
    right, count = right_and_count(reading)
    if isinstance(metric, AccuracyOfRowsOrUnits) and not reading.has_classes:
        others = count
        if reading.task == "multilabel":
            whole = ops.all(reading.scored, -1) & ~labels.bad_sums(ops.sum(reading.targets, -1))
            others = weight_of(reading.scored & ~whole[..., None], reading)
        metric.by_unit.assign_add(ops.cast(ops.stack([right, count, others]), metric.dtype))
        if reading.task != "multilabel":
            return
        weights = None if reading.weights is None else reading.weights[..., 0]
        right, count = right_and_count(
            reading._replace(task="categorical", scored=whole, weights=weights)
        )
    metric.total.assign_add(ops.cast(right, metric.dtype))
    metric.count.assign_add(ops.cast(count, metric.dtype))


def adapted(static_check: StaticCheck) -> tuple[StaticCheck, Adapt | None]:
    """For a string other than "accuracy", return its check and a function that adapts a batch to
    it.
    """
    part, output_loss, head = (
        static_check.part,
        static_check.output_loss or LossSpec(),
        static_check.head,
    )
    if not output_loss.classifies or part.takes is Takes.ANYTHING:
        return static_check, None
    rank = len(static_check.output)
    if (
        output_loss.axis not in (-1, rank - 1)
        or not static_check.is_readable
        or not (static_check.has_ids or static_check.spec.has_rows)
    ):
        return static_check, None
    applies_activation = bool(output_loss.logits) and part.takes in (
        Takes.PROBABILITIES,
        Takes.THRESHOLDED,
    )
    takes_positive_class = (
        part.form is Form.UNITS and output_loss.has_classes and static_check.spec.units == 2
    )
    # In a sequence, a row of zeros might be padding.
    takes_positive_class = takes_positive_class and (static_check.has_ids or rank == 2)
    flattens = takes_positive_class or (part.form is Form.UNITS and output_loss.family == "binary")
    weighs = flattens or (part.form is Form.IDS and static_check.has_ids)
    as_given = part.but(ignore_class=output_loss.ignore_class, reads_mask=True)

    def adapt(batch: ScoredBatch) -> ScoredBatch:
        y, output, weights, mask, _ = batch
        if applies_activation:
            output = (ops.softmax if output_loss.has_classes else ops.sigmoid)(to_float(output))
            set_mask(output, mask)
        if takes_positive_class:
            y, output = y if static_check.has_ids else y[..., 1], output[..., 1]
        if flattens and len(y.shape) != len(output.shape):
            y = ops.reshape(y, ops.shape(output))
        if not weighs or (
            mask is None and output_loss.ignore_class is None and not takes_positive_class
        ):
            return batch._replace(labels=y, output=output)
        y, real = value_checks.labels_and_real_positions(
            ScoredBatch(y, output, None, mask), as_given
        )
        kept = ops.ones_like(y, "float32") if real is True else ops.cast(real, "float32")
        y = y * ops.cast(kept, y.dtype)
        if weights is not None:
            kept = kept * broadcasting.spread(ops.cast(weights, "float32"), y, "sample_weight")
        if flattens:
            y, output = (ops.reshape(x, (-1, 1)) for x in (y, output))
            return ScoredBatch(y, output, ops.ravel(kept), None)
        return ScoredBatch(y, output, kept, mask)

    if applies_activation:
        head = (
            Head(Kind.SOFTMAX, rank - 1, static_check.spec.units)
            if output_loss.has_classes
            else Head(Kind.SIGMOID)
        )
        output_loss = output_loss._replace(logits=False)
    if takes_positive_class:
        binary = output_loss._replace(family="binary", ignore_class=None)
        return StaticCheck(part, Head(Kind.SIGMOID), (None, 1), (None, 1), binary), adapt
    return StaticCheck(part, head, static_check.labels, static_check.output, output_loss), adapt
