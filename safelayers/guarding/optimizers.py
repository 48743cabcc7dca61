"""These functions tell whether an optimizer's update will be finite, and skip one that is not."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from safelayers.frameworks import (
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    Tensors,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
)
from safelayers.guarding.all_finite import FirstBad
from safelayers.guarding.optimizer_dict import OptimizerDict

_WRITES = {"assign": lambda _, new: new, "assign_add": operator.add, "assign_sub": operator.sub}
_USUAL_RANGES = {
    **dict.fromkeys(("beta_1", "beta_2", "rho"), (0, 1 - 1e-6)),  # float32 rounds more to 1.
    **dict.fromkeys(("momentum", "ema_momentum", "weight_decay"), (0, 1)),
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), (1e-30, 1e15)),
    "epsilon": (1e-29, 1e15),
}


def members(optimizer: KerasOptimizer) -> list[KerasOptimizer]:
    """Return the optimizers of a dict that was passed to `compile`, or else this one."""
    return optimizer.values() if isinstance(optimizer, OptimizerDict) else [optimizer]


def held_by(model: KerasModel) -> list[KerasOptimizer]:
    """Return the optimizers that are attributes of a model, or lie in one of its lists or dicts."""
    found: dict[int, KerasOptimizer] = {}
    for value in list(vars(model).values()):
        group = value.values() if isinstance(value, Mapping) else value
        for item in group if isinstance(value, Mapping | list | tuple) else [value]:
            if isinstance(item, internals.optimizer_bases):
                found |= {id(member): member for member in members(item)}
    return list(found.values())


def with_own_rates(model: KerasModel) -> list[KerasOptimizer]:
    """Return a model's optimizers, with those inside a wrapper or a `MultiOptimizer` for it."""
    return [x for each in map(inner, held_by(model)) for x in getattr(each, "optimizers", [each])]


def scales_loss(model: KerasModel) -> bool:
    """Return whether the model was compiled with loss scaling."""
    compiled = members(getattr(model, "optimizer", None))
    return any(isinstance(x, keras.mixed_precision.LossScaleOptimizer) for x in compiled)


def has_averages(optimizer: KerasOptimizer) -> bool:
    """Return whether an optimizer, or one inside it, keeps moving averages of the weights."""
    several = getattr(inner(optimizer), "optimizers", [inner(optimizer)])
    return any(getattr(each, "use_ema", False) for each in several)


def inner(optimizer: KerasOptimizer) -> KerasOptimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def dense_values(gradient: Any) -> Tensor | None:
    """Return the numbers in a gradient, which for an embedding may be only some rows."""
    return gradient.values if type(gradient).__name__ == "IndexedSlices" else gradient


def _stock_name(optimizer: KerasOptimizer) -> str | None:
    stock = isinstance(optimizer, keras.optimizers.Optimizer) and introspection.is_built_in(
        optimizer
    )
    return type(optimizer).__name__ if stock else None


def is_plain_sgd(optimizer: KerasOptimizer) -> bool:
    """Return whether this is SGD that leaves a weight as it is where its gradient is 0."""
    options = "momentum", "weight_decay", "use_ema", "gradient_accumulation_steps"
    return _stock_name(optimizer) == "SGD" and not any(getattr(optimizer, x, None) for x in options)


def is_provably_finite(optimizer: KerasOptimizer, variables: Sequence[KerasVariable]) -> bool:
    """Return whether the gradients show if an update will be finite, as with usual settings."""

    def is_usual(name: str) -> bool:
        (low, high), value = _USUAL_RANGES[name], getattr(optimizer, name, None)
        return value is None or (isinstance(value, int | float) and low <= value <= high)

    unusual = "centered", "loss_scale_factor", "gradient_accumulation_steps"
    return (
        _stock_name(optimizer) in ("SGD", "Adam", "AdamW", "RMSprop")
        and not any(getattr(optimizer, name, None) for name in unusual)
        and all(map(is_usual, _USUAL_RANGES))
        and all(v.constraint is None and v.dtype == "float32" for v in variables)
    )


def overflow_factor(optimizer: KerasOptimizer, rate: Tensor) -> Tensor:
    """Return a factor such that the update overflows just if `(factor * gradient)^2` does.

    This holds where `is_provably_finite` does. It spares working out the update twice: once to
    check it, and once to make it.
    """
    if optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm:
        return 0.0
    if _stock_name(optimizer) != "SGD":
        return 1.0
    return ops.where(ops.isfinite(rate), rate, 0.0) * 2.0**-63


def find_overflow(
    optimizer: KerasOptimizer, gradients: Tensors, first: FirstBad, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Return whether an update will not be finite, and the code of the first gradient at fault.

    `first` is what `first_bad` gives for the gradients and `overflow_factor`.
    """
    if optimizer.global_clipnorm and not optimizer.clipnorm:
        first = FirstBad.among(ops.cumsum(ops.stack([ops.sum(ops.square(x)) for x in gradients])))
    return first.is_bad() | ~ops.isfinite(rate * rate), first.code


@contextlib.contextmanager
def skip_update_if(stop: Tensor, optimizer: KerasOptimizer) -> Iterator[list[KerasVariable]]:
    """Make an update leave the slots as they are if `stop` is true.

    To choose between old and new afterwards is as right, but makes XLA copy every slot, since the
    update of the weights would still read the old one. After the block, the list that is yielded
    holds the slots for which this has worked.
    """
    slots = {id(v): v for v in optimizer.variables if len(v.shape)}
    skipped: set[int] = set()
    plain: set[int] = set()
    result: list[KerasVariable] = []

    def skippable(
        write: Callable[..., None], combine: Callable[..., Tensor]
    ) -> Callable[..., None]:
        def assign(variable: KerasVariable, value: Any) -> None:
            if id(variable) in slots and dense_values(value) is value:
                skipped.add(id(variable))
                old = native.read(variable)
                variable.assign(ops.where(stop, old, combine(old, ops.cast(value, old.dtype))))
            else:
                plain.add(id(variable))
                write(variable, value)

        return assign

    # tf_keras's optimizers lack these methods, and write directly.
    names = filter(lambda name: hasattr(optimizer, name), _WRITES)
    with patch_attributes(
        optimizer, **{x: skippable(getattr(optimizer, x), _WRITES[x]) for x in names}
    ):
        yield result
    result += [slots[key] for key in skipped - plain]


def learning_rate(optimizer: KerasOptimizer) -> Tensor | None:
    """Return the learning rate of the next update, or None unless it is one number."""
    try:
        given = ops.convert_to_tensor(internals.learning_rate(inner(optimizer)))
    except AttributeError:
        return None
    return None if len(given.shape) else native.snapshot(ops.cast(given, "float32"))


def rate_variable(optimizer: KerasOptimizer) -> Any:
    """Return the variable that holds the learning rate, or None under a schedule."""
    holder = internals.rate_holder(inner(optimizer))
    return holder if native.is_variable(holder) else None


def default_rate(optimizer: KerasOptimizer) -> float:
    rate = inspect.signature(type(inner(optimizer)).__init__).parameters.get("learning_rate")
    return rate.default if rate is not None and isinstance(rate.default, float) else 1e-3
