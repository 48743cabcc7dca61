"""This module makes the update of Adam or SGD by torch's fused kernels, which a flag can void.

Keras's own update changes the slots in place whatever the gradients are, so only a copy could undo
it. The fused kernels were made for loss scaling, and do nothing if a flag on the device is set.
Keras still clips, decays and counts. Only its arithmetic is replaced, by the same formulas.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import keras as keras3
import torch

from safelayers.frameworks.config import KerasOptimizer, KerasVariable, Tensor, Tensors
from safelayers.frameworks.patching import patch_attributes


def can_void(
    optimizer: KerasOptimizer, gradients: Tensors, weights: Sequence[KerasVariable]
) -> bool:
    """Return whether `voided_if` suits an update. It must be provably finite, too."""
    values = [weight._value for weight in weights]
    device = values[0].device
    return (
        isinstance(
            optimizer, keras3.optimizers.Adam | keras3.optimizers.AdamW | keras3.optimizers.SGD
        )
        and not optimizer.use_ema
        and device.type in ("cpu", "cuda")
        and not any(weight.overwrite_with_gradient for weight in weights)
        # The kernels walk through memory, so all tensors must lie in it alike.
        and all(
            type(x) is torch.nn.Parameter and x.is_contiguous() and x.device == device
            for x in values
        )
        and all(g.dtype is torch.float32 and not g.is_sparse for g in gradients)
    )


def voided_if(stop: Tensor, optimizer: KerasOptimizer) -> contextlib.AbstractContextManager[None]:
    """Have an update inside the block change no weight and no slot if `stop` is true."""
    kernel = _sgd if isinstance(optimizer, keras3.optimizers.SGD) else _adam
    decay = optimizer._apply_weight_decay

    def update(gradients: Tensors, weights: Sequence[KerasVariable], rate: Tensor) -> None:
        rate = keras3.ops.convert_to_tensor(rate, "float32")
        # All memory is taken before the first write, so that to run out of it changes nothing.
        launch = kernel(optimizer, [x.contiguous() for x in gradients], weights, rate)
        found_inf = stop.float()
        if optimizer.weight_decay is not None:
            decay_rate = torch.where(stop, 0.0, rate)  # At a rate of 0 the decay multiplies by 1.
            with patch_attributes(optimizer, _get_current_learning_rate=lambda: decay_rate):
                decay(weights)
        launch(found_inf=found_inf)

    return patch_attributes(
        optimizer, _backend_update_step=update, _apply_weight_decay=lambda _: None
    )


def _slots(
    optimizer: KerasOptimizer, slots: Sequence[KerasVariable], weights: Sequence[KerasVariable]
) -> list[Tensor]:
    return [slots[optimizer._get_variable_index(weight)]._value for weight in weights]


def _adam(
    optimizer: KerasOptimizer,
    gradients: Tensors,
    weights: Sequence[KerasVariable],
    rate: Tensor,
) -> Callable[..., None]:
    step = (optimizer.iterations.value + 1).float()
    # Keras corrects the bias in the rate, and torch before it adds epsilon. So torch's correction
    # is turned off, by a step so late that it has none.
    rate = rate * (1 - optimizer.beta_2**step).sqrt() / (1 - optimizer.beta_1**step)
    return functools.partial(
        torch._fused_adam_,
        [weight._value for weight in weights],
        gradients,
        _slots(optimizer, optimizer._momentums, weights),
        _slots(optimizer, optimizer._velocities, weights),
        _slots(optimizer, optimizer._velocity_hats, weights) if optimizer.amsgrad else [],
        [torch.full_like(step, 1e9)] * len(weights),
        lr=rate,
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        weight_decay=0.0,
        eps=optimizer.epsilon,
        amsgrad=optimizer.amsgrad,
        maximize=False,
    )


def _sgd(
    optimizer: KerasOptimizer,
    gradients: Tensors,
    weights: Sequence[KerasVariable],
    rate: Tensor,
) -> Callable[..., None]:
    # Keras's momentum sums steps, and torch's sums gradients. So torch is handed the steps.
    steps = torch._foreach_mul(gradients, -rate)
    return functools.partial(
        torch._fused_sgd_,
        [weight._value for weight in weights],
        steps,
        _slots(optimizer, optimizer.momentums, weights) if optimizer.momentum else [],
        weight_decay=0.0,
        momentum=optimizer.momentum,
        lr=-1.0,
        dampening=0.0,
        nesterov=bool(optimizer.nesterov and optimizer.momentum),
        maximize=False,
        is_first_step=False,
    )
