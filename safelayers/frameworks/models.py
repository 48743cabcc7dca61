"""What we need to know of a Keras model that its public face does not tell."""

import functools
import inspect
from typing import Any

from safelayers.frameworks.config import LEGACY, Tensor, keras, ops, tree
from safelayers.frameworks.tensors import set_mask

if LEGACY:
    from tf_keras.src.engine.compile_utils import match_dtype_and_rank
    from tf_keras.src.engine.functional import Functional
    from tf_keras.src.saving.object_registration import _GLOBAL_CUSTOM_NAMES as _REGISTERED
    from tf_keras.src.utils.losses_utils import scale_loss_for_distribution
else:
    from keras.src.models import functional
    from keras.src.models.functional import Functional
    from keras.src.saving.object_registration import GLOBAL_CUSTOM_NAMES as _REGISTERED


def _call_with_recorded_flags(
    self: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Before Keras 3.16 a functional model overrules the flag that a layer was called with.

    It also records each layer's default as if it had been passed, so only other values count.
    """

    def with_flag(operation: Any) -> Any:
        signature = getattr(operation, "_call_signature", None)
        default = getattr(signature and signature.parameters.get("training"), "default", None)

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training", default) == default:
                kwargs.pop("training", None)
            return operation(*args, **kwargs)

        return call

    inputs = self._standardize_inputs(inputs)
    for x, x_mask in zip(inputs, tree.flatten(mask), strict=False):
        if x_mask is not None:
            set_mask(x, x_mask)
    return functional.unpack_singleton(self._run_through_graph(inputs, with_flag))


@functools.cache
def _functional_twin(cls: Any) -> type:
    members: dict[str, Any] = {"__module__": cls.__module__}
    if not LEGACY:  # pickle could not find the twin, to which Keras would bind this
        members["_unpickle_model"] = staticmethod(cls._unpickle_model)
    if LEGACY and inspect.getfullargspec(cls.__init__).varargs:
        # tf_keras saves the graph only for a constructor with just these arguments.
        def init(
            self: Any,
            inputs: Any,
            outputs: Any,
            name: Any = None,
            trainable: Any = True,
            **kwargs: Any,
        ) -> None:
            cls.__init__(self, inputs, outputs, name=name, trainable=trainable, **kwargs)

        members["__init__"] = init
    if not LEGACY and hasattr(functional, "operation_fn") and cls.call is keras.Model.call:
        members["call"] = _call_with_recorded_flags
    twin = type(cls)(cls.__name__, (cls, Functional), members)
    twin.__qualname__ = cls.__qualname__
    return twin


def become_functional(model: Any) -> None:
    """Make one instance functional. Keras would rewrite its class, and break the others."""
    cls: Any = type(model)
    if not isinstance(model, Functional):
        object.__setattr__(model, "__class__", _functional_twin(cls))
        if cls in _REGISTERED:
            _REGISTERED[type(model)] = _REGISTERED[cls]


def keeps_automatic_config(get_config: Any) -> Any:
    """Keras records a subclass's arguments only while `get_config` looks untouched."""
    get_config._is_default = True
    return get_config


def graph_operations(model: Any) -> list[Any] | None:
    """The layers and bare operations of a Sequential or functional model, else None."""
    if isinstance(model, keras.Sequential) or (LEGACY and isinstance(model, Functional)):
        return list(model.layers)
    return list(model.operations) if isinstance(model, Functional) else None


def compile_token(model: Any) -> Any:
    """An object that each `compile` makes anew."""
    return model.compiled_loss if LEGACY else model._loss_tracker


def loss_container(model: Any) -> Any:
    """What holds the compiled losses, if there are any."""
    return model.compiled_loss if LEGACY else model._compile_loss


def has_compiled_metrics(model: Any) -> bool:
    container = model.compiled_metrics if LEGACY else model._compile_metrics
    given = [getattr(container, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    return any(metric is not None for metric in tree.flatten(given))


def is_keras_batch(data: Any) -> bool:
    """Whether this unpacks as `x`, `y` and weights. A hand-written step may take other tuples."""
    return not isinstance(data, (tuple, list)) or 1 <= len(data) <= 3


def variable_name(variable: Any) -> str:
    """`layer/weight`, alike in both generations."""
    path = variable.name.partition(":")[0] if LEGACY else variable.path
    return "/".join(path.split("/")[-2:])


def _packed(like: Any, x: Any) -> Any:
    flat = tree.flatten(x)
    return tree.pack_sequence_as(like, flat) if len(flat) == len(tree.flatten(like)) else None


def _at(x: Any, path: Any) -> Any:
    for key in path:
        x = x[key] if tree.is_nested(x) else x
    return x


def compiled_losses(model: Any, y: Any, y_pred: Any, sample_weight: Any) -> list[tuple[Any, ...]]:
    """`(loss, labels, output, sample weights)` for each compiled loss, once it has run."""
    if LEGACY:
        container = model.compiled_loss
        labels, weights = (
            tree.flatten(container._conform_to_outputs(y_pred, x)) for x in (y, sample_weight)
        )
        rows = zip(container._losses, labels, tree.flatten(y_pred), weights, strict=False)
        return [row for row in rows if row[0] is not None]
    container = model._compile_loss
    if container is None:
        return []
    if isinstance(y, dict) and not isinstance(y_pred, dict):
        y = [y.get(name) for name in model.output_names]
    y, y_pred = (_packed(container._y_pred_build_structure, x) for x in (y, y_pred))
    return [
        (row.loss, *(_at(x, row.path) for x in (y, y_pred, sample_weight)))
        for row in container._flat_losses
    ]


def loss_arguments(loss: Any) -> dict[str, Any]:
    """The settings of one of Keras's own losses."""
    return getattr(loss, "_fn_kwargs", {})


def function_of(part: Any) -> Any:
    """The function inside a loss or a metric that only wraps one, else its class."""
    wrapped = getattr(part, "fn", None) or getattr(part, "_fn", None)
    return type(part) if wrapped is None or is_custom(type(part)) else wrapped


def is_custom(code: Any) -> bool:
    return not getattr(code, "__module__", "").startswith(("keras.", "tf_keras.", "safelayers."))


def clear_losses(model: Any) -> None:
    """Forget the `add_loss` of an earlier step, which no call of the whole model may clear."""
    model._clear_losses()


def compiled_loss(model: Any, y: Any, y_pred: Any) -> Tensor:
    """The compiled loss alone. Under Keras 3 it updates trackers, unless the scope is stateless."""
    if not LEGACY:
        return model._compile_loss(y, y_pred, None)
    container = model.compiled_loss
    labels = tree.flatten(container._conform_to_outputs(y_pred, y))
    if not container.built:
        container.build(y_pred)
    rows = zip(
        container._losses, container._loss_weights, labels, tree.flatten(y_pred), strict=False
    )
    return scale_loss_for_distribution(
        sum(
            ops.cast(loss(*match_dtype_and_rank(label, output, None)[:2]), "float32")
            * (1.0 if weight is None else weight)
            for loss, weight, label, output in rows
            if loss is not None
        )
    )
