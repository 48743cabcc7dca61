"""Subclasses that change what is minimised, through `compute_loss` or `compute_step`.

Each is a mixin for a model whose `context` is a `models.Context`.
"""

import dataclasses
from collections.abc import Callable

from tests.differential.pieces import KERAS_2
from tests.support import keras, ops


@dataclasses.dataclass(frozen=True)
class Objective:
    """`in_float64(terms)` gives the loss from a batch's `reference.Terms`."""

    stock: type
    in_float64: Callable
    with_compute_step: type | None = None
    reads_output: bool = False
    needs_penalty: bool = False
    odds: float = 1


class Logging:
    logged = ()

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        # Keras 2 logs the compiled loss, whatever `compute_loss` returns.
        names = [*self.logged, *["objective"] * KERAS_2]
        self.means = [keras.metrics.Mean(name=name, dtype="float32") for name in names]

    def log(self, x, loss, *terms):
        for mean, value in zip(self.means, [*terms, *[loss] * KERAS_2], strict=True):
            mean.update_state(value, sample_weight=ops.shape(x)[0])
        return loss


def _penalties(model):
    return sum(ops.cast(term, "float32") for term in model.losses)


def _size(model, y_pred):
    return ops.mean(ops.square(model.context.meant(y_pred)))


def _sizes(model, y_pred):
    squares = ops.square(model.context.meant(y_pred))
    return ops.mean(squares, axis=tuple(range(1, len(squares.shape))))


def _criticism(model, y_pred, **flag):
    return ops.mean(ops.square(model.context.critic(model.context.meant(y_pred), **flag)))


class Halved(Logging):
    def compute_loss(self, x=None, *args, **kwargs):
        return self.log(x, 0.5 * super().compute_loss(x, *args, **kwargs))


class DataOnly(Logging):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.log(x, self.context.data_loss(y, y_pred, sample_weight))


class WeighedPenalties(Logging):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        loss = self.context.data_loss(y, y_pred, sample_weight)
        return self.log(x, loss + 0.01 * _penalties(self))


class WithoutFlag(Logging):
    def compute_loss(self, x, y, y_pred, sample_weight):
        loss = ops.cast(super().compute_loss(x, y, y_pred, sample_weight), "float32")
        return self.log(x, loss + 0.1 * _size(self, y_pred))


class DoubledInTraining(Logging):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return (2 if training else 1) * super().compute_loss(x, y, y_pred, sample_weight, training)


class Criticised(Logging):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        loss = ops.cast(super().compute_loss(x, y, y_pred, sample_weight), "float32")
        return self.log(x, loss + _criticism(self, y_pred))


class PlainStep:
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x)
        return self.compute_loss(x, y, y_pred, sample_weight), y_pred


class Terms(Logging):
    logged = ("fit", "size")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        fit, sizes = self.context.data_loss(y, y_pred, sample_weight), _sizes(self, y_pred)
        size = ops.mean(sizes if sample_weight is None else sizes * sample_weight)
        return self.log(x, fit + size + _penalties(self), fit, size)


class TermsStep:
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x, training=training)
        fit = self.compute_loss(x, y, y_pred, sample_weight)
        return {"fit": fit, "size": _sizes(self, y_pred)}, y_pred


class Beta(Logging):
    logged = ("fit", "kl")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        fit, kl = self.context.data_loss(y, y_pred, sample_weight), 0.01 * _penalties(self)
        return self.log(x, fit + kl, fit, kl)


class BetaStep:
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x)
        fit = self.context.data_loss(y, y_pred, sample_weight)
        return {"fit": fit, "kl": 0.01 * _penalties(self)}, y_pred


class CriticisedStep:
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x)
        loss = ops.cast(self.compute_loss(x, y, y_pred, sample_weight), "float32")
        return loss + _criticism(self, y_pred, training=False), y_pred


def _criticised(terms):
    return terms.data + terms.penalties + terms.criticism()


def _weighed(terms):
    return terms.data + 0.01 * terms.penalties


def usual(terms):
    return terms.data + terms.penalties


OBJECTIVES = {
    "halved": Objective(Halved, lambda terms: usual(terms) / 2, needs_penalty=True),
    "data_only": Objective(DataOnly, lambda terms: terms.data, needs_penalty=True),
    "weighed_penalties": Objective(WeighedPenalties, _weighed, needs_penalty=True),
    "without_flag": Objective(
        WithoutFlag, lambda terms: usual(terms) + 0.1 * terms.sizes().mean(), reads_output=True
    ),
    "doubled_in_training": Objective(DoubledInTraining, usual, odds=0 if KERAS_2 else 0.5),
    "criticised": Objective(Criticised, _criticised, reads_output=True),
    "plain_step": Objective(type("Stock", (), {}), usual, PlainStep),
    "terms_step": Objective(
        Terms,
        lambda terms: usual(terms) + (terms.sizes() * terms.sample_weights).mean(),
        TermsStep,
        reads_output=True,
    ),
    "beta_step": Objective(Beta, _weighed, BetaStep, needs_penalty=True),
    "criticised_step": Objective(Criticised, _criticised, CriticisedStep, reads_output=True),
}
