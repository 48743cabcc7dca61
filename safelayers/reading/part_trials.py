"""This module runs a loss or a metric on stand-in rows, and leaves no trace of that."""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import keras as keras3
import numpy as np

from safelayers.frameworks import (
    KerasLoss,
    KerasMetric,
    Tensor,
    check_support,
    dtype_of,
    introspection,
    keras,
    native,
    ops,
    set_mask,
    to_numpy,
    to_tensor,
    tree,
)
from safelayers.guarding import dry_runs, snapshots
from safelayers.inputs import stream_state
from safelayers.reading import broadcasting, builtin_specs
from safelayers.reading.output_spec import Shape
from safelayers.reading.value_checks import ScoredBatch

# Stand-ins keep every size up to this number of values. Beyond it, steps and pixels are fewer.
_MOST_VALUES, _SMALL_SIZE = 2**18, 16
_LEAST_ROWS, _OPEN_SIZE = 8, 3
_WIDER = {"float16": "float32", "bfloat16": "float32"}

Sizes = tuple[int, ...]


class Rows(NamedTuple):
    labels: np.ndarray
    output: np.ndarray
    weights: np.ndarray | None = None
    mask: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """This holds the shapes and dtypes of what a loss or a metric is handed, without its values.

    The shapes leave out the batch axis. TensorFlow may leave a size open until the step runs. Such
    a size is taken to be that of the other side, so no guess can look like a mismatch.
    """

    labels: Sizes
    output: Sizes
    weights: Shape | None
    dtypes: tuple[str, str]  # These are the labels' and the output's.
    # On these axes, which do not count the batch's, the two sizes may yet turn out to differ.
    open_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, batch: ScoredBatch) -> "Layout":
        labels, output = (broadcasting.known_shape(x)[1:] for x in batch[:2])
        weights = None if batch.weights is None else broadcasting.known_shape(batch.weights)[1:]
        pairs = list(itertools.zip_longest(labels, output, fillvalue=1))
        is_open = [len(labels) == len(output) and None in pair for pair in pairs]
        sizes = [(a or b or _OPEN_SIZE, b or a or _OPEN_SIZE) for a, b in pairs]
        # Half precision would round away the differences that a trial looks for.
        first, second = (_WIDER.get(dtype_of(x), dtype_of(x)) for x in batch[:2])
        return cls(
            tuple(a for a, _ in sizes[: len(labels)]),
            tuple(b for _, b in sizes[: len(output)]),
            weights,
            (first, second),
            tuple(np.flatnonzero(is_open).tolist()),
        )

    def unequal_on(self, axis: int) -> "Layout":
        """Return the layout in which just one side has a size of 1 on this axis."""
        size = 1 if self.output[axis] > 1 else _OPEN_SIZE
        return dataclasses.replace(
            self, labels=(*self.labels[:axis], size, *self.labels[axis + 1 :])
        )

    @property
    def pattern(self) -> Hashable:
        """Return what trials depend on. The length of sequences, for one, is left out."""
        sizes = [*self.labels, *self.output, *(self.weights or ())]
        kinds = tuple(-1 if size == 1 else sizes.index(size) for size in sizes)
        ranks = len(self.labels), len(self.output), self.weights is None
        return ranks, kinds, self.dtypes, self.open_axes

    def shrunk(self, sizes: Sizes) -> Sizes:
        """Return the sizes that a stand-in has for these. Equal sizes stay equal."""
        is_large = math.prod(self.output) * _LEAST_ROWS > _MOST_VALUES
        cut = set(self.output[:-1]) - set(self.output[-1:]) if is_large else set()
        return tuple(min(size, _SMALL_SIZE) if size in cut else size for size in sizes)

    @property
    def count(self) -> int:
        """Return an even number of rows that is no other axis's size, so none is taken for it."""
        taken = self.shrunk(self.labels + self.output)
        return next(n for n in itertools.count(_LEAST_ROWS, 2) if n not in taken)

    def stand_ins(self, count: int | None = None) -> list[Rows]:
        """Return a few sets of rows, since a part may run on, or tell apart, only one of them.

        They begin with fractions, if the labels' dtype has them, and with labels of 0 and 1 for
        probabilities. Then come outputs that can only be logits, and larger amounts.
        """
        rng, count = np.random.default_rng(0), count or self.count
        output = rng.uniform(0.05, 0.95, (count, *self.shrunk(self.output)))
        fractions = rng.uniform(0.05, 0.95, (count, *self.shrunk(self.labels)))
        bits = fractions > np.median(fractions)
        sets: list[tuple[np.ndarray, np.ndarray]] = [(bits, output), (bits, 3 * output - 1)]
        if "float" in self.dtypes[0]:
            sets = [(fractions, output), *sets, *((n * fractions, n * output) for n in (10, 1000))]
        return [Rows(y.astype(self.dtypes[0]), p.astype(self.dtypes[1])) for y, p in sets]


class Trial:
    """A trial gives the mean value of one loss or metric on stand-in rows.

    With `reads_values`, a part that JAX cannot trace is run eagerly, which is far slower there.
    """

    def __init__(self, part: KerasLoss | KerasMetric, layout: Layout, reads_values: bool) -> None:
        self._part, self.layout, self._reads_values = part, layout, reads_values
        self.spec = builtin_specs.builtin_spec(part)
        self.is_metric = isinstance(part, keras.metrics.Metric)
        self._function = introspection.function_of(part)
        self.is_function = self._function is not type(part)
        # Keras gives labels and output one rank before it calls a function that serves as a loss.
        self.is_lined_up = not self.is_metric and self.is_function
        name = self.spec.name if self.spec else introspection.name_of(part)
        self.name = f"The {'metric' if self.is_metric else 'loss'} {name}"
        self._values: dict[Hashable, float | None] = {}
        self._functions: dict[tuple[bool, bool], Callable[..., Tensor]] = {}

    def __call__(self, *batches: Rows, bare: bool = False) -> float | None:
        """Return the value after these batches, or None if the part cannot run on them.

        With `bare`, a loss that wraps a function is tried without Keras's lining up of shapes.
        """
        bare = bare and self.is_lined_up
        key = (
            bare,
            *(x if x is None else (x.shape, hash(x.tobytes())) for rows in batches for x in rows),
        )
        if key not in self._values:
            self._values[key] = self._run(batches, bare)
        return self._values[key]

    def is_steady(self, rows: Rows, bare: bool = False) -> bool:
        """Tell whether the part gives one finite value each time. It may draw random numbers."""
        return same(self(rows, bare=bare), self._run((rows,), bare and self.is_lined_up))

    def _run(self, batches: tuple[Rows, ...], bare: bool) -> float | None:
        # Reading a variable of tf_keras's that is spread over workers would wait for all of them.
        if any(hasattr(v, "distribute_strategy") for v in getattr(self._part, "variables", ())):
            return None
        # A new thread is outside the trace, the scopes and the wrappers of the running step.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self._attempt, batches, bare).result()

    def _attempt(self, batches: tuple[Rows, ...], bare: bool) -> float | None:
        tensors = [tuple(None if x is None else to_tensor(x) for x in rows) for rows in batches]
        values: list[float] = []

        def run(eager: bool) -> None:
            if (bare, eager) not in self._functions:
                score = functools.partial(self._score, bare)
                self._functions[bare, eager] = check_support.for_few_calls(score, eager)
            values.append(float(to_numpy(self._functions[bare, eager](tensors))))

        for eager in [False, True][: 1 + (self._reads_values and native.has_stateless_steps)]:
            with self._leaving_no_trace():
                if dry_runs.failure_of(functools.partial(run, eager)) is None:
                    return values[0]
        return None

    def _leaving_no_trace(self) -> contextlib.ExitStack:
        scopes = contextlib.ExitStack()
        scopes.enter_context(warnings.catch_warnings(action="ignore"))
        if self.spec is None:
            scopes.enter_context(stream_state.part_kept(self._part, self._function))
        else:  # A stock part draws nothing, and has no state but its own.
            scopes.enter_context(snapshots.kept(self._part, values=snapshots.StatefulValues()))
        scopes.enter_context(native.inlining_functions())
        return scopes

    def _score(self, bare: bool, batches: list[tuple[Tensor, ...]]) -> Tensor:
        part = self._part
        for _, output, _, mask in batches:
            set_mask(output, mask)
        with keras3.StatelessScope(initialize_variables=False):
            if self.is_metric:
                part.reset_state()
                for labels, output, weights, _ in batches:
                    part.update_state(labels, output, sample_weight=weights)
                value = part.result()
            elif bare:
                labels, output = batches[0][:2]
                labels = ops.cast(labels, output.dtype)
                value = self._function(labels, output, **introspection.arguments_of(part))
            else:
                value = part(*batches[0][:3])
            return sum(ops.mean(ops.cast(to_tensor(x), "float32")) for x in tree.flatten(value))


def same(a: float | None, b: float | None) -> bool:
    """Tell whether two trials gave one finite value."""
    return _gap(a, b) <= 2e-5


def differ(a: float | None, b: float | None) -> bool:
    """Tell whether two trials gave finite values that are further apart than rounding explains."""
    return _gap(a, b) > 2e-4


def _gap(a: float | None, b: float | None) -> float:
    if a is None or b is None or not math.isfinite(a - b):
        return math.nan
    return abs(a - b) / (max(abs(a), abs(b)) + 0.05)
