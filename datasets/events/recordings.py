"""One labelled recording, and the search for a user's copy of a set."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lapis_snn.datasets.events.arrays import Events, SensorSize, check_on_sensor
from lapis_snn.datasets.events.download import Archive
from lapis_snn.datasets.events.files import naming, read_events
from lapis_snn.datasets.listing import files, subfolders

DEEPEST_COPY = 4


class MissingSetError(FileNotFoundError):
    """No copy was found, as opposed to a copy that lacks a file."""


@dataclass(frozen=True)
class Recording:
    """Where one sample is stored. A layout that stores it in its own way overrides ``read``."""

    path: Path
    label: int
    time_unit: str | None = field(default=None, kw_only=True)
    camera: str | None = field(default=None, kw_only=True)

    def read(self) -> Events:
        return read_events(self.path, self.time_unit, camera=self.camera)

    def events(self, sensor_size: SensorSize) -> Events:
        """The checked events, with time counted from the first: layouts differ in their origin."""
        events = self.read()
        with naming(self.path):
            check_on_sensor(events["x"], events["y"], events["p"], sensor_size)
        if len(events):
            events["t"] -= events["t"].min()
        else:
            warnings.warn(f"{self.path} has no events for a sample", stacklevel=2)
        return events


# Given a folder and whether to train: the recordings, or None if the folder has another layout.
Layout = Callable[[Path, bool], Sequence[Recording] | None]


@dataclass(frozen=True, kw_only=True)
class EventSet:
    """What is known about a set. A user's own has no folder, aliases or layouts.

    Attributes:
        folder: The folder that tonic keeps it in.
        aliases: A pattern for the names of folders that may hold it.
        layouts: A description and a finder for each layout, the most trusted first.
        archives: What to download for the test part and for the training part.
        mirrored_labels: What each label becomes in a mirror, if any of them changes.
        cut_out: Whether samples are boxes of many sizes, each with its corner at the origin.
        usual_size: The height and width that a model gets unless told otherwise.
    """

    name: str
    folder: str = ""
    aliases: str = ""
    classes: tuple[str, ...]
    sensor_size: SensorSize
    layouts: dict[str, Layout] = field(default_factory=dict)
    archives: dict[bool, tuple[Archive, ...]] = field(default_factory=dict)
    mirrored_labels: tuple[int, ...] | None = None
    cut_out: bool = False
    usual_size: tuple[int, int] | None = None

    def find(self, root: Path, train: bool) -> Sequence[Recording]:
        """List one part, from the first layout that is found in or below ``root``."""
        folders = list(self.candidates(root))
        part = "training" if train else "test"
        for layout in self.layouts.values():
            for folder in folders:
                if (recordings := layout(folder, train)) is None:
                    continue
                if not recordings:
                    raise FileNotFoundError(f"the {self.name} in {folder} has no {part} recordings")
                return recordings
        accepted = "".join(f"\n  {description}" for description in self.layouts)
        raise MissingSetError(
            f"found no {self.name} {part} recordings in {root}; name the set's folder or its "
            f"parent, unpacked in one of these layouts:{accepted}"
        )

    def candidates(self, folder: Path, depth: int = DEEPEST_COPY) -> Iterator[Path]:
        """The folders in which a copy may lie."""
        yield folder
        for inner in subfolders(folder) if depth else ():
            if re.search(f"^extract$|^events_np$|{self.aliases}", inner.name, re.IGNORECASE):
                yield from self.candidates(inner, depth - 1)


def named_files(
    folder: Path, suffixes: Sequence[str], stem: str
) -> list[tuple[Path, re.Match[str]]]:
    """The files whose stem matches the pattern; a copy such as ``3 (1).npy`` is passed over."""
    named = []
    for path in files(folder, suffixes):
        if match := re.fullmatch(stem, path.stem, re.IGNORECASE):
            named.append((path, match))
        else:
            warnings.warn(f"{path} is left out: it is not named like a recording", stacklevel=2)
    return named
