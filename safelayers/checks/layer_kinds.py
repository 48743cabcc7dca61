"""This module tells what a Keras layer does, from its class and its settings."""

from safelayers.frameworks import KerasLayer, introspection, keras

_RANDOM = ("Dropout", "AlphaDropout", "Gaussian", "Random")


def depends_on_training_flag(layer: KerasLayer) -> bool:
    """Tell whether this is a layer of Keras's that acts otherwise in training."""
    if isinstance(layer, keras.layers.BatchNormalization):
        return True
    if isinstance(layer, keras.layers.RNN):
        return any(getattr(layer.cell, name, 0) for name in ("dropout", "recurrent_dropout"))
    names = [cls.__name__ for cls in type(layer).__mro__ if not introspection.is_custom(cls)]
    return any(name.startswith(_RANDOM) for name in names) and getattr(layer, "rate", 1) != 0


def has_kernel(layer: KerasLayer) -> bool:
    """Tell whether a layer has a kernel."""
    recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    inner = getattr(layer, "layer", layer)  # A wrapper is judged by the layer inside it.
    return recurrent or hasattr(inner, "kernel_initializer") or hasattr(inner, "forward_layer")


def is_relu(layer: KerasLayer) -> bool:
    plain = type(layer) is keras.layers.ReLU and not getattr(layer, "negative_slope", 0)
    return plain or activation_of(layer) in ("relu", "relu6")


def activation_of(layer: KerasLayer) -> str:
    return getattr(getattr(layer, "activation", None), "__name__", "linear")


def is_embedding(layer: KerasLayer) -> bool:
    return type(layer).call is keras.layers.Embedding.call
