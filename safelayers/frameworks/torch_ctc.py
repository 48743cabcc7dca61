"""This module computes the CTC loss on torch, where no compiler makes the lattice's loop fast.

It rests on the table of forward variables, `log alpha`, in float64: float32 loses 3e-3 of the
gradient over 800 frames. The backward variables are the same table for the reversed row. No length
is read from the device: padded frames become certain blanks, and an entry of the table depends on
no later label, so each row's result is looked up where its labels end.
"""

import functools
import math
from typing import Any

import torch

from safelayers.frameworks.config import Tensor, Tensors

_NEVER = -1e30  # This stands for log(0), but is finite, so that differences are numbers.
# On a CPU torch's kernel takes one state at a time. From this many, whole frames are faster.
_WIDE = 400


def halves(logits: Tensor, blank: int) -> tuple[Any, Any]:
    """Return the `forward` and `backward` functions of the loss, for `with_gradient`.

    They take the logits, the flags of the real frames, and the labels.
    """
    both_ways = logits.requires_grad and torch.is_grad_enabled()
    return functools.partial(_forward, blank=blank, both_ways=both_ways), _backward


def _forward(
    logits: Tensor, real: Tensor, labels: Tensor, blank: int, both_ways: bool
) -> tuple[Tensor, Tensors]:
    if logits.is_meta:
        return logits.sum((1, 2)), ()
    batch, frames, _ = logits.shape
    # Slot 0 holds the blank, and slot l the label l.
    columns = torch.nn.functional.pad(labels.long(), (1, 0), value=-1)
    empty = columns < 0
    length = (~empty).sum(1, keepdim=True)
    repeats = columns == columns.roll(1, 1)
    columns = columns.masked_fill_(empty, blank)[:, None].expand(-1, frames, -1)
    log_probs = logits.log_softmax(-1)
    emissions = log_probs.gather(2, columns)
    broken = (emissions[..., 0].isnan() & real).any(1, keepdim=True)
    certain_blank = torch.full_like(emissions[0, 0], _NEVER)
    certain_blank[:1].zero_()
    emissions = torch.where(real[..., None], emissions, certain_blank).nan_to_num_(0, 0, _NEVER)

    # Find each frame's row in a table of (T * ways * B, slots), with the real frames first.
    seen = real.cumsum(1)
    places = torch.where(real, seen - 1, _range(frames, real) - seen + seen[:, -1:])
    rows = 2 * batch if both_ways else batch
    ahead = (places * rows + _range(batch, real)[:, None]).view(-1)
    emissions = emissions if logits.is_mps else emissions.double()  # Apple's GPUs have no float64.
    table = emissions.new_empty((frames * rows, columns.shape[2]))
    table.index_copy_(0, ahead, emissions.flatten(0, 1))
    if both_ways:
        back = ahead + ((frames - 1 - 2 * places) * rows + batch).view(-1)
        mirror = (length + 1 - _range(columns.shape[2], real)).masked_fill_(empty, 0)
        repeats = torch.cat([repeats, repeats.roll(-1, 1).gather(1, mirror)])
        mirror = mirror[:, None].expand_as(columns)
        table.index_copy_(0, back, emissions.gather(2, mirror).flatten(0, 1))
    sweep = _by_frames if logits.is_cpu and repeats.numel() >= _WIDE else _by_kernel
    ends = sweep(table.view(frames, rows, -1), repeats)

    total = ends[:batch].gather(1, length)
    total = total.masked_fill_(total < _NEVER / 10, -math.inf).masked_fill_(broken, math.nan)
    loss = (0 - total).clamp_(min=0).view(-1).to(logits.dtype)
    if not both_ways:
        return loss, ()
    # The probability that a frame emits a label is alpha * beta / (emission * total).
    through = table.index_select(0, back).view(columns.shape).gather(2, mirror)
    through += table.index_select(0, ahead).view(columns.shape)
    through = through.sub_(total[..., None]).sub_(emissions).to(logits.dtype)
    # Below -80 the result is as good as 0, and `exp` is many times as slow.
    emitted = through.clamp_(-80, 0).exp_().mul_(~empty[:, None])
    emitted[..., 0] = 1 - emitted.sum(2)
    return loss, (log_probs, columns, emitted.neg_(), ~real | total.isinf())


def _backward(upstream: Tensor, *saved: Tensor) -> Tensor:
    """Return the gradient, which is each frame's softmax less what the alignments emit there."""
    log_probs, columns, less_emitted, unused = saved[-4:]
    gradient = log_probs.exp().scatter_add_(2, columns, less_emitted)
    return gradient.mul_(upstream.reshape(-1, 1, 1)).masked_fill_(unused[..., None], 0)


def _by_kernel(table: Tensor, repeats: Tensor) -> Tensor:
    """Turn emissions, `(T, B, slots)`, into each label's `log alpha`, in place.

    Return the log-probability of each row's first 0, 1, 2, ... labels.
    """
    frames, rows, slots = table.shape
    # A repeated label shares its class.
    targets = (_range(slots, table) * ~repeats).cummax(1)[0][:, 1:]
    # This function is private, but the public one does not return the table.
    _, alpha = torch._ctc_loss(table, targets.clamp(min=1), [frames] * rows, [slots - 1] * rows, 0)
    table[..., 0].fill_(_NEVER)
    table[..., 1:] = alpha[..., 1::2].transpose(0, 1)
    return torch.logaddexp(alpha[:, -1, ::2], table[-1])


def _by_frames(table: Tensor, repeats: Tensor) -> Tensor:
    """Do what `_by_kernel` does, by a loop over the frames.

    The rows lie end to end. Slot 0 has a probability of 0, so no path crosses into the next row.
    """
    of_blank = table[..., :1].clone()
    table[..., 0].fill_(_NEVER)
    blanks, arrived, ready, labels = table.new_full((4, repeats.numel()), _NEVER)
    blank_rows, arrived_rows = blanks.view(repeats.shape), arrived.view(repeats.shape)
    blank_rows[:, 0].zero_()
    ways_in, entry = (repeats.view(-1)[1:], blanks[:-1], arrived[:-1]), ready[1:]
    for of_labels, blank in zip(table.flatten(1).unbind(), of_blank.unbind(), strict=True):
        torch.logaddexp(blanks, labels, out=arrived)
        torch.where(*ways_in, out=entry)
        labels = of_labels.add_(torch.logaddexp(labels, ready))
        torch.add(arrived_rows, blank, out=blank_rows)
    return torch.logaddexp(blank_rows, table[-1])


def _range(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)
