"""The description of one program. Its strings are keys of the tables in the other modules."""

import dataclasses

BATCH = 4


@dataclasses.dataclass(frozen=True)
class Output:
    task: str
    head: str
    tail: tuple[str, ...]
    ending: str
    kind: str  # "vector", "steps" or "image"
    padded: bool  # some of its steps are the input's padding
    masked: bool  # a Keras mask says which
    half_precision: bool
    label_form: str
    label_dtype: str
    marks: str | None  # how the labels say that a position is not to be scored
    weights: str | None
    smoothing: float
    class_weight: bool
    our_loss: bool
    states_from_logits: bool
    metric: str | None
    variant: str | None = None  # a loss in the place of the crossentropy
    more_metrics: str | None = None
    regression_loss: str | None = None  # in the place of the mean squared error
    regression_metrics: str | None = None  # "by_hand", "ours" or "ours_weighted"
    recipe: str | None = None  # "noise" or "rewards", which change the labels of a stock loss


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    safety: str  # "safe_model", "guard" or "parts_only"
    style: str
    source: str
    padding: str | None
    body: tuple[str, ...]
    outputs: tuple[Output, ...]
    outputs_by_name: bool
    objective: str | None
    overrides: tuple[str, ...]
    frozen_critic: bool
    policy: str
    optimizer: str
    optimizer_option: str | None
    mode: str  # "xla", "graph" or "eager"
    steps_per_execution: int
    loop: str
    training_rows: int
    test_rows: int
    callbacks: str | None = None
    planned_steps: int = 12  # A schedule is made for a run of this length.

    def __str__(self):
        lines = [_settings(self, but="outputs"), *map(_settings, self.outputs)]
        return "\noutput: ".join(lines)


def _settings(description, but=None):
    settings = vars(description).items()
    return " ".join(f"{name}={value}" for name, value in settings if value and name != but)
