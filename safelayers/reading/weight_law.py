"""This module tries whether a loss or a metric leaves out what has a weight of 0, or is masked."""

import enum
import functools
import math

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, ops
from safelayers.guarding import dry_runs, faults
from safelayers.reading import broadcasting, labels
from safelayers.reading.builtin_specs import Form
from safelayers.reading.output_spec import Shape
from safelayers.reading.part_trials import Rows, Sizes, Trial, differ, same
from safelayers.reading.value_checks import ScoredBatch

# A part may find the padding by itself, where it has one of these labels.
_PADDING_LABELS = 0, 1, *labels.PADDING_MARKS, math.nan
_PER_ROW = "Return a value for each position, as ops.mean(errors, axis=-1) does."


class Weighting(enum.Enum):
    EXACT = enum.auto()  # What has a weight of 0 is left out.
    IGNORED = enum.auto()  # It makes no difference which row has which weight.
    PARTLY_IGNORED = (
        enum.auto()
    )  # That holds for one term, which is added to the value of each row.
    UNKNOWN = enum.auto()  # The rows see each other, as in a contrastive loss, or no trial ran.


class WeightLaw:
    """This holds what trials show of one part's use of weights and masks. Each is made once."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._layout = trial, trial.layout
        self._left_out: dict[float, bool | None] = {}

    # What a step asks

    def with_sound_weights(self, batch: ScoredBatch) -> ScoredBatch:
        """Refuse weights that would not act. Return the batch to hand to the part."""
        weights: Tensor = batch.weights
        if (rank := self._fitting_rank) is not None:
            message = self._describe_shapes(batch, rank)
            if math.prod(self._sizes) > 1:
                raise SafeLayersError(message, "weight_shape")
            refuse_several_rows(batch, message, "weight_shape")
            return batch._replace(weights=weights[:1])  # The weights of one row broadcast.
        self.refuse_uneven(weights, batch.mask)
        if not self.is_exact or (missing := labels.excused_nan(batch.labels, weights)) is None:
            return batch
        return batch._replace(labels=ops.where(missing, ops.zeros_like(batch.labels), batch.labels))

    def refuse_uneven(self, weights: Tensor, mask: Tensor | None) -> None:
        """Report weights that differ, if the part ignores which is whose. Equal ones do no harm."""
        if self._weighting in (Weighting.EXACT, Weighting.UNKNOWN) or dry_runs.in_dry_run():
            return
        real = ops.ones_like(weights, "bool")
        if mask is not None and broadcasting.can_spread(mask, weights):  # tf_keras has joined them.
            real = broadcasting.spread(ops.cast(mask, "bool"), weights, "The output's mask")
        if self._finds_padding:
            real = real & ops.not_equal(weights, 0)
        least, most = faults.extremes(weights, real)
        found, what = least < most, "does not give each row its own sample weight"
        if self._weighting is Weighting.PARTLY_IGNORED:
            found, what = found & ops.equal(least, 0.0), "has a term for the whole batch"
        if (spec := self._trial.spec) is not None and spec.replacement:
            fix = f"Write {spec.replacement} in its place."
        elif self._trial.is_metric:
            fix = "Have it apply sample_weight, or move it from weighted_metrics to metrics."
        else:
            fix = _PER_ROW if spec is None else "Use a loss that has a value for each weight."
        message = f"{self._trial.name} {what}, so a row of weight 0 still counts. {fix}"
        faults.report(found, lambda: message, code="ignored_weights")

    def refuse_ignored_mask(self, mask: Tensor) -> None:
        """Report masked steps if the part scores them all the same."""
        if dry_runs.in_dry_run() or not self._ignores_mask:
            return
        replacement = self._trial.spec and self._trial.spec.replacement
        message = (
            f"{self._trial.name} gives one value for all steps, so Keras cannot apply the mask, "
            "and the padding is scored. "
            + (f"Write {replacement} in its place." if replacement else _PER_ROW)
        )
        faults.report(~ops.all(ops.cast(mask, "bool")), lambda: message, code="scored_padding")

    def hides_padding(self, batch: ScoredBatch) -> bool:
        """Tell whether the batch has a mask, or a weight for each step, that says what is real."""
        return batch.mask is not None or (batch.weights is not None and math.prod(self._sizes) > 1)

    # Weights

    @property
    def is_exact(self) -> bool:
        return self._weighting is Weighting.EXACT

    def _needs_no_trial(self, sizes: Shape) -> bool:
        """Tell whether a stock part gets just the weights that it is known to take."""
        spec, given, output = self._trial.spec, self._layout.labels, self._layout.output
        if spec is None or not spec.is_per_position or spec.axis != -1 or not output:
            return False
        has_units = len(given) == len(output) or spec.form is Form.IDS or len(output) == 1
        return has_units and sizes == output[:-1]

    def _weighted(self, sizes: Sizes) -> list[Rows]:
        """Return stand-ins with weights that have these sizes after the batch axis."""
        shape = self._layout.count, *sizes
        weights = np.random.default_rng(1).integers(1, 50, shape).astype("float32")
        return [rows._replace(weights=weights) for rows in self._layout.stand_ins()]

    def _runs(self, sizes: Sizes) -> bool:
        return any(self._trial(rows) is not None for rows in self._weighted(sizes))

    @functools.cached_property
    def _sizes(self) -> Sizes:
        """Return the sizes of the stand-ins' weights. An open one is the output's, or else 1."""
        given, output = self._layout.weights or (), self._layout.output
        guess = tuple(own or other for own, other in zip(given, (*output, 1, 1), strict=False))
        if None in given and not self._runs(self._layout.shrunk(guess)):
            guess = tuple(own or 1 for own in given)
        return self._layout.shrunk(guess)

    @functools.cached_property
    def _fitting_rank(self) -> int | None:
        """If the part fails on these weights, return a rank in which it takes one a sample."""
        given = self._layout.weights or ()
        if None in given or self._needs_no_trial(given) or self._runs(self._sizes):
            return None
        ranks = range(1, len(self._layout.output) + 2)
        return next((rank for rank in ranks if self._runs((1,) * (rank - 1))), None)

    def _describe_shapes(self, batch: ScoredBatch, rank: int) -> str:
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

    @functools.cached_property
    def _weighting(self) -> Weighting:
        is_known = self._needs_no_trial(self._layout.weights or ())
        return Weighting.EXACT if is_known else self._try_weights(self._sizes)

    def _try_weights(self, sizes: Sizes, as_mask: bool = False) -> Weighting:
        axes = [0, 1] if sizes and sizes[0] > 1 and self._layout.output else [0]
        for rows in self._weighted(sizes):
            found = {self._try_axis(rows, axis, as_mask) for axis in axes[as_mask:]}
            for weighting in Weighting.IGNORED, Weighting.PARTLY_IGNORED:
                if weighting in found:
                    return weighting
            if found == {Weighting.EXACT}:
                return Weighting.EXACT
        return Weighting.UNKNOWN

    def _try_axis(self, rows: Rows, axis: int, as_mask: bool) -> Weighting:
        """Give the last row, or the last step, a weight of 0, and see what that does."""

        def score(weights: np.ndarray, **changes: np.ndarray) -> float | None:
            mask = weights > 0 if as_mask else None
            return self._trial(rows._replace(weights=weights, mask=mask, **changes))

        weights = np.array(rows.weights)
        weights[_last(axis)] = 0
        value, moved = score(weights), score(np.roll(weights, 1, axis))
        has_labels = rows.labels.shape[axis : axis + 1] == weights.shape[axis : axis + 1]
        other = _changed(rows.labels, axis) if has_labels else rows.labels
        # The two changes are made one by one, since together they could leave the errors the same.
        changed = score(weights, output=_changed(rows.output, axis))
        changed = score(weights, labels=other) if same(value, changed) else changed
        if same(value, changed):  # A value that depends on no output at all would prove nothing.
            return Weighting.EXACT if differ(value, moved) else Weighting.UNKNOWN
        if not differ(value, changed):
            return Weighting.UNKNOWN
        if same(value, moved):
            return Weighting.IGNORED
        if not has_labels:
            return Weighting.UNKNOWN
        # A term for the whole batch adds the same to each row, where a contrast's effects differ.
        effects = []
        for place in range(3):
            lone = np.zeros_like(weights)
            lone[(place, 0) if axis else place] = lone.size
            before, after = score(lone), score(lone, labels=other)
            effects.append((after or 0) - (before or 0) if differ(before, after) else math.nan)
        is_added = np.ptp(effects) < 0.01 * abs(effects[0])
        return Weighting.PARTLY_IGNORED if is_added else Weighting.UNKNOWN

    # Padding

    @property
    def _has_steps(self) -> bool:
        given, output = self._layout.labels, self._layout.output
        return bool(given) and given[:1] == output[:1] and given[0] > 1

    @functools.cached_property
    def _ignores_mask(self) -> bool:
        """Keras applies a mask as a weight for each step, to a loss and to a metric's function."""
        spec, trial = self._trial.spec, self._trial
        is_per_step = spec is not None and spec.is_per_position
        if is_per_step or not self._has_steps or (trial.is_metric and not trial.is_function):
            return False
        weighting = self._try_weights(self._layout.shrunk(self._layout.output)[:1], as_mask=True)
        return (
            weighting in (Weighting.IGNORED, Weighting.PARTLY_IGNORED) and not self._finds_padding
        )

    @functools.cached_property
    def _finds_padding(self) -> bool:
        """Tell whether a part of the user's leaves out what has some label of padding."""
        return self._trial.spec is None and any(map(self.leaves_out_label, _PADDING_LABELS))

    def leaves_out_label(self, label: float) -> bool | None:
        """Tell whether the prediction for a last step with this label is ignored, if trials can."""
        if label not in self._left_out:
            verdicts = (self._try_label(rows, label) for rows in self._layout.stand_ins())
            found = (verdict for verdict in verdicts if verdict is not None)
            self._left_out[label] = next(found, None) if self._has_steps else None
        return self._left_out[label]

    def _try_label(self, rows: Rows, label: float) -> bool | None:
        kinds = "f" if math.isnan(label) else "fi" if label < 0 else "fiub"
        if rows.labels.dtype.kind not in kinds:
            return None
        given = rows.labels.copy()
        given[0, -1] = np.array(label).astype(given.dtype)
        padded, changed = rows._replace(labels=given), rows.output.copy()
        changed[0, -1] = _changed(rows.output, 1)[0, -1]
        value, after = self._trial(padded), self._trial(padded._replace(output=changed))
        if differ(value, after):
            return False if self._trial.is_steady(padded) else None
        # With another label the change must show, or else the part may just be insensitive to it.
        given = rows.labels.copy()
        given[0, -1] = label != 1
        shows = differ(*(self._trial(Rows(given, x)) for x in (rows.output, changed)))
        return True if same(value, after) and shows else None


def _last(axis: int) -> tuple[slice | int, ...]:
    return *[slice(None)] * axis, -1


def _changed(x: np.ndarray, axis: int) -> np.ndarray:
    """Return labels or outputs whose last row, or last step, holds other values of their kind."""
    result = x.copy()
    result[_last(axis)] = (1 - x[_last(axis)].astype("float64")).astype(x.dtype)
    return result


def refuse_several_rows(batch: ScoredBatch, message: str, code: str) -> None:
    """Refuse a batch unless it has a single row, which has no other row to be mixed up with."""
    rows = broadcasting.known_shape(batch.output)[0]
    if rows is None:
        faults.report(ops.shape(batch.output)[0] > 1, lambda: message, code=code)
    elif rows > 1:
        faults.refuse(message, code)
