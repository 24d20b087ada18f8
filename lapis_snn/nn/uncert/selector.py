"""Uncert as a layer."""

import torch
from torch import Tensor, nn

from lapis_snn.nn.layouts import check_layout, find_layout, from_tokens, to_tokens
from lapis_snn.nn.uncert import selection
from lapis_snn.nn.uncert.heads import Head, check_head, head_width, wrong_width
from lapis_snn.nn.uncert.scores import Score, make_score
from lapis_snn.nn.uncert.tokens import Tokens


class UncertSelector(nn.Module):
    """Keep the tokens about which a classifier is most uncertain. It learns nothing.

    It turns a window ``[T, B, N, C]`` into the kept tokens ``[T, B, K, C]`` and their indices
    ``[B, K]``, in their original order. A grid comes out as K rows of one token. Gradients reach
    the tokens, and not the head. To prune the blocks of a finished model, use `apply_uncert`.

    Args:
        head: Turns C channels into logits. Neurons in it start from rest, and keep their state.
        keep: The share of tokens that stay, in (0, 1]. It can be changed later.
        lam: The weight of the uncertainty's standard deviation over the steps.
        mode: ``"prune"`` drops the other tokens. ``"merge"`` joins each to its nearest kept
            token, in a mean weighted by score.
        score: As in `apply_uncert`, but for ``"attention"``.
        layout: ``"TBNC"``, ``"TBCN"`` or ``"TBCHW"``.
        grid: The rows and columns of N tokens, for merging and for ``"difference"``. By default a
            square, if N is one, and else a single row.
        seed: Of ``score="random"``; by default the last ``torch.manual_seed``.

    >>> selector = UncertSelector(nn.Linear(32, 10), keep=0.5)
    >>> tokens, indices = selector(torch.rand(4, 2, 16, 32).round())
    >>> tokens.shape, indices.shape
    (torch.Size([4, 2, 8, 32]), torch.Size([2, 8]))
    """

    def __init__(
        self,
        head: Head,
        keep: float = 0.8,
        lam: float = 0.9,
        mode: str = "prune",
        *,
        score: Score = "uncert",
        layout: str = "TBNC",
        grid: tuple[int, int] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_head(head)
        check_layout(layout or "")
        selection.check_mode(mode)
        selection.check_grid(grid)
        self.head, self.keep, self.mode, self.layout, self.grid = head, keep, mode, layout, grid
        self.score, self.lam = score, lam
        self.seed = torch.initial_seed() if seed is None else seed
        make_score(score, lam, self.seed)

    @property
    def keep(self) -> float:
        """The share of tokens that stay."""
        return self._keep

    @keep.setter
    def keep(self, keep: float) -> None:
        self._keep = selection.check_keep(keep)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = to_tokens(x, window_layout(x, self.layout, head_width(self.head)))
        grid = selection.find_grid(tokens.shape[2], self._grid_of(x))
        places = torch.arange(tokens.shape[2], device=x.device).expand(tokens.shape[1], -1)
        scores = make_score(self.score, self.lam, self.seed)(
            Tokens(tokens, self.head, places, grid)
        )
        count = selection.kept_count(self.keep, tokens.shape[2])
        indices = selection.top_tokens(scores, count)
        if self.mode == "prune":
            kept = selection.take(tokens, indices)
        else:
            groups = selection.nearest_on_grid(places, indices, grid[1])
            kept = selection.merge(tokens, scores, groups, count)
        return as_column(kept, self.layout), indices

    def _grid_of(self, x: Tensor) -> tuple[int, int] | None:
        if x.dim() == 5:
            return x.shape[3], x.shape[4]
        return self.grid if self.mode == "merge" or self.score == "difference" else None

    def extra_repr(self) -> str:
        return f"keep={self.keep}, lam={self.lam}, mode={self.mode!r}, layout={self.layout!r}"


def window_layout(x: Tensor, layout: str | None, width: int | None) -> str:
    """The layout of a window of tokens, which a head of ``width`` channels must fit."""
    if not isinstance(x, Tensor):
        raise ValueError(f"the tokens must be a tensor, got {type(x).__name__}")
    layout = "TBCHW" if layout is None and x.dim() == 5 else layout
    if layout is None:
        if width is None:
            raise ValueError(
                f'the layout of {list(x.shape)} is unknown; pass layout="TBNC" or layout="TBCN"'
            )
        layout = find_layout(x.shape, width)
    if x.dim() != len(layout) or 0 in (len(x), *x.shape[2:]):
        raise ValueError(
            f"Uncert scores a whole window of tokens, shaped [{', '.join(layout)}], got "
            f"{list(x.shape)}; stack the steps first, and pass the layout that they have"
        )
    channels = x.shape[layout.index("C")]
    if width not in (None, channels):
        raise wrong_width(width, channels, f"{list(x.shape)}, read in the layout {layout}")
    return layout


def as_column(tokens: Tensor, layout: str) -> Tensor:
    """``[T, B, K, C]`` in ``layout``, in which a grid has K rows of one token."""
    steps, batch, count, channels = tokens.shape
    return from_tokens(tokens, layout, (steps, batch, channels, count, 1)).contiguous()
