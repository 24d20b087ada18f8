"""An event set as the frames, or the first-spike codes, that a Lapis model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.datasets.events.arrays import Column, Events
from lapis_snn.datasets.events.cifar10_dvs import CIFAR10_DVS
from lapis_snn.datasets.events.dvs_gesture import DVS_GESTURE
from lapis_snn.datasets.events.files import naming
from lapis_snn.datasets.events.frame_files import frame_folder, holds_frames, read_frames, regrouped
from lapis_snn.datasets.events.framing import ToFirstSpikeCodes, ToFrames
from lapis_snn.datasets.events.ncars import N_CARS
from lapis_snn.datasets.events.nmnist import N_MNIST
from lapis_snn.datasets.events.recordings import EventSet, MissingSetError, Recording
from lapis_snn.datasets.split import Split

EVENT_SETS = {
    "dvs-gesture": DVS_GESTURE,
    "cifar10-dvs": CIFAR10_DVS,
    "nmnist": N_MNIST,
    "ncars": N_CARS,
}
ENCODINGS = ("frames", "first-spike")


@dataclass(frozen=True)
class Encoding:
    """How a recording becomes a model's input; the fields are `load_split`'s arguments."""

    name: str
    frames: int
    window: int

    def __post_init__(self) -> None:
        if self.name not in ENCODINGS:
            raise ValueError(f"encoding must be one of {', '.join(ENCODINGS)}; got {self.name!r}")
        check_count("frames", self.frames)

    def transform(self, height: int, width: int) -> ToFrames | ToFirstSpikeCodes:
        if self.name == "frames":
            return ToFrames((width, height, 2), self.frames, split_by="count")
        return ToFirstSpikeCodes((width, height, 2), self.window)


class EventFrames(Split):
    """Recordings split by count, where channel ``2 * k + p`` is polarity p of frame k.

    First-spike codes have a channel a polarity. They are divided by the window, so a model's
    input quantiser gives each back, and its spike falls in the step of the pixel's first event.
    """

    kind = "events"

    def __init__(
        self,
        event_set: EventSet,
        recordings: Sequence[Recording],
        size: tuple[int, int] | None,
        encoding: Encoding,
    ) -> None:
        sensor_width, sensor_height, _ = event_set.sensor_size
        height, width = size or event_set.usual_size or (sensor_height, sensor_width)
        if height > sensor_height or width > sensor_width:
            raise ValueError(
                f"{event_set.name} has {sensor_height} x {sensor_width} pixels, too few for "
                f"{height} x {width}; choose data and a model that fit each other"
            )
        self._sensor_size, self._cut_out = event_set.sensor_size, event_set.cut_out
        self._recordings, self._encoding = recordings, encoding
        self._transform = encoding.transform(height, width)
        self._ready_made = holds_frames(recordings[0].path)
        if self._ready_made and encoding.name != "frames":
            raise ValueError(
                f"{recordings[0].path} holds frames, which have lost the times that first-spike "
                "codes need; name a folder of recordings"
            )
        channels = 2 * encoding.frames if encoding.name == "frames" else 2
        labels = [recording.label for recording in recordings]
        super().__init__(event_set.classes, labels, (channels, height, width))
        self.mirrored_labels = event_set.mirrored_labels

    def _sample(self, index: int) -> Tensor:
        recording = self._recordings[index]
        if self._ready_made:
            values = self._stored_frames(recording.path)
        else:
            values = self._transform(self._gathered(recording.events(self._sensor_size)))
        sample = torch.from_numpy(values).float().view(self.shape)
        if self._encoding.name == "first-spike":
            return sample.div_(self._encoding.window)
        # A few busy pixels would so widen the input's scale that a lone event rounds to nothing.
        return sample.clamp_(max=self._encoding.window) if self._cut_out else sample

    def _gathered(self, events: Events) -> Events:
        """The events on the model's pixels."""
        for axis, old, new in zip("xy", self._sensor_size, self.shape[:0:-1], strict=False):
            if new != old or self._cut_out:
                places = events[axis].astype(np.int32)
                # Stretching a box over the input scores better on validation than centring it.
                extent = places.max(initial=0) + 1 if self._cut_out else old
                events[axis] = places * new // extent
        return events

    def _stored_frames(self, path: Path) -> Column:
        frames = read_frames(path)
        with naming(path):
            return regrouped(frames, self._sensor_size, (self._encoding.frames, *self.shape[1:]))


def load_event_set(
    event_set: EventSet,
    root: Path,
    train: bool | None,
    size: tuple[int, int] | None,
    encoding: Encoding,
) -> Split:
    """Open a published set, from spikingjelly's frames if there are no recordings."""

    def find(train: bool) -> Sequence[Recording]:
        try:
            return event_set.find(root, train)
        except MissingSetError:
            if folder := frame_folder(event_set.candidates(root), encoding.frames):
                return event_set.find(folder, train)
            raise

    parts = (True, False) if train is None else (bool(train),)
    return EventFrames(event_set, [each for part in parts for each in find(part)], size, encoding)
