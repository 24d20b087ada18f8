"""Runs of steps that hold several windows: where they are cut, and currents that last one."""

import torch
from torch import Tensor, nn

from lapis_snn.common.counts import check_count


def checked_window(window: int | None) -> int | None:
    return None if window is None else check_count("window", window)


def cut_at_windows(steps: Tensor, taken: int, window: int | None) -> list[tuple[Tensor, bool]]:
    """Cut ``[T, ...]`` where windows end, and say of each piece whether it follows such an end.

    Args:
        taken: How many steps the current window has had. A full one ends only when the next step
            comes, so that its last state can still be read.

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


class Sustain(nn.Module):
    """Keep each step's current on until its window ends. It takes ``[T, ...]``, and has no state.

    A neuron that fires once tells its strength by firing early. Behind synapses without a bias,
    this layer lets an early spike charge for longer, so that the next neurons can tell.

    Args:
        window: Start from zero every so many steps. By default the whole input is one window.
        causal: Let each step see only the currents so far. Otherwise every step gets the window's
            mean, so that no neuron fires before it has heard all of its inputs. That is often
            more accurate, but on a chip each such layer answers one window later.

    >>> spikes = torch.tensor([1.0, 0.0, 0.0, 1.0])
    >>> Sustain(window=2, causal=True)(spikes).tolist(), Sustain(window=2)(spikes).tolist()
    ([1.0, 1.0, 0.0, 1.0], [1.0, 1.0, 0.5, 0.5])
    """

    def __init__(self, window: int | None = None, *, causal: bool = False) -> None:
        super().__init__()
        self.window, self.causal = checked_window(window), causal

    def extra_repr(self) -> str:
        return f"window={self.window}, causal={self.causal}"

    def forward(self, currents: Tensor) -> Tensor:
        held = [window.cumsum(0) for window in currents.split(self.window or len(currents))]
        return torch.cat(held if self.causal else [(x / len(x)).sum(0).expand_as(x) for x in held])
