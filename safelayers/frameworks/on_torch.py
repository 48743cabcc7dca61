"""This module implements the primitives on torch. `interface.py` says what each does."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras as keras3
import torch
import torch.distributed
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute

from safelayers.frameworks import torch_backups, torch_ctc
from safelayers.frameworks.config import KerasModel, KerasOptimizer, KerasVariable, Tensor, Tensors
from safelayers.frameworks.history import of_torch
from safelayers.frameworks.interface import (
    Framework,
    Objective,
    Pullback,
    T,
    on_tensors,
    refuse_second_derivative,
)
from safelayers.frameworks.patching import patch_attributes
from safelayers.frameworks.torch_shortcuts import Operations

_NUMBERS_AT_ONCE = 2**20


class Native(Framework):
    ops = Operations()
    has_xla = False
    bounds_binary_labels = True
    node_of = staticmethod(of_torch.node_of)
    ctc_kernel = staticmethod(torch_ctc.halves)
    carrying_logits = of_torch.CarryLogits

    def has_values(self, x: Any) -> bool:
        return not getattr(x, "is_meta", False)

    def row_max(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return torch.gather(x, -1, indices.long())

    def segment_sum(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        sums = values.new_zeros((size, *values.shape[2:]))
        return sums.index_add_(0, indices.flatten(), values.flatten(0, 1))

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = torch.sort(x, descending=True, stable=True)
        return values[..., :k], indices[..., :k].int()

    def likeliest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.max(-1)
        return indices.int(), values.isnan()

    def peaks(self, tensors: Tensors) -> Tensor:
        with torch.no_grad():
            filled = [x if x.numel() else x.sum() for x in tensors]
            if not filled[0].is_cpu:
                return torch.stack(torch._foreach_norm(filled, torch.inf))
            # On a CPU that norm takes ten times as long. The groups bound the memory of `abs`.
            ends = itertools.accumulate(x.numel() for x in filled)
            groups = itertools.groupby(filled, lambda _: next(ends) // _NUMBERS_AT_ONCE)
            magnitudes = (torch._foreach_abs(list(group)) for _, group in groups)
            return torch.stack([x for group in map(torch._foreach_max, magnitudes) for x in group])

    def scan(
        self, step: Any, state: Tensors, inputs: Tensors, reverse: bool = False
    ) -> tuple[Tensors, Tensors]:
        rows, order = [], -1 if reverse else 1
        for slices in list(zip(*inputs, strict=True))[::order]:
            state, outputs = step(state, slices)
            rows.append(outputs)
        return state, [torch.stack(x) for x in zip(*rows[::order], strict=True)]

    def surely_none(self, flags: Tensor) -> bool:
        return flags.device.type == "cpu" and self.has_values(flags) and not flags.any()

    def by_platform(self, on_cpu: Any, on_accelerator: Any, *tensors: Tensor) -> Any:
        return (on_cpu if tensors[0].is_cpu else on_accelerator)(*tensors)

    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        def ones(x: Tensor) -> Tensor:
            dtype = keras3.backend.standardize_dtype(x.dtype)
            return of_torch.tracked(self.ops.ones([n or 2 for n in x.shape], dtype))

        # Keras strips a tensor on the meta device of its history, so these ones are real.
        device = get_global_attribute("torch_device")
        set_global_attribute("torch_device", None if device == "meta" else device)
        try:
            with keras3.StatelessScope(), torch.random.fork_rng(), torch.enable_grad():
                placeholders = on_tensors(ones, data)
                with of_torch.KeepHistory():
                    function(*placeholders)
        finally:
            set_global_attribute("torch_device", device)

    def run_on_values(
        self, function: Callable[..., T], data: Any, variables: Sequence[KerasVariable]
    ) -> T:
        weights = [v for v in variables if v.value.requires_grad]
        parameters = [w.value for w in weights]
        gradients = [parameter.grad for parameter in parameters]
        copies = [parameter.detach().clone().requires_grad_() for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            with (
                keras3.StatelessScope(list(zip(weights, copies, strict=True)), collect_losses=True),
                torch.random.fork_rng(),
                torch.enable_grad(),
            ):
                return function(*data)
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    def vjp(self, function: Any, inputs: Tensors) -> tuple[list[Tensor], Any, Pullback]:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            copies = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            outputs, rest = function(copies)

        def pullback(cotangents: Tensors) -> list[Tensor | None]:
            pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
            if not pairs:
                return [None] * len(copies)
            ends, seeds = zip(*pairs, strict=True)
            return list(
                torch.autograd.grad(ends, copies, seeds, True, differentiable, allow_unused=True)
            )

        return outputs, rest, pullback

    def with_gradient(self, forward: Any, backward: Any, x: Tensor, *constants: Tensor) -> Tensor:
        return _WithGradient.apply(forward, backward, x, *constants)

    def with_gradients(self, function: Any, inputs: Tensors, *constants: Tensor) -> Tensor:
        wanted = tuple(x.requires_grad and torch.is_grad_enabled() for x in inputs)
        return _WithGradients.apply(lambda: function(*inputs, *constants, wanted=wanted), *inputs)

    def gradient_hook(
        self, like: Tensor, anchor: Tensor, on_gradient: Callable[[Tensor], None]
    ) -> Tensor:
        return _GradientHook.apply(anchor, like.detach(), on_gradient)

    def gradients(
        self, objective: Objective, weights: Sequence[KerasVariable]
    ) -> tuple[list[Any], Any]:
        with torch.enable_grad():
            loss, rest = objective()
        if not loss.requires_grad:
            return [None] * len(weights), rest
        return list(torch.autograd.grad(loss, [w.value for w in weights], allow_unused=True)), rest

    def without_gradients(self) -> Any:
        return torch.no_grad()

    def apply(
        self, optimizer: KerasOptimizer, gradients: list[Any], weights: list[KerasVariable]
    ) -> None:
        with torch.no_grad():
            optimizer.apply(gradients, weights)

    def writable(self, variables: Sequence[KerasVariable]) -> Any:
        places = {v.value.untyped_storage().data_ptr() for v in variables}

        def saved(x: Tensor) -> Tensor:
            shared = not x.is_sparse and x.untyped_storage().data_ptr() in places
            return self.snapshot(x) if shared else x.detach()

        return torch.autograd.graph.saved_tensors_hooks(saved, lambda x: x)

    def descend(self, model: KerasModel, objective: Objective) -> Any:
        if (ddp := _ddp(model)) is None:
            loss, rest = objective()
        else:  # DDP syncs only what passed through it, and a step may bypass the model's `call`.
            with patch_attributes(ddp, _run_ddp_forward=lambda _: objective()):
                loss, rest = ddp(None)
        model.zero_grad()
        if loss is not None and (weights := model.trainable_weights):
            if loss.requires_grad:
                # Each process has its part of the loss, and DDP will average their gradients.
                whole = loss if ddp is None else loss * self.replicas(model)
                model.optimizer.scale_loss(whole).backward()
            self.apply(model.optimizer, [w.value.grad for w in weights], weights)
        return rest

    def read(self, variable: KerasVariable) -> Tensor:
        return variable.value

    def snapshot(self, x: Tensor) -> Tensor:
        return x.detach().clone()

    copies = staticmethod(torch_backups.copies)
    value_of_copy = staticmethod(torch_backups.value_of_copy)
    rollback_if = staticmethod(torch_backups.rollback_if)

    def start_fetch(self, x: Tensor) -> Callable[[], Tensor]:
        """Queue the copy to the host now. Made later, it would wait for the whole stream."""
        if not getattr(x, "is_cuda", False):
            return lambda: x
        on_host = x.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(x.device).record_event()

        def fetch() -> Tensor:
            copied.synchronize()
            return on_host

        return fetch

    def replicas(self, model: KerasModel | None = None) -> int:
        ddp = _ddp(model)
        return 1 if ddp is None else ddp.process_group.size()

    def replica_sum(self, x: Tensor, model: KerasModel) -> Tensor:
        x = x.detach().clone()
        torch.distributed.all_reduce(x, group=_ddp(model).process_group)
        return x


def from_all_processes(value: T, model: KerasModel) -> list[T]:
    """Return the value that each of the model's processes has passed."""
    if (ddp := _ddp(model)) is None:
        return [value]
    values = [value] * ddp.process_group.size()
    torch.distributed.all_gather_object(values, value, group=ddp.process_group)
    return values


@functools.cache
def compiled_call() -> Callable[..., Any]:
    """Return a function that calls its first argument on the others, under `torch.compile`."""
    return torch.compile(lambda call, *args, **kwargs: call(*args, **kwargs))


def _ddp(model: KerasModel) -> Any:
    """Return the DistributedDataParallel wrapper of a model, or None.

    Keras makes one from 3.16, once `torch.distributed` is initialised.
    """
    return None if model is None else vars(model).get("ddp_model")


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, *inputs: Tensor) -> Tensor:
        value, saved = forward(*inputs)
        context.rule = backward
        context.save_for_backward(*inputs, *saved)
        return value

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Any, ...]:
        gradient = _FirstOrderGradient.apply(context.rule, upstream, *context.saved_tensors)
        return None, None, gradient, *[None] * (len(context.needs_input_grad) - 3)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, evaluate: Any, *inputs: Tensor) -> Tensor:
        value, gradients = evaluate()
        context.save_for_backward(*gradients, *(x for x in inputs if x.requires_grad))
        return value

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Any, ...]:
        saved = context.saved_tensors
        gradients = (
            _FirstOrderGradient.apply(lambda up, g, x: (up * g).to(x.dtype), upstream, *pair)
            for pair in zip(saved, saved[len(saved) // 2 :], strict=False)
        )
        return tuple(next(gradients) if wanted else None for wanted in context.needs_input_grad)


class _FirstOrderGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rule: Any, *inputs: Tensor) -> Tensor:
        return rule(*inputs)

    backward = staticmethod(refuse_second_derivative)


class _GradientHook(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, like: Tensor, on_gradient: Any) -> Tensor:
        context.on_gradient = on_gradient
        return torch.zeros_like(like)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        context.on_gradient(gradient.detach())
        return None, None, None
