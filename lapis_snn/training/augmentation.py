"""Random changes to a whole batch at once, on its device, and random moments of recordings."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lapis_snn.datasets import Split
from lapis_snn.training.recipes import Recipe


class RandomMoments(Split):
    """For a model of streams, each recording's input at a time that the ``seed`` settles."""

    def __init__(self, whole: Split, seed: Sequence[int]) -> None:
        super().__init__(whole.classes, whole.labels.numpy(), whole.shape)
        self._whole, self._seed, self._clock = whole, seed, whole.preprocessing._clock

    def _sample(self, index: int) -> Tensor:
        random = np.random.default_rng([*self._seed, index])
        return self._clock.random_input(self._whole._events(index), random)


def augment(x: Tensor, recipe: Recipe, random: np.random.Generator, *, events: bool) -> Tensor:
    """Mirror, shift, magnify and blank parts of samples ``[B, C, H, W]``, each in its own way."""
    if recipe.flip or recipe.shift or recipe.zoom > 1:
        x = _warp(x, recipe, random, events)
    return _erase(x, recipe.erase, random) if recipe.erase else x


def mirror(
    x: Tensor, labels: Tensor, mirrored_labels: Sequence[int], random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Mirror half of the samples of a set in which that changes the class, as with gestures."""
    chosen = _like(x, random.random(len(x)) < 0.5).bool()
    swapped = _like(labels, mirrored_labels)[labels]
    return x.flip(3).where(chosen[:, None, None, None], x), swapped.where(chosen, labels)


def mix(x: Tensor, alpha: float, random: np.random.Generator) -> tuple[Tensor, float]:
    """Blend each sample with the one before it, and give the share that it keeps of itself."""
    if not alpha:
        return x, 1.0
    share = float(random.beta(alpha, alpha))
    return x.roll(1, 0).lerp(x, share), share


def _like(x: Tensor, values: ArrayLike) -> Tensor:
    """``x.new_tensor``, which would wait until a GPU has done all that it was given."""
    on_host = torch.tensor(values, dtype=x.dtype, device="cpu")
    return (on_host.pin_memory() if x.is_cuda else on_host).to(x.device, non_blocking=x.is_cuda)


def _warp(x: Tensor, recipe: Recipe, random: np.random.Generator, events: bool) -> Tensor:
    sides = np.array([x.shape[3], x.shape[2]])
    reach = np.round(recipe.shift * sides).astype(int)
    scale = recipe.zoom ** -random.random((len(x), 1))
    # Shifts are whole pixels, so that without zoom nothing is blurred.
    centre = random.integers(-reach, reach + 1, (len(x), 2)) * 2 / sides
    centre += (1 - scale) * random.uniform(-1, 1, (len(x), 2))
    facing = random.choice([-1, 1] if recipe.flip else [1], len(x))

    matrices = np.zeros((len(x), 2, 3))
    matrices[:, 0, 0], matrices[:, 1, 1] = scale[:, 0] * facing, scale[:, 0]
    matrices[:, :, 2] = centre
    grid = nn.functional.affine_grid(_like(x, matrices), list(x.shape), align_corners=False)
    mode = "nearest" if events or recipe.zoom == 1 else "bilinear"
    if not events:
        # This repeats the border, which grid_sample cannot do on MPS in older torch.
        last_centres = _like(x, 1 - 1 / sides)
        grid = grid.clamp(-last_centres, last_centres)
    return nn.functional.grid_sample(x, grid, mode, align_corners=False)


def _erase(x: Tensor, share: float, random: np.random.Generator) -> Tensor:
    def covered(side: int) -> Tensor:
        centres = _like(x, random.uniform(0, side, (len(x), 1)))
        return (torch.arange(side, device=x.device) + 0.5 - centres).abs() < share * side / 2

    square = covered(x.shape[2])[:, None, :, None] & covered(x.shape[3])[:, None, None, :]
    return x.mean((2, 3), keepdim=True).where(square, x)
