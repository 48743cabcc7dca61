"""This module tests whether padding that has lost its mask changes the loss.

It does just when the loss has a gradient at the padded steps. The backward pass works that out
anyway, so the test is exact, costs a training step nothing, and sees every batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.frameworks import (
    KerasModel,
    Tensor,
    Tensors,
    dtype_of,
    get_mask,
    introspection,
    native,
    ops,
    set_mask,
    tree,
    wrap_method,
)
from safelayers.guarding import context, dry_runs, faults
from safelayers.guarding.layer_calls import CallKey, LayerCall, record_calls
from safelayers.models.mask_analysis import LostMask, MaskCache, floats
from safelayers.models.model_spec import ModelSpec
from safelayers.reading import sequences
from safelayers.reading.broadcasting import fits

# A gradient below this part of the largest one is rounding, as where two terms cancel.
_ROUNDING = {"float16": 1e-2, "bfloat16": 3e-2}
_ROUNDING_IN_FLOAT32 = 1e-4
_NAMED_USERS = 4


@contextlib.contextmanager
def checking(model: KerasModel, training: bool, anchors: Tensors | None) -> Iterator[None]:
    """Surround a forward pass, whose backward pass then reports padding that changes the loss.

    `anchors` are what the pass is differentiated by. In training they default to the weights.
    """
    candidates = lost_masks(model, training)
    if candidates and anchors is None and training:
        anchors = list(map(native.read, model.trainable_weights[-1:]))
    if not candidates or not anchors:
        yield
        return
    hooks = _GradientHooks(candidates)
    with (
        context.updated(gradient_anchor=anchors[-1]),
        record_calls(introspection.user_layers(model), hooks.on_call),
    ):
        yield


def lost_masks(model: KerasModel, training: bool) -> list[LostMask]:
    """Return the places that a SafeModel's step must test."""
    phase = ModelSpec.of(model).phases.get(training)
    return phase.lost_masks if phase and model.check_masks and not dry_runs.in_dry_run() else []


class _GradientHooks:
    def __init__(self, candidates: list[LostMask]) -> None:
        self.candidates, self.masks = candidates, MaskCache()
        self.outputs: dict[CallKey, Tensor] = {}

    def on_call(self, call: LayerCall) -> Any:
        layer, kept = call.layer, self.outputs.values()
        self.masks.note([x for x in floats([call.args, call.kwargs]) if any(x is y for y in kept)])
        here = [candidate for candidate in self.candidates if candidate.call_key == call.key]
        hooked = functools.partial(self.hooked, here)
        # The last operations of a head stay as they are, for the loss to read.
        if not here:
            outputs = call.run()
        elif not here[0].is_probability:
            outputs = _with_first(hooked, call.run())
        elif introspection.is_built_in(layer) and vars(layer).get("activation"):
            with wrap_method([layer], lambda _, activate, x: activate(hooked(x)), "activation"):
                outputs = call.run()
        else:
            call.args = _with_first(hooked, call.args)
            outputs = call.run()
        if any(
            call.key in (candidate.call_key, candidate.mask_call_key)
            for candidate in self.candidates
        ):
            self.outputs[call.key] = next(iter(floats(outputs)), None)
        return outputs

    def hooked(self, candidates: list[LostMask], x: Tensor) -> Tensor:
        if not faults.can_report(x):
            return x
        on_gradient = context.bound(functools.partial(self.check_gradient, candidates))
        y = x + native.gradient_hook(x, context.current().gradient_anchor, on_gradient)
        set_mask(y, get_mask(x))
        return y

    def check_gradient(self, candidates: list[LostMask], gradient: Tensor) -> None:
        rounding = _ROUNDING.get(dtype_of(gradient), _ROUNDING_IN_FLOAT32)
        size = ops.abs(ops.cast(gradient, "float32"))
        least = rounding * ops.max(size, initial=0.0)
        for candidate in candidates:
            mask = self.masks.of(self.outputs.get(candidate.mask_call_key))
            if mask is None or not fits(tuple(mask.shape), tuple(size.shape)[: len(mask.shape)]):
                continue
            padding = ~ops.cast(native.primal(mask), "bool")
            padding = ops.flip(padding, 1) if candidate.backwards else padding
            matters = sequences.over(padding, size) & (size > least)
            values = native.primal(self.outputs[candidate.call_key])
            if not candidate.counted and fits(tuple(values.shape), tuple(size.shape)):
                matters = matters & ops.not_equal(values, 0)
            faults.report(
                ops.any(matters),
                functools.partial(_message, candidate.lost_at, candidate.users),
                code="lost_mask",
            )


def _with_first(change: Callable[[Tensor], Tensor], structure: Any) -> Any:
    first = next(iter(floats(structure)), None)
    changed = None if first is None else change(first)
    return tree.map_structure(lambda x: changed if x is first else x, structure)


def _message(lost_at: str, users: list[str]) -> str:
    if lost_at.startswith("layer"):
        fix = (
            "If that is a recurrent, convolution or pooling layer, wrap it: KeepMask(layer). For "
            "Reshape use SafeReshape, and for Flatten a global pooling. A layer of your own takes "
            "a mask argument, or sets supports_masking = True if it treats each step apart."
        )
    else:
        fix = (
            "Bare operations carry no mask: use a layer that does (Add, Multiply, Rescaling, "
            "KeepMask), or pass the mask by hand."
        )
    if "the loss" in users:
        fix += (
            " A loss with ignore_class, one-hot labels padded with rows of zeros, or a weight for "
            "each step needs no mask."
        )
    others = [user for user in users if user != lost_at][-_NAMED_USERS:]
    route = f", and the padding goes on to {' and '.join(others)}" if others else ""
    return (
        f"The mask is lost at {lost_at}{route}. In this batch the padding is taken for data: it "
        f"changes the loss. {fix} If that is meant, pass check_masks=False to the model."
    )
