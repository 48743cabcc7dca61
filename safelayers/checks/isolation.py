"""This module restores the model and all global random state when `check` is done."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from safelayers.frameworks import (
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    check_support,
    internals,
    introspection,
    native,
    random_state,
    tree,
)
from safelayers.guarding import snapshots

_SEED = 7


@contextlib.contextmanager
def model_kept(model: KerasModel, values: snapshots.Values, *others: Any) -> Iterator[None]:
    """Undo all that happens to a model, its optimizer and its metrics. The step is traced
    afresh.
    """
    with snapshots.kept(model, *others, values=values, tensors=True):
        check_support.step_afresh(model)
        yield


@contextlib.contextmanager
def fixed_seeds() -> Iterator[None]:
    """Draw from a fixed seed, and leave every global generator and name counter as it was."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(snapshots.global_generators_kept())
        stack.enter_context(snapshots.kept(*stack.enter_context(random_state.keras_globals())))
        # A seeded kernel counts its calls. Under another seed, ours are other kernels.
        stack.enter_context(random_state.tensorflow_seed(2**30 + _SEED))
        random.seed(_SEED)
        np.random.seed(_SEED)
        if torch := sys.modules.get("torch"):
            # This restores the generators of the GPUs too.
            stack.enter_context(torch.random.fork_rng())
            torch.manual_seed(_SEED)
        yield


def training_state(
    model: KerasModel, trainers: Iterable[KerasOptimizer] = ()
) -> list[KerasVariable]:
    """Return every variable that a training step with these optimizers reads."""
    variables = [
        *model.variables,
        *(v for each in trainers for v in internals.optimizer_state(each)),
    ]
    # Keras 3 does not count these among a model's variables.
    states = [
        getattr(x, "states", None) for x in introspection.layers_in(model) if hasattr(x, "cell")
    ]
    return list(
        {id(v): v for v in [*variables, *tree.flatten(states)] if native.is_variable(v)}.values()
    )
