"""The layers between the input and the head."""

import dataclasses
import functools
from collections.abc import Callable

from safelayers import KeepMask, SafeReshape
from tests.differential import pieces
from tests.differential.pieces import Block, layers
from tests.support import CONFIGURATION, keras

STEPS, TOKENS, L2 = 6, 7, 0.05
ANY = ("vector", "steps", "image")


@dataclasses.dataclass(frozen=True)
class Source:
    kind: str
    shape: tuple[int, ...]
    make: Callable = lambda kit, padded: []
    dtype: str = "float32"


def _embedding(kit, padded):
    return [layers.Embedding(TOKENS, 4, mask_zero=padded, **kit.drawn("embeddings"))]


SOURCES = {
    "table": Source("vector", (5,)),
    "tokens": Source("steps", (STEPS,), _embedding, "int32"),
    "frames": Source("steps", (STEPS, 3), lambda kit, padded: [layers.Masking()] * padded),
    "pictures": Source("image", (STEPS, STEPS, 2)),
}


@dataclasses.dataclass(frozen=True)
class Part:
    """`make(kit)` gives the layers. `on_padding` says when padding changes no real result:

    "blind": always. "masked": if the mask arrives. "causal": if the padding trails; the mask is
    then lost, unless `keeps_mask()`. None: never.
    """

    make: Callable
    takes: tuple[str, ...] = ANY
    gives: str | None = None
    on_padding: str | None = None
    keeps_mask: Callable = lambda: False
    penalises: bool = False
    loops: bool = False  # which is slow to compile
    stateful: bool = False  # which needs a guard on JAX, and batches of one size
    odds: float = 1


@functools.cache
def _recurrent_layers_keep_masks():
    x = layers.Masking()(keras.Input((2, 1)))
    return getattr(layers.GRU(1, return_sequences=True)(x), "_keras_mask", None) is not None


def _forward(*kinds):
    def make(kit):
        return [kit.recurrent(kind, return_sequences=True) for kind in kinds]

    keeps = _recurrent_layers_keep_masks
    return Part(make, ("steps",), on_padding="causal", keeps_mask=keeps, loops=True, odds=0.6)


def _stateful(kit):
    """Each batch goes on from the last one. On JAX stock Keras drops that state, unless tracked."""
    rnn = kit.recurrent(layers.SimpleRNN, return_sequences=True, stateful=True)
    return [pieces.WithTrackedStates(rnn, tracks=CONFIGURATION == "jax" and not kit.ours)]


def _attention(causal):
    def attend(x, attention):
        return attention(x, x, use_causal_mask=causal)

    def make(kit):
        return [Block(attend, layers.MultiHeadAttention(2, 2, **kit.drawn("kernel")))]

    return Part(make, ("steps",), on_padding="masked", odds=0.6)


def _residual(kit):
    def wiring(x, add, narrow, wide):
        x = narrow(x)
        return add([x, wide(x)])

    return [Block(wiring, layers.Add(), kit.dense(4), kit.dense(4, "tanh"))]


def _shared(kit):
    def wiring(x, first, twice):
        return twice(twice(first(x)))

    return [Block(wiring, kit.dense(4), kit.dense(4, "tanh"))]


def _frozen(kit):
    parts = [kit.dense(4, "tanh"), layers.BatchNormalization()]
    for part in parts:
        part.trainable = False
    return parts


def _keep_mask(make, **traits):
    def wrapped(kit):
        return [(KeepMask if kit.ours else pieces.Remasked)(make(kit))]

    return Part(wrapped, ("steps",), on_padding="masked", **traits)


def _reshape(kit, shape):
    return (SafeReshape if kit.ours else layers.Reshape)(shape)


def _pooling(make, odds, **traits):
    return Part(make, ("steps",), "vector", "masked", odds=odds, **traits)


def _norm_of_one_step(pooling):
    return [pooling, layers.BatchNormalization(epsilon=0.1), layers.Flatten()]


def _conv1d(kit, padding):
    return kit.convolution(layers.Conv1D, 4, 3, padding=padding, activation="tanh")


def _conv2d(kit, kind, **options):
    return kit.convolution(kind, 3, 3, padding="same", activation="tanh", **options)


# Norms have a large epsilon, since a variance near 0 would magnify rounding.
PARTS = {
    "dense": Part(lambda kit: [kit.dense(4, "tanh")], on_padding="blind"),
    "relu": Part(lambda kit: [kit.dense(6, "relu")], on_padding="blind"),
    "gelu": Part(lambda kit: [kit.dense(4), layers.Activation("gelu")], on_padding="blind"),
    "residual": Part(_residual, on_padding="blind", odds=0.5),
    "shared": Part(_shared, on_padding="blind", odds=0.5),
    "frozen": Part(_frozen, on_padding="masked"),
    "dropout": Part(lambda kit: [kit.dropout()], on_padding="blind", odds=2),
    "batch_norm": Part(
        lambda kit: [layers.BatchNormalization(momentum=0.8, epsilon=0.1)],
        on_padding="masked",
        odds=2,
    ),
    "layer_norm": Part(lambda kit: [layers.LayerNormalization(epsilon=0.1)], on_padding="blind"),
    "regularised": Part(
        lambda kit: [kit.dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(L2))],
        on_padding="blind",
        penalises=True,
    ),
    "weight_penalty": Part(
        lambda kit: [pieces.Gain(penalised=True)], on_padding="blind", penalises=True
    ),
    "activity_penalty": Part(
        lambda kit: [kit.dense(4, "tanh"), pieces.ActivityPenalty()], penalises=True
    ),
    "conv1d": Part(lambda kit: [_conv1d(kit, "same")], ("steps",)),
    "causal_conv": Part(lambda kit: [_conv1d(kit, "causal")], ("steps",), on_padding="causal"),
    "gru": _forward(layers.GRU),
    "simple_rnn": _forward(layers.SimpleRNN),
    "two_lstms": _forward(layers.LSTM, layers.LSTM),
    "stateful_rnn": Part(_stateful, ("steps",), loops=True, stateful=True, odds=4),
    "attention": _attention(causal=False),
    "causal_attention": _attention(causal=True),
    "kept_conv": _keep_mask(lambda kit: _conv1d(kit, "same")),
    "kept_gru": _keep_mask(
        lambda kit: kit.recurrent(layers.GRU, return_sequences=True), loops=True, odds=0.4
    ),
    "kept_both_ways": _keep_mask(
        lambda kit: layers.Bidirectional(kit.recurrent(layers.SimpleRNN, return_sequences=True)),
        loops=True,
        odds=0.4,
    ),
    "kept_maximum": _pooling(
        lambda kit: [
            KeepMask(layers.GlobalMaxPooling1D()) if kit.ours else pieces.MaxOfRealSteps()
        ],
        0.5,
    ),
    "last_state": _pooling(lambda kit: [kit.recurrent(layers.LSTM)], 0.4, loops=True),
    "mean_of_steps": _pooling(lambda kit: [layers.GlobalAveragePooling1D()], 0.5),
    "mean_then_norm": _pooling(
        lambda kit: _norm_of_one_step(layers.GlobalAveragePooling1D(keepdims=True)), 0.5
    ),
    "attention_pooling_then_norm": _pooling(
        lambda kit: _norm_of_one_step(pieces.AttentionPooling(kit.dense(1, "tanh"))), 0.5
    ),
    "conv2d": Part(lambda kit: [_conv2d(kit, layers.Conv2D)], ("image",), odds=3),
    "down_and_up": Part(
        lambda kit: [layers.MaxPooling2D(), _conv2d(kit, layers.Conv2DTranspose, strides=2)],
        ("image",),
    ),
    "spatial_dropout": Part(lambda kit: [kit.dropout(layers.SpatialDropout2D)], ("image",)),
    "mean_of_pixels": Part(lambda kit: [layers.GlobalAveragePooling2D()], ("image",), "vector"),
    "rows_as_steps": Part(lambda kit: [_reshape(kit, (STEPS, -1))], ("image",), "steps"),
    "flatten": Part(lambda kit: [_reshape(kit, (-1,))], ("steps", "image"), "vector"),
}
