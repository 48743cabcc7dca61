"""Follows masks through a step, to name the layer that loses one that is still needed."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from safelayers import faults
from safelayers.backend import (
    SafeLayersError,
    Tensor,
    calls,
    get_mask,
    keras,
    models,
    ops,
    structure,
    traces,
    tree,
)
from safelayers.backend.structure.node import Op
from safelayers.backend.tensors import is_dense
from safelayers.losses.crossentropy import AutoCrossentropy

# These take a mask only to hand it on.
_MESSENGERS = (
    keras.Model,
    keras.layers.TimeDistributed,
    keras.layers.Lambda,
    keras.layers.Softmax,
)

trail: ContextVar["MaskTrail | None"] = ContextVar("trail", default=None)


class _Origin(NamedTuple):
    """The mask that a sequence once had, and what lost it (None while nothing has)."""

    mask: Tensor
    loser: str | None


class _Output(NamedTuple):
    tensor: Tensor
    layer: Any
    origin: _Origin | None


def _describe(layer: Any) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def _is_sequence(x: Any) -> bool:
    return is_dense(x) and len(x.shape) >= 3


class MaskTrail:
    def __init__(self) -> None:
        self._outputs: dict[Hashable, _Output] = {}
        # Whether the verdict depends on the labels' values, so on every step.
        self.needs_values = False

    @contextlib.contextmanager
    def following(self, model: Any) -> Iterator[None]:
        with traces.setting(trail, self), calls.intercepted(calls.visible_layers(model), _around):
            yield

    def observe(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments = _named_arguments(layer, args, kwargs)
        for needed in _inputs_in_need_of_a_mask(layer, arguments):
            if (origin := self._origin(needed)) and origin.loser:
                raise SafeLayersError(_lost(origin.loser, _describe(layer)))
        inputs = [x for x in tree.flatten(next(iter(arguments.values()), None)) if _is_sequence(x)]
        if isinstance(layer, (keras.layers.Attention, keras.layers.RNN)):
            inputs = inputs[:1]
        origin = next(filter(None, map(self._origin, inputs)), None)
        outputs = call(*args, **kwargs)
        for y in tree.flatten(outputs):
            squeezed = inputs and ops.is_tensor(y) and (*y.shape, 1) == tuple(inputs[0].shape)
            if _is_sequence(y) or squeezed:
                self._note(_Output(y, layer, origin))
        return outputs

    def _note(self, output: _Output) -> None:
        known = self._outputs.get(id(output.tensor))
        if known is None or known.origin is None:  # an inner layer is the better culprit
            if isinstance(output.layer, keras.Model) or not calls.is_built_in(output.layer):
                inner = self._origin(output.tensor)
                output = output._replace(
                    origin=inner
                    if inner and inner.loser and inner.loser.startswith("layer")
                    else output.origin
                )
            self._outputs[id(output.tensor)] = output
            if node := structure.node_of(output.tensor):
                self._outputs[node.key] = output

    def _origin(self, x: Tensor) -> _Origin | None:
        if (mask := get_mask(x)) is not None:
            return _Origin(mask, None)
        output, cast_only = self._nearest_output(x)
        if output is None:
            return None
        if (mask := get_mask(output.tensor)) is not None:
            after = f"an operation after {_describe(output.layer)}"
            return _Origin(mask, None if cast_only else after)
        if output.origin is None:
            return None
        return _Origin(output.origin.mask, output.origin.loser or _describe(output.layer))

    def _nearest_output(self, x: Tensor) -> tuple[_Output | None, bool]:
        """The layer output from which bare operations made `x`, and whether they only cast it."""
        if id(x) in self._outputs:
            return self._outputs[id(x)], True
        root = structure.node_of(x) if self._outputs else None
        pending, seen = [(root, True)] if root else [], set()
        while pending:
            node, cast_only = pending.pop()
            output = self._outputs.get(node.key)
            if output and (output.origin or get_mask(output.tensor) is not None):
                return output, cast_only
            if output is None and node.key not in seen and node.shape[1:2] == tuple(x.shape[1:2]):
                seen.add(node.key)
                cast_only = cast_only and node.op is Op.SAME
                pending += [(below, cast_only) for below in node.inputs() if len(below.shape) >= 3]
        return None, False

    def check_losses(self, model: Any, y: Any, y_pred: Any, sample_weight: Any) -> None:
        for loss, labels, output, weights in models.compiled_losses(
            model, y, y_pred, sample_weight
        ):
            origin = self._origin(output) if ops.is_tensor(output) else None
            per_step_weights = weights is not None and tuple(weights.shape[1:2]) not in ((), (1,))
            if not origin or not origin.loser or per_step_weights:
                continue
            if _ignores_a_class(loss):
                continue
            message = _lost(origin.loser, "the loss") + (
                " A loss with ignore_class, one-hot labels padded with rows of zeros, or a weight "
                "for each step needs no mask."
            )
            one_hot = labels is not None and len(labels.shape) >= 3 and labels.shape[-1] != 1
            if not (
                isinstance(loss, AutoCrossentropy) and one_hot and loss.pads_with_zero_rows(output)
            ):
                raise SafeLayersError(message)
            self.needs_values = True
            unmarked = ops.any(~ops.cast(origin.mask, "bool")) & ops.all(ops.any(labels != 0, -1))
            faults.report(unmarked, lambda message=message: message)


def _ignores_a_class(loss: Any) -> bool:
    if isinstance(loss, AutoCrossentropy):
        return loss.reader.ignore_class is not None
    return models.loss_arguments(loss).get("ignore_class") is not None


def _around(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    current = trail.get()
    return call(*args, **kwargs) if current is None else current.observe(layer, call, args, kwargs)


def _named_arguments(layer: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = list(inspect.signature(type(layer).call).parameters)[1:]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: given.get(name) for name in names}


def _inputs_in_need_of_a_mask(layer: Any, arguments: dict[str, Any]) -> list[Tensor]:
    def given(name: str) -> bool:
        return any(x is not None for x in tree.flatten(arguments.get(name)))

    if (
        isinstance(layer, _MESSENGERS)
        or type(layer).__name__ == "SafeReshape"
        or arguments.get("use_causal_mask")
    ):
        return []
    if {"attention_mask", "value"} <= arguments.keys():
        needed = [] if given("attention_mask") or given("value_mask") else [arguments["value"]]
    elif "mask" in arguments and not given("mask"):
        needed = tree.flatten(next(iter(arguments.values())))
    else:
        needed = []
    return [x for x in needed if _is_sequence(x)]


def _lost(loser: str, user: str) -> str:
    if loser.startswith("layer"):
        fix = (
            "If that is a recurrent, convolution or pooling layer, wrap it: KeepMask(layer). For "
            "Reshape use SafeReshape; in a layer of your own set supports_masking = True."
        )
    else:
        fix = (
            "Bare operations carry no mask: use a layer that does (Add, Multiply, Rescaling, "
            "KeepMask), or pass the mask by hand."
        )
    return (
        f"The mask is lost at {loser}, but {user} would have used it, and now takes the padding "
        f"for data. {fix} If that is meant, pass check_masks=False to the model."
    )
