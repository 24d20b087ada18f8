"""The frames that spikingjelly has already made, one ``.npz`` a sample."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from lapis_snn.datasets.events.array_files import opened_npz
from lapis_snn.datasets.events.arrays import Column, SensorSize
from lapis_snn.datasets.events.files import naming
from lapis_snn.datasets.listing import subfolders

FRAME_FOLDER = re.compile(r"frames_number_([0-9]+)_split_by_(\w+)")


def frame_folder(parents: Iterable[Path], frames: int, split_by: str = "count") -> Path | None:
    """The folder with the fewest frames that can be summed into ``frames``, or else any.

    Frames that were split as ``split_by`` says come first.
    """
    stored = {
        folder: int(match[1])
        for parent in parents
        for folder in subfolders(parent)
        if (match := FRAME_FOLDER.fullmatch(folder.name))
    }

    def drawbacks(folder: Path) -> tuple[bool, bool, int]:
        return stored[folder] % frames > 0, stored_split(folder) != split_by, stored[folder]

    return min(stored, key=drawbacks, default=None)


def stored_split(path: Path) -> Literal["time", "count"] | None:
    """How the frames at ``path`` were split, if the name of a folder on the way tells."""
    matches = (FRAME_FOLDER.fullmatch(name) for name in reversed(path.absolute().parts))
    match = next(filter(None, matches), None)
    return None if match is None else "time" if match[2] == "time" else "count"


def holds_frames(path: Path) -> bool:
    if path.suffix.lower() != ".npz":
        return False
    with naming(path), opened_npz(path) as archive:
        return "frames" in archive.files and "x" not in archive.files


def read_frames(path: Path) -> Column:
    """Counts shaped ``[frames, 2, H, W]``."""
    if not holds_frames(path):
        raise ValueError(f"{path} holds no frames, as the files beside it do; move it elsewhere")
    with naming(path):
        with opened_npz(path) as archive:
            frames = archive["frames"]
        if frames.ndim != 4 or frames.shape[1] != 2 or frames.dtype.kind not in "biuf":
            raise ValueError(
                f"its frames are {frames.dtype} shaped {frames.shape}, not counts [frames, 2, H, W]"
            )
        return frames.astype(np.float32)


def regrouped(frames: Column, sensor_size: SensorSize, shape: tuple[int, int, int]) -> Column:
    """Sum neighbouring frames and pixels into ``shape``, which is (frames, height, width)."""
    count, height, width = shape
    if frames.shape[2:] != sensor_size[1::-1]:
        raise ValueError(
            f"its frames have {frames.shape[2]} x {frames.shape[3]} pixels, but the set's have "
            f"{sensor_size[1]} x {sensor_size[0]}"
        )
    if len(frames) < count or len(frames) % count:
        raise ValueError(
            f"its {len(frames)} frames cannot be summed into {count}; set frames (--frames) to a "
            "number that divides every sample's"
        )
    for axis, new in ((0, count), (2, height), (3, width)):
        if (old := frames.shape[axis]) != new:
            # Pixel i goes to i * new // old, as an event does.
            frames = np.add.reduceat(frames, -(-np.arange(new) * old // new), axis)
    return np.ascontiguousarray(frames)
