"""Sees each compiled loss and metric get its arguments, be it from Keras's step or from the user's.

What structure decides is worked out once for a trace, or for all the eager steps of a `compile`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    Metric,
    Tensor,
    containers,
    get_mask,
    internals,
    introspection,
    is_dense,
    keras,
    native,
    ops,
    patch_attributes,
    restore_weights_on_error,
    set_mask,
    setting,
    tree,
    wrap_method,
)
from safelayers.guarding import dry_runs, faults
from safelayers.models import value_ranges
from safelayers.reading import broadcasting, builtin_specs, label_reader, outputs, string_metrics
from safelayers.reading.head_inference import Head
from safelayers.reading.static_checks import ACCURACY, Shape, StaticCheck, refuse_beside_ctc
from safelayers.reading.value_checks import Check, ScoredBatch

_ATTRIBUTE = "_safelayers_parts"
_STEP_METHODS = "train_step", "test_step"
_OTHER_METHODS = "compute_step", "compute_loss", "compute_metrics"
# Stock metrics that assume nothing, but divide by a spread or take a logarithm.
_MAY_BE_NAN = ("pearson", "concordance", "poisson")


@dataclasses.dataclass
class _Plan:
    """What is left to do on each batch."""

    checks: list[Check] = dataclasses.field(default_factory=list)
    adapt: string_metrics.Adapt | None = None
    update: string_metrics.Update | None = None
    tame: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, pairing: StaticCheck, adapt: string_metrics.Adapt | None = None) -> Self:
        return cls(pairing.checks(), adapt, tame=pairing.taming())

    def tamed(self, labels: Tensor) -> Tensor:
        return labels if self.tame is None or native.in_xla() else self.tame(labels)


@dataclasses.dataclass
class _Seen:
    """One call of a compiled loss, for the metrics of the same output."""

    loss: containers.LossProxy
    batch: ScoredBatch
    checked: set[int] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def head(self) -> Head:
        return _head(self.batch.output)


class Compiled:
    """The parts of one `compile`. Keras does not look inside, so none of this is saved."""

    def __init__(self, model: Any) -> None:
        self.model, self.token = model, internals.compile_token(model)
        self.losses, self.metrics = (
            internals.loss_container(model),
            internals.metric_container(model),
        )
        self._by_hand = introspection.overrides(model, *_STEP_METHODS)
        self._is_stock = not self._by_hand and not introspection.overrides(model, *_OTHER_METHODS)
        self._stand_ins: dict[str, Any] | None = None
        self._watched: dict[int, tuple[Any, bool]] | None = None
        self.strings: set[int] = set()
        self._idle: list[Any] = []  # those that need only the mask
        self._doubtful: set[int] = set()  # those that may turn NaN
        built = getattr(self.metrics, "built", False)
        compiled = {id(x) for x, _ in containers.metrics_in(self.metrics)} if built else set()
        self._held = [x for x in model.metrics if id(x) not in compiled and _may_turn_nan(x)]
        self._assumptions: dict[int, builtin_specs.BuiltinSpec | None] = {}
        self._colours: list[Any] | None = None
        self._plans: dict[Any, _Plan] = {}
        self._seen: list[_Seen] | None = None  # while a step runs
        self._undo = contextlib.ExitStack()
        self._training = self._has_mask = False

    @classmethod
    def of(cls, model: Any) -> "Compiled":
        own = vars(model).get(_ATTRIBUTE)
        if own is None or own.token is not internals.compile_token(model):
            own = vars(model)[_ATTRIBUTE] = cls(model)
        return own

    @contextlib.contextmanager
    def watching(self, training: bool) -> Iterator[None]:
        """Surrounds a step or its rehearsal."""
        if self._seen is not None:  # another replica's is running
            yield
            return
        with patch_attributes(self, _seen=[], _training=training), self._undo as undo:
            undo.enter_context(setting(label_reader.read_by, []))
            for container, watch in (self.losses, self._watch_losses), (self.metrics, self._watch):
                if getattr(container, "built", False):
                    watch()
                elif container is not None:
                    then = functools.partial(_after_build, watch)
                    undo.enter_context(wrap_method([container], then, "build", all_threads=True))
            if self._held:
                undo.enter_context(
                    wrap_method(self._held, _checked_for_nan, "update_state", all_threads=True)
                )
            if training and (layers := self._colour_layers()):
                undo.enter_context(value_ranges.checked(self.model, layers))
            yield

    def _colour_layers(self) -> list[Any]:
        if self._colours is None or not self.model.built:
            self._colours = value_ranges.layers_of(self.model)
        return self._colours

    def _watch_losses(self) -> None:
        if self._stand_ins is None:
            self._stand_ins = containers.with_proxies(self.losses, self._loss)
        self._undo.enter_context(patch_attributes(self.losses, **self._stand_ins))

    def _watch(self) -> None:
        metrics = [metric for metric, _ in self.settle_metrics().values()]
        if metrics := metrics + self._idle * self._has_mask:
            self._undo.enter_context(
                wrap_method(metrics, self._metric, "update_state", all_threads=True)
            )

    def settle_metrics(self) -> dict[int, tuple[Any, bool]]:
        """Those to watch. This may add a variable, so on JAX it must come before the step."""
        if self._watched is None and getattr(self.metrics, "built", False):
            self._watched = {}
            beside_ctc = any(x.family == "ctc" for x in stated_losses(self.model))
            for metric, weighted in containers.metrics_in(self.metrics):
                assumed = builtin_specs.builtin_spec(metric)
                if isinstance(
                    metric, string_metrics.AccuracyOfRowsOrUnits
                ):  # as an .h5 file has it
                    assumed = builtin_specs.builtin_spec(keras.metrics.categorical_accuracy)
                    self.strings.add(id(metric))
                elif assumed and containers.is_a_string(self.metrics, metric):
                    if _is_accuracy(metric) and assumed.form is builtin_specs.Form.ROWS:
                        metric = self._widened(metric)
                    self.strings.add(id(metric))
                self._assumptions[id(metric)] = assumed
                if _may_turn_nan(metric):
                    self._doubtful.add(id(metric))
                idle = assumed is None or assumed.is_idle
                if (
                    not idle
                    or _may_turn_nan(metric)
                    or (beside_ctc and builtin_specs.own_reader(metric))
                ):
                    self._watched[id(metric)] = metric, weighted
                elif assumed and isinstance(metric, keras.metrics.MeanMetricWrapper):
                    self._idle.append(metric)
        return self._watched or {}

    def _widened(self, metric: Any) -> Any:
        families = {said.family for said in stated_losses(self.model)}
        if not families & {None, "binary", "hinge"}:
            return metric
        wider = string_metrics.AccuracyOfRowsOrUnits(metric.name)
        containers.replace_metric(self.metrics, metric, wider)
        return wider

    def _plan(
        self, owner: Any, batch: ScoredBatch, make: Callable[[], _Plan], *context: Any
    ) -> _Plan:
        shapes = [(len(x.shape), *x.shape[1:][-1:]) for x in batch[:2]]
        key = id(owner), self._training, *shapes, *context
        if dry_runs.in_dry_run() and self._by_hand:  # the step itself may do otherwise
            return make()
        if key not in self._plans or dry_runs.in_dry_run() or native.current_trace() is not None:
            self._plans[key] = make()
        return self._plans[key]

    def _loss(self, row: containers.LossProxy, y: Any, y_pred: Any, weights: Any) -> Tensor:
        if self._seen is None or not _can_read(y, y_pred, weights):
            return row.loss(y, y_pred, weights)
        seen = _Seen(row, ScoredBatch(y, y_pred, weights, get_mask(y_pred)))
        self._seen.append(seen)
        if seen.batch.mask is not None and not self._has_mask:
            self._has_mask = True
            self._watch()
        if id(row) not in self._assumptions:
            self._assumptions[id(row)] = builtin_specs.builtin_spec(row.loss)
        with _on_output(row.output):
            if (assumed := self._assumptions[id(row)]) is not None:
                plan = self._plan(row, seen.batch, functools.partial(_loss_plan, assumed, seen))
                _run(plan.checks, seen.batch)
                y = plan.tamed(y)
            loss = row.loss(y, y_pred, weights)
        if self._is_stock and row.output is None and native.in_xla():
            self._check_metrics_early(seen)
        return loss

    def _check_metrics_early(self, seen: _Seen) -> None:
        """Under XLA, a fault that is known before the update is cheaper to take back."""
        if not self._watched or seen.batch.mask is not None or containers.outputs(self.metrics) > 1:
            return
        for key, (metric, weighted) in self._watched.items():
            if self._assumptions[key] and key not in self._doubtful:
                batch = seen.batch._replace(weights=seen.batch.weights if weighted else None)
                self._prepared(metric, batch, seen)
                seen.checked.add(key)

    def _metric(self, metric: Any, update: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
        y, y_pred, weights = map(given.get, ("y_true", "y_pred", "sample_weight"))
        if id(metric) in self._doubtful:
            return _checked_for_nan(metric, update, *args, **kwargs)
        if not _can_read(y, y_pred, weights):
            return update(*args, **kwargs)
        bare = native.primal(y_pred)
        seen = next((x for x in self._seen or () if native.primal(x.batch.output) is bare), None)
        if seen is not None and seen.batch.mask is not None and get_mask(y_pred) is None:
            set_mask(y_pred, seen.batch.mask)  # Keras's own training step on JAX loses it
        with _on_output(None if seen is None else seen.loss.output):
            plan, batch = self._prepared(
                metric, ScoredBatch(y, y_pred, weights, get_mask(y_pred)), seen
            )
            if plan.update is not None:
                return plan.update(metric, batch)
        weights = batch.weights
        if weights is None and isinstance(metric, keras.metrics.MeanMetricWrapper):
            weights = batch.mask  # which Keras 3.10 reads only beside weights
        return update(plan.tamed(batch.labels), batch.output, weights)

    def _prepared(
        self, metric: Any, batch: ScoredBatch, seen: _Seen | None
    ) -> tuple[_Plan, ScoredBatch]:
        """Check a metric's batch. A string's is made to suit it."""
        excused = seen is not None and any(x is not None for x in seen.batch[2:4])
        loss = None if seen is None else seen.loss.loss
        loss, batch = (
            label_reader.reader_of(loss, batch.output) or loss,
            batch._replace(excused=excused),
        )
        make = functools.partial(self._metric_plan, metric, batch, loss, seen)
        plan = self._plan(metric, batch, make, type(loss), excused)
        batch = batch if plan.adapt is None else plan.adapt(batch)
        if seen is None or id(metric) not in seen.checked:
            _run(plan.checks, batch)
        return plan, batch

    def _metric_plan(self, metric: Any, batch: ScoredBatch, loss: Any, seen: _Seen | None) -> _Plan:
        assumed, shapes = self._assumptions[id(metric)], _shapes(batch)
        if assumed is None:  # one of ours
            refuse_beside_ctc(type(metric).__name__, builtin_specs.loss_spec(loss, Head(), *shapes))
            return _Plan()
        head = Head()
        if assumed.takes is not builtin_specs.Takes.ANYTHING:
            head = _head(batch.output) if seen is None else seen.head
        said = builtin_specs.loss_spec(loss, head, *shapes)
        if id(metric) not in self.strings:
            return _Plan.of(StaticCheck(assumed, head, *shapes, said))
        if not _is_accuracy(metric):
            return _Plan.of(*string_metrics.adapted(StaticCheck(assumed, head, *shapes, said)))
        pairing = StaticCheck(assumed.but(name=ACCURACY), head, *shapes, said)
        refuse_beside_ctc(pairing.part.name, said)
        update = string_metrics.accuracy_update(
            pairing, builtin_specs.own_reader(loss), batch.excused
        )
        return _Plan(update=update) if update else _Plan.of(pairing)


def _loss_plan(assumed: builtin_specs.BuiltinSpec, seen: _Seen) -> _Plan:
    pairing = StaticCheck(assumed, Head(), *_shapes(seen.batch))
    if assumed.is_idle and not (pairing.is_readable and pairing.has_ids):
        return _Plan()  # which spares an eager step the rehearsal for a head
    return _Plan.of(dataclasses.replace(pairing, head=seen.head))


def given_as_string(model: Any, metric: Any) -> bool:
    """Whether a model's guarded steps give this metric of a string what its loss implies."""
    own = vars(model).get(_ATTRIBUTE)
    return own is not None and id(metric) in own.strings


def stated_losses(model: Any, given: Any = None) -> list[builtin_specs.LossSpec]:
    """What the losses passed to `compile`, or these of them, say before any has seen a batch."""
    said = []
    for loss in tree.flatten(getattr(model, "loss", None) if given is None else given):
        if isinstance(loss, str):
            with contextlib.suppress(ValueError):  # "crossentropy" waits for the shapes
                loss = keras.losses.get(loss)
        said.append(builtin_specs.loss_spec(loss, Head(), (), ()))
    return said


def _after_build(then: Callable[[], None], _: Any, build: Any, *args: Any, **kwargs: Any) -> None:
    build(*args, **kwargs)
    then()


def _is_accuracy(metric: Any) -> bool:
    """Of a string's metric: whether it was "accuracy" or "acc", and so chosen by shapes alone."""
    words = metric.name.lower().split("_")
    return words[-1] in ("accuracy", "acc") and not {*words[-2:]} & {"binary", "categorical"}


def _can_read(y: Any, y_pred: Any, weights: Any) -> bool:
    """Ragged, sparse and nested arguments are left to the part."""
    given = (y, y_pred) if weights is None else (y, y_pred, weights)
    plain = all(ops.is_tensor(x) and is_dense(x) for x in given)
    plain = plain and "string" not in str(y.dtype)
    return plain and all(getattr(x.shape, "rank", 0) is not None for x in given)


def _shapes(batch: ScoredBatch) -> tuple[Shape, Shape]:
    return broadcasting.known_shape(batch.labels), broadcasting.known_shape(batch.output)


def _head(output: Tensor) -> Head:
    """Without its tensors, and without a turn in the order in which our own parts read theirs."""
    with setting(outputs.script, iter(())):
        head = outputs.output_head(output)
    return dataclasses.replace(head, source=Head().source, logits=Head().logits)


def _run(checks: list[Check], batch: ScoredBatch) -> None:
    if checks and not dry_runs.in_dry_run():
        for check in checks:
            check(batch)


@contextlib.contextmanager
def _on_output(name: str | None) -> Iterator[None]:
    """Errors and faults raised inside say which of several outputs they are about."""
    place = "" if name is None else f"On the output {name!r}: "
    with restore_weights_on_error(), faults.noting(place.__add__ if place else None):
        try:
            yield
        except SafeLayersError as error:
            if not error.args[0].startswith(place):
                error.args = (place + error.args[0],)
            raise


def _may_turn_nan(metric: Any) -> bool:
    if isinstance(metric, Metric):  # ours have their own faults
        return False
    code = introspection.function_of(metric)
    name = getattr(code, "__name__", "").lower()
    return introspection.is_custom(code) or name.startswith(_MAY_BE_NAN)


def _checked_for_nan(metric: Any, update: Any, *args: Any, **kwargs: Any) -> Any:
    """A result may be 0 / 0 for a while. A total that has become NaN stays so."""
    if dry_runs.in_dry_run() or (step := faults.running.get()) is None:
        return update(*args, **kwargs)
    is_mean = type(metric) is keras.metrics.MeanMetricWrapper
    totals = [metric.total] if is_mean else [v for v in metric.variables if "float" in str(v.dtype)]
    before = [] if is_mean else [ops.isnan(native.read(v)) for v in totals]
    result = update(*args, **kwargs)
    after = [ops.isnan(native.read(v)) for v in totals]
    fresh = after if is_mean else [ops.any(a & ~b) for a, b in zip(after, before, strict=True)]
    message = (
        f"The metric {metric.name!r} is NaN on this batch, and so for the rest of the epoch. Look "
        "for 0 / 0, as when a class is absent from a batch: use ops.divide_no_nan, or a metric "
        "that counts over all batches, such as AutoIoU() or AutoF1()."
    )
    if fresh and step.skips is not None:  # a step that is skipped takes its NaN with it
        skipped = faults.either(*(entry.found for entry in step.entries if entry.stage))
        fresh = fresh if skipped is False else [found & ~skipped for found in fresh]
    if fresh:
        faults.report(faults.either(*fresh), lambda: message)
    return result
