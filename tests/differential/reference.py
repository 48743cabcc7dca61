"""A program's test loss in float64 NumPy, from the stock model's outputs and weights."""

import dataclasses

import numpy as np

from tests import ctc_reference
from tests.differential import heads, models, objectives, pieces, regression, variants
from tests.differential.bodies import L2
from tests.differential.program import BATCH
from tests.differential.tasks import CLASS_WEIGHTS, REGRESSIONS, TASKS
from tests.references import log_softmax, sigmoid, softmax
from tests.support import keras


@dataclasses.dataclass
class Terms:
    """What the objective of one batch is made of."""

    data: float
    penalties: float
    output: np.ndarray
    sample_weights: np.ndarray | float
    critic: pieces.Critic

    def sizes(self):
        return (self.output**2).reshape(len(self.output), -1).mean(axis=1)

    def criticism(self):
        return (self.critic.in_float64(self.output) ** 2).mean()


def as_meant(output, ours, prediction):
    if heads.leaves_out_activation(output, ours):
        return (softmax if TASKS[output.task].activation == "softmax" else sigmoid)(prediction)
    return prediction


def _crossentropies(output, targets, prediction):
    from_logits = heads.gives_logits(output, ours=False)
    if TASKS[output.task].activation == "softmax":
        shares = targets
        logs = log_softmax(prediction) if from_logits else np.log(prediction)
    else:
        shares = np.stack([1 - targets, targets], axis=-1)
        if from_logits:
            logs = -np.logaddexp(0, np.stack([prediction, -prediction], axis=-1))
        else:
            logs = np.log(np.stack([1 - prediction, prediction], axis=-1))
    classes = shares.shape[-1]
    values = -((shares * (1 - output.smoothing) + output.smoothing / classes) * logs).sum(axis=-1)
    if output.class_weight:
        values = values * (shares @ CLASS_WEIGHTS[:classes])
    return values if shares is targets else values.mean(axis=-1)


def _position_losses(output, targets, prediction, critic):
    if output.task in REGRESSIONS:
        return regression.in_float64(output, targets, prediction)
    if output.task == "perceptual":
        distances = (critic.in_float64(targets) - critic.in_float64(prediction)) ** 2
        return distances.mean(axis=-1).reshape(targets.shape[:-1])
    if output.task == "ctc":
        pairs = zip(targets, prediction, strict=True)
        return np.array([ctc_reference.alpha_beta(ids[ids > 0], z)[0] for ids, z in pairs])
    if output.variant:
        return variants.LOSSES[output.variant].in_float64(output, targets, prediction)
    return _crossentropies(output, targets, prediction)


def _data_loss(output, labels, prediction, critic, batch):
    with np.errstate(divide="ignore", invalid="ignore"):  # a merge gives 0 where it is masked
        values = _position_losses(output, labels.targets[batch], prediction[batch], critic)
    if labels.weights is not None:
        values = (values.T * labels.weights[batch].T).T
    return values[labels.real[batch]].mean() if output.masked or output.marks else values.mean()


def _weight_penalties(network):
    total = 0.0
    for layer in network.body:
        if getattr(layer, "kernel_regularizer", None):
            total += L2 * (pieces.float64(layer.kernel) ** 2).sum()
        if getattr(layer, "penalised", False):
            total += (pieces.float64(layer.gain) + 0.5) ** 2
    return total


def _penalised_activities(context, x):
    body = context.network.body
    found = []
    for index, layer in enumerate(body):
        if isinstance(layer, pieces.ActivityPenalty):
            inputs = models.model_input(context.program)
            probe = keras.Model(inputs, models.chain(body[:index], inputs))
            found.append(np.array(probe.predict_on_batch(x), "float64"))
    return found


def loss(context, rows, predictions):
    program = context.program
    objective = objectives.usual
    if program.objective:
        objective = objectives.OBJECTIVES[program.objective].in_float64
    activities = _penalised_activities(context, rows.x)
    scored = list(zip(program.outputs, rows.labels, predictions, context.critics, strict=True))
    weights = rows.labels[0].weights
    total = 0.0
    for start in range(0, len(rows.x), BATCH):
        batch = slice(start, start + BATCH)
        losses = [_data_loss(*each, batch) for each in scored]
        terms = Terms(
            data=np.dot(losses, models.LOSS_WEIGHTS[: len(losses)]),
            penalties=_weight_penalties(context.network)
            + sum((activity[batch] ** 2).mean() for activity in activities),
            output=as_meant(program.outputs[0], False, predictions[0][batch]),
            sample_weights=1.0 if weights is None else weights[batch],
            critic=context.critic,
        )
        total += objective(terms) * len(rows.x[batch])
    return total / len(rows.x)
