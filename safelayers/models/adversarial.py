"""These functions give a compiled loss's gradient for the inputs, and the attack built on it."""

import numbers
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, Tensor, internals, ops, restore_weights_on_error, tree
from safelayers.guarding import context, faults, replicas
from safelayers.models.gradients import Linearization, as_tensors
from safelayers.reading import outputs


@restore_weights_on_error()
def loss_gradient(model: KerasModel, x: Any, y: Any) -> Any:
    """The gradient of the batch's compiled loss with respect to `x`, shaped like `x`.

    `model` is any compiled Keras model. Regularisers are left out, BatchNorm uses its moving
    statistics, and no metric is updated. Outside a training step the model runs in inference.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(3.0)])
        >>> model.compile(loss="mse")
        >>> ops.convert_to_numpy(loss_gradient(model, [[1.0]], [[2.0]])).tolist()
        [[6.0]]
    """
    return _loss_gradient("loss_gradient", model, x, y)


def _loss_gradient(owner: str, model: KerasModel, x: Any, y: Any) -> Any:
    if not getattr(model, "loss", None):
        raise SafeLayersError(
            f"{owner} got a model with no compiled loss. Call model.compile(loss=...), or use "
            "gradient with a function that gives each sample's loss.",
            "not_compiled",
        )
    x, y = as_tensors(x), as_tensors(y)

    def loss_of(y_pred: Any) -> Tensor:
        with (
            outputs.made_by(model, x, y_pred, bool(internals.current_flag())),
            context.updated(is_compiled_loss=True),
            internals.outside_phase(),
        ):
            loss = ops.sum(internals.compiled_loss(model, y, y_pred))
        share = context.current().replica_share
        return loss if share is None else loss * replicas.keras_divisor() * share

    def forward(x: Any) -> Any:
        with outputs.carry_logits():
            return model(x)

    linear = Linearization(owner, forward, x, loss_of)
    # A faulty loss is NaN with a gradient of 0, which would pass for a result.
    faulty = ops.isnan(linear.outputs[0])
    return linear.pack([faults.poison(g, faulty) for g in linear.pull()])


@restore_weights_on_error()
def fgsm(
    model: KerasModel, x: Any, y: Any, epsilon: float, clip: tuple[float, float] | None = None
) -> Any:
    """`x` moved by `epsilon` along the sign of `loss_gradient`, then clipped to `(low, high)`.

    The result is a constant: training on it does not differentiate through the attack.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(3.0)])
        >>> model.compile(loss="mse")
        >>> ops.convert_to_numpy(fgsm(model, [[1.0]], [[2.0]], epsilon=0.25)).tolist()
        [[1.25]]
    """
    if isinstance(epsilon, numbers.Real) and not epsilon >= 0:
        raise SafeLayersError(
            f"fgsm got epsilon={epsilon}. Pass the change to each input value, 0 or more.",
            "invalid_argument",
        )
    if clip is not None and (not tree.is_nested(clip) or len(clip) != 2 or not clip[0] < clip[1]):
        raise SafeLayersError(
            f"fgsm got clip={clip!r}. Pass the inputs' range, such as (0, 1).", "invalid_argument"
        )

    def attack(leaf: Tensor, gradient: Tensor) -> Tensor:
        direction = ops.where(ops.isnan(gradient), gradient, ops.sign(gradient))
        moved = leaf + ops.cast(direction, leaf.dtype) * ops.cast(epsilon, leaf.dtype)
        if clip is not None:
            moved = ops.where(ops.isnan(moved), moved, ops.clip(moved, *clip))
        return ops.stop_gradient(moved)

    x = as_tensors(x)
    return tree.map_structure(attack, x, _loss_gradient("fgsm", model, x, y))
