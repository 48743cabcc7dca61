"""The loss and the metrics of an output: ours, and stock Keras's."""

import keras as keras3

from safelayers import AutoAccuracy, AutoCrossentropy, CTCLoss
from tests.differential import regression, variants
from tests.differential.heads import gives_logits
from tests.differential.tasks import CLASS_WEIGHTS, IGNORED, REGRESSIONS, TASKS
from tests.support import CONFIGURATION, keras, ops


def loss(output, ours, critic):
    from_logits = gives_logits(output, ours)
    if output.task in REGRESSIONS:
        return regression.loss(output)
    if output.task == "perceptual":
        return Perceptual(critic)
    if ours and variants.has_our_loss(output):
        return _our_loss(output, from_logits if output.states_from_logits else None)
    if output.variant:
        return variants.LOSSES[output.variant].stock(output)
    if output.task == "ctc":
        return StockCTC()
    if _needs_equivalent(output):
        return CrossentropyOfRealPositions(output, from_logits)
    if output.task == "sparse":
        return keras.losses.SparseCategoricalCrossentropy(from_logits)
    if output.task == "categorical":
        return keras.losses.CategoricalCrossentropy(from_logits, output.smoothing)
    return keras.losses.BinaryCrossentropy(from_logits, output.smoothing)


def _lacks_unit_axis(output):
    """Given such labels, the stock binary loss and accuracy take the steps for the units."""
    return output.task == "binary" and output.label_form == "flat" and output.kind != "vector"


def _needs_equivalent(output):
    # On torch, the stock sparse loss of pixels can fail in its gradient.
    fails = CONFIGURATION == "torch" and output.kind == "image"
    return (
        output.marks
        or output.class_weight
        or _lacks_unit_axis(output)
        or (output.task == "sparse" and (output.smoothing or fails))
    )


def _our_loss(output, from_logits):
    if output.task == "ctc":
        return CTCLoss(from_logits=from_logits)
    classes = max(TASKS[output.task].units, 2)
    # Only a sigmoid at the very end shows that the labels are independent.
    ends_in_sigmoid = output.ending == "activation" or output.head == "activated"
    needs_task = output.task == "multilabel" and not ends_in_sigmoid
    task = "multilabel" if needs_task else None
    if output.variant:
        return variants.LOSSES[output.variant].ours(task=task, from_logits=from_logits)
    return AutoCrossentropy(
        task=task,
        from_logits=from_logits,
        ignore_class=IGNORED if output.marks == "ignore_class" else None,
        label_smoothing=output.smoothing,
        class_weight=list(CLASS_WEIGHTS[:classes]) if output.class_weight else None,
    )


def metrics(output, ours, critic, index):
    """`(metrics, weighted_metrics)`. `index` keeps names apart where Keras knows no output's."""
    plain, weighted = _first_metric(output, ours, critic, index)
    if output.more_metrics:
        plain += variants.METRICS[output.more_metrics].make(output, ours)
    more_plain, more_weighted = regression.metrics(output, ours, index)
    return plain + more_plain, weighted + more_weighted


def _first_metric(output, ours, critic, index):
    if output.metric is None:
        return [], []
    if output.metric == "critic":
        return [_critic_metric(output, ours, critic)], []
    has_padding_weights = output.metric == "accuracy" and output.weights == "positions"
    if has_padding_weights and variants.has_our_loss(output):
        name = f"real_accuracy{index}"
        stock = AccuracyOfRealPositions(output, gives_logits(output, ours), name)
        return ([AutoAccuracy(name=name)], []) if ours else ([], [stock])
    accuracy = _accuracy(output, ours)
    return ([], [accuracy]) if output.metric == "weighted_accuracy" else ([accuracy], [])


def _accuracy(output, ours):
    if ours and variants.has_our_loss(output):
        return AutoAccuracy()
    from_logits, sigmoid = gives_logits(output, ours), TASKS[output.task].activation == "sigmoid"
    if output.marks or _lacks_unit_axis(output) or (sigmoid and from_logits):
        return AccuracyOfRealPositions(output, from_logits)
    if sigmoid:
        return keras.metrics.BinaryAccuracy("accuracy")
    if output.task == "sparse":
        return keras.metrics.SparseCategoricalAccuracy("accuracy")
    return keras.metrics.CategoricalAccuracy("accuracy")


def as_meant(output, ours, y_pred):
    """The program's output, on a side that leaves out its activation too."""
    y_pred = ops.cast(y_pred, "float32")
    if output.ending == "activation" and gives_logits(output, ours):
        return getattr(ops, TASKS[output.task].activation)(y_pred)
    return y_pred


def _critic_metric(output, ours, critic):
    def criticism(y_true, y_pred):
        return ops.mean(ops.square(critic(as_meant(output, ours, y_pred))))

    return criticism


class Perceptual(keras.losses.Loss):
    def __init__(self, critic):
        super().__init__(name="perceptual")
        self.critic = critic

    def call(self, y_true, y_pred):
        distances = ops.mean(ops.square(self.critic(y_true) - self.critic(y_pred)), axis=-1)
        return ops.reshape(distances, (-1, *y_pred.shape[1:-1]))


class StockCTC(keras.losses.Loss):
    """Keras 3's function, which serves Keras 2 as well."""

    def call(self, y_true, y_pred):
        return keras3.losses.ctc(y_true, ops.cast(y_pred, "float32"))


def _read(output, y_true, y_pred):
    """A row of targets for each position, and 1 where the position is real."""
    y_true = ops.cast(y_true, "float32")
    if output.task in ("categorical", "multilabel"):
        total = ops.sum(y_true, axis=-1)
        return y_true, ops.cast(total > 0, "float32") if output.marks else ops.ones_like(total)
    ids = y_true[..., 0] if len(y_true.shape) == len(y_pred.shape) else y_true
    real = ops.cast(ops.not_equal(ids, IGNORED), "float32")
    if output.task == "binary":
        return (ids * real)[..., None], real
    return ops.one_hot(ops.cast(ids * real, "int32"), y_pred.shape[-1], dtype="float32"), real


class CrossentropyOfRealPositions(keras.losses.Loss):
    """The stock function, with class weights, and with marked positions left out of the count."""

    def __init__(self, output, from_logits):
        super().__init__(name="crossentropy")
        self.output, self.from_logits = output, from_logits

    def call(self, y_true, y_pred):
        output, binary = self.output, self.output.task == "binary"
        targets, real = _read(output, y_true, y_pred)
        stock = (
            keras.losses.binary_crossentropy if binary else keras.losses.categorical_crossentropy
        )
        scores, from_logits = ops.cast(y_pred, "float32"), self.from_logits
        if not binary and not from_logits:  # Keras would clip a probability at 1e-7
            scores, from_logits = ops.log(ops.maximum(scores, 1e-30)), True
        values = real * stock(targets, scores, from_logits, output.smoothing)
        if output.class_weight:
            shares = ops.concatenate([1 - targets, targets], axis=-1) if binary else targets
            weights = ops.convert_to_tensor(CLASS_WEIGHTS[: shares.shape[-1]], "float32")
            values = values * ops.sum(shares * weights, axis=-1)
        # Keras itself leaves what a mask hides out of the count.
        return values if output.masked else values / ops.mean(real)


class AccuracyOfRealPositions(keras.metrics.MeanMetricWrapper):
    def __init__(self, output, from_logits, name="accuracy"):
        super().__init__(self.hits, name=name)
        self.scored, self.from_logits = output, from_logits

    def get_config(self):
        return {"output": self.scored, "from_logits": self.from_logits, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)

    def hits(self, y_true, y_pred):
        if TASKS[self.scored.task].activation == "sigmoid":
            said = ops.cast(y_pred > (0 if self.from_logits else 0.5), "float32")
            return ops.mean(ops.cast(ops.equal(said, y_true), "float32"), axis=-1)
        return ops.cast(ops.equal(ops.argmax(y_pred, -1), ops.argmax(y_true, -1)), "float32")

    def update_state(self, y_true, y_pred, sample_weight=None):
        targets, weights = _read(self.scored, y_true, y_pred)
        if sample_weight is not None:
            # To our plain accuracy, a weight for a position says only whether that is padding.
            is_plain = self.scored.metric == "accuracy"
            weights = weights * ops.cast(
                sample_weight > 0 if is_plain else sample_weight, "float32"
            )
        return super().update_state(targets, y_pred, weights)
