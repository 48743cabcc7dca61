"""This module runs the CTC lattice in blocks of K frames, so that a GPU launches few kernels.

The plain lattice takes T steps each way. This one takes about 3 K + 2 T / K in all:

1. In all blocks at once, find the probability of going from each state to each other (K steps).
2. Carry the state from block to block (T / K steps), which gives the loss.
3. Pour the mass back from block to block (T / K steps).
4. In all blocks at once, run the plain forward and backward pass between those ends (2 K steps).

In K frames a path moves on by at most 2 K states. So step 1 needs no copy of the lattice for each
first state, but only 2 K + 1 copies: copy `r` starts from all the states `r`, `r + 2 K + 1`, and so
on, whose paths never meet. That is still 2 K + 1 times the arithmetic, which would not suit a CPU.
"""

from safelayers.ctc.lattice import ALL_PATHS, NEVER, Lattice, Paths, log_probability
from safelayers.ctc.unrolling import rounded_up, unrolled_scan
from safelayers.frameworks import Tensor, Tensors, native, ops

_UNROLL = 2  # More would save few launches, and take longer to compile.


def block_size(frames: object) -> int:
    """Return a power of 2 near the root of the number of frames, which may be unknown."""
    if not isinstance(frames, int):
        return 16
    return next((size for size in (4, 8, 16) if frames < 3 * size * size), 32)


class BlockedLattice(Lattice):
    """Between blocks, the blank and the label of slot `l` are the states `2 l` and `2 l + 1`."""

    transposes_wide_batches = False

    def forward(
        self, logits: Tensor, largest: Tensor, norm: Tensor, real: Tensor, blank: int, paths: Paths
    ) -> tuple[Tensor, Tensors]:
        of_labels, of_blank, *rest = self.frames(logits, largest, norm, real, blank)
        closed = rest[-1]
        of_blank = log_probability(of_blank, *rest)
        of_labels = ops.where(self.empty, NEVER, log_probability(of_labels, *rest))
        # Precision is best near 0, so that is where each frame's likeliest emission is kept.
        best = ops.maximum(native.row_max(of_labels), of_blank)
        of_labels = ops.where(self.empty, NEVER, of_labels - best)
        size = block_size(logits.shape[1])
        frames = [
            _in_blocks(x, size, skipped)
            for x, skipped in ((of_blank - best, 0.0), (of_labels, 0.0), (closed, NEVER))
        ]
        transitions = self._transitions(frames, size)

        def carry(state: Tensors, block: Tensors) -> tuple[Tensors, Tensors]:
            terms = _terms(state[0], block[0])
            top = ops.stop_gradient(native.row_max(terms))
            after = top[..., 0] + ops.log(ops.sum(ops.exp(terms - top), axis=-1))
            return (after - native.row_max(state[0]),), state

        start = _interleaved(self.start(logits.dtype))
        (last,), (firsts,) = unrolled_scan(carry, (start,), [transitions], _UNROLL)
        offset = ops.sum(best, axis=(0, 2)) + ops.sum(native.row_max(firsts), axis=(0, 2))
        total, last_lean = self.total(_parted(last), offset, norm, real, paths)
        return total, (real, transitions, firsts, last_lean, *frames)

    def backward(self, saved: Tensors) -> Tensor:
        real, transitions, firsts, last_lean, *frames = saved
        repeats = ops.cast(self.repeats, last_lean.dtype)
        _, batch, states, copies = ops.shape(transitions)
        # Of the mass in a block's last state, this share comes through each copy.
        shares = ops.softmax(_terms(firsts, transitions), axis=-1)
        own = ops.arange(0, states, 1, dtype="int32")[:, None]
        reached = own + ops.arange(copies, dtype="int32")
        is_inside, reached = reached < states, ops.minimum(reached, states - 1)

        def carry(mass: Tensors, block: Tensors) -> tuple[Tensors, Tensors]:
            by_copy = ops.reshape(block[0] * mass[0][..., None], (batch, states * copies))
            poured = ops.take(by_copy, reached * copies + own % copies, axis=1)
            return (ops.sum(ops.where(is_inside, poured, 0.0), axis=-1),), mass

        def step_forward(state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
            state, leans = self._advanced(state, frame)
            return state, [ops.stack(leans)]

        def step_back(mass: Tensors, leans: Tensors) -> tuple[Tensors, Tensors]:
            return self.poured(mass, (leans[0][0], leans[0][1]), repeats), mass[1:]

        end = _interleaved(self.final_mass(last_lean))
        _, (lasts,) = unrolled_scan(carry, (end,), [shares], _UNROLL, reverse=True)
        _, leans = unrolled_scan(step_forward, _parted(firsts), frames, _UNROLL)
        _, (emitted,) = unrolled_scan(step_back, _parted(lasts), leans, _UNROLL, reverse=True)
        return _in_frames(emitted, ops.shape(real)[1])

    def _advanced(self, state: Tensors, frame: Tensors) -> tuple[Tensors, Tensors]:
        of_blank, of_labels, closed = frame
        (arrived, ready), leans = self.joined(state, closed, ALL_PATHS)
        return (arrived + of_blank, ready + of_labels), leans

    def _transitions(self, frames: Tensors, size: int) -> Tensor:
        """Return the log-probability of each copy's paths, `(blocks, B, states, copies)`."""
        slots, of_labels = self.labels.shape[1], frames[1]
        copies = min(2 * size + 1, 2 * slots) if isinstance(slots, int) else 2 * size + 1
        copy = ops.arange(copies, dtype="int32")[:, None, None, None]
        blanks = 2 * ops.arange(0, ops.shape(self.labels)[1], 1, dtype="int32")
        zeros = ops.zeros_like(of_labels[0])
        start = tuple(ops.where(x % copies == copy, zeros, NEVER) for x in (blanks, blanks + 1))
        # This loop is not unrolled, since its second step would need memory of its own.
        end, _ = native.scan(lambda *x: (self._advanced(*x)[0], ()), start, frames)
        return ops.moveaxis(_interleaved(end), 0, -1)


def _terms(state: Tensor, transitions: Tensor) -> Tensor:
    """Add to each copy's paths the log-probability of the state in which they begin."""
    copies = transitions.shape[-1]
    own = ops.arange(0, ops.shape(state)[-1], 1, dtype="int32")[:, None]
    sources = ops.maximum(own - (own - ops.arange(copies, dtype="int32")) % copies, 0)
    return transitions + ops.take(state, sources, axis=-1)


def _interleaved(state: Tensors) -> Tensor:
    *others, slots = ops.shape(state[0])
    return ops.reshape(ops.stack(state, axis=-1), (*others, 2 * slots))


def _parted(states: Tensor) -> Tensors:
    return states[..., 0::2], states[..., 1::2]


def _in_blocks(x: Tensor, size: int, skipped: float) -> Tensor:
    """Turn `(T, ...)` into `(size, blocks, ...)`, and fill the last blocks up with `skipped`."""
    frames = ops.shape(x)[0]
    blocks = ops.arange(0, rounded_up(frames, size * _UNROLL) // size, 1, dtype="int32")
    index = size * blocks + ops.arange(size, dtype="int32")[:, None]
    taken = ops.take(x, ops.minimum(index, frames - 1), axis=0)
    return ops.where((index < frames)[..., None, None], taken, skipped)


def _in_frames(x: Tensor, frames: Tensor) -> Tensor:
    size, blocks, *rest = ops.shape(x)
    index = ops.arange(0, frames, 1, dtype="int32")
    flat = ops.reshape(x, (size * blocks, *rest))
    return ops.take(flat, index % size * blocks + index // size, axis=0)
