"""The program under examination, and the evidence about it. Each piece is gathered once."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from safelayers.checks import feeds, isolation, passes, probes
from safelayers.checks.feeds import Batch, Sample
from safelayers.checks.passes import Pass
from safelayers.checks.report import Finding, NotRun
from safelayers.checks.scored import Target
from safelayers.errors import SafeLayersError
from safelayers.frameworks import inventory, keras
from safelayers.guarding import optimizers, snapshots
from safelayers.models import batches
from safelayers.models.safe_model import SafeModel

T = TypeVar("T")
_TRIAL_STEPS, _TRIAL_SECONDS = 20, 3.0
_RANDOM = ("Dropout", "AlphaDropout", "Gaussian", "Random")


def describe(layer: Any) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def minds_the_flag(layer: Any) -> bool:
    """Whether this is a layer of Keras's that acts otherwise in training."""
    if isinstance(layer, keras.layers.BatchNormalization):
        return True
    if isinstance(layer, keras.layers.RNN):
        return any(getattr(layer.cell, name, 0) for name in ("dropout", "recurrent_dropout"))
    names = [cls.__name__ for cls in type(layer).__mro__ if not inventory.is_custom(cls)]
    return any(name.startswith(_RANDOM) for name in names) and getattr(layer, "rate", 1) != 0


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def gist(failure: BaseException) -> str:
    """An exception's own words, without the stack and the arguments that Keras adds."""
    text = re.sub(r"\x1b\[\d+m|\u200b", "", str(failure))
    text = re.split(r"(?:Call a|A)rguments received by|\[\[\{\{node|\n\w+ stopped at step", text)[0]
    text = re.sub(
        r'(?m)^\s*File ".*\n.*\n(?:\s*[~^]+\n)?|in user code:|Detected at node.*', "", text
    )
    text = " ".join(text.split())
    text = text if len(text) <= 700 else f"{text[:200]} ... {text[-480:]}"
    kind = "" if isinstance(failure, SafeLayersError) else f"{type(failure).__name__}: "
    return kind + text.removeprefix(kind)


def cause_and_fix(failure: BaseException) -> tuple[str, str]:
    """An error of ours ends in its fix. The cause is empty if there is only one sentence."""
    *cause, fix = re.split(r"(?<=\.) (?=[A-Z])", gist(failure))
    return " ".join(cause), fix


class evidence(Generic[T]):
    """A cached property that remembers a failure too."""

    def __init__(self, gather: Callable[["Subject"], T]) -> None:
        self.gather = gather

    def __get__(self, subject: "Subject", owner: type) -> T:
        if self not in subject.gathered:
            try:
                subject.gathered[self] = self.gather(subject)
            except Exception as failure:
                subject.gathered[self] = failure
        if isinstance(result := subject.gathered[self], Exception):
            raise result
        return result


@dataclasses.dataclass
class Step:
    """One training step: its loss, the peak of each gradient, or what it raised."""

    loss: float = math.nan
    peaks: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    failure: Exception | None = None


class Subject:
    def __init__(self, model: Any, data: Batch, batch_size: int | None) -> None:
        self.model, self.source, self.batch_size = model, data, batch_size
        self.gathered: dict[Any, Any] = {}
        self.findings: list[Finding] = []  # so far

    def found(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def unless_explained(self, *codes: str) -> None:
        """Leave out a rule that would only see the symptoms of one of these findings."""
        if self.found(*codes):
            raise NotRun("an earlier finding must be mended first")

    @evidence
    def data_fault(self) -> str:
        """Why the data cannot be read as batches, if it cannot."""
        model = self.model
        inputs = None if probes.has_own_objective(model) else getattr(model, "inputs", None)
        fixed = next((x.shape[0] for x in getattr(model, "inputs", None) or ()), None)
        try:
            if feeds.is_stream(self.source.x):
                batches.check_source(inputs, self.source.x)
            self._sample = feeds.read(*self.source, self.batch_size or fixed)
            self._sample.fixed_size |= fixed is not None
            if self._sample.is_stream:
                batches.check_batch(inputs, tuple(self._sample.seen[0]))
        except Exception as failure:
            return gist(failure)
        return ""

    @property
    def data(self) -> Sample:
        if self.data_fault:
            raise NotRun("the data cannot be read as batches")
        return self._sample

    @evidence
    def batch(self) -> Batch:
        """The batch that most rules look at: one free of NaN, if there is one."""
        clean = (batch for batch in self.data.batches if not len(feeds.bad_rows(batch)))
        return next(clean, self.data.batches[0])

    @evidence
    def reset(self) -> Callable[[], Any]:
        """Builds the model. The result puts it back at the start of training."""
        x = self.batch.x
        if not self._is_built:
            with contextlib.suppress(Exception):  # a hand-written step may never call the model
                passes.build(self.model, x)
        if not self._is_built and probes.has_own_objective(self.model):
            with contextlib.suppress(Exception):  # the survey will meet the same failure
                probes.build_by_step(self.model, self.batch)
        trainers = optimizers.of(self.model)
        if len(trainers) == 1:
            probes.build_optimizer(self.model)
        state = isolation.training_state(self.model, trainers)
        rates = map(optimizers.rate_variable, trainers)
        return snapshots.keep_values([*state, *(rate for rate in rates if rate is not None)])

    @property
    def _is_built(self) -> bool:
        return all(layer.built for layer in [self.model, *self.layers])

    @evidence
    def forward(self) -> passes.Forward:
        self.reset()
        return passes.Forward(self.model)

    @evidence
    def inference(self) -> Pass:
        forward = self.forward
        try:
            return forward(self.batch.x)
        except Exception as failure:
            raise NotRun("the model cannot be called on a batch") from failure

    @property
    def layers(self) -> list[Any]:
        return inventory.visible_layers(self.model)

    @property
    def stateful_layers(self) -> list[Any]:
        inner = inventory.sublayers(self.model)
        return [x for x in inner if isinstance(x, keras.layers.RNN) and x.stateful]

    @property
    def uses_batch_statistics(self) -> bool:
        norm = keras.layers.BatchNormalization
        return any(isinstance(x, norm) and x.trainable for x in inventory.sublayers(self.model))

    @evidence
    def typical(self) -> Pass:
        """A pass with the activations of training, which new moving statistics do not give."""
        inference = self.inference
        return self.forward(self.batch.x, True) if self.uses_batch_statistics else inference

    def targets_of(self, batch: Batch, result: Pass) -> list[Target]:
        def pairs(batch: Batch) -> list[tuple[Any, ...]]:
            return probes.losses(self.model, batch.y, result, batch.weights)

        own, pools = pairs(batch), [pairs(more) for more in self.data.labels]
        return [
            Target(
                self._output_name(result, index),
                index,
                loss,
                self.heads[index],
                result.outputs[index],
                result.masks[index],
                labels,
                weights,
                [(pool[i][1], pool[i][3]) for pool in pools],
            )
            for i, (loss, labels, index, weights) in enumerate(own)
            if isinstance(labels, np.ndarray) and result.outputs[index].ndim
        ]

    @staticmethod
    def _output_name(result: Pass, index: int) -> str:
        values = result.outputs[index]
        makers = (c.layer for c in result.calls if _same(c.y, values))
        if (maker := next(makers, None)) is not None:
            return f"output of {describe(maker)}"
        return "model's output" if len(result.outputs) == 1 else f"model's output {index}"

    @evidence
    def heads(self) -> list[Any]:
        return passes.heads(self.model, self.batch.x)

    @evidence
    def targets(self) -> list[Target]:
        """The outputs that a compiled loss scores."""
        result = self.typical
        if probes.has_own_objective(self.model) and not (self.survey and any(self.handovers)):
            raise NotRun("the step computes its loss in a way of its own")
        found = self.targets_of(self.batch, result)
        if not found:
            raise NotRun("no compiled loss scores the outputs")
        return found

    @property
    def known_targets(self) -> list[Target]:
        """The targets, for a rule that can do without them."""
        try:
            return self.targets
        except Exception:
            return []

    @evidence
    def is_trained(self) -> bool:
        """Whether the predictions suit their own labels far better than those of other samples."""
        with contextlib.suppress(Exception):
            return any(t.score(t.values) < 0.7 * t.blind_score(t.values) for t in self.targets)
        return False

    @evidence
    def tap(self) -> probes.GradientTap:
        self.reset()
        return probes.GradientTap(self.model)

    def step(self, batch: Batch) -> Step:
        try:
            logs, peaks = self.tap.step(*batch)
        except NotRun:
            raise
        except Exception as failure:
            return Step(failure=failure)
        names = ["loss"] if "loss" in logs else [name for name in logs if "loss" in name]
        return Step(sum(float(np.mean(logs[name])) for name in names), peaks)

    def first_step(self, batch: Batch) -> Step:
        try:
            return self.step(batch)
        finally:
            self.reset()

    @evidence
    def survey(self) -> list[Step]:
        """A first step on each batch."""
        self.tap  # noqa: B018
        # A SafeModel follows the layers' calls itself, and has settled the flags by then.
        watched = [] if isinstance(self.model, SafeModel) else inventory.sublayers(self.model)
        with (
            probes.flags_seen(list(filter(minds_the_flag, watched))) as self.flags,
            probes.handovers_seen(self.model) as self.handovers,
        ):
            first = self.first_step(self.batch)
        others = [] if first.failure else [b for b in self.data.batches if b is not self.batch]
        return [first, *map(self.first_step, others)]

    def require_a_step(self) -> None:
        if any(step.failure or not math.isfinite(step.loss) for step in self.survey):
            raise NotRun("the training step fails")

    def train(
        self,
        cycle: Sequence[Batch],
        rate: float | None = None,
        steps: int = _TRIAL_STEPS,
        enough: Callable[[list[Step]], bool] = lambda steps: False,
    ) -> list[Step]:
        """Some steps from the start, fewer if they are slow. The caller resets the model."""
        self.require_a_step()
        if rate is not None:
            optimizers.rate_variable(self.model.optimizer).assign(rate)
        is_late, made = feeds.countdown(_TRIAL_SECONDS), []
        for index in range(steps):
            made.append(self.step(cycle[index % len(cycle)]))
            late = index >= 2 and is_late()
            if late or not math.isfinite(made[-1].loss) or enough(made):
                break
        return made

    @evidence
    def trial(self) -> list[Step]:
        """The start of training, as compiled."""
        self.require_a_step()
        before = [snapshots.read(v) for v in self.tap.variables]
        try:
            steps = self.train(self.data.batches)
            after = map(snapshots.read, self.tap.variables)
            self.moves = [
                float(np.abs(a - b).max(initial=0)) for a, b in zip(after, before, strict=True)
            ]
            return steps
        finally:
            self.reset()
