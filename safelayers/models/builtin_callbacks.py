"""A guarded loop adapts Keras's callbacks to interrupts, errors and dicts of optimizers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.frameworks import (
    KerasModel,
    interrupts,
    keras,
    patch_attributes,
    to_numpy,
    wrap_method,
)
from safelayers.guarding.optimizer_dict import OptimizerDict
from safelayers.models.planned_fit import listed

_SwapEMAWeights = getattr(keras.callbacks, "SwapEMAWeights", ())  # tf_keras has none.
_SWAPPING_HOOKS = [
    f"on_{loop}_{end}" for loop in ("epoch", "test", "predict") for end in ("begin", "end")
]
# The callbacks of a Keras that has this class look for several optimizers by themselves.
_KNOWS_SEVERAL_OPTIMIZERS = hasattr(keras.optimizers, "MultiOptimizer")


@contextlib.contextmanager
def adapted(model: KerasModel, callbacks: Any) -> Iterator[None]:
    """Surround a loop that has these callbacks, in a list or a `CallbackList`."""
    given = listed(callbacks)

    def of_kind(kind: Any) -> list[Any]:
        return [callback for callback in given if isinstance(callback, kind)]

    swappers = of_kind(_SwapEMAWeights)
    wrappers: list[tuple[list[Any], Callable[..., None], str]] = [
        (swappers, _uninterrupted, hook) for hook in _SWAPPING_HOOKS if swappers
    ]
    has_dict = isinstance(getattr(model, "optimizer", None), OptimizerDict)
    if has_dict and not _KNOWS_SEVERAL_OPTIMIZERS:
        wrappers += [
            (of_kind(keras.callbacks.ReduceLROnPlateau), _for_each_optimizer, "on_epoch_end"),
            (of_kind(keras.callbacks.LearningRateScheduler), _for_each_optimizer, "on_epoch_begin"),
        ]
    with contextlib.ExitStack() as scopes:
        for owners, wrapper, hook in wrappers:
            scopes.enter_context(wrap_method(owners, wrapper, hook))
        try:
            yield
        except BaseException:
            for swapper in swappers:
                if getattr(swapper, "model", None) is model:
                    swapper.on_test_end()  # It puts the trained weights back if they are out.
            raise


def _uninterrupted(_: object, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with interrupts.deferred():
        hook(*args, **kwargs)


def _for_each_optimizer(
    callback: Any, hook: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Run a hook that knows of one optimizer for each of a dict's, from the same state each time.

    The highest rate comes last, since it is the last to reach a floor such as `min_lr`.
    """
    model, before = callback.model, dict(vars(callback))
    for optimizer in sorted(
        model.optimizer.optimizers, key=lambda x: to_numpy(x.learning_rate * 1)
    ):
        vars(callback).update(before)
        with patch_attributes(model, optimizer=optimizer):
            hook(*args, **kwargs)
