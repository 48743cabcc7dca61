"""Where a NaN was born. Only after a fault, the step is run once more with every layer watched.

The model is as it was before that step, its seeds too, so the same happens again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import (
    Tensor,
    dtype_of,
    get_mask,
    internals,
    introspection,
    is_dense,
    native,
    ops,
    set_mask,
    setting,
    to_float,
    to_numpy,
    tree,
    wrap_method,
)
from safelayers.frameworks.history.node import MOVES, Op
from safelayers.frameworks.tensors import attached_logits
from safelayers.guarding import dry_runs, faults, nan_messages, replicas
from safelayers.guarding.nan_messages import Call, Rows, Trace
from safelayers.guarding.step import Step, Task
from safelayers.guarding.step_runner import Keeper

_UNFOUND = (
    "The step could not be repeated to find where it arose. Look for a log, root, norm or division "
    "that can meet 0, and for values that overflow."
)


def explain(keeper: Keeper, stage: str | None, args: Any) -> str:
    """`args` are the task and the arguments of the step that failed, or None if they are lost."""
    processes = native.replicas(keeper.model) if native.steps == "queue" else 1
    weight: tuple[int, ...] = ()
    text = _UNFOUND
    # Whatever the step does this time, and also if its batch is lost, its fault must come out.
    with contextlib.suppress(Exception):
        trace = max(_replay(keeper, *args), key=nan_messages.weight_of_evidence)
        # Processes that judge apart could not agree on whether to run it yet again.
        terms = trace.terms if processes == 1 or len(trace.terms) == 1 else []
        if trace.failed and stage == "gradient":
            text = nan_messages.in_backward_pass(trace, lambda: _guilty_term(keeper, args, terms))
        elif trace.failed:
            text = nan_messages.in_forward_pass(trace)
        weight = nan_messages.weight_of_evidence(trace)
    if processes > 1:
        return max(native.from_all_processes((weight, text), keeper.model))[1]  # type: ignore[attr-defined]
    return text


def _guilty_term(keeper: Keeper, args: Any, terms: list[str]) -> str | None:
    """The first term of the loss whose gradient alone is not finite."""
    for term in terms if len(terms) > 1 else ():
        if any(x.failed for x in _replay(keeper, *args, only=term)):
            return term
    return terms[0] if len(terms) == 1 else None


def _replay(keeper: Keeper, task: Task, *args: Any, only: str | None = None) -> list[Trace]:
    """What each replica saw. Nothing is changed."""
    model, (scope, method) = keeper.model, keeper.methods[task]
    probes: list[Probe] = []

    def run(*args: Any) -> Any:
        step = Step(model, task, args[-1])
        step.patient = native.steps == "queue" and native.replicas(model) > 1
        step.probe = probe = Probe(step, only)
        probes.append(probe)
        with step.running(scope), probe.watching():
            try:
                keeper.attempt(step, method, *args)
            except Exception:
                if step.raised is None:
                    raise
            finally:
                if native.steps != "function":
                    step.put_back()
            replicas.total(ops.zeros(()))  # all replicas must be past the layers
        return probe.tensors, [entry.found for entry in step.entries]

    results = native.run_once(model, run, *args)
    pairs = zip(probes[-len(results) :], results, strict=True)  # a graph may be traced twice
    return [probe.trace(*tree.map_structure(to_numpy, result)) for probe, result in pairs]


class Probe:
    """Sums up, row by row, what each layer takes and gives, and the gradients of both."""

    def __init__(self, step: Step, only: str | None) -> None:
        self.step, self.only = step, only
        self.tensors: list[Tensor] = []
        # While the step runs, each `Rows` of a call is the index of one of those tensors.
        self.calls: list[Call] = []
        self.terms: list[str] = []
        self._open: list[Call] = []
        self._updates: list[tuple[list[Any], int]] = []
        self._paths = dict(_paths(step.model, ""))

    def watching(self) -> contextlib.AbstractContextManager[None]:
        parts = [part for part, _ in self._paths.values()] if self.only is None else []
        return wrap_method(parts, _around)

    def objective(
        self, terms: dict[str | None, Tensor], extras: list[Tensor], loss: Tensor
    ) -> Tensor:
        """What a SafeModel is to minimise: all of its `loss`, or one term."""
        named = {"the loss" if k is None else f"the loss term {k!r}": x for k, x in terms.items()}
        named |= {nan_messages.PENALTIES: sum(extras)} if extras else {}
        self.terms = list(named)
        return loss if self.only is None else named[self.only]

    def before_update(self, weights: list[Any], screened: Tensor) -> None:
        self._updates.append((weights, self._add(screened)))

    def _add(self, x: Tensor) -> int:
        self.tensors.append(native.primal(ops.stop_gradient(x)))
        return len(self.tensors) - 1

    def _note(self, notes: list[Any], x: Tensor) -> None:
        if faults.can_report(x):  # else it is inside a loop, which it cannot leave
            notes.append(self._add(_summary(x)))

    def _watched(self, structure: Any, values: list[Any], slopes: list[Any]) -> Any:
        """Note the float tensors in `structure`, and listen for their gradients."""
        context = faults.running.get()

        def on_gradient(slope: Tensor) -> None:
            # torch runs a backward pass on threads of its own, which know of no step.
            with setting(faults.running, context):
                self._note(slopes, slope)

        @functools.cache
        def heard(key: int) -> Tensor:
            x = floats[key]
            self._note(values, x)
            if not self.step.training or not faults.can_report(x) or _is_squashed(x):
                return x
            y = x + native.gradient_hook(x, x, on_gradient)
            set_mask(y, get_mask(x))
            return y

        floats = {id(x): x for x in tree.flatten(structure) if _is_tensor(x, "float")}
        if not floats:
            return structure
        return tree.map_structure(lambda x: heard(id(x)) if id(x) in floats else x, structure)

    def observe(self, part: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        made = Call(part, self._paths[id(part)][1], self._open[-1] if self._open else None)
        made.order, made.update = len(self.calls) + len(self._open), len(self._updates)
        given: list[Any] = tree.flatten([args, kwargs])
        for mask in given + list(map(get_mask, given)):
            if _is_tensor(mask, "bool") and len(mask.shape) > 1:
                self._note(made.masks, ops.cast(ops.any(mask, -1), "float32"))
        args, kwargs = self._watched((args, kwargs), made.inputs, made.input_slopes)
        self._open.append(made)
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._open.pop()
        made.checks = len(self.step.entries)
        made.in_float16 = any(
            _is_tensor(y, "float") and dtype_of(y) == "float16" for y in tree.flatten(outputs)
        )
        self.calls.append(made)
        return self._watched(outputs, made.outputs, made.output_slopes)

    def trace(self, tensors: list[Any], found: list[Any]) -> Trace:
        """The calls that led up to the first check that failed, with their values."""
        first = next((n for n, flag in enumerate(found) if flag), len(found))
        calls = [call for call in self.calls if call.checks <= first]
        update = max((call.update for call in calls), default=0)
        calls = [call for call in calls if call.update == update]
        for call in calls:
            for field in dataclasses.fields(call):
                if isinstance(notes := getattr(call, field.name), list):
                    notes[:] = [Rows(*tensors[index]) for index in notes]
        spoilt = {
            id(weight)
            for weights, index in self._updates[update : update + 1]
            for weight, screened in zip(weights, tensors[index], strict=True)
            if np.isnan(screened)
        }
        failed = any(found) or self.step.raised is not None
        return Trace(self.step.model, calls, spoilt, self.terms, failed, first)


def _around(part: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    step = faults.running.get()
    if step is None or step.probe is None or dry_runs.in_dry_run():
        return call(*args, **kwargs)
    return step.probe.observe(part, call, args, kwargs)


def _paths(owner: Any, prefix: str) -> Iterator[tuple[int, tuple[Any, str]]]:
    """The layers that the user put together, and the bare operations of functional models."""
    for part in internals.graph_operations(owner) or introspection.sublayers(
        owner, recursive=False
    ):
        yield id(part), (part, prefix + part.name)
        if hasattr(part, "trainable") and not introspection.is_library_layer(part):
            yield from _paths(part, f"{prefix}{part.name}/")


def _is_tensor(x: Any, kind: str) -> bool:
    return ops.is_tensor(x) and is_dense(x) and kind in dtype_of(x)


def _is_squashed(x: Tensor) -> bool:
    """A softmax or sigmoid must stay as it is, since a loss goes round it for its logits."""
    node = native.node_of(x)
    while node is not None and node.op in MOVES and node.inputs():
        node = node.inputs()[0]
    return attached_logits(x) is not None or (
        node is not None and node.op in (Op.SOFTMAX, Op.SIGMOID)
    )


def _summary(x: Tensor) -> Tensor:
    """The fields of `Rows`, stacked."""
    x = ops.stop_gradient(to_float(x))
    x = ops.reshape(x, (ops.shape(x)[0], -1) if len(x.shape) else (1, 1))
    nan = ops.isnan(x)
    low, high = ops.min(ops.where(nan, np.inf, x), 1), ops.max(ops.where(nan, -np.inf, x), 1)
    flags = (ops.cast(ops.any(flag, 1), x.dtype) for flag in (nan, ops.equal(x, 0)))
    return ops.stack([low, high, *flags])
