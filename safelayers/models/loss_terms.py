"""This module turns the loss that `compute_step` returned into scalars."""

import inspect
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Tensor, keras, ops, to_tensor, tree
from safelayers.guarding import finite_checks
from safelayers.reading import broadcasting


def check_signature(compute_step: Any) -> None:
    signature = inspect.signature(compute_step)
    try:
        signature.bind("x", "y", "sample_weight", "training")
    except TypeError:
        raise SafeLayersError(
            f"compute_step takes {signature}, but it gets the batch unpacked. Declare it as: "
            "def compute_step(self, x, y, sample_weight, training)",
            "invalid_step",
        ) from None


def scalar_terms(result: Any, x: Any, sample_weight: Any) -> tuple[dict[str | None, Tensor], Any]:
    """Return the loss terms by name, and the predictions. A lone term has the name None."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise SafeLayersError(
            f"compute_step returned a {type(result).__name__}, but must return a pair. "
            "End it with: return loss, y_pred",
            "invalid_step",
        )
    loss, y_pred = result
    if not isinstance(loss, dict):
        return {None: as_scalar(loss, "a loss", x, sample_weight)}, y_pred
    if list(loss) == ["loss"]:
        return scalar_terms((loss["loss"], y_pred), x, sample_weight)
    if not loss or "loss" in loss or not all(isinstance(name, str) for name in loss):
        raise SafeLayersError(
            f"compute_step returned a dict with the keys {list(loss)}. Give each term a name "
            'other than "loss", under which their sum is logged.',
            "invalid_step",
        )
    terms: dict[str | None, Tensor] = {
        name: as_scalar(term, f"the term {name!r}", x, sample_weight) for name, term in loss.items()
    }
    return terms, y_pred


def as_scalar(term: Any, what: str, x: Any, sample_weight: Any) -> Tensor:
    if term is None or tree.is_nested(term):
        raise SafeLayersError(
            f"compute_step returned {what} that is a {type(term).__name__}. Return a scalar, a "
            "vector with one loss a sample, or a dict of either, and then the predictions.",
            "invalid_step",
        )
    term = ops.cast(to_tensor(term), keras.backend.floatx())
    shape, size = tuple(term.shape), finite_checks.batch_size(x)
    if not shape:
        return term
    rows = (size if isinstance(size, int) else None,)
    if not broadcasting.fits(shape[:1], rows) or set(shape[1:]) - {1}:
        fix = "Average over the other axes: ops.mean(loss, axis=-1)"
        if len(shape) == 2 and shape[0] == shape[1]:
            fix = (
                "If a term of shape (batch, 1) was added to one of shape (batch,), they were "
                f"broadcast: take term[:, 0] first. If not: {fix}"
            )
        raise SafeLayersError(
            f"compute_step returned {what} of shape {shape}, but a loss is a scalar, or has one "
            f"value a sample, shape {rows}. {fix}",
            "invalid_step",
        )
    term = ops.reshape(term, (-1,))
    if tree.is_nested(sample_weight):
        raise SafeLayersError(
            f"compute_step returned {what} with one value a sample, but there are several sample "
            "weights. Apply the right one yourself, and return a scalar.",
            "invalid_step",
        )
    weights = broadcasting.sample_weights(sample_weight, term, f"For {what}, compute_step")
    if weights is not None:
        term = ops.where(ops.equal(weights, 0), 0.0, term) * ops.cast(weights, term.dtype)
    return ops.mean(term)
