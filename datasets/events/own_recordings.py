"""A user's own recordings, or spikingjelly's frames of them, with one subfolder a class."""

from functools import lru_cache
from pathlib import Path

from lapis_snn.datasets.bad_files import read_each
from lapis_snn.datasets.events.arrays import SensorSize
from lapis_snn.datasets.events.files import SUFFIXES, TEXT_SUFFIXES, read_events
from lapis_snn.datasets.events.frame_files import holds_frames, read_frames
from lapis_snn.datasets.events.frames_split import EventFrames, Request
from lapis_snn.datasets.events.recordings import EventSet, Recording
from lapis_snn.datasets.folder import labelled_files
from lapis_snn.datasets.folder_layout import Kind, Parts, find_parts
from lapis_snn.datasets.listing import subfolder
from lapis_snn.datasets.split import Split

LARGEST_DEFAULT_SIDE = 128
ANY = Kind("recording", ".aedat4", SUFFIXES)
BINARY = Kind("recording", ".aedat4", tuple(x for x in SUFFIXES if x not in TEXT_SUFFIXES))


def load_recordings(root: Path, train: bool | None, layout: str, request: Request) -> Split:
    """Open one part. The sensor is measured only if neither the caller nor a model gives it."""
    # Beside these, spikingjelly keeps "download" and "extract", which are no classes.
    folder = subfolder(root, "events_np") or request.frame_folder([root]) or root
    # Beside a camera's own files, text is notes and labels.
    parts = find_parts(folder, layout, BINARY if BINARY.count(folder) else ANY)
    classes, paths, labels = labelled_files(parts, train, folder)
    known = request.sensor_size or (request.kept and request.kept.sensor_size)
    sensor_size = known or _smallest_sensor(parts, request)
    own_set = EventSet(
        name=str(folder),
        classes=tuple(classes),
        sensor_size=sensor_size,
        usual_size=usual_size(sensor_size),
    )
    recordings = [
        Recording(path, label, time_unit=request.time_unit, camera=request.camera)
        for path, label in zip(paths, labels, strict=True)
    ]
    split = EventFrames(own_set, recordings, request)
    split.drawn = parts.drawn
    return split


def usual_size(sensor_size: SensorSize) -> tuple[int, int]:
    """The height and width that a new model gets for a sensor, unless it is told otherwise."""
    width, height, _ = sensor_size
    shrink = max(1, max(height, width) / LARGEST_DEFAULT_SIDE)
    return max(1, round(height / shrink)), max(1, round(width / shrink))


def _smallest_sensor(parts: Parts, request: Request) -> SensorSize:
    """The one that holds the model's input, and every event of both parts."""
    paths = [path for path, _ in parts.training + parts.test]
    reading = request.time_unit, request.camera
    extents = read_each(paths, lambda x: _extent(x, x.stat().st_mtime_ns, *reading), "Recordings")
    height, width = map(max, zip(request.size or (1, 1), *extents, strict=True))
    return width, height, 2


# A program opens the folder once for each part.
@lru_cache(2**16)
def _extent(
    path: Path, modified: int, time_unit: str | None, camera: str | None
) -> tuple[int, int]:
    """The rows and columns that a file uses."""
    if holds_frames(path):
        _, _, height, width = read_frames(path).shape
        return height, width
    events = read_events(path, time_unit, camera=camera)
    return int(events["y"].max(initial=0)) + 1, int(events["x"].max(initial=0)) + 1
