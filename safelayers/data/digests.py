"""What a dataset computes, read from its graph. Importing this imports TensorFlow."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from safelayers.frameworks import datasets
from safelayers.inputs.dataset_copies import from_graph, graph_of

# The input in which each of these operations gets the names of its files.
_READERS = {
    "CSVDataset": 0,
    "FixedLengthRecordDataset": 0,
    "InitializeTableFromTextFile": 1,
    "ReadFile": 0,
    "TFRecordDataset": 0,
    "TextLineDataset": 0,
}
# TensorFlow calls these stateful, but the graph holds all that they depend on.
_SETTLED = re.compile(
    "Assert|Print|If|While|Case|StatefulPartitionedCall|_Retval|VarHandleOp|ReadVariableOp"
    "|ResourceGather(Nd)?|(Mutable)?HashTable|LookupTable(Find|Size)|Dummy.*|TensorList.*"
    "|(Range|Tensor|TensorSlice|SparseTensorSlice|Generator|Shuffle)Dataset|ReduceDataset"
    "|DatasetToSingleElement|Anonymous(SeedGenerator|MemoryCache)"
)
_SETTLED_OUTERMOST = ("AssignVariableOp", "CacheDataset", "LookupTableImport")
_OUTSIDE = re.compile(
    "MatchingFiles|ImmutableConst|Snapshot|DataService|Sampling|CacheDataset|RandomDataset"
)
_BY_POSITION = re.compile("(Take|Skip|Shard|Zip|Batch|Window|Scan).*Dataset")
_NAMES = ("container", "debug_name", "metadata", "shared_name", "token")  # they vary by process


class Unknowable(Exception):
    """What a computation depends on cannot be established. The message says why."""


def _op(node: Any) -> str:
    return re.sub(r"V\d$", "", node.op)


def _bodies(graph: Any) -> Iterator[Any]:
    yield graph.node
    yield from (function.node_def for function in graph.library.function)


def _graph(dataset: Any) -> Any:
    try:
        graph = graph_of(dataset)
    except tf.errors.OpError as error:
        raise Unknowable("TensorFlow cannot write down the dataset's graph") from error
    if not graph.node:
        raise Unknowable("the dataset holds over 2 GB of arrays")
    return graph


def stand_in(spec: Any) -> Any:
    """A dataset of this type that holds nothing, to trace a function on."""
    empty = tf.data.experimental.to_variant(tf.data.Dataset.range(0))
    return tf.data.experimental.from_variant(empty, spec)


class Description:
    """A `digest` of a dataset's graph that is the same in every process, and what it leaves out:
    the Python `functions` that it calls, and whether it `reads_files`."""

    def __init__(self, dataset: Any) -> None:
        graph = _graph(dataset)
        self.functions: list[Any] = []
        self.reads_files = False
        self._library = {f.signature.name: f for f in graph.library.function}
        self._digests: dict[str, bytes] = {}
        ops = {_op(node) for body in _bodies(graph) for node in body}
        if "ShuffleDataset" in ops and any(map(_BY_POSITION.fullmatch, ops)):
            self._require_seeds(graph)
        self._settle(graph)
        self.digest = self._of_nodes(graph.node, [], [], outermost=True)

    @staticmethod
    def _require_seeds(graph: Any) -> None:
        for body in _bodies(graph):
            values = {node.name: node.attr["value"].tensor for node in body if node.op == "Const"}
            for node in body:
                if _op(node) == "ShuffleDataset":
                    seeds = [values.get(name.partition(":")[0]) for name in node.input[2:4]]
                    if not any(seed is not None and tf.make_ndarray(seed) for seed in seeds):
                        raise Unknowable("a shuffle with no seed decides what the dataset holds")

    @staticmethod
    def _settle(graph: Any) -> None:
        """Sort each lookup table, whose order varies by process, and look for caches in files."""
        values = {n.name: n.attr["value"].tensor for n in graph.node if n.op == "Const"}
        for node in graph.node:
            if _op(node) == "CacheDataset" and any(values[node.input[1]].string_val):
                raise Unknowable("the dataset has a cache file of its own")
            if _op(node) == "LookupTableImport":
                tensors = [values[name] for name in node.input[1:3]]
                columns = [tf.io.parse_tensor(x.SerializeToString(), x.dtype) for x in tensors]
                order = columns[0].numpy().argsort()
                for tensor, column in zip(tensors, columns, strict=True):
                    tensor.ParseFromString(tf.io.serialize_tensor(tf.gather(column, order)).numpy())

    def _of_function(self, name: str) -> bytes:
        if name not in self._digests:
            function = self._library[name]
            inputs = [argument.name for argument in function.signature.input_arg]
            outputs = [function.ret[argument.name] for argument in function.signature.output_arg]
            self._digests[name] = self._of_nodes(function.node_def, inputs, outputs)
        return self._digests[name]

    def _of_nodes(
        self, nodes: Any, inputs: list[str], outputs: list[str], outermost: bool = False
    ) -> bytes:
        numbers = {name: i for i, name in enumerate([*inputs, *(node.name for node in nodes)])}

        def edges(names: Sequence[str]) -> bytes:
            parts = (name.partition(":") for name in names if not name.startswith("^"))
            return repr([(numbers[name], output) for name, _, output in parts]).encode()

        digest = hashlib.sha256(edges(outputs))
        for node in nodes:
            for piece in (self._operation(node, outermost), edges(node.input), *self._attrs(node)):
                digest.update(b"%d:%b" % (len(piece), piece))
        return digest.digest()

    def _operation(self, node: Any, outermost: bool) -> bytes:
        op = _op(node)
        if node.op in self._library:
            return self._of_function(node.op)
        if "PyFunc" in op:
            self.functions.append(datasets.users_function(node.attr["token"].s.decode()))
        elif op in _READERS:
            self.reads_files = True
        elif not (_SETTLED.fullmatch(op) or (outermost and op in _SETTLED_OUTERMOST)) and (
            not datasets.is_stateless(node.op) or _OUTSIDE.match(op)
        ):
            raise Unknowable(f"the operation {node.op} depends on state outside the graph")
        return node.op.encode()

    def _attrs(self, node: Any) -> Iterator[bytes]:
        for name, value in sorted(node.attr.items()):
            if name.startswith("_") or name in _NAMES or value.tensor.dtype == tf.resource:
                continue
            functions = [value.func] if value.func.name else value.list.func
            yield name.encode()
            yield from (self._of_function(function.name) for function in functions)
            if not functions:
                yield value.SerializeToString(deterministic=True)


def reporting_files(dataset: Any, report: Callable[[bytes], None]) -> Any:
    """A copy of the dataset that calls `report` with each file's name, before it reads the file."""

    def tap(names: Any) -> None:
        for name in [names] if isinstance(names, bytes) else names.flat:
            report(name)

    graph = _graph(dataset)
    token = datasets.token_for(tap)
    for body in _bodies(graph):
        for node in [node for node in body if _op(node) in _READERS]:
            names = node.input[_READERS[_op(node)]]
            call = body.add(name=f"{node.name}/safelayers_tap", op="PyFunc", input=[names])
            call.attr["token"].s = token
            call.attr["Tin"].list.type.append(tf.string.as_datatype_enum)
            call.attr["Tout"].list.SetInParent()
            node.input.append(f"^{call.name}")
    return from_graph(graph, dataset, tap)
