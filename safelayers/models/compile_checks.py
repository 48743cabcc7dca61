"""These checks see the arguments of each compiled loss and metric, in Keras's step or the user's.

What structure decides is worked out once for a trace, or for all the eager steps of a `compile`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    KerasLoss,
    KerasMetric,
    KerasModel,
    Loss,
    Metric,
    Tensor,
    containers,
    dtype_of,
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
    to_float,
    to_tensor,
    tree,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, faults
from safelayers.guarding.model_guard import ModelGuard
from safelayers.models import metric_totals, value_ranges
from safelayers.reading import (
    broadcasting,
    builtin_specs,
    label_reader,
    outputs,
    string_metrics,
    value_checks,
)
from safelayers.reading.head_inference import Head
from safelayers.reading.laws import Laws
from safelayers.reading.part_trials import Layout
from safelayers.reading.static_checks import ACCURACY, Shape, StaticCheck, refuse_beside_ctc
from safelayers.reading.value_checks import Adapt, Check, ScoredBatch

_ARGUMENTS = "y_true", "y_pred", "sample_weight"
_STEP_METHODS = "train_step", "test_step"
_OTHER_METHODS = "compute_step", "compute_loss", "compute_metrics"


@dataclasses.dataclass
class _Plan:
    """A plan holds the checks and conversions that a loss or a metric needs on each batch."""

    checks: list[Check] = dataclasses.field(default_factory=list)
    adapt: Adapt | None = None
    update: string_metrics.Update | None = None
    replace_invalid_ids: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, static_check: StaticCheck, adapt: Adapt | None = None) -> Self:
        adapt = adapt or static_check.adaptation()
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
        self._has_padded_labels = False
        self._laws: dict[Hashable, Laws] = {}

        # `sort_metrics` fills these in.
        self.checked: dict[int, tuple[KerasMetric, bool]] | None = None
        self.strings: set[int] = set()
        self.may_turn_nan: set[int] = set()

        is_built = getattr(self.metrics, "built", False)
        compiled = {id(x) for x, _ in containers.metrics_in(self.metrics)} if is_built else set()
        # The model holds these metrics itself, and updates them in a step of its own.
        self.held = [
            x for x in model.metrics if id(x) not in compiled and metric_totals.may_turn_nan(x)
        ]
        self._colour_layers: list[KerasLayer] | None = None

    @contextlib.contextmanager
    def checking(self, training: bool) -> Iterator[None]:
        """Surround a step or its dry run."""
        with contextlib.ExitStack() as scopes:
            enter, step = scopes.enter_context, _StepChecks(self, training, scopes)
            enter(context.updated(label_readers=[], has_padded_labels=self._has_padded_labels))
            enter(ModelGuard.of(self.model).allowing())
            for container, wrap in (
                (self.losses, step.wrap_losses),
                (self.metrics, step.wrap_metrics),
            ):
                if getattr(container, "built", False):
                    wrap()
                elif container is not None:
                    enter(wrap_method([container], functools.partial(_after_build, wrap), "build"))
            if self.held:
                enter(wrap_method(self.held, metric_totals.checked_for_nan, "update_state"))
            if training and (self._colour_layers is None or not self.model.built):
                self._colour_layers = value_ranges.layers_of(self.model)
            if training and self._colour_layers:
                enter(value_ranges.checked(self.model, self._colour_layers))
            yield

    def expect_padded_labels(self) -> None:
        """Have the steps look for the -1 with which a `pipeline` pads labels."""
        if not self._has_padded_labels:
            self._has_padded_labels = True
            ModelGuard.of(self.model).retrace()

    @functools.cached_property
    def proxies(self) -> tuple[list[containers.LossProxy], dict[str, list[Any]]]:
        return containers.with_proxies(self.losses)

    def sort_metrics(self) -> dict[int, tuple[KerasMetric, bool]]:
        """Return the metrics to check, and whether each gets the sample weights.

        This may give a metric one more variable, so on JAX it must come before the step.
        """
        if self.checked is None and getattr(self.metrics, "built", False):
            checked = {}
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
                if metric_totals.may_turn_nan(metric):
                    self.may_turn_nan.add(id(metric))
                is_misplaced = is_beside_ctc and builtin_specs.own_reader(metric)
                if not isinstance(metric, Metric) or is_misplaced:
                    checked[id(metric)] = metric, weighted
            # This is set last, so that an error on the way comes again in the next step.
            self.checked = checked
        return self.checked or {}

    def within_laws(self, part: KerasLoss | KerasMetric, batch: ScoredBatch) -> ScoredBatch:
        """Refuse what a part that is not ours would score wrongly. Return the batch to give it."""
        if isinstance(part, Loss | Metric):
            return batch
        layout = Layout.of(batch)
        # Many outputs may each have an instance of one stock part. One trial serves them all.
        spec, settings = self.specs[id(part)], repr(introspection.arguments_of(part))
        key: Any = id(part) if spec is None else (type(part), spec, settings), layout.pattern
        if key not in self._laws:
            reads_values = self.model.run_eagerly or not self.model.jit_compile
            self._laws[key] = Laws(part, layout, reads_values)
        return self._laws[key].enforce(batch, getattr(self.model, "check_masks", True))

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
        if metrics := [metric for metric, _ in self._compiled.sort_metrics().values()]:
            self._scopes.enter_context(wrap_method(metrics, self._metric, "update_state"))

    def _plan(
        self,
        owner: containers.LossProxy | KerasMetric,
        batch: ScoredBatch,
        make: Callable[[], _Plan],
        *facts: object,
    ) -> _Plan:
        shapes = [(len(x.shape), *x.shape[1:][-1:]) for x in batch[:2]]
        key = id(owner), self._training, context.current().allowed, *shapes, *facts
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
        refuse_unused_losses(self._compiled.losses)
        y, weights = _from_array(y), _from_array(weights)
        if not _can_read(y, y_pred, weights):
            return score(y, y_pred, weights)
        loss_call = _LossCall(proxy, ScoredBatch(y, y_pred, weights, get_mask(y_pred)))
        self._loss_calls.append(loss_call)
        if id(proxy.loss) not in self._compiled.specs:
            self._compiled.specs[id(proxy.loss)] = builtin_specs.builtin_spec(proxy.loss)
        with _on_output(proxy.output):
            if proxy.has_no_weight:  # Such an output trains nothing, and often has dummy labels.
                with context.updated(ignores_faults=True):
                    return score(y, y_pred, weights)
            plan = _Plan()
            if (spec := self._compiled.specs[id(proxy.loss)]) is not None:
                make = functools.partial(_loss_plan, spec, loss_call)
                plan = self._plan(proxy, loss_call.batch, make)
            _run(plan.checks, loss_call.batch)
            batch = self._compiled.within_laws(proxy.loss, loss_call.batch)
            loss = score(plan.valid_labels(batch.labels), y_pred, batch.weights)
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
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        y, y_pred, weights = map(given.get, _ARGUMENTS)
        y, weights = _from_array(y), _from_array(weights)
        if id(metric) in self._compiled.may_turn_nan:
            update = functools.partial(metric_totals.checked_for_nan, metric, update)
        if not _can_read(y, y_pred, weights):
            return update(*args, **kwargs)
        bare = native.primal(y_pred)
        loss_call = next(
            (x for x in self._loss_calls if native.primal(x.batch.output) is bare), None
        )
        if loss_call is not None and loss_call.batch.mask is not None and get_mask(y_pred) is None:
            # Keras's own training step on JAX loses the mask.
            set_mask(y_pred, loss_call.batch.mask)
        batch = ScoredBatch(y, y_pred, weights, get_mask(y_pred))
        with _on_output(None if loss_call is None else loss_call.loss.output):
            plan, batch = self._prepared(metric, batch, loss_call)
            if plan.update is not None:
                return plan.update(metric, batch)
            if plan.adapt is None:
                batch = self._compiled.within_laws(metric, batch)
        if (spec := self._compiled.specs[id(metric)]) is not None:
            return update(*self._for_stock_metric(metric, spec, plan, batch, loss_call))
        # The user's metric gets its arguments in the way that they came.
        changed = {"y_true": batch.labels, "sample_weight": batch.weights}
        by_position = [changed.get(name, x) for name, x in zip(_ARGUMENTS, args, strict=False)]
        by_name = {name: changed.get(name, x) for name, x in kwargs.items()}
        return update(*by_position, *args[len(_ARGUMENTS) :], **by_name)

    def _for_stock_metric(
        self,
        metric: KerasMetric,
        spec: builtin_specs.BuiltinSpec,
        plan: _Plan,
        batch: ScoredBatch,
        loss_call: _LossCall | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the labels, output and weights on which a stock metric gives the right number."""
        _, is_weighted = self._compiled.sort_metrics()[id(metric)]
        step_weights = None if loss_call is None or is_weighted else loss_call.batch.weights
        if spec.family == "regression" and step_weights is not None:
            batch = value_checks.without_missing_targets(spec, batch, step_weights)
        output, weights = batch.output, batch.weights
        if spec.takes is builtin_specs.Takes.RANKS and dtype_of(output).endswith("float16"):
            # Keras casts class ids to the output's dtype, and half precision rounds large ones.
            output = to_float(output)
            set_mask(output, batch.mask)
        if weights is None and isinstance(metric, keras.metrics.MeanMetricWrapper):
            weights = batch.mask  # Keras 3.10 reads the mask only if there are weights too.
        return plan.valid_labels(batch.labels), output, weights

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
        if spec is None:
            if isinstance(metric, Metric):
                loss_spec = builtin_specs.loss_spec(loss, Head(), *shapes)
                refuse_beside_ctc(type(metric).__name__, loss_spec)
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
    if spec.takes is builtin_specs.Takes.ANYTHING:
        return _Plan()  # This spares an eager step the dry run that finds the head.
    return _Plan.of(dataclasses.replace(static_check, head=loss_call.head))


def refuse_unused_losses(container: Any) -> None:
    if unused := containers.unused_losses(container):
        raise SafeLayersError(
            f"compile got more losses than the model has outputs, and Keras would drop "
            f"{introspection.name_of(unused[0])}. To train on both, add them in one function: "
            "loss=lambda y, p: first(y, p) + second(y, p). To log one, move it to metrics.",
            "unused_loss",
        )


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


def _from_array(x: Any) -> Any:
    """Convert the arrays that `train_on_batch` hands on as they are, on torch in an older Keras."""
    return to_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x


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
