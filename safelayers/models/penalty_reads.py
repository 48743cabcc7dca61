"""This module notices a `compute_step` that reads the `losses` of one of the model's layers.

The model would add those terms once more. Only its own `losses` makes them the step's to add.
"""

import contextlib
from collections.abc import Sequence

from safelayers.frameworks import (
    KerasLayer,
    KerasModel,
    KerasVariable,
    Tensor,
    internals,
    introspection,
    keras,
    native,
    patch_attributes,
)
from safelayers.guarding import context, dry_runs, faults
from safelayers.models.model_spec import ModelSpec

_stock_losses = keras.layers.Layer.losses.fget


def noting(model: KerasModel) -> contextlib.AbstractContextManager[None]:
    """Surround `compute_step`. An eager step has had a dry run, and so pays nothing."""
    if not dry_runs.in_dry_run() and native.current_trace() is None:
        return contextlib.nullcontext()
    # The layers are of Keras's classes or the user's, so no override of ours could see the read.
    return patch_attributes(keras.layers.Layer, losses=property(_noted_losses))


def _noted_losses(layer: KerasLayer) -> list[Tensor]:
    call = context.current().compute_step
    is_read_by_step = not internals.inside_layer()
    if call and is_read_by_step and any(layer is x for x in introspection.sublayers(call.model)):
        ModelSpec.of(call.model).penalty_reads[call.in_minimize, id(layer)] = layer
    return _stock_losses(layer)


def refuse_repeated(model: KerasModel, minimized: Sequence[KerasVariable] | None = None) -> None:
    """Call this before penalties are added. `minimize` adds those of the `minimized` weights."""
    for (in_minimize, _), layer in ModelSpec.of(model).penalty_reads.items():
        if in_minimize != (minimized is not None) or not _stock_losses(layer):
            continue
        if minimized is None or {*map(id, minimized)} & {*map(id, layer.trainable_weights)}:
            faults.refuse(
                f"compute_step reads the losses of the layer {layer.name!r}, but the model adds "
                "all regularisers and add_loss terms by itself. If the step adds them too, they "
                "count twice. Leave them out of it, or read self.losses, which makes all of them "
                "yours to add. Reading them only to log them is harmless.",
                "double_penalty",
            )
