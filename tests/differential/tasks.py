"""What an output is trained for."""

import dataclasses

CLASSES = 4
IGNORED = -1
REGRESSIONS = "regression", "one_target"
CLASS_WEIGHTS = (0.5, 2.0, 1.0, 3.0)


@dataclasses.dataclass(frozen=True)
class Task:
    units: int
    activation: str | None
    label_forms: tuple[str, ...] = ("rows",)
    label_dtypes: tuple[str, ...] = ("float32",)
    marks: tuple[str, ...] = ()
    crossentropy: bool = True
    odds: float = 1


TASKS = {
    "sparse": Task(
        CLASSES,
        "softmax",
        ("flat", "column"),
        ("int32", "int64", "int8", "float32"),
        ("ignore_class",),
        odds=5,
    ),
    "categorical": Task(
        CLASSES,
        "softmax",
        ("rows", "soft"),
        ("float32", "float64", "int32"),
        ("zero_rows",),
        odds=3,
    ),
    "binary": Task(
        1, "sigmoid", ("flat", "column"), ("float32", "int32", "bool"), ("ignore_class",), odds=2
    ),
    "multilabel": Task(3, "sigmoid", ("rows", "soft"), ("float32", "uint8"), odds=1.5),
    "regression": Task(2, None, crossentropy=False),
    "one_target": Task(1, None, ("flat", "column"), crossentropy=False, odds=0),
    "perceptual": Task(2, None, crossentropy=False),
    "ctc": Task(CLASSES, "softmax", ("flat",), ("int32",), crossentropy=False, odds=1.5),
}
