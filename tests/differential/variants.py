"""Other losses and further metrics of a classifier whose every position is real.

Stock parts that are right as they stand are the same on both sides, and must keep their numbers.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

import safelayers as sl
from tests.differential import heads
from tests.differential.tasks import CLASSES, TASKS
from tests.references import sigmoid, softmax
from tests.support import keras, ops

metrics = keras.metrics


def is_plain(output):
    special = output.marks or output.padded or output.half_precision or output.label_form == "soft"
    return TASKS[output.task].crossentropy and not special and not heads.saturates(output.tail)


def _exclusive(output):
    return TASKS[output.task].activation == "softmax"


def _is_logits(output):
    return output.ending == "logits"


def _read(output, y_true, y_pred):
    """A row of targets and a row of probabilities for each position."""
    y_true, p = ops.cast(y_true, "float32"), ops.cast(y_pred, "float32")
    if _is_logits(output):
        p = ops.softmax(p) if _exclusive(output) else ops.sigmoid(p)
    if output.task == "sparse":
        y_true = ops.one_hot(ops.cast(ops.ravel(y_true), "int32"), CLASSES, dtype="float32")
    return ops.reshape(y_true, ops.shape(p)), p


def _probabilities(output, prediction):
    squash = softmax if _exclusive(output) else sigmoid
    return squash(prediction) if _is_logits(output) else prediction


class Written(keras.losses.Loss):
    """`formula(xp, output, targets, p)`, which serves for float64 too."""

    def __init__(self, output, formula):
        super().__init__(name="written")
        self.output, self.formula = output, formula

    def __call__(self, y_true, y_pred, sample_weight=None):
        # Keras would make floats of what is given, and line the rest up.
        return super().__call__(*_read(self.output, y_true, y_pred), sample_weight)

    def call(self, y_true, y_pred):
        return self.formula(ops, self.output, y_true, y_pred)


def _focal(xp, output, t, p):
    if _exclusive(output):
        return -xp.sum(t * (1 - p) ** 2 * xp.log(p), -1)
    return -xp.mean(t * (1 - p) ** 2 * xp.log(p) + (1 - t) * p**2 * xp.log(1 - p), -1)


def _dice(xp, output, t, p):
    axes = tuple(range(len(p.shape) - 1))
    return 1 - xp.mean(2 * xp.sum(t * p, axes) / xp.sum(t + p, axes)) + 0 * p[..., 0]


class Sharpened(keras.losses.BinaryCrossentropy):
    """It takes logits, though it does not say so."""

    def call(self, y_true, y_pred):
        return super().call(y_true, ops.sigmoid(y_pred))


@dataclasses.dataclass(frozen=True)
class Loss:
    """`ours` takes the settings of the reading. Without it, both sides use the stock one."""

    stock: Callable
    in_float64: Callable
    ours: Callable | None = None
    suits: Callable = lambda output: True
    odds: float = 1


def _written(formula, ours, **rest):
    def in_float64(output, targets, prediction):
        return formula(np, output, targets, _probabilities(output, prediction))

    return Loss(lambda output: Written(output, formula), in_float64, ours, **rest)


def _has_a_logit_a_label(output):
    return _is_logits(output) and (output.task == "multilabel" or output.label_form == "column")


def _yes_or_no_logits(output):
    return not _exclusive(output) and _has_a_logit_a_label(output)


LOSSES = {
    "focal": _written(_focal, lambda **given: sl.AutoCrossentropy(**given, focal_gamma=2)),
    "dice": _written(_dice, sl.AutoDice, suits=lambda output: not output.weights),
    "hinge": Loss(
        lambda _: keras.losses.SquaredHinge(),
        lambda _, t, z: (np.maximum(1 - (2 * t - 1) * z, 0) ** 2).mean(-1),
        suits=_yes_or_no_logits,
        odds=3,
    ),
    "subclass": Loss(
        lambda _: Sharpened(),
        lambda _, t, z: np.logaddexp(0, (1 - 2 * t) * z).mean(-1),
        suits=_yes_or_no_logits,
        odds=3,
    ),
}


class OwnRecall(metrics.Recall):
    """It takes logits too."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(y_true, ops.sigmoid(y_pred), sample_weight)


def _stock(output, ours):
    logits = _is_logits(output)
    if output.task == "sparse":
        return [metrics.SparseTopKCategoricalAccuracy(2, "top")]
    if output.task == "categorical":
        chosen = [] if logits else [metrics.Recall(class_id=1, name="recall")]
        top = metrics.TopKCategoricalAccuracy(2, "top")
        return [top, metrics.Precision(top_k=1, name="precision"), *chosen]
    cut = 0.0 if logits else 0.5
    return [
        metrics.Precision(cut, name="precision"),
        metrics.BinaryAccuracy("hits", threshold=cut),
        metrics.AUC(from_logits=logits, name="auc"),
        *[OwnRecall(name="recall")] * logits,
    ]


class Remembering(metrics.Metric):
    """Keeps each of a few rows, for a `formula` of all the targets and probabilities at once."""

    ROWS = 12

    def __init__(self, name, output, formula):
        super().__init__(name=name)
        self.scored, self.formula = output, formula
        shape = (2, self.ROWS, TASKS[output.task].units)
        self.rows = self.add_weight(name="rows", shape=shape, initializer="zeros")
        self.count = self.add_weight(name="count", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        t, p = _read(self.scored, y_true, y_pred)
        ones = ops.ones_like(p[:, 0])
        places = ops.cast(ops.cumsum(ones) - 1 + self.count, "int32")
        into = ops.transpose(ops.one_hot(places, self.ROWS, dtype="float32"))
        self.rows.assign_add(ops.stack([ops.matmul(into, t), ops.matmul(into, p)]))
        self.count.assign_add(ops.sum(ones))

    def result(self):
        rows = ops.convert_to_tensor(self.rows)
        real = ops.cast(ops.arange(self.ROWS, dtype="float32") < self.count * 1, "float32")[:, None]
        return self.formula(self.scored, rows[0], rows[1], real)

    def reset_state(self):
        for variable in self.variables:
            variable.assign(ops.zeros(variable.shape))


def _counted(fraction):
    """Of the last class or label."""

    def formula(output, t, p, real):
        best = ops.max(p, -1, keepdims=True)
        said = (ops.cast(p >= best if _exclusive(output) else p > 0.5, "float32") * real)[:, -1]
        return ops.divide_no_nan(
            *fraction(ops.sum(said * t[:, -1]), ops.sum(said), ops.sum(t[:, -1]))
        )

    return formula


def _auc(output, t, p, real):
    """Of both classes together, which has a value even if one of them is absent."""
    t, p = ops.concatenate([t, real - t], -1), ops.concatenate([p, 1 - p], -1)
    yes, no, p = ops.ravel(t), ops.ravel(real - t), ops.ravel(p)
    wins = (ops.sign(p[:, None] - p) + 1) / 2
    return ops.sum(yes[:, None] * no * wins) / (ops.sum(yes) * ops.sum(no))


def _perplexity(output, t, p, real):
    own = ops.sum(t * p, -1, keepdims=True) if _exclusive(output) else t * p + (1 - t) * (1 - p)
    return ops.exp(-ops.sum(ops.mean(ops.log(own * real + 1 - real), -1)) / ops.sum(real))


def _top_two(output, t, p, real):
    ahead = ops.sum(ops.cast(p > ops.sum(t * p, -1, keepdims=True), "float32"), -1, keepdims=True)
    return ops.sum(ops.cast(ahead < 2, "float32") * real) / ops.sum(real)


def _counts(output, ours):
    fractions = {
        sl.AutoPrecision: lambda both, said, true: (both, said),
        sl.AutoRecall: lambda both, said, true: (both, true),
        sl.AutoF1: lambda both, said, true: (2 * both, said + true),
        sl.AutoIoU: lambda both, said, true: (both, said + true - both),
    }
    last = max(TASKS[output.task].units - 1, 1)
    return [
        kind(class_id=last, name=kind.__name__)
        if ours
        else Remembering(kind.__name__, output, _counted(fraction))
        for kind, fraction in fractions.items()
    ]


def _scores(output, ours):
    pairs = [(sl.Perplexity(), _perplexity)]
    if _exclusive(output):
        pairs.append((sl.AutoAccuracy(top_k=2, name="top"), _top_two))
    elif output.task == "binary":
        pairs.append((sl.AutoAUC(average="micro"), _auc))
    return [mine if ours else Remembering(mine.name, output, formula) for mine, formula in pairs]


@dataclasses.dataclass(frozen=True)
class Metrics:
    make: Callable
    suits: Callable
    odds: float = 1


def has_our_loss(output):
    return output.our_loss and (output.variant is None or LOSSES[output.variant].ours is not None)


def _can_be_remembered(output):
    # A clipped head has ties, and a steep one a perplexity that magnifies rounding.
    return output.kind == "vector" and has_our_loss(output) and output.head != "clipped"


def _string_suits(output):
    """Elsewhere stock Keras's own choice is wrong."""
    is_binary = output.task == "binary" and not _is_logits(output)
    return output.kind == "vector" and (_exclusive(output) or is_binary)


METRICS = {
    "stock": Metrics(_stock, lambda x: x.kind == "vector" or x.label_form == "rows", 2),
    "string": Metrics(lambda *_: ["acc"], _string_suits),
    "counts": Metrics(_counts, _can_be_remembered),
    "scores": Metrics(_scores, _can_be_remembered),
}
