"""These checks see the arguments of each compiled loss and metric, in Keras's step or the user's.

What structure decides is worked out once for a trace, or for all the eager steps of a `compile`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    KerasLoss,
    KerasMetric,
    KerasModel,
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
    tree,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, faults
from safelayers.models import value_ranges
from safelayers.reading import broadcasting, builtin_specs, label_reader, outputs, string_metrics
from safelayers.reading.head_inference import Head
from safelayers.reading.static_checks import ACCURACY, Shape, StaticCheck, refuse_beside_ctc
from safelayers.reading.value_checks import Check, ScoredBatch

_STEP_METHODS = "train_step", "test_step"
_OTHER_METHODS = "compute_step", "compute_loss", "compute_metrics"
# These metrics of Keras's assume nothing, but divide by a spread or take a logarithm.
_MAY_BE_NAN = ("pearson", "concordance", "poisson")


@dataclasses.dataclass
class _Plan:
    """A plan holds the checks and conversions that a loss or a metric needs on each batch."""

    checks: list[Check] = dataclasses.field(default_factory=list)
    adapt: string_metrics.Adapt | None = None
    update: string_metrics.Update | None = None
    replace_invalid_ids: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, static_check: StaticCheck, adapt: string_metrics.Adapt | None = None) -> Self:
        return cls(static_check.checks(), adapt, replace_invalid_ids=static_check.taming())

    def valid_labels(self, labels: Tensor) -> Tensor:
        return (
            labels
            if self.replace_invalid_ids is None or native.in_xla()
            else self.replace_invalid_ids(labels)
        )


@dataclasses.dataclass
class _LossCall:
    """This records one call of a compiled loss, for the metrics of the same output."""

    loss: containers.LossProxy
    batch: ScoredBatch
    checked: set[int] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def head(self) -> Head:
        return _head(self.batch.output)


class CompileChecks:
    """This holds what has been worked out about the losses and the metrics of one `compile`."""

    def __init__(self, model: KerasModel) -> None:
        self.model = model
        self.losses = internals.loss_container(model)
        self.metrics = internals.metric_container(model)
        self.is_hand_written = introspection.overrides(model, *_STEP_METHODS)
        self.is_stock = not introspection.overrides(model, *_STEP_METHODS, *_OTHER_METHODS)
        self.specs: dict[int, builtin_specs.BuiltinSpec | None] = {}  # The key is a part's id.
        self.plans: dict[Hashable, _Plan] = {}
        self.has_mask = False

        # `sort_metrics` fills these in.
        self.checked: dict[int, tuple[KerasMetric, bool]] | None = None
        self.strings: set[int] = set()
        self.need_only_the_mask: list[KerasMetric] = []
        self.may_turn_nan: set[int] = set()

        is_built = getattr(self.metrics, "built", False)
        compiled = {id(x) for x, _ in containers.metrics_in(self.metrics)} if is_built else set()
        # The model holds these metrics itself, and updates them in a step of its own.
        self.held = [x for x in model.metrics if id(x) not in compiled and _may_turn_nan(x)]
        self._colour_layers: list[KerasLayer] | None = None

    @contextlib.contextmanager
    def checking(self, training: bool) -> Iterator[None]:
        """Surround a step or its dry run."""
        with contextlib.ExitStack() as scopes:
            enter, step = scopes.enter_context, _StepChecks(self, training, scopes)
            enter(context.updated(label_readers=[]))
            for container, wrap in (
                (self.losses, step.wrap_losses),
                (self.metrics, step.wrap_metrics),
            ):
                if getattr(container, "built", False):
                    wrap()
                elif container is not None:
                    enter(wrap_method([container], functools.partial(_after_build, wrap), "build"))
            if self.held:
                enter(wrap_method(self.held, _checked_for_nan, "update_state"))
            if training and (self._colour_layers is None or not self.model.built):
                self._colour_layers = value_ranges.layers_of(self.model)
            if training and self._colour_layers:
                enter(value_ranges.checked(self.model, self._colour_layers))
            yield

    @functools.cached_property
    def proxies(self) -> tuple[list[containers.LossProxy], dict[str, list[Any]]]:
        return containers.with_proxies(self.losses)

    def sort_metrics(self) -> dict[int, tuple[KerasMetric, bool]]:
        """Return the metrics to check, and whether each gets the sample weights.

        This may give a metric one more variable, so on JAX it must come before the step.
        """
        if self.checked is None and getattr(self.metrics, "built", False):
            checked, need_only_the_mask = {}, []
            is_beside_ctc = any(x.family == "ctc" for x in stated_losses(self.model))
            for metric, weighted in containers.metrics_in(self.metrics):
                spec = builtin_specs.builtin_spec(metric)
                if isinstance(metric, string_metrics.AccuracyOfRowsOrUnits):  # It is from an .h5.
                    spec = builtin_specs.builtin_spec(keras.metrics.categorical_accuracy)
                    self.strings.add(id(metric))
                elif spec and containers.is_a_string(self.metrics, metric):
                    if _is_accuracy(metric) and spec.form is builtin_specs.Form.ROWS:
                        metric = self._widened(metric)
                    self.strings.add(id(metric))
                self.specs[id(metric)] = spec
                if _may_turn_nan(metric):
                    self.may_turn_nan.add(id(metric))
                is_misplaced = is_beside_ctc and builtin_specs.own_reader(metric)
                if (spec and not spec.is_idle) or _may_turn_nan(metric) or is_misplaced:
                    checked[id(metric)] = metric, weighted
                elif spec and isinstance(metric, keras.metrics.MeanMetricWrapper):
                    need_only_the_mask.append(metric)
            # These are set last, so that an error on the way comes again in the next step.
            self.checked, self.need_only_the_mask = checked, need_only_the_mask
        return self.checked or {}

    def _widened(self, metric: KerasMetric) -> KerasMetric:
        families = {loss_spec.family for loss_spec in stated_losses(self.model)}
        if not families & {None, "binary", "hinge"}:
            return metric
        wider = string_metrics.AccuracyOfRowsOrUnits(metric.name)
        containers.replace_metric(self.metrics, metric, wider)
        return wider


class _StepChecks:
    """This wraps the compiled losses and metrics to check their arguments, for one step."""

    def __init__(
        self, compiled: CompileChecks, training: bool, scopes: contextlib.ExitStack
    ) -> None:
        self._compiled, self._training, self._scopes = compiled, training, scopes
        self._loss_calls: list[_LossCall] = []

    def wrap_losses(self) -> None:
        proxies, attributes = self._compiled.proxies
        self._scopes.enter_context(patch_attributes(self._compiled.losses, **attributes))
        self._scopes.enter_context(wrap_method(proxies, self._loss, "score"))

    def wrap_metrics(self) -> None:
        compiled = self._compiled
        metrics = [metric for metric, _ in compiled.sort_metrics().values()]
        if metrics := metrics + compiled.need_only_the_mask * compiled.has_mask:
            self._scopes.enter_context(wrap_method(metrics, self._metric, "update_state"))

    def _plan(
        self,
        owner: containers.LossProxy | KerasMetric,
        batch: ScoredBatch,
        make: Callable[[], _Plan],
        *facts: object,
    ) -> _Plan:
        shapes = [(len(x.shape), *x.shape[1:][-1:]) for x in batch[:2]]
        key = id(owner), self._training, *shapes, *facts
        if dry_runs.in_dry_run() and self._compiled.is_hand_written:
            # A hand-written step may differ from its dry run, so the plan is not kept.
            return make()
        if (
            key not in self._compiled.plans
            or dry_runs.in_dry_run()
            or native.current_trace() is not None
        ):
            self._compiled.plans[key] = make()
        return self._compiled.plans[key]

    def _loss(
        self,
        proxy: containers.LossProxy,
        score: Callable[..., Tensor],
        y: Any,
        y_pred: Any,
        weights: Any,
    ) -> Tensor:
        if not _can_read(y, y_pred, weights):
            return score(y, y_pred, weights)
        loss_call = _LossCall(proxy, ScoredBatch(y, y_pred, weights, get_mask(y_pred)))
        self._loss_calls.append(loss_call)
        if loss_call.batch.mask is not None and not self._compiled.has_mask:
            self._compiled.has_mask = True
            self.wrap_metrics()
        if id(proxy) not in self._compiled.specs:
            self._compiled.specs[id(proxy)] = builtin_specs.builtin_spec(proxy.loss)
        with _on_output(proxy.output):
            if (spec := self._compiled.specs[id(proxy)]) is not None:
                plan = self._plan(
                    proxy, loss_call.batch, functools.partial(_loss_plan, spec, loss_call)
                )
                _run(plan.checks, loss_call.batch)
                y = plan.valid_labels(y)
            loss = score(y, y_pred, weights)
        if self._compiled.is_stock and proxy.output is None and native.in_xla():
            self._check_metrics_early(loss_call)
        return loss

    def _check_metrics_early(self, loss_call: _LossCall) -> None:
        """Check the metrics before the update, since under XLA a fault is then cheaper to undo."""
        if (
            not self._compiled.checked
            or loss_call.batch.mask is not None
            or containers.outputs(self._compiled.metrics) > 1
        ):
            return
        for key, (metric, weighted) in self._compiled.checked.items():
            if self._compiled.specs[key] and key not in self._compiled.may_turn_nan:
                batch = loss_call.batch._replace(
                    weights=loss_call.batch.weights if weighted else None
                )
                self._prepared(metric, batch, loss_call)
                loss_call.checked.add(key)

    def _metric(self, metric: KerasMetric, update: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
        y, y_pred, weights = map(given.get, ("y_true", "y_pred", "sample_weight"))
        if id(metric) in self._compiled.may_turn_nan:
            return _checked_for_nan(metric, update, *args, **kwargs)
        if not _can_read(y, y_pred, weights):
            return update(*args, **kwargs)
        bare = native.primal(y_pred)
        loss_call = next(
            (x for x in self._loss_calls if native.primal(x.batch.output) is bare), None
        )
        if loss_call is not None and loss_call.batch.mask is not None and get_mask(y_pred) is None:
            # Keras's own training step on JAX loses the mask.
            set_mask(y_pred, loss_call.batch.mask)
        with _on_output(None if loss_call is None else loss_call.loss.output):
            plan, batch = self._prepared(
                metric, ScoredBatch(y, y_pred, weights, get_mask(y_pred)), loss_call
            )
            if plan.update is not None:
                return plan.update(metric, batch)
        weights = batch.weights
        if weights is None and isinstance(metric, keras.metrics.MeanMetricWrapper):
            weights = batch.mask  # Keras 3.10 reads the mask only if there are weights too.
        return update(plan.valid_labels(batch.labels), batch.output, weights)

    def _prepared(
        self, metric: KerasMetric, batch: ScoredBatch, loss_call: _LossCall | None
    ) -> tuple[_Plan, ScoredBatch]:
        """Check a metric's batch, and adapt it if the metric was given as a string."""
        excused = loss_call is not None and any(x is not None for x in loss_call.batch[2:4])
        loss = None if loss_call is None else loss_call.loss.loss
        loss, batch = (
            label_reader.reader_of(loss, batch.output) or loss,
            batch._replace(excused=excused),
        )
        make = functools.partial(self._metric_plan, metric, batch, loss, loss_call)
        plan = self._plan(metric, batch, make, type(loss), excused)
        batch = batch if plan.adapt is None else plan.adapt(batch)
        if loss_call is None or id(metric) not in loss_call.checked:
            _run(plan.checks, batch)
        return plan, batch

    def _metric_plan(
        self,
        metric: KerasMetric,
        batch: ScoredBatch,
        loss: KerasLoss | None,
        loss_call: _LossCall | None,
    ) -> _Plan:
        spec, shapes = self._compiled.specs[id(metric)], _shapes(batch)
        if spec is None:  # The metric is one of ours.
            refuse_beside_ctc(type(metric).__name__, builtin_specs.loss_spec(loss, Head(), *shapes))
            return _Plan()
        head = Head()
        if spec.takes is not builtin_specs.Takes.ANYTHING:
            head = _head(batch.output) if loss_call is None else loss_call.head
        loss_spec = builtin_specs.loss_spec(loss, head, *shapes)
        if id(metric) not in self._compiled.strings:
            return _Plan.of(StaticCheck(spec, head, *shapes, loss_spec))
        if not _is_accuracy(metric):
            return _Plan.of(*string_metrics.adapted(StaticCheck(spec, head, *shapes, loss_spec)))
        static_check = StaticCheck(spec.but(name=ACCURACY), head, *shapes, loss_spec)
        refuse_beside_ctc(static_check.part.name, loss_spec)
        update = string_metrics.accuracy_update(
            static_check, builtin_specs.own_reader(loss), batch.excused
        )
        return _Plan(update=update) if update else _Plan.of(static_check)


def _loss_plan(spec: builtin_specs.BuiltinSpec, loss_call: _LossCall) -> _Plan:
    static_check = StaticCheck(spec, Head(), *_shapes(loss_call.batch))
    if spec.is_idle and not (static_check.is_readable and static_check.has_ids):
        return _Plan()  # This spares an eager step the dry run that finds the head.
    return _Plan.of(dataclasses.replace(static_check, head=loss_call.head))


def stated_losses(model: KerasModel, given: Any = None) -> list[builtin_specs.LossSpec]:
    """Return the specs of the compiled losses, or of `given`, as known before any batch."""
    loss_spec = []
    for loss in tree.flatten(getattr(model, "loss", None) if given is None else given):
        if isinstance(loss, str):
            with contextlib.suppress(ValueError):
                # "crossentropy" cannot be resolved until the shapes are known.
                loss = keras.losses.get(loss)
        loss_spec.append(builtin_specs.loss_spec(loss, Head(), (), ()))
    return loss_spec


def _after_build(then: Callable[[], None], _: Any, build: Any, *args: Any, **kwargs: Any) -> None:
    build(*args, **kwargs)
    then()


def _is_accuracy(metric: KerasMetric) -> bool:
    """Return whether a metric was given as "accuracy" or "acc", and so chosen by shapes alone."""
    words = metric.name.lower().split("_")
    return words[-1] in ("accuracy", "acc") and not {*words[-2:]} & {"binary", "categorical"}


def _can_read(y: Any, y_pred: Any, weights: Any) -> bool:
    """Return whether the arguments are dense tensors of numbers. Others are not checked."""
    given = (y, y_pred) if weights is None else (y, y_pred, weights)
    plain = all(ops.is_tensor(x) and is_dense(x) for x in given)
    plain = plain and "string" not in str(y.dtype)
    return plain and all(getattr(x.shape, "rank", 0) is not None for x in given)


def _shapes(batch: ScoredBatch) -> tuple[Shape, Shape]:
    return broadcasting.known_shape(batch.labels), broadcasting.known_shape(batch.output)


def _head(output: Tensor) -> Head:
    """Return the head of an output without its tensors, so that it can outlast the step.

    The known heads are not asked, since that would shift the order by which they are looked up.
    """
    with outputs.with_known_heads(lambda _: None):
        head = outputs.output_head(output)
    return dataclasses.replace(head, source=Head().source, logits=Head().logits)


def _run(checks: list[Check], batch: ScoredBatch) -> None:
    if checks and not dry_runs.in_dry_run():
        for check in checks:
            check(batch)


@contextlib.contextmanager
def _on_output(name: str | None) -> Iterator[None]:
    """Add the output's name to the errors and faults that are raised inside the block."""
    place = "" if name is None else f"On the output {name!r}: "
    with restore_weights_on_error(), faults.noting(place.__add__ if place else None):
        try:
            yield
        except SafeLayersError as error:
            if not error.args[0].startswith(place):
                error.args = (place + error.args[0],)
            raise


def _may_turn_nan(metric: KerasMetric) -> bool:
    if isinstance(metric, Metric):  # Our metrics report their own faults.
        return False
    code = introspection.function_of(metric)
    name = getattr(code, "__name__", "").lower()
    return introspection.is_custom(code) or name.startswith(_MAY_BE_NAN)


def _checked_for_nan(metric: KerasMetric, update: Any, *args: Any, **kwargs: Any) -> Any:
    """Update a metric, and report a fault if one of its totals has become NaN.

    The result is not checked, since it may be 0 / 0 for a while, whereas a total stays NaN.
    """
    if dry_runs.in_dry_run() or (step := context.current().step) is None:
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
    if fresh and step.skips is not None:  # A skipped step is undone, and its NaN with it.
        skipped = faults.either(*(check.found for check in step.log.checks if check.stage))
        fresh = fresh if skipped is False else [found & ~skipped for found in fresh]
    if fresh:
        faults.report(faults.either(*fresh), lambda: message)
    return result
