"""Labels and outputs of every task, head, rank, padding and weighting, and what they come to."""

import dataclasses
import itertools

import numpy as np

from safelayers.frameworks import set_mask, to_tensor
from tests.references import sigmoid, softmax
from tests.support import keras, ops

UNITS = {"sparse": 4, "categorical": 4, "two": 2, "many": 70, "binary": 1, "multilabel": 3}
IGNORED = 255


@dataclasses.dataclass
class Problem:
    kind: str
    head: str  # "logits", "activation" or "probabilities"
    positions: tuple[int, ...]
    padding: str | None
    weighting: str | None
    axis: int = -1

    def __str__(self):
        return "-".join(map(str, vars(self).values())).replace(" ", "")

    @property
    def task(self):
        return "sparse" if self.kind in ("two", "many") else self.kind

    @property
    def exclusive(self):
        return self.task in ("sparse", "categorical")

    @property
    def settings(self):
        return {
            "task": "multilabel" if self.task == "multilabel" else None,
            "from_logits": {"logits": True, "probabilities": False}.get(self.head),
            "ignore_class": IGNORED if self.padding == "ignore_class" else None,
            "axis": self.axis,
        }

    def draw(self, seed=0):
        return Drawn(self, np.random.default_rng(seed))


class Drawn:
    """`truth`, `p` and `w` are those of the real positions, with a row for each."""

    def __init__(self, problem, rng):
        self.problem, shape, units = problem, problem.positions, UNITS[problem.kind]
        if problem.exclusive:
            ids = rng.integers(units - (units > 2), size=shape)  # the last class is never true
            rows = np.eye(units)[ids]
        else:
            ids = rows = (rng.random((*shape, units)) < 0.35).astype("int64")
        self.logits = (rng.normal(size=rows.shape) + 1.5 * rows - 0.5).astype("float32")
        self.real = rng.random(shape) < 0.75 if problem.padding else np.ones(shape, bool)
        self.labels = (ids if problem.task == "sparse" else rows).copy()
        if problem.padding:
            self.labels[~self.real] = IGNORED
        sizes = {"samples": shape[:1], "positions": shape}.get(problem.weighting)
        self.weights = None if sizes is None else rng.uniform(0.1, 3, sizes).astype("float32")
        spread = np.ones(shape) if sizes is None else (np.ones(shape).T * self.weights.T).T
        if problem.padding == "weights":
            self.weights = (spread * self.real).astype("float32")
        self.rows, self.w = rows[self.real], spread[self.real]
        self.p = (softmax if problem.exclusive else sigmoid)(self.logits[self.real])
        self.truth = self.rows.argmax(-1) if problem.exclusive else self.rows
        if problem.task == "binary":
            self.truth = self.truth[:, 0]

    def arguments(self, rows=slice(None), logits=None):
        problem, axis = self.problem, self.problem.axis
        output = to_tensor(self.logits[rows]) if logits is None else logits
        output, labels = ops.moveaxis(output, -1, axis), self.labels[rows]
        if problem.task != "sparse":
            labels = np.moveaxis(labels, -1, axis)
        if problem.head != "logits":
            activations = keras.activations
            output = (
                activations.softmax(output, axis)
                if problem.exclusive
                else activations.sigmoid(output)
            )
        if problem.head == "probabilities":
            output = output * 1
        if problem.padding == "mask":
            set_mask(output, to_tensor(self.real[rows]))
        return labels, output, None if self.weights is None else self.weights[rows]


def _problems():
    """Each kind meets each padding and weighting; heads, ranks and axes come round in turn."""
    heads = itertools.cycle(["logits", "activation", "probabilities", "logits", "activation"])
    shapes = itertools.cycle([(60,), (6, 9), (6, 3, 4), (6, 6), (7, 8), (6, 2, 5), (50,)])
    paddings, weightings = [None, "mask", "ignore_class", "weights"], [None, "samples", "positions"]
    for index, (kind, *rest) in enumerate(itertools.product(UNITS, paddings, weightings)):
        if kind != "many" or index % 5 == 0:  # scikit-learn is slow on those
            yield Problem(kind, next(heads), next(shapes), *rest, 1 if index % 4 == 1 else -1)


PROBLEMS = list(_problems())
