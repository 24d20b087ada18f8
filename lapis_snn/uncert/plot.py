"""A picture of the tokens that Uncert keeps."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lapis_snn.common.text import printable
from lapis_snn.uncert.handle import Handle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SAMPLES = 8
_INCHES_A_PANEL = 1.3
_VEIL = (0.1, 0.1, 0.25, 0.8)


def plot_kept(handle: Handle, inputs: Tensor) -> "Figure":
    """Draw up to eight samples, and for each pruned block, a veil over the tokens that it skips.

    Args:
        handle: From `apply_uncert`.
        inputs: A batch as the model takes it, ``[B, C, H, W]`` or ``[T, B, C, H, W]``. Three
            channels are drawn in colour; steps, and any other channels, are added up.
    """
    from matplotlib.figure import Figure

    if not isinstance(inputs, Tensor) or inputs.dim() not in (4, 5) or inputs.numel() == 0:
        got = list(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
        raise ValueError(
            f"inputs must be a batch [B, C, H, W] or [T, B, C, H, W], got {got}; "
            "for one image, pass image[None]"
        )
    masks = handle.kept(inputs)
    images = inputs.detach().float().cpu()
    if images.dim() == 5:
        batch_first = any(len(mask) != images.shape[1] for mask in masks.values())
        images = images.sum(int(batch_first))
    images = images[:_MOST_SAMPLES]

    size = _INCHES_A_PANEL * len(images) + 0.3, _INCHES_A_PANEL * (1 + len(masks))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1 + len(masks), len(images), squeeze=False)
    for sample, (image, column) in enumerate(zip(images, panels.T, strict=True)):
        extent = 0, image.shape[2], image.shape[1], 0
        for axes in column:
            axes.imshow(_shown(image).numpy(), cmap="gray_r", extent=extent)
            axes.set(xticks=[], yticks=[])
        for axes, mask in zip(column[1:], masks.values(), strict=True):
            veil = ~mask[sample, :, :, None].cpu() * torch.tensor(_VEIL)
            axes.imshow(veil.numpy(), extent=extent, interpolation="nearest")
    for axes, name in zip(panels[:, 0], ["input", *masks], strict=True):
        axes.set_ylabel(printable(name), parse_math=False)
    return figure


def _shown(image: Tensor) -> Tensor:
    """Stretched to 0..1, whatever normalisation the model wants."""
    shown = (image.permute(1, 2, 0) if len(image) == 3 else image.sum(0)).nan_to_num(0)
    return (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=1e-12)
