"""Which neurons a fault strikes, and what it does to their codes."""

import zlib
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapis_snn.functional.coding import Coding

LOST = -256


class Strikes(NamedTuple):
    """Places in a flat tensor, and how many steps earlier each fires: -1, 1 or ``LOST``."""

    places: Tensor
    changes: Tensor

    def on(self, codes: Tensor, coding: Coding) -> Tensor:
        """What becomes of the ``codes`` at the places. A silent neuron has no spike to move."""
        z = codes - coding.silent
        return (z.abs() + self.changes).clamp(0, coding.window) * z.sign() + coding.silent


class Faults:
    """The faults of one layer, as one endless sequence over all the values that it ever gives.

    So a sample meets the same faults however the samples are cut into batches.
    """

    def __init__(self, drop: float, jitter: float, seed: int, layer: str) -> None:
        moved = (1 - drop) * jitter
        self._shares = np.array([drop, moved / 2, moved / 2])
        key = [int(seed) % 2**64, zlib.crc32(layer.encode(errors="replace"))]
        self._gaps, self._kinds = (np.random.default_rng([*key, part]) for part in (0, 1))
        self._ahead = np.zeros(0, np.int64)

    def next(self, values: Tensor) -> Strikes:
        """The strikes on the layer's next output. Drawing the gaps between them is quickest."""
        size, rate = values.numel(), min(self._shares.sum(), 1.0)
        while not len(self._ahead) or self._ahead[-1] < size:
            last = self._ahead[-1] if len(self._ahead) else -1
            gaps = self._gaps.geometric(rate, int(size * rate) + 16).clip(max=2**52)
            self._ahead = np.concatenate([self._ahead, last + gaps.cumsum()])
        places, later = np.split(self._ahead, [np.searchsorted(self._ahead, size)])
        self._ahead = later - size
        changes = self._kinds.choice([LOST, -1, 1], len(places), p=self._shares / rate)
        return Strikes(*(torch.from_numpy(x).to(values.device) for x in (places, changes)))


def check_faults(drop: float, jitter: float, seed: int) -> None:
    for name, share in (("drop", drop), ("jitter", jitter)):
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise ValueError(
                f"{name} is a share of the spikes, in 0..1 (1% is 0.01); got {share!r}"
            )
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, got {seed!r}")
