"""Optimizers and their options."""

import functools

from tests.differential.pieces import KERAS_2
from tests.support import keras

stock = keras.optimizers


def _adaptive(kind, **options):
    # With the usual epsilon, a gradient that is 0 but for rounding would take a full step.
    return functools.partial(kind, epsilon=1e-2, **options)


OPTIMIZERS = {
    "sgd": stock.SGD,
    "momentum": functools.partial(stock.SGD, momentum=0.9),
    "nesterov": functools.partial(stock.SGD, momentum=0.9, nesterov=True),
    "adam": _adaptive(stock.Adam),
    "amsgrad": _adaptive(stock.Adam, amsgrad=True),
    "adamw": _adaptive(stock.AdamW),
    "nadam": _adaptive(stock.Nadam),
    "rmsprop": _adaptive(stock.RMSprop, momentum=0.5),
    "adagrad": stock.Adagrad,
}
OPTIONS = {
    "clipnorm": {"clipnorm": 0.1},
    "global_clipnorm": {"global_clipnorm": 0.2},
    "clipvalue": {"clipvalue": 0.05},
    "weight_decay": {"weight_decay": 0.3},
    "ema": {"use_ema": True, "ema_momentum": 0.6},
    "ema_overwrite": {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 2},
    "schedule": {},
    "warm_up": {},
    "loss_scaling": {},
}
if not KERAS_2:
    OPTIONS["accumulation"] = {"gradient_accumulation_steps": 2}
    OPTIONS["loss_scale_factor"] = {"loss_scale_factor": 8.0}


def make(program):
    # A temperature makes the loss steep, and steps that overshoot would magnify rounding.
    steep = max(output.tail.count("temperature") for output in program.outputs)
    rate = 0.001 if steep else 0.03
    option = program.optimizer_option
    if option == "schedule":
        rate = stock.schedules.ExponentialDecay(rate, program.planned_steps // 12, 0.7)
    if option == "warm_up":
        rate = stock.schedules.CosineDecay(
            0.0, program.planned_steps, warmup_target=rate, warmup_steps=2
        )
    optimizer = OPTIMIZERS[program.optimizer](rate, **OPTIONS.get(option, {}))
    if option == "loss_scaling" or program.policy == "mixed_float16":
        # From the usual 2^15 the few steps would all overflow.
        return keras.mixed_precision.LossScaleOptimizer(
            optimizer, initial_scale=16.0, dynamic_growth_steps=2
        )
    return optimizer
