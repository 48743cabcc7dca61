"""This module loads the primitives of the active framework, and imports no other framework."""

import importlib
from typing import Any

from safelayers.frameworks.config import FRAMEWORK, LEGACY
from safelayers.frameworks.interface import Framework
from safelayers.frameworks.keras_3 import Keras3

native: Framework
internals: Keras3

if LEGACY:
    from safelayers.frameworks.keras_2 import Keras2, UnderKeras2

    native, internals = UnderKeras2(), Keras2()
else:
    native = importlib.import_module(f"safelayers.frameworks.on_{FRAMEWORK}").Native()
    internals = Keras3()

ops: Any = native.ops
