"""Keeping a dataset's transformed samples on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import repack_fields
from torch import Tensor
from torch.utils.data import Dataset

from lapis_snn.common.files import PathLike, as_path, replacing
from lapis_snn.datasets.events.fingerprint import fingerprint


class DiskCache(Dataset[tuple[Any, Any]]):
    """Compute each sample of a dataset once, and read it from disk afterwards.

    The entries are keyed by the dataset's files (path, size and time), its settings and its
    transforms, so any number of datasets can share a folder and a change never meets old samples.

    Args:
        dataset: Gives pairs of an array or tensor and a label. Its own transforms are cached, so
            they should not be random.
        folder: Where the entries go. It is created if need be.
        transform: Applied to each sample after the cache: the place for augmentation.
        transforms: The same for a function of the sample and its label.
    """

    def __init__(
        self,
        dataset: Any,
        folder: PathLike,
        *,
        transform: Callable[..., Any] | None = None,
        transforms: Callable[..., Any] | None = None,
    ) -> None:
        self.dataset = dataset
        self.transform = transform
        self.transforms = transforms
        self._root = as_path(folder).absolute()
        self._open()

    def _open(self) -> None:
        self._cached_transforms = _transforms_of(self.dataset)
        self._entries = self._root / fingerprint(self.dataset)
        self._entries.mkdir(parents=True, exist_ok=True)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        pairs = zip(self._cached_transforms, _transforms_of(self.dataset), strict=True)
        if any(cached is not current for cached, current in pairs):
            self._open()
        index = range(len(self))[index]
        path = self._entries / f"{index}.npz"
        try:
            sample, label = _load(path)
        except Exception:  # Missing, or damaged in any way.
            sample, label = self.dataset[index]
            _store(path, sample, label)
        if self.transform is not None:
            sample = self.transform(sample)
        return (sample, label) if self.transforms is None else self.transforms(sample, label)


def _transforms_of(dataset: object) -> list[object]:
    """Users assign these after building a dataset, and the key has to follow."""
    return [
        getattr(dataset, name, None) for name in ("transform", "target_transform", "transforms")
    ]


def _store(path: Path, *values: Any) -> None:
    # numpy cannot save a selection of fields, as events[["t", "x"]], until it is packed.
    arrays = [repack_fields(np.asarray(value)) for value in values]
    if any(array.dtype.hasobject for array in arrays):
        raise ValueError(
            "only arrays, tensors and numbers can be cached, got "
            f"{' and '.join(type(value).__name__ for value in values)}"
        )
    kinds = [
        "tensor" if isinstance(v, Tensor) else "scalar" if np.isscalar(v) else "array"
        for v in values
    ]
    with replacing(path) as temporary:
        np.savez_compressed(temporary, *arrays, kinds=kinds)


def _load(path: Path) -> list[Any]:
    restore: dict[str, Callable[..., Any]] = {
        "tensor": torch.from_numpy,
        "scalar": np.ndarray.item,
        "array": np.asarray,
    }
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as entry:
        return [restore[kind](entry[f"arr_{place}"]) for place, kind in enumerate(entry["kinds"])]
