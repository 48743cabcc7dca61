"""Trains on one CPU device and on a 2 x 2 mesh whose second axis shards the vocabulary."""

import contextlib
import math
import os
import re

os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"

from pathlib import Path

import jax
import numpy as np
import pytest

import safelayers as sl
from safelayers.frameworks import jax_trainer
from tests.references import ids, normal
from tests.support import KERAS, close, keras

ROWS, STEPS, WIDTH, CLASSES = 8, 7, 4, 202
TOKENS, LABELS = ids(20, 2 * ROWS, STEPS), ids(CLASSES + 1, 2 * ROWS, STEPS) - 1
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "distribution.md"
_manual = {}  # The layout is the one that the manual shows.
exec(PAGE.read_text().split("```python")[1].split("```")[0], _manual)
LAYOUT = _manual["sharded_head"]()


def sharded():
    return LAYOUT.scope()


class Language(sl.SafeModel):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(20, WIDTH)
        self.head = keras.layers.Dense(CLASSES, name="head")
        self(TOKENS[:ROWS])
        self.set_weights([normal(*w.shape) for w in self.get_weights()])

    def call(self, tokens):
        return self.head(self.table(tokens))


class Fused(Language):
    def compute_step(self, x, y, sample_weight, training):
        head = self.head
        return sl.linear_crossentropy(y, self.table(x), head.kernel, head.bias, -1, 0.1), None


def with_logits():
    metrics = [sl.AutoAccuracy(), sl.AutoAccuracy(name="top", top_k=5), sl.Perplexity()]
    metrics += [sl.AutoF1(), sl.AutoIoU(), sl.AutoAUC()]
    model = Language()
    model.compile(
        "adam", sl.AutoCrossentropy(ignore_class=-1, label_smoothing=0.1), metrics=metrics
    )
    return model


def fused():
    model = Fused()
    model.compile("adam")
    return model


def gathered_logits(model, task):
    """The shapes that a step gathers which hold all classes of all steps of a row."""
    if KERAS < (3, 11):  # Its loops note the shardings for their steps.
        model._record_training_state_sharding_spec()
    state = [[v.value for v in group] for group in jax_trainer.variable_groups(model, task)]
    by_rows = jax.NamedSharding(
        LAYOUT.device_mesh.backend_mesh, jax.sharding.PartitionSpec("batch")
    )
    batch = jax.device_put((TOKENS[:ROWS], LABELS[:ROWS]), by_rows)
    text = jax.jit(getattr(model, f"{task}_step")).lower(tuple(state), batch).compile().as_text()
    gathered = " ".join(re.findall(r"= (.*?) all-gather(?:-start)?\(", text))
    shapes = {tuple(map(int, x.split(","))) for x in re.findall(r"\[([\d,]+)\]", gathered)}
    return {x for x in shapes if math.prod(x) % (STEPS * CLASSES) == 0}


with sharded():  # The search finds a gather where there is one.
    model = Language()
    whole = jax.NamedSharding(LAYOUT.device_mesh.backend_mesh, jax.sharding.PartitionSpec())
    model.compile("sgd", lambda y, z: keras.ops.sort(jax.lax.with_sharding_constraint(z, whole)))
    model.evaluate(TOKENS, LABELS, ROWS, verbose=0)
    assert gathered_logits(model, "test")

for make in with_logits, fused:
    results = []
    for scope in contextlib.nullcontext, sharded:
        with scope():
            model = make()
            logs = model.fit(TOKENS, LABELS, ROWS, 2, 0, shuffle=False).history
            results.append([*logs.values(), *model.get_weights()])
            if scope is sharded:
                assert not model.head.kernel.value.is_fully_replicated
                for task in "train", "test":
                    found = gathered_logits(model, task)
                    assert not found, (make, task, found)
                with pytest.raises(sl.SafeLayersError, match=f"label {CLASSES}, but"):
                    model.fit(TOKENS, LABELS * 0 + CLASSES, ROWS, verbose=0)
                np.testing.assert_equal(model.get_weights(), results[-1][len(logs) :])
    for alone, together in zip(*results, strict=True):
        close(together, alone, 1e-4)
