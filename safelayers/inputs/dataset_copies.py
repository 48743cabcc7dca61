"""Copies of a dataset, made through its graph. Importing this imports TensorFlow."""

from typing import Any

import tensorflow as tf

from safelayers.errors import SafeLayersError
from safelayers.inputs.dataset_assertions import WithOurErrors


def _graph_of(dataset: tf.data.Dataset) -> Any:
    """Return the dataset's graph, with the values of its variables.

    Beyond 2 GB it comes back empty.
    """
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def _from_graph(graph: tf.compat.v1.GraphDef, original: tf.data.Dataset) -> tf.data.Dataset:
    """Build the dataset that a graph describes."""
    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    copy = tf.data.experimental.from_variant(variant, original.element_spec)
    copy.kept_alive = original  # TensorFlow holds the graph's Python functions only weakly.
    return WithOurErrors(copy)


def has_miniature(dataset: tf.data.Dataset) -> bool:
    return isinstance(dataset, WithOurErrors) and dataset.miniature is not None


def detached(dataset: tf.data.Dataset, whole: bool = False) -> tf.data.Dataset:
    """Return a copy with random state of its own: reading it changes no epoch of the original.

    Going through a graph copies every variable, but would share the shuffles' generators. Of a
    pipeline over arrays only a miniature is copied, unless it must be `whole`.
    """
    if has_miniature(dataset) and not whole:
        dataset = dataset.miniature()
    graph = _graph_of(dataset)
    if not graph.node:
        raise SafeLayersError(
            "ImageSummary cannot copy this dataset, which holds over 2 GB of arrays, and reading "
            "it would change the order of training. Pass some of the arrays: data=images[:8].",
            "too_large",
        )
    shufflers = {
        node.input[-1] for node in graph.node if node.op in ("ShuffleDatasetV3", "RandomDatasetV2")
    }
    constants = {node.name: node.attr["value"].tensor for node in graph.node if node.op == "Const"}
    for node in graph.node:
        if node.name in shufflers:
            node.op = "DummySeedGenerator"
            node.ClearField("attr")
        elif node.op.startswith("CacheDataset") and any(constants[node.input[1]].string_val):
            node.op = "Identity"  # A cache in a file allows only one reader while it fills.
            del node.input[1:]
            node.ClearField("attr")
            node.attr["T"].type = tf.variant.as_datatype_enum
    return _from_graph(graph, dataset)
