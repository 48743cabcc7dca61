"""Our base classes extend those of the active Keras, and raise if the other Keras uses them."""

import functools
import sys
from typing import Any, TypeVar

from keras.src.trainers.compile_utils import CompileLoss

from safelayers.errors import SafeLayersError
from safelayers.frameworks import stack
from safelayers.frameworks.config import LEGACY, KerasModel, KerasVariable, keras, tree

Class = TypeVar("Class", bound=type)

_OTHER = "keras" if LEGACY else "tf_keras"


def register(cls: Class) -> Class:
    """Let a class load from a `.keras` file with no `custom_objects`."""
    return keras.saving.register_keras_serializable(package="safelayers")(cls)


def refuse_other_generation(part: Any, *arguments: Any) -> None:
    """Raise if `part` is being used by the other Keras, or on that Keras's objects."""
    if _OTHER not in sys.modules:
        return
    classes = (cls for argument in arguments for cls in type(argument).__mro__)
    foreign = any(cls.__module__.startswith(f"{_OTHER}.src.") for cls in classes)
    if not foreign and stack.calling_generation() != _OTHER:
        return
    ours, theirs = ("tf_keras", "Keras 3") if LEGACY else ("Keras 3", "tf_keras")
    fix = "Unset TF_USE_LEGACY_KERAS" if LEGACY else "Set TF_USE_LEGACY_KERAS=1"
    raise SafeLayersError(
        f"{type(part).__name__} was made for {ours}, but it is used with {theirs}. "
        f"{fix} before importing safelayers, or build the model with {ours}.",
        "keras_version",
    )


def _let_our_errors_leave_compiled_losses() -> None:
    """Keep our errors' type, since Keras 3.16 replaces a loss's ValueError by a plain one.

    Nothing of ours surrounds that call in a model with no guard, and no subclass can take its
    place. So this one method is wrapped for good. It changes nothing for any other error.
    """
    call_loss = getattr(CompileLoss, "_call_loss", None)
    if call_loss is None:
        return

    @functools.wraps(call_loss)
    def keeping_our_errors(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_loss(*args, **kwargs)
        except ValueError as error:
            if type(error) is ValueError and isinstance(error.__cause__, SafeLayersError):
                raise error.__cause__ from None
            raise

    CompileLoss._call_loss = keeping_our_errors


_let_our_errors_leave_compiled_losses()


class _Part:
    def __str__(self) -> str:
        # The other Keras prints a part when it rejects it, so this is where we can name the cause.
        refuse_other_generation(self)
        return super().__str__()


class Layer(_Part, keras.layers.Layer):
    @stack.restore_weights_on_error()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_other_generation(self, *tree.flatten(args))
        return super().__call__(*args, **kwargs)


class Loss(_Part, keras.losses.Loss):
    # Such a loss takes a sequence of labels for each sample, not a label for each position.
    takes_transcripts = False

    def __init__(self, reduction: str | None, name: str | None) -> None:
        super().__init__(name=name)
        # tf_keras would turn down the names that Keras 3 added.
        self.reduction = reduction


class Metric(_Part, keras.metrics.Metric):
    @property
    def variables(self) -> list[KerasVariable]:
        refuse_other_generation(self)  # This is the first thing that tf_keras's `compile` asks for.
        return super().variables


class HigherIsBetter:
    """This mixin tells `EarlyStopping` and `ModelCheckpoint` to maximise a metric."""

    _direction = "up"


class LowerIsBetter:
    _direction = "down"


class Callback(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        # Without this, tf_keras would wait for every step, to hand over its logs as numbers.
        self._supports_tf_logs = True

    def set_model(self, model: KerasModel) -> None:
        refuse_other_generation(self, model)
        super().set_model(model)
