"""Pictures in an event file, as `tf.summary.image` would write them, without TensorFlow."""

import io
import time

import numpy as np
from PIL import Image
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.image import metadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter


def _png(picture: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    grey = picture.shape[2] == 1
    Image.fromarray(picture[..., 0] if grey else picture).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class EventFile:
    def __init__(self, log_dir: str) -> None:
        self._writer = EventFileWriter(log_dir)

    def write(self, pictures: dict[str, np.ndarray], step: int) -> None:
        """Store uint8 `(N, H, W, C)` batches under their tags."""
        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, batch in pictures.items():
            value = event.summary.value.add(
                tag=tag, metadata=metadata.create_summary_metadata(None, None)
            )
            _, height, width, _ = batch.shape
            value.tensor.dtype = types_pb2.DT_STRING
            value.tensor.tensor_shape.dim.add(size=2 + len(batch))
            value.tensor.string_val.extend([b"%d" % width, b"%d" % height, *map(_png, batch)])
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
