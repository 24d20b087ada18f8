"""How far a result is off, as a share of what varies in it between samples."""

import torch
from torch import Tensor
from torch.nn import functional as F

# With fewer samples, or among more outputs, the worst output would stand out by chance alone.
_FEWEST_SAMPLES, _MOST_OUTPUTS = 8, 32
# What varies by less than this share of its size is constant, but for float32's rounding.
_NOISE = 1e-6


class Deviation:
    """Sums over the samples, for each place of one result. Sentences may differ in length."""

    def __init__(self) -> None:
        # Rows: how many samples, their mean, their variation around it, the squared difference.
        self.sums: Tensor | None = None

    def add(self, expected: Tensor, found: Tensor, counted: Tensor | None = None) -> None:
        """Take in a batch, of which only the places ``counted`` matter."""
        expected, found = expected.cpu().double(), found.cpu().double()
        # A class that both rule out with minus infinity is no error.
        kept = expected.isfinite() | (found != expected)
        kept = kept if counted is None else kept & counted.cpu()
        count = kept.sum(0)
        mean = expected.where(kept, 0).sum(0) / count.clamp(min=1)
        squares = ((expected - x).where(kept, 0).square_().sum(0) for x in (mean, found))
        new = torch.stack([count, mean, *squares])
        if self.sums is None:
            self.sums = new
            return
        shape = list(map(max, new.shape, self.sums.shape))
        old, new = _padded(self.sums, shape), _padded(new, shape)
        share, shift = new[0] / (old[0] + new[0]).clamp(min=1), new[1] - old[1]
        self.sums = old + new
        self.sums[1] = old[1] + share * shift
        self.sums[2] += old[0] * share * shift.square()

    def error(self, axes: list[int]) -> float:
        """``|found - expected| / |expected - its mean|``, of the whole or of its worst output.

        Args:
            axes: Those along which outputs lie that may have units of their own. Of many outputs
                the median counts.
        """
        assert self.sums is not None
        count, mean, variation, squares = self.sums
        size = count * mean.square() + variation
        varies = variation > _NOISE**2 * size
        # Where nothing varies, as with one sample, the result's size is the only measure.
        scale = variation.where(varies, 0) if varies.any() else size
        errors = [_ratio(squares.sum(), scale.sum())]
        for axis in axes if count.max() >= _FEWEST_SAMPLES else []:
            off, own = (
                x.movedim(axis - 1, 0)[..., None].flatten(1).sum(1) for x in (squares, scale)
            )
            each = _ratio(off, own.where(own > 0, own.mean()))
            errors.append(each.max() if len(each) <= _MOST_OUTPUTS else each.median())
        return max(errors).item()


def _ratio(squares: Tensor, scale: Tensor) -> Tensor:
    """A NaN, or a difference from a result of zeros, counts as all wrong."""
    return (squares / scale).where(squares != 0, 0).nan_to_num(1, 1).sqrt()


def _padded(x: Tensor, shape: list[int]) -> Tensor:
    missing = [wanted - own for wanted, own in zip(shape, x.shape, strict=True)]
    return F.pad(x, [side for after in reversed(missing) for side in (0, after)])
