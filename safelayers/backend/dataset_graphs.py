"""What the steps of a `tf.data.Dataset` tell about its randomness."""

from collections.abc import Iterator
from typing import Any

_DRAWS = ("RandomUniform", "RandomStandardNormal", "RandomNormal", "TruncatedNormal", "Gamma")


def _steps(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _steps(source)


def _operations(step: Any) -> Iterator[str]:
    for function in step._functions():
        graph = function.function.graph.as_graph_def()
        yield from (node.op for node in graph.node)
        yield from (node.op for inner in graph.library.function for node in inner.node_def)


def draws_in_a_map(dataset: Any) -> bool:
    """Whether some `map` draws random numbers, as augmentation does."""
    return any(
        "Map" in type(step).__name__
        and any(draw in op for op in _operations(step) for draw in _DRAWS)
        for step in _steps(dataset)
    )


def caches_its_draws(dataset: Any) -> bool:
    return any("Cache" in type(step).__name__ and draws_in_a_map(step) for step in _steps(dataset))


def remembers_its_passes(dataset: Any) -> bool:
    """Whether one pass over the dataset can change the next."""
    return any(
        any(word in type(step).__name__ for word in ("Shuffle", "Random", "Variant"))
        or any(function.function.variables for function in step._functions())
        for step in _steps(dataset)
    )
