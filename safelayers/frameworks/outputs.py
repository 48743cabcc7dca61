"""What a model's output no longer says about itself, recovered from the step that made it.

A tensor that was computed eagerly has no history, so the step is rehearsed once per compile.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from safelayers.frameworks import calls, models, structure, traces
from safelayers.frameworks.config import FRAMEWORK, Tensor, ops, tree
from safelayers.frameworks.stack import keras_frame
from safelayers.frameworks.structure import SQUASHED, Head, Kind
from safelayers.frameworks.tensors import dtype_of, get_mask, is_concrete, to_float, to_numpy

_STEPS = ("train_step", "test_step")
_JAX_METRICS = "_update_metrics_variables"

# The heads that a custom step reads, in order: a list while it is rehearsed, then an iterator.
script: ContextVar[list[Head] | Iterator[Head] | None] = ContextVar("script", default=None)
# Passes of a model that a loss may be about to score: the model, its input, outputs and flag.
_passes: ContextVar[list[tuple[Any, Any, Any, bool]]] = ContextVar("passes")
_rehearsed: weakref.WeakKeyDictionary[Any, dict[bool, list[Head]]] = weakref.WeakKeyDictionary()
# The torch models that have been given hooks to carry their logits.
carrying: weakref.WeakSet[Any] = weakref.WeakSet()


def output_head(y_pred: Tensor) -> Head:
    """The head that made `y_pred`, by whichever route knows."""
    head = structure.head_of(y_pred)
    lines = script.get()
    if isinstance(lines, list):
        lines.append(_for_eager_steps(head, y_pred))
        return head
    scripted = None if lines is None else next(lines, None)
    if traces.rehearsing():
        _prepare_torch_model()
    elif head.kind is Kind.UNKNOWN and is_concrete(y_pred):
        head = scripted or _head_of_model(y_pred) or _head_by_attached_logits(y_pred)
    if head.kind in SQUASHED and is_concrete(y_pred):
        return dataclasses.replace(head, logits=lambda: _attached_logits(y_pred))
    return head


def _for_eager_steps(head: Head, y_pred: Tensor) -> Head:
    """What a rehearsal has shown, without its tensors."""
    loose = FRAMEWORK == "torch" and head.kind in SQUASHED and _attached_logits(y_pred) is None
    return dataclasses.replace(head, logits=Head().logits, loose=loose)


def _stock_step_output(y_pred: Tensor) -> tuple[dict[str, Any], int] | None:
    """The locals of Keras's own step, and the index of `y_pred` among its model's outputs."""
    frame = keras_frame(*_STEPS, "compute_loss_and_updates", _JAX_METRICS)
    index = None if frame is None else _index_in(frame.f_locals.get("y_pred"), y_pred)
    return None if frame is None or index is None else (frame.f_locals, index)


def _index_in(outputs: Any, y_pred: Tensor) -> int | None:
    return next((i for i, output in enumerate(tree.flatten(outputs)) if output is y_pred), None)


def made_by(
    model: Any, x: Any, y_pred: Any, training: bool
) -> contextlib.AbstractContextManager[Any]:
    """State, for a loss that is about to run, that `y_pred` is `model(x, training)`."""
    return traces.setting(_passes, [(model, x, y_pred, training)])


@contextlib.contextmanager
def passes_noted(model: Any) -> Iterator[None]:
    """For a hand-written step that runs eagerly, whose variables' names mean nothing to us."""
    with traces.setting(_passes, []), calls.intercepted([model], _note_pass):
        yield


def _note_pass(model: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = call(*args, **kwargs)
    if len(args) == 1 and not traces.rehearsing():
        _passes.get([]).append((model, args[0], outputs, bool(calls.current_flag())))
    return outputs


def _head_of_model(y_pred: Tensor) -> Head | None:
    passes = list(_passes.get([]))
    if (found := _stock_step_output(y_pred)) and (step := keras_frame(*_STEPS)):
        names, training = found[0], step.f_code.co_name == "train_step"
        passes.append((names["self"], names["x"], names["y_pred"], training))
    for model, x, outputs, training in passes:
        if (index := _index_in(outputs, y_pred)) is not None:
            heads = model_heads(model, x, training)[index : index + 1]
            return next((head for head in heads if head.kind is not Kind.UNKNOWN), None)
    return None


def model_heads(model: Any, x: Any, training: bool) -> list[Head]:
    def read(x: Any) -> list[Head]:
        outputs = calls.call_as_keras_does(model, x, training)
        return [_for_eager_steps(structure.head_of(y), y) for y in tree.flatten(outputs)]

    phases = _rehearsed.setdefault(models.compile_token(model), {})
    if training not in phases:
        phases[training] = []
        # A model that runs eagerly may need real values.
        with contextlib.suppress(Exception), calls.added_losses_kept(model):
            phases[training] = traces.rehearse(read, x)
    return phases[training]


def _attached_logits(y_pred: Tensor) -> Tensor | None:
    logits = getattr(y_pred, "_keras_logits", None)
    base: Any = getattr(y_pred, "_base", None)
    if logits is None and hasattr(base, "_keras_logits") and base.is_contiguous():
        logits = base._keras_logits.contiguous().clone()
        logits = logits.as_strided(y_pred.shape, y_pred.stride(), y_pred.storage_offset())
    return None if logits is None else to_float(ops.convert_to_tensor(logits))


def _head_by_attached_logits(y_pred: Tensor) -> Head:
    """Keras attaches the logits to a softmax and to a sigmoid alike. The values tell which."""
    logits = _attached_logits(y_pred)
    if logits is None:
        return Head()
    tolerance = 1e-5 if dtype_of(y_pred) in ("float32", "float64") else 1e-2

    def matches(guess: Tensor) -> bool:
        actual = to_numpy(to_float(y_pred))
        return np.allclose(to_numpy(guess), actual, rtol=tolerance, atol=1e-7, equal_nan=True)

    sigmoid = matches(ops.sigmoid(logits))
    for axis, units in reversed(list(enumerate(y_pred.shape))):
        likelier = axis == len(y_pred.shape) - 1 > 0 and units > 1
        if (likelier or not sigmoid) and matches(ops.softmax(logits, axis)):
            return Head(Kind.SOFTMAX, axis, units)
    return Head(Kind.SIGMOID if sigmoid else Kind.PROBABILITIES)


def carry_logits() -> contextlib.AbstractContextManager[Any]:
    """Keep logits attached to their probabilities through casts, stacks and reshapes."""
    if FRAMEWORK != "torch":
        return contextlib.nullcontext()
    from safelayers.frameworks.structure.on_torch import CarryLogits

    return CarryLogits()


def _prepare_torch_model() -> None:
    """While Keras builds a stock model on torch, have it carry its logits if it needs to."""
    build = keras_frame("_symbolic_build") if FRAMEWORK == "torch" else None
    if build is None or script.get() is not None or (model := build.f_locals["self"]) in carrying:
        return
    if any(head.loose for head in model_heads(model, build.f_locals["x"], False)):
        carrying.add(model)
        mode = carry_logits()
        model.register_forward_pre_hook(lambda *_: mode.__enter__() and None)
        model.register_forward_hook(lambda *_: mode.__exit__(None, None, None), always_call=True)


def output_mask(y_pred: Any) -> Tensor | None:
    """The mask of `y_pred`. Stock `fit` on JAX loses it on the way to the metrics."""
    mask = get_mask(y_pred)
    if mask is not None or FRAMEWORK != "jax" or keras_frame(_JAX_METRICS) is None:
        return mask
    found, step = _stock_step_output(y_pred), keras_frame("train_step")
    if found is None or step is None or script.get() is not None:
        return None
    names, index = found
    # XLA drops all of this second pass but the mask.
    with traces.unobserved():
        outputs, _ = names["self"].stateless_call(*step.f_locals["state"][:2], names["x"])
    return get_mask(tree.flatten(outputs)[index])


def step_sample_weight() -> Tensor | None:
    """The running step's sample weights, which Keras keeps from its unweighted metrics."""
    frame = keras_frame("compute_metrics")
    weights = None if frame is None else frame.f_locals["sample_weight"]
    return None if tree.is_nested(weights) else weights


def loss_beside(y_pred: Tensor) -> Any:
    """The compiled loss of the output that a running step has handed to a metric, or None."""
    frame = keras_frame("compute_metrics")
    if frame is None:
        return None
    model, outputs = frame.f_locals["self"], frame.f_locals["y_pred"]
    if not getattr(models.loss_container(model), "built", False):
        # An overridden `compute_loss` may call the compiled loss by itself.
        return getattr(model, "loss", None) if outputs is y_pred else None
    rows = models.compiled_losses(model, None, outputs, None)
    return next((loss for loss, _, output, _ in rows if output is y_pred), None)


def weighted_by_class() -> bool:
    """Whether the running step's sample weights were made by Keras's `class_weight` argument."""
    frame = keras_frame("fit", "evaluate", "train_on_batch")
    return frame is not None and bool(frame.f_locals.get("class_weight"))
