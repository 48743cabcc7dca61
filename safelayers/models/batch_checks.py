"""These checks name the cause when data is not batched as the model needs it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import KerasModel, introspection, keras, tree
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.images import image_layers
from safelayers.inputs import dataset_inspection
from safelayers.reading.broadcasting import NUMBER_THEM, fits, holds_text

_BATCH_IT = (
    "Batch the dataset: dataset = dataset.batch(32). Make it with from_tensor_slices, which gives "
    "one element a row; from_tensors gives a single element."
)
_MOST_OUTPUTS = 4  # A list of more arrays than this holds samples, not outputs.


def _shapes(structure: Any) -> list[Any]:
    return [x.shape for x in tree.flatten(structure) if hasattr(x, "shape")]


def declared_inputs(model: KerasModel) -> Any:
    """Return the model's inputs, if a batch's `x` is known to go to them as it is."""
    has_own_step = introspection.overrides(model, "compute_step", "train_step")
    return None if has_own_step else getattr(model, "inputs", None)


@contextlib.contextmanager
def explained(model: KerasModel, x: Any, y: Any) -> Iterator[None]:
    """Surround `fit` or `evaluate`, and name the cause if they fail on the form of the data."""
    check_source(declared_inputs(model), x)
    try:
        yield
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        is_ours = isinstance(error, SafeLayersError)
        if explanation := explain(error, x) or (not is_ours and explain_labels(y)):
            raise explanation from error
        raise


def check_source(declared: Any, source: Any) -> None:
    """Check what was passed to `fit` or `evaluate`, for a model with the `declared` inputs."""
    if not is_dataset(source):
        if any(len(shape) and shape[0] == 0 for shape in _shapes(source)):
            raise SafeLayersError(
                "The data is empty: it has 0 rows. Look for a filter, a slice or a split that "
                "leaves none.",
                "unreadable_data",
            )
        return
    spec = source.element_spec
    if any(shape.rank is None for shape in _shapes(spec)):
        raise SafeLayersError(
            "The dataset's elements have an unknown rank, as after tf.numpy_function or "
            "tf.py_function, so no layer can be built on them. Map with safelayers.data.py_map, "
            "or state each shape in the map: x = tf.ensure_shape(x, [None, None, 3])",
            "unknown_rank",
        )
    if source.cardinality() == 0:
        raise SafeLayersError(
            "The dataset is empty. Look for a take, a skip, or drop_remainder=True with fewer "
            "rows than the batch size.",
            "unreadable_data",
        )
    if isinstance(spec, tuple) and len(spec) in (2, 3):
        inputs, labels = _shapes(spec[0]), _shapes(spec[1])
        if inputs and labels and all(shape.rank == 0 for shape in labels):
            raise SafeLayersError(
                f"The dataset is not batched: each element has an input of shape {inputs[0]} "
                f"and a single label. {_BATCH_IT}",
                "unbatched_data",
            )
    check_batch(declared, spec)


def check_batch(declared: Any, batch: Any) -> None:
    """Check one batch against the inputs that the model declares, if it does."""
    if isinstance(batch, tuple | list) and not 1 <= len(batch) <= 3:
        # Only a hand-written step can unpack such a batch.
        return
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    given = _shapes(x)
    # Keras matches a dict to the inputs by name, in its own order.
    if not declared or len(declared) != len(given) or (isinstance(x, dict) and len(given) > 1):
        return
    for shape, wanted in zip(map(tuple, given), (tuple(x.shape) for x in declared), strict=True):
        got = f"The model takes batches of shape {wanted}, but got {shape}"
        # Keras adds or drops a last axis of size 1 by itself.
        if fits(shape, wanted[1:]) and not (wanted[-1] == 1 and fits(shape, wanted[:-1])):
            raise SafeLayersError(
                f"{got}: one sample, so the data is not batched. {_BATCH_IT}", "unbatched_data"
            )
        if fits(shape[1:], wanted) and not (shape[-1] == 1 and fits(shape[:-1], wanted)):
            raise SafeLayersError(
                f"{got}: one axis too many. The data was batched twice, or made with "
                "from_tensors where from_tensor_slices was meant. Batch it once.",
                "unbatched_data",
            )


@contextlib.contextmanager
def predicting(declared: Any, source: Any) -> Iterator[None]:
    """Surround `predict`, whose rows must join into one array."""
    if is_dataset(source):
        spec = source.element_spec
        given = len(_shapes(spec[0])) if isinstance(spec, tuple) else None
        if declared and given is not None and given < len(declared) == len(_shapes(spec)):
            raise SafeLayersError(
                f"The model has {len(declared)} inputs, but Keras reads a tuple as (x, y), so it "
                f"got {given}. Put the inputs in a tuple of their own: "
                "pipeline(((frames, lengths),), ...), or dataset.map(lambda *x: (x,)).",
                "unreadable_data",
            )
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("all the input array dimensions except for the concatenation"):
            raise
        raise SafeLayersError(
            "predict cannot join the batches' results, which differ in length. Pad all batches to "
            "one width: pipeline(..., training=False, buckets=1).",
            "unreadable_data",
        ) from error


def refuse_mixing(model: KerasModel) -> None:
    """Raise if a layer mixes images, since the compiled loss would get their labels unmixed."""
    for layer in filter(image_layers.mixes, introspection.layers_in(model)):
        name = type(layer).__name__
        raise SafeLayersError(
            f"The layer {layer.name!r} mixes the images inside the model, where it cannot reach "
            f"their labels. Take it out, and use pipeline(..., augment=[{name}()]).",
            "unsafe_augmentation",
        )


def explain_labels(y: Any) -> SafeLayersError | None:
    """Return an error that names the cause if `fit` cannot take labels of this form, or None."""
    rows = isinstance(y, list) or (isinstance(y, np.ndarray) and y.dtype == object)
    lengths = {len(row) for row in y if isinstance(row, list | np.ndarray)} if rows else set()
    if len(lengths) > 1 and (len(y) > _MOST_OUTPUTS or isinstance(y[0], list)):
        return SafeLayersError(
            f"The labels are rows of {min(lengths)} to {max(lengths)} values, but Keras takes only "
            "rectangular arrays. Pad them with -1, or let safelayers.data.pipeline((x, y), 32, "
            "training=True) do so.",
            "label_form",
        )
    if holds_text(y) if hasattr(y, "shape") else rows and all(isinstance(x, str) for x in y):
        return SafeLayersError(
            f"The labels are text. {NUMBER_THEM}. For transcripts: Alphabet(symbols).encode(texts)",
            "label_form",
        )
    if str(getattr(y, "dtype", "")) == "category":
        return SafeLayersError(
            "The labels are a pandas category. Pass its codes: y = y.cat.codes", "label_form"
        )
    return None


def explain(error: Exception, source: Any) -> SafeLayersError | None:
    """Return an error that names the cause if a dataset was never batched, or None."""
    if not is_dataset(source) or not dataset_inspection.is_never_batched(source):
        return None
    if not re.search("shape|dim|rank|axis", str(error).partition("Arguments received")[0]):
        return None
    return SafeLayersError(
        f"The dataset is not batched, and the model failed on its elements of shape "
        f"{_shapes(source.element_spec)[0]}. {_BATCH_IT} The failure was:\n{error}",
        "unbatched_data",
    )
