"""First-spike coding: code z spikes once, at step ``window - |z|``, and 0 stays silent."""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

MAX_WINDOW = 255
#: The longest window whose signed codes fit in a byte.
MAX_SIGNED_WINDOW = 127


class Coding(NamedTuple):
    """How a layer's values become spikes, and how both are held in bytes.

    A QNN and an integer network hold a code in ``0..top``. An unsigned code is z itself. A signed
    code is ``z + window``: a positive z fires on an ON line, and a negative z on an OFF line.

    An SNN holds each spike as ``top - code``, which is called its *time*. Below ``window``, that
    is the step of the spike. ``window`` is silence. Above, it is an OFF spike at ``top - time``.

    >>> coding = Coding(window=3, signed=True)
    >>> times = coding.times(torch.tensor([6, 4, 3, 1]))
    >>> times.tolist(), coding.steps(times).tolist(), coding.signs(times).tolist()
    ([0, 2, 3, 5], [0, 2, 3, 1], [1, 1, 0, -1])
    """

    window: int
    signed: bool = False

    @property
    def lines(self) -> int:
        """How many lines carry one value."""
        return 2 if self.signed else 1

    @property
    def top(self) -> int:
        """The largest code."""
        return self.lines * self.window

    @property
    def silent(self) -> int:
        """The code that sends no spike."""
        return self.top - self.window

    def times(self, codes: Tensor) -> Tensor:
        """The spikes of ``codes``."""
        return self.top - codes

    def codes(self, times: Tensor) -> Tensor:
        """The codes of spikes."""
        return self.top - times

    def steps(self, times: Tensor) -> Tensor:
        """The step of each spike, on whichever line; ``window`` for silence."""
        return times.minimum(self.top - times) if self.signed else times

    def signs(self, times: Tensor) -> Tensor:
        """1 for an ON spike, -1 for an OFF spike, and 0 for silence."""
        return (times < self.window).char() - (times > self.window).char()

    def trains(self, times: Tensor) -> Tensor:
        """The spikes as ``[window, ...]``: 1 for ON, -1 for OFF, and otherwise 0."""
        return encode_ttfs(self.window - times.long(), self.window, signed=self.signed)

    def times_of_trains(self, trains: Tensor) -> Tensor:
        """The inverse of `trains`."""
        return (self.window - decode_ttfs(trains, signed=self.signed)).to(torch.uint8)


def check_window(window: int) -> None:
    """Refuse a window whose codes would not fit in a byte."""
    if (
        isinstance(window, bool)
        or not isinstance(window, Integral)
        or not 1 <= window <= MAX_WINDOW
    ):
        raise ValueError(f"window must be a whole number in 1..{MAX_WINDOW}, got {window!r}")


def encode_ttfs(codes: Tensor, window: int, *, signed: bool = False) -> Tensor:
    """Turn each code z into one spike at step ``window - |z|``; code 0 stays silent.

    Args:
        codes: Whole numbers in ``0..window``, of any shape.
        window: Number of time steps.
        signed: Also take codes down to ``-window``, whose spikes are -1.

    Returns:
        The spikes in float32, shaped ``[window, *codes.shape]``.

    >>> encode_ttfs(torch.tensor([3, 1, 0]), window=3).T.int().tolist()
    [[1, 0, 0], [0, 0, 1], [0, 0, 0]]
    """
    check_window(window)
    codes, lowest = torch.as_tensor(codes), -window if signed else 0
    if not codes.is_floating_point():
        codes = codes.long()
    elif (broken := codes != codes.floor()).any():
        raise ValueError(
            f"codes must be whole numbers, got {codes[broken][0].item()}; round them first"
        )
    if (outside := (codes < lowest) | (codes > window)).any():
        raise ValueError(
            f"codes must lie in {lowest}..{window}, got {codes[outside][0].item():g}; "
            "raise window or clamp them"
        )
    code_of_step = torch.arange(window, 0, -1, device=codes.device).view(-1, *[1] * codes.dim())
    return torch.where(codes.abs() == code_of_step, codes.sign().float(), 0.0)


def decode_ttfs(spikes: Tensor, *, signed: bool = False) -> Tensor:
    """Read each neuron's code from its first spike; silence gives 0.

    Args:
        spikes: Zeros and ones, shaped ``[window, ...]``.
        signed: Also take spikes of -1, whose codes are negative.

    Returns:
        Codes in int64, shaped ``[...]``.

    >>> decode_ttfs(torch.tensor([[0, 0], [1, 0], [1, 0]])).tolist()
    [2, 0]
    """
    _check_has_steps(spikes)
    sizes = spikes.abs() if signed else spikes
    if (graded := (sizes != 0) & (sizes != 1)).any():
        raise ValueError(
            f"spikes must be {'-1, ' * signed}0 or 1, got {spikes[graded][0].item()}; "
            "pass a neuron's spikes, not its membrane, and signed=True for ON and OFF spikes"
        )
    first_step = (spikes != 0).to(torch.uint8).max(0).indices
    return (len(spikes) - first_step) * spikes.gather(0, first_step[None])[0].long()


def first_spike_time(spikes: Tensor) -> Tensor:
    """Count the silent steps before each neuron's first spike; silence gives the window.

    The gradient reaches every step up to the first spike, so a silent neuron can learn to fire.

    Args:
        spikes: Zeros and ones, shaped ``[window, ...]``.

    Returns:
        Latencies, shaped ``[...]``, in float32 or float64.

    >>> first_spike_time(torch.tensor([[0.0, 0.0], [1.0, 0.0], [1.0, 0.0]])).tolist()
    [1.0, 3.0]
    """
    _check_has_steps(spikes)
    silent = 1 - spikes.to(torch.promote_types(spikes.dtype, torch.float32))
    return silent.cumprod(0).sum(0)


def _check_has_steps(spikes: Tensor) -> None:
    if spikes.dim() == 0 or len(spikes) == 0:
        raise ValueError(
            f"spikes must be shaped [window, ...] with at least one step, got {list(spikes.shape)}"
        )
