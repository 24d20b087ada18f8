"""How a recording becomes a model's input."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.common.files import PathLike, as_path
from lapis_snn.common.text import printable
from lapis_snn.datasets.events.arrays import (
    LARGEST_SENSOR,
    MOST_STRAYS,
    Events,
    SensorSize,
    check_on_sensor,
)
from lapis_snn.datasets.events.clock import Clock, PlacedEvents, check_lengths
from lapis_snn.datasets.events.files import check_time_unit, naming
from lapis_snn.datasets.events.frame_files import holds_frames, read_frames, regrouped
from lapis_snn.datasets.events.framing import ToFirstSpikeCodes, ToFrames
from lapis_snn.datasets.events.recordings import Recording
from lapis_snn.datasets.split import Shape

ENCODINGS = ("frames", "first-spike")


@dataclass(frozen=True)
class EventPreprocessing:
    """Call it with a recording's file for one input of the model. Saved files keep it.

    Frames hold counts, and channel ``2 * k + p`` is polarity p of frame k. First-spike codes have
    a channel a polarity. They are divided by the window, so a model's input quantiser gives each
    back, and its spike falls in the step of the pixel's first event.

    With ``frame_ms`` the model is for a `Stream`. Its input shows the last ``input_ms`` in equal
    slices, as the square roots of their counts, and a call gives a recording's busiest input.

    Attributes:
        shape: ``(channels, height, width)`` of the input, into whose pixels events are gathered.
        sensor_size: ``(W, H, 2)``, as in tonic.
        encoding: ``"frames"`` or ``"first-spike"``.
        window: The steps of first-spike codes, and the largest count of a box that is cut out.
        time_unit: Of files that name none, as in `read_events`.
        split_by: Whether frames have equal numbers of events (``"count"``), or equal ``"time"``.
        cut_out: Whether recordings are boxes of many sizes, each stretched over the whole input.
        camera: Which to read of a file that holds several, as in `read_events`.
        frame_ms: The time from one decision of a stream to the next.
        input_ms: Rounded to a whole number of frames for each slice; by default one.
        memory_ms: For how long a frame's logits count, in whole frames; by default one.
    """

    shape: Shape
    sensor_size: SensorSize
    encoding: str = "frames"
    window: int = 15
    time_unit: str | None = None
    split_by: Literal["time", "count"] = "count"
    cut_out: bool = False
    camera: str | None = None
    frame_ms: float | None = None
    input_ms: float | None = None
    memory_ms: float | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        check_time_unit(self.time_unit)
        if len(self.shape) != 3 or len(self.sensor_size) != 3 or self.sensor_size[2] != 2:
            raise ValueError(
                "shape must be (channels, height, width), and sensor_size (width, height, 2); "
                f"got {self.shape} and {self.sensor_size}"
            )
        for name in ("shape", "sensor_size"):
            object.__setattr__(self, name, tuple(check_count(name, x) for x in getattr(self, name)))
        (channels, height, width), (sensor_width, sensor_height, _) = self.shape, self.sensor_size
        if channels % 2 or (self.encoding == "first-spike" and channels != 2):
            raise ValueError(
                f"events need 2 channels a frame, or 2 as first-spike codes; got {self.shape}"
            )
        if height > sensor_height or width > sensor_width:
            raise ValueError(
                f"the sensor has {sensor_height} x {sensor_width} pixels, too few for "
                f"{height} x {width}; choose data and a model that fit each other"
            )
        self._transform()
        check_lengths(frame_ms=self.frame_ms, input_ms=self.input_ms, memory_ms=self.memory_ms)
        if self.frame_ms is not None:
            self._round_to_frames()

    def _round_to_frames(self) -> None:
        if self.encoding != "frames" or self.cut_out:
            raise ValueError(
                "frame_ms (--frame-ms) is for counts on the whole sensor; leave out cut_out and "
                "the first-spike encoding, which need a recording that is over"
            )
        clock = self._clock
        lengths = {"frame_ms": 1, "input_ms": clock.frames, "memory_ms": clock.memory}
        for name, frames in lengths.items():
            object.__setattr__(self, name, frames * clock.frame / 1000)

    @property
    def _clock(self) -> Clock:
        return Clock.nearest(self.shape, self.frame_ms or 0, self.input_ms, self.memory_ms)

    @property
    def frames(self) -> int:
        """How many frames a recording is cut into, or slices a stream's input has."""
        return self.shape[0] // 2

    def __call__(self, path: PathLike) -> Tensor:
        return self._input_for(
            Recording(as_path(path), 0, time_unit=self.time_unit, camera=self.camera)
        )

    def _input_for(self, recording: Recording, largest: SensorSize = LARGEST_SENSOR) -> Tensor:
        """An event beyond ``largest`` is damage, and no stray."""
        if self.frame_ms:
            return self._clock.busiest_input(self._placed_recording(recording, largest))
        if holds_frames(recording.path):
            values = self._stored_frames(recording)
        else:
            events = self._on_sensor(recording.events(largest), recording.path)
            values = self._transform()(self._gathered(events))
        sample = torch.from_numpy(values).float().view(self.shape)
        if self.encoding == "first-spike":
            return sample.div_(self.window)
        # A few busy pixels would so widen the input's scale that a lone event rounds to nothing.
        return sample.clamp_(max=self.window) if self.cut_out else sample

    def _placed_recording(self, recording: Recording, largest: SensorSize) -> PlacedEvents:
        """With time counted from its first event, in the smallest types that will do."""
        check_has_times(recording.path)
        events = self._playable(recording.events(largest), recording.path)
        times, places = self._placed(events)
        narrow = times - (times[0] if len(times) else 0), places
        return PlacedEvents(*(x.astype(np.min_scalar_type(-1 - x.max(initial=0))) for x in narrow))

    def _playable(self, events: Events, path: Path) -> Events:
        """A file's events as a stream takes them: in order of time, and without strays."""
        events = self._on_sensor(events, path)
        if (events["t"][1:] < events["t"][:-1]).any():
            return events[np.argsort(events["t"], kind="stable")]
        return events

    def _placed(self, events: Events) -> PlacedEvents:
        """It changes the events, which must lie on the sensor."""
        _, height, width = self.shape
        events = self._gathered(events)
        rows = events["p"].astype(np.int64) * height + events["y"]
        return PlacedEvents(np.ascontiguousarray(events["t"]), rows * width + events["x"])

    def _transform(self) -> ToFrames | ToFirstSpikeCodes:
        pixels = (self.shape[2], self.shape[1], 2)
        if self.encoding == "frames":
            return ToFrames(pixels, self.frames, self.split_by)
        return ToFirstSpikeCodes(pixels, self.window)

    def _on_sensor(self, events: Events, path: Path) -> Events:
        """The events without stray ones, which a sensor that was measured from data may miss."""
        width, height, _ = self.sensor_size
        strays = (events["x"] >= width) | (events["y"] >= height)
        if 0 < strays.sum() <= MOST_STRAYS * len(events):
            warnings.warn(
                f"{printable(path)}: {strays.sum():,} of {len(events):,} events lie "
                f"outside the sensor of {width} x {height} pixels, and are left out",
                stacklevel=2,
            )
            events = events[~strays]
        with naming(path, "; for another camera than the model's, name its size (--sensor)"):
            check_on_sensor(events["x"], events["y"], events["p"], self.sensor_size)
        return events

    def _gathered(self, events: Events) -> Events:
        """The events on the model's pixels."""
        for axis, old, new in zip("xy", self.sensor_size, self.shape[:0:-1], strict=False):
            if new != old or self.cut_out:
                places = events[axis].astype(np.int32)
                # Stretching a box over the input scores better on validation than centring it.
                extent = places.max(initial=0) + 1 if self.cut_out else old
                events[axis] = places * new // extent
        return events

    def _stored_frames(self, recording: Recording) -> np.ndarray:
        frames = read_frames(recording.path)
        with naming(recording.path):
            if self.encoding != "frames":
                raise ValueError(
                    "it holds frames, which have lost the times that first-spike codes need; "
                    "name a folder of recordings"
                )
            return regrouped(frames, self.sensor_size, (self.frames, *self.shape[1:]))


def check_has_times(path: Path) -> None:
    if holds_frames(path):
        raise ValueError(
            f"{path} holds frames, which have lost the times that a stream needs; name recordings"
        )


def check_encoding(encoding: str) -> None:
    if encoding not in ENCODINGS:
        raise ValueError(f"encoding must be one of {', '.join(ENCODINGS)}; got {encoding!r}")
