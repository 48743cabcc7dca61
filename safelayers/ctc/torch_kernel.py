"""torch's own CTC kernel. Without XLA, a loop over the frames could not keep up with it."""

from safelayers.frameworks import FRAMEWORK, Tensor, Tensors, native

AVAILABLE = FRAMEWORK == "torch"

if AVAILABLE:
    import torch


def row_losses(logits: Tensor, real: Tensor, labels: Tensor, blank: int, never: float) -> Tensor:
    """The loss of each row of `labels`, which are padded with -1. `never` stands for log(0)."""
    if logits.is_meta:
        return logits.sum((1, 2))
    if (real[:, 1:] > real[:, :-1]).any():  # the kernel wants the real frames first
        order = torch.argsort(~real, dim=1, stable=True)
        logits = torch.take_along_dim(logits, order[..., None], 1)
    targets = labels.clamp(min=0), real.sum(1).tolist(), (labels >= 0).sum(1).tolist()

    def forward(logits: Tensor) -> tuple[Tensor, Tensors]:
        log_probs = logits.log_softmax(-1).clamp_(min=never).transpose(0, 1)
        loss, alpha = torch._ctc_loss(log_probs, *targets, blank)
        loss[loss > -never / 10] = torch.inf
        return loss.clamp(min=0), (log_probs, loss, alpha)

    def backward(upstream: Tensor, _: Tensor, log_probs: Tensor, *saved: Tensor) -> Tensor:
        # The kernel gives the gradient of the logits already, and 0 in the padded frames.
        gradient = torch.ops.aten._ctc_loss_backward(
            upstream, log_probs, *targets, *saved, blank, zero_infinity=True
        )
        return gradient.transpose(0, 1)

    return native.with_gradient(forward, backward, logits)
