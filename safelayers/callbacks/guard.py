"""The callback that turns a fault inside a compiled step into its error."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from safelayers.frameworks import Callback, calls, keras, tree
from safelayers.frameworks.batch_hooks import ignore_batch_logs
from safelayers.frameworks.steps.common import wrap
from safelayers.guarding.watch import Watch
from safelayers.models import ragged_labels

# Where `callbacks` stands among the positional arguments, in both generations.
_CALLBACKS_AT = {"fit": 5, "evaluate": 6, "predict": 4}


class Guard(Callback):
    """Stops any model at a fault, with its cause, its step and its fix. That step changes nothing.

    It catches what our losses, metrics and layers find in the values, an empty batch, and a loss,
    gradient or update that is not finite. A `SafeModel` needs no `Guard`. A model stays guarded
    once it has met one, in `predict` too; `Guard().set_model(model)` does only that.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    >>> model.compile("sgd", AutoCrossentropy())
    >>> model.fit(np.ones((1, 2)), np.array([3]), callbacks=[Guard()], verbose=0)
    Traceback (most recent call last):
    safelayers.SafeLayersError: AutoCrossentropy got the label 3, ...
    fit stopped at step 1 of epoch 1. That step changed no weight.
    """

    def __init__(self) -> None:
        super().__init__()
        ignore_batch_logs(self)
        self._epoch: int | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._watch = Watch.of(model)
        if not getattr(model, "_safe_guards_itself", False):
            for name in _CALLBACKS_AT:
                # An override may take other arguments, so it is given no callback.
                stock = getattr(type(model), name) is getattr(keras.Model, name)
                wrap(model, name, run_guarded if stock else _run_override, model, name)
        self._epoch = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._watch.begin(f"fit stopped at step {{}} of epoch {self._epoch}.")

    def on_test_begin(self, logs: Any = None) -> None:
        if self._epoch is None:
            self._watch.begin("evaluate stopped at step {}.")
        else:
            self._watch.look()
            self._watch.begin(f"fit stopped at validation step {{}} of epoch {self._epoch}.")

    # Not at a batch's end: a hook there makes Keras fetch the logs before the next step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._watch.glance(batch)

    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin

    def on_predict_begin(self, logs: Any = None) -> None:
        self._watch.begin("predict stopped at step {}.", predicting=True)

    def on_test_end(self, logs: Any = None) -> None:
        self._watch.look()
        if self._epoch is None:
            self._watch.end()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._watch.look()

    def on_train_end(self, logs: Any = None) -> None:
        self._watch.look()
        self._watch.end()

    on_predict_end = on_train_end


def _run_override(
    model: Any, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Guard a `fit` or its like that a subclass has overridden, with no callback to count on."""
    watch = Watch.of(model)
    epochs = itertools.count(kwargs.get("initial_epoch", 0) + 1)

    def on_epoch_begin(reset_metrics: Callable[[], None]) -> None:
        # Keras resets the metrics before each epoch, and before the validation that follows it.
        if watch.place == places[-1]:
            watch.look()
            places.append(f"fit stopped at step {{}} of epoch {next(epochs)}.")
            watch.begin(places[-1])
        reset_metrics()

    def run() -> Any:
        watch.begin(places[0], predicting=name == "predict")
        hook = functools.partial(on_epoch_begin, model.reset_metrics)
        with calls.shadowed(model, **({"reset_metrics": hook} if name == "fit" else {})):
            result = method(*args, **kwargs)
        watch.look()
        return result

    places = [f"{name} stopped at step {{}}."]
    return watch.run_loop(name, run)


def _with_padded_labels(
    loss: Any, /, x: Any = None, y: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (data := kwargs.get("validation_data")) is not None:
        kwargs["validation_data"] = ragged_labels.padded_data(loss, data)
    return (*ragged_labels.padded(loss, x, y), *args), kwargs


def run_guarded(
    model: Any, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run Keras's own `fit`, `evaluate` or `predict` with a Guard among its callbacks."""
    method, position = (
        functools.partial(Watch.of(model).run_loop, name, method),
        _CALLBACKS_AT[name],
    )
    if name != "predict":
        args, kwargs = _with_padded_labels(getattr(model, "loss", None), *args, **kwargs)
    positional = len(args) > position
    callbacks = args[position] if positional else kwargs.get("callbacks")
    if isinstance(callbacks, keras.callbacks.CallbackList):
        if not any(isinstance(callback, Guard) for callback in callbacks.callbacks):
            callbacks.callbacks.insert(0, Guard())
            callbacks.callbacks[0].set_model(model)
        return method(*args, **kwargs)
    # First, so that no other callback acts on an epoch that has failed.
    callbacks = [Guard(), *(c for c in tree.flatten(callbacks or []) if not isinstance(c, Guard))]
    if positional:
        return method(*args[:position], callbacks, *args[position + 1 :], **kwargs)
    return method(*args, **{**kwargs, "callbacks": callbacks})
