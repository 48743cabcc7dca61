"""Reading images back from TensorBoard's event files."""

import io
import struct
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event


def read_images(log_dir):
    """`{tag: {step: (N, H, W[, C]) uint8}}`."""
    found = {}
    for file in sorted(Path(log_dir).glob("events.out.tfevents.*")):
        records = io.BytesIO(file.read_bytes())
        while header := records.read(12):
            event = Event.FromString(records.read(struct.unpack("<Q", header[:8])[0]))
            records.read(4)
            for value in event.summary.value:
                assert value.metadata.plugin_data.plugin_name == "images"
                assert event.step not in found.get(value.tag, {}), "written twice"
                images = [Image.open(io.BytesIO(png)) for png in value.tensor.string_val[2:]]
                found.setdefault(value.tag, {})[event.step] = np.stack(images)
    return found
