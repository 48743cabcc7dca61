"""These metrics keep running totals for each class, and learn the classes from the first batch."""

import contextlib
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasVariable,
    Metric,
    Tensor,
    native,
    ops,
    restore_weights_on_error,
    static_size,
)
from safelayers.frameworks.base_classes import HigherIsBetter, refuse_other_generation
from safelayers.guarding import dry_runs, faults
from safelayers.metrics.ratio import accumulate
from safelayers.reading import outputs
from safelayers.reading.label_reader import LabeledLogits, LabelReader

AVERAGES = ("auto", "macro", "micro", "weighted", None)


def sums(
    places: Tensor, size: int, reading: LabeledLogits, *factors: Tensor | None
) -> list[Tensor]:
    """Return, for each factor, the sum at each place of the scored positions' weights times it.

    `places` and the factors are int32. If they have a last axis of classes, each class is summed
    apart, and so on its own device if they are sharded. The result is then `(classes, size)`.
    """
    amounts = reading.scored
    if reading.weights is not None:
        amounts = ops.where(amounts, ops.cast(reading.weights, "float32"), 0.0)
    else:
        amounts = ops.cast(amounts, "int32")
    has_columns = len(places.shape) > len(amounts.shape) or reading.task == "multilabel"
    if len(places.shape) > len(amounts.shape):
        amounts = ops.broadcast_to(amounts[..., None], ops.shape(places))
    # A factor is at most 2^12, so fewer than 2^19 of them fit an int32.
    is_small = (count := static_size(places)) is not None and count < 2**19
    columns = places.shape[-1] if has_columns else 1

    def in_rows(x: Tensor) -> Tensor:
        return ops.transpose(ops.reshape(x, (-1, columns)))

    places = in_rows(places)

    def scattered(values: Tensor) -> Tensor:
        values = ops.cast(native.add_at(in_rows(values), places, size), "float32")
        return values if has_columns else values[0]

    def summed(factor: Tensor | None) -> Tensor:
        if reading.weights is None and (factor is None or is_small):
            return scattered(amounts if factor is None else amounts * factor)
        values = ops.cast(amounts, "float32")
        values = values if factor is None else values * ops.cast(factor, "float32")
        # Added one by one, a million floats lose a percent. So the bulk goes in whole units.
        unit = (ops.sum(ops.abs(values)) + 1e-25) * 2.0**-30
        whole = ops.round(values / unit)
        return scattered(ops.cast(whole, "int32")) * unit + scattered(values - whole * unit)

    return list(map(summed, factors))


def share(part: Tensor, whole: Tensor) -> Tensor:
    """Return `part / whole`, where 0 / 0 is 0."""
    return part / ops.where(ops.equal(whole, 0.0), 1.0, whole)


class LateTotals(Metric):
    """This metric's variables are made on its first batch, which decides their shapes."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.owner = type(self).__name__

    def error(self, message: str, code: str = "invalid_argument") -> SafeLayersError:
        return SafeLayersError(f"{self.owner} {message}", code)

    def add_totals(self, shape: tuple[int, ...], *names: str) -> list[KerasVariable]:
        traced = native.has_stateless_steps and native.current_trace() is not None
        if traced and not dry_runs.in_dry_run():
            raise self.error(
                "learns the output's width from its first batch, which is too late inside a "
                "step that JAX is compiling. Pass it to compile, or call it once before fit.",
                "invalid_step",
            )
        return [self.add_weight(name=name, shape=shape, initializer="zeros") for name in names]

    def reset_state(self) -> None:
        for variable in self.variables:
            variable.assign(ops.zeros(variable.shape, "float32"))


class ClassMetric(HigherIsBetter, LateTotals):
    """A subclass says what a batch adds to the totals, and what each class scores by them."""

    order_only = False

    def __init__(self, name: str, average: Any, class_id: Any, *reading: Any) -> None:
        super().__init__(name)
        self.reader = LabelReader.of(self.owner, *reading)
        if average not in AVERAGES:
            raise self.error(f"got average={average!r}. Choose one of {AVERAGES}.")
        if class_id is not None:
            if not hasattr(class_id, "__index__") or class_id < 0:
                raise self.error(f"got class_id={class_id!r}. Pass one class's number, from 0.")
            if average != "auto":
                raise self.error("scores one class by class_id, so it has no average. Remove one.")
        self.average, self.class_id = average, None if class_id is None else int(class_id)
        # Both are known once there are totals. One unit counts as two classes.
        self.classes, self.multilabel = 0, False

    def batch_totals(self, reading: LabeledLogits, classes: int) -> tuple[Tensor, Tensor]:
        """Return what this batch adds, and which of its positions have an output of NaN."""
        raise NotImplementedError

    def scores(self, totals: Tensor, pooled: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return each class's score, its support, and whether the score is defined.

        With `pooled`, all classes count as one.
        """
        raise NotImplementedError

    @native.uncompiled
    @restore_weights_on_error()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        # The first batch decides the layout of the totals, also if it is one of placeholders.
        with contextlib.nullcontext() if self.classes else outputs.as_in_the_step(y_pred):
            reading = self.reader.read_for_metric(y_true, y_pred, sample_weight, self.order_only)
        classes = 2 if reading.task == "binary" else reading.logits.shape[-1]
        multilabel = reading.task == "multilabel"
        if self.class_id is not None and self.class_id >= classes:
            raise self.error(
                f"got class_id={self.class_id}, but the classes run from 0 to {classes - 1}. "
                "Pass one of those."
            )
        if self.classes and (self.classes, self.multilabel) != (classes, multilabel):
            raise self.error(
                f"got a {reading.task} output of {classes} classes, after another kind with "
                f"{self.classes}. Make a new {self.owner}() for each output and each model."
            )
        addend, unreadable = self.batch_totals(reading, classes)
        if not self.classes:
            self._make_totals(tuple(addend.shape), classes, multilabel)
        fault = faults.either(reading.fault, ops.any(unreadable & reading.scored))
        accumulate(self.total, self.rest, faults.poison(addend, fault))

    def _make_totals(self, shape: tuple[int, ...], classes: int, multilabel: bool) -> None:
        self.total, self.rest = self.add_totals(shape, "total", "rest")
        self.classes, self.multilabel = classes, multilabel

    @property
    def chosen(self) -> int | None:
        """Return the one class that is scored, if only one is."""
        is_yes_or_no = self.average == "auto" and self.classes == 2 and not self.multilabel
        return 1 if is_yes_or_no and self.class_id is None else self.class_id

    def result(self) -> Tensor:
        if not self.classes:
            return ops.zeros((), "float32")
        totals = ops.convert_to_tensor(self.total) + ops.convert_to_tensor(self.rest)
        return self.averaged(totals)

    def averaged(self, totals: Tensor) -> Tensor:
        scores, support, defined = self.scores(totals, self.average == "micro")
        if self.average is None:
            return scores
        if self.average == "micro" or self.chosen is not None:
            return scores[self.chosen or 0]
        weights = support if self.average == "weighted" else ops.ones_like(support)
        weights = ops.where(defined, weights, 0.0)
        mean = share(ops.sum(ops.where(defined, scores, 0.0) * weights), ops.sum(weights))
        return ops.where(ops.any(defined), mean, scores[0])

    def save_own_variables(self, store: Any) -> None:
        if self.classes:
            store["layout"] = [self.classes, self.multilabel]
            store["total"], store["rest"] = self.total.numpy(), self.rest.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "layout" not in store.keys():  # noqa: SIM118
            return self.reset_state()
        if not self.classes:
            classes, multilabel = store["layout"][:]
            self._make_totals(store["total"].shape, int(classes), bool(multilabel))
        self.total.assign(store["total"][:])
        self.rest.assign(store["rest"][:])

    def get_config(self) -> dict[str, Any]:
        own = {"name": self.name, "average": self.average, "class_id": self.class_id}
        return own | self.reader.config()
