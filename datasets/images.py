"""Ordinary image files, read as a viewer shows them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from lapis_snn._counts import check_count
from lapis_snn._files import PathLike, as_path
from lapis_snn.datasets.split import Shape


def read_image(path: PathLike, shape: Sequence[int]) -> Tensor:
    """Read an image file as a model's input.

    The image is turned upright by its EXIF tag, laid over white where it is transparent, scaled
    until it covers the wanted size, and cut to that size around its centre.

    Args:
        path: Any file that Pillow reads: grey, colour, palette or CMYK, of 1 to 16 bits.
        shape: ``(channels, height, width)``, with 1 channel for grey or 3 for RGB.

    Returns:
        Values in ``0..1`` in float32, shaped ``shape``.
    """
    pixels = read_pixels(as_path(path), check_image_shape(shape))
    return torch.from_numpy(pixels).float().div_(255)


def check_image_shape(shape: Sequence[int]) -> Shape:
    """Refuse a shape that no image file can fill."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(
            "an image is read as (channels, height, width), with 1 channel (grey) or 3 (RGB); "
            f"got {tuple(shape)}"
        )
    return int(shape[0]), check_count("height", shape[1]), check_count("width", shape[2])


def read_pixels(path: Path, shape: Shape) -> NDArray[np.uint8]:
    """The image as bytes ``[C, H, W]``."""
    channels, height, width = shape
    with _opened(path) as stored:
        # JPEG decodes several times faster at a fraction of its size.
        stored.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(stored, in_place=True)
        image = _opaque(_eight_bits(stored)).convert("L" if channels == 1 else "RGB")
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def stored_shape(path: Path) -> Shape:
    """The shape that the file's header gives, with 1 channel for grey and otherwise 3."""
    with _opened(path) as image:
        grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return 1 if grey else 3, image.height, image.width


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name an image file")
    if not path.exists():
        raise FileNotFoundError(f"there is no image at {path}")
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        raise ValueError(
            f"{path} is empty, damaged or in a format that Pillow does not read; "
            "save it as PNG or JPEG, or remove it"
        ) from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}; replace or remove it") from error


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip to white."""
    if image.mode[0] not in "IF":
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65_535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values span {values.min()}..{values.max()}, outside 0..{white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
