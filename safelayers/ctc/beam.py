"""This module runs a prefix beam search over a whole batch, in tensors of fixed shape."""

from safelayers.ctc import hashes
from safelayers.ctc.lattice import NEVER
from safelayers.ctc.lexicon import Trie, code_bits
from safelayers.ctc.transcripts import PAD
from safelayers.ctc.unrolling import rounded_up, unrolled_scan
from safelayers.frameworks import Tensor, Tensors, native, ops
from safelayers.reading import sequences

# These are the columns of a prefix's marks: its last symbol, its node in the lexicon, and the two
# halves each of its own fingerprint and of its parent's.
_LAST, _NODE, _OWN, _PARENT, _MARKS = 0, 1, slice(2, 4), slice(4, 6), 6
# A frame's history has, for each new prefix, its entry in the old beam, the symbol that it has
# gained, and what has been taken from all log-probabilities to keep them near 0.
_SOURCE, _SYMBOL, _PEAK = range(3)
# Up to this width, a GPU compares every pair of prefixes for each symbol, to spare a scatter.
_NARROW = 32
_UNROLL = 8


class AnySymbol:
    """With no lexicon, a prefix may grow by any of the frame's likeliest symbols."""

    separator: int | None = None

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

    def follow(self, edges: Tensor, place: Tensor, node: Tensor) -> Tensor:
        """Return the node of each prefix that grows by the offer at `place`."""
        return node

    def ends(self, node: Tensor) -> Tensor:
        return node == 0


class InLexicon(AnySymbol):
    """With a lexicon, a prefix grows along the edges of a trie.

    Paths that cannot end a word in the frames left are dropped.

    So the beam cannot fill up with dead ends, and all that it holds after the last frame is whole.
    """

    def __init__(self, trie: Trie, tried: int, separator: int | None) -> None:
        self.separator = separator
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

    def follow(self, edges: Tensor, place: Tensor, node: Tensor) -> Tensor:
        return _look_up(self.trie.targets, native.take(_flat(edges), place))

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
        # The beam is packed into two tensors, since a GPU launches a kernel for each that changes.
        masses, marks = beam
        # These are each prefix's paths that end in a blank, and those that end in its last symbol.
        closed, running = masses[..., 0], masses[..., 1]
        last, node = marks[..., _LAST], marks[..., _NODE]
        of_class, is_real, *about = frame
        total = _add(closed, running)
        alive = total > NEVER / 2

        # These prefixes stay, and are joined by the paths of their parent if that is in the beam.
        parent, adopted = _parents(marks, alive)
        inherited = ops.where(
            native.take(last, parent) == last,
            native.take(closed, parent),
            native.take(total, parent),
        )
        repeated = ops.maximum(last, 0)
        if ways.separator is not None:
            # Before a word, any path may emit one more separator, and its prefix stays the same.
            before_word = (last == PAD) | (last == ways.separator)
            running = ops.where(before_word, total, running)
            repeated = ops.where(before_word, ways.separator, last)
        stay_running = _add(running, ops.where(adopted, inherited, NEVER))
        stay_running += native.take(of_class, repeated)
        stay_closed = total + of_class[:, blank, None]
        ids, of_ids, edges, stay_closed, stay_running = ways.offer(
            node, of_class, about, stay_closed, stay_running
        )

        # These prefixes grow by a symbol, unless the result is in the beam already.
        shared = edges is None
        compare = _taken_by_comparing if width <= _NARROW else _taken_by_scatter
        taken = native.by_platform(_taken_by_scatter, compare, ids, last, parent, adopted)
        grown = ops.where(last[..., None] == ids, closed[..., None], total[..., None]) + of_ids
        grown = _flat(ops.where(taken, NEVER, grown))

        scores, chosen = native.top_k(
            ops.concatenate([_add(stay_closed, stay_running), grown], 1), width
        )
        grows, place = chosen >= width, ops.maximum(chosen - width, 0)
        source = ops.where(grows, place // tried, chosen)
        symbol = native.take(_flat(ids), place % tried if shared else place)
        # With `scores[:, :1]`, XLA would merge the slices, lose sight of `top_k`, and sort them
        # all.
        peak = ops.maximum(native.row_max(scores), NEVER / 4)
        new_masses = [
            ops.where(grows, NEVER, native.take(stay_closed, source) - peak),
            ops.where(grows, scores, native.take(stay_running, source)) - peak,
        ]
        kept = [native.take(marks[..., n], source) for n in range(_MARKS)]
        extended = hashes.extend(ops.stack(kept[_OWN], axis=-1), symbol)
        next_node = ways.follow(edges, place, kept[_NODE])
        if_grown = [symbol, next_node, extended[..., 0], extended[..., 1], *kept[_OWN]]
        new_marks = [ops.where(grows, *pair) for pair in zip(if_grown, kept, strict=True)]

        is_real = is_real[:, None]
        record = [
            ops.where(is_real, source, entries),
            ops.where(is_real & grows, symbol, PAD),
            ops.where(is_real, peak, ops.zeros_like(scores)),
        ]
        beam = tuple(
            ops.where(is_real[..., None], ops.stack(new, axis=-1), old)
            for new, old in ((new_masses, masses), (new_marks, marks))
        )
        return beam, [ops.stack([ops.cast(x, scores.dtype) for x in record], axis=-1)]

    nowhere = ops.full((batch, width), NEVER, log_probs.dtype)
    zeros = ops.zeros((batch, width), "int32")
    start = (
        ops.stack([ops.where(entries == 0, 0.0, nowhere), nowhere], axis=-1),
        ops.stack([zeros + PAD, *[zeros] * (_MARKS - 1)], axis=-1),
    )
    about = ways.frames(ops.where(is_blank, 2 * NEVER, log_probs), real)
    frames = [ops.swapaxes(x, 0, 1) for x in (log_probs, real, *about)]
    (masses, marks), (history,) = native.scan(step, start, frames)
    scores, best = _add(masses[..., 0], masses[..., 1]), zeros + entries
    scores = ops.where(ways.ends(marks[..., _NODE]), scores, NEVER)
    if ways.separator is not None:
        scores, best = native.top_k(_without_last_separator(scores, marks, ways.separator), results)
    scores = scores[:, :results] + ops.sum(history[:, :, :1, _PEAK], axis=0)
    scores = ops.where(scores > NEVER / 10, scores, float("-inf"))
    return _traced_back(history, best[:, :results]), scores


def _parents(marks: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry of each prefix less its last symbol, and whether the beam holds that."""
    entries = ops.arange(marks.shape[1], dtype="int32")
    related = hashes.same(marks[:, :, None, _PARENT], marks[:, None, :, _OWN]) & alive[:, None]
    parent = ops.max(ops.where(related, entries, -1), axis=2)
    return ops.maximum(parent, 0), (parent >= 0) & (marks[..., _LAST] != PAD) & alive


def _without_last_separator(scores: Tensor, marks: Tensor, separator: int) -> Tensor:
    """Give each prefix that ends in a separator the paths of its parent, which reads the same."""
    parent, adopted = _parents(marks, scores > NEVER / 2)
    merges = adopted & (marks[..., _LAST] == separator)
    is_merged = native.add_at(ops.cast(merges, "int32"), parent, scores.shape[1]) > 0
    scores = ops.where(merges, _add(scores, native.take(scores, parent)), scores)
    return ops.where(is_merged, NEVER, scores)


def _taken_by_scatter(ids: Tensor, last: Tensor, parent: Tensor, adopted: Tensor) -> Tensor:
    """Flag each prefix's offers, `(B, width, tried)`, that would give a prefix of the beam."""
    of_parent = ids if ids.shape[1] == 1 else sequences.take(ids, parent)
    children = ops.cast((last[..., None] == of_parent) & adopted[..., None], "int32")
    return native.add_at(children, parent, last.shape[1]) > 0


def _taken_by_comparing(ids: Tensor, last: Tensor, parent: Tensor, adopted: Tensor) -> Tensor:
    """Do as `_taken_by_scatter` does, with `width` times the work but no kernel of its own."""
    entries = ops.arange(last.shape[1], dtype="int32")
    is_child = (parent[:, None] == entries[:, None]) & adopted[:, None]
    return ops.any(is_child[:, :, None] & (ids[..., None] == last[:, None, None]), axis=-1)


def _traced_back(history: Tensor, ends: Tensor) -> Tensor:
    """Return the symbols that the frames added to these entries of the last beam, `(B, n, T)`."""

    def step_back(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        source, symbol = (native.take(x, state[0]) for x in frame)
        return (source,), (symbol,)

    # The first frame is repeated to fill the last trip up. What that gives is not used.
    frames = ops.shape(history)[0]
    rounded = ops.arange(0, rounded_up(frames, _UNROLL), 1, dtype="int32")
    backwards = ops.take(history, ops.maximum(frames - 1 - rounded, 0), axis=0)
    columns = [ops.cast(backwards[..., n], "int32") for n in (_SOURCE, _SYMBOL)]
    _, (symbols,) = unrolled_scan(step_back, (ends,), columns, _UNROLL)
    forwards = frames - 1 - ops.arange(0, frames, 1, dtype="int32")
    return ops.transpose(ops.take(symbols, forwards, axis=0), (1, 2, 0))


def _add(first: Tensor, second: Tensor) -> Tensor:
    return ops.maximum(first, second) + ops.log1p(ops.exp(-ops.abs(first - second)))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (ops.shape(x)[0], x.shape[1] * x.shape[2]))


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return ops.reshape(native.take(table, ops.reshape(indices, (-1,))), ops.shape(indices))
