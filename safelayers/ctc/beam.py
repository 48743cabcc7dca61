"""This module runs a prefix beam search over a whole batch, in tensors of fixed shape."""

from safelayers.ctc import hashes
from safelayers.ctc.lattice import NEVER
from safelayers.ctc.lexicon import Trie, code_bits
from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Tensor, Tensors, native, ops
from safelayers.reading import sequences


class AnySymbol:
    """With no lexicon, a prefix may grow by any of the frame's likeliest symbols."""

    def __init__(self, width: int, classes: int) -> None:
        # No prefix can have more heirs than the beam holds, and only its last symbol is out of
        # order.
        self.tried = min(width + 1, classes - 1)

    def frames(self, of_symbols: Tensor, real: Tensor) -> Tensors:
        """Return what `offer` needs to know of each frame."""
        return native.top_k(of_symbols, self.tried)

    def offer(self, node: Tensor, of_class: Tensor, frame: Tensors, *stays: Tensor) -> Tensors:
        """Return the symbols to try, their log-probabilities and edges, and what is left of
        `stays`.

        The first three are `(B, width, tried)`, or have 1 for the width if all prefixes agree.
        """
        top, ids = frame
        return ids[:, None], top[:, None], None, *stays

    def follow(self, edges: Tensor, place: Tensor, grows: Tensor, node: Tensor) -> Tensor:
        return node

    def ends(self, node: Tensor) -> Tensor:
        return node == 0


class InLexicon(AnySymbol):
    """With a lexicon, a prefix grows along the edges of a trie.

    Paths that cannot end a word in the frames left are dropped.

    So the beam cannot fill up with dead ends, and all that it holds after the last frame is whole.
    """

    def __init__(self, trie: Trie, tried: int) -> None:
        self.trie, self.tried, self.has_hubs = trie, tried, trie.hubs.shape[0] > 1

    def frames(self, of_symbols: Tensor, real: Tensor) -> Tensors:
        seen = ops.cumsum(ops.cast(real, "int32"), axis=1, dtype="int32")
        left = ops.minimum(seen[:, -1:] - seen, code_bits(of_symbols.shape[-1])[1] - 1)[..., None]
        return [left, native.top_k(of_symbols, self.tried - 1)[1]] if self.has_hubs else [left]

    def offer(self, node: Tensor, of_class: Tensor, frame: Tensors, *stays: Tensor) -> Tensors:
        trie, left = self.trie, frame[0]
        rows = ops.take(trie.nodes, node, axis=0)
        first, degree, hub = (rows[..., n, None] for n in range(3))
        slots = ops.arange(self.tried, dtype="int32")
        edges = ops.where(slots < degree, first + slots, 0)
        # Nodes with many edges try their quickest edge, and the frame's likeliest symbols.
        if self.has_hubs:
            likely = _look_up(trie.hubs, hub + frame[1][:, None])
            likely = ops.concatenate([first, ops.where(likely == first, 0, likely)], axis=2)
            edges = ops.where(hub > 0, likely, edges)
        codes, (bits, _) = _look_up(trie.codes, edges), code_bits(of_class.shape[-1])
        ids = codes & (2**bits - 1)
        of_ids = ops.reshape(native.take(of_class, _flat(ids)), ops.shape(ids))
        of_ids = ops.where(codes < (left[..., None] + 1) * 2**bits, of_ids, NEVER)
        stays = tuple(ops.where(rows[..., 3 + n] <= left, x, NEVER) for n, x in enumerate(stays))
        return ids, of_ids, edges, *stays

    def follow(self, edges: Tensor, place: Tensor, grows: Tensor, node: Tensor) -> Tensor:
        return ops.where(grows, _look_up(self.trie.targets, native.take(_flat(edges), place)), node)

    def ends(self, node: Tensor) -> Tensor:
        return ops.take(self.trie.nodes, node, axis=0)[..., 3] == 0


def beam_search(
    log_probs: Tensor, real: Tensor, blank: int, width: int, results: int, ways: AnySymbol
) -> tuple[Tensor, Tensor]:
    """Return the best labellings, as the symbol that each frame adds or -1, and their
    log-probabilities.

    They are `(B, results, T)` and `(B, results)`. A result that does not exist has -inf.
    """
    batch, _, classes = ops.shape(log_probs)
    is_blank = ops.arange(classes, dtype="int32") == blank
    log_probs = ops.where(log_probs > NEVER, log_probs, NEVER)
    entries, tried = ops.arange(width, dtype="int32"), ways.tried

    def step(beam: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        # These are each prefix's paths that end in a blank, and those that end in its last symbol.
        closed, running, last, own, parents, node = beam
        of_class, is_real, *about = frame
        total = _add(closed, running)
        alive = total > NEVER / 2

        # These prefixes stay, and are joined by the paths of their parent if that is in the beam.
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
        ids, of_ids, edges, stay_closed, stay_running = ways.offer(
            node, of_class, about, stay_closed, stay_running
        )

        # These prefixes grow by a symbol, unless the result is in the beam already.
        shared = edges is None
        from_parent = last[..., None] == (ids if shared else sequences.take(ids, parent))
        taken = native.add_at(ops.cast(from_parent & adopted[..., None], "int32"), parent, width)
        grown = ops.where(last[..., None] == ids, closed[..., None], total[..., None]) + of_ids
        grown = _flat(ops.where(taken > 0, NEVER, grown))

        scores, chosen = native.top_k(
            ops.concatenate([_add(stay_closed, stay_running), grown], 1), width
        )
        grows, place = chosen >= width, ops.maximum(chosen - width, 0)
        source = ops.where(grows, place // tried, chosen)
        symbol = native.take(_flat(ids), place % tried if shared else place)
        # With `scores[:, :1]`, XLA would merge the slices, lose sight of `top_k`, and sort them
        # all.
        peak = ops.maximum(native.row_max(scores), NEVER / 4)
        source_print = _take_prints(own, source)
        after = (
            ops.where(grows, NEVER, native.take(stay_closed, source) - peak),
            ops.where(grows, scores, native.take(stay_running, source)) - peak,
            ops.where(grows, symbol, native.take(last, source)),
            ops.where(grows[..., None], hashes.extend(source_print, symbol), source_print),
            ops.where(grows[..., None], source_print, _take_prints(parents, source)),
            node if shared else ways.follow(edges, place, grows, native.take(node, source)),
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
        return (source,), (symbol,)

    nowhere = ops.full((batch, width), NEVER, log_probs.dtype)
    empty = ops.zeros((batch, width, 2), "int32")
    zeros = empty[..., 0]
    start = ops.where(entries == 0, 0.0, nowhere), nowhere, zeros + PAD, empty, empty, zeros
    about = ways.frames(ops.where(is_blank, 2 * NEVER, log_probs), real)
    frames = [ops.swapaxes(x, 0, 1) for x in (log_probs, real, *about)]
    (closed, running, *_, node), (peaks, *history) = native.scan(step, start, frames)
    _, (symbols,) = native.scan(step_back, ((zeros + entries)[:, :results],), history, reverse=True)
    scores = _add(closed, running) + ops.sum(peaks, axis=0)
    scores = ops.where((scores > NEVER / 10) & ways.ends(node), scores, float("-inf"))
    return ops.transpose(symbols, (1, 2, 0)), scores[:, :results]


def _add(first: Tensor, second: Tensor) -> Tensor:
    return ops.maximum(first, second) + ops.log1p(ops.exp(-ops.abs(first - second)))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (ops.shape(x)[0], x.shape[1] * x.shape[2]))


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return ops.reshape(native.take(table, ops.reshape(indices, (-1,))), ops.shape(indices))


def _take_prints(prints: Tensor, indices: Tensor) -> Tensor:
    return ops.stack([native.take(prints[..., half], indices) for half in range(2)], axis=-1)
