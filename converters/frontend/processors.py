"""Find the `Preprocessing` that does what a library's image processor does, by trying it.

Processors have many settings, which differ by model and by version. What they make of a few test
pictures shows them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lapis_snn.datasets.preprocessing import Preprocessing

Processor = Callable[[Image.Image], Tensor]

# As (width, height): wide, tall, and smaller than most models' inputs.
_SIZES = ((600, 400), (350, 500), (150, 120))
_LONG_SIDE = 1024


def matching_preprocessing(process: Processor, channels: int, interpolation: str) -> Preprocessing:
    """Measure the processor's colours and its frame, or raise ``ValueError`` if we have none such.

    Args:
        process: Makes ``[C, H, W]`` of a grey or an RGB image.
    """
    mode = "L" if channels == 1 else "RGB"
    pictures = [_ramps(size).convert(mode) for size in _SIZES]
    wanted = [process(picture).float() for picture in pictures]
    shapes = [list(x.shape) for x in wanted]
    if any(shape != shapes[0] or shape[0] != channels for shape in shapes):
        raise ValueError(
            f"its image processor gives the shapes {shapes} for images of other proportions, but "
            f"a spiking network takes one shape, with {channels} channels"
        )
    plain = _with_colours(process, mode, wanted[0].shape, interpolation)
    plain = replace(plain, crop=_measure_crop(process, mode, plain))
    # In a margin, the corner of a white picture shows another colour.
    corner = plain.pixels(process(Image.new(mode, _SIZES[0], "white")))[:, 0, 0]
    if corner.min() < 0.99:
        plain = replace(plain, fill=tuple((corner * 255).round().int().tolist()))

    def error(candidate: Preprocessing) -> float:
        pairs = zip(map(candidate.of_image, pictures), wanted, strict=True)
        off = torch.stack([plain.pixels(a) - plain.pixels(b) for a, b in pairs])
        return off.abs().mean((2, 3)).nan_to_num(1).max().item()

    best = min(plain, replace(plain, stretch=True), replace(plain, contain=True), key=error)
    # The libraries round sizes and offsets to whole pixels, and we do not.
    if error(best) > 0.004 + 0.75 / min(best.shape[1:]):
        raise ValueError(
            "its image processor does more than to scale, crop or pad around the centre and to "
            f"normalise; our nearest input is off by {error(best):.1%} of the pixels' range"
        )
    return best


def _with_colours(
    process: Processor, mode: str, shape: tuple[int, ...], interpolation: str
) -> Preprocessing:
    """Two points fix ``(pixel - mean) / std``, and red shows the order of the channels."""
    channels, height, width = shape
    black, white, red = (
        process(Image.new(mode, _SIZES[0], colour))[:, height // 2, width // 2].double()
        for colour in ("black", "white", "red")
    )
    if not (white > black).all():
        raise ValueError("its image processor scales each image by its own values, or inverts it")
    mean, std = (
        tuple(float(f"{x:.6g}") + 0 for x in part / (white - black)) for part in (-black, 1)
    )
    bgr = channels == 3 and bool(red[2] > black[2])
    return Preprocessing((channels, height, width), mean, std, interpolation=interpolation, bgr=bgr)


def _measure_crop(process: Processor, mode: str, plain: Preprocessing) -> float:
    """The share of a side that is kept, from the slope of a ramp of the input's proportions."""
    _, height, width = plain.shape
    zoom = -(-_LONG_SIDE // max(height, width))
    x, y = _places((zoom * width, zoom * height))
    # The ramp also rises a little downwards, so that each row rounds to bytes in its own way.
    ramp = _image(0.75 * x + 0.25 * y).convert(mode)
    middle = [slice(side // 4, side - side // 4) for side in (height, width)]
    row = plain.pixels(process(ramp))[0, middle[0], middle[1]].mean(0)
    slope = np.polyfit(np.arange(len(row)), row.numpy(), 1)[0] / 0.75
    # A whole picture would be scaled to a whole number of pixels.
    return width / max(1, round(1 / max(slope, 1e-6)))


def _ramps(size: tuple[int, int]) -> Image.Image:
    """Red grows to the right, green downwards, and blue with the distance from the centre."""
    x, y = _places(size)
    return _image(np.stack([x, y, np.hypot(x - 0.5, y - 0.5)], -1))


def _places(size: tuple[int, int]) -> Sequence[NDArray[np.float64]]:
    """Each pixel's x and y, in 0..1."""
    return np.meshgrid(*((np.arange(side) + 0.5) / side for side in size))


def _image(values: NDArray[np.float64]) -> Image.Image:
    return Image.fromarray(np.rint(255 * values).astype(np.uint8))
