"""The walk back from an output uses private names. These fail when a release moves one."""

import numpy as np
import pytest

from safelayers.guarding import dry_runs
from safelayers.reading.head_inference import Kind, head_of
from tests.support import keras, ops

layers = keras.layers


def dense(x, activation=None):
    return layers.Dense(3, activation)(x)


def unbiased(x):
    return layers.Dense(3, use_bias=False)(x)


def cosine(x):
    return layers.Dot(-1, normalize=True)([dense(x), dense(x)])


def image(x):
    return layers.Reshape((2, 2, 3))(x)


def apply(function, *x):
    return layers.Lambda(lambda x: function(*x), output_shape=x[0].shape[1:])(list(x))


def resized(x):
    return layers.UpSampling2D(2, interpolation="bilinear")(image(x))


HEADS = {
    Kind.LOGITS: {
        "dense": dense,
        "no bias": lambda x: layers.Dense(3, use_bias=False)(x),
        "convolution": lambda x: layers.Conv1D(3, 2)(x),
        "dilated": lambda x: layers.Conv1D(3, 2, dilation_rate=2)(x),
        "transposed": lambda x: layers.Conv2DTranspose(3, 2, 2)(image(x)),
        "separable": lambda x: layers.SeparableConv2D(3, 2)(image(x)),
        "batch norm": lambda x: layers.BatchNormalization()(dense(x, "relu")),
        "layer norm": lambda x: layers.LayerNormalization()(dense(x, "sigmoid")),
        "log_softmax": lambda x: apply(ops.log_softmax, dense(x, "relu")),
        "scaled": lambda x: apply(lambda z: z / 0.5 * 3 - 1, dense(x)),
        "capped": lambda x: apply(lambda z: 30 * ops.tanh(z / 30), dense(x)),
        "residual": lambda x: layers.Add()([dense(x), dense(x, "relu")]),
        "mean": lambda x: layers.GlobalAveragePooling1D()(dense(x)),
        "max": lambda x: layers.GlobalMaxPooling1D()(dense(x)),
        "average pool": lambda x: layers.AveragePooling2D(2, padding="same")(image(dense(x))),
        "max pool": lambda x: layers.MaxPooling1D()(dense(x)),
        "resized": lambda x: resized(dense(x)),
        "repeated": lambda x: layers.UpSampling2D()(image(dense(x))),
        "dropout": lambda x: layers.Dropout(0.5)(dense(x)),
        "each step": lambda x: layers.TimeDistributed(layers.Dense(3))(x),
        "after a softmax": lambda x: dense(dense(x, "softmax")),
        "after a sigmoid": lambda x: dense(dense(x, "sigmoid")),
        "dot": lambda x: layers.Dot(-1)([dense(x), dense(x)]),
    },
    Kind.SOFTMAX: {
        "dense": lambda x: dense(x, "softmax"),
        "layer": lambda x: layers.Softmax()(dense(x, "relu")),
        "reshaped": lambda x: image(dense(x, "softmax")),
        "each step": lambda x: layers.TimeDistributed(layers.Dense(3, "softmax"))(x),
        "cropped": lambda x: layers.Cropping1D(1)(dense(x, "softmax")),
        "permuted": lambda x: layers.Permute((2, 1))(layers.Softmax(axis=1)(dense(x))),
    },
    Kind.SIGMOID: {
        "dense": lambda x: dense(x, "sigmoid"),
        "joined": lambda x: layers.Concatenate()([dense(x, "sigmoid"), dense(x, "sigmoid")]),
    },
    Kind.PROBABILITIES: {
        "mean": lambda x: layers.Average()([dense(x, "softmax"), dense(x, "softmax")]),
        "clipped": lambda x: apply(lambda p: ops.clip(p, 0.1, 0.9), dense(x, "sigmoid")),
        "pooled": lambda x: layers.GlobalAveragePooling1D()(dense(x, "softmax")),
        "resized": lambda x: resized(dense(x, "softmax")),
        "product": lambda x: layers.Multiply()([dense(x, "sigmoid"), dense(x, "sigmoid")]),
        "column": lambda x: layers.Lambda(lambda p: p[..., 1:2])(dense(x, "softmax")),
        "mixture": lambda x: layers.Dot(1)([dense(x, "softmax"), dense(x, "softmax")]),
    },
    Kind.DROPPED: {
        "softmax": lambda x: layers.Dropout(0.5)(dense(x, "softmax")),
        "sigmoid": lambda x: layers.Dropout(0.5)(dense(x, "sigmoid")),
        "spatial": lambda x: layers.SpatialDropout1D(0.5)(dense(x, "softmax")),
    },
    Kind.RELU: {"dense": lambda x: dense(x, "relu"), "layer": lambda x: layers.ReLU()(dense(x))},
    Kind.TANH: {"dense": lambda x: dense(x, "tanh")},
    Kind.UNKNOWN: {
        "mixed softmax": lambda x: unbiased(unbiased(dense(x, "softmax"))),
        "squared cosine": lambda x: apply(lambda c: c * c, cosine(x)),
        "cosine plus ones": lambda x: apply(lambda c: (c + ops.ones_like(c)) / 2, cosine(x)),
        "weighted sigmoids": lambda x: unbiased(dense(x, "sigmoid")),
        "shifted cosine": lambda x: apply(lambda c: (c + 1) / 2, cosine(x)),
        "hard sigmoid": lambda x: dense(x, "hard_sigmoid"),
        "swish": lambda x: dense(x, "swish"),
        "swish of a norm": lambda x: layers.Activation("swish")(layers.LayerNormalization()(x)),
        "clipped logits": lambda x: apply(lambda z: ops.clip(z, 0, 1), dense(x)),
        "shifted tanh": lambda x: apply(lambda t: 0.5 * t + 0.5, dense(x, "tanh")),
    },
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, heads in HEADS.items() for name in heads]
)
def test_kind_of_head(kind, name):
    x = keras.Input((4, 3))
    model = keras.Model(x, HEADS[kind][name](x))

    def read(x):
        y = model(x, training=True)
        return head_of(y), len(y.shape)

    head, rank = dry_runs.dry_run(read, ops.convert_to_tensor(np.ones((2, 4, 3), "float32")))
    assert head.kind is kind
    if kind is Kind.SOFTMAX:
        assert head.axis == rank - 1
