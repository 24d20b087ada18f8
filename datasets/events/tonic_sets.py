"""The event sets as tonic datasets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lapis_snn.common.extras import require
from lapis_snn.common.files import PathLike, as_path
from lapis_snn.datasets.events.arrays import EVENT
from lapis_snn.datasets.events.cifar10_dvs import CIFAR10_DVS, CIFAR10_DVS_TEBN
from lapis_snn.datasets.events.download import download_and_unpack
from lapis_snn.datasets.events.dvs_gesture import DVS_GESTURE, MIRRORED_LABELS
from lapis_snn.datasets.events.ncars import N_CARS
from lapis_snn.datasets.events.recordings import EventSet, MissingSetError, Recording

if TYPE_CHECKING:
    import tonic
else:
    tonic = require("tonic", "tonic")

Transform = Callable[..., Any] | None
N_CARS_PAGE = "https://www.prophesee.ai/2018/03/13/dataset-n-cars/"


class _TonicSet(tonic.Dataset):
    dtype = EVENT
    ordering = EVENT.names

    def _open(self, event_set: EventSet, save_to: PathLike, train: bool, download: bool) -> None:
        root = as_path(save_to)
        self.train = train
        self._sensor_size = event_set.sensor_size
        self._recordings = _find(event_set, root, bool(train), download)
        self.location_on_system = str(root / event_set.folder)
        self.data = [str(recording.path) for recording in self._recordings]
        self.targets = [recording.label for recording in self._recordings]

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        events, target = self._recordings[index].events(self._sensor_size), self.targets[index]
        if self.transform is not None:
            events = self.transform(events)
        if self.target_transform is not None:
            target = self.target_transform(target)
        if self.transforms is not None:
            events, target = self.transforms(events, target)
        return events, target


def _find(event_set: EventSet, root: Path, train: bool, download: bool) -> Sequence[Recording]:
    try:
        return event_set.find(root, train)
    except MissingSetError as error:
        if not event_set.archives:
            raise
        if not download:
            raise FileNotFoundError(f"{error}\nor pass download=True") from None
    download_and_unpack(event_set.archives[train], root / event_set.folder)
    return event_set.find(root, train)


class DVSGesture(_TonicSet):
    """IBM's DVS-Gesture (Amir et al., 2017): 11 gestures, tested on subjects 24 to 29.

    A sample is tonic's structured events, timed from the first, and a label that indexes
    ``classes``. ``mirrored_labels`` says what each label becomes in a left-right flip.

    Args:
        save_to: The set's folder or its parent, as published or in tonic's or spikingjelly's
            layout.
        train: The training part, or the test part.
        transform: Applied to the events.
        download: Fetch tonic's copy if none is found.
        target_transform: Applied to the label.
        transforms: Applied to both, last.
    """

    classes: ClassVar[list[str]] = list(DVS_GESTURE.classes)
    sensor_size = DVS_GESTURE.sensor_size
    mirrored_labels = MIRRORED_LABELS

    def __init__(
        self,
        save_to: PathLike,
        train: bool = True,
        transform: Transform = None,
        download: bool = False,
        *,
        target_transform: Transform = None,
        transforms: Transform = None,
    ) -> None:
        super().__init__(save_to, transform, target_transform, transforms)
        self._open(DVS_GESTURE, save_to, train, download)


class CIFAR10DVS(_TonicSet):
    """CIFAR10-DVS (Li et al., 2017): 1,000 recordings of each of CIFAR-10's classes.

    A sample is tonic's structured events, timed from the first, and a label that indexes
    ``classes``.

    Args:
        save_to: The set's folder or its parent, as published or in tonic's or spikingjelly's
            layout.
        train: The training part, or the test part.
        transform: Applied to the events.
        download: Fetch the published files if no copy is found.
        target_transform: Applied to the label.
        transforms: Applied to both, last.
        split: The set has no official one. ``"transformer"`` tests on each class's files 900 to
            999, and ``"tebn"`` on 0 to 99.
    """

    classes: ClassVar[list[str]] = list(CIFAR10_DVS.classes)
    sensor_size = CIFAR10_DVS.sensor_size

    def __init__(
        self,
        save_to: PathLike,
        train: bool = True,
        transform: Transform = None,
        download: bool = False,
        *,
        target_transform: Transform = None,
        transforms: Transform = None,
        split: Literal["transformer", "tebn"] = "transformer",
    ) -> None:
        if split not in ("transformer", "tebn"):
            raise ValueError(f'split must be "transformer" or "tebn", got {split!r}')
        super().__init__(save_to, transform, target_transform, transforms)
        self._open(CIFAR10_DVS_TEBN if split == "tebn" else CIFAR10_DVS, save_to, train, download)


class NCars(_TonicSet):
    """Prophesee's N-CARS (Sironi et al., 2018): 100 ms of a car or of background, from a car.

    A sample is tonic's structured events, timed from the first, and a label that indexes
    ``classes``. Each is a box of its own size, at most ``sensor_size``.

    Args:
        save_to: The set's folder or its parent, as published.
        train: The training part, or the test part.
        transform: Applied to the events.
        download: Prophesee hands the set out through a form, so a missing copy is an error.
        target_transform: Applied to the label.
        transforms: Applied to both, last.
    """

    classes: ClassVar[list[str]] = list(N_CARS.classes)
    sensor_size = N_CARS.sensor_size

    def __init__(
        self,
        save_to: PathLike,
        train: bool = True,
        transform: Transform = None,
        download: bool = False,
        *,
        target_transform: Transform = None,
        transforms: Transform = None,
    ) -> None:
        super().__init__(save_to, transform, target_transform, transforms)
        try:
            self._open(N_CARS, save_to, train, download=False)
        except FileNotFoundError as error:
            if not download:
                raise
            raise FileNotFoundError(
                f"{error}\nit cannot be downloaded from here; ask for it at {N_CARS_PAGE}"
            ) from None
