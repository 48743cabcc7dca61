"""The step context holds what is known while a step or a dry run is under way.

Keras calls losses, metrics and layers with their tensors alone. The one context variable of the
core carries all else to them. Its value never changes: `updated` replaces it inside a block.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from safelayers.frameworks import KerasLayer, KerasModel, Tensor, setting
from safelayers.guarding.step import Step

P = ParamSpec("P")
T = TypeVar("T")


class ForwardPass(NamedTuple):
    """This records a call of a model, so that a loss can find what made an eager output."""

    model: KerasModel
    x: Any
    outputs: Any
    training: bool


@dataclasses.dataclass(eq=False)
class ComputeStepCall:
    """This is the state of one call of a SafeModel's `compute_step`.

    Penalties are regularisers and `add_loss` terms.
    """

    model: KerasModel
    x: Any
    sample_weight: Any
    training: bool
    adds_own_penalties: bool  # The step has read `losses`, or has left them to `compute_loss`.
    in_compute_loss: bool = False
    hides_penalties: bool = False  # The running `compute_loss` must leave them out.
    in_minimize: bool = False
    used_optimizers: set[str | None] = dataclasses.field(default_factory=set)


class StepContext(NamedTuple):
    """This is what losses, metrics and layers can know of a step. The defaults hold outside one."""

    step: Step | None = None
    compute_step: ComputeStepCall | None = None
    # In a dry run the values mean nothing, so no fault is reported and no optimizer runs.
    dry_run: bool = False
    in_update: bool = False  # An optimizer is running, and may call optimizers inside it.

    allowed: frozenset[str] = frozenset()  # Faults with these codes are not reported.
    ignores_faults: bool = False  # The running loss has a weight of 0, so none is reported.
    has_padded_labels: bool = False  # A `pipeline` has padded the labels with -1.
    # The message of each fault passes through these, the innermost first.
    annotations: tuple[Callable[[str], str], ...] = ()
    may_assert: bool = True  # An assertion calls Python, which an exported layer cannot do.
    exported_model: KerasModel | None = None  # Its calls give what its `predict` would.

    # A SafeModel multiplies a loss by this replica's share of the batch.
    replica_share: Tensor | None = None
    is_compiled_loss: bool = False  # Keras expects such a loss to be divided among the replicas.

    # These three tell a loss or a metric about an output. `reading/outputs.py` uses the first two.
    known_head: Callable[[Tensor], Any] | None = None
    forward_passes: Sequence[ForwardPass] = ()
    label_readers: list[tuple[Any, Tensor]] | None = None

    # The analysis of masks collects the tensors that a loss scores. The test of a lost mask needs
    # a tensor by which the step is differentiated.
    scored_tensors: list[Tensor] | None = None
    gradient_anchor: Tensor | None = None

    in_loss_or_metric: bool = False  # A network that is called there gets no training flag.
    finding_flag: bool = False  # This dry run is to show whether a step passes its own flag.
    # Inside `gradient` and its like, the first sees each layer before it runs, and the second is
    # called when another derivative begins.
    before_layer: Callable[[KerasLayer], None] | None = None
    on_inner_derivative: Callable[[], None] | None = None


_current: ContextVar[StepContext] = ContextVar("step_context", default=StepContext())  # noqa: B039


def current() -> StepContext:
    return _current.get()


def use(context: StepContext) -> setting[StepContext]:
    """Make this the context inside a `with` block."""
    return setting(_current, context)


def updated(**changes: object) -> setting[StepContext]:
    """Change some fields of the context inside a `with` block."""
    return use(current()._replace(**changes))  # type: ignore[arg-type]


def bound(function: Callable[P, T]) -> Callable[P, T]:
    """Tie a function to the present context. torch runs a backward pass on threads of its own."""
    context = current()

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with use(context):
            return function(*args, **kwargs)

    return run


def compute_step_of(model: KerasModel) -> ComputeStepCall | None:
    """Return the running call of this model's `compute_step`, if there is one."""
    call = current().compute_step
    return call if call is not None and call.model is model else None
