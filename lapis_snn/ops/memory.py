"""Memory for the large, short-lived results of CPU kernels.

Torch asks for aligned blocks, and glibc cannot fit one into the hole that its like has left. A
training step would then grow the heap by half, and spend a fifth of its time on page faults.
"""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

_PAGE, _MOST_KEPT = 4096, 2**20
_this_thread = threading.local()


def empty(shape: tuple[int, ...], dtype: Any) -> ndarray:
    """It starts on a page: stores that run a few bytes ahead of loads, in any page, stall them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + _PAGE, np.uint8)
    start = -block.ctypes.data % _PAGE
    return block[start : start + size].view(dtype).reshape(shape)


def scratch(shape: tuple[int, ...], dtype: Any) -> ndarray:
    """`empty`, but if small in the same memory of this thread, which so stays in its cache."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MOST_KEPT:
        return empty(shape, dtype)
    if not hasattr(_this_thread, "memory"):
        _this_thread.memory = empty((_MOST_KEPT,), np.uint8)
    return np.ndarray(shape, dtype, _this_thread.memory)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.empty_like`, which on the CPU takes its memory from `empty`."""
    if not x.is_cpu:
        return torch.empty_like(x, dtype=dtype)
    layout = torch.empty_like(x, dtype=dtype, device="meta")
    memory = torch.from_numpy(empty((layout.nbytes,), np.uint8)).untyped_storage()
    return x.new_empty(0, dtype=layout.dtype).set_(memory, 0, layout.shape, layout.stride())
