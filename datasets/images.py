"""Ordinary image files, read as a viewer shows them."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError
from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.common.files import PathLike, as_path
from lapis_snn.common.text import printable
from lapis_snn.datasets.split import Shape

# A JPEG is decoded at a fraction of its size, so it may be larger than Pillow allows.
LARGEST_JPEG = 2**28
# Cameras put 8 or 12 bits into wider integers, and the file does not say so.
_WHITES = (255, 4095, 65_535)
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N")
HEADERS_READ = 256


class Framing(NamedTuple):
    """How an image of any size fills a shape; see `Preprocessing`."""

    crop: float = 1.0
    stretch: bool = False
    interpolation: str = "bilinear"
    contain: bool = False
    fill: tuple[int, ...] = ()

    def check(self) -> None:
        if not 0 < self.crop <= 4 or self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(
                f"crop must lie in (0, 4], and Pillow must know the filter; got {self}"
            )

    def apply(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        zooms = [wanted / own / self.crop for wanted, own in zip(size, image.size, strict=True)]
        if not self.stretch:
            zooms = [min(zooms) if self.contain else max(zooms)] * 2
        # Along each axis, either a part of the image fills the side, or all of it a part.
        sides, margins = [], []
        for wanted, own, zoom in zip(size, image.size, zooms, strict=True):
            sides.append(min(wanted, max(1, round(own * zoom))))
            margins.append(max(0.0, own - wanted / zoom) / 2)
        box = (margins[0], margins[1], image.width - margins[0], image.height - margins[1])
        part = image.resize((sides[0], sides[1]), Image.Resampling[self.interpolation.upper()], box)
        framed = Image.new(image.mode, size, self.fill or 0)
        framed.paste(part, ((size[0] - sides[0]) // 2, (size[1] - sides[1]) // 2))
        return framed


COVERING = Framing()


def read_image(path: PathLike, shape: Sequence[int]) -> Tensor:
    """Read an image file as a model's input.

    The image is turned upright by its EXIF tag, laid over white where it is transparent, scaled
    until it covers the wanted size, and cut to that size around its centre.

    Deep images are scaled to 8 bits. Grey integers that stay within 255 or 4,095 count as 8 or 12
    bits, with a warning. A model keeps that level as ``preprocessing.white``, and refuses a
    brighter image. Colour profiles are not applied, an animation gives its first frame, and
    brightness is never inverted. A JPEG may have 268 million pixels, and another format 179
    million.

    Args:
        path: Any file that Pillow reads: grey, colour, palette or CMYK, of 1 to 32 bits.
        shape: ``(channels, height, width)``, with 1 channel for grey or 3 for RGB.

    Returns:
        Values in ``0..1`` in float32, shaped ``shape``.
    """
    path, shape = as_path(path), check_image_shape(shape)
    pixels = read_pixels(path, shape, common_whites([path]))
    return torch.from_numpy(pixels).float().div_(255)


def check_image_shape(shape: Sequence[int]) -> Shape:
    """Refuse a shape that no image file can fill."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(
            "an image is read as (channels, height, width), with 1 channel (grey) or 3 (RGB); "
            f"got {tuple(shape)}"
        )
    return int(shape[0]), check_count("height", shape[1]), check_count("width", shape[2])


def read_pixels(
    path: Path, shape: Shape, whites: Mapping[str, int], framing: Framing = COVERING
) -> NDArray[np.uint8]:
    """The image as bytes ``[C, H, W]``; ``whites`` is a result of `common_whites`."""
    channels, height, width = shape
    with _opened(path) as stored:
        # JPEG decodes several times faster at a fraction of its size.
        stored.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(stored, in_place=True)
        image = _opaque(_eight_bits(stored, whites)).convert("L" if channels == 1 else "RGB")
        image = framing.apply(image, (width, height))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def stored_shape(path: Path, upright_up_to: int) -> Shape:
    """The image's own shape, with 1 channel for grey and otherwise 3.

    Formats differ in whether their headers allow for rotation, so a small image is decoded.
    """
    with _opened(path) as image:
        if max(image.size) <= upright_up_to:
            ImageOps.exif_transpose(image, in_place=True)
        grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return 1 if grey else 3, image.height, image.width


def common_whites(paths: Sequence[Path], white: int | None = None) -> dict[str, int]:
    """For each mode of deep integers, the value that stands for white in all of these images.

    One for a whole set, so that a dark image stays darker than the others. A model's own
    ``white`` settles it.
    """
    if white:
        return dict.fromkeys(_DEEP_MODES, white)
    brightest: dict[str, tuple[int, Path]] = {}
    deep_colour: list[tuple[int, Path]] = []
    stride = math.ceil(len(paths) / HEADERS_READ)
    for at in sorted(range(len(paths)), key=lambda at: at % stride):
        # Beyond a sample, look on only while a brighter image could change the answer.
        if at % stride and all(_white_for(x) == _WHITES[-1] for x, _ in brightest.values()):
            break
        with _opened(path := paths[at]) as image:
            if image.mode[0] == "I":
                found = int(np.asarray(image).max()), path
                brightest[image.mode] = max(found, brightest.get(image.mode, found))
            elif image.mode == "RGB" and "RGB;16" in str(getattr(image, "tile", "")):
                deep_colour.append((int(np.asarray(image).max()), path))
    for value, path in brightest.values():
        if value > 0 and (bits := _white_for(value).bit_length()) < 16:
            warnings.warn(
                f"the values of {printable(path)} reach only {value}, so it and its like are read "
                f"as {bits}-bit images; if they are just dark, save them with 8 bits",
                stacklevel=3,
            )
    # Pillow keeps only the upper byte of colour, so these cannot be brightened.
    if deep_colour and max(deep_colour)[0] < 16:
        warnings.warn(
            f"{printable(max(deep_colour)[1])} and its like use at most 12 of their 16 bits, and "
            "are read as nearly black; scale them to the full range, or save them with 8 bits",
            stacklevel=3,
        )
    return {mode: _white_for(value) for mode, (value, _) in brightest.items()}


def sole_white(whites: Mapping[str, int]) -> int | None:
    """What a model keeps of `common_whites`: nothing if its images were of several depths."""
    return max(whites.values()) if len(set(whites.values())) == 1 else None


def _white_for(brightest: int) -> int:
    return next((white for white in _WHITES if brightest <= white), _WHITES[-1])


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name an image file")
    if not path.exists():
        raise FileNotFoundError(f"there is no image at {path}")
    try:
        # Given a path, Pillow maps a plain grey TIFF into memory, and scrambles a rotated one.
        with path.open("rb") as file, _open(file) as image:
            yield image
    except UnidentifiedImageError as error:
        raise ValueError(
            f"{path} is empty, damaged or in a format that Pillow does not read; "
            "save it as PNG or JPEG, or remove it"
        ) from error
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"{path} has too many pixels: a JPEG may have {LARGEST_JPEG:,}, and another image "
            f"{2 * (Image.MAX_IMAGE_PIXELS or 0):,}; scale it down"
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read the image {path}: {error}; replace or remove it") from error


def _open(file: BinaryIO) -> Image.Image:
    try:
        image = JpegImagePlugin.JpegImageFile(file)
    except SyntaxError:
        return Image.open(file)
    if image.width * image.height > LARGEST_JPEG:
        raise Image.DecompressionBombError
    return image


def _eight_bits(image: Image.Image, whites: Mapping[str, int]) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip to white."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else whites.get(image.mode) or _white_for(values.max())
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values span {values.min()}..{values.max()}, outside 0..{white}, which stand for "
            "black and white in its format, or in the training images"
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
