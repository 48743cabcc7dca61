"""The primitives that differ by framework. The bodies here are those that most of them share."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import keras as keras3

from safelayers.errors import SafeLayersError
from safelayers.frameworks.config import (
    FRAMEWORK,
    Function,
    KerasVariable,
    Tensor,
    Tensors,
    uncompiled,
)
from safelayers.frameworks.history.node import Node

T = TypeVar("T")
# From the cotangents of the outputs to the gradients of the inputs: None where nothing connects.
Pullback = Callable[[Tensors], list[Tensor | None]]
# A loss, and whatever else was computed with it.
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
    adds_up_gradients = False  # of its replicas; or else it averages them
    ctc_kernel: Any = None  # where no compiler makes the lattice's loop fast: see `torch_ctc.py`

    # Tensors

    def primal(self, x: Tensor) -> Tensor:
        """`x` without the derivatives that JAX carries beside it."""
        return x

    @abc.abstractmethod
    def has_values(self, x: Any) -> bool:
        """Whether Python can read `x` now."""

    @abc.abstractmethod
    def row_max(self, x: Tensor) -> Tensor:
        """The maximum over the last axis, which is kept. Keras's `max` refuses an empty batch."""

    @abc.abstractmethod
    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """`x[..., indices[..., k]]`, for indices in range. Keras's would broadcast them first."""

    @abc.abstractmethod
    def segment_sum(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        """Sums of `values`, `(B, K, ...)`, by their `indices`, `(B, K)`, as `(size, ...)`."""

    def add_at(self, values: Tensor, indices: Tensor, size: Any) -> Tensor:
        """`segment_sum` within each row, as `(B, size, ...)`."""
        batch, _, *rest = self.ops.shape(values)
        # With a start and a step, which JAX 0.5 needs for a size that an export leaves open.
        flat = indices + size * self.ops.arange(0, batch, 1, dtype="int32")[:, None]
        return self.ops.reshape(self.segment_sum(values, flat, batch * size), (batch, size, *rest))

    def add_to(self, x: Tensor, index: Tensors, values: Tensor) -> Tensor:
        """`x[*index] += values`, which XLA does in place. The indices broadcast to `values`."""
        raise NotImplementedError("Only the lattice needs it, which torch does not run.")

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest along the last axis, and their indices. Of equals, the first wins."""
        return self.ops.top_k(x, k)

    def likeliest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The argmax over the last axis as int32, and whether the row holds NaN."""
        ops = self.ops
        return ops.cast(ops.argmax(x, -1), "int32"), ops.any(ops.isnan(x), -1)

    def peaks(self, tensors: Tensors) -> Tensor:
        """The largest magnitude in each, which is not finite if any element is not."""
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
        """Lengthen an axis to one of few sizes, where a user expects new sizes to cost nothing."""
        return x

    # Traces

    def current_trace(self) -> Any:
        """The graph or trace that is being recorded, or None when operations run at once."""
        return None

    def trace_of(self, x: Tensor) -> Any:
        """The graph or trace that `x` belongs to, and must not leave."""
        return None

    def in_xla(self) -> bool:
        """Whether XLA will compile what is being traced."""
        return self.current_trace() is not None

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A pure function under XLA, if there is one, even if its caller is not compiled.

        Tensors go by position, and hashable settings by keyword.
        """
        return function

    uncompiled = staticmethod(uncompiled)

    def with_autograph(self, function: Function) -> Function:
        """A user's method, converted as Keras would convert it if we did not stand between."""
        return function

    def assert_in_graph(self, found: Tensor, describe: Any, evidence: Any) -> Tensor:
        """Make a graph fail where `found` is true, if it can, with `describe(*evidence())`."""
        return found

    @abc.abstractmethod
    def run_on_placeholders(self, function: Callable[..., None], data: Any) -> None:
        """`function(*data)`, on tensors that have a history but no meaning. No state changes."""

    def run_on_values(
        self, function: Callable[..., T], data: Any, variables: Sequence[KerasVariable]
    ) -> T:
        """Return `function(*data)`, in a dry run. A backward pass leaves `variables` alone."""
        return function(*data)

    @abc.abstractmethod
    def node_of(self, x: Tensor) -> Node | None:
        """The last operation in the history of `x`, if the framework kept one."""

    def carrying_logits(self) -> contextlib.AbstractContextManager[Any] | None:
        """Where a history holds no tensors: a scope in which logits follow their probabilities."""
        return None

    # Derivatives

    @abc.abstractmethod
    def vjp(
        self, function: Callable[[list[Tensor]], tuple[list[Tensor], Any]], inputs: Tensors
    ) -> tuple[list[Tensor], Any, Pullback]:
        """`outputs, rest = function(inputs)`, and a pullback that can be differentiated too."""

    def stacked(self, function: Callable[[Tensor], Any], count: int) -> Any:
        """`function` of each row of the identity matrix, stacked on a new first axis."""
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
        """The value of `value, saved = forward(x, *constants)`.

        Its gradient with respect to `x` is `backward(upstream, x, *constants, *saved)`. Only JAX
        can differentiate that again; the others raise, rather than take `saved` for a constant.
        """

    @abc.abstractmethod
    def with_gradients(self, function: Any, inputs: Tensors, *constants: Tensor) -> Tensor:
        """The scalar of `value, gradients = function(*inputs, *constants, wanted=flags)`.

        It makes its gradients in the same pass: one for each input whose flag is set, in any float
        type. They are cast only after the upstream gradient, and so a loss scale, is applied.
        """

    def with_row_gradients(
        self, value: Callable[..., Tensor], slope: Any, x: Tensor, *constants: Tensor
    ) -> Tensor:
        """`value(x, *constants)`, a number for each row, with a gradient that XLA fuses whole.

        That is `slope(upstream, x, *constants)`, which can itself be differentiated. It works from
        `x` alone, so without XLA to share that work, the framework's own gradient is the faster.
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
    def gradients(self, objective: Objective, weights: Sequence[Any]) -> tuple[list[Any], Any]:
        """Of `loss, rest = objective()`, with None where nothing connects; and `rest`.

        Whatever `objective` assigns to variables stays assigned.
        """

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """What is computed in here is a constant to `gradients`, on every framework alike."""
        return contextlib.nullcontext()

    def apply(self, optimizer: Any, gradients: list[Any], weights: list[Any]) -> None:
        """The gradients are those of a loss that the optimizer has `scaled`."""
        optimizer.apply(gradients, weights)

    def scaled(self, optimizer: Any, loss: Tensor) -> Tensor:
        return optimizer.scale_loss(loss)

    def descend(self, model: Any, objective: Objective) -> Any:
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

    def writable(self, variables: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """A backward pass sees these as they were read in here, though they are assigned since."""
        return contextlib.nullcontext()

    def run_once(self, model: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(*args)` on each replica, compiled as the model's steps are."""
        return [function(*args)]

    # Variables

    def is_variable(self, x: Any) -> bool:
        """Whether `x` is a variable that has its value. It reads no attribute of other objects."""
        return issubclass(type(x), keras3.Variable) and x._value is not None

    def local_variable(self, variable: Any) -> Any:
        """The variable that this replica writes to."""
        return variable

    def read(self, variable: Any) -> Tensor:
        return self.ops.convert_to_tensor(variable)

    def read_in(self, trace: object, variable: KerasVariable) -> Tensor | None:
        """Read a variable in an enclosing trace, before the present one runs, if that can be."""
        return None

    def snapshot(self, x: Tensor) -> Tensor:
        """`x`, safe from later updates in place."""
        return x

    def rollback_if(self, stop: Tensor, variables: Sequence[Any], before: Tensors) -> None:
        """Put these snapshots back if `stop`, with no word to the host. They are used up."""
        for variable, value in zip(variables, before, strict=True):
            variable.assign(self.ops.where(stop, value, self.read(variable)))

    def touched(self, variable: Any, gradient: Any) -> Any:
        """As much of a variable as plain SGD changes with this gradient."""
        return variable

    # Replicas. JAX's arrays are global already.

    def replicas(self, model: Any = None) -> int:
        """How many run this code side by side. torch's do so only in a step of that `model`."""
        return 1

    def in_replica(self) -> bool:
        """Return whether this thread runs one replica's part of another thread's step."""
        return False

    def replica_index(self) -> Tensor:
        """Return the number of the replica that runs this part of a compiled step."""
        return 0

    def replica_sum(self, x: Tensor, model: Any) -> Tensor:
        """The sum of `x` over the replicas, with no gradient."""
        return x


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise SafeLayersError(
        "The gradient of the CTC loss or of linear_crossentropy is being differentiated, which "
        f"{FRAMEWORK} cannot do. Put ops.stop_gradient round it, or use KERAS_BACKEND=jax."
    )


def on_tensors(make: Callable[[Tensor], Any], data: Any) -> Any:
    return keras3.tree.map_structure(lambda x: None if x is None else make(x), data)
