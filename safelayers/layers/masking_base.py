"""These layers give masks to symbolic tensors while a Keras 3 functional model is built.

tf_keras needs none of this, since it runs `call` on placeholders.
"""

from typing import Any

import keras as keras3

from safelayers.frameworks import (
    Layer,
    Tensor,
    get_mask,
    register,
    set_mask,
    tree,
)


def placeholder(shape: tuple[Any, ...], dtype: str) -> Tensor:
    return keras3.KerasTensor(shape, dtype)


@register
class MaskOf(Layer):
    """This layer returns the mask of its input, which makes that mask a node of the graph."""

    def __init__(self, rank: int, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.rank = rank

    def call(self, inputs: Tensor) -> Tensor:
        return get_mask(inputs)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return placeholder(inputs.shape[: self.rank], "bool")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rank": self.rank}


class MaskingLayer(Layer):
    """This base is for layers that give a bare `placeholder` as the mask of a symbolic output.

    Keras 3.12 wires that mask into the graph as an argument of the next layer, and so may a user.
    It is therefore replaced by a node that reads the real mask when the model runs.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        for output in tree.flatten(outputs):
            if isinstance(output, keras3.KerasTensor) and (mask := get_mask(output)) is not None:
                set_mask(output, None)
                set_mask(output, MaskOf(len(mask.shape))(output))
        return outputs
