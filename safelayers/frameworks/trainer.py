"""The base of a SafeModel: the private hooks of Keras's trainers that it must override."""

import contextlib
from collections.abc import Callable
from typing import Any

from safelayers.frameworks.active import ops
from safelayers.frameworks.config import FRAMEWORK, LEGACY, Tensor, keras, tree
from safelayers.frameworks.patching import patch_attributes


class Trainer(keras.Model):
    # Whether the steps have been rehearsed since `compile`; and that, given a way to get a batch.
    _safe_is_prepared: Callable[[], bool]
    _safe_prepare: Callable[[Callable[[], Any]], None]
    _safe_track_term: Callable[[str, Tensor, Tensor, bool], None]
    _safe_may_minimize: Callable[[], bool]
    _safe_term_trackers: Callable[[], list[Any]]

    def _get_unbuilt_components(self) -> tuple[bool, ...]:
        return (not self._safe_is_prepared(), *super()._get_unbuilt_components())

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's own rehearsal assumes the stock step."""

        def first_batch() -> Any:
            if data_batch is not None:
                return data_batch
            batches = next(iter(iterator))[-1]
            return batches[0] if isinstance(batches, (list, tuple)) else next(batches)

        self._safe_prepare(first_batch)
        self._post_build()

    def _aggregate_additional_loss(self, loss: Tensor) -> Tensor:
        """Keras fails to add an activity loss in half precision to the others."""
        return super()._aggregate_additional_loss(ops.cast(loss, keras.backend.floatx()))

    def _safe_track_loss(self, loss: Tensor, size: Tensor, training: bool) -> None:
        if LEGACY:
            self._safe_track_term("loss", loss, size, training)
        else:
            self._loss_tracker.update_state(loss, sample_weight=size)

    def _safe_penalties_as_in_keras(self) -> contextlib.AbstractContextManager[Any]:
        """On JAX they are those of the forward pass, whatever `compute_loss` goes on to call."""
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
        def metrics_variables(self) -> list[Any]:
            terms = (v for tracker in self._safe_term_trackers() for v in tracker.variables)
            return [*super().metrics_variables, *terms]

    if FRAMEWORK == "tensorflow" and not LEGACY:

        def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
            """Keras's averages the replicas' batches, and fails if they differ in size."""
            strategy = self._distribute_strategy
            if strategy is None:
                # A callback may restore the optimizers, which must then know their weights.
                if iterator is not None and self._safe_may_minimize():
                    self._symbolic_build(data_batch=iterator._distributed_dataset.element_spec)
                return
            if iterator is not None and not self._safe_is_prepared():
                data_batch = strategy.experimental_local_results(next(next(iter(iterator))[-1]))[0]
            with strategy.scope():
                self._symbolic_build(data_batch=tree.map_structure(_tensor, data_batch))


def _tensor(x: Any) -> Any:
    return x if x is None or ops.is_tensor(x) else ops.convert_to_tensor(x)


def with_one_more_sharding(model: Any, group: int, sharding: Any) -> Any:
    """While a step is made on JAX: its state has one more array at the end of this group."""

    def shardings() -> Any:
        groups = list(type(model)._get_state_sharding_spec(model))
        groups[group] = [*groups[group], sharding]
        return tuple(groups)

    return patch_attributes(model, _get_state_sharding_spec=shardings)
