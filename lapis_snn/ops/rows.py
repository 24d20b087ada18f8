"""Handing a kernel a tensor as rows in the order of its memory, with constants that broadcast."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.jit import allocating_step, parallel_for

_VALUES_A_THREAD = 2**14
_LONG_ROW = 512


def map_rows(kernel: Any, x: Tensor, constants: list[Tensor], dtype: Any, *others: Any) -> Tensor:
    """Run ``kernel(start, stop, rows, *constants, *others, out)``, which fills an array like ``x``.

    Each constant comes with as few rows and columns as it needs; `row_of` spreads it out.
    """
    x, *constants = torch.broadcast_tensors(x, *constants)
    order = sorted(range(x.dim()), key=lambda axis: (x.shape[axis] > 1, -x.stride()[axis]))
    out = np.empty([x.shape[axis] for axis in order], dtype)
    if out.size:
        width = out.shape[-1]
        arrays = [_fewest_rows(constant.permute(order)) for constant in constants]
        if out.ndim > 2 and width < _LONG_ROW and all(len(array) == 1 for array in arrays):
            # Starting a short row costs as much as its work, so those of one more axis are joined.
            arrays = [np.tile(np.broadcast_to(x, (1, width)), out.shape[-2]) for x in arrays]
            width *= out.shape[-2]
        rows = as_array(x.permute(order)).reshape(-1, width)
        grain = math.ceil(_VALUES_A_THREAD / width)
        parallel_for(kernel, len(rows), rows, *arrays, *others, out.reshape(-1, width), grain=grain)
    return torch.from_numpy(out).permute(np.argsort(order).tolist())


def as_array(tensor: Tensor) -> ndarray:
    return tensor.contiguous().numpy()


def in_order(tensor: Tensor, axes: tuple[int, ...]) -> ndarray:
    """`as_array` of the permuted tensor. Numpy is quicker at views, and torch at copies."""
    array = tensor.numpy().transpose(axes)
    return array if array.flags.c_contiguous else as_array(tensor.permute(axes))


@allocating_step
def row_of(constant: ndarray, row: int, spare: ndarray) -> ndarray:
    """The constant's values for one row. They may be written into ``spare``, a row's worth."""
    values = constant[row % len(constant)]
    if len(values) == len(spare):
        return values
    for column in range(len(spare)):
        spare[column] = values[0]
    return spare


def _fewest_rows(constant: Tensor) -> ndarray:
    while constant.dim() > 1 and (len(constant) == 1 or constant.stride(0) == 0):
        constant = constant[0]
    if constant.stride(-1) == 0:
        constant = constant[..., :1]
    return as_array(constant).reshape(-1, constant.shape[-1])
