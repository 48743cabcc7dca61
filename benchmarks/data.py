"""`pipeline` against the same steps tuned by hand; its cache, its mixing and its memory.

Name some cases to run only those, as in `python -m benchmarks.data py_map cache`.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks.timing import in_turns, paired_ratio, table
from safelayers import Augment
from safelayers.data import pipeline, py_map
from safelayers.frameworks import keras

BATCH, AUTO = 32, tf.data.AUTOTUNE
rng = np.random.default_rng(0)


def write_photos(folder, side, count, files=50):
    """Smooth pictures with some grain, which take about as long to decode as photographs."""
    paths = [str(Path(folder) / f"{side}_{i}.jpg") for i in range(files)]
    for path in paths:
        coarse = Image.fromarray(rng.integers(0, 256, (12, 12, 3), "uint8"))
        smooth = np.asarray(coarse.resize((side, side), Image.BICUBIC))
        grainy = (smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255)
        Image.fromarray(grainy.astype("uint8")).save(path)
    return [paths[i % files] for i in range(count)], np.arange(count)


def decoder(size):
    def load(path, label):
        return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (size, size)), label

    return load


def flip(image, label):
    return tf.image.random_flip_left_right(image), label


def shuffled(source):
    return tf.data.Dataset.from_tensor_slices(source).shuffle(len(source[0]))


def batched(dataset):
    return dataset.batch(BATCH).prefetch(AUTO)


def arrays(_):
    source = rng.random((60_000, 28, 28, 1), "float32"), np.arange(60_000)
    return pipeline(source, BATCH, True), batched(shuffled(source))


def flipped_arrays(_):
    source = rng.random((25_000, 32, 32, 3), "float32"), np.arange(25_000)
    return pipeline(source, BATCH, True, augment=flip), batched(shuffled(source).map(flip, AUTO))


def photos(side, size, count):
    def build(folder):
        source, load = write_photos(folder, side, count), decoder(size)
        by_hand = shuffled(source).map(load, AUTO).map(flip, AUTO)
        return pipeline(source, BATCH, True, load, flip), batched(by_hand)

    return build


def pillow(folder):
    source = write_photos(folder, 256, 1000)

    def read(path, label):
        return np.asarray(Image.open(path).resize((128, 128))), label

    def wrapped(path, label):
        image, label = tf.numpy_function(read, [path, label], [tf.uint8, tf.int64])
        return tf.ensure_shape(image, (128, 128, 3)), tf.ensure_shape(label, ())

    ours = pipeline(py_map(source, read, ((128, 128, 3), ())), BATCH, True)
    return ours, batched(shuffled(source).map(wrapped, AUTO))


def masks(_):
    source = rng.random((600, 128, 128, 3), "float32"), rng.integers(0, 9, (600, 128, 128, 1))
    steps = [keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)]

    def stock(image, mask):
        pair = {"images": image, "segmentation_masks": mask}
        for layer in steps:
            pair = layer(pair, training=True)
        return pair["images"], pair["segmentation_masks"]

    ours = pipeline(source, BATCH, True, augment=Augment(steps, image=0, mask=1))
    return ours, batched(shuffled(source).map(stock, AUTO))


def sequences(_):
    rows = [rng.random((n, 40), "float32") for n in rng.integers(20, 200, 15_000)]
    labels = np.arange(len(rows))
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))
    by_hand = (
        tf.data.Dataset.from_tensor_slices((ragged, labels))
        .shuffle(len(rows))
        .map(lambda x, y: (x, y))
        .bucket_by_sequence_length(
            lambda x, y: tf.shape(x)[0],
            [66, 111, 156, 201],
            [BATCH] * 5,
            pad_to_bucket_boundary=True,
        )
    )
    return pipeline((rows, labels), BATCH, True, buckets=4), by_hand.prefetch(AUTO)


def mapped_dataset(folder):
    source, load = write_photos(folder, 400, 1200), decoder(224)
    ours = pipeline(tf.data.Dataset.from_tensor_slices(source).map(load, AUTO), BATCH, True)
    return ours, batched(shuffled(source).map(load, AUTO))


CASES = {
    "arrays": ("arrays", arrays),
    "flipped": ("32 x 32 arrays, flipped", flipped_arrays),
    "small": ("64 x 64 JPEG files, flipped", photos(64, 64, 6000)),
    "large": ("400 x 400 JPEG files, resized and flipped", photos(400, 224, 1200)),
    "dataset": ("a dataset that decodes such files", mapped_dataset),
    "py_map": ("PIL through py_map", pillow),
    "augment": ("images and masks, flipped and rotated", masks),
    "buckets": ("sequences in 4 buckets", sequences),
}


def epoch(dataset):
    return lambda: sum(1 for _ in dataset)


def first_batch(dataset):
    return lambda: next(iter(dataset))


def peak_megabytes(count):
    with tempfile.TemporaryDirectory() as folder:
        epoch(pipeline(write_photos(folder, 64, count), BATCH, True, decoder(128), flip))()
    return peak()


def peak():
    # `getrusage` would report the parent's peak, which a child inherits.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def seconds_to_first_epoch(source, folder):
    epoch(pipeline(np.arange(4), 2, True, lambda n: -n))()  # TensorFlow's own first use
    start = time.perf_counter()
    epoch(pipeline(source, BATCH, True, decoder(224), cache=folder, cache_key="v1"))()
    return time.perf_counter() - start


def cache(folder):
    source = write_photos(folder, 500, 2000, files=200)
    built, reused = (in_a_new_process(seconds_to_first_epoch, source, f"{folder}/c") for _ in "ab")
    row = [len(source[0]), f"{built:.1f}", f"{reused:.2f}", f"{built / reused:.1f}"]
    table(
        ["500 x 500 JPEG files", "Build and first epoch, s", "In a new process, s", "Ratio"], [row]
    )


def sorted_stream():
    """6,000 images of 224 x 224 x 3 in 10 classes, from a generator: 27 times the buffer."""

    def samples():
        image = np.zeros((224, 224, 3), "float32")
        return ((image, i // 600) for i in range(6000))

    spec = tf.TensorSpec((224, 224, 3)), tf.TensorSpec((), tf.int32)
    batches = pipeline(tf.data.Dataset.from_generator(samples, output_signature=spec), BATCH, True)
    return np.mean([len(set(y.numpy())) for _, y in batches if len(y) == BATCH]), peak()


def mixing(_):
    classes, megabytes = in_a_new_process(sorted_stream)
    row = [f"{classes:.2f}", f"{10 * (1 - 0.9**BATCH):.2f}", round(megabytes)]
    table(["Classes a batch, of a sorted 3.6 GB", "A full shuffle", "Peak memory (MB)"], [row])


def memory(_):
    counts = [2_000, 20_000]
    peaks = [in_a_new_process(peak_megabytes, count) for count in counts]
    loaded = [f"{count * 128 * 128 * 3 * 4 / 2**20:.0f}" for count in counts]
    header = ["Files", "All images, loaded (MB)", "Peak memory of the process (MB)"]
    table(header, zip(counts, loaded, map(round, peaks), strict=True))


def throughput(folder, name, build, rounds):
    peers = dict(zip(("ours", "by hand"), build(folder), strict=True))
    whole, start = (
        in_turns({peer: run(dataset) for peer, dataset in peers.items()}, rounds)
        for run in (epoch, first_batch)
    )
    ratio = paired_ratio(whole["by hand"], whole["ours"])
    delay = np.median(start["ours"]) - np.median(start["by hand"])
    return [name, f"{np.median(whole['ours']):.1f}", f"{ratio:.2f}", f"{delay * 1e3:.0f}"]


def main():
    others = {"cache": cache, "mixing": mixing, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"out of {', '.join([*CASES, *others])}")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    names = arguments.cases or [*CASES, *others]
    if unknown := set(names) - {*CASES, *others}:
        parser.error(f"there is no case {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        rows = [throughput(folder, *CASES[n], arguments.rounds) for n in names if n in CASES]
        if rows:
            table(["Source", "Epoch, s", "Throughput / by hand", "Later start, ms"], rows)
        for name in filter(others.get, names):
            others[name](folder)


if __name__ == "__main__":
    main()
