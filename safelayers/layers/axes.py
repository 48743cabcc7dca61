"""These functions work out what a reshape does to the axes of one sample, from the sizes alone."""

import itertools
import math
import operator
from collections.abc import Sequence

Sizes = tuple[int, ...]

# Each stands for an unknown size: it shares no factor with a real one.
_PRIMES = (1000003, 1000033, 1000037, 1000039, 1000081, 1000099, 1000117, 1000121)
_MAX_AXES_TO_PERMUTE = 7


def solve(source: Sequence[int | None], target: Sizes) -> tuple[Sizes, Sizes] | None:
    """Return both shapes with a size for every None and -1, or None if they cannot match."""
    known = math.prod(size for size in source if size is not None)
    wanted = math.prod(size for size in target if size != -1)
    if -1 in target:
        first = _PRIMES[0] * (wanted // math.gcd(known, wanted))
        placeholders = itertools.chain([first], itertools.cycle(_PRIMES[1:]))
    else:
        placeholders = itertools.chain([wanted // max(known, 1)], itertools.repeat(1))
    before = tuple(next(placeholders) if size is None else size for size in source)
    after = tuple(math.prod(before) // wanted if size == -1 else size for size in target)
    return (before, after) if math.prod(before) == math.prod(after) else None


def borders(sizes: Sizes) -> list[int]:
    """Return how many positions the first axis spans, then the first two, and so on."""
    return list(itertools.accumulate(sizes, operator.mul))


def merges_and_splits(before: Sizes, after: Sizes) -> bool:
    """Return whether each new axis is a run of whole old axes, or a part of a single one."""
    old, new = {1, *borders(before)}, {1, *borders(after)}
    return not any(
        any(low < border < high for border in old) and any(low < border < high for border in new)
        for low, high in itertools.pairwise(sorted(old & new))
    )


def permutation(before: Sizes, after: Sizes) -> Sizes | None:
    """Return the `Permute` pattern that the reshape was probably meant to be, if there is one."""
    if merges_and_splits(before, after) or len(before) > _MAX_AXES_TO_PERMUTE:
        return None
    orders = [
        order
        for order in itertools.permutations(range(1, len(before) + 1))
        if merges_and_splits(tuple(before[axis - 1] for axis in order), after)
    ]
    # One that needs no reshape afterwards is the likeliest, then the one that moves least.
    return min(
        orders,
        key=lambda order: (
            tuple(before[axis - 1] for axis in order) != after,
            sum(a > b for a, b in itertools.combinations(order, 2)),
        ),
        default=None,
    )


def masked_axes(before: Sizes, after: Sizes, masked: int) -> int | None:
    """Return how many new axes a mask over `masked` old ones covers, or None if it is lost."""
    if before[:masked] == after[:masked]:
        return masked
    positions = math.prod(before[:masked])
    for count, border in enumerate(borders(after), start=1):
        # The last axis holds features, which a mask does not cover, unless it holds the steps.
        is_last = count == len(after)
        if border % positions == 0 and (not is_last or (count <= masked and border == positions)):
            return count
    return None
