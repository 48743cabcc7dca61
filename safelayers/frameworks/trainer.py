"""This module holds the base of a SafeModel, which overrides private hooks of Keras's trainers."""

import contextlib
from collections.abc import Callable
from typing import Any

from safelayers.frameworks.active import ops
from safelayers.frameworks.config import (
    FRAMEWORK,
    LEGACY,
    KerasMetric,
    KerasVariable,
    Tensor,
    keras,
    tree,
)
from safelayers.frameworks.patching import patch_attributes


class Trainer(keras.Model):
    """These hooks replace Keras's dry run, which assumes its own step, by the subclass's."""

    _safe_is_analyzed: Callable[[], bool]
    _safe_analyze: Callable[[Callable[[], Any]], object]  # It is given a way to get a batch.
    _safe_may_minimize: Callable[[], bool]
    _safe_term_trackers: Callable[[], list[KerasMetric]]

    def _get_unbuilt_components(self) -> tuple[bool, ...]:
        return (not self._safe_is_analyzed(), *super()._get_unbuilt_components())

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        def first_batch() -> Any:
            if data_batch is not None:
                return data_batch
            batches = next(iter(iterator))[-1]
            return batches[0] if isinstance(batches, (list, tuple)) else next(batches)

        self._safe_analyze(first_batch)
        self._post_build()

    def _aggregate_additional_loss(self, loss: Tensor) -> Tensor:
        """Cast first, since Keras fails to add an activity loss in half precision to the others."""
        return super()._aggregate_additional_loss(ops.cast(loss, keras.backend.floatx()))

    def _safe_penalties_as_in_keras(self) -> contextlib.AbstractContextManager[Any]:
        """On JAX, fix the penalties at those of the forward pass, whatever `compute_loss` calls."""
        if FRAMEWORK != "jax":
            return contextlib.nullcontext()
        return patch_attributes(self, _losses_override=self.losses)

    if LEGACY:

        @property
        def metrics_names(self) -> list[str]:
            names = super().metrics_names
            return names if "loss" in names else ["loss", *names]

    else:

        @property
        def metrics_variables(self) -> list[KerasVariable]:
            terms = (v for tracker in self._safe_term_trackers() for v in tracker.variables)
            return [*super().metrics_variables, *terms]

    if FRAMEWORK == "tensorflow" and not LEGACY:

        def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
            """Build on one replica's batch. Keras averages all, and fails if their sizes differ."""
            strategy = self._distribute_strategy
            if strategy is None:
                # A callback may restore the optimizers, which must then know their weights.
                if iterator is not None and self._safe_may_minimize():
                    self._symbolic_build(data_batch=iterator._distributed_dataset.element_spec)
                return
            if iterator is not None and not self._safe_is_analyzed():
                data_batch = strategy.experimental_local_results(next(next(iter(iterator))[-1]))[0]
            with strategy.scope():
                self._symbolic_build(data_batch=tree.map_structure(_tensor, data_batch))


def _tensor(x: Any) -> Any:
    return x if x is None or ops.is_tensor(x) else ops.convert_to_tensor(x)
