"""Sizes, strides and paddings, as torch lets users write them."""

from collections.abc import Sequence
from typing import Any


def per_axis(setting: Any, axes: int) -> tuple[int, ...]:
    """One value for each axis, of a setting that may give one for all.

    >>> per_axis(3, 2), per_axis([3], 2), per_axis((3, 1), 2)
    ((3, 3), (3, 3), (3, 1))
    """
    values = tuple(map(int, setting if isinstance(setting, Sequence) else [setting]))
    return values * axes if len(values) == 1 else values
