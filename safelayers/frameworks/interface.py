"""This module declares the primitives that differ by framework, with their shared defaults."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import keras as keras3
import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks.config import (
    FRAMEWORK,
    Function,
    KerasModel,
    KerasOptimizer,
    KerasVariable,
    Tensor,
    Tensors,
    uncompiled,
)
from safelayers.frameworks.history.node import Node

T = TypeVar("T")
# A pullback maps the outputs' cotangents to the inputs' gradients, with None for unconnected ones.
Pullback = Callable[[Tensors], list[Tensor | None]]
# An objective returns a loss, and whatever else was computed with it.
Objective = Callable[[], tuple[Tensor, Any]]


class Framework(abc.ABC):
    ops: Any = keras3.ops
    name = FRAMEWORK  # `guarding/` has a step runner for each name.
    # On JAX a step is a pure function from the values of the variables to new ones.
    has_stateless_steps = False
    # On TensorFlow the first step builds the model, and ragged tensors reach a step as they are.
    is_tensorflow = False
    has_xla = True
    # Every write to a variable passes through one of these methods.
    variable_writers: Sequence[tuple[type, str]] = (
        (keras3.src.backend.common.variables.Variable, "assign"),
    )
    # A framework either sums the gradients of its replicas or averages them.
    adds_up_gradients = False
    # On torch, Keras's binary crossentropy of probabilities fails on a label outside [0, 1].
    bounds_binary_labels = False
    # This is set where no compiler makes the lattice's loop fast: see `torch_ctc.py`.
    ctc_kernel: Any = None

    # Tensors

    def from_array(self, array: np.ndarray) -> Tensor:
        """Return a tensor with the values of a NumPy array."""
        return self.ops.convert_to_tensor(array, sparse=False)

    def primal(self, x: Tensor) -> Tensor:
        """Return `x` without the derivatives that JAX carries beside it."""
        return x

    @abc.abstractmethod
    def has_values(self, x: Any) -> bool:
        """Return whether Python can read `x` now."""

    @abc.abstractmethod
    def row_max(self, x: Tensor) -> Tensor:
        """Return the maximum over the last axis, which is kept. Keras's refuses an empty batch."""

    @abc.abstractmethod
    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """Return `x[..., indices[..., k]]`, for indices in range.

        Keras's `take_along_axis` would broadcast the indices first.
        """

    @abc.abstractmethod
    def segment_sum(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        """Sum `values`, `(B, K, ...)`, by their `indices`, `(B, K)`, to give `(size, ...)`."""

    def add_at(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        """Apply `segment_sum` within each row, to give `(B, size, ...)`."""
        batch, _, *rest = self.ops.shape(values)
        # JAX 0.5 needs the start and the step for a size that an export leaves open.
        flat = indices + size * self.ops.arange(0, batch, 1, dtype="int32")[:, None]
        return self.ops.reshape(self.segment_sum(values, flat, batch * size), (batch, size, *rest))

    def add_to(self, x: Tensor, index: Tensors, values: Tensor) -> Tensor:
        """Return `x` after `x[*index] += values`, which XLA does in place.

        The indices broadcast to `values`.
        """
        raise NotImplementedError("Only the lattice needs it, which torch does not run.")

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the `k` largest values along the last axis, and their indices.

        Of equal values, the first wins.
        """
        return self.ops.top_k(x, k)

    def likeliest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the argmax over the last axis as int32, and whether the row holds NaN."""
        ops = self.ops
        return ops.cast(ops.argmax(x, -1), "int32"), ops.any(ops.isnan(x), -1)

    def peaks(self, tensors: Tensors) -> Tensor:
        """Return each tensor's largest magnitude, which is not finite if any element is not."""
        ops = self.ops
        sizes = (ops.where(ops.isnan(x), float("inf"), ops.abs(x)) for x in tensors)
        return ops.stack([ops.max(x, initial=0.0) for x in sizes])

    @abc.abstractmethod
    def scan(
        self,
        step: Callable[[Any, Any], tuple[Tensors, Tensors]],
        state: Tensors,
        inputs: Tensors,
        reverse: bool = False,
    ) -> tuple[Tensors, Tensors]:
        """Run `state, outputs = step(state, slices)` along axis 0. All are tuples of tensors.

        `keras.ops.scan` wants outputs that look like the state, and a static length.
        """

    def pad_for_reuse(self, x: Tensor, axis: int, value: Any) -> Tensor:
        """Pad an axis to one of a few sizes, so that a new size seldom needs a new compilation."""
        return x

    # Traces

    def current_trace(self) -> Any:
        """Return the graph or trace that is being recorded, or None when operations run at once."""
        return None

    def trace_of(self, x: Tensor) -> Any:
        """Return the graph or trace that `x` belongs to, and must not leave."""
        return None

    def in_xla(self) -> bool:
        """Return whether XLA will compile what is being traced."""
        return self.current_trace() is not None

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a pure function compiled by XLA, if there is one, even for an eager caller.

        Tensors go by position, and hashable settings by keyword.
        """
        return function

    @abc.abstractmethod
    def by_platform(
        self, on_cpu: Callable[..., T], on_accelerator: Callable[..., T], *tensors: Tensor
    ) -> T:
        """Call the function that suits the device on which the work will run.

        Both must give the same result. A CPU pays for arithmetic, and a GPU for each kernel that
        it launches.
        """

    def branch(
        self, flag: Tensor, if_true: Callable[..., T], if_false: Callable[..., T], *tensors: Tensor
    ) -> T:
        """Return the results of one of two pure functions, with no wait for the device.

        On a GPU that takes running both. JAX runs only one on a CPU.
        """
        pick = functools.partial(self.ops.where, flag)
        return keras3.tree.map_structure(pick, if_true(*tensors), if_false(*tensors))

    def surely_none(self, flags: Tensor) -> bool:
        """Return True if no flag is set, and that can be seen with no trace and no wait.

        An eager step on a CPU then spares itself the work that only a set flag would need.
        """
        return False

    def rows_after_branch(
        self,
        flag: Tensor,
        convert: Callable[..., Tensor],
        rows: Callable[..., Tensor],
        x: Tensor,
        *constants: Tensor,
    ) -> Tensor:
        """Return `rows(convert(x, *constants) if flag else x, *constants)`.

        Each result may depend only on its own part of `x`, along the leading axes. On a CPU, JAX
        puts the gradient inside the branch too, so that neither way stores a copy of `x`.
        """
        return rows(self.ops.where(flag, convert(x, *constants), x), *constants)

    uncompiled = staticmethod(uncompiled)

    def with_autograph(self, function: Function) -> Function:
        """Return a user's method with autograph applied, as Keras would if we did not wrap it."""
        return function

    def assert_in_graph(self, found: Tensor, describe: Any, evidence: Any) -> Tensor:
        """Make a graph fail where `found` is true, if it can, with `describe(*evidence())`."""
        return found

    @abc.abstractmethod
    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        """Run `function(*data)` on placeholders that record a history. No state changes."""

    def inlining_functions(self) -> contextlib.AbstractContextManager[None]:
        """Run the user's compiled functions as Python, so that none keeps a dry run's trace."""
        return contextlib.nullcontext()

    def run_on_values(
        self, function: Callable[..., T], data: Any, variables: Sequence[KerasVariable]
    ) -> T:
        """Return `function(*data)`, in a dry run. A backward pass leaves `variables` alone."""
        return function(*data)

    @abc.abstractmethod
    def node_of(self, x: Tensor) -> Node | None:
        """Return the last operation in the history of `x`, if the framework kept one."""

    def carrying_logits(self) -> contextlib.AbstractContextManager[Any] | None:
        """Return a scope that attaches logits to their probabilities, if the history keeps none."""
        return None

    # Derivatives

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[list[Tensor]], tuple[list[Tensor], Any]], inputs: Tensors
    ) -> tuple[list[Tensor], Any, Pullback]:
        """Return the pair that `function(inputs)` gives, and a differentiable pullback.

        The pullback is that of the pair's first item, the outputs.
        """

    def stacked(self, function: Callable[[Tensor], Any], count: int) -> Any:
        """Call `function` on each row of the identity matrix, and stack the results on axis 0."""
        rows = self.ops.eye(count)
        results = [function(rows[index]) for index in range(count)]
        return keras3.tree.map_structure(lambda *parts: self.ops.stack(parts), *results)

    @abc.abstractmethod
    def with_gradient(
        self,
        forward: Callable[..., tuple[Tensor, Tensors]],
        backward: Callable[..., Tensor],
        x: Tensor,
        *constants: Tensor,
    ) -> Tensor:
        """Return the value of `value, saved = forward(x, *constants)`, with a custom gradient.

        Its gradient with respect to `x` is `backward(upstream, x, *constants, *saved)`. Only JAX
        can differentiate that again; the others raise, rather than take `saved` for a constant.
        """

    @abc.abstractmethod
    def with_gradients(self, function: Any, inputs: Tensors, *constants: Tensor) -> Tensor:
        """Return the scalar of `value, gradients = function(*inputs, *constants, wanted=flags)`.

        It makes its gradients in the same pass: one for each input whose flag is set, in any float
        type. They are cast only after the upstream gradient, and so a loss scale, is applied.
        """

    def with_row_gradients(
        self, value: Callable[..., Tensor], backward: Any, x: Tensor, *constants: Tensor
    ) -> Tensor:
        """Return `value(x, *constants)`, a number a row, with a gradient that XLA fuses whole.

        The gradient is `backward(upstream, x, *constants)`, which can itself be differentiated. It
        works from `x` alone, so without XLA to share that work, the framework's own is the faster.
        """
        return value(x, *constants)

    @abc.abstractmethod
    def gradient_hook(
        self, like: Tensor, anchor: Tensor, on_gradient: Callable[[Tensor], None]
    ) -> Tensor:
        """Return zeros to add to `like`.

        A backward pass towards `anchor` calls `on_gradient` with the gradient of that sum.
        """

    @abc.abstractmethod
    def gradients(
        self, objective: Objective, weights: Sequence[KerasVariable]
    ) -> tuple[list[Any], Any]:
        """Run `loss, rest = objective()`, and return the gradients of the loss, and `rest`.

        An unconnected weight gets None. Whatever `objective` assigns to variables stays assigned.
        """

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """Return a scope whose results are constants to `gradients`, on every framework alike."""
        return contextlib.nullcontext()

    def apply(
        self, optimizer: KerasOptimizer, gradients: list[Any], weights: list[KerasVariable]
    ) -> None:
        """Update the weights, by the gradients of a loss that has passed through `scaled`."""
        optimizer.apply(gradients, weights)

    def scaled(self, optimizer: KerasOptimizer, loss: Tensor) -> Tensor:
        return optimizer.scale_loss(loss)

    def descend(self, model: KerasModel, objective: Objective) -> Any:
        """Update all the model's weights on `loss, rest = objective()`, and return `rest`.

        A loss of None says that the objective has made its own updates.
        """

        def scaled() -> tuple[Tensor, Any]:
            loss, rest = objective()
            return self.scaled(model.optimizer, loss), rest

        weights = model.trainable_weights
        gradients, rest = self.gradients(scaled, weights)
        self.apply(model.optimizer, gradients, weights)
        return rest

    def writable(
        self, variables: Sequence[KerasVariable]
    ) -> contextlib.AbstractContextManager[Any]:
        """Return a scope in which these variables may be assigned before the backward pass.

        The backward pass still sees the values that the forward pass read.
        """
        return contextlib.nullcontext()

    def run_once(self, model: KerasModel, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Run `function(*args)` on each replica, compiled as the model's steps are."""
        return [function(*args)]

    # Variables

    def is_variable(self, x: Any) -> bool:
        """Return whether `x` is an initialised variable. No other object's attribute is read."""
        return issubclass(type(x), keras3.Variable) and x._value is not None

    def local_variable(self, variable: KerasVariable) -> Any:
        """Return the variable that this replica writes to."""
        return variable

    def read(self, variable: KerasVariable) -> Tensor:
        return self.ops.convert_to_tensor(variable)

    def read_in(self, trace: object, variable: KerasVariable) -> Tensor | None:
        """Read a variable in an enclosing trace, before the present one runs, or return None."""
        return None

    def snapshot(self, x: Tensor) -> Tensor:
        """Return the value of `x` in a form that later updates in place cannot change."""
        return x

    def copies(self, variables: Sequence[KerasVariable]) -> Tensors:
        """Return a copy of each variable, in the form that `rollback_if` takes."""
        return list(map(self.read, variables))

    def value_of_copy(self, variable: KerasVariable, copy: Tensor) -> Tensor:
        return copy

    def rollback_if(
        self, stop: Tensor, variables: Sequence[KerasVariable], before: Tensors
    ) -> None:
        """Restore the copies `before` if `stop` is true, without telling the host.

        This may overwrite the copies, so they cannot be used again.
        """
        for variable, value in zip(variables, before, strict=True):
            variable.assign(self.ops.where(stop, value, self.read(variable)))

    def touched(self, variable: KerasVariable, gradient: Any) -> Any:
        """Return the part of a variable that plain SGD changes with this gradient."""
        return variable

    def start_fetch(self, x: Tensor) -> Callable[[], Tensor]:
        """Return a function that gives `x` so that reading it waits for no later work."""
        return lambda: x

    # Replicas. JAX's arrays are global already.

    def replicas(self, model: KerasModel | None = None) -> int:
        """Return how many replicas run this code. On torch only a step of `model` has several."""
        return 1

    def in_replica(self) -> bool:
        """Return whether this thread runs one replica's part of another thread's step."""
        return False

    def replica_index(self) -> Tensor:
        """Return the number of the replica that runs this part of a compiled step."""
        return 0

    def replica_sum(self, x: Tensor, model: KerasModel) -> Tensor:
        """Return the sum of `x` over the replicas, with no gradient."""
        return x


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise SafeLayersError(
        "The gradient of the CTC loss or of linear_crossentropy is being differentiated, which "
        f"{FRAMEWORK} cannot do. Put ops.stop_gradient round it, or use KERAS_BACKEND=jax.",
        "not_differentiable",
    )


def on_tensors(make: Callable[[Tensor], Any], data: Any) -> Any:
    return keras3.tree.map_structure(lambda x: None if x is None else make(x), data)
