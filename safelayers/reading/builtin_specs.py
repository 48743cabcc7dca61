"""This module lists what each of Keras's own losses and metrics assumes of the output and of the
labels.

A part of the user's own assumes nothing that we know, and nor does a subclass of a stock one. What
trying a part can show, such as that it broadcasts, is left to `laws.py`.
"""

import dataclasses
import enum
import functools
import inspect
from typing import Any, NamedTuple, Protocol

import numpy as np

from safelayers.frameworks import (
    KerasLoss,
    KerasMetric,
    containers,
    introspection,
    is_concrete,
    native,
    ops,
    to_numpy,
)
from safelayers.reading.head_inference import SOFTMAX_OR_SIGMOID, Head, Kind
from safelayers.reading.output_spec import OutputSpec, Shape


class Takes(enum.Enum):
    """This says what a loss or a metric takes the output for."""

    ANYTHING = enum.auto()
    PROBABILITIES = enum.auto()
    LOGITS = enum.auto()
    THRESHOLDED = enum.auto()  # The output is compared with thresholds.
    RANKS = enum.auto()  # Only the order of a row matters.
    CLASSES = enum.auto()  # The output holds the predicted ids themselves.


class Form(enum.Enum):
    """This says what shape a loss or a metric expects of the labels."""

    ANY = enum.auto()
    IDS = enum.auto()  # There is one label for each position.
    ROWS = enum.auto()  # There is one label for each class, and the classes exclude each other.
    UNITS = enum.auto()  # There is one label for each unit, which is yes or no by itself.
    TRANSCRIPTS = enum.auto()


class Holds(enum.Enum):
    """This says what values a loss or a metric expects of the labels."""

    ANYTHING = enum.auto()
    IDS = enum.auto()
    PROBABILITIES = enum.auto()  # Each label lies in [0, 1].
    DISTRIBUTIONS = enum.auto()  # Each label lies in [0, 1], and each row sums to 1.
    ZERO_OR_ONE = enum.auto()  # Each label is 0 or 1.
    BOOLEANS = enum.auto()  # A label is 0, or at least 1, which counts as true.


@dataclasses.dataclass(frozen=True)
class BuiltinSpec:
    takes: Takes = Takes.ANYTHING
    form: Form = Form.ANY
    holds: Holds = Holds.ANYTHING
    # This loss or metric of ours reads the head and the labels itself.
    replacement: str | None = None
    family: str | None = None  # A loss is sparse, categorical, binary, hinge, regression or ctc.
    reads_mask: bool = True
    pools_units: bool = False  # The metric counts all units together, as so many yes-or-no answers.
    needs_matrices: bool = False
    # It broadcasts no column, and takes a weight for each position. A test tries that, which
    # spares the commonest programs the trials.
    is_per_position: bool = False
    # The other fields come from the arguments of the loss or the metric.
    name: str = ""
    axis: int = -1
    ignore_class: int | None = None
    thresholds: tuple[float, ...] = ()  # These are empty if a variable holds them.
    classes: int | None = None
    counts_in_integers: bool = False

    def but(self, **changes: Any) -> "BuiltinSpec":
        return dataclasses.replace(self, **changes)


_SCORED = BuiltinSpec(Takes.PROBABILITIES, replacement="AutoCrossentropy()", is_per_position=True)
_SPARSE = _SCORED.but(form=Form.IDS, holds=Holds.IDS, family="sparse")
_CATEGORICAL = _SCORED.but(form=Form.ROWS, holds=Holds.DISTRIBUTIONS, family="categorical")
_BINARY = _SCORED.but(form=Form.UNITS, holds=Holds.PROBABILITIES, family="binary")
_SOFT = _BINARY.but(family=None, replacement=None, is_per_position=False)
_FOCAL = "AutoCrossentropy(focal_gamma=2)"
_BY_ID = BuiltinSpec(Takes.RANKS, Form.IDS, Holds.IDS, "AutoAccuracy()", is_per_position=True)
_BY_ROW = BuiltinSpec(Takes.RANKS, Form.ROWS, replacement="AutoAccuracy()", is_per_position=True)
_COUNTED = BuiltinSpec(
    Takes.THRESHOLDED, Form.UNITS, Holds.BOOLEANS, reads_mask=False, pools_units=True
)
_REGRESSION = BuiltinSpec(family="regression", is_per_position=True)
_IOU = BuiltinSpec(Takes.CLASSES, Form.IDS, Holds.IDS, "AutoIoU()", reads_mask=False)

# The key is the name of the class. A function goes by the same name, less its underscores.
_TABLE = {
    "SparseCategoricalCrossentropy": _SPARSE,
    "SparseCategoricalFocalCrossentropy": _SPARSE.but(replacement=_FOCAL),
    "CategoricalGeneralizedCrossEntropy": _SPARSE.but(replacement=None, is_per_position=False),
    "CategoricalCrossentropy": _CATEGORICAL,
    "CategoricalFocalCrossentropy": _CATEGORICAL.but(replacement=_FOCAL),
    "BinaryCrossentropy": _BINARY,
    "BinaryFocalCrossentropy": _BINARY.but(replacement=_FOCAL),
    "KLDivergence": _SOFT,
    "Dice": _SOFT.but(replacement="AutoDice()"),
    "Tversky": _SOFT,
    "CTC": BuiltinSpec(Takes.LOGITS, Form.TRANSCRIPTS, Holds.IDS, "CTCLoss()", "ctc"),
    "Hinge SquaredHinge": BuiltinSpec(family="hinge"),
    "CategoricalHinge": _BY_ROW.but(replacement=None),
    "MeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredLogarithmicError "
    "Huber LogCosh LogCoshError": _REGRESSION,
    "RootMeanSquaredError": _REGRESSION.but(replacement="AutoRMSE()", reads_mask=False),
    "R2Score": _REGRESSION.but(replacement="AutoR2()", reads_mask=False, needs_matrices=True),
    "Poisson CosineSimilarity Circle PearsonCorrelation ConcordanceCorrelation "
    "Mean Sum": BuiltinSpec(),
    "Accuracy": BuiltinSpec(Takes.CLASSES, replacement="AutoAccuracy()"),
    "BinaryAccuracy": BuiltinSpec(
        Takes.THRESHOLDED, Form.UNITS, Holds.ZERO_OR_ONE, "AutoAccuracy()", is_per_position=True
    ),
    "SparseCategoricalAccuracy SparseTopKCategoricalAccuracy": _BY_ID,
    "CategoricalAccuracy TopKCategoricalAccuracy": _BY_ROW,
    "Precision": _COUNTED.but(replacement="AutoPrecision()"),
    "Recall": _COUNTED.but(replacement="AutoRecall()"),
    "TruePositives TrueNegatives FalsePositives FalseNegatives": _COUNTED,
    "AUC": _COUNTED.but(takes=Takes.PROBABILITIES, replacement="AutoAUC()"),
    "PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity "
    "SpecificityAtSensitivity": _COUNTED.but(takes=Takes.PROBABILITIES),
    "F1Score FBetaScore": _COUNTED.but(
        holds=Holds.PROBABILITIES, replacement="AutoF1()", pools_units=False
    ),
    "IoU MeanIoU OneHotIoU OneHotMeanIoU": _IOU,
    "BinaryIoU": _IOU.but(
        takes=Takes.THRESHOLDED, form=Form.UNITS, holds=Holds.ZERO_OR_ONE, pools_units=True
    ),
}
KNOWN = {name.lower(): row for names, row in _TABLE.items() for name in names.split()}

# These are the settings of a built-in loss or metric that `_with_settings` reads as one value.
_SCALAR_SETTINGS = (
    "axis", "class_id", "from_logits", "from_sorted_ids", "ignore_class", "k",
    "multi_label", "num_classes", "sparse_y_pred", "sparse_y_true", "top_k",
)  # fmt: skip


def builtin_spec(part: KerasLoss | KerasMetric) -> BuiltinSpec | None:
    """Return what a built-in loss or metric assumes, as an instance or a function, or None for any
    other.
    """
    if isinstance(
        part, functools.partial
    ):  # It may bear its function's name, but not its defaults.
        return None if part.args else _spec_of_code(part.func, part.keywords, part.func)
    if hasattr(part, "__name__") or not hasattr(part, "__dict__"):
        return _spec_of_code(part, {}, part)
    code = introspection.function_of(part)
    if type(part).__name__ not in ("LossFunctionWrapper", "MeanMetricWrapper"):
        code = type(part)
    elif not inspect.isfunction(code):  # This is a partial, or a loss that serves as a metric.
        return builtin_spec(code)
    return _spec_of_code(code, introspection.arguments_of(part), part)


def _spec_of_code(code: Any, settings: dict[str, Any], part: Any) -> BuiltinSpec | None:
    if not introspection.is_built_in_function(code):
        return None
    name = code.__name__
    if (row := KNOWN.get(name.replace("_", "").lower())) is None:
        return None
    return _with_settings(row.but(name=name), {**vars(part), **settings}, part)


def _values_of(setting: object) -> list[Any] | None:
    """Flatten a number, list, tuple, array or tensor into Python's values, as Keras takes all.

    The result is None for a variable or a traced tensor, whose value may change with each step.
    """
    if isinstance(setting, list | tuple):
        parts = [_values_of(item) for item in setting]
        return None if None in parts else [value for part in parts for value in part or ()]
    if native.is_variable(setting) or (ops.is_tensor(setting) and not is_concrete(setting)):
        return None
    return np.ravel(to_numpy(setting) if ops.is_tensor(setting) else np.asarray(setting)).tolist()


def _with_settings(
    row: BuiltinSpec, settings: dict[str, Any], part: KerasLoss | KerasMetric
) -> BuiltinSpec:
    """Adjust a row of the table to the arguments that the loss or the metric was given."""
    given = {x: _values_of(settings[x]) for x in _SCALAR_SETTINGS if settings.get(x) is not None}
    if None in given.values():
        return BuiltinSpec(name=row.name)  # Nothing is assumed of a setting that may change.
    settings = settings | {
        x: values[0] for x, values in given.items() if values and len(values) == 1
    }
    get = settings.get
    axis = get("axis")  # For yes-or-no units, the axis only says where to average.
    has_axis = row.form in (Form.IDS, Form.ROWS) and isinstance(axis, int)
    row = row.but(axis=axis if has_axis else -1, ignore_class=get("ignore_class"))
    if get("from_logits") or containers.states_logits(part):
        row = row.but(takes=Takes.LOGITS)
    if "num_classes" in settings:
        row = row.but(counts_in_integers="int" in str(part.dtype))
    if get("from_sorted_ids"):
        return BuiltinSpec(name=row.name)
    if "sparse_y_true" in settings and row.takes is Takes.CLASSES:
        row = row.but(classes=get("num_classes"))
        row = row if get("sparse_y_pred") else row.but(takes=Takes.RANKS)
        return row if get("sparse_y_true") else row.but(form=Form.ROWS, holds=Holds.ANYTHING)
    if "beta" in settings and "average" in settings:  # Only an F-score has both.
        row = row if get("beta") == 1 else row.but(replacement=None)
        if get("threshold") is None:
            return row.but(takes=Takes.RANKS, form=Form.ROWS, holds=Holds.ANYTHING)
    if get("k") and row.replacement:
        row = row.but(replacement=f"AutoAccuracy(top_k={get('k')})")
    if get("class_id") is not None and row.replacement:
        row = row.but(replacement=row.replacement.replace("()", f"(class_id={get('class_id')})"))
    if str(getattr(get("curve"), "value", "")) == "PR":
        row = row.but(replacement='AutoAUC("PR")')
    picks = any(get(x) is not None for x in ("class_id", "top_k", "label_weights"))
    row = row.but(pools_units=row.pools_units and not picks and not get("multi_label"))
    if get("top_k") is not None and get("init_thresholds") is None:
        return row.but(takes=Takes.RANKS)
    if row.takes is Takes.THRESHOLDED:
        thresholds = get("threshold", 0.5) if get("thresholds") is None else get("thresholds")
        row = row.but(thresholds=tuple(map(float, _values_of(thresholds) or ())))
    return row


class LossSpec(NamedTuple):
    """A loss spec tells what an output's loss, ours or built in, says of that output and its
    labels.
    """

    name: str = ""
    family: str | None = None
    logits: bool | None = None
    ignore_class: int | None = None
    axis: int = -1

    @property
    def has_classes(self) -> bool:
        return self.family in ("sparse", "categorical")

    @property
    def classifies(self) -> bool:
        return self.has_classes or self.family == "binary"


class LabelSettings(Protocol):
    """This is what is known here of a `LabelReader`, whose module imports this one."""

    owner: str
    task: str | None
    from_logits: bool | None
    ignore_class: int | None
    axis: int

    def read_for_metric(
        self, y_true: Any, y_pred: Any, sample_weight: Any, order_only: bool = False
    ) -> Any: ...


def loss_spec(loss: KerasLoss, head: Head, labels: Shape, output: Shape) -> LossSpec:
    """Read a loss's assumptions.

    `labels` and `output` are shapes. A `LabelReader` may stand for its loss.
    """
    if getattr(loss, "takes_transcripts", False):
        return LossSpec(type(loss).__name__, "ctc")
    if (reader := own_reader(loss)) is not None:
        spec = OutputSpec(head, labels, output, reader.axis, reader.ignore_class, reader.task)
        logits = reader.from_logits
        if logits is None and head.kind in (*SOFTMAX_OR_SIGMOID, Kind.PROBABILITIES, Kind.LOGITS):
            logits = head.kind is Kind.LOGITS
        return LossSpec(reader.owner, spec.family, logits, reader.ignore_class, reader.axis)
    if (row := builtin_spec(loss)) is None:
        return LossSpec()
    logits = {Takes.LOGITS: True, Takes.PROBABILITIES: False}.get(row.takes)
    if row.family == "hinge" and head.kind not in SOFTMAX_OR_SIGMOID:
        logits = True  # Margins are no logits, but they too change class at 0.
    return LossSpec(row.name, row.family, logits, row.ignore_class, row.axis)


def own_reader(part: KerasLoss | KerasMetric) -> LabelSettings | None:
    """Return the `LabelReader` of one of our losses or metrics, or None."""
    reader = getattr(part, "reader", part)
    return reader if hasattr(reader, "read_for_metric") else None
