"""A callback such as `EarlyStopping` must monitor a logged value, and know which way is better."""

import contextlib
import difflib
import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from safelayers.frameworks import (
    KerasModel,
    containers,
    internals,
    introspection,
    keras,
    wrap_method,
)
from safelayers.guarding import faults
from safelayers.inputs import callback_code
from safelayers.models.planned_fit import PlannedFit

_Checkpoint = keras.callbacks.ModelCheckpoint
_KINDS = keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, _Checkpoint
# These match the names and the aliases of Keras's own metrics, with no underscores.
_HIGHER = re.compile(
    r"^acc$|accuracy|matches$|^auc|precision|recall|iou|score$|specificity|correlation"
)
_LOWER = re.compile(r"error$|crossentropy|hinge|divergence|poisson|^(mae|mse|mape|msle|kld|b?ce)$")


def _monitoring(callbacks: list[Any]) -> list[Any]:
    return [x for x in callbacks if isinstance(x, _KINDS) and getattr(x, "save_best_only", True)]


def needing_a_key(callbacks: list[Any]) -> list[Any]:
    """Return the callbacks that can act only if the logs hold the key that `monitor` names."""
    hooks = "on_epoch_end", "get_monitor_value"  # A subclass may supply the value itself.
    return [x for x in _monitoring(callbacks) if not introspection.overrides(x, *hooks)]


def _is_higher_better(metric: Any) -> bool | None:
    if isinstance(metric, str):
        name = metric
    elif introspection.is_built_in_function(code := introspection.code_of(metric)):
        name = code.__name__
    else:
        # Keras takes any function that it wraps for a loss, and any subclass for its base.
        is_stated = not isinstance(metric, keras.metrics.MeanMetricWrapper)
        is_stated = is_stated and not introspection.overrides(metric, "update_state", "result")
        direction = containers.direction_of(metric) if is_stated else None
        return None if direction is None else direction == "up"
    name = name.lower().replace("_", "")
    return True if _HIGHER.search(name) else False if _LOWER.search(name) else None


def _directions(model: KerasModel) -> dict[str, bool | None]:
    """Tell, for each key that the compiled parts log, whether higher is better."""
    known: dict[str, bool | None] = {"loss": False}
    for metric in containers.given_metrics(internals.metric_container(model)):
        name = getattr(metric, "name", None) or getattr(metric, "__name__", metric)
        known[str(name)] = _is_higher_better(metric)
    prefixes = ["", *(f"{name}_" for name in getattr(model, "output_names", None) or ())]
    return {
        f"{phase}{prefix}{weighted}{name}".lower(): is_higher_better
        for name, is_higher_better in known.items()
        for phase in ("", "val_")
        for prefix in prefixes
        for weighted in ("", "weighted_")
    }


def with_directions(model: KerasModel, callbacks: list[Any]) -> list[tuple[Any, bool]]:
    """Return each callback whose value is known to be better one way, and whether that is up."""
    watching = _monitoring(callbacks)
    directions = _directions(model) if watching else {}
    pairs = ((x, directions.get(str(x.monitor).lower())) for x in watching)
    return [(callback, up) for callback, up in pairs if up is not None]


def check_mode(callback: Any, is_higher_better: bool) -> None:
    mode, right = containers.stated_mode(callback), "max" if is_higher_better else "min"
    if mode not in (None, right):
        faults.refuse(
            f"{type(callback).__name__} has mode={mode!r}, but a "
            f"{'higher' if is_higher_better else 'lower'} {callback.monitor} is better, so it "
            f"would take the worst epoch for the best. Pass mode={right!r}.",
            "monitor_mode",
        )


def check_guessed_mode(callback: Any, is_higher_better: bool) -> None:
    """Raise if Keras, left to itself, would make the wrong mode of "auto"."""
    if containers.guessed_mode(callback) == ("min" if is_higher_better else "max"):
        faults.refuse(
            f"{type(callback).__name__} has no mode, and from the name {callback.monitor!r} this "
            "Keras guesses wrongly which way is better. "
            f"Pass mode={'max' if is_higher_better else 'min'!r}.",
            "monitor_mode",
        )


def settle_modes(model: KerasModel, callbacks: list[Any]) -> None:
    """Refuse a wrong `mode`, and supply a missing one.

    Keras 3 asks the metric only if the model has one output, and older ones go by its name.
    """
    for callback, is_higher_better in with_directions(model, callbacks):
        check_mode(callback, is_higher_better)
        # Where no mode is kept, one that is meant may look like a guess of Keras's.
        is_meant = faults.is_allowed("monitor_mode") and not hasattr(callback, "mode")
        if containers.stated_mode(callback) is None and not is_meant:
            containers.set_direction(callback, is_higher_better)


def _similar_key(monitor: str, keys: Collection[str]) -> str | None:
    """Return the key of which `monitor` is a short form or a misspelling, if there is one."""
    name = monitor.removeprefix("val_").lower()
    phase = [key for key in keys if key.startswith("val_") == monitor.startswith("val_")]
    names = {key.removeprefix("val_").lower(): key for key in phase or keys}
    longer = sorted((x for x in names if name in x), key=len)
    similar = longer or difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    return names[similar[0]] if similar else None


def loggers_before(callback: Any, plan: PlannedFit) -> list[Any]:
    """Return the callbacks that come before this one, and may add to the logs."""
    earlier = plan.callbacks[: plan.callbacks.index(callback)]
    return list(filter(callback_code.may_add_logs, earlier))


def keys_for(callback: Any, keys: Collection[str]) -> list[str]:
    """Return those of an epoch's keys that this callback gets to see."""
    in_batches = getattr(callback, "save_freq", "epoch") != "epoch"
    return [key for key in keys if not (in_batches and key.startswith("val_"))]


def refuse_missing(callback: Any, plan: PlannedFit, keys: Collection[str]) -> None:
    monitor, seen = callback.monitor, keys_for(callback, keys)
    nearest = _similar_key(monitor, seen) or next(
        iter(difflib.get_close_matches(monitor, seen, n=1, cutoff=0)), "loss"
    )
    later = plan.callbacks[plan.callbacks.index(callback) + 1 :]
    if monitor in keys:
        fix = 'Validation comes only at the end of an epoch: pass save_freq="epoch".'
    elif monitor.startswith("val_") and plan.has_validation_data and not plan.validations:
        fix = "No epoch is validated: lower validation_freq."
    elif monitor.startswith("val_") and not plan.has_validation_data:
        fix = f"Pass validation_data or validation_split to fit, or else monitor={nearest!r}."
    elif any(map(callback_code.may_add_logs, later)) and not _similar_key(monitor, seen):
        fix = f"Put a callback that logs it before this one, or else pass monitor={nearest!r}."
    else:
        fix = f"Pass the nearest, monitor={nearest!r}."
    harm = "cannot tell the best model" if isinstance(callback, _Checkpoint) else "will never act"
    faults.refuse(
        f"{type(callback).__name__} monitors {monitor!r}, but the logs that it gets hold only "
        f"{', '.join(seen)}, so it {harm}. {fix}",
        "missing_monitor",
    )


class MonitoredKeys:
    """During one `fit`, this looks at the logs just as each monitoring callback gets them."""

    def __init__(self, plan: PlannedFit, allowing: Callable[[], Any]) -> None:
        self._plan, self._allowing = plan, allowing
        self._callbacks = needing_a_key(plan.callbacks)
        self._found: set[int] = set()  # The callbacks with these ids have seen their key.
        self._waiting: dict[int, tuple[Any, list[str], bool]] = {}

    def before_callbacks(self, epoch_logs: Any, was_validated: bool) -> None:
        """Call this at the end of an epoch, before the other callbacks."""
        # No block of ours surrounds the first loop of a `Guard`, so the wrappers remove themselves.
        scope = contextlib.ExitStack()

        def on_epoch_end(callback: Any, hook: Any, epoch: int, logs: Any = None) -> None:
            with scope.pop_all() as wrappers:
                # Other logs are those of a later run, after an error has ended this one.
                is_this_epoch = logs is epoch_logs
                with self._allowing():
                    is_ready = not is_this_epoch or self._is_ready(callback, logs, was_validated)
                if is_ready:
                    hook(epoch, logs)
                if is_this_epoch and callback is not self._callbacks[-1]:
                    scope.push(wrappers.pop_all())

        scope.enter_context(wrap_method(self._callbacks, on_epoch_end, "on_epoch_end"))

    def _is_ready(self, callback: Any, logs: Mapping[str, Any], was_validated: bool) -> bool:
        """Raise if the key will never come, and tell whether the callback should run."""
        monitor = callback.monitor
        if monitor in keys_for(callback, logs):
            self._found.add(id(callback))
            if (size := math.prod(getattr(logs[monitor], "shape", ()))) > 1:
                faults.refuse(
                    f"{type(callback).__name__} monitors {monitor!r}, which holds {size} numbers, "
                    "so no epoch is the best. Monitor a metric that averages them.",
                    "missing_monitor",
                )
            return True
        awaits_validation = monitor.startswith("val_") and self._plan.validations
        if id(callback) not in self._found and (was_validated or not awaits_validation):
            # Another callback may log the key only now and then, or only in a longer run.
            loggers = loggers_before(callback, self._plan)
            is_named = any(callback_code.holds_string(x, monitor) for x in loggers)
            if is_named or (loggers and not _similar_key(monitor, logs)):
                self._waiting[id(callback)] = callback, list(logs), is_named
            else:
                refuse_missing(callback, self._plan, logs)
        # In an epoch that lacks the key, Keras 3 would write this model over the best one.
        return not isinstance(callback, _Checkpoint) or faults.is_allowed("missing_monitor")

    def at_end(self) -> None:
        """Raise for a key that no callback has added after all."""
        for key, (callback, keys, is_named) in self._waiting.items():
            if key not in self._found and not is_named:
                refuse_missing(callback, self._plan, keys)
            elif key not in self._found:
                name = type(callback).__name__
                warnings.warn(f"No epoch has logged {callback.monitor!r} for {name}.", stacklevel=2)
