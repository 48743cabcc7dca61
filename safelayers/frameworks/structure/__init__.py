"""Reads from a tensor's history whether it holds logits, probabilities or neither."""

from safelayers.frameworks.config import Tensor, framework_module
from safelayers.frameworks.structure.head import SQUASHED, Head, Kind, read
from safelayers.frameworks.structure.node import Node

__all__ = ["SQUASHED", "Head", "Kind", "Node", "head_of", "node_of"]

_framework = framework_module("structure")


def node_of(x: Tensor) -> Node | None:
    """The last operation in the history of `x`, if the framework kept one."""
    return _framework.node_of(x)


def head_of(x: Tensor) -> Head:
    try:
        node = node_of(x)
        return Head() if node is None else read(node)
    except (AttributeError, LookupError, TypeError):
        # A release has moved a private name. The values decide, or ask for `from_logits`.
        return Head()
