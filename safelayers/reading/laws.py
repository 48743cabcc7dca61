"""Any loss or metric, stock or not, is tried against these laws on a few stand-in rows.

- Labels and predictions are not broadcast against each other.
- A row of weight 0 changes nothing.
- Padding is not scored, be it masked or added by a `pipeline`.
- A metric on two halves equals the metric on the whole. Only `check` asks this.

A part is refused only on proof. One that cannot run on the stand-ins, or whose value there is
random or not finite, is taken as it is.
"""

import functools
import math

import numpy as np

from safelayers.frameworks import KerasLoss, KerasMetric, Tensor, ops
from safelayers.guarding import context, faults
from safelayers.reading import broadcast_law, broadcasting, labels
from safelayers.reading.broadcast_law import Broadcast
from safelayers.reading.builtin_specs import Takes
from safelayers.reading.part_trials import Layout, Rows, Trial, differ, same
from safelayers.reading.value_checks import ScoredBatch
from safelayers.reading.weight_law import WeightLaw, refuse_several_rows


class Laws:
    """This holds what trials show of one part, for batches of one layout. Each is made once."""

    def __init__(self, part: KerasLoss | KerasMetric, layout: Layout, reads_values: bool) -> None:
        self._trial_on = functools.partial(Trial, part, reads_values=reads_values)
        self._trial, self._layout = self._trial_on(layout), layout
        self._weights = WeightLaw(self._trial)

    def enforce(self, batch: ScoredBatch, checks_mask: bool = True) -> ScoredBatch:
        """Refuse a batch that the part would score wrongly. Return the batch to hand to it."""
        if not all(len(x.shape) for x in batch[:2]):
            return batch
        if not faults.is_allowed("broadcast"):
            self._refuse_broadcast(batch)
        if batch.weights is not None and len(batch.weights.shape):
            batch = self._weights.with_sound_weights(batch)
        if batch.mask is not None and checks_mask:
            self._weights.refuse_ignored_mask(batch.mask)
        if context.current().has_padded_labels and not self._weights.hides_padding(batch):
            self._refuse_padding(batch)
        return batch

    def refuse_uneven_weights(self, weights: Tensor) -> None:
        self._weights.refuse_uneven(weights, None)

    # Broadcasting

    def _refuse_broadcast(self, batch: ScoredBatch) -> None:
        if (kind := self._broadcast) is not None:
            shapes = map(broadcasting.known_shape, batch[:2])
            message = broadcast_law.describe(self._trial, kind, *shapes)
            if kind is Broadcast.ROWS:
                refuse_several_rows(batch, message, "broadcast")
            else:
                faults.refuse(message, "broadcast")
        for axis in self._axes_that_would_broadcast:
            sizes = [ops.convert_to_tensor(ops.shape(x)[axis + 1]) for x in batch[:2]]
            describe = functools.partial(broadcast_law.describe_sizes, self._trial.name, axis + 1)
            faults.report(ops.not_equal(*sizes), describe, lambda *x: x, *sizes, code="broadcast")

    @functools.cached_property
    def _broadcast(self) -> Broadcast | None:
        is_exact = self._layout.weights is not None and self._weights.is_exact
        return broadcast_law.find(self._trial, keeps_rows_apart=is_exact)

    @functools.cached_property
    def _axes_that_would_broadcast(self) -> list[int]:
        """Return the axes of unknown size on which the step must compare labels and output."""
        trials = {
            axis: self._trial_on(self._layout.unequal_on(axis)) for axis in self._layout.open_axes
        }
        return [axis for axis, x in trials.items() if broadcast_law.find(x) is Broadcast.WIDTH]

    # The padding of a pipeline

    def _refuse_padding(self, batch: ScoredBatch) -> None:
        # A part that the table knows to take classes has its own check of the labels.
        takes_any = self._trial.spec is None or self._trial.spec.takes is Takes.ANYTHING
        if takes_any and self._weights.leaves_out_label(-1) is False:
            labels.report_padding(self._trial.name, batch.labels)

    # Batches

    def fix_for_batching(self) -> str | None:
        """Return the fix for a metric whose value depends on the batches, or else None."""
        for given, output, *_ in self._layout.stand_ins():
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
