"""The context gives rules the model, the data, and passes and steps that are each made
only once.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from safelayers.checks import (
    compiled_model,
    data_sampling,
    forward_pass,
    isolation,
    random_draws,
    slicing,
)
from safelayers.checks.clock import Clock, countdown
from safelayers.checks.data_sampling import DataSample
from safelayers.checks.finding_text import describe, summarize_error
from safelayers.checks.fit_config import FitConfig
from safelayers.checks.forward_pass import ForwardPass
from safelayers.checks.layer_kinds import depends_on_training_flag
from safelayers.checks.report import Finding, NotRun
from safelayers.checks.scored_output import ScoredOutput
from safelayers.checks.slicing import Batch
from safelayers.checks.user_code import UserCodeError, unwrap, user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasLayer, KerasModel, check_support, introspection, keras
from safelayers.guarding import optimizers, snapshots
from safelayers.models import batch_checks
from safelayers.models.safe_model import SafeModel
from safelayers.reading.head_inference import Head

T = TypeVar("T")
_FIRST_STEPS_SECONDS = 3.0


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def computed_once(compute: Callable[["CheckContext"], T]) -> Callable[["CheckContext"], T]:
    """Cache a result on the context, since many rules need it.

    A failure of the program is cached too.
    """

    @functools.wraps(compute)
    def cached(context: "CheckContext") -> T:
        if compute not in context.results:
            try:
                context.results[compute] = compute(context)
            except (NotRun, UserCodeError) as failure:
                context.results[compute] = failure
        if isinstance(result := context.results[compute], NotRun | UserCodeError):
            raise result
        return result

    return cached


@dataclasses.dataclass
class StepResult:
    """A step result holds the loss and each gradient's largest element, or what the step raised."""

    batch: Batch
    loss: float = math.nan
    peaks: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    failure: Exception | None = None
    keys: list[str] = dataclasses.field(default_factory=list)  # The step logs these.

    @property
    def has_failed(self) -> bool:
        return not math.isfinite(self.loss)


class CheckContext:
    """A rule asks the context for all that it needs of the program that is being checked."""

    def __init__(self, model: KerasModel, config: FitConfig, clock: Clock) -> None:
        self.model, self.config, self.clock, self.source = model, config, clock, config.data
        # This is the one copy of the weights and the optimizers' state.
        self.values = snapshots.Values()
        self._restorers: list[snapshots.Undo] = []
        self.results: dict[Callable[..., object], Any] = {}
        self.findings: list[Finding] = []  # Each rule can see the findings of those before it.

    def release(self) -> None:
        """Free the copies at once. A failure's traceback would hold them until a collection."""
        self.results.clear()
        self._restorers.clear()
        self.values = snapshots.Values()

    def found(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    @property
    def errors(self) -> list[str]:
        return [finding.code for finding in self.findings if finding.severity == "error"]

    def skip_if_found(self, *codes: str) -> None:
        """Raise `NotRun` after one of these findings, since the rule would only see its
        symptoms.
        """
        if self.found(*codes):
            raise NotRun("an earlier finding must be mended first")

    def _read(self, data: Batch) -> DataSample:
        model = self.model
        inputs = None if compiled_model.has_own_objective(model) else getattr(model, "inputs", None)
        if data_sampling.is_stream(data.x):
            batch_checks.check_source(inputs, data.x)
        size = self.config.batch_size or self._declared_size
        sample = data_sampling.read(data, size, self.reading_seconds)
        sample.fixed_size |= self._declared_size is not None
        if sample.is_stream:
            batch_checks.check_batch(inputs, tuple(sample.seen[0]))
        first = sample.batches[0]
        if (rows := data_sampling.affordable_rows(first)) < first.size and self._takes_rows(
            first, rows
        ):
            sample.batches = [batch.rows(slice(rows)) for batch in sample.batches]
        elif (wide := data_sampling.widened(sample)) and not self.stateful_layers:
            return wide if self._takes_rows(wide.batches[0], wide.batches[0].size) else sample
        return sample

    @property
    def reading_seconds(self) -> float:
        return min(data_sampling.READ_SECONDS, self.clock.seconds / 10)

    @property
    def _declared_size(self) -> int | None:
        return next((x.shape[0] for x in getattr(self.model, "inputs", None) or ()), None)

    @property
    @computed_once
    def data_error(self) -> str:
        """Return why the data cannot be read as batches, or an empty string if it can."""
        try:
            self._sample = self._read(self.config.training())
        except (UserCodeError, SafeLayersError) as error:
            return summarize_error(unwrap(error))
        return ""

    def _takes_rows(self, batch: Batch, rows: int) -> bool:
        """Tell whether a step is sure to work on so many rows of a batch, whatever size was
        planned.
        """
        model = self.model
        if (
            self._declared_size
            or compiled_model.has_own_objective(model)
            or compiled_model.has_own_parts(model)
        ):
            return False
        return batch.is_aligned and forward_pass.keeps_rows(model, batch.rows(slice(rows)).x, rows)

    @property
    @computed_once
    def held_out(self) -> DataSample:
        """Return a sample of the validation data."""
        if not self.config.is_validated:
            raise NotRun("no validation_data or validation_split was given")
        self.data  # noqa: B018
        try:
            return self._read(self.config.validation())
        except (UserCodeError, SafeLayersError) as error:
            raise NotRun("the validation data cannot be read as batches") from unwrap(error)

    @property
    def splits(self) -> list[DataSample]:
        """Return the training data, and the validation data too if that has the same form."""
        with contextlib.suppress(NotRun):
            if slicing.are_alike(self.batch, self.held_out.batches[0]):
                return [self.data, self.held_out]
        return [self.data]

    @property
    def both_splits(self) -> list[DataSample]:
        """Return the training and the validation data, or raise `NotRun` if they cannot be
        compared.
        """
        self.held_out  # noqa: B018
        if len(splits := self.splits) < 2:
            raise NotRun("the validation data does not have the form of the training data")
        return splits

    @property
    def data(self) -> DataSample:
        if self.data_error:
            raise NotRun("the data cannot be read as batches")
        return self._sample

    @property
    @computed_once
    def batch(self) -> Batch:
        """Return the batch that most rules look at: one free of NaN, if there is one."""
        clean = (batch for batch in self.data.batches if not len(slicing.bad_rows(batch)))
        return next(clean, self.data.batches[0])

    def _build(self) -> None:
        if not self._is_built:
            # A hand-written step may never call the model.
            with contextlib.suppress(UserCodeError):
                forward_pass.build(self.model, self.batch.x)
        if not self._is_built and compiled_model.has_own_objective(self.model):
            # The first step will meet the same failure, and report it.
            with contextlib.suppress(UserCodeError):
                compiled_model.build_by_step(self.model, self.batch, self.values)

    @property
    def _is_built(self) -> bool:
        return all(layer.built for layer in [self.model, *self.layers])

    def keep_optimizers(self) -> None:
        """Build the model's optimizer, and save its state so that steps can be rolled back."""
        trainers = optimizers.held_by(self.model)
        if len(trainers) == 1:
            compiled_model.build_optimizer(self.model)
        each = map(optimizers.rate_variable, optimizers.with_own_rates(self.model))
        rates = [rate for rate in each if rate is not None]
        state = isolation.training_state(self.model, trainers)
        self._restorers.append(self.values.keep([*state, *rates]))

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Put the model back at the start of training when the block ends."""
        self.clock.require_time()
        try:
            yield
        finally:
            check_support.drop_last_state(self.model)
            for restore in self._restorers:
                restore()

    @property
    @computed_once
    def _forward(self) -> forward_pass.ForwardRunner:
        self.data  # noqa: B018
        self._build()
        with user_code():
            self.model.variables  # noqa: B018  # tf_keras raises here if it could not be built.
        return forward_pass.ForwardRunner(self.model)

    def forward(self, x: Any, training: bool = False, **options: Any) -> ForwardPass:
        self.clock.require_time()
        return self._forward(x, training, **options)

    @property
    @computed_once
    def inference_pass(self) -> ForwardPass:
        """Return a pass in inference. It is made however late it is, since most rules
        need no more.
        """
        try:
            return self._forward(self.batch.x)
        except UserCodeError as error:
            raise NotRun("the model cannot be called on a batch") from error.failure

    @property
    def layers(self) -> list[KerasLayer]:
        return introspection.user_layers(self.model)

    @property
    def stateful_layers(self) -> list[KerasLayer]:
        inner = introspection.sublayers(self.model)
        return [x for x in inner if isinstance(x, keras.layers.RNN) and x.stateful]

    @property
    def uses_batch_statistics(self) -> bool:
        norm = keras.layers.BatchNormalization
        return any(isinstance(x, norm) and x.trainable for x in introspection.sublayers(self.model))

    @property
    @computed_once
    def typical_pass(self) -> ForwardPass:
        """Return a pass with the activations of training, which untrained moving statistics do not
        give.
        """
        inference = self.inference_pass
        return self._forward(self.batch.x, True) if self.uses_batch_statistics else inference

    def scored_outputs_of(
        self, batch: Batch, result: ForwardPass, labels: Sequence[Batch] = ()
    ) -> list[ScoredOutput]:
        def pairs(batch: Batch) -> list[compiled_model.LossInput]:
            return compiled_model.losses(self.model, batch.y, result, batch.weights)

        own, pools = pairs(batch), [pairs(more) for more in labels]
        return [
            ScoredOutput(
                self._output_name(result, index),
                index,
                loss,
                self.heads[index],
                result.outputs[index],
                result.masks[index],
                given,
                weights,
                [(pool[i].labels, pool[i].weights) for pool in pools],
            )
            for i, (loss, given, index, weights) in enumerate(own)
            if isinstance(given, np.ndarray) and result.outputs[index].ndim
        ]

    def scored_outputs_on(self, batch: Batch) -> list[ScoredOutput]:
        """Return the scored outputs of a new pass on this batch, with the weights as they
        are now.
        """
        return self.scored_outputs_of(batch, self.forward(batch.x, self.uses_batch_statistics))

    def scored_outputs_with(self, labels: Sequence[Batch]) -> list[ScoredOutput]:
        """Return the scored outputs, with these labels as their `label_pool`."""
        self.scored_outputs  # noqa: B018
        return self.scored_outputs_of(self.batch, self.typical_pass, labels)

    def in_validation(self, scored: ScoredOutput) -> list[ScoredOutput]:
        """Return this output with the validation labels as its pool, or nothing if they do not fit
        it.
        """
        for side in self.splits[1:] if scored.mask is None else ():
            for other in self.scored_outputs_with(side.labels):
                fits = scored.spec.has_ids or scored.units == 1
                fits = fits or all(
                    y.shape[-1] == scored.labels.shape[-1] for y, _ in other.label_pool
                )
                if fits and other.loss is scored.loss and other.index == scored.index:
                    return [dataclasses.replace(other, name=f"{scored.name}, in validation")]
        return []

    @staticmethod
    def _output_name(result: ForwardPass, index: int) -> str:
        values = result.outputs[index]
        makers = (c.layer for c in result.calls if _same(c.y, values))
        if (maker := next(makers, None)) is not None:
            return f"output of {describe(maker)}"
        return "model's output" if len(result.outputs) == 1 else f"model's output {index}"

    @property
    @computed_once
    def heads(self) -> list[Head]:
        # A model that needs real values to run does not show its heads.
        unknown = [Head()] * len(self.inference_pass.outputs)
        return forward_pass.heads(self.model, self.batch.x) or unknown

    @property
    @computed_once
    def scored_outputs(self) -> list[ScoredOutput]:
        """Return the outputs that a compiled loss scores."""
        result = self.typical_pass
        if compiled_model.has_own_objective(self.model) and not (
            self.first_step and any(self.loss_got_outputs)
        ):
            raise NotRun("the step computes its loss in a way of its own")
        found = self.scored_outputs_of(self.batch, result, self.data.labels)
        if not found:
            raise NotRun("no compiled loss scores the outputs")
        return found

    @property
    def known_scored_outputs(self) -> list[ScoredOutput]:
        """Return the scored outputs, or none, for a rule that can do without them."""
        try:
            return self.scored_outputs
        except (NotRun, UserCodeError):
            return []

    @property
    @computed_once
    def is_trained(self) -> bool:
        """Tell whether the predictions suit their own labels far better than those of other
        samples.
        """
        with contextlib.suppress(NotRun, UserCodeError):
            return any(
                scored.score(scored.values) < 0.7 * scored.shuffled_score(scored.values)
                for scored in self.scored_outputs
            )
        return False

    @property
    @computed_once
    def gradients(self) -> compiled_model.GradientRecorder:
        self._forward  # noqa: B018
        self.keep_optimizers()
        return compiled_model.GradientRecorder(self.model)

    def step(self, batch: Batch) -> StepResult:
        self.clock.require_time()
        try:
            logs, peaks = self.gradients.step(*self.config.weighted(batch))
        except UserCodeError as error:
            return StepResult(batch, failure=error.failure)
        return StepResult(batch, compiled_model.loss_in(logs), peaks, keys=list(logs))

    def step_from_start(self, batch: Batch) -> StepResult:
        with self.rolled_back():
            return self.step(batch)

    @property
    @computed_once
    def first_step(self) -> StepResult:
        """Return the first step, on the batch that most rules look at.

        It is made however late it is, since a report that has seen no step could not be trusted.
        """
        self.gradients  # noqa: B018
        # A SafeModel follows the layers' calls itself, and has settled the flags by then.
        watched = [] if isinstance(self.model, SafeModel) else introspection.sublayers(self.model)
        # An initializer draws with a constant seed too, and a step may yet build a layer.
        is_watched = compiled_model.has_user_code(self.model) and self._is_built
        draws: Any = random_draws.recorded(self.model) if is_watched else contextlib.nullcontext([])
        with (
            self.clock.unlimited(),
            draws as self.draws,
            compiled_model.record_training_flags(
                list(filter(depends_on_training_flag, watched))
            ) as self.training_flags,
            compiled_model.record_loss_arguments(self.model) as self.loss_got_outputs,
        ):
            return self.step_from_start(self.batch)

    @property
    @computed_once
    def first_steps(self) -> list[StepResult]:
        """Return a first step on each batch, or on fewer if they are slow."""
        steps = [self.first_step]
        limits = countdown(_FIRST_STEPS_SECONDS), self.clock.share(1 / 8)
        for batch in self.data.batches:
            if steps[-1].has_failed or any(is_late() for is_late in limits):
                break
            if batch is not self.batch:
                steps.append(self.step_from_start(batch))
        return steps

    @property
    @computed_once
    def validation_logs(self) -> dict[str, Any]:
        """Return the logs of a test step, on a batch of the validation data with NaN if any has."""
        batch = self.held_out.not_finite or self.held_out.batches[0]
        with self.rolled_back(), user_code():
            return self.model.test_on_batch(*batch, return_dict=True)

    def planned_steps(self) -> tuple[int, int]:
        """Return the steps of the run, and of one epoch."""
        config = self.config
        if config.epochs is None or not config.plan.epochs:
            raise NotRun("no epochs were given")
        if (steps := config.steps_an_epoch(self.data)) is None:
            raise NotRun("the length of an epoch is not known: pass steps_per_epoch")
        return steps * len(config.plan.epochs), steps

    def require_a_step(self) -> None:
        if self.first_steps[-1].has_failed:
            raise NotRun("the training step fails")
