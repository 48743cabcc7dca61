"""The crossentropies of logits, as plain functions. Classes lie along the last axis."""

from safelayers.backend import Tensor, ops


def _log_probabilities(logits: Tensor, scored: Tensor) -> Tensor:
    # Replacing the logits, not the result, keeps a NaN in padding out of the gradient.
    return ops.log_softmax(ops.where(scored[..., None], logits, 0.0), -1)


def sparse(logits: Tensor, ids: Tensor, scored: Tensor, smoothing: float) -> Tensor:
    """`-(1 - s) log p[id] - s mean(log p)`, with no one-hot tensor."""
    log_p = _log_probabilities(logits, scored)
    loss = -ops.take_along_axis(log_p, ids[..., None], -1)[..., 0]
    return (1 - smoothing) * loss - smoothing * ops.mean(log_p, -1) if smoothing else loss


def categorical(logits: Tensor, mass: Tensor, scored: Tensor, smoothing: float) -> Tensor:
    """The sum over classes of `mass` times that class's `sparse` loss."""
    log_p = _log_probabilities(logits, scored)
    loss = -ops.sum(mass * ops.where(mass > 0, log_p, 0.0), -1)  # a logit may be -inf
    if not smoothing:
        return loss
    return (1 - smoothing) * loss - smoothing * ops.sum(mass, -1) * ops.mean(log_p, -1)


def binary(logits: Tensor, yes: Tensor, no: Tensor, scored: Tensor, smoothing: float) -> Tensor:
    """`-yes log p - no log(1 - p)`, after each has given `s / 2` of itself to the other."""
    logits = ops.where(scored, logits, 0.0)
    moved = smoothing / 2 * (yes - no)
    return (yes - moved) * ops.softplus(-logits) + (no + moved) * ops.softplus(logits)
