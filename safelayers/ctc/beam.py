"""Prefix beam search over a whole batch, in tensors of fixed shape."""

from safelayers.ctc import hashes
from safelayers.ctc.lattice import NEVER
from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Tensor, Tensors, native, ops


def beam_search(log_probs: Tensor, real: Tensor, blank: int, width: int) -> tuple[Tensor, Tensor]:
    """The symbol that each frame adds to the best labelling, or -1, and its log-probability."""
    batch, _, classes = ops.shape(log_probs)
    is_blank = ops.arange(classes, dtype="int32") == blank
    log_probs = ops.where(log_probs > NEVER, log_probs, NEVER)
    # No prefix can have more heirs than the beam holds, and only its last symbol is out of order.
    tried = min(width + 1, classes - 1)
    top, top_ids = native.top_k(ops.where(is_blank, 2 * NEVER, log_probs), tried)
    entries = ops.arange(width, dtype="int32")

    def step(beam: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        # Each prefix's paths that end in a blank, and those that end in its last symbol.
        closed, running, last, own, parents = beam
        of_class, of_top, ids, is_real = frame
        total = _add(closed, running)
        alive = total > NEVER / 2

        # Prefixes that stay, joined by the paths of their parent if that is in the beam.
        related = hashes.same(parents[:, :, None], own[:, None]) & alive[:, None]
        parent = ops.max(ops.where(related, entries, -1), axis=2)
        adopted, parent = (parent >= 0) & (last != PAD) & alive, ops.maximum(parent, 0)
        inherited = ops.where(
            native.take(last, parent) == last,
            native.take(closed, parent),
            native.take(total, parent),
        )
        stay_running = _add(running, ops.where(adopted, inherited, NEVER))
        stay_running += native.take(of_class, ops.maximum(last, 0))
        stay_closed = total + of_class[:, blank, None]

        # Prefixes that grow by a symbol, unless the result is in the beam already.
        repeats = last[:, :, None] == ids[:, None]
        taken = native.add_at(ops.cast(repeats & adopted[..., None], "int32"), parent, width) > 0
        grown = ops.where(repeats, closed[..., None], total[..., None]) + of_top[:, None]
        grown = ops.reshape(ops.where(taken, NEVER, grown), (batch, width * tried))

        scores, chosen = native.top_k(
            ops.concatenate([_add(stay_closed, stay_running), grown], 1), width
        )
        grows, place = chosen >= width, ops.maximum(chosen - width, 0)
        source = ops.where(grows, place // tried, chosen)
        symbol = native.take(ids, place % tried)
        peak = ops.maximum(scores[:, :1], NEVER / 4)
        source_print = _take_prints(own, source)
        after = (
            ops.where(grows, NEVER, native.take(stay_closed, source) - peak),
            ops.where(grows, scores, native.take(stay_running, source)) - peak,
            ops.where(grows, symbol, native.take(last, source)),
            ops.where(grows[..., None], hashes.extend(source_print, symbol), source_print),
            ops.where(grows[..., None], source_print, _take_prints(parents, source)),
        )
        is_real = is_real[:, None]
        beam = tuple(
            ops.where(is_real if len(old.shape) == 2 else is_real[..., None], new, old)
            for new, old in zip(after, beam, strict=True)
        )
        return beam, (
            ops.where(is_real, peak, 0.0),
            ops.where(is_real, source, entries),
            ops.where(is_real & grows, symbol, PAD),
        )

    def step_back(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        source, symbol = (native.take(x, state[0]) for x in frame)
        return (source,), (symbol[:, 0],)

    nowhere = ops.full((batch, width), NEVER, log_probs.dtype)
    empty = ops.zeros((batch, width, 2), "int32")
    start = ops.where(entries == 0, 0.0, nowhere), nowhere, empty[..., 0] + PAD, empty, empty
    frames = [ops.swapaxes(x, 0, 1) for x in (log_probs, top, top_ids, real)]
    _, (peaks, *history) = native.scan(step, start, frames)
    _, (symbols,) = native.scan(step_back, (empty[:, 0, :1],), history, reverse=True)
    return ops.swapaxes(symbols, 0, 1), ops.sum(peaks, axis=(0, 2))


def _add(first: Tensor, second: Tensor) -> Tensor:
    return ops.maximum(first, second) + ops.log1p(ops.exp(-ops.abs(first - second)))


def _take_prints(prints: Tensor, indices: Tensor) -> Tensor:
    return ops.stack([native.take(prints[..., half], indices) for half in range(2)], axis=-1)
