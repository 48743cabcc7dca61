"""CTC by brute force and by the textbook recursion, in float64 NumPy."""

import collections
import itertools

import numpy as np

from safelayers.frameworks import set_mask, to_numpy, to_tensor


def peak(path, classes):
    return 5.0 * np.eye(classes, dtype="float32")[[path]]


def masked(logits, mask):
    logits = to_tensor(logits)
    set_mask(logits, to_tensor(mask))
    return logits


def rows(labels):
    return [tuple(row[row >= 0]) for row in to_numpy(labels)]


def log_softmax(logits):
    logits = np.asarray(logits, "float64")
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def collapse(path, blank=0):
    return tuple(int(symbol) for symbol, _ in itertools.groupby(path) if symbol != blank)


def all_paths(logits, blank=0):
    """`{labelling: [(log-probability, path), ...]}` for `(T, C)` logits."""
    log_probs, found = log_softmax(logits), collections.defaultdict(list)
    frames, classes = log_probs.shape
    for path in itertools.product(range(classes), repeat=frames):
        found[collapse(path, blank)].append((log_probs[range(frames), path].sum(), path))
    return found


def total(paths):
    return np.logaddexp.reduce([score for score, _ in paths])


def alpha_beta(label, logits, blank=0):
    """The loss of one sample, and its gradient."""
    log_probs = log_softmax(logits)
    states = np.full(2 * len(label) + 1, blank)
    states[1::2] = label

    def sweep(states, log_probs):
        jumps = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
        now, rows = np.where(np.arange(len(states)) < 2, 0.0, -np.inf), []
        for frame in log_probs:
            rows.append(now)
            old = np.r_[-np.inf, -np.inf, now + frame[states]]
            now = np.logaddexp(np.logaddexp(old[2:], old[1:-1]), np.where(jumps, old[:-2], -np.inf))
        return np.array(rows)

    through = sweep(states, log_probs) + sweep(states[::-1], log_probs[::-1])[::-1, ::-1]
    through += log_probs[:, states]
    likelihood = np.logaddexp.reduce(through[0])
    gradient = np.exp(log_probs)
    np.subtract.at(gradient.T, states, np.exp(through - likelihood).T)
    return -likelihood, gradient


def batch_alpha_beta(labels, logits, real, blank=0):
    losses, gradient = np.zeros(len(labels)), np.zeros(logits.shape)
    for row, (label, keep) in enumerate(zip(labels, real, strict=True)):
        losses[row], gradient[row, keep] = alpha_beta(label[label >= 0], logits[row, keep], blank)
    return losses, gradient


def random_batch(batch, frames, classes, width, scale=1.0, seed=0):
    """Labels, logits and the mask of real frames, with rows of differing lengths."""
    rng = np.random.default_rng(seed)
    logits = (scale * rng.normal(size=(batch, frames, classes))).astype("float32")
    labels = rng.integers(1, classes, (batch, width)).astype("int32")
    labels[np.arange(width) >= np.linspace(width, width // 2, batch)[:, None]] = -1
    return labels, logits, np.arange(frames) < np.linspace(frames, 0.7 * frames, batch)[:, None]


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def tidy(label, separator):
    """A labelling without the separators that are free: at either end, and doubled."""
    runs = itertools.groupby(label, lambda symbol: symbol == separator)
    words = [(separator, *run) for is_separator, run in runs if not is_separator]
    return tuple(itertools.chain(*words))[1:]


def tidy_paths(logits, separator, blank=0):
    """`all_paths`, where labellings that differ in free separators are one."""
    found = collections.defaultdict(list)
    for label, paths in all_paths(logits, blank).items():
        found[tidy(label, separator)] += paths
    return found


def viterbi(label, logits, blank=0):
    """The log-probability and the classes of the best path, from the whole textbook table."""
    log_probs = log_softmax(logits)
    states = np.full(2 * len(label) + 1, blank)
    states[1::2] = label
    jumps = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    now, moves = np.where(np.arange(len(states)) < 2, log_probs[0, states], -np.inf), []
    for frame in log_probs[1:]:
        old = np.r_[-np.inf, -np.inf, now]
        ways = np.stack([old[2:], old[1:-1], np.where(jumps, old[:-2], -np.inf)])
        moves.append(ways.argmax(0).astype("int8"))
        now = ways.max(0) + frame[states]
    visited = [len(states) - 1 - int(now[::-1][:2].argmax())]
    for move in reversed(moves):
        visited.append(visited[-1] - int(move[visited[-1]]))
    return now[visited[0]], states[visited[::-1]]
