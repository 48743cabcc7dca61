"""What the steps of a `tf.data.Dataset` tell about its randomness."""

from collections.abc import Iterator
from typing import Any

OUR_OWN = "safelayers_own"  # the name of a Python call that changes no state of the user's
_DRAWS = ("RandomUniform", "RandomStandardNormal", "RandomNormal", "TruncatedNormal", "Gamma")


def _steps(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _steps(source)


def _nodes(step: Any) -> Iterator[Any]:
    for function in step._functions():
        graph = function.function.graph.as_graph_def()
        yield from graph.node
        yield from (node for inner in graph.library.function for node in inner.node_def)


def python_functions(dataset: Any) -> list[Any]:
    """Those of `from_generator`, `numpy_function` and `py_function`, anywhere in the dataset."""
    from tensorflow.python.ops.script_ops import _py_funcs

    nodes = (node for step in _steps(dataset) for node in _nodes(step) if OUR_OWN not in node.name)
    tokens = {node.attr["token"].s.decode() for node in nodes if "PyFunc" in node.op}
    return [_py_funcs._funcs[token] for token in tokens if token in _py_funcs._funcs]


def draws_in_a_map(dataset: Any) -> bool:
    """Whether some `map` draws random numbers, as augmentation does."""
    return any(
        "Map" in type(step).__name__
        and any(draw in node.op for node in _nodes(step) for draw in _DRAWS)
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
