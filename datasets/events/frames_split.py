"""An event set as the frames, or the first-spike codes, that a Lapis model takes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.datasets.bad_files import read_each
from lapis_snn.datasets.events.arrays import LARGEST_SENSOR, SensorSize
from lapis_snn.datasets.events.cifar10_dvs import CIFAR10_DVS
from lapis_snn.datasets.events.clock import PlacedEvents, check_lengths, usual_lengths
from lapis_snn.datasets.events.dvs_gesture import DVS_GESTURE
from lapis_snn.datasets.events.event_preprocessing import (
    EventPreprocessing,
    check_encoding,
    check_has_times,
)
from lapis_snn.datasets.events.frame_files import frame_folder, holds_frames, stored_split
from lapis_snn.datasets.events.ncars import N_CARS
from lapis_snn.datasets.events.nmnist import N_MNIST
from lapis_snn.datasets.events.recordings import EventSet, MissingSetError, Recording
from lapis_snn.datasets.split import SampleFiles, Split

EVENT_SETS = {
    "dvs-gesture": DVS_GESTURE,
    "cifar10-dvs": CIFAR10_DVS,
    "nmnist": N_MNIST,
    "ncars": N_CARS,
}
_LARGEST_STREAM_SIDE = 48
_RECORDINGS_TIMED = 32
_BYTES_KEPT = 2**31


@dataclass(frozen=True)
class Request:
    """What `load_split` was asked for. ``kept`` is a model's own, and settles what it holds."""

    encoding: str
    frames: int
    window: int
    size: tuple[int, int] | None
    sensor_size: SensorSize | None
    time_unit: str | None
    camera: str | None
    kept: EventPreprocessing | None
    frame_ms: float | None
    input_ms: float | None
    memory_ms: float | None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        check_count("frames", self.frames)
        check_lengths(frame_ms=self.frame_ms, input_ms=self.input_ms, memory_ms=self.memory_ms)

    def frame_folder(self, parents: Iterable[Path]) -> Path | None:
        """The folder of spikingjelly's ready-made frames that suits best."""
        if self.kept:
            return frame_folder(parents, self.kept.frames, self.kept.split_by)
        return frame_folder(parents, self.frames)

    def preprocessing(
        self, event_set: EventSet, recordings: Sequence[Recording]
    ) -> EventPreprocessing:
        """Settle what was left open, by the set and some of its files."""
        example = recordings[0].path
        if self.kept.frame_ms if self.kept else self.frame_ms:
            check_has_times(example)
        split_by = stored_split(example) if holds_frames(example) else None
        if self.kept and split_by not in (None, self.kept.split_by):
            raise ValueError(
                f"{example} holds frames that were split by {split_by}, but the model's are "
                f"split by {self.kept.split_by}; name a folder of recordings, or of such frames"
            )
        if self.kept:
            return replace(
                self.kept,
                sensor_size=self.sensor_size or self.kept.sensor_size,
                time_unit=self.time_unit,
                camera=self.camera,
            )
        width, height, _ = event_set.sensor_size
        channels = 2 * self.frames if self.encoding == "frames" else 2
        whole = EventPreprocessing(
            (channels, *(self.size or event_set.usual_size or (height, width))),
            event_set.sensor_size,
            self.encoding,
            self.window,
            self.time_unit,
            split_by or "count",
            event_set.cut_out,
            self.camera,
        )
        return self._for_streams(whole, recordings) if self.frame_ms else whole

    def _for_streams(
        self, whole: EventPreprocessing, recordings: Sequence[Recording]
    ) -> EventPreprocessing:
        """The model runs for every frame, so by default the sensor is halved until it is small."""
        width, height, _ = whole.sensor_size
        shrink = 2 ** max(0, math.ceil(math.log2(max(width, height) / _LARGEST_STREAM_SIDE)))
        rows, columns = self.size or (math.ceil(height / shrink), math.ceil(width / shrink))
        some = recordings[:: math.ceil(len(recordings) / _RECORDINGS_TIMED)]
        input_ms, memory_ms = usual_lengths(list(read_each(some, _duration, "Recordings")))
        return replace(
            whole,
            shape=(whole.shape[0], rows, columns),
            cut_out=False,
            frame_ms=self.frame_ms,
            input_ms=self.input_ms or input_ms,
            memory_ms=self.memory_ms or memory_ms,
        )


class EventFrames(SampleFiles):
    """Recordings that are read, and become a model's input, each time that they are asked for."""

    kind = "events"
    preprocessing: EventPreprocessing

    def __init__(
        self, event_set: EventSet, recordings: Sequence[Recording], request: Request
    ) -> None:
        self.preprocessing = request.preprocessing(event_set, recordings)
        if holds_frames(recordings[0].path):
            # Frames that cannot become this input are refused now, and not in the first epoch.
            self.preprocessing(recordings[0].path)
        self._recordings, self._paths = recordings, [recording.path for recording in recordings]
        # Only a published set's sensor is certain.
        self._largest = event_set.sensor_size if event_set.layouts else LARGEST_SENSOR
        labels = [recording.label for recording in recordings]
        super().__init__(event_set.classes, labels, self.preprocessing.shape)
        self.mirrored_labels = event_set.mirrored_labels

    def _sample(self, index: int) -> Tensor:
        if self.preprocessing.frame_ms:
            return self.preprocessing._clock.busiest_input(self._events(index))
        return self.preprocessing._input_for(self._recordings[index], self._largest)

    def _events(self, index: int) -> PlacedEvents:
        """Kept while there is room: an epoch uses only a moment of each recording that it reads."""
        kept = _kept.setdefault(self, _Kept())
        if index in kept.events:
            return kept.events[index]
        events = self.preprocessing._placed_recording(self._recordings[index], self._largest)
        if (size := events.times.nbytes + events.places.nbytes) <= kept.room:
            kept.events[index], kept.room = events, kept.room - size
        return events


@dataclass
class _Kept:
    events: dict[int, PlacedEvents] = field(default_factory=dict)
    room: int = _BYTES_KEPT


# Not in the split, where they would change the key of a DiskCache.
_kept: WeakKeyDictionary[EventFrames, _Kept] = WeakKeyDictionary()


def _duration(recording: Recording) -> int:
    return int(recording.events(LARGEST_SENSOR)["t"].max(initial=0))


def load_event_set(event_set: EventSet, root: Path, train: bool | None, request: Request) -> Split:
    """Open a published set, from spikingjelly's frames if there are no recordings."""

    def find(train: bool) -> Sequence[Recording]:
        try:
            return event_set.find(root, train)
        except MissingSetError:
            if folder := request.frame_folder(event_set.candidates(root)):
                return event_set.find(folder, train)
            raise

    parts = (True, False) if train is None else (bool(train),)
    return EventFrames(event_set, [each for part in parts for each in find(part)], request)
