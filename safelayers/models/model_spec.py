"""A model's spec holds what is known of it until the next `compile`."""

import dataclasses
import functools

from safelayers.frameworks import KerasLayer, KerasMetric, KerasModel, KerasVariable, internals
from safelayers.models.compile_checks import CompileChecks
from safelayers.models.mask_analysis import LostMask
from safelayers.reading.head_inference import Head

_ATTRIBUTE = "_safelayers_spec"


@dataclasses.dataclass
class PhaseSpec:
    """This holds what a dry run of a SafeModel's training step, or of its test step, has shown."""

    # A step that runs eagerly needs these, since its tensors have no history.
    heads: dict[tuple[int, int], Head] = dataclasses.field(default_factory=dict)
    lost_masks: list[LostMask] = dataclasses.field(default_factory=list)
    # These are the variables that `compute_step` writes to, or None if that is not known.
    assigned: list[KerasVariable] | None = None
    # Of those, a backward pass may need these as they were before the write.
    overwritten: list[KerasVariable] = dataclasses.field(default_factory=list)
    has_failed: bool = False
    # If the masks could not be followed, this says why.
    why_masks_are_unknown: str | None = None


class ModelSpec:
    """This holds what is known of a compiled model.

    Keras does not look inside, so saves none of it.
    """

    def __init__(self, model: KerasModel) -> None:
        self.model, self._token = model, internals.compile_token(model)
        self.phases: dict[bool, PhaseSpec] = {}  # The key is the training flag.
        self.has_warned_of_masks = False
        # This says whether a hand-written `train_step` passes `training=True` to the model.
        self.passes_own_flag: bool | None = None
        # These are the weights that `minimize` gives to each optimizer, by the optimizer's key.
        self.minimized: dict[str | None, list[KerasVariable]] = {}
        # `compute_step` reads the `losses` of these layers. The key says whether it does so inside
        # `minimize`, and has the layer's id.
        self.penalty_reads: dict[tuple[bool, int], KerasLayer] = {}
        # Each term of `compute_step` has a mean. Each phase logs only its own terms.
        self.term_trackers: dict[str, KerasMetric] = {}
        self.term_names: dict[bool, set[str]] = {}

    @classmethod
    def of(cls, model: KerasModel) -> "ModelSpec":
        spec = vars(model).get(_ATTRIBUTE)
        if spec is None or spec._token is not internals.compile_token(model):
            spec = vars(model)[_ATTRIBUTE] = cls(model)
        return spec

    @functools.cached_property
    def compile_checks(self) -> CompileChecks:
        return CompileChecks(self.model)


def given_as_string(model: KerasModel, metric: KerasMetric) -> bool:
    """Return whether a guarded step gives this metric, made of a string, what its loss implies."""
    return _ATTRIBUTE in vars(model) and id(metric) in ModelSpec.of(model).compile_checks.strings
