"""A GPU's default precision, emulated on torch's CPU."""

import contextlib


@contextlib.contextmanager
def tf32():
    """Round the operands of products to 10 bits, as tensor cores do.

    A product with a single row is left exact, since cuBLAS gives it another kernel.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    aten = torch.ops.aten
    operands = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.convolution: (0, 1)}

    def rounded(x):
        if x.dtype != torch.float32 or x.is_meta:
            return x
        bits = (x.contiguous().view(torch.int32) + 2**12) & -(2**13)
        return torch.where(x.isfinite(), bits.view(torch.float32), x)

    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            places = operands.get(function.overloadpacket, ())
            if places and args[places[0]].shape[0] > 1:
                args = [rounded(x) if n in places else x for n, x in enumerate(args)]
            return function(*args, **(kwargs or {}))

    with Rounding():
        yield
