"""How a pretrained model wants its photographs."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lapis_snn.common.counts import check_count
from lapis_snn.common.files import PathLike, as_path
from lapis_snn.datasets.images import Framing, check_image_shape, common_whites, read_pixels
from lapis_snn.datasets.split import Identity, Shape, Split


@dataclass(frozen=True)
class Preprocessing:
    """Call it with an image file for one input of the model. Saved files keep it.

    Attributes:
        shape: ``(channels, height, width)``.
        mean: Taken off each channel's pixels, which lie in 0..1.
        std: What each channel is then divided by.
        crop: The share of each side that is kept, around the centre. Above 1, it leaves a margin.
        stretch: Whether an image of other proportions is stretched, and not cut.
        interpolation: The name of one of Pillow's filters.
        contain: Whether an image of other proportions gets a margin, and is not cut.
        fill: The colour of a margin, as a byte for each channel. By default it is black.
        bgr: Whether blue comes first, in the input and in ``mean`` and ``std``.
        white: What stands for white in grey images of more than 8 bits, such as 4095. Training
            sets it. Without it, the images' own values tell.
    """

    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    stretch: bool = False
    interpolation: str = "bilinear"
    contain: bool = False
    fill: tuple[int, ...] = ()
    bgr: bool = False
    white: int | None = None

    def __post_init__(self) -> None:
        channels = check_image_shape(self.shape)[0]
        if not (len(self.mean) == len(self.std) == channels and min(self.std) > 0):
            raise ValueError(f"mean and std need {channels} numbers, std positive ones; got {self}")
        if len(self.fill) not in (0, channels):
            raise ValueError(f"fill needs {channels} bytes, or none; got {self}")
        if self.white is not None:
            object.__setattr__(self, "white", check_count("white", self.white))
        self.framing.check()

    @property
    def framing(self) -> Framing:
        return Framing(self.crop, self.stretch, self.interpolation, self.contain, self.fill)

    def __call__(self, path: PathLike) -> Tensor:
        path = as_path(path)
        pixels = read_pixels(path, self.shape, common_whites([path], self.white), self.framing)
        return self.normalize(torch.from_numpy(pixels) / 255)

    def of_image(self, image: Image.Image) -> Tensor:
        """The input for an upright image of Pillow's, which is grey or RGB as the model wants."""
        pixels = np.atleast_3d(np.array(self.framing.apply(image, self.shape[:0:-1])))
        return self.normalize(torch.from_numpy(pixels).permute(2, 0, 1) / 255)

    def normalize(self, pixels: Tensor) -> Tensor:
        """The input for images ``[..., C, H, W]`` in 0..1, which are scaled to size if need be."""
        if pixels.shape[-2:] != self.shape[1:]:
            batch = pixels.reshape(-1, *pixels.shape[-3:])
            scaled = torch.nn.functional.interpolate(
                batch, self.shape[1:], mode="bicubic", antialias=True
            )
            pixels = scaled.clamp_(0, 1).view(*pixels.shape[:-2], *self.shape[1:])
        mean, std = (pixels.new_tensor(x).view(-1, 1, 1) for x in (self.mean, self.std))
        return ((pixels.flip(-3) if self.bgr else pixels) - mean) / std

    def pixels(self, x: Tensor) -> Tensor:
        """Undo `normalize`, but for the scaling."""
        mean, std = (x.new_tensor(part).view(-1, 1, 1) for part in (self.mean, self.std))
        return (x * std + mean).flip(-3) if self.bgr else x * std + mean


class Preprocessed(Split):
    """A split of images, as a pretrained model wants them."""

    def __init__(self, images: Split, preprocessing: Preprocessing) -> None:
        super().__init__(images.classes, images.labels.numpy(), preprocessing.shape)
        self._images, self._preprocessing = images, preprocessing
        self.preprocessing, self.drawn = preprocessing, images.drawn

    def _identity(self, index: int) -> Identity:
        return self._images._identity(index)

    def _sample(self, index: int) -> Tensor:
        return self._preprocessing.normalize(self._images[index][0])
