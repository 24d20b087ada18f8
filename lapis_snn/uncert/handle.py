"""What `apply_uncert` returns."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.nn.uncert.ranking import Ranking
from lapis_snn.nn.uncert.selection import check_keep, check_mode

# A plain attribute: copies of a model get their own handle, and the state_dict gets nothing.
_MARK = "_uncert"


Keep = float | Sequence[float]


class _ByBlock(dict[str, float]):
    """Shares that have been checked."""


@dataclass(frozen=True)
class Settings:
    """What `apply_uncert` was told.

    Attributes:
        keep: One share, or one for each block: at first in a row, and then by its name.
        heads: Those that `fit_heads` made, by their blocks' names.
        watch: Is shown each block's name, and what a fitted head would read there.
    """

    keep: Any
    mode: str
    restore: bool
    ranking: Ranking
    heads: Mapping[str, TokenHead] = field(default_factory=dict)
    watch: Callable[[str, Tensor], None] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.keep, list | tuple):
            object.__setattr__(self, "keep", tuple(map(check_keep, self.keep)))
        elif not isinstance(self.keep, _ByBlock):
            object.__setattr__(self, "keep", check_keep(self.keep))
        check_mode(self.mode)

    def for_blocks(self, names: Sequence[str]) -> "Settings":
        """With a row of shares given to these blocks, and with their heads alone."""
        keep, heads = self.keep, {x: self.heads[x] for x in names if x in self.heads}
        if isinstance(keep, tuple):
            if len(keep) != len(names):
                raise ValueError(
                    f"keep lists {len(keep)} shares for {len(names)} blocks; pass one, or one for "
                    "each block"
                )
            keep = _ByBlock(zip(names, keep, strict=True))
        return replace(self, keep=keep, heads=heads)

    def keep_in(self, block: str) -> float:
        return self.keep[block] if isinstance(self.keep, _ByBlock) else self.keep

    def ranking_for(self, block: str) -> Ranking:
        """Each block draws its own random numbers."""
        if self.ranking.score != "random":
            return self.ranking
        return replace(self.ranking, seed=int(self.ranking.seed) + zlib.crc32(block.encode()))


class Handle(ABC):
    """Uncert on one model. As a context manager, it removes itself at the end.

    Attributes:
        blocks: The names of the blocks that get fewer tokens.
        skipped: For each block that could not be pruned, the reason.
    """

    def __init__(
        self, model: nn.Module, blocks: list[str], skipped: dict[str, str], settings: Settings
    ) -> None:
        self.blocks, self.skipped = tuple(blocks), skipped
        self._model, self._settings = model, settings
        self._marked: list[nn.Module] = []

    @property
    def keep(self) -> Any:
        """The share of tokens that go through each block, or a tuple of them. It can be set."""
        keep = self._settings.keep
        return tuple(keep[name] for name in self.blocks) if isinstance(keep, _ByBlock) else keep

    @keep.setter
    def keep(self, keep: Keep) -> None:
        self._change(replace(self._settings, keep=keep).for_blocks(self.blocks))

    def kept(self, inputs: Tensor) -> dict[str, Tensor]:
        """Run the model on a batch, and tell which tokens went through each block.

        The model runs in evaluation mode, and its neurons are reset before and after.

        Returns:
            For each block's name, booleans ``[B, rows, columns]``. Class and register tokens,
            which always stay, are not among them.
        """
        self._check_applied()
        masks = {}
        for name, (places, grid) in self._trace(inputs).items():
            none = places.new_zeros(len(places), grid[0] * grid[1], dtype=torch.bool)
            masks[name] = none.scatter(1, places, True).unflatten(1, grid)
        return masks

    def remove(self) -> None:
        """Leave the model exactly as it was before."""
        if self._marked:
            self._detach()
        while self._marked:
            del vars(self._marked.pop())[_MARK]

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        if not self._marked:
            return "Uncert, removed"
        shares = ", ".join(f"{x:.3g}" for x in torch.tensor(self.keep).view(-1).tolist())
        lines = [f"Uncert keeps {shares} in {', '.join(self.blocks)} ({self._settings.mode})"]
        return "\n".join(lines + [f"  left {name}: {why}" for name, why in self.skipped.items()])

    def _change(self, settings: Settings) -> None:
        self._check_applied()
        before, self._settings = self._settings, settings
        try:
            self._update()
        except ValueError:
            self._settings = before
            raise

    def _mark(self, module: nn.Module) -> None:
        vars(module)[_MARK] = self
        self._marked.append(module)

    def _check_applied(self) -> None:
        if not self._marked:
            raise ValueError("this handle has been removed; call apply_uncert for a new one")

    @property
    @abstractmethod
    def _follows(self) -> bool:
        """Whether its settings and blocks say all that a frozen form or a file needs."""

    @property
    def _unseen_by_head(self) -> list[str]:
        """The blocks that are scored by a head which has only ever read a class token."""
        return []

    @abstractmethod
    def _update(self) -> None:
        """Follow a change of the settings."""

    @abstractmethod
    def _detach(self) -> None: ...

    @abstractmethod
    def _trace(self, inputs: Tensor) -> dict[str, tuple[Tensor, tuple[int, int]]]:
        """Each block's kept places ``[B, K]``, and the grid that they lie on."""


def find_handle(model: nn.Module) -> Handle | None:
    """The handle of a model that Uncert is on, such as a copy of a pruned one; else None."""
    marks = (vars(module).get(_MARK) for module in model.modules())
    return next(filter(None, marks), None)
