"""Pictures in an event file, as `tf.summary.image` would write them, without TensorFlow."""

import io
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.image import metadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter

_EPOCH_END = "safelayers: end of epoch "
_LONGEST_MARK = 100  # An event that marks an epoch has at most this many bytes.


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

    def mark_epoch(self, epochs: int, step: int) -> None:
        """Note that so many epochs ended at this step, for a run that resumes from there."""
        message = event_pb2.LogMessage(message=f"{_EPOCH_END}{epochs}")
        self._writer.add_event(
            event_pb2.Event(wall_time=time.time(), step=step, log_message=message)
        )
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _short_events(path: Path) -> Iterator[event_pb2.Event]:
    """Read the short events and skip the pictures.

    A record is a length, a checksum, an event and a checksum.
    """
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            size = int.from_bytes(header[:8], "little")
            if size > _LONGEST_MARK:
                file.seek(size + 4, io.SEEK_CUR)
            elif len(record := file.read(size + 4)) == size + 4:
                # A killed run leaves a shorter record.
                yield event_pb2.Event.FromString(record[:size])


def step_after(log_dir: str, epochs: int) -> int | None:
    """Return the step at which so many epochs last ended in this folder, if they did."""
    events = (
        event
        for path in Path(log_dir).glob("events.out.tfevents.*")
        for event in _short_events(path)
    )
    marks = [x for x in events if x.log_message.message == f"{_EPOCH_END}{epochs}"]
    return max(marks, key=lambda mark: mark.wall_time).step if marks else None
