"""A model that cannot express what it is to learn."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.checks import census, compare, curves, feeds, probes
from safelayers.checks.passes import Call, Pass
from safelayers.checks.report import Finding, NotRun, error, warning
from safelayers.checks.rules.endings import HEAD_CODES, LABEL_CODES
from safelayers.checks.scored import CROSSENTROPIES, Target
from safelayers.checks.subject import Subject, describe, minds_the_flag, multiplies
from safelayers.frameworks import inventory, tree
from safelayers.reading.proofs import SQUASHED, Kind

_ROWS_TO_FIT = 600


def _is_relu(layer: Any) -> bool:
    plain = type(layer).__name__ == "ReLU" and not getattr(layer, "negative_slope", 0)
    return plain or _activation(layer) in ("relu", "relu6")


def _activation(layer: Any) -> str:
    return getattr(getattr(layer, "activation", None), "__name__", "linear")


def dead_shares(subject: Subject) -> Iterator[tuple[Any, int, float]]:
    """Each ReLU layer, its number of units, and the share of them that never fire."""
    for call in subject.typical.calls:
        if _is_relu(call.layer) and call.y.ndim > 1:
            first = getattr(call.layer, "data_format", "") == "channels_first"
            others = tuple(np.delete(range(call.y.ndim), 1 if first else -1))
            fires = call.y.any(axis=others)
            yield call.layer, len(fires), 1 - fires.mean()


def dead_units(subject: Subject) -> Iterator[Finding]:
    outputs, rows = subject.typical.outputs, subject.batch.size
    blind = all(y.ndim > 0 and len(y) > 1 and (y == y[:1]).all() for y in outputs)
    for layer, units, share in dead_shares(subject):
        # A narrow layer beside the main path, as in a gate, may start dead by chance.
        mostly = units >= 16 and rows >= 16 and share >= 0.9 and not subject.is_trained
        if layer.trainable and (mostly or (share == 1 and (blind or units >= 8))):
            yield (error if share == 1 else warning)(
                f"{share:.0%} of the {units} units of {describe(layer)} are dead: their ReLU "
                f"gives 0 for all {rows} samples, so they get no gradient.",
                "Use the default kernel_initializer and bias_initializer, centre the inputs, or "
                'use activation="leaky_relu". If training killed them, lower the learning rate.',
            )
            return
    yield from _dead_outputs(subject)
    if not subject.found("dead_units") and not subject.is_trained:
        yield from _dead_narrows(subject)


def _dead_outputs(subject: Subject) -> Iterator[Finding]:
    for t in subject.known_targets:
        if t.head.kind is not Kind.RELU or t.family in CROSSENTROPIES or not t.same_shape:
            continue
        wanted = t.values[t.labels.reshape(t.values.shape) > 0]
        if len(wanted) >= 8 and (share := np.mean(wanted == 0)) > 0.6:
            yield warning(
                f"The {t.name} comes from a ReLU that is dead for {share:.0%} of the positive "
                "targets: it gives them 0, and they give it no gradient.",
                'Remove that activation, or use activation="softplus" to stay positive.',
            )


def _dead_narrows(subject: Subject) -> Iterator[Finding]:
    """A ReLU that the whole of a sample must pass, and that is shut for many."""
    pairs = zip(subject.typical.calls, subject.inference.calls, strict=False)
    for index, (call, inferred) in enumerate(pairs):
        y, is_last = call.y, any(np.array_equal(call.y, out) for out in subject.typical.outputs)
        if not _is_relu(call.layer) or y.ndim < 2 or is_last or call.layer is not inferred.layer:
            continue
        if call.x.shape[:-1] != y.shape[:-1] or (y.ndim > 2 and y.shape[-1] > 1):
            continue
        y = y[call.x.any(axis=-1)]  # zeros give zeros until a bias has moved
        if len(y) < 16 or not call.layer.trainable:
            continue
        share = np.mean(~y.any(axis=-1))
        # One unit that is open by a hair will shut as it learns.
        is_shut = share >= 0.4 or (y.shape[-1] == 1 and y.mean() < 3 * y.std())
        if is_shut and _carries_everything(subject, index):
            yield warning(
                f"All that the model sees must pass the {y.shape[-1]} ReLU "
                f"unit{'s' * (y.shape[-1] > 1)} of {describe(call.layer)}. Where that is 0, "
                f"{f'as for {share:.0%} of the samples' if share else 'as it nearly is for some'}, "
                "all samples look alike and give it no gradient.",
                'Give it more units, such as 16, or activation="leaky_relu".',
            )
            return


def _carries_everything(subject: Subject, index: int) -> bool:
    before = subject.inference
    after = subject.forward(subject.batch.x, nudges={index: -before.calls[index].y})
    pairs = [pair for pair in zip(before.outputs, after.outputs, strict=True) if pair[0].ndim]
    return any(np.ptp(b, axis=0).max() < 1e-3 * np.ptp(a, axis=0).max() for a, b in pairs)


def dropped_logits(subject: Subject) -> Iterator[Finding]:
    targets = [t for t in subject.targets if t.family is not None]
    if not any(map(minds_the_flag, subject.layers)) and not probes.has_own_layers(subject.model):
        return
    # A pass in training is made only if nothing but a layer with weights could be the last to act.
    last = [call for call in subject.inference.calls if inventory.is_ready_made(call.layer)][-1:]
    is_plain = len(subject.inference.outputs) == 1 and not probes.has_own_layers(subject.model)
    if is_plain and last and multiplies(last[0].layer):
        return
    training = (
        subject.typical if subject.uses_batch_statistics else subject.forward(subject.batch.x, True)
    )
    for t in targets:
        if Kind.RELU in (t.head.kind, t.head.source()) or t.head.kind is Kind.DROPPED:
            continue  # which `wrong_head` has named
        if (found := _dropped(t, training, subject.inference)) is not None:
            what = "values" if t.family == "regression" else "logits"
            yield warning(
                f"In training, {found[0]} drops {found[1]:.0%} of the {what} of the {t.name}. No "
                "layer follows that could make up for it, so the loss punishes right answers.",
                "Move the Dropout before the last Dense or convolution.",
            )


def _dropped(t: Target, training: Pass, inference: Pass) -> tuple[str, float] | None:
    output = training.outputs[t.index]
    for call in training.calls:
        if (
            call.x.shape == call.y.shape
            and call.y.size == output.size
            and not multiplies(call.layer)
        ):
            share = np.mean((call.y == 0) & (call.x != 0))
            others = [c.y for c in inference.calls if c.layer is call.layer]
            if share and others and all(y.all() for y in others) and _becomes(t, call, output):
                return describe(call.layer), float(share)
    if t.units < 3:
        return None
    # No layer shows it, but dropped logits are equal, where others of their row are not.
    ties, usual = (_ties(x.outputs[t.index], t.axis) for x in (training, inference))
    return (compare.place(None), ties) if ties > 0.05 and not usual else None


def _becomes(t: Target, call: Call, output: np.ndarray) -> bool:
    z = call.y.reshape(output.shape).astype("float64")
    if t.head.kind is Kind.SIGMOID:
        z = 1 / (1 + np.exp(-z))
    elif t.head.kind is Kind.SOFTMAX:
        z = np.exp(z - z.max(t.axis, keepdims=True))
        z /= z.sum(t.axis, keepdims=True)
    return np.allclose(z, output, rtol=1e-2, atol=1e-4)


def _ties(output: np.ndarray, axis: int) -> float:
    steps = np.diff(np.sort(output, axis), axis=axis)
    is_clear = (output > 1e-6) & (output < 1 - 1e-4) | (output <= 0) | (output > 1)
    rows = steps.any(axis, keepdims=True) & is_clear.all(axis, keepdims=True)
    return float(np.mean((steps == 0) & rows))


def linear_model(subject: Subject) -> Iterator[Finding]:
    targets, calls = subject.targets, subject.inference.calls
    stack = [c for c in calls if multiplies(c.layer) and c.layer.trainable_weights]
    if len(stack) < 2 or len(targets) > 1:
        return
    hidden = (call.layer for call in itertools.takewhile(lambda call: call is not stack[-1], calls))
    if any(_is_relu(layer) or _activation(layer) != "linear" for layer in hidden):
        return
    widths = [stack[0].x.shape[-1], *(call.y.shape[-1] for call in stack)]
    if len(stack) == 2 and widths[1] < min(widths[0], widths[2]):
        return  # a matrix of low rank
    subject.unless_explained(*HEAD_CODES, *LABEL_CODES)
    rows = feeds.joined(subject.data.some_rows(_ROWS_TO_FIT))
    (t,) = subject.targets_with([rows])
    if not _is_affine(subject, t) or (y := _as_columns(t, t.pool[0][0])) is None:
        return
    x = np.column_stack([x.reshape(len(x), -1) for x in feeds.leaves(rows.x)]).astype("float64")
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
    if size < 3 or any(x.shape[0] != size for x in feeds.leaves(subject.batch.x)):
        raise NotRun("the batch has no rows to vary")
    if any(getattr(x.dtype, "kind", "O") not in "biuf" for x in feeds.leaves(subject.batch.x)):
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
