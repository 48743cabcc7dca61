"""This module reads a CTC output into NumPy arrays, for a caller that is not compiled.

JAX compiles even a single eager operation for each new shape, and each clip has its own length.
"""

from typing import Any

import numpy as np

from safelayers.ctc import marking
from safelayers.ctc.frames import Frames, class_id, read_frames, real_frames
from safelayers.frameworks import Tensor, is_concrete, native, to_numpy
from safelayers.guarding import context
from safelayers.reading.output_logits import logits_on_host
from safelayers.reading.outputs import output_mask


def is_eager(outputs: Tensor) -> bool:
    """Return whether `outputs` has its values, and no step or trace is under way."""
    current = context.current()
    is_outside = current.step is None and not current.dry_run and native.current_trace() is None
    return is_outside and is_concrete(outputs)


def read_frames_on_host(
    tensor: Tensor, blank: int, input_length: Any, from_logits: bool | None, owner: str
) -> Frames:
    """Do as `read_frames` does for predictions, but return arrays. A fault raises at once.

    `tensor` comes from `frame_tensor`.
    """
    blank, values = class_id(blank, "blank", tensor.shape[-1], owner), to_numpy(tensor)
    values = values if values.dtype == "float64" else values.astype("float32", copy=False)
    mask = output_mask(tensor)
    mask = ~marking.marked(values, blank) if mask is None else to_numpy(mask)
    real = np.asarray(real_frames(tensor, mask, input_length, owner)[0])
    logits = logits_on_host(tensor, values, real, from_logits, owner)
    if logits is None:
        frames = read_frames(tensor, blank, input_length, from_logits, owner, predicted=True)
        logits = to_numpy(frames.logits)
    return Frames(logits, real, blank, False, None)
