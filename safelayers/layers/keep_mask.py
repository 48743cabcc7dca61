"""`KeepMask` carries a mask through the layers that drop it."""

import functools
import math
import warnings
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import (
    KerasLayer,
    Tensor,
    get_mask,
    internals,
    introspection,
    is_symbolic,
    keras,
    ops,
    register,
    set_mask,
    to_float,
    tree,
    wrap_method,
)
from safelayers.layers.masking_base import MaskingLayer, placeholder
from safelayers.layers.reshaping import Shape
from safelayers.reading import sequences
from safelayers.reading.masked_normalization import NORMALISERS, normalise


def _layer_classes(*patterns: str) -> Any:
    """Return Keras's layers of these names, in as many dimensions as it has them."""
    names = [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]
    return tuple(getattr(keras.layers, name) for name in names if hasattr(keras.layers, name))


_MAXIMA = _layer_classes("MaxPooling{}D", "GlobalMaxPooling{}D")


class _MaskAdapter:
    """An adapter runs one kind of layer under a `(B, T)` mask.

    This base passes the mask to the layer.
    """

    def __init__(self, layer: KerasLayer) -> None:
        self.layer = layer

    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Any:
        x = sequences.fill(x, mask)
        set_mask(x, mask)
        return self.layer(x, **arguments)

    def masked_outputs(self) -> int:
        """Return how many of the outputs, from the first, are sequences."""
        return 1

    def output_mask(self, mask: Tensor) -> Tensor:
        return mask


class _Normalising(_MaskAdapter):
    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        return normalise(self.layer, sequences.fill(x, mask), mask)


class _Softmax(_MaskAdapter):
    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        # Keras would line the mask up with the last axes.
        return self.layer(sequences.fill(x, mask), mask=sequences.over(mask, x))


class _Recurrent(_MaskAdapter):
    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Any:
        # JAX lines a mask up with the last axes of a ConvLSTM's state, unless it has their rank.
        flags = sequences.over(mask, x) if len(x.shape) > 3 else mask
        on_cudnn = filter(internals.needs_right_padding, introspection.layers_in(self.layer))
        with warnings.catch_warnings(), wrap_method(on_cudnn, _by_padding, "inner_loop"):
            # Keras 3.16 warns that the mask ends here, which is no longer so.
            warnings.filterwarnings("ignore", ".* was passed an input with a mask attached")
            outputs = self.layer(sequences.fill(x, mask), mask=flags, **arguments)
        if not getattr(self.layer, "forward_layer", self.layer).go_backwards:
            return outputs
        # The results come last step first, padding and all. Move them onto the real steps.
        backwards = sequences.take(sequences.real_first(ops.flip(mask, 1)), sequences.ranks(mask))
        flat = tree.flatten(outputs)
        for i in range(self.masked_outputs()):
            flat[i] = sequences.fill(sequences.take(flat[i], backwards), mask)
        return tree.pack_sequence_as(outputs, flat)

    def masked_outputs(self) -> int:
        if not self.layer.return_sequences:
            return 0
        return 2 if getattr(self.layer, "merge_mode", "") is None else 1


def _by_padding(rnn: KerasLayer, cudnn_loop: Any, *, mask: Tensor, **arguments: Any) -> Any:
    """Run cuDNN's loop if each row begins with its real steps, and else the plain loop."""
    plain_loop = functools.partial(keras.layers.RNN.inner_loop, rnn)

    def run(loop: Any) -> Any:
        last, outputs, states = loop(mask=mask, **arguments)
        return last, outputs, list(states)

    suits_cudnn = ops.all(mask[:, 0]) & ~ops.any(mask[:, 1:] & ~mask[:, :-1])
    return ops.cond(suits_cudnn, lambda: run(cudnn_loop), lambda: run(plain_loop))


class _Global(_MaskAdapter):
    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        count = sequences.count(mask)[:, 0]
        if isinstance(self.layer, _MAXIMA):
            return sequences.fill(self.layer(sequences.fill(x, mask, -math.inf)), count > 0)
        share = ops.cast(ops.maximum(count, 1), "float32") / ops.cast(ops.shape(x)[1], "float32")
        return _divide(self.layer(sequences.fill(x, mask)), share)

    def masked_outputs(self) -> int:
        return 0


class _Window(_MaskAdapter):
    """This runs convolution or pooling, with each row placed so that padding moves no window."""

    def __init__(self, layer: KerasLayer) -> None:
        super().__init__(layer)
        size = (layer.pool_size if hasattr(layer, "pool_size") else layer.kernel_size)[0]
        self.span = (size - 1) * getattr(layer, "dilation_rate", (1,))[0] + 1
        self.stride = layer.strides[0]

    def length(self, steps_in: Any) -> Any:
        """Return the length of the output of a sample alone; at most 0 where no window fits."""
        reach = self.span if self.layer.padding == "valid" else 1
        return (steps_in - reach) // self.stride + 1

    def layout(self, count: Tensor, width: Any) -> tuple[Any, Any]:
        """Return the width to run the layer on, and where in it each sample must start."""
        if self.layer.padding != "same" or self.stride == 1:
            return width, 0
        # "same" pads in front by an amount that depends on the length modulo the stride, and
        # least at a multiple of it. Run at such a width, and make up the difference row by row.
        last_window = (count - 1) % self.stride + 1
        front = ops.maximum(self.span - last_window, 0) // 2
        return self.length(width) * self.stride, front - max(self.span - self.stride, 0) // 2

    @property
    def keeps_length(self) -> bool:
        return all(self.length(n) == n for n in (self.span, self.span + 1, self.span + 2))

    def run(self, x: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        count = sequences.count(mask)
        width, start = self.layout(count, ops.shape(x)[1])
        slots = sequences.positions(width) - start + ops.zeros_like(count)
        real = (slots >= 0) & (slots < count)
        packed = sequences.take(x, sequences.take(sequences.real_first(mask), slots))
        y = self.windows(packed, real, **arguments)
        if self.keeps_length:  # The results go back to their own steps, where their labels are.
            y = sequences.take(y, sequences.ranks(mask))
        return sequences.fill(y, self.output_mask(mask))

    def windows(self, x: Tensor, real: Tensor, **arguments: Any) -> Tensor:
        neutral = -math.inf if isinstance(self.layer, _MAXIMA) else 0
        return self.layer(sequences.fill(x, real, neutral), **arguments)

    def output_mask(self, mask: Tensor) -> Tensor:
        if self.keeps_length:
            return mask
        count = sequences.count(mask)
        return (sequences.positions(self.length(ops.shape(mask)[1])) < self.length(count)) & (
            count > 0
        )


class _Average(_Window):
    def windows(self, x: Tensor, real: Tensor, **arguments: Any) -> Tensor:
        if self.layer.padding != "same":
            return super().windows(x, real, **arguments)
        # Add empty windows at both ends, since on torch an older Keras repeats the edge.
        spare = -(-self.span // self.stride)
        margins = [(0, 0), (spare * self.stride,) * 2] + [(0, 0)] * (len(x.shape) - 2)
        y = self.layer(ops.pad(sequences.fill(x, real), margins), **arguments)
        flags = ops.pad(ops.cast(real, "float32"), margins[:2])[..., None]
        share = ops.average_pool(flags, self.span, self.stride, "same", "channels_last")[..., 0]
        return _divide(y, ops.where(share > 0, share, 1.0))[:, spare:-spare]


class _Transposed(_Window):
    def length(self, steps_in: Any) -> Any:
        shape = (1,) + (self.span,) * self.layer.rank + (1,)
        extra = self.layer.compute_output_shape(shape)[1] - self.span * self.stride
        return steps_in * self.stride + extra

    def layout(self, count: Tensor, width: Any) -> tuple[Any, Any]:
        return width, 0


def _divide(y: Tensor, share: Tensor) -> Tensor:
    """Turn an average that counted padding as zeros into an average over the real positions."""
    wide = to_float(y)
    return ops.cast(wide / sequences.over(ops.cast(share, wide.dtype), wide), y.dtype)


_ADAPTERS: tuple[tuple[Any, type[_MaskAdapter]], ...] = (
    ((keras.layers.RNN, keras.layers.Bidirectional), _Recurrent),
    (_layer_classes("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"), _Global),
    (_layer_classes("Conv{}DTranspose"), _Transposed),
    (_layer_classes("Conv{}D", "SeparableConv{}D", "DepthwiseConv{}D", "MaxPooling{}D"), _Window),
    (_layer_classes("AveragePooling{}D"), _Average),
)


def _adapter_for(layer: KerasLayer) -> _MaskAdapter:
    for classes, carrier in _ADAPTERS:
        if not isinstance(layer, classes):
            continue
        if carrier is not _Recurrent and layer.data_format != "channels_last":
            raise SafeLayersError(
                f"KeepMask carries the mask of axis 1, but for {layer.name!r} that axis holds the "
                "channels. Give the layer data_format='channels_last', with the steps on axis 1.",
                "invalid_argument",
            )
        return carrier(layer)
    if isinstance(layer, NORMALISERS):
        return _Normalising(layer)
    if isinstance(layer, keras.layers.Softmax):
        return _Softmax(layer)
    if getattr(layer, "supports_masking", False) is True and not isinstance(layer, keras.Model):
        return _MaskAdapter(layer)
    raise SafeLayersError(
        f"KeepMask got {layer}, and cannot tell what that does to the steps. It takes one RNN, "
        "Bidirectional, convolution or pooling layer: wrap each by itself, and use SafeReshape "
        "for Reshape.",
        "invalid_argument",
    )


@register
class KeepMask(MaskingLayer):
    """Carries the mask of axis 1 through an RNN, Bidirectional, convolution or pooling layer.

    Takes `(B, T, ...)` and gives what `layer` gives. At its real steps a sample has the values
    that it has alone, wherever its padding lies and whatever that holds. If the layer changes
    the length, the real steps come first and the mask is shortened to match.

    Examples:
        >>> x = SequenceMask()(np.array([[[1.0], [3.0], [5.0], [9.0], [9.0], [9.0]]]), [3])
        >>> y = KeepMask(keras.layers.AveragePooling1D(2, padding="same"))(x)
        >>> ops.convert_to_numpy(y)[0, :, 0].tolist()
        [2.0, 5.0, 0.0]
    """

    def __init__(self, layer: KerasLayer, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)  # The wrapped layer casts by its own policy.
        self._adapter = _adapter_for(layer)
        self.layer = layer

    def build(self, input_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
            self.layer.built = True

    def call(
        self, inputs: Tensor, initial_state: Any = None, mask: Tensor = None, training: Any = None
    ) -> Any:
        # `training` is declared so that it is passed here; Keras hands it on to the layer.
        arguments = {} if initial_state is None else {"initial_state": initial_state}
        mask = get_mask(inputs) if mask is None else mask
        if mask is None:
            return self.layer(inputs, **arguments)
        mask = sequences.step_mask(inputs, mask, "KeepMask")
        outputs = self._adapter.run(inputs, mask, **arguments)
        for output in tree.flatten(outputs)[: self._adapter.masked_outputs()]:
            set_mask(output, self._adapter.output_mask(mask))
        return outputs

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> Any:
        count = self._adapter.masked_outputs()
        if mask is None or not count:
            return None
        if is_symbolic(inputs):
            shape = tree.flatten(self.compute_output_spec(inputs))[0].shape
            mask = placeholder(shape[:2], "bool")
        else:
            mask = self._adapter.output_mask(sequences.step_mask(inputs, mask, "KeepMask"))
        return mask if count == 1 else [mask] * count

    def compute_output_shape(self, input_shape: Shape) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_output_spec(self, inputs: Tensor, *_: Any, **__: Any) -> Any:
        return self.layer.compute_output_spec(inputs)

    def reset_states(self) -> None:
        """Reset a stateful RNN."""
        self.layer.reset_states()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KeepMask":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})
