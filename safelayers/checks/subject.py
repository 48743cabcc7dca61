"""The program under examination, and the evidence about it. Each piece is gathered once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from safelayers.checks import feeds, isolation, passes, probes, slicing
from safelayers.checks.clock import Clock, countdown
from safelayers.checks.feeds import Sample
from safelayers.checks.layer_kinds import minds_the_flag
from safelayers.checks.passes import Pass
from safelayers.checks.plan import Plan
from safelayers.checks.report import Finding, NotRun
from safelayers.checks.scored import Target
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import UserCodeError, unwrap, user_code
from safelayers.checks.wording import describe, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import check_support, introspection, keras
from safelayers.guarding import optimizers, snapshots
from safelayers.models import batch_checks
from safelayers.models.safe_model import SafeModel

T = TypeVar("T")
_SURVEY_SECONDS = 3.0


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def evidence(gather: Callable[["Subject"], T]) -> Callable[["Subject"], T]:
    """Gather once for each subject, and remember a failure too."""

    @functools.wraps(gather)
    def gathered(subject: "Subject") -> T:
        if gather not in subject.gathered:
            try:
                subject.gathered[gather] = gather(subject)
            except (NotRun, UserCodeError) as failure:
                subject.gathered[gather] = failure
        if isinstance(result := subject.gathered[gather], NotRun | UserCodeError):
            raise result
        return result

    return gathered


@dataclasses.dataclass
class Step:
    """One training step: its loss, the peak of each gradient, or what it raised."""

    batch: Batch
    loss: float = math.nan
    peaks: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return not math.isfinite(self.loss)


class Subject:
    def __init__(self, model: Any, plan: Plan, clock: Clock) -> None:
        self.model, self.plan, self.clock, self.source = model, plan, clock, plan.data
        self.values = snapshots.Values()  # the one copy of the weights and the optimizers' state
        self._restorers: list[snapshots.Undo] = []
        self.gathered: dict[Any, Any] = {}
        self.findings: list[Finding] = []  # so far

    def forget(self) -> None:
        """Free the copies at once. A failure's traceback would hold them until a collection."""
        self.gathered.clear()
        self._restorers.clear()
        self.values = snapshots.Values()

    def found(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    @property
    def errors(self) -> list[str]:
        return [finding.code for finding in self.findings if finding.severity == "error"]

    def unless_explained(self, *codes: str) -> None:
        """Leave out a rule that would only see the symptoms of one of these findings."""
        if self.found(*codes):
            raise NotRun("an earlier finding must be mended first")

    def _read(self, data: Batch) -> Sample:
        model = self.model
        inputs = None if probes.has_own_objective(model) else getattr(model, "inputs", None)
        if feeds.is_stream(data.x):
            batch_checks.check_source(inputs, data.x)
        size = self.plan.batch_size or self._declared_size
        sample = feeds.read(data, size, self.reading_seconds)
        sample.fixed_size |= self._declared_size is not None
        if sample.is_stream:
            batch_checks.check_batch(inputs, tuple(sample.seen[0]))
        first = sample.batches[0]
        if (rows := feeds.affordable_rows(first)) < first.size and self._takes_rows(first, rows):
            sample.batches = [batch.rows(slice(rows)) for batch in sample.batches]
        elif (wide := feeds.widened(sample)) and not self.stateful_layers:
            return wide if self._takes_rows(wide.batches[0], wide.batches[0].size) else sample
        return sample

    @property
    def reading_seconds(self) -> float:
        return min(feeds.READ_SECONDS, self.clock.seconds / 10)

    @property
    def _declared_size(self) -> int | None:
        return next((x.shape[0] for x in getattr(self.model, "inputs", None) or ()), None)

    @property
    @evidence
    def data_fault(self) -> str:
        """Why the data cannot be read as batches, if it cannot."""
        try:
            self._sample = self._read(self.plan.training())
        except (UserCodeError, SafeLayersError) as error:
            return gist(unwrap(error))
        return ""

    def _takes_rows(self, batch: Batch, rows: int) -> bool:
        """Whether a step is sure to work on so many rows of a batch, whatever size was planned."""
        model = self.model
        if self._declared_size or probes.has_own_objective(model) or probes.has_own_parts(model):
            return False
        return batch.is_aligned and passes.keeps_rows(model, batch.rows(slice(rows)).x, rows)

    @property
    @evidence
    def held_out(self) -> Sample:
        """The validation data."""
        if not self.plan.is_validated:
            raise NotRun("no validation_data or validation_split was given")
        self.data  # noqa: B018
        try:
            return self._read(self.plan.validation())
        except (UserCodeError, SafeLayersError) as error:
            raise NotRun("the validation data cannot be read as batches") from unwrap(error)

    @property
    def sides(self) -> list[Sample]:
        """The data, and the validation data if that has the same form."""
        with contextlib.suppress(NotRun):
            if slicing.are_alike(self.batch, self.held_out.batches[0]):
                return [self.data, self.held_out]
        return [self.data]

    @property
    def both_sides(self) -> list[Sample]:
        """For a rule that compares them."""
        self.held_out  # noqa: B018
        if len(sides := self.sides) < 2:
            raise NotRun("the validation data does not have the form of the training data")
        return sides

    @property
    def data(self) -> Sample:
        if self.data_fault:
            raise NotRun("the data cannot be read as batches")
        return self._sample

    @property
    @evidence
    def batch(self) -> Batch:
        """The batch that most rules look at: one free of NaN, if there is one."""
        clean = (batch for batch in self.data.batches if not len(slicing.bad_rows(batch)))
        return next(clean, self.data.batches[0])

    def _build(self) -> None:
        if not self._is_built:
            with contextlib.suppress(UserCodeError):  # a hand-written step may never call the model
                passes.build(self.model, self.batch.x)
        if not self._is_built and probes.has_own_objective(self.model):
            with contextlib.suppress(UserCodeError):  # the survey will meet the same failure
                probes.build_by_step(self.model, self.batch, self.values)

    @property
    def _is_built(self) -> bool:
        return all(layer.built for layer in [self.model, *self.layers])

    def keep_optimizers(self) -> None:
        """Build the model's optimizer, and note what it starts from."""
        trainers = optimizers.of(self.model)
        if len(trainers) == 1:
            probes.build_optimizer(self.model)
        rates = [rate for rate in map(optimizers.rate_variable, trainers) if rate is not None]
        state = isolation.training_state(self.model, trainers)
        self._restorers.append(self.values.keep([*state, *rates]))

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """Puts the model back at the start of training."""
        self.clock.require_time()
        try:
            yield
        finally:
            check_support.drop_last_state(self.model)
            for restore in self._restorers:
                restore()

    @property
    @evidence
    def _forward(self) -> passes.Forward:
        self.data  # noqa: B018
        self._build()
        with user_code():
            self.model.variables  # noqa: B018  # tf_keras raises here if it could not be built.
        return passes.Forward(self.model)

    def forward(self, x: Any, training: bool = False, **options: Any) -> Pass:
        self.clock.require_time()
        return self._forward(x, training, **options)

    @property
    @evidence
    def inference(self) -> Pass:
        """This pass and the typical one are made however late it is: most rules need no more."""
        try:
            return self._forward(self.batch.x)
        except UserCodeError as error:
            raise NotRun("the model cannot be called on a batch") from error.failure

    @property
    def layers(self) -> list[Any]:
        return introspection.user_layers(self.model)

    @property
    def stateful_layers(self) -> list[Any]:
        inner = introspection.sublayers(self.model)
        return [x for x in inner if isinstance(x, keras.layers.RNN) and x.stateful]

    @property
    def uses_batch_statistics(self) -> bool:
        norm = keras.layers.BatchNormalization
        return any(isinstance(x, norm) and x.trainable for x in introspection.sublayers(self.model))

    @property
    @evidence
    def typical(self) -> Pass:
        """A pass with the activations of training, which new moving statistics do not give."""
        inference = self.inference
        return self._forward(self.batch.x, True) if self.uses_batch_statistics else inference

    def targets_of(self, batch: Batch, result: Pass, labels: Sequence[Batch] = ()) -> list[Target]:
        def pairs(batch: Batch) -> list[tuple[Any, ...]]:
            return probes.losses(self.model, batch.y, result, batch.weights)

        own, pools = pairs(batch), [pairs(more) for more in labels]
        return [
            Target(
                self._output_name(result, index),
                index,
                loss,
                self.heads[index],
                result.outputs[index],
                result.masks[index],
                given,
                weights,
                [(pool[i][1], pool[i][3]) for pool in pools],
            )
            for i, (loss, given, index, weights) in enumerate(own)
            if isinstance(given, np.ndarray) and result.outputs[index].ndim
        ]

    def targets_on(self, batch: Batch) -> list[Target]:
        """From a new typical pass, with the weights as they are now."""
        return self.targets_of(batch, self.forward(batch.x, self.uses_batch_statistics))

    def targets_with(self, labels: Sequence[Batch]) -> list[Target]:
        """The targets, with these labels as their pool."""
        self.targets  # noqa: B018
        return self.targets_of(self.batch, self.typical, labels)

    def in_validation(self, t: Target) -> list[Target]:
        """That target with the validation labels as its pool, if they can be read as its own."""
        for side in self.sides[1:] if t.mask is None else ():
            for other in self.targets_with(side.labels):
                fits = t.spec.has_ids or t.units == 1
                fits = fits or all(y.shape[-1] == t.labels.shape[-1] for y, _ in other.pool)
                if fits and other.loss is t.loss and other.index == t.index:
                    return [dataclasses.replace(other, name=f"{t.name}, in validation")]
        return []

    @staticmethod
    def _output_name(result: Pass, index: int) -> str:
        values = result.outputs[index]
        makers = (c.layer for c in result.calls if _same(c.y, values))
        if (maker := next(makers, None)) is not None:
            return f"output of {describe(maker)}"
        return "model's output" if len(result.outputs) == 1 else f"model's output {index}"

    @property
    @evidence
    def heads(self) -> list[Any]:
        return passes.heads(self.model, self.batch.x)

    @property
    @evidence
    def targets(self) -> list[Target]:
        """The outputs that a compiled loss scores."""
        result = self.typical
        if probes.has_own_objective(self.model) and not (self.opening and any(self.handovers)):
            raise NotRun("the step computes its loss in a way of its own")
        found = self.targets_of(self.batch, result, self.data.labels)
        if not found:
            raise NotRun("no compiled loss scores the outputs")
        return found

    @property
    def known_targets(self) -> list[Target]:
        """The targets, for a rule that can do without them."""
        try:
            return self.targets
        except (NotRun, UserCodeError):
            return []

    @property
    @evidence
    def is_trained(self) -> bool:
        """Whether the predictions suit their own labels far better than those of other samples."""
        with contextlib.suppress(NotRun, UserCodeError):
            return any(t.score(t.values) < 0.7 * t.blind_score(t.values) for t in self.targets)
        return False

    @property
    @evidence
    def tap(self) -> probes.GradientTap:
        self._forward  # noqa: B018
        self.clock.require_time()
        self.keep_optimizers()
        return probes.GradientTap(self.model)

    def step(self, batch: Batch) -> Step:
        self.clock.require_time()
        try:
            logs, peaks = self.tap.step(*self.plan.weighted(batch))
        except UserCodeError as error:
            return Step(batch, failure=error.failure)
        return Step(batch, probes.loss_in(logs), peaks)

    def first_step(self, batch: Batch) -> Step:
        with self.taken_back():
            return self.step(batch)

    @property
    @evidence
    def opening(self) -> Step:
        """The first step, on the batch that most rules look at."""
        self.tap  # noqa: B018
        # A SafeModel follows the layers' calls itself, and has settled the flags by then.
        watched = [] if isinstance(self.model, SafeModel) else introspection.sublayers(self.model)
        with (
            probes.flags_seen(list(filter(minds_the_flag, watched))) as self.flags,
            probes.handovers_seen(self.model) as self.handovers,
        ):
            return self.first_step(self.batch)

    @property
    @evidence
    def survey(self) -> list[Step]:
        """A first step on each batch, or on fewer if they are slow."""
        steps = [self.opening]
        limits = countdown(_SURVEY_SECONDS), self.clock.share(1 / 8)
        for batch in self.data.batches:
            if steps[-1].has_failed or any(is_late() for is_late in limits):
                break
            if batch is not self.batch:
                steps.append(self.first_step(batch))
        return steps

    def require_a_step(self) -> None:
        if self.survey[-1].has_failed:
            raise NotRun("the training step fails")
