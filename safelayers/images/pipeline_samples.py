"""What `pipeline` tells an `Augment` about the sample for which it traces `augment`.

The user's own function may stand between the two, so no argument can carry this. It is kept on the
graph of the dataset's map, which the `Augment` reaches through its input tensor.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from safelayers.frameworks import Tensor

_COLLECTION = "safelayers_pipeline_sample"


@dataclasses.dataclass
class DatasetBrightness:
    """A record of whether all images of a pipeline are too dark for its colour layers' range."""

    # While this is None the pipeline is finding out: a dark image fails, and a bright one passes.
    is_dark: bool | None = False
    # An `Augment` sets this when its range check depends on the answer.
    is_needed: bool = False


@dataclasses.dataclass
class PipelineSample:
    """The sample that is being traced. `seeds` gives a new seed for each call of an `Augment`."""

    seeds: Iterator[Tensor]
    brightness: DatasetBrightness


@contextlib.contextmanager
def attached_to_graph(sample: PipelineSample) -> Iterator[None]:
    """Attach `sample` to the graph that is being traced. Its branches and loops inherit it."""
    attached = sys.modules["tensorflow"].compat.v1.get_collection_ref(_COLLECTION)
    attached.append(sample)
    try:
        yield
    finally:
        attached.pop()


def sample_of(images: Tensor) -> PipelineSample | None:
    """Return the sample that these images belong to, or None outside a pipeline's `augment`."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not tf.is_symbolic_tensor(images):
        return None
    attached = images.graph.get_collection(_COLLECTION)
    return attached[-1] if attached else None
