"""Layers that start a new window by themselves: where a run of steps is cut."""

from torch import Tensor

from lapis_snn.common.counts import check_count


def checked_window(window: int | None) -> int | None:
    return None if window is None else check_count("window", window)


def cut_at_windows(steps: Tensor, taken: int, window: int | None) -> list[tuple[Tensor, bool]]:
    """Cut ``[T, ...]`` where windows end, and say of each piece whether it follows such an end.

    Args:
        taken: How many steps the current window has had. A full one ends only when the next step
            comes, so that its last state can still be read.

    >>> import torch
    >>> [(piece.tolist(), is_new) for piece, is_new in cut_at_windows(torch.arange(5), 2, 3)]
    [([0], False), ([1, 2, 3], True), ([4], True)]
    """
    if window is None or taken + len(steps) <= window:
        return [(steps, False)]
    whole, rest = divmod(taken + len(steps) - window, window)
    pieces = steps.split([window - taken, *[window] * whole, rest])
    return [(piece, at > 0) for at, piece in enumerate(pieces) if len(piece)]


def taken_after(steps: int, taken: int, window: int | None) -> int:
    """How many steps the current window has had, ``steps`` later. Without a window none count."""
    return 0 if window is None else (taken + steps - 1) % window + 1
