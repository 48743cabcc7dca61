"""An update as a user of each framework would write it, with nothing of ours in it."""

from tests.support import CONFIGURATION, keras, ops

if CONFIGURATION == "jax":
    import jax
elif CONFIGURATION == "torch":
    import torch
else:
    import tensorflow as tf


def descend(optimizer, loss_of, weights, moving=()):
    """`moving` are the variables that `loss_of` changes, which JAX must be told."""
    if CONFIGURATION == "torch":
        loss = loss_of()
        gradients = torch.autograd.grad(loss, [w.value for w in weights])
        with torch.no_grad():
            optimizer.apply(gradients, weights)
        return loss.detach()
    if CONFIGURATION != "jax":
        with tf.GradientTape() as tape:
            loss = loss_of()
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def pure(values):
        mapping = [*((v, v.value) for v in moving), *zip(weights, values, strict=True)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            loss = loss_of()
        return loss, [scope.get_current_value(v) for v in moving]

    (loss, moved), gradients = jax.value_and_grad(pure, has_aux=True)([w.value for w in weights])
    for variable, value in zip(moving, moved, strict=True):
        variable.assign(value)
    optimizer.apply(gradients, weights)
    return loss


def slope(function, x):
    """The gradient of the sum of `function` at `x`, which can be differentiated again."""
    if CONFIGURATION == "jax":
        return jax.grad(lambda x: ops.sum(function(x)))(x)
    if CONFIGURATION == "torch":
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)
