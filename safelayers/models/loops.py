"""`fit`, `evaluate` and `predict` of a guarded model, be it a SafeModel or not."""

import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Callback, keras, patch_attributes, tree, wrap_method
from safelayers.guarding.guard_state import Watch
from safelayers.guarding.step import Task
from safelayers.inputs.dataset_errors import dataset_message
from safelayers.models import fit_arguments, ragged_labels

NAMES = {Task.TRAIN: "fit", Task.TEST: "evaluate", Task.PREDICT: "predict"}
# Where `callbacks` stands among the positional arguments, in both generations.
_CALLBACKS_AT = {Task.TRAIN: 5, Task.TEST: 6, Task.PREDICT: 4}
# Keras or JAX has turned down an array of strings or objects.
_ON_TEXT = re.compile(r"Invalid dtype: (object|str)|[Dd]type '?(object|<U\d+)'? is not a valid JAX")
_ON_CLASS_WEIGHT = re.compile(r"`class_weight` is only supported for Models with a single")


class Lookout(Callback):
    """Tells a model's watch where the loop stands, and has it look for a fault."""

    max_skips = 0

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._watch = Watch.of(model)
        self._epoch: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch.allow_skips(self.max_skips)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._skips_left = epoch + 1, self._watch.skips_left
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
        if self.max_skips and logs is not None:
            logs["skipped_steps"] = self._skips_left - self._watch.skips_left

    def on_train_end(self, logs: Any = None) -> None:
        self._watch.look()
        self._watch.end()

    on_predict_end = on_train_end


def run(model: Any, task: Task, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run Keras's own `fit`, `evaluate` or `predict` with a Lookout among its callbacks."""
    if task is not Task.PREDICT:
        args, kwargs = _with_padded_labels(getattr(model, "loss", None), *args, **kwargs)
    if task is Task.TRAIN:
        fit_arguments.check_fit(model, dict(zip(fit_arguments.OF_FIT, args, strict=False)) | kwargs)
    position = _CALLBACKS_AT[task]
    if len(args) > position:
        args = (*args[:position], _with_lookout(model, args[position]), *args[position + 1 :])
    else:
        kwargs["callbacks"] = _with_lookout(model, kwargs.get("callbacks"))
    with _looping(model, task):
        return method(*args, **kwargs)


def run_batch(model: Any, task: Task, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if task is Task.TRAIN:
        given = dict(zip(fit_arguments.OF_BATCH, args, strict=False)) | kwargs
        fit_arguments.check_class_weight(model, given.get("class_weight"))
    with _named_errors(model):
        return Watch.of(model).run_batch(task, method, *args, **kwargs)


def run_override(model: Any, task: Task, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a `fit` or its like that a subclass has overridden, and that may take no callbacks."""
    watch, places = Watch.of(model), [f"{NAMES[task]} stopped at step {{}}."]
    epochs, reset_metrics = itertools.count(kwargs.get("initial_epoch", 0) + 1), model.reset_metrics

    def begin_epoch() -> None:
        # Keras resets the metrics before each epoch, and before the validation that follows it.
        if watch.place == places[-1]:
            watch.look()
            places.append(f"fit stopped at step {{}} of epoch {next(epochs)}.")
            watch.begin(places[-1])
        reset_metrics()

    hook = {"reset_metrics": begin_epoch} if task is Task.TRAIN else {}
    with _looping(model, task), patch_attributes(model, **hook):
        watch.begin(places[0], predicting=task is Task.PREDICT)
        result = method(*args, **kwargs)
        watch.look()
        return result


@contextlib.contextmanager
def _looping(model: Any, task: Task) -> Iterator[None]:
    handled = sys.exception()

    def finalise(optimizer: Any, method: Callable[[Any], None], weights: Any) -> None:
        """On JAX, `fit` puts the weights' moving average in their place even after an error."""
        if sys.exception() is handled or not isinstance(sys.exception(), Exception):
            own = getattr(model, "_safe_finalise", lambda *_: method(weights))
            own(optimizer, method, weights)

    name, optimizer = "finalize_variable_values", getattr(model, "optimizer", None)
    averaging = [optimizer] if task is Task.TRAIN and hasattr(optimizer, name) else []
    with _named_errors(model), Watch.of(model).loop(task), wrap_method(averaging, finalise, name):
        yield


def _with_lookout(model: Any, callbacks: Any) -> Any:
    """It comes first, so that no other callback acts on an epoch that has failed."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        given = tree.flatten(callbacks or [])
        lookouts = [x for x in given if isinstance(x, Lookout)]
        lookout = max(lookouts or [Lookout()], key=lambda x: x.max_skips)
        return [lookout, *(x for x in given if not isinstance(x, Lookout))]
    if not any(isinstance(callback, Lookout) for callback in callbacks.callbacks):
        callbacks.callbacks.insert(0, Lookout())
        callbacks.callbacks[0].set_model(model)
    return callbacks


def _with_padded_labels(
    loss: Any, /, x: Any = None, y: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (data := kwargs.get("validation_data")) is not None:
        kwargs["validation_data"] = ragged_labels.padded_data(loss, data)
    return (*ragged_labels.padded(loss, x, y), *args), kwargs


@contextlib.contextmanager
def _named_errors(model: Any) -> Iterator[None]:
    """For a pipeline's error, which has lost its type; and for text that no loss got to see."""
    try:
        yield
    except Exception as error:
        if message := dataset_message(str(getattr(error, "message", ""))):
            raise SafeLayersError(message) from None
        if _ON_CLASS_WEIGHT.search(str(error)):
            raise SafeLayersError(fit_arguments.ONE_OUTPUT_ONLY) from error
        losses = tree.flatten(getattr(model, "loss", None))
        if any(map(ragged_labels.takes_transcripts, losses)) and _ON_TEXT.search(str(error)):
            raise SafeLayersError(
                "The data holds text or other objects, but CTCLoss needs a row of class ids for "
                f"each sample. Alphabet(symbols).encode(texts) makes them. The failure was: {error}"
            ) from error
        raise
