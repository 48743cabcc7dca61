"""The rows that a program trains and is tested on."""

import dataclasses

import numpy as np

from tests.differential import regression
from tests.differential.bodies import SOURCES, STEPS, TOKENS
from tests.differential.tasks import CLASSES, IGNORED, TASKS

POSITIONS = {"vector": (), "steps": (STEPS,), "image": (STEPS, STEPS)}


@dataclasses.dataclass
class Labels:
    given: np.ndarray  # as the program passes them
    targets: np.ndarray  # a row of floats a position; for CTC, the ids
    real: np.ndarray
    weights: np.ndarray | None


@dataclasses.dataclass
class Rows:
    x: np.ndarray
    labels: list[Labels]


def draw(program, rows):
    rng = np.random.default_rng([program.seed, rows])
    source = SOURCES[program.source]
    shape = (rows, *source.shape)
    x = rng.integers(1, TOKENS, shape) if program.source == "tokens" else rng.normal(size=shape)
    real_steps = np.arange(STEPS) < rng.integers(2, STEPS + 1, (rows, 1))
    if program.padding == "leading":
        real_steps = real_steps[:, ::-1]
    if program.padding:
        x[~real_steps] = 0
    labels = [_labels(output, real_steps, rng) for output in program.outputs]
    return Rows(x.astype(source.dtype), labels)


def _labels(output, real_steps, rng):
    rows = len(real_steps)
    shape = (rows,) if output.task == "ctc" else (rows, *POSITIONS[output.kind])
    real = np.ones(shape, bool)
    if output.padded:
        real = real_steps
    elif output.marks:
        real = rng.random(shape) < 0.7
        real[::2] = True  # so that every batch has something to score
    targets, given = _targets(output, shape, rng)
    if output.recipe == "noise":
        targets = targets + 0.05 * rng.random(targets.shape)
    elif output.recipe == "rewards":
        targets = targets * rng.normal(size=(*shape, 1))
    if output.recipe or output.task == "one_target":
        given = targets.reshape(shape) if targets.shape[-1] == 1 else targets.copy()
    if output.marks:
        given[~real] = IGNORED if output.marks == "ignore_class" else 0
    if output.label_form == "column":
        given = given[..., None]
    weights = None
    if output.weights:
        # Stock Keras lines weights up from the last axis, so a sample's has an axis of 1 for each.
        size = shape if output.weights == "positions" else (rows, *[1] * len(shape[1:]))
        weights = rng.choice(np.array([0, 0.5, 1, 1.5, 2], "float32"), size)
        weights[::2] += 0.25
        if output.padded and not (output.masked or output.marks):
            # Only the weights hide this padding, and a weight of 0 stays in the count.
            weights *= real
    return Labels(given.astype(output.label_dtype), targets, real, weights)


def _targets(output, shape, rng):
    units, soft = TASKS[output.task].units, output.label_form == "soft"
    if output.task == "ctc":
        ids = rng.integers(1, CLASSES, (*shape, 3))
        ids[np.arange(3) >= rng.integers(1, 4, (*shape, 1))] = 0
        return ids, ids.copy()
    if output.task in ("sparse", "binary"):
        ids = rng.integers(max(units, 2), size=shape)
        return (np.eye(units)[ids] if units > 1 else 1.0 * ids[..., None]), ids
    if output.task == "categorical":
        one_hot = np.eye(units)[rng.integers(units, size=shape)]
        targets = rng.dirichlet(np.ones(units), shape) if soft else one_hot
    elif output.task == "multilabel":
        targets = rng.random((*shape, units))
        targets = targets if soft else targets.round()
    else:
        targets = rng.normal(size=(*shape, 1 if regression.has_one_target(output) else units))
    return targets, targets.copy()
