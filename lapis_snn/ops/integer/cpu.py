"""The integer operators as CPU kernels, each one pass over memory."""

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.cpu_attention import (
    affinities_of_scores,
    distances,
    row_sums,
)
from lapis_snn.ops.integer.cpu_mixing import mixed_codes
from lapis_snn.ops.jit import kernel
from lapis_snn.ops.rows import map_rows, row_of

__all__ = [
    "affinities_of_scores",
    "distances",
    "mixed_codes",
    "row_sums",
    "silence",
]


def silence(x: Tensor, centre: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    silenced = map_rows(_silence, x, [dead_zone], np.uint8, np.int16(centre))
    silenced[:, :spared_tokens] = x[:, :spared_tokens]
    return silenced


@kernel
def _silence(
    start: int, stop: int, rows: ndarray, dead_zones: ndarray, centre: int, out: ndarray
) -> None:
    spare = np.empty(out.shape[1], dead_zones.dtype)
    for row in range(start, stop):
        x, sizes, silenced = rows[row], row_of(dead_zones, row, spare), out[row]
        for n in range(len(x)):
            away = np.int16(abs(np.int16(x[n] - centre)))
            silenced[n] = x[n] if away > np.int16(sizes[n]) else np.uint8(centre)
