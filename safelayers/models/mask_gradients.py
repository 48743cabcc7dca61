"""Tries whether padding that has lost its mask changes the loss.

It does just when the loss has a gradient at the padded steps. The backward pass works that out
anyway, so the trial is exact, costs a training step nothing, and sees every batch.
"""

import contextlib
import contextvars
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.frameworks import (
    Tensor,
    dtype_of,
    get_mask,
    introspection,
    native,
    ops,
    patch_attributes,
    set_mask,
    setting,
    tree,
    wrap_method,
)
from safelayers.guarding import faults
from safelayers.models.mask_analysis import Masks, Suspect, Turn, floats
from safelayers.reading import sequences
from safelayers.reading.broadcasting import fits

# A gradient below this part of the largest one is rounding, as where two terms cancel.
_ROUNDING = {"float16": 1e-2, "bfloat16": 3e-2}
_ROUNDING_IN_FLOAT32 = 1e-4
_NAMED_USERS = 4

_trial: contextvars.ContextVar["_Trial | None"] = contextvars.ContextVar("trial", default=None)


@contextlib.contextmanager
def tried(model: Any, suspects: list[Suspect], anchor: Tensor) -> Iterator[None]:
    """Surrounds a forward pass. A gradient with respect to `anchor` then reports the guilty."""
    layers = introspection.user_layers(model)
    with setting(_trial, _Trial(suspects, anchor)), wrap_method(layers, _around):
        yield


def anchored(anchor: Tensor) -> contextlib.AbstractContextManager[None]:
    """For a part of that pass, whose gradient is with respect to another anchor."""
    trial = _trial.get()
    return contextlib.nullcontext() if trial is None else patch_attributes(trial, anchor=anchor)


def _around(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    trial = _trial.get()
    return call(*args, **kwargs) if trial is None else trial.run(layer, call, args, kwargs)


class _Trial:
    def __init__(self, suspects: list[Suspect], anchor: Tensor) -> None:
        self.suspects, self.anchor = suspects, anchor
        self.counts: Counter[int] = Counter()
        self.masks = Masks()
        self.outputs: dict[Turn, Tensor] = {}

    def run(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        turn = id(layer), self.counts[id(layer)]
        self.counts[id(layer)] += 1
        kept = self.outputs.values()
        self.masks.note([x for x in floats([args, kwargs]) if any(x is y for y in kept)])
        here = [suspect for suspect in self.suspects if suspect.turn == turn]
        listen = functools.partial(self.listen, here)
        # The last operations of a head stay as they are, for the loss to read.
        if not here:
            outputs = call(*args, **kwargs)
        elif not here[0].squashed:
            outputs = _with_first(listen, call(*args, **kwargs))
        elif introspection.is_built_in(layer) and (activation := vars(layer).get("activation")):
            with patch_attributes(layer, activation=lambda x: activation(listen(x))):
                outputs = call(*args, **kwargs)
        else:
            outputs = call(*_with_first(listen, args), **kwargs)
        if any(turn in (suspect.turn, suspect.mask_turn) for suspect in self.suspects):
            self.outputs[turn] = next(iter(floats(outputs)), None)
        return outputs

    def listen(self, suspects: list[Suspect], x: Tensor) -> Tensor:
        if not faults.can_report(x):
            return x
        # torch runs a backward pass on threads of its own, which know of no step.
        context = contextvars.copy_context()
        heard = x + native.gradient_hook(
            x, self.anchor, lambda slope: context.run(self.judge, suspects, slope)
        )
        set_mask(heard, get_mask(x))
        return heard

    def judge(self, suspects: list[Suspect], slope: Tensor) -> None:
        rounding = _ROUNDING.get(dtype_of(slope), _ROUNDING_IN_FLOAT32)
        size = ops.abs(ops.cast(slope, "float32"))
        least = rounding * ops.max(size, initial=0.0)
        for suspect in suspects:
            mask = self.masks.of(self.outputs.get(suspect.mask_turn))
            if mask is None or not fits(tuple(mask.shape), tuple(size.shape)[: len(mask.shape)]):
                continue
            padding = ~ops.cast(native.primal(mask), "bool")
            padding = ops.flip(padding, 1) if suspect.backwards else padding
            guilty = sequences.over(padding, size) & (size > least)
            values = native.primal(self.outputs[suspect.turn])
            if not suspect.counted and fits(tuple(values.shape), tuple(size.shape)):
                guilty = guilty & ops.not_equal(values, 0)
            faults.report(
                ops.any(guilty), functools.partial(_message, suspect.loser, suspect.users)
            )


def _with_first(change: Callable[[Tensor], Tensor], structure: Any) -> Any:
    first = next(iter(floats(structure)), None)
    changed = None if first is None else change(first)
    return tree.map_structure(lambda x: changed if x is first else x, structure)


def _message(loser: str, users: list[str]) -> str:
    if loser.startswith("layer"):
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
    others = [user for user in users if user != loser][-_NAMED_USERS:]
    route = f", and the padding goes on to {' and '.join(others)}" if others else ""
    return (
        f"The mask is lost at {loser}{route}. In this batch the padding is taken for data: it "
        f"changes the loss. {fix} If that is meant, pass check_masks=False to the model."
    )
