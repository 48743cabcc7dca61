"""A subclassed model's file keeps the shapes on which its layers were built.

Keras builds a loaded model by calling it. A layer that only `compute_step` calls would stay
unbuilt, and its saved weights would be passed over.
"""

from typing import Any

from safelayers.frameworks import KerasLayer, internals, introspection, keras


def layer_shapes(owner: KerasLayer) -> list[dict[str, Any]]:
    """Return the build config of each layer in `owner`, with those of its own layers."""
    if internals.graph_operations(owner) is not None:
        # Such a model's own config builds all its layers.
        return []
    return [
        {"kind": type(x).__name__, "build": x.get_build_config(), "layers": layer_shapes(x)}
        for x in introspection.sublayers(owner, recursive=False)
    ]


def build_layers(owner: KerasLayer, shapes: list[dict[str, Any]]) -> None:
    for layer, saved in zip(introspection.sublayers(owner, recursive=False), shapes, strict=False):
        if type(layer).__name__ != saved["kind"]:
            return  # The class has changed since, and Keras will say what it cannot load.
        # A model with no `build` would be run on floats, which its layers may not take.
        runs = type(layer).build is keras.Model.build
        if saved["build"] and not layer.built and not runs:
            layer.build_from_config(saved["build"])
        build_layers(layer, saved["layers"])
