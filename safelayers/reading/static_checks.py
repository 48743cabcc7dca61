"""This module checks what a built-in loss or metric assumes against the head, the shapes and the
output's loss.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor
from safelayers.guarding import faults
from safelayers.reading import labels, value_checks
from safelayers.reading.builtin_specs import BuiltinSpec, Form, Holds, LossSpec, Takes
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Head, Kind
from safelayers.reading.output_spec import (
    OutputSpec,
    Shape,
    refuse_dropped_probabilities,
    refuse_single_unit_softmax,
)
from safelayers.reading.value_checks import Adapt, Check

_BLIND_TO_NEGATIVES = "Recall", "TruePositives", "FalseNegatives"
ACCURACY = 'The metric "accuracy"'


def refuse_beside_ctc(name: str, output_loss: LossSpec) -> None:
    if output_loss.family == "ctc":
        raise SafeLayersError(
            f"{name} compares a label with each position, but {output_loss.name} takes "
            "transcripts, which are not aligned with the frames. Write "
            "metrics=[CharacterErrorRate()].",
            "wrong_metric",
        )


def _are_probabilities(thresholds: tuple[float, ...]) -> bool:
    """Tell whether thresholds are meant for probabilities.

    A tiny one stands for 0, which some releases refuse.
    """
    return bool(thresholds) and min(thresholds) > 1e-4 and max(thresholds) <= 1


@dataclasses.dataclass
class StaticCheck:
    """This checks one built-in loss or metric on one output.

    For a metric, `output_loss` is what the output's loss says.
    """

    part: BuiltinSpec
    head: Head
    labels: Shape
    output: Shape
    output_loss: LossSpec | None = None

    def checks(self) -> list[Check]:
        """Raise what structure proves wrong, and list what is left for the values to show."""
        part = self.part
        if part.takes is not Takes.ANYTHING and part.form is not Form.TRANSCRIPTS:
            refuse_beside_ctc(part.name, self._loss)
        if not self.is_readable:
            return []
        self._refuse_rank()
        if part.takes is not Takes.ANYTHING:
            self.refuse_head()
            self.refuse_form()
            self.refuse_scale()
            self._refuse_pooling()
        return list(self._value_checks())

    def adaptation(self) -> Adapt | None:
        """Return a function that mends a batch before a metric's checks and its update, or None."""
        if void := self.void_labels:
            return functools.partial(value_checks.without_void, self.part, void)
        return None

    @functools.cached_property
    def spec(self) -> OutputSpec:
        """Return the output as the part reads it, which is along the part's own axis."""
        part = self.part
        return OutputSpec(self.head, self.labels, self.output, part.axis, part.ignore_class)

    @property
    def is_readable(self) -> bool:
        return bool(self.labels) and self.spec.has_axis

    @property
    def has_ids(self) -> bool:
        return self.spec.has_ids

    @property
    def _loss(self) -> LossSpec:
        return self.output_loss or LossSpec()

    @property
    def _is_exclusive(self) -> bool:
        """Tell whether the units along the last axis are classes that exclude each other."""
        if self.head.kind is Kind.SOFTMAX:
            return self.head.axis is not None and (self.head.units or 0) > 1
        return self._loss.has_classes

    def _code(self, of_a_loss: str) -> str:
        return of_a_loss if self.output_loss is None else "wrong_metric"

    def _message(self, cause: str, *fixes: str) -> str:
        ours = [f"write {self.part.replacement} in its place"] if self.part.replacement else []
        fix = ", or ".join([*ours, *fixes][:2])
        return f"{self.part.name} {cause}. {fix[0].upper()}{fix[1:]}."

    def _error(self, code: str, cause: str, *fixes: str) -> SafeLayersError:
        """Make the error for what nobody can mean."""
        return SafeLayersError(self._message(cause, *fixes), self._code(code))

    def _refuse(self, code: str, cause: str, *fixes: str) -> None:
        """Refuse what is mostly a mistake, but has a well-defined result."""
        faults.refuse(self._message(cause, *fixes), self._code(code))

    def _refuse_rank(self) -> None:
        ranks = len(self.labels), len(self.output)
        if self.part.needs_matrices and (min(ranks) > 2 or max(ranks) < 2):
            raise self._error(
                "shape_mismatch", f"takes only matrices, but the output has shape {self.output}"
            )

    def taming(self) -> Callable[[Tensor], Tensor] | None:
        """Return a function that replaces invalid ids, if the loss or metric indexes by
        its labels.
        """
        if not self.is_readable:
            return None
        part, classes = self.part, self.part.classes or self.spec.units
        looks_up = part.holds is Holds.IDS and part.name != ACCURACY
        return (
            functools.partial(value_checks.replace_invalid_ids, part, classes)
            if looks_up and classes
            else None
        )

    @property
    def void_labels(self) -> list[int]:
        """Return the labels that an IoU leaves out, since they are none of its classes.

        That is the loss's `ignore_class`. A loss of the user's may leave out any usual mark.
        """
        part, loss = self.part, self._loss
        if not part.name.endswith("IoU") or part.form is Form.ROWS or part.ignore_class is not None:
            return []
        marks = [loss.ignore_class] if loss.name else labels.PADDING_MARKS
        return [x for x in marks if x is not None and not 0 <= x < (part.classes or 2)]

    def refuse_head(self) -> None:
        head, name = self.head, self.part.name
        refuse_single_unit_softmax(head, name)
        if self.output_loss is None:
            refuse_dropped_probabilities(head, name)
        if self.part.form not in (Form.IDS, Form.ROWS) or self.part.takes is Takes.CLASSES:
            return
        if len(self.output) > 1 and self.spec.units == 1:
            raise self._error(
                "wrong_head",
                "chooses among the output's units, but there is only one, which always wins",
                "give the last layer one unit a class",
            )
        axis = head.axis if head.kind is Kind.SOFTMAX else None
        if axis is None and self._loss.has_classes:
            axis = self._loss.axis % len(self.output)
        if axis not in (None, self.spec.class_axis):
            faults.refuse(
                f"{name} reads the classes along axis {self.spec.class_axis} of an output of shape "
                f"{self.output}, but the model's lie along axis {axis}. Give the softmax, the loss "
                "and the metrics the same axis.",
                self._code("wrong_head"),
            )

    def refuse_form(self) -> None:
        part = self.part
        shapes = f"labels of shape {self.labels} for an output of shape {self.output}"
        if part.takes is Takes.CLASSES:
            scores = (
                self.head.kind in (*SOFTMAX_OR_SIGMOID, Kind.PROBABILITIES) or self._loss.classifies
            )
            if scores or (self.has_ids and part.form is not Form.ROWS):
                raise self._error(
                    "label_form", "takes the output for class ids, but it holds scores"
                )
            return
        if part.form is Form.IDS and self.spec.has_rows and (self.spec.units or 0) > 1:
            raise self._error(
                "label_form", f"takes one class id a position, but got {shapes}", "give it ids"
            )
        if part.form in (Form.ROWS, Form.UNITS) and self.has_ids:
            raise self._error(
                "label_form",
                f"takes one label a unit, but got {shapes}",
                "make the labels one-hot: y = keras.utils.to_categorical(y)",
            )
        if part.classes and (self.spec.units or 0) > part.classes and self._is_exclusive:
            self._refuse(
                "wrong_metric",
                f"has num_classes={part.classes}, but the output has {self.spec.units} classes",
                f"pass num_classes={self.spec.units}",
            )

    def refuse_scale(self) -> None:
        part, kind, loss = self.part, self.head.kind, self._loss
        if part.takes is Takes.LOGITS and kind in SOFTMAX_OR_SIGMOID:
            self._refuse(
                "logits_mismatch",
                f"takes the output for logits, but the model ends in a {kind.value}, which would "
                "be applied twice",
                f"remove the {kind.value}" if part.family == "ctc" else "remove from_logits=True",
            )
        # With a regression loss, or one of the user's own, a linear output need not be logits.
        is_logits = loss.logits if self.output_loss else self.head.biased
        if part.takes is Takes.PROBABILITIES and is_logits:
            self._refuse(
                "logits_mismatch",
                "takes the output for probabilities, but it is logits",
                self._activation_fix,
            )
        if part.takes is not Takes.THRESHOLDED or not part.thresholds:
            return
        meant = (
            set(part.thresholds) == {0.5}
            if loss.family == "hinge"
            else _are_probabilities(part.thresholds)
        )
        if is_logits and meant:
            self._refuse(
                "logits_mismatch",
                f"cuts the output at {part.thresholds[0]:g} as if it were a probability, but it is "
                "logits, which turn at 0",
                "give it a threshold of 0"
                if part.holds is not Holds.PROBABILITIES
                else self._activation_fix,
            )
        if (
            kind in SOFTMAX_OR_SIGMOID
            and part.replacement
            and (max(part.thresholds) <= 0 or min(part.thresholds) > 1)
        ):
            self._refuse(
                "logits_mismatch",
                f"cuts the output at {part.thresholds[0]:g} as if it were a logit, but the model "
                f"ends in a {kind.value}, so all of it lies on one side",
                "give it a threshold of 0.5",
            )

    @property
    def _activation_fix(self) -> str:
        if "crossentropy" in self.part.name.lower() and self.part.replacement:
            return "give the loss's or the metric's class from_logits=True"
        if self.part.name == "AUC" and not self._is_exclusive:
            return "give it from_logits=True"
        exclusive = self.part.form is not Form.UNITS or self._is_exclusive
        exclusive |= "divergence" in self.part.name.lower() and self.spec.units != 1
        activation = "softmax" if exclusive else "sigmoid"
        return f'give the last layer activation="{activation}"'

    def _refuse_pooling(self) -> None:
        # For two classes the accuracy of both units is that of either.
        pools_units = self.part.pools_units or (
            self.part.holds is Holds.ZERO_OR_ONE and self.spec.units != 2
        )
        if pools_units and self._is_exclusive and self.part.form is Form.UNITS:
            self._refuse(
                "wrong_metric",
                "counts each unit as a yes or no of its own, but these are classes that exclude "
                "each other, so a model that always says the commonest would score well",
                *["score one class alone"] * self.part.pools_units,
            )

    def _value_checks(self) -> Iterator[Check]:
        part, partial = self.part, functools.partial
        is_ids = part.form is Form.IDS and (self.has_ids or part.takes is Takes.CLASSES)
        if part.form is Form.TRANSCRIPTS and len(self.output) == 3 and self.spec.units:
            yield partial(value_checks.check_transcripts, part, self.spec.units)
        if not (is_ids or self.spec.has_rows):
            return
        yield from self.output_checks()
        yield from self._label_checks(is_ids)
        if self.output_loss is not None and not part.reads_mask:
            yield partial(value_checks.check_mask, part)

    def output_checks(self) -> Iterator[Check]:
        part, loss, kind, partial = self.part, self._loss, self.head.kind, functools.partial
        code = self._code("logits_mismatch")
        is_open = loss.logits is None and kind not in (*SOFTMAX_OR_SIGMOID, Kind.DROPPED)
        expects_probabilities = (
            part.takes is Takes.THRESHOLDED
            and loss.classifies
            and _are_probabilities(part.thresholds)
        )
        if is_open and (part.takes is Takes.PROBABILITIES or expects_probabilities):
            yield partial(value_checks.check_output_probabilities, part, self._activation_fix, code)
        if (
            part.takes is Takes.LOGITS
            and kind is Kind.PROBABILITIES
            and part.form is not Form.UNITS
        ):
            yield partial(value_checks.check_logits, part, code)

    def _label_checks(self, is_ids: bool) -> Iterator[Check]:
        part, loss, partial = self.part, self._loss, functools.partial
        classes, ignored = part.classes or self.spec.units, loss.ignore_class
        if part.counts_in_integers:
            yield partial(value_checks.check_whole_weights, part)
        is_left_out = ignored in (None, part.ignore_class, *self.void_labels)
        if not is_left_out and part.takes is not Takes.ANYTHING:
            yield partial(value_checks.check_ignored_class, part, loss)
        if part.holds is Holds.IDS and is_ids and classes:
            yield partial(value_checks.check_ids, part, classes, loss.family == "sparse")
        elif part.holds in (Holds.PROBABILITIES, Holds.DISTRIBUTIONS):
            yield partial(value_checks.check_label_probabilities, part)
        elif part.holds in (Holds.ZERO_OR_ONE, Holds.BOOLEANS):
            yield partial(value_checks.check_binary_labels, part, loss)
        # Under any other loss the rows may be scores, such as a teacher's logits.
        padded = loss.family == "categorical" and len(self.output) > 2
        if part.form is Form.ROWS and (padded or loss.family == "binary"):
            yield partial(value_checks.check_one_hot, part, loss)
        elif padded and part.holds is Holds.BOOLEANS and part.name not in _BLIND_TO_NEGATIVES:
            yield partial(value_checks.check_one_hot, part.but(form=Form.ROWS), loss)
