"""Only this module wraps the calls of layers, for all code that must see or change them."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safelayers.frameworks import KerasLayer, patching, wrap_method
from safelayers.guarding import dry_runs

# A key is a layer's id and the number of its earlier calls. It is the same in every forward pass.
CallKey = tuple[int, int]


@dataclasses.dataclass(eq=False)
class LayerCall:
    """This is one call of a layer, or of a bare operation in a functional model."""

    layer: KerasLayer
    key: CallKey
    parent: "LayerCall | None"  # This call is made inside that recorded one.
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Call the layer on `args` and `kwargs`, which may have been replaced."""
        return self.method(*self.args, **self.kwargs)


@contextlib.contextmanager
def record_calls(
    layers: Iterable[KerasLayer],
    on_call: Callable[[LayerCall], Any],
    *,
    all_threads: bool = False,
    instance_calls: bool = False,
) -> Iterator[None]:
    """Hand each call of these layers to `on_call`, which runs it and returns its outputs.

    The calls of a dry run that begins inside the block are not handed over.

    Args:
        all_threads: Also take the calls of other threads, such as TensorFlow's replicas.
        instance_calls: Also wrap a `call` that was set on the layer itself. By default that is
            left alone, since it may be a `tf.function` that has been traced already.
    """
    counts: Counter[int] = Counter()
    open_calls: list[LayerCall] = []
    began_in_dry_run = dry_runs.in_dry_run()

    def wrapper(layer: KerasLayer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if dry_runs.in_dry_run() and not began_in_dry_run:
            return method(*args, **kwargs)
        key, parent = (id(layer), counts[id(layer)]), open_calls[-1] if open_calls else None
        counts[id(layer)] += 1
        call = LayerCall(layer, key, parent, method, args, kwargs)
        open_calls.append(call)
        try:
            return on_call(call)
        finally:
            open_calls.remove(call)

    plain, quantized = [], []
    for layer in layers:
        own_call = vars(layer).get("call")
        if getattr(layer, "quantization_mode", None):
            quantized.append(layer)
        elif own_call is None or instance_calls or patching.is_wrapped(own_call):
            plain.append(layer)
    with (
        wrap_method(plain, wrapper, "call", all_threads),
        wrap_method(quantized, wrapper, "quantized_call", all_threads),
    ):
        yield
