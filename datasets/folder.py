"""A user's own images, in a folder with one subfolder a class."""

import logging
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lapis_snn.common.text import printable
from lapis_snn.datasets.folder_layout import IMAGES, Parts, Sample, files_below, find_parts
from lapis_snn.datasets.images import (
    COVERING,
    Framing,
    check_image_shape,
    common_whites,
    read_pixels,
    stored_shape,
)
from lapis_snn.datasets.split import InMemoryImages, Shape, Split

logger = logging.getLogger(__name__)

LARGEST_DEFAULT_SIDE = 224
HEADERS_READ = 256
IN_MEMORY_BYTES = 512 * 2**20


class ImageFiles(Split):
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
        pixels = read_pixels(self._paths[index], self.shape, self._whites, self._framing)
        return torch.from_numpy(pixels).float().div_(255)

    def _fingerprint(self) -> object:
        return super()._fingerprint(), sum(path.stat().st_size for path in self._paths)


def load_folder(
    root: Path,
    train: bool | None,
    size: tuple[int, int] | None,
    channels: int | None,
    layout: str,
    framing: Framing = COVERING,
) -> Split:
    """Read the training part, the test part, or with None both."""
    parts = find_parts(root, layout, IMAGES)
    classes, paths, labels = labelled_files(parts, train, root)

    known = parts.training or parts.test
    examples = [path for path, _ in known[:: math.ceil(len(known) / HEADERS_READ)]]
    if size is None or channels is None:
        usual = _usual_shape(examples)
        size, channels = size or usual[1:], channels or usual[0]
    shape, whites = check_image_shape((channels, *size)), common_whites(examples)
    if len(paths) * math.prod(shape) > IN_MEMORY_BYTES:
        return ImageFiles(classes, labels, paths, shape, whites, framing)
    # Decoding once makes every epoch quick, and finds a broken file before training starts.
    pixels = np.empty((len(paths), *shape), dtype=np.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = pool.map(lambda path: read_pixels(path, shape, whites, framing), paths)
        for row, image in enumerate(tqdm(images, "Images", len(paths), False, disable=None)):
            pixels[row] = image
    return InMemoryImages(classes, labels, pixels)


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
    classes = _ordered({name for _, name in known})
    label_of = {name: label for label, name in enumerate(classes)}
    for path, name in parts.test:
        if name not in label_of:
            raise ValueError(
                f"{path} is in the class {name!r}, which has no training {parts.kind.noun}s; "
                "give the class folders of both parts the same names"
            )
    chosen = _chosen(parts, train, root)
    _tell(parts, len(classes))
    return classes, [path for path, _ in chosen], [label_of[name] for _, name in chosen]


def _chosen(parts: Parts, train: bool | None, root: Path) -> list[Sample]:
    if train is None:
        return parts.training + parts.test
    if train and not parts.training:
        raise ValueError(
            f"{parts.account}, so there is nothing to train on; name the folder that also holds "
            'the training part, or pass layout="classes" (--layout classes)'
        )
    if not train and not parts.test:
        raise ValueError(
            f"no {parts.kind.noun} in {root} can be held out for testing, as each class has only "
            f"one; add {parts.kind.noun}s, or a test folder"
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
