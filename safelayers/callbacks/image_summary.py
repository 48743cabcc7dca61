"""The callback that writes training images to TensorBoard."""

import collections
import os
import weakref
from typing import Any

import numpy as np

from safelayers.errors import SafeLayersError
from safelayers.frameworks import Callback
from safelayers.frameworks.introspection import layers_in
from safelayers.images.formats import checked_range
from safelayers.images.pictures import DisplayRange
from safelayers.images.preview import Preview
from safelayers.inputs.structures import is_count
from safelayers.layers.image_tap import ImageTap


class ImageSummary(Callback):
    """Writes images to TensorBoard during `fit`, at the optimizer's step. Training is unchanged.

    Each `ImageTap` in the model is written under its name. With `data` no tap is needed: samples
    are shown beside their augmented versions, under "samples", with masks laid over their images.

    Args:
        log_dir: the folder for `tensorboard --logdir`.
        every: "epoch", or a number of steps.
        max_images: how many images of a batch to write.
        value_range: `(black, white)`. By default uint8, 0..1, 0..255 and -1..1 are recognised,
            and anything else is stretched.
        data: images `(N, H, W)`, `(N, H, W, C)` or `(N, C, H, W)`, a tuple, list or dict that
            holds some, or a dataset of such batches.
        augment: a layer, a list of layers or a function, to run on a batch of `data`. By default
            the model's own augmentation layers run; if it has none, `data` is shown as it comes.

    Examples:
        >>> import os, tempfile
        >>> model = keras.Sequential([keras.Input((8, 8, 1)), ImageTap(), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.ones((4, 8, 8, 1), "float32")
        >>> with tempfile.TemporaryDirectory() as logs:
        ...     _ = model.fit(x, x, callbacks=[ImageSummary(logs)], verbose=0)
        ...     os.listdir(logs)
        ['events.out.tfevents...']
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        every: str | int = "epoch",
        max_images: int = 8,
        value_range: tuple[float, float] | None = None,
        data: Any = None,
        augment: Any = None,
    ) -> None:
        super().__init__()
        if every != "epoch" and not is_count(every):
            raise SafeLayersError(
                f'ImageSummary got every={every!r}. Pass "epoch", or a number of steps from 1 up.',
                "invalid_argument",
            )
        if not is_count(max_images):
            raise SafeLayersError(
                f"ImageSummary got max_images={max_images!r}. Pass a whole number from 1 up.",
                "invalid_argument",
            )
        if augment is not None and data is None:
            raise SafeLayersError(
                "ImageSummary got `augment` but no `data` to run it on. Pass data=images too.",
                "invalid_argument",
            )
        self.log_dir = os.fspath(log_dir)
        self.every = every
        self.max_images = int(max_images)
        self.value_range = checked_range(value_range, "ImageSummary")
        self._preview = None
        if data is not None:
            self._preview = Preview(data, augment, self.max_images, self.value_range)
        self._interval = None if every == "epoch" else int(every)
        self._display_ranges: dict[str, DisplayRange] = collections.defaultdict(
            lambda: DisplayRange(self.value_range)
        )
        self._file: Any = None
        self._taps: list[ImageTap] = []
        # Counts of batches in this fit: before this epoch, so far, and when next to look.
        self._earlier = self._batches = self._due = 0
        self._last_step = 0
        # A new optimizer counts from 0 again, so steps are filed this much later than it says.
        self._offset: int | None = None
        # These are the last model that was trained, and its step.
        self._ended: tuple[weakref.ref[Any], int] | None = None
        self._found_taps = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._close()
        self._earlier = self._batches = 0
        self._due = 1
        self._found_taps = False
        self._find_taps(final=self.model.built)
        for tap in self._taps:
            tap.wipe()
        self._offset = None
        self._open()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._earlier = self._batches
        if self._offset is None:
            self._offset = max(self._start(epoch) - self._own_step(), 0)
            self._last_step = self._step()

    def _start(self, epoch: int) -> int:
        """Return the step at which the run stands, if it began before this `fit`."""
        from safelayers.images.event_file import step_after

        if epoch and (step := step_after(self.log_dir, epoch)) is not None:
            return step
        if self._ended is not None and self._ended[0]() is self.model:
            return self._ended[1]
        return 0 if self._own_step() else epoch * ((self.params or {}).get("steps") or 0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # A hook at the end of a batch would make Keras wait for every step's logs.
        self._batches = self._earlier + batch
        if self._batches >= self._due:
            self._write_if_due()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._batches += 1
        self._write_if_due()
        if self._interval is None:
            self._write(self._step())
        self._ended = weakref.ref(self.model), self._step()
        self._open()
        self._file.mark_epoch(epoch + 1, self._ended[1])

    def on_train_end(self, logs: Any = None) -> None:
        self._close()

    def _step(self) -> int:
        return self._own_step() + (self._offset or 0)

    def _own_step(self) -> int:
        """Return the optimizer's step, or a count of batches if `train_step` does not use it."""
        optimizer = getattr(self.model, "optimizer", None)
        accumulates = getattr(optimizer, "gradient_accumulation_steps", None)
        iterations = getattr(optimizer, "iterations", 0) + 0  # Adding 0 reads a mirrored variable.
        return int(iterations) or (0 if accumulates else self._batches)

    def _write_if_due(self) -> None:
        """Write if a multiple of `every` has passed. Only here does the host wait for a step."""
        if not self._found_taps:
            self._found_taps = True
            self._find_taps(final=True)
        if self._interval is None:
            self._due = 2**62
            return
        step = self._step()
        if step // self._interval > self._last_step // self._interval:
            self._write(step)
        self._due = self._batches + self._interval - step % self._interval

    def _find_taps(self, final: bool) -> None:
        """Find the model's taps.

        Unless this is `final`, the model may be unbuilt and make them later.
        """
        model = self.model
        self._taps = [layer for layer in layers_in(model) if isinstance(layer, ImageTap)]
        if final and not self._taps and self._preview is None:
            raise SafeLayersError(
                f"ImageSummary has nothing to show: the model {model.name!r} has no ImageTap, and "
                'no `data` was given. Put ImageTap(name="inputs") where the images pass, or use '
                "ImageSummary(log_dir, data=images).",
                "invalid_argument",
            )
        if sum(tap.reserve(self.max_images) for tap in self._taps):
            model.make_train_function(force=True)

    def _write(self, step: int) -> None:
        model = self.model  # On JAX, this brings the running state to the taps.
        self._last_step = step
        pictures: dict[str, np.ndarray] = {}
        for tap in self._taps:
            if (images := tap.images_at(self._own_step())) is not None:
                tag = _unique_tag(tap.name, pictures)
                pictures[tag] = self._display_ranges[tag].picture(images[: self.max_images])
        if self._preview is not None:
            for tag, batch in self._preview.pictures(model, step).items():
                pictures[_unique_tag(tag, pictures)] = batch
        self._open()
        self._file.write(pictures, step)

    def _open(self) -> None:
        from safelayers.images.event_file import EventFile

        self._file = self._file or EventFile(self.log_dir)

    def _close(self) -> None:
        for tap in self._taps:
            tap.wipe()
        if self._file is not None:
            self._file.close()
            self._file = None


def _unique_tag(tag: str, taken: dict[str, Any]) -> str:
    """Return `tag`, with a number if it is taken. Taps in different sub-models may share a name."""
    names = (f"{tag}_{number}" if number else tag for number in range(len(taken) + 1))
    return next(name for name in names if name not in taken)
