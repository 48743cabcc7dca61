"""How sample weights and masks line up with the positions that a loss or a metric scores."""

from typing import Any

from safelayers.backend import SafeLayersError, Tensor, ops, to_float, to_tensor


def fits(shape: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Whether two static shapes can be the same."""
    return len(shape) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(shape, other, strict=True)
    )


def spread(x: Tensor, like: Tensor, what: str) -> Tensor:
    """`x` over the shape of `like`, lined up from the batch axis (NumPy would use the last)."""
    given, wanted = tuple(x.shape), tuple(like.shape)
    while len(x.shape) > len(wanted) and x.shape[-1] == 1:
        x = ops.squeeze(x, -1)
    sizes = tuple(None if size == 1 else size for size in x.shape)
    if not fits(sizes, wanted[: len(sizes)]):
        raise SafeLayersError(
            f"{what} has shape {given}, but the scored positions have shape {wanted}. "
            f"Give one value a sample, {wanted[:1]}, or one a position."
        )
    for _ in wanted[len(sizes) :]:
        x = ops.expand_dims(x, -1)
    return ops.broadcast_to(x, ops.shape(like))


def sample_weights(sample_weight: Any, like: Tensor, owner: str) -> Tensor | None:
    """The user's weights as floats of the shape of `like`."""
    if sample_weight is None:
        return None
    return spread(to_float(to_tensor(sample_weight)), like, f"{owner}'s sample_weight")
