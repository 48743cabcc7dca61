"""This module copies and restores many variables on torch, in a few operations and with no wait.

No `where` takes a list of tensors. So the variables are seen as integers, on which adding
`stop * (old - new)` is exact, even for NaN.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from safelayers.frameworks.config import KerasVariable, Tensor, Tensors

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# To view each parameter as integers in every step would take an operation for each.
_views = WeakTensorKeyDictionary()


def _bits(variable: KerasVariable) -> Tensor:
    value = variable._value
    bits = _views.get(value)
    if bits is None or bits.data_ptr() != value.data_ptr() or bits.shape != value.shape:
        bits = _views[value] = value.data.view(_INTEGERS[value.element_size()])
    return bits


def _by_kind(bits: Tensors, places: Iterable[int]) -> Iterable[list[int]]:
    """Group the places, since one kernel takes only tensors of one width on one device."""
    groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for place in places:
        groups.setdefault((bits[place].dtype, bits[place].device), []).append(place)
    return groups.values()


def copies(variables: Sequence[KerasVariable]) -> Tensors:
    bits = list(map(_bits, variables))
    made: dict[int, Tensor] = {}
    for group in _by_kind(bits, range(len(bits))):
        made.update(zip(group, torch._foreach_add([bits[n] for n in group], 0), strict=True))
    return [made[place] for place in range(len(bits))]


def value_of_copy(variable: KerasVariable, copy: Tensor) -> Tensor:
    return copy.view(variable._value.dtype)


def rollback_if(stop: Tensor, variables: Sequence[KerasVariable], before: Tensors) -> None:
    bits = list(map(_bits, variables))
    storages = [x.untyped_storage().data_ptr() for x in bits]
    users = Counter(storages)
    for group in _by_kind(bits, (n for n, x in enumerate(storages) if users[x] == 1)):
        new, old = [bits[n] for n in group], [before[n] for n in group]
        torch._foreach_sub_(old, new)
        torch._foreach_mul_(old, stop.to(new[0]))
        torch._foreach_add_(new, old)
    # Tied weights share their memory, to which the sum would add twice. The earliest copy wins.
    for place in reversed(range(len(bits))):
        if users[storages[place]] > 1:
            torch.where(stop, before[place], bits[place], out=bits[place])
