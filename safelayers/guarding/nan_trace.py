"""This module finds where a NaN began, by running the failed step again and recording each layer.

The model is as it was before that step, and so are its seeds, so the same happens again. A healthy
run pays nothing for this.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasLayer,
    KerasVariable,
    Tensor,
    dtype_of,
    get_mask,
    internals,
    introspection,
    is_dense,
    native,
    ops,
    set_mask,
    to_float,
    to_numpy,
    tree,
)
from safelayers.frameworks.history.node import MOVES, Op
from safelayers.frameworks.tensors import attached_logits
from safelayers.guarding import context, dry_runs, faults, nan_messages
from safelayers.guarding.fault_log import Stage
from safelayers.guarding.layer_calls import LayerCall, record_calls
from safelayers.guarding.nan_messages import CallSummary, Rows, Trace
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import Method, StepFailed, StepRunner

_NOT_FOUND = (
    "The step could not be repeated to find where it arose. Look for a log, root, norm or division "
    "that can meet 0, and for values that overflow."
)


def explain(runner: StepRunner, task: Task, method: Method, batch: Any, stage: Stage | None) -> str:
    """Say where the NaN of a failed step was born. `batch` is None if it is no longer held."""
    replay = functools.partial(_replay, runner, task, method, batch)
    traces = [] if batch is None else replay()
    trace = max(traces, key=nan_messages.weight_of_evidence, default=None)
    if trace is None or not trace.failed:
        text = _NOT_FOUND
    elif stage == "gradient":
        # Processes that judge apart could not agree on whether to run the step yet again.
        is_alone = not runner.has_other_processes(task)
        terms = trace.terms if is_alone or len(trace.terms) == 1 else []
        text = nan_messages.in_backward_pass(trace, lambda: _faulty_term(replay, terms))
    else:
        text = nan_messages.in_forward_pass(trace)
    return runner.agree((() if trace is None else nan_messages.weight_of_evidence(trace), text))[1]


def _faulty_term(replay: Callable[[str], list[Trace]], terms: list[str]) -> str | None:
    """Return the first term of the loss whose gradient alone is not finite."""
    if len(terms) == 1:
        return terms[0]
    return next((term for term in terms if any(trace.failed for trace in replay(term))), None)


def _replay(
    runner: StepRunner, task: Task, method: Method, batch: Any, only_term: str | None = None
) -> list[Trace]:
    """Run the step and undo it. Return what each replica saw, or nothing if it cannot be run."""
    tracers: list[_NanTracer] = []
    results: list[Any] = []

    def run(*args: Any) -> tuple[list[Tensor], list[Tensor]]:
        step = Step(runner.model, task, method, args)
        step.log.deferred = runner.has_other_processes(task)
        tracers.append(tracer := _NanTracer(step, only_term))
        step.on_gradients, step.choose_loss = tracer.on_gradients, tracer.choose_loss
        try:
            with runner.transaction(step):
                with record_calls(tracer.layers, tracer.on_call, instance_calls=True):
                    runner.call_method(step)
                step.backup.rollback()
        except StepFailed:
            pass  # An eager step stops at its fault, as it did the first time.
        return tracer.tensors, [check.found for check in step.log.checks]

    args = runner.arguments_for(task, batch)
    # Whatever else the step does this time, its fault must come out.
    if dry_runs.failure_of(lambda: results.extend(native.run_once(runner.model, run, *args))):
        return []
    pairs = zip(tracers[::-1], results[::-1], strict=False)  # A graph may be traced twice.
    return [tracer.trace(*tree.map_structure(to_numpy, result)) for tracer, result in pairs][::-1]


class _NanTracer:
    """This summarises, row by row, each layer's inputs and outputs, and the gradients of both."""

    def __init__(self, step: Step, only_term: str | None) -> None:
        self.step, self.only_term = step, only_term
        self.tensors: list[Tensor] = []
        # While the step runs, each `Rows` of a call is the index of one of those tensors.
        self.calls: list[CallSummary] = []
        self.terms: list[str] = []
        self._summaries: dict[LayerCall | None, CallSummary] = {}
        self._updates: list[tuple[list[KerasVariable], int]] = []
        self._paths = dict(_paths(step.model, ""))
        self.layers = [layer for layer, _ in self._paths.values()] if only_term is None else []

    def choose_loss(
        self, terms: dict[str | None, Tensor], penalties: list[Tensor], loss: Tensor
    ) -> Tensor:
        """Return what a SafeModel is to minimise: all of its `loss`, or one term."""
        named = {"the loss" if k is None else f"the loss term {k!r}": x for k, x in terms.items()}
        named |= {nan_messages.PENALTIES: sum(penalties)} if penalties else {}
        self.terms = list(named)
        return loss if self.only_term is None else named[self.only_term]

    def on_gradients(self, weights: list[KerasVariable], screened: Tensor) -> None:
        self._updates.append((weights, self._add(screened)))

    def on_call(self, call: LayerCall) -> Any:
        path, parent = self._paths[id(call.layer)][1], self._summaries.get(call.parent)
        summary = CallSummary(call.layer, path, parent, len(self._summaries), len(self._updates))
        self._summaries[call] = summary
        given: list[Any] = tree.flatten([call.args, call.kwargs])
        for mask in given + list(map(get_mask, given)):
            if _is_tensor(mask, "bool") and len(mask.shape) > 1:
                self._note(summary.masks, ops.cast(ops.any(mask, -1), "float32"))
        arguments = call.args, call.kwargs
        call.args, call.kwargs = self._recorded(arguments, summary.inputs, summary.input_gradients)
        outputs = call.run()
        summary.checks = len(self.step.log.checks)
        summary.in_float16 = any(
            _is_tensor(y, "float") and dtype_of(y) == "float16" for y in tree.flatten(outputs)
        )
        self.calls.append(summary)
        return self._recorded(outputs, summary.outputs, summary.output_gradients)

    def _add(self, x: Tensor) -> int:
        self.tensors.append(native.primal(ops.stop_gradient(x)))
        return len(self.tensors) - 1

    def _note(self, notes: list[Any], x: Tensor) -> None:
        if faults.can_report(x):  # Otherwise it is inside a loop, which it cannot leave.
            notes.append(self._add(_summary(x)))

    def _recorded(self, structure: Any, values: list[Any], gradients: list[Any]) -> Any:
        """Note the float tensors in `structure`, and put a hook on the gradient of each."""
        on_gradient = context.bound(functools.partial(self._note, gradients))

        @functools.cache
        def hooked(key: int) -> Tensor:
            x = floats[key]
            self._note(values, x)
            if not self.step.training or not faults.can_report(x) or _is_probability(x):
                return x
            y = x + native.gradient_hook(x, x, on_gradient)
            set_mask(y, get_mask(x))
            return y

        floats = {id(x): x for x in tree.flatten(structure) if _is_tensor(x, "float")}
        if not floats:
            return structure
        return tree.map_structure(lambda x: hooked(id(x)) if id(x) in floats else x, structure)

    def trace(self, tensors: list[np.ndarray], found: list[np.ndarray]) -> Trace:
        """Return the calls that led up to the first check that failed, with their values."""
        first = next((n for n, flag in enumerate(found) if flag), len(found))
        calls = [call for call in self.calls if call.checks <= first]
        update = max((call.update for call in calls), default=0)
        calls = [call for call in calls if call.update == update]
        for call in calls:
            for field in dataclasses.fields(call):
                if isinstance(notes := getattr(call, field.name), list):
                    notes[:] = [Rows(*tensors[index]) for index in notes]
        bad_gradients = {
            id(weight)
            for weights, index in self._updates[update : update + 1]
            for weight, screened in zip(weights, tensors[index], strict=True)
            if np.isnan(screened)
        }
        failed = any(found) or self.step.log.raised is not None
        return Trace(self.step.model, calls, bad_gradients, self.terms, failed, first)


def _paths(owner: KerasLayer, prefix: str) -> Iterator[tuple[int, tuple[KerasLayer, str]]]:
    """Yield the id, the object and the path of each of the user's layers and bare operations."""
    for part in internals.graph_operations(owner) or introspection.sublayers(
        owner, recursive=False
    ):
        yield id(part), (part, prefix + part.name)
        if hasattr(part, "trainable") and not introspection.is_library_layer(part):
            yield from _paths(part, f"{prefix}{part.name}/")


def _is_tensor(x: Any, kind: str) -> bool:
    return ops.is_tensor(x) and is_dense(x) and kind in dtype_of(x)


def _is_probability(x: Tensor) -> bool:
    """Return whether `x` comes from a softmax or a sigmoid.

    Such a tensor gets no gradient hook, which would hide its logits from the loss.
    """
    node = native.node_of(x)
    while node is not None and node.op in MOVES and node.inputs():
        node = node.inputs()[0]
    return attached_logits(x) is not None or (
        node is not None and node.op in (Op.SOFTMAX, Op.SIGMOID)
    )


def _summary(x: Tensor) -> Tensor:
    """Return the fields of `Rows` for this tensor, stacked on a first axis."""
    x = ops.stop_gradient(to_float(x))
    x = ops.reshape(x, (ops.shape(x)[0], -1) if len(x.shape) else (1, 1))
    nan = ops.isnan(x)
    low, high = ops.min(ops.where(nan, np.inf, x), 1), ops.max(ops.where(nan, -np.inf, x), 1)
    flags = (ops.cast(ops.any(flag, 1), x.dtype) for flag in (nan, ops.equal(x, 0)))
    return ops.stack([low, high, *flags])
