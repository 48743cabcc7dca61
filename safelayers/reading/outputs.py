"""This module recovers an output's head, mask and loss from the step that made it.

A tensor that was computed eagerly has no history, so the step gets one dry run for each compile.
"""

import contextlib
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasModel,
    Tensor,
    dtype_of,
    get_mask,
    internals,
    introspection,
    is_concrete,
    native,
    ops,
    stack,
    to_float,
    to_numpy,
    tree,
)
from safelayers.frameworks.tensors import attached_logits
from safelayers.guarding import context, dry_runs
from safelayers.guarding.context import ForwardPass
from safelayers.guarding.hook_errors import hook_code
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Head, Kind, head_of

# For a model's compile token, this holds the heads of its outputs in training and in inference.
_model_heads: weakref.WeakKeyDictionary[Any, dict[bool, list[Head]]] = weakref.WeakKeyDictionary()
# These torch models have been given hooks to carry their logits.
carrying: weakref.WeakSet[KerasModel] = weakref.WeakSet()


class HeadsByOutput:
    """This holds the head of each tensor that a step scores, as a dry run has shown it.

    A tensor is known by its rank, and by how many other tensors of that rank were scored before it.
    So it does not matter how many parts read one tensor.
    """

    def __init__(self, heads: dict[tuple[int, int], Head], recording: bool = False) -> None:
        self._heads, self._recording = heads, recording
        self._seen: defaultdict[int, list[Tensor]] = defaultdict(list)

    def __call__(self, y_pred: Tensor) -> Head | None:
        rank, output = len(y_pred.shape), native.primal(y_pred)
        earlier = self._seen[rank]
        index = next((i for i, x in enumerate(earlier) if x is output), len(earlier))
        earlier[index : index + 1] = [output]
        if self._recording:
            with hook_code():
                self._heads.setdefault((rank, index), _for_eager_steps(head_of(y_pred), y_pred))
        return self._heads.get((rank, index))


def with_known_heads(
    known_head: Callable[[Tensor], Head | None],
) -> contextlib.AbstractContextManager[object]:
    """Inside the block, ask this function for the head of a tensor that has no history."""
    return context.updated(known_head=known_head)


def output_head(y_pred: Tensor) -> Head:
    """Return the head that made `y_pred`, from its history or else from a dry run."""
    head, known_head = head_of(y_pred), context.current().known_head
    known = None if known_head is None else known_head(y_pred)
    if head.kind is Kind.UNKNOWN and known is not None:
        head = known
    if dry_runs.in_dry_run():
        _have_logits_carried()
    elif head.kind is Kind.UNKNOWN and is_concrete(y_pred):
        head = _head_of_model(y_pred) or _head_by_attached_logits(y_pred)
    if head.kind in SOFTMAX_OR_SIGMOID and is_concrete(y_pred):
        return dataclasses.replace(head, logits=lambda: attached_logits(y_pred))
    return head


def _for_eager_steps(head: Head, y_pred: Tensor) -> Head:
    """Return a head that a dry run has shown, without its tensors, for eager steps to use."""
    loose = (
        native.carrying_logits() is not None
        and head.kind in SOFTMAX_OR_SIGMOID
        and attached_logits(y_pred) is None
    )
    source = head.source()
    return dataclasses.replace(head, source=lambda: source, logits=Head().logits, loose=loose)


def _index_in(outputs: Any, y_pred: Tensor) -> int | None:
    return next((i for i, output in enumerate(tree.flatten(outputs)) if output is y_pred), None)


def made_by(
    model: KerasModel, x: Any, y_pred: Any, training: bool
) -> contextlib.AbstractContextManager[object]:
    """Tell a loss that is about to run that `y_pred` is `model(x, training)`."""
    passes = ForwardPass(model, x, y_pred, training), *context.current().forward_passes
    return context.updated(forward_passes=passes)


def _head_of_model(y_pred: Tensor) -> Head | None:
    passes, names = list(context.current().forward_passes), stack.stock_step()
    if "x" in names:
        training = names["function"] == "train_step"
        passes.append(ForwardPass(names["self"], names["x"], names["y_pred"], training))
    for model, x, outputs, training in passes:
        if (index := _index_in(outputs, y_pred)) is not None:
            heads = model_heads(model, x, training)[index : index + 1]
            return next((head for head in heads if head.kind is not Kind.UNKNOWN), None)
    return None


def model_heads(model: KerasModel, x: Any, training: bool) -> list[Head]:
    """Return the head of each of a model's outputs, or nothing if it needs real values to run.

    In that case the values of the output decide, or the loss asks for `from_logits`.
    """

    def read(x: Any) -> list[Head]:
        outputs: list[Any] = []
        dry_runs.failure_of(
            lambda: outputs.append(internals.call_as_keras_does(model, x, training))
        )
        return [_for_eager_steps(head_of(y), y) for y in tree.flatten(outputs)]

    phases = _model_heads.setdefault(internals.compile_token(model), {})
    if training not in phases:
        phases[training] = []  # A loss inside the model may ask again while it runs.
        with contextlib.ExitStack() as undo:
            for layer in introspection.layers_in(model):
                undo.enter_context(internals.losses_kept(layer))
            phases[training] = dry_runs.dry_run(read, x)
    return phases[training]


def _head_by_attached_logits(y_pred: Tensor) -> Head:
    """Return the head of an output to which Keras has attached logits.

    Keras does that for a softmax and a sigmoid alike, so the values must tell which it is.
    """
    logits = attached_logits(y_pred)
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
    return native.carrying_logits() or contextlib.nullcontext()


def _have_logits_carried() -> None:
    """While Keras builds a stock model on torch, have it carry its logits if it needs to."""
    mode: Any = native.carrying_logits()
    names = {} if mode is None or context.current().known_head is not None else stack.building()
    if "x" not in names or (model := names["self"]) in carrying:
        return
    if any(head.loose for head in model_heads(model, names["x"], False)):
        carrying.add(model)
        model.register_forward_pre_hook(lambda *_: mode.__enter__() and None)
        model.register_forward_hook(lambda *_: mode.__exit__(None, None, None), always_call=True)


@contextlib.contextmanager
def as_in_the_step(y_pred: Tensor) -> Iterator[None]:
    """While Keras builds a stock model, let a metric read its output as it will in the step.

    Keras builds the metrics before the losses, and on placeholders that have no history. Neither
    the head nor the output's loss would be known, though they may decide the task.
    """
    names = stack.building() if context.current().known_head is None else {}
    if "x" not in names or (index := _index_in(stack.scoring().get("y_pred"), y_pred)) is None:
        yield
        return
    model, losses = names["self"], internals.loss_container(names["self"])
    if (
        losses is not None
        and not losses.built
        and not introspection.overrides(model, "compute_loss")
    ):
        losses.build(stack.scoring()["y"], stack.scoring()["y_pred"])
    heads = model_heads(model, names["x"], False)
    with with_known_heads(lambda _: heads[index] if heads else None):
        yield


def output_mask(y_pred: Any) -> Tensor | None:
    """Return the mask of `y_pred`, even where Keras's `fit` on JAX has lost it before a metric."""
    mask = get_mask(y_pred)
    if (
        mask is not None
        or not native.has_stateless_steps
        or context.current().known_head is not None
    ):
        return mask
    names = stack.stock_step() if stack.scoring() else {}
    index = _index_in(names.get("y_pred"), y_pred)
    if index is None or names.get("function") != "train_step":
        return None
    # XLA drops all of this second pass but the mask.
    with dry_runs.as_dry_run():
        outputs, _ = names["self"].stateless_call(*names["state"][:2], names["x"])
    return get_mask(tree.flatten(outputs)[index])


def beside(y_pred: Tensor) -> tuple[Any, Tensor | None]:
    """Return the compiled loss and the sample weights of a metric's output, or None for each.

    Keras tells no metric of the loss, and keeps the weights from unweighted metrics.
    """
    if not (names := stack.scoring()):
        return None, None
    model, outputs, weights = names["self"], names["y_pred"], names["sample_weight"]
    weights = _weights_for(y_pred, model, outputs, weights)
    if not getattr(internals.loss_container(model), "built", False):
        # An overridden `compute_loss` may call the compiled loss by itself.
        return getattr(model, "loss", None) if outputs is y_pred else None, weights
    rows = internals.compiled_losses(model, None, outputs, None)
    return next((loss for loss, _, output, _ in rows if output is y_pred), None), weights


def _weights_for(y_pred: Tensor, model: KerasModel, outputs: Any, weights: Any) -> Tensor | None:
    """Return one output's part of a step's sample weights."""
    if not tree.is_nested(weights):
        return weights
    if (index := _index_in(outputs, y_pred)) is None:
        return None
    if isinstance(weights, Mapping):
        if not isinstance(outputs, Mapping):
            names = getattr(model, "output_names", None) or ()
            outputs = dict(zip(names, tree.flatten(outputs), strict=False))
        name = next((name for name, output in outputs.items() if output is y_pred), None)
        if name is not None:
            return weights.get(name)
    flat = tree.flatten(weights)
    return flat[index] if len(flat) == len(tree.flatten(outputs)) else None


WEIGHED_TWICE = (
    "class_weight was passed both to the loss and to fit, so each class's two weights would be "
    "multiplied. Remove class_weight from fit."
)


def weighted_by_class() -> bool:
    """Return whether Keras made the running step's sample weights from `class_weight`."""
    return bool(stack.loop().get("class_weight"))
