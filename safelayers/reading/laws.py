"""Any loss or metric, stock or not, is tried against these laws on a few stand-in rows.

- Labels and predictions are not broadcast against each other.
- A row of weight 0 changes nothing.
- The padding of a `pipeline` is not scored.
- A metric on two halves equals the metric on the whole. Only `check` asks this.

A part is refused only on proof. One that cannot run on the stand-ins, or whose value there is
random or not finite, is taken as it is.
"""

import functools
import math

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLoss, KerasMetric, Tensor, ops
from safelayers.guarding import context, dry_runs, faults
from safelayers.reading import broadcast_law, broadcasting, labels
from safelayers.reading.broadcast_law import Broadcast
from safelayers.reading.builtin_specs import BuiltinSpec, Takes
from safelayers.reading.part_trials import Layout, Rows, Trial, differ, same
from safelayers.reading.value_checks import ScoredBatch


class Laws:
    """This holds what trials show of one part, for batches of one layout. Each is made once."""

    def __init__(self, part: KerasLoss | KerasMetric, layout: Layout, reads_values: bool) -> None:
        self._trial, self._layout = Trial(part, layout, reads_values), layout

    def enforce(self, batch: ScoredBatch) -> ScoredBatch:
        """Refuse a batch that the part would score wrongly. Return the batch to hand to it."""
        if not self._layout.labels or not self._layout.output:
            return batch
        if not faults.is_allowed("broadcast") and (kind := self._broadcast) is not None:
            shapes = map(broadcasting.known_shape, batch[:2])
            message = broadcast_law.describe(self._trial, kind, *shapes)
            if kind is Broadcast.ROWS:
                _refuse_several_rows(batch, message, "broadcast")
            else:
                faults.refuse(message, "broadcast")
        if self._layout.weights:
            batch = self._with_sound_weights(batch)
        if context.current().has_padded_labels and self._scores_padding:
            can_hide = any(x is not None for x in batch[2:4]) and self._can_leave_out_steps
            spec = self._trial.spec or BuiltinSpec()
            counted = batch.counted(batch.labels, spec) if can_hide else True
            labels.report_padding(self._trial.name, batch.labels, counted)
        return batch

    @functools.cached_property
    def _broadcast(self) -> Broadcast | None:
        return broadcast_law.find(self._trial)

    # Sample weights

    def _with_sound_weights(self, batch: ScoredBatch) -> ScoredBatch:
        weights: Tensor = batch.weights
        if (rank := self._fitting_weight_rank) is not None:
            message = self._describe_weight_shape(batch, rank)
            if math.prod(self._weight_sizes) > 1:
                raise SafeLayersError(message, "weight_shape")
            _refuse_several_rows(batch, message, "weight_shape")
            return batch._replace(weights=weights[:1])  # The weights of one row broadcast.
        self.refuse_uneven_weights(weights, batch.mask)
        missing = labels.excused_nan(batch.labels, weights) if self._leaves_out_zeros else None
        if missing is None:
            return batch
        return batch._replace(labels=ops.where(missing, ops.zeros_like(batch.labels), batch.labels))

    def _weighted(self, sizes: tuple[int, ...]) -> list[Rows]:
        """Return stand-ins with weights that have these sizes after the batch axis."""
        shape = self._layout.count, *sizes
        weights = np.random.default_rng(1).integers(1, 4, shape).astype("float32")
        return [rows._replace(weights=weights) for rows in self._layout.stand_ins()]

    @functools.cached_property
    def _weight_sizes(self) -> tuple[int, ...]:
        return self._layout.sizes(self._layout.weights or ())

    @functools.cached_property
    def _fitting_weight_rank(self) -> int | None:
        """If the part fails on these weights, return a rank in which it takes one a sample."""

        def runs(sizes: tuple[int, ...]) -> bool:
            return any(self._trial(rows) is not None for rows in self._weighted(sizes))

        ranks = () if runs(self._weight_sizes) else range(1, len(self._layout.output) + 1)
        return next((rank for rank in ranks if runs((1,) * (rank - 1))), None)

    def _describe_weight_shape(self, batch: ScoredBatch, rank: int) -> str:
        given, output, weights = map(broadcasting.known_shape, batch[:3])
        if len(output) > 2 and given[1:] == weights[1:] == output[1:-1]:
            fix = "Give the labels the output's last axis too: y = y[..., None]"
        elif all(size == 1 for size in weights[1:]) and len(weights) < rank:
            fix = f"Add an axis for each of those: w = w[:{', None' * (rank - len(weights))}]"
        else:
            fix = "Give one weight a sample, or use a loss that has a value for each weight."
        return (
            f"{self._trial.name} cannot line up sample weights of shape {weights} with the "
            f"positions that it scores in an output of shape {output}. {fix}"
        )

    def _zeros_act(self, sizes: tuple[int, ...]) -> bool | None:
        """Return True if what has a weight of 0 is left out, and False if no weight is its own.

        It is None for a part that weighs each row, but lets the rows see each other.
        """
        for rows in self._weighted(sizes):
            are_left_out = []
            for axis in [0, 1] if sizes and sizes[0] > 1 and rows.output.ndim > 1 else [0]:
                first = (slice(None),) * axis + (0,)
                weights, changed = np.array(rows.weights), rows.output.copy()
                weights[first], changed[first] = 0, 1 - changed[first]
                value = self._trial(Rows(rows.labels, rows.output, weights))
                after = self._trial(Rows(rows.labels, changed, weights))
                moved = rows._replace(weights=np.roll(weights, 1, axis))
                if differ(value, after) and same(value, self._trial(moved)):
                    return False
                # A value that does not depend on these outputs at all would prove nothing.
                are_left_out.append(same(value, after) and differ(value, self._trial(moved)))
            if all(are_left_out):
                return True
        return None

    @functools.cached_property
    def _leaves_out_zeros(self) -> bool | None:
        return self._zeros_act(self._weight_sizes)

    def refuse_uneven_weights(self, weights: Tensor, mask: Tensor | None = None) -> None:
        """Report weights that differ, if the part ignores which is whose. Equal ones do no harm."""
        if self._leaves_out_zeros is not False or dry_runs.in_dry_run():
            return
        real = ops.ones_like(weights, "bool")
        if mask is not None and broadcasting.can_spread(mask, weights):  # tf_keras has joined them.
            real = broadcasting.spread(ops.cast(mask, "bool"), weights, "The output's mask")
        if (spec := self._trial.spec) is not None and spec.replacement:
            fix = f"Write {spec.replacement} in its place."
        elif self._trial.is_metric:
            fix = "Have it apply sample_weight, or move it from weighted_metrics to metrics."
        elif spec is not None:
            fix = "Leave out the weights, or use a loss that has a value for each of them."
        else:
            fix = "Return a value for each weight, as ops.mean(errors, axis=-1) does."
        message = (
            f"{self._trial.name} does not give each row its own sample weight, so a row of weight "
            f"0 counts like any other. {fix}"
        )
        least, most = faults.extremes(weights, real)
        faults.report(least < most, lambda: message, code="ignored_weights")

    # The padding of a pipeline

    @functools.cached_property
    def _scores_padding(self) -> bool:
        """Tell whether the prediction for a step with the label -1 changes the value."""
        spec, (given, output, _) = self._trial.spec, self._layout.stand_ins()[0]
        if spec is not None and spec.takes is not Takes.ANYTHING:
            return False  # Such a part has its own check of the labels.
        has_steps = given.ndim > 1 and given.shape[1] in output.shape[1:2]
        if not has_steps or given.dtype.kind not in "fi":
            return False
        changed = output.copy()
        given[0, -1], changed[0, -1] = -1, 2 * output[0, -1] + 1
        value, after = (self._trial(Rows(given, x)) for x in (output, changed))
        return differ(value, after) and self._trial.is_steady(Rows(given, output))

    @functools.cached_property
    def _can_leave_out_steps(self) -> bool:
        """Tell whether a mask can act. Keras applies it as a weight for each step."""
        return self._zeros_act(self._layout.sizes(self._layout.output)[:1]) is not False

    # Batches

    def fix_for_batching(self) -> str | None:
        """Return the fix for a metric whose value depends on the batches, or else None."""
        for given, output, _ in self._layout.stand_ins():
            half = len(output) // 2
            # The second half is nearer to its labels, so that a root or a ratio shows.
            if given.size == output.size:
                output = output.copy()
                output[half:] += 0.8 * (given.reshape(output.shape) - output)[half:]
            whole = self._trial(Rows(given, output))
            halves = (Rows(given[x], output[x]) for x in (slice(half), slice(half, None)))
            if differ(whole, self._trial(*halves)) and self._trial.is_steady(Rows(given, output)):
                return _name_replacement(given, output, whole)
        return None


def _refuse_several_rows(batch: ScoredBatch, message: str, code: str) -> None:
    """Refuse a batch unless it has a single row, which has no other row to be mixed up with."""
    rows = broadcasting.known_shape(batch.output)[0]
    if rows is None:
        faults.report(ops.shape(batch.output)[0] > 1, lambda: message, code=code)
    elif rows > 1:
        faults.refuse(message, code)


def _name_replacement(given: np.ndarray, output: np.ndarray, value: float | None) -> str:
    """Name our metric that gives this value on these rows, if one does."""
    if given.size == output.size:
        output = output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)
        given = given.reshape(output.shape).astype("float64")
        errors, spreads = ((given - output) ** 2).mean(0), given.var(0)
        ours = [
            ("AutoRMSE()", np.sqrt(errors).mean()),
            ('AutoRMSE("pooled")', np.sqrt(errors.mean())),
            ("AutoR2()", 1 - (errors / spreads).mean() if spreads.all() else math.nan),
            ('AutoR2("variance_weighted")', 1 - errors.sum() / spreads.sum()),
            ('AutoR2("variance_weighted")', 1 - errors.mean() / given.var()),
        ]
        for name, exact in ours:
            if same(value, exact):
                return f"Write {name} in its place."
    return "Make it a Metric that sums counts over all batches, and divides them in result()."
