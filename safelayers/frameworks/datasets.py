"""What we need of `tf.data` and it does not offer in public. Importing this imports TensorFlow."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import dataset_ops, from_tensor_slices_op, iterator_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from safelayers.errors import SafeLayersError
from safelayers.frameworks.config import Tensor, exempt_from_autograph
from safelayers.frameworks.dataset_errors import DATASET_MARK, dataset_message
from safelayers.frameworks.patching import shadowed

exempt_from_autograph()  # tf.data runs it, whatever the Keras backend is


def require(condition: Tensor, pieces: Sequence[Any]) -> None:
    """Stop the dataset unless `condition` holds. The message joins strings and small tensors."""

    def text(piece: Any) -> Tensor:
        plain = isinstance(piece, str) or piece.dtype == tf.string
        return piece if plain else tf.strings.format("{}", piece)

    message = tf.strings.join([DATASET_MARK, *map(text, pieces)])
    tf.raw_ops.Assert(condition=condition, data=[message])


def require_empty(message: Tensor) -> None:
    """Stop the dataset with a message that a Python function gave, unless it is empty."""
    message.set_shape(())
    require(tf.equal(message, ""), [message])


def cause(error: Exception) -> str:
    """What an exception says, without TensorFlow's node names and tracebacks."""
    text = str(getattr(error, "message", error))
    if ours := dataset_message(text):
        return ours
    if isinstance(error, tf.errors.OpError):
        lines = text.partition("\n\t [[")[0].rpartition("\n\n")[2].partition("\nTraceback")
        return re.sub(r"\{\{.*?\}\} ?|\[Op:.*", "", lines[0]).strip()
    if "in user code" in text:
        return text.strip().rpartition("\n\n")[2].strip()
    return f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """Turn TensorFlow's error for a failed `require` back into ours."""
    try:
        yield
    except tf.errors.OpError as error:
        if ours := dataset_message(error.message):
            raise SafeLayersError(ours) from None
        raise


class _Iterator(iterator_ops.OwnedIterator):
    def _next_internal(self) -> Any:
        with our_errors():
            return super()._next_internal()


class WithOurErrors(dataset_ops.UnaryUnchangedStructureDataset):
    """The same dataset. Iterating over it in Python raises a SafeLayersError for a `require`.

    `miniature` makes a dataset like it from a few of its samples, which is cheap to copy.
    `shuffles` says that it is a pipeline for training.
    """

    def __init__(
        self, dataset: Any, miniature: Callable[[], Any] | None = None, shuffles: bool = False
    ) -> None:
        self.miniature, self.shuffles = miniature, shuffles
        self._input_dataset = dataset
        super().__init__(dataset, dataset._variant_tensor)

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            return _Iterator(self)


def sliced_tensors(dataset: Any) -> Any:
    """The dense tensors of a dataset that comes straight from `from_tensor_slices`, else None."""
    dense = all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))
    if not dense or not isinstance(dataset, from_tensor_slices_op._TensorSliceDataset):
        return None
    return tf.nest.pack_sequence_as(dataset.element_spec, dataset._tensors)


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function with autograph applied, as `Dataset.map` would apply it."""
    return autograph.convert(recursive=True, user_requested=False)(function)


def variables_of_map(dataset: Any) -> list[Any]:
    return [v for mapper in dataset._functions() for v in mapper.function.variables]


def maps_twin_generators(dataset: Any) -> bool:
    """Whether a map's function draws from two generators in one state, meant to stay in step."""
    variables = variables_of_map(dataset)
    states = [tuple(v.numpy()) for v in variables if v.dtype.is_integer and v.shape.rank == 1]
    return len(set(states)) < len(states)


def graph_of(dataset: Any) -> Any:
    """The dataset's graph, with the values of its variables. Beyond 2 GB it comes back empty."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialized = dataset._as_serialized_graph(external_state_policy=ignore).numpy()
    return tf.compat.v1.GraphDef.FromString(serialized)


def from_graph(graph: Any, original: Any, *functions: Any) -> Any:
    """The dataset of an edited graph. TensorFlow holds Python functions only weakly."""
    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    copy = dataset_ops._VariantDataset(variant, original.element_spec)
    copy._kept_alive = original, functions
    return WithOurErrors(copy)


def detached(dataset: Any) -> Any:
    """A copy with random state of its own: reading it changes no epoch of the original.

    Going through a graph copies every variable, but would share the shuffles' generators.
    """
    if isinstance(dataset, WithOurErrors) and dataset.miniature is not None:
        dataset = dataset.miniature()
    graph = graph_of(dataset)
    if not graph.node:
        raise SafeLayersError(
            "ImageSummary cannot copy this dataset, which holds over 2 GB of arrays, and reading "
            "it would change the order of training. Pass some of the arrays: data=images[:8]."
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
            node.op = "Identity"  # a cache in a file allows only one reader while it fills
            del node.input[1:]
            node.ClearField("attr")
            node.attr["T"].type = tf.variant.as_datatype_enum
    return from_graph(graph, dataset)


def seeded_by_argument(seed: int | None) -> contextlib.AbstractContextManager[None]:
    """TensorFlow mixes its global seed into a dataset's own. With one given, it is hidden."""
    return contextlib.nullcontext() if seed is None else shadowed(context.context(), _seed=None)


_STATELESS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


@contextlib.contextmanager
def fresh_draws(seed: Tensor | None) -> Iterator[None]:
    """While tracing a map's function, make `tf.random` differ from epoch to epoch.

    A seeded kernel starts anew with each iterator. So the global seed is hidden, and given the
    sample's `seed`, draws are made from that. Two draws with one explicit seed then still agree.
    """
    graph, unseeded = tf.compat.v1.get_default_graph(), itertools.count()
    graph.seed = None

    def replace(kind: str, inputs: Any, _: Any, outputs: Any, *name: Any, **where: Any) -> Any:
        if kind not in _STATELESS or where.get("graph") is not graph:
            return None
        op, dtype = outputs[0].op, outputs[0].dtype
        own = op.get_attr("seed2") if op.get_attr("seed") else -1 - next(unseeded)
        options = {"minval": inputs[1], "maxval": inputs[2]} if inputs[1:] else {"dtype": dtype}
        key = seed + tf.constant([(own * 2654435761) % 2**30 + 1, 0])
        return [getattr(tf.raw_ops, _STATELESS[kind])(shape=inputs[0], seed=key, **options)]

    if seed is not None:
        op_callbacks.add_op_callback(replace)
    try:
        yield
    finally:
        if seed is not None:
            op_callbacks.remove_op_callback(replace)
