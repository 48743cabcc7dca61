"""The losses and the metrics all read labels against outputs through this module."""

import dataclasses
import numbers
from typing import Any, NamedTuple

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLoss, Tensor, native, ops, to_float
from safelayers.guarding import context, faults
from safelayers.reading import broadcasting, builtin_specs, labels
from safelayers.reading.head_inference import Head
from safelayers.reading.output_logits import Output, Undecided, check_from_logits
from safelayers.reading.output_spec import OutputSpec, Shape
from safelayers.reading.outputs import beside, output_mask

TASKS = ("sparse", "categorical", "multilabel", "binary")


class LabeledLogits(NamedTuple):
    """This holds labels and logits, classes last. Binary tasks have a position for each unit."""

    task: str
    logits: Tensor
    targets: Tensor  # These are int32 ids or floats in [0, 1], and are 0 where not `scored`.
    real: Tensor  # A real position is not masked, ignored or padded.
    scored: Tensor  # A scored position is real, and has a valid label and a weight other than 0.
    weights: Tensor | None
    fault: Tensor
    lost_logits: bool
    undecided: Undecided | None

    @property
    def has_classes(self) -> bool:
        return self.task in ("sparse", "categorical")


class _Request(NamedTuple):
    settings: dict[str, Any]
    y_true: Any
    y_pred: Any
    sample_weight: Any
    step_weights: Any
    order_only: bool


def _share(request: _Request, reading: LabeledLogits) -> None:
    """Keep a reading for the rest of a guarded step's metrics."""
    if (step := context.current().step) is not None and faults.can_report(reading.logits):
        # The metrics run outside JAX's gradient.
        bare = LabeledLogits(*map(native.primal, reading))
        step.shared.setdefault("readings", []).append((request, bare))


def _shared(request: _Request) -> LabeledLogits | None:
    step = context.current().step
    for earlier, reading in () if step is None else step.shared.get("readings", ()):
        tensors = zip(earlier[1:5], request[1:5], strict=True)
        same = all(native.primal(a) is native.primal(b) for a, b in tensors)
        if (
            same
            and earlier.settings == request.settings
            and earlier.order_only <= request.order_only
        ):
            return reading
    return None


def reader_of(loss: KerasLoss | None, y_pred: Tensor) -> "LabelReader | None":
    """Return the reader of an output's compiled loss, or None.

    If that loss has none, return the reader of one of our losses that the user's code called on it.
    """
    if isinstance(own := getattr(loss, "reader", None), LabelReader):
        return own
    bare = native.primal(y_pred)
    earlier = context.current().label_readers or ()
    return next((x for x, output in earlier if native.primal(output) is bare), None)


@dataclasses.dataclass(frozen=True)
class LabelReader:
    owner: str
    task: str | None
    from_logits: bool | None
    ignore_class: int | None
    axis: Any  # This is an integer, or None where a metric leaves it to the loss.

    @classmethod
    def of(
        cls, owner: str, task: Any, from_logits: Any, ignore_class: Any, axis: Any
    ) -> "LabelReader":
        if task is not None and task not in TASKS:
            raise SafeLayersError(
                f"{owner} got task={task!r}. Choose one of {TASKS}, or None.", "invalid_argument"
            )
        for name, value in (
            ("ignore_class", 0 if ignore_class is None else ignore_class),
            ("axis", 0 if axis is None else axis),
        ):
            if not isinstance(value, numbers.Integral):
                raise SafeLayersError(
                    f"{owner} got {name}={value!r}. Pass one integer.", "invalid_argument"
                )
        ignore_class = None if ignore_class is None else int(ignore_class)
        axis = None if axis is None else int(axis)
        return cls(owner, task, check_from_logits(from_logits, owner), ignore_class, axis)

    def completed_by(self, other: "LabelReader") -> "LabelReader":
        """Return this reader, with the settings that it leaves open taken from `other`."""
        open_ones = [name for name, value in self.config().items() if value is None]
        return dataclasses.replace(self, **{name: getattr(other, name) for name in open_ones})

    def config(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "owner"}

    def read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> LabeledLogits:
        """Check a loss's labels and the output's head, and return them lined up."""
        reading = self._read(y_true, y_pred, sample_weight)
        if (earlier := context.current().label_readers) is not None:
            earlier.append((self, y_pred))
        _share(_Request(self.config(), y_true, y_pred, sample_weight, None, False), reading)
        return reading

    def read_for_metric(
        self, y_true: Any, y_pred: Any, sample_weight: Any, order_only: bool = False
    ) -> LabeledLogits:
        """Do as `read` does, with no gradient, and take open settings from the output's loss.

        With `order_only` the logits need only rank the classes rightly. The step's own sample
        weights may mark padding, though the metric is not weighted.
        """
        loss, step_weights = beside(y_pred)
        if (other := reader_of(loss, y_pred)) is None:
            loss_spec = builtin_specs.loss_spec(loss, Head(), (), ())
            other = LabelReader(loss_spec.name, None, None, loss_spec.ignore_class, loss_spec.axis)
        reader = self.completed_by(other)
        step_weights = None if step_weights is sample_weight else step_weights
        request = _Request(reader.config(), y_true, y_pred, sample_weight, step_weights, order_only)
        if (reading := _shared(request)) is None:
            # The loss has then found any bad label before the update, where that costs least.
            weighted = _shared(request._replace(sample_weight=step_weights, step_weights=None))
            known = None if weighted is None or sample_weight is not None else weighted.fault
            reading = reader._read(y_true, y_pred, sample_weight, step_weights, order_only, known)
            _share(request, reading)
        return reading._replace(logits=ops.stop_gradient(reading.logits), undecided=None)

    def _read(
        self,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any,
        step_weights: Any = None,
        order_only: bool = False,
        label_fault: Tensor | None = None,
    ) -> LabeledLogits:
        if y_true is None:
            raise SafeLayersError(
                f"{self.owner} got no labels. Pass y, or batches of (x, y).", "unreadable_data"
            )
        mask = output_mask(y_pred)
        output = Output.read(y_pred, self.from_logits, self.owner)
        y, rows = broadcasting.dense_labels(y_true, output.values, self.owner)
        task = self._task(tuple(y.shape), output)
        has_classes = task in ("sparse", "categorical")
        if has_classes:
            output.expect_classes(self.axis)
        else:
            output.expect_binary()
        y, like, misfit = self._line_up(task, y, output.values)

        real = ops.ones_like(like, dtype="bool")
        for known in mask, rows:
            if known is not None:
                real = real & broadcasting.spread(
                    ops.cast(known, "bool"), like, "The output's mask"
                )
        classes = output.values.shape[self.axis]
        y = labels.widen_ids(y, classes, self.owner) if task == "sparse" else to_float(y)
        if (left_out := self._left_out(task, y, classes)) is not False:
            real = real & ~left_out
        invalid = self._invalid(task, y, classes)
        if (padding := broadcasting.padding_by_weights(step_weights, like, invalid)) is not None:
            real = real & ~padding
        weights = broadcasting.sample_weights(sample_weight, like, self.owner)
        scored = real if weights is None else real & ops.not_equal(weights, 0)

        if label_fault is None:
            label_fault = self._report(task, y, scored, invalid, classes)
        scored = scored & ~invalid
        logits, head_fault = output.logits(
            self._in_output_layout(task, scored, output.values),
            self.axis if has_classes else None,
            order_only,
        )
        logits = self._classes_last(task, logits)
        y = ops.where(scored[..., None] if task == "categorical" else scored, y, ops.zeros_like(y))
        targets = ops.cast(y, "int32" if task == "sparse" else logits.dtype)
        fault = faults.either(misfit, label_fault, head_fault)
        return LabeledLogits(
            task,
            logits,
            targets,
            real,
            scored,
            weights,
            fault,
            output.lost_logits,
            output.undecided,
        )

    def _task(self, given: tuple[Any, ...], output: Output) -> str:
        shape = tuple(output.values.shape)
        spec = OutputSpec(output.head, given, shape, self.axis, self.ignore_class, self.task)
        if not spec.has_axis:
            raise SafeLayersError(
                f"{self.owner} reads the classes along axis {self.axis}, but the output has shape "
                f"{shape}. Give an output with a batch axis, and an axis that it has.",
                "shape_mismatch",
            )
        if shape[self.axis] is None and not spec.is_single_unit:
            raise SafeLayersError(
                f"{self.owner} got an output of shape {shape}, whose number of classes is "
                "unknown. End the model in a layer of a fixed size.",
                "shape_mismatch",
            )
        task = spec.task
        if task is None or task not in spec.possible_tasks:
            raise SafeLayersError(self._mismatch(spec), "label_form")
        return task

    def _mismatch(self, spec: OutputSpec) -> str:
        given, shape, positions = spec.label_shape, spec.output_shape, spec.positions
        got = f"labels of shape {given} for an output of shape {shape}"
        if choices := spec.possible_tasks:
            return (
                f'{self.owner} got task="{self.task}", but {got} are read as "{choices[0]}". '
                "Remove task, or change the labels."
            )
        if spec.is_single_unit:
            return (
                f"{self.owner} got {got}. One unit takes one label of 0 or 1 a position, shape "
                f"{shape}. For one-hot labels give the last layer one unit a class."
            )
        return (
            f"{self.owner} got {got}. It takes class ids of shape {positions}, or rows of shape "
            f"{shape}. {_fix_for_shapes(given, shape)}"
        )

    def _classes_last(self, task: str, x: Tensor) -> Tensor:
        if task == "binary" and (len(x.shape) == 1 or x.shape[self.axis] != 1):
            return x
        if self.axis % len(x.shape) != len(x.shape) - 1:
            x = ops.moveaxis(x, self.axis, -1)
        return x[..., 0] if task == "binary" else x

    def _in_output_layout(self, task: str, x: Tensor, output: Tensor) -> Tensor:
        if len(x.shape) < len(output.shape):
            return x[..., None] if self.axis == -1 else ops.expand_dims(x, self.axis)
        return x if task == "binary" else ops.moveaxis(x, -1, self.axis)

    def _line_up(self, task: str, y: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """Return the labels lined up, a tensor of the positions' shape, and a fault flag."""
        if task in ("categorical", "multilabel") and len(y.shape) == len(output.shape):
            y = self._classes_last(task, y)
        output = self._classes_last(task, ops.stop_gradient(output))
        like = output[..., 0] if task in ("sparse", "categorical") else output
        y, misfit = broadcasting.fit_labels(
            y, output if task == "categorical" else like, self.owner
        )
        return y, like, misfit

    def _left_out(self, task: str, y: Tensor, classes: int) -> Tensor:
        ignored, nothing = self.ignore_class, False
        if task != "categorical":
            return nothing if ignored is None else ops.equal(y, ignored)
        padding: Tensor = nothing
        if len(y.shape) >= 3:
            padding = ops.all(ops.equal(y, 0), -1) | ops.all(ops.equal(y, -1), -1)
        if ignored is None:
            return padding
        if 0 <= ignored < classes:
            return faults.either(padding, y[..., ignored] > 0.5)
        return faults.either(padding, ops.all(ops.equal(y, ignored), -1))

    @staticmethod
    def _invalid(task: str, y: Tensor, classes: int) -> Tensor:
        if task == "sparse":
            return labels.bad_ids(y, classes)
        if task == "categorical":
            return labels.bad_distributions(y)
        return labels.bad_targets(y)

    def _report(
        self, task: str, y: Tensor, scored: Tensor, invalid: Tensor, classes: int
    ) -> Tensor:
        if task == "sparse":
            return labels.report_ids(scored & invalid, y, scored, classes, self.owner)
        if task != "categorical":
            return labels.report_targets(scored & invalid, y, task, self.owner)
        for_several = 'pass task="multilabel" or end the model in a sigmoid'
        return labels.report_rows(scored & invalid, y, self.owner, for_several)


def _fix_for_shapes(labels: Shape, output: Shape) -> str:
    """Return the one or two changes that would make labels of this shape fit the output."""
    if len(labels) > 1 and labels[-1] == 1:
        labels = labels[:-1]
    for axis in range(1, len(output)):
        if len(labels) > 1 and broadcasting.fits(labels, output[:axis] + output[axis + 1 :]):
            pool = " For one label a sequence, pool over the steps." * (len(output) == 3)
            return f"If the classes lie along axis {axis}, pass axis={axis}.{pool}"
    if len(labels) < len(output) - 1:
        return "For one label a sample, pool over the steps or pixels before the last layer."
    for_steps = "an RNN needs return_sequences=True."
    if len(labels) > len(output):
        return f"For one label a step, {for_steps}"
    if len(labels) == len(output) and broadcasting.fits(labels[:-1], output[:-1]):
        steps = f" If the labels are those of steps, {for_steps}" * (len(output) == 2)
        return f"Give the last layer one unit a class, which is {labels[-1]} units.{steps}"
    return "Crop or pad the labels or the output, so that each position has its label."
