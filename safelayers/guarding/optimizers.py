"""What can be known of an optimizer's update before it is made, and how it is made void."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from safelayers.frameworks import (
    Tensor,
    Tensors,
    internals,
    introspection,
    keras,
    native,
    ops,
    patch_attributes,
)
from safelayers.guarding.optimizer_dict import OptimizerDict

_WRITES = {"assign": lambda _, new: new, "assign_add": operator.add, "assign_sub": operator.sub}


def of(model: Any) -> list[Any]:
    """The model's optimizer, and any that a hand-written step keeps beside it."""
    kinds = internals.optimizer_classes
    held = (x for x in vars(model).values() if isinstance(x, kinds))
    members = (
        x for each in held for x in (each.values() if isinstance(each, OptimizerDict) else [each])
    )
    return list({id(x): x for x in members}.values())


def inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def dense_values(gradient: Any) -> Tensor | None:
    """The numbers in a gradient, which for an embedding may be only some rows."""
    return gradient.values if type(gradient).__name__ == "IndexedSlices" else gradient


def _stock_name(optimizer: Any) -> str | None:
    stock = isinstance(optimizer, keras.optimizers.Optimizer) and introspection.is_built_in(
        optimizer
    )
    return type(optimizer).__name__ if stock else None


def is_plain_sgd(optimizer: Any) -> bool:
    """Whether a weight with no gradient stays as it is."""
    options = "momentum", "weight_decay", "use_ema", "gradient_accumulation_steps"
    return _stock_name(optimizer) == "SGD" and not any(getattr(optimizer, x, None) for x in options)


def is_foreseeable(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Whether the gradients tell if an update will be finite: with the usual options they do."""
    unusual = "centered", "loss_scale_factor", "gradient_accumulation_steps"
    decays = [getattr(optimizer, name, 0.0) for name in ("beta_1", "beta_2", "rho")]
    return (
        _stock_name(optimizer) in ("SGD", "Adam", "AdamW", "RMSprop")
        and not any(getattr(optimizer, name, None) for name in unusual)
        and all(isinstance(decay, float) and 0 <= decay < 1 for decay in decays)
        and getattr(optimizer, "epsilon", 1) > 1e-30
        and all(v.constraint is None and v.dtype == "float32" for v in variables)
    )


def overflow_factor(optimizer: Any, rate: Tensor) -> Tensor:
    """A foreseeable update overflows just if the square of a gradient times this does.

    Knowing that spares working out the update twice: once to check it, and once to make it.
    """
    if optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm:
        return 0.0
    if _stock_name(optimizer) != "SGD":
        return 1.0
    return ops.where(ops.isfinite(rate), rate, 0.0) * 2.0**-63


def largest_terms(optimizer: Any, gradients: Tensors, screened: Tensor, rate: Tensor) -> Tensor:
    """For each gradient, `screened` by that factor, a number that is finite if its update is."""
    if optimizer.global_clipnorm and not optimizer.clipnorm:
        screened = ops.cumsum(ops.stack([ops.sum(ops.square(x)) for x in gradients]))
    return screened + rate * rate


@contextlib.contextmanager
def void_if(stop: Tensor, optimizer: Any, voided: set[int]) -> Iterator[None]:
    """Make a foreseeable update leave the slots as they are if `stop`, and add their ids.

    To choose between old and new afterwards is as right, but makes XLA copy every slot, since the
    update of the weights would still read the old one.
    """
    slots = {id(v) for v in optimizer.variables if len(v.shape)}
    plain: set[int] = set()

    def voidable(write: Callable[..., None], combine: Callable[..., Tensor]) -> Callable[..., None]:
        def assign(variable: Any, value: Any) -> None:
            if id(variable) in slots and dense_values(value) is value:
                voided.add(id(variable))
                old = native.read(variable)
                variable.assign(ops.where(stop, old, combine(old, ops.cast(value, old.dtype))))
            else:
                plain.add(id(variable))
                write(variable, value)

        return assign

    names = filter(lambda name: hasattr(optimizer, name), _WRITES)  # tf_keras's write directly
    with patch_attributes(
        optimizer, **{x: voidable(getattr(optimizer, x), _WRITES[x]) for x in names}
    ):
        yield
    voided -= plain


def rate(optimizer: Any) -> Tensor | None:
    """The learning rate of the next update. None unless the optimizer has one such number."""
    try:
        given = ops.convert_to_tensor(internals.learning_rate(inner(optimizer)))
    except AttributeError:
        return None
    return None if len(given.shape) else native.snapshot(ops.cast(given, "float32"))


def rate_variable(optimizer: Any) -> Any:
    """The variable that holds the learning rate, or None under a schedule."""
    holder = internals.rate_holder(inner(optimizer))
    return holder if native.is_variable(holder) else None


def default_rate(optimizer: Any) -> float:
    rate = inspect.signature(type(inner(optimizer)).__init__).parameters.get("learning_rate")
    return rate.default if rate is not None and isinstance(rate.default, float) else 1e-3
