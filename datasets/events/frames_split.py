"""An event set as the frames, or the first-spike codes, that a Lapis model takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.datasets.events.arrays import LARGEST_SENSOR, SensorSize
from lapis_snn.datasets.events.cifar10_dvs import CIFAR10_DVS
from lapis_snn.datasets.events.dvs_gesture import DVS_GESTURE
from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing, check_encoding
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

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        check_count("frames", self.frames)

    def frame_folder(self, parents: Iterable[Path]) -> Path | None:
        """The folder of spikingjelly's ready-made frames that suits best."""
        if self.kept:
            return frame_folder(parents, self.kept.frames, self.kept.split_by)
        return frame_folder(parents, self.frames)

    def preprocessing(self, event_set: EventSet, example: Path) -> EventPreprocessing:
        """Settle what was left open, by the set and one of its files."""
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
        return EventPreprocessing(
            (channels, *(self.size or event_set.usual_size or (height, width))),
            event_set.sensor_size,
            self.encoding,
            self.window,
            self.time_unit,
            split_by or "count",
            event_set.cut_out,
            self.camera,
        )


class EventFrames(SampleFiles):
    """Recordings that are read, and become a model's input, each time that they are asked for."""

    kind = "events"
    preprocessing: EventPreprocessing

    def __init__(
        self, event_set: EventSet, recordings: Sequence[Recording], request: Request
    ) -> None:
        self.preprocessing = request.preprocessing(event_set, recordings[0].path)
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
        return self.preprocessing._input_for(self._recordings[index], self._largest)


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
