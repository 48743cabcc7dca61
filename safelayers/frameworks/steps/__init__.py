"""Training steps: how each framework runs one, and how it takes a faulty one back.

Each framework's module has a `Stepper`, the base of a SafeModel, and a `Keeper`.
"""

from typing import Any

from safelayers.frameworks.config import framework_module

_framework = framework_module("steps")

Stepper: Any = _framework.Stepper
Keeper: Any = _framework.Keeper
