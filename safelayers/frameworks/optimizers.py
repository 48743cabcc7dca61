"""Optimizers of both generations of Keras: their state, their rate and their updates."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from safelayers.frameworks import screening
from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, keras, ops
from safelayers.frameworks.tensors import dtype_of, is_variable

if FRAMEWORK == "tensorflow":
    import tensorflow as tf

# The method that every update of variables passes through. On JAX, steps call `stateless_apply`.
APPLY = "apply_gradients" if LEGACY else "apply"


class Update(NamedTuple):
    """One call of `APPLY`. `run` makes that call, with the gradients that it is given."""

    gradients: list[Any]
    variables: list[Any]
    run: Callable[[list[Any]], Any]


def read_update(optimizer: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Update:
    if LEGACY:
        pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
        variables = [variable for _, variable in pairs]
        return Update(
            [gradient for gradient, _ in pairs],
            variables,
            lambda new: apply(list(zip(new, variables, strict=True)), *args[1:], **kwargs),
        )
    names = "grads", "trainable_variables"
    named = dict(zip(names, args, strict=False)) | {k: kwargs.pop(k) for k in names if k in kwargs}
    variables = list(named.get("trainable_variables") or optimizer._trainable_variables)
    return Update(
        list(named["grads"]), variables, lambda new: apply(new, variables, *args[2:], **kwargs)
    )


def dense_values(gradient: Any) -> Tensor | None:
    """The numbers in a gradient, which for an embedding may be only some rows."""
    return gradient.values if type(gradient).__name__ == "IndexedSlices" else gradient


def of(model: Any) -> list[Any]:
    """The model's optimizer, and any that a hand-written step keeps beside it."""
    kinds = (keras.optimizers.Optimizer, *([keras.optimizers.legacy.Optimizer] if LEGACY else []))
    found = {id(x): x for x in vars(model).values() if isinstance(x, kinds)}
    return list(found.values())


def inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_plain_sgd(optimizer: Any) -> bool:
    """Whether a weight with no gradient stays as it is."""
    options = "momentum", "weight_decay", "use_ema", "gradient_accumulation_steps"
    plain = type(optimizer) is keras.optimizers.SGD
    return plain and not any(getattr(optimizer, name, None) for name in options)


def largest_terms(optimizer: Any, update: list[tuple[Any, Any]], rate: Tensor) -> Tensor | None:
    """For each gradient and its weight, the largest number that the update will compute.

    For the usual optimizers the gradient tells, which spares working out the update twice.
    None if only the update itself can tell.
    """
    kinds = keras.optimizers
    squares = type(optimizer) in (kinds.Adam, kinds.AdamW, kinds.RMSprop)
    if not squares and type(optimizer) is not kinds.SGD:
        return None
    unusual = "centered", "loss_scale_factor", "gradient_accumulation_steps"
    decays = [getattr(optimizer, name, 0.0) for name in ("beta_1", "beta_2", "rho")]
    if (
        any(getattr(optimizer, name, None) for name in unusual)
        or not all(isinstance(decay, float) and 0 <= decay < 1 for decay in decays)
        or not getattr(optimizer, "epsilon", 1) > 1e-30
        or any(v.constraint is not None or dtype_of(v) != "float32" for _, v in update)
    ):
        return None
    gradients = [dense_values(gradient) for gradient, _ in update]
    if optimizer.global_clipnorm and not optimizer.clipnorm:
        return ops.cumsum(ops.stack([ops.sum(ops.square(x)) for x in gradients]))
    if optimizer.clipnorm or optimizer.clipvalue:
        return ops.zeros((len(update),), "float32")
    peaks = screening.peaks(gradients)
    return ops.square(peaks) if squares else 2 * peaks * ops.cast(rate, "float32")


def state(optimizer: Any) -> list[Any]:
    """Every variable that an update may change, but for the weights."""
    own = optimizer.variables
    variables = list(own() if LEGACY and callable(own) else own)
    if LEGACY and getattr(optimizer, "dynamic", False):
        variables += [optimizer._loss_scale._current_loss_scale, optimizer.dynamic_counter]
    return variables


def build(optimizer: Any, variables: list[Any]) -> None:
    with tf.init_scope() if FRAMEWORK == "tensorflow" else contextlib.nullcontext():
        if LEGACY and not hasattr(optimizer, "build"):
            inner(optimizer)._create_all_weights(variables)
        elif LEGACY or not optimizer.built:
            optimizer.build(variables)


def loss_scale(optimizer: Any) -> Tensor | None:
    """The scale of an optimizer that answers an overflow by lowering it, else None."""
    if not isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer):
        return None
    if LEGACY:
        return optimizer.loss_scale if optimizer.dynamic else None
    return ops.convert_to_tensor(
        optimizer.dynamic_scale if optimizer.built else optimizer.initial_scale
    )


def rate_variable(optimizer: Any) -> Any:
    """The variable that holds the learning rate, or None under a schedule."""
    optimizer = inner(optimizer)
    rate = optimizer._learning_rate if hasattr(optimizer, "_learning_rate") else optimizer.lr
    return rate if is_variable(rate) else None


def rate(optimizer: Any) -> Tensor | None:
    """The learning rate of the next update. None unless the optimizer has one such number."""
    optimizer = inner(optimizer)
    try:
        given = optimizer.learning_rate
    except AttributeError:
        return None
    given = getattr(optimizer, "_learning_rate", given) if LEGACY else given
    if LEGACY and isinstance(given, keras.optimizers.schedules.LearningRateSchedule):
        given = given(optimizer.iterations)
    given = ops.convert_to_tensor(given)
    return None if len(given.shape) else given


def default_rate(optimizer: Any) -> float:
    rate = inspect.signature(type(inner(optimizer)).__init__).parameters.get("learning_rate")
    return rate.default if rate is not None and isinstance(rate.default, float) else 1e-3
