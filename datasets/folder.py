"""A user's own images, in a folder with one subfolder a class."""

import logging
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lapis_snn.common.text import printable
from lapis_snn.datasets.bad_files import read_each
from lapis_snn.datasets.digests import file_digest, values_digest
from lapis_snn.datasets.folder_layout import IMAGES, Parts, Sample, files_below, find_parts
from lapis_snn.datasets.images import (
    COVERING,
    HEADERS_READ,
    Framing,
    check_image_shape,
    common_whites,
    read_pixels,
    sole_white,
    stored_shape,
)
from lapis_snn.datasets.preprocessing import Preprocessed, Preprocessing
from lapis_snn.datasets.split import InMemoryImages, SampleFiles, Shape, Split

logger = logging.getLogger(__name__)

LARGEST_DEFAULT_SIDE = 224
IN_MEMORY_BYTES = 512 * 2**20


class EmptyPartError(ValueError):
    """A folder has so few files that all of them fell to the other part."""


class ImageFiles(SampleFiles):
    """Images that are decoded each time that they are asked for."""

    def __init__(
        self,
        classes: Sequence[str],
        labels: Sequence[int],
        paths: Sequence[Path],
        shape: Shape,
        whites: Mapping[str, int],
        framing: Framing = COVERING,
    ) -> None:
        super().__init__(classes, labels, shape)
        self._paths, self._whites, self._framing = list(paths), whites, framing

    def _sample(self, index: int) -> Tensor:
        return torch.from_numpy(self._pixels(index)).float().div_(255)

    def _pixels(self, index: int) -> NDArray[np.uint8]:
        return read_pixels(self._paths[index], self.shape, self._whites, self._framing)

    def _content_digest(self, index: int) -> int:
        return values_digest(self._pixels(index))

    def _fingerprint(self) -> object:
        return super()._fingerprint(), sum(path.stat().st_size for path in self._paths)


def load_folder(
    root: Path,
    train: bool | None,
    size: tuple[int, int] | None,
    channels: int | None,
    layout: str,
    kept: Preprocessing | None,
) -> Split:
    """Read the training part, the test part, or with None both. ``kept`` is a model's own."""
    framing, white = (kept.framing, kept.white) if kept else (COVERING, None)
    parts = find_parts(root, layout, IMAGES)
    classes, paths, labels = labelled_files(parts, train, root)

    known = parts.drawn_from if parts.drawn == "name" else parts.training or parts.test
    examples = [path for path, _ in known[:: math.ceil(len(known) / HEADERS_READ)]]
    with _naming_all_bad_files(parts):
        if size is None or channels is None:
            usual = _usual_shape(examples)
            size, channels = size or usual[1:], channels or usual[0]
        whites = common_whites([path for path, _ in known], white)
    shape = check_image_shape((channels, *size))
    split: Split = ImageFiles(classes, labels, paths, shape, whites, framing)
    if len(paths) * math.prod(shape) <= IN_MEMORY_BYTES:
        # Decoding once makes every epoch quick, and finds broken files before training starts.
        pixels = np.empty((len(paths), *shape), dtype=np.uint8)
        read = partial(read_pixels, shape=shape, whites=whites, framing=framing)
        with _naming_all_bad_files(parts):
            for row, image in enumerate(read_each(paths, read, "Images", torch.get_num_threads())):
                pixels[row] = image
        split = InMemoryImages(classes, labels, pixels, paths=paths)
    split.drawn, white = parts.drawn, sole_white(whites)
    if kept:
        return Preprocessed(split, replace(kept, white=white))
    if white:
        split.preprocessing = Preprocessing(shape, (0,) * channels, (1,) * channels, white=white)
    return split


@contextmanager
def _naming_all_bad_files(parts: Parts) -> Iterator[None]:
    """Once one image cannot be read, try every other of both parts."""
    try:
        yield
    except (ValueError, OSError):
        every_file = [path for path, _ in parts.drawn_from or parts.training + parts.test]
        list(read_each(every_file, lambda path: read_pixels(path, (1, 1, 1), {}).size, "Images"))
        raise


def images_below(folder: Path) -> list[Path]:
    """Every image in a folder and its subfolders, however it is laid out."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}; name one that holds images")
    return [path for path in files_below(folder) if IMAGES.has(path)]


def labelled_files(
    parts: Parts, train: bool | None, root: Path
) -> tuple[list[str], list[Path], list[int]]:
    """The classes, and the files and labels of one part. The layout is logged."""
    known = parts.training or parts.test
    classes = _ordered({name for _, name in parts.drawn_from or known})
    label_of = {name: label for label, name in enumerate(classes)}
    for path, name in parts.test:
        if name not in label_of:
            raise ValueError(
                f"{path} is in the class {name!r}, which has no training {parts.kind.noun}s; "
                "give the class folders of both parts the same names"
            )
    chosen = _chosen(parts, train, root)
    _tell(parts, len(classes))
    _warn_of_a_poor_split(parts, classes)
    return classes, [path for path, _ in chosen], [label_of[name] for _, name in chosen]


def _chosen(parts: Parts, train: bool | None, root: Path) -> list[Sample]:
    if train is None:
        return parts.drawn_from or parts.training + parts.test
    if parts.drawn_from and not (parts.training if train else parts.test):
        raise EmptyPartError(
            f"each {parts.kind.noun} has one chance in five to be held out for testing, and "
            f"{'all' if train else 'none'} of the {len(parts.drawn_from)} in {root} "
            f"{'are' if train else 'is'}; add {parts.kind.noun}s, or sort them into train and test "
            'folders, or to score a model on all of them pass layout="test" (--layout test)'
        )
    if train and not parts.training:
        raise ValueError(
            f"{parts.account}, so there is nothing to train on; name the folder that also holds "
            'the training part, or pass layout="classes" (--layout classes)'
        )
    return parts.training if train else parts.test


def _tell(parts: Parts, classes: int) -> None:
    samples = f"{parts.kind.noun}s"
    counts = f"{len(parts.training):,} training and {len(parts.test):,} test {samples}"
    logger.info("%s: %s in %d classes", printable(parts.account), counts, classes)
    if parts.ignored:
        # Folders first, since they may hold the most.
        first = sorted(parts.ignored, key=Path.is_file)[:3]
        more = len(parts.ignored) - len(first)
        named = ", ".join(map(printable, first)) + f" and {more:,} more" * (more > 0)
        warnings.warn(f"ignored {named}, as no {samples} of a class in either part", stacklevel=5)


def _warn_of_a_poor_split(parts: Parts, classes: list[str]) -> None:
    noun, trained = parts.kind.noun, {name for _, name in parts.training}
    if trained and (untrained := [name for name in classes if name not in trained]):
        warnings.warn(
            f"every {noun} of {', '.join(map(repr, untrained[:5]))}{' ...' * (len(untrained) > 5)} "
            f"fell to the test part, so no model can learn that class; add {noun}s",
            stacklevel=5,
        )
    if copies := _copies(parts):
        warnings.warn(
            f"{len(copies):,} test {noun}s are copies of training {noun}s, as "
            f"{printable(copies[0][0])} is of {printable(copies[0][1])}; remove the copies",
            stacklevel=5,
        )


def _copies(parts: Parts) -> list[tuple[Path, Path]]:
    """Test files, each with an equal training file. Only those of one class and size are read."""
    alike = defaultdict(list)
    for path, name in parts.training if parts.test else ():
        if path.is_file():
            alike[name, path.stat().st_size].append(path)
    tested = [(x, (name, x.stat().st_size)) for x, name in parts.test if alike and x.is_file()]
    keys = alike.keys() & {key for _, key in tested}
    originals = {file_digest(path): path for key in keys for path in alike[key]}
    suspects = [(path, file_digest(path)) for path, key in tested if key in keys and key[1]]
    return [(path, originals[digest]) for path, digest in suspects if digest in originals]


def _ordered(names: set[str]) -> list[str]:
    """Alphabetical as in torchvision, except that the folder 10 never becomes label 2."""
    numeric = all(name.isdecimal() for name in names)
    return sorted(sorted(names), key=int) if numeric else sorted(names)


def _usual_shape(paths: Sequence[Path]) -> Shape:
    """The images' own shape if they share a small one, and otherwise a square."""
    shapes = [stored_shape(path, LARGEST_DEFAULT_SIDE) for path in paths]
    channels = max(shape[0] for shape in shapes)
    sizes = [shape[1:] for shape in shapes]
    if len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_DEFAULT_SIDE:
        return channels, *sizes[0]
    side = min(statistics.median_low(map(min, sizes)), LARGEST_DEFAULT_SIDE)
    return channels, side, side
