"""Layers with no activation between them, on data that needs one."""

import itertools
from collections.abc import Iterator

import numpy as np

from safelayers.checks import census, compare, curves, slicing
from safelayers.checks.layer_kinds import activation_of, is_relu, multiplies
from safelayers.checks.report import Finding, NotRun, warning
from safelayers.checks.rules.endings import HEAD_CODES, LABEL_CODES
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject
from safelayers.checks.wording import describe
from safelayers.frameworks import tree
from safelayers.reading.proofs import SQUASHED, Kind

_ROWS_TO_FIT = 600


def linear_model(subject: Subject) -> Iterator[Finding]:
    targets, calls = subject.targets, subject.inference.calls
    stack = [c for c in calls if multiplies(c.layer) and c.layer.trainable_weights]
    if len(stack) < 2 or len(targets) > 1:
        return
    hidden = (call.layer for call in itertools.takewhile(lambda call: call is not stack[-1], calls))
    if any(is_relu(layer) or activation_of(layer) != "linear" for layer in hidden):
        return
    widths = [stack[0].x.shape[-1], *(call.y.shape[-1] for call in stack)]
    if len(stack) == 2 and widths[1] < min(widths[0], widths[2]):
        return  # a matrix of low rank
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES)
    rows = slicing.joined(subject.data.some_rows(_ROWS_TO_FIT))
    (t,) = subject.targets_with([rows])
    if not _is_affine(subject, t) or (y := _as_columns(t, t.pool[0][0])) is None:
        return
    x = np.column_stack([x.reshape(len(x), -1) for x in slicing.leaves(rows.x)]).astype("float64")
    known, classes = np.isfinite(x).all(axis=1) & np.isfinite(y[0]).all(axis=1), y[1]
    if errors := curves.errors(x[known], y[0][known], classes):
        measure = "gets {:.0%} of the classes wrong" if classes else "leaves {:.0%} of the variance"
        yield warning(
            f"The model is linear: with no activation between them, its {len(stack)} layers from "
            f"{describe(stack[0].layer)} on do no more than one. The data is not: the best linear "
            f"fit {measure.format(errors[0])}, and a curved one {errors[1]:.0%}.",
            'Give each hidden layer activation="relu".',
        )


def _as_columns(t: Target, labels: np.ndarray) -> tuple[np.ndarray, bool] | None:
    """A column for each class or amount, and whether they are classes."""
    if t.family in CROSSENTROPIES or t.head.kind in SQUASHED:
        if (ids := census.classes_of(labels)) is None:
            return None
        return 1.0 * (ids[:, None] == np.unique(ids)), True
    if t.family == "regression" and labels.ndim <= 2:
        return labels.reshape(len(labels), -1).astype("float64"), False
    return None


def _is_affine(subject: Subject, t: Target) -> bool:
    """Whether a mix of two inputs gives that mix everywhere, up to the head. They are far from the
    data, on all of which a ReLU may be linear."""
    size, generator = subject.batch.size, np.random.default_rng(0)
    if size < 3 or any(x.shape[0] != size for x in slicing.leaves(subject.batch.x)):
        raise NotRun("the batch has no rows to vary")
    if any(getattr(x.dtype, "kind", "O") not in "biuf" for x in slicing.leaves(subject.batch.x)):
        return False
    count = size // 3

    def mix(x: np.ndarray) -> np.ndarray:
        return 0.3 * x[:count] + 0.7 * x[count : 2 * count]

    def probe(x: np.ndarray) -> np.ndarray:
        scale = 3 * (1 + float(np.abs(np.nan_to_num(x.astype("float64"))).max()))
        x = generator.normal(0, scale, x.shape).astype(
            x.dtype if x.dtype.kind == "f" else "float32"
        )
        x[-count:] = mix(x)
        return x

    try:
        result = subject.forward(tree.map_structure(probe, subject.batch.x))
    except Exception:
        return False  # it takes only some numbers, such as lengths
    output, is_squashed = result.outputs[t.index], t.head.kind in SQUASHED
    if is_squashed and t.head.source() is not Kind.LOGITS:
        return False
    arrays = [output, *(x for call in result.calls for x in (call.x, call.y))]
    tried = [x for x in arrays if not (is_squashed and np.array_equal(x.ravel(), output.ravel()))]
    tolerance = compare.tolerance(subject)
    return all(
        x.dtype.kind == "f"
        and x.shape[:1] == (size,)
        and not compare.gap(x[-count:], mix(x), tolerance)
        for x in tried
    )
