"""`tf.data` pipelines that feed `fit` on every backend. Importing this imports TensorFlow."""

from safelayers.data.pipelines import pipeline
from safelayers.data.python_maps import py_map
from safelayers.data.splits import split

__all__ = ["pipeline", "py_map", "split"]
