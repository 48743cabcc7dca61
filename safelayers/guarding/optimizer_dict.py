"""Keras carries and saves only one optimizer, so this module makes one of a dict of them."""

from collections.abc import Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasOptimizer, KerasVariable, internals, keras


# Saved files hold this name, so it stays whatever the class is called.
@keras.saving.register_keras_serializable(package="safelayers", name="Several")
class OptimizerDict(keras.optimizers.Optimizer):
    """This is `model.optimizer` after `compile({...})`. It is read like that dict."""

    def __init__(self, members: dict[str, KerasOptimizer]) -> None:
        super().__init__(name="optimizers", **internals.optimizer_arguments)
        self.members = dict(members)
        self.built = True  # Each member is built once `minimize` has named its weights.

    def __getitem__(self, key: str) -> KerasOptimizer:
        return self.members[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __dir__(self) -> list[str]:
        # Keras saves an object under the first attribute that leads to it. Files have `members`.
        return [name for name in super().__dir__() if name != "optimizers"]

    def keys(self) -> list[str]:
        return list(self.members)

    def values(self) -> list[KerasOptimizer]:
        return list(self.members.values())

    def items(self) -> list[tuple[str, KerasOptimizer]]:
        return list(self.members.items())

    @property
    def optimizers(self) -> list[KerasOptimizer]:
        """Return the members, for Keras's callbacks, which look here as in a `MultiOptimizer`."""
        return [getattr(member, "inner_optimizer", member) for member in self.values()]

    @property
    def variables(self) -> list[KerasVariable]:
        return [v for key in sorted(self.members) for v in internals.optimizer_state(self[key])]

    @property
    def iterations(self) -> KerasVariable:
        return self.values()[0].iterations

    @property
    def learning_rate(self) -> Any:
        """Return the first optimizer's learning rate, for callbacks that only log it."""
        return self.values()[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        raise SafeLayersError(
            f"A learning rate was set, but the model has the optimizers {self.keys()}. Set each "
            f"one's in a callback of your own: self.model.optimizer[{self.keys()[0]!r}]"
            f".learning_rate = {rate}",
            "invalid_argument",
        )

    def build(self, variables: list[KerasVariable]) -> None:
        pass

    def finalize_variable_values(self, variables: list[KerasVariable]) -> None:
        """Do nothing, since the model finalises each member on its own weights."""

    def _unsaved(self) -> list[KerasVariable]:
        """Return the variables that the members do not save, which are tf_keras's loss scales."""
        saved = {id(v) for x in self.values() if isinstance(x.variables, list) for v in x.variables}
        return [v for v in self.variables if id(v) not in saved]

    def save_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self._unsaved()):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(self._unsaved()[: len(store.keys())]):
            variable.assign(store[str(index)])

    def get_config(self) -> dict[str, Any]:
        return {key: keras.optimizers.serialize(member) for key, member in self.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "OptimizerDict":
        return cls({k: keras.optimizers.deserialize(x, custom_objects) for k, x in config.items()})
