"""The shapes on which a subclassed model's layers were built, kept in its file.

Keras builds a loaded model by calling it. A layer that only `compute_step` calls would stay
unbuilt, and its saved weights would be passed over.
"""

from typing import Any

from safelayers.frameworks import internals, introspection, keras


def layer_shapes(owner: Any) -> list[dict[str, Any]]:
    """For each of the layers in `owner`, its build config and those of its own layers."""
    if internals.graph_operations(owner) is not None:  # its own config builds them all
        return []
    return [
        {"kind": type(x).__name__, "build": x.get_build_config(), "layers": layer_shapes(x)}
        for x in introspection.sublayers(owner, recursive=False)
    ]


def build_layers(owner: Any, shapes: list[dict[str, Any]]) -> None:
    for layer, saved in zip(introspection.sublayers(owner, recursive=False), shapes, strict=False):
        if type(layer).__name__ != saved["kind"]:
            return  # the class has changed since, and Keras will say what it cannot load
        # A model with no `build` would be run on floats, which its layers may not take.
        runs = type(layer).build is keras.Model.build
        if saved["build"] and not layer.built and not runs:
            layer.build_from_config(saved["build"])
        build_layers(layer, saved["layers"])
