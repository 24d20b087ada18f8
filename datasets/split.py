"""The labelled samples that training and evaluation read."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import Dataset

from lapis_snn.datasets.digests import file_digest, values_digest

Shape = tuple[int, int, int]
Drawn = Literal["name", "position", None]


class Identity(NamedTuple):
    """What a sample is recognised by: digests of its file and of its content, where it has them."""

    digests: tuple[int, ...] = ()
    path: Path | None = None


class Split(Dataset[tuple[Tensor, int]], ABC):
    """One part of a data set. ``split[i]`` is a float32 tensor ``[C, H, W]`` and its label.

    Attributes:
        classes: The name of each label.
        labels: Every sample's label in int64, known without loading a sample.
        shape: ``(C, H, W)``.
        kind: ``"images"``, which lie in 0..1, or ``"events"``, which are counts.
        mirrored_labels: What each label becomes in a left-right flip, if any of them changes.
        preprocessing: How a file became a sample. Training gives it to the model.
        drawn: By what the test part was drawn, from a folder that has none of its own.
    """

    kind: Literal["images", "events"] = "images"
    mirrored_labels: tuple[int, ...] | None = None
    preprocessing: Any = None
    drawn: Drawn = None

    def __init__(self, classes: Sequence[str], labels: ArrayLike, shape: Shape) -> None:
        self.classes = list(classes)
        self.labels = torch.from_numpy(np.array(labels, dtype=np.int64))
        self.shape = shape

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = int(self.labels[index])
        return self._sample(int(index)), label

    def __repr__(self) -> str:
        return (
            f"Split({len(self)} samples of {self.kind} {self.shape}, {len(self.classes)} classes)"
        )

    @abstractmethod
    def _sample(self, index: int) -> Tensor: ...

    def _identity(self, index: int) -> Identity:
        return Identity()

    def _events(self, index: int) -> Any:
        """The `PlacedEvents` of a recording, if the preprocessing is for streams."""
        raise ValueError(f"{self} keeps no recordings; open them with load_split and frame_ms")

    def _fingerprint(self) -> object:
        """Plain values that tell these samples from others. By default 32 of them are read."""

        def checksums() -> list[int]:
            spaced = range(0, len(self), math.ceil(len(self) / 32))
            return [zlib.crc32(self[index][0].float().cpu().numpy().tobytes()) for index in spaced]

        # A subclass that augments gives other values each time, which tell nothing.
        return first if (first := checksums()) == checksums() else None


class SampleFiles(Split):
    """Samples that are read from their files each time that they are asked for."""

    _paths: Sequence[Path]

    def _identity(self, index: int) -> Identity:
        known, path = _identities.setdefault(self, {}), self._paths[index]
        if index not in known:
            known[index] = Identity((self._content_digest(index), file_digest(path)), path)
        return known[index]

    def _content_digest(self, index: int) -> int:
        return values_digest(self._sample(index).numpy())


# Not in the split, where they would change the key of a DiskCache.
_identities: WeakKeyDictionary[SampleFiles, dict[int, Identity]] = WeakKeyDictionary()


class InMemoryImages(Split):
    """Images kept as bytes ``[N, C, H, W]``, in which ``white`` stands for 1."""

    def __init__(
        self,
        classes: Sequence[str],
        labels: ArrayLike,
        pixels: NDArray[np.uint8],
        white: int = 255,
        paths: Sequence[Path] = (),
    ) -> None:
        _, channels, height, width = pixels.shape
        super().__init__(classes, labels, (channels, height, width))
        # A tensor reaches spawned workers through shared memory; an array would be copied.
        self._pixels = torch.from_numpy(np.ascontiguousarray(pixels))
        self._white, self._paths = white, paths

    def _sample(self, index: int) -> Tensor:
        return self._pixels[index].float().div_(self._white)

    def _identity(self, index: int) -> Identity:
        content = values_digest(self._pixels[index].numpy())
        if not self._paths:
            return Identity((content,))
        return Identity((content, file_digest(self._paths[index])), self._paths[index])

    def _fingerprint(self) -> object:
        return zlib.crc32(self._pixels.numpy().data)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, int]]:
        """A DataLoader's whole batch in one conversion."""
        rows = torch.as_tensor(indices, dtype=torch.int64)
        images = self._pixels[rows].float().div_(self._white)
        return list(zip(images.unbind(), self.labels[rows].tolist(), strict=True))


def held_out_fifth(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark every fifth sample of each class; a class of two to four gives its last.

    No random generator takes part, so no seed or library version can move the split.

    >>> held_out_fifth(np.array([0, 0, 1, 1, 1, 1, 1, 1, 2])).nonzero()[0].tolist()
    [1, 6]
    """
    held_out = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        held_out[members[4::5] if len(members) >= 5 else members[1:][-1:]] = True
    return held_out
