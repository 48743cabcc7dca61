"""This module runs a compiled model's own step, losses and metrics, and records what they get."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safelayers.checks import forward_pass, isolation
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.frameworks import (
    KerasLayer,
    KerasLoss,
    KerasMetric,
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Metric,
    Tensor,
    check_support,
    containers,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
    to_numpy,
    tree,
    wrap_method,
)
from safelayers.guarding import dry_runs, optimizers, snapshots
from safelayers.guarding.hook_errors import hook_code
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.losses.base import SafeLoss
from safelayers.models import SafeModel, analysis
from safelayers.reading import outputs
from safelayers.reading.head_inference import Head

_STEP_METHODS = ("train_step", "compute_step", "compute_loss", "compute_loss_and_updates")


def has_own_objective(model: KerasModel) -> bool:
    """Tell whether the user wrote the step or its loss."""
    return introspection.overrides(model, *_STEP_METHODS)


def has_own_parts(model: KerasModel) -> bool:
    """Tell whether the user wrote a compiled loss or metric."""
    metrics = containers.given_metrics(internals.metric_container(model))
    given = (x for x in [*tree.flatten(model.loss), *metrics] if callable(x))
    return any(introspection.is_custom(introspection.code_of(x)) for x in given)


def has_metrics(model: KerasModel) -> bool:
    return bool(containers.given_metrics(internals.metric_container(model)))


def has_own_layers(model: KerasModel) -> bool:
    return any(map(introspection.runs_user_code, [model, *introspection.user_layers(model)]))


def has_user_code(model: KerasModel) -> bool:
    return has_own_layers(model) or has_own_parts(model)


def loss_in(logs: dict[str, Any]) -> float:
    names = ["loss"] if "loss" in logs else [name for name in logs if "loss" in name]
    return sum(float(np.mean(logs[name])) for name in names)


def compiles_each_shape(model: KerasModel) -> bool:
    return bool(model.jit_compile) and native.has_xla


def build_optimizer(model: KerasModel) -> None:
    if model.optimizer is None or not model.trainable_variables:
        return
    strategy = getattr(model, "distribute_strategy", None)
    with user_code(), contextlib.nullcontext() if strategy is None else strategy.scope():
        internals.build_optimizer(model.optimizer, model.trainable_variables)


def untraced(model: KerasModel) -> dict[str, Any]:
    """Return the attributes with which a model traces its training step anew."""
    step = model.train_step  # JAX keeps its traces by function, so it must see a new one.
    own = {"train_step": lambda *args: step(*args)} if native.has_stateless_steps else {}
    return {"train_function": None, **own}


class GradientRecorder:
    """The recorder reads the largest element of each gradient that an optimizer is given, under XLA
    too.
    """

    def __init__(self, model: KerasModel) -> None:
        self.model = model
        self.variables = list(model.trainable_variables)
        self.places = {id(v): i for i, v in enumerate(self.variables)}
        # These are the indices of the variables that went to an optimizer.
        self.offered: set[int] = set()
        # These are the indices of those whose gradient was not None.
        self.connected: set[int] = set()
        self.peaks = check_support.Outlet(len(self.variables))

    def _on_apply(self, optimizer: KerasOptimizer, apply: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, variables, run = internals.read_update(optimizer, apply, *args, **kwargs)
        self._read(gradients, variables)
        return run(gradients)

    def _on_stateless_apply(
        self,
        optimizer: KerasOptimizer,
        apply: Callable[..., Any],
        optimizer_variables: list[Tensor],
        grads: list[Tensor | None],
        trainable_variables: list[Tensor],
    ) -> Any:
        self._read(grads, internals.optimized(optimizer))
        return apply(optimizer_variables, grads, trainable_variables)

    @hook_code()
    def _read(self, gradients: list[Tensor | None], variables: list[KerasVariable]) -> None:
        pairs = zip(gradients, variables, strict=False)
        known = {self.places[id(v)]: g for g, v in pairs if id(v) in self.places}
        given = {place: optimizers.dense_values(g) for place, g in known.items() if g is not None}
        self.offered |= known.keys()
        self.connected |= given.keys()
        if given:
            peaks = native.peaks([ops.cast(g, "float32") for g in given.values()])
            self.peaks.write(list(given), peaks)

    @property
    def scales_loss(self) -> bool:
        return internals.loss_scale(self.model.optimizer) is not None

    def step(self, x: Any, y: Any, sample_weight: Any) -> tuple[dict[str, Any], np.ndarray]:
        """Train on one batch, and return the logs and the largest gradient of each of
        `variables`.
        """
        scaled = self.scales_loss and check_support.APPLIES_SCALED_GRADIENTS
        divisor = float(to_numpy(internals.loss_scale(self.model.optimizer))) if scaled else 1.0
        stateless = native.has_stateless_steps
        wrapper, method = (
            (self._on_stateless_apply, "stateless_apply")
            if stateless
            else (self._on_apply, internals.apply)
        )
        with (
            wrap_method(optimizers.held_by(self.model), wrapper, method, all_threads=True),
            user_code(),
        ):
            self.model.reset_metrics()
            logs = self.model.train_on_batch(x, y, sample_weight, return_dict=True)
        peaks = self.peaks.read()
        return logs, np.where(np.isnan(peaks), np.inf, peaks) / divisor


@contextlib.contextmanager
def record_training_flags(layers: list[KerasLayer]) -> Iterator[dict[int, bool]]:
    """Record, by each layer's id, whether it ever runs with `training=True`.

    One that never runs is absent.
    """
    seen: dict[int, bool] = {}

    def on_call(call: LayerCall) -> Any:
        with hook_code():
            parameter = inspect.signature(type(call.layer).call).parameters.get("training")
            flag = call.kwargs.get("training", parameter and parameter.default)
            key = id(call.layer)
            seen[key] = seen.get(key, False) or ops.is_tensor(flag) or flag in (True,)
        return call.run()

    with record_calls(layers, on_call, all_threads=True, instance_calls=True):
        yield seen


@contextlib.contextmanager
def record_loss_arguments(model: KerasModel) -> Iterator[list[bool]]:
    """Record, for each call of the compiled loss, whether it got the batch's labels and the
    outputs.
    """
    seen: list[bool] = []
    known: list[Any] = []
    container = internals.loss_container(model)
    if container is None or not has_own_objective(model):
        yield seen
        return
    name = check_support.SCORING_METHOD
    train_step, score = native.with_autograph(model.train_step), getattr(container, name)

    def step(*args: Any) -> Any:
        known.extend(tree.flatten(args[-1]))
        return train_step(*args)

    def on_call(call: LayerCall) -> Any:
        result = call.run()
        known.extend(tree.flatten(result))
        return result

    def compiled_loss(*args: Any) -> Any:
        if all(part is not None for part in args[:2]):
            seen.append(all(any(x is k for k in known) for x in tree.flatten(args[:2])))
        return score(*args)

    with (
        patch_attributes(model, train_step=step),
        patch_attributes(container, **{name: compiled_loss}),
        record_calls([model], on_call, all_threads=True, instance_calls=True),
    ):
        yield seen


def build_by_step(model: KerasModel, batch: Batch, values: snapshots.Values) -> None:
    """Build the layers that only a hand-written step calls."""
    if isinstance(model, SafeModel):
        with user_code():
            analysis.analyze_phase(model, forward_pass.tensors(tuple(batch)), False)
        return
    with user_code():  # tf_keras raises for the variables of a model that is not built.
        state = isolation.training_state(model)
    restore = values.keep(state)
    try:
        with user_code():
            model.train_on_batch(*batch)
    finally:
        restore()
        model.train_function = None


def trace_open_batch(model: KerasModel, x: Any, y: Any) -> None:
    """Run the model and its loss on a batch of unknown size, where `fit` would."""

    def run(x: Any, y: Any) -> None:
        internals.compiled_loss(model, y, internals.call_as_keras_does(model, x, False))

    if native.is_tensorflow and not model.run_eagerly:
        with dry_runs.as_dry_run(), user_code():
            check_support.trace_with_open_batch(run, *forward_pass.tensors((x, y)))


class LossInput(NamedTuple):
    """A compiled loss gets these labels and sample weights for one of the flat outputs."""

    loss: KerasLoss
    labels: np.ndarray
    output_index: int
    weights: np.ndarray | None


def losses(
    model: KerasModel, y: Any, result: forward_pass.ForwardPass, weights: Any
) -> list[LossInput]:
    """Pair each compiled loss with its labels, output and weights, as Keras would."""
    container = internals.loss_container(model)
    if container is None or y is None:
        return []
    if not container.built:
        # Keras builds the container before the loss can fail, and other rules report a failure.
        with contextlib.suppress(UserCodeError), dry_runs.as_dry_run(), user_code():
            internals.compiled_loss(
                model, forward_pass.tensors(y), forward_pass.tensors(result.structure)
            )
    places = {id(output): index for index, output in enumerate(result.outputs)}
    with user_code():  # The labels may be nested otherwise than the outputs.
        rows = internals.compiled_losses(model, y, result.structure, weights)
    proxies, _ = containers.with_proxies(container) if rows else ([], {})
    return [
        LossInput(loss, labels, places[id(output)], weight)
        for (loss, labels, output, weight), proxy in zip(rows, proxies, strict=False)
        # An output whose loss has a weight of 0 often has dummy labels.
        if id(output) in places and labels is not None and not proxy.has_no_weight
    ]


def weighs_every_output(
    model: KerasModel, result: forward_pass.ForwardPass, scored_count: int
) -> bool:
    weights = check_support.loss_weights(model)
    return scored_count >= len(result.outputs) and not any(weight == 0 for weight in weights)


def metrics(
    model: KerasModel, result: forward_pass.ForwardPass, index: int
) -> list[tuple[KerasMetric, bool]]:
    """Return the compiled metrics of one output, and whether each is weighted.

    A step must have run.
    """
    groups = check_support.metrics_of(model, result.structure, index)
    return [
        (m, weighted)
        for group, weighted in zip(groups, (False, True), strict=True)
        for m in group
        if m is not None
    ]


def score(
    part: KerasLoss | KerasMetric,
    y: np.ndarray,
    y_pred: Tensor,
    weights: np.ndarray | None,
    head: Head,
) -> np.ndarray:
    """Return the value of a loss or a metric on one batch, as if `head` had just made `y_pred`."""
    y, weights = forward_pass.tensors((y, weights))
    ours = isinstance(part, SafeLoss | Metric)
    with outputs.with_known_heads(lambda _: head), user_code():
        y, y_pred, weights = check_support.as_handed_over(y, y_pred, weights, reads_mask=ours)
        if not isinstance(part, keras.metrics.Metric):
            return to_numpy(part(y, y_pred, weights))
        part.reset_state()
        part.update_state(y, y_pred, weights)
        return to_numpy(part.result())
