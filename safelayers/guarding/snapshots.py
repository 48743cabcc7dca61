"""Running a model, or reading a data source, and then putting everything back.

Not only values are put back but attributes too, so what was unbuilt or untraced is so again.
"""

import contextlib
import inspect
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from keras.src.backend.common import global_state

from safelayers.frameworks import FRAMEWORK, LEGACY, internals, inventory, native, tree

if FRAMEWORK == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.eager import context as eager
if LEGACY:
    from tf_keras.src import backend as legacy_backend

Undo = Callable[[], Any]

# Objects whose attributes are state of a model or a data source. Others may be shared with
# threads or files, and are left alone.
_STATEFUL_MODULES = (
    "keras.",
    "tf_keras.",
    "safelayers.",
    "torch.nn.",
    "torch.optim.",
    "torch.utils.data.",
    "tensorflow.python.trackable.data_structures",
    "tensorflow.python.module.",
    "_weakrefset",
)
_MAX_ITEMS = 100_000  # a longer container holds data, not objects with state
_SEED = 7


def _named(x: Any, *names: str) -> bool:
    return any(f"{cls.__module__}.{cls.__name__}" in names for cls in type(x).__mro__)


def read(variable: Any) -> np.ndarray:
    return np.array(variable.numpy())


def keep_values(variables: Iterable[Any]) -> Undo:
    saved = [(variable, read(variable)) for variable in variables]
    # Copies, since JAX may share an array's memory and later donate it.
    return lambda: [variable.assign(value.copy()) for variable, value in saved]


def keep_generator(x: Any) -> Undo | None:
    """For a random generator of any library."""
    if issubclass(type(x), np.random.Generator):
        state = x.bit_generator.state
        return lambda: setattr(x.bit_generator, "state", state)
    if issubclass(type(x), random.Random):
        python_state = x.getstate()
        return lambda: x.setstate(python_state)
    if _named(x, "numpy.random.mtrand.RandomState", "torch._C.Generator"):
        other_state = x.get_state()
        return lambda: x.set_state(other_state)
    return None


def _keep_items(x: Any, kind: Any) -> Undo:
    """For a list, dict or set. It goes round the methods of Keras's tracked subclasses."""
    saved = list(kind.items(x)) if kind is dict else list(kind.__iter__(x))
    if _named(x, "collections.OrderedDict"):
        kind = type(x)

    def undo() -> None:
        kind.clear(x)
        (kind.extend if kind is list else kind.update)(x, saved)

    return undo


def _keep_torch_tensor(x: Any) -> Undo:
    if _named(x, "torch.nn.parameter.Parameter"):  # its Keras variable has the value
        gradient = x.grad
        x.grad = None
        return lambda: setattr(x, "grad", gradient)
    value = x.detach().clone()
    return lambda: x.data.copy_(value)


def _keep(roots: list[Any], tensors: bool) -> list[Undo]:
    undos: list[Undo] = []
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        x = pending.pop()
        cls = type(x)
        if x is None or cls in (str, int, float, bool) or id(x) in seen:
            continue
        seen[id(x)] = x
        if native.is_variable(x):
            undos.append(keep_values([x]))
        elif undo := keep_generator(x):
            undos.append(undo)
        elif _named(x, "torch.Tensor"):
            undos += [_keep_torch_tensor(x)] if tensors else []
        elif cls.__name__ == "_DictWrapper":
            pending.append(x.__wrapped__)
        else:
            kind = next((k for k in (list, dict, set, tuple) if issubclass(cls, k)), None)
            if kind not in (None, tuple):
                undos.append(_keep_items(x, kind))
            if kind is not None and len(x) <= _MAX_ITEMS:
                pending += dict.values(x) if kind is dict else kind.__iter__(x)
            if hasattr(x, "__dict__") and (_has_state(cls) or any(x is root for root in roots)):
                pending.append(vars(x))
    return undos


def _has_state(cls: type) -> bool:
    return issubclass(cls, threading.local | types.SimpleNamespace) or any(
        base.__module__.startswith(_STATEFUL_MODULES) for base in cls.__mro__
    )


@contextlib.contextmanager
def _undone(undos: list[Undo]) -> Iterator[None]:
    try:
        yield
    finally:
        for undo in undos:
            undo()


def source_kept(*roots: Any) -> contextlib.AbstractContextManager[None]:
    """Undo what reading does to these objects' counters, lists and random generators."""
    return _undone(_keep(list(roots), tensors=False))


@contextlib.contextmanager
def model_kept(model: Any, *others: Any) -> Iterator[None]:
    """Undo all that happens to a model, its optimizer and its metrics. It traces afresh."""
    with _undone(_keep([model, *others], tensors=True)):
        model.train_function = None
        if FRAMEWORK == "torch":
            model.jit_compile = False  # `torch.compile` alone would outlast the whole check
        if LEGACY:
            model.steps_per_execution = 1  # `train_on_batch` would look for more batches
        if FRAMEWORK == "tensorflow":
            _bypass_cached_traces(model)
        yield


def _bypass_cached_traces(model: Any) -> None:
    """A method's `tf.function` would go on using variables that are about to be dropped."""
    for layer in inventory.layers_in(model):
        for name in {name for cls in type(layer).__mro__ for name in vars(cls)}:
            method = inspect.getattr_static(type(layer), name)
            if isinstance(method, tf.types.experimental.PolymorphicFunction):
                vars(layer)[name] = types.MethodType(method.python_function, layer)


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """Draw from a fixed seed, and leave every global generator and name counter as it was."""
    roots: list[Any] = [random._inst, np.random.mtrand._rand]
    if LEGACY:
        roots += [legacy_backend._SEED_GENERATOR, legacy_backend.OBSERVED_NAMES]
    with contextlib.ExitStack() as stack:
        for name in "global_seed_generator", "object_name_uids":
            roots.append(global_state.get_global_attribute(name))
            stack.callback(global_state.set_global_attribute, name, roots[-1])
        stack.enter_context(source_kept(*roots))
        random.seed(_SEED)
        np.random.seed(_SEED)
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng())
            torch.manual_seed(_SEED)
        if FRAMEWORK == "tensorflow":
            # A seeded kernel counts its calls. Under another seed, ours are other kernels.
            context = eager.context()
            for name, value in ("_seed", 2**30 + _SEED), ("_rng", random.Random(_SEED)):
                stack.callback(setattr, context, name, getattr(context, name, None))
                setattr(context, name, value)
        yield


def seed_variables(model: Any) -> list[Any]:
    """The states of the Keras 3 seed generators that a model may draw from."""
    shared = global_state.get_global_attribute("global_seed_generator")
    own = [v for v in model.variables if v.name == "seed_generator_state"]
    return own + ([] if shared is None or FRAMEWORK == "jax" else [shared.state])


def training_state(model: Any, trainers: Iterable[Any] = ()) -> list[Any]:
    """Every variable that a training step with these optimizers reads."""
    variables = [
        *model.variables,
        *(v for each in trainers for v in internals.optimizer_state(each)),
    ]
    # Keras 3 does not count these among a model's variables.
    states = [getattr(x, "states", None) for x in inventory.layers_in(model) if hasattr(x, "cell")]
    return list(
        {id(v): v for v in [*variables, *tree.flatten(states)] if native.is_variable(v)}.values()
    )
